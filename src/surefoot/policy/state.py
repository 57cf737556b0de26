"""Everything that a policy is, as plain data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import Architecture
from surefoot.maths.bins import Bins
from surefoot.policy.env_spec import EnvName, WrapperSpec
from surefoot.policy.normaliser import Normaliser, ObservationEncoder
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import mask_columns
from surefoot.spaces.observations import ObservationLayout, Observations
from surefoot.spaces.teams import Team


@dataclass(frozen=True, eq=False)
class PolicyState:
    """Never changed in place, so an old policy stays as it was while training goes on."""

    observations: ObservationLayout
    actions: ActionLayout
    architecture: Architecture
    parameters: Array
    buffers: Mapping[str, Array]
    normaliser: Normaliser | None
    value_scale: float  # the critic's unit, in the environment's rewards
    env: EnvName | None
    wrapping: WrapperSpec
    deterministic: bool = True  # False if it is meant to be played by sampling its actions
    longest_episode: int = 0  # that is known to have ended; evaluation's cap follows it
    # The most that the mean episode sum of each of these infos was to be, in the critics' order.
    limits: Mapping[str, float] = field(default_factory=dict)
    bins: Mapping[str, Bins] = field(default_factory=dict)  # of critics of actions, once trained
    # With several agents, the fields above are the first group's. See policy/teams.py.
    team: Team | None = None
    other_groups: tuple["PolicyState", ...] = ()

    @property
    def mask_columns(self) -> Array | None:
        """Which of a raw observation's numbers are the action mask's flags, if it is there."""
        return mask_columns(self.observations, self.actions)

    def allowed_actions(self, raw: Observations) -> Array:
        """The masks of raw observations, without the choices of a set's absent rows."""
        if not self.observations.rows:
            return raw.masks
        inputs, _ = ObservationEncoder(self.observations, None).encode(raw)
        return self.architecture.allowed_actions(inputs)

    def counted_parts(self, raw: Observations) -> Array:
        """(N, action_size) flags, which are false where a number is an absent row's part."""
        rows, size = self.observations.rows, self.architecture.action_size
        if rows and self.architecture.has_row_parts:
            return rows.present(raw.numbers).repeat(size // rows.count, axis=1)
        return np.ones((len(raw.numbers), size), bool)


Rival = PolicyState | Callable[..., Any]  # a policy, or a user's function of the observation


class Lineups(NamedTuple):
    """Who may play each agent in an episode: the policy (0), or an opponent (from 1)."""

    opponents: tuple[Rival, ...]
    players: Array  # (lineups, agents)
    chances: Array  # (lineups,)
    anonymous: float = 0.0  # the chance that no agent is told which it is
    likeliest: bool = False  # whether the policy leaves out its noise, whatever the opponents do

    @classmethod
    def without_opponents(cls, agents: int) -> "Lineups":
        """The policy plays them all."""
        return cls((), np.zeros((1, agents), int), np.ones(1))


class Behaviour(NamedTuple):
    """The behaviour policy of one rollout: a policy, and what else its actions depend on."""

    policy: PolicyState
    noise_exponent: float = 0.0
    carried_states: Array | None = None  # a recurrent actor's, where the last rollout left them
    lineups: Lineups | None = None  # With none, the policy plays every agent.
