"""The attributes of MuJoCo's model, data and contacts, read from their C structs.

Sizes and ids are read as the code runs, so one compilation serves every model.
"""

import functools
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils

from surefoot.core.errors import suggestion
from surefoot.envs.compiled.intrinsics import call_c_function
from surefoot.envs.compiled.language import arrays
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Value
from surefoot.envs.compiled.language.mujoco_types import (
    ADDRESS,
    ID,
    MODEL_ADDRESS,
    Contact,
    array_at,
    load,
    pointer_to,
    python_type,
    word,
)
from surefoot.envs.compiled.language.numbers import kinds_of, numpy_kind
from surefoot.envs.compiled.language.numpy_calls import call_array_method
from surefoot.envs.compiled.language.scalars import plain_number
from surefoot.envs.compiled.language.values import as_index
from surefoot.envs.compiled.physics import named, structs
from surefoot.envs.compiled.physics.objects import DATA, MODEL
from surefoot.envs.compiled.self_type import MujocoStruct

_CONTACT = "mjContact"
_SETTINGS = {"opt": "mjOption", "stat": "mjStatistic"}  # of the model
_DATA_NUMBERS = ("time", "energy", "ncon", "nefc", "ne", "nf", "nl")

# Other integers are ids, addresses and counts, which MuJoCo uses unchecked.
_WRITABLE_INTEGERS = ("_contype", "_conaffinity", "_group", "_priority", "eq_active", "eq_active0")


def get_attribute(emitter: Emitter, name: str, owner: Value) -> Value:
    """`owner.name`."""
    if not isinstance(owner.type, MujocoStruct):
        return _contact_attribute(emitter, name, owner)
    struct, address = owner.type.struct, word(emitter, owner, ADDRESS)
    if owner.type.kind:
        return _object_attribute(emitter, name, owner)
    if struct == MODEL and name in _SETTINGS:
        inner = _member_address(emitter, MODEL, address, name)
        return _changed(emitter, owner, MujocoStruct(_SETTINGS[name]), ADDRESS, inner)
    if struct == DATA and name == "model":
        model = word(emitter, owner, MODEL_ADDRESS)
        return _changed(emitter, owner, MujocoStruct(MODEL), ADDRESS, model)
    if struct == DATA and name == "contact":
        first, count = (_load_member(emitter, DATA, address, own) for own in ("contact", "ncon"))
        contact = Contact(structs.dtype_of(_CONTACT).itemsize)
        return array_at(emitter, first, contact, [count], writable=False)
    if name in named.arrays_of(struct):
        return _array(emitter, owner, name)
    if name not in _inline_members(struct):
        raise _no_attribute(owner, name, [*named.arrays_of(struct), *_inline_members(struct)])
    return _inline_member(emitter, struct, address, name, writable=True)


def set_attribute(emitter: Emitter, name: str, in_place: bool, owner: Value, value: Value) -> None:
    """`owner.name = value`, which copies into an array. After `+=`, that has been done."""
    target = get_attribute(emitter, name, owner)
    if arrays.is_array(target) and target.type.mutable:
        if not in_place:
            call_array_method(emitter, "fill", target, value)
        return
    struct = getattr(owner.type, "struct", _CONTACT)
    is_settable = struct in _SETTINGS.values() or (struct, name) == (DATA, "time")
    if not is_settable:
        raise Refusal(f"Compiled code can read {owner.type}.{name}, and cannot change it.")
    element = numba.from_dtype(structs.dtype_of(struct)[name])
    value = arrays.require_number(emitter.present(value), f"assignment to {name}")
    if isinstance(element, types.Integer):
        value = as_index(emitter, value)
    number = plain_number(emitter, value, numpy_kind(element) or float)
    address = _member_address(emitter, struct, word(emitter, owner, ADDRESS), name)
    emitter.builder.store(number.llvm, pointer_to(emitter, address, element))


