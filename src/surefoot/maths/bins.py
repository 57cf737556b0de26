"""A return as a distribution over evenly spaced bins (Farebrother et al. 2024, arXiv 2403.03950).

A critic gives a logit for each bin, and its estimate is their distribution's mean. It is fitted by
the cross-entropy to a narrow Gaussian around each target. Engines work with positions, which go
from -1 at the first bin to 1 at the last. `Bins` says which returns those stand for.
"""

from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array

BINS = 32
POSITIONS = np.linspace(-1, 1, BINS)
SPACING = 2 / (BINS - 1)
TARGET_STD = 0.8 * SPACING

# Within ± this position, the ends cut off too little of a target's Gaussian to move its mean.
USABLE = 1 - 3 * SPACING

# The logit of a new bin far outside the old ones, relative to the nearest of them. A critic is slow
# to raise a low one, but after a sudden growth there are many such bins, and few returns in them.
OUTSIDE_LOGIT, SUDDEN_OUTSIDE_LOGIT, SUDDEN_GROWTH = -4.0, -8.0, 4.0


class Bins(NamedTuple):
    """The return at a position x is centre + x · radius. A new critic's is 0 everywhere."""

    centre: float = 0.0
    radius: float = 0.0

    def returns_at(self, positions: Array) -> Array:
        returns: Array = self.centre + self.radius * positions.astype(np.float64)
        return returns

    def positions_of(self, returns: Array) -> Array:
        """With no radius, all bins stand for one return, which is put in their middle."""
        positions: Array = (returns.astype(np.float64) - self.centre) / (self.radius or np.inf)
        return positions

    @classmethod
    def covering(cls, lowest: float, highest: float) -> "Bins":
        """The narrowest bins that have room for such targets."""
        return cls((lowest + highest) / 2, (highest - lowest) / 2 / USABLE)

    def is_near(self, other: "Bins") -> bool:
        """Whether each end of the other bins is within this radius of the same end of these."""
        return abs(other.centre - self.centre) + abs(other.radius - self.radius) < self.radius


def logits_for_new_bins(old: Bins, new: Bins) -> tuple[Array, Array]:
    """A matrix M and a vector c, so that the logits M x + c keep the distribution of logits x.

    Each new bin's logit is interpolated between those of the two nearest old bins.
    """
    returns = new.returns_at(POSITIONS)
    inside = returns.clip(old.centre - old.radius, old.centre + old.radius)
    matrix = np.maximum(1 - np.abs(old.positions_of(inside)[:, None] - POSITIONS) / SPACING, 0)
    distances = (POSITIONS - new.positions_of(inside)) / TARGET_STD
    least = SUDDEN_OUTSIDE_LOGIT if new.radius > SUDDEN_GROWTH * old.radius else OUTSIDE_LOGIT
    return matrix, np.maximum(-(distances**2) / 2, least)
