"""NumPy calls that environments often make, and that Numba lacks or serves only with SciPy."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, overload_method

from surefoot.envs.compiled.intrinsics import as_numbas_generator, generator_class

GeneratorType = generator_class()


def clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """`np.clip`, also of one number."""


def norm(x: Any) -> Any:
    """`np.linalg.norm` of a whole array."""


def dot(a: Any, b: Any) -> Any:
    """`np.dot` and `@` of vectors and matrices."""


# By the id of NumPy's function, since not every global can be hashed.
SUBSTITUTES = {id(np.clip): clip, id(np.linalg.norm): norm, id(np.dot): dot, id(np.matmul): dot}


@overload(float, strict=False)  # type: ignore[untyped-decorator]
def _float_of_bool(flag: Any) -> Any:
    return (lambda flag: 1.0 if flag else 0.0) if isinstance(flag, types.Boolean) else None


@overload(clip, strict=False)  # type: ignore[untyped-decorator]
def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    if isinstance(a_min, types.NoneType):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if isinstance(a_max, types.NoneType):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


@overload(norm, strict=False)  # type: ignore[untyped-decorator]
def _norm(x: Any) -> Any:
    return lambda x: np.sqrt(np.sum(np.square(np.asarray(x) * 1.0)))


@overload(dot, strict=False)  # type: ignore[untyped-decorator]
def _dot(a: Any, b: Any) -> Any:
    if not all(isinstance(one, types.Array) for one in (a, b)):
        return lambda a, b: dot(np.asarray(a), np.asarray(b))
    if a.ndim not in (1, 2) or b.ndim not in (1, 2):
        return None
    kind = np.result_type(str(a.dtype), str(b.dtype)).type

    def of_vectors(a: Any, b: Any) -> Any:
        if len(a) != len(b):
            raise ValueError("a dot product was given shapes that do not fit")
        total = kind(0)
        for i in range(len(a)):
            total += a[i] * b[i]
        return kind(total)

    def by_columns(a: Any, b: Any) -> Any:
        return dot(b.T, a)

    def by_rows(a: Any, b: Any) -> Any:
        product = np.empty(a.shape[:1] + b.shape[1:], kind)
        for i in range(len(a)):
            product[i] = dot(a[i], b)
        return product

    if a.ndim == 2:
        return by_rows
    return by_columns if b.ndim == 2 else of_vectors


# The methods below make the same draws as NumPy's.


def _is_none(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


def _any_has_shape(*arguments: Any) -> bool:
    return any(isinstance(one, types.Array | types.Sequence | types.BaseTuple) for one in arguments)


@overload_method(GeneratorType, "integers", strict=False)  # type: ignore[untyped-decorator]
def _integers(
    rng: Any,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = np.int64,
    endpoint: Any = False,
) -> Any:
    """Also with one bound."""
    if _is_none(high):
        return lambda rng, low, high=None, size=None, dtype=np.int64, endpoint=False: (
            as_numbas_generator(rng).integers(0, low, size, dtype, endpoint)
        )
    return lambda rng, low, high=None, size=None, dtype=np.int64, endpoint=False: (
        as_numbas_generator(rng).integers(low, high, size, dtype, endpoint)
    )


@overload_method(GeneratorType, "uniform", strict=False)  # type: ignore[untyped-decorator]
def _uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    """Also with arrays of bounds."""

    def of_numbers(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return as_numbas_generator(rng).uniform(low, high, size)

    def of_arrays(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        width = np.asarray(high, np.float64) - np.asarray(low, np.float64)
        return np.asarray(low) + width * rng.random(width.shape if size is None else size)

    return of_arrays if _any_has_shape(low, high) else of_numbers


@overload_method(GeneratorType, "normal", strict=False)  # type: ignore[untyped-decorator]
def _normal(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    """Also with arrays of means and deviations."""

    def of_numbers(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return as_numbas_generator(rng).normal(loc, scale, size)

    def of_arrays(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        means, deviations = np.asarray(loc), np.asarray(scale)
        shape = (means + deviations).shape if size is None else size
        return means + deviations * rng.standard_normal(shape)

    return of_arrays if _any_has_shape(loc, scale) else of_numbers


@overload_method(GeneratorType, "choice", strict=False)  # type: ignore[untyped-decorator]
def _choice(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    """One element."""

    def element(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
        return a[rng.choice(len(a), p=p)]

    def uniform(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
        return rng.integers(0, a)

    def weighted(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
        totals = np.cumsum(np.asarray(p, np.float64))
        if len(totals) != a or not abs(totals[-1] - 1) < 1e-4 or np.asarray(p).min() < 0:
            raise ValueError("p must hold one probability for each choice, with a sum of 1")
        return np.searchsorted(totals / totals[-1], rng.random(), side="right")

    if not _is_none(size) or isinstance(replace, types.Boolean):
        return None
    if not isinstance(a, types.Integer):
        return element
    return uniform if _is_none(p) else weighted
