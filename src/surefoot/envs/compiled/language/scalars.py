"""Conversions, operators and NumPy's ufuncs, on numbers whose kinds are known."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Scalar, Value
from surefoot.envs.compiled.language.numbers import (
    PYTHON_KINDS,
    Kind,
    family,
    machine_type,
    name_of,
)
from surefoot.envs.compiled.parts import integer_range

COMPARISONS = {
    np.equal: "==",
    np.not_equal: "!=",
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
}
_BITWISE = {np.bitwise_and: "and_", np.bitwise_or: "or_", np.bitwise_xor: "xor"}
_LOGICAL = {np.logical_and: "and_", np.logical_or: "or_", np.logical_xor: "xor"}

# The names of LLVM's instructions, by the family of the operands.
_ON_INTEGERS = {np.add: "add", np.subtract: "sub", np.multiply: "mul"} | _BITWISE
_INSTRUCTIONS: dict[str, dict[Any, str]] = {
    "b": {np.add: "or_", np.multiply: "and_", np.invert: "not_"} | _BITWISE,
    "i": _ON_INTEGERS | {np.invert: "not_", np.negative: "neg"},
    "u": _ON_INTEGERS | {np.invert: "not_", np.negative: "neg"},
    "f": {np.add: "fadd", np.subtract: "fsub", np.multiply: "fmul", np.true_divide: "fdiv"}
    | {np.negative: "fneg"},
}
_WIDE = ir.IntType(128)  # It holds any integer of either sign, and any product of two.
_PAST_64_BITS = (
    "An int has 64 bits in compiled code, and this one needs more. Use a float, or take the "
    "remainder of each part first."
)


def literal(emitter: Emitter, kind: Kind, number: float) -> Scalar:
    return Scalar(kind, emitter.context.get_constant(machine_type(kind), number))


def truth(emitter: Emitter, x: Scalar) -> Scalar:
    return Scalar(bool, holds(emitter, x, "!=", 0))


def holds(emitter: Emitter, x: Scalar, symbol: str, bound: float) -> Any:
    """An LLVM flag for a condition such as `x < 0`. Only `!=` holds for a NaN."""
    if family(x.kind) == "f":
        return _compare_floats(emitter, symbol, x.llvm, x.llvm.type(bound))
    return emitter.builder.icmp_signed(symbol, _widened(emitter, x), _WIDE(bound))


def is_nan(emitter: Emitter, x: Scalar) -> Any:
    return emitter.builder.fcmp_unordered("uno", x.llvm, x.llvm)


def is_finite(emitter: Emitter, x: Scalar) -> Any:
    above, below = holds(emitter, x, ">", -math.inf), holds(emitter, x, "<", math.inf)
    return emitter.builder.and_(above, below)


def convert(emitter: Emitter, x: Scalar, kind: Kind, *, wraps: bool = False) -> Scalar:
    """`x` as another kind. An integer must fit unless it `wraps`, as it does in `astype`."""
    builder = emitter.builder
    if family(kind) == "b":
        return Scalar(kind, truth(emitter, x).llvm)
    if family(kind) != "f" and machine_type(kind) != machine_type(x.kind):
        low, high = integer_range(machine_type(kind).name)
        cause = f"A number is out of the range of {np.dtype(kind).name}"
        if family(x.kind) == "f":  # A fraction is cut off.
            x = convert(emitter, x, float)
            lowest = min(low - 1.0, math.nextafter(low, -math.inf))
            fits = builder.and_(holds(emitter, x, ">", lowest), holds(emitter, x, "<", high + 1.0))
            emitter.fail_if(builder.not_(fits), f"{cause}, or is NaN.")
        elif not wraps:
            outside = builder.or_(holds(emitter, x, "<", low), holds(emitter, x, ">", high))
            emitter.fail_if(outside, f"{cause}. Convert the other numbers with int().")
    if x.kind is int and kind is np.float32:  # NumPy rounds it twice too.
        x = convert(emitter, x, float)
    return Scalar(kind, emitter.cast(x.plain, machine_type(kind)).llvm)


def apply_operator(emitter: Emitter, ufunc: np.ufunc, *operands: Scalar) -> Scalar:
    """The operator that stands for `ufunc`. It is Python's own if all the operands are."""
    kinds = {x.kind for x in operands}
    if not kinds <= set(PYTHON_KINDS):
        return apply_ufunc(emitter, ufunc, *operands)
    if ufunc in COMPARISONS:
        return _compare_pythons(emitter, ufunc, *operands)
    if kinds == {bool} and ufunc in _BITWISE:
        return Scalar(bool, apply_ufunc(emitter, ufunc, *operands).llvm)
    if ufunc in (np.true_divide, np.floor_divide, np.remainder):
        emitter.fail_if(holds(emitter, operands[1], "==", 0), "division by zero", ZeroDivisionError)
    kind = float if float in kinds or ufunc is np.true_divide else int
    operands = tuple(convert(emitter, x, kind) for x in operands)
    if kind is int:
        _check_python_integers(emitter, ufunc, *operands)
    result = Scalar(kind, apply_ufunc(emitter, ufunc, *operands).llvm)
    if kind is float and ufunc is np.power:
        cause = "A power has no real value, or is too large for a float."
        check_domain(emitter, result, operands, cause, None)
    return result


