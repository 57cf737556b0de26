"""Plain Python and NumPy data as JSON, from which it comes back with its types."""

import json
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

PLAIN_DATA = (
    "numbers, text, None, paths, arrays and NumPy's default generator, or lists, tuples, sets, "
    "deques and dicts of those"
)

# The most numbers and texts of a value that is stored unasked.
MAX_STORED_ITEMS = 100_000

_ARRAY_KINDS = "biufU"
_COMMON_SCALARS = {type(None), bool, int, float, str, np.bool_, np.int64, np.float32, np.float64}


class NotPlainData(ValueError):
    """The message names the part that cannot be stored."""


def to_json(value: Any) -> str:
    """JSON text in which every object says which type it stands for."""
    try:
        return json.dumps(_encode(value))
    except RecursionError:
        raise NotPlainData("value that contains itself") from None


def from_json(text: str) -> Any:
    """The value that `to_json` was given. Nothing is evaluated or imported."""
    return json.loads(text, object_hook=_decode)


def storable_copies(values: Mapping[str, Any]) -> dict[str, Any]:
    """Deep copies of those values that are plain data, and not too large to store unasked.

    It is many times quicker than `to_json` or `copy.deepcopy`.
    """
    copies = {}
    for name, value in values.items():
        with suppress(NotPlainData, RecursionError):
            copies[name] = _Copier().copy(value)
    return copies


class _Copier:
    def __init__(self) -> None:
        self._items_left = MAX_STORED_ITEMS

    def copy(self, value: Any) -> Any:
        if type(value) in _COMMON_SCALARS:
            return value
        if type(value) in (list, tuple, set):
            return type(value)(self._copy_each(value))
        if type(value) is deque:
            return deque(self._copy_each(value), value.maxlen)
        if isinstance(value, dict):
            return dict(zip(self._copy_each(value), self._copy_each(value.values()), strict=True))
        if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
            self._count(value.size)
            return np.array(value)
        return from_json(to_json(value))

    def _copy_each(self, values: Collection[Any]) -> list[Any]:
        self._count(len(values))
        if _COMMON_SCALARS.issuperset(map(type, values)):
            return list(values)
        return [self.copy(value) for value in values]

    def _count(self, items: int) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise NotPlainData("value of that size")


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _ARRAY_KINDS:
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {"numpy": [value.ravel().tolist(), value.dtype.str, shape]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value))}
    if type(value) is set:
        return {"set": sorted(_encode(list(value)), key=json.dumps)}
    if type(value) is deque:
        return {"deque": [_encode(list(value)), value.maxlen]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, Path):
        return {"path": str(value)}
    if type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return {"generator": _encode(value.bit_generator.state)}
    raise NotPlainData(type(value).__name__)


def _decode(tagged: dict[str, Any]) -> Any:
    match tagged:
        case {"numpy": [numbers, dtype, shape]}:
            return _decode_array(numbers, np.dtype(dtype), shape)
        case {"tuple": items}:
            return tuple(items)
        case {"set": items}:
            return set(items)
        case {"deque": [items, maxlen]}:
            return deque(items, maxlen)
        case {"dict": pairs}:
            return dict(pairs)
        case {"path": text}:
            return Path(text)
        case {"generator": state}:
            generator = np.random.default_rng(0)
            generator.bit_generator.state = state
            return generator
    raise ValueError("a stored value has an unknown type")


def _decode_array(items: list[Any], dtype: np.dtype[Any], shape: list[int] | None) -> Any:
    """Text takes the width that it needs, so that a file cannot claim any amount of memory."""
    if dtype.kind not in _ARRAY_KINDS:
        raise ValueError("a stored array has an unknown type")
    array = np.array(items, str if dtype.kind == "U" else dtype)
    return array[0] if shape is None else array.reshape(shape)
