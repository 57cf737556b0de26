"""Sums and products of arrays of one dtype, as Numba itself compiles them."""

from typing import Any

import numba
import numpy as np

from surefoot.envs.compiled.language.emitter import OPTIONS

compiled: Any = numba.njit(**OPTIONS)

_LANES, _BLOCK = 8, 128


@compiled  # type: ignore[untyped-decorator]
def pairwise_sum(values: Any, zero: Any) -> Any:
    """The sum of floats in NumPy's order: halves down to blocks of 128, each added in 8 lanes."""
    if len(values) <= _BLOCK:
        return zero + _block_sum(values, 0, len(values), zero)
    # For each level of halving: the second half's length, or 0 once the first half's sum is known.
    waiting, first_sums = np.empty(64, np.int64), np.empty(64, values.dtype)
    start, count, level = 0, len(values), 0
    while True:
        while count > _BLOCK:
            half = count // 2 // _LANES * _LANES
            waiting[level] = count - half
            count = half
            level += 1
        total = _block_sum(values, start, count, zero)
        while level > 0 and waiting[level - 1] == 0:
            level -= 1
            total = first_sums[level] + total
        if level == 0:
            return total
        start += count
        count = waiting[level - 1]
        waiting[level - 1] = 0
        first_sums[level - 1] = total


@compiled  # type: ignore[untyped-decorator]
def _block_sum(values: Any, start: int, count: int, zero: Any) -> Any:
    rest = start + count - count % _LANES
    total = pair = quad = zero
    for lane in range(_LANES if rest > start else 0):
        own = zero
        for i in range(start + lane, rest, _LANES):
            own += values[i]
        pair += own  # The lanes are added as ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)).
        if lane % 2 == 1:
            quad += pair
            pair = zero
        if lane % 4 == 3:
            total += quad
            quad = zero
    for i in range(rest, start + count):
        total += values[i]
    return total


@compiled  # type: ignore[untyped-decorator]
def dot_of_vectors(a: Any, b: Any, zero: Any) -> Any:
    if len(a) != len(b):
        raise ValueError("a dot product was given shapes that do not fit")
    total = zero
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiled  # type: ignore[untyped-decorator]
def multiply_matrices(a: Any, b: Any, zero: Any, product: Any) -> None:
    if a.shape[1] != b.shape[0]:
        raise ValueError("a dot product was given shapes that do not fit")
    for row in range(a.shape[0]):
        for column in range(b.shape[1]):
            total = zero
            for i in range(a.shape[1]):
                total += a[row, i] * b[i, column]
            product[row, column] = total
