"""Observations as flat rows."""

import copy
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Space

from surefoot.core.arrays import Array, invalid_indices
from surefoot.core.errors import DataError, EnvError, SettingError, suggestion
from surefoot.spaces.tree import MAX_PIXELS, MAX_SPACE_SIZE, Leaf, SequenceRows, SpaceLayout

Rows = int | slice
Writer = Callable[[Rows, Any], None]


class Observations(NamedTuple):
    """What a policy is told in N states. A part that is not in use has no columns."""

    numbers: Array  # raw in float64, or a network's inputs in float32: normalised and one-hot
    pixels: Array  # uint8
    masks: Array  # bool: which choices are allowed

    def rows(self, index: slice | Array) -> "Observations":
        return Observations(self.numbers[index], self.pixels[index], self.masks[index])


class ObservationPart(NamedTuple):
    """Where a leaf is kept: in raw rows, and in a network's inputs."""

    leaf: Leaf
    in_pixels: bool
    columns: slice
    inputs: slice


class RowColumns(NamedTuple):
    """Where a raw observation has a set of `count` rows, each of `features` numbers."""

    count: int  # type: ignore[assignment]
    features: int
    values: slice
    flags: slice  # empty if every row counts

    def present(self, numbers: Array) -> Array:
        """(N, count) flags, for N raw observations."""
        flags = numbers[:, self.flags]
        return flags != 0 if flags.shape[1] else np.ones((len(numbers), self.count), bool)

    def flag_columns(self, size: int) -> Array:
        """For each of an observation's numbers, the column of its row's flag, or else -1."""
        columns = np.full(size, -1)
        if self.flags.stop:
            columns[self.values] = np.arange(size)[self.flags].repeat(self.features)
        return columns

    def without_absent(self, numbers: Array) -> Array:
        """A copy of N raw observations, with zeros in their absent rows."""
        cleared = numbers.copy()
        cleared[:, self.values][~self.present(numbers).repeat(self.features, axis=1)] = 0
        return cleared


def is_image(space: Space[Any]) -> bool:
    """Whether this is a uint8 Box of two or more dimensions that reaches 255."""
    if not (isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) >= 2):
        return False
    return bool(space.high.max(initial=0) == 255)


def channels_last(shape: tuple[int, ...]) -> bool:
    """Whether an image's shape ends in (height, width, channels), and not in (height, width)."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return middle != last and (first == middle or last < first)


def height_and_width(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The two sides of an image."""
    return shape[-3:-1] if channels_last(shape) else shape[-2:]


