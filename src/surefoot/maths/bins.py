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

OUTSIDE_LOGIT = -4.0  # of a bin far outside the old ones, relative to the nearest of those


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
    if not (old.radius and new.radius):
        return np.eye(BINS), np.zeros(BINS)
    places = old.positions_of(new.returns_at(POSITIONS))
    inside = places.clip(-1, 1)
    matrix = np.maximum(1 - np.abs(inside[:, None] - POSITIONS) / SPACING, 0)
    outside = (places - inside) * old.radius / new.radius
    return matrix, np.maximum(-0.5 * (outside / TARGET_STD) ** 2, OUTSIDE_LOGIT)
