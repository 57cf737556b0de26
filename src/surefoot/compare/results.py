"""A comparison's table and plot."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.compare.grid import Job
from surefoot.compare.schedule import score_of, task_figures_of
from surefoot.core.files import write_atomically
from surefoot.maths.intervals import confidence_interval, interquartile_mean
from surefoot.report.history import Groups, read_history
from surefoot.report.text import markdown_table, number, printable, shown_columns, spreadsheet_text
from surefoot.training.run_folder import METRICS

MARKDOWN, CSV, PLOT = "results.md", "results.csv", "curves.png"


class Result(NamedTuple):
    """One variant on one environment. A failed seed has no score."""

    env: str
    label: str
    scores: dict[int, float | None]
    figures: list[dict[str, float]]  # from `task_figures_of`, for each finished seed

    def mean_of(self, name: str) -> float | None:
        """Of one of those figures. A run that reports no share, where others do, had none."""
        if not name.startswith("info/") and any(name in one for one in self.figures):
            return float(np.mean([one.get(name, 0.0) for one in self.figures]))
        known = [one[name] for one in self.figures if name in one]
        return float(np.mean(known)) if known else None

    def summary(self) -> list[float | None]:
        """The mean, the interquartile mean, and the ends of the mean's interval."""
        known = np.array([score for score in self.scores.values() if score is not None])
        ends = confidence_interval(known) if len(known) > 1 else (None, None)
        return [float(known.mean()), interquartile_mean(known), *ends] if len(known) else [None] * 4


def write_results(jobs: Sequence[Job], out: Path) -> str:
    """Write the tables and the plot, and return the Markdown."""
    from surefoot.report.plots import draw_curves

    by_env: dict[str, dict[str, Result]] = {}
    groups: Groups = {}
    for job in jobs:
        score, folder = score_of(job, out), job.folder(out)
        own = by_env.setdefault(job.env, {})
        result = own.setdefault(job.label, Result(job.env, job.label, {}, []))
        result.scores[job.seed] = score
        if score is not None:
            result.figures.append(task_figures_of(job, out))
        if score is not None and (folder / METRICS).exists():
            groups.setdefault(job.env, {}).setdefault(job.label, []).append(read_history(folder))
    results = [result for own in by_env.values() for result in own.values()]
    write_atomically(out / CSV, _csv(results).encode("utf-8-sig"))
    write_atomically(out / MARKDOWN, (text := _markdown(results)).encode())
    if groups:
        draw_curves(groups, out / PLOT)
    return text


def _figure_names(results: Sequence[Result]) -> list[str]:
    each = (name for result in results for figures in result.figures for name in figures)
    return list(dict.fromkeys(each))


def _markdown(results: Sequence[Result]) -> str:
    infos = [name for name in _figure_names(results) if name.startswith("info/")]
    others = [name for name in _figure_names(results) if name not in infos]
    rows = [
        ["Environment", "Variant", "Mean", "IQM", "95% interval", "By seed", *map(_escaped, others)]
    ]
    for result in results:
        figures = [*result.summary(), *map(result.mean_of, others)]
        mean, middle, low, high, *means = ("-" if x is None else number(x) for x in figures)
        each = " / ".join("failed" if x is None else number(x) for x in result.scores.values())
        interval = "-" if low == "-" else f"{low} to {high}"
        rows.append([*map(_escaped, result[:2]), mean, middle, interval, each, *means])
    tables = [rows, _info_rows(results, shown_columns(infos))] if infos else [rows]
    return "\n".join(map(markdown_table, tables))


def _info_rows(results: Sequence[Result], names: Sequence[str]) -> list[list[str]]:
    """A row for each figure and a column for each variant, since the figures may be many."""
    by_run = {(result.env, result.label): result for result in results}
    labels = list(dict.fromkeys(result.label for result in results))
    rows = [["Environment", "Figure", *map(_escaped, labels)]]
    for env in dict.fromkeys(result.env for result in results):
        for name in names:
            own = (by_run.get((env, label)) for label in labels)
            means = [result.mean_of(name) if result else None for result in own]
            if any(mean is not None for mean in means):
                cells = ("-" if mean is None else number(mean) for mean in means)
                rows.append([_escaped(env), _escaped(name), *cells])
    return rows


def _escaped(text: object) -> str:
    return re.sub(r"([\\|`*<\[\]&]|\b_|_\b)", r"\\\1", _line(text))


def _csv(results: Sequence[Result]) -> str:
    writer, seeds = csv.writer(text := io.StringIO()), results[0].scores
    columns = ["env", "variant", "finished", "failed", "mean", "iqm", "ci_low", "ci_high"]
    writer.writerow(
        columns + [f"seed_{seed}" for seed in seeds] + (others := _figure_names(results))
    )
    for result in results:
        names = [spreadsheet_text(_line(name)) for name in result[:2]]
        scores = list(result.scores.values())
        failed = scores.count(None)
        figures = [*result.summary(), *scores, *map(result.mean_of, others)]
        writer.writerow([*names, len(scores) - failed, failed, *figures])
    return text.getvalue()


def _line(text: object) -> str:
    return printable(text).replace("\n", " ")
