"""Action distributions for one sample: sampling, comparison with the old one, and derivatives.

`new` and `old` point at a row of the actor's outputs: means under a Gaussian head, and
log-probabilities under a categorical one. Sums are float64.
"""

import math

from numpy import float64

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, inlined, inner
from surefoot.core.network import HeadKind
from surefoot.engines.compiled.layout import Network
from surefoot.engines.compiled.simd import Pointer, at

GAUSSIAN = HeadKind.GAUSSIAN.value
INVERSE, OLD, OLD_INVERSE = range(3)  # rows of `Network.variances`

_UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


@inner
def sample(heads: Array, new: Pointer, log_std: Pointer, noise: Pointer, action: Pointer) -> None:
    """mean + σ · normal noise, or argmax(logit + Gumbel noise). Zero noise gives the mode."""
    for h in range(len(heads)):
        head = heads[h]
        if head.kind == GAUSSIAN:
            for j in range(head.first, head.last):
                action[head.action_at + j - head.first] = new[j] + math.exp(log_std[j]) * noise[j]
        else:
            best = head.first
            for j in range(head.first + 1, head.last):
                if new[j] + noise[j] > new[best] + noise[best]:
                    best = j
            action[head.action_at] = best - head.first


@inlined
def log_softmax(heads: Array, new: Pointer) -> None:
    """Turn each categorical head's logits into log-probabilities, in place."""
    for h in range(len(heads)):
        head = heads[h]
        if head.kind != GAUSSIAN:
            top = new[head.first]
            for j in range(head.first + 1, head.last):
                top = new[j] if new[j] > top else top
            total = 0.0
            for j in range(head.first, head.last):
                total += math.exp(new[j] - top)
            log_total = math.log(total)
            for j in range(head.first, head.last):
                new[j] = (new[j] - top) - log_total


@inner
def prepare_variances(net: Network, old_log_std: Array) -> None:
    """Take the exponentials that all samples share."""
    log_std = at(net.parameters, net.log_std_at)
    for j in range(len(old_log_std)):
        net.variances[INVERSE, j] = math.exp(-2 * float64(log_std[j]))
        net.variances[OLD_INVERSE, j] = math.exp(-2 * float64(old_log_std[j]))
        net.variances[OLD, j] = 1 / net.variances[OLD_INVERSE, j]


@inlined
def compare(
    net: Network, new: Pointer, old: Pointer, old_log_std: Pointer, action: Pointer
) -> tuple[float, float, float]:
    """log(π(a) / π_old(a)), KL(π_old ‖ π) and the entropy of π."""
    log_std = at(net.parameters, net.log_std_at)
    log_ratio = kl = entropy = 0.0
    for h in range(len(net.heads)):
        head = net.heads[h]
        if head.kind == GAUSSIAN:
            for j in range(head.first, head.last):
                inverse, old_variance = net.variances[INVERSE, j], net.variances[OLD, j]
                a = float64(action[head.action_at + j - head.first])
                miss, old_miss = a - new[j], a - old[j]
                shift = float64(new[j]) - old[j]
                widening = float64(log_std[j]) - old_log_std[j]
                old_distance = old_miss * old_miss * net.variances[OLD_INVERSE, j]
                log_ratio += (old_distance - miss * miss * inverse) / 2 - widening
                kl += widening + ((old_variance + shift * shift) * inverse - 1) / 2
                entropy += log_std[j] + _UNIT_GAUSSIAN_ENTROPY
        else:
            chosen = head.first + as_int(action[head.action_at])
            log_ratio += float64(new[chosen]) - old[chosen]
            for j in range(head.first, head.last):
                kl += math.exp(old[j]) * (float64(old[j]) - new[j])
                entropy -= math.exp(new[j]) * new[j]
    return log_ratio, kl, entropy


@inlined
def differentiate(
    net: Network,
    new: Pointer,
    old: Pointer,
    action: Pointer,
    weights: tuple[float, float, float],
    delta: Pointer,
) -> None:
    """The gradient of a weighted sum of log π(a), KL and entropy.

    Its part for the outputs (means and logits) goes to `delta`. Its part for log σ is added to the
    network's gradient.
    """
    on_log_prob, on_kl, on_entropy = weights
    log_std_gradient = at(net.gradient, net.log_std_at)
    for h in range(len(net.heads)):
        head = net.heads[h]
        if head.kind == GAUSSIAN:
            for j in range(head.first, head.last):
                inverse, old_variance = net.variances[INVERSE, j], net.variances[OLD, j]
                miss = float64(action[head.action_at + j - head.first]) - new[j]
                shift = float64(new[j]) - old[j]
                delta[j] = (on_log_prob * miss + on_kl * shift) * inverse
                log_std_gradient[j] += (
                    on_log_prob * (miss * miss * inverse - 1)
                    + on_kl * (1 - (old_variance + shift * shift) * inverse)
                    + on_entropy
                )
        else:
            chosen = head.first + as_int(action[head.action_at])
            entropy = 0.0
            for j in range(head.first, head.last):
                entropy -= math.exp(new[j]) * new[j]
            for j in range(head.first, head.last):
                p = math.exp(new[j])
                delta[j] = (
                    on_log_prob * ((1.0 if j == chosen else 0.0) - p)
                    + on_kl * (p - math.exp(old[j]))
                    - on_entropy * p * (new[j] + entropy)
                )
