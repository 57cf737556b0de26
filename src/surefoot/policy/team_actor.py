"""Acting for several agents, each by its group's network or by an opponent."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.backend import AUTO_ON_CPU, Backend
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.actor import Actor, BoundActor
from surefoot.policy.function import ControllerActor, has_argument
from surefoot.policy.state import Behaviour, Lineups, PolicyState, Rival
from surefoot.policy.teams import AgentView, JointLayout, groups_of, own_layout
from surefoot.spaces.observations import Observations
from surefoot.spaces.teams import Group

# An environment's state begins with whether its lineup has been drawn, whether its agents are not
# told which they are, and each agent's player. The states of their cells follow.
IS_DRAWN, IS_ANONYMOUS, PLAYERS_AT = range(3)


def make_actor(
    policy: PolicyState | Behaviour,
    backend: Backend = AUTO_ON_CPU,
    threads: int = 1,
    *,
    for_critics: bool = False,
) -> Actor:
    """The actor of any policy. `for_critics` is for a rollout that is learnt from."""
    behaviour = policy if isinstance(policy, Behaviour) else Behaviour(policy)
    if behaviour.policy.team:
        return TeamActor(behaviour, backend, for_critics=for_critics)
    return Actor(behaviour, backend, threads)


class Mover:
    """One player's actor for one agent, bound to a row of its own."""

    def __init__(self, actor: Actor, view: AgentView, samples_actions: bool) -> None:
        self.actor, self.view, self.samples_actions = actor, view, samples_actions
        self.raw = actor.empty_observations(1)
        self.raw.numbers[:] = actor.observations.starts  # what only its critic would read
        self.noise = np.zeros((1, actor.outputs), np.float32)
        self.sample: Array = np.zeros((1, actor.action_size), actor.action_dtype)
        self.state = np.zeros((1, actor.state_size), np.float32)
        self.act, self.env_action = actor.bind_noise(self.raw, self.noise, self.sample, self.state)


