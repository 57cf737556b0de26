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
    """Each observed number's offset, scale, low, high and choices, for the compiled step."""
    ones = np.ones(layout.size)
    table = np.stack([layout.starts, ones, -math.inf * ones, math.inf * ones, layout.choices])
    if normaliser is not None:
        samples, mean, variance = normaliser.moments
        scale, limit = (
            (samples > 0) / np.sqrt(variance + normaliser.epsilon),
            normaliser.clip * ones,
        )
        table[:4] = np.where(layout.continuous, [mean, scale, -limit, limit], table[:4])
    return table
