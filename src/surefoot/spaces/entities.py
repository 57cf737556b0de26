"""Observations that hold a set of rows, and actions that refer to those rows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Space

from surefoot.core.arrays import MAX_MAGNITUDE, Array
from surefoot.core.errors import SettingError, suggestion
from surefoot.maths.distributions import ABSENT, HeadKind
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import MASK_KEY
from surefoot.spaces.observations import ObservationLayout, ObservationPart, RowColumns
from surefoot.spaces.tree import (
    MAX_SPACE_SIZE,
    Leaf,
    SequenceFlags,
    SequenceRows,
    leaves_of,
    sequences_in,
)

MOST_ROWS_TO_PLAY = 1_000


class EntityKeys(NamedTuple):
    """The settings of `Entities` that say how to read an observation."""

    rows: str | None
    present: str | None
    max_rows: int | None
    act_on_rows: bool


class EntityInputs(NamedTuple):
    """A network's inputs begin with `count` rows of `features` numbers."""

    count: int  # type: ignore[assignment]
    features: int
    has_flags: bool  # If so, a one-hot pair for each row comes next: absent, present.
    context_at: int  # The context goes from here to the end.

    @property
    def flags_at(self) -> int:
        return self.count * self.features

    def present(self, inputs: Any) -> Any:
        """(N, count) flags, from an array or a tensor of inputs. None if every row counts."""
        if not self.has_flags:
            return None
        return inputs[:, self.flags_at + 1 : self.flags_at + 2 * self.count : 2] > 0


class EntityLayout(ObservationLayout):
    """The numbers of an absent row may be anything. The other entries are the `context`.

    An action mask for rows is no context, since its size and its order are those of the rows.
    """

    rows: RowColumns

    def __init__(self, space: Space[Any], keys: EntityKeys, critic_only: tuple[str, ...]) -> None:
        _check_keys(space, keys, critic_only)
        self.keys = keys
        super().__init__(space, critic_only=critic_only)
        (self.rows_part,) = self._parts_under(keys.rows)[:1]
        flags = [part for part in self.parts if isinstance(part.leaf, SequenceFlags)]
        if keys.present is not None:
            flags = self._parts_under(keys.present)
        masks = self._parts_under(MASK_KEY) if keys.act_on_rows else []
        leading = {part.leaf.path: part for part in (self.rows_part, *flags, *masks)}
        others = (part for part in self.parts if part.leaf.path not in leading)
        self.context = sorted(others, key=lambda part: part.inputs.start)

        flag_columns = flags[0].columns if flags else slice(0, 0)
        self.choices[flag_columns], self.continuous[flag_columns] = 2, False
        self._reorder_inputs([*leading.values(), *self.context])
        by_path = {part.leaf.path: part for part in self.parts}
        self.by_row = [by_path[path] for path in leading]  # the rows, any flags, any action mask
        self.context = [by_path[part.leaf.path] for part in self.context]
        count, *shape = self.rows_part.leaf.shape
        self.rows = RowColumns(count, math.prod(shape), self.rows_part.columns, flag_columns)
        context_at = self.width - sum(part.leaf.width for part in self.context)
        self.inputs = EntityInputs(count, self.rows.features, bool(flags), context_at)

    def _leaves_of(self, space: Space[Any]) -> list[Leaf]:
        return list(leaves_of(space, self.role, max_rows=self.keys.max_rows or 0))

    def _check_sequences(self, leaves: list[Leaf]) -> None:
        own = () if self.keys.rows is None else (self.keys.rows,)
        for leaf in leaves:
            if isinstance(leaf, SequenceRows) and leaf.path != own:
                raise SettingError(
                    f"The observation{leaf.label} is a Sequence, and only the entry that rows "
                    "names can be one. Join the two sets, with a feature that tells their rows "
                    "apart, or pad this one to a Box."
                )

    def _parts_under(self, key: str | None) -> list[ObservationPart]:
        return [part for part in self.parts if key is None or part.leaf.path[:1] == (key,)]

    def _reorder_inputs(self, order: list[ObservationPart]) -> None:
        inputs, start = {}, 0
        for leaf, _, columns, _ in order:
            widths = np.maximum(self.choices[columns], 1)
            self.input_at[columns] = start + np.cumsum(widths) - widths
            inputs[leaf.path] = slice(start, start + int(widths.sum()))
            start = inputs[leaf.path].stop
        self.actor_width += start - self.width
        self.width = start
        self.parts = [part._replace(inputs=inputs[part.leaf.path]) for part in self.parts]

    def count_rows(self, given: Any) -> int:
        """How many rows a user's observation or batch needs. `read` says if it is malformed."""
        leaf = self.rows_part.leaf
        is_list = isinstance(given, list) and given and isinstance(given[0], Mapping)
        try:
            if isinstance(leaf, SequenceRows):
                batches = (sequences_in(leaf, one)[0] for one in (given if is_list else [given]))
                return max(self.rows.count, *(len(one) for batch in batches for one in batch))
            shape = np.shape(leaf.pick(given[0] if is_list else given))
            fits = shape[len(shape) - len(leaf.shape) + 1 :] == leaf.shape[1:]
            return shape[-len(leaf.shape)] if fits else self.rows.count
        except (TypeError, ValueError, LookupError):
            return self.rows.count

    def space_for(self, count: int, mask_size: int) -> Space[Any]:
        """Its space with another number of rows, and so with an action mask of that size."""
        space, keys = self.space, self.keys
        if not isinstance(space, Dict):
            return _with_rows(space, count)
        entries = dict(space.spaces)
        if keys.act_on_rows and MASK_KEY in entries:
            mask: Any = entries[MASK_KEY]
            is_flat = len(mask.shape or ()) < 2
            entries[MASK_KEY] = _with_rows(mask, mask_size if is_flat else count)
        for key in (keys.rows, keys.present):
            if key is not None:
                entries[key] = _with_rows(space[key], count)
        return Dict(list(entries.items()))


