"""An action distribution is a list of independent heads."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array

# Every step keeps the log standard deviation in this range, so densities stay finite.
MIN_LOG_STD = -20.0
MAX_LOG_STD = 5.0

# The logit of a masked choice. Its probability is exactly 0, and 0 times it is not NaN.
MASKED = -1e9

# The output for a row of a set that is absent. As a mean, it counts in nothing. As a logit, it too
# has a probability of 0, unless an action mask forbids every other choice.
ABSENT = MASKED / 2


class HeadKind(IntEnum):
    """The family of a head's distribution."""

    GAUSSIAN = 0
    CATEGORICAL = 1
    BERNOULLI = 2


class Head(NamedTuple):
    """One independent part of the action distribution, fed by `size` of the actor's outputs."""

    kind: HeadKind
    size: int

    @property
    def action_size(self) -> int:
        """How many numbers a sample has: the index of the choice, or one per dimension."""
        return 1 if self.kind == HeadKind.CATEGORICAL else self.size

    @property
    def mask_size(self) -> int:
        """One flag for each choice. A bit has two: whether it may be 0, and whether it may be 1."""
        return self.size * {HeadKind.CATEGORICAL: 1, HeadKind.BERNOULLI: 2}.get(self.kind, 0)


class HeadSpan(NamedTuple):
    """A head's columns in the actor's outputs, in a sampled action and in a mask."""

    kind: HeadKind
    outputs: slice
    action: slice
    mask: slice


def spans(heads: Sequence[Head]) -> Iterator[HeadSpan]:
    """Each head's columns."""
    outputs = action = mask = slice(0, 0)
    for head in heads:
        outputs = slice(outputs.stop, outputs.stop + head.size)
        action = slice(action.stop, action.stop + head.action_size)
        mask = slice(mask.stop, mask.stop + head.mask_size)
        yield HeadSpan(head.kind, outputs, action, mask)


def log_probabilities(
    heads: Sequence[Head], outputs: Array, log_std: Array, samples: Array
) -> Array:
    """log π(a|s) for each row, summed over the heads.

    `outputs` holds a Gaussian's means, a categorical's log-probabilities or a Bernoulli's logits.
    """
    total = np.zeros(len(samples))
    for kind, columns, action, _ in spans(heads):
        own, taken = outputs[:, columns], samples[:, action].astype(np.float64)
        if kind == HeadKind.GAUSSIAN:
            z = (taken - own) / np.exp(log_std[columns])
            terms = z * z / 2 + log_std[columns] + math.log(2 * math.pi) / 2
            total -= np.where(own == ABSENT, 0, terms).sum(axis=1)
        elif kind == HeadKind.BERNOULLI:
            total -= np.logaddexp(0, (1 - 2 * taken) * own).sum(axis=1)
        else:
            total += np.take_along_axis(own, taken.astype(np.intp), axis=1)[:, 0]
    return total
