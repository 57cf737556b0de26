"""A recording of an expert, as a rollout."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.policy.actor import Actor
from surefoot.policy.function import action_rows, is_allowed
from surefoot.policy.state import PolicyState
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer, SegmentEnd


def read_recording(policy: PolicyState, recording: Any) -> RolloutBuffer:
    """A user's observations, actions and any episode starts, as segments with no rewards.

    Its actions are in the environment's units, as those that a `FunctionActor` records.
    """
    if not (isinstance(recording, tuple | list) and len(recording) in (2, 3)):
        raise SettingError(
            "expert must be a function from an observation to an action, such as policy.predict, "
            f"or the pair (observations, actions), not {reprlib.repr(recording)}."
        )
    raw, _ = policy.observations.with_mask_at(policy.mask_columns).read(recording[0])
    actions = action_rows(policy.actions, recording[1])
    if len(raw.numbers) != len(actions) or not len(actions):
        raise SettingError(
            f"The recording has {len(raw.numbers):,} observations and {len(actions):,} actions. "
            "Give one action for each observation, and leave out each episode's last observation."
        )
    for row in policy.observations.invalid_rows(raw.numbers):
        fault = policy.observations.describe_invalid(raw.numbers[row])
        raise SettingError(f"In row {row} of the recording, the {fault}.")
    for row, flags in enumerate(raw.masks):
        if not is_allowed(policy.actions, actions[row], flags):
            raise SettingError(
                f"In row {row} of the recording, the observation's mask forbids the action. Pair "
                "each action with the observation that came before it."
            )
    last_rows = _last_rows(policy, recording[2:], len(actions))
    buffer = RolloutBuffer.allocate(Actor(policy), len(actions))
    buffer.observations, buffer.pixels = raw.numbers, raw.pixels
    buffer.actions, buffer.rewards = actions, np.zeros(len(actions))
    if raw.masks.size:  # Otherwise every action counts as allowed.
        buffer.masks = raw.masks
    envs, causes = np.zeros_like(last_rows), np.full(len(last_rows), SegmentEnd.INTERRUPTED)
    buffer.end_segments(envs, last_rows, causes, raw.numbers[last_rows], raw.pixels[last_rows])
    buffer.keep_rows(slice(None))
    EpisodeTracker(1).record(buffer, policy.observations)
    return buffer


def _last_rows(policy: PolicyState, episode_starts: Sequence[Any], count: int) -> Array:
    """The last step of each episode. `episode_starts` holds the user's flags, or nothing."""
    if not episode_starts:
        if policy.architecture.state_size:
            raise SettingError(
                "A recurrent network must know where each episode of the recording begins. Give "
                "(observations, actions, episode_starts), with the steps in order, and "
                "episode_starts true at each episode's first step."
            )
        return np.array([count - 1])
    flags = np.asarray(episode_starts[0], object)
    if flags.shape != (count,) or not np.isin(flags, (0, 1)).all() or not flags[0]:
        raise SettingError(
            f"episode_starts must be {count:,} flags, true at each episode's first step, including "
            f"the recording's first, not {reprlib.repr(episode_starts[0])}. If you have flags for "
            "the episodes' ends, such as dones, give np.append(True, dones[:-1])."
        )
    return np.append(np.flatnonzero(flags[1:]), count - 1)
