"""Run and score the PPO paper's comparison. If it is stopped, repeat the command to go on."""

import argparse
import sys
import threading
from functools import partial
from pathlib import Path

from machine import describe
from paper import records, report

from surefoot.compare import schedule
from surefoot.compare.grid import Job, make_jobs
from surefoot.compare.job import run_here
from surefoot.config.file import read_config
from surefoot.core.errors import SurefootError
from surefoot.core.machine import usable_cores
from surefoot.training.run_folder import locked
from surefoot.training.signals import SignalHandler

TABLE = Path(__file__).with_name("paper") / "table1.toml"


def tasks_and_variants(jobs: list[Job]) -> tuple[list[str], list[str]]:
    """Each name once, in the order of the file."""
    return [*dict.fromkeys(job.env for job in jobs)], [*dict.fromkeys(job.label for job in jobs)]


def in_order(jobs: list[Job]) -> list[Job]:
    """The main variants first, and all tasks of a variant and seed together, as a score needs."""
    _, variants = tasks_and_variants(jobs)
    return sorted(jobs, key=lambda j: (j.label not in report.MAIN, j.seed, variants.index(j.label)))


def run_missing(jobs: list[Job], out: Path, results: Path) -> None:
    """Carry out the jobs that `results` lacks, and add each to it as it ends."""
    runs, lock = records.read_runs(results), threading.Lock()

    def run_and_keep(job: Job, folder: Path, stop: threading.Event) -> None:
        if schedule.score_of(job, out) is None:
            run_here(job, folder, stop)
        with lock:
            runs.append(records.summary(job, folder))
            records.write_runs(results, runs)

    done = {run[:3] for run in runs}
    left, cores = [job for job in in_order(jobs) if job[:3] not in done], usable_cores()
    say = partial(print, flush=True)
    with SignalHandler().handled(), locked(out):
        schedule.check_same(jobs, out)
        say(f"{len(left)} of {len(jobs)} runs are still to do, {cores} at a time, in {out}")
        schedule.run_all(left, out, run_and_keep, cores, say)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=TABLE, help="a file for surefoot compare")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"), help="for the run folders")
    parser.add_argument(
        "--results", type=Path, help="for the scores and the plot; by default --out"
    )
    parser.add_argument("--report", action="store_true", help="score what is there; run nothing")
    options = parser.parse_args(arguments)
    jobs, results = make_jobs(read_config(options.config)), options.results or options.out
    envs, variants = tasks_and_variants(jobs)
    random = records.baselines(results, envs)
    if not options.report:
        print(describe("gymnasium", "mujoco"))
        run_missing(jobs, options.out, results)
    runs = records.read_runs(results)
    for table in (report.scores_table, report.returns_table):
        print(f"\n{table(runs, variants, random)}", end="")
    report.draw(runs, results / "curves.png")
    hours = sum(run.seconds for run in runs) / 3600
    print(f"\n{len(runs)} of {len(jobs)} runs, in {hours:.1f} core-hours. Results are in {results}")
    if len(runs) < len(jobs) and not options.report:
        sys.exit("Some runs failed. Repeat the command to try them again.")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except SurefootError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("The runs are saved. Repeat the command to go on, or add --report to score them.")
