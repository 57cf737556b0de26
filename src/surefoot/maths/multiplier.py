"""The Lagrange multiplier μ of a limit J ≤ d, where J is the mean episode sum of a cost.

The policy follows z - μ z_cost, where each z is a standardised advantage. A step along that changes
J in proportion to ρ - μ, with ρ the correlation of the two. So μ = ρ would hold J where it is, and
a proportional and an integral term (Stooke et al. 2020, arXiv 2007.03964) bring it to d. They act
on the excess in units of the cost's own spread, so no gain depends on the cost's size.
"""

import math
from collections.abc import Sequence

import numpy as np

from surefoot.core.arrays import Array

PROPORTIONAL_GAIN, INTEGRAL_GAIN = 2.0, 0.1  # for each update
MAX_OUTPUT = 4.0  # μ is then 27, and the reward no longer matters.
DECAY = 0.9  # of the advantages' covariance, at each update


def relative_excess(sums: Array, latest: int, target: float) -> float:
    """(J - d) / √mean((sum - d)²), held within ±1. J is the mean of the `latest` episodes' sums.

    The unit is 0 only if every sum is d, so a target of 0 is no special case.
    """
    spread = math.sqrt(np.mean((sums - target) ** 2))
    return min(max(float(sums[-latest:].mean() - target) / spread, -1.0), 1.0) if spread else 0.0


def running_covariance(old: Array, of_reward: Array, of_cost: Array) -> Array:
    """The 2 × 2 covariance of the two advantages over the latest updates, with these included.

    A rollout with few costs must not have its critic's errors magnified to a full standard
    deviation, and one with many should weigh more.
    """
    with np.errstate(all="ignore"):
        new = np.cov(of_reward, of_cost, bias=True)
    return DECAY * old + (1 - DECAY) * new if np.isfinite(new).all() else old


def expected_gap(gaps: Sequence[float]) -> float:
    """What the next of these will hardly exceed: their median, with any steady rise and scatter.

    Medians ignore one evaluation that went wrong, and the gap rises as the policy's noise shrinks.
    """
    slope = max(float(np.diff(gaps).min()), 0.0) if len(gaps) > 2 else 0.0
    forecasts = np.array(gaps) + slope * np.arange(len(gaps), 0, -1)
    middle = np.median(forecasts)
    return float(middle + np.median(np.abs(forecasts - middle)) / 2)


def steered_multiplier(
    integral: float, excess: float, rho: float, delay: float
) -> tuple[float, float]:
    """The next integral term, and μ = sinh(ρ + K_P excess + integral), which is at least 0.

    ρ fades where J is well under d, since nothing needs holding there. sinh leaves a small μ as it
    is, and lets a limit that binds hard reach a large one soon.

    `delay` is how many updates it takes to measure J. Acting on old news would overshoot, so the
    gains are divided by it. The integral rests while μ is at a bound.
    """
    error = excess / max(delay, 1.0)
    output = max(rho, 0.0) * min(1 + excess, 1.0) + PROPORTIONAL_GAIN * error + integral
    if (output > 0 or error > 0) and (output < MAX_OUTPUT or error < 0):
        integral += INTEGRAL_GAIN * error
    elif integral > 0 > error:
        integral = max(integral + INTEGRAL_GAIN * error, 0.0)
    return integral, math.sinh(min(max(output, 0.0), MAX_OUTPUT))
