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

from surefoot.core.jit import cached
from surefoot.envs.compiled import class_cache, rows
from surefoot.envs.compiled.base import (
    SIGNATURES,
    CompiledEnv,
    agents_of,
    annotated_fields,
    missing_method_error,
)
from surefoot.envs.compiled.compile_errors import advice_on, check_signature, short_errors
from surefoot.envs.compiled.game import REWARDS, TURN
from surefoot.envs.compiled.intrinsics import (
    ENTRY_SIGNATURE,
    MASK,
    OBSERVE,
    RESET,
    STEP,
    address_as,
    generator_at,
)
from surefoot.envs.compiled.language.emitter import OPTIONS, Operation
from surefoot.envs.compiled.language.mujoco_types import take_instability
from surefoot.envs.compiled.language.values import as_bool, as_float
from surefoot.envs.compiled.line_errors import FUNCTIONS
from surefoot.envs.compiled.parts import Frames, frames_by_leaf, integer_range, leaf_types
from surefoot.envs.compiled.physics.objects import DATA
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
from surefoot.spaces.tree import Leaf, leaves_of

_compiled: dict[str, tuple[Any, int, Any]] = {}  # by digest: the function, its address, its owner


def compile_class(env: CompiledEnv, *, is_twin: bool) -> tuple[Any, ...]:
    """The parts of an `EntryPoint`. A twin is written for Numba, and gets none of our rules."""
    actions = ActionLayout(env.action_space, rescale=False)
    leaves = [*leaves_of(env.observation_space, "observation"), *actions.leaves]
    if any(leaf.space.dtype == np.float16 for leaf in leaves):
        raise NotCompiled("Numba has no float16, which one of its spaces has")
    translation = Translation(env, is_twin=is_twin)
    for name in SIGNATURES:
        if name in vars(CompiledEnv) and getattr(type(env), name) is getattr(CompiledEnv, name):
            raise missing_method_error(env, name)
        translation.add_attribute(name)
        if name in translation.methods:
            check_signature(name, translation.methods[name])
    if translation.uses_mujoco:
        translation.note(_link_mujoco())
    layout = record_layout(env, translation.attributes)
    others = sorted(translation.attributes - set(layout.dtype.names or ()))
    values = {name: getattr(env, name) for name in others}
    given = {name: value for name, value in values.items() if _can_freeze(value)}
    frozen = {name: translation.freeze(value, not is_twin) for name, value in given.items()}
    numpys = [name for name, *_ in layout.constants if isinstance(getattr(env, name), np.generic)]
    translation.note(repr(layout), tuple(frozen), leaf_types(env), env._frames_of_copy)
    translation.note(actions.heads, tuple(numpys), np.__version__, len(agents_of(env)))

    space_keys = {key for leaf in leaves for key in leaf.path if isinstance(key, str)}
    digest = translation.digest()
    for number, (original, function) in enumerate(translation.copies.items()):
        key = f"{digest}_{number}"
        function.__qualname__ += f"_{key}"  # Machine code is linked by these names.
        FUNCTIONS[key] = function.__code__
        if original.follows_python:
            from surefoot.envs.compiled.language.rewrite import follow_python  # slow to import

            follow_python(function, key, space_keys)
    if digest not in _compiled:
        refused = {name: advice_on(f"self.{name}", values[name]) for name in values.keys() - given}
        methods = translation.methods
        self_class = make_self_class(f"Env_{digest}", methods, translation.properties, OPTIONS)
        self_type = self_class(layout, frozen, refused, numpys)
        template = _fill_template(env, self_type, actions)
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


def _link_mujoco() -> str:
    """Returns its version, on which the layout of its structs depends."""
    from surefoot.envs.compiled.physics import functions, library  # They import MuJoCo.

    if obstacle := library.obstacle():
        raise NotCompiled(obstacle)
    functions.link()
    return library.VERSION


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


class _ObservedLeaf(NamedTuple):
    """Where its frames are, as in `Frames`, and what its dtype can hold."""

    first: int
    newest: int
    end: int
    lowest: float
    highest: float
    is_float32: bool


# `_fill_template` gives these their values for each class.
_as_env: Any = None
_read_action: Any = None
_write_observation: Any = None
_write_mask: Any = None
_take_instability: Any = None
_ACTION_OFFSET = _OBSERVATION_SIZE = _AGENTS = 0
_TURN_OFFSET = _REWARDS_OFFSET = 0  # which stay 0 without agents, or without that field
_OBSERVED_LEAVES: tuple[_ObservedLeaf, ...] = ()

_pointer = address_as(types.voidptr)
_to_float: Any = Operation(as_float)
_to_bool: Any = Operation(as_bool)


