"""`surefoot train Walker2d-v5` with its evaluations, against SB3's job of the same kind.

The second table has Surefoot's job alone.
"""

import argparse
import csv
import statistics
import tempfile
from pathlib import Path

from machine import PEER, SUREFOOT, describe, env_form, header, row, seconds

import surefoot as sf

WALKER = "Walker2d-v5"


def whole_job(steps: int, seeds: list[int], folder: Path) -> None:
    header("Seed", "SB3", "Surefoot", "Speed-up")
    ratios = []
    for seed in seeds:
        flags = f"--steps {steps} --seed {seed} --quiet --overwrite --out".split()
        ours = seconds([*SUREFOOT, "train", WALKER, *flags, folder / "run"])
        peer = seconds([*PEER, "reference", steps, seed, folder])
        ratios.append(peer / ours)
        row(seed, f"{peer:.0f} s", f"{ours:.0f} s", f"{ratios[-1]:.1f}×")
    row("Median", "", "", f"{statistics.median(ratios):.1f}×")


def alone(steps: int, seeds: list[int], folder: Path) -> None:
    """Times to a return are the run's own, which leave out the second or two of its start."""
    marks = (3_000, 4_000)
    header("Seed", "Whole job", *(f"To {mark:,}" for mark in marks), "Last evaluation")
    for seed in seeds:
        flags = f"--steps {steps} --seed {seed} --quiet --overwrite --out".split()
        whole = seconds([*SUREFOOT, "train", WALKER, *flags, folder / "run"])
        lines = (folder / "run/metrics.csv").read_text("utf-8").splitlines()
        evaluated = [line for line in csv.DictReader(lines) if line["eval_mean"]]
        cells = []
        for mark in marks:
            reached = [line for line in evaluated if float(line["eval_mean"]) >= mark]
            cells.append(f"{float(reached[0]['elapsed_seconds']):.0f} s" if reached else "never")
        row(seed, f"{whole:.0f} s", *cells, f"{float(evaluated[-1]['eval_mean']):,.0f}")


def main() -> None:
    tables = {"job": whole_job, "alone": alone}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=500_000)
    options = parser.parse_args()
    print(describe("gymnasium", "mujoco", "torch", "stable-baselines3"))
    print(env_form(WALKER))
    sf.train(WALKER, steps=1_000, eval_every=500, verbose=False)  # warms the compilation cache
    for name in options.tables:
        with tempfile.TemporaryDirectory() as folder:
            tables[name](options.steps, options.seeds, Path(folder))


if __name__ == "__main__":
    main()
