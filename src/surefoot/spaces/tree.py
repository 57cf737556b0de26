"""A space as a tree whose leaves are arrays and whose branches are Dict and Tuple, and as JSON."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Space, Tuple

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, EnvError, SettingError

MAX_SPACE_SIZE = 100_000  # a network's inputs besides pixels, or its outputs
MAX_PIXELS = 30_000_000
MAX_DEPTH = 32


class Leaf(NamedTuple):
    """One array in an element of a space, and the keys and indices that lead to it."""

    path: tuple[str | int, ...]
    space: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        """Such as ['arm'][0], or nothing if the leaf is the whole space."""
        return "".join(f"[{key!r}]" for key in self.path)

    @property
    def one_hot(self) -> bool:
        """Whether its numbers are choices among categories."""
        return isinstance(self.space, Discrete | MultiDiscrete)

    @property
    def choices(self) -> Array:
        """For each number, how many categories it chooses among: 0 if it is not a choice."""
        if self.one_hot:
            counts = self.space.n if isinstance(self.space, Discrete) else self.space.nvec
            return np.ravel(counts).astype(np.int64)
        return np.zeros(self.size, np.int64)

    @property
    def starts(self) -> Array:
        """For each number, the value of its first category, or 0."""
        starts: Array = np.zeros(self.size) + np.ravel(getattr(self.space, "start", 0))
        return starts

    @property
    def width(self) -> int:
        """How many of a network's inputs or outputs stand for it."""
        return sum(self.choices.tolist()) if self.one_hot else self.size

    def pick(self, element: Any) -> Any:
        """This leaf's part of an element, or of a batch."""
        for key in self.path:
            element = element[key]
        return element


class SequenceRows(Leaf):
    """A Sequence of Boxes, as one Box with room for the most rows that it may have."""

    def pick(self, element: Any) -> Array:
        sequences, single = sequences_in(self, element)
        padded, (room, *shape) = np.zeros((len(sequences), *self.shape)), self.shape
        for rows, sequence in zip(padded, sequences, strict=True):
            if len(sequence) > room:
                raise DataError(
                    f"observation{self.label} has {len(sequence):,} rows, but max_rows is {room:,}."
                    " Raise max_rows to the most that it can have"
                )
            if any(np.shape(row) != tuple(shape) for row in sequence):
                raise DataError(f"observation{self.label} must hold rows of shape {tuple(shape)}")
            if len(sequence):
                rows[: len(sequence)] = sequence
        return padded[0] if single else padded


class SequenceFlags(Leaf):
    """Which of those rows it has. Its path is the Sequence's with one more key."""

    rows: SequenceRows

    def pick(self, element: Any) -> Array:
        sequences, single = sequences_in(self.rows, element)
        flags = np.arange(self.size) < np.array([[len(sequence)] for sequence in sequences])
        return flags[0] if single else flags


def sequences_in(leaf: SequenceRows, element: Any) -> tuple[Any, bool]:
    """The leaf's sequences in an element or in a batch, and whether that was one element."""
    found = Leaf.pick(leaf, element)
    is_batch = len(found) > 0 and (np.ndim(found[0]) >= len(leaf.shape) or not np.size(found[0]))
    return (found, False) if is_batch else ([found], True)


