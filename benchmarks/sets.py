"""`Entities` on the suite's scheduling problem, and its speed by the number of rows.

The MLP's returns are those in the suite's record. `Entities` gets a third of the MLP's steps, and
then plays a shift with three times the slots and the jobs, with no more training. That shift's
context, the jobs to come and the bill, goes far beyond any in training. So it is also played with
that context scaled back, which shows what the number of rows alone does.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
from machine import describe
from suite import records
from suite.evaluation import controller_return, mean_return
from suite.operations import QUEUE_SLOTS, Scheduling, SchedulingRows, control_scheduling_rows
from suite.problems import PROBLEMS

import surefoot as sf
from surefoot.core.arrays import Array

KEYS = {"rows": "jobs", "present": "waiting", "act_on_rows": True}
NETWORK = sf.Entities(**KEYS)
QUIET = {"workers": 1, "eval_every": 0, "verbose": False}


def act_with_scaled_context(policy: sf.Policy, batch: dict, action_masks: Array) -> Array:
    """The bill grows with the jobs times the length of the queue."""
    return policy.predict(batch | {"shift": batch["shift"] / [3, 9]}, action_masks=action_masks)


def learning(network: sf.Entities, seeds: list[int], budgets: list[int]) -> None:
    usual = PROBLEMS["scheduling"]._replace(
        factory=SchedulingRows, controller=control_scheduling_rows
    )
    slots, jobs = 3 * QUEUE_SLOTS, 3 * Scheduling.jobs_in_shift
    larger = usual._replace(factory=partial(SchedulingRows, slots, jobs))
    mlp = {
        (run.budget, run.seed): f"{run.mean_return:.1f}"
        for run in records.read_runs(records.RUNS)
        if (run.variant, run.problem) == ("ppo", "scheduling")
    }
    rule, larger_rule = controller_return(usual), controller_return(larger)
    print(f"Smith's rule returns {rule:.1f}, and {larger_rule:.1f} on three times the jobs.\n")
    print("| Seed | MLP's steps | MLP | Entities | Three times the jobs | Scaled context |")
    print("|---|---|---|---|---|---|")
    for budget in budgets:
        for seed in seeds:
            run = sf.train(SchedulingRows, network=network, steps=budget // 3, seed=seed, **QUIET)
            act, scaled = run.policy.predict, partial(act_with_scaled_context, run.policy)
            plays = (usual, act), (larger, act), (larger, scaled)
            returns = (f"{mean_return(*play):.1f}" for play in plays)
            cells = seed, f"{budget:,}", mlp.get((budget, seed), ""), *returns
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


class RandomRows(gym.Env):
    """`present` of the `rows` hold 8 random numbers each."""

    def __init__(self, rows: int, present: int) -> None:
        jobs, waiting = gym.spaces.Box(0, 1, (rows, 8)), gym.spaces.MultiBinary(rows)
        self.observation_space = gym.spaces.Dict(jobs=jobs, waiting=waiting)
        self.action_space, self.waiting = gym.spaces.Discrete(rows), np.arange(rows) < present

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action: int) -> tuple:
        jobs = self.np_random.random((len(self.waiting), 8))
        return {"jobs": jobs, "waiting": self.waiting}, jobs[0, 0], jobs[0, 1] < 0.05, False, {}


class UpdateClock(sf.Hook):
    """The least processor time from a rollout's end to its update's."""

    least = np.inf

    def on_rollout(self, event: sf.RolloutEvent) -> None:
        self.began = time.process_time()

    def on_update(self, event: sf.UpdateEvent) -> None:
        self.least = min(self.least, time.process_time() - self.began)


def least_seconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        began = time.process_time()
        function()
        times.append(time.process_time() - began)
    return min(times)


def speed() -> None:
    print("\n| Rows | Present | An update of 2,048 steps, ms | Acting in a batch, µs a step |")
    print("|---|---|---|---|")
    algorithm = sf.PPO(n_steps=256, batch_size=256, n_epochs=8, max_kl_ratio=None)
    for rows, present in [(4, 4), (16, 16), (64, 64), (256, 256), (256, 16)]:
        make, clock = partial(RandomRows, rows, present), UpdateClock()
        settings = {"steps": 2048, "n_envs": 8, "norm_obs": False, "hooks": clock}
        policy = sf.train(make, algorithm, network=NETWORK, **settings, **QUIET).policy
        batch = {key: np.array([part] * 1000) for key, part in make().reset(seed=0)[0].items()}
        acting = 1e3 * least_seconds(partial(policy.predict, batch, True))
        print(f"| {rows} | {present} | {1e3 * clock.least:,.0f} | {acting:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--budgets", nargs="*", type=int, default=[40_000, 200_000], help="the MLP's"
    )
    parser.add_argument(
        "--critic-only", action="store_true", help="hide the context from the actor"
    )
    options = parser.parse_args()
    print(describe("gymnasium"))
    if options.critic_only:
        learning(sf.Entities(**KEYS, critic_only="shift"), options.seeds, options.budgets)
    else:
        learning(NETWORK, options.seeds, options.budgets)
        speed()


if __name__ == "__main__":
    main()
