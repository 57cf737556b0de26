"""Returns under a limit on speed, and under a limit that does not bind.

A run's policy is its best within the limit. It is scored on 20 new episodes of Gymnasium's own
task. Each result is added to runs.csv, and runs that are already there are skipped.
"""

import argparse
import csv
import statistics
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from limits.speed import SPEED_LIMITS, Locomotion, SpeedCost
from machine import header, row

import surefoot as sf

RUNS = Path(__file__).with_name("runs.csv")
COLUMNS = ("task", "steps", "limit", "seed", "return", "cost", "cost_high")
# The best of four methods in OmniSafe's on-policy benchmark, after 10M steps.
OMNISAFE = {"Hopper": 1714, "Walker2d": 3207, "HalfCheetah": 2946, "Ant": 3262}
# An episode has 1,000 steps, so a limit of 1,000 cannot bind, though a quick policy comes near it.
SLACK = [("HalfCheetah", 300_000, limit) for limit in ("none", "1000")]


def read_runs() -> list[dict[str, str]]:
    with RUNS.open(newline="") as file:
        return list(csv.DictReader(file))


def run_once(task: str, steps: int, limit: str, seed: int, out: Path) -> None:
    key = [task, str(steps), limit, str(seed)]
    if any(list(run.values())[:4] == key for run in read_runs()):
        return
    folder, limits = out / "-".join(key), {} if limit == "none" else {"cost": float(limit)}
    quiet = {"workers": 1, "verbose": False}
    if (folder / "last.safetensors").exists():
        run = sf.resume(folder, env=Locomotion, **quiet)
    else:
        settings = {"env_kwargs": {"task": task}, "steps": steps, "seed": seed, "limits": limits}
        run = sf.train(Locomotion, out=folder, **settings, **quiet)
    score = sf.evaluate(
        run.best, partial(SpeedCost, task), episodes=20, seed=1000, limits="cost=25"
    )
    cost = score.limits["cost"]
    with RUNS.open("a", newline="") as file:
        figures = f"{score.mean:.0f}", f"{cost.mean:.1f}", f"{cost.interval[1]:.1f}"
        csv.writer(file, lineterminator="\n").writerow([*key, *figures])


def report() -> None:
    groups: dict[tuple[str, ...], list[dict[str, str]]] = {}
    for run in sorted(read_runs(), key=lambda run: int(run["seed"])):
        groups.setdefault((run["task"], run["steps"], run["limit"]), []).append(run)
    header("Task", "Steps", "Limit", "Return by seed", "Cost by seed", "Mean", "Of OmniSafe's best")
    for (task, steps, limit), runs in groups.items():
        mean = statistics.fmean(float(run["return"]) for run in runs)
        returns = " / ".join(f"{int(run['return']):,}" for run in runs)
        costs = " / ".join(run["cost"] for run in runs)
        share = f"{mean / OMNISAFE[task]:.1%}" if limit == "25" else ""
        row(task, f"{int(steps):,}", limit, returns, costs, f"{mean:,.0f}", share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=SPEED_LIMITS, default=list(SPEED_LIMITS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/limits"))
    options = parser.parse_args()
    for job in [(task, 2_000_000, "25") for task in options.tasks] + SLACK:
        for seed in options.seeds:
            run_once(*job, seed, options.out)
    report()


if __name__ == "__main__":
    main()
