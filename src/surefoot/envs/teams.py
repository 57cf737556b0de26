"""A PettingZoo environment as one `gymnasium.Env`, with the joint observations of spaces/teams.py.

Its reward is the mean of the agents'. So collectors, evaluation and replay treat it as any other.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict

from surefoot.core.errors import DataError, EnvError
from surefoot.envs.checks import as_reward
from surefoot.envs.infos import SUCCESS_KEYS
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import MASK_KEY, flat_mask
from surefoot.spaces.teams import (
    AGENT_REWARDS,
    ENDS,
    MASKS,
    MOST_AGENTS,
    MOVES,
    PRESENT,
    STATE,
    VIEWS,
    Roster,
    placeholder,
)
from surefoot.spaces.tree import SequenceRows, leaves_of

TERMINATED, TRUNCATED = 1, 2  # under `ENDS`


def is_pettingzoo(env: object) -> bool:
    """Whether this is an instance of one of PettingZoo's classes."""
    return not isinstance(env, type | gym.Env) and any(
        cls.__module__.startswith("pettingzoo.") for cls in type(env).__mro__
    )


def joint_env_in(env: Any) -> "JointEnv | None":
    """What gives an open environment its joint observations, if it has several agents."""
    while isinstance(env, gym.Wrapper) and not isinstance(env, JointEnv):
        env = env.env
    return env if isinstance(env, JointEnv) else None


def roster_of(env: Any) -> Roster | None:
    """Its agents, if it has several."""
    joint = joint_env_in(env)
    return joint.roster if joint else None


class JointEnv(gym.Env[Any, Any]):
    """An environment with several agents. An action is a dict, of which the movers' parts count."""

    roster: Roster

    def tried_roster(self) -> Roster:
        """With what shows only once an episode has begun."""
        self.reset(seed=0)
        return self.roster

    def declare(self, roster: Roster) -> None:
        """Check the agents, and take their spaces."""
        names = roster.names
        if not 0 < len(names) == len(set(names)) <= MOST_AGENTS:
            raise EnvError(
                f"An environment needs from 1 to {MOST_AGENTS} agents with different names, and "
                f"this one has {len(names):,} with {len(set(names)):,} names."
            )
        for name, space in zip(names, roster.observation_spaces, strict=True):
            if not (name.isprintable() and 0 < len(name) <= 100):
                raise EnvError(f"An agent's name needs 1 to 100 printable characters: {name!r}.")
            if any(isinstance(leaf, SequenceRows) for leaf in leaves_of(space, "observation")):
                raise EnvError(
                    f"The observation of {name!r} has a Sequence. Give its rows as a "
                    "Box with flags, which Entities reads too."
                )
        self.roster = roster
        self.observation_space = Dict(list(zip(names, roster.observation_spaces, strict=True)))
        self.action_space = Dict(list(zip(names, roster.action_spaces, strict=True)))


class JointObservation(dict[str, Any]):
    """It asks for the state only if that is read, since it may be slow to compute."""

    read_state: Callable[[], Any]

    def __missing__(self, key: str) -> Any:
        if key != STATE:
            raise KeyError(key)
        return self.read_state()


def adapt_pettingzoo(env: Any) -> JointEnv:
    """An `AECEnv` whose agents in fact act at once is stepped as a `ParallelEnv`."""
    from pettingzoo import AECEnv
    from pettingzoo.utils.conversions import aec_to_parallel

    if not isinstance(env, AECEnv):
        return ParallelGame(env)
    is_parallel = getattr(env, "metadata", {}).get("is_parallelizable")
    return ParallelGame(aec_to_parallel(env)) if is_parallel else TurnBasedGame(env)


