"""The GRU and LSTM cells, one step at a time, with PyTorch's equations and order of gates.

For one sample, `a` is x W_input + b_input and `b` is h W_hidden + b_hidden. A state is h, followed
by an LSTM's c. Each loop writes one vector, which lets LLVM vectorise it.
"""

from typing import Any

from numpy import float32

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inlined, inner
from surefoot.engines.compiled.activations import TANH, activate, tanh
from surefoot.engines.compiled.dense import dense_forward
from surefoot.engines.compiled.heads import to_distribution
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.layout import (
    BLOCK,
    GRU,
    HEAD_LAYER,
    HIDDEN_LAYER,
    INPUT_LAYER,
    NetworkMemory,
    TableRow,
)
from surefoot.engines.compiled.matrix import copy

_HALF, _ONE = float32(0.5), float32(1)


@inlined
def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return _HALF + _HALF * tanh(_HALF * x)


@inner
def sigmoid_of_sum(a: Pointer, b: Pointer, count: int) -> None:
    """a ← sigmoid(a + b)."""
    for j in range(count):
        a[j] = sigmoid(a[j] + b[j])


@inner
def cell_forward(cell: TableRow, a: Pointer, b: Pointer, state: Pointer, new: Pointer) -> None:
    """Write the `new` state, and leave the gates in `a`. `cell` is its hidden layer."""
    size = cell.inputs
    sigmoid_of_sum(a, b, 2 * size)
    if cell.cell == GRU:
        r, z, n, b_n = a, at(a, size), at(a, 2 * size), at(b, 2 * size)
        for j in range(size):
            n[j] += r[j] * b_n[j]
        activate(as_int(TANH), n, size)
        for j in range(size):
            new[j] = n[j] + z[j] * (state[j] - n[j])
    else:
        i, f, g, o = a, at(a, size), at(a, 2 * size), at(a, 3 * size)
        c, new_c, b_g = at(state, size), at(new, size), at(b, 2 * size)
        for j in range(size):
            g[j] += b_g[j]
        activate(as_int(TANH), g, size)
        sigmoid_of_sum(o, at(b, 3 * size), size)
        for j in range(size):
            new_c[j] = f[j] * c[j] + i[j] * g[j]
        for j in range(size):
            new[j] = o[j] * tanh(new_c[j])


@inner
def gru_backward(size: int, a: Pointer, b: Pointer, h: Pointer, dh: Pointer) -> None:
    """From dh of the new state: replace `a` and `b` by their derivatives, and dh by z · dh.

    What reaches the old h through `b` is left for the caller to add.
    """
    r, z, n = a, at(a, size), at(a, 2 * size)
    dr, dz, b_n = b, at(b, size), at(b, 2 * size)
    for j in range(size):
        dz[j] = dh[j] * (h[j] - n[j]) * z[j] * (_ONE - z[j])
    for j in range(size):
        n[j] = dh[j] * (_ONE - z[j]) * (_ONE - n[j] * n[j])
    dn = n
    for j in range(size):
        dr[j] = dn[j] * b_n[j] * r[j] * (_ONE - r[j])
    for j in range(size):
        b_n[j] = dn[j] * r[j]
    for j in range(size):
        dh[j] *= z[j]
    copy(a, b, 2 * size)


@inner
def lstm_backward(
    size: int, a: Pointer, b: Pointer, state: Pointer, new: Pointer, d_state: Pointer
) -> None:
    """The same for an LSTM, whose old h matters only through `b`. dc becomes that of the old c."""
    i, f, g, o = a, at(a, size), at(a, 2 * size), at(a, 3 * size)
    di, df, dg, do = b, at(b, size), at(b, 2 * size), at(b, 3 * size)
    c, dh, dc = at(state, size), d_state, at(d_state, size)
    squashed = do  # tanh of the new c, until `do` takes its place
    copy(squashed, at(new, size), size)
    activate(as_int(TANH), squashed, size)
    for j in range(size):
        dc[j] += dh[j] * o[j] * (_ONE - squashed[j] * squashed[j])
    for j in range(size):
        do[j] *= dh[j] * o[j] * (_ONE - o[j])
    for j in range(size):
        di[j] = dc[j] * g[j] * i[j] * (_ONE - i[j])
    for j in range(size):
        df[j] = dc[j] * c[j] * f[j] * (_ONE - f[j])
    for j in range(size):
        dg[j] = dc[j] * i[j] * (_ONE - g[j] * g[j])
    for j in range(size):
        dc[j] *= f[j]
    for j in range(size):
        dh[j] = 0
    copy(a, b, 4 * size)


@inlined
def load_state(layers: Array, block: Pointer, row: int, state: Pointer) -> None:
    """Give a row of the block its state, if these layers begin with a cell."""
    if layers[INPUT_LAYER].cell:
        cell = layers[HIDDEN_LAYER]
        copy(at(block, cell.source_at + row * cell.source_pitch), state, cell.state_size)


@inlined
def store_state(layers: Array, block: Pointer, row: int, state: Pointer) -> None:
    """Take the state that `step_forward` left for that row."""
    if layers[INPUT_LAYER].cell:
        cell = layers[HIDDEN_LAYER]
        copy(state, at(block, cell.next_state_at + row * cell.source_pitch), cell.state_size)


@inner
def step_forward(layers: Array, parameters: Array, block: Pointer, rows: int) -> None:
    """Run all these layers, with one step of the cell if they begin with one."""
    first = as_int(0)
    if layers[INPUT_LAYER].cell:
        inputs, cell, head = layers[INPUT_LAYER], layers[HIDDEN_LAYER], layers[HEAD_LAYER]
        first = as_int(HEAD_LAYER)
        dense_forward(layers, as_int(0), first, parameters, block, rows)
        for row in range(rows):
            a = at(block, inputs.output_at + row * cell.pitch)
            b = at(block, cell.output_at + row * cell.pitch)
            state = at(block, cell.source_at + row * cell.source_pitch)
            new = at(block, cell.next_state_at + row * cell.source_pitch)
            cell_forward(cell, a, b, state, new)
            copy(at(block, head.source_at + row * head.source_pitch), new, cell.inputs)
    dense_forward(layers, first, len(layers), parameters, block, rows)


@concurrent_kernel
def unroll(
    net: NetworkMemory,
    activations: Array,
    observations: Array,
    masks: Array,
    part: tuple[int, int],
    order: Array,
    times: Array,
    states: Array,
    outputs: Array,
) -> None:
    """Run the actor or the critic through sequences, side by side.

    `times` has each row's step within its sequence, and `order` the rows by that. `states` has the
    states before the rows of time 0, and gets those after every row.
    """
    layers, block = net.layers[part[0] : part[1]], at(activations, 0)
    last, width, size = layers[len(layers) - 1], observations.shape[1], states.shape[1]
    done = 0
    while done < len(order):
        time, rows = times[order[done]], as_int(0)
        while rows < BLOCK and done + rows < len(order) and times[order[done + rows]] == time:
            row = order[done + rows]
            copy(at(block, rows * width), at(observations, row * width), width)
            load_state(layers, block, rows, at(states, (row - 1 if time else row) * size))
            rows += 1
        step_forward(layers, net.parameters, block, rows)
        for i in range(rows):
            row, output = order[done + i], at(block, last.output_at + i * last.pitch)
            store_state(layers, block, i, at(states, row * size))
            if part[0] < net.critic_first:
                to_distribution(net.heads, output, masks, row)
            copy(at(outputs, row * last.outputs), output, last.outputs)
        done += rows
