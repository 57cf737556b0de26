"""Compiling a `CompiledEnv` into one entry point, which resets, steps and gives masks."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
from gymnasium.spaces import Box
from numba import carray, types
from numba.core import compiler_lock
from numba.extending import overload

from surefoot.core.jit import cached
from surefoot.envs.compiled.base import (
    SIGNATURES,
    CompiledEnv,
    missing_method_error,
    nested_space_error,
)
from surefoot.envs.compiled.compile_errors import advice_on, check_signature, short_errors
from surefoot.envs.compiled.intrinsics import (
    ENTRY_SIGNATURE,
    MASK,
    RESET,
    address_as,
    generator_at,
)
from surefoot.envs.compiled.record import (
    EPISODE_STEPS_AT,
    OBSERVATION_AT,
    TIME_LIMIT_AT,
    RecordLayout,
    record_layout,
)
from surefoot.envs.compiled.self_type import make_self_type
from surefoot.envs.compiled.translation import OPTIONS, Translation, is_constant
from surefoot.spaces.actions import ActionLayout


class EntryPoint(NamedTuple):
    """The compiled code of one class. `intrinsics.py` describes its arguments."""

    call: Callable[[int, int, int], tuple[float, bool, bool]]
    address: int
    layout: RecordLayout
    dispatcher: Any  # which owns the machine code
    attributes: frozenset[str]  # those that the code may read
    frozen: dict[str, Any]  # those whose values are part of the code


_compiled: dict[str, EntryPoint] = {}  # by digest


def entry_point_of(env: CompiledEnv, *, is_twin: bool = False) -> EntryPoint:
    """The code for this instance, from the cache unless anything that it uses has changed."""
    spaces: Any = env.observation_space, env.action_space
    if any(space.shape is None for space in spaces):
        raise nested_space_error(env)
    translation = Translation(env)
    for name in SIGNATURES:
        if name in vars(CompiledEnv) and getattr(type(env), name) is getattr(CompiledEnv, name):
            raise missing_method_error(env, name)
        translation.add_attribute(name)
        if name in translation.methods:
            check_signature(name, translation.methods[name])
    layout = record_layout(env, translation.attributes)
    others = sorted(translation.attributes - set(layout.dtype.names or ()))
    values = {name: getattr(env, name) for name in others}
    given = {name: value for name, value in values.items() if _can_freeze(value)}
    frozen = {name: translation.freeze(value) for name, value in given.items()}
    translation.note(repr(layout), tuple(frozen), *((s.shape, s.dtype) for s in spaces))
    mask_size = ActionLayout(spaces[1], rescale=False).mask_size
    translation.note(mask_size, isinstance(spaces[1], Box))

    digest = translation.digest()
    if digest not in _compiled:
        for function in translation.copies.values():  # Machine code is linked by these names.
            function.__qualname__ += f"_{digest}"
        refused = {name: advice_on(f"self.{name}", values[name]) for name in values.keys() - given}
        methods, properties = translation.methods, translation.properties
        self_type = make_self_type(
            f"Env_{digest}", layout, frozen, refused, methods, properties, OPTIONS
        )
        has_masks = callable(getattr(env, "action_masks", None))
        template = _fill_template(env, self_type, mask_size if has_masks else 0)
        template.__qualname__ += f"_{digest}"
        # A twin is known to need none of what the quick load leaves out.
        dispatcher = cached(template, OPTIONS, quick_load=is_twin)
        functions = set(translation.copies.values())
        with _checking_indices(), short_errors(type(env).__name__, dispatcher, functions, methods):
            call = dispatcher.compile(ENTRY_SIGNATURE)
        (result,) = dispatcher.overloads.values()
        address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        _compiled[digest] = EntryPoint(call, address, layout, dispatcher, frozenset(), {})
    return _compiled[digest]._replace(attributes=frozenset(translation.attributes), frozen=given)


def _can_freeze(value: Any) -> bool:
    """An array cannot be part of the code, since each copy may have its own."""
    if isinstance(value, tuple):
        return is_constant(value) and all(map(_can_freeze, value))
    return is_constant(value) and not isinstance(value, np.ndarray)


@contextmanager
def _checking_indices() -> Iterator[None]:
    """Within this, Numba checks every index, also inside its own functions."""
    with compiler_lock.global_compiler_lock:
        before, numba.config.BOUNDSCHECK = numba.config.BOUNDSCHECK, 1
        try:
            with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
                yield
        finally:
            numba.config.BOUNDSCHECK = before


# `_fill_template` gives these their values for each class.
_as_env: Any = None
_read_action: Any = None
_write_mask: Any = None
_OBSERVATION_SIZE, _OBSERVATION_TYPE = 0, np.float64

_pointer = address_as(types.voidptr)


def _entry(operation: int, record: int, data: int) -> tuple[float, bool, bool]:
    """`CompiledEnv.reset`, `step` or `action_masks`, on a record."""
    env, rng = _as_env(record), generator_at(record)
    counts = carray(_pointer(record), OBSERVATION_AT, np.int64)
    reward, terminated, truncated = 0.0, False, False
    if operation == MASK:
        _write_mask(env, data)
        return reward, terminated, truncated
    if operation == RESET:
        counts[EPISODE_STEPS_AT] = 0
        env.start(rng)
    else:
        earned, ended = env.advance(_read_action(data), rng)
        counts[EPISODE_STEPS_AT] += 1
        reward, terminated = float(earned), bool(ended)
        truncated = 0 < counts[TIME_LIMIT_AT] <= counts[EPISODE_STEPS_AT]
    observation = carray(_pointer(record + 8 * OBSERVATION_AT), _OBSERVATION_SIZE, np.float64)
    if _write(env.observe(), observation, 0) != _OBSERVATION_SIZE:
        raise ValueError("observe gave another count of numbers than observation_space has")
    for i in range(_OBSERVATION_SIZE):
        observation[i] = _OBSERVATION_TYPE(observation[i])
    return reward, terminated, truncated


def _fill_template(env: CompiledEnv, self_type: Any, mask_size: int) -> FunctionType:
    """`_entry` for one class. Numba's cache would not know it again if it were a closure."""

    def write_mask(env: Any, address: int) -> None:
        if (
            _write(env.action_masks(), carray(_pointer(address), mask_size, np.bool_), 0)
            != mask_size
        ):
            raise ValueError("action_masks gave another count of flags than there are choices")

    observed = np.dtype(env.observation_space.dtype)
    scope = globals() | {
        "_as_env": address_as(self_type),
        "_read_action": _helper(_action_reader(env.action_space), self_type),
        "_write_mask": _helper(write_mask if mask_size else lambda env, address: None, self_type),
        "_OBSERVATION_SIZE": self_type.layout.observation_size,
        "_OBSERVATION_TYPE": np.float32 if observed == np.float32 else np.float64,
    }
    return FunctionType(_entry.__code__, scope)


