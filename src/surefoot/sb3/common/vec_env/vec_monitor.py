"""`Monitor` for a vector environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.core.files import PathLike
from surefoot.sb3.common.monitor import EpisodeReporter
from surefoot.sb3.common.vec_env.base_vec_env import StepResult, VecEnvWrapper

__all__ = ["VecMonitor"]


class VecMonitor(VecEnvWrapper):
    """Puts a finished episode's return, length and time in `info["episode"]`, and in a CSV file."""

    def __init__(
        self, venv: Any, filename: PathLike | None = None, info_keywords: Sequence[str] = ()
    ) -> None:
        super().__init__(venv)
        self._reporter = EpisodeReporter(filename, None, info_keywords)
        self.episode_count, self.episode_returns = 0, np.zeros(self.num_envs)
        self.episode_lengths = np.zeros(self.num_envs, int)

    def reset(self) -> Any:
        self.episode_returns[:] = self.episode_lengths[:] = 0
        return self.venv.reset()

    def step_wait(self) -> StepResult:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.episode_returns += rewards
        self.episode_lengths += 1
        infos = list(infos)
        for i in np.flatnonzero(dones):
            total, length = float(self.episode_returns[i]), int(self.episode_lengths[i])
            infos[i] = infos[i] | {"episode": self._reporter.report(total, length, infos[i])}
            self.episode_returns[i] = self.episode_lengths[i] = 0
            self.episode_count += 1
        return observations, rewards, dones, infos
