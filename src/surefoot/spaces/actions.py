"""From a network's samples to the actions that an environment takes."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, Space

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.maths.distributions import Head, HeadKind
from surefoot.maths.mirror import Symmetry
from surefoot.spaces.tree import Leaf, SpaceLayout, nest

# Environments often write the largest float or integer for "no bound". That is not rescaled to.
_UNBOUNDED = 1e18
_ROUNDING = 1e-12  # An action that varies by a smaller share of its size is constant.
_LITTLE_OF_RANGE = 0.05


class ActionLayout(SpaceLayout):
    """The environment gets clip(offset + scale · sample, low, high), in the space's own types.

    With `rescale`, a sample's [-1, 1] covers each bounded dimension of a Box, and reaches the one
    bound of a half-bounded dimension. `masked` says that the environment gives action masks, and
    `mask_key` names the entry of a Dict observation that holds them, if that is how.
    """

    mask_key: str | None = None
    is_fitted: bool = False  # whether `offset` and `scale` come from data, and not from the bounds

    def __init__(self, space: Space[Any], *, rescale: bool, masked: bool = False) -> None:
        super().__init__(space, "action")
        self.rescale, self.masked = rescale, masked
        self.heads = tuple(head for leaf in self.leaves for head in _heads(leaf))
        self.mask_size = sum(head.mask_size for head in self.heads)
        self.table = np.concatenate([_table(leaf, rescale) for leaf in self.leaves], axis=1)
        self.offset, self.scale, self.low, self.high = self.table
        edges = np.cumsum([0, *(leaf.size for leaf in self.leaves)]).tolist()
        self._columns = list(map(slice, edges[:-1], edges[1:]))

    def with_masks(self, masked: bool, mask_key: str | None = None) -> "ActionLayout":
        """The same actions, for an environment that gives its masks so."""
        layout = copy.copy(self)
        layout.masked = masked
        layout.mask_key = mask_key
        return layout

    def with_units(self, offset: Array, scale: Array) -> "ActionLayout":
        """The same actions, with another map from samples. Choices keep theirs."""
        is_box = [isinstance(leaf.space, Box) for leaf in self.leaves for _ in range(leaf.size)]
        layout = copy.copy(self)
        layout.is_fitted = True
        layout.table = self.table.copy()
        layout.table[:2] = np.where(is_box, [offset, scale], self.table[:2])
        layout.offset, layout.scale, layout.low, layout.high = layout.table
        return layout

    def fitted_to(self, actions: Array, symmetry: Symmetry | None, rows: int = 1) -> "ActionLayout":
        """A layout in which these rows of actions are samples of about ±1, as a network gives.

        A dimension that is rescaled to its bounds stays so, unless they use very little of it.
        With a `symmetry`, the actions' mirror images count too. An action that has a part for each
        of several `rows` gets the same units in all.
        """
        parts = actions.reshape(len(actions) * rows, -1)
        mean, variance = np.tile(parts.mean(axis=0), rows), np.tile(parts.var(axis=0), rows)
        if symmetry:
            mean, variance = symmetry.actions.symmetric_moments(mean, variance)
        spread = 2 * np.sqrt(variance)
        varies = spread > _ROUNDING * np.maximum(np.abs(mean), self.scale)
        follows_bounds = self.rescale & (self.low > -_UNBOUNDED) & (self.high < _UNBOUNDED)
        fitted = ~follows_bounds | (varies & (spread < _LITTLE_OF_RANGE * self.scale))
        offset = np.where(fitted, mean, self.offset)
        layout = self.with_units(offset, np.where(fitted & varies, spread, self.scale))
        return self if np.array_equal(layout.table, self.table) else layout

    def _accepts_leaf(self, leaf: Leaf, space: Any) -> bool:
        if isinstance(leaf.space, Box) and isinstance(space, Box) and space.shape == leaf.shape:
            return np.allclose([space.low, space.high], [leaf.space.low, leaf.space.high])
        return super()._accepts_leaf(leaf, space)

    @property
    def sample_bounds(self) -> Array:
        """(2, size): the samples that map to each number's low and high, or ±inf for no bound."""
        bounds = np.stack([self.low, self.high])
        bounds = np.where(np.abs(bounds) < _UNBOUNDED, bounds, np.copysign(np.inf, bounds))
        samples: Array = ((bounds - self.offset) / self.scale).astype(np.float32)
        return samples

    @property
    def placeholder_bounds(self) -> tuple[float, float] | None:
        """A dimension's bounds that are rescaled to, but that look like a way to write "none"."""
        is_wide = (self.high - self.low >= 1e6) | (np.minimum(-self.low, self.high) >= 9999)
        is_stretched = np.abs(self.offset) + self.scale >= 9999
        found = np.flatnonzero(is_wide & is_stretched & self.rescale)
        return (self.low[found[0]], self.high[found[0]]) if len(found) else None

    def reader(self, env_actions: Array) -> Callable[[int], Any]:
        """A function from a row number to that row of `env_actions`, as `env.step` takes it."""
        return self._joined([_row_reader(leaf, view) for leaf, view in self._views(env_actions)])

    def batch_reader(self, env_actions: Array) -> Callable[[slice], Any]:
        """The same for a slice of rows, as a vector environment takes it."""
        return self._joined([_caster(leaf, view) for leaf, view in self._views(env_actions)])

    def samples_of(self, given: Any) -> Array:
        """The samples that map to a user's action or batch of actions."""
        samples: Array = (self.rows_of(given) - self.offset) / self.scale
        return samples

    def rows_of(self, given: Any) -> Array:
        """A user's action or batch of actions as flat rows, in the environment's units."""
        arrays, _ = self.split(given)
        for leaf, array, columns in zip(self.leaves, arrays, self._columns, strict=True):
            held = np.rint(array.astype(np.float64)).clip(self.low[columns], self.high[columns])
            if not isinstance(leaf.space, Box) and (held != array).any():
                raise SettingError(f"Every action{leaf.label} must be in {leaf.space}.")
        return np.concatenate(arrays, axis=1, dtype=np.float64)

    def _views(self, env_actions: Array) -> list[tuple[Leaf, Array]]:
        pairs = zip(self.leaves, self._columns, strict=True)
        rows = len(env_actions)
        return [(leaf, env_actions[:, own].reshape(rows, *leaf.shape)) for leaf, own in pairs]

    def _joined(self, readers: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
        if not self.leaves[0].path:
            return readers[0]
        return lambda rows: nest(self.space, (read(rows) for read in readers))


def _heads(leaf: Leaf) -> list[Head]:
    if isinstance(leaf.space, Box | MultiBinary):
        kind = HeadKind.GAUSSIAN if isinstance(leaf.space, Box) else HeadKind.BERNOULLI
        return [Head(kind, leaf.size)] if leaf.size else []
    return [Head(HeadKind.CATEGORICAL, count) for count in leaf.choices.tolist()]


def _table(leaf: Leaf, rescale: bool) -> Array:
    """The offset, scale, low and high of each number."""
    offset, scale = leaf.starts, np.ones(leaf.size)
    if not isinstance(leaf.space, Box):
        counts = 2 if isinstance(leaf.space, MultiBinary) else leaf.choices
        return np.stack([offset, scale, offset, offset + counts - 1])
    low, high = (bound.astype(np.float64).ravel() for bound in (leaf.space.low, leaf.space.high))
    if rescale:
        below, above = low > -_UNBOUNDED, high < _UNBOUNDED
        offset[below], offset[above] = low[below] + 1, high[above] - 1
        both = below & above & (low < high)
        offset[both], scale[both] = (high[both] + low[both]) / 2, (high[both] - low[both]) / 2
    return np.stack([offset, scale, low, high])


def _caster(leaf: Leaf, view: Array) -> Callable[[Any], Any]:
    dtype = np.dtype(leaf.space.dtype)
    if isinstance(leaf.space, Box) and dtype.kind != "f":
        return lambda rows: np.rint(view[rows]).astype(dtype)
    return lambda rows: view[rows].astype(dtype)


def _row_reader(leaf: Leaf, view: Array) -> Callable[[Any], Any]:
    if isinstance(leaf.space, Discrete):
        return lambda row: int(view[row])
    cast = _caster(leaf, view)
    return cast if leaf.shape else lambda row: np.asarray(cast(row))
