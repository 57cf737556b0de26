"""The GRU and LSTM cells, one step at a time, with PyTorch's equations and order of gates.

For one sample, `a` is x W_input + b_input and `b` is h W_hidden + b_hidden. A state is h, followed
by an LSTM's c. Each loop writes one vector, which lets LLVM vectorise it.
"""

from typing import Any

from numpy import float32

from surefoot.core.jit import as_int, inlined, inner
from surefoot.engines.compiled.activations import TANH, activate, tanh
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.layout import GRU, TableRow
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