def room_to_play(features: int) -> int:
    """The rows that an evaluation allows a Sequence, if nothing says how many it can have."""
    return max(min(MOST_ROWS_TO_PLAY, MAX_SPACE_SIZE // (2 * features + 2)), 1)


class FunctionLayout(ObservationLayout):
    """For a user's function, which gets a Sequence as it is and so needs no `max_rows`."""

    def _leaves_of(self, space: Space[Any]) -> list[Leaf]:
        one_row = list(leaves_of(space, self.role))
        size = sum(leaf.size for leaf in one_row if isinstance(leaf, SequenceRows))
        return list(leaves_of(space, self.role, max_rows=room_to_play(size)))

    def _check_sequences(self, leaves: list[Leaf]) -> None:
        """Any number of them will do."""

    def invalid_rows(self, numbers: Array) -> Array:
        """A function can leave out what is not finite, as a set's absent rows may be."""
        is_unchecked = self.continuous & ~(np.abs(numbers) <= MAX_MAGNITUDE)
        return super().invalid_rows(np.where(is_unchecked, 0, numbers))


def _with_rows(space: Space[Any], count: int) -> Space[Any]:
    """A space whose first axis has this length. A Box gets the widest bounds of its rows."""
    if isinstance(space, Box):
        shape, dtype = (count, *space.shape[1:]), np.dtype(space.dtype).type
        low, high = space.low.min(axis=0), space.high.max(axis=0)
        return Box(np.full(shape, low), np.full(shape, high), dtype=dtype)
    if isinstance(space, MultiBinary):
        return MultiBinary(count if isinstance(space.n, int) else [count, *space.shape[1:]])
    if isinstance(space, MultiDiscrete):
        nvec, start = np.full(count, space.nvec[0]), np.full(count, space.start[0])
        return MultiDiscrete(nvec, dtype=np.dtype(space.dtype).type, start=start)
    return space  # A Sequence has any length.


def _check_keys(space: Space[Any], keys: EntityKeys, critic_only: tuple[str, ...]) -> None:
    if keys.rows is None and isinstance(space, Dict):
        raise SettingError(
            "Entities needs to know which entry of the observation has a row for each entity. Set "
            f"rows to one of {', '.join(map(str, space.spaces))}."
        )
    rows = space if keys.rows is None else _entry(space, "rows", keys.rows, critic_only)
    name = "The observation" + ("" if keys.rows is None else f"[{keys.rows!r}]")
    if isinstance(rows, Sequence):
        if keys.max_rows is None:
            raise SettingError(
                f"{name} is a Sequence, and a rollout needs room for its longest. Give the most "
                "rows that it can have, as in max_rows=20 (--max-rows 20)."
            )
        if keys.present is not None:
            raise SettingError(f"{name} is a Sequence, whose rows all count. Remove present.")
        return
    if not (isinstance(rows, Box) and len(rows.shape) in (1, 2) and all(rows.shape)):
        raise SettingError(
            f"{name} must be a Box of shape (rows, features) or a Sequence of Boxes, not {rows}. "
            "Name that entry in rows."
        )
    count = rows.shape[0]
    if keys.max_rows is not None:
        raise SettingError(f"{name} always has {count} rows, so remove max_rows.")
    if keys.present is not None:
        flags = _entry(space, "present", keys.present, critic_only)
        are_flags = isinstance(flags, Box | MultiBinary) and flags.shape == (count,)
        if not are_flags or keys.present == keys.rows:
            raise SettingError(
                f"present must name an entry with a flag for each of the {count} rows, such as "
                f"MultiBinary({count}), but {keys.present!r} is {flags}."
            )


def _entry(space: Space[Any], setting: str, key: str, critic_only: tuple[str, ...]) -> Space[Any]:
    if not isinstance(space, Dict):
        raise SettingError(
            f"{setting} names an entry of a Dict observation, but the observation space is a "
            f"{type(space).__name__}. Make it a Dict, or remove {setting}."
        )
    if key not in space.spaces:
        hint = suggestion(key, map(str, space.spaces))
        raise SettingError(f"{setting} names {key!r}, which the observation lacks. {hint}")
    if key in critic_only:
        raise SettingError(f"The actor of Entities reads {key!r}. Remove it from critic_only.")
    return space[key]


class RowActions(NamedTuple):
    """The actor's outputs are `size` for each row, and then `further` choices."""

    kind: HeadKind
    size: int
    picks: bool = False  # whether all the outputs are one choice. If not, each row has a part.
    further: int = 0

    @property
    def first_if_absent(self) -> float:
        """An absent row's first output. Its others are `ABSENT`, so a choice is the first one."""
        return 0.0 if self.kind == HeadKind.CATEGORICAL and not self.picks else ABSENT

    @property
    def first_if_empty(self) -> float:
        """The very first output if no row is present. With nothing else to pick, it is picked."""
        return 0.0 if self.picks and not self.further else self.first_if_absent

    def allowed(self, present: Array | None, masks: Array) -> Array:
        """Action masks (N, mask_size), or none, with what absent rows rule out.

        An environment's mask is never broken, so it stays as it is where it allows nothing else.
        """
        if present is None or self.kind == HeadKind.GAUSSIAN:
            return masks
        if self.picks:
            own = np.hstack([present, np.ones((len(present), self.further), bool)])[:, None]
            own[:, 0, 0] |= ~own.any(axis=(1, 2))
        else:
            is_bit = self.kind == HeadKind.BERNOULLI
            parts = present.repeat(self.size, axis=1) if is_bit else present
            own = parts[..., None].repeat(2 if is_bit else self.size, axis=2)
            own[..., 0] = True
        if masks.size:
            given = masks.reshape(own.shape)
            own = np.where((own & given).any(axis=2, keepdims=True), own & given, given)
        return own.reshape(len(own), math.prod(own.shape[1:]))

    def space_for(self, space: Space[Any], count: int) -> Space[Any]:
        """The action space for another number of rows."""
        if isinstance(space, Discrete):
            return Discrete(count + self.further, start=space.start)
        return _with_rows(space, count)


def row_actions(actions: ActionLayout, count: int) -> RowActions:
    """How an action refers to so many rows. A space that cannot is refused."""
    space = actions.space
    if isinstance(space, Discrete) and space.n >= count:
        return RowActions(HeadKind.CATEGORICAL, 1, picks=True, further=int(space.n) - count)
    is_array = isinstance(space, Box | MultiBinary) and len(space.shape) in (1, 2)
    is_choices = isinstance(space, MultiDiscrete) and len(space.shape) == 1
    if not ((is_array or is_choices) and actions.leaves[0].shape[0] == count):
        raise SettingError(
            f"With act_on_rows and {count} rows, the action must pick one, as Discrete({count}) or "
            "a larger Discrete does, or have a part for each: a Box or a MultiBinary of shape "
            f"({count},) or ({count}, d), or a MultiDiscrete of {count} equal parts. It is {space}."
            " Change it, or remove act_on_rows."
        )
    bounds = np.stack([actions.low, actions.high]).reshape(2, count, -1)
    if (bounds != bounds[:, :1]).any():
        raise SettingError(
            f"The parts of {space} have different bounds, so the order of the rows would matter. "
            "Give all rows the same bounds, such as a share from 0 to 1, and put each row's own "
            "limit among its features."
        )
    return RowActions(actions.heads[0].kind, sum(head.size for head in actions.heads) // count)
