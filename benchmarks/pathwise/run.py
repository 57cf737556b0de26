"""Pathwise and PPO on five MuJoCo tasks, each with its defaults, on one core.

A run's score is its final policy's mean over 20 new episodes. Its curve has an evaluation of 2
episodes every 25,000 steps. Each result is added to runs.csv, and runs that are there are skipped.
A run that was stopped goes on from its checkpoint.
"""

import argparse
import csv
import shutil
import statistics
import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from machine import header, row

import surefoot as sf
from surefoot.algorithms import ALGORITHMS
from surefoot.training.metrics_log import read_metrics

RUNS = Path(__file__).with_name("runs.csv")
TASKS = ("Walker2d", "Hopper", "HalfCheetah", "Ant", "Humanoid")
LABELS = {"pathwise": "Pathwise", "ppo": "PPO"}
STEPS, EVERY = 500_000, 25_000


def read_runs():
    with RUNS.open(newline="") as file:
        return sorted(csv.DictReader(file), key=lambda run: int(run["seed"]))


def run_once(seed, algo, task, out):
    key = [algo, task, str(seed)]
    if any(list(run.values())[:3] == key for run in read_runs()):
        return
    folder, quiet = out / "-".join(key), {"workers": 1, "verbose": False}
    if (folder / "last.safetensors").exists():
        run = sf.resume(folder, **quiet)
    else:
        curve = {"eval_every": EVERY, "eval_episodes": 2, "deterministic": True}
        algorithm = ALGORITHMS[algo]()
        run = sf.train(
            f"{task}-v5", algorithm, steps=STEPS, seed=seed, out=folder, **curve, **quiet
        )
    score = sf.evaluate(run.policy, episodes=20, seed=1000)
    metrics = read_metrics(folder / "metrics.csv")
    seconds = sum(one["rollout_seconds"] + one["update_seconds"] for one in metrics)
    curve = " ".join(f"{one['eval_mean']:.0f}" for one in metrics if "eval_mean" in one)
    with RUNS.open("a", newline="") as file:
        figures = f"{score.mean:.0f}", f"{seconds:.0f}", curve
        csv.writer(file, lineterminator="\n").writerow([*key, *figures])
    shutil.rmtree(folder / "replay", ignore_errors=True)


def runs_of(algo, task):
    return [run for run in read_runs() if (run["algo"], run["task"]) == (algo, task)]


def report():
    header("Task", "Algorithm", "Return by seed", "Mean", "Worst, of the mean", "Seconds")
    for task, algo in product(TASKS, LABELS):
        if runs := runs_of(algo, task):
            returns = [int(run["return"]) for run in runs]
            mean, each = statistics.fmean(returns), " / ".join(f"{one:,}" for one in returns)
            seconds = statistics.fmean(int(run["seconds"]) for run in runs)
            row(
                task,
                LABELS[algo],
                each,
                f"{mean:,.0f}",
                f"{min(returns) / mean:.0%}",
                round(seconds),
            )


def plot(path):
    """A thin line for each seed. Seconds are spread evenly over a run's steps."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 5.2), layout="constrained")
    panels = figure.subplots(2, len(TASKS), sharey="col")
    for (column, task), (colour, algo) in product(enumerate(TASKS), enumerate(LABELS)):
        by_steps, by_seconds = panels[:, column]
        for index, run in enumerate(runs_of(algo, task)):
            returns = np.array(run["curve"].split(), float)
            shares = np.arange(1, len(returns) + 1) / len(returns)
            style = {"color": f"C{colour}", "linewidth": 1.2}
            by_steps.plot(
                shares * STEPS / 1000, returns, label=None if index else LABELS[algo], **style
            )
            by_seconds.plot(shares * int(run["seconds"]), returns, **style)
        by_steps.set(title=task, xlabel="Thousands of steps")
        by_seconds.set(xlabel="Seconds on one core")
    for panel in panels[:, 0]:
        panel.set_ylabel("Return")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS)
    parser.add_argument("--algos", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 6))
    parser.add_argument("--out", type=Path, default=Path("runs/pathwise"))
    parser.add_argument("--plot", type=Path, help="where to draw the curves")
    options = parser.parse_args()
    for job in product(options.seeds, options.algos, options.tasks):
        run_once(*job, options.out)
    report()
    if options.plot:
        plot(options.plot)


if __name__ == "__main__":
    main()
