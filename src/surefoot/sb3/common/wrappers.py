"""A wrapper that gives an environment action masks."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from surefoot.core.errors import SettingError

__all__ = ["ActionMasker"]


class ActionMasker(gym.Wrapper[Any, Any, Any, Any]):
    """Adds `action_masks()`, from a function of the environment or the name of its method.

    sb3-contrib passes the environment to a named method too. Here the method may also take nothing.
    """

    def __init__(self, env: gym.Env[Any, Any], action_mask_fn: str | Callable[..., Any]) -> None:
        super().__init__(env)
        function: Any = action_mask_fn
        is_name = isinstance(function, str)
        if is_name and env.has_wrapper_attr(function):
            function = env.get_wrapper_attr(function)
        if not callable(function):
            raise SettingError(
                "action_mask_fn must be a function of the environment, or the name of one of its "
                f"methods, not {action_mask_fn!r}."
            )
        self._function = function
        self._takes_env = not is_name or bool(inspect.signature(function).parameters)

    def action_masks(self) -> Any:
        """A flag for each choice, true where it is allowed now."""
        return self._function(self.env) if self._takes_env else self._function()