def apply_ufunc(emitter: Emitter, ufunc: np.ufunc, *operands: Scalar) -> Scalar:
    """NumPy's arithmetic, in which an integer wraps around and a float becomes infinite."""
    builder = emitter.builder
    if ufunc in _LOGICAL:
        flags = [truth(emitter, x).llvm for x in operands]
        return Scalar(np.bool_, getattr(builder, _LOGICAL[ufunc])(*flags))
    if ufunc in COMPARISONS and all(family(x.kind) != "f" for x in operands):
        wide = [_widened(emitter, x) for x in operands]
        return Scalar(np.bool_, builder.icmp_signed(COMPARISONS[ufunc], *wide))
    kind, result_kind = _loop_kinds(ufunc, operands)
    operands = tuple(convert(emitter, x, kind) for x in operands)
    held = [x.llvm for x in operands]
    is_integer = family(kind) in "iu"
    if ufunc in COMPARISONS:
        result = _compare_floats(emitter, COMPARISONS[ufunc], *held)
    elif ufunc in _INSTRUCTIONS[family(kind)]:
        result = getattr(builder, _INSTRUCTIONS[family(kind)][ufunc])(*held)
    elif ufunc in (np.left_shift, np.right_shift):
        result = _shifted(emitter, ufunc, *operands)
    elif ufunc in (np.floor_divide, np.remainder, np.fmod) and is_integer:
        result = _divided(emitter, ufunc, *operands)
    elif ufunc is np.floor_divide:
        result = _floored_quotient(emitter, *operands)
    elif ufunc is np.remainder:  # Numba would give a zero the sign of the first operand.
        rest = emitter.call(ufunc, *(x.plain for x in operands))
        result = apply_ufunc(emitter, np.copysign, Scalar(kind, rest.llvm), operands[1]).llvm
    elif ufunc is np.power and is_integer:
        cause = "NumPy has no negative power of an integer. Make the base a float."
        emitter.fail_if(holds(emitter, operands[1], "<", 0), cause)
        result = _integer_power(emitter, *held)
    elif ufunc is np.sign and family(kind) == "u":  # Numba would take 255 for -1.
        result = builder.zext(truth(emitter, *operands).llvm, held[0].type)
    elif ufunc in (np.floor, np.ceil, np.trunc) and family(kind) != "f":
        result = held[0]
    else:
        computed = emitter.call(ufunc, *(x.plain for x in operands))
        result = emitter.cast(computed, machine_type(result_kind)).llvm
    return Scalar(result_kind, result)


def promoted_kind(*operands: Scalar) -> Kind:
    """The kind in which these meet, by the rules of the NumPy that is installed."""
    samples = [np.ones(1, x.kind) if x.in_array else x.kind(1) for x in operands]
    return np.dtype(np.result_type(*samples).name).type


def check_domain(emitter: Emitter, result: Scalar, arguments: Any, cause: str, error: Any) -> None:
    """Python raises where a NaN comes from numbers, or an infinity from finite numbers."""
    builder = emitter.builder
    with cgutils.if_unlikely(builder, builder.not_(is_finite(emitter, result))):
        invalid, overflowed = is_nan(emitter, result), cgutils.true_bit
        for x in arguments:
            invalid = builder.and_(invalid, builder.not_(is_nan(emitter, x)))
            overflowed = builder.and_(overflowed, is_finite(emitter, x))
        emitter.fail_if(builder.or_(invalid, overflowed), cause, error)


