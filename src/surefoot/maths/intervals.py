"""Summaries of a few noisy scores."""

import math
from functools import cache

import numpy as np

from surefoot.core.arrays import Array

Interval = tuple[float, float]
UNKNOWN: Interval = (-math.inf, math.inf)

# Fewer equal values may be chance: five tosses of a coin all agree more than 5% of the time.
_LEAST_EQUAL_VALUES = 6
_CRITICAL_Z = 1.959964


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


def mean_interval(values: Array) -> Interval:
    """A 95% interval for the mean of independent values that may be skewed, as costs often are.

    It is Student's, widened on the side of a long tail by Hall's transformation (Hall 1992, "On the
    removal of skewness by transformation"). With a = skewness / √n, the statistic
    g(T) = T + a T² / 3 + a² T³ / 27 + a / 6 is nearly symmetric, unlike T = (mean - μ) / error.
    """
    n = len(values)
    if n < 2 or not np.isfinite(values).all():
        return UNKNOWN
    if values.min() == values.max():
        return (float(values[0]), float(values[0])) if n >= _LEAST_EQUAL_VALUES else UNKNOWN
    mean, t = values.mean(), _critical_t(n - 1)
    a = np.mean(((values - mean) / values.std()) ** 3) / math.sqrt(n)
    g = np.array([t, -t])
    inverse = 3 / a * (np.cbrt(1 + a * (g - a / 6)) - 1) if abs(a) > 1e-6 else g
    error = standard_error(values)
    return float(mean - max(t, inverse[0]) * error), float(mean - min(-t, inverse[1]) * error)


def chance_correlation(count: int) -> float:
    """Four standard errors of the correlation of so many pairs, by Fisher's transformation."""
    return math.tanh(4 / math.sqrt(count - 3)) if count > 3 else 1.0


def share_interval(count: int, total: int) -> Interval:
    """Wilson's 95% interval for a probability, with the continuity correction for rare events."""

    def lower_end(successes: int) -> float:
        if successes == 0:
            return 0.0
        k, z = successes - 0.5, _CRITICAL_Z
        return (k + z**2 / 2 - z * math.sqrt(k * (1 - k / total) + z**2 / 4)) / (total + z**2)

    return lower_end(count), 1 - lower_end(total - count)


@cache
def _critical_t(degrees: int) -> float:
    """The t with P(|T| < t) = 0.95, where T has these degrees of freedom.

    The angle θ = arctan(|T| / √degrees) has a density in proportion to cos(θ)^(degrees - 1).
    """
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    angle = np.interp(0.95 * mass[-1], mass, edges[1:])
    return float(np.sqrt(degrees) * np.tan(angle))
