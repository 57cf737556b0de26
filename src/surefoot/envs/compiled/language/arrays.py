"""Making arrays, and applying a rule for numbers to each element, with NumPy's broadcasting.

Numba's array code is slow to import, and a class that is in the cache needs none of it.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from surefoot.envs.compiled.language import numbers
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Rule, Scalar, Value
from surefoot.envs.compiled.language.numbers import Kind, kinds_of, machine_type, name_of
from surefoot.envs.compiled.language.scalars import convert, plain_number
from surefoot.envs.compiled.line_errors import ONE_NUMBER

_ZERO, _ONE = cgutils.intp_t(0), cgutils.intp_t(1)


def is_array(value: Value) -> bool:
    return isinstance(value.type, types.Array)


def is_sequence(value: Value) -> bool:
    return isinstance(value.type, types.BaseTuple | types.List)


def element_kind(array_type: Any) -> Kind:
    kind = numbers.numpy_kind(array_type.dtype)
    if kind is None:
        raise Refusal(f"Compiled code has no arrays of {array_type.dtype}.")
    return kind


def shape_of(emitter: Emitter, array: Value) -> list[Any]:
    return list(cgutils.unpack_tuple(emitter.builder, members_of(emitter, array).shape))


def require_number(value: Value, use: str) -> Value:
    """`use` names the function that it is for."""
    if not kinds_of(value.type):
        hint = f" {ONE_NUMBER}" if is_array(value) else ""
        raise Refusal(f"Compiled code has no {use}({value.type}).{hint}")
    return value


def require_writable(array: Value) -> None:
    if not array.type.mutable:
        raise Refusal(
            "This array is a read-only table, or a copy. To change a table, annotate it as state. "
            "Change MuJoCo's model through the model itself, and leave its ids and meshes alone."
        )


def empty(emitter: Emitter, shape: Sequence[Any], kind: Kind) -> Value:
    from numba.np.arrayobj import _empty_nd_impl

    array = types.Array(machine_type(kind), len(shape), "C")
    context, builder = emitter.context, emitter.builder
    return emitter.temporary(
        array, lambda: _empty_nd_impl(context, builder, array, shape)._getvalue()
    )


def elementwise(emitter: Emitter, rule: Rule, *operands: Value, out: Value | None = None) -> Value:
    """Apply a rule for `Scalar`s to numbers, arrays, tuples and lists, as a ufunc is applied."""
    operands = tuple(x if kinds_of(x.type) else as_array(emitter, x) for x in operands)
    shapes = [shape_of(emitter, x) for x in operands if is_array(x)]
    if out is not None:
        require_writable(out)
        return fill(emitter, out, rule, *(_unshared(emitter, x, out) for x in operands))
    if not any(shapes):
        return emitter.for_each_kind(rule, *(_element(emitter, x, []) for x in operands))
    return _new_array(emitter, rule, operands, shapes, _result_kind(rule, operands))


def fill(emitter: Emitter, out: Value, rule: Rule, *operands: Value) -> Value:
    """Write the rule's results into `out`, which no operand may overlap unless it is `out`."""
    builder, shape, kind = emitter.builder, shape_of(emitter, out), element_kind(out.type)
    for operand in filter(is_array, operands):
        sizes = shape_of(emitter, operand)
        if len(sizes) > len(shape):
            raise Refusal(f"An array of {len(sizes)} axes does not fit into one of {len(shape)}.")
        for size, room in zip(sizes[::-1], shape[::-1], strict=False):
            differs = [builder.icmp_signed("!=", size, other) for other in (room, _ONE)]
            emitter.fail_if(builder.and_(*differs), "the shapes do not fit", ValueError)

    def in_kind_of_out(emitter: Emitter, *scalars: Scalar) -> Value:
        return convert(emitter, rule(emitter, *scalars), kind, wraps=True).plain

    with _positions(emitter, shape) as position:
        elements = [_element(emitter, operand, position) for operand in operands]
        result = emitter.for_each_kind(in_kind_of_out, *elements)
        emitter.context.pack_value(builder, *result, _address(emitter, out, position))
    return out


def copy_of(emitter: Emitter, array: Value, kind: Kind | None = None) -> Value:
    """A new array, of this kind or else of the same."""
    result = empty(emitter, shape_of(emitter, array), kind or element_kind(array.type))
    return fill(emitter, result, lambda _, x: x, array)


