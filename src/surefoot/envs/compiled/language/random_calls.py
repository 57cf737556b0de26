"""The methods of `rng`. They make NumPy's draws, and check their arguments as NumPy does."""

import inspect
import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from surefoot.envs.compiled.language import arrays, loops
from surefoot.envs.compiled.language.arrays import as_array, element_kind, elementwise
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Scalar, Value
from surefoot.envs.compiled.language.indexing import get_item
from surefoot.envs.compiled.language.numbers import Kind, family, kinds_of
from surefoot.envs.compiled.language.numpy_calls import new_array
from surefoot.envs.compiled.language.scalars import apply_ufunc, convert, holds, is_finite
from surefoot.envs.compiled.language.values import as_bool, as_index, dtype_kind


class _Parameter(NamedTuple):
    name: str
    limits: tuple[tuple[str, float], ...] = ()
    default: Any = inspect.Parameter.empty
    kind: Kind = float


_POSITIVE, _NOT_NEGATIVE = ((">", 0),), ((">=", 0),)
_LOC, _SCALE = _Parameter("loc", (), 0.0), _Parameter("scale", _NOT_NEGATIVE, 1.0)
_SHAPE, _DF = _Parameter("shape", _NOT_NEGATIVE), _Parameter("df", _POSITIVE)
_DFS = [_Parameter("dfnum", _POSITIVE), _Parameter("dfden", _POSITIVE)]
_NONCENTRALITY = _Parameter("nonc", _NOT_NEGATIVE)
_CHANCE = _Parameter("p", ((">", 0), ("<=", 1)))

# The kind of one draw, and the parameters that come before `size`.
_DISTRIBUTIONS: dict[str, tuple[Kind, list[_Parameter]]] = {
    "random": (float, []),
    "standard_normal": (float, []),
    "standard_exponential": (float, []),
    "standard_cauchy": (float, []),
    "uniform": (float, [_Parameter("low", (), 0.0), _Parameter("high", (), 1.0)]),
    "normal": (float, [_LOC, _SCALE]),
    "laplace": (float, [_LOC, _SCALE]),
    "logistic": (float, [_LOC, _SCALE]),
    "lognormal": (float, [_LOC._replace(name="mean"), _SCALE._replace(name="sigma")]),
    "exponential": (float, [_SCALE]),
    "rayleigh": (float, [_SCALE]),
    "standard_gamma": (float, [_SHAPE]),
    "gamma": (float, [_SHAPE, _SCALE]),
    "beta": (float, [_Parameter("a", _POSITIVE), _Parameter("b", _POSITIVE)]),
    "chisquare": (float, [_DF]),
    "noncentral_chisquare": (float, [_DF, _NONCENTRALITY]),
    "standard_t": (float, [_DF]),
    "f": (float, _DFS),
    "noncentral_f": (float, [*_DFS, _NONCENTRALITY]),
    "pareto": (float, [_Parameter("a", _POSITIVE)]),
    "power": (float, [_Parameter("a", _POSITIVE)]),
    "weibull": (float, [_Parameter("a", _NOT_NEGATIVE)]),
    "wald": (float, [_Parameter("mean", _POSITIVE), _Parameter("scale", _POSITIVE)]),
    "triangular": (float, [_Parameter("left"), _Parameter("mode"), _Parameter("right")]),
    "poisson": (int, [_Parameter("lam", ((">=", 0), ("<", 9e18)), 1.0)]),
    "geometric": (int, [_CHANCE]),
    "logseries": (int, [_Parameter("p", ((">=", 0), ("<", 1)))]),
    "zipf": (int, [_Parameter("a", ((">", 1),))]),
    "negative_binomial": (int, [_Parameter("n", _POSITIVE), _CHANCE]),
    "binomial": (
        int,
        [_Parameter("n", _NOT_NEGATIVE, kind=int), _Parameter("p", ((">=", 0), ("<=", 1)))],
    ),
}
# The pairs of parameters that must be in order.
_ORDERS: dict[str, list[tuple[int, np.ufunc, int]]] = {
    "uniform": [(0, np.less_equal, 1)],
    "triangular": [(0, np.less_equal, 1), (1, np.less_equal, 2), (0, np.less, 2)],
}
_WITH_DTYPE = ("random", "standard_normal", "standard_exponential", "standard_gamma")


def call_random_method(emitter: Emitter, name: str, rng: Value, *given: Any, **named: Any) -> Any:
    if name in _DISTRIBUTIONS:
        return _draw(emitter, name, rng, *given, **named)
    if name not in _OTHER_METHODS:
        raise Refusal(f"Compiled code has no rng.{name}. Build it from another of rng's methods.")
    return _OTHER_METHODS[name](emitter, rng, *given, **named)


def _draw(emitter: Emitter, name: str, rng: Value, *given: Any, **named: Any) -> Value:
    result_kind, parameters = _DISTRIBUTIONS[name]
    optional = ["size", "dtype"] if name in _WITH_DTYPE else ["size"]
    accepted = [*parameters, *(_Parameter(option, (), None) for option in optional)]
    usual = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(p.name, usual, default=p.default) for p in accepted]
    )
    bound = signature.bind(*given, **named).arguments
    values = [bound.get(p.name) or emitter.constant(p.default) for p in parameters]
    dtype = dtype_kind(bound.get("dtype"))
    options = {"dtype": emitter.constant(dtype)} if dtype else {}

    def draw(emitter: Emitter, *scalars: Scalar) -> Scalar:
        checked = _checked(emitter, name, scalars)
        drawn = emitter.call_method(rng, name, *(x.plain for x in checked), **options)
        return Scalar(result_kind, emitter.cast(drawn, Scalar(result_kind, None).plain.type).llvm)

    return _one_or_many(emitter, draw, values, bound.get("size"), dtype or result_kind)


