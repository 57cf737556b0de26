"""Numbers and users' text, as they are shown."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `surefoot --help` imports this file, and must not wait for NumPy.
    from surefoot.rollout.evaluation import Evaluation

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FEW_NAMES = 3  # of numbers from the infos


def printable(text: object) -> str:
    """Text with its control characters spelt out, so that a terminal cannot act on them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def spreadsheet_text(text: str) -> str:
    """With an apostrophe before a sign that a spreadsheet would take for the start of a formula."""
    return re.sub(r"^(?='*\s*[=+\-@])", "'", text)


def number(value: float) -> str:
    """A return, to about the precision that matters."""
    if math.isnan(value):
        return "-"
    return f"{value:,.1f}" if 10 <= abs(value) < 1e9 or value == 0 else f"{value:.3g}"


def duration(seconds: float) -> str:
    """Such as 0:42 or 1:05:00."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """A head row and the rest, padded to line up in a terminal. Cells are not escaped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in ruled)


def mean_and_std(evaluation: "Evaluation") -> str:
    """Such as 1,267.0 ± 35.2."""
    return f"{number(evaluation.mean)} ± {number(evaluation.std)}"


def task_figures(evaluation: "Evaluation", shown: Iterable[str] = ()) -> str:
    """Such as "success 80%, fuel_mean 0.5, 2 of 10 episodes cut", or nothing if there are none.

    `shown` are the figures of its `info` to include.
    """
    figures = [f"{name} {number(evaluation.info[name])}" for name in shown]
    if evaluation.success_rate is not None:
        figures.insert(0, f"success {percentage(evaluation.success_rate)}")
    if any(evaluation.cut):
        figures.append(f"{sum(evaluation.cut)} of {len(evaluation.cut)} episodes cut")
    return ", ".join(figures)


def by_name(info: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """From {"fuel_sum": 3.0} to {"fuel": {"sum": 3.0}}."""
    grouped: dict[str, dict[str, float]] = {}
    for column, value in info.items():
        name, _, figure = column.rpartition("_")
        grouped.setdefault(name, {})[figure] = value
    return grouped


def shown_columns(columns: Iterable[str]) -> list[str]:
    """Which of the infos' columns to plot or tabulate: all for a few names, and else the means.

    A mean per step comes first, since a sum also grows when episodes merely get longer. An older
    run has no means, so there the sum stands in.
    """
    grouped, shown = by_name(dict.fromkeys(columns, 0.0)), []
    for name, own in grouped.items():
        figures = [figure for figure in ("mean", "sum", "max", "last") if figure in own]
        count = len(figures) if len(grouped) <= _FEW_NAMES else 1
        shown += [f"{name}_{figure}" for figure in figures[:count]]
    return shown


def info_table(info: Mapping[str, float]) -> list[str]:
    """The lines of a table with a row for each name and a column for each figure."""
    grouped = by_name(info)
    rows = [["info", *next(iter(grouped.values()))]]
    rows += [[name, *map(number, own.values())] for name, own in grouped.items()]
    width = max(len(row[0]) for row in rows)
    return [row[0].ljust(width) + "".join(f" {cell:>10}" for cell in row[1:]) for row in rows]


def in_columns(values: Mapping[str, float], width: int) -> list[str]:
    """Lines of at most `width` characters, in which the names and their values read downwards."""
    longest = max(map(len, values))
    cells = [f"{name:<{longest}} {number(value):>9}" for name, value in values.items()]
    across = max(1, (width + 3) // (max(map(len, cells)) + 3))
    down = math.ceil(len(cells) / across)
    return ["   ".join(cells[row::down]) for row in range(down)]


def percentage(share: float) -> str:
    """Only none and all are shown as 0% and 100%."""
    return f"{share:.0%}" if 0.01 <= share <= 0.99 or share in (0, 1) else f"{100 * share:g}%"
