"""The forward pass of `Entities`, by the equations in `engines/entities.py`.

The present rows of several samples are packed into a block, so each layer is one matrix product,
and an absent row is never read. `plan` is one network's record in a layout's `sets`.
"""

import math

from numpy import float32

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inlined, inner
from surefoot.engines.compiled.dense import dense_forward
from surefoot.engines.compiled.heads import to_distribution
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.layout import BLOCK, PACKED_ROWS, TableRow
from surefoot.engines.compiled.matrix import copy, fill_zeros
from surefoot.maths.distributions import ABSENT


@inlined
def first_row(plan: TableRow, block: Pointer, sample: int) -> int:
    """Where a sample's rows begin among the packed ones, which is where the last one's end."""
    return int(block[plan.edges_at + sample])


@inlined
def source_row(layer: TableRow, block: Pointer, row: int) -> Pointer:
    """A row of a layer's inputs."""
    return at(block, layer.source_at + row * layer.source_pitch)


@inlined
def output_row(layer: TableRow, block: Pointer, row: int) -> Pointer:
    """A row of a layer's outputs, or of a plan's."""
    return at(block, layer.output_at + row * layer.pitch)


@inlined
def outputs_of_row(plan: TableRow, block: Pointer, outputs: Pointer, row: int) -> Pointer:
    """A packed row's place among its sample's `outputs`."""
    return at(outputs, int(block[plan.places_at + row]) * plan.row_outputs)


@inner
def pack(layers: Array, plan: TableRow, block: Pointer, inputs: Pointer, sample: int) -> bool:
    """Make these inputs the block's next sample. False if it is full."""
    row = first_row(plan, block, sample)
    if sample == BLOCK or row > PACKED_ROWS:
        return False
    context, pool = at(inputs, plan.context_at), layers[plan.pool]
    for i in range(plan.rows):
        if not plan.has_flags or inputs[plan.flags_at + 2 * i + 1] > 0:
            x = source_row(layers[plan.first], block, row)
            copy(x, at(inputs, i * plan.features), plan.features)
            copy(at(x, plan.features), context, plan.context)
            block[plan.places_at + row] = i
            row += 1
    block[plan.edges_at + sample + 1] = row
    copy(at(source_row(pool, block, sample), 2 * plan.width + 1), context, plan.context)
    return True


@inner
def pool_rows(layers: Array, plan: TableRow, block: Pointer, samples: int) -> None:
    """Each sample's mean and maximum of the encoded rows, and log(1 + their number)."""
    encoder, width = layers[plan.pool - 1], plan.width
    for sample in range(samples):
        first, last = first_row(plan, block, sample), first_row(plan, block, sample + 1)
        mean = source_row(layers[plan.pool], block, sample)
        maximum = at(mean, width)
        fill_zeros(mean, 2 * width)
        mean[2 * width] = math.log1p(last - first)
        if last > first:
            copy(maximum, output_row(encoder, block, first), width)
        share = float32(1 / max(last - first, 1))
        for row in range(first, last):
            e = output_row(encoder, block, row)
            for j in range(width):
                mean[j] += share * e[j]
            for j in range(width):
                value, most = e[j], maximum[j]
                maximum[j] = value if value > most else most


@inner
def shift_rows(
    layers: Array, plan: TableRow, block: Pointer, values: Pointer, samples: int
) -> None:
    """e_i + u. `values` is the block, or its tangents."""
    for sample in range(samples):
        shift = output_row(layers[plan.each - 1], values, sample)
        for row in range(first_row(plan, block, sample), first_row(plan, block, sample + 1)):
            e = output_row(layers[plan.pool - 1], values, row)
            x = source_row(layers[plan.each], values, row)
            for j in range(plan.width):
                x[j] = e[j] + shift[j]


@inner
def unpack(
    layers: Array, plan: TableRow, block: Pointer, values: Pointer, sample: int, outputs: Pointer
) -> None:
    """Copy a sample's outputs, or their tangents, but for those of absent rows."""
    by_rows, pooled = plan.rows * plan.row_outputs, layers[plan.each - 1]
    further = plan.outputs - by_rows
    last = at(output_row(pooled, values, sample), pooled.outputs - further)
    copy(at(outputs, by_rows), last, further)
    if by_rows:
        for row in range(first_row(plan, block, sample), first_row(plan, block, sample + 1)):
            own = output_row(layers[plan.last - 1], values, row)
            copy(outputs_of_row(plan, block, outputs, row), own, plan.row_outputs)


@inner
def run_packed(
    layers: Array, plan: TableRow, parameters: Array, block: Pointer, samples: int, outputs: Pointer
) -> None:
    """Run the network on the block's samples. Each gets a row of `outputs`."""
    rows = first_row(plan, block, samples)
    dense_forward(layers, plan.first, plan.pool, parameters, block, rows)
    pool_rows(layers, plan, block, samples)
    dense_forward(layers, plan.pool, plan.each, parameters, block, samples)
    if plan.row_outputs:
        shift_rows(layers, plan, block, block, samples)
        dense_forward(layers, plan.each, plan.last, parameters, block, rows)
    for sample in range(samples):
        own = at(outputs, sample * plan.pitch)
        if plan.row_outputs:
            for j in range(plan.rows * plan.row_outputs):
                own[j] = ABSENT
            for i in range(plan.rows):
                own[i * plan.row_outputs] = plan.first_if_absent
            if first_row(plan, block, sample) == first_row(plan, block, sample + 1):
                own[0] = plan.first_if_empty
        unpack(layers, plan, block, block, sample, own)


@inner
def run_sets(
    layers: Array,
    plan: TableRow,
    parameters: Array,
    block: Pointer,
    inputs: Pointer,
    count: int,
    outputs: Pointer,
) -> None:
    """From any `count` of consecutive samples' inputs to their outputs."""
    done = as_int(0)
    while done < count:
        samples = as_int(0)
        while done + samples < count:
            if not pack(layers, plan, block, at(inputs, (done + samples) * plan.inputs), samples):
                break
            samples += 1
        run_packed(layers, plan, parameters, block, samples, at(outputs, done * plan.pitch))
        done += samples


@concurrent_kernel
def forward_sets(
    layers: Array,
    plans: Array,
    heads: Array,
    parameters: Array,
    activations: Array,
    observations: Array,
    masks: Array,
    outputs: Array,
) -> None:
    """Run the first network of `plans`. `heads` is empty unless it is the actor."""
    block, inputs, count = at(activations, 0), at(observations, 0), len(observations)
    run_sets(layers, plans[0], parameters, block, inputs, count, at(outputs, 0))
    for row in range(count):
        to_distribution(heads, at(outputs, row * outputs.shape[1]), masks, row)
