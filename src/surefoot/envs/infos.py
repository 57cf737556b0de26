"""Success and other numbers from an environment's infos: by step, and summed up by episode.

A step is a row of 1 + k numbers: its success, and the values of k keys. A summary of consecutive
steps is a row of 1 + 2 k: the last step's success, each key's sum, and each key's last value. In
both, NaN stands for a value that the environment did not give.
"""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError

SUCCESS_KEYS = ("is_success", "success")


def success_in(info: Any) -> float:
    """1 or 0. An environment may use these keys for something that is no flag, which is ignored."""
    for key in SUCCESS_KEYS if isinstance(info, Mapping) else ():
        if (value := as_number(info.get(key))) is not None and not math.isnan(value):
            return float(value != 0)
    return math.nan


def values_in(info: Any, keys: Sequence[str]) -> list[float]:
    """The number under each key."""
    values = []
    for key in keys:
        given = info.get(key) if isinstance(info, Mapping) else None
        if (value := as_number(given)) is None:
            raise _no_number(key, given)
        values.append(value)
    return values


def _no_number(key: str, given: Any) -> DataError:
    return DataError(
        f"info[{key!r}] is {reprlib.repr(given)}, and info_keys needs one number there"
    )


def as_number(value: Any) -> float | None:
    """A number or an array of one as a float, and None as NaN. Anything else gives None."""
    if isinstance(value, float | int):
        return float(value)
    if value is None:
        return math.nan
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None


def batched_info(info: Any) -> Any:
    """A vector environment's info as one dict, also if it is a list with each environment's."""
    if not isinstance(info, list | tuple | np.ndarray):
        return info
    own = [one if isinstance(one, Mapping) else {} for one in info]
    batched: dict[str, Any] = {}
    for key in set().union(*own):
        batched[key] = [one.get(key) for one in own]
        batched[f"_{key}"] = np.array([key in one for one in own])
    return batched


def steps_in_batch(batched: Any, envs: Array, keys: Sequence[str]) -> Array:
    """The steps of `envs` in a vector environment's info, where "_key" tells who gave "key"."""
    steps = np.full((len(envs), 1 + len(keys)), np.nan)
    columns = [(0, key) for key in reversed(SUCCESS_KEYS)] + list(enumerate(keys, 1))
    for column, key in columns if isinstance(batched, Mapping) else ():
        if isinstance(batched.get(key), np.ndarray | list | tuple):
            rows = np.arange(len(envs))
            if f"_{key}" in batched:
                rows = np.flatnonzero(np.asarray(batched[f"_{key}"])[envs])
            values = _numbers_in_batch(batched, key, envs[rows], required=column > 0)
            given = ~np.isnan(values)
            steps[rows[given], column] = values[given] if column else values[given] != 0
    return steps


def _numbers_in_batch(batched: Any, key: str, envs: Array, *, required: bool) -> Array:
    """`as_number` of each one's value. Unless it is `required`, what is no number gives NaN."""
    values = batched[key]
    if isinstance(values, np.ndarray) and values.dtype != object:
        own = values[envs]
        if own.dtype.kind in "biuf" and own.size == len(envs):
            return own.astype(np.float64).ravel()
        numbers: list[float | None] = [None] * len(envs)
    else:
        numbers = [as_number(values[i]) for i in envs.tolist()]
    if required and None in numbers:
        raise _no_number(key, values[envs[numbers.index(None)]])
    return np.array(numbers, np.float64)


def summaries_of(steps: Array, ends: Array) -> Array:
    """A summary of each segment of `steps`. `ends` are one past their last steps."""
    starts, values = np.append(0, ends[:-1]), steps[:, 1:]
    given = ~np.isnan(values)
    last_rows = np.maximum.reduceat(np.where(given, np.arange(len(steps))[:, None], -1), starts)
    sums = np.add.reduceat(np.where(given, values, 0.0), starts)
    lasts = np.take_along_axis(values, last_rows, axis=0)
    parts = [np.where(last_rows >= 0, part, np.nan) for part in (sums, lasts)]
    return np.column_stack([steps[ends - 1, 0], *parts])


def joined_summaries(earlier: Array, later: Array) -> Array:
    """Row by row, the summary of a segment and the one that follows it."""
    joined, sums = np.where(np.isnan(later), earlier, later), slice(1, 1 + later.shape[1] // 2)
    both = earlier[:, sums] + later[:, sums]
    joined[:, sums] = np.where(np.isnan(both), joined[:, sums], both)
    joined[:, 0] = later[:, 0]
    return joined


def no_summaries(count: int, keys: Sequence[str]) -> Array:
    """Those of `count` episodes that have no step yet."""
    return np.full((count, 1 + 2 * len(keys)), np.nan)


def success_rate_of(summaries: Array) -> float:
    """An episode that does not say counts as a failure: many environments speak only of success."""
    return float(np.nansum(summaries[:, 0]) / len(summaries))


def means_of(summaries: Array, keys: Sequence[str]) -> dict[str, float]:
    """KEY_sum and KEY_last, each as the mean over the episodes that have it."""
    means = {}
    for index, key in enumerate(keys):
        for name, column in ((f"{key}_sum", 1 + index), (f"{key}_last", 1 + len(keys) + index)):
            if (given := ~np.isnan(summaries[:, column])).any():
                means[name] = float(summaries[given, column].mean())
    return means
