"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam in the eigenbasis of each layer's gradients.

G is a layer's gradient as it is stored, so its left side is the inputs' unless the layer is narrow.
Both of Adam's moments are kept in the rotated coordinates.
"""

import math
from typing import NamedTuple

from numpy import float32

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, inner
from surefoot.engines.compiled.adam import AdamMoments, StepSettings, adam_step, flushed
from surefoot.engines.compiled.intrinsics import Pointer, at, dot
from surefoot.engines.compiled.layout import NetworkMemory, TableRow
from surefoot.engines.compiled.matrix import (
    Matrix,
    copy,
    fill_zeros,
    product,
    repeated,
    row_major,
    store_transposed,
    transposed,
)
from surefoot.engines.optimizers import SOAP_DECAY, SOAP_REFRESH_STEPS, SOAP_SHIFT

# Products with a smaller entry of Q could be denormal.
_NEGLIGIBLE_COSINE = float32(1e-10)


class SoapMemory(NamedTuple):
    """SOAP's state besides Adam's moments, and its working memory."""

    sides: Array  # (layers, 2) records: each layer's left and right. Size 0 means plain Adam.
    matrices: Array  # of each side: its statistic, Q and Qᵀ
    scratch: Array  # This and the next are one thread's own: two rows, and one of zeros.
    order: Array


class Side(NamedTuple):
    """The square matrices of one side of a layer."""

    size: int
    columns: int  # `size`, rounded up to whole vectors
    statistic: Matrix  # the running mean of G Gᵀ on the left, and of Gᵀ G on the right
    q: Matrix  # Its columns are the statistic's eigenvectors.
    qt: Matrix


class Scratch(NamedTuple):
    """One thread's working memory. Each pointer has room for any of the matrices."""

    first: Pointer
    second: Pointer
    zeros: Matrix
    order: Array


@inner
def side_of(soap: SoapMemory, side: TableRow) -> Side:
    """The matrices that a record describes."""
    start, area = at(soap.matrices, side.at), side.size * side.pitch
    statistic = row_major(start, side.pitch)
    q, qt = row_major(at(start, area), side.pitch), row_major(at(start, 2 * area), side.pitch)
    return Side(side.size, side.columns, statistic, q, qt)


@inner
def transform(a: Matrix, x: Pointer, b: Matrix, left: Side, right: Side, scratch: Scratch) -> None:
    """X ← A X B, where X is laid out as G."""
    whole, half = row_major(x, b.row_step), row_major(scratch.first, b.row_step)
    product(half, scratch.zeros, a, whole, left.size, right.columns, left.size)
    product(whole, scratch.zeros, half, b, left.size, right.columns, right.size)


@inner
def rotate(x: Pointer, left: Side, right: Side, scratch: Scratch) -> None:
    """X ← Q_Lᵀ X Q_R."""
    transform(left.qt, x, right.q, left, right, scratch)


@inner
def rotate_back(x: Pointer, left: Side, right: Side, scratch: Scratch) -> None:
    """X ← Q_L X Q_Rᵀ."""
    transform(left.q, x, right.qt, left, right, scratch)


@inner
def scale_by(values: Pointer, count: int, factor: float) -> None:
    """Multiply `count` floats."""
    for i in range(count):
        values[i] = flushed(float32(factor) * values[i])


@inner
def add_to_statistic(side: Side, g: Matrix, rows: int) -> None:
    """statistic ← decay · statistic + Gᵀ G."""
    scale_by(side.statistic.data, side.size * side.statistic.row_step, SOAP_DECAY)
    product(side.statistic, side.statistic, transposed(g), g, side.size, side.columns, rows)


@inner
def update_statistics(gradient: Pointer, left: Side, right: Side, scratch: Scratch) -> None:
    """Add a gradient to the running means of G Gᵀ and Gᵀ G."""
    count = left.size * right.q.row_step
    g, gt = row_major(scratch.first, right.q.row_step), row_major(scratch.second, left.q.row_step)
    copy(g.data, gradient, count)
    scale_by(g.data, count, math.sqrt(1 - SOAP_DECAY))
    fill_zeros(gt.data, right.size * gt.row_step)
    store_transposed(gt, g, left.size, right.size)
    add_to_statistic(right, g, left.size)
    add_to_statistic(left, gt, right.size)


