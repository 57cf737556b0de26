"""A quadruped of one's own, in Surefoot and in rsl_rl: python benchmarks/legged/run.py.

The goal is a mean velocity error of at most 0.15 m/s, and no fall in 95 of 100 episodes. Policies
are kept every few seconds of training, and scored afterwards on batched.py's form of the task.
Both actors see only `state`. It needs the extra rsl: pip install ".[rsl]".
"""

import argparse
import copy
import sys
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
import torch
from batched import BatchedLegged
from task import EPISODE_STEPS, LEGS, MIRRORED, SUBSTEPS, Legged
from tensordict import TensorDict

import surefoot as sf
from surefoot.core.machine import usable_cores

sys.path.append(str(Path(__file__).parent.parent))
from machine import describe, env_form, header, row

MOST_ERROR, LEAST_UPRIGHT, EPISODES = 0.15, 95, 100
SECONDS_BETWEEN_POLICIES = 10

Act = Callable[[TensorDict], torch.Tensor]


class Kept(NamedTuple):
    seconds: float
    steps: int
    act: Act


class Score(NamedTuple):
    error: float
    upright: int
    mean_return: float

    def __str__(self) -> str:
        return f"{self.error:.3f} m/s, {self.upright} upright, return {self.mean_return:.0f}"


def score(act: Act) -> Score:
    """Of each robot's first episode, with the likeliest actions."""
    env = BatchedLegged(EPISODES, seed=1_000, threads=usable_cores())
    upright, errors, lengths, returns = np.ones(EPISODES, bool), *np.zeros((3, EPISODES))
    for _ in range(EPISODE_STEPS):
        with torch.inference_mode():
            actions = act(env.get_observations())
        _, rewards, _, _ = env.step(actions)
        errors += upright * env.velocity_errors
        returns += upright * rewards.numpy()
        lengths += upright
        upright &= ~env.fell
    return Score(float(np.mean(errors / lengths)), int(upright.sum()), float(returns.mean()))


def first_at_goal(kept: list[Kept]) -> str:
    for one in kept:
        found = score(one.act)
        print(f"After {one.seconds:.0f} s and {one.steps:,} steps: {found}", file=sys.stderr)
        if found.error <= MOST_ERROR and found.upright >= LEAST_UPRIGHT:
            return f"{one.seconds:.0f} s, {one.steps:,} steps"
    return "not reached"


def acting(policy: sf.Policy) -> Act:
    def act(observations: TensorDict) -> torch.Tensor:
        groups = {name: rows.numpy() for name, rows in observations.items()}
        return torch.from_numpy(policy.predict(groups, deterministic=True))

    return act


def train_surefoot(options: argparse.Namespace, seed: int) -> list[Kept]:
    kept, began = [], time.perf_counter()

    class Keep(sf.Hook):
        def on_update(self, event):
            seconds, latest = time.perf_counter() - began, kept[-1].seconds if kept else 0
            if seconds > latest + SECONDS_BETWEEN_POLICIES or event.steps >= options.steps:
                kept.append(Kept(seconds, event.steps, acting(event.policy)))

    network = sf.MLP(critic_only="priv")
    sf.train(Legged, network=network, steps=options.steps, seed=seed, hooks=Keep(), verbose=False)
    return kept


def with_mirror_image(rows: torch.Tensor, parts: list[dict]) -> torch.Tensor:
    order, signs = [], []
    for part in parts:
        size = len(part.get("order") or part["signs"])
        order += [len(order) + i for i in part.get("order", range(size))]
        signs += part.get("signs", [1] * size)
    return torch.cat([rows, rows[:, order] * torch.tensor(signs)])


def mirrored(env, obs: TensorDict | None, actions: torch.Tensor | None) -> tuple:
    """The symmetry, in the form that rsl_rl takes."""
    if obs is not None:
        groups = {name: with_mirror_image(obs[name], parts) for name, parts in MIRRORED.items()}
        obs = TensorDict(groups, [2 * len(obs)])
    return obs, None if actions is None else with_mirror_image(actions, [LEGS])


class TimeIsUp(Exception):
    pass


def train_rsl_rl(options: argparse.Namespace, seed: int) -> list[Kept]:
    """Its own defaults for PPO, with networks as small as ours."""
    from rsl_rl.runners import OnPolicyRunner

    kept, began = [], time.perf_counter()
    torch.manual_seed(seed)
    torch.set_num_threads(usable_cores())
    critic = {"class_name": "MLPModel", "hidden_dims": (128, 128), "obs_normalization": True}
    symmetry = {"data_augmentation_func": mirrored, "use_data_augmentation": True}
    entropy = {"entropy_coef": options.peer_entropy}
    noise = {"class_name": "GaussianDistribution", "init_std": options.peer_std}
    settings = {
        "algorithm": {"class_name": "PPO", "symmetry_cfg": symmetry, **entropy},
        "actor": {**critic, "distribution_cfg": noise},
        "critic": critic,
        "obs_groups": {"actor": ["state"], "critic": ["state", "priv"]},
        "num_steps_per_env": 24,
        "save_interval": sys.maxsize,
    }

    def keep(runner: OnPolicyRunner, round_index: int, *_) -> None:
        seconds, latest = time.perf_counter() - began, kept[-1].seconds if kept else 0
        if seconds > latest + 3 * SECONDS_BETWEEN_POLICIES:
            actor = copy.deepcopy(runner.alg.get_policy().as_jit()).eval()
            steps = 24 * options.peer_envs * (round_index + 1)
            kept.append(Kept(seconds, steps, lambda observations: actor(observations["state"])))
            if seconds > 60 * options.peer_minutes:
                raise TimeIsUp

    with redirect_stdout(sys.stderr), suppress(TimeIsUp):
        runner = OnPolicyRunner(BatchedLegged(options.peer_envs, seed, usable_cores()), settings)
        runner.iteration_callbacks.append(keep)
        runner.learn(sys.maxsize, init_at_random_ep_len=True)
    return kept


