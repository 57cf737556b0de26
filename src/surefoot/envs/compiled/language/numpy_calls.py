"""NumPy's functions, and the methods of arrays."""

import operator
from functools import partial
from typing import Any

import numpy as np
from numba import types

from surefoot.envs.compiled.language import arrays, loops, numbers, sums
from surefoot.envs.compiled.language.arrays import as_array, element_kind, elementwise, is_array
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Rule, Scalar, Value
from surefoot.envs.compiled.language.numbers import Kind, family, kinds_of, machine_type
from surefoot.envs.compiled.language.operators import call_ufunc, dot, operate
from surefoot.envs.compiled.language.python_calls import round_to_digits
from surefoot.envs.compiled.language.scalars import (
    apply_ufunc,
    convert,
    literal,
    plain_number,
    promoted_kind,
    truth,
)
from surefoot.envs.compiled.language.values import (
    as_bool,
    as_float,
    as_index,
    as_pythons,
    dtype_kind,
    plain,
)

# These take an array, and then only sizes, axes and the like. They move or pick its elements, so
# Numba's are right for every dtype.
_REARRANGING = """
    all amax amin any argmax argmin argwhere array_split ascontiguousarray atleast_1d atleast_2d
    bincount broadcast_to count_nonzero delete diag expand_dims flatnonzero flip fliplr flipud
    max min moveaxis ndenumerate nonzero repeat resize roll rot90 shape size sort split swapaxes
    take_along_axis transpose tril triu unique
"""
_JOINING = "column_stack concatenate dstack hstack stack vstack"

# The methods that do what the function of their name does.
_METHODS = """
    all any argmax argmin argsort clip copy cumprod cumsum dot max mean min nonzero prod ptp
    ravel repeat round std sum swapaxes take var
"""
ARRAY_ATTRIBUTES = ("T", "dtype", "imag", "itemsize", "nbytes", "ndim", "real", "shape", "size")


