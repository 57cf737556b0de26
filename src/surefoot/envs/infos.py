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
            raise DataError(
                f"info[{key!r}] is {reprlib.repr(given)}, and info_keys needs one number there"
            )
        values.append(value)
    return values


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


def step_in_batch(batched: Any, env: int, keys: Sequence[str]) -> list[float]:
    """One environment's step in a vector environment's info, where "_key" tells who gave "key"."""
    info = {}
    for key in (*SUCCESS_KEYS, *keys) if isinstance(batched, Mapping) else ():
        is_batch = isinstance(batched.get(key), np.ndarray | list | tuple)
        if is_batch and (f"_{key}" not in batched or batched[f"_{key}"][env]):
            info[key] = batched[key][env]
    return [success_in(info), *values_in(info, keys)]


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
