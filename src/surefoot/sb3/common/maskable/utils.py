"""Asking an environment for its action masks."""

from typing import Any

import numpy as np

from surefoot.core.errors import SettingError
from surefoot.envs.masks import METHOD, mask_method
from surefoot.sb3.common.vec_env.base_vec_env import is_vec_env

__all__ = ["get_action_masks", "is_masking_supported"]


def get_action_masks(env: Any) -> Any:
    """What `action_masks()` gives now. A vector environment has one row for each of its members."""
    if is_vec_env(env):
        return np.stack(env.env_method(METHOD))
    check_masking(env)
    return env.get_wrapper_attr(METHOD)()


def is_masking_supported(env: Any) -> bool:
    """Whether the environment, or each member of a vector environment, has `action_masks()`."""
    if is_vec_env(env):
        return bool(env.has_attr(METHOD))
    return mask_method(env) is not None


def check_masking(env: Any) -> None:
    """Refuse an environment that gives no masks."""
    if not is_masking_supported(env):
        raise SettingError(
            f"The environment has no {METHOD}() method. Add one, wrap the environment in "
            "ActionMasker, or pass use_masking=False."
        )