def is_numpys(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return isinstance(function, np.ufunc) or module.partition(".")[0] == "numpy"


def rule_for(function: Any) -> Rule:
    """For any function of NumPy's."""
    if function in _RULES:
        return _RULES[function]
    if isinstance(function, np.ufunc) and function.nout == 1:
        return lambda emitter, *given, out=None: call_ufunc(emitter, function, *given, out=out)
    if function in (np.partition, np.argpartition, np.nditer):
        raise Refusal(f"np.{function.__name__} has another order in compiled code. Sort, or index.")
    return partial(_without_narrow_integers, function)


def convert_to(emitter: Emitter, kind: Kind, x: Value) -> Any:
    """`np.float32(x)` and its like. Only NumPy's own integers wrap around."""

    def converted(emitter: Emitter, x: Scalar) -> Scalar:
        return convert(emitter, x, kind, wraps=x.kind not in numbers.PYTHON_KINDS)

    return emitter.for_each_kind(converted, x) if kinds_of(x.type) else as_array(emitter, x, kind)


def call_array_method(emitter: Emitter, name: str, owner: Value, *given: Any, **named: Any) -> Any:
    """A method of an array, or of one of NumPy's numbers."""
    if name in _METHODS.split():
        return rule_for(getattr(np, name))(emitter, owner, *given, **named)
    if name not in _OWN_METHODS or not (is_array(owner) or name in ("item", "astype")):
        raise Refusal(f"Compiled code has no method {name} of {owner.type}.")
    return _OWN_METHODS[name](emitter, owner, *given, **named)


def _array(emitter: Emitter, object: Value, dtype: Value | None = None) -> Value:
    make = arrays.copy_of if is_array(object) else as_array
    return make(emitter, object, dtype_kind(dtype))


def _asarray(emitter: Emitter, a: Value, dtype: Value | None = None) -> Value:
    return as_array(emitter, a, dtype_kind(dtype))


def _astype(emitter: Emitter, a: Value, dtype: Value) -> Any:
    if is_array(a):
        return _array(emitter, a, dtype)
    return convert_to(emitter, dtype_kind(dtype) or np.float64, a)


def new_array(emitter: Emitter, shape: Value, kind: Kind) -> Value:
    """Its elements are not set."""
    shape = as_index(emitter, shape)
    sizes = emitter.parts(shape) if isinstance(shape.type, types.BaseTuple) else [shape]
    if not all(kinds_of(size.type) for size in sizes):
        raise Refusal(f"A shape is an int or a tuple of ints, not {shape.type}.")
    for size in sizes:
        is_negative = emitter.builder.icmp_signed("<", size.llvm, size.llvm.type(0))
        emitter.fail_if(is_negative, "negative dimensions are not allowed", ValueError)
    return arrays.empty(emitter, [size.llvm for size in sizes], kind)


def _full(emitter: Emitter, shape: Value, fill_value: Value, dtype: Value | None = None) -> Value:
    kinds = kinds_of(fill_value.type) or [element_kind(as_array(emitter, fill_value).type)]
    result = new_array(emitter, shape, dtype_kind(dtype) or numbers.common_kind(kinds))
    _fill(emitter, result, fill_value)
    return result


def _full_like(emitter: Emitter, a: Value, fill_value: Value, dtype: Value | None = None) -> Value:
    a = as_array(emitter, a)
    return _full(
        emitter, emitter.attribute(a, "shape"), fill_value, dtype or emitter.attribute(a, "dtype")
    )


def _filled(number: float, emitter: Emitter, shape: Value, dtype: Value | None = None) -> Value:
    return _full(emitter, shape, emitter.constant(number), dtype)


def _filled_like(number: float, emitter: Emitter, a: Value, dtype: Value | None = None) -> Value:
    return _full_like(emitter, a, emitter.constant(number), dtype)


def _fill(emitter: Emitter, a: Value, value: Value) -> None:
    if kinds_of(value.type):
        value = plain_number(emitter, value, element_kind(a.type)).plain
    elementwise(emitter, lambda _, x: x, value, out=a)


def _where(emitter: Emitter, condition: Value, *choices: Value) -> Value:
    def choose(emitter: Emitter, flag: Scalar, x: Scalar, y: Scalar) -> Scalar:
        kind = promoted_kind(x, y)
        x, y = convert(emitter, x, kind), convert(emitter, y, kind)
        return Scalar(kind, emitter.builder.select(truth(emitter, flag).llvm, x.llvm, y.llvm))

    if not choices:
        return emitter.call(np.nonzero, as_array(emitter, condition))
    return elementwise(emitter, choose, condition, *choices)


def _clip(
    emitter: Emitter, a: Value, a_min: Any = None, a_max: Any = None, out: Any = None, **named: Any
) -> Value:
    bounds = {
        np.maximum: a_min or named.pop("min", None),
        np.minimum: a_max or named.pop("max", None),
    }
    given = {ufunc: bound for ufunc, bound in bounds.items() if bound is not None}
    if any(named.values()):
        raise Refusal("In compiled code, clip takes two bounds and `out`.")

    def clipped(emitter: Emitter, x: Scalar, *limits: Scalar) -> Scalar:
        x = _as_numpys(x)
        kind = promoted_kind(x, *limits)
        if out is not None and not np.can_cast(kind, element_kind(out.type), "same_kind"):
            raise Refusal(f"This gives {np.dtype(kind)}, which `out` cannot take.")
        # A bound of a narrow integer may lie outside its range.
        working = np.int64 if family(kind) in "iu" and kind is not np.uint64 else kind
        x = convert(emitter, x, working)
        for ufunc, limit in zip(given, limits, strict=True):
            x = apply_ufunc(emitter, ufunc, x, convert(emitter, limit, working))
        return convert(emitter, x, kind)

    return elementwise(emitter, clipped, a, *given.values(), out=out)


def _as_numpys(x: Scalar) -> Scalar:
    """What NumPy makes of a number that it turns into an array."""
    return x._replace(kind=numbers.common_kind([x.kind]))


def _round(emitter: Emitter, a: Value, decimals: Value | None = None) -> Value:
    digits = Scalar(int, as_index(emitter, decimals or emitter.constant(0)).llvm)
    return elementwise(emitter, lambda e, x: round_to_digits(e, _as_numpys(x), digits), a)


def _summands(emitter: Emitter, a: Value, dtype: Value | None = None) -> Value:
    """In the dtype that NumPy adds and multiplies them in: 64 bits for bools and integers."""
    a = as_array(emitter, a)
    wide = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(family(element_kind(a.type)))
    return as_array(emitter, a, dtype_kind(dtype) or wide)


def _floats(emitter: Emitter, a: Value) -> Value:
    a = as_array(emitter, a)
    return a if family(element_kind(a.type)) == "f" else as_array(emitter, a, np.float64)


def _sum(emitter: Emitter, a: Value, axis: Value | None = None, dtype: Value | None = None) -> Any:
    a = _summands(emitter, a, dtype)
    kind = element_kind(a.type)
    if axis is not None and a.type.ndim > 1:
        return as_array(emitter, emitter.call(np.sum, a, axis=as_index(emitter, axis)), kind)
    if axis is not None and getattr(axis.type, "literal_value", None) not in (0, -1):
        raise Refusal("This array has one axis. Leave `axis` out.")
    if family(kind) == "f":
        total = emitter.call(sums.pairwise_sum, _ravel(emitter, a), literal(emitter, kind, 0).plain)
    else:
        total = emitter.call(np.sum, a)
    return emitter.as_numpys(emitter.cast(total, machine_type(kind)))


def _mean(emitter: Emitter, a: Value, axis: Value | None = None) -> Value:
    a = _floats(emitter, a)
    count = emitter.attribute(a, "size")
    if axis is not None:
        count = emitter.call(
            operator.getitem, emitter.attribute(a, "shape"), as_index(emitter, axis)
        )
    divisor = convert_to(emitter, element_kind(a.type), count)
    return operate(emitter, operator.truediv, _sum(emitter, a, axis), divisor)


def _var(emitter: Emitter, a: Value, *, ddof: Value | None = None) -> Value:
    fewer = as_index(emitter, ddof or emitter.constant(0))
    return emitter.call(loops.variance, _floats(emitter, a), fewer)


def _std(emitter: Emitter, a: Value, *, ddof: Value | None = None) -> Value:
    return call_ufunc(emitter, np.sqrt, _var(emitter, a, ddof=ddof))


def _accumulated(function: Any, emitter: Emitter, a: Value) -> Value:
    return emitter.as_numpys(emitter.call(function, _summands(emitter, a)))


def _norm(emitter: Emitter, x: Value) -> Value:
    flat = _ravel(emitter, _floats(emitter, x))
    return call_ufunc(emitter, np.sqrt, dot(emitter, flat, flat))


def _isclose(emitter: Emitter, a: Value, b: Value, rtol: Any = None, atol: Any = None) -> Value:
    a, b = (x if kinds_of(x.type) else as_array(emitter, x) for x in (a, b))
    tolerances = rtol or emitter.constant(1e-5), atol or emitter.constant(1e-8)
    return emitter.call(loops.isclose, a, b, *(as_float(emitter, x).plain for x in tolerances))


def _allclose(emitter: Emitter, a: Value, b: Value, rtol: Any = None, atol: Any = None) -> Value:
    return emitter.call(np.all, as_array(emitter, _isclose(emitter, a, b, rtol, atol)))


def _array_equal(emitter: Emitter, a1: Value, a2: Value) -> Value:
    return emitter.call(np.array_equal, as_array(emitter, a1), as_array(emitter, a2))


def _argsort(emitter: Emitter, a: Value, *, kind: Value | None = None) -> Value:
    a = as_array(emitter, a)
    if a.type.ndim != 1:
        raise Refusal("In compiled code, argsort takes an array of one axis.")
    order = emitter.call(
        np.argsort, a, kind=Value(types.literal("mergesort"), emitter.constant("").llvm)
    )
    if kind is None or getattr(kind.type, "literal_value", None) not in ("stable", "mergesort"):
        has_ties = emitter.call(loops.has_ties, emitter.call(operator.getitem, a, order))
        cause = (
            'argsort was given equal numbers, whose order depends on the CPU. Add kind="stable".'
        )
        emitter.fail_if(as_bool(emitter, has_ties).llvm, cause)
    return order


def _sort_in_place(emitter: Emitter, a: Value) -> None:
    _fill(emitter, a, emitter.call(np.sort, a))


def _ravel(emitter: Emitter, a: Value) -> Value:
    a = as_array(emitter, a)
    if a.type.ndim == 1 and a.type.layout == "C":
        return a
    flat = emitter.call_method(a, "ravel")
    if a.type.layout == "C":
        return Value(flat.type.copy(readonly=not a.type.mutable), flat.llvm)
    # This is a copy, where NumPy may give a view. Nothing can tell, unless it writes to either.
    return Value(flat.type.copy(readonly=True), flat.llvm)


def _reshape(emitter: Emitter, a: Value, *shape: Value) -> Value:
    sizes = [as_index(emitter, size) for size in shape]
    return emitter.call_method(_ravel(emitter, a), "reshape", *sizes)


def _take(emitter: Emitter, a: Value, indices: Value) -> Value:
    chosen = (
        as_index(emitter, indices)
        if kinds_of(indices.type)
        else as_array(emitter, indices, np.int64)
    )
    return emitter.as_numpys(emitter.call(operator.getitem, _ravel(emitter, a), chosen))


def _joined(function: Any, emitter: Emitter, parts: Value, axis: Value | None = None) -> Value:
    if not isinstance(parts.type, types.BaseTuple):
        raise Refusal(f"In compiled code, np.{function.__name__} takes a tuple of arrays.")
    given = [as_array(emitter, part) for part in emitter.parts(parts)]
    kind = numbers.common_kind(element_kind(part.type) for part in given)
    alike = emitter.tuple_of([as_array(emitter, part, kind) for part in given])
    return emitter.call(function, alike, *([as_index(emitter, axis)] if axis else []))


def _append(emitter: Emitter, arr: Value, values: Value, axis: Value | None = None) -> Value:
    parts = [x if axis else _ravel(emitter, x) for x in (arr, values)]
    return _joined(np.concatenate, emitter, emitter.tuple_of(parts), axis)


def _numbas(function: Any, prepare: Rule, emitter: Emitter, *given: Any, **named: Any) -> Value:
    """Numba's own function, with each argument converted by `prepare`."""
    arguments = [prepare(emitter, x or emitter.constant(None)) for x in given]
    keywords = {name: prepare(emitter, x) for name, x in named.items() if x is not None}
    result = emitter.call(function, *arguments, **keywords)
    return result if function in (np.size, np.ndindex) else emitter.as_numpys(result)


def _rearranged(function: Any, emitter: Emitter, a: Value, *given: Any, **named: Any) -> Value:
    return _numbas(function, as_index, emitter, as_array(emitter, a), *given, **named)


def _without_narrow_integers(function: Any, emitter: Emitter, *given: Any, **named: Any) -> Value:
    """Numba's own function. It would compute with a narrow integer in 64 bits, unlike NumPy."""

    def checked(emitter: Emitter, x: Value) -> Value:
        x = as_array(emitter, x) if arrays.is_sequence(x) else x
        kinds = [element_kind(x.type)] if is_array(x) else kinds_of(x.type)
        for kind in kinds:
            if family(kind) in "iu" and kind not in (int, np.int64):
                raise Refusal(
                    f"In compiled code, {function.__name__} takes no {np.dtype(kind)}. Convert "
                    "with astype(int) or int()."
                )
        return plain(emitter, x)

    dtype = named.pop("dtype", None)
    result = _numbas(function, checked, emitter, *given, **named)
    return result if dtype is None else _asarray(emitter, result, dtype)


_RULES: dict[Any, Rule] = {
    np.array: _array,
    np.asarray: _asarray,
    np.copy: lambda emitter, a: _array(emitter, a),
    np.empty: partial(_filled, 0.0),
    np.zeros: partial(_filled, 0.0),
    np.ones: partial(_filled, 1.0),
    np.full: _full,
    np.empty_like: partial(_filled_like, 0.0),
    np.zeros_like: partial(_filled_like, 0.0),
    np.ones_like: partial(_filled_like, 1.0),
    np.full_like: _full_like,
    np.ndindex: partial(_numbas, np.ndindex, as_index),
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.sum: _sum,
    np.mean: _mean,
    np.var: _var,
    np.std: _std,
    np.median: lambda emitter, a: emitter.call(loops.median, _floats(emitter, a)),
    np.dot: lambda emitter, a, b: dot(emitter, a, b),
    np.matmul: lambda emitter, a, b: dot(emitter, a, b),
    np.linalg.norm: _norm,
    np.isclose: _isclose,
    np.allclose: _allclose,
    np.array_equal: _array_equal,
    np.argsort: _argsort,
    np.ravel: _ravel,
    np.reshape: _reshape,
    np.take: _take,
    np.append: _append,
}
for _names, _rule in (
    ("prod cumsum cumprod", _accumulated),
    (_REARRANGING, _rearranged),
    (_JOINING, _joined),
):
    for _name in _names.split():
        _RULES[getattr(np, _name)] = partial(_rule, getattr(np, _name))

_OWN_METHODS: dict[str, Rule] = {
    "astype": _astype,
    "fill": _fill,
    "flatten": lambda emitter, a: emitter.call_method(a, "flatten"),
    "item": lambda e, a: as_pythons(e, e.call_method(a, "item") if is_array(a) else a),
    "reshape": _reshape,
    "sort": _sort_in_place,
    "transpose": lambda e, a, *axes: e.call_method(a, "transpose", *(as_index(e, x) for x in axes)),
}
