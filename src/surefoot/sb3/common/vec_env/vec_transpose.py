"""Putting the channels of a vector environment's images first."""

from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from surefoot.core.errors import EnvError
from surefoot.sb3.common.vec_env.base_vec_env import StepResult, VecEnvWrapper
from surefoot.sb3.images import channels_first, converter

__all__ = ["VecTransposeImage"]


class VecTransposeImage(VecEnvWrapper):
    """Turns (height, width, channels) into (channels, height, width). A model adds it by itself.

    With `skip` it changes nothing, and a model then takes the images as they are.
    """

    def __init__(self, venv: Any, skip: bool = False) -> None:
        super().__init__(venv)
        self.skip = skip
        if skip:
            return
        self.observation_space = channels_first(venv.observation_space)
        unchanged = self.observation_space == venv.observation_space
        if unchanged and not isinstance(self.observation_space, Dict):
            raise EnvError(
                "VecTransposeImage needs uint8 images from 0 to 255 with their channels last, not "
                f"{venv.observation_space}. Remove it."
            )
        self._convert = converter(self.observation_space)

    def transpose_observations(self, observations: Any) -> Any:
        """One observation or a batch, with the channels first."""
        return observations if self.skip else self._convert(observations)

    def reset(self) -> Any:
        return self.transpose_observations(self.venv.reset())

    def step_wait(self) -> StepResult:
        observations, rewards, dones, infos = self.venv.step_wait()
        for i in np.flatnonzero(dones):
            if (final := infos[i].get("terminal_observation")) is not None:
                infos[i]["terminal_observation"] = self.transpose_observations(final)
        return self.transpose_observations(observations), rewards, dones, infos