def fused_multiply_add(emitter: Emitter, *operands: Any) -> Any:
    """a · b + c, rounded once."""
    double = operands[0].type
    kind = ir.FunctionType(double, [double] * 3)
    function = emitter.builder.module.declare_intrinsic("llvm.fma", [double], kind)
    return emitter.builder.call(function, operands)


def plain_number(emitter: Emitter, value: Value, kind: Kind) -> Scalar:
    """A number of any kinds, converted to one."""
    converted = emitter.for_each_kind(lambda e, x: convert(e, x, kind).plain, value)
    return Scalar(kind, converted.llvm)


def _loop_kinds(ufunc: np.ufunc, operands: tuple[Scalar, ...]) -> tuple[Kind, Kind]:
    """The kind that NumPy converts the operands to, and that of its result."""
    given = " and ".join(name_of(x.kind) for x in operands)
    common = np.dtype(promoted_kind(*operands))
    try:
        loop = ufunc.resolve_dtypes((common,) * ufunc.nin + (None,))
    except TypeError:
        fix = "Convert with int() or astype(int)."
        raise Refusal(f"There is no {ufunc.__name__} of {given}. {fix}") from None
    if np.float16 in loop:
        fix = "Convert with float() or astype(float)."
        raise Refusal(f"np.{ufunc.__name__} of {given} is a float16, which does not compile. {fix}")
    return np.dtype(loop[0].name).type, np.dtype(loop[-1].name).type


def _widened(emitter: Emitter, x: Scalar) -> Any:
    extend = emitter.builder.sext if family(x.kind) == "i" else emitter.builder.zext
    return extend(x.llvm, _WIDE)


def _compare_floats(emitter: Emitter, symbol: str, first: Any, second: Any) -> Any:
    compare = emitter.builder.fcmp_unordered if symbol == "!=" else emitter.builder.fcmp_ordered
    return compare(symbol, first, second)


def _compare_pythons(emitter: Emitter, ufunc: np.ufunc, a: Scalar, b: Scalar) -> Scalar:
    """Python compares an int with a float exactly, though the int may round to that float."""
    builder = emitter.builder
    result = apply_ufunc(emitter, ufunc, a, b).llvm
    if {a.kind, b.kind} == {int, float}:
        whole = a if a.kind is int else b
        is_large = builder.or_(
            holds(emitter, whole, ">", 2**53), holds(emitter, whole, "<", -(2**53))
        )
        is_close = apply_ufunc(emitter, np.equal, a, b).llvm
        cause = "An int is too large to compare with this float. Convert one of them."
        emitter.fail_if(builder.and_(is_large, is_close), cause)
    return Scalar(bool, result)


def _check_python_integers(emitter: Emitter, ufunc: np.ufunc, a: Scalar, *others: Scalar) -> None:
    """Raise unless the result in 64 bits is Python's."""
    builder, lowest = emitter.builder, -(2**63)
    b = others[0] if others else a
    checked = {np.add: "sadd", np.subtract: "ssub", np.multiply: "smul"}
    overflows = cgutils.false_bit
    if ufunc in (np.left_shift, np.right_shift):
        emitter.fail_if(holds(emitter, b, "<", 0), "negative shift count", ValueError)
    if ufunc in checked:
        with_flag = getattr(builder, f"{checked[ufunc]}_with_overflow")(a.llvm, b.llvm)
        overflows = builder.extract_value(with_flag, 1)
    elif ufunc in (np.negative, np.absolute):
        overflows = holds(emitter, a, "==", lowest)
    elif ufunc is np.floor_divide:
        overflows = builder.and_(holds(emitter, a, "==", lowest), holds(emitter, b, "==", -1))
    elif ufunc is np.left_shift:
        shifted = Scalar(int, _shifted(emitter, np.left_shift, a, b))
        overflows = builder.icmp_signed("!=", _shifted(emitter, np.right_shift, shifted, b), a.llvm)
    elif ufunc is np.power:
        cause = "An int has a negative power. Make the base a float, as in 10.0 ** n."
        emitter.fail_if(holds(emitter, b, "<", 0), cause)
        estimate = apply_ufunc(emitter, np.power, convert(emitter, a, float), b)
        overflows = holds(emitter, apply_ufunc(emitter, np.absolute, estimate), ">=", 2.0**63)
    emitter.fail_if(overflows, _PAST_64_BITS)


