"""The tables from which the kernel for several agents reads its players and its game."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.compiled.layout import aligned_zeros
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.envs.compiled.game import REWARDS, TURN, CompiledGame
from surefoot.envs.compiled.record import OBSERVATION_AT
from surefoot.policy.actor import Actor
from surefoot.policy.state import PolicyState
from surefoot.policy.team_actor import TeamActor
from surefoot.policy.teams import JointLayout, groups_of
from surefoot.rollout.buffer import TERMINATED, TRUNCATED
from surefoot.rollout.team_kernel import ABSENT, GOES_ON, MOVER, NETWORK, Game, Players, TeamScratch
from surefoot.spaces.teams import MASKS, PRESENT, VIEWS

_GAP = 64  # numbers after a thread's own, so that two threads never write to one cache line

_actors: WeakKeyDictionary[PolicyState, list[Actor]] = WeakKeyDictionary()


def _group_actors(policy: PolicyState) -> list[Actor]:
    """They are kept, since an opponent plays in many rollouts."""
    if policy not in _actors:
        _actors[policy] = list(map(Actor, groups_of(policy)))
    return _actors[policy]


def player_tables(actor: TeamActor) -> tuple[Players, int]:
    """Also the most activations that a network needs. The policy's networks come first."""
    layout, lineups = actor.layout, actor.lineups
    networks: list[Actor] = []
    movers, observed, masks = [], [], []
    joint_columns = np.arange(layout.observations.size)
    for player, policy in enumerate(actor.players):
        assert isinstance(policy, PolicyState)
        assert policy.team is not None
        first, samples = len(networks), not (policy.deterministic if player else lineups.likeliest)
        networks += _group_actors(policy)
        for name in layout.team.names:
            group = policy.team.group_of(name)
            own = networks[first + group].behaviour.policy
            view = layout.view_of(name, policy.team.groups[group], own)
            index_column = ABSENT if view.index_column is None else view.index_column
            movers.append((first + group, index_column, view.agent_index, samples))
            columns = np.full(own.observations.size, ABSENT)
            for copy in view.copies:
                columns[copy.target] = joint_columns[copy.source]
            observed.append(columns)
            masks.append(
                np.full(own.actions.mask_size, ABSENT)
                if view.mask is None
                else joint_columns[view.mask]
            )
    layers, parameters, _, blocks = zip(*(own.dense_network for own in networks), strict=True)
    weights = _aligned_rows(len(networks), max(map(len, parameters)))
    for row, values in zip(weights, parameters, strict=True):
        row[: len(values)] = values
    shape = len(actor.players), len(layout.team.names)
    by_mover = [rows.reshape(*shape, rows.shape[1]) for rows in map(_stacked, (observed, masks))]
    players = Players(
        networks=np.array(list(map(_sizes_of, networks)), NETWORK),
        layers=_stacked(layers),
        parameters=weights,
        observation_tables=_stacked([own.observation_table for own in networks]),
        unobserved=_stacked([own.observations.starts for own in networks]),
        heads=_stacked([own.heads for own in networks]),
        action_tables=_stacked([own.actions.table for own in networks]),
        movers=np.array(movers, MOVER).reshape(shape),
        observed_columns=by_mover[0],
        mask_columns=by_mover[1],
        lineups=np.ascontiguousarray(lineups.players, np.intp),
        thresholds=np.cumsum(lineups.chances, dtype=np.float64)[:-1],
        anonymous=float(lineups.anonymous),
    )
    return players, max(map(len, blocks))


def _sizes_of(actor: Actor) -> tuple[int, ...]:
    layers, _, log_std_at, _ = actor.dense_network
    flags = actor.actions.mask_size if actor.actions.masked else 0
    rows = actor.observations.size, len(actor.heads), flags, actor.outputs, actor.action_size
    return len(layers), log_std_at, *rows


def scratch_for(players: Players, block_size: int, mask_size: int) -> TeamScratch:
    """New working memory."""

    def row(size: str, dtype: type) -> Array:
        return np.zeros((1, players.networks[size].max() + _GAP), dtype)

    return TeamScratch(
        blocks=_aligned_rows(len(players.networks), block_size),
        env_mask=np.ones(mask_size + _GAP, bool),
        raw=row("observed", np.float64),
        mask=row("flags", bool),
        noise=row("outputs", np.float32),
        sample=row("actions", np.float32),
        env_action=row("actions", np.float64),
    )


def game_tables(game: CompiledGame, copies: EnvCopies, layout: JointLayout) -> Game:
    """For these copies of the game, and these joint rows."""
    names, in_turns = game.roster.names, game.roster.in_turns
    joint_columns = np.arange(layout.observations.size)
    columns_of = {part.leaf.path: joint_columns[part.columns] for part in layout.observations.parts}
    view_words, view_columns, mask_columns = [], [], []
    for agent, name in enumerate(names):
        words, columns = [], []
        for leaf in game.observed_leaves:
            own = columns_of[VIEWS, name, *leaf.path]
            first = copies.frames[leaf.label].first + (0 if in_turns else agent * len(own))
            words.append(OBSERVATION_AT + first + np.arange(len(own)))
            columns.append(own)
        view_words.append(np.concatenate(words))
        view_columns.append(np.concatenate(columns))
        mask_columns.append(columns_of.get((MASKS, name), joint_columns[:0]))

    blank_rows = np.tile(layout.observations.starts, (3, 1))
    blank_rows[:, np.concatenate(mask_columns)] = 1
    for end in (GOES_ON, TERMINATED, TRUNCATED):
        blank_rows[end, layout.ends] = end
        blank_rows[end, columns_of.get((PRESENT,), joint_columns[:0])] = end != TERMINATED
    sizes = [[leaf.size for leaf in state.actions.leaves] for state in layout.states.values()]
    offset_of = copies.entry.layout.offset
    return Game(
        turn_word=offset_of(TURN) // 8 if in_turns else ABSENT,
        rewards_word=offset_of(REWARDS) // 8 if game.has_rewards else ABSENT,
        view_words=_stacked(view_words),
        view_columns=_stacked(view_columns),
        mask_size=game.actions.mask_size if game.actions.masked else 0,
        mask_places=_stacked(game.mask_places),
        mask_columns=_stacked(mask_columns, ABSENT),
        action_places=_stacked(game.places(sizes)),
        action_columns=_stacked([np.arange(own.start, own.stop) for own in layout.action_columns]),
        moves_at=int(layout.moves.start),
        blank_rows=blank_rows,
    )


def _stacked(arrays: Sequence[Array], padding: Any = 0) -> Array:
    """Arrays that may differ in their last axis, as one."""
    longest = max(array.shape[-1] for array in arrays)
    stacked = np.full((len(arrays), *arrays[0].shape[:-1], longest), padding, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[..., : array.shape[-1]] = array
    return stacked


def _aligned_rows(count: int, size: int) -> Array:
    """Zeros in float32, of which each row starts a cache line."""
    return aligned_zeros(count * (size + -size % 16)).reshape(count, -1)
