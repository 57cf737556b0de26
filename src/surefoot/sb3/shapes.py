"""Checking the shapes that an environment returns, where NumPy would broadcast a wrong one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Space

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.envs.checks import space_mismatch


def shaped_observation(
    space: Space[Any], observation: Any, batch: tuple[int, ...] = (), label: str = ""
) -> Any:
    """One observation, or a `batch`, in the space's shape. Only axes of length 1 may differ."""
    if isinstance(space, Dict):
        if not (isinstance(observation, Mapping) and all(key in observation for key in space)):
            raise space_mismatch(f"no dict of {list(space)}{label}", "those keys")
        parts = space.items()
        return {k: shaped_observation(s, observation[k], batch, f" at {k!r}") for k, s in parts}
    if space.shape is None:
        raise EnvError(
            f"SB3's interface does not take a {type(space).__name__} of observations. Wrap the "
            "environment in FlattenObservation, or give it to surefoot.train."
        )
    shape = batch + space.shape
    try:
        array = np.asarray(observation)
    except ValueError:
        raise space_mismatch(f"rows of unequal length{label}", f"shape {shape}") from None
    if array.shape == shape:
        return array
    if array.squeeze().shape != tuple(length for length in shape if length != 1):
        raise space_mismatch(f"shape {array.shape}{label}", f"shape {shape}")
    return array.reshape(shape)


def scalar_reward(reward: Any) -> float:
    """One environment's reward, which may come as an array of one number."""
    if isinstance(reward, float | int):
        return reward
    return float(shaped_rewards(reward, 1)[0])


def shaped_rewards(rewards: Any, n_envs: int) -> Array:
    """The rewards of one step, with shape (n_envs,)."""
    array = np.asarray(rewards)
    if array.size != n_envs:
        raise EnvError(
            f"The environment returned a reward of shape {array.shape}. Return one number for "
            "each environment."
        )
    return array.reshape(n_envs)
