"""What some episodes show: a mean's interval, a paired difference, and whether a limit is kept."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from surefoot.maths.intervals import UNKNOWN, Interval, mean_interval, share_interval

_ROUNDING = 1e-9  # Numbers that differ by this share of their size are taken as equal.


class PairedDifference(NamedTuple):
    """A policy's returns minus a baseline's, in the same episodes."""

    mean: float
    interval: Interval
    won: float  # the share of episodes with a higher return than the baseline's
    lost: float  # The rest are ties.
    won_interval: Interval
    by_episode: list[float]

    def __repr__(self) -> str:
        return f"PairedDifference(mean={self.mean}, interval={self.interval}, won={self.won})"


class LimitCheck(NamedTuple):
    """The mean episode sum of one of the infos' numbers, against the most that it may be.

    It is "within" or "broken" only if the whole interval says so. It is "absent" if no step had the
    key, and its mean is then NaN.
    """

    limit: float
    mean: float
    interval: Interval
    status: Literal["within", "probably within", "probably broken", "broken", "absent"]

    @property
    def within(self) -> bool:
        """Whether the mean is at or under the limit. `status` says how sure that is."""
        return self.status in ("within", "probably within")

    @property
    def is_over(self) -> bool:
        """Whether the mean is over the limit."""
        return self.mean > self.limit and not self.within


def figure_interval(values: Sequence[float]) -> Interval:
    """For the mean of a figure of each episode. One that stops at 0 is taken never to be less."""
    array = np.array(values)
    if set(values) == {0, 1}:
        return share_interval(int(array.sum()), len(array))
    low, high = mean_interval(array)
    return (max(low, 0.0) if np.isfinite(low) and array.min() == 0 else low), high


def paired_difference(own: Sequence[float], baseline: Sequence[float]) -> PairedDifference:
    """Pairing removes the luck of an episode that both have shared."""
    gains = np.subtract(own, baseline)
    gains[np.abs(gains) <= _ROUNDING * np.abs(baseline)] = 0.0
    wins, losses, count = int((gains > 0).sum()), int((gains < 0).sum()), len(gains)
    return PairedDifference(
        mean=float(gains.mean()),
        interval=mean_interval(gains),
        won=wins / count,
        lost=losses / count,
        won_interval=share_interval(wins, count),
        by_episode=gains.tolist(),
    )


def check_limit(limit: float, sums: Sequence[float], *, is_reported: bool) -> LimitCheck:
    """`sums` are by episode. `is_reported` is whether the environment is known to give the key."""
    if not is_reported:
        return LimitCheck(limit, np.nan, UNKNOWN, "absent")
    mean, (low, high) = float(np.mean(sums)), figure_interval(sums)
    most = limit + _ROUNDING * abs(limit)
    if mean <= most:
        return LimitCheck(limit, mean, (low, high), "within" if high <= most else "probably within")
    return LimitCheck(limit, mean, (low, high), "broken" if low > most else "probably broken")
