"""Adam (Kingma and Ba, 2015), and a whole epoch of its steps in one call."""

import math
from typing import NamedTuple

from numpy import bool_, float32

from surefoot.core.arrays import Array
from surefoot.core.heads import MAX_LOG_STD, MIN_LOG_STD
from surefoot.core.jit import as_int, concurrent_kernel, inner, reduction
from surefoot.core.objective import Objective
from surefoot.engines.compiled.activations import clamp
from surefoot.engines.compiled.layout import Network
from surefoot.engines.compiled.loss import KL, loss_and_gradient
from surefoot.engines.compiled.simd import Pointer, at
from surefoot.engines.protocol import ADAM_BETAS, ADAM_EPSILON, Batch, Minibatches, StepRule

BETA1, BETA2 = ADAM_BETAS

# A moment that decays below this becomes 0, because arithmetic on denormals can be very slow.
_NEGLIGIBLE = float32(1e-30)


class Moments(NamedTuple):
    """Adam's state, laid out as the parameters."""

    first: Array
    second: Array
    steps: Array  # one integer


@reduction
def sum_of_squares(values: Pointer, count: int) -> float:
    """Σ x², which is infinite or NaN if any x is."""
    total = float32(0)
    for i in range(count):
        total += values[i] * values[i]
    return float(total)


@inner
def adam_step(
    net: Network, moments: Moments, start: int, end: int, rate: float, gradient_scale: float
) -> None:
    """Step the parameters [start, end) along the scaled gradient."""
    parameters, gradient = at(net.parameters, start), at(net.gradient, start)
    first, second = at(moments.first, start), at(moments.second, start)
    steps = float(moments.steps[0])
    # Both bias corrections are folded into the step size and epsilon.
    correction = math.sqrt(1 - math.pow(BETA2, steps))
    size = float32(rate * correction / (1 - math.pow(BETA1, steps)))
    epsilon, scale = float32(ADAM_EPSILON * correction), float32(gradient_scale)
    for i in range(end - start):
        g = scale * gradient[i]
        m = float32(BETA1) * first[i] + float32(1 - BETA1) * g
        v = float32(BETA2) * second[i] + float32(1 - BETA2) * g * g
        first[i] = float32(0) if abs(m) < _NEGLIGIBLE else m
        second[i] = float32(0) if v < _NEGLIGIBLE else v
        parameters[i] -= size * m / (math.sqrt(v) + epsilon)


@inner
def bound_log_std(net: Network) -> None:
    """Hold each log σ within its range."""
    log_std = at(net.parameters, net.log_std_at)
    for j in range(net.variances.shape[1]):
        log_std[j] = clamp(log_std[j], float32(MIN_LOG_STD), float32(MAX_LOG_STD))


@concurrent_kernel
def run_epoch(
    net: Network,
    moments: Moments,
    batch: Batch,
    minibatches: Minibatches,
    objective: Objective,
    rule: StepRule,
    layers: tuple[int, int],
    means: Array,
    norms: Array,
) -> int:
    """Take a step for each minibatch, and return how many were reached before the KL limit.

    Row i of `means` and of `norms` gets minibatch i's loss terms and gradient norm. A step whose
    norm is not finite is skipped.
    """
    order, edges = minibatches
    with_actor = layers[0] < net.critic_first
    start, end = as_int(0) if with_actor else net.critic_at, len(net.parameters)
    for i in range(len(norms)):
        rows = order[edges[i] : edges[i + 1]]
        loss_and_gradient(net, batch, rows, objective, layers, bool_(True), means[i])
        if means[i, KL] > rule.max_kl:
            return i
        norm = norms[i] = math.sqrt(sum_of_squares(at(net.gradient, start), end - start))
        if math.isfinite(norm):
            scale = min(1.0, rule.max_grad_norm / (norm + 1e-6))
            moments.steps[0] += 1
            adam_step(net, moments, net.critic_at, end, rule.critic_rate, scale)
            if with_actor:
                adam_step(net, moments, start, net.critic_at, rule.actor_rate, scale)
                bound_log_std(net)
    return len(norms)
