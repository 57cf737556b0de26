"""Normalising observations by running statistics."""

import math
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.maths.mirror import Mirror
from surefoot.policy import acting
from surefoot.spaces import Observations
from surefoot.spaces.observations import ObservationLayout, RowColumns

# For a column that has never varied, times its square if that is over 1. Rounding it to float32
# later must not look like a signal.
_CONSTANT_EPSILON = 1e-8

_NUMBERS_IN_CACHE = 2**15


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

    @classmethod
    def from_list(cls, stored: list[float]) -> "RunningMoments":
        """The inverse of `as_list`."""
        samples, mean, variance = stored
        return cls(int(samples), np.array(mean), np.array(variance))

    def as_list(self) -> list[float]:
        """The moments of single numbers, for a file's header."""
        return [self.samples, float(self.mean), float(self.variance)]

    def merged(self, rows: Array) -> "RunningMoments":
        """The moments with `rows` included."""
        total = self.samples + len(rows)
        old, new = self.samples / total, len(rows) / total
        mean, variance = _mean_and_variance(rows)
        shift, within = mean - self.mean, old * self.variance + new * variance
        return RunningMoments(total, self.mean + new * shift, within + old * new * shift * shift)

    def pooled(self, groups: Array) -> "RunningMoments":
        """For each column, the moments of all the columns that have its label in `groups`."""
        _, first, group, sizes = np.unique(
            groups, return_index=True, return_inverse=True, return_counts=True
        )
        origin = self.mean[first][group]  # so that equal means stay exactly as they are
        mean = origin + (np.bincount(group, self.mean - origin) / sizes)[group]
        variance = np.bincount(group, self.variance + (self.mean - mean) ** 2) / sizes
        return RunningMoments(self.samples, mean, variance[group])


