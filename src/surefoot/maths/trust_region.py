"""The linear algebra and the search behind a trust-region step. They take callables, not models."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array

Multiply = Callable[[Array], Array]


class Solution(NamedTuple):
    """An approximate x with A x = b."""

    x: Array
    residual: float  # ‖b - A x‖ / ‖b‖, and 0 if b = 0


def dot(a: Array, b: Array) -> float:
    """a · b without BLAS, whose threads would go on spinning while the workers need the cores."""
    return float(np.einsum("i,i", a, b))


def conjugate_gradient(
    multiply: Multiply, b: Array, *, max_steps: int, tolerance: float = 1e-7
) -> Solution:
    """Solve A x = b for a positive definite A that is known only through v -> A v.

    It stops early at a relative residual of `tolerance`, or where A shows no positive curvature.
    """
    x, residual = np.zeros(len(b)), np.array(b, np.float64)
    direction = residual
    error = first_error = dot(residual, residual)
    for _ in range(max_steps):
        if not error > tolerance**2 * first_error:
            break
        image = multiply(direction)
        curvature = dot(direction, image)
        if not 0 < curvature < math.inf:
            break
        x = x + error / curvature * direction
        residual = residual - error / curvature * image
        error, previous = dot(residual, residual), error
        direction = residual + error / previous * direction
    return Solution(x, math.sqrt(error / first_error) if first_error else 0.0)


def scale_to_trust_region(direction: Array, multiply: Multiply, delta: float) -> Array | None:
    """sqrt(2δ / sᵀAs) · s, at which the quadratic model ½ xᵀAx equals δ.

    None unless the curvature sᵀAs is positive and finite.
    """
    curvature = dot(direction, multiply(direction))
    return math.sqrt(2 * delta / curvature) * direction if 0 < curvature < math.inf else None


def backtrack(accept: Callable[[float], bool], *, shrink: float, max_tries: int) -> int | None:
    """The first k for which the fraction shrinkᵏ of a step is accepted, or None."""
    return next((k for k in range(max_tries) if accept(shrink**k)), None)
