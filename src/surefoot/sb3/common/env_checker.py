"""A quick check of an environment's interface."""

import reprlib
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from surefoot.core.arrays import invalid_indices
from surefoot.core.errors import DataError, EnvError
from surefoot.envs.checks import FAILURES, as_reward, checked_reset, step_failure
from surefoot.envs.factory import make_factory
from surefoot.envs.probe import probe
from surefoot.sb3.shapes import scalar_reward
from surefoot.spaces.observations import ObservationLayout

__all__ = ["check_env"]

_STEPS = 10


def check_env(env: gym.Env[Any, Any], warn: bool = True, skip_render_check: bool = True) -> None:
    """Take a few random steps, and raise an `EnvError` for anything that would stop training.

    With `warn`, it also names what trains, but may not be meant.
    """
    if not isinstance(env, gym.Env):
        raise EnvError(f"check_env takes an instance of gymnasium.Env, not {env!r}.")
    observation_space, action_space, *_ = probe(make_factory(env, {}), needs_copies=False)
    layout, steps = ObservationLayout(observation_space, images=True), 0
    try:
        observations = [checked_reset(env, layout, 0)[0]]
        _check_observation(layout, observations[-1])
        for steps in range(1, _STEPS + 1):
            observation, reward, terminated, truncated, info = env.step(action_space.sample())
            _check_observation(layout, observation)
            _check_outcome(reward, terminated, truncated, info)
            observations.append(observation)
            if terminated or truncated:
                checked_reset(env, layout, steps)
        if not skip_render_check and env.render_mode:
            env.render()
    except FAILURES as error:
        raise step_failure("The environment", steps, error) from error
    inside = [observation_space.contains(observation) for observation in observations]
    fault = f"An observation is outside {observation_space}, or has another dtype."
    if not all(inside[:2]):  # SB3 looks at these two, so a script may rely on no later error.
        raise EnvError(f"{fault} Make the space and the observations agree.")
    if warn and not all(inside):
        warnings.warn(fault, stacklevel=2)
    if warn and isinstance(action_space, Box) and _is_far_from_unit(action_space):
        warnings.warn(
            f"A new policy's actions are around -1 to 1, and the action space is {action_space}. "
            "Rescale it, as gymnasium.wrappers.RescaleAction does.",
            stacklevel=2,
        )


def _check_observation(layout: ObservationLayout, observation: Any) -> None:
    if fault := layout.describe_invalid(layout.copied(observation).numbers[0]):
        raise DataError(fault)


def _check_outcome(reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
    if len(invalid_indices(np.array([as_reward(scalar_reward(reward))]))):
        raise DataError(f"reward is {reward}")
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if not isinstance(flag, bool | np.bool_):
            raise DataError(f"{name} is {reprlib.repr(flag)}, and must be True or False")
    if not isinstance(info, dict):
        raise DataError(f"info is {reprlib.repr(info)}, and must be a dict")


def _is_far_from_unit(space: Box) -> bool:
    return bool((space.low != -space.high).any() or (space.high > 1).any())
