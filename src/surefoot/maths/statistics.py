"""Means and variances of data that arrives in batches."""

import math
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array


class RunningMoments(NamedTuple):
    """The float64 mean and variance of the `samples` rows seen so far.

    There is no prior: a made-up first sample at 0 would swamp the variance of data near 1e9.
    """

    samples: int
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, *shape: int) -> "RunningMoments":
        """The moments of no data."""
        return cls(0, np.zeros(shape), np.zeros(shape))

    def merged(self, rows: Array) -> "RunningMoments":
        """The moments with `rows` included."""
        total = self.samples + len(rows)
        old, new = self.samples / total, len(rows) / total
        shift = rows.mean(axis=0, dtype=np.float64) - self.mean
        within = old * self.variance + new * rows.var(axis=0, dtype=np.float64)
        return RunningMoments(total, self.mean + new * shift, within + old * new * shift * shift)


def explained_variance(predictions: Array, targets: Array) -> float:
    """1 - Var(targets - predictions) / Var(targets): 1 is perfect, 0 is as good as a constant."""
    with np.errstate(invalid="ignore", over="ignore"):
        total = float(np.var(targets, dtype=np.float64))
        left = float(np.var(targets - predictions, dtype=np.float64))
    return 1 - left / total if total > 0 else math.nan