@inner
def orthonormalise(rows: Matrix, size: int, columns: int, overlaps: Pointer) -> None:
    """Gram-Schmidt on the rows. Two passes keep them orthogonal in float32."""
    for i in range(size):
        row = row_major(at(rows.data, i * rows.row_step), rows.row_step)
        for _ in range(2 if i else 0):
            for j in range(i):
                overlaps[j] = -dot(at(rows.data, j * rows.row_step), row.data, columns)
            product(row, row, repeated(overlaps), rows, as_int(1), columns, i)
        inverse_length = float32(1 / math.sqrt(dot(row.data, row.data, columns)))
        for j in range(columns):
            cosine = inverse_length * row.data[j]
            row.data[j] = float32(0) if abs(cosine) < _NEGLIGIBLE_COSINE else cosine


@inner
def refresh_basis(side: Side, scratch: Scratch) -> None:
    """One power iteration and a QR factorisation, with the largest eigenvalues first.

    Afterwards, column i of Q comes from its column `scratch.order[i]`.
    """
    size, pitch, order = side.size, side.q.row_step, scratch.order
    powers, eigenvalues = row_major(scratch.first, pitch), scratch.second
    product(powers, scratch.zeros, side.qt, side.statistic, size, side.columns, size)
    trace = 0.0
    for i in range(size):
        eigenvalues[i] = dot(at(powers.data, i * pitch), at(side.qt.data, i * pitch), side.columns)
        trace += side.statistic.data[i * pitch + i]
        place = i  # An insertion sort, since the order hardly changes.
        while place > 0 and eigenvalues[order[place - 1]] < eigenvalues[i]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = i

    inverse_trace = float32(1 / trace if trace > 0 else 0.0)
    for k in range(size * pitch):
        powers.data[k] = inverse_trace * powers.data[k] + float32(SOAP_SHIFT) * side.qt.data[k]
    for i in range(size):
        copy(at(side.qt.data, i * pitch), at(powers.data, order[i] * pitch), side.columns)
    orthonormalise(side.qt, size, side.columns, scratch.second)
    store_transposed(side.q, side.qt, size, size)


@inner
def reorder_rows(matrix: Matrix, rows: int, columns: int, scratch: Scratch) -> None:
    """Row i becomes the row `scratch.order[i]`."""
    for i in range(rows):
        source = scratch.order[i] * matrix.row_step
        for j in range(columns):
            scratch.first[i * columns + j] = matrix.data[source + j * matrix.column_step]
    for i in range(rows):
        for j in range(columns):
            matrix.data[i * matrix.row_step + j * matrix.column_step] = scratch.first[
                i * columns + j
            ]


@inner
def refresh_bases(
    first: Pointer, second: Pointer, left: Side, right: Side, scratch: Scratch
) -> None:
    """The first moment is carried into the new bases. The second stays with its eigenvectors."""
    variances = row_major(second, right.q.row_step)
    rotate_back(first, left, right, scratch)
    refresh_basis(left, scratch)
    reorder_rows(variances, left.size, right.size, scratch)
    refresh_basis(right, scratch)
    reorder_rows(transposed(variances), right.size, left.size, scratch)
    rotate(first, left, right, scratch)


@inner
def soap_step(
    net: NetworkMemory,
    moments: AdamMoments,
    soap: SoapMemory,
    index: int,
    step: StepSettings,
    interval: int,
) -> None:
    """Step the weights of layer `index`. Their gradient is overwritten."""
    start, room = net.layers[index].weights_at, soap.scratch.shape[1]
    left, right = side_of(soap, soap.sides[index, 0]), side_of(soap, soap.sides[index, 1])
    own = at(soap.scratch, 0)
    scratch = Scratch(own, at(own, room), repeated(at(own, 2 * room)), soap.order)
    weights, gradient = at(net.parameters, start), at(net.gradient, start)
    count = left.size * right.q.row_step

    scale_by(gradient, count, step.norm_scale)
    if moments.steps[0] % interval == 0:
        update_statistics(gradient, left, right, scratch)
    rotate(gradient, left, right, scratch)
    change = scratch.second  # Adam's step from 0, in the rotated coordinates
    fill_zeros(change, count)
    adam_step(
        change,
        gradient,
        moments,
        (start, start + count),
        StepSettings(step.rate, 0.0, step.epsilon, 1.0),
    )
    rotate_back(change, left, right, scratch)
    kept = float32(1 - step.rate * step.weight_decay)
    for i in range(count):
        weights[i] = flushed(kept * weights[i] + change[i])

    if moments.steps[0] % (SOAP_REFRESH_STEPS * interval) == 0:
        refresh_bases(at(moments.first, start), at(moments.second, start), left, right, scratch)
