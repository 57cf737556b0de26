"""The built-in functions, `math` and `heapq`, and the methods of lists, sets and dicts."""

import cmath
import heapq
import math
import operator
from functools import partial
from typing import Any

import numba
import numpy as np
from numba import types

from surefoot.envs.compiled.language import loops, scalars
from surefoot.envs.compiled.language.arrays import is_array, require_number
from surefoot.envs.compiled.language.dicts import as_keys
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Rule, Scalar, Value
from surefoot.envs.compiled.language.numbers import family
from surefoot.envs.compiled.language.operators import UFUNCS, key_for, operate, operate_in_place
from surefoot.envs.compiled.language.scalars import apply_ufunc, convert, holds, literal
from surefoot.envs.compiled.language.values import (
    as_bool,
    as_float,
    as_index,
    as_iterable,
    fitted,
    plain,
)

# These take floats and give a float. Python raises where the C library gives a NaN or an infinity.
_REAL_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1 fabs gamma
    lgamma log10 log1p log2 nextafter pow sin sinh sqrt tan tanh
"""


def _int(emitter: Emitter, x: Value) -> Scalar:
    return scalars.plain_number(emitter, require_number(x, "int"), int)


def _real_function(function: Any, emitter: Emitter, *arguments: Value) -> Scalar:
    given = [as_float(emitter, x, function.__name__) for x in arguments]
    result = Scalar(float, emitter.call(function, *(x.plain for x in given)).llvm)
    scalars.check_domain(emitter, result, given, "math domain or range error", ValueError)
    return result


def _real_without_error(function: Any, emitter: Emitter, *arguments: Value) -> Value:
    return emitter.call(
        function, *(as_float(emitter, x, function.__name__).plain for x in arguments)
    )


def _log(emitter: Emitter, x: Value, base: Value | None = None) -> Value:
    result = _real_function(math.log, emitter, x).plain
    if base is None:
        return result
    return operate(emitter, operator.truediv, result, _log(emitter, base))


def _hypot(emitter: Emitter, first: Value, *others: Value) -> Value:
    length = _real_without_error(math.fabs, emitter, first)
    for other in others:
        length = _real_without_error(math.hypot, emitter, length, other)
    return length


def _ldexp(emitter: Emitter, x: Value, power: Value) -> Scalar:
    given = as_float(emitter, x, "ldexp")
    narrow = scalars.plain_number(emitter, as_index(emitter, power), np.int32)
    result = Scalar(float, emitter.call(math.ldexp, given.plain, narrow.plain).llvm)
    scalars.check_domain(emitter, result, [given], "math range error", OverflowError)
    return result


def _to_whole(ufunc: np.ufunc, emitter: Emitter, x: Value) -> Value:
    """`math.floor` and its like, and `round` with no digits."""

    def whole(emitter: Emitter, x: Scalar) -> Scalar:
        if family(x.kind) == "f":
            x = apply_ufunc(emitter, ufunc, x)
        return convert(emitter, x, int)

    return emitter.for_each_kind(whole, require_number(x, ufunc.__name__))


def _round(emitter: Emitter, number: Value, ndigits: Value | None = None) -> Value:
    if ndigits is None:
        return _to_whole(np.rint, emitter, number)
    digits = Scalar(int, as_index(emitter, ndigits).llvm)
    return emitter.for_each_kind(round_to_digits, require_number(number, "round"), digits)


def round_to_digits(emitter: Emitter, x: Scalar, digits: Scalar) -> Scalar:
    """NumPy rounds x · 10ⁿ as it comes out in floats. Python rounds the exact product."""
    builder = emitter.builder
    outside = builder.or_(holds(emitter, digits, "<", 0), holds(emitter, digits, ">", 15))
    cause = "Compiled code rounds to 0 to 15 digits. For tens, write round(x / 10) * 10."
    emitter.fail_if(outside, cause)
    if x.kind is np.bool_:
        raise Refusal("Compiled code does not round a bool. Convert it with int().")
    if family(x.kind) != "f":
        return convert(emitter, x, int if x.kind is bool else x.kind)
    scale = convert(
        emitter, apply_ufunc(emitter, np.power, literal(emitter, int, 10), digits), x.kind
    )
    product = apply_ufunc(emitter, np.multiply, x, scale)
    rounded = apply_ufunc(emitter, np.rint, product).llvm
    if x.kind is not float:
        return Scalar(x.kind, builder.fdiv(rounded, scale.llvm))
    lost = scalars.fused_multiply_add(emitter, x.llvm, scale.llvm, builder.fneg(product.llvm))
    excess = Scalar(float, builder.fsub(product.llvm, rounded))
    for half, beyond in ((0.5, ">"), (-0.5, "<")):
        is_past = holds(emitter, Scalar(float, lost), beyond, 0)
        is_false_tie = builder.and_(holds(emitter, excess, "==", half), is_past)
        rounded = builder.select(is_false_tie, builder.fadd(product.llvm, excess.llvm), rounded)
    has_digits = holds(emitter, apply_ufunc(emitter, np.absolute, product), "<", 2.0**53)
    return Scalar(float, builder.select(has_digits, builder.fdiv(rounded, scale.llvm), x.llvm))


def _extreme(beats: Any, emitter: Emitter, *values: Value, key: Value | None = None) -> Value:
    """`min` or `max`: the first value, unless a later one beats it. So a NaN wins only if first."""
    if len(values) == 1 and isinstance(values[0].type, types.BaseTuple):
        values = tuple(emitter.parts(values[0]))
    elif len(values) == 1:
        return _extreme_of_iterable(emitter, beats, values[0], key)
    if key is not None:
        return _extreme_of_iterable(emitter, beats, emitter.tuple_of(values), key)
    for value in filter(is_array, values):
        require_number(value, "max" if beats is operator.gt else "min")
    best = values[0]
    for value in values[1:]:
        wins = as_bool(emitter, operate(emitter, beats, value, best))
        best = emitter.select(wins.llvm, value, best)
    return best


def _extreme_of_iterable(emitter: Emitter, beats: Any, items: Value, key: Value | None) -> Value:
    if not (is_array(items) or isinstance(items.type, types.List)):
        items = _list(emitter, items)
    largest = emitter.constant(beats is operator.gt)
    return emitter.call(loops.extreme, items, key or emitter.constant(loops.itself), largest)


def _sum(emitter: Emitter, values: Value, /, start: Value | None = None) -> Value:
    start = start or emitter.constant(0)
    if not isinstance(values.type, types.BaseTuple):
        return emitter.call(loops.total, values, start)
    for part in emitter.parts(values):
        start = operate(emitter, operator.add, start, part)
    return start


def _any(emitter: Emitter, values: Value) -> Value:
    return emitter.call(loops.has_truth, values, emitter.constant(True))


def _all(emitter: Emitter, values: Value) -> Value:
    has_false = emitter.call(loops.has_truth, values, emitter.constant(False))
    return operate(emitter, operator.not_, has_false)


def _list(emitter: Emitter, values: Value) -> Value:
    return emitter.call(loops.listed, as_iterable(emitter, values))


def _sort(emitter: Emitter, items: Value, *, key: Any = None, reverse: Any = None) -> None:
    backwards = as_bool(emitter, reverse or emitter.constant(False))
    done = emitter.call(loops.sort_list, items, key or emitter.constant(loops.itself), backwards)
    emitter.fail_if(emitter.builder.not_(done.llvm), "A list that holds a NaN has no order.")


def _sorted(emitter: Emitter, values: Value, *, key: Any = None, reverse: Any = None) -> Value:
    items = _list(emitter, values)
    _sort(emitter, items, key=key, reverse=reverse)
    return items


def _divmod(emitter: Emitter, a: Value, b: Value) -> Value:
    quotient = operate(emitter, operator.floordiv, a, b)
    return emitter.tuple_of([quotient, operate(emitter, operator.mod, a, b)])


def _enumerate(emitter: Emitter, iterable: Value, start: Value | None = None) -> Value:
    first = as_index(emitter, start or emitter.constant(0))
    return emitter.call(enumerate, as_iterable(emitter, iterable), first)


def _slice(emitter: Emitter, *bounds: Value | None) -> Value:
    given = [as_index(emitter, bound or emitter.constant(None)) for bound in bounds]
    return emitter.call(slice, *given)


def _with_item(function: Any, emitter: Emitter, heap: Value, item: Value) -> Value:
    return emitter.call(function, heap, fitted(emitter, item, heap.type.dtype))


def _numbas(function: Any, prepare: Rule = lambda _, x: x) -> Rule:
    """Numba's own function, which is right once `prepare` has converted each argument."""
    return lambda emitter, *given: emitter.call(function, *(prepare(emitter, x) for x in given))


