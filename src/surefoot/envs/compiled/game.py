"""A `CompiledEnv` with several agents: each one's part of its spaces, and its joint Python form."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, EnvError
from surefoot.envs.teams import TERMINATED, TRUNCATED, JointEnv
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import flat_mask
from surefoot.spaces.teams import (
    AGENT_REWARDS,
    ENDS,
    MASKS,
    MOVES,
    PRESENT,
    VIEWS,
    Roster,
    placeholder,
)
from surefoot.spaces.tree import Leaf, leaves_of, nest

TURN, REWARDS = "turn", "rewards"  # fields with a meaning in a class that has agents


class CompiledGame(gym.Wrapper[Any, Any, Any, Any], JointEnv):
    """All its agents are present from an episode's start to its end.

    `actions` is the layout of the environment's own, and `mask_places` has where each agent's flags
    are among that layout's.
    """

    def __init__(
        self, env: gym.Env[Any, Any], names: tuple[str, ...], fields: Mapping[str, type]
    ) -> None:
        super().__init__(env)
        self._game: Any = env.unwrapped
        in_turns, self.has_rewards = TURN in fields, REWARDS in fields
        _check_fields(self._game, len(names), fields)
        if self.has_rewards:
            _refuse_wrappers(env)
        self.actions = ActionLayout(env.action_space, rescale=False)
        gives_masks = env.has_wrapper_attr("action_masks") and self.actions.mask_size > 0
        self.actions = self.actions.with_masks(gives_masks)
        observations, actions = (
            (space,) * len(names) if in_turns else _rows_of(self._game, len(names), space, role)
            for space, role in [
                (env.observation_space, "observation"),
                (env.action_space, "action"),
            ]
        )
        self.declare(Roster(names, observations, actions, in_turns, gives_masks=gives_masks))
        self.observed_leaves = list(leaves_of(env.observation_space, "observation"))
        self._absent = list(map(placeholder, observations))
        flags = [list(map(_mask_size, leaves_of(space, "action"))) for space in actions]
        self.mask_places = self.places(flags)
        self._needs_nested_masks = not in_turns and np.count_nonzero(flags[0]) > 1

    def places(self, sizes: list[list[int]]) -> list[Array]:
        """Where each agent's numbers are in a flat row, given how many it has in each leaf."""
        if self.roster.in_turns:
            return [np.arange(sum(own)) for own in sizes]
        owners = np.tile(np.arange(len(sizes)), len(sizes[0])).repeat(np.transpose(sizes).ravel())
        return [np.flatnonzero(owners == agent) for agent in range(len(sizes))]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._joint_observation(observation, 0), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        names = self.roster.names
        observation, reward, terminated, truncated, info = self.env.step(self._own_action(action))
        rewards = np.asarray(self._game.rewards if self.has_rewards else [reward] * len(names))
        if rewards.shape != (len(names),):
            raise DataError(f"rewards have the shape {rewards.shape}, and not one for each agent")
        by_name = dict(zip(names, map(float, rewards), strict=True))
        end = TERMINATED if terminated else TRUNCATED if truncated else 0
        joint, mean = self._joint_observation(observation, end), sum(by_name.values()) / len(names)
        return joint, mean, terminated, truncated, info | {AGENT_REWARDS: by_name}

    def _own_action(self, action: Any) -> Any:
        names = self.roster.names
        if self.roster.in_turns:
            return action[names[self._game.turn]]
        parts = (
            np.reshape([leaf.pick(action[name]) for name in names], leaf.shape)
            for leaf in self.actions.leaves
        )
        return nest(self.actions.space, parts)

    def _joint_observation(self, observation: Any, end: int) -> dict[str, Any]:
        names = self.roster.names
        moves = np.full(len(names), not end)
        if self.roster.in_turns:
            moves &= np.arange(len(names)) == self._game.turn
        flags = self._flags() if self.actions.masked and not end else None
        masks = [
            flags[places] if flags is not None and has_move else np.ones(len(places), bool)
            for places, has_move in zip(self.mask_places, moves, strict=True)
        ]
        views = self._absent if end == TERMINATED else list(self._views(observation))
        return {
            VIEWS: dict(zip(names, views, strict=True)),
            MASKS: dict(zip(names, masks, strict=True)),
            MOVES: moves,
            ENDS: np.full(len(names), end),
            PRESENT: np.full(len(names), end != TERMINATED),
        }

    def _views(self, observation: Any) -> Iterator[Any]:
        """One that waits sees what it would if it were to move. Critics read that."""
        for agent, space in enumerate(self.roster.observation_spaces):
            if not self.roster.in_turns:
                yield nest(
                    space, (_part(leaf, observation, agent) for leaf in self.observed_leaves)
                )
            elif agent == self._game.turn:
                yield observation
            else:
                yield self._game._observation_of(agent)

    def _flags(self) -> Array:
        mask = self.env.get_wrapper_attr("action_masks")()
        if self._needs_nested_masks and not isinstance(mask, Mapping | tuple):
            raise DataError(
                "action mask must be nested as the actions are, with a row for each agent"
            )
        return flat_mask(self.actions, mask)


