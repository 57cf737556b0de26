"""Python's operators, on anything that compiled code holds."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import overload

from surefoot.envs.compiled.language import loops, numbers, sums
from surefoot.envs.compiled.language.arrays import (
    as_array,
    element_kind,
    elementwise,
    empty,
    is_array,
    is_sequence,
    shape_of,
)
from surefoot.envs.compiled.language.dicts import as_keys
from surefoot.envs.compiled.language.emitter import Emitter, Operation, Refusal, Scalar, Value
from surefoot.envs.compiled.language.numbers import Number, family, kinds_of
from surefoot.envs.compiled.language.scalars import (
    COMPARISONS,
    apply_operator,
    apply_ufunc,
    convert,
    holds,
    literal,
)
from surefoot.envs.compiled.language.values import as_bool, as_index, as_key, fitted, plain

Function = Callable[..., Any]

UFUNCS: dict[Function, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.true_divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    abs: np.absolute,
}


def operate(emitter: Emitter, function: Function, *operands: Value) -> Value:
    """`function` is one of the `operator` module's, or `abs`."""
    if function in (operator.is_, operator.is_not):
        same = _is_same(emitter, *operands)
        return same if function is operator.is_ else _negated(emitter, same)
    if function is operator.not_:
        return _negated(emitter, as_bool(emitter, operands[0]))
    operands = tuple(map(emitter.present, operands))
    if function is operator.contains:
        return _contains(emitter, as_keys(emitter, operands[0]), operands[1])
    if function is operator.matmul:
        return dot(emitter, *operands)
    ufunc = UFUNCS[function]
    if all(kinds_of(x.type) for x in operands):
        operands = _with_enums_as_numpy_sees_them(emitter, operands)
        return emitter.for_each_kind(lambda e, *xs: apply_operator(e, ufunc, *xs), *operands)
    if any(map(is_array, operands)):
        return call_ufunc(emitter, ufunc, *operands)
    if any(map(is_sequence, operands)) and any(kinds_of(x.type) for x in operands):
        if function is not operator.mul:
            raise Refusal("A tuple or a list is not an array. Convert it with np.array.")
        operands = tuple(x if is_sequence(x) else as_index(emitter, x) for x in operands)
    return emitter.call(function, *(x if is_sequence(x) else plain(emitter, x) for x in operands))


def operate_in_place(emitter: Emitter, in_place: Function, function: Function, *pair: Value) -> Any:
    """`a += b`, where `in_place` is `operator.iadd` and `function` is `operator.add`."""
    a, b = map(emitter.present, pair)
    if is_array(a) and function in UFUNCS:
        return call_ufunc(emitter, UFUNCS[function], a, b, out=a)
    if is_array(a):
        raise Refusal("Compiled code has no @=. Write a[:] = a @ b.")
    if isinstance(a.type, types.List) and function is operator.add:
        is_list = isinstance(b.type, types.List)
        if not is_list or emitter.common_type([a.type.dtype, b.type.dtype]) != a.type.dtype:
            raise Refusal(f"A list of {a.type.dtype} cannot take {b.type}. Use append.")
        return emitter.call(in_place, a, b)
    if isinstance(a.type, types.List | types.Set):
        return emitter.call(in_place, a, as_index(emitter, b))
    return operate(emitter, function, a, b)


def power_of_negation(emitter: Emitter, base: Value, exponent: Value) -> Value:
    """`a ** -b` of Python's ints, which is a float if the exponent is below 0."""

    def power(emitter: Emitter, a: Scalar, b: Scalar) -> Value:
        exponent = emitter.held(b)
        if a.kind in (bool, int) and b.kind is int:
            real = convert(emitter, b, float).plain
            exponent = emitter.select(holds(emitter, b, "<", 0), real, exponent)
        return operate(emitter, operator.pow, emitter.held(a), exponent)

    if kinds_of(base.type) and kinds_of(exponent.type):
        return emitter.for_each_kind(power, base, exponent)
    return operate(emitter, operator.pow, base, exponent)


def call_ufunc(emitter: Emitter, ufunc: np.ufunc, *operands: Value, out: Any = None) -> Value:
    if len(operands) == ufunc.nin + 1:
        operands, out = operands[:-1], operands[-1]
    if len(operands) != ufunc.nin or not (out is None or is_array(out)):
        raise Refusal(f"np.{ufunc.__name__} takes {ufunc.nin} operands, and an array for `out`.")

    if out is None and any(isinstance(x.type, types.Complex) for x in operands):
        return emitter.as_numpys(emitter.call(ufunc, *(plain(emitter, x) for x in operands)))

    def apply(emitter: Emitter, *scalars: Scalar) -> Scalar:
        result = apply_ufunc(emitter, ufunc, *scalars)
        if out is not None and not np.can_cast(result.kind, element_kind(out.type), "same_kind"):
            raise Refusal(
                f"This gives {np.dtype(result.kind)}, which an array of {out.type.dtype} cannot "
                "take in place. Give the array that dtype, or convert the result, as in "
                "a[:] = a * 0.5."
            )
        return result

    return elementwise(emitter, apply, *_with_enums_as_numpy_sees_them(emitter, operands), out=out)


