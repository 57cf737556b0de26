"""rsl_rl's `VecEnv`, which Isaac Lab, mjlab and Genesis offer, as a Gymnasium vector environment.

It is known by its attributes, and its tensors are used through their methods, so nothing here
imports rsl_rl, tensordict or PyTorch.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space
from gymnasium.vector import AutoresetMode, VectorEnv

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, EnvError
from surefoot.envs.checks import FAILURES, env_failure
from surefoot.envs.infos import InfoKeys, as_number, candidates

CRITIC_GROUP = "critic"

_SINCE_RSL_RL_3 = (
    "As in rsl_rl 3 and later, get_observations() must return a TensorDict, a dict of tensors or a "
    "tensor, with a row for each environment, and step() must return (observations, rewards, "
    "dones, extras)."
)


def is_tensor(value: object) -> bool:
    """Whether this is a `torch.Tensor`. If PyTorch is not imported yet, nothing is."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_vec_env(env: object) -> bool:
    """Whether this has the interface of rsl_rl's `VecEnv`, or is what Isaac Lab makes one from."""
    if isinstance(env, type | VectorEnv | VecEnvAdapter):
        return False
    names = ("num_envs", "num_actions", "get_observations", "step")
    return all(hasattr(env, name) for name in names) or _is_isaac_labs(env)


def _is_isaac_labs(env: Any) -> bool:
    """Or mjlab's, which is alike. A wrapper might have made a single environment of it."""
    inner = getattr(env, "unwrapped", env)
    if getattr(inner, "is_vector_env", False) and hasattr(inner, "episode_length_buf"):
        return getattr(env, "action_space", None) is inner.action_space
    return False


class _IsaacLabAsVecEnv:
    """Its `step` and `reset` are Gymnasium's, but `gymnasium.make` hides its other attributes."""

    def __init__(self, env: Any) -> None:
        self._env, self._seed, self._observations = env, None, None
        self.unwrapped, self.close = getattr(env, "unwrapped", env), env.close
        self.num_actions = math.prod(self.unwrapped.single_action_space.shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env if hasattr(self._env, name) else self.unwrapped, name)

    def seed(self, seed: Any) -> None:
        self._seed = seed

    def reset(self) -> None:
        self._observations, _ = self._env.reset(seed=self._seed)

    def get_observations(self) -> Any:
        return self._observations

    def step(self, actions: Any) -> tuple[Any, ...]:
        self._observations, rewards, terminated, truncated, extras = self._env.step(actions)
        if not getattr(self.unwrapped.cfg, "is_finite_horizon", False):
            extras = {**extras, "time_outs": truncated & ~terminated}
        return self._observations, rewards, terminated | truncated, extras