def call_method(emitter: Emitter, method: str, owner: Value, *given: Any, **keywords: Any) -> Value:
    """`data.body("trunk")`, `model.geom(3)` and their like."""
    kind, keys = named.ALIASES.get(method, method), [*given, *keywords.values()]
    is_whole = isinstance(owner.type, MujocoStruct) and not owner.type.kind
    if not (is_whole and kind in named.kinds_of(owner.type.struct)):
        raise Refusal(f"Compiled code has no method {method} of {owner.type}.")
    if len(keys) != 1 or keys[0] is None or keywords.keys() - {"name"}:
        raise Refusal(f"{method} takes one name or id.")
    builder, (object_type, count) = emitter.builder, named.KINDS[kind]
    model, key = word(emitter, owner, MODEL_ADDRESS), keys[0]
    if kinds_of(key.type):
        found = as_index(emitter, key).llvm
        is_outside = builder.icmp_unsigned(">=", found, model_size(emitter, model, count))
        emitter.fail_if(is_outside, f"the model has no {kind} with this id", IndexError)
    else:
        arguments = [model, cgutils.int32_t(int(object_type)), c_string(emitter, key)]
        found = call_c_function(builder, "mj_name2id", cgutils.int32_t, arguments)
        found = builder.sext(found, cgutils.intp_t)
        cause = f"the model has no {kind} with this name"
        emitter.fail_if(cgutils.is_neg_int(builder, found), cause, KeyError)
    return _changed(emitter, owner, MujocoStruct(owner.type.struct, kind), ID, found)


def model_size(emitter: Emitter, model: Any, name: str) -> Any:
    """Such as "nq", of the model at this address."""
    return _load_member(emitter, MODEL, model, name)


def c_string(emitter: Emitter, text: Value) -> Any:
    """The address of the text in UTF-8, with a zero at its end."""
    context, builder = emitter.context, emitter.builder
    if isinstance(text.type, types.StringLiteral):
        encoded = text.type.literal_value.encode() + b"\0"
        return builder.ptrtoint(context.insert_const_bytes(builder.module, encoded), cgutils.intp_t)
    if text.type != types.unicode_type:
        raise Refusal(f"A name is a string, not {text.type}.")
    string = context.make_helper(builder, *text)
    cause = "A name that is not ASCII must stand in the call itself. Or look up its id in __init__."
    emitter.fail_if(cgutils.is_null(builder, string.is_ascii), cause)
    copy = arrays.empty(emitter, [builder.add(string.length, cgutils.intp_t(1))], np.uint8)
    characters = arrays.members_of(emitter, copy).data
    cgutils.raw_memcpy(builder, characters, string.data, string.length, 1)
    builder.store(cgutils.int8_t(0), builder.gep(characters, [string.length]))
    return builder.ptrtoint(characters, cgutils.intp_t)


def _changed(emitter: Emitter, owner: Value, kind: MujocoStruct, index: int, new: Any) -> Value:
    """`owner` as another type, and with another value for one of its words."""
    return Value(kind, emitter.builder.insert_value(owner.llvm, new, index))


def _member_address(emitter: Emitter, struct: str, address: Any, name: str) -> Any:
    return emitter.builder.add(address, cgutils.intp_t(structs.offset_of(struct, name)))


def _load_member(emitter: Emitter, struct: str, address: Any, name: str) -> Any:
    place = _member_address(emitter, struct, address, name)
    return load(emitter, place, structs.dtype_of(struct)[name])


def _inline_members(struct: str) -> tuple[str, ...]:
    """The numbers and small arrays that the struct holds itself."""
    names = structs.dtype_of(struct).names or ()
    if struct == MODEL:
        return names[: names.index("opt")]
    return _DATA_NUMBERS if struct == DATA else names


def _inline_member(emitter: Emitter, struct: str, address: Any, name: str, writable: bool) -> Value:
    dtype = structs.dtype_of(struct)[name]
    if not dtype.shape:
        return Value(python_type(dtype), _load_member(emitter, struct, address, name))
    place, shape = _member_address(emitter, struct, address, name), map(cgutils.intp_t, dtype.shape)
    return array_at(emitter, place, numba.from_dtype(dtype.base), list(shape), writable=writable)


def _array(emitter: Emitter, owner: Value, name: str) -> Value:
    """One that the model or the data points to."""
    first, shape = _address_and_shape(emitter, owner, name)
    return _view(emitter, owner, name, first, shape)


def _address_and_shape(emitter: Emitter, owner: Value, name: str) -> tuple[Any, list[Any]]:
    builder, struct, address = emitter.builder, owner.type.struct, word(emitter, owner, ADDRESS)

    def size(factor: str) -> Any:
        if factor.isdecimal():
            return cgutils.intp_t(int(factor))
        if factor.startswith("mj"):  # a constant, which is the length of a row
            return cgutils.intp_t(named.arrays_of(struct)[name].shape[1])
        if struct == DATA and factor in _DATA_NUMBERS:
            return _load_member(emitter, DATA, address, factor)
        return model_size(emitter, word(emitter, owner, MODEL_ADDRESS), factor)

    shape = [
        functools.reduce(builder.mul, map(size, str(extent).split("*")))
        for extent in structs.extents_of(struct)[name]
    ]
    first = _load_member(emitter, struct, address, name)
    if name.startswith("efc_"):  # These do not exist before the constraints are made.
        shape[0] = builder.select(cgutils.is_null(builder, first), cgutils.intp_t(0), shape[0])
    return first, shape


