"""Learning curves and the diagnostics sheet."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from surefoot.core.files import write_atomically
from surefoot.maths.intervals import standard_error
from surefoot.report.history import Groups, RunHistory
from surefoot.report.text import printable, shown_columns
from surefoot.rollout.summaries import natural_order
from surefoot.training.metrics_log import is_recorded

_POINTS = 400
_MOST_LARGE_PANELS = 12
_RETURNS = {"mean_return": "training return, last 100 episodes", "eval_mean": "evaluation return"}
_SUCCESS = {"success_rate": "training success rate", "eval_success_rate": "evaluation success rate"}
_DIAGNOSTICS = (
    *("mean_length", "entropy", "kl", "clip_fraction", "explained_variance", "value_loss"),
    *("policy_loss", "grad_norm", "learning_rate", "kl_coef", "actual_improvement", "backtracks"),
    *("cg_residual", "skipped_steps", "rollout_seconds", "update_seconds"),
)
_SHOWN_UNLESS_ZERO = ("kl_coef", "skipped_steps")
_LOGARITHMIC = ("value_loss", "kl_coef", "cg_residual", "rollout_seconds", "update_seconds")
_STYLE: Any = {"svg.fonttype": "none", "axes.grid": True, "grid.alpha": 0.3}
_LEGEND: Any = {"loc": "outside lower center", "frameon": False}
_LETTER_WIDTH, _LINE_HEIGHT, _HANDLE_WIDTH = 0.085, 0.22, 0.7  # in a legend, in inches


def draw_curves(groups: Groups, path: Path) -> None:
    """For each environment: returns, success rates, infos and what hooks have recorded."""
    panels = [
        (f"{env}: {title}", column, by_label)
        for env, by_label in groups.items()
        for column, title in (_main_titles(by_label) | _SUCCESS | _own_titles(by_label)).items()
        if column == "mean_return" or _has(by_label, column)
    ]
    if len(panels) > _MOST_LARGE_PANELS:
        if len(groups) == 1:  # Its name in the first title is enough.
            prefix = f"{next(iter(groups))}: "
            panels[1:] = [
                (title.removeprefix(prefix), column, own) for title, column, own in panels[1:]
            ]
        _draw(panels, path, across=4, size=(3.8, 2.4))
    else:
        _draw(panels, path, across=2, size=(6.0, 3.8 if len(panels) <= 4 else 2.8))


def _main_titles(by_label: dict[str, list[RunHistory]]) -> dict[str, str]:
    """Returns, also by group. A game between rivals has its rating and its results instead."""
    runs = [one for histories in by_label.values() for one in histories]
    columns = sorted({column for one in runs for row in one.rows for column in row})
    if "eval_rating" in columns:
        titles = {"eval_rating": "rating, with the random player at 0"}
        for column in columns:
            if game := re.fullmatch(r"eval_against/(.*)/(.*)_(win|loss)", column):
                titles[column] = f"{game[3]} rate as {game[2]} against {game[1]}"
        return titles
    groups = [column.removeprefix("groups/") for column in columns if column.startswith("groups/")]
    titles = dict(_RETURNS)
    for name in groups if len(groups) > 1 else ():
        titles[f"groups/{name}"] = f"training return of {name}"
        titles[f"eval_groups/{name}"] = f"evaluation return of {name}"
    return titles


def _own_titles(by_label: dict[str, list[RunHistory]]) -> dict[str, str]:
    """The columns whose names the user chose."""
    runs = [one for histories in by_label.values() for one in histories]
    columns = sorted(
        {column for one in runs for row in one.rows for column in row}, key=natural_order
    )
    infos = shown_columns(column for column in columns if column.startswith("info/"))
    criteria = {str(one.settings.get("best_by")).removeprefix("min:") for one in runs}
    infos += [column for column in columns if column.startswith("info/") and column in criteria]
    costs = {}
    for name in dict.fromkeys(name for one in runs for name in one.limits):
        costs[f"limits/{name}_sum"] = f"{name} per training episode"
        costs[f"eval_limits/{name}_sum"] = f"{name} per evaluation episode"
        infos = [
            own for own in infos if own in criteria or own.rpartition("_")[0] != f"info/{name}"
        ]
    return costs | {column: column for column in (*infos, *filter(is_recorded, columns))}


def draw_diagnostics(groups: Groups, path: Path) -> None:
    """A panel for each metric that tells how the updates went."""
    several = len(groups) > 1
    by_label = {
        f"{env} {label}" if several else label: histories
        for env, own in groups.items()
        for label, histories in own.items()
    }
    costs = (name for runs in by_label.values() for one in runs for name in one.limits)
    columns = *_DIAGNOSTICS, *dict.fromkeys(f"limits/{name}_multiplier" for name in costs)
    panels = [(name, name, by_label) for name in columns if _has(by_label, name)]
    _draw(panels, path, across=4, size=(3.8, 2.7))


def _has(by_label: dict[str, list[RunHistory]], column: str) -> bool:
    values = (one.series(column)[1] for histories in by_label.values() for one in histories)
    return any(v.any() if column in _SHOWN_UNLESS_ZERO else len(v) for v in values)


def _draw(
    panels: Sequence[tuple[str, str, dict[str, list[RunHistory]]]],
    path: Path,
    across: int,
    size: tuple[float, float],
) -> None:
    counts: dict[str, set[int]] = {}
    for label, histories in (item for *_, by_label in panels for item in by_label.items()):
        counts.setdefault(label, set()).add(len(histories))
    dashes = ("-", "--", ":", "-.")
    styles: dict[str, Any] = {
        label: {"color": f"C{i % 10}", "linestyle": dashes[i // 10 % 4]}
        for i, label in enumerate(counts)
    }
    across = max(1, min(across, len(panels)))
    down, width = math.ceil(len(panels) / across), size[0] * across
    seeds = {label: "/".join(map(str, sorted(own))) for label, own in counts.items()}
    labels = [f"{label} ({n} runs)" if n != "1" else label for label, n in seeds.items()]
    labels, legend_columns, legend_height = _fit_legend(labels, width)
    height = size[1] * down + 0.5 + legend_height
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # An SVG keeps such text whole.
        figure = Figure(figsize=(width, height), layout="constrained")
        for index, (title, column, by_label) in enumerate(panels, 1):
            axes = figure.add_subplot(down, across, index, xlabel="steps")
            wrapped = textwrap.fill(printable(title), round(10 * size[0]), max_lines=3)
            axes.set_title(wrapped, fontsize=11, parse_math=False)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            for label, histories in by_label.items():
                _draw_group(axes, histories, column, styles[label])
            if not axes.lines:
                axes.text(0.5, 0.5, "no value yet", ha="center", transform=axes.transAxes)
            elif column in _LOGARITHMIC and axes.dataLim.ymin > 0:
                axes.set_yscale("log")
            elif column in _SUCCESS or column.startswith("eval_against/"):
                axes.set_ylim(-0.03, 1.03)
            _draw_references(axes, [one for runs in by_label.values() for one in runs], column)
        handles = [Line2D([], [], **style) for style in styles.values()]
        heading = "Mean ± one standard error" if set(seeds.values()) != {"1"} else None
        legend = figure.legend(handles, labels, ncols=legend_columns, title=heading, **_LEGEND)
        for entry in legend.get_texts():
            entry.set_parse_math(False)
        figure.savefig(content := io.BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, content.getvalue())


def _fit_legend(labels: list[str], width: float) -> tuple[list[str], int, float]:
    """The labels, wrapped but whole, how many columns of them fit, and the height of those."""
    letters = int((width - _HANDLE_WIDTH) / _LETTER_WIDTH)
    wrapped = [textwrap.wrap(printable(label), letters, break_on_hyphens=False) for label in labels]
    longest = max((len(line) for lines in wrapped for line in lines), default=0)
    columns = max(1, int(width / (longest * _LETTER_WIDTH + _HANDLE_WIDTH)))
    tallest = max(part.sum() for part in np.array_split(list(map(len, wrapped)), columns))
    return ["\n".join(lines) for lines in wrapped], columns, _LINE_HEIGHT * tallest


def _draw_group(
    axes: Any, histories: Sequence[RunHistory], column: str, style: dict[str, Any]
) -> None:
    """The mean and its band where all runs have values, over each run by itself."""
    series = [_thinned(*own) for one in histories if len((own := one.series(column))[0])]
    if not series:
        return
    first, last = max(x[0] for x, _ in series), min(x[-1] for x, _ in series)
    alone = len(series) == 1 or first > last
    for x, y in series:
        look = {} if alone else {"alpha": 0.3, "linewidth": 0.6}
        axes.plot(x, y, marker="." if len(x) < 3 else "", **style, **look)
    if not alone:
        grid = np.linspace(first, last, _POINTS)
        values = np.array([np.interp(grid, x, y) for x, y in series])
        mean, error = values.mean(axis=0), standard_error(values)
        axes.plot(grid, mean, **style)
        axes.fill_between(grid, mean - error, mean + error, color=style["color"], alpha=0.2, lw=0)


def _draw_references(axes: Any, histories: Sequence[RunHistory], column: str) -> None:
    """A baseline among returns, and a limit among its costs, as named grey lines."""
    lines: dict[str, list[tuple[Any, Any]]] = {"baseline": [], "limit": []}
    for one in histories:
        last = one.rows[-1]["steps"]
        if column in _RETURNS and len((baseline := one.series("eval_baseline"))[0]):
            steps, means = baseline
            lines["baseline"].append(([0, *steps], [means[0], *means]))
        for name, limit in one.limits.items():
            if column.removeprefix("eval_") == f"limits/{name}_sum":
                lines["limit"].append(([0, last], [limit, limit]))
    for label, own in lines.items():
        for steps, values in own:
            axes.plot(steps, values, color="0.3", linestyle="--", linewidth=1)
        if own:
            where = {"xytext": (2, 3), "textcoords": "offset points"}
            axes.annotate(label, (0, own[0][1][0]), color="0.3", fontsize=9, **where)


def _thinned(steps: Any, values: Any) -> tuple[Any, Any]:
    """At most `_POINTS` points, each the mean of its neighbours."""
    starts = np.unique(np.linspace(0, len(steps), _POINTS, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / counts, np.add.reduceat(values, starts) / counts
