"""Making an environment from its id, and wrapping one."""

import importlib
import re
import warnings
from typing import Any

import gymnasium as gym

from surefoot.core.errors import EnvError, SettingError, suggestion
from surefoot.core.extras import require
from surefoot.core.wrapping import Wrapping, parse

Env = gym.Env[Any, Any]

# Their statistics would differ in each copy of the environment, and no file would hold them.
_BUILT_IN = {"NormalizeObservation": "norm_obs", "NormalizeReward": "norm_reward"}


def make_by_id(env_id: str, kwargs: dict[str, Any], quiet: bool) -> Env:
    """`gymnasium.make`, with a failure as one message."""
    if re.fullmatch(r"ALE/.*|\w+NoFrameskip-v\d", env_id):
        require("ale_py", extra="atari", purpose=env_id)  # which registers the games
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


def wrap(env: Env, wrapping: Wrapping) -> Env:
    """The environment inside its wrappers."""
    for text in wrapping.wrappers:
        name, arguments, keywords = parse(text)
        wrapper = _wrapper(name)
        try:
            env = wrapper(env, *arguments, **keywords)
        except Exception as error:
            raise EnvError(
                f"The wrapper {text} failed with {type(error).__name__}: {str(error).rstrip('.')}. "
                "Check its arguments, and that it suits this environment."
            ) from error
        if not isinstance(env, gym.Env):
            raise EnvError(f"The wrapper {text} must return an environment, not {env!r}.")
    if wrapping.frame_stack > 1:
        env = gym.wrappers.FrameStackObservation(env, wrapping.frame_stack)
    return env


def _wrapper(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    if module:
        try:
            return getattr(importlib.import_module(module), attribute)
        except Exception as error:
            raise SettingError(
                f"Cannot import the wrapper {name} ({error}). Install its package, or add its "
                "folder to PYTHONPATH."
            ) from error
    if name in _BUILT_IN:
        raise SettingError(
            f"{name}'s statistics would not be saved with the policy. Remove it: {_BUILT_IN[name]} "
            "does the same."
        )
    if name not in (known := [known for known in gym.wrappers.__all__ if known[0].isupper()]):
        raise SettingError(
            f"gymnasium.wrappers has no {name}. {suggestion(name, known)} Write your own as "
            "package.Wrapper."
        )
    if name == "AtariPreprocessing":
        require("cv2", extra="atari", purpose=name)
    return getattr(gym.wrappers, name)