class ObservationLayout(SpaceLayout):
    """A row has `size` numbers, from which a network gets `width` inputs: choices are one-hot.

    With `images`, those are kept apart, as `pixel_size` bytes. The inputs from a Dict's
    `critic_only` entries come after the `actor_width` others.
    """

    rows: RowColumns | None = None  # if it is read as a set
    _mask_columns: Array | None = None

    def __init__(
        self, space: Space[Any], *, images: bool = False, critic_only: tuple[str, ...] = ()
    ) -> None:
        self._images, self._critic_only = images, critic_only
        self._ignores_critic_only = False
        super().__init__(space, "observation")
        _check_critic_only(self.space, critic_only)
        as_numbers = [leaf for leaf in self.leaves if not self._in_pixels(leaf)]
        self.width = sum(leaf.width for leaf in as_numbers)
        self.actor_width = sum(leaf.width for leaf in as_numbers if self.reaches_actor(leaf))
        self.parts: list[ObservationPart] = []
        self.size = self.pixel_size = 0
        next_input = {True: 0, False: self.actor_width}  # by whether it reaches the actor
        for leaf in self.leaves:
            if self._in_pixels(leaf):
                columns = slice(self.pixel_size, self.pixel_size + leaf.size)
                self.parts.append(ObservationPart(leaf, True, columns, columns))
                self.pixel_size = columns.stop
            else:
                columns = slice(self.size, self.size + leaf.size)
                acted_on = self.reaches_actor(leaf)
                inputs = slice(next_input[acted_on], next_input[acted_on] + leaf.width)
                self.parts.append(ObservationPart(leaf, False, columns, inputs))
                self.size, next_input[acted_on] = columns.stop, inputs.stop

        # For each number: its categories, the first of them, whether it is of a Box, and its
        # first input.
        self.choices, self.starts = np.zeros(self.size, np.int64), np.zeros(self.size)
        self.continuous, self.input_at = np.zeros(self.size, bool), np.zeros(self.size, np.int64)
        for leaf, in_pixels, columns, inputs in self.parts:
            if not in_pixels:
                self.choices[columns], self.starts[columns] = leaf.choices, leaf.starts
                self.continuous[columns] = isinstance(leaf.space, Box)
                widths = np.maximum(leaf.choices, 1)
                self.input_at[columns] = inputs.start + np.cumsum(widths) - widths

    def reaches_actor(self, leaf: Leaf) -> bool:
        """Whether this leaf is outside the `critic_only` entries."""
        return not (leaf.path and leaf.path[0] in self._critic_only)

    def without_critic_only(self, space: Space[Any]) -> Space[Any]:
        """A space without those entries."""
        if not (self._critic_only and isinstance(space, Dict)):
            return space
        return Dict([(key, part) for key, part in space.items() if key not in self._critic_only])

    def for_acting(self) -> "ObservationLayout":
        """The same rows, from observations whose `critic_only` entries are absent or ignored."""
        if not self._critic_only:
            return self
        acting = copy.copy(self)
        acting._ignores_critic_only, acting.space = True, self.without_critic_only(self.space)
        acting.parts = [part for part in self.parts if self.reaches_actor(part.leaf)]
        acting.leaves = [part.leaf for part in acting.parts]
        return acting

    def with_mask_at(self, columns: Array | None) -> "ObservationLayout":
        """The same layout, which also fills a row's action mask from these of its numbers."""
        if columns is None:
            return self
        layout = copy.copy(self)
        layout._mask_columns = columns
        return layout

    def accepts(self, space: Space[Any]) -> bool:
        return super().accepts(
            self.without_critic_only(space) if self._ignores_critic_only else space
        )

    def _in_pixels(self, leaf: Leaf) -> bool:
        return self._images and is_image(leaf.space)

    def _check_sequences(self, leaves: list[Leaf]) -> None:
        for leaf in leaves:
            if isinstance(leaf, SequenceRows):
                rows = f"rows={leaf.path[0]!r}, " if leaf.path else ""
                raise EnvError(
                    f"The observation space{leaf.label} is a Sequence, which only a network for "
                    f"sets can read. Give network=surefoot.Entities({rows}max_rows=...), with the "
                    "most rows that it can have."
                )

    def _check_size(self, leaves: list[Leaf]) -> None:
        self._check_sequences(leaves)
        pixels = sum(leaf.size for leaf in leaves if self._in_pixels(leaf))
        self._limit(pixels, 0, MAX_PIXELS)
        self._limit(sum(leaf.width for leaf in leaves) - pixels, int(not pixels), MAX_SPACE_SIZE)

    def _accepts_leaf(self, leaf: Leaf, space: Any) -> bool:
        if isinstance(leaf.space, Box):
            same_shape = isinstance(space, Box) and space.shape == leaf.shape
            return same_shape and (is_image(space) or not self._in_pixels(leaf))
        return super()._accepts_leaf(leaf, space)

    def empty(self, rows: int, mask_size: int = 0) -> Observations:
        """Room for raw observations."""
        numbers, pixels = np.zeros((rows, self.size)), np.zeros((rows, self.pixel_size), np.uint8)
        if self._ignores_critic_only:  # Nothing is written to their columns, which must be valid.
            numbers[:] = self.starts
        return Observations(numbers, pixels, np.ones((rows, mask_size), bool))

    def writer(self, target: Observations) -> Writer:
        """A function that copies one observation into a row, or a batch into a slice of rows.

        It raises `DataError` for another shape, which NumPy would broadcast without a word.
        """
        writers = [_leaf_writer(part, target) for part in self.parts]
        if len(writers) == 1 and not self.leaves[0].path:
            return writers[0]
        fills_masks = self._mask_columns is not None and target.masks.shape[1] > 0

        def write(rows: Rows, observation: Any) -> None:
            for leaf, write_leaf in zip(self.leaves, writers, strict=True):
                try:
                    part = leaf.pick(observation)
                except (LookupError, TypeError):
                    raise DataError(f"observation has no entry{leaf.label}") from None
                write_leaf(rows, part)
            if fills_masks:
                target.masks[rows] = self._flags_in(target.numbers[rows])

        return write

    def _flags_in(self, numbers: Array) -> Array:
        assert self._mask_columns is not None
        given = numbers.take(self._mask_columns, axis=-1)
        flags: Array = given == 1
        if (given != flags).any():
            raise DataError(
                f"observation's action mask holds {given[given != flags][0]:g}, but a flag must "
                "be 1 for an allowed choice, and otherwise 0"
            )
        return flags

    def placeholder(self) -> Observations:
        """One valid row, to stand for an observation that is never used."""
        row = self.empty(1)
        row.numbers[:] = self.starts
        return row

    def copied(self, observation: Any, *, terminated: bool = False) -> Observations:
        """One observation as a row of its own, which the environment cannot overwrite.

        Nothing is learnt from the one that `terminated` an episode, so it may be anything.
        """
        row = self.empty(1)
        try:
            self.writer(row)(0, observation)
        except DataError:
            if terminated:
                return self.placeholder()
            raise
        return row

    def read(self, given: Any) -> tuple[Observations, bool]:
        """A user's observation or batch as rows, and whether it was one."""
        arrays, single = self.split(given)
        rows = self.empty(len(arrays[0]))
        for (leaf, in_pixels, columns, _), array in zip(self.parts, arrays, strict=True):
            if in_pixels and array.dtype != np.uint8 and not np.isin(array, range(256)).all():
                raise SettingError(
                    f"The observation{leaf.label} must hold whole numbers from 0 to 255. Give the "
                    "image as the environment does."
                )
            (rows.pixels if in_pixels else rows.numbers)[:, columns] = array
        if self._mask_columns is not None:
            try:
                rows = rows._replace(masks=self._flags_in(rows.numbers))
            except DataError as error:
                raise SettingError(f"The {error}.") from None
        return rows, single

    def invalid_rows(self, numbers: Array) -> Array:
        """The rows of raw numbers that are not finite or not among their choices."""
        if self.rows:
            numbers = self.rows.without_absent(numbers)
        bad = np.zeros(numbers.shape, bool)
        bad.flat[invalid_indices(numbers)] = True
        if self.choices.any():
            index = numbers - self.starts
            among = (index == np.floor(index)) & (index >= 0) & (index < self.choices)
            bad |= (self.choices > 0) & ~among
        return np.flatnonzero(bad.any(axis=1))

    def describe_invalid(self, numbers: Array) -> str | None:
        """What is wrong with a row of raw numbers, as the end of a sentence."""
        if self._mask_columns is not None:
            try:
                self._flags_in(numbers)
            except DataError as error:
                return str(error)
        if self.rows:
            flags = numbers[self.rows.flags]
            if len(bad := flags[(flags != 0) & (flags != 1)]):
                return f"observation has {bad[0]:g} among the flags of its rows, and not 0 or 1"
            numbers = self.rows.without_absent(numbers[None])[0]
        for leaf, in_pixels, columns, _ in self.parts:
            alone = self.starts.copy()
            if not in_pixels:
                alone[columns] = own = numbers[columns]
                if len(bad := invalid_indices(own)):
                    return f"observation{leaf.label} has {own[bad[0]]} at index {bad[0]}"
                if len(self.invalid_rows(alone[None])):
                    shown = ", ".join(f"{x:g}" for x in own[:20])
                    return f"observation{leaf.label} is {shown}, which is not in {leaf.space}"
        return None


