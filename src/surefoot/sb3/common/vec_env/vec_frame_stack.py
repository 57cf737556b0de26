"""Frame stacking for a vector environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.core.validators import choice, optional
from surefoot.policy.env_spec import FRAME_STACK
from surefoot.sb3.common.vec_env.base_vec_env import StepResult, VecEnvWrapper
from surefoot.sb3.images import channels_first, is_image, parts_of

__all__ = ["VecFrameStack"]


class VecFrameStack(VecEnvWrapper):
    """Joins the last `n_stack` observations, oldest first. Zeros stand for the missing ones.

    They are joined along the last axis, or the first for an image that has its channels there.
    """

    def __init__(
        self, venv: Any, n_stack: int, channels_order: str | Mapping[str, str] | None = None
    ) -> None:
        super().__init__(venv)
        count, parts = FRAME_STACK.read("n_stack", n_stack), parts_of(venv.observation_space)
        orders: Any = channels_order
        if not isinstance(orders, Mapping):
            orders = dict.fromkeys(parts, channels_order)
        self._stacks = {
            key: _Stack(part, count, orders.get(key), self.num_envs) for key, part in parts.items()
        }
        spaces: Any = {key: stack.space for key, stack in self._stacks.items()}
        self.observation_space = spaces[None] if None in spaces else Dict(spaces)

    def reset(self) -> Any:
        return self._pushed(self.venv.reset(), np.ones(self.num_envs, bool))

    def step_wait(self) -> StepResult:
        observations, rewards, dones, infos = self.venv.step_wait()
        for i in np.flatnonzero(dones).tolist():
            if (final := infos[i].get("terminal_observation")) is not None:
                parts = {k: s.final(i, _part(final, k)) for k, s in self._stacks.items()}
                infos[i]["terminal_observation"] = parts.get(None, parts)
        return self._pushed(observations, dones), rewards, dones, infos

    def _pushed(self, observations: Any, starts: Array) -> Any:
        parts = {k: s.push(_part(observations, k), starts) for k, s in self._stacks.items()}
        return parts.get(None, parts)


def _part(observation: Any, key: str | None) -> Any:
    return observation if key is None else observation[key]


class _Stack:
    """The latest frames of one Box, for all environments."""

    def __init__(self, space: Space[Any], count: int, order: str | None, n_envs: int) -> None:
        if not (isinstance(space, Box) and space.shape):
            raise EnvError(f"VecFrameStack needs a Box or a Dict of them, not {space}.")
        order = optional(choice("first", "last")).read("channels_order", order)
        first = order == "first" if order else is_image(space) and channels_first(space) == space
        self._axis = -len(space.shape) if first else -1
        # SB3 repeats each bound in place, and its saved models have that space.
        low, high = (np.repeat(bound, count, self._axis) for bound in (space.low, space.high))
        dtype: Any = space.dtype
        self.space = Box(low, high, dtype=dtype)
        self._frames = np.zeros((count, n_envs, *space.shape), dtype)

    def final(self, env: int, frame: Any) -> Array:
        """One environment's stack as it would be with `frame`."""
        return np.concatenate([*self._frames[1:, env], frame], self._axis)

    def push(self, frames: Array, starts: Array) -> Array:
        """Add a frame to each stack, after emptying those of new episodes."""
        self._frames[:-1] = self._frames[1:]
        self._frames[:, starts] = 0
        self._frames[-1] = frames
        return np.concatenate(self._frames, self._axis)
