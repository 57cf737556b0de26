"""The setting `best_by`: which of two evaluations is the better."""

import math
import re
from typing import Any, NamedTuple

from surefoot.core.validators import Validator
from surefoot.rollout.evaluation import Evaluation
from surefoot.rollout.summaries import FIGURES

_FORM = re.compile(
    f"return|(?P<lowest>min:)?(?P<name>success_rate|info/(?P<key>.+)_({'|'.join(FIGURES)}))"
)


class Score(NamedTuple):
    """What is compared of an evaluation."""

    value: float | None  # None if it has no such figure, or if only the return counts
    mean_return: float
    is_overstated: bool = False  # by an episode that was cut while it was losing return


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
        return Score(value, evaluation.mean, is_overstated)

    def is_as_good(self, new: Score, old: Score) -> bool:
        """The return decides between equal values. Of equal scores, the new has learnt more.

        An overstated return loses to any other. An episode that is cut while it gains, as when a
        pole stays up, would only have returned more.
        """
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