class PettingZooGame(JointEnv):
    """What both of PettingZoo's interfaces need. Any other attribute is that of `game`."""

    def __init__(self, game: Any) -> None:
        self.game, self.metadata = game, getattr(game, "metadata", {})
        self.render_mode = getattr(game.unwrapped, "render_mode", None)
        if not hasattr(game, "possible_agents"):
            raise EnvError(f"{game} must list every agent that may appear, as possible_agents.")
        self._places = {agent: place for place, agent in enumerate(game.possible_agents)}
        self._names = {agent: str(agent) for agent in game.possible_agents}
        observations = tuple(map(game.observation_space, game.possible_agents))
        actions = tuple(map(game.action_space, game.possible_agents))
        self.declare(Roster(tuple(map(str, game.possible_agents)), observations, actions, False))
        self._layouts = [ActionLayout(space, rescale=False) for space in actions]
        self._absent = dict(zip(self.roster.names, map(placeholder, observations), strict=True))
        self._unmasked = [np.ones(layout.mask_size, bool) for layout in self._layouts]
        self._gives_masks = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "game":
            raise AttributeError(name)
        return getattr(self.game if hasattr(self.game, name) else self.game.unwrapped, name)

    def tried_roster(self) -> Roster:
        roster, state_size = super().tried_roster(), 0
        if callable(self.game.unwrapped.state):  # Many games keep a variable of that name.
            with suppress(NotImplementedError):
                state_size = len(self._state())
        return roster._replace(state_size=state_size, gives_masks=self._gives_masks)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Every episode is seeded, since PettingZoo has no common place for a generator."""
        super().reset(seed=seed)
        self._views = dict(self._absent)
        self._masks = dict(zip(self.roster.names, self._unmasked, strict=True))
        self._ends = np.zeros(len(self._places))
        own_seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self._movers = self._start(own_seed, options)
        if not self._movers:
            raise DataError("episode has no agents at its start")
        return self._joint_observation(is_terminal=False), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._ends = np.zeros(len(self._places))
        before = list(self.game.agents)
        given, infos = self._move({agent: action[self._names[agent]] for agent in self._movers})
        for agent in set(before).difference(self.game.agents):  # It may have left with no flag.
            self._end(agent, is_truncated=self._ends[self._place(agent)] == TRUNCATED)
        rewards = {name: as_reward(given.get(agent, 0)) for agent, name in self._names.items()}
        truncated = not self._movers and TRUNCATED in self._ends
        terminated = not (self._movers or truncated)
        info = mean_of_infos(infos) | {AGENT_REWARDS: rewards}
        mean = sum(rewards.values()) / len(rewards)
        return self._joint_observation(terminated), mean, terminated, truncated, info

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _start(self, seed: int, options: dict[str, Any] | None) -> list[Any]:
        """Reset the game, `_show` what the first movers see, and return those."""
        raise NotImplementedError

    def _move(self, actions: dict[Any, Any]) -> tuple[Mapping[Any, Any], Iterable[Any]]:
        """Step the game, and set the next `_movers`. Returns the rewards by agent, and infos."""
        raise NotImplementedError

    def _place(self, agent: Any) -> int:
        if agent not in self._places:
            raise DataError(f"agent {agent!r} is not among possible_agents")
        return self._places[agent]

    def _show(self, agent: Any, observation: Any, info: Any) -> None:
        place = self._place(agent)
        name, mask = self._names[agent], info.get(MASK_KEY) if isinstance(info, Mapping) else None
        self._views[name], self._masks[name] = observation, self._unmasked[place]
        if mask is not None and self._layouts[place].mask_size:
            self._masks[name], self._gives_masks = flat_mask(self._layouts[place], mask), True

    def _end(self, agent: Any, *, is_truncated: bool) -> None:
        """Nothing is learnt from what an agent sees as it terminates, so that may be anything."""
        self._ends[self._place(agent)] = TRUNCATED if is_truncated else TERMINATED
        if not is_truncated:
            self._views[self._names[agent]] = self._absent[self._names[agent]]

    def _joint_observation(self, is_terminal: bool) -> JointObservation:
        moves, present = np.zeros((2, len(self._places)))
        for agent in self._movers:
            moves[self._places[agent]] = 1
        for agent in self.game.agents:
            present[self._place(agent)] = 1
        present[self._ends == TRUNCATED] = 1  # Its critic asks what would have followed.
        joint = JointObservation({VIEWS: self._views, MASKS: self._masks, MOVES: moves})
        joint[ENDS], joint[PRESENT] = self._ends, present
        joint.read_state = self._last_state if is_terminal else self._state
        return joint

    def _state(self) -> Any:
        state, space = self.game.state(), getattr(self.game, "state_space", None)
        if space is not None and not isinstance(space, gym.spaces.Box):
            state = gym.spaces.flatten(space, state)
        self._latest_state = np.ravel(state)
        return self._latest_state

    def _last_state(self) -> Any:
        """A game that is over need not have one, and nothing is learnt from it."""
        return self._latest_state


class ParallelGame(PettingZooGame):
    """A `ParallelEnv`. In a step, all its agents act."""

    def _start(self, seed: int, options: dict[str, Any] | None) -> list[Any]:
        observations, infos = self.game.reset(seed=seed, options=options)
        self._show_all(self.game.agents, observations, infos)
        return list(self.game.agents)

    def _move(self, actions: dict[Any, Any]) -> tuple[Mapping[Any, Any], Iterable[Any]]:
        observations, rewards, terminations, truncations, infos = self.game.step(actions)
        ended = [a for a in self._places if terminations.get(a) or truncations.get(a)]
        self._movers = [agent for agent in self.game.agents if agent not in ended]
        self._show_all(self._movers, observations, infos)
        for agent in ended:
            if agent in observations:
                self._show(agent, observations[agent], None)
            self._end(agent, is_truncated=not terminations.get(agent))
        return rewards, infos.values()

    def _show_all(self, agents: Iterable[Any], observations: Any, infos: Any) -> None:
        for agent in agents:
            if agent not in observations:
                raise DataError(f"observations lack {agent!r}, which is among the agents")
            self._show(agent, observations[agent], infos.get(agent))


class TurnBasedGame(PettingZooGame):
    """An `AECEnv`. In a step, one agent moves."""

    def __init__(self, game: Any) -> None:
        super().__init__(game)
        self.roster = self.roster._replace(in_turns=True)

    def _start(self, seed: int, options: dict[str, Any] | None) -> list[Any]:
        self.game.reset(seed=seed, options=options)
        return self._next_mover()

    def _move(self, actions: dict[Any, Any]) -> tuple[Mapping[Any, Any], Iterable[Any]]:
        """An agent's info stays as it is until its next move, so only the mover's is new."""
        ((mover, action),) = actions.items()
        self.game.step(action)
        rewards, infos = dict(self.game.rewards), [self.game.infos.get(mover)]
        self._movers = self._next_mover()
        return rewards, infos

    def _next_mover(self) -> list[Any]:
        """Take the empty steps of agents that have ended."""
        game = self.game
        while game.agents:
            agent = game.agent_selection
            is_terminated, is_truncated = game.terminations[agent], game.truncations[agent]
            if not is_terminated:
                self._show(agent, game.observe(agent), game.infos[agent])
            if not (is_terminated or is_truncated):
                return [agent]
            self._end(agent, is_truncated=not is_terminated)
            game.step(None)
        return []


def mean_of_infos(infos: Iterable[Any]) -> dict[Any, Any]:
    """Each number's mean over the agents that give it. They succeed only if all that say so do."""
    by_key: dict[Any, list[Any]] = {}
    for info in infos:
        for key, value in info.items() if isinstance(info, Mapping) else ():
            by_key.setdefault(key, []).append(value)
    joined: dict[Any, Any] = {}
    for key, values in by_key.items():
        numbers = [
            value for value in values if isinstance(value, float | int | np.number | np.bool_)
        ]
        if isinstance(values[0], Mapping):
            joined[key] = mean_of_infos(values)
        elif numbers:
            joined[key] = (
                all(numbers) if key in SUCCESS_KEYS else sum(map(float, numbers)) / len(numbers)
            )
    return joined
