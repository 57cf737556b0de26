"""The loss of `Entities` with its gradient, and Fisher products. `sets.py` has the forward pass.

A maximum's derivative is that of the first row which attains it.
"""

from numpy import bool_, float32

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inner
from surefoot.engines.compiled import heads
from surefoot.engines.compiled.dense import dense_backward, transpose_weights
from surefoot.engines.compiled.fisher import apply_metric, tangent_forward
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.layout import ACTOR_INDEX, NetworkMemory, TableRow
from surefoot.engines.compiled.loss import LossData, add_terms, clear_sums
from surefoot.engines.compiled.matrix import copy, fill_zeros
from surefoot.engines.compiled.sets import (
    first_row,
    output_row,
    outputs_of_row,
    pack,
    run_packed,
    shift_rows,
    source_row,
    unpack,
)

_ZERO = float32(0)


@inner
def pack_block(net: NetworkMemory, plan: TableRow, observations: Array, order: Array) -> int:
    """Pack as many samples of `order` as fit in a block. Returns how many."""
    block, samples = at(net.activations, 0), as_int(0)
    while samples < len(order):
        inputs = at(observations, order[samples] * plan.inputs)
        if not pack(net.layers, plan, block, inputs, samples):
            break
        samples += 1
    return samples


@inner
def run_block(net: NetworkMemory, plan: TableRow, observations: Array, order: Array) -> int:
    """The same, and run the network on them."""
    block, samples = at(net.activations, 0), pack_block(net, plan, observations, order)
    run_packed(net.layers, plan, net.parameters, block, samples, at(block, plan.output_at))
    return samples


@inner
def backward_through_each(net: NetworkMemory, plan: TableRow, samples: int) -> None:
    """From the deltas of the outputs to those of the pool's last layer, and of each e_i + u."""
    layers, block, deltas = net.layers, at(net.activations, 0), at(net.deltas, 0)
    pooled, by_rows = layers[plan.each - 1], plan.rows * plan.row_outputs
    further, rows = plan.outputs - by_rows, first_row(plan, block, samples)
    for sample in range(samples):
        d_outputs, d_pooled = output_row(plan, deltas, sample), output_row(pooled, deltas, sample)
        fill_zeros(d_pooled, pooled.pitch)
        copy(at(d_pooled, pooled.outputs - further), at(d_outputs, by_rows), further)
    if not (by_rows and rows):
        return
    for sample in range(samples):
        for row in range(first_row(plan, block, sample), first_row(plan, block, sample + 1)):
            own = outputs_of_row(plan, block, output_row(plan, deltas, sample), row)
            copy(output_row(layers[plan.last - 1], deltas, row), own, plan.row_outputs)
    dense_backward(net, plan.each, plan.last, block, rows, bool_(True))
    for sample in range(samples):
        d_shift = output_row(pooled, deltas, sample)
        for row in range(first_row(plan, block, sample), first_row(plan, block, sample + 1)):
            dx = source_row(layers[plan.each], deltas, row)
            for j in range(plan.width):
                d_shift[j] += dx[j]


@inner
def backward_through_pool(net: NetworkMemory, plan: TableRow, samples: int) -> None:
    """The deltas of each e_i: from the mean, from the maximum, and from any e_i + u."""
    layers, block, deltas = net.layers, at(net.activations, 0), at(net.deltas, 0)
    encoder, pool, width = layers[plan.pool - 1], layers[plan.pool], plan.width
    for sample in range(samples):
        first, last = first_row(plan, block, sample), first_row(plan, block, sample + 1)
        maximum, d_mean = (
            at(source_row(pool, block, sample), width),
            source_row(pool, deltas, sample),
        )
        d_maximum, share = at(d_mean, width), float32(1 / max(last - first, 1))
        for row in range(first, last):
            e, de = output_row(encoder, block, row), output_row(encoder, deltas, row)
            dx = (
                source_row(layers[plan.each], deltas, row) if plan.row_outputs else at(net.zeros, 0)
            )
            for j in range(width):
                de[j] = dx[j] + share * d_mean[j]
            for j in range(width):
                left = d_maximum[j]
                taken = left if e[j] == maximum[j] else _ZERO
                de[j] += taken
                d_maximum[j] = left - taken


@inner
def backward_through_block(net: NetworkMemory, plan: TableRow, samples: int) -> None:
    """Add to the gradient, from the deltas of the block's outputs."""
    block = at(net.activations, 0)
    backward_through_each(net, plan, samples)
    dense_backward(net, plan.pool, plan.each, block, samples, bool_(True))
    backward_through_pool(net, plan, samples)
    rows = first_row(plan, block, samples)
    if rows > 0:
        dense_backward(net, plan.first, plan.pool, block, rows, bool_(True))


