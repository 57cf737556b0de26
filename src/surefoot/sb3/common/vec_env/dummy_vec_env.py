"""Several environments in this process, behind SB3's `VecEnv` interface."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.core.errors import EnvError
from surefoot.envs.factory import make_factory
from surefoot.sb3.common.monitor import wrapped_by
from surefoot.sb3.common.vec_env.base_vec_env import Indices, StepResult, VecEnv
from surefoot.sb3.shapes import scalar_reward, shaped_observation

__all__ = ["DummyVecEnv"]


class DummyVecEnv(VecEnv):
    """Steps each in turn."""

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env[Any, Any]]]) -> None:
        self.envs = [make_factory(make, {}).make() for make in env_fns]
        if not 0 < len(self.envs) == len({id(env.unwrapped) for env in self.envs}):
            raise EnvError("Give one or more functions, each of which makes a new environment.")
        first = self.envs[0]
        super().__init__(len(self.envs), first.observation_space, first.action_space)
        self.render_mode, self.metadata = first.render_mode, first.metadata
        self._actions: Any = None

    def reset(self) -> Any:
        results = [
            env.reset(seed=seed, **({"options": options} if options else {}))
            for env, (seed, options) in zip(self.envs, self._take_starts(), strict=True)
        ]
        self.reset_infos = [info for _, info in results]
        space = self.observation_space
        return _batch(space, [shaped_observation(space, first) for first, _ in results])

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> StepResult:
        rewards, dones = np.empty(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        observations, infos = [], []
        for i, env in enumerate(self.envs):
            observation, reward, terminated, truncated, info = env.step(self._actions[i])
            rewards[i] = scalar_reward(reward)
            info = {**info, "TimeLimit.truncated": truncated and not terminated}
            if terminated or truncated:
                dones[i], info["terminal_observation"] = True, copy.deepcopy(observation)
                observation, self.reset_infos[i] = env.reset()
            observations.append(shaped_observation(self.observation_space, observation))
            infos.append(info)
        return _batch(self.observation_space, observations), rewards, dones, infos

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def get_images(self) -> list[Any]:
        return [env.render() for env in self.envs]

    def has_attr(self, attr_name: str) -> bool:
        return all(env.has_wrapper_attr(attr_name) for env in self.envs)

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return [env.get_wrapper_attr(attr_name) for env in self._chosen(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """As in SB3, on each environment's outermost wrapper."""
        if any(self._set_outermost(attr_name, value, indices)):
            warn_of_hidden_attribute(attr_name)

    def env_method(
        self, method_name: str, *arguments: Any, indices: Indices = None, **keywords: Any
    ) -> list[Any]:
        return [method(*arguments, **keywords) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        return [wrapped_by(env, wrapper_class) for env in self._chosen(indices)]

    def _set_outermost(self, name: str, value: Any, indices: Indices = None) -> list[bool]:
        """Returns, for each environment, whether that hides an attribute further in."""
        hides = []
        for env in self._chosen(indices):
            is_inside = isinstance(env, gym.Wrapper) and env.env.has_wrapper_attr(name)
            hides.append(is_inside and not hasattr(env, name))
            setattr(env, name, value)
        return hides

    def _chosen(self, indices: Indices) -> list[Any]:
        return [self.envs[i] for i in self._get_indices(indices)]


def warn_of_hidden_attribute(name: str) -> None:
    """Warn the caller of `set_attr` that the environment itself keeps its value."""
    warnings.warn(
        f"As in SB3, set_attr sets {name!r} on the outermost wrapper, and the environment inside "
        f"keeps its own. To change that one, use env_method('set_wrapper_attr', {name!r}, value).",
        stacklevel=3,
    )


def _batch(space: gym.Space[Any], observations: list[Any]) -> Any:
    if not isinstance(space, gym.spaces.Dict):
        return np.array(observations, space.dtype)
    return {key: _batch(part, [one[key] for one in observations]) for key, part in space.items()}
