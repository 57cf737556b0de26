"""Reading success, and the numbers that `info_keys` choose, from an environment's infos.

A number's name is its key. In a nested dict, it is the keys that lead to it, joined by dots. One of
`info_keys` chooses the number of its name, or all the numbers in the dict of its name, and a * in
it stands for any text. So the names are known only as the infos come. NaN stands for no value.
"""

import math
import re
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError

SUCCESS_KEYS = ("is_success", "success")
WILDCARD = "*"

_LONGEST_NAME = 200
# A vector environment adds these to its infos, and flags whose keys start with an underscore.
_ADDED_BY_VECTORS = ("final_obs", "final_observation", "final_info")

InfoKeys = tuple[str, ...]


def chooses(key: str, name: str) -> bool:
    """Whether one of `info_keys` chooses the number of this name."""
    pattern = re.sub(r"[\[?]", r"[\g<0>]", key)  # Only * is special.
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def absent_keys(keys: Iterable[str], names: Iterable[str]) -> list[str]:
    """Those that choose none of these names."""
    names = list(names)
    return [key for key in keys if not any(chooses(key, name) for name in names)]


class Candidate(NamedTuple):
    """An entry of an info that is chosen, or that might be a dict with a chosen number in it."""

    key: Hashable
    name: str
    is_chosen: bool


@lru_cache(maxsize=256)  # Most environments give the same entries at every step.
def candidates(keys: InfoKeys, entries: tuple[Hashable, ...], prefix: str = "") -> list[Candidate]:
    """Among the `entries` of one dict, whose names start with `prefix`."""
    found = []
    for entry in entries:
        name = f"{prefix}{entry}"
        is_added = str(entry).startswith("_") or entry in _ADDED_BY_VECTORS
        is_fit = name.isprintable() and len(name) <= _LONGEST_NAME and not is_added
        is_chosen = name in keys or (is_fit and any(chooses(key, name) for key in keys))
        if is_chosen or (is_fit and any(_may_choose_inside(key, name) for key in keys)):
            found.append(Candidate(entry, name, is_chosen))
    return found


def _may_choose_inside(key: str, name: str) -> bool:
    start, wildcard, _ = key.partition(WILDCARD)
    return start.startswith(f"{name}.") or (bool(wildcard) and name.startswith(start))


def success_in(info: Any) -> float:
    """1 or 0. An environment may use these keys for something that is no flag, which is ignored."""
    for key in SUCCESS_KEYS if isinstance(info, Mapping) else ():
        if (value := as_number(info.get(key))) is not None and not math.isnan(value):
            return float(value != 0)
    return math.nan


def numbers_in(info: Any, keys: InfoKeys, prefix: str = "") -> dict[str, float]:
    """The chosen numbers by name. What is no number is left out, unless a key names it in full."""
    numbers: dict[str, float] = {}
    if not isinstance(info, Mapping):
        return numbers
    for entry, name, is_chosen in candidates(keys, tuple(info), prefix):
        given = info[entry]
        if isinstance(given, Mapping):
            numbers |= numbers_in(given, keys, f"{name}.")
        elif is_chosen and (number := as_number(given)) is not None:
            numbers[name] = number
        elif name in keys:
            raise _no_number(name, given)
    return numbers


def _no_number(name: str, given: Any) -> DataError:
    return DataError(
        f"info[{name!r}] is {reprlib.repr(given)}, and info_keys needs one number or a dict there"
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


def is_by_env(given: Any) -> bool:
    """Whether this has one object for each environment, and not one batch."""
    return isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object)


def batched_info(info: Any) -> Any:
    """A vector environment's info as one dict, also if it is a list with each environment's."""
    if not isinstance(info, list | tuple | np.ndarray):
        return info
    own = [one if isinstance(one, Mapping) else {} for one in info]
    batched: dict[str, Any] = {}
    for key in dict.fromkeys(key for one in own for key in one):
        batched[key] = [one.get(key) for one in own]
        batched[f"_{key}"] = np.array([key in one for one in own])
    return batched


class BatchedEntry(NamedTuple):
    """An entry of a vector environment's info, which should have a value for each environment."""

    name: str
    values: Any
    flags: tuple[Any, ...]  # Each "_key" on the way to it, which tells who gave "key".


def entries_in_batch(
    batched: Any, keys: InfoKeys, prefix: str = "", outer_flags: tuple[Any, ...] = ()
) -> Iterator[BatchedEntry]:
    """The chosen entries. This reads no array's values, so they may be tensors on a device."""
    if not isinstance(batched, Mapping):
        return
    for entry, name, is_chosen in candidates(keys, tuple(batched.keys()), prefix):
        values, flags = batched[entry], outer_flags
        if f"_{entry}" in batched:
            flags += (batched[f"_{entry}"],)
        if is_by_env(values) and any(isinstance(one, Mapping) for one in values):
            values = batched_info(values)
        if isinstance(values, Mapping):
            yield from entries_in_batch(values, keys, f"{name}.", flags)
        elif is_chosen:
            yield BatchedEntry(name, values, flags)


def success_entries(batched: Any) -> list[BatchedEntry]:
    """The entries that may tell of success. A later one counts over an earlier one."""
    entries = {entry.name: entry for entry in entries_in_batch(batched, SUCCESS_KEYS)}
    return [entries[key] for key in reversed(SUCCESS_KEYS) if key in entries]


def read_successes(batched: Any, wanted: Array, successes: Array) -> None:
    """Write `success_in` of the `wanted` environments, which are flags, into `successes`."""
    for entry in success_entries(batched):
        envs, numbers = _numbers_of(entry, wanted, is_required=False)
        given = ~np.isnan(numbers)
        successes[envs[given]] = numbers[given] != 0


def read_numbers(batched: Any, keys: InfoKeys, wanted: Array, by_name: dict[str, Array]) -> None:
    """The same for `numbers_in`. `by_name` gets an array for each name that it lacks."""
    for entry in entries_in_batch(batched, keys):
        envs, numbers = _numbers_of(entry, wanted, is_required=entry.name in keys)
        if not np.isnan(numbers).all():
            by_name.setdefault(entry.name, np.full(len(wanted), np.nan))[envs] = numbers


def _numbers_of(entry: BatchedEntry, wanted: Array, *, is_required: bool) -> tuple[Array, Array]:
    """The wanted environments that gave the entry, and their numbers."""
    name, values, flags = entry
    is_array = isinstance(values, np.ndarray) and values.ndim > 0
    is_batch = is_array or isinstance(values, list | tuple)
    if not is_batch or len(values) != len(wanted):
        if is_batch and is_required:
            raise DataError(f"info[{name!r}] has {len(values)} values for {len(wanted)} copies")
        return np.zeros(0, np.intp), np.zeros(0)
    for gave in flags:
        wanted = wanted & np.asarray(gave, bool)
    envs = np.flatnonzero(wanted)
    if is_array and values.dtype != object:
        own = values[envs]
        if own.dtype.kind in "biuf" and own.size == len(envs):
            return envs, own.astype(np.float64).ravel()
        numbers: list[float | None] = [None] * len(envs)
    else:
        numbers = [as_number(values[i]) for i in envs.tolist()]
    if is_required and None in numbers:
        raise _no_number(name, values[envs[numbers.index(None)]])
    return envs, np.array(numbers, np.float64)
