"""What compiled environments need in LLVM's own terms: calls by address, and a random generator."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from surefoot.core.arrays import Array

# An entry point takes an operation, a record's address, and the address of an action or a mask. It
# returns the reward, terminated, truncated, and whether a simulation became unstable. `OBSERVE`
# writes the record's observation again, for another agent's turn.
RESET, STEP, MASK, OBSERVE = range(4)
ENTRY_SIGNATURE = types.Tuple((types.float64, *[types.boolean] * 3))(*[types.intp] * 3)


@intrinsic  # type: ignore[untyped-decorator]
def call_entry(typing_context: Any, entry: Any, operation: Any, record: Any, data: Any) -> Any:
    """Call the entry point at the address `entry`, and pass on whatever it raises."""
    result_type, argument_types = ENTRY_SIGNATURE.return_type, ENTRY_SIGNATURE.args

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convention = context.call_conv
        kind = convention.get_function_type(result_type, argument_types)
        function = builder.inttoptr(arguments[0], kind.as_pointer())
        status, result = convention.call_function(
            builder, function, result_type, argument_types, arguments[1:]
        )
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    return result_type(types.intp, *argument_types), emit


def name_c_function(name: str, address: int) -> None:
    """Tell the linker where a function of `call_c_function` is."""
    binding.add_symbol(name, address)


def call_c_function(builder: Any, name: str, result: Any, arguments: Any) -> Any:
    """`result` is its LLVM type, or None for `void`. A pointer is given as an integer."""
    kind = ir.FunctionType(result or ir.VoidType(), [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def address_as(pointer_type: Any) -> Any:
    """A compiled function from an address to a value of a type that is held as a pointer."""

    @intrinsic  # type: ignore[untyped-decorator]
    def cast(typing_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

        return pointer_type(types.intp), emit

    return cast


# NumPy's PCG64 as plain data, so that thousands of generators are saved by copying one array. The
# state and the increment have 128 bits each. The last word keeps the unused half of a draw.
GENERATOR_WORDS = 6
_STATE, _INCREMENT, _HAS_HALF, _HALF = 0, 2, 4, 5
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_I32, _I64, _I128 = ir.IntType(32), ir.IntType(64), ir.IntType(128)


def generator_words(state: Any) -> Array:
    """The `state` of a PCG64 as words."""
    wide = state["state"]["state"], state["state"]["inc"]
    halves = [half for number in wide for half in reversed(divmod(number, 2**64))]
    return np.array([*halves, state["has_uint32"], state["uinteger"]], np.uint64)


def generator_state(words: Array) -> dict[str, Any]:
    """The reverse of `generator_words`."""
    state_low, state_high, increment_low, increment_high, has_half, half = words.tolist()
    state = {"state": state_high << 64 | state_low, "inc": increment_high << 64 | increment_low}
    return {"bit_generator": "PCG64", "state": state, "has_uint32": has_half, "uinteger": half}


@intrinsic  # type: ignore[untyped-decorator]
def generator_at(typing_context: Any, address: Any) -> Any:
    """A `np.random.Generator` whose state is the words at `address`."""
    kind = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        generator = cgutils.create_struct_proxy(kind)(context, builder)
        bits_type = types.NumPyRandomBitGeneratorType("bit_generator")
        bits = cgutils.create_struct_proxy(bits_type)(context, builder)
        bits.state = arguments[0]
        draws = {"uint64": (_I64, _draw_uint64), "uint32": (_I32, _draw_uint32)}
        for name, (result, draw) in (draws | {"double": (ir.DoubleType(), _draw_double)}).items():
            function = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(result, [cgutils.intp_t]), f"pcg64_{name}"
            )
            if function.is_declaration:
                function.linkage = "internal"
                inside = ir.IRBuilder(function.append_basic_block())
                inside.ret(draw(inside, function.args[0]))
            setattr(bits, f"fnptr_next_{name}", builder.ptrtoint(function, cgutils.intp_t))
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()

    return kind(types.intp), emit


def _word(builder: Any, address: Any, index: int, kind: Any = _I64) -> Any:
    return builder.inttoptr(builder.add(address, address.type(8 * index)), kind.as_pointer())


def _draw_uint64(builder: Any, address: Any) -> Any:
    """state ← state · multiplier + increment. Its two halves' XOR is rotated by its top 6 bits."""
    place = _word(builder, address, _STATE, _I128)
    increment = builder.load(_word(builder, address, _INCREMENT, _I128), align=8)
    state = builder.add(builder.mul(builder.load(place, align=8), _I128(_MULTIPLIER)), increment)
    builder.store(state, place, align=8)
    high = builder.trunc(builder.lshr(state, _I128(64)), _I64)
    mixed, turn = builder.xor(high, builder.trunc(state, _I64)), builder.lshr(high, _I64(58))
    rest = builder.and_(builder.neg(turn), _I64(63))
    return builder.or_(builder.lshr(mixed, turn), builder.shl(mixed, rest))


def _draw_uint32(builder: Any, address: Any) -> Any:
    """The low half of a draw, and at the next call its high half."""
    has_half, half = _word(builder, address, _HAS_HALF), _word(builder, address, _HALF)
    with builder.if_then(cgutils.is_not_null(builder, builder.load(has_half))):
        builder.store(_I64(0), has_half)
        builder.ret(builder.trunc(builder.load(half), _I32))
    whole = _draw_uint64(builder, address)
    builder.store(_I64(1), has_half)
    builder.store(builder.lshr(whole, _I64(32)), half)
    return builder.trunc(whole, _I32)


def _draw_double(builder: Any, address: Any) -> Any:
    """The top 53 bits, as a fraction."""
    top = builder.lshr(_draw_uint64(builder, address), _I64(11))
    return builder.fmul(builder.uitofp(top, ir.DoubleType()), ir.DoubleType()(2.0**-53))
