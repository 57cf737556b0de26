"""Compiled code between the values of a user's methods and the flat rows of a rollout.

These are rules, as in `language/`. For their Python form, see `parts.py` and `spaces/masks.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numba import types
from numba.core import cgutils

from surefoot.core.errors import DataError
from surefoot.envs.compiled.language.arrays import write_flat
from surefoot.envs.compiled.language.dicts import WRITE_IN_BRACES, FixedDict, dict_of, entries_of
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Value
from surefoot.envs.compiled.language.numbers import kinds_of
from surefoot.envs.compiled.parts import Frames, dict_for_numbers, observed_parts
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.tree import Leaf, nest


def read_action(
    emitter: Emitter, actions: ActionLayout, readers: Sequence[Any], row: Value, copy: Value
) -> Value:
    """The action that `advance` takes. `readers` has a compiled function for each leaf."""
    parts = (_Item(emitter.call(read, row, copy)) for read in readers)
    return _packed(emitter, nest(actions.space, parts))


def write_observation(
    emitter: Emitter, space: Any, frames: Mapping[str, Frames], observed: Value, row: Value
) -> None:
    """Write each part of what `observe` has returned as its leaf's newest frame."""
    try:
        for leaf, part in observed_parts(space, _unpacked(emitter, observed)):
            _, newest, end = frames[leaf.label]
            cause = f"observation{leaf.label} has another count of numbers than its space"
            _write_exactly(emitter, _pieces(leaf, part), row, newest, end, cause)
    except DataError as error:  # Like the Python form, it fails only once it is run.
        emitter.fail_if(cgutils.true_bit, str(error), DataError)


def write_mask(emitter: Emitter, actions: ActionLayout, mask: Value, row: Value) -> None:
    """Write what `action_masks` has returned, which is flat or else nested as the actions are."""
    pieces = [mask]
    if actions.leaves[0].path and _is_nested(mask):
        parts = _unpacked(emitter, mask)
        maskable = [leaf for leaf in actions.leaves if not isinstance(leaf.space, Box)]
        try:
            pieces = [_flags_of(emitter, leaf, leaf.pick(parts)) for leaf in maskable]
        except (LookupError, TypeError) as error:
            emitter.fail_if(cgutils.true_bit, f"action mask cannot be read ({error!r})", DataError)
            return
    cause = "action mask has another count of flags than there are choices"
    _write_exactly(emitter, pieces, row, 0, actions.mask_size, cause)


def _is_nested(mask: Value) -> bool:
    if isinstance(mask.type, types.BaseTuple):
        return not all(map(kinds_of, mask.type))
    return isinstance(mask.type, FixedDict)


def _flags_of(emitter: Emitter, leaf: Leaf, part: Any) -> Value:
    """None allows all of a leaf's choices."""
    flags = _packed(emitter, part)
    if flags.type != types.none:
        return flags
    return emitter.constant(np.ones(ActionLayout(leaf.space, rescale=False).mask_size, bool))


def _write_exactly(
    emitter: Emitter, pieces: Sequence[Value], row: Value, first: int, end: int, cause: str
) -> None:
    """Fill `row[first:end]`, or else raise."""
    place = Value(types.intp, cgutils.intp_t(first))
    for piece in pieces:
        place = write_flat(emitter, piece, row, place)
    differs = emitter.builder.icmp_signed("!=", place.llvm, cgutils.intp_t(end))
    emitter.fail_if(differs, cause, DataError)


class _Item:
    """A compiled value in a Python dict or tuple. A bare `Value` would pass for a tuple."""

    def __init__(self, value: Value) -> None:
        self.value = value


def _unpacked(emitter: Emitter, value: Value) -> Any:
    """A compiled dict or tuple as Python's, at any depth."""
    value = emitter.present(value)
    if isinstance(value.type, types.DictType):
        raise Refusal(WRITE_IN_BRACES)
    if isinstance(value.type, FixedDict):
        return {key: _unpacked(emitter, part) for key, part in entries_of(emitter, value).items()}
    if isinstance(value.type, types.BaseTuple):
        return tuple(_unpacked(emitter, part) for part in emitter.parts(value))
    return _Item(value)


def _packed(emitter: Emitter, nested: Any) -> Value:
    """The reverse of `_unpacked`."""
    if isinstance(nested, _Item):
        return nested.value
    if isinstance(nested, dict):
        return dict_of(emitter, {key: _packed(emitter, part) for key, part in nested.items()})
    return emitter.tuple_of([_packed(emitter, part) for part in nested])


def _pieces(leaf: Leaf, part: Any) -> list[Value]:
    """The numbers, arrays and lists that are joined for a leaf."""
    if isinstance(part, _Item):
        return [part.value]
    if isinstance(part, dict):
        raise dict_for_numbers(leaf)
    return [piece for inner in part for piece in _pieces(leaf, inner)]