def as_array(emitter: Emitter, value: Value, kind: Kind | None = None) -> Value:
    """`np.asarray`: an array that has the right dtype is not copied."""
    if is_array(value):
        return value if kind in (None, element_kind(value.type)) else copy_of(emitter, value, kind)
    kind = kind or numbers.common_kind(_kinds_within(value.type))
    shape = _nested_shape(emitter, value)
    result = empty(emitter, shape, kind)
    _write_nested(emitter, value, result, shape, [])
    return result


def write_flat(emitter: Emitter, value: Value, out: Value, start: Value) -> Value:
    """Copy as many of the numbers in `value` as fit, from `start` on. Returns where they end."""
    builder, (room,) = emitter.builder, shape_of(emitter, out)
    end = cgutils.alloca_once_value(builder, start.llvm)

    def write(value: Value) -> None:
        value = emitter.present(value)
        if isinstance(value.type, types.BaseTuple):
            for part in emitter.parts(value):
                write(part)
        elif isinstance(value.type, types.List):
            length, item = _list_reader(emitter, value)
            with _positions(emitter, [length]) as position:
                write(item(position[0]))
        elif is_array(value):
            with _positions(emitter, shape_of(emitter, value)) as position:
                write(emitter.held(_element(emitter, value, position)))
        else:
            number = plain_number(emitter, require_number(value, "float"), element_kind(out.type))
            at = builder.load(end)
            with builder.if_then(builder.icmp_signed("<", at, room), likely=True):
                emitter.context.pack_value(builder, *number.plain, _address(emitter, out, [at]))
            builder.store(builder.add(at, _ONE), end)

    write(value)
    return Value(types.intp, builder.load(end))


def _unshared(emitter: Emitter, operand: Value, out: Value) -> Value:
    """The operand, or a copy if writing to `out` might change it, as in `a -= a[0]`."""
    from numba.np.arrayobj import extents_may_overlap

    if operand is out or not is_array(operand):
        return operand
    context, builder = emitter.context, emitter.builder

    def emit() -> Any:
        extents = [end for array in (operand, out) for end in _extent(emitter, array)]
        chosen = cgutils.alloca_once_value(builder, operand.llvm)
        overlaps = extents_may_overlap(context, builder, *extents)
        with builder.if_else(overlaps, likely=False) as (shared, apart):
            with shared:
                builder.store(Emitter(builder, context).run(copy_of, [operand]).llvm, chosen)
            with apart:
                context.nrt.incref(builder, *operand)
        return builder.load(chosen)

    layout = "C" if operand.type.layout == "C" else "A"
    return emitter.temporary(operand.type.copy(layout=layout), emit)


def _extent(emitter: Emitter, array: Value) -> Any:
    """The addresses at which its memory starts and ends."""
    from numba.np.arrayobj import get_array_memory_extents

    members, builder = members_of(emitter, array), emitter.builder
    shape, strides = shape_of(emitter, array), cgutils.unpack_tuple(builder, members.strides)
    return get_array_memory_extents(
        emitter.context, builder, array.type, members, shape, strides, members.data
    )


def members_of(emitter: Emitter, array: Value) -> Any:
    return emitter.context.make_array(array.type)(emitter.context, emitter.builder, array.llvm)


@contextmanager
def _positions(emitter: Emitter, shape: Sequence[Any]) -> Iterator[list[Any]]:
    with cgutils.loop_nest(emitter.builder, shape, cgutils.intp_t) as position:
        yield list(position)


def _address(emitter: Emitter, array: Value, position: Sequence[Any]) -> Any:
    members = members_of(emitter, array)
    return cgutils.get_item_pointer(emitter.context, emitter.builder, array.type, members, position)


def _element(emitter: Emitter, operand: Value, position: Sequence[Any]) -> Value | Scalar:
    """The operand's number at this position of the result. An axis of length 1 repeats."""
    if not is_array(operand):
        return operand
    builder, shape, kind = emitter.builder, shape_of(emitter, operand), element_kind(operand.type)
    own = [
        builder.select(builder.icmp_signed("==", size, _ONE), _ZERO, index)
        for size, index in zip(shape, position[len(position) - len(shape) :], strict=True)
    ]
    held = emitter.context.unpack_value(
        builder, operand.type.dtype, _address(emitter, operand, own)
    )
    return Scalar(kind, held, in_array=bool(shape))