RULES: dict[Any, Rule] = {
    bool: as_bool,
    int: _int,
    float: lambda emitter, x: as_float(emitter, x),
    list: _list,
    set: lambda emitter, values: emitter.call(loops.as_set, values),
    tuple: _numbas(tuple),
    slice: _slice,
    len: _numbas(len, as_keys),
    range: _numbas(range, as_index),
    numba.prange: _numbas(range, as_index),
    numba.literal_unroll: as_iterable,
    zip: _numbas(zip, as_iterable),
    enumerate: _enumerate,
    sorted: _sorted,
    min: partial(_extreme, operator.lt),
    max: partial(_extreme, operator.gt),
    sum: _sum,
    any: _any,
    all: _all,
    round: _round,
    divmod: _divmod,
    pow: lambda emitter, base, exp: operate(emitter, operator.pow, base, exp),
    math.log: _log,
    math.hypot: _hypot,
    math.gcd: lambda emitter, a, b: emitter.call(
        loops.gcd, as_index(emitter, a), as_index(emitter, b)
    ),
    math.ldexp: _ldexp,
    math.floor: partial(_to_whole, np.floor),
    math.ceil: partial(_to_whole, np.ceil),
    math.trunc: partial(_to_whole, np.trunc),
}
for _function in UFUNCS:
    RULES[_function] = lambda emitter, *given, own=_function: operate(emitter, own, *given)
