"""Which of two evaluations is the better: first by any limits, and then by `best_by`."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from surefoot.core.validators import Validator
from surefoot.rollout.estimates import LimitCheck
from surefoot.rollout.evaluation import Evaluation
from surefoot.rollout.summaries import FIGURES

_FORM = re.compile(
    f"return|(?P<lowest>min:)?(?P<name>success_rate|info/(?P<key>.+)_({'|'.join(FIGURES)}))"
)


def highest_mean(check: LimitCheck) -> float:
    """The upper end of a cost's interval, or its mean if the episodes are too few for one."""
    return check.interval[1] if math.isfinite(check.interval[1]) else check.mean


def excesses(checks: Mapping[str, LimitCheck]) -> dict[str, float]:
    """By how much each mean cost may be over its limit. Those that are within are left out."""
    over = {name: highest_mean(check) - check.limit for name, check in checks.items()}
    return {name: gap for name, gap in over.items() if gap > 0 and checks[name].status != "within"}


def is_further_over(checks: Mapping[str, LimitCheck], others: Mapping[str, LimitCheck]) -> bool:
    """Each limit has a vote from -1 to 1, which does not depend on its cost's unit."""
    own, other = excesses(checks), excesses(others)
    pairs = ((own.get(name, 0.0), other.get(name, 0.0)) for name in own | other)
    return math.fsum((first - second) / (first + second) for first, second in pairs) > 0


class Score(NamedTuple):
    """What is compared of an evaluation."""

    value: float | None  # None if it has no such figure, or if only the return counts
    mean_return: float
    is_overstated: bool = False  # by an episode that was cut while it was losing return
    limits: Mapping[str, LimitCheck] = {}


class Criterion(NamedTuple):
    """A column of metrics.csv, and whether less of it is better."""

    name: str = "return"
    info_key: str | None = None
    lowest: bool = False

    def score_of(self, evaluation: Evaluation, *, has_own_cap: bool) -> Score:
        """A cap of the user's own is part of the task, so the episodes that it cuts are whole."""
        episodes = zip(evaluation.returns, evaluation.cut, strict=True)
        is_overstated = not has_own_cap and any(cut and total < 0 for total, cut in episodes)
        value = evaluation.info.get(self.name.removeprefix("info/"))
        if self.name == "success_rate":
            value = evaluation.success_rate
        return Score(value, evaluation.mean, is_overstated, evaluation.limits)

    def is_as_good(self, new: Score, old: Score) -> bool:
        """The return decides between equal values. Of equal scores, the new has learnt more.

        Before all that, the one that is less far over its limits wins. An overstated return loses
        to any other. An episode that is cut while it gains, as when a pole stays up, would only
        have returned more.
        """
        if is_further_over(new.limits, old.limits):
            return False
        if is_further_over(old.limits, new.limits):
            return True
        return self._order(new) >= self._order(old)

    def _order(self, score: Score) -> tuple[float, bool, float]:
        rank = -math.inf
        if score.value is not None and not math.isnan(score.value):
            rank = -score.value if self.lowest else score.value
        return rank, not score.is_overstated, score.mean_return


def parse_criterion(text: str) -> Criterion:
    """Read a `best_by`, or raise `ValueError`."""
    if not (match := _FORM.fullmatch(text)):
        raise ValueError
    return Criterion(match["name"] or "return", match["key"], bool(match["lowest"]))


def _to_best_by(value: Any) -> str:
    text: str = str.strip(value)
    parse_criterion(text)
    return text


BEST_BY = Validator(
    "return, success_rate, info/KEY_mean, info/KEY_sum, info/KEY_max or info/KEY_last, with min: "
    "before a figure to minimise",
    _to_best_by,
)
