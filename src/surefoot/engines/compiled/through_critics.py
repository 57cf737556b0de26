"""The loss of a model with critics of actions, and its gradient.

The actor's gradient comes through the critics. With a = clip(μ + σ ε), it is ∂Q/∂a for μ and
σ ε ∂Q/∂a for log σ, wherever the clip has left a as it was.
"""

import math
from typing import NamedTuple

from numpy import float32

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, clamp, inner
from surefoot.engines.compiled.action_critics import (
    add_action_slopes,
    backward_through,
    begin_block,
    outputs_in,
    row_of,
    run_critic,
)
from surefoot.engines.compiled.bins import cross_entropy, mean_position
from surefoot.engines.compiled.dense import dense_backward, dense_forward
from surefoot.engines.compiled.heads import INVERSE
from surefoot.engines.compiled.intrinsics import at
from surefoot.engines.compiled.layout import ACTOR_INDEX, NetworkMemory, with_gradient
from surefoot.engines.compiled.loss import LossData, add_terms, clear_sums
from surefoot.engines.compiled.matrix import Matrix, copy, fill_zeros, row_major
from surefoot.engines.compiled.sets import output_row, run_packed, source_row
from surefoot.engines.losses import READS_ACTION_VALUE, READS_OVERSHOOT
from surefoot.maths.distributions import ABSENT

LOW, HIGH = range(2)


class ActionData(NamedTuple):
    """What these terms need besides a `LossData`."""

    bounds: Array  # These two are a `Batch`'s.
    noise: Array
    actions_at: int  # as in the layout


class Block(NamedTuple):
    """The samples that a loss is at."""

    samples: Array  # their rows in the batch
    share: float  # that each has in a mean
    backward: bool  # whether to find gradients at all
    actions: Matrix  # for the critics to read
    slopes: Matrix  # the loss's derivative by those


@inner
def sum_cross_entropies(
    logits: Matrix, slopes: Matrix, targets: Array, samples: Array, weight: float
) -> float:
    """Σ of them. `slopes` gets `weight` times their derivatives."""
    total = 0.0
    for i in range(len(samples)):
        target = targets[samples[i]]
        total += cross_entropy(row_of(logits, i), target, row_of(slopes, i), float32(weight))
    return total


@inner
def fit_critic(
    net: NetworkMemory, data: LossData, sets: Array | None, critic: int, block: Block, means: Array
) -> None:
    """A critic's one term, which is a `CrossEntropy` at the batch's actions."""
    samples, count, size = block.samples, len(block.samples), data.actions.shape[1]
    for i in range(count):
        copy(row_of(block.actions, i), at(data.actions, samples[i] * size), size)
    run_critic(net, sets, critic, data.observations, samples, block.actions)
    logits = outputs_in(net, sets, critic, net.activations)
    slopes = outputs_in(net, sets, critic, net.deltas)
    for k in range(len(data.terms)):
        term = data.terms[k]
        if term.network == critic:
            targets, weight = data.arrays[term.first], block.share * term.weight
            means[k] += block.share * sum_cross_entropies(logits, slopes, targets, samples, weight)
    if not block.backward:
        return
    backward_through(net, sets, critic, count)
    trunk_end = net.networks[ACTOR_INDEX].first
    if trunk_end:
        trunk, first = net.layers[trunk_end - 1], net.layers[net.networks[critic].first]
        for i in range(count):
            own = source_row(first, at(net.deltas, 0), i)
            shared = output_row(trunk, at(net.deltas, 0), i)
            for j in range(trunk.outputs):
                shared[j] += own[j]


@inner
def draw_actions(net: NetworkMemory, acting: ActionData, mu: Matrix, block: Block) -> None:
    """a = clip(μ + σ ε). The derivatives by it start from 0."""
    for h in range(len(net.heads)):
        head = net.heads[h]
        for j in range(head.first, head.last):
            std = 1 / math.sqrt(net.variances[INVERSE, head.log_std_at + j - head.first])
            low, high = acting.bounds[LOW, j], acting.bounds[HIGH, j]
            for i in range(len(block.samples)):
                drawn = row_of(mu, i)[j] + float32(std) * acting.noise[block.samples[i], j]
                row_of(block.actions, i)[j] = clamp(drawn, low, high)
    fill_zeros(block.slopes.data, len(block.samples) * block.slopes.row_step)


