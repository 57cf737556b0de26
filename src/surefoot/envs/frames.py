"""Frame stacking as Stable-Baselines3 does it, for the models that were trained so."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from surefoot.core.arrays import Array


class ConcatenateFrames(gym.Wrapper[Any, Any, Any, Any]):
    """Joins the latest `count` observations along their last axis, oldest first.

    Before an episode has that many, `padding` stands for the missing ones.
    """

    def __init__(self, env: gym.Env[Any, Any], count: int, padding: Any = 0) -> None:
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
