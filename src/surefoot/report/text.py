"""Numbers and users' text, as they are shown."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `surefoot --help` imports this file, and must not wait for NumPy.
    from surefoot.rollout.evaluation import Evaluation

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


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


def task_figures(evaluation: "Evaluation") -> str:
    """Such as "success 80%, fuel_sum 12.5, 2 of 10 episodes cut", or nothing if there are none."""
    figures = [f"{printable(name)} {number(mean)}" for name, mean in evaluation.info.items()]
    if evaluation.success_rate is not None:
        figures.insert(0, f"success {percentage(evaluation.success_rate)}")
    if any(evaluation.cut):
        figures.append(f"{sum(evaluation.cut)} of {len(evaluation.cut)} episodes cut")
    return ", ".join(figures)


def percentage(share: float) -> str:
    """Only none and all are shown as 0% and 100%."""
    return f"{share:.0%}" if 0.01 <= share <= 0.99 or share in (0, 1) else f"{100 * share:g}%"


def episode_table(evaluation: "Evaluation") -> str:
    """Each episode's return and length, then mean ± std, highest and lowest."""
    lines = [f"{'episode':>7} {'return':>12} {'length':>8}"]
    episodes = zip(evaluation.returns, evaluation.lengths, evaluation.cut, strict=True)
    for i, (total, length, cut) in enumerate(episodes, 1):
        lines.append(f"{i:>7} {number(total):>12} {length:>8,}{' cut' if cut else ''}")
    highest, lowest = number(max(evaluation.returns)), number(min(evaluation.returns))
    lines.append(f"mean {mean_and_std(evaluation)}, highest {highest}, lowest {lowest}")
    if figures := task_figures(evaluation):
        lines.append(figures)
    return "\n".join(lines)
