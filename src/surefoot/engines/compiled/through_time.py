"""The loss of recurrent networks, and its gradient by backpropagation through time.

A group of whole sequences is packed by time: all first steps, then all second steps, and so on.
So there is no padding, each time step is one matrix product, and so is each weight's gradient.
"""

from typing import NamedTuple

import numpy as np
from numpy import bool_, float32

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, inlined, inner
from surefoot.engines.compiled import dense
from surefoot.engines.compiled.cells import cell_forward, gru_backward, lstm_backward
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.layout import (
    ACTOR_INDEX,
    ADD,
    BLOCK,
    GRU,
    HEAD_LAYER,
    HIDDEN_LAYER,
    NetworkMemory,
    TableRow,
    aligned_zeros,
)
from surefoot.engines.compiled.loss import LossData, add_terms, clear_sums, run_trunk
from surefoot.engines.compiled.matrix import (
    Matrix,
    copy,
    fill_zeros,
    product,
    repeated,
    row_major,
    transposed,
)

# A group has at most this many steps, unless one sequence is longer. That bounds the memory.
GROUP_STEPS = 512

# A derivative that has faded below this becomes 0, before it makes denormals.
_FADED = float32(1e-20)


class Trace(NamedTuple):
    """What the backward pass needs of a group's steps. Each array has a row for each, packed."""

    rows: Array  # in the batch
    previous: Array  # the packed place of the step before, or -1
    time_ends: Array  # for each time: one past its last step
    inputs: Array
    a: Array  # as in cells.py
    b: Array
    states: Array  # before the step
    new_states: Array
    d_states: Array  # the loss's derivative by the new state


class SequenceData(NamedTuple):
    """A batch's sequences, and one thread's working memory."""

    starts: Array
    states: Array  # (networks, N, the largest state)
    trace: Trace


def allocate_trace(layers: Array, longest: int) -> Trace:
    """Working memory for any cell of a model, and sequences of up to `longest` steps."""
    steps, cells = max(longest, GROUP_STEPS), layers[layers["cell"] != 0]
    inputs, states = cells[0::2]["source_pitch"].max(), cells[1::2]["source_pitch"].max()
    gates = cells["pitch"].max()
    indices = [np.zeros(steps, np.intp) for _ in range(3)]
    widths = [inputs, gates, gates, states, states, states]
    return Trace(*indices, *(aligned_zeros(steps * n).reshape(steps, n) for n in widths))


@inlined
def row_of(array: Array, row: int) -> Pointer:
    """Where a row of a matrix begins."""
    return at(array, row * array.shape[1])


@inlined
def rows_from(array: Array, row: int) -> Matrix:
    """A matrix from this row on."""
    return row_major(row_of(array, row), array.shape[1])


@inner
def group_end(starts: Array, rows: Array, first: int, room: int) -> int:
    """One past the last of the whole sequences from `rows[first]` on that fit."""
    end = min(first + room, len(rows))
    while first + 1 < end < len(rows) and not starts[rows[end]]:
        end -= 1
    return end


@inner
def pack(trace: Trace, starts: Array, rows: Array) -> int:
    """Sort a group's rows by their time within their sequence. Returns the longest's length."""
    ends, time, longest = trace.time_ends, 0, 0
    for i in range(len(rows)):
        time = 0 if starts[rows[i]] or i == 0 else time + 1
        if time == longest:
            ends[time], longest = 0, longest + 1
        ends[time] += 1
    total = 0
    for time in range(longest):  # from each time's count to where it begins
        ends[time], total = total, total + ends[time]
    place = time = -1
    for i in range(len(rows)):
        time = 0 if starts[rows[i]] or i == 0 else time + 1
        trace.previous[ends[time]] = place if time else -1
        place = ends[time]
        trace.rows[place], ends[time] = rows[i], place + 1
    return longest