for _name in _REAL_FUNCTIONS.split():
    RULES[getattr(math, _name)] = partial(_real_function, getattr(math, _name))
for _function in (math.degrees, math.radians, math.isnan, math.isinf, math.isfinite):
    RULES[_function] = partial(_real_without_error, _function)
for _other in (complex, str, ord, chr, math.frexp, *filter(callable, vars(cmath).values())):
    RULES[_other] = _numbas(_other, plain)
for _function in (heapq.heapify, heapq.heappop):
    RULES[_function] = _numbas(_function)
for _function in (heapq.heappush, heapq.heappushpop, heapq.heapreplace):
    RULES[_function] = partial(_with_item, _function)


def call_container_method(
    emitter: Emitter, name: str, owner: Value, *given: Any, **named: Any
) -> Any:
    """A method of a list, a set or a dict. rewrite.py has the growth of a new list or set."""
    is_list = isinstance(owner.type, types.List)
    if is_list and name == "sort":
        return _sort(emitter, owner, *given, **named)
    if named:
        raise Refusal(f"Give the arguments of {name} by position.")
    if is_list and name == "insert" and len(given) == 2:
        given = as_index(emitter, given[0]), fitted(emitter, given[1], owner.type.dtype)
    elif is_list and name == "extend" and len(given) == 1:
        return operate_in_place(emitter, operator.iadd, operator.add, owner, _list(emitter, *given))
    elif is_list and name in ("append", "index", "count", "remove") and given:
        given = fitted(emitter, given[0], owner.type.dtype), *given[1:]
    elif is_list and name == "pop":
        given = tuple(as_index(emitter, index) for index in given)
    elif name in ("add", "discard", "remove", "get", "pop", "setdefault") and given:
        defaults = [fitted(emitter, x, owner.type.value_type) for x in given[1:] if x is not None]
        given = key_for(emitter, owner, given[0]), *defaults
    elif name not in ("copy", "clear", "reverse", "keys", "values", "items"):
        raise Refusal(f"Compiled code has no method {name} of a list, a set or a dict.")
    return emitter.call_method(owner, name, *given)
