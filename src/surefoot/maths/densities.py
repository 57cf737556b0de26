"""Log-probabilities of sampled actions."""

import math
from collections.abc import Sequence

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.network import Head, HeadKind


def log_probabilities(
    heads: Sequence[Head], outputs: Array, log_std: Array, samples: Array
) -> Array:
    """log π(a|s) for each row, summed over the heads.

    `outputs` holds means under a Gaussian head and log-probabilities under a categorical one.
    """
    total, output, action = np.zeros(len(samples)), 0, 0
    for head in heads:
        columns = slice(output, output + head.size)
        taken = samples[:, action : action + head.action_size].astype(np.float64)
        if head.kind == HeadKind.GAUSSIAN:
            z = (taken - outputs[:, columns]) / np.exp(log_std[columns])
            total -= (z * z / 2 + log_std[columns] + math.log(2 * math.pi) / 2).sum(axis=1)
        else:
            total += np.take_along_axis(outputs[:, columns], taken.astype(np.intp), axis=1)[:, 0]
        output, action = output + head.size, action + head.action_size
    return total
