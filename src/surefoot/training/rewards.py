"""Reward normalisation."""

import math

import numpy as np

from surefoot.core.rollout import Rollout
from surefoot.maths.returns import running_returns
from surefoot.maths.statistics import RunningMoments


class RewardScaler:
    """Tracks the spread of the discounted return, which becomes the critic's unit."""

    def __init__(self, n_envs: int, gamma: float) -> None:
        self.moments = RunningMoments.empty()
        self.returns = np.zeros(n_envs)  # each slot's discounted return so far in its episode
        self._gamma = gamma

    def observe(self, rollout: Rollout) -> None:
        """Include a rollout's rewards."""
        slots, ends = rollout.segment_slots, rollout.segment_ends
        carried = np.where(rollout.segment_is_first, 0.0, self.returns[slots])
        returns = running_returns(rollout.rewards, ends, carried, self._gamma)
        last_of_slot = np.append(slots[1:] != slots[:-1], True)
        self.returns[slots[last_of_slot]] = returns[ends[last_of_slot] - 1]
        self.moments = self.moments.merged(returns)

    @property
    def scale(self) -> float:
        """The standard deviation, but at least a tenth of the mean's size.

        The floor serves returns that hardly vary. No constant is added, so rewards of any
        magnitude are learnt alike.
        """
        return max(math.sqrt(self.moments.variance), abs(float(self.moments.mean)) / 10) or 1.0