def _mean_and_variance(rows: Array) -> tuple[Array, Array]:
    """Of each column. Sums are quickest along contiguous memory, so the rows are transposed."""
    columns, step = np.empty(rows.shape[::-1]), max(_NUMBERS_IN_CACHE // max(rows[0].size, 1), 16)
    for first in range(0, len(rows), step):
        columns[..., first : first + step] = rows[first : first + step].T
    # Measuring from the first row keeps a sum's rounding from giving a constant column a variance.
    columns -= rows[:1].T
    mean = columns.mean(axis=-1)
    columns -= mean[..., None]
    return rows[0] + mean, np.square(columns, out=columns).mean(axis=-1)


class Normaliser(NamedTuple):
    """clip((x - mean) / sqrt(variance + epsilon), ±clip). Before any data, everything is 0.

    Columns with one label in `groups` have one mean and variance, such as a channel's cells.
    With a `mirror`, the statistics are those of the data together with its mirror image. Each
    feature of a set's `rows` has one mean and variance, of the `rows_seen` that were present.
    """

    moments: RunningMoments
    clip: float = 10.0
    epsilon: float = 1e-24  # Only the rounding noise of a float64 near 0 is below its root.
    skipped: tuple[int, ...] = ()  # the columns that pass unchanged
    finer_than_float32: tuple[int, ...] = ()  # those whose signal an export's float32 would blur
    groups: Array | None = None
    mirror: Mirror | None = None
    rows: RowColumns | None = None
    rows_seen: int = 0

    def checked(self) -> "Normaliser":
        """Itself, or a `ValueError` if a file gave it impossible numbers."""
        samples, mean, variance = self.moments
        finite = np.isfinite([mean, variance]).all() and 0 < self.epsilon < math.inf
        known = all(0 <= column < len(mean) for column in (*self.skipped, *self.finer_than_float32))
        if self.groups is not None:
            known &= bool(((self.groups >= 0) & (self.groups < len(mean))).all())
        known &= self.rows_seen >= 0
        if not (finite and known and samples >= 0 and variance.min() >= 0 and self.clip > 0):
            raise ValueError("the normaliser is out of range")
        return self

    def merged(self, observations: Array) -> "Normaliser":
        """The normaliser that has also seen `observations`."""
        if self.rows:
            return self._merged_by_feature(self.rows, observations)
        moments = self.moments.merged(observations)
        if self.groups is not None:
            moments = moments.pooled(self.groups)
        if self.mirror is not None:
            symmetric = self.mirror.symmetric_moments(moments.mean, moments.variance)
            moments = RunningMoments(moments.samples, *symmetric)
        finer = {*self.finer_than_float32, *_blurred_by_float32(observations, moments)}
        return self._replace(moments=moments, finer_than_float32=tuple(sorted(finer)))

    def _merged_by_feature(self, rows: RowColumns, observations: Array) -> "Normaliser":
        """The context's columns are merged as any are, and the present rows as samples."""
        columns = np.arange(observations.shape[1])
        own, others = columns[rows.values].reshape(rows.count, -1), np.delete(columns, rows.values)
        values = observations[:, rows.values].reshape(len(observations), *own.shape)
        present = values[rows.present(observations)]
        samples, mean, variance = self.moments
        mean, variance, finer = mean.copy(), variance.copy(), set(self.finer_than_float32)
        for where, seen, data in (
            (others[None], samples, observations[:, others]),
            (own, self.rows_seen, present),
        ):
            if data.size:
                moments = RunningMoments(seen, mean[where[0]], variance[where[0]]).merged(data)
                mean[where], variance[where] = moments.mean, moments.variance
                finer.update(where[:, _blurred_by_float32(data, moments)].ravel().tolist())
        return self._replace(
            moments=RunningMoments(samples + len(observations), mean, variance),
            finer_than_float32=tuple(sorted(finer)),
            rows_seen=self.rows_seen + len(present),
        )


def _blurred_by_float32(observations: Array, moments: RunningMoments) -> list[int]:
    """The columns that vary little beside their mean, and that hold more than a float32 does."""
    narrow = np.flatnonzero(np.abs(moments.mean) > 1000 * np.sqrt(moments.variance))
    seen = observations[:, narrow]
    with np.errstate(over="ignore"):
        return list(map(int, narrow[(seen.astype(np.float32) != seen).any(axis=0)]))


class ObservationEncoder:
    """Turns raw observations into a network's inputs: normalised, and choices one-hot.

    `table` has each observed number's offset, scale, low, high, choices, first input and flag, as
    kernels read them.
    """

    def __init__(self, layout: ObservationLayout, normaliser: Normaliser | None) -> None:
        self._width, ones = layout.width, np.ones(layout.size)
        unchanged = [layout.starts, ones, -math.inf * ones, math.inf * ones]
        flags = layout.rows.flag_columns(layout.size) if layout.rows else -ones
        table = np.stack([*unchanged, layout.choices, layout.input_at, flags])
        if normaliser is not None:
            samples, mean, variance = normaliser.moments
            floor = np.where(variance > 0, 0.0, _CONSTANT_EPSILON * np.maximum(mean**2, 1))
            scale = (samples > 0) / np.sqrt(variance + np.maximum(normaliser.epsilon, floor))
            limit, normalised = normaliser.clip * ones, layout.continuous.copy()
            if normaliser.groups is not None:
                # On a board of n cells, a single piece is √n standard deviations from the mean.
                sizes = np.bincount(normaliser.groups)[normaliser.groups]
                limit = np.maximum(limit, np.sqrt(sizes))
            normalised[list(normaliser.skipped)] = False
            table[:4] = np.where(normalised, [mean, scale, -limit, limit], table[:4])
        self.table = table

    def encode(self, raw: Observations) -> tuple[Observations, int]:
        """The inputs, and the first invalid row or else `acting.ALL_VALID`."""
        numbers = np.empty((len(raw.numbers), self._width), np.float32)
        return raw._replace(numbers=numbers), acting.encode(raw.numbers, self.table, numbers)
