"""MuJoCo's objects as compiled code holds them, and reading the memory behind them."""

import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from surefoot.envs.compiled.language.emitter import Emitter, Value
from surefoot.envs.compiled.self_type import MujocoStruct
from surefoot.envs.instability import BAD_NUMBERS

ADDRESS, MODEL_ADDRESS, ID = range(3)  # the words of a `MujocoStruct`


class Contact(types.Record):  # type: ignore[misc]
    """An `mjContact`. `data.contact` is an array of them, so it has slices and a length."""

    def __init__(self, size: int) -> None:
        super().__init__([], size, True)
        self.name = "MjContact"


register_model(Contact)(models.RecordModel)


def is_mujocos(value: Value) -> bool:
    """Whether `mujoco_attributes.py` has the rules for its attributes."""
    is_contacts = isinstance(value.type, types.Array) and isinstance(value.type.dtype, Contact)
    return is_contacts or isinstance(value.type, MujocoStruct | Contact)


def word(emitter: Emitter, struct: Value, index: int) -> Any:
    return emitter.builder.extract_value(struct.llvm, index)


def pointer_to(emitter: Emitter, address: Any, element: Any) -> Any:
    return emitter.builder.inttoptr(address, emitter.context.get_data_type(element).as_pointer())


def load(emitter: Emitter, address: Any, dtype: Any) -> Any:
    """The number there, as a bool, an int64 or a float64."""
    context, builder, element = emitter.context, emitter.builder, numba.from_dtype(np.dtype(dtype))
    number = context.unpack_value(builder, element, pointer_to(emitter, address, element))
    return emitter.cast(Value(element, number), python_type(dtype)).llvm


def python_type(dtype: Any) -> Any:
    """Numba's type for the Python number that the bindings make of this."""
    return {"b": types.boolean, "f": types.float64}.get(np.dtype(dtype).kind, types.int64)


def array_at(
    emitter: Emitter,
    address: Any,
    element: Any,
    shape: Sequence[Any],
    *,
    writable: bool,
    row_bytes: int | None = None,
) -> Value:
    """A view of memory that MuJoCo owns. With `row_bytes`, its rows lie that far apart."""
    context, builder = emitter.context, emitter.builder
    kind = types.Array(element, len(shape), "A" if row_bytes else "C", readonly=not writable)
    item = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(element)))
    strides = [functools.reduce(builder.mul, shape[i + 1 :], item) for i in range(len(shape))]
    if row_bytes:
        strides[0] = cgutils.intp_t(row_bytes)
    array, data = context.make_array(kind)(context, builder), pointer_to(emitter, address, element)
    context.populate_array(
        array, data=data, shape=list(shape), strides=strides, itemsize=item, meminfo=None
    )
    return Value(kind, array._getvalue())


def take_instability(emitter: Emitter, datas: Sequence[int], record: Value) -> Value:
    """`is_unstable` and then `clear`, for the datas at these offsets in a record."""
    builder, found = emitter.builder, cgutils.false_bit
    for offset in datas:
        counts = load(emitter, builder.add(record.llvm, cgutils.intp_t(offset + 16)), np.intp)
        for i in range(len(BAD_NUMBERS)):  # Each count is the half of an `mjWarningStat`.
            count = pointer_to(emitter, builder.add(counts, cgutils.intp_t(8 * i)), types.int32)
            found = builder.or_(found, cgutils.is_not_null(builder, builder.load(count)))
            builder.store(cgutils.int32_t(0), count)
    return Value(types.boolean, found)