@inner
def set_loss(
    net: NetworkMemory,
    data: LossData,
    plans: Array,
    rows: Array,
    networks: tuple[int, int],
    share: float,
    backward: bool,
    means: Array,
) -> None:
    """`loss_and_gradient` for a model of sets."""
    clear_sums(net, data, networks, means)
    for network in range(networks[0], networks[1]):
        plan, own, done = plans[network], net.networks[network], as_int(0)
        fill_zeros(at(net.gradient, own.start), own.end - own.start)
        while done < len(rows):
            samples = run_block(net, plan, data.observations, rows[done:])
            add_terms(net, data, network, plan, rows[done : done + samples], share, backward, means)
            if backward:
                backward_through_block(net, plan, samples)
            done += samples


@inner
def tangent_of_pool(
    layers: Array, plan: TableRow, block: Pointer, tangents: Pointer, samples: int
) -> None:
    """How the mean and the maximum move with the encoded rows. The rest of the pool does not."""
    encoder, pool, width = layers[plan.pool - 1], layers[plan.pool], plan.width
    for sample in range(samples):
        first, last = first_row(plan, block, sample), first_row(plan, block, sample + 1)
        maximum = at(source_row(pool, block, sample), width)
        t_mean, share = source_row(pool, tangents, sample), float32(1 / max(last - first, 1))
        t_maximum = at(t_mean, width)
        fill_zeros(t_mean, pool.source_pitch)
        for row in range(last - 1, first - 1, -1):
            e, te = output_row(encoder, block, row), output_row(encoder, tangents, row)
            for j in range(width):
                t_mean[j] += share * te[j]
            for j in range(width):
                own, so_far = te[j], t_maximum[j]
                t_maximum[j] = own if e[j] == maximum[j] else so_far


@inner
def tangent_of_block(net: NetworkMemory, plan: TableRow, direction: Array, samples: int) -> None:
    """J v: how the block's outputs move along `direction`."""
    layers, block, tangents = net.layers, at(net.activations, 0), at(net.deltas, 0)
    rows = first_row(plan, block, samples)
    tangent_forward(net, plan.first, plan.pool, direction, block, rows)
    tangent_of_pool(layers, plan, block, tangents, samples)
    tangent_forward(net, plan.pool, plan.each, direction, block, samples)
    if plan.row_outputs:
        shift_rows(layers, plan, block, tangents, samples)
        tangent_forward(net, plan.each, plan.last, direction, block, rows)
    fill_zeros(at(tangents, plan.output_at), samples * plan.pitch)
    for sample in range(samples):
        unpack(layers, plan, block, tangents, sample, output_row(plan, tangents, sample))


@concurrent_kernel
def prepare_set_fisher(net: NetworkMemory) -> None:
    """Get `net` ready for `set_fisher_product`."""
    log_std = net.parameters[net.log_std_at : net.log_std_at + net.variances.shape[1]]
    heads.prepare_variances(net, log_std)
    transpose_weights(net, as_int(0), net.networks[ACTOR_INDEX].last)


@concurrent_kernel
def set_fisher_product(
    net: NetworkMemory,
    plans: Array,
    observations: Array,
    masks: Array,
    direction: Array,
    order: Array,
) -> None:
    """Put in `net.gradient` what the samples in `order` add to H · `direction`.

    Each product runs the actor again, since the activations of all rows would take much memory.
    """
    plan, block, share = plans[ACTOR_INDEX], at(net.activations, 0), 1 / len(observations)
    fill_zeros(at(net.gradient, 0), net.networks[ACTOR_INDEX].end)
    done = uses_of_log_std = as_int(0)
    while done < len(order):
        samples = run_block(net, plan, observations, order[done:])
        for sample in range(samples):
            outputs = output_row(plan, block, sample)
            heads.to_distribution(net.heads, outputs, masks, order[done + sample])
        tangent_of_block(net, plan, direction, samples)
        apply_metric(net, plan, block, samples, share)
        backward_through_block(net, plan, samples)
        uses_of_log_std += first_row(plan, block, samples) if plan.row_outputs else samples
        done += samples
    for j in range(net.log_std_at, net.log_std_at + net.variances.shape[1]):
        net.gradient[j] = 2 * share * uses_of_log_std * direction[j]
