"""Plain Python and NumPy data as JSON, from which it comes back with its types."""

import json
import math
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

PLAIN_DATA = (
    "numbers, text, None, paths, arrays and NumPy's default generator, or lists, tuples, sets, "
    "deques and dicts of those"
)

# The most numbers and texts of a value that is stored unasked.
MAX_STORED_ITEMS = 100_000


class NotPlainData(ValueError):
    """The message names the part that cannot be stored."""


def to_json(value: Any, max_items: float = math.inf) -> str:
    """JSON text in which every object says which type it stands for."""
    try:
        return json.dumps(_Encoder(max_items).encode(value))
    except RecursionError:
        raise NotPlainData("value that contains itself") from None


def stored_json(value: Any) -> str | None:
    """The same, or None for a value that is not plain data or is too large to store unasked."""
    try:
        return to_json(value, MAX_STORED_ITEMS)
    except NotPlainData:
        return None


def from_json(text: str) -> Any:
    """The value that `to_json` was given. Nothing is evaluated or imported."""
    return json.loads(text, object_hook=_decode)


class _Encoder:
    def __init__(self, max_items: float) -> None:
        self._items_left = max_items

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
            self._count(value.size)
            shape = value.shape if isinstance(value, np.ndarray) else None
            return {"numpy": [value.ravel().tolist(), value.dtype.str, shape]}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return self._encode_each(value)
        if type(value) is tuple:
            return {"tuple": self._encode_each(value)}
        if type(value) is set:
            return {"set": sorted(self._encode_each(value), key=json.dumps)}
        if type(value) is deque:
            return {"deque": [self._encode_each(value), value.maxlen]}
        if isinstance(value, dict):
            pairs = zip(self._encode_each(value), self._encode_each(value.values()), strict=True)
            return {"dict": list(pairs)}
        if isinstance(value, Path):
            return {"path": str(value)}
        if type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return {"generator": self.encode(value.bit_generator.state)}
        raise NotPlainData(type(value).__name__)

    def _encode_each(self, values: Iterable[Any]) -> list[Any]:
        listed = list(values)
        self._count(len(listed))
        return [self.encode(value) for value in listed]

    def _count(self, items: int) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise NotPlainData("value of that size")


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
    if dtype.kind not in "biufU":
        raise ValueError("a stored array has an unknown type")
    array = np.array(items, str if dtype.kind == "U" else dtype)
    return array[0] if shape is None else array.reshape(shape)