@inner
def forward_through_time(
    net: NetworkMemory, first: int, observations: Array, states: Array, trace: Trace, longest: int
) -> None:
    """Fill the trace. `first` is the cell's input layer."""
    inputs, cell = net.layers[first], net.layers[first + HIDDEN_LAYER]
    count, parameters, start = trace.time_ends[longest - 1], net.parameters, as_int(0)
    for step in range(count):
        if step % BLOCK == 0:
            run_trunk(net, observations, trace.rows[step : min(step + BLOCK, count)])
        features = at(net.activations, inputs.source_at + step % BLOCK * inputs.source_pitch)
        copy(row_of(trace.inputs, step), features, inputs.inputs)
    x, a = rows_from(trace.inputs, start), rows_from(trace.a, start)
    dense.apply_weights(inputs, a, dense.bias_of(inputs, parameters), x, parameters, count)

    for time in range(longest):
        end = trace.time_ends[time]
        for step in range(start, end):
            stored = row_of(states, trace.rows[step])
            state = row_of(trace.new_states, trace.previous[step]) if time else stored
            copy(row_of(trace.states, step), state, cell.state_size)
        h, b = rows_from(trace.states, start), rows_from(trace.b, start)
        dense.apply_weights(cell, b, dense.bias_of(cell, parameters), h, parameters, end - start)
        for step in range(start, end):
            before, new = row_of(trace.states, step), row_of(trace.new_states, step)
            cell_forward(cell, row_of(trace.a, step), row_of(trace.b, step), before, new)
        start = end


@inner
def backward_through_time(net: NetworkMemory, cell: TableRow, trace: Trace, longest: int) -> None:
    """From what each step's own loss adds to `d_states`, to the derivatives by all `a` and `b`."""
    wt, size = dense.transposed_weights_of(cell, net), cell.inputs
    for time in range(longest - 1, -1, -1):
        start, end = trace.time_ends[time - 1] if time else 0, trace.time_ends[time]
        for step in range(start, end):
            a, b, d = row_of(trace.a, step), row_of(trace.b, step), row_of(trace.d_states, step)
            state = row_of(trace.states, step)
            if cell.cell == GRU:
                gru_backward(size, a, b, state, d)
            else:
                lstm_backward(size, a, b, state, row_of(trace.new_states, step), d)
        if time:
            # dh += db Wᵀ. Past h's columns Wᵀ is zero, so an LSTM's dc stays as it is.
            dh, db = rows_from(trace.d_states, start), rows_from(trace.b, start)
            product(dh, dh, db, wt, end - start, cell.source_columns, cell.outputs)
            for step in range(start, end):
                d, earlier = row_of(trace.d_states, step), trace.previous[step]
                d_earlier = row_of(trace.d_states, earlier)
                for j in range(cell.state_size):
                    d_earlier[j] += float32(0) if abs(d[j]) < _FADED else d[j]


@inner
def add_gradient(
    net: NetworkMemory, layer: TableRow, x: Array, dz: Array, count: int, accumulate: bool
) -> None:
    """dW = Xᵀ dZ and db = 1ᵀ dZ, over `count` steps."""
    zeros, ones = repeated(at(net.zeros, 0)), Matrix(at(net.one, 0), as_int(0), as_int(0))
    dw, db = dense.weights_of(layer, net.gradient), dense.bias_of(layer, net.gradient)
    for start in range(as_int(0), count, 2 * BLOCK):  # so that both stay in the cache
        rows, added = min(2 * BLOCK, count - start), accumulate or start > 0
        xt, deltas = transposed(rows_from(x, start)), rows_from(dz, start)
        product(dw, dw if added else zeros, xt, deltas, layer.inputs, layer.columns, rows)
        product(db, db if added else zeros, ones, deltas, as_int(1), layer.columns, rows)


