"""An expert's actions in some states: from a recording, or from asking a function."""

import inspect
import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array, invalid_indices
from surefoot.core.errors import DataError, SettingError
from surefoot.envs.checks import FAILURES, as_reward, checked_reset, step_failure
from surefoot.envs.factory import time_limit
from surefoot.envs.masks import mask_reader
from surefoot.envs.wrappers import Env
from surefoot.maths.distributions import HeadKind, spans
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.actor import Actor
from surefoot.policy.state import PolicyState
from surefoot.rollout.evaluation import default_cap, noise_generator
from surefoot.spaces import Observations
from surefoot.spaces.actions import ActionLayout


class Demonstrations(NamedTuple):
    """N raw observations, and the expert's action in each, as a row in the environment's units."""

    observations: Observations
    actions: Array

    @classmethod
    def joined(cls, parts: list["Demonstrations"]) -> "Demonstrations":
        """All the rows of these parts, in order."""
        columns = zip(*(part.observations for part in parts), strict=True)
        actions = np.concatenate([part.actions for part in parts])
        return cls(Observations(*map(np.concatenate, columns)), actions)


def read_recording(policy: PolicyState, recording: Any) -> Demonstrations:
    """A user's pair of observations and actions."""
    if not (isinstance(recording, tuple | list) and len(recording) == 2):
        raise SettingError(
            "expert must be a function from an observation to an action, such as policy.predict, "
            f"or the pair (observations, actions), not {reprlib.repr(recording)}."
        )
    raw, _ = policy.observations.with_mask_at(policy.mask_columns).read(recording[0])
    actions = _action_rows(policy.actions, recording[1])
    if len(raw.numbers) != len(actions) or not len(actions):
        raise SettingError(
            f"The recording has {len(raw.numbers):,} observations and {len(actions):,} actions. "
            "Give one action for each observation, and leave out each episode's last observation."
        )
    for row in policy.observations.invalid_rows(raw.numbers):
        fault = policy.observations.describe_invalid(raw.numbers[row])
        raise SettingError(f"In row {row} of the recording, the {fault}.")
    for row, flags in enumerate(raw.masks):
        if not _is_allowed(policy.actions, actions[row], flags):
            raise SettingError(
                f"In row {row} of the recording, the observation's mask forbids the action. Pair "
                "each action with the observation that came before it."
            )
    return Demonstrations(raw, actions)


def _action_rows(layout: ActionLayout, actions: Any) -> Array:
    """Actions as flat rows. Those beyond a Box's bounds are clipped, as a policy's are."""
    rows = layout.rows_of(actions)
    if len(invalid_indices(rows)):
        raise SettingError("The expert's actions must be finite numbers.")
    clipped: Array = rows.clip(layout.low, layout.high)
    return clipped


class Expert:
    """A user's function. If it has an `action_masks` argument, it gets the flags too."""

    def __init__(self, function: Callable[..., Any], layout: ActionLayout) -> None:
        self._function, self._layout = function, layout
        self._wants_masks = (
            layout.masked and "action_masks" in inspect.signature(function).parameters
        )

    def act(self, observation: Any, flags: Array) -> Array:
        """Its action, as one flat row."""
        keywords = {"action_masks": flags.copy()} if self._wants_masks else {}
        action = self._function(observation, **keywords)
        returned = f"The expert returned {reprlib.repr(action)}"
        try:
            row = _action_rows(self._layout, action)
        except SettingError as error:
            raise SettingError(f"{returned}. {error}") from None
        if len(row) != 1:
            raise SettingError(f"{returned}, and must return one action of {self._layout.space}.")
        if not _is_allowed(self._layout, row[0], flags):
            raise SettingError(
                f"{returned}, which the action mask forbids. To see the mask, it can take the "
                "argument action_masks."
            )
        return row


def _is_allowed(layout: ActionLayout, action: Array, flags: Array) -> bool:
    if not len(flags):
        return True
    for span in spans(layout.heads):
        if span.kind != HeadKind.GAUSSIAN:
            chosen = (action - layout.offset)[span.action].astype(int)
            choices = flags[span.mask].reshape(len(chosen), -1)
            if not choices[np.arange(len(chosen)), chosen].all():
                return False
    return True


class PlayedStep(NamedTuple):
    """One step of `play`. Without an expert, `seen` has the student's action."""

    seen: Demonstrations
    reward: float


def play(
    env: Env, student: PolicyState, expert: Expert | None, seed: int, *, expert_acts: bool = False
) -> Iterator[PlayedStep]:
    """One episode with the student's sampled actions or the expert's. The expert labels it."""
    actor, layout, who = Actor(student), student.actions, f"The episode with seed {seed}"
    read_mask, rng = mask_reader(env, layout), noise_generator(seed)
    observation, info = checked_reset(env, student.observations, seed)
    for t in range(max(time_limit(env) or 0, default_cap(student.longest_episode))):
        raw = actor.empty_observations(1)
        act, env_actions = actor.bind(raw, rng)
        try:
            actor.observations.writer(raw)(0, observation)
            if read_mask:
                raw.masks[0] = read_mask(info)
            if act(0, 1) != ALL_VALID:
                raise DataError(actor.describe_invalid(raw, 0))
        except FAILURES as error:
            raise step_failure(who, t, error) from error
        label = expert.act(observation, raw.masks[0]) if expert else env_actions
        if expert_acts:
            env_actions[:] = label
        try:
            observation, given, terminated, truncated, info = env.step(
                layout.reader(env_actions)(0)
            )
            if not math.isfinite(reward := as_reward(given)):
                raise DataError(f"reward is {reward}")
        except FAILURES as error:
            raise step_failure(who, t + 1, error) from error
        yield PlayedStep(Demonstrations(raw, label), reward)
        if terminated or truncated:
            return
