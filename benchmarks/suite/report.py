"""The suite's scores as a Markdown table."""

from collections import defaultdict
from statistics import fmean

from machine import header, row
from suite.problems import HALVES, PROBLEMS
from suite.records import Reference, Run


def print_scores(runs: list[Run], references: dict[str, Reference], variants: list[str]) -> None:
    """One budget's runs: a row for each problem in `references`, and the mean of each half."""
    scores = defaultdict(list)
    for run in runs:
        scores[run.variant, run.problem].append(references[run.problem].score(run.mean_return))
    header("Problem", *variants)
    for half in HALVES:
        names = [name for name in references if PROBLEMS[name].half == half]
        for name in names:
            row(name, *(_format_seeds(scores[variant, name]) for variant in variants))
        if names:
            columns = [[scores[variant, name] for name in names] for variant in variants]
            row(f"**Mean, {half}**", *map(_format_mean, columns))


def _format_seeds(scores: list[float]) -> str:
    if not scores:
        return ""
    return f"{fmean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f}, n={len(scores)})"


def _format_mean(scores_by_problem: list[list[float]]) -> str:
    """Blank while a problem has no run, since a mean of the others could not be compared."""
    if not all(scores_by_problem):
        return ""
    return f"**{fmean(map(fmean, scores_by_problem)):.2f}**"
