"""Runs that are killed at random moments against unbroken ones, and what checkpoints cost."""

import argparse
import csv
import itertools
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from machine import FORMS, SUREFOOT, describe, env_form, header, row

import surefoot as sf
from surefoot.training.checkpoints import CheckpointSaver
from surefoot.training.metrics_log import read_metrics

# The steps for each form. A run must last long enough for several timed checkpoints.
JOBS = {
    "Walker2d-v5": {"Compiled": 400_000, "Python": 200_000},
    "Ant-v5": {"Compiled": 250_000, "Python": 150_000},
    "CartPole-v1": {"Compiled": 3_000_000, "Python": 700_000},
}
KILLS = 20


def record(folder: Path) -> tuple[Any, ...]:
    """Both policy files, and the metrics without their timings."""
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    table = [[cell for name, cell in row.items() if "seconds" not in name] for row in rows]
    return table, *(file.read_bytes() for file in sorted(folder.glob("*.safetensors")))


def steps_in(folder: Path) -> float:
    path = folder / "metrics.csv"
    return max((one["steps"] for one in read_metrics(path)), default=0) if path.exists() else 0


def kill_and_compare(env: str, form: str, folder: Path, rng: random.Random) -> None:
    steps = JOBS[env][form]
    flags = f"--steps={steps} {FORMS[form]} --eval-episodes=2 --quiet --out"
    train = [*SUREFOOT, "train", env, *flags.split()]
    subprocess.run([*train, folder / "whole"], check=True)
    cut, kills = folder / "cut", 0
    for mark in sorted(rng.uniform(0, 0.8 * steps) for _ in range(KILLS)):
        command = [*SUREFOOT, "resume", "--quiet"] if (cut / "last.safetensors").exists() else train
        with subprocess.Popen([*command, cut]) as process:
            while steps_in(cut) < mark and process.poll() is None:
                time.sleep(0.1)
            time.sleep(rng.uniform(0, 1.5))
            process.kill()
        kills += process.returncode < 0
    subprocess.run([*SUREFOOT, "resume", "--quiet", cut], check=True)
    same = record(folder / "cut") == record(folder / "whole")
    row(env, form, f"{steps:,}", kills, "identical" if same else "DIFFERENT")


def share_of_saving(folder: Path) -> str:
    """The time in the hook that saves, during the main job."""
    spent = []

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            began = time.perf_counter()
            method(*arguments)
            spent.append(time.perf_counter() - began)

        return call

    for name in ("begin", "on_evaluation", "_on_round", "on_end"):
        setattr(CheckpointSaver, name, timed(getattr(CheckpointSaver, name)))
    began = time.perf_counter()
    sf.train("Walker2d-v5", out=folder, verbose=False)
    total = time.perf_counter() - began
    return (
        f"Saving took {sum(spent):.2f} s of the main job's {total:.0f} s: {sum(spent) / total:.2%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["kills", "cost"])
    parser.add_argument("--envs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    options, rng = parser.parse_args(), random.Random(0)
    print(describe("gymnasium", "mujoco"))
    print(*map(env_form, options.envs), sep="\n")
    with tempfile.TemporaryDirectory() as name:
        if options.only != "cost":
            header("Environment", "Form", "Steps", "Kills", "Files and metrics")
            for env, form in itertools.product(options.envs, options.forms):
                kill_and_compare(env, form, Path(name, env, form), rng)
        if options.only != "kills":
            print(share_of_saving(Path(name, "cost")))


if __name__ == "__main__":
    main()
