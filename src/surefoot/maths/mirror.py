"""Mirrors: signed permutations that are their own inverse."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array


class Mirror(NamedTuple):
    """The mirror image of x is `signs * x[order]`."""

    order: Array
    signs: Array  # int8

    def image_of(self, x: Array) -> Array:
        """Along the last axis."""
        image: Array = self.signs * x[..., self.order]
        return image

    def symmetric_part(self, x: Array) -> Array:
        """The nearest vector that is its own image. It is so bit for bit."""
        part: Array = (x + self.image_of(x)) / 2
        return part

    def symmetric_moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """From the mean and variance of some rows, those of the rows together with their images."""
        between = np.square((mean - self.image_of(mean)) / 2)
        return self.symmetric_part(mean), (variance + variance[self.order]) / 2 + between

    def within(self, span: slice) -> "Mirror":
        """The mirror of these entries, which it must map onto each other."""
        return Mirror(self.order[span] - span.start, self.signs[span])


class Symmetry(NamedTuple):
    """One mirror of a task, as it acts on each kind of row."""

    observations: Mirror  # of a raw row's numbers. It does not rename a number's choices.
    actions: Mirror  # the same
    inputs: Mirror  # of a network's, in which choices are one-hot
    outputs: Mirror  # of the actor's means and logits


def unchanged(size: int) -> Mirror:
    """The mirror that leaves every entry as it is."""
    return Mirror(np.arange(size), np.ones(size, np.int8))


def swapped_in_pairs(size: int) -> Mirror:
    """The mirror that swaps entries 0 and 1, 2 and 3, and so on. An odd last one stays."""
    return Mirror(np.minimum(np.arange(size) ^ 1, size - 1), np.ones(size, np.int8))


def concatenated(mirrors: Sequence[Mirror]) -> Mirror:
    """The mirror of a vector whose consecutive parts have these."""
    starts = np.cumsum([0, *(len(mirror.order) for mirror in mirrors[:-1])])
    orders = [start + mirror.order for start, mirror in zip(starts, mirrors, strict=True)]
    return Mirror(np.concatenate(orders), np.concatenate([mirror.signs for mirror in mirrors]))