def _check_fields(env: Any, count: int, fields: Mapping[str, type]) -> None:
    owner = type(env).__name__
    declaration = f"{REWARDS}: np.ndarray = np.zeros({count})"
    if hasattr(env, TURN) and fields.get(TURN) is not int:
        raise EnvError(f"{owner}.{TURN} says which agent moves. Declare it as {TURN}: int = 0.")
    if REWARDS in fields or hasattr(env, REWARDS):
        own = np.asarray(getattr(env, REWARDS, None))
        if REWARDS not in fields or own.shape != (count,) or own.dtype != np.float64:
            raise EnvError(
                f"{owner}.{REWARDS} has each agent's reward. Declare it as {declaration}."
            )
    elif TURN in fields:
        raise EnvError(
            f"The agents of {owner} move in turns, so one reward does not say whose it is. Declare "
            f"{declaration}, set each agent's entry in advance, and return 0 as the reward."
        )


def _refuse_wrappers(env: Any) -> None:
    """The agents' rewards, and the observations of those that wait, do not pass through them."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.RewardWrapper | gym.ObservationWrapper):
            raise EnvError(
                f"{type(env).__name__} is for one agent, and {type(env.unwrapped).__name__} has "
                "several. Make that change in its own methods."
            )
        env = env.env


def _rows_of(env: Any, count: int, space: Space[Any], role: str) -> tuple[Space[Any], ...]:
    """Each agent's space, from one whose arrays have a row for each."""
    for leaf in leaves_of(space, role):
        if leaf.shape[:1] != (count,):
            raise EnvError(
                f"The {count} agents of {type(env).__name__} act at once, so its {role} "
                f"space{leaf.label} needs a row for each, and its shape is {leaf.shape}. If they "
                f"move in turns, declare the field {TURN}: int = 0."
            )
    return tuple(_row_of(space, agent) for agent in range(count))


def _row_of(space: Any, agent: int) -> Space[Any]:
    if isinstance(space, Dict):
        return Dict([(key, _row_of(part, agent)) for key, part in space.items()])
    if isinstance(space, Tuple):
        return Tuple(_row_of(part, agent) for part in space)
    if isinstance(space, Box):
        low, high = (np.atleast_1d(bound[agent]) for bound in (space.low, space.high))
        return Box(low, high, dtype=low.dtype.type)
    if isinstance(space, MultiBinary):
        return MultiBinary(space.shape[1:] or 1)
    if len(space.shape) == 1:
        return Discrete(int(space.nvec[agent]), start=int(space.start[agent]))
    return MultiDiscrete(space.nvec[agent], start=space.start[agent])


def _part(leaf: Leaf, observation: Any, agent: int) -> Any:
    """An element of the space that `_row_of` gives."""
    row = leaf.pick(observation)[agent]
    return row if isinstance(leaf.space, MultiDiscrete) else np.atleast_1d(row)


def _mask_size(leaf: Leaf) -> int:
    return ActionLayout(leaf.space, rescale=False).mask_size