def learning(options: argparse.Namespace, name: str, train: Callable) -> None:
    header(f"{name}, seed", "To the goal", "The whole run", "Its last policy")
    for seed in options.seeds:
        kept = train(options, seed)
        whole = f"{kept[-1].seconds:.0f} s, {kept[-1].steps:,} steps"
        row(seed, first_at_goal(kept), whole, score(kept[-1].act))


def rollouts(options: argparse.Namespace) -> None:
    """The rollouts of a briefly trained policy, beside bare steps under its actions."""
    trained = sf.train(Legged, steps=100_000, eval_every=0, verbose=False).policy
    episodes = [record_episode(trained, seed) for seed in range(16)]
    header("Seed", "Rollouts, steps a second", "Bare mj_step", "Share")
    for seed in options.seeds:
        seconds, steps = [], []

        class Stopwatch(sf.Hook):
            def on_rollout(self, event, seconds=seconds, steps=steps):
                seconds.append(event.seconds)
                steps.append(event.steps)
                if len(steps) > 10:
                    event.stop()

        settings = {"steps": options.steps, "seed": seed, "eval_every": 0, "verbose": False}
        sf.train(Legged, start_from=trained, hooks=Stopwatch(), **settings)
        ours, bare = (steps[-1] - steps[0]) / sum(seconds[1:]), bare_rate(episodes)
        row(seed, f"{ours:,.0f}", f"{bare:,.0f}", f"{ours / bare:.0%}")


def record_episode(policy: sf.Policy, seed: int) -> tuple[mujoco.MjModel, np.ndarray, np.ndarray]:
    """Its model, its first state and the controls of each substep, with sampled actions."""
    env, controls, over = Legged(), [], False
    observation, _ = env.reset(seed=seed)
    first = np.hstack([env.data.time, env.data.qpos, env.data.qvel])
    while not over and env.steps < 149:  # A push is no control.
        before = env.data.ctrl.copy()
        observation, _, over, _, _ = env.step(policy.predict(observation, deterministic=False))
        controls += [before] * env.latency + [env.data.ctrl.copy()] * (SUBSTEPS - env.latency)
    return env.model, first, np.array(controls)


def bare_rate(episodes: list) -> float:
    """Steps of the task in a second, if it were only `mj_step`, on threads that never wait."""
    from mujoco import rollout

    rates = []

    def repeat_all() -> None:
        data, began = mujoco.MjData(episodes[0][0]), time.perf_counter()
        with rollout.Rollout() as simulator:
            for model, first, controls in 8 * episodes:
                simulator.rollout(model, data, first, controls)
        steps = 8 * sum(len(controls) for _, _, controls in episodes) / SUBSTEPS
        rates.append(steps / (time.perf_counter() - began))

    threads = [threading.Thread(target=repeat_all) for _ in range(usable_cores())]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sum(rates)


def students(options: argparse.Namespace) -> None:
    """The teacher's actor sees `priv` too."""
    kinds = {
        "5 frames": {"network": sf.MLP(critic_only="priv"), "frame_stack": 5},
        "GRU": {"network": sf.Recurrent(critic_only="priv")},
    }
    header("Seed", "The teacher's return", *kinds)
    for seed in options.seeds:
        teacher = sf.train(Legged, steps=options.teacher_steps, seed=seed, verbose=False).policy
        wanted, cells = sf.evaluate(teacher, Legged, episodes=EPISODES).mean, []
        for kind in kinds.values():
            began = time.perf_counter()
            student = sf.imitate(Legged, teacher, seed=seed, verbose=False, **kind)
            seconds = time.perf_counter() - began
            share = sf.evaluate(student, Legged, episodes=EPISODES).mean / wanted
            cells.append(f"{share:.0%}, in {seconds:.0f} s")
        row(seed, f"{wanted:.0f}", *cells)


def main() -> None:
    tables = {
        "rollouts": rollouts,
        "surefoot": lambda options: learning(options, "Surefoot", train_surefoot),
        "rsl_rl": lambda options: learning(options, "rsl_rl", train_rsl_rl),
        "students": students,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=3_000_000, help="Surefoot's budget")
    parser.add_argument("--teacher-steps", type=int, default=1_000_000)
    parser.add_argument("--peer-envs", type=int, default=256)
    parser.add_argument("--peer-std", type=float, default=0.5, help="its first noise")
    parser.add_argument("--peer-entropy", type=float, default=0.01, help="rsl_rl's own is 0.01")
    parser.add_argument("--peer-minutes", type=float, default=10)
    options = parser.parse_args()
    print(describe("mujoco", "torch", "rsl-rl-lib"))
    print(env_form(Legged))
    sf.train(Legged, network=sf.MLP(critic_only="priv"), steps=1_000, verbose=False)  # compiles
    for name in options.tables:
        tables[name](options)


if __name__ == "__main__":
    main()
