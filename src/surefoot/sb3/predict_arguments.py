"""The action masks and LSTM states that sb3-contrib's `predict` takes, as our rows.

Its state is a pair (h, c). Our row has h, and then c.
"""

import reprlib
from contextlib import suppress
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, SettingError
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import flat_mask


def read_given_masks(action_masks: Any, layout: ActionLayout, rows: int) -> Array:
    """An array or tensor of any shape that has the flags of `rows` states, as (rows, mask_size)."""
    if hasattr(action_masks, "detach"):
        action_masks = action_masks.detach().cpu().numpy()
    with suppress(ValueError):
        action_masks = np.reshape(action_masks, (rows, layout.mask_size))
    try:
        if rows == 1:
            return flat_mask(layout, action_masks)[None]
        return flat_mask(layout, action_masks, (rows,))
    except DataError as error:
        raise SettingError(f"The {error}.") from None


def read_state(state: Any, episode_start: Any, rows: int, hidden_size: int) -> Array:
    """The arguments of `predict` as (rows, 2 · hidden_size), with zeros where an episode starts."""
    starts = _read_starts(episode_start, rows)
    if state is None:
        return np.zeros((rows, 2 * hidden_size), np.float32)
    shape = (1, rows, hidden_size)
    try:
        pair = np.asarray(state, np.float32)
    except (TypeError, ValueError):
        pair = None
    if pair is None or pair.shape != (2, *shape):
        found = reprlib.repr(state) if pair is None else f"of shape {pair.shape} together"
        raise SettingError(
            f"state must be two arrays (h, c) of shape {shape}, not {found}. Give the state that "
            "predict returned last for these environments, or None at the start."
        )
    joined = np.concatenate([pair[0, 0], pair[1, 0]], axis=1)
    joined[starts] = 0
    if not np.isfinite(joined).all():
        raise SettingError("state is not finite. Give the state that predict returned last.")
    return joined


def as_pair(states: Array, hidden_size: int) -> tuple[Array, Array]:
    """One of our states or a batch of them as (h, c), each of shape (1, rows, hidden_size)."""
    rows = states.reshape(1, -1, 2 * hidden_size)
    return rows[..., :hidden_size].copy(), rows[..., hidden_size:].copy()


def _read_starts(episode_start: Any, rows: int) -> Array:
    if episode_start is None:
        return np.zeros(rows, bool)
    try:
        return np.asarray(episode_start, np.float32).reshape(rows).astype(bool)
    except (TypeError, ValueError):
        raise SettingError(
            f"episode_start must have one flag for each of the {rows} observations, not "
            f"{reprlib.repr(episode_start)}. Give the dones of the last step."
        ) from None
