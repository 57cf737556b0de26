"""Where environments come from: an id, a factory or a ready instance."""

import json
import re
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from surefoot.core.errors import EnvError, SettingError
from surefoot.policy.contents import Contents, EnvName

Env = gym.Env[Any, Any]
EnvLike = str | Callable[..., Env] | Env

_NEW_API = (
    "Surefoot needs Gymnasium's API: subclass gymnasium.Env, return (observation, info) from "
    "reset(seed=..., options=...) and (observation, reward, terminated, truncated, info) from step."
)


@dataclass(frozen=True)
class Source:
    """Makes environments. An instance cannot be cloned, so it is only ever handed out itself."""

    env: EnvLike
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        if self.is_instance and self.kwargs:
            raise SettingError("env_kwargs cannot change a ready Env. Give an id or a factory.")
        if not (isinstance(self.env, str) or callable(self.env)):
            _check_type(self.env)

    @property
    def is_instance(self) -> bool:
        return isinstance(self.env, gym.Env)

    @property
    def label(self) -> str:
        """What to call it in messages."""
        if isinstance(self.env, str):
            return self.env
        if isinstance(self.env, gym.Env):
            return self.env.spec.id if self.env.spec else type(self.env.unwrapped).__name__
        return str(getattr(self.env, "__name__", type(self.env).__name__))

    @property
    def name(self) -> EnvName | None:
        """The id and kwargs, if a file can hold them."""
        if isinstance(self.env, str) and _is_json(self.kwargs):
            return EnvName(self.env, json.loads(json.dumps(self.kwargs)))
        return None

    def _make(self, quiet: bool) -> Env:
        if isinstance(self.env, gym.Env):
            return self.env
        if isinstance(self.env, str):
            return _make_by_id(self.env, self.kwargs, quiet)
        try:
            env = self.env(**self.kwargs)
        except Exception as error:
            raise failure(f"The environment factory {self.label} raised", error) from error
        return _check_type(env)

    def open(self, stack: ExitStack, *, quiet: bool = False) -> Env:
        """A new environment that `stack` will close, or the user's own instance, which it won't.

        `quiet` drops Gymnasium's warnings about an id, which every copy would repeat.
        """
        env = self._make(quiet)
        if not self.is_instance:
            stack.callback(env.close)
        return env


def probe(source: Source, *, needs_copies: bool) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The observation and action spaces, read from a trial environment."""
    with ExitStack() as stack:
        env = source.open(stack)
        is_factory = not (source.is_instance or isinstance(source.env, str))
        if needs_copies and is_factory and source.open(stack).unwrapped is env.unwrapped:
            stack.pop_all()
            raise EnvError(
                "The factory returns the same environment each time, so copies would step each "
                "other's episodes. Make a new one in each call, or pass the environment itself."
            )
        try:
            return env.observation_space, env.action_space
        except AttributeError as error:
            raise EnvError(
                f"{source.label} must set observation_space and action_space in __init__."
            ) from error


def check_fit(contents: Contents, source: Source, spaces: tuple[Any, Any]) -> None:
    """Refuse an environment whose observation and action `spaces` are not the policy's."""
    for role, layout, space in (
        ("observation", contents.observations, spaces[0]),
        ("action", contents.actions, spaces[1]),
    ):
        if not layout.accepts(space):
            raise EnvError(
                f"The policy's {role} space is {_brief(layout.space)}, but {source.label} has "
                f"{_brief(space)}. Use the environment and env_kwargs that it was trained with."
            )


def failure(what: str, error: Exception) -> EnvError:
    """An error that carries the environment's traceback as text, so it can cross processes."""
    if re.search(r"expected 5, got 4|unexpected keyword argument '(seed|options)'", str(error)):
        return EnvError(f"{what} {type(error).__name__}: {error}. {_NEW_API}")
    return EnvError(f"{what}:\n{''.join(traceback.format_exception(error)).rstrip()}")


def old_api(what: str) -> EnvError:
    """The error for an environment that is written for the old Gym."""
    return EnvError(f"{what}. {_NEW_API}")


def _is_json(value: object) -> bool:
    """Whether JSON gives the value back, tuples as lists. It would turn a key 1 into "1"."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def _brief(space: gym.Space[Any]) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 80 else f"a {type(space).__name__} of shape {space.shape}"


def _check_type(env: object) -> Env:
    if isinstance(env, gym.Env):
        return env
    if hasattr(env, "num_envs"):
        raise EnvError(
            "A vector environment is not supported. Give an id or a factory for one environment, "
            "and set n_envs."
        )
    if hasattr(env, "step"):
        raise old_api(f"{type(env).__name__} is not a gymnasium.Env")
    raise EnvError(f"Expected an environment id, a factory or a gymnasium.Env, not {env!r}.")


def _make_by_id(env_id: str, kwargs: dict[str, Any], quiet: bool) -> Env:
    try:
        with warnings.catch_warnings(record=True) as caught:
            env = gym.make(env_id, **kwargs)
    except Exception as error:
        cause = str(error).split(" was raised from the environment creator")[0].rstrip(".")
        end = "" if cause.endswith("?") else "."
        advice = _advice(env_id, kwargs, error)
        raise EnvError(f"Cannot make {env_id!r}: {cause}{end} {advice}".rstrip()) from error
    for warning in () if quiet else caught:  # held back, so that a failure is one message
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return env


def _advice(env_id: str, kwargs: dict[str, Any], error: Exception) -> str:
    if isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound):
        return "For an id that another package registers, write package:Name-v0."
    if spec := gym.registry.get(env_id):
        name = spec.namespace, spec.name
        family = (other for other in gym.registry.values() if (other.namespace, other.name) == name)
        newest = max(family, key=lambda other: other.version or 0)
        if newest is not spec:
            return f"The current version is {newest.id}."
    return f"Check env_kwargs: {kwargs}." if kwargs else ""
