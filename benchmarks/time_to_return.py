"""The wall time until a policy first reaches a given return, with each library's own defaults.

Both train PPO for at most 500,000 steps, and play 10 deterministic episodes after every 10,000.
SB3 is also stopped after 7 minutes, and then its time and the speed-up are lower bounds. A time
is that of the whole process, with Surefoot's code already compiled. The work is not equal.
"""

import argparse
import json
import statistics
import sys
import time

GOALS = {"CartPole-v1": 475, "Hopper-v5": 2_000, "Walker2d-v5": 1_000}
STEPS, MOST_SECONDS = 500_000, 420


def train_surefoot(env: str, seed: int) -> int | None:
    """The steps that it took to reach the goal, if it did."""
    import surefoot as sf

    class UntilGoal(sf.Hook):
        reached_at = None

        def on_evaluation(self, event: sf.EvaluationEvent) -> None:
            if event.evaluation.mean >= GOALS[env]:
                self.reached_at = event.steps
                event.stop()

    hook = UntilGoal()
    sf.train(env, seed=seed, hooks=hook, verbose=False)
    return hook.reached_at


def train_sb3(env: str, seed: int) -> int | None:
    """The same."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import (
        ConvertCallback,
        EvalCallback,
        StopTrainingOnRewardThreshold,
    )
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # More threads only slow down so small a network.
    judge, stop = make_vec_env(env, seed=seed + 1_000), StopTrainingOnRewardThreshold(GOALS[env])
    evaluation = EvalCallback(judge, stop, n_eval_episodes=10, verbose=0)
    deadline = time.perf_counter() + MOST_SECONDS
    in_time = ConvertCallback(lambda *_: time.perf_counter() < deadline)
    model = PPO("MlpPolicy", env, seed=seed, device="cpu").learn(STEPS, [evaluation, in_time])
    return model.num_timesteps if evaluation.best_mean_reward >= GOALS[env] else None


LIBRARIES = {"SB3": train_sb3, "Surefoot": train_surefoot}


def main() -> None:
    from machine import describe, header, result_of, row  # It imports Surefoot, and SB3 must not.

    from surefoot.core.machine import usable_cores

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print(describe("gymnasium", "mujoco", "torch", "stable-baselines3"))
    header("Task and return", "Seed", *LIBRARIES, "Speed-up")
    for env in options.envs:
        LIBRARIES["Surefoot"](env, 100)  # warms the compilation cache
        ratios = []
        for seed in options.seeds:
            seconds, cells = {}, []
            for library in LIBRARIES:
                began = time.perf_counter()
                command = [sys.executable, __file__, "--job", library, env, seed]
                steps = result_of(command, usable_cores())
                seconds[library] = time.perf_counter() - began
                outcome = f"at {steps:,} steps" if steps else "not reached"
                cells.append(f"{seconds[library]:.1f} s, {outcome}")
            ratios.append(seconds["SB3"] / seconds["Surefoot"])
            row(f"{env}, {GOALS[env]:,}", seed, *cells, f"{ratios[-1]:.1f}×")
        row("", "Median", "", "", f"{statistics.median(ratios):.1f}×")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        library, env, seed = sys.argv[2:]
        print(json.dumps(LIBRARIES[library](env, int(seed))))
    else:
        main()
