"""A recording of an expert, as a rollout."""

import reprlib
from typing import Any

import numpy as np

from surefoot.core.errors import SettingError
from surefoot.policy.actor import Actor
from surefoot.policy.function import action_rows, is_allowed
from surefoot.policy.state import PolicyState
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer, SegmentEnd


def read_recording(policy: PolicyState, recording: Any) -> RolloutBuffer:
    """A user's pair of observations and actions, as one segment with no rewards.

    Its actions are in the environment's units, as those that a `FunctionActor` records.
    """
    if not (isinstance(recording, tuple | list) and len(recording) == 2):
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
    buffer = RolloutBuffer.allocate(Actor(policy), len(actions))
    buffer.observations, buffer.pixels = raw.numbers, raw.pixels
    buffer.actions, buffer.rewards = actions, np.zeros(len(actions))
    if raw.masks.size:  # Otherwise every action counts as allowed.
        buffer.masks = raw.masks
    buffer.end_segment(0, len(actions) - 1, SegmentEnd.ROLLOUT_ENDED, raw.rows(slice(-1, None)))
    buffer.keep_rows(slice(None))
    EpisodeTracker(1).record(buffer, policy.observations)
    return buffer
