"""Run what the suite's record lacks, and print the scores. Repeat the command to go on.

A score is 0 for random actions and 1 for the problem's controller. After a change to a recipe,
delete its rows from runs.csv. After a change to a problem, delete its rows from both CSV files.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # where the other benchmarks' helpers are

from machine import describe
from suite import records
from suite.problems import HALVES, PROBLEMS
from suite.report import print_scores
from suite.variants import SB3_DEFAULTS, VARIANTS, Job, can_train, run_job

from surefoot.core.machine import usable_cores

BUDGETS, SEEDS = [40_000, 200_000], [0, 1, 2]


def missing_jobs(
    runs: list[records.Run],
    variants: list[str],
    problems: list[str],
    seeds: list[int],
    budgets: list[int],
) -> list[Job]:
    """The jobs that `runs` lacks, seed by seed, so that an early table has every problem."""
    done, jobs = {run[:4] for run in runs}, []
    for seed, variant, problem in product(seeds, variants, problems):
        left = tuple(b for b in sorted(budgets) if (variant, problem, b, seed) not in done)
        if left and can_train(variant, PROBLEMS[problem]):
            jobs.append(Job(variant, problem, seed, left))
    return jobs


def run_jobs(jobs: list[Job], processes: int, path: Path) -> int:
    """Carry out the jobs, and record each as it ends. Returns how many failed."""
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    pool, failures = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")), 0
    try:
        futures = {pool.submit(run_job, job): job for job in jobs}
        for count, future in enumerate(as_completed(futures), start=1):
            if error := future.exception():
                failures, outcome = failures + 1, f"failed with {error!r}"
            else:
                records.add_runs(future.result(), path)
                outcome = f"returned {[run.mean_return for run in future.result()]}"
            print(f"{count}/{len(jobs)} {futures[future]} {outcome}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    return failures


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["adapter", "ppo"])
    parser.add_argument(
        "--problems",
        nargs="+",
        choices=[*HALVES, *PROBLEMS],
        default=HALVES,
        help="problems or halves",
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--budgets", nargs="+", type=int, default=BUDGETS, help="in steps")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="processes of one core")
    parser.add_argument("--runs", type=Path, default=records.RUNS, help="the record, a CSV file")
    parser.add_argument("--report", action="store_true", help="score what is there; run nothing")
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    names = [name for name in PROBLEMS if {name, PROBLEMS[name].half} & set(options.problems)]
    failures = 0
    if not options.report:
        print(describe("gymnasium"))
        done = records.read_runs(options.runs)
        jobs = missing_jobs(done, options.variants, names, options.seeds, options.budgets)
        failures = run_jobs(jobs, options.jobs, options.runs)
    references, runs = records.references(names), records.read_runs(options.runs)
    runs = [run for run in runs if run.problem in names and run.seed in options.seeds]
    for budget in options.budgets:
        print(f"\nAfter {budget:,} steps: the mean score, and the range of the seeds.\n")
        print_scores([run for run in runs if run.budget == budget], references, options.variants)
    if SB3_DEFAULTS.keys() & options.variants:
        print("\nSB3's defaults have one run, scored at the first update at or after each budget.")
    if failures:
        sys.exit(f"{failures} jobs failed. Repeat the command to try them again.")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit("The finished jobs are recorded. Repeat the command to go on.")
