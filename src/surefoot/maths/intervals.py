"""Summaries of a few noisy scores (Agarwal et al. 2021, arXiv 2108.13264)."""

import numpy as np

from surefoot.core.arrays import Array

RESAMPLES = 2_000


def interquartile_mean(scores: Array) -> float:
    """The mean without the lowest and the highest quarter, each rounded down to whole scores."""
    dropped = len(scores) // 4
    return float(np.sort(scores)[dropped : len(scores) - dropped].mean())


def bootstrap_interval(scores: Array) -> Array:
    """The two ends of a 95% percentile interval for the mean over the first axis."""
    count = len(scores)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    ends: Array = np.percentile(draws @ scores / count, [2.5, 97.5], axis=0)
    return ends
