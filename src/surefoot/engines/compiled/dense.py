"""Dense layers on one block of samples: Y = f(X W + b), and its derivatives.

`block` points at a block's activations. Each function runs the layers [first, last).
"""

from numpy import bool_

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, inlined, inner
from surefoot.engines.compiled.activations import (
    activate,
    backward_through_norm,
    multiply_by_slope,
    normalise,
)
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.layout import ADD, DISCARD, NetworkMemory, TableRow
from surefoot.engines.compiled.matrix import (
    Matrix,
    copy,
    narrow_product,
    product,
    repeated,
    row_major,
    store_transposed,
    transposed,
)


@inner
def inputs_of(layer: TableRow, block: Pointer) -> Matrix:
    """X, or its derivative if `block` points at the deltas."""
    return row_major(at(block, layer.source_at), layer.source_pitch)


@inner
def outputs_of(layer: TableRow, block: Pointer) -> Matrix:
    """Y, or its derivative if `block` points at the deltas."""
    return row_major(at(block, layer.output_at), layer.pitch)


@inner
def weights_of(layer: TableRow, parameters: Array) -> Matrix:
    """W, or a narrow layer's Wᵀ, in any buffer that is laid out as the parameters."""
    pitch = layer.source_pitch if layer.narrow else layer.pitch
    return row_major(at(parameters, layer.weights_at), pitch)


@inlined
def transposed_weights_of(layer: TableRow, net: NetworkMemory) -> Matrix:
    """Wᵀ, once `transpose_weights` has run."""
    if layer.narrow:
        return weights_of(layer, net.parameters)
    return row_major(at(net.transposed, layer.transposed_at), layer.source_pitch)


@inner
def bias_of(layer: TableRow, parameters: Array) -> Matrix:
    """b in every row."""
    return repeated(at(parameters, layer.bias_at))


@inlined
def apply_weights(
    layer: TableRow, y: Matrix, start: Matrix, x: Matrix, parameters: Array, rows: int
) -> None:
    """Y = start + X W."""
    w = weights_of(layer, parameters)
    if layer.narrow:
        narrow_product(y, start, x, w, rows, layer.outputs, layer.source_columns)
    else:
        product(y, start, x, w, rows, layer.columns, layer.inputs)


@inner
def gather_observations(block: Pointer, observations: Array, rows: Array) -> None:
    """Copy the chosen rows into the block's first slot."""
    width = observations.shape[1]
    for i in range(len(rows)):
        copy(at(block, i * width), at(observations, rows[i] * width), width)


@inner
def dense_forward(
    layers: Array, first: int, last: int, parameters: Array, block: Pointer, rows: int
) -> None:
    """Y = f(X W + b). The bits of a row do not depend on the other rows, nor on their number."""
    for index in range(first, last):
        layer = layers[index]
        x, y = inputs_of(layer, block), outputs_of(layer, block)
        apply_weights(layer, y, bias_of(layer, parameters), x, parameters, rows)
        activate(layer.activation, y.data, rows * layer.pitch)
        for i in range(rows if layer.normalised else 0):
            h = at(y.data, i * layer.pitch)
            block[layer.norms_at + i] = normalise(h, layer.outputs, layer.columns)


@inner
def transpose_weights(net: NetworkMemory, first: int, last: int) -> None:
    """Store Wᵀ, which `dense_backward` reads row by row."""
    for index in range(first, last):
        layer = net.layers[index]
        if layer.input_gradient != DISCARD and not layer.narrow:
            wt, w = transposed_weights_of(layer, net), weights_of(layer, net.parameters)
            store_transposed(wt, w, layer.inputs, layer.outputs)


@inner
def dense_backward(
    net: NetworkMemory, first: int, last: int, block: Pointer, rows: int, accumulate: bool | bool_
) -> None:
    """From dY: dZ = f'(Z) dY, then dW = Xᵀ dZ, db = 1ᵀ dZ and dX = dZ Wᵀ.

    dW and db replace the gradient, or with `accumulate` are added to it. If `net.gradient` is
    empty, they are left out.
    """
    deltas, zeros = at(net.deltas, 0), repeated(at(net.zeros, 0))
    ones = Matrix(at(net.one, 0), as_int(0), as_int(0))
    for index in range(last - 1, first - 1, -1):
        layer = net.layers[index]
        dz = outputs_of(layer, deltas)
        y = outputs_of(layer, block)
        for i in range(rows if layer.normalised else 0):
            dy_row, y_row = at(dz.data, i * layer.pitch), at(y.data, i * layer.pitch)
            factor = block[layer.norms_at + i]
            backward_through_norm(dy_row, y_row, factor, layer.outputs, layer.columns)
        multiply_by_slope(layer.activation, dz.data, y.data, rows * layer.pitch)

        if len(net.gradient):
            dw, db = weights_of(layer, net.gradient), bias_of(layer, net.gradient)
            x, so_far = inputs_of(layer, block), dw if accumulate else zeros
            if layer.narrow:
                product(dw, so_far, transposed(dz), x, layer.outputs, layer.source_columns, rows)
            else:
                product(dw, so_far, transposed(x), dz, layer.inputs, layer.columns, rows)
            product(db, db if accumulate else zeros, ones, dz, as_int(1), layer.columns, rows)

        if layer.input_gradient != DISCARD:
            dx, wt = inputs_of(layer, deltas), transposed_weights_of(layer, net)
            start = dx if layer.input_gradient == ADD else zeros
            product(dx, start, dz, wt, rows, layer.source_columns, layer.outputs)
