"""The spaces of several agents: which of them share a network, and what each network reads.

An environment with several agents is stepped as one, with joint observations and actions. A joint
observation is a dict with these entries, in which each agent's part is under its name.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Space

from surefoot.core.errors import EnvError, SettingError, suggestion
from surefoot.spaces.observations import is_image
from surefoot.spaces.tree import describe, leaves_of, nest

VIEWS = "agents"  # each one's latest observation, or a placeholder if it has none
MASKS = "masks"  # each one's flags, if they are not in its observation
MOVES = "moves"  # for each, whether it acts next
ENDS = "ends"  # for each, whether the step before has terminated (1) or truncated (2) its episode
PRESENT = "present"  # for each, whether it is in the game
STATE = "state"  # the environment's own, as one vector

AGENT_REWARDS = "agent_rewards"  # the entry of a joint info that has each one's reward

# A network reads a Dict with these, unless it needs neither of the last two.
OWN_KEY = "own"  # the agent's own. If that is a Dict, its entries take this one's place.
INDEX_KEY = "agent_index"  # which of its group it is, counting from 1. 0 stands for any of them.
STATE_KEY = "team_state"  # for the critic alone

MOST_AGENTS = 250
MOST_STATE_NUMBERS = 10_000  # Each agent's every step would hold a copy.


class Roster(NamedTuple):
    """An environment's agents, and what it declares of them."""

    names: tuple[str, ...]
    observation_spaces: tuple[Space[Any], ...]
    action_spaces: tuple[Space[Any], ...]
    in_turns: bool  # If not, all that are present act at once.
    state_size: int = 0
    gives_masks: bool = False  # besides any in its observations

    @property
    def agents_per_step(self) -> int:
        return 1 if self.in_turns else len(self.names)


class Group(NamedTuple):
    """The agents that share a network."""

    name: str
    agents: tuple[str, ...]
    has_index: bool
    is_wrapped: bool  # whether the network reads an agent's observation under `OWN_KEY`


class Team(NamedTuple):
    """How a policy's networks serve an environment's agents."""

    names: tuple[str, ...]
    groups: tuple[Group, ...]
    in_turns: bool
    critic_sees: str  # "state", "observations" of all agents, or the agent's "own"
    are_rivals: bool

    @property
    def sides(self) -> dict[str, tuple[str, ...]]:
        """Who plays against whom: the groups, or the agents if they are all of one group."""
        if len(self.groups) > 1:
            return {group.name: group.agents for group in self.groups}
        return {name: (name,) for name in self.names}

    def group_of(self, agent: object) -> int:
        """The index of an agent's group."""
        for index, group in enumerate(self.groups):
            if str(agent) in group.agents:
                return index
        raise SettingError(
            f"The policy has no agent {agent!r}. {suggestion(str(agent), self.names)}"
        )

    def stored(self) -> dict[str, Any]:
        """As JSON data."""
        return self._asdict() | {"groups": [group._asdict() for group in self.groups]}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Team":
        """The inverse."""
        groups = (
            Group(str(own["name"]), tuple(own["agents"]), own["has_index"], own["is_wrapped"])
            for own in stored["groups"]
        )
        facts = bool(stored["in_turns"]), str(stored["critic_sees"]), bool(stored["are_rivals"])
        team = cls(tuple(stored["names"]), tuple(groups), *facts)
        if sorted(name for group in team.groups for name in group.agents) != sorted(team.names):
            raise ValueError("its groups do not hold each agent once")
        return team


def arrange_team(
    roster: Roster, asked: Mapping[str, Sequence[str]], *, central_critic: bool, are_rivals: bool
) -> Team:
    """`asked` are the user's groups. The other agents are grouped by their spaces."""
    critic_sees = _critic_input(roster, are_rivals) if central_critic else "own"
    # A player in turns sees the position as its own, and should play it alike from either seat.
    tells_index = not (are_rivals and roster.in_turns)
    groups = []
    for name, agents in _members_by_group(roster, asked).items():
        space = roster.observation_spaces[roster.names.index(agents[0])]
        has_index = tells_index and len(agents) > 1
        is_wrapped = (has_index or critic_sees != "own") and not isinstance(space, Dict)
        groups.append(Group(name, agents, has_index, is_wrapped))
    return Team(roster.names, tuple(groups), roster.in_turns, critic_sees, are_rivals)


