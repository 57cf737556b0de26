"""A policy of `Entities` for another number of rows. Its weights stay as they are."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Sequence, Space

from surefoot.core.errors import SettingError
from surefoot.engines.backend import make_architecture, observation_layout
from surefoot.engines.entities import EntityArchitecture
from surefoot.policy.normaliser import Normaliser, RunningMoments
from surefoot.policy.state import PolicyState
from surefoot.spaces import ActionLayout, ObservationLayout
from surefoot.spaces.entities import EntityLayout, room_to_play


def fitted_to_rows(
    state: PolicyState, spaces: tuple[Any, ...], *, to_play: bool = False
) -> PolicyState:
    """The policy for as many rows as an environment's observation and action `spaces` have.

    Any other policy is returned as it is. `check_spaces` says whether the result fits. Only
    `to_play` does a Sequence whose length they do not bound get more room than its `max_rows`.
    """
    architecture = state.architecture
    if not isinstance(architecture, EntityArchitecture):
        return state
    count = _rows_of_spaces(architecture, spaces[0], spaces[1])
    if to_play and architecture.network.max_rows and not architecture.row_actions:
        count = max(architecture.rows.count, room_to_play(architecture.rows.features))
    return with_rows(state, count) if count > 0 else state


def _rows_of_spaces(
    architecture: EntityArchitecture, observations: Any, actions: Space[Any]
) -> int:
    """0 if they do not tell. A Sequence does not, but an action on its rows does."""
    rows, on_rows = observations, architecture.row_actions
    if isinstance(observations, Dict):
        rows = observations.spaces.get(architecture.network.rows or "")
    if isinstance(rows, Sequence) and on_rows:
        if isinstance(actions, Discrete):
            return int(actions.n) - on_rows.further
        rows = actions
    shape = getattr(rows, "shape", None)
    return int(shape[0]) if shape else 0


def with_rows(state: PolicyState, count: int) -> PolicyState:
    """The same policy, with spaces that have so many rows."""
    old, layout, actions = state.architecture, state.observations, state.actions
    assert isinstance(old, EntityArchitecture)
    assert isinstance(layout, EntityLayout)
    if count == old.rows.count:
        return state
    if count == 0:
        raise SettingError(
            "The observation has no rows. Give at least one, and mark it as absent in the entry "
            "that the network's present names."
        )
    if old.row_actions:
        actions = _with_space(actions, old.row_actions.space_for(actions.space, count))
    network = replace(old.network, max_rows=count) if old.network.max_rows else old.network
    observations = observation_layout(layout.space_for(count, actions.mask_size), network)
    return replace(
        state,
        observations=observations,
        actions=actions,
        architecture=make_architecture(
            network,
            observations,
            actions,
            costs=old.costs,
            has_action_critics=old.has_action_critics,
        ),
        normaliser=state.normaliser and _with_columns(state.normaliser, layout, observations),
    )


def _with_space(old: ActionLayout, space: Space[Any]) -> ActionLayout:
    new = ActionLayout(space, rescale=old.rescale).with_masks(old.masked, old.mask_key)
    if not old.is_fitted:
        return new
    return new.with_units(
        np.resize(old.offset, len(new.offset)), np.resize(old.scale, len(new.scale))
    )


def _with_columns(
    normaliser: Normaliser, old: ObservationLayout, new: ObservationLayout
) -> Normaliser:
    """All rows have the same statistics, so an entry's columns are repeated or cut short."""
    columns, pairs = np.arange(old.size), zip(old.parts, new.parts, strict=True)
    source = np.concatenate([np.resize(columns[was.columns], now.leaf.size) for was, now in pairs])

    def moved(listed: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(np.flatnonzero(np.isin(source, listed)).tolist())

    samples, mean, variance = normaliser.moments
    return normaliser._replace(
        moments=RunningMoments(samples, mean[source], variance[source]),
        skipped=moved(normaliser.skipped),
        finer_than_float32=moved(normaliser.finer_than_float32),
        rows=new.rows,
    )