def _entry(operation: int, record: int, data: int) -> tuple[float, bool, bool, bool]:
    """`CompiledEnv.reset`, `step`, `action_masks` or `observe`, on a record."""
    env, rng = _as_env(record), generator_at(record)
    counts = carray(_pointer(record), OBSERVATION_AT, np.int64)
    reward, terminated, truncated = 0.0, False, False
    if operation == MASK:
        _write_mask(env, data)
        return reward, terminated, truncated, False
    if _REWARDS_OFFSET and operation != OBSERVE:
        carray(_pointer(record + _REWARDS_OFFSET), _AGENTS, np.float64)[:] = 0
    if operation == RESET:
        counts[EPISODE_STEPS_AT] = 0
        _take_instability(_take_instability, record)
        env.start(rng)
    elif operation == STEP:
        earned, ended = env.advance(_read_action(_read_action, data, record + _ACTION_OFFSET), rng)
        counts[EPISODE_STEPS_AT] += 1
        if _take_instability(_take_instability, record):
            return 0.0, False, True, True
        reward, terminated = _to_float(_to_float, earned), _to_bool(_to_bool, ended)
        truncated = 0 < counts[TIME_LIMIT_AT] <= counts[EPISODE_STEPS_AT]
        if _REWARDS_OFFSET and reward != 0:
            raise ValueError("advance must return 0, since self.rewards has each agent's reward")
    if _TURN_OFFSET and not terminated:
        turn = carray(_pointer(record + _TURN_OFFSET), 1, np.int64)[0]
        if not 0 <= turn < _AGENTS:
            raise ValueError("self.turn must be an agent's index")
    observation = carray(_pointer(record + 8 * OBSERVATION_AT), _OBSERVATION_SIZE, np.float64)
    for leaf in _OBSERVED_LEAVES:  # In a stack, each frame takes the place of the one before.
        for i in range(leaf.first, leaf.newest):
            observation[i] = observation[i + leaf.end - leaf.newest]
    _write_observation(_write_observation, env.observe(), observation)
    for leaf in _OBSERVED_LEAVES:
        for i in range(leaf.newest, leaf.end):
            if observation[i] < leaf.lowest or observation[i] > leaf.highest:
                raise ValueError("observe gave a number that its space's dtype cannot hold")
            if leaf.is_float32:
                observation[i] = np.float32(observation[i])
        if operation == RESET:  # An episode's first frame stands for the earlier ones too.
            for i in range(leaf.newest - 1, leaf.first - 1, -1):
                observation[i] = observation[i + leaf.end - leaf.newest]
    return reward, terminated, truncated, False


def _fill_template(env: CompiledEnv, self_type: Any, actions: ActionLayout) -> FunctionType:
    """`_entry` for one class. Numba's cache would not know it again if it were a closure."""
    space, name = env.observation_space, self_type.name
    frames = frames_by_leaf(space, env._frames_of_copy)
    observed = [_observed(leaf, frames[leaf.label]) for leaf in leaves_of(space, "observation")]
    readers, first = [], 0
    for index, leaf in enumerate(actions.leaves):
        readers.append(_helper(_action_reader(leaf.space, first), f"{index}_{name}"))
        first += leaf.size
    layout = self_type.layout
    datas = [layout.offset(own.name) for own in layout.structs if own.struct == DATA]
    fields = annotated_fields(env) if agents_of(env) else {}
    scope = globals() | {
        "_as_env": address_as(self_type),
        "_read_action": Operation(rows.read_action, actions, readers),
        "_write_observation": Operation(rows.write_observation, space, frames),
        "_write_mask": _helper(_mask_writer(env, actions), name),
        "_take_instability": Operation(take_instability, datas),
        "_ACTION_OFFSET": layout.offset("_action"),
        "_AGENTS": len(agents_of(env)),
        "_TURN_OFFSET": layout.offset(TURN) if TURN in fields else 0,
        "_REWARDS_OFFSET": layout.offset(REWARDS) if REWARDS in fields else 0,
        "_OBSERVATION_SIZE": layout.observation_size,
        "_OBSERVED_LEAVES": tuple(observed),
    }
    return FunctionType(_entry.__code__, scope)


def _observed(leaf: Leaf, frames: Frames) -> _ObservedLeaf:
    dtype = np.dtype(leaf.space.dtype)
    lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else integer_range(dtype)
    return _ObservedLeaf(*frames, float(lowest), float(highest), dtype == np.float32)


def _helper(function: Callable[..., Any], name: str) -> Any:
    function.__qualname__ += f"_{name}"
    return numba.njit(**OPTIONS)(function)


def _mask_writer(env: CompiledEnv, actions: ActionLayout) -> Callable[[Any, int], None]:
    """A function that writes the flags of `action_masks` at an address."""
    size = actions.mask_size
    if not (size and callable(getattr(env, "action_masks", None))):
        return lambda env, address: None
    write: Any = Operation(rows.write_mask, actions)

    def write_mask(env: Any, address: int) -> None:
        write(write, env.action_masks(), carray(_pointer(address), size, np.bool_))

    return write_mask


def _action_reader(space: Any, first: int) -> Callable[[int, int], Any]:
    """A function from the address of a row of float64 to the leaf that starts in column `first`.

    An array is copied to a second row, since the audit needs the numbers as they were.
    """
    shape, size, offset = tuple(map(int, space.shape)), int(math.prod(space.shape)), 8 * first
    dtype: Any = np.int64
    rounded: Any = np.rint
    if isinstance(space, Box) and space.dtype.kind == "f":
        dtype = np.float64
        rounded = np.float32 if space.dtype == np.float32 else np.float64

    def read_array(address: int, copy_at: int) -> Any:
        numbers = carray(_pointer(address + offset), size, np.float64)
        copy = carray(_pointer(copy_at + offset), size, dtype)
        for i in range(size):
            copy[i] = rounded(numbers[i])
        return carray(_pointer(copy_at + offset), shape, dtype)

    def read_number(address: int, _copy_at: int) -> Any:
        return dtype(rounded(carray(_pointer(address + offset), 1, np.float64)[0]))

    return read_array if shape else read_number
