"""Activations and their derivatives, written so that LLVM vectorises the loops."""

import math
from typing import Any

from numpy import float32

from surefoot.core.jit import clamp, inner
from surefoot.engines.architecture import NORM_EPSILON
from surefoot.engines.compiled.intrinsics import Pointer, dot

LINEAR, TANH, RELU, LEAKY_RELU, ELU = range(5)
BY_NAME = {"tanh": TANH, "relu": RELU, "leaky_relu": LEAKY_RELU, "elu": ELU}

_ZERO, _HALF, _ONE = float32(0), float32(0.5), float32(1)
_LEAK = float32(0.01)

# tanh(x) = x P(x²) / Q(x²): a minimax fit on [0, 8.7] with a relative error of 1.6e-8. Past 8.7,
# tanh is within one float32 step of 1.
_SATURATED = float32(8.7)
_P1, _P2, _P3, _P4 = map(float32, (1.340321518e-1, 3.521938760e-3, 2.104376234e-5, 1.396208318e-8))
_Q1, _Q2, _Q3, _Q4 = map(float32, (4.673653976e-1, 2.597722564e-2, 3.328757018e-4, 8.023895096e-7))


@inner
def tanh(x: Any) -> Any:
    """tanh to float32 rounding, without a call to the C library."""
    x = clamp(x, -_SATURATED, _SATURATED)
    u = x * x
    p = (((_P4 * u + _P3) * u + _P2) * u + _P1) * u + _ONE
    q = (((_Q4 * u + _Q3) * u + _Q2) * u + _Q1) * u + _ONE
    return clamp(x * p / q, -_ONE, _ONE)


@inner
def activate(kind: int, values: Pointer, count: int) -> None:
    """Apply an activation in place."""
    if kind == TANH:
        for i in range(count):
            values[i] = tanh(values[i])
    elif kind == RELU:
        for i in range(count):
            values[i] = _ZERO if values[i] < _ZERO else values[i]
    elif kind == LEAKY_RELU:
        for i in range(count):
            values[i] *= _LEAK if values[i] < _ZERO else _ONE
    elif kind == ELU:
        for i in range(count):
            t = tanh(
                _HALF * values[i]
            )  # exp(x) - 1 = 2 t / (1 - t), and a call would not vectorise.
            values[i] = (t + t) / (_ONE - t) if values[i] < _ZERO else values[i]


@inner
def multiply_by_slope(kind: int, values: Pointer, outputs: Pointer, count: int) -> None:
    """Multiply `values` in place by the activation's derivative, found from its `outputs`."""
    if kind == TANH:
        for i in range(count):
            values[i] *= _ONE - outputs[i] * outputs[i]
    elif kind == RELU:
        for i in range(count):
            value = values[i]
            values[i] = value if outputs[i] > _ZERO else _ZERO
    elif kind == LEAKY_RELU:
        for i in range(count):
            values[i] *= _ONE if outputs[i] > _ZERO else _LEAK
    elif kind == ELU:
        for i in range(count):
            values[i] *= _ONE + min(outputs[i], _ZERO)


@inner
def normalise(h: Pointer, size: int, columns: int) -> float32:
    """y = h / √(mean h² + ε), in place. Returns that factor. `columns` includes the padding."""
    factor = _ONE / math.sqrt(dot(h, h, columns) / float32(size) + float32(NORM_EPSILON))
    for j in range(columns):
        h[j] *= factor
    return float32(factor)


@inner
def backward_through_norm(
    dy: Pointer, y: Pointer, factor: float32, size: int, columns: int
) -> None:
    """dh = factor (dy - y mean(y dy)), in place."""
    along = dot(y, dy, columns) / float32(size)
    for j in range(columns):
        dy[j] = factor * (dy[j] - along * y[j])