def leaves_of(
    space: Any, role: str, path: tuple[str | int, ...] = (), *, max_rows: int = 1
) -> Iterator[Leaf]:
    """The leaves in order. A space that is not supported is refused by name.

    An observation's Sequence of Boxes is two leaves, which have room for `max_rows`.
    """
    leaf = Leaf(path, space)
    if len(path) > MAX_DEPTH:
        raise EnvError(f"The {role} space is nested over {MAX_DEPTH} deep. Flatten it.")
    if isinstance(space, Dict | Tuple):
        parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        for key, part in parts:
            if not isinstance(key, str | int):
                raise EnvError(f"The {role} space has the key {key!r}. Use strings as keys.")
            yield from leaves_of(part, role, (*path, key), max_rows=max_rows)
    elif role == "observation" and isinstance(space, Sequence) and _is_box(space.feature_space):
        row: Any = space.feature_space
        low, high = (np.full((max_rows, *row.shape), bound) for bound in (row.low, row.high))
        flags = SequenceFlags((*path, "present"), MultiBinary(max_rows))
        flags.rows = SequenceRows(path, Box(low, high, dtype=row.dtype))
        yield from (flags.rows, flags)
    elif isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        yield leaf
    else:
        old = " of the old Gym" if type(space).__module__.startswith("gym.") else ""
        raise EnvError(
            f"The {role} space{leaf.label} is a {type(space).__name__}{old}, and Surefoot supports "
            "Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple, and for "
            "observations a Sequence of Boxes. Convert it "
            f"with gymnasium.wrappers.Transform{role.title()}."
        )


def _is_box(space: Space[Any]) -> bool:
    return isinstance(space, Box) and all(space.shape)


def nest(space: Space[Any], parts: Iterator[Any]) -> Any:
    """An element of `space`, or a batch, from its leaves in order."""
    if isinstance(space, Dict):
        return {key: nest(part, parts) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple([nest(part, parts) for part in space.spaces])
    if isinstance(space, Sequence):
        return _unpadded(space, next(parts), next(parts))
    return next(parts)


def _unpadded(space: Sequence, rows: Array, flags: Array) -> Any:
    if flags.ndim > 1:
        return tuple(_unpadded(space, *one) for one in zip(rows, flags, strict=True))
    return rows[flags > 0] if space.stack else tuple(rows[flags > 0])


class SpaceLayout:
    """What the layouts of observations and of actions have in common."""

    def __init__(self, space: Space[Any], role: str) -> None:
        self.role = role
        self._check_size(self._leaves_of(space))
        self.space = rebuild(describe(space))  # a copy, without the environment's generator
        self.leaves = self._leaves_of(self.space)

    def _leaves_of(self, space: Space[Any]) -> list[Leaf]:
        return list(leaves_of(space, self.role))

    def _check_size(self, leaves: list[Leaf]) -> None:
        self._limit(sum(leaf.width for leaf in leaves), 1, MAX_SPACE_SIZE)

    def _limit(self, size: int, low: int, high: int) -> None:
        if not low <= size <= high:
            raise EnvError(
                f"The {self.role} space has size {size:,}, and the limits are {low} to {high:,}. "
                "Resize it with a wrapper."
            )

    def accepts(self, space: Space[Any]) -> bool:
        """Whether a policy made for this layout can work with `space`."""
        theirs = {leaf.path: leaf.space for leaf in self._leaves_of(space)}
        return len(theirs) == len(self.leaves) and all(
            leaf.path in theirs and self._accepts_leaf(leaf, theirs[leaf.path])
            for leaf in self.leaves
        )

    def _accepts_leaf(self, leaf: Leaf, space: Any) -> bool:
        other = Leaf(leaf.path, space)
        return (
            isinstance(space, type(leaf.space))
            and other.shape == leaf.shape
            and np.array_equal(other.choices, leaf.choices)
            and np.array_equal(other.starts, leaf.starts)
        )

    def split(self, given: Any) -> tuple[list[Array], bool]:
        """A user's element or batch as (N, size) arrays, one for each leaf, and if it was one."""
        if isinstance(given, list) and given and all(isinstance(one, Mapping) for one in given):
            rows = [self.split(one)[0] for one in given]
            return [np.concatenate(column) for column in zip(*rows, strict=True)], False
        arrays = [self._array(leaf, given) for leaf in self.leaves]
        pairs = list(zip(self.leaves, arrays, strict=True))
        batches = {array.shape[: array.ndim - len(leaf.shape)] for leaf, array in pairs}
        if len(batches) > 1:
            raise SettingError(f"The {self.role}'s parts must be one each, or batches of one size.")
        (batch,) = batches
        return [array.reshape(math.prod(batch), leaf.size) for leaf, array in pairs], not batch

    def _array(self, leaf: Leaf, given: Any) -> Array:
        name = f"The {self.role}{leaf.label}"
        try:
            array = np.asarray(leaf.pick(given))
            array = array if array.dtype.kind in "biuf" else array.astype(np.float64)
        except DataError as error:
            raise SettingError(f"The {error}.") from None
        except (TypeError, ValueError, LookupError):
            pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)
            hint = " env.reset() returns (observation, info)." if pair else ""
            raise SettingError(f"{name} must be numbers of shape {leaf.shape}.{hint}") from None
        if leaf.shape not in (array.shape, array.shape[1:]):
            raise SettingError(
                f"{name} must have shape {leaf.shape}, or be a batch of those, not {array.shape}."
            )
        return array


