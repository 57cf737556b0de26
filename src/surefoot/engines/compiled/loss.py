"""The loss of an `Objective` and its gradient, over any rows of a batch."""

import math
from typing import NamedTuple

from numpy import bool_, float64

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inner
from surefoot.engines.compiled import dense, heads
from surefoot.engines.compiled.activations import clamp
from surefoot.engines.compiled.intrinsics import at
from surefoot.engines.compiled.layout import BLOCK, NetworkMemory
from surefoot.engines.compiled.matrix import fill_zeros
from surefoot.engines.protocol import Objective

# Places in `means`, in the order of `Losses`.
SURROGATE, KL, ENTROPY, CLIP_FRACTION, VALUE_LOSS = range(5)


class LossData(NamedTuple):
    """The arrays of a `Batch` that the kernels read: contiguous, and float32 but for the masks."""

    observations: Array
    masks: Array
    actions: Array
    advantages: Array
    targets: Array
    old_values: Array
    old_outputs: Array
    old_log_std: Array


@inner
def advantage_shift_and_scale(advantages: Array, rows: Array) -> tuple[float, float]:
    """What standardises the advantages of these rows. A single one is left as it is."""
    count = len(rows)
    if count < 2:
        return 0.0, 1.0
    mean = squares = 0.0
    for i in range(count):
        mean += advantages[rows[i]]
    mean /= count
    for i in range(count):
        squares += (advantages[rows[i]] - mean) * (advantages[rows[i]] - mean)
    return mean, 1 / (math.sqrt(squares / (count - 1)) + 1e-8)


@inner
def actor_loss(
    net: NetworkMemory,
    data: LossData,
    rows: Array,
    objective: Objective,
    standardise: tuple[float, float],
    share: float,
    means: Array,
) -> None:
    """Add a block's terms to `means`, each sample weighing `share`, and set the actor's deltas."""
    layer = net.layers[net.critic_first - 1]
    fill_zeros(at(net.deltas, layer.output_at), len(rows) * layer.pitch)
    for i in range(len(rows)):
        row = rows[i]
        new = at(net.activations, layer.output_at + i * layer.pitch)
        old = at(data.old_outputs, row * layer.outputs)
        action = at(data.actions, row * data.actions.shape[1])
        heads.to_distribution(net.heads, new, data.masks, row)
        log_ratio, kl, entropy = heads.compare(net, new, old, at(data.old_log_std, 0), action)

        ratio = math.exp(log_ratio)
        advantage = (data.advantages[row] - standardise[0]) * standardise[1]
        held = clamp(ratio, 1 - objective.clip_range, 1 + objective.clip_range)
        clipped = held * advantage < ratio * advantage
        means[SURROGATE] += share * (held if clipped else ratio) * advantage
        means[KL] += share * kl
        means[ENTROPY] += share * entropy
        means[CLIP_FRACTION] += share if held != ratio else 0.0

        # ∇(r Â) = r Â ∇log π, and a clipped sample has no gradient.
        on_log_prob = 0.0 if clipped else -share * ratio * advantage
        weights = (on_log_prob, share * objective.kl_coef, -share * objective.ent_coef)
        delta = at(net.deltas, layer.output_at + i * layer.pitch)
        heads.differentiate(net, new, old, action, weights, delta)


@inner
def critic_loss(
    net: NetworkMemory,
    data: LossData,
    rows: Array,
    objective: Objective,
    share: float,
    means: Array,
) -> None:
    """Add a block's squared errors to `means`, and set the critic's deltas."""
    layer = net.layers[len(net.layers) - 1]
    values, deltas = at(net.activations, layer.output_at), at(net.deltas, layer.output_at)
    for i in range(len(rows)):
        value, old = float64(values[i * layer.pitch]), data.old_values[rows[i]]
        held = clamp(value, old - objective.clip_range_vf, old + objective.clip_range_vf)
        error = held - data.targets[rows[i]]
        means[VALUE_LOSS] += share * error * error
        clipped = abs(value - old) > objective.clip_range_vf
        deltas[i * layer.pitch] = 0.0 if clipped else 2 * share * objective.vf_coef * error


@inner
def begin_loss(
    net: NetworkMemory,
    data: LossData,
    rows: Array,
    objective: Objective,
    with_actor: bool,
    means: Array,
) -> tuple[float, float]:
    """Clear the sums, and return what standardises the advantages."""
    for term in range(len(means)):
        means[term] = 0.0
    if with_actor:
        heads.prepare_variances(net, data.old_log_std)
        fill_zeros(at(net.gradient, net.log_std_at), len(data.old_log_std))
        if objective.normalize_advantage:
            return advantage_shift_and_scale(data.advantages, rows)
    return 0.0, 1.0


@concurrent_kernel
def loss_and_gradient(
    net: NetworkMemory,
    data: LossData,
    rows: Array,
    objective: Objective,
    layers: tuple[int, int],
    backward: bool | bool_,
    means: Array,
) -> None:
    """Put the loss's terms in `means` and, with `backward`, its gradient in `net.gradient`.

    `layers` is the range to run: the actor's, the critic's or all.
    """
    first, last = layers
    with_actor, with_critic = first < net.critic_first, last > net.critic_first
    block, share = at(net.activations, 0), 1 / len(rows)
    standardise = begin_loss(net, data, rows, objective, with_actor, means)
    if backward:
        dense.transpose_weights(net, first, last)

    for start in range(as_int(0), len(rows), BLOCK):
        some = rows[start : start + BLOCK]
        dense.gather_observations(block, data.observations, some)
        dense.dense_forward(net.layers, first, last, net.parameters, block, len(some))
        if with_actor:
            actor_loss(net, data, some, objective, standardise, share, means)
        if with_critic:
            critic_loss(net, data, some, objective, share, means)
        if backward:
            dense.dense_backward(net, first, last, block, len(some), start > 0)
