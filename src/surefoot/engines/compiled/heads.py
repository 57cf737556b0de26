"""Action distributions for one sample: sampling, comparison with the old one, and derivatives.

`new` and `old` point at a row of the actor's outputs: means under a Gaussian head,
log-probabilities under a categorical one and logits under a Bernoulli one. Sums are float64. A mean
that is `ABSENT` counts in nothing, and is its own sample.
"""

import math

from numpy import float64

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, inlined, inner
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.layout import NetworkMemory
from surefoot.maths.distributions import ABSENT, MASKED, HeadKind

GAUSSIAN, CATEGORICAL, BERNOULLI = map(int, HeadKind)
INVERSE, OLD, OLD_INVERSE = range(3)  # rows of `NetworkMemory.variances`

_UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


@inner
def apply_mask(heads: Array, logits: Pointer, masks: Array, row: int) -> bool:
    """Give what `masks[row]` forbids a probability of 0. False if a head has no choice left."""
    for h in range(len(heads)):
        head = heads[h]
        if head.kind == CATEGORICAL:
            any_allowed = False
            for j in range(head.first, head.last):
                if masks[row, head.mask_at + j - head.first]:
                    any_allowed = True
                else:
                    logits[j] = MASKED
            if not any_allowed:
                return False
        elif head.kind == BERNOULLI:
            for j in range(head.first, head.last):
                pair = head.mask_at + 2 * (j - head.first)
                zero, one = masks[row, pair], masks[row, pair + 1]
                if not (zero or one):
                    return False
                logits[j] = MASKED if not one else logits[j] if zero else -MASKED
    return True


@inner
def bit_log_probabilities(logit: float) -> tuple[float, float]:
    """log P(0) and log P(1), without overflow."""
    shared = math.log1p(math.exp(-abs(logit)))
    return -max(logit, 0.0) - shared, min(logit, 0.0) - shared


@inner
def sample(heads: Array, new: Pointer, log_std: Pointer, noise: Pointer, action: Pointer) -> None:
    """mean + σ · normal noise, argmax(logit + Gumbel noise), or logit + logistic noise > 0.

    Zero noise gives the mode.
    """
    for h in range(len(heads)):
        head = heads[h]
        if head.kind == GAUSSIAN:
            for j in range(head.first, head.last):
                drawn = new[j] + math.exp(log_std[j]) * noise[j]
                action[head.action_at + j - head.first] = new[j] if new[j] == ABSENT else drawn
        elif head.kind == BERNOULLI:
            for j in range(head.first, head.last):
                action[head.action_at + j - head.first] = 1 if new[j] + noise[j] > 0 else 0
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
        if head.kind == CATEGORICAL:
            top = new[head.first]
            for j in range(head.first + 1, head.last):
                top = new[j] if new[j] > top else top
            total = 0.0
            for j in range(head.first, head.last):
                total += math.exp(new[j] - top)
            log_total = math.log(total)
            for j in range(head.first, head.last):
                new[j] = (new[j] - top) - log_total


@inlined
def to_distribution(heads: Array, new: Pointer, masks: Array, row: int) -> None:
    """Turn the actor's outputs for the state `row` into its distribution, in place."""
    if masks.shape[1]:
        apply_mask(heads, new, masks, row)
    log_softmax(heads, new)


@inner
def prepare_variances(net: NetworkMemory, old_log_std: Array) -> None:
    """Take the exponentials that all samples share."""
    log_std = at(net.parameters, net.log_std_at)
    for j in range(len(old_log_std)):
        net.variances[INVERSE, j] = math.exp(-2 * float64(log_std[j]))
        net.variances[OLD_INVERSE, j] = math.exp(-2 * float64(old_log_std[j]))
        net.variances[OLD, j] = 1 / net.variances[OLD_INVERSE, j]


@inlined
def compare(
    net: NetworkMemory, new: Pointer, old: Pointer, old_log_std: Pointer, action: Pointer
) -> tuple[float, float, float]:
    """log(π(a) / π_old(a)), KL(π_old ‖ π) and the entropy of π."""
    log_std = at(net.parameters, net.log_std_at)
    log_ratio = kl = entropy = 0.0
    for h in range(len(net.heads)):
        head = net.heads[h]
        if head.kind == GAUSSIAN:
            for j in range(head.first, head.last):
                if new[j] == ABSENT:
                    continue
                k = head.log_std_at + j - head.first
                inverse, old_variance = net.variances[INVERSE, k], net.variances[OLD, k]
                a = float64(action[head.action_at + j - head.first])
                miss, old_miss = a - new[j], a - old[j]
                shift = float64(new[j]) - old[j]
                widening = float64(log_std[k]) - old_log_std[k]
                old_distance = old_miss * old_miss * net.variances[OLD_INVERSE, k]
                log_ratio += (old_distance - miss * miss * inverse) / 2 - widening
                kl += widening + ((old_variance + shift * shift) * inverse - 1) / 2
                entropy += log_std[k] + _UNIT_GAUSSIAN_ENTROPY
        elif head.kind == BERNOULLI:
            for j in range(head.first, head.last):
                zero, one = bit_log_probabilities(float64(new[j]))
                old_zero, old_one = bit_log_probabilities(float64(old[j]))
                is_one = action[head.action_at + j - head.first] > 0
                log_ratio += one - old_one if is_one else zero - old_zero
                kl += math.exp(old_zero) * (old_zero - zero) + math.exp(old_one) * (old_one - one)
                entropy -= math.exp(zero) * zero + math.exp(one) * one
        else:
            chosen = head.first + as_int(action[head.action_at])
            log_ratio += float64(new[chosen]) - old[chosen]
            for j in range(head.first, head.last):
                kl += math.exp(old[j]) * (float64(old[j]) - new[j])
                entropy -= math.exp(new[j]) * new[j]
    return log_ratio, kl, entropy


@inlined
def differentiate(
    net: NetworkMemory,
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
                if new[j] == ABSENT:
                    continue
                k = head.log_std_at + j - head.first
                inverse, old_variance = net.variances[INVERSE, k], net.variances[OLD, k]
                miss = float64(action[head.action_at + j - head.first]) - new[j]
                shift = float64(new[j]) - old[j]
                delta[j] = (on_log_prob * miss + on_kl * shift) * inverse
                log_std_gradient[k] += (
                    on_log_prob * (miss * miss * inverse - 1)
                    + on_kl * (1 - (old_variance + shift * shift) * inverse)
                    + on_entropy
                )
        elif head.kind == BERNOULLI:
            for j in range(head.first, head.last):
                zero, one = bit_log_probabilities(float64(new[j]))
                p, old_p = math.exp(one), math.exp(bit_log_probabilities(float64(old[j]))[1])
                delta[j] = (
                    on_log_prob * (action[head.action_at + j - head.first] - p)
                    + on_kl * (p - old_p)
                    - on_entropy * new[j] * math.exp(zero + one)
                )
        else:
            chosen = head.first + as_int(action[head.action_at])
            entropy = 0.0
            for j in range(head.first, head.last):
                delta[j] = math.exp(new[j])
                entropy -= delta[j] * new[j]
            for j in range(head.first, head.last):
                p = delta[j]
                delta[j] = (
                    on_log_prob * ((1.0 if j == chosen else 0.0) - p)
                    + (on_kl * (p - math.exp(old[j])) if on_kl else 0.0)
                    - on_entropy * p * (new[j] + entropy)
                )
