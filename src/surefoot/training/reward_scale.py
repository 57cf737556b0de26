"""The unit in which a critic estimates returns."""

import math

import numpy as np

from surefoot.core.arrays import Array
from surefoot.maths.returns import running_returns
from surefoot.policy.container import StoredData
from surefoot.policy.normaliser import RunningMoments
from surefoot.rollout.buffer import RolloutBuffer


class RewardScaler:
    """Tracks the spread of the discounted return, which becomes the critic's unit."""

    def __init__(self, n_envs: int) -> None:
        self.moments = RunningMoments.empty()
        self.returns = np.zeros(n_envs)  # each environment's so far, in its present episode

    def observe(self, buffer: RolloutBuffer, rewards: Array, gamma: float) -> None:
        """Include the rewards of a buffer's steps."""
        ends = buffer.segment_ends
        returns = running_returns(rewards, ends, buffer.carried_in(self.returns), gamma)
        self.returns = buffer.carried_out(self.returns, returns[ends - 1])
        self.moments = self.moments.merged(returns)

    @property
    def scale(self) -> float:
        """The standard deviation, but at least a tenth of the mean's size.

        The floor serves returns that hardly vary. No constant is added, so rewards of any
        magnitude are learnt alike.
        """
        return max(math.sqrt(self.moments.variance), abs(float(self.moments.mean)) / 10) or 1.0

    def stored(self) -> StoredData:
        """A copy of the statistics, as part of a checkpoint."""
        tensors = {"running_returns": self.returns.copy()}
        return StoredData({"returns": self.moments.as_list()}, tensors)

    def restore(self, training: StoredData) -> None:
        """Take them from a checkpoint, if it has them."""
        if "returns" in training.header:
            self.moments = RunningMoments.from_list(training.header["returns"])
            self.returns[:] = training.tensors.get("running_returns", 0)