@inner
def backward_through_trunk(
    net: NetworkMemory, layer: TableRow, observations: Array, trace: Trace, count: int
) -> None:
    """Add to the trunk's gradient what reaches it through a cell's input `layer`: dX = da Wᵀ."""
    dx, wt = dense.inputs_of(layer, at(net.deltas, 0)), dense.transposed_weights_of(layer, net)
    block, trunk_end = at(net.activations, 0), net.networks[ACTOR_INDEX].first
    for start in range(as_int(0), count, BLOCK):
        some = trace.rows[start : min(start + BLOCK, count)]
        run_trunk(net, observations, some)  # Its activations were not kept.
        product(
            dx, dx, rows_from(trace.a, start), wt, len(some), layer.source_columns, layer.outputs
        )
        dense.dense_backward(net, as_int(0), trunk_end, block, len(some), bool_(True))


@inner
def add_group(
    net: NetworkMemory,
    data: LossData,
    sequences: SequenceData,
    network: int,
    longest: int,
    share: float,
    passes: tuple[bool, bool],
    means: Array,
) -> None:
    """Add one network's terms over the packed group.

    `passes` says whether to find the gradient, and whether to add it to an earlier group's.
    """
    (backward, accumulate), trace, block = passes, sequences.trace, at(net.activations, 0)
    first, last = net.networks[network].first, net.networks[network].last
    count, has_cell = trace.time_ends[longest - 1], net.layers[first].cell != 0
    head_first = first + HEAD_LAYER if has_cell else first
    head, trunk_end = net.layers[head_first], net.networks[ACTOR_INDEX].first
    if has_cell:
        states = sequences.states[network]
        forward_through_time(net, first, data.observations, states, trace, longest)
    for start in range(as_int(0), count, BLOCK):
        some = trace.rows[start : min(start + BLOCK, count)]
        if has_cell:
            for i in range(len(some)):
                h = at(block, head.source_at + i * head.source_pitch)
                copy(h, row_of(trace.new_states, start + i), head.inputs)
        else:
            run_trunk(net, data.observations, some)
        dense.dense_forward(net.layers, head_first, last, net.parameters, block, len(some))
        add_terms(net, data, network, net.layers[last - 1], some, share, backward, means)
        if not backward:
            continue
        dense.dense_backward(net, head_first, last, block, len(some), accumulate or start > 0)
        if has_cell:
            for i in range(len(some)):
                d = row_of(trace.d_states, start + i)
                fill_zeros(d, trace.d_states.shape[1])
                copy(d, at(net.deltas, head.source_at + i * head.source_pitch), head.inputs)
        else:
            dense.dense_backward(net, as_int(0), trunk_end, block, len(some), bool_(True))
    if backward and has_cell:
        inputs, cell = net.layers[first], net.layers[first + HIDDEN_LAYER]
        backward_through_time(net, cell, trace, longest)
        add_gradient(net, inputs, trace.inputs, trace.a, count, accumulate)
        add_gradient(net, cell, trace.states, trace.b, count, accumulate)
        if inputs.input_gradient == ADD:
            backward_through_trunk(net, inputs, data.observations, trace, count)


@inner
def sequence_loss(
    net: NetworkMemory,
    data: LossData,
    sequences: SequenceData,
    rows: Array,
    networks: tuple[int, int],
    share: float,
    backward: bool,
    means: Array,
) -> None:
    """`loss_and_gradient` for a model with cells, and rows that are whole sequences."""
    clear_sums(net, data, networks, means)
    trunk_size = net.layers[net.networks[ACTOR_INDEX].first].weights_at
    fill_zeros(at(net.gradient, 0), trunk_size)  # Each network adds to it.
    done = as_int(0)
    while done < len(rows):
        end = group_end(sequences.starts, rows, done, len(sequences.trace.rows))
        longest = pack(sequences.trace, sequences.starts, rows[done:end])
        for network in range(networks[0], networks[1]):
            add_group(net, data, sequences, network, longest, share, (backward, done > 0), means)
        done = end
