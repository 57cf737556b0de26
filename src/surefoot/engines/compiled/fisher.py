"""Products with the Fisher matrix, the Hessian of the mean KL(π_old ‖ π) at θ_old.

There the Hessian is mean(Jᵀ M J), with J the Jacobian of the distribution's parameters and M the
KL's Hessian in those. So a product is one forward-mode pass, M, and one backward pass.
"""

import math

from numpy import float64

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inner
from surefoot.engines.compiled import dense, heads
from surefoot.engines.compiled.activations import multiply_by_slope
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.layout import ACTOR_INDEX, BLOCK, DISCARD, NetworkMemory, TableRow
from surefoot.engines.compiled.matrix import copy


@concurrent_kernel
def cache_activations(net: NetworkMemory, observations: Array, masks: Array, cache: Array) -> None:
    """Fill each row of `cache` with one block of the actor's activations, and get `net` ready."""
    log_std = net.parameters[net.log_std_at : net.log_std_at + net.variances.shape[1]]
    heads.prepare_variances(net, log_std)
    first, end = as_int(0), net.networks[ACTOR_INDEX].last
    dense.transpose_weights(net, first, end)
    count, width = observations.shape
    last = net.layers[end - 1]
    for index in range(len(cache)):
        block, rows = at(cache, index * cache.shape[1]), min(BLOCK, count - index * BLOCK)
        copy(block, at(observations, index * BLOCK * width), rows * width)
        dense.dense_forward(net.layers, first, end, net.parameters, block, rows)
        for i in range(rows):
            outputs = at(block, last.output_at + i * last.pitch)
            heads.to_distribution(net.heads, outputs, masks, index * BLOCK + i)


@inner
def tangent_forward(
    net: NetworkMemory, first: int, last: int, direction: Array, block: Pointer, rows: int
) -> None:
    """J v: how each layer's output moves along `direction`. Ẏ = f'(Z) (X Ẇ + ḃ + Ẋ W)."""
    tangents = at(net.deltas, 0)
    for index in range(first, last):
        layer = net.layers[index]
        dy, db = dense.outputs_of(layer, tangents), dense.bias_of(layer, direction)
        dense.apply_weights(layer, dy, db, dense.inputs_of(layer, block), direction, rows)
        if layer.input_gradient != DISCARD:
            dx = dense.inputs_of(layer, tangents)
            dense.apply_weights(layer, dy, dy, dx, net.parameters, rows)
        y = dense.outputs_of(layer, block)
        multiply_by_slope(layer.activation, dy.data, y.data, rows * layer.pitch)


@inner
def apply_metric(
    net: NetworkMemory, layer: TableRow, block: Pointer, rows: int, share: float
) -> None:
    """M: 1 / σ² for a mean, p (1 - p) for a bit, diag(p) - p pᵀ for a choice. Times `share`."""
    for i in range(rows):
        outputs = at(block, layer.output_at + i * layer.pitch)
        tangent = at(net.deltas, layer.output_at + i * layer.pitch)
        for h in range(len(net.heads)):
            head = net.heads[h]
            if head.kind == heads.GAUSSIAN:
                for j in range(head.first, head.last):
                    tangent[j] *= (
                        share * net.variances[heads.INVERSE, head.log_std_at + j - head.first]
                    )
            elif head.kind == heads.BERNOULLI:
                for j in range(head.first, head.last):
                    zero, one = heads.bit_log_probabilities(float64(outputs[j]))
                    tangent[j] *= share * math.exp(zero + one)
            else:
                expected = 0.0
                for j in range(head.first, head.last):
                    expected += math.exp(outputs[j]) * tangent[j]
                for j in range(head.first, head.last):
                    tangent[j] = share * math.exp(outputs[j]) * (tangent[j] - expected)


@concurrent_kernel
def fisher_product(
    net: NetworkMemory, cache: Array, count: int, direction: Array, blocks: tuple[int, int]
) -> None:
    """Put in `net.gradient` what this range of blocks adds to H · `direction`.

    H is the mean over the `count` states in `cache`. Only `net`'s gradient and deltas are written.
    """
    first, last, outputs = as_int(0), net.networks[ACTOR_INDEX].last, net.variances.shape[1]
    for index in range(blocks[0], blocks[1]):
        block, rows = at(cache, index * cache.shape[1]), min(BLOCK, count - index * BLOCK)
        tangent_forward(net, first, last, direction, block, rows)
        apply_metric(net, net.layers[last - 1], block, rows, 1 / count)
        dense.dense_backward(net, first, last, block, rows, index > blocks[0])
    # log σ is the same in every state. Its curvature is 2, and it is orthogonal to the mean.
    for j in range(net.log_std_at, net.log_std_at + outputs):
        net.gradient[j] = 2 * direction[j] if blocks[0] == 0 else 0
