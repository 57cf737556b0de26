"""Acting by a user's function from an observation to an action."""

import inspect
import reprlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from surefoot.core.arrays import Array, invalid_indices
from surefoot.core.errors import SettingError
from surefoot.maths.distributions import HeadKind, spans
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.actor import Actor, BoundActor
from surefoot.policy.state import PolicyState
from surefoot.spaces import Observations
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.tree import nest


class FunctionActor(Actor):
    """It records the function's actions, in the environment's units, in place of samples.

    The environment gets them too, or with `only_labels` the policy's. A function that has an
    argument `action_masks` is given the flags.
    """

    action_dtype = np.float64

    def __init__(
        self, policy: PolicyState, function: Callable[..., Any], *, only_labels: bool = False
    ) -> None:
        super().__init__(policy)
        self._function, self._only_labels = function, only_labels
        self._wants_masks = (
            self.actions.masked and "action_masks" in inspect.signature(function).parameters
        )

    def bind_rollout(
        self,
        raw: Observations,
        rng: np.random.Generator | None,
        actions: Array,
        states: Array,
        noise_by_step: bool,
        recorded: Array | None = None,
    ) -> BoundActor:
        samples = np.empty(actions.shape, np.float32)
        policy_acts, env_actions = super().bind_rollout(raw, rng, samples, states, noise_by_step)

        def act(first: int, last: int) -> int:
            invalid = policy_acts(first, last)
            for row in range(first, last) if invalid == ALL_VALID else ():
                if recorded is None or recorded[row]:
                    actions[row] = self._ask(raw, row)
                    if not self._only_labels:
                        env_actions[row] = actions[row]
            return invalid

        return BoundActor(act, env_actions)

    def _ask(self, raw: Observations, row: int) -> Array:
        observation = nest(self.observations.space, self._leaves(raw, row))
        keywords = {"action_masks": raw.masks[row].copy()} if self._wants_masks else {}
        try:
            action = self._function(observation, **keywords)
        except Exception as error:  # A collector would take it for the environment's.
            lines = "".join(traceback.format_exception(error)).rstrip()
            raise SettingError(f"The expert failed:\n{lines}") from error
        try:
            rows = action_rows(self.actions, action)
        except SettingError as error:
            raise SettingError(f"The expert returned {reprlib.repr(action)}. {error}") from None
        if len(rows) != 1:
            fault = f"and must return one action of {self.actions.space}"
        elif not is_allowed(self.actions, rows[0], raw.masks[row]):
            fault = (
                "which the action mask forbids. To see the mask, it can take the argument "
                "action_masks"
            )
        else:
            return rows
        raise SettingError(f"The expert returned {reprlib.repr(action)}, {fault}.")

    def _leaves(self, raw: Observations, row: int) -> Iterator[Any]:
        """An observation's parts, each in its space's type unless that would change its values."""
        for leaf, in_pixels, columns, _ in self.observations.parts:
            values = (raw.pixels if in_pixels else raw.numbers)[row, columns].reshape(leaf.shape)
            typed = values.astype(leaf.space.dtype)
            if isinstance(leaf.space, Discrete):
                yield int(typed)
            else:
                yield typed if (typed == values).all() else values.copy()


def action_rows(layout: ActionLayout, actions: Any) -> Array:
    """Actions as flat rows. Those beyond a Box's bounds are clipped, as a policy's are."""
    rows = layout.rows_of(actions)
    if len(invalid_indices(rows)):
        raise SettingError("The expert's actions must be finite numbers.")
    clipped: Array = rows.clip(layout.low, layout.high)
    return clipped


def is_allowed(layout: ActionLayout, action: Array, flags: Array) -> bool:
    """Whether a mask, if there is one, allows an action that is given as a flat row."""
    if not len(flags):
        return True
    for span in spans(layout.heads):
        if span.kind != HeadKind.GAUSSIAN:
            chosen = (action - layout.offset)[span.action].astype(int)
            choices = flags[span.mask].reshape(len(chosen), -1)
            if not choices[np.arange(len(chosen)), chosen].all():
                return False
    return True
