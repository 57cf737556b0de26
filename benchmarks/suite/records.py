"""The suite's two CSV files: each run's return, and the returns that score 0 and 1."""

from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from paper.records import read_rows, write_rows
from suite.evaluation import controller_return, random_return
from suite.problems import PROBLEMS

FOLDER = Path(__file__).parent
RUNS, REFERENCES = FOLDER / "runs.csv", FOLDER / "references.csv"


class Run(NamedTuple):
    """`seconds` is the CPU time of the training, with any compiling and without the evaluation."""

    variant: str
    problem: str
    budget: int
    seed: int
    mean_return: float
    seconds: float


class Reference(NamedTuple):
    """The mean returns that score 0 and 1."""

    random: float
    controller: float

    def score(self, mean_return: float) -> float:
        return (mean_return - self.random) / (self.controller - self.random)


def score(problem_name: str, mean_return: float) -> float:
    """0 for random actions and 1 for the controller. A policy can be outside that range."""
    return references([problem_name])[problem_name].score(mean_return)


def references(names: list[str], path: Path = REFERENCES) -> dict[str, Reference]:
    """The references of these problems, measured and stored unless the file has them."""
    known = {name: Reference(float(low), float(high)) for name, low, high in read_rows(path)}
    for name in names:
        if name not in known:
            returns = random_return(PROBLEMS[name]), controller_return(PROBLEMS[name])
            known[name] = Reference(*map(rounded, returns))
            rows = [[problem, *reference] for problem, reference in sorted(known.items())]
            write_rows(path, [["problem", *Reference._fields], *rows])
    return {name: known[name] for name in names}


def read_runs(path: Path = RUNS) -> list[Run]:
    return [
        Run(variant, problem, int(budget), int(seed), float(mean_return), float(seconds))
        for variant, problem, budget, seed, mean_return, seconds in read_rows(path)
    ]


def add_runs(runs: list[Run], path: Path = RUNS) -> None:
    """Add runs to the file as it is now, which another command may have changed."""
    with FileLock(path.with_suffix(".lock")):
        latest = {run[:4]: run for run in [*read_runs(path), *runs]}
        write_rows(path, [Run._fields, *sorted(latest.values())])


def rounded(mean_return: float) -> float:
    return float(f"{mean_return:.6g}")