class TeamActor(Actor):
    """It reads and writes the rows of a `JointLayout`, for one environment at a time.

    Player 0 is the policy, or `function` in its place, and the others are the lineups' opponents.
    An episode's lineup is drawn at its first step, and is part of the actor's state.
    """

    def __init__(
        self,
        behaviour: Behaviour,
        backend: Backend = AUTO_ON_CPU,
        *,
        for_critics: bool = False,
        function: Callable[..., Any] | None = None,
        role: str = "policy",
    ) -> None:
        super().__init__(behaviour, backend)
        self.layout = layout = JointLayout(behaviour.policy, for_critics=for_critics)
        self.observations, self.actions = layout.observations, layout.actions
        self._count = count = len(layout.team.names)
        self.lineups = behaviour.lineups or Lineups.without_opponents(count)
        self.players: list[Rival] = [function or behaviour.policy, *self.lineups.opponents]
        self.cell_size = max(map(_state_size, self.players))
        self.state_size = PLAYERS_AT + count + count * self.cell_size
        self.action_size = layout.state_at + self.state_size
        if (carried := behaviour.carried_states) is not None:
            self.behaviour = behaviour._replace(carried_states=self._fitted(carried))
        self._role, self._fault = role, ""
        self._movers: dict[tuple[int, int], Mover] = {}
        self._actors: dict[tuple[int, int], Actor] = {}

    def with_behaviour(self, behaviour: Behaviour) -> "TeamActor":
        """One that plays as this does, in other lineups."""
        own = self.players[0]
        function = None if isinstance(own, PolicyState) else own
        return TeamActor(behaviour, self._backend, function=function, role=self._role)

    def bind_rollout(
        self,
        raw: Observations,
        rng: np.random.Generator | None,
        actions: Array,
        states: Array,
        noise_by_step: bool,
        recorded: Array | None = None,
    ) -> BoundActor:
        layout, (state,) = self.layout, states
        env_actions, moves = np.zeros((len(actions), layout.state_at)), raw.numbers[:, layout.moves]
        players, cells = np.split(state[PLAYERS_AT:], [self._count])
        cells = cells.reshape(self._count, self.cell_size)
        actions[:] = 0
        drawn = None if noise_by_step else self.draw(len(actions), rng)

        def act(first: int, last: int) -> int:
            for row in range(first, last):
                (chances, noises), t = (drawn, row) if drawn else (self.draw(1, rng), 0)
                if not state[IS_DRAWN]:
                    state[: PLAYERS_AT + self._count] = self.lineup_for(chances[t])
                for agent in moves[row].nonzero()[0].tolist():
                    mover = self.mover(int(players[agent]), agent)
                    mover.view.fill(raw, row, mover.raw, 0, state[IS_ANONYMOUS])
                    if mover.samples_actions:
                        mover.noise[0] = noises[agent][t]
                    if size := mover.actor.state_size:
                        mover.state[0] = cells[agent, :size]
                    if mover.act(0, 1) != ALL_VALID:
                        fault = mover.actor.describe_invalid(mover.raw, 0)
                        self._fault = f"agent {layout.team.names[agent]!r}'s {fault}"
                        return row
                    if size:
                        cells[agent, :size] = mover.state[0]
                    columns = layout.action_columns[agent]
                    actions[row, columns], env_actions[row, columns] = (
                        mover.sample,
                        mover.env_action,
                    )
                actions[row, layout.state_at :] = state
            return ALL_VALID

        return BoundActor(act, env_actions)

    def draw(self, steps: int, rng: np.random.Generator | None) -> tuple[Array, list[Array]]:
        """For each of an environment's steps: two numbers for a lineup, and each agent's noise."""
        chances = np.zeros((steps, 2)) if rng is None else rng.random((steps, 2))
        noises: dict[str, Array] = {}
        for index, group in enumerate(self.layout.team.groups):
            actor, size = self._actor_of(0, index), len(group.agents)
            noise = actor.draw_noise(steps * size, rng).reshape(steps, size, actor.outputs)
            actor.correlate([noise])
            noises |= {name: noise[:, member] for member, name in enumerate(group.agents)}
        return chances, [noises[name] for name in self.layout.team.names]

    def lineup_for(self, chances: Array) -> Array:
        """The start of a state, from two uniform numbers."""
        lineups = self.lineups
        chosen = np.searchsorted(np.cumsum(lineups.chances)[:-1], chances[0], side="right")
        return np.array([1, chances[1] < lineups.anonymous, *lineups.players[chosen]])

    def mover(self, player: int, agent: int) -> Mover:
        """It is made when it is first needed, since a pool has many players."""
        if (player, agent) not in self._movers:
            self._movers[player, agent] = self._make_mover(player, self.layout.team.names[agent])
        return self._movers[player, agent]

    def describe_invalid(self, raw: Observations, row: int) -> str:
        return self._fault

    def warm_up(self) -> None:
        for index in range(len(self.layout.team.groups)):
            self._actor_of(0, index).warm_up()

    def _make_mover(self, player: int, name: str) -> Mover:
        rival, layout = self.players[player], self.layout
        if isinstance(rival, PolicyState):
            assert rival.team is not None
            index = rival.team.group_of(name)
            actor = self._actor_of(player, index)
            view = layout.view_of(name, rival.team.groups[index], actor.behaviour.policy)
            return Mover(
                actor, view, not (rival.deterministic if player else self.lineups.likeliest)
            )
        state, group = layout.states[name], layout.team.groups[layout.team.group_of(name)]
        own = own_layout(group, state)
        role = "opponent" if player else self._role
        actor = ControllerActor(_told_its_name(rival, name), own, state.actions, role)
        alone = Group(name, (name,), has_index=False, is_wrapped=False)
        return Mover(actor, layout.view_of(name, alone, actor.behaviour.policy), False)

    def _actor_of(self, player: int, group: int) -> Actor:
        """For a function in the policy's place, that is the policy's, which draws the noise."""
        if (player, group) not in self._actors:
            policy = self.players[player] if player else self.behaviour.policy
            assert isinstance(policy, PolicyState)
            own = Behaviour(groups_of(policy)[group], self.behaviour.noise_exponent)
            self._actors[player, group] = Actor(own, self._backend)
        return self._actors[player, group]

    def _fitted(self, states: Array) -> Array:
        """A resume with other opponents may have changed the room that their cells need."""
        if states.shape[1] == self.state_size:
            return states
        fitted = np.zeros((len(states), self.state_size), np.float32)
        kept = min(PLAYERS_AT + self._count, states.shape[1])
        fitted[:, :kept] = states[:, :kept]
        return fitted


def _state_size(player: Rival) -> int:
    if not isinstance(player, PolicyState):
        return 1  # as a `ControllerActor` has
    return max(own.architecture.state_size for own in (player, *player.other_groups))


def _told_its_name(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A function with an argument `agent` gets that."""
    if not isinstance(function, type) and has_argument(function, "agent"):
        return partial(function, agent=name)
    return function
