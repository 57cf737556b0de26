"""Observation normalisation."""

import math
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.spaces import ObservationLayout
from surefoot.maths.statistics import RunningMoments


class Normaliser(NamedTuple):
    """clip((x - mean) / sqrt(variance + epsilon), ±clip). Before any data, everything is 0."""

    moments: RunningMoments
    clip: float = 10.0
    epsilon: float = 1e-8

    def merged(self, observations: Array) -> "Normaliser":
        """The normaliser that has also seen `observations`."""
        return self._replace(moments=self.moments.merged(observations))


def observation_table(layout: ObservationLayout, normaliser: Normaliser | None) -> Array:
    """The offset, scale, low and high that the compiled step applies to each observed number."""
    if normaliser is None:
        return np.repeat([[layout.start], [1.0], [-math.inf], [math.inf]], layout.size, axis=1)
    samples, mean, variance = normaliser.moments
    scale = (samples > 0) / np.sqrt(variance + normaliser.epsilon)
    limit = np.full(layout.size, normaliser.clip)
    return np.stack([mean, scale, -limit, limit])