@inner
def backward_through_draw(
    net: NetworkMemory, acting: ActionData, d_mu: Matrix, block: Block
) -> None:
    """From the derivatives by the actions, add to those by μ and log σ."""
    for h in range(len(net.heads)):
        head = net.heads[h]
        for j in range(head.first, head.last):
            k, total = head.log_std_at + j - head.first, 0.0
            for i in range(len(block.samples)):
                if acting.bounds[LOW, j] < row_of(block.actions, i)[j] < acting.bounds[HIGH, j]:
                    slope = row_of(block.slopes, i)[j]
                    row_of(d_mu, i)[j] += slope
                    total += slope * acting.noise[block.samples[i], j]
            net.gradient[net.log_std_at + k] += total / math.sqrt(net.variances[INVERSE, k])


@inner
def sum_action_values(
    net: NetworkMemory, data: LossData, sets: Array | None, critic: int, block: Block, weight: float
) -> float:
    """Σ Q at the block's actions. `weight` times its derivative is added to their slopes."""
    count, total = len(block.samples), 0.0
    run_critic(net, sets, critic, data.observations, block.samples, block.actions)
    logits = outputs_in(net, sets, critic, net.activations)
    slopes = outputs_in(net, sets, critic, net.deltas)
    for i in range(count):
        total += mean_position(row_of(logits, i), row_of(slopes, i), float32(weight))
    if block.backward:
        backward_through(with_gradient(net, net.gradient[:0]), sets, critic, count)
        add_action_slopes(net, sets, critic, count, block.slopes)
    return total


@inner
def sum_overshoots(bounds: Array, mu: Matrix, d_mu: Matrix, count: int, weight: float) -> float:
    """Σ (μ - clip(μ))². `weight` times its derivative is added to `d_mu`."""
    total = 0.0
    for i in range(count):
        for j in range(bounds.shape[1]):
            mean = row_of(mu, i)[j]
            if mean != ABSENT:
                beyond = mean - clamp(mean, bounds[LOW, j], bounds[HIGH, j])
                total += beyond * beyond
                row_of(d_mu, i)[j] += 2 * weight * beyond
    return total


@inner
def improve_actor(
    net: NetworkMemory,
    data: LossData,
    sets: Array | None,
    acting: ActionData,
    block: Block,
    means: Array,
) -> None:
    """All the actor's terms."""
    actor, activations = as_int(ACTOR_INDEX), at(net.activations, 0)
    samples, share, count = block.samples, block.share, len(block.samples)
    mu, d_mu = (
        outputs_in(net, sets, actor, net.activations),
        outputs_in(net, sets, actor, net.deltas),
    )
    if sets is None:
        first, last = net.networks[actor].first, net.networks[actor].last
        dense_forward(net.layers, first, last, net.parameters, activations, count)
        add_terms(net, data, actor, net.layers[last - 1], samples, share, block.backward, means)
    else:
        run_packed(net.layers, sets[actor], net.parameters, activations, count, mu.data)
        add_terms(net, data, actor, sets[actor], samples, share, block.backward, means)

    draw_actions(net, acting, mu, block)
    for k in range(len(data.terms)):
        term, weight = data.terms[k], share * data.terms[k].weight
        if term.reads == READS_ACTION_VALUE:
            means[k] += share * sum_action_values(net, data, sets, term.critic, block, weight)
        elif term.reads == READS_OVERSHOOT:
            means[k] += share * sum_overshoots(acting.bounds, mu, d_mu, count, weight)
    if block.backward:
        backward_through_draw(net, acting, d_mu, block)
        backward_through(net, sets, actor, count)


@inner
def action_loss(
    net: NetworkMemory,
    data: LossData,
    sets: Array | None,
    acting: ActionData,
    rows: Array,
    networks: tuple[int, int],
    share: float,
    backward: bool,
    means: Array,
) -> None:
    """`loss_and_gradient` for such a model."""
    clear_sums(net, data, networks, means)
    start, end = net.networks[networks[0]].start, net.networks[networks[1] - 1].end
    fill_zeros(at(net.gradient, start), end - start)
    actions = row_major(at(net.activations, acting.actions_at), data.actions.shape[1])
    slopes = row_major(at(net.deltas, acting.actions_at), data.actions.shape[1])
    trunk_end, done = net.networks[ACTOR_INDEX].first, as_int(0)
    while done < len(rows):
        count = begin_block(net, sets, data.observations, rows[done:])
        block = Block(rows[done : done + count], share, backward, actions, slopes)
        for network in range(networks[0], networks[1]):
            if network == ACTOR_INDEX:
                improve_actor(net, data, sets, acting, block, means)
            else:
                fit_critic(net, data, sets, network, block, means)
        if backward:
            dense_backward(net, as_int(0), trunk_end, at(net.activations, 0), count, done > 0)
        done += count
