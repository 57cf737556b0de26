"""Summaries of a few noisy scores."""

import numpy as np

from surefoot.core.arrays import Array


def interquartile_mean(scores: Array) -> float:
    """The mean without the lowest and the highest quarter, each rounded down to whole scores.

    Agarwal et al. 2021 (arXiv 2108.13264) recommend it for comparing runs.
    """
    dropped = len(scores) // 4
    return float(np.sort(scores)[dropped : len(scores) - dropped].mean())


def standard_error(scores: Array) -> Array:
    """Of the mean over the first axis, which has at least two scores."""
    error: Array = scores.std(axis=0, ddof=1) / np.sqrt(len(scores))
    return error


def confidence_interval(scores: Array) -> tuple[float, float]:
    """Student's 95% interval for the mean. A bootstrap's is too narrow for a few scores."""
    margin = _critical_t(len(scores) - 1) * standard_error(scores)
    return float(scores.mean() - margin), float(scores.mean() + margin)


def _critical_t(degrees: int) -> float:
    """The t with P(|T| < t) = 0.95, where T has these degrees of freedom.

    The angle θ = arctan(|T| / √degrees) has a density in proportion to cos(θ)^(degrees - 1).
    """
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    angle = np.interp(0.95 * mass[-1], mass, edges[1:])
    return float(np.sqrt(degrees) * np.tan(angle))
