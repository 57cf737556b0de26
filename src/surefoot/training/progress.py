"""How far a run has come."""

import math
import statistics
from typing import NamedTuple

from surefoot.core.rollout import Rollout

RECENT_EPISODES = 100


class Progress(NamedTuple):
    """The loop's own state. A checkpoint holds it as JSON."""

    steps: int = 0
    updates: int = 0
    episodes: int = 0
    returns: tuple[float, ...] = ()  # of the latest training episodes
    lengths: tuple[int, ...] = ()
    evaluated_at: int | None = None  # the steps at the latest evaluation
    best_mean: float | None = None

    def after(self, rollout: Rollout) -> "Progress":
        """With a rollout's steps and episodes counted."""
        return self._replace(
            steps=self.steps + len(rollout),
            episodes=self.episodes + len(rollout.episode_returns),
            returns=(*self.returns, *rollout.episode_returns.tolist())[-RECENT_EPISODES:],
            lengths=(*self.lengths, *rollout.episode_lengths.tolist())[-RECENT_EPISODES:],
        )

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns or [math.nan])

    @property
    def mean_length(self) -> float:
        return statistics.fmean(self.lengths or [math.nan])