class VecEnvAdapter:
    """It gives and takes tensors, and resets in the same step. Other attributes are the `VecEnv`'s.

    `has_restarted` says whether the last `reset` was able to start new episodes.
    """

    def __init__(self, env: Any, info_keys: InfoKeys = ()) -> None:
        if not hasattr(env, "num_actions") or not hasattr(env, "get_observations"):
            env = _IsaacLabAsVecEnv(env)
        self._env, self._info_keys = env, info_keys
        self.unwrapped = getattr(env, "unwrapped", env)
        self._name = type(self.unwrapped).__name__
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs, self.has_restarted = int(env.num_envs), False
        try:
            observations = env.get_observations()
            if observations is None:  # Some have none before a reset.
                env.reset()
                observations = env.get_observations()
        except FAILURES as error:
            raise env_failure(f"{self._name} failed to give its observations", error) from error
        self.single_observation_space = self._space_of(observations)
        self.single_action_space: Space[Any] = Box(-np.inf, np.inf, (int(env.num_actions),))
        if isinstance(env, _IsaacLabAsVecEnv) and isinstance(env.single_action_space, Space):
            self.single_action_space = env.single_action_space

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    @property
    def time_limit(self) -> Any:
        """The longest, where each environment has its own."""
        limit: Any = getattr(self._env, "max_episode_length", None)
        return limit.max() if is_tensor(limit) else limit

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """`VecEnv` promises neither `seed` nor `reset`, though most simulators have them."""
        if seed is not None and callable(getattr(self._env, "seed", None)):
            self._env.seed(seed)
        if callable(getattr(self._env, "reset", None)):
            self._env.reset()
            self.has_restarted = True
        else:
            self.has_restarted = self._time_out()
        return self._env.get_observations(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result = self._env.step(actions)
        if len(result) != 4:
            raise EnvError(f"The environment's step gave {len(result)} values. {_SINCE_RSL_RL_3}")
        observations, rewards, dones, extras = result
        over = self._flags(dones, "dones")
        if extras.get("time_outs") is None:  # as for a task with a finite horizon
            truncated = over.new_zeros(self.num_envs)
        else:  # Some simulators leave an old flag there until the next reset.
            truncated = over & self._flags(extras["time_outs"], "time_outs")
        return observations, rewards, over ^ truncated, truncated, self._info(extras, over)

    def stagger(self, rng: np.random.Generator) -> Array:
        """Move each episode's clock on at random, so that they do not all time out together.

        Returns whether each environment's episode is not a whole one.
        """
        shares = rng.random(self.num_envs)
        if not self.has_restarted:
            return np.ones(self.num_envs, bool)
        if not self._has_clock:
            return np.zeros(self.num_envs, bool)
        lengths = (shares * self._limits()).astype(np.int64)
        self._set_clock(lengths)
        is_short: Array = lengths > 0
        return is_short

    def close(self) -> None:
        if callable(getattr(self._env, "close", None)):
            self._env.close()

    @property
    def _has_clock(self) -> bool:
        has_lengths = is_tensor(getattr(self._env, "episode_length_buf", None))
        return has_lengths and 1 <= float(self.time_limit or 0) < 2**31

    def _limits(self) -> Array:
        limit = self._env.max_episode_length
        return np.full(self.num_envs, limit.tolist() if is_tensor(limit) else limit, np.int64)

    def _set_clock(self, lengths: Array) -> None:
        """In place, since the simulator may hold the same tensor under another name."""
        clock = self._env.episode_length_buf
        clock.copy_(clock.new_tensor(lengths).reshape(clock.shape))

    def _time_out(self) -> bool:
        """End all episodes by their time limit. Some simulators do that at it, and some past it."""
        for early in (1, 0) if self._has_clock else ():
            self._set_clock(self._limits() - early)
            zeros = self._env.episode_length_buf.new_zeros(self.num_envs, self._env.num_actions)
            _, _, terminated, truncated, _ = self.step(zeros.float())
            if (terminated | truncated).all():
                return True
        return False

    def _flags(self, given: Any, name: str) -> Any:
        if not is_tensor(given) or given.numel() != self.num_envs:
            raise DataError(f"step's {name} must be a tensor of {self.num_envs} flags")
        return given.reshape(-1) != 0

    def _info(self, extras: Any, over: Any) -> dict[str, Any]:
        """An entry of the log is a mean over the episodes that just ended, so they all get it."""
        info = dict(extras)
        log = info.pop("episode" if "episode" in info else "log", {})
        entries = tuple(log) if self._info_keys and isinstance(log, Mapping) else ()
        for entry, name, is_chosen in candidates(self._info_keys, entries):
            if is_chosen and name not in extras:
                mean = log[entry].float().mean() if is_tensor(log[entry]) else as_number(log[entry])
                if mean is not None:
                    info[name], info[f"_{name}"] = over.float() * mean, over
        return info

    def _space_of(self, observations: Any) -> Space[Any]:
        if hasattr(observations, "items"):
            return Dict({key: self._space_of(part) for key, part in observations.items()})
        if not is_tensor(observations) or observations.shape[:1] != (self.num_envs,):
            found = getattr(observations, "shape", type(observations).__name__)
            raise EnvError(
                f"{self._name} has {self.num_envs} environments, and observes a "
                f"{found}. {_SINCE_RSL_RL_3}"
            )
        shape = tuple(observations.shape[1:])
        if str(observations.dtype) == "torch.uint8":
            return Box(0, 255, shape, np.uint8)
        return Box(-np.inf, np.inf, shape)
