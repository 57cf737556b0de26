"""Compiling a `CompiledEnv` into one entry point, which resets, steps and gives masks."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numba
import numpy as np
from gymnasium.spaces import Box
from numba import carray, types
from numba.core import compiler_lock

from surefoot.core.jit import cached
from surefoot.envs.compiled import class_cache
from surefoot.envs.compiled.base import (
    SIGNATURES,
    CompiledEnv,
    integer_range,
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
from surefoot.envs.compiled.language.arrays import write_flat
from surefoot.envs.compiled.language.emitter import OPTIONS, Operation
from surefoot.envs.compiled.language.values import as_bool, as_float
from surefoot.envs.compiled.line_errors import FUNCTIONS
from surefoot.envs.compiled.record import (
    EPISODE_STEPS_AT,
    OBSERVATION_AT,
    TIME_LIMIT_AT,
    record_layout,
)
from surefoot.envs.compiled.self_type import make_self_class
from surefoot.envs.compiled.translation import Translation, is_constant
from surefoot.envs.compiled.twins.base import NotCompiled
from surefoot.spaces.actions import ActionLayout

_compiled: dict[str, tuple[Any, int, Any]] = {}  # by digest: the function, its address, its owner


def compile_class(env: CompiledEnv, *, is_twin: bool) -> tuple[Any, ...]:
    """The parts of an `EntryPoint`. A twin is written for Numba, and gets none of our rules."""
    spaces: Any = env.observation_space, env.action_space
    if any(space.shape is None for space in spaces):
        raise nested_space_error(env)
    if any(space.dtype == np.float16 for space in spaces):
        raise NotCompiled("Numba has no float16, which one of its spaces has")
    translation = Translation(env, is_twin=is_twin)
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
    frozen = {name: translation.freeze(value, not is_twin) for name, value in given.items()}
    numpys = [name for name, *_ in layout.constants if isinstance(getattr(env, name), np.generic)]
    translation.note(repr(layout), tuple(frozen), *((s.shape, s.dtype) for s in spaces))
    mask_size = ActionLayout(spaces[1], rescale=False).mask_size
    translation.note(mask_size, isinstance(spaces[1], Box), tuple(numpys), np.__version__)

    digest = translation.digest()
    for number, (original, function) in enumerate(translation.copies.items()):
        key = f"{digest}_{number}"
        function.__qualname__ += f"_{key}"  # Machine code is linked by these names.
        FUNCTIONS[key] = function.__code__
        if original.follows_python:
            from surefoot.envs.compiled.language.rewrite import follow_python  # slow to import

            follow_python(function, key)
    if digest not in _compiled:
        refused = {name: advice_on(f"self.{name}", values[name]) for name in values.keys() - given}
        methods = translation.methods
        self_class = make_self_class(f"Env_{digest}", methods, translation.properties, OPTIONS)
        self_type = self_class(layout, frozen, refused, numpys)
        has_masks = callable(getattr(env, "action_masks", None))
        template = _fill_template(env, self_type, mask_size if has_masks else 0)
        template.__qualname__ += f"_{digest}"
        functions = set(translation.copies.values())
        with (
            _dispatcher_of(template, digest, is_twin=is_twin) as dispatcher,
            _configured(BOUNDSCHECK=1),  # also inside Numba's own functions
            warnings.catch_warnings(action="ignore", category=numba.NumbaWarning),
            short_errors(type(env).__name__, dispatcher, functions, methods),
        ):
            call = dispatcher.compile(ENTRY_SIGNATURE)
            (result,) = dispatcher.overloads.values()
            address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        _compiled[digest] = call, address, dispatcher
    call, address, dispatcher = _compiled[digest]
    return call, address, layout, dispatcher, frozenset(translation.attributes), given


def _can_freeze(value: Any) -> bool:
    """An array cannot be part of the code, since each copy may have its own."""
    if isinstance(value, tuple):
        return is_constant(value) and all(map(_can_freeze, value))
    return is_constant(value) and not isinstance(value, np.ndarray)


@contextmanager
def _dispatcher_of(template: FunctionType, digest: str, *, is_twin: bool) -> Iterator[Any]:
    """Numba's dispatcher, to compile within this. A user's class is cached privately, or not."""
    options = OPTIONS | {"no_cpython_wrapper": False}
    class_cache.remove_readable_classes()
    if is_twin:  # It is known to need none of what the quick load leaves out.
        yield cached(template, options)
    elif folder := class_cache.private_folder():
        with _configured(CACHE_DIR=str(folder), CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator"):
            dispatcher = cached(template, options, quick_load=False)
        yield dispatcher
        class_cache.tidy(folder, digest)
    else:
        yield numba.njit(**options)(template)


@contextmanager
def _configured(**settings: Any) -> Iterator[None]:
    """Change Numba's settings, while no other thread can compile."""
    with compiler_lock.global_compiler_lock:
        before = {name: getattr(numba.config, name) for name in settings}
        vars(numba.config).update(settings)
        try:
            yield
        finally:
            vars(numba.config).update(before)


