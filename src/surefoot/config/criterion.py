"""The setting `best_by`: which of two evaluations is the better."""

import math
import re
from typing import Any, NamedTuple

from surefoot.core.validators import Validator
from surefoot.rollout.evaluation import Evaluation

_FORM = re.compile(r"return|(?P<lowest>min:)?(?P<name>success_rate|info/(?P<key>.+)_(sum|last))")


class Score(NamedTuple):
    """What is compared of an evaluation."""

    value: float | None  # None if it has no such figure, or if only the return counts
    mean_return: float


class Criterion(NamedTuple):
    """A column of metrics.csv, and whether less of it is better."""

    name: str = "return"
    info_key: str | None = None
    lowest: bool = False

    def value_in(self, evaluation: Evaluation) -> float | None:
        """Its figure in an evaluation."""
        if self.name == "success_rate":
            return evaluation.success_rate
        return evaluation.info.get(self.name.removeprefix("info/"))

    def is_as_good(self, new: Score, old: Score) -> bool:
        """The return decides between equal values. Of equal scores, the new has learnt more."""
        return (self._rank(new), new.mean_return) >= (self._rank(old), old.mean_return)

    def _rank(self, score: Score) -> float:
        if score.value is None or math.isnan(score.value):
            return -math.inf
        return -score.value if self.lowest else score.value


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
    "return, success_rate, info/KEY_sum or info/KEY_last, with min: before a figure to minimise",
    _to_best_by,
)
