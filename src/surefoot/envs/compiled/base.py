"""`CompiledEnv`, and what it does as plain Python."""

import copy
import inspect
import math
import numbers
import re
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

import gymnasium as gym
import numpy as np

from surefoot.core.errors import DataError, EnvError, suggestion
from surefoot.envs import instability
from surefoot.envs.compiled.game import REWARDS, TURN, CompiledGame
from surefoot.envs.compiled.parts import as_action, as_observation
from surefoot.envs.compiled.physics.objects import structs_of
from surefoot.envs.infos import SUCCESS_KEYS, InfoKeys, candidates

REQUIRED_METHODS = ("start", "advance", "observe")
SIGNATURES = {
    "start": ("self", "rng"),
    "advance": ("self", "action", "rng"),
    "observe": ("self",),
    "action_masks": ("self",),
}

_NUMBER_TYPES = {"float": float, "int": int, "bool": bool}
_CONVERTED_TO: dict[type | None, tuple[type, ...]] = {
    float: (float, int, np.floating, np.integer, np.bool_),
    int: (int, np.integer, np.bool_),
    bool: (np.bool_,),
}
_NUMBER_ANNOTATION = re.compile(r"(?:np\.|numpy\.)?u?(float|int|bool)[\d_]*")


class CompiledEnv(gym.Env[Any, Any]):
    """An environment in ordinary Python that `train` compiles.

    Set `observation_space`, `action_space` and `max_episode_steps`, and write `start`, `advance`
    and `observe`, and `action_masks` if there are any. Annotated numbers and arrays are the state.
    Other attributes are constants. Keyword arguments set both. For several agents, name them in
    `agents`.
    """

    max_episode_steps: int | None = None
    _episode_steps = 0
    _limit_of_copy = 0  # a compiled copy's time limit, which may be that of a wrapper
    _latest_observation: Any = None
    _frames_of_copy = 1  # how many a compiled copy stacks, in place of a wrapper
    _info_keys: InfoKeys = ()  # those of the run
    _before_scenario: Mapping[str, Any] = {}  # the fields, while a scenario is played

    def __new__(cls, *_arguments: Any, **_keywords: Any) -> Self:
        """Give each instance a state of its own, whatever a subclass's `__init__` does."""
        env = super().__new__(cls)
        for name, kind in annotated_fields(env).items():
            if kind is not np.ndarray or hasattr(cls, name):
                setattr(env, name, as_field(env, name, getattr(cls, name, 0)))
        return env

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():
            if name in annotated_fields(self):
                value = as_field(self, name, value)
            elif name not in (known := _settable_names(self)):
                raise TypeError(
                    f"{type(self).__name__} has no field {name!r}. {suggestion(name, known)}"
                )
            elif isinstance(getattr(self, name, None), np.ndarray):
                value = np.asarray(value)  # A flag or a file gives a list.
            elif isinstance(getattr(self, name, None), tuple):
                value = _as_tuple(value)
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        """A field keeps its type. Given a float32, a `float` does not go on in single precision."""
        kind = annotated_fields(self).get(name)
        if type(value) is not kind and isinstance(value, _CONVERTED_TO.get(kind, ())):
            value = kind(value)  # type: ignore[misc]
        object.__setattr__(self, name, value)

    def start(self, rng: np.random.Generator) -> None:
        """Set the state for a new episode."""
        raise missing_method_error(self, "start")

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        """Take one step. Returns the reward, and whether the episode terminated."""
        raise missing_method_error(self, "advance")

    def observe(self) -> Any:
        """The observation: a number, an array, or a tuple of those, which are joined.

        For a Dict or a Tuple space, it is a dict or a tuple with one such for each part.
        """
        raise missing_method_error(self, "observe")

    def in_scenario(self, name: str) -> bool:
        """For `start`: whether a scenario has set this field, which it must then leave alone."""
        # Compiled code starts no scenario. In Python, `_start_scenario` replaces this method.
        return False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """`options` is a scenario: values of fields, which are set before `start`."""
        super().reset(seed=seed)
        self._leave_scenario()
        self._episode_steps = 0
        self._clear_rewards()
        instability.clear(instability.counts_in(self))
        if options:
            self._start_scenario(options)
        else:
            self.start(self.np_random)
        self._check_turn()
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._clear_rewards()
        result = self.advance(as_action(self.action_space, action), self.np_random)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise EnvError(
                f"{type(self).__name__}.advance must return (reward, terminated), not {result!r}."
            )
        self._episode_steps += 1
        if instability.is_unstable(instability.counts_in(self)):
            return self._unstable_step()
        if self._has_rewards() and result[0] != 0:
            raise DataError(
                f"reward that advance returns is {result[0]}. Return 0, since self.{REWARDS} has "
                "each agent's"
            )
        if not result[1]:
            self._check_turn()
        limit = self._limit_of_copy or self.max_episode_steps or math.inf
        truncated = self._episode_steps >= limit
        info = {name: getattr(self, name) for name in self._info_fields(self._info_keys)}
        return self._observation(), float(result[0]), bool(result[1]), truncated, info

    def _has_rewards(self) -> bool:
        return REWARDS in annotated_fields(self) and bool(agents_of(self))

    def _clear_rewards(self) -> None:
        if self._has_rewards():
            setattr(self, REWARDS, np.zeros(len(agents_of(self))))

    def _check_turn(self) -> None:
        if TURN in annotated_fields(self) and (count := len(agents_of(self))):
            turn = getattr(self, TURN)
            if turn not in range(count):
                raise DataError(f"{TURN} is {turn}, and must be an agent's index: 0 to {count - 1}")

    def _observation_of(self, agent: int) -> Any:
        """What an agent would observe if it were its turn."""
        turn = getattr(self, TURN)
        setattr(self, TURN, agent)
        try:
            return as_observation(self.observation_space, self.observe())
        finally:
            setattr(self, TURN, turn)

    def _start_scenario(self, scenario: Mapping[str, Any]) -> None:
        given = {name: _scenario_value(self, name, value) for name, value in scenario.items()}
        fields = (name for name in annotated_fields(self) if hasattr(self, name))
        self._before_scenario = {name: copy.copy(getattr(self, name)) for name in fields}
        for name, value in given.items():
            setattr(self, name, copy.copy(value))
        vars(self)["in_scenario"] = given.__contains__
        self.start(self.np_random)
        vars(self)["in_scenario"] = _refuse_after_start
        for name, value in given.items():
            if not np.array_equal(getattr(self, name), value):
                raise EnvError(
                    f"{type(self).__name__}.start has overwritten self.{name}, which the scenario "
                    f'or the sweep gave. Set it only under: if not self.in_scenario("{name}"):'
                )

    def _leave_scenario(self) -> None:
        """Put every field back as it was, so that no later episode depends on the scenario."""
        if self._before_scenario:
            vars(self).pop("in_scenario", None)
            for name, value in vars(self).pop("_before_scenario").items():
                setattr(self, name, value)

    def _unstable_step(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """MuJoCo has lost its state, so the episode is cut where it was before the step."""
        return copy.deepcopy(self._latest_observation), 0.0, False, True, {instability.KEY: True}

    def _make_models_own(self, outermost: Any) -> None:
        """For one of a run's copies, which is inside the wrapper `outermost` or is that itself."""
        if structs_of(self):
            from surefoot.envs.compiled.physics.own_models import give_own_models  # slow to import

            give_own_models(outermost)

    def _with_agents_joined(self, outermost: Any) -> Any:
        """`outermost`, which is as above, with joint observations if there are agents."""
        names = agents_of(self)
        return CompiledGame(outermost, names, annotated_fields(self)) if names else outermost

    def _put_fields_in_info(self, keys: InfoKeys) -> None:
        self._info_keys = keys

    def _info_fields(self, keys: InfoKeys) -> tuple[str, ...]:
        """The fields that stand for a step's info: those that tell of success or are chosen."""
        cls: type = type(self)
        return _chosen_fields(cls, keys)

    @property
    def _max_episode_steps(self) -> int | None:
        """The name under which Gymnasium's `TimeLimit` keeps it."""
        return self.max_episode_steps

    def _observation(self) -> Any:
        self._latest_observation = as_observation(self.observation_space, self.observe())
        return self._latest_observation


def agents_of(env: CompiledEnv) -> tuple[str, ...]:
    """The names in its `agents`. An attribute that holds no names has some other meaning."""
    names = getattr(env, "agents", ())
    are_names = isinstance(names, tuple | list) and all(isinstance(name, str) for name in names)
    return tuple(names) if are_names else ()


def state_bytes(env: CompiledEnv) -> int:
    """The size of one copy's fields. Tables do not count, since all copies share them."""
    return sum(np.asarray(getattr(env, name, 0)).nbytes for name in annotated_fields(env))


def missing_method_error(env: CompiledEnv, name: str) -> EnvError:
    """The error for a class that lacks one of `REQUIRED_METHODS`."""
    method = f"{name}({', '.join(SIGNATURES[name])})"
    return EnvError(f"{type(env).__name__} is a CompiledEnv, so it must define {method}.")


def annotated_fields(env: CompiledEnv) -> dict[str, type]:
    """The state's names, each with its type: `float`, `int`, `bool` or `np.ndarray`."""
    cls: type = type(env)
    return _annotated_fields(cls)


@cache
def _annotated_fields(cls: type) -> dict[str, type]:
    fields: dict[str, type] = {}
    for owner in reversed(cls.__mro__):
        for name, annotation in inspect.get_annotations(owner).items():
            text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
            if hasattr(CompiledEnv, name) or re.search("ClassVar|Final", text):
                continue
            if number := _NUMBER_ANNOTATION.fullmatch(text):
                fields[name] = _NUMBER_TYPES[number[1]]
            elif "ndarray" in text.lower() or isinstance(getattr(cls, name, None), np.ndarray):
                fields[name] = np.ndarray
    return fields


@cache
def _chosen_fields(cls: type, keys: InfoKeys) -> tuple[str, ...]:
    fields = _annotated_fields(cls)
    numbers = tuple(name for name in fields if fields[name] in _NUMBER_TYPES.values())
    return tuple(one.name for one in candidates((*SUCCESS_KEYS, *keys), numbers) if one.is_chosen)


def as_field(env: CompiledEnv, name: str, value: Any) -> Any:
    """`value` in the type of the field, if that loses nothing. An array is copied."""
    kind = annotated_fields(env)[name]
    if kind is np.ndarray:
        array, default = np.array(value), getattr(type(env), name, None)
        dtype = default.dtype if isinstance(default, np.ndarray) else array.dtype
        is_numeric = array.dtype.kind in "biuf"
        if is_numeric and (dtype.kind == "f" or (array.astype(dtype) == array).all()):
            return array.astype(dtype)
        wanted = f"an array of {dtype if dtype.kind in 'biuf' else 'numbers'}"
    else:
        if isinstance(value, numbers.Real | np.bool_) and (kind is float or kind(value) == value):
            return kind(value)
        wanted = kind.__name__
    raise EnvError(f"{type(env).__name__}.{name} is declared as {wanted}, and cannot be {value!r}.")


def _scenario_value(env: CompiledEnv, name: str, value: Any) -> Any:
    """`value` in the type and the shape of the field. An array may come as one flat list."""
    owner, fields = type(env).__name__, annotated_fields(env)
    if name not in fields and name in _settable_names(env):
        raise EnvError(
            f"{owner}.{name} is a constant, and a scenario sets only fields. Annotate it, as in "
            f"{name}: float = 1.0 or {name}: np.ndarray = np.zeros(3)."
        )
    if name not in fields:
        raise EnvError(f"{owner} has no field {name!r}. {suggestion(name, fields)}")
    try:
        typed = as_field(env, name, value)
    except (ValueError, OverflowError):  # Its rows differ in length, or it is no finite int.
        typed = math.nan
    if np.isnan(typed).any():
        raise EnvError(f"{owner}.{name} cannot be {reprlib.repr(value)}.")
    if fields[name] is not np.ndarray or not hasattr(env, name):
        return typed
    own = np.asarray(getattr(env, name))
    if typed.shape not in (own.shape, (own.size,)):
        raise EnvError(
            f"{owner}.{name} has the shape {own.shape}, so it needs {own.size} numbers, and the "
            f"scenario's have the shape {typed.shape}."
        )
    if own.dtype.kind != "f" and (typed.astype(own.dtype) != typed).any():
        raise EnvError(f"{owner}.{name} holds {own.dtype}, and cannot be {reprlib.repr(value)}.")
    return typed.astype(own.dtype).reshape(own.shape)


def _refuse_after_start(name: str) -> bool:
    raise EnvError(
        f"Only start may call in_scenario. Have it keep the answer in a field, as in "
        f'self.has_{name} = self.in_scenario("{name}").'
    )


def _settable_names(env: CompiledEnv) -> list[str]:
    declared = [name for owner in type(env).__mro__ for name in inspect.get_annotations(owner)]
    own = [
        name
        for name in dict.fromkeys([*declared, *dir(env)])
        if not (name.startswith("_") or hasattr(CompiledEnv, name))
    ]
    data = [name for name in own if not callable(getattr(type(env), name, None))]
    return [*data, "max_episode_steps", "render_mode"]


def _as_tuple(value: Any) -> Any:
    return tuple(map(_as_tuple, value)) if isinstance(value, list) else value