def _shifted(emitter: Emitter, ufunc: np.ufunc, x: Scalar, count: Scalar) -> Any:
    """A count past the width leaves only the sign. The CPU would take it modulo the width."""
    builder, kind = emitter.builder, x.llvm.type
    within = builder.icmp_unsigned("<", count.llvm, kind(kind.width))
    bounded = builder.select(within, count.llvm, kind(kind.width - 1))
    if ufunc is np.right_shift and family(x.kind) == "i":
        return builder.ashr(x.llvm, bounded)
    shift = builder.shl if ufunc is np.left_shift else builder.lshr
    return builder.select(within, shift(x.llvm, bounded), kind(0))


def _divided(emitter: Emitter, ufunc: np.ufunc, a: Scalar, b: Scalar) -> Any:
    """The quotient, rounded down, or a remainder. NumPy gives 0 for each if `b` is 0."""
    builder, kind = emitter.builder, a.llvm.type
    by_zero, by_minus_one = holds(emitter, b, "==", 0), holds(emitter, b, "==", -1)
    divisor = builder.select(builder.or_(by_zero, by_minus_one), kind(1), b.llvm)  # Both can trap.
    if family(a.kind) == "u":
        quotient, rest = builder.udiv(a.llvm, divisor), builder.urem(a.llvm, divisor)
    else:
        quotient, rest = builder.sdiv(a.llvm, divisor), builder.srem(a.llvm, divisor)
        signs_differ = builder.icmp_signed("<", builder.xor(rest, divisor), kind(0))
        rounded_up = builder.and_(signs_differ, builder.icmp_signed("!=", rest, kind(0)))
        quotient = builder.select(rounded_up, builder.sub(quotient, kind(1)), quotient)
        quotient = builder.select(by_minus_one, builder.neg(a.llvm), quotient)
        if ufunc is np.remainder:  # That of fmod keeps the sign of `a`.
            rest = builder.select(rounded_up, builder.add(rest, divisor), rest)
    return builder.select(by_zero, kind(0), quotient) if ufunc is np.floor_divide else rest


def _floored_quotient(emitter: Emitter, a: Scalar, b: Scalar) -> Any:
    """`a // b` of floats, from the exact remainder: 3 // 0.1 is 29, though 3 / 0.1 rounds to 30."""
    builder, kind = emitter.builder, a.llvm.type
    rest = Scalar(a.kind, builder.frem(a.llvm, b.llvm))
    nearly_whole = Scalar(a.kind, builder.fdiv(builder.fsub(a.llvm, rest.llvm), b.llvm))
    whole = apply_ufunc(emitter, np.rint, nearly_whole).llvm
    signs_differ = builder.xor(holds(emitter, rest, "<", 0), holds(emitter, b, "<", 0))
    rounded_up = builder.and_(signs_differ, holds(emitter, rest, "!=", 0))
    whole = Scalar(a.kind, builder.select(rounded_up, builder.fsub(whole, kind(1)), whole))
    quotient = Scalar(a.kind, builder.fdiv(a.llvm, b.llvm))
    signed = apply_ufunc(emitter, np.copysign, whole, quotient).llvm
    return builder.select(holds(emitter, b, "==", 0), quotient.llvm, signed)


def _integer_power(emitter: Emitter, base: Any, exponent: Any) -> Any:
    """By repeated squaring, with one round for each bit of the exponent."""
    builder, kind = emitter.builder, base.type
    product = cgutils.alloca_once_value(builder, kind(1))
    square = cgutils.alloca_once_value(builder, base)
    bits = builder.sub(kind(kind.width), builder.ctlz(exponent, cgutils.false_bit))
    with cgutils.for_range(builder, bits) as loop:
        factor, so_far = builder.load(square), builder.load(product)
        is_set = builder.trunc(builder.lshr(exponent, loop.index), cgutils.bool_t)
        builder.store(builder.select(is_set, builder.mul(so_far, factor), so_far), product)
        builder.store(builder.mul(factor, factor), square)
    return builder.load(product)