def _helper(function: Callable[..., Any], self_type: Any) -> Any:
    function.__qualname__ += f"_{self_type.name}"
    return numba.njit(no_cpython_wrapper=True, **OPTIONS)(function)


def _action_reader(space: Any) -> Callable[[int], Any]:
    """A function from the address of float64 numbers to the action that `advance` takes."""
    shape, size = tuple(map(int, space.shape)), math.prod(space.shape)
    rounded = np.float32 if space.dtype == np.float32 else np.float64

    def read_floats(address: int) -> Any:
        numbers = carray(_pointer(address), size, np.float64)
        for i in range(size):
            numbers[i] = rounded(numbers[i])
        return carray(_pointer(address), shape, np.float64)

    def read_integers(address: int) -> Any:
        numbers, whole = carray(_pointer(address), size, np.float64), np.empty(size, np.int64)
        for i in range(size):
            whole[i] = np.rint(numbers[i])
        return whole.reshape(shape)

    if isinstance(space, Box) and space.dtype.kind == "f":
        if shape:
            return read_floats
        return lambda at: np.float64(rounded(carray(_pointer(at), 1, np.float64)[0]))
    if shape:
        return read_integers
    return lambda at: np.int64(np.rint(carray(_pointer(at), 1, np.float64)[0]))


def _write(value: Any, target: Any, start: int) -> Any:
    """Copy as many of the numbers in `value` as fit, from `start` on. Returns where they end."""


@overload(_write, strict=False)  # type: ignore[untyped-decorator]
def _write_by_type(value: Any, target: Any, start: Any) -> Any:
    def write_number(value: Any, target: Any, start: int) -> int:
        if start < len(target):
            target[start] = value
        return start + 1

    def write_array(value: Any, target: Any, start: int) -> int:
        for number in value.flat:
            start = _write(number, target, start)
        return start

    def write_sequence(value: Any, target: Any, start: int) -> int:
        for part in value:
            start = _write(part, target, start)
        return start

    def write_mixed_tuple(value: Any, target: Any, start: int) -> int:
        return int(_write(value[1:], target, _write(value[0], target, start)))

    if isinstance(value, types.Integer | types.Float | types.Boolean):
        return write_number
    if isinstance(value, types.IntEnumMember):
        return lambda value, target, start: _write(value.value, target, start)
    if isinstance(value, types.Array):
        return write_array
    if isinstance(value, types.UniTuple | types.List):
        return write_sequence
    return write_mixed_tuple if isinstance(value, types.BaseTuple) else None
