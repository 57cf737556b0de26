"""Success and the infos' numbers, summed up by episode."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs.infos import chooses

FIGURES = ("mean", "sum", "max", "last")  # of each number over an episode, as in "fuel_mean"
MOST_NAMES = 500  # Further numbers are left out. An environment may make up new names for ever.

_SUM, _LAST, _MAX, _COUNT = _TOTALS = range(4)


class Summaries(NamedTuple):
    """A row for each episode, or for each run of consecutive steps.

    With k names, a row has 1 + 4 k numbers: the last step's success, then each name's sum, each
    one's last value, each one's highest value, and for each the count of steps that gave it. All
    are NaN for what no step gave.
    """

    names: tuple[str, ...]
    rows: Array

    @classmethod
    def empty(cls, count: int) -> "Summaries":
        """Of episodes that have no step yet."""
        return cls((), np.full((count, 1), np.nan))

    @classmethod
    def of_segments(
        cls, successes: Array, numbers: Mapping[str, Array], ends: Array
    ) -> "Summaries":
        """`successes` and `numbers` are by step. `ends` are one past the segments' last steps."""
        names, starts = tuple(sorted(numbers)), np.append(0, ends[:-1])
        values = np.array([numbers[name] for name in names]).reshape(len(names), len(successes))
        given = ~np.isnan(values)
        last_steps = np.maximum.reduceat(given * np.arange(len(successes)), starts, axis=1)
        sums = np.add.reduceat(np.where(given, values, 0.0), starts, axis=1)
        lasts = np.take_along_axis(values, last_steps, axis=1)
        highest = np.fmax.reduceat(values, starts, axis=1)
        counts = np.add.reduceat(given, starts, axis=1, dtype=np.float64)
        totals = np.where(counts > 0, [sums, lasts, highest, counts], np.nan)
        return cls._of_totals(names, successes[ends - 1], totals.transpose(2, 0, 1))

    @classmethod
    def concatenate(cls, parts: Sequence["Summaries"]) -> "Summaries":
        """The rows of all, in order."""
        names = all_names(parts)
        return cls(names, np.concatenate([part.with_names(names).rows for part in parts]))

    @classmethod
    def _of_totals(cls, names: tuple[str, ...], successes: Array, totals: Array) -> "Summaries":
        flat = totals.reshape(len(successes), len(_TOTALS) * len(names))
        return cls(names, np.column_stack([successes, flat]))

    @property
    def successes(self) -> Array:
        return self.rows[:, 0]

    @property
    def _totals(self) -> Array:
        return self.rows[:, 1:].reshape(len(self.rows), len(_TOTALS), len(self.names))

    def given_names(self) -> tuple[str, ...]:
        """Those that some row has."""
        is_given = ~np.isnan(self._totals[:, _LAST]).all(axis=0)
        return tuple(self.names[column] for column in np.flatnonzero(is_given))

    def sums(self, name: str) -> Array:
        """Each row's sum of a number, which is 0 if none of its steps gave it."""
        sums = self.with_names((name,))._totals[:, _SUM, 0]
        return np.where(np.isnan(sums), 0.0, sums)

    def select(self, rows: slice | Array) -> "Summaries":
        return self._replace(rows=self.rows[rows])

    def with_names(self, names: tuple[str, ...]) -> "Summaries":
        """The same rows with the columns of these names."""
        if names == self.names:
            return self
        totals = np.full((len(self.rows), len(_TOTALS), len(names)), np.nan)
        for column, name in enumerate(names):
            if name in self.names:
                totals[:, :, column] = self._totals[:, :, self.names.index(name)]
        return self._of_totals(names, self.successes, totals)

    def with_rows(self, rows: Array, new: "Summaries") -> "Summaries":
        """A copy in which `new` has replaced these rows. It has the names of `new`."""
        replaced = self.with_names(new.names).rows.copy()
        replaced[rows] = new.rows
        return Summaries(new.names, replaced)

    def followed_by(self, later: "Summaries") -> "Summaries":
        """Row by row, the summary of these steps and those that come next."""
        names = all_names([self, later])
        first, second = self.with_names(names)._totals, later.with_names(names)._totals
        joined = first + second
        joined[:, _LAST] = second[:, _LAST]
        joined[:, _MAX] = np.maximum(first[:, _MAX], second[:, _MAX])
        joined = np.where(np.isnan(first[:, _LAST, None]), second, joined)
        joined = np.where(np.isnan(second[:, _LAST, None]), first, joined)
        return self._of_totals(names, later.successes, joined)

    def success_rate(self) -> float:
        """An episode that does not say is a failure: many environments speak only of success."""
        return float(np.nansum(self.successes) / len(self.rows))

    def figures(self, keys: Sequence[str]) -> dict[str, float]:
        """Each name's `FIGURES` in the order of `keys`, as means over the rows that have them."""
        by_row = self._figures_by_row()
        with np.errstate(invalid="ignore"):  # What no row has is 0 / 0.
            means = np.nansum(by_row, axis=2) / (~np.isnan(by_row)).sum(axis=2)
        by_name = dict(zip(self.names, means.tolist(), strict=True))
        return {
            f"{name}_{figure}": mean
            for name in _in_order_of(tuple(keys), self.names)
            for figure, mean in zip(FIGURES, by_name[name], strict=True)
        }

    def figures_of_each(self) -> list[dict[str, float]]:
        """Each row's `FIGURES`, for the names that it has."""
        columns = [f"{name}_{figure}" for name in self.names for figure in FIGURES]
        rows = self._figures_by_row().reshape(len(columns), len(self.rows)).T.tolist()
        pairs = (zip(columns, row, strict=True) for row in rows)
        return [{name: value for name, value in row if not math.isnan(value)} for row in pairs]

    def _figures_by_row(self) -> Array:
        """Of shape (names, `FIGURES`, rows)."""
        sums, lasts, highest, counts = self._totals.transpose(1, 2, 0)
        return np.stack([sums / counts, sums, highest, lasts], axis=1)


def all_names(parts: Iterable[Summaries]) -> tuple[str, ...]:
    """Sorted, so that they do not depend on which worker met them first."""
    names = dict.fromkeys(name for part in parts for name in part.names)
    return tuple(sorted(list(names)[:MOST_NAMES]))


def natural_order(name: str) -> str:
    """A key for sorting, by which joint_2 comes before joint_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


@lru_cache(maxsize=8)
def _in_order_of(keys: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    known = sorted(names, key=natural_order)
    return tuple(dict.fromkeys(name for key in keys for name in known if chooses(key, name)))
