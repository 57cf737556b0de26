"""An LSTM's state as sb3-contrib's `predict` has it, (h, c), and as our rows: h, then c."""

import reprlib
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError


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