# `_fill_template` gives these their values for each class.
_as_env: Any = None
_read_action: Any = None
_write_mask: Any = None
_ACTION_OFFSET = 0
_OBSERVATION_SIZE, _OBSERVATION_TYPE = 0, np.float64
_LOWEST, _HIGHEST = -math.inf, math.inf

_pointer = address_as(types.voidptr)
_to_float: Any = Operation(as_float)
_to_bool: Any = Operation(as_bool)
_write: Any = Operation(write_flat)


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
        earned, ended = env.advance(_read_action(data, record + _ACTION_OFFSET), rng)
        counts[EPISODE_STEPS_AT] += 1
        reward, terminated = _to_float(_to_float, earned), _to_bool(_to_bool, ended)
        truncated = 0 < counts[TIME_LIMIT_AT] <= counts[EPISODE_STEPS_AT]
    observation = carray(_pointer(record + 8 * OBSERVATION_AT), _OBSERVATION_SIZE, np.float64)
    if _write(_write, env.observe(), observation, 0) != _OBSERVATION_SIZE:
        raise ValueError("observe gave another count of numbers than observation_space has")
    for i in range(_OBSERVATION_SIZE):
        if observation[i] < _LOWEST or observation[i] > _HIGHEST:
            raise ValueError("observe gave a number that its space's dtype cannot hold")
        observation[i] = _OBSERVATION_TYPE(observation[i])
    return reward, terminated, truncated


def _fill_template(env: CompiledEnv, self_type: Any, mask_size: int) -> FunctionType:
    """`_entry` for one class. Numba's cache would not know it again if it were a closure."""

    def write_mask(env: Any, address: int) -> None:
        flags = carray(_pointer(address), mask_size, np.bool_)
        if _write(_write, env.action_masks(), flags, 0) != mask_size:
            raise ValueError("action_masks gave another count of flags than there are choices")

    observed = np.dtype(env.observation_space.dtype)
    lowest, highest = (-math.inf, math.inf) if observed.kind == "f" else integer_range(observed)
    scope = globals() | {
        "_LOWEST": float(lowest),
        "_HIGHEST": float(highest),
        "_as_env": address_as(self_type),
        "_read_action": _helper(_action_reader(env.action_space), self_type),
        "_write_mask": _helper(write_mask if mask_size else lambda env, address: None, self_type),
        "_ACTION_OFFSET": self_type.layout.offset("_action"),
        "_OBSERVATION_SIZE": self_type.layout.observation_size,
        "_OBSERVATION_TYPE": np.float32 if observed == np.float32 else np.float64,
    }
    return FunctionType(_entry.__code__, scope)


def _helper(function: Callable[..., Any], self_type: Any) -> Any:
    function.__qualname__ += f"_{self_type.name}"
    return numba.njit(**OPTIONS)(function)


def _action_reader(space: Any) -> Callable[[int, int], Any]:
    """A function from the address of float64 numbers to the action that `advance` takes.

    An array is copied to the second address, since the audit needs the numbers as they were.
    """
    shape, size = tuple(map(int, space.shape)), math.prod(space.shape)
    dtype: Any = np.int64
    rounded: Any = np.rint
    if isinstance(space, Box) and space.dtype.kind == "f":
        dtype = np.float64
        rounded = np.float32 if space.dtype == np.float32 else np.float64

    def read_array(address: int, copy_at: int) -> Any:
        numbers = carray(_pointer(address), size, np.float64)
        copy = carray(_pointer(copy_at), size, dtype)
        for i in range(size):
            copy[i] = rounded(numbers[i])
        return carray(_pointer(copy_at), shape, dtype)

    def read_number(address: int, _copy_at: int) -> Any:
        return dtype(rounded(carray(_pointer(address), 1, np.float64)[0]))

    return read_array if shape else read_number