def _one_or_many(emitter: Emitter, draw: Any, values: Any, size: Any, kind: Kind) -> Value:
    """NumPy fills an array with the draws that it would make one at a time."""
    if size is None:
        return elementwise(emitter, draw, *values)
    values = [x if kinds_of(x.type) else as_array(emitter, x) for x in values]
    return arrays.fill(emitter, new_array(emitter, size, kind), draw, *values)


def _checked(emitter: Emitter, name: str, given: tuple[Scalar, ...]) -> list[Scalar]:
    def require(condition: Any, what: str) -> None:
        emitter.fail_if(emitter.builder.not_(condition), f"rng.{name} needs {what}", ValueError)

    parameters, checked = _DISTRIBUTIONS[name][1], []
    for parameter, x in zip(parameters, given, strict=True):
        if parameter.kind is int and family(x.kind) == "f":
            raise Refusal(f"rng.{name} takes an int for {parameter.name}. Convert it with int().")
        checked.append(convert(emitter, x, parameter.kind))
        for symbol, bound in parameter.limits:
            require(
                holds(emitter, checked[-1], symbol, bound), f"{parameter.name} {symbol} {bound:g}"
            )
    for first, order, second in _ORDERS.get(name, []):
        in_order = apply_ufunc(emitter, order, checked[first], checked[second])
        require(in_order.llvm, f"{parameters[first].name} below {parameters[second].name}")
    if name == "uniform":
        width = apply_ufunc(emitter, np.subtract, checked[1], checked[0])
        require(is_finite(emitter, width), "finite bounds")
    return checked


def _integers(
    emitter: Emitter,
    rng: Value,
    low: Value,
    high: Value | None = None,
    size: Value | None = None,
    dtype: Value | None = None,
    endpoint: Value | None = None,
) -> Value:
    if high is None:
        low, high = emitter.constant(0), low
    kind = dtype_kind(dtype) or np.int64
    is_closed = as_bool(emitter, endpoint or emitter.constant(False))

    def draw(emitter: Emitter, low: Scalar, high: Scalar, count: Any = None) -> Any:
        if "f" in (family(low.kind), family(high.kind)):
            raise Refusal("rng.integers takes ints. Convert its bounds with int().")
        low, high = convert(emitter, low, int), convert(emitter, high, int)
        builder, is_open = emitter.builder, emitter.builder.not_(is_closed.llvm)
        beyond, touching = (apply_ufunc(emitter, u, low, high).llvm for u in (np.greater, np.equal))
        is_empty = builder.or_(beyond, builder.and_(is_open, touching))
        emitter.fail_if(is_empty, "rng.integers needs low < high", ValueError)
        last = Scalar(int, builder.sub(high.llvm, builder.zext(is_open, high.llvm.type)))
        for bound in (low, last):
            convert(emitter, bound, kind)
        arguments = count or emitter.constant(None), emitter.constant(kind), emitter.constant(True)
        drawn = emitter.call_method(rng, "integers", low.plain, last.plain, *arguments)
        return drawn if count else Scalar(kind, drawn.llvm)

    if kind is np.bool_:
        raise Refusal("Compiled code draws no bools. Write rng.integers(2) == 1.")
    are_numbers = kinds_of(low.type) and kinds_of(high.type)
    if np.dtype(kind).itemsize >= 4 or (are_numbers and size is None):
        return _one_or_many(emitter, draw, [low, high], size, kind)
    # NumPy takes several narrow integers from one draw.
    if not are_numbers or size is None:
        raise Refusal("With arrays for bounds, leave out the dtype of rng.integers.")
    bounds = [Scalar(int, as_index(emitter, bound).llvm) for bound in (low, high)]
    result: Value = draw(emitter, bounds[0], bounds[1], as_index(emitter, size))
    return result


def _choice(
    emitter: Emitter, rng: Value, a: Value, size: Any = None, replace: Any = None, p: Any = None
) -> Any:
    if size is not None or replace is not None:
        raise Refusal("It draws one element, with or without p. For several, use rng.permutation.")
    items = None if kinds_of(a.type) else as_array(emitter, a)
    count = as_index(emitter, a) if items is None else emitter.call(len, items)
    if p is None:
        index = as_index(emitter, _integers(emitter, rng, count))
    else:
        p = as_array(emitter, p)
        precision = np.finfo(np.float32 if element_kind(p.type) is np.float32 else np.float64)
        tolerance = emitter.constant(math.sqrt(precision.eps))
        weights = as_array(emitter, p, np.float64)
        index = emitter.call(loops.weighted_choice, rng, count, weights, tolerance)
    return index if items is None else get_item(emitter, None, items, index)


def _permutation(emitter: Emitter, rng: Value, x: Value) -> Value:
    if kinds_of(x.type):
        items = emitter.call(np.arange, as_index(emitter, x))
    else:
        items = arrays.copy_of(emitter, as_array(emitter, x))
    _shuffle(emitter, rng, items)
    return items


def _shuffle(emitter: Emitter, rng: Value, x: Value) -> None:
    if not isinstance(x.type, types.Array):
        raise Refusal("In compiled code, rng.shuffle takes an array.")
    arrays.require_writable(x)
    emitter.call_method(rng, "shuffle", x)


_OTHER_METHODS: dict[str, Any] = {
    "integers": _integers,
    "choice": _choice,
    "permutation": _permutation,
    "shuffle": _shuffle,
}