def describe(space: Space[Any]) -> dict[str, Any]:
    """A supported space as JSON data."""
    if isinstance(space, Dict):
        parts = [describe(part) for part in space.spaces.values()]
        return {"type": "Dict", "keys": list(space.spaces), "spaces": parts}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [describe(part) for part in space.spaces]}
    if isinstance(space, Sequence):
        return {"type": "Sequence", "stack": space.stack, "spaces": [describe(space.feature_space)]}
    shape, dtype = [int(n) for n in space.shape or ()], np.dtype(space.dtype).name
    if isinstance(space, Discrete):
        return {"type": "Discrete", "dtype": dtype, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        nvec, start = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "dtype": dtype, "nvec": nvec, "start": start}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": space.n if isinstance(space.n, int) else shape}
    assert isinstance(space, Box)
    low, high = _bound(space.low), _bound(space.high)
    return {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}


def _bound(bound: Any) -> list[Any]:
    """Flat, or one entry if all are equal. Infinities are the strings "inf" and "-inf"."""
    flat = bound.ravel()
    listed = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
    return [x if math.isfinite(x) else str(x) for x in listed]


def count_numbers(description: dict[str, Any]) -> tuple[int, int]:
    """How many numbers `rebuild` would allocate bounds for: the uint8 ones, and the others."""
    if description["type"] in ("Dict", "Tuple", "Sequence"):
        counts = list(map(count_numbers, description["spaces"]))
        return sum(count[0] for count in counts), sum(count[1] for count in counts)
    size = math.prod(abs(int(n)) for n in description.get("shape", ()))
    return (size, 0) if description.get("dtype") == "uint8" else (0, size)


def rebuild(description: dict[str, Any]) -> Space[Any]:
    """The space that `describe` described."""
    match description["type"]:
        case "Dict":
            parts = map(rebuild, description["spaces"])
            return Dict(list(zip(description["keys"], parts, strict=True)))
        case "Tuple":
            return Tuple(map(rebuild, description["spaces"]))
        case "Sequence":
            return Sequence(rebuild(description["spaces"][0]), stack=bool(description["stack"]))
        case "MultiBinary":
            return MultiBinary(description["n"])
        case "Discrete":
            if description["dtype"] == "int64":  # An older Gymnasium's Discrete takes no dtype.
                return Discrete(description["n"], start=description["start"])
            return Discrete(description["n"], start=description["start"], dtype=_type(description))
        case "MultiDiscrete":
            nvec, start = description["nvec"], description["start"]
            return MultiDiscrete(nvec, dtype=_type(description), start=start)
        case "Box":
            low, high = (_rebuilt_bound(description, side) for side in ("low", "high"))
            return Box(low, high, dtype=_type(description))
    raise ValueError(f"unknown kind of space {description['type']!r}")


def _type(description: dict[str, Any]) -> Any:
    name = description["dtype"]
    if not re.fullmatch(r"bool|(u?int|float)\d+", name):
        raise ValueError(f"{name!r} is not a type of number")
    return np.dtype(name).type


def _rebuilt_bound(description: dict[str, Any], side: str) -> Any:
    entries = [float(x) if isinstance(x, str) else x for x in description[side]]
    flat, shape = np.array(entries, _type(description)), description["shape"]
    return np.full(shape, flat[0]) if len(flat) == 1 else flat.reshape(shape)
