"""A small `CompiledEnv` beside its Python form, 4,096 copies of it beside 64, and the audit's cost.

The first two train with the settings of pendulum.py, and their times leave out start-up and the
first round. The audit is timed in whole runs, without their start-up.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from typing import Any
from unittest.mock import patch

import numpy as np
import pendulum
from gymnasium.spaces import Box
from machine import describe, env_form, header, result_of, row

import surefoot as sf
from surefoot.core.machine import usable_cores
from surefoot.envs.compiled.comparison import Comparison
from surefoot.rollout.audit import Audit

# Environments, and the steps of each in a rollout. Each pair has rollouts of one size, and
# from the first to the last, the rollout grows with the environments.
SIZES = [(64, 64), (4096, 1), (64, 4096), (4096, 64)]
STEPS = 2**20


class Cart(sf.CompiledEnv):
    """Push a cart to the origin and hold it there."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))
    max_episode_steps = 200
    friction = 0.1
    x: float = 0.0
    v: float = 0.0

    def start(self, rng):
        self.x, self.v = rng.uniform(-1.0, 1.0), 0.0

    def advance(self, action, rng):
        self.v += 0.1 * (action[0] - self.friction * self.v)
        self.x += 0.1 * self.v
        return 1 - min(abs(self.x), 1.0), abs(self.x) > 3

    def observe(self):
        return self.x, self.v


def train(settings: dict[str, Any]) -> dict[str, float]:
    """What `pendulum.train` gives, and the peak resident memory of this process."""
    result = pendulum.train(Cart, **settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result | {"megabytes": peak * (1 if sys.platform == "darwin" else 1024) / 1e6}


def medians(jobs: list[dict[str, Any]], seeds: list[int], cores: int) -> list[dict[str, float]]:
    """Each job's medians. The jobs take turns, so that a change in speed falls on all."""
    command = [sys.executable, __file__, "train"]
    by_seed = [
        [result_of([*command, json.dumps(job | {"seed": seed})], cores) for job in jobs]
        for seed in seeds
    ]
    return [
        {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        for runs in zip(*by_seed, strict=True)
    ]


def compare_forms(seeds: list[int]) -> None:
    header("Cores", "Measure", "Python form", "Compiled", "Speed-up")
    for cores in range(1, min(usable_cores(), 2) + 1):
        python, compiled = medians([{"compile_env": False}, {"compile_env": True}], seeds, cores)
        for label, name in (("Training", "seconds"), ("Rollouts alone", "rollout_seconds")):
            slow, fast = python[name], compiled[name]
            row(cores, label, f"{slow:.2f} s", f"{fast:.3f} s", f"{slow / fast:.1f}×")
        row(cores, "Final return", f"{python['return']:.1f}", f"{compiled['return']:.1f}", "")


def compare_sizes(seeds: list[int]) -> None:
    times = "Training, per step", "Rollouts, per step"
    header("Environments", "Steps of each", "Rollout", *times, "Peak memory")
    jobs = [
        {"compile_env": True, "n_envs": n_envs, "n_steps": n, "rounds": STEPS // (n_envs * n)}
        for n_envs, n in SIZES
    ]
    for (n_envs, n), result in zip(
        SIZES, medians(jobs, seeds, min(usable_cores(), 2)), strict=True
    ):
        per_step = [1e6 * result[name] / result["steps"] for name in ("seconds", "rollout_seconds")]
        sizes = [f"{size:,}" for size in (n_envs, n, n_envs * n)]
        row(*sizes, *(f"{micros:.2f} µs" for micros in per_step), f"{result['megabytes']:.0f} MB")


class AuditTimer(sf.Hook):
    """The seconds of a run and of its audit, and the steps that the audit has repeated."""

    def __init__(self) -> None:
        self.began = self.seconds = self.audit_seconds = 0.0
        self.audited_steps = 0

    def on_start(self, event: sf.StartEvent) -> None:
        self.began = time.perf_counter()

    def on_end(self, event: sf.EndEvent) -> None:
        self.seconds = time.perf_counter() - self.began


def time_audit(env: Any, steps: int, seed: int, **settings: Any) -> AuditTimer:
    timer, check, compare = AuditTimer(), Audit.check, Comparison.step

    def timed_check(*arguments: Any) -> None:
        began = time.perf_counter()
        check(*arguments)
        timer.audit_seconds += time.perf_counter() - began

    def counted_step(*arguments: Any) -> bool:
        timer.audited_steps += 1
        return compare(*arguments)

    with patch.object(Audit, "check", timed_check), patch.object(Comparison, "step", counted_step):
        sf.train(env, steps=steps, seed=seed, hooks=timer, verbose=False, **settings)
    return timer


def measure_audit(seeds: list[int]) -> None:
    fast = {"preset": "paper", "algorithm": sf.PPO(n_steps=1024, batch_size=256, n_epochs=2)}
    jobs: list[tuple[str, Any, int, dict[str, Any]]] = [
        ("Cart, short updates", Cart, 2_000_000, fast),
        ("Cart", Cart, 200_000, {}),
        ("Walker2d-v5", "Walker2d-v5", 100_000, {}),
    ]
    header("Job", "Steps", "Repeated in Python", "Run", "The audit's share")
    for name, env, steps, settings in jobs:
        time_audit(env, 10_000, 0, **settings)  # so that no timed run compiles
        runs = [time_audit(env, steps, seed, **settings) for seed in seeds]
        repeated = statistics.median(run.audited_steps for run in runs)
        seconds = statistics.median(run.seconds for run in runs)
        share = statistics.median(run.audit_seconds / run.seconds for run in runs)
        row(name, f"{steps:,}", f"{repeated:,.0f}", f"{seconds:.1f} s", f"{share:.1%}")


def main() -> None:
    tables = {"forms": compare_forms, "sizes": compare_sizes, "audit": measure_audit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print(describe("gymnasium"))
    print(env_form(Cart))
    pendulum.train(Cart, 0, compile_env=True, rounds=1)  # Compiling would add to the peak memory.
    for name in options.tables:
        print()
        tables[name](options.seeds)


if __name__ == "__main__":
    print(json.dumps(train(json.loads(sys.argv[2])))) if sys.argv[1:2] == ["train"] else main()
