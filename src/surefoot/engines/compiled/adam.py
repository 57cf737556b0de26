"""Adam (Kingma and Ba, 2015), with decoupled weight decay (Loshchilov and Hutter, 2019)."""

import math
from typing import NamedTuple

from numpy import float32

from surefoot.core.arrays import Array
from surefoot.core.jit import clamp, inlined, inner
from surefoot.engines.compiled.intrinsics import Pointer, at, multiply_add
from surefoot.engines.compiled.layout import NetworkMemory
from surefoot.engines.optimizers import ADAM_BETAS
from surefoot.maths.distributions import MAX_LOG_STD, MIN_LOG_STD

BETA1, BETA2 = ADAM_BETAS

# What decays below this becomes 0, because arithmetic on denormals can be very slow.
_NEGLIGIBLE = float32(1e-30)


class StepSettings(NamedTuple):
    """How some parameters are stepped."""

    rate: float
    weight_decay: float
    epsilon: float
    norm_scale: float  # what clipping multiplies the gradient by


class AdamMoments(NamedTuple):
    """Adam's state, laid out as the parameters."""

    first: Array
    second: Array
    steps: Array  # one integer


@inlined
def flushed(x: float32) -> float32:
    """x, or 0 if it is negligible."""
    return float32(0) if abs(x) < _NEGLIGIBLE else x


@inner
def adam_step(
    parameters: Pointer,
    gradient: Pointer,
    moments: AdamMoments,
    span: tuple[int, int],
    step: StepSettings,
) -> None:
    """Step the parameters whose moments are [start, end)."""
    (start, end), rate = span, step.rate
    first, second = at(moments.first, start), at(moments.second, start)
    steps = float(moments.steps[0])
    # Both bias corrections are folded into the step size and epsilon.
    correction = math.sqrt(1 - math.pow(BETA2, steps))
    size = float32(rate * correction / (1 - math.pow(BETA1, steps)))
    epsilon, scale = float32(step.epsilon * correction), float32(step.norm_scale)
    kept = float32(1 - rate * step.weight_decay)
    for i in range(end - start):
        g = scale * gradient[i]
        m = multiply_add(float32(BETA1), first[i], float32(1 - BETA1) * g)
        v = multiply_add(float32(BETA2), second[i], float32(1 - BETA2) * g * g)
        first[i], second[i] = flushed(m), flushed(v)
        parameters[i] = flushed(kept * parameters[i] - size * m / (math.sqrt(v) + epsilon))


@inner
def bound_log_std(net: NetworkMemory) -> None:
    """Hold each log σ within its range."""
    log_std = at(net.parameters, net.log_std_at)
    for j in range(net.variances.shape[1]):
        log_std[j] = clamp(log_std[j], float32(MIN_LOG_STD), float32(MAX_LOG_STD))
