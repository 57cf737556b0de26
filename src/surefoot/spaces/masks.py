"""Action masks as flat rows of flags."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, EnvError, SettingError
from surefoot.maths.distributions import HeadKind, spans
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.observations import ObservationLayout, ObservationPart
from surefoot.spaces.tree import Leaf

MASK_KEY = "action_mask"  # in an info, or in a Dict observation


def flat_mask(layout: ActionLayout, mask: Any, batch: tuple[int, ...] = ()) -> Array:
    """Flags of shape (*batch, mask_size), from flat ones or from parts nested as the actions."""
    try:
        if layout.leaves[0].path and _is_nested(mask):
            maskable = (leaf for leaf in layout.leaves if not isinstance(leaf.space, Box))
            flags = np.concatenate([_leaf(leaf, leaf.pick(mask), batch) for leaf in maskable], -1)
        else:
            flags = _joined(mask, batch)
    except (TypeError, ValueError, LookupError) as error:
        raise DataError(f"action mask cannot be read ({error!r})") from None
    if flags.shape[-1] != layout.mask_size:
        raise DataError(
            f"action mask has {flags.shape[-1]:,} flags, but {layout.space} needs "
            f"{layout.mask_size:,}: one for each choice, and two for each bit"
        )
    return flags


def mask_columns(observations: ObservationLayout, actions: ActionLayout) -> Array | None:
    """For each flag, its column among a raw observation's numbers. None if the mask is not there.

    Of stacked frames, the last one's mask counts.
    """
    key = actions.mask_key
    if key is None:
        return None
    parts = [part for part in observations.parts if part.leaf.path[:1] == (key,)]
    if not all(observations.reaches_actor(part.leaf) for part in parts):
        raise SettingError(f"The policy needs {key!r} in order to act. Remove it from critic_only.")
    if isinstance(actions.space, Dict):  # The two Dicts may list their keys in different orders.
        order = {(key, *leaf.path): index for index, leaf in enumerate(actions.leaves)}
        if all(part.leaf.path in order for part in parts):
            parts.sort(key=lambda part: order[part.leaf.path])
    size = sum(part.leaf.size for part in parts if not part.in_pixels)
    frames = size // max(actions.mask_size, 1)
    is_stack = frames > 1 and all(part.leaf.shape[:1] == (frames,) for part in parts)
    if not size or size != actions.mask_size * (frames if is_stack else 1):
        raise EnvError(
            f"The observation's {key!r} has {size:,} flags, but {actions.space} needs "
            f"{actions.mask_size:,}: one for each choice, and two for each bit. If it is no mask "
            "of these actions, set action_masks=False."
        )
    return np.concatenate([_last_frame(part, frames) for part in parts if not part.in_pixels])


def _last_frame(part: ObservationPart, frames: int) -> Array:
    return np.arange(part.columns.stop - part.leaf.size // frames, part.columns.stop)


def describe_invalid_mask(layout: ActionLayout, flags: Array) -> str | None:
    """What is wrong with one row of flags, as the end of a sentence."""
    if not len(flags):
        return None
    for span in spans(layout.heads):
        choices = flags[span.mask].reshape((-1, 2) if span.kind == HeadKind.BERNOULLI else (1, -1))
        if choices.size and not choices.any(axis=1).all():
            where = f" among its flags {span.mask.start} to {span.mask.stop - 1}"
            return f"action mask allows no action{where if len(layout.heads) > 1 else ''}"
    return None


def _is_nested(mask: Any) -> bool:
    if isinstance(mask, tuple):
        return not all(map(np.isscalar, mask))
    return isinstance(mask, Mapping)


def _leaf(leaf: Leaf, mask: Any, batch: tuple[int, ...]) -> Array:
    if mask is None:
        return np.ones((*batch, leaf.width * (1 + isinstance(leaf.space, MultiBinary))), bool)
    return _joined(mask, batch)


def _joined(mask: Any, batch: tuple[int, ...]) -> Array:
    if isinstance(mask, tuple | list) and not batch and not all(map(np.isscalar, mask)):
        return np.concatenate([_joined(part, batch) for part in mask])
    flags = np.asarray(mask)
    if flags.dtype.kind not in "biuf" or flags.shape[: len(batch)] != batch:
        raise ValueError(f"it must hold {batch[0] if batch else 1} row(s) of flags")
    if flags.dtype.kind != "b" and (flags != flags.astype(bool)).any():
        raise ValueError("a flag must be true or 1 for an allowed choice, and otherwise false or 0")
    return flags.astype(bool, copy=False).reshape(*batch, -1)
