"""A policy for several agents: an ordinary policy for each group, and their joint rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict, MultiBinary, Space

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError, SettingError
from surefoot.policy.state import PolicyState
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.observations import ObservationLayout, Observations
from surefoot.spaces.teams import (
    ENDS,
    INDEX_KEY,
    MASKS,
    MOVES,
    OWN_KEY,
    STATE_KEY,
    VIEWS,
    Group,
    Roster,
    Team,
    own_space,
    unbounded,
)


def groups_of(policy: PolicyState) -> list[PolicyState]:
    """The policy of each group alone. What holds for the whole is kept in the first."""
    whole: dict[str, Any] = {"team": None, "other_groups": (), "env": policy.env}
    whole |= {"deterministic": policy.deterministic, "longest_episode": policy.longest_episode}
    return [replace(own, **whole) for own in (policy, *policy.other_groups)]


def joined(team: Team, groups: Sequence[PolicyState]) -> PolicyState:
    """The inverse."""
    return replace(groups[0], team=team, other_groups=tuple(groups[1:]))


def random_player(policy: PolicyState) -> PolicyState:
    """With weights of 0, all allowed choices are as likely, and a Box gets noise alone."""
    assert policy.team is not None
    own = (replace(one, parameters=np.zeros_like(one.parameters)) for one in groups_of(policy))
    return replace(joined(policy.team, list(own)), deterministic=False)


def check_roster(policy: PolicyState, label: str, roster: Roster | None) -> None:
    """Refuse an environment whose agents are not the policy's."""
    names, found = policy.team.names if policy.team else (), roster.names if roster else ()
    if names != found:
        own, theirs = (f"the agents {', '.join(x)}" if x else "one agent" for x in (names, found))
        raise EnvError(f"The policy is for {own}, but {label} has {theirs}.")
    if not (policy.team and roster):
        return
    for group, state in zip(policy.team.groups, groups_of(policy), strict=True):
        for agent in group.agents:
            place = names.index(agent)
            observed = own_layout(group, state).accepts(roster.observation_spaces[place])
            if not (observed and state.actions.accepts(roster.action_spaces[place])):
                raise EnvError(
                    f"In {label}, {agent!r} has other spaces than the policy was trained with. Use "
                    "the environment and the env_kwargs that it had."
                )


def own_layout(group: Group, state: PolicyState) -> ObservationLayout:
    """That of one agent's observation, without what its network reads besides."""
    return ObservationLayout(own_space(group, state.observations.space), images=True)


def group_for(team: Team | None, agent: object) -> int:
    """The index of the network that acts for an `agent` argument."""
    if agent is not None:
        if team is None:
            raise SettingError("This policy was trained with one agent, so leave out agent.")
        return team.group_of(agent)
    if team and len(team.groups) > 1:
        raise SettingError(
            f"This policy has {len(team.groups)} networks. Say whose it should be, as in "
            f"agent={team.names[0]!r}."
        )
    return 0


def network_observation(group: Group, state: PolicyState, observation: Any, agent: object) -> Any:
    """An agent's observation, or a batch of them, with what its network reads besides."""
    is_list = isinstance(observation, list) and len(observation) > 0
    if is_list and all(isinstance(one, Mapping) for one in observation):
        return [network_observation(group, state, one, agent) for one in observation]
    if group.is_wrapped:
        observation = {OWN_KEY: observation}
    if not (group.has_index and isinstance(observation, Mapping)):
        return observation
    batch: tuple[int, ...] = ()
    with suppress(LookupError, TypeError, ValueError):  # Reading it will say what is wrong.
        leaf = state.observations.for_acting().leaves[0]
        shape = np.shape(leaf.pick(observation))
        batch = shape[: len(shape) - len(leaf.shape)]
    index = 0 if agent is None else group.agents.index(str(agent)) + 1
    return {**observation, INDEX_KEY: np.full(batch, index)}


