"""Getting action masks from an environment: from `action_masks()`, or else from its info.

A mask inside the observation needs nothing from here: `ObservationLayout` copies it with the rest.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError
from surefoot.envs.factory import unwrapped
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import MASK_KEY, flat_mask

METHOD, INFO_KEY = "action_masks", MASK_KEY


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The environment's own `action_masks`, from under any wrappers."""
    with suppress(AttributeError):
        wrapped = hasattr(env, "get_wrapper_attr")
        found = env.get_wrapper_attr(METHOD) if wrapped else env.action_masks
        if callable(found):
            return found  # type: ignore[no-any-return]
    return None


def mask_in_info(info: Any) -> Any:
    """The mask in an info dict."""
    if not (isinstance(info, Mapping) and INFO_KEY in info):
        raise missing_mask()
    return info[INFO_KEY]


def missing_mask() -> DataError:
    """The error for a policy that needs masks, in a state that has none."""
    return DataError(f"environment gave no action mask, by {METHOD}() or in info[{INFO_KEY!r}]")


def mask_reader(env: Any, layout: ActionLayout) -> Callable[[Any], Array] | None:
    """A function from the latest info to the flags of that state, if the policy needs one."""
    if not layout.masked or layout.mask_key is not None:
        return None
    method = mask_method(env)
    return lambda info: flat_mask(layout, method() if method else mask_in_info(info))


def masks_in_batch(layout: ActionLayout, batched: Any, envs: Array) -> Array:
    """The flags of `envs`, from arrays that hold all environments' or from an object for each."""
    if _is_arrays(batched):
        return flat_mask(layout, _rows(batched, envs), (len(envs),))
    return np.array([flat_mask(layout, _rows(batched, i)) for i in envs.tolist()])


def _is_arrays(batched: Any) -> bool:
    if isinstance(batched, dict):
        return all(map(_is_arrays, batched.values()))
    return isinstance(batched, np.ndarray) and batched.dtype != object


def _rows(batched: Any, index: int | Array) -> Any:
    if isinstance(batched, dict):
        return {key: _rows(part, index) for key, part in batched.items()}
    return batched[index]


def vector_mask_method(env: Any) -> Callable[[], Any] | None:
    """A function that asks for each environment's `action_masks()`, if they have that."""
    inner = unwrapped(env)
    if own := mask_method(env) or mask_method(inner):
        return own
    if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", METHOD)):
        return lambda: inner.call(METHOD)
    return None
