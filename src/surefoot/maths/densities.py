"""Log-probabilities of sampled actions."""

import math
from collections.abc import Sequence

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.heads import Head, HeadKind, spans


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
            total -= (z * z / 2 + log_std[columns] + math.log(2 * math.pi) / 2).sum(axis=1)
        elif kind == HeadKind.BERNOULLI:
            total -= np.logaddexp(0, (1 - 2 * taken) * own).sum(axis=1)
        else:
            total += np.take_along_axis(own, taken.astype(np.intp), axis=1)[:, 0]
    return total
