"""Training that starts from a simple controller, or from a recording of it."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from machine import describe, header, row

import surefoot as sf

EPISODES, FIRST_SEED = 50, 1_000
QUIET = {"workers": 1, "eval_every": 0, "verbose": False}


def rock(observation: np.ndarray) -> int:
    """Push the car the way that it is going."""
    return 2 if observation[1] > 0 else 0


def swing_up(observation: np.ndarray) -> list[float]:
    """Pump energy into the pendulum, and balance it near the top."""
    cosine, sine, speed = observation
    if cosine > 0.85:
        return [-10 * sine - 2 * speed]
    missing_energy = 15 * (1 - cosine) - speed**2 / 2
    return [0.05 * missing_energy * speed]


CONTROLLERS = {"MountainCar-v0": rock, "Pendulum-v1": swing_up}


def play(task: str, controller: Callable[[Any], Any], first_seed: int) -> tuple[float, Any]:
    """The controller's mean return, and its recording."""
    env, total, observations, actions = gym.make(task), 0.0, [], []
    for seed in range(first_seed, first_seed + EPISODES):
        observation, over = env.reset(seed=seed)[0], False
        while not over:
            observations.append(observation)
            actions.append(controller(observation))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            total, over = total + float(reward), terminated or truncated
    return total / EPISODES, (observations, actions)


def score(policy: sf.Policy) -> float:
    return sf.evaluate(policy, episodes=EPISODES, seed=FIRST_SEED).mean


class FirstUpdates(sf.Hook):
    def __init__(self) -> None:
        self.scores: list[float] = []

    def on_update(self, event: sf.UpdateEvent) -> None:
        if len(self.scores) < 10:
            self.scores.append(score(event.policy))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    print(describe("gymnasium"))
    header("Task", "Controller", "From", "Seed", "Clone", "Lowest of 10 updates", "Trained")
    for task, controller in CONTROLLERS.items():
        own, recording = play(task, controller, FIRST_SEED)[0], play(task, controller, 0)[1]
        for seed in options.seeds:
            train = partial(sf.train, task, steps=options.steps, seed=seed, **QUIET)
            for source, expert in (("The function", controller), ("A recording", recording)):
                clone, first = sf.imitate(task, expert, seed=seed, verbose=False), FirstUpdates()
                trained = train(start_from=clone, hooks=first).policy
                scores = score(clone), min(first.scores), score(trained)
                row(task, f"{own:.0f}", source, seed, *(f"{one:.0f}" for one in scores))
            row(task, f"{own:.0f}", "Nothing", seed, "", "", f"{score(train().policy):.0f}")


if __name__ == "__main__":
    main()
