"""Finding where a NaN or an infinity first appears."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from surefoot.core.errors import EnvError
from surefoot.sb3.common.vec_env.base_vec_env import StepResult, VecEnvWrapper

__all__ = ["VecCheckNan"]


class NotFiniteError(EnvError, ValueError):
    """Scripts catch the built-in error."""


class VecCheckNan(VecEnvWrapper):
    """Warns of a NaN or an infinity in actions, observations or rewards, or raises an error."""

    def __init__(
        self,
        venv: Any,
        raise_exception: bool = False,
        warn_once: bool = True,
        check_inf: bool = True,
    ) -> None:
        super().__init__(venv)
        self.raise_exception = raise_exception
        self.warn_once = warn_once
        self.check_inf = check_inf
        self._has_warned = False
        self._actions: Any = None
        self._observations: Any = None

    def reset(self) -> Any:
        self._observations = self.venv.reset()
        self._check({"observations": self._observations}, "the environment's reset")
        return self._observations

    def step_async(self, actions: Any) -> None:
        self._check({"actions": actions}, "the model, for these observations", self._observations)
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> StepResult:
        self._observations, rewards, dones, infos = self.venv.step_wait()
        values = {"observations": self._observations, "rewards": rewards}
        self._check(values, "the environment, after these actions", self._actions)
        return self._observations, rewards, dones, infos

    def _check(self, values: dict[str, Any], source: str, given: Any = None) -> None:
        if self._has_warned and self.warn_once and not self.raise_exception:
            return
        faults = [fault for name in values for fault in self._find_faults(name, values[name])]
        if not faults:
            return
        ending = "." if given is None else f": {given}"
        message = f"VecCheckNan found {' and '.join(faults)}. It came from {source}{ending}"
        if self.raise_exception:
            raise NotFiniteError(message)
        self._has_warned = True
        warnings.warn(message, stacklevel=3)

    def _find_faults(self, name: str, value: Any) -> Iterator[str]:
        if isinstance(value, Mapping):
            for key, part in value.items():
                yield from self._find_faults(f"{name}.{key}", part)
            return
        if np.isnan(value).any():
            yield f"nan in {name}"
        if self.check_inf and np.isinf(value).any():
            yield f"inf in {name}"