def _new_array(emitter: Emitter, rule: Any, operands: Any, shapes: Any, kind: Kind) -> Value:
    builder, shape = emitter.builder, []
    for sizes in itertools.zip_longest(*(one[::-1] for one in shapes), fillvalue=_ONE):
        size = sizes[0]
        for other in sizes[1:]:
            size = builder.select(builder.icmp_signed("==", size, _ONE), other, size)
        shape.append(size)
    return fill(emitter, empty(emitter, shape[::-1], kind), rule, *operands)


def _result_kind(rule: Rule, operands: Sequence[Value]) -> Kind:
    scratch = Emitter()
    stand_ins = [
        Scalar(element_kind(x.type), scratch.unknown(x.type.dtype).llvm, x.type.ndim > 0)
        if is_array(x)
        else scratch.unknown(x.type)
        for x in operands
    ]
    kinds = kinds_of(scratch.for_each_kind(rule, *stand_ins).type)
    dtypes = {numbers.common_kind([kind]) for kind in kinds}
    # A float64 can stand in for an int64, as it does in any variable that may hold either.
    if len(dtypes) > 1 and dtypes != {np.int64, np.float64}:
        either = " or ".join(sorted(map(name_of, dtypes)))
        raise Refusal(
            f"This array would be of {either}, depending on where a number came from. Convert "
            "that number with float() or int()."
        )
    return numbers.common_kind(kinds)


def _kinds_within(numba_type: Any) -> list[Kind]:
    if isinstance(numba_type, types.Array):
        return [element_kind(numba_type)]
    if isinstance(numba_type, types.List):
        return _kinds_within(numba_type.dtype)
    if isinstance(numba_type, types.BaseTuple):
        return [kind for part in numba_type for kind in _kinds_within(part)] or [float]
    if not kinds_of(numba_type):
        raise Refusal(f"NumPy cannot compute with {numba_type} in compiled code.")
    return list(kinds_of(numba_type))


def _nested_shape(emitter: Emitter, value: Value) -> list[Any]:
    """The lengths along the first elements."""
    if is_array(value):
        return shape_of(emitter, value)
    if isinstance(value.type, types.BaseTuple):
        parts = emitter.parts(value)
        return [cgutils.intp_t(len(parts)), *(_nested_shape(emitter, parts[0]) if parts else [])]
    if not isinstance(value.type, types.List):
        return []
    length, item = _list_reader(emitter, value)
    if kinds_of(value.type.dtype):
        return [length]
    cause = "An array is made from an empty list of rows. Check for that first."
    emitter.fail_if(emitter.builder.icmp_signed("==", length, _ZERO), cause)
    return [length, *_nested_shape(emitter, item(_ZERO))]


def _write_nested(emitter: Emitter, value: Value, out: Value, shape: Any, at: list[Any]) -> None:
    builder, sizes = emitter.builder, _nested_shape(emitter, value)
    if len(at) + len(sizes) != len(shape):
        raise Refusal("An array cannot be made of both numbers and rows. Use np.concatenate.")
    for size, wanted in zip(sizes, shape[len(at) :], strict=True):
        emitter.fail_if(builder.icmp_signed("!=", size, wanted), "the shapes differ", ValueError)
    if isinstance(value.type, types.BaseTuple):
        for index, part in enumerate(emitter.parts(value)):
            _write_nested(emitter, part, out, shape, [*at, cgutils.intp_t(index)])
    elif isinstance(value.type, types.List):
        with _positions(emitter, sizes[:1]) as position:
            item = _list_reader(emitter, value)[1](position[0])
            _write_nested(emitter, item, out, shape, at + position)
    else:
        with _positions(emitter, sizes) as position:
            element: Any = _element(emitter, value, position)
            number = plain_number(emitter, element, element_kind(out.type)).plain
            emitter.context.pack_value(builder, *number, _address(emitter, out, at + position))


def _list_reader(emitter: Emitter, items: Value) -> tuple[Any, Callable[[Any], Value]]:
    """The list's length, and a function from an index to its item."""
    from numba.cpython.listobj import ListInstance

    held = ListInstance(emitter.context, emitter.builder, *items)
    kind = items.type.dtype
    if emitter.is_scratch:
        return _ONE, lambda _: emitter.unknown(kind)
    return held.size, lambda index: Value(kind, held.getitem(index))
