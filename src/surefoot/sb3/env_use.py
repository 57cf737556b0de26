"""Noticing that other code has reset or stepped the training environment.

Scripts evaluate on the training environment, through code that knows nothing of us. So the only
place to notice is the environment itself. Nothing is stored on it, since a copy would share that.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym

from surefoot.sb3.common.vec_env.base_vec_env import layers_of


class CallCounter:
    """For callbacks: counts resets and steps of the innermost environments in this process."""

    def __init__(self, env: Any) -> None:
        core = layers_of(env)[-1]
        members = [member.unwrapped for member in vars(core).get("envs", ())] or [core]
        self._ids, self._classes = set(map(id, members)), set(map(type, members))
        self.calls = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Wrap the methods on the environments' classes, and put them back at the end."""
        with ExitStack() as undo:
            for cls in self._classes:
                for name in ("reset", "step"):
                    method = inspect.getattr_static(cls, name, None)
                    if not inspect.isfunction(method):
                        continue
                    if name in vars(cls):
                        undo.callback(setattr, cls, name, method)
                    else:
                        undo.callback(delattr, cls, name)
                    setattr(cls, name, self._counted(method))
            yield

    def _counted(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def counted(env: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if id(env) in self._ids:
                self.calls += 1
            return method(env, *arguments, **keywords)

        return counted


class StateWatch:
    """For the time between two calls of `learn`: compares the attributes that a step assigns.

    Other attributes are settings, such as a curriculum's level, and changing them ends no episode.
    """

    def __init__(self, env: Any) -> None:
        self._layers = layers_of(env)
        for member in vars(self._layers[-1]).get("envs", ()):
            self._layers.append(member)
            while isinstance(member, gym.Wrapper):
                member = member.env
                self._layers.append(member)
        self._state_keys: set[tuple[int, str]] = set()  # a layer's index, and an attribute's name
        self._remembered: dict[tuple[int, str], Any] = {}

    @contextmanager
    def finding_state(self) -> Iterator[None]:
        """Put this around a step, to find which attributes it assigns."""
        before = self._attributes()
        yield
        after = self._attributes()
        self._state_keys |= {key for key in after if after[key] is not before.get(key)}

    def remember(self) -> None:
        """Take the present state as the one to compare with."""
        now = self._attributes()
        self._remembered = {key: now.get(key) for key in self._state_keys}

    def has_changed(self) -> bool:
        now = self._attributes()
        return any(now.get(key) is not value for key, value in self._remembered.items())

    def _attributes(self) -> dict[tuple[int, str], Any]:
        layers = enumerate(self._layers)
        return {(i, name): value for i, layer in layers for name, value in vars(layer).items()}
