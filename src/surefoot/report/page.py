"""An evaluation as one HTML page for someone who decides. It needs no network and no scripts.

Its charts are boxes placed by percentages, so their text keeps its size on a phone.
"""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from surefoot.maths.intervals import Interval
from surefoot.report.text import number, printable
from surefoot.report.verdict import (
    Table,
    judge,
    limit_cell,
    means_table,
    signed,
    span,
    sweep_table,
    sweeps_of,
)
from surefoot.rollout.estimates import PairedDifference
from surefoot.rollout.evaluation import Evaluation, SweepPoint

WORST_SHOWN = 10
_MOST_BARS = 200  # More episodes are drawn as this many evenly spaced ones.

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 56rem;
  margin: 0 auto; padding: 1rem 1rem 3rem; overflow-wrap: break-word; print-color-adjust: exact }
h1 { font-size: 1.45rem; line-height: 1.3; margin: 0 0 .6rem }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .3rem }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem }
p { margin: .4rem 0 }
header { border-left: .4rem solid; padding: 1rem 1.2rem; margin-top: 1rem }
header.good { border-color: #1a7f4b; background: #edf8f1 }
header.unsure { border-color: #b7791f; background: #fdf6e7 }
header.bad { border-color: #c0392b; background: #fcefed }
.note, .axis { color: #556070; font-size: .88rem }
.axis { display: flex; justify-content: space-between; gap: 1rem }
.scroll { overflow-x: auto; margin: .8rem 0 }
table { border-collapse: collapse; width: 100%; font-size: .9rem }
th, td { text-align: left; vertical-align: top; padding: .35rem .7rem .35rem 0;
  border-bottom: 1px solid #dde2e8 }
td:first-child { max-width: 18rem }
.bars { display: flex; position: relative; height: 11rem; margin: .3rem 0 }
.bars div { flex: 1; position: relative }
.bars i { position: absolute; left: 8%; right: 8%; background: #1a7f4b }
.bars i.lost { background: #c0392b }
.bars hr { position: absolute; left: 0; right: 0; margin: 0; border: 0; border-top: 1px solid }
.ranges { display: grid; grid-template-columns: fit-content(45%) 1fr; column-gap: .8rem;
  font-size: .9rem; margin: .8rem 0 }
.ranges > span { padding: .2rem 0; min-width: 0 }
.track { position: relative; border-bottom: 1px solid #edf0f3; color: #1f5fbf }
.track.baseline { color: #7a8494 }
.track.over { color: #c0392b }
.track * { position: absolute; top: 50%; background: currentColor }
.track i { height: 4px; margin-top: -2px }
.track b { width: 12px; height: 12px; margin: -6px; border-radius: 50% }
.track u { top: 0; bottom: -1px; width: 2px; margin-left: -1px; color: #1c2430 }
.mark { position: relative; height: 1.5rem }
.mark span { position: absolute; transform: translateX(-50%); white-space: nowrap }
@media (max-width: 32rem) { table, .ranges { font-size: .8rem } h1 { font-size: 1.2rem } }
"""


class Range(NamedTuple):
    """One row of a chart of means and their intervals."""

    label: str
    mean: float
    interval: Interval
    style: str = ""  # "baseline", or "over" a limit


def page_of(evaluation: Evaluation, facts: Mapping[str, object]) -> str:
    """`facts` say what was evaluated, such as the environment's name."""
    headline, grounds, tone = judge(evaluation)
    parts = [f'<header class="{tone}">', _tag("h1", headline), *(_tag("p", one) for one in grounds)]
    parts += ["</header>", _tag("h2", "The figures"), _table(means_table(evaluation))]
    parts.append(
        _note(
            "The return is the sum of an episode's rewards, and higher is better. An interval "
            "shows how far the mean may be from that of many more episodes of the same kind. It "
            "says nothing about how well the simulation matches the real thing."
        )
    )
    if difference := evaluation.difference:
        parts += _differences(difference)
    if evaluation.limits:
        parts += _limits(evaluation)
    parts += _worst(evaluation)
    for name, points in sweeps_of(evaluation).items():
        parts += _sweep(name, points)
    parts.append(_tag("h2", "What was evaluated"))
    parts += [f"<p>{_tag('b', name)}: {_text(value)}</p>" for name, value in facts.items()]
    head = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,">\n{_tag("title", headline)}\n<style>{_STYLE}</style>'
    )
    return "\n".join([head, *parts, "</html>\n"])


def _differences(difference: PairedDifference) -> list[str]:
    gains = np.sort(difference.by_episode)
    gains = gains[np.linspace(0, len(gains) - 1, min(len(gains), _MOST_BARS)).round().astype(int)]
    top, bottom = max(gains[-1], 0.0), min(gains[0], 0.0)
    scale = 100 / (top - bottom or 1.0)
    bars = [
        f'<div><i class="{"lost" if gain < 0 else "won"}" style="top: '
        f'{(top - max(gain, 0)) * scale:.2f}%; height: {abs(gain) * scale:.2f}%"></i></div>'
        for gain in gains
    ]
    ends = _tag("span", f"worst {signed(gains[0])}") + _tag("span", f"best {signed(gains[-1])}")
    label = f"Mean gain {signed(difference.mean)} ({span(difference.interval)})"
    return [
        _tag("h2", "Against the baseline, episode by episode"),
        _note(
            "Each bar is the policy's return minus the baseline's in one episode, from the worst "
            "to the best. Above the line, the policy won."
        ),
        f'<div class="bars">{"".join(bars)}<hr style="top: {top * scale:.2f}%"></div>',
        f'<div class="axis">{ends}</div>',
        _ranges([Range(label, difference.mean, difference.interval)], (0.0, "no gain")),
    ]


def _limits(evaluation: Evaluation) -> list[str]:
    parts = [
        _tag("h2", "Limits"),
        _note(
            "A limit is on the mean over episodes of a number's sum in an episode. It is shown to "
            "be kept if the whole interval is left of the line."
        ),
    ]
    for name, check in evaluation.limits.items():
        parts.append(_tag("h3", f"{name}, at most {check.limit:g}"))
        if check.status == "absent":
            parts.append(_tag("p", "The environment never reported it, so it was not checked."))
            continue
        style = "over" if check.is_over else ""
        rows = [Range(f"Policy: {limit_cell(check)}", check.mean, check.interval, style)]
        if evaluation.baseline:
            other = evaluation.baseline.limits[name]
            rows.append(
                Range(f"Baseline: {limit_cell(other)}", other.mean, other.interval, "baseline")
            )
        sums = np.array(evaluation.sums(name))
        highest = _name_of(evaluation, int(sums.argmax()))
        parts.append(_ranges(rows, (check.limit, f"limit {check.limit:g}")))
        if over := int((sums > check.limit).sum()):
            parts.append(
                _note(
                    f"The policy's sum was over {check.limit:g} in {over:,} of {len(sums):,} "
                    f"episodes. The highest was {number(sums.max())}, in {highest}."
                )
            )
    return parts


def _worst(evaluation: Evaluation) -> list[str]:
    baseline, difference = evaluation.baseline, evaluation.difference
    kind = "scenario" if evaluation.labels else "episode"
    order = np.argsort(difference.by_episode if difference else evaluation.returns, kind="stable")
    sums = {name: evaluation.sums(name) for name in evaluation.limits if evaluation.has_info(name)}
    table = [[kind, "return", *(["baseline", "gain"] if baseline else []), *sums, "seed"]]
    for i in order[:WORST_SHOWN].tolist():
        row = [_name_of(evaluation, i), number(evaluation.returns[i]) + " cut" * evaluation.cut[i]]
        if baseline and difference:
            row += [number(baseline.returns[i]), signed(difference.by_episode[i])]
        table.append([*row, *(number(own[i]) for own in sums.values()), str(evaluation.seeds[i])])
    measure = "did worst against the baseline" if baseline else "had its lowest returns"
    return [_tag("h2", f"The worst {kind}s"), _note(f"Here the policy {measure}."), _table(table)]


def _sweep(name: str, points: Sequence[SweepPoint]) -> list[str]:
    rows = []
    for _, value, own in points:
        drawn = own.difference or own
        is_over = any(check.is_over for check in own.limits.values())
        label = f"{name} = {value}{', over a limit' if is_over else ''}"
        rows.append(Range(label, drawn.mean, drawn.interval, "over" if is_over else ""))
    has_baseline = points[0].evaluation.baseline is not None
    figure = "gain over the baseline" if has_baseline else "return"
    parts = [
        _tag("h2", f"If {name} changes"),
        _note(f"The same episodes, with each value. The chart shows the policy's mean {figure}."),
        _ranges(rows, (0.0, "no gain") if has_baseline else None),
        _table(sweep_table(points)),
    ]
    for _, value, own in points:
        headline, _, tone = judge(own)
        if own.verdict and tone != "good":
            parts.append(f"<p>{_tag('b', f'{name} = {value}')}: {_text(headline)}</p>")
    return parts


def _ranges(rows: Sequence[Range], line: tuple[float, str] | None) -> str:
    """Means as dots and intervals as bars, on one scale, with a labelled line across them."""
    values = [value for row in rows for value in (row.mean, *row.interval)]
    values = list(filter(math.isfinite, [*values, line[0]] if line else values))
    low, high = min(values, default=0.0), max(values, default=0.0)

    def place(value: float) -> float:
        return float(np.clip(15 + 70 * (value - low) / (high - low or 1.0), 0, 100))

    across = f'<u style="left: {place(line[0]):.2f}%"></u>' if line else ""
    cells = []
    for label, mean, interval, style in rows:
        left, right = map(place, interval)
        cells.append(
            f'{_tag("span", label)}<div class="track {style}">{across}'
            f'<i style="left: {left:.2f}%; width: {right - left:.2f}%"></i>'
            f'<b style="left: {place(mean):.2f}%"></b></div>'
        )
    if line:
        mark = f'<span style="left: {place(line[0]):.2f}%">{_text(line[1])}</span>'
        cells.append(f'<span></span><div class="mark note">{mark}</div>')
    return f'<div class="ranges">{"".join(cells)}</div>'


def _name_of(evaluation: Evaluation, episode: int) -> str:
    return evaluation.labels[episode] if evaluation.labels else f"episode {episode + 1}"


def _table(table: Table) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(_tag(tag, cell) for cell in cells)}</tr>"

    rows = [row("th", table[0]), *(row("td", cells) for cells in table[1:])]
    return '<div class="scroll"><table>\n' + "\n".join(rows) + "\n</table></div>"


def _note(text: str) -> str:
    return f'<p class="note">{_text(text)}</p>'


def _tag(name: str, text: object) -> str:
    return f"<{name}>{_text(text)}</{name}>"


def _text(value: object) -> str:
    return html.escape(printable(value))
