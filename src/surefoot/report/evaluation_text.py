"""What `surefoot eval` prints: tables, or one JSON object."""

import math
import re
import textwrap
from typing import Any

from surefoot.core.settings import without_none
from surefoot.report.text import (
    info_table,
    mean_and_std,
    number,
    percentage,
    printable,
    task_figures,
)
from surefoot.report.verdict import Table, means_table, signed, span, sweep_table, sweeps_of
from surefoot.rollout.evaluation import Evaluation

_WIDTH = 100


def evaluation_text(evaluation: Evaluation) -> str:
    """Each episode, the means with their intervals, any sweep, and last the verdict."""
    blocks = [_episode_lines(evaluation)]
    if len(means := means_table(evaluation)) > 2:
        blocks.append(_aligned(means))
    elif len(evaluation.returns) > 1:
        blocks[0].append(f"95% interval of the mean: {span(evaluation.interval)}")
    if len(evaluation.groups) > 1:
        returns = ([name, number(mean)] for name, mean in evaluation.groups.items())
        blocks.append(_aligned([["group", "mean return of an agent"], *returns]))
    if evaluation.outcomes:
        blocks.append(outcome_lines(evaluation))
    if evaluation.info:
        blocks.append(info_table(evaluation.info))
    blocks += [_aligned(sweep_table(points)) for points in sweeps_of(evaluation).values()]
    if evaluation.verdict:
        blocks.append(textwrap.wrap(evaluation.verdict, _WIDTH, break_on_hyphens=False))
    return printable("\n\n".join(map("\n".join, blocks)))


def _episode_lines(evaluation: Evaluation) -> list[str]:
    """Each episode's return and length, then mean ± std, highest and lowest."""
    baseline, difference = evaluation.baseline, evaluation.difference
    lines = [f"{'episode':>7} {'return':>12} {'length':>8}"]
    if baseline:
        lines[0] += f" {'baseline':>12} {'gain':>12}"
    for i, total in enumerate(evaluation.returns):
        line = f"{i + 1:>7} {number(total):>12} {evaluation.lengths[i]:>8,}"
        if baseline and difference:
            line += f" {number(baseline.returns[i]):>12} {signed(difference.by_episode[i]):>12}"
        if evaluation.cut[i]:
            line += " cut"
        if evaluation.labels:
            line += "  " + re.sub(r"\s+", " ", evaluation.labels[i])
        lines.append(line)
    highest, lowest = number(max(evaluation.returns)), number(min(evaluation.returns))
    lines.append(f"mean {mean_and_std(evaluation)}, highest {highest}, lowest {lowest}")
    if figures := task_figures(evaluation):
        lines.append(figures)
    return lines


def outcome_lines(evaluation: Evaluation) -> list[str]:
    """A table of the games against each opponent, from each side."""
    table = [["against", "as", "games", "won", "drawn", "lost"]]
    for opponent, by_side in evaluation.outcomes.items():
        for side, (*shares, games) in by_side.items():
            table.append([opponent, side, f"{games:,}", *map(percentage, shares)])
    return _aligned(table)


def _aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def evaluation_data(evaluation: Evaluation) -> dict[str, Any]:
    """As plain data for JSON. It leaves out what does not apply, and has None for no number."""
    own, difference = evaluation, evaluation.difference
    data: dict[str, Any] = {"returns": own.returns, "lengths": own.lengths}
    data |= {"mean": own.mean, "std": own.std}
    data |= {"min": min(own.returns), "max": max(own.returns), "interval": own.interval}
    data |= without_none(success_rate=own.success_rate, success_interval=own.success_interval)
    further = {
        "cut": any(own.cut) and own.cut,
        "info": own.info,
        "info_intervals": own.info_intervals,
        "infos": any(own.infos) and own.infos,
        "labels": own.labels,
        "groups": own.groups,
        "outcomes": {
            opponent: {side: one._asdict() for side, one in by_side.items()}
            for opponent, by_side in own.outcomes.items()
        },
        "limits": {
            name: check._asdict() | {"within": check.within} for name, check in own.limits.items()
        },
        "baseline": own.baseline and evaluation_data(own.baseline),
        "difference": difference and difference._asdict(),
        "sweep": [
            {"name": name, "value": value} | evaluation_data(result)
            for name, value, result in own.sweep
        ],
        "verdict": own.verdict,
    }
    data |= {key: value for key, value in further.items() if value}
    return {key: _finite(value) for key, value in data.items()}


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
