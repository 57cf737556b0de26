"""The default PPO on a task inside a user's class, which shows neither its name nor its limit."""

import argparse
from functools import partial
from typing import Any

import gymnasium as gym
from machine import describe, header, row

import surefoot as sf
from surefoot.compare.job import FIRST_SCORING_SEED


class Hidden(gym.Env):
    def __init__(self, task: str) -> None:
        self._env = gym.make(task)
        self.observation_space = self._env.observation_space
        self.action_space = self._env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        return self._env.step(action)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["Walker2d-v5", "Hopper-v5"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    print(describe("gymnasium", "mujoco"))
    header("Task", "Seed", "Return")
    for task in options.tasks:
        for seed in options.seeds:
            settings = {"workers": options.workers, "eval_every": 0, "verbose": False}
            policy = sf.train(partial(Hidden, task), seed=seed, **settings).policy
            score = sf.evaluate(policy, task, episodes=20, seed=FIRST_SCORING_SEED)
            row(task, seed, f"{score.mean:,.0f}")


if __name__ == "__main__":
    main()
