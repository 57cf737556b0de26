"""An evaluation's verdict in plain words, and the tables behind it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from surefoot.maths.intervals import Interval, share_interval
from surefoot.report.text import number, percentage, shown_columns
from surefoot.rollout.estimates import LimitCheck, PairedDifference
from surefoot.rollout.evaluation import Evaluation, SweepPoint

Tone = Literal["good", "unsure", "bad"]
Table = list[list[str]]  # a head row and the rest

FEW_EPISODES = 30  # With fewer, an interval is too narrow for a skewed figure.


class Verdict(NamedTuple):
    """One sentence that may be quoted alone, and those that give its grounds."""

    headline: str
    grounds: list[str]
    tone: Tone


def verdict_of(evaluation: Evaluation) -> str:
    """All its sentences, or nothing if there is neither a baseline nor a limit."""
    if not (evaluation.baseline or evaluation.limits):
        return ""
    headline, grounds, _ = judge(evaluation)
    return " ".join([headline, *grounds])


def judge(evaluation: Evaluation) -> Verdict:
    """A policy is called better only if the whole interval is above 0 and it keeps every limit."""
    difference, baseline = evaluation.difference, evaluation.baseline
    grounds = [_difference_sentence(difference, evaluation)] if difference else []
    for name in evaluation.limits:
        grounds.append(_limit_sentences(name, evaluation))
    for who, own in (("policy", evaluation), ("baseline", baseline)):
        if own and any(own.cut):
            grounds.append(
                f"{sum(own.cut):,} of the {who}'s episodes were cut before their end, so those "
                "count only up to there."
            )
    if (count := len(evaluation.returns)) < FEW_EPISODES:
        grounds.append(f"With only {_counted(count, evaluation)}, a rare bad one may be missing.")
    headline, tone = _headline(evaluation)
    return Verdict(headline, grounds, tone)


def _headline(evaluation: Evaluation) -> tuple[str, Tone]:
    difference = evaluation.difference
    limits, limits_tone = _limits_clause(evaluation)
    if difference is None:
        if limits:
            return f"The policy {limits}.", limits_tone
        return (
            f"The policy's mean return is {with_interval(evaluation.mean, evaluation.interval)}.",
            "unsure",
        )
    tone = _tone_of(difference)
    if tone == "good" and limits_tone != "good":
        return f"The policy has a higher return than the baseline, but it {limits}.", limits_tone
    words = {
        "good": "The policy is better than the baseline",
        "unsure": "The policy is not shown to be better or worse than the baseline",
        "bad": "The policy has a lower return than the baseline",
    }[tone]
    headline = f"{words}, and it {limits}." if limits else f"{words}."
    return headline, "bad" if limits_tone == "bad" else tone


def _tone_of(difference: PairedDifference) -> Tone:
    low, high = difference.interval
    return "good" if low > 0 else "bad" if high < 0 else "unsure"


def _limits_clause(evaluation: Evaluation) -> tuple[str, Tone]:
    """Such as "breaks the limit on unmet". It names every limit that is not surely kept."""
    checks, clauses = evaluation.limits, []
    for status, words in (
        ("broken", "breaks"),
        ("probably broken", "probably breaks"),
        ("probably within", "is not shown to keep"),
        ("absent", "could not be checked against"),
    ):
        if names := [name for name in checks if checks[name].status == status]:
            clauses.append(f"{words} the limit on {', '.join(names)}")
    if clauses:
        is_broken = any(check.is_over for check in checks.values())
        return " and ".join(clauses), "bad" if is_broken else "unsure"
    return (f"keeps the limit on {', '.join(checks)}" if checks else ""), "good"


def _difference_sentence(difference: PairedDifference, evaluation: Evaluation) -> str:
    count, (low, high) = len(evaluation.returns), difference.interval
    if not math.isfinite(high - low):
        sureness = "There are too few for an interval, so 0 is not ruled out."
    elif _tone_of(difference) == "unsure":
        sureness = f"The 95% interval, {span(difference.interval)}, includes 0."
    else:
        sureness = f"The 95% interval, {span(difference.interval)}, excludes 0."
    return (
        f"Over the same {_counted(count, evaluation)}, its return minus the baseline's is "
        f"{signed(difference.mean)} on average. {sureness} "
        f"It won {round(difference.won * count):,} and lost {round(difference.lost * count):,}."
    )


def _limit_sentences(name: str, evaluation: Evaluation) -> str:
    check, count = evaluation.limits[name], len(evaluation.returns)
    if check.status == "absent":
        return f"No step's info had {name!r}, so check that the environment reports it."
    side = "within" if check.within else "over"
    text = f"Its {name} is {number(check.mean)} on average, {side} the limit of {check.limit:g}."
    if not math.isfinite(check.interval[1]):
        text += " There are too few episodes for an interval, so the limit is not ruled out."
    elif check.status.startswith("probably"):
        text += f" But the 95% interval, {span(check.interval)}, includes the limit."
    elif not any(evaluation.sums(name)):
        share = percentage(math.ceil(100 * share_interval(0, count)[1]) / 100)
        text += f" It was 0 every time, but may still occur in up to {share} of episodes."
    if evaluation.baseline:
        other = evaluation.baseline.limits[name]
        text += f" The baseline's is {number(other.mean)} ({other.status})."
    return text


def _counted(count: int, evaluation: Evaluation) -> str:
    return f"{count:,} {'scenario' if evaluation.labels else 'episode'}{'s' * (count != 1)}"


def signed(value: float) -> str:
    """Such as +1.25."""
    return f"+{number(value)}" if value > 0 else number(value)


def span(interval: Interval) -> str:
    """Such as "1.2 to 3.4"."""
    low, high = interval
    return f"{number(low)} to {number(high)}" if math.isfinite(high - low) else "too few to tell"


def with_interval(mean: float, interval: Interval) -> str:
    """Such as "2.3 (1.2 to 3.4)"."""
    return f"{number(mean)} ({span(interval)})"


def _share_with_interval(share: float, interval: Interval) -> str:
    return f"{percentage(share)} ({interval[0]:.0%} to {interval[1]:.0%})"


def limit_cell(check: LimitCheck) -> str:
    """Such as "2.3 (1.2 to 3.4), probably within"."""
    if check.status == "absent":
        return "never reported"
    return f"{with_interval(check.mean, check.interval)}, {check.status}"


def means_table(evaluation: Evaluation) -> Table:
    """Each mean with its interval, for the policy and any baseline."""
    columns = [_means_of(own) for own in (evaluation, evaluation.baseline) if own]
    names = dict.fromkeys(name for column in columns for name in column)
    table = [["mean (95% interval)", "policy", "baseline"][: 1 + len(columns)]]
    table += [[name, *(column.get(name, "-") for column in columns)] for name in names]
    if difference := evaluation.difference:
        won = _share_with_interval(difference.won, difference.won_interval)
        table[2:2] = [["gain over baseline", _gain_cell(difference), ""], ["episodes won", won, ""]]
    return table


def _gain_cell(difference: PairedDifference) -> str:
    return f"{signed(difference.mean)} ({span(difference.interval)})"


def _means_of(evaluation: Evaluation) -> dict[str, str]:
    cells = {"return": with_interval(evaluation.mean, evaluation.interval)}
    if evaluation.success_rate is not None and (interval := evaluation.success_interval):
        cells["success"] = _share_with_interval(evaluation.success_rate, interval)
    for name, check in evaluation.limits.items():
        cells[f"{name} (limit {check.limit:g})"] = limit_cell(check)
    intervals = evaluation.info_intervals
    for name in shown_columns(evaluation.info):
        cells[name] = with_interval(evaluation.info[name], intervals[name])
    return cells


def sweeps_of(evaluation: Evaluation) -> dict[str, list[SweepPoint]]:
    """The points of each name that was swept."""
    sweeps: dict[str, list[SweepPoint]] = {}
    for point in evaluation.sweep:
        sweeps.setdefault(point.name, []).append(point)
    return sweeps


def sweep_table(points: Sequence[SweepPoint]) -> Table:
    """A row for each value of one name."""
    rows = []
    for name, value, own in points:
        row = {name: str(value), "policy's return": with_interval(own.mean, own.interval)}
        if own.baseline and (difference := own.difference):
            row["baseline's return"] = with_interval(own.baseline.mean, own.baseline.interval)
            outcome = {"good": "higher", "unsure": "unclear", "bad": "lower"}[_tone_of(difference)]
            row["gain over baseline"] = f"{_gain_cell(difference)}, {outcome}"
        if own.success_rate is not None and (interval := own.success_interval):
            row["success"] = _share_with_interval(own.success_rate, interval)
        for key, check in own.limits.items():
            row[f"{key} (limit {check.limit:g})"] = limit_cell(check)
        rows.append(row)
    names = list(dict.fromkeys(name for row in rows for name in row))
    return [names, *([row.get(name, "-") for name in names] for row in rows)]