def _critic_input(roster: Roster, are_rivals: bool) -> str:
    if 0 < roster.state_size <= MOST_STATE_NUMBERS:
        return "state"
    leaves = [one for own in roster.observation_spaces for one in leaves_of(own, "observation")]
    is_small = sum(leaf.width for leaf in leaves) <= MOST_STATE_NUMBERS
    has_image = any(is_image(leaf.space) for leaf in leaves)
    return "observations" if is_small and not (has_image or are_rivals) else "own"


def _members_by_group(
    roster: Roster, asked: Mapping[str, Sequence[str]]
) -> dict[str, tuple[str, ...]]:
    pairs = zip(roster.observation_spaces, roster.action_spaces, strict=True)
    kinds = dict(
        zip(roster.names, (repr(list(map(describe, pair))) for pair in pairs), strict=True)
    )
    groups: dict[str, tuple[str, ...]] = {}
    for name, patterns in asked.items():
        chosen = {agent for pattern in patterns for agent in _matching(pattern, roster.names)}
        agents = groups[name] = tuple(agent for agent in roster.names if agent in chosen)
        if twice := [agent for agent in agents if agent not in kinds]:
            raise SettingError(f"groups has {twice[0]!r} in two groups. Keep it in one.")
        if unlike := [agent for agent in agents if kinds[agent] != kinds[agents[0]]]:
            raise SettingError(
                f"{agents[0]!r} and {unlike[0]!r} have different spaces, so they cannot share the "
                f"network {name!r}. Put them in different groups."
            )
        kinds = {agent: kind for agent, kind in kinds.items() if agent not in chosen}
    for kind in dict.fromkeys(kinds.values()):
        agents = tuple(agent for agent in kinds if kinds[agent] == kind)
        stems = {re.sub(r"[_ -]?\d+$", "", agent) for agent in agents}
        name = (stems.pop() if len(stems) == 1 else "") or "agents"
        while name in groups:
            name = f"{name}+" if agents[0] in groups else agents[0]
        groups[name] = agents
    return groups


def _matching(pattern: str, names: tuple[str, ...]) -> list[str]:
    found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    if not found:
        hint = suggestion(pattern, names)
        raise SettingError(f"groups names {pattern!r}, and there is no such agent. {hint}")
    return found


def network_space(team: Team, group: Group, roster: Roster) -> Space[Any]:
    """What a group's network reads."""
    own: Any = roster.observation_spaces[roster.names.index(group.agents[0])]
    added: list[tuple[str, Space[Any]]] = []
    if group.has_index:
        added.append((INDEX_KEY, Discrete(len(group.agents) + 1)))
    if team.critic_sees == "state":
        added.append((STATE_KEY, Dict([(STATE, unbounded(roster.state_size))])))
    elif team.critic_sees == "observations":
        views = Dict(list(zip(roster.names, roster.observation_spaces, strict=True)))
        added.append((STATE_KEY, Dict([(VIEWS, views), (PRESENT, MultiBinary(len(views)))])))
    if isinstance(own, Dict) and (taken := {INDEX_KEY, STATE_KEY} & set(own.spaces)):
        raise EnvError(
            f"The observation of {group.agents[0]!r} has the entry {min(taken)!r}, which Surefoot "
            "adds for several agents. Rename it."
        )
    if not added:
        return own  # type: ignore[no-any-return]
    return Dict(([(OWN_KEY, own)] if group.is_wrapped else list(own.spaces.items())) + added)


def own_space(group: Group, space: Any) -> Any:
    """An agent's observation space, from that of its network."""
    if group.is_wrapped:
        return space[OWN_KEY]
    if not isinstance(space, Dict):
        return space
    return Dict([(key, part) for key, part in space.items() if key not in (INDEX_KEY, STATE_KEY)])


def unbounded(size: int) -> Box:
    """The space of so many numbers."""
    return Box(-np.inf, np.inf, (size,), np.float64)


def placeholder(space: Space[Any]) -> Any:
    """A valid observation, for an agent that has none."""
    leaves = leaves_of(space, "observation")
    return nest(
        space, (leaf.starts.reshape(leaf.shape).astype(leaf.space.dtype) for leaf in leaves)
    )