class Copy(NamedTuple):
    """Where one leaf of a network's raw observation is in a joint one."""

    from_pixels: bool
    source: slice
    to_pixels: bool
    target: slice


class AgentView(NamedTuple):
    """How to make one agent's raw observations from joint ones."""

    copies: list[Copy]
    index_column: int | None
    agent_index: int
    mask: slice | Array | None  # among the joint numbers

    def fill(
        self, joint: Observations, rows: Any, target: Observations, into: Any, anonymous: Any
    ) -> None:
        """Write the agent's view of some joint `rows` into these of `target`."""
        for from_pixels, source, to_pixels, columns in self.copies:
            values = (joint.pixels if from_pixels else joint.numbers)[rows, source]
            (target.pixels if to_pixels else target.numbers)[into, columns] = values
        if self.index_column is not None:
            target.numbers[into, self.index_column] = self.agent_index * (1 - anonymous)
        if self.mask is not None and target.masks.shape[1]:
            target.masks[into] = joint.numbers[rows][..., self.mask] != 0


class JointLayout:
    """The rows in which a team's steps are collected.

    A row of observations has all that the networks read, and `for_critics` also their state. A row
    of actions has each agent's sample, followed by the `TeamActor`'s state after that step.
    """

    def __init__(self, policy: PolicyState, *, for_critics: bool) -> None:
        assert policy.team is not None
        self.team, count = policy.team, len(policy.team.names)
        groups = groups_of(policy)
        self.states = {name: groups[self.team.group_of(name)] for name in self.team.names}
        views, masks = [], []
        for name, state in self.states.items():
            group = self.team.groups[self.team.group_of(name)]
            views.append((name, own_space(group, state.observations.space)))
            if state.actions.mask_size and not state.actions.mask_key:
                masks.append((name, MultiBinary(state.actions.mask_size)))
        entries: dict[str, Space[Any]] = {VIEWS: Dict(views), MASKS: Dict(masks)}
        entries |= {MOVES: unbounded(count), ENDS: unbounded(count)}
        if for_critics and self.team.critic_sees != "own":
            whole: Any = policy.observations.space
            entries = dict(whole[STATE_KEY].spaces) | entries
        used = [(key, space) for key, space in entries.items() if space != Dict()]
        self.observations = ObservationLayout(Dict(used), images=True)
        self._parts = {part.leaf.path: part for part in self.observations.parts}
        self.moves, self.ends = (self._parts[(key,)].columns for key in (MOVES, ENDS))

        actions = [(name, state.actions.space) for name, state in self.states.items()]
        self.actions = ActionLayout(Dict(actions), rescale=False)
        edges = np.cumsum([0, *(len(state.actions.offset) for state in self.states.values())])
        self.action_columns = list(map(slice, edges[:-1].tolist(), edges[1:].tolist()))
        self.state_at = int(edges[-1])

    def view_of(self, agent: str, group: Group, state: PolicyState) -> AgentView:
        """For the network of any policy that has this agent. What the rows lack is not filled."""
        copies, index_column = [], None
        for leaf, in_pixels, columns, _ in state.observations.parts:
            key, path = leaf.path[:1], leaf.path[1:]
            if key == (INDEX_KEY,):
                index_column = columns.start
                continue
            if key != (STATE_KEY,):
                path = (VIEWS, agent, *(path if group.is_wrapped else leaf.path))
            if (part := self._parts.get(path)) and part.leaf.size == leaf.size:
                copies.append(Copy(part.in_pixels, part.columns, in_pixels, columns))
        mask: slice | Array | None = None
        if (flags := state.mask_columns) is not None:
            source = np.zeros(state.observations.size, np.intp)
            for copy in (copy for copy in copies if not copy.from_pixels):
                source[copy.target] = np.arange(self.observations.size)[copy.source]
            mask = source[flags]
        elif (MASKS, agent) in self._parts:
            mask = self._parts[MASKS, agent].columns
        return AgentView(copies, index_column, group.agents.index(agent) + 1, mask)