def _check_critic_only(space: Space[Any], keys: tuple[str, ...]) -> None:
    if not keys:
        return
    if not isinstance(space, Dict):
        raise SettingError(
            "critic_only names entries of a Dict observation, but the observation space is a "
            f"{type(space).__name__}. Make it a Dict, with what the actor may not see under its "
            "own keys."
        )
    for key in keys:
        if key not in space.spaces:
            hint = suggestion(key, map(str, space.spaces))
            raise SettingError(f"critic_only names {key!r}, which the observation lacks. {hint}")
    if set(keys) == set(space.spaces):
        raise SettingError("critic_only names every entry. Leave at least one for the actor.")


def _leaf_writer(part: ObservationPart, target: Observations) -> Writer:
    leaf, in_pixels, columns, _ = part
    buffer = target.pixels if in_pixels else target.numbers
    view, size = buffer[:, columns].reshape(len(buffer), *leaf.shape), leaf.size

    def write(rows: Rows, observation: Any) -> None:
        try:
            array = np.asarray(observation)
            fits = array.size == (view[rows].size if rows.__class__ is slice else size)
            if fits and observation is not None and not (in_pixels and array.dtype.kind == "f"):
                view[rows] = array
                return
        except (TypeError, ValueError):
            pass
        raise DataError(_describe_mismatch(leaf, observation, view[rows].shape))

    return write


def _describe_mismatch(leaf: Leaf, observation: Any, shape: tuple[int, ...]) -> str:
    name, found = f"observation{leaf.label}", np.asarray(observation, object).shape
    if observation is None:
        return f"{name} is None"
    if found != shape:
        return f"{name} has shape {found}, but observation_space has shape {shape}"
    if isinstance(observation, np.ndarray) and observation.dtype.kind == "f":
        return f"{name} has {observation.dtype} pixels, but observation_space has uint8"
    return f"{name} is {reprlib.repr(observation)}, and must be numbers of shape {shape}"
