"""Scoring a policy on episodes that are fixed in advance."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from surefoot.core.rollout import Episode


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, in the environment's units, and its length."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        """The standard deviation of the returns (divided by N, as NumPy does)."""
        return float(np.std(self.returns))


def summarise(episodes: Sequence[Episode], max_steps: int | None) -> Evaluation:
    """Collect the results, with a warning if a cap that the user did not choose cut any short."""
    capped = [episode.length for episode in episodes if episode.capped]
    if capped and max_steps is None:
        warnings.warn(
            f"Evaluation episodes were cut at {capped[0]:,} steps, because the environment has no "
            "time limit. Give it one (max_episode_steps), or set the cap: eval_max_steps in "
            "training, max_steps in evaluation.",
            stacklevel=2,
        )
    return Evaluation([e.total_reward for e in episodes], [e.length for e in episodes])
