"""Action masks as sb3-contrib takes them, turned into our rows of flags."""

from contextlib import suppress
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError, SettingError
from surefoot.envs.masks import METHOD
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import MaskError, flat_mask


def read_env_masks(vector: Any, layout: ActionLayout) -> Array:
    """The present masks of a vector environment, with shape (n_envs, mask_size)."""
    masks = vector.env_method(METHOD)
    with suppress(MaskError):  # Reading them one by one is slower, and finds which one is wrong.
        return flat_mask(layout, masks, (len(masks),))
    rows = []
    for i, mask in enumerate(masks):
        try:
            rows.append(flat_mask(layout, mask))
        except MaskError as error:
            raise EnvError(f"Environment {i}: the {error}. Fix its {METHOD}().") from None
    return np.stack(rows)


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
    except MaskError as error:
        raise SettingError(f"The {error}.") from None
