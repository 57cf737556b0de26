"""The few numbers that are kept of each run, and the random baselines, as CSV files."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from surefoot.compare.grid import Job
from surefoot.core.files import write_atomically
from surefoot.report.history import read_history

RUNS, RANDOM = "runs.csv", "random.csv"
POINTS, RANDOM_EPISODES = 25, 100


class Run(NamedTuple):
    """`curve` is the mean return of the last 100 training episodes, at equal shares of `steps`."""

    env: str
    variant: str
    seed: int
    steps: int
    seconds: float
    median_kl: float
    curve: list[float]


def summary(job: Job, folder: Path) -> Run:
    """What is kept of a finished run."""
    record = read_history(folder)
    last, kl = record.rows[-1], np.median(record.series("kl")[1])
    marks = np.linspace(0, last["steps"], POINTS + 1)[1:]
    curve = [float(f"{value:.5g}") for value in np.interp(marks, *record.series("mean_return"))]
    figures = int(last["steps"]), round(last["elapsed_seconds"], 1), float(f"{kl:.3g}")
    return Run(job.env, job.label, job.seed, *figures, curve)


def read_runs(folder: Path) -> list[Run]:
    return [
        Run(env, variant, int(seed), int(steps), float(seconds), float(kl), list(map(float, curve)))
        for env, variant, seed, steps, seconds, kl, *curve in read_rows(folder / RUNS)
    ]


def write_runs(folder: Path, runs: list[Run]) -> None:
    shares = [f"return_at_{point / POINTS:.0%}" for point in range(1, POINTS + 1)]
    rows = [[*run[:-1], *run.curve] for run in sorted(runs)]
    write_rows(folder / RUNS, [[*Run._fields[:-1], *shares], *rows])


def random_return(name: str) -> float:
    """The mean return under actions drawn uniformly from the action space."""
    with gym.make(name) as env:
        env.action_space.seed(0)
        total = 0.0
        for episode in range(RANDOM_EPISODES):
            env.reset(seed=episode)
            ended = False
            while not ended:
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                total, ended = total + float(reward), terminated or truncated
    return total / RANDOM_EPISODES


def baselines(folder: Path, envs: list[str]) -> dict[str, float]:
    """Each task's random return, measured unless the folder has it."""
    known = {env: float(value) for env, value in read_rows(folder / RANDOM)}
    if missing := [env for env in envs if env not in known]:
        known |= {env: round(random_return(env), 2) for env in missing}
        write_rows(folder / RANDOM, [["env", "mean_return"], *known.items()])
    return {env: known[env] for env in envs}


def read_rows(path: Path) -> list[list[str]]:
    """A CSV file without its header, or nothing if it is absent."""
    return list(csv.reader(path.read_text("utf-8").splitlines()))[1:] if path.exists() else []


def write_rows(path: Path, rows: list) -> None:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    write_atomically(path, text.getvalue().encode())
