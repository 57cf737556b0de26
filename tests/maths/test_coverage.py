"""How often an evaluation's intervals hold the true mean."""

import math

import numpy as np
import pytest

from surefoot.maths.intervals import confidence_interval, mean_interval, share_interval

TRIALS = 1_500  # A coverage of 95% is then measured to within about 0.6%.


def rare_costs(rng, n):
    return (rng.random(n) < 0.05) * rng.exponential(20, n)


def rare_losses(rng, n):
    return rng.normal(1, 0.5, n) - 10 * (rng.random(n) < 0.05)


def coverage(interval_of, draw, n, truth):
    rng = np.random.default_rng(1)
    intervals = [interval_of(draw(rng, n)) for _ in range(TRIALS)]
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize(
    ("draw", "truth", "n", "least"),
    [
        (lambda rng, n: rng.normal(3, 2, n), 3, 5, 0.935),
        (lambda rng, n: rng.normal(3, 2, n), 3, 100, 0.935),
        (lambda rng, n: -rng.exponential(2, n), -2, 30, 0.935),
        (lambda rng, n: rng.lognormal(0, 1, n), math.exp(0.5), 100, 0.935),
        (rare_costs, 1, 100, 0.91),
        (rare_losses, 0.5, 100, 0.935),
    ],
)
def test_a_mean_is_covered(draw, truth, n, least):
    assert least <= coverage(mean_interval, draw, n, truth) <= 0.99


def test_students_interval_would_not_do_for_rare_costs():
    assert coverage(confidence_interval, rare_costs, 100, 1) < 0.85


@pytest.mark.parametrize("n", [1, 10, 100])
def test_a_share_is_covered_at_every_probability(n):
    intervals = [share_interval(k, n) for k in range(n + 1)]
    for p in np.linspace(0.001, 0.999, 200):
        held = [k for k, (low, high) in enumerate(intervals) if low <= p <= high]
        assert sum(math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in held) >= 0.945


def test_symmetric_values_get_students_interval_and_too_few_get_none():
    assert mean_interval(np.array([1.0, 2, 3])) == pytest.approx((-0.484, 4.484), abs=2e-3)
    assert mean_interval(np.ones(6)) == (1, 1)
    assert mean_interval(np.ones(5)) == mean_interval(np.ones(1)) == (-math.inf, math.inf)
