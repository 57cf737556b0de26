"""What every twin of a Gymnasium task has."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from surefoot.envs import instability
from surefoot.envs.compiled.base import CompiledEnv, annotated_fields
from surefoot.envs.infos import InfoKeys, candidates


class NotCompiled(Exception):
    """Why an environment has to be stepped in Python, as the end of a sentence."""


class Twin(CompiledEnv, ABC):
    """A faster way to run one of Gymnasium's tasks. It reads its constants from the real one.

    `start`, `advance` and `observe` only ever run compiled. Its Python form is the real task.

    `advance` writes each number of the task's info to the attribute of that name. Those have no
    annotation, since no later step reads them and so no checkpoint needs them.
    """

    info_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, real: Any) -> None:
        self.observation_space, self.action_space = real.observation_space, real.action_space
        self.real = real

    @abstractmethod
    def put_state_into(self, real: Any) -> None:
        """Give the real task all of the twin's state that its next step depends on."""

    def prepare_for_call(self, real: Any) -> None:
        """The same for all that a method of the task may read."""
        self.put_state_into(real)

    def take_state_from(self, real: Any) -> None:
        """The reverse, after a call. By default the fields are the numbers of `real.state`."""
        names = [name for name, kind in annotated_fields(self).items() if kind is float]
        for name, value in zip(names, real.state, strict=True):
            setattr(self, name, float(value))

    def _info_fields(self, keys: InfoKeys) -> tuple[str, ...]:
        return tuple(one.name for one in candidates(keys, self.info_names) if one.is_chosen)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.real.np_random = self.np_random
        observation, info = self.real.reset(seed=seed, options=options)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.real.np_random = self.np_random
        self.put_state_into(self.real)
        counts = instability.counts_in(self.real)
        instability.clear(counts)
        observation, reward, terminated, _, info = self.real.step(action)
        if instability.is_unstable(counts):
            return self._unstable_step()
        truncated = self._episode_steps + 1 >= (self._limit_of_copy or math.inf)
        return observation, reward, terminated, truncated, info
