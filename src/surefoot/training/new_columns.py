"""Statistics for the observed numbers that a trained policy's critic has not seen vary.

The normaliser has one count for all its columns, so after a long run it would take as long again
to learn their mean and variance. Here they are counted from the start of the new run.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from surefoot.core.arrays import Array
from surefoot.policy.container import StoredData
from surefoot.policy.normaliser import RunningMoments
from surefoot.policy.state import PolicyState


class NewColumns(NamedTuple):
    """Which columns they are, and the moments of all the columns in this run."""

    flags: Array
    moments: RunningMoments

    @classmethod
    def of(cls, policy: PolicyState) -> Self | None:
        """Those of a policy that a run starts from, if it has any."""
        layout, flags = policy.observations, np.zeros(policy.observations.size, bool)
        if policy.normaliser is None:
            return None
        for leaf, in_pixels, columns, _ in layout.parts:
            if not (in_pixels or layout.reaches_actor(leaf)):
                flags[columns] = policy.normaliser.moments.variance[columns] == 0
        return cls(flags, RunningMoments.empty(layout.size)) if flags.any() else None

    def observe(self, policy: PolicyState, observations: Array) -> tuple[Self, PolicyState]:
        """Include a rollout, and give the policy the result. Its actor reads none of them."""
        normaliser = policy.normaliser
        assert normaliser is not None
        own = normaliser._replace(moments=self.moments).merged(observations).moments
        samples, mean, variance = normaliser.moments
        mean = np.where(self.flags, own.mean, mean)
        variance = np.where(self.flags, own.variance, variance)
        normaliser = normaliser._replace(moments=RunningMoments(samples, mean, variance))
        return self._replace(moments=own), replace(policy, normaliser=normaliser)

    def stored(self) -> StoredData:
        """Its piece of a checkpoint."""
        samples, mean, variance = self.moments
        table = np.stack([self.flags, mean, variance])
        return StoredData({"new_columns_samples": samples}, {"new_columns": table})

    @classmethod
    def from_stored(cls, training: StoredData) -> Self | None:
        """The inverse, if the checkpoint has that piece."""
        if "new_columns" not in training.tensors:
            return None
        flags, mean, variance = training.tensors["new_columns"]
        samples = int(training.header["new_columns_samples"])
        return cls(flags == 1, RunningMoments(samples, mean, variance))
