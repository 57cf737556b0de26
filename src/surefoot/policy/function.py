"""Acting by a user's function from an observation to an action."""

import inspect
import reprlib
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from surefoot.core.arrays import Array, invalid_indices
from surefoot.core.errors import SettingError
from surefoot.engines.backend import make_architecture
from surefoot.engines.networks import MLP
from surefoot.maths.distributions import HeadKind, spans
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.actor import Actor, BoundActor
from surefoot.policy.env_spec import NO_WRAPPERS
from surefoot.policy.state import PolicyState
from surefoot.spaces import Observations
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import describe_invalid_mask
from surefoot.spaces.observations import ObservationLayout
from surefoot.spaces.tree import nest

# Seeded episodes start in groups, which have one for each environment or else fewer than this.
_MOST_OPEN_EPISODES = 256


class FunctionActor(Actor):
    """It records the function's actions, in the environment's units, in place of samples.

    The environment gets them too, or with `only_labels` the policy's. A function that has an
    argument `action_masks` is given the flags.
    """

    action_dtype = np.float64
    _role = "expert"  # what messages call it

    def __init__(
        self, policy: PolicyState, function: Callable[..., Any], *, only_labels: bool = False
    ) -> None:
        super().__init__(policy)
        self._function, self._only_labels = function, only_labels
        self._wants_masks = self.actions.masked and takes_masks(function)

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
                    actions[row] = self._ask(self._function, raw, row)
                    if not self._only_labels:
                        env_actions[row] = actions[row]
            return invalid

        return BoundActor(act, env_actions)

    def _ask(self, function: Callable[..., Any], raw: Observations, row: int) -> Array:
        observation = nest(self.observations.space, self._leaves(raw, row))
        keywords = {"action_masks": raw.masks[row].copy()} if self._wants_masks else {}
        action, who = self._call(function, observation, **keywords), f"The {self._role}"
        is_lone_number = np.isscalar(action) and self.actions.space.shape == (1,)
        try:
            rows = action_rows(self.actions, [action] if is_lone_number else action, self._role)
        except SettingError as error:
            raise SettingError(f"{who} returned {reprlib.repr(action)}. {error}") from None
        if len(rows) != 1:
            fault = f"and must return one action of {self.actions.space}"
        elif not is_allowed(self.actions, rows[0], raw.masks[row]):
            fault = (
                "which the action mask forbids. To see the mask, it can take the argument "
                "action_masks"
            )
        else:
            return rows
        raise SettingError(f"{who} returned {reprlib.repr(action)}, {fault}.")

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:  # A collector would take it for the environment's.
            lines = "".join(traceback.format_exception(error)).rstrip()
            raise SettingError(f"The {self._role} failed:\n{lines}") from error

    def _leaves(self, raw: Observations, row: int) -> Iterator[Any]:
        """An observation's parts, each in its space's type unless that would change its values."""
        for leaf, in_pixels, columns, _ in self.observations.parts:
            values = (raw.pixels if in_pixels else raw.numbers)[row, columns].reshape(leaf.shape)
            typed = values.astype(leaf.space.dtype)
            if isinstance(leaf.space, Discrete):
                yield int(typed)
            else:
                yield typed if (typed == values).all() else values.copy()


class ControllerActor(FunctionActor):
    """Plays seeded episodes by a function alone, with no network.

    A controller with memory is a class of such functions, and each episode gets a new instance. An
    episode's state is then the number of its instance, since a collector zeroes that at a start.
    """

    def __init__(
        self,
        controller: Callable[..., Any],
        observations: ObservationLayout,
        actions: ActionLayout,
        role: str,
    ) -> None:
        unused = make_architecture(MLP(), observations, actions)
        spaces = PolicyState(
            observations, actions, unused, np.zeros(0), {}, None, 1.0, None, NO_WRAPPERS
        )
        super().__init__(spaces, controller)
        self._role, self.state_size = role, 1
        self._instances: dict[int, Callable[..., Any]] = {}
        self._episodes_started = 0

    def bind_rollout(
        self,
        raw: Observations,
        rng: np.random.Generator | None,
        actions: Array,
        states: Array,
        noise_by_step: bool,
        recorded: Array | None = None,
    ) -> BoundActor:
        env_actions = np.empty(actions.shape)

        def act(first: int, last: int) -> int:
            for row in range(first, last):
                if self._is_invalid(raw, row):
                    return row
                if recorded is None or recorded[row]:
                    function = self._function_of(states, row % len(states))
                    actions[row] = self._ask(function, raw, row)
                else:  # A vector environment needs a valid action for each copy.
                    actions[row] = _idle_action(self.actions, raw.masks[row])
                env_actions[row] = actions[row]
            return ALL_VALID

        return BoundActor(act, env_actions)

    def bind_noise(
        self, raw: Observations, noise: Array, samples: Array, states: Array
    ) -> BoundActor:
        return self.bind_rollout(raw, None, samples, states, noise_by_step=False)

    def _is_invalid(self, raw: Observations, row: int) -> bool:
        if len(self.observations.invalid_rows(raw.numbers[row : row + 1])):
            return True
        return bool(self.actions.masked and describe_invalid_mask(self.actions, raw.masks[row]))

    def _function_of(self, states: Array, env: int) -> Callable[..., Any]:
        if not isinstance(self._function, type):
            return self._function
        if states[env, 0] == 0:
            self._episodes_started += 1
            states[env, 0] = self._episodes_started
            self._instances[self._episodes_started] = self._call(self._function)
            self._instances.pop(self._episodes_started - len(states) - _MOST_OPEN_EPISODES, None)
        return self._instances[int(states[env, 0])]


def takes_masks(controller: Callable[..., Any]) -> bool:
    """Whether a function, or each instance of a class, has an argument `action_masks`."""
    function = controller.__call__ if isinstance(controller, type) else controller
    return has_argument(function, "action_masks")


def has_argument(function: Callable[..., Any], name: str) -> bool:
    """Some built-in functions have no signature, and so none."""
    with suppress(ValueError):
        return name in inspect.signature(function).parameters
    return False


def _idle_action(layout: ActionLayout, flags: Array) -> Array:
    """A flat row with the numbers nearest to 0, and the first choices that a mask allows."""
    action: Array = np.clip(0.0, layout.low, layout.high)
    for span in spans(layout.heads) if len(flags) else ():
        if span.kind != HeadKind.GAUSSIAN:
            choices = flags[span.mask].reshape(len(action[span.action]), -1)
            action[span.action] = layout.offset[span.action] + choices.argmax(axis=1)
    return action


def action_rows(layout: ActionLayout, actions: Any, role: str = "expert") -> Array:
    """Actions as flat rows. Those beyond a Box's bounds are clipped, as a policy's are."""
    rows = layout.rows_of(actions)
    if len(invalid_indices(rows)):
        raise SettingError(f"The {role}'s actions must be finite numbers.")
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
