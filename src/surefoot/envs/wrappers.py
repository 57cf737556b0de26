"""Applying the wrappers that a setting names."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError, SettingError, require, suggestion
from surefoot.envs.checks import FAILURES, users_lines
from surefoot.envs.user_code import UserCode, attribute_of
from surefoot.policy.env_spec import WrapperSpec, parse

Env = gym.Env[Any, Any]

# Their statistics would differ in each copy of the environment, and no file would hold them.
_BUILT_IN = {"NormalizeObservation": "norm_obs", "NormalizeReward": "norm_reward"}
_STATISTICS = {"NormalizeObservation": "obs_rms", "NormalizeReward": "return_rms"}


class ConcatenateFrames(gym.Wrapper[Any, Any, Any, Any]):
    """Joins the latest `count` observations along their last axis, oldest first, as SB3 does.

    Before an episode has that many, `padding` stands for the missing ones.
    """

    def __init__(self, env: Env, count: int, padding: Any = 0) -> None:
        super().__init__(env)
        space = env.observation_space
        if not (isinstance(space, Box) and space.shape):
            raise TypeError(f"it needs a Box of one or more dimensions, not {space}")
        blank = np.broadcast_to(np.asarray(padding, space.dtype), space.shape)
        self._blanks = self._frames = [blank] * count
        low, high = np.minimum(space.low, blank), np.maximum(space.high, blank)
        dtype: Any = space.dtype
        self.observation_space = Box(np.tile(low, count), np.tile(high, count), dtype=dtype)

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        self._frames = self._blanks
        return self._with(observation), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return self._with(observation), *rest

    def _with(self, observation: Any) -> Array:
        self._frames = [*self._frames[1:], np.array(observation, self.observation_space.dtype)]
        return np.concatenate(self._frames, axis=-1)


def wrap(env: Env, wrapping: WrapperSpec, code: UserCode) -> Env:
    """The environment inside its wrappers."""
    for text in wrapping.wrappers:
        module, name, arguments, keywords = parse(text)
        wrapper = _users_wrapper(code, module, name) if module else _built_in_wrapper(name)
        try:
            env = wrapper(env, *arguments, **keywords)
        except FAILURES as error:
            raise EnvError(
                f"The wrapper {text} failed with {type(error).__name__}: {str(error).rstrip('.')}. "
                f"Check its arguments, and that it suits this environment.{users_lines(error)}"
            ) from error
        if not isinstance(env, gym.Env):
            raise EnvError(f"The wrapper {text} must return an environment, not {env!r}.")
    if wrapping.frame_stack > 1:
        env = gym.wrappers.FrameStackObservation(env, wrapping.frame_stack)
    return env


def _users_wrapper(code: UserCode, module: str, name: str) -> Any:
    if module in code.files:
        return attribute_of(code.module(module), name, module)
    try:
        return getattr(code.module(module), name)
    except Exception as error:
        raise SettingError(
            f"Cannot import the wrapper {module}.{name} ({error}). Install its package, or put it "
            "in the working folder."
        ) from error


def _built_in_wrapper(name: str) -> Any:
    if name == ConcatenateFrames.__name__:
        return ConcatenateFrames
    if name in _BUILT_IN:
        raise SettingError(
            f"{name}'s statistics would not be saved with the policy. Remove it: {_BUILT_IN[name]} "
            "does the same."
        )
    if name not in (known := [known for known in gym.wrappers.__all__ if known[0].isupper()]):
        raise SettingError(
            f"gymnasium.wrappers has no {name}. {suggestion(name, known)} Write your own as "
            "file.py:Wrapper or package.Wrapper."
        )
    if name == "AtariPreprocessing":
        require("cv2", extra="atari", purpose=name)
    return getattr(gym.wrappers, name)


def refuse_running_statistics(env: Any, label: str) -> None:
    """Refuse Gymnasium's normalising wrappers at any depth in `env`, unless they are frozen."""
    for name, setting in _BUILT_IN.items():
        if any(_is_updating(part, name) for part in parts_of(env)):
            raise EnvError(
                f"{label} holds a {name} wrapper. Its statistics would differ in each copy of the "
                f"environment, and would not be saved with the policy. Remove it: {setting} does "
                "the same."
            )


def parts_of(env: Any) -> list[Any]:
    """`env`, and each environment that is reached from it through attributes and their lists."""
    found, waiting = {}, [env]
    while waiting:
        part = waiting.pop()
        found[id(part)] = part
        for value in getattr(part, "__dict__", {}).values():
            members = value[:100] if isinstance(value, list | tuple) else [value]
            inner = (one for one in members if isinstance(one, gym.Env | gym.vector.VectorEnv))
            waiting += [one for one in inner if id(one) not in found]
    return list(found.values())


def _is_updating(env: Any, wrapper: str) -> bool:
    if isinstance(env, gym.vector.AsyncVectorEnv):  # Its environments are in other processes.
        held = [name for name, own in _STATISTICS.items() if all(env.call("has_wrapper_attr", own))]
        if held == [wrapper] and all(env.call("has_wrapper_attr", "update_running_mean")):
            return any(env.call("update_running_mean"))
        return wrapper in held  # Of two, only the outer one could be asked if it is frozen.
    is_wrapper = any(cls.__name__ == wrapper for cls in type(env).__mro__)
    return is_wrapper and getattr(env, "update_running_mean", True)