def dot(emitter: Emitter, a: Value, b: Value) -> Value:
    """`np.dot` and `@` of vectors and matrices. Numba's own needs SciPy."""
    a, b = as_array(emitter, a), as_array(emitter, b)
    if not {a.type.ndim, b.type.ndim} <= {1, 2}:
        raise Refusal("In compiled code, a dot product is of vectors and matrices.")
    kind = numbers.common_kind([element_kind(a.type), element_kind(b.type)])
    a, b = as_array(emitter, a, kind), as_array(emitter, b, kind)
    zero = literal(emitter, kind if family(kind) in "fu" else int, 0).plain
    if a.type.ndim == b.type.ndim == 1:
        total = emitter.call(sums.dot_of_vectors, a, b, zero)
        return emitter.as_numpys(emitter.cast(total, numbers.machine_type(kind)))
    product = empty(emitter, shape_of(emitter, a)[:-1] + shape_of(emitter, b)[1:], kind)
    out = product
    if a.type.ndim == 1:  # a · B = Bᵀ · a
        a, b = emitter.attribute(b, "T"), a
    if b.type.ndim == 1:
        column = emitter.tuple_of(
            [emitter.call(slice, *[emitter.constant(None)] * 2), emitter.constant(None)]
        )
        b, out = (emitter.call(operator.getitem, x, column) for x in (b, product))
    emitter.call(sums.multiply_matrices, a, b, zero, out)
    return product


def _negated(emitter: Emitter, flag: Value) -> Value:
    return Value(types.boolean, emitter.builder.not_(flag.llvm))


def _with_enums_as_numpy_sees_them(emitter: Emitter, operands: Any) -> tuple[Value, ...]:
    """Beside a narrow integer, an int becomes narrow. A member of an `IntEnum` may not."""
    narrow = [x for x in operands if is_array(x) or isinstance(x.type, Number)]
    if not narrow or np.result_type(np.int8(1), _Whole(1)) == np.int8:
        return tuple(operands)
    return tuple(
        emitter.held(Scalar(np.int64, x.llvm)) if isinstance(x.type, types.IntEnumMember) else x
        for x in operands
    )


class _Whole(int):
    """Any subclass of `int`."""


def _is_same(emitter: Emitter, a: Value, b: Value) -> Value:
    def same(emitter: Emitter, a: Scalar, b: Scalar) -> Scalar:
        if "b" not in (family(a.kind), family(b.kind)):
            raise Refusal("`is` does not compare numbers. Use ==.")
        if a.kind is not b.kind:
            return literal(emitter, bool, False)
        return Scalar(bool, apply_ufunc(emitter, np.equal, a, b).llvm)

    are_enums = all(isinstance(x.type, types.IntEnumMember) for x in (a, b))
    if kinds_of(a.type) and kinds_of(b.type) and not are_enums:
        return emitter.for_each_kind(same, a, b)
    if not (are_enums or types.none in (a.type, b.type) or isinstance(a.type, types.EnumMember)):
        raise Refusal("In compiled code, `is` takes None, True, False or a member of an enum.")
    return emitter.call(operator.is_, a, b)


def _contains(emitter: Emitter, container: Value, item: Value) -> Value:
    if is_array(container):
        equal = operate(emitter, operator.eq, container, item)
        return emitter.call(np.any, equal)
    if isinstance(container.type, types.BaseTuple):
        found = cgutils.false_bit
        for part in emitter.parts(container):
            equal = as_bool(emitter, operate(emitter, operator.eq, part, item))
            found = emitter.builder.or_(found, equal.llvm)
        return Value(types.boolean, found)
    if isinstance(container.type, types.List | types.RangeType):
        return emitter.call(loops.contains, container, item)
    if isinstance(container.type, types.Set | types.DictType):
        item = key_for(emitter, container, item)
    return emitter.call(operator.contains, container, item)


def key_for(emitter: Emitter, container: Value, key: Value) -> Value:
    """For looking into a set or a dict."""
    wanted = (
        container.type.dtype if isinstance(container.type, types.Set) else container.type.key_type
    )
    return fitted(emitter, as_key(emitter, key), wanted)


def _teach_numba(function: Function) -> None:
    """Its own code compares the items of tuples and lists."""
    compare: Any = Operation(operate, function)
    truth: Any = Operation(as_bool)

    @overload(function, strict=False)  # type: ignore[untyped-decorator]
    def compare_numbers(a: Any, b: Any) -> Any:
        if kinds_of(a) and kinds_of(b) and (isinstance(a, Number) or isinstance(b, Number)):
            return lambda a, b: truth(truth, compare(compare, a, b))
        return None


for _function, _ufunc in UFUNCS.items():
    if _ufunc in COMPARISONS:
        _teach_numba(_function)