def _view(emitter: Emitter, owner: Value, name: str, first: Any, shape: list[Any]) -> Value:
    """Of all or a part of the array with this name."""
    dtype = named.arrays_of(owner.type.struct)[name].dtype
    is_state = structs.may_change(name) if owner.type.struct == MODEL else name[:4] != "efc_"
    is_safe = dtype.kind == "f" or name.endswith(_WRITABLE_INTEGERS)
    return array_at(emitter, first, numba.from_dtype(dtype), shape, writable=is_state and is_safe)


def _object_attribute(emitter: Emitter, attribute: str, owner: Value) -> Value:
    """Of what `call_method` gave: its id, or its rows of an array."""
    builder, struct, kind = emitter.builder, owner.type.struct, owner.type.kind
    if attribute == "id":
        return Value(types.int64, word(emitter, owner, ID))
    attributes = named.attributes_of(struct, kind)
    if attribute not in attributes:
        raise _no_attribute(owner, attribute, attributes)
    name, is_one_row = attributes[attribute]
    first, (_, *row_shape) = _address_and_shape(emitter, owner, name)
    start, count = _rows_of(emitter, owner, structs.extents_of(struct)[name][0])
    item_bytes = cgutils.intp_t(named.arrays_of(struct)[name].itemsize)
    first = builder.add(first, functools.reduce(builder.mul, [start, *row_shape], item_bytes))
    if is_one_row:
        cause = f"This {kind} does not have exactly one row of {name}. Index that array itself."
        emitter.fail_if(builder.icmp_signed("!=", count, cgutils.intp_t(1)), cause)
    return _view(emitter, owner, name, first, row_shape if is_one_row else [count, *row_shape])


def _rows_of(emitter: Emitter, owner: Value, extent: Any) -> tuple[Any, Any]:
    """The first of an object's rows in an array of this length, and how many they are."""
    builder, kind, own_id = emitter.builder, owner.type.kind, word(emitter, owner, ID)
    if extent == named.KINDS[kind][1]:
        return own_id, cgutils.intp_t(1)

    def entry(name: str) -> Any:
        table = _load_member(emitter, MODEL, word(emitter, owner, MODEL_ADDRESS), name)
        return load(emitter, builder.add(table, builder.mul(own_id, cgutils.intp_t(4))), np.int32)

    starts, counts = named.ROWS[kind, extent]
    if isinstance(counts, str):
        return entry(starts), entry(counts)
    count, joint_type = cgutils.intp_t(1), entry("jnt_type")
    for one_type, its_count in counts.items():
        is_it = builder.icmp_signed("==", joint_type, cgutils.intp_t(int(one_type)))
        count = builder.select(is_it, cgutils.intp_t(its_count), count)
    return entry(starts), count


def _contact_attribute(emitter: Emitter, name: str, owner: Value) -> Value:
    """Of one contact, or an array with a row for each of several."""
    builder, names = emitter.builder, _inline_members(_CONTACT)
    if name not in names:
        raise _no_attribute(owner, name, names)
    if not arrays.is_array(owner):
        address = builder.ptrtoint(owner.llvm, cgutils.intp_t)
        return _inline_member(emitter, _CONTACT, address, name, writable=False)
    if owner.type.layout != "C" or not owner.type.ndim == 1 or owner.type.mutable:
        raise Refusal(f"Take {name} first and index that, as in data.contact.{name}[chosen].")
    dtype = structs.dtype_of(_CONTACT)[name]
    first = builder.ptrtoint(arrays.members_of(emitter, owner).data, cgutils.intp_t)
    first = _member_address(emitter, _CONTACT, first, name)
    shape = [*arrays.shape_of(emitter, owner), *map(cgutils.intp_t, dtype.shape)]
    element, row_bytes = numba.from_dtype(dtype.base), owner.type.dtype.size
    return array_at(emitter, first, element, shape, writable=False, row_bytes=row_bytes)


def _no_attribute(owner: Value, name: str, known: Any) -> Refusal:
    described = "MjContact" if arrays.is_array(owner) else owner.type
    hint = suggestion(name, known, otherwise="Read it in __init__, if that will do.")
    return Refusal(f"Compiled code has no attribute {name} of {described}. {hint}")
