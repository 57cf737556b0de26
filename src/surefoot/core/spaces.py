"""How a Gymnasium space maps to the flat vectors that a network reads and writes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.core.network import MAX_MAGNITUDE, Head, HeadKind

MAX_SPACE_SIZE = 100_000

# Environments often write the largest float for "no bound". Such a range is not rescaled to.
_UNBOUNDED = 1e30


def describe(space: Space[Any]) -> dict[str, Any]:
    """A supported space as JSON data. Infinite bounds are the strings "inf" and "-inf"."""
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    assert isinstance(space, Box)
    low, high = (
        [x if math.isfinite(x) else str(x) for x in bound.ravel().tolist()]
        for bound in (space.low, space.high)
    )
    shape, dtype = list(space.shape), np.dtype(space.dtype).name
    return {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}


def rebuild(description: dict[str, Any]) -> Space[Any]:
    """The space that `describe` described."""
    if description["type"] == "Discrete":
        return Discrete(description["n"], start=description["start"])
    if description["type"] != "Box":
        raise ValueError(f"unknown kind of space {description['type']!r}")
    dtype = np.dtype(description["dtype"])
    low, high = (
        np.array([float(x) if isinstance(x, str) else x for x in description[side]], dtype).reshape(
            description["shape"]
        )
        for side in ("low", "high")
    )
    return Box(low, high, dtype=dtype.type)


def unusable(numbers: Array) -> Array:
    """The flat indices of the numbers that are NaN, infinite or absurdly large."""
    return np.flatnonzero(~(np.abs(numbers) <= MAX_MAGNITUDE))


class _Layout:
    """A Box or Discrete space. `size` numbers hold one element, and a network needs `width`."""

    def __init__(self, space: Space[Any], role: str, advice: str) -> None:
        if not isinstance(space, Box | Discrete):
            raise EnvError(
                f"The {role} space is a {type(space).__name__}, and Surefoot supports Box and "
                f"Discrete. {advice}"
            )
        self.shape: tuple[int, ...] = tuple(space.shape or ())
        self.size = math.prod(self.shape)
        self.categories = int(space.n) if isinstance(space, Discrete) else 0
        self.start = int(space.start) if isinstance(space, Discrete) else 0
        self.width = self.categories or self.size
        if not 1 <= self.width <= MAX_SPACE_SIZE:
            raise EnvError(
                f"The {role} space has size {self.width:,}, and the limits are 1 to "
                f"{MAX_SPACE_SIZE:,}. Resize it with a wrapper."
            )
        self.space = rebuild(describe(space))  # a copy, without the environment's generator

    def accepts(self, space: Space[Any]) -> bool:
        """Whether a policy made for this layout can work with `space`."""
        return bool(space == self.space)


class ObservationLayout(_Layout):
    """A Box is flattened. A Discrete is one-hot."""

    def __init__(self, space: Space[Any]) -> None:
        advice = "Wrap the environment in gymnasium.wrappers.FlattenObservation."
        super().__init__(space, "observation", advice)

    def accepts(self, space: Space[Any]) -> bool:
        """Whether observations from `space` can be read the same way."""
        if isinstance(self.space, Box):
            return isinstance(space, Box) and space.shape == self.shape
        return super().accepts(space)

    def fault(self, observation: Array) -> str | None:
        """What is wrong with a float64 observation, as the end of a sentence."""
        flat = observation.ravel()
        if self.categories:
            index = float(flat[0]) - self.start
            valid = index.is_integer() and 0 <= index < self.categories
            return None if valid else f"is {flat[0]:g}, which is not in {self.space}"
        bad = unusable(flat)
        return f"has {flat[bad[0]]} at index {bad[0]}" if len(bad) else None


class ActionLayout(_Layout):
    """The environment gets clip(offset + scale · sample, low, high).

    With `rescale`, a sample's [-1, 1] covers each bounded dimension of a Box.
    """

    def __init__(self, space: Space[Any], *, rescale: bool) -> None:
        advice = "Convert it with gymnasium.wrappers.TransformAction."
        super().__init__(space, "action", advice)
        self.rescale = rescale
        self.offset, self.scale = np.full(self.size, float(self.start)), np.ones(self.size)
        if isinstance(space, Box):
            self.heads = (Head(HeadKind.GAUSSIAN, self.size),)
            self.low, self.high = (b.astype(np.float64).ravel() for b in (space.low, space.high))
            if rescale:
                fit = (self.low > -_UNBOUNDED) & (self.low < self.high) & (self.high < _UNBOUNDED)
                self.offset[fit] = (self.high[fit] + self.low[fit]) / 2
                self.scale[fit] = (self.high[fit] - self.low[fit]) / 2
        else:
            self.heads = (Head(HeadKind.CATEGORICAL, self.categories),)
            self.low, self.high = self.offset, self.offset + self.categories - 1

    def accepts(self, space: Space[Any]) -> bool:
        """Whether `space` holds the same actions."""
        if isinstance(self.space, Box) and isinstance(space, Box) and space.shape == self.shape:
            return np.allclose(space.low.ravel(), self.low) and np.allclose(
                space.high.ravel(), self.high
            )
        return super().accepts(space)

    def cast(self, mapped: Array) -> Array:
        """Mapped float64 actions in the space's own type."""
        dtype = np.dtype(self.space.dtype)
        return (mapped if dtype.kind == "f" else np.rint(mapped)).astype(dtype)

    def reader(self, mapped: Array) -> Callable[[int], Any]:
        """A function from a row number to that row of `mapped`, as `env.step` takes it."""
        shaped, dtype = mapped.reshape(len(mapped), *self.shape), np.dtype(self.space.dtype)
        if self.categories:
            return lambda row: int(shaped[row])
        if dtype.kind == "f" and self.shape:
            return lambda row: shaped[row].astype(dtype)
        return lambda row: np.asarray(self.cast(shaped[row]))
