"""Recurrent policies: speed against sb3-contrib, what they learn, and growth with the sequences.

The POPGym table needs the `suite` extra.
"""

import argparse
import json
import os
import resource
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from machine import describe, header, result_of, row, seconds

import surefoot as sf

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from envs import Cue

SCRIPT = """
import gymnasium as gym
from {library} import RecurrentPPO

kwargs = dict(lstm_hidden_size={size})
model = RecurrentPPO("MlpLstmPolicy", gym.make("CartPole-v1"), policy_kwargs=kwargs, seed={seed})
model.learn({steps})
"""
QUIET = {"workers": 1, "eval_every": 0, "verbose": False}


def without_velocities(env_id: str, kept: list[int]) -> gym.Env:
    env = gym.make(env_id)
    space = gym.spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[kept], space)


TASKS = {
    "CartPole without velocities": partial(without_velocities, "CartPole-v1", [0, 2]),
    "Pendulum without velocity": partial(without_velocities, "Pendulum-v1", [0, 1]),
    "A cue, 20 steps before a masked choice": Cue,
}
POPGYM = ["popgym:popgym-RepeatPreviousEasy-v0", "popgym:popgym-NoisyPositionOnlyCartPoleEasy-v0"]


def speed(seeds: list[int], steps: int | None) -> None:
    def timed(library: str, size: int, seed: int, steps: int) -> float:
        script = SCRIPT.format(library=library, size=size, seed=seed, steps=steps)
        return seconds([sys.executable, "-c", script])

    header("LSTM", "Steps", "Seed", "sb3-contrib", "Surefoot", "Speed-up")
    timed("surefoot.sb3", 64, 0, 1)  # warms the compilation cache
    for size, count in ((64, steps or 5_120), (256, (steps or 5_120) // 2)):
        for seed in seeds:
            ours, peer = (
                timed(name, size, seed, count) for name in ("surefoot.sb3", "sb3_contrib")
            )
            row(size, f"{count:,}", seed, f"{peer:.1f} s", f"{ours:.1f} s", f"{peer / ours:.1f}×")


def trained_return(env: Any, network: Any, steps: int, seed: int) -> float:
    policy = sf.train(env, network=network, steps=steps, seed=seed, **QUIET).policy
    return sf.evaluate(policy, env, episodes=100, seed=1_000).mean


def learning(seeds: list[int], steps: int | None) -> None:
    header("Task", "Recurrent()", "MLP(), first seed")
    for name, env in TASKS.items():
        returns = [trained_return(env, sf.Recurrent(), steps or 100_000, seed) for seed in seeds]
        mlp = trained_return(env, sf.MLP(), steps or 100_000, seeds[0])
        row(name, " / ".join(f"{one:.3g}" for one in returns), f"{mlp:.3g}")


def peers_return(env: str, steps: int, seed: int) -> float:
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.evaluation import evaluate_policy

    kwargs = {"lstm_hidden_size": 64}
    model = RecurrentPPO("MlpLstmPolicy", gym.make(env), policy_kwargs=kwargs, seed=seed)
    model.learn(steps)
    model.env.seed(1_000)
    return float(evaluate_policy(model, model.env, 100)[0])


def popgym(seeds: list[int], steps: int | None) -> None:
    header("Task", "Steps", "Seed", "sb3-contrib", "Its CPU time", "Recurrent()", "Its CPU time")
    count = steps or 20_000
    for env in POPGYM:
        for seed in seeds:
            cells = []
            for train in (peers_return, partial(trained_return, network=sf.Recurrent())):
                began = time.process_time()
                cells += [f"{train(env, steps=count, seed=seed):.2f}"]
                cells += [f"{time.process_time() - began:.0f} s"]
            row(env.partition(":popgym-")[2], f"{count:,}", seed, *cells)


class Endless(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.np_random.random(4, np.float32), {}

    def step(self, action: int) -> Any:
        return self.np_random.random(4, np.float32), float(action), False, False, {}


class UpdateTimes(sf.Hook):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_update(self, event: sf.UpdateEvent) -> None:
        self.seconds.append(event.seconds)


def one_length(length: int) -> None:
    """Five updates, each one gradient step on 8 sequences."""
    ppo, times = (
        sf.PPO(n_steps=length, n_epochs=1, batch_size=None, optimizer="adam"),
        UpdateTimes(),
    )
    network = sf.Recurrent(sequence_length=length)
    sf.train(Endless, ppo, network=network, steps=40 * length, norm_obs=False, hooks=times, **QUIET)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(json.dumps([float(np.median(times.seconds)), megabytes]))


def growth(_seeds: list[int], _steps: int | None) -> None:
    header("Sequence length", "An update", "Peak memory")
    for length in (64, 640, 6_400):
        update, megabytes = result_of([sys.executable, __file__, "one_length", length], cores=1)
        row(f"{length:,}", f"{1e3 * update:,.0f} ms", f"{megabytes:.0f} MB")


def main() -> None:
    tables = {"speed": speed, "learning": learning, "popgym": popgym, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="in place of each table's own")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # More threads only slow sb3-contrib down.
    print(describe("gymnasium", "torch", "sb3-contrib"))
    for name in options.tables:
        tables[name](options.seeds, options.steps)


if __name__ == "__main__":
    one_length(int(sys.argv[2])) if sys.argv[1:2] == ["one_length"] else main()
