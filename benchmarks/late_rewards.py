"""The default PPO where rewards come late or choices are rare, with and without its rules for that.

A figure is the final policy's mean return over 100 episodes.
"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete
from machine import describe, header, row

import surefoot as sf
from surefoot.core.arrays import Array

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from envs import Cue


class NowOrLater(sf.CompiledEnv):
    """The first action takes 2 at once, or 15 at the last step."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(2)
    max_episode_steps = 120

    t: int = 0
    took: bool = False

    def start(self, rng: np.random.Generator) -> None:
        self.t, self.took = 0, False

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        self.t += 1
        if self.t == 1 and action == 1:
            self.took = True
            return 2.0, False
        return (15.0 if self.t == 120 and not self.took else 0.0), self.t == 120

    def observe(self) -> tuple:
        return self.t / 120, float(self.took)


class Steer(sf.CompiledEnv):
    """Steer a sluggish point to the origin. The last step costs its distance: 0.77 if it stays."""

    observation_space, action_space = Box(-np.inf, np.inf, (5,)), Box(-1, 1, (2,))
    max_episode_steps = 600

    terminates = True  # or else the time limit ends the episode

    position: np.ndarray = np.zeros(2)
    velocity: np.ndarray = np.zeros(2)
    t: int = 0

    def start(self, rng: np.random.Generator) -> None:
        self.position[:] = rng.uniform(-1.0, 1.0, 2)
        self.velocity[:] = 0.0
        self.t = 0

    def advance(self, action: Array, rng: np.random.Generator) -> tuple[float, bool]:
        self.velocity += 0.02 * (action - self.velocity)
        self.position += 0.01 * self.velocity
        self.t += 1
        if self.t < 600:
            return 0.0, False
        return -math.hypot(self.position[0], self.position[1]), self.terminates

    def observe(self) -> tuple:
        return self.position, self.velocity, self.t / 600


class Task(NamedTuple):
    env: Any
    steps: int
    without_rules: sf.PPO
    network: Any = None


BY_LENGTH = sf.PPO(gamma=1 - 5 / 600, gae_lambda=0.9, finite_horizon=False, n_steps=256)
TASKS = {
    "now_or_later": Task(NowOrLater, 40_000, sf.PPO(gamma=0.97, gae_lambda=0.9)),
    "steer": Task(Steer, 200_000, BY_LENGTH),
    "steer_to_limit": Task(partial(Steer, terminates=False), 200_000, BY_LENGTH),
    "cue": Task(
        partial(Cue, 17),
        250_000,
        sf.PPO(max_kl_ratio=None, count_forced_steps=True),
        sf.Recurrent(),
    ),
}


def score(task: Task, algorithm: sf.PPO, seed: int) -> str:
    quiet = {"workers": 1, "eval_every": 0, "verbose": False}
    run = sf.train(task.env, algorithm, network=task.network, steps=task.steps, seed=seed, **quiet)
    return f"{sf.evaluate(run.policy, task.env, episodes=100, seed=1_000).mean:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3])
    options = parser.parse_args()
    print(describe("gymnasium"))
    header("Task", "Steps", "The default, by seed", "Without the rules")
    for name in options.tasks:
        task = TASKS[name]
        scores = (
            " / ".join(score(task, algorithm, seed) for seed in options.seeds)
            for algorithm in (sf.PPO(), task.without_rules)
        )
        row(name, f"{task.steps:,}", *scores)


if __name__ == "__main__":
    main()
