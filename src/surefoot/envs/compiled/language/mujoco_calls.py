"""MuJoCo's functions. Their C declarations say what each takes, and that is checked first."""

import functools
import inspect
from typing import Any

import numba
import numpy as np
from mujoco.introspect import ast_nodes
from mujoco.introspect.functions import FUNCTIONS
from numba.core import cgutils

from surefoot.envs.compiled.intrinsics import call_c_function
from surefoot.envs.compiled.language import arrays
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Value
from surefoot.envs.compiled.language.mujoco_attributes import c_string, model_size
from surefoot.envs.compiled.language.mujoco_types import (
    ADDRESS,
    MODEL_ADDRESS,
    python_type,
    word,
)
from surefoot.envs.compiled.language.numbers import family, kinds_of
from surefoot.envs.compiled.language.scalars import plain_number
from surefoot.envs.compiled.language.values import as_float
from surefoot.envs.compiled.line_errors import UnsafeCall
from surefoot.envs.compiled.physics import functions
from surefoot.envs.compiled.physics.objects import DATA, MODEL
from surefoot.envs.compiled.self_type import MujocoStruct

_ELEMENTS = {"mjtNum": np.float64, "int": np.int32, "mjtByte": np.uint8, "mjtBool": np.bool_}
_NULL = cgutils.intp_t(0)


def call_function(name: str, emitter: Emitter, *given: Any, **named: Any) -> Value | None:
    """`mujoco.name(...)`, with the arguments that the Python bindings take."""
    if name not in functions.SUPPORTED:
        raise Refusal(f"Compiled code has no mujoco.{name}. Call it in __init__, if that will do.")
    bound = _python_signature(name).bind(*given, **named).arguments
    call = _Call(emitter, name)
    arguments = call.arguments(bound)
    returned = FUNCTIONS[name].return_type.name
    if returned == "void":
        count = cgutils.int32_t(1)
        if bound.get("nstep"):
            count = call.integer("nstep", bound["nstep"])
        with cgutils.for_range(emitter.builder, count):
            call_c_function(emitter.builder, name, None, arguments)
        return None
    element = numba.from_dtype(np.dtype(_ELEMENTS[returned]))
    result = call_c_function(
        emitter.builder, name, emitter.context.get_data_type(element), arguments
    )
    return emitter.cast(Value(element, result), python_type(_ELEMENTS[returned]))


def _python_signature(name: str) -> inspect.Signature:
    """The bindings leave out the sizes of arrays, and give `mj_step` a number of steps."""
    sizes = {size for shape in functions.SUPPORTED[name].values() for size in shape}
    names = [own.name for own in FUNCTIONS[name].parameters if own.name not in sizes]
    usual = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(own, usual) for own in names]
    if optional := functions.OPTIONAL.get(name):
        parameters = [own for own in parameters if own.name != optional]
        parameters.append(inspect.Parameter(optional, usual, default=None))
    return inspect.Signature(parameters)


class _Call:
    """The arguments of one call, as C takes them."""

    def __init__(self, emitter: Emitter, name: str) -> None:
        self._emitter, self._builder, self._name = emitter, emitter.builder, name
        self._declared = {own.name: own for own in FUNCTIONS[name].parameters}
        self._given: dict[str, Any] = {}

    def arguments(self, bound: dict[str, Any]) -> list[Any]:
        """Arrays come last, since the other arguments decide their sizes."""
        given, shapes = self._given, {}
        for name, declared in self._declared.items():
            if isinstance(declared.type, ast_nodes.ArrayType):
                shapes[name] = declared.type.extents
            elif name in functions.SUPPORTED[self._name]:
                shapes[name] = functions.SUPPORTED[self._name][name]
            elif name in bound:
                given[name] = self._other(name, declared.type, bound[name])
        self._check_ids()
        for name, shape in shapes.items():
            given[name] = self._array(name, bound.get(name), shape)
        return [given[name] for name in self._declared]

    def integer(self, name: str, value: Value) -> Any:
        kinds = kinds_of(value.type)
        if not kinds or "f" in map(family, kinds):
            raise self._refusal(name, "an int", value)
        return plain_number(self._emitter, value, np.int32).llvm

    def _other(self, name: str, declared: Any, value: Value | None) -> Any:
        if value is None:
            raise Refusal(f"{name} of {self._name} cannot be None.")
        if isinstance(declared, ast_nodes.ValueType):
            if declared.name == "mjtNum":
                return as_float(self._emitter, value, self._name).llvm
            return self.integer(name, value)
        struct = declared.inner_type.name
        if struct not in (MODEL, DATA):
            return c_string(self._emitter, value)
        if value.type != MujocoStruct(struct):
            raise self._refusal(name, f"an {MujocoStruct(struct)}", value)
        if struct == DATA and "m" in self._given:
            own_model = word(self._emitter, value, MODEL_ADDRESS)
            differs = self._builder.icmp_signed("!=", own_model, self._given["m"])
            cause = f"{self._name} was given a data that was made from another model."
            self._emitter.fail_if(differs, cause, UnsafeCall)
        return word(self._emitter, value, ADDRESS)

    def _check_ids(self) -> None:
        """Neither the library nor its bindings do."""
        builder = self._builder
        for name, value in self._given.items():
            if name == "objid":
                count = _NULL
                for object_type, size in functions.OBJECT_COUNTS.items():
                    wanted = cgutils.int32_t(int(object_type))
                    is_it = builder.icmp_signed("==", self._given["objtype"], wanted)
                    count = builder.select(is_it, self._size(size), count)
            elif name in functions.ID_COUNTS:
                count = self._size(functions.ID_COUNTS[name])
            else:
                continue
            is_outside = builder.icmp_unsigned(">=", builder.sext(value, count.type), count)
            cause = f"{name} of {self._name} is not the id of such an object in the model."
            self._emitter.fail_if(is_outside, cause, UnsafeCall)

    def _array(self, name: str, value: Value | None, shape: tuple[str | int, ...]) -> Any:
        """Its address. An input is converted, and an output must already be as C needs it."""
        emitter, declared = self._emitter, self._declared[name]
        if value is None:
            if not declared.nullable:
                raise Refusal(f"{name} of {self._name} cannot be None.")
            return _NULL
        element = declared.type.inner_type
        kind = _ELEMENTS[element.name]
        if element.is_const and (arrays.is_array(value) or arrays.is_sequence(value)):
            value = arrays.as_array(emitter, value, kind)
            value = value if value.type.layout == "C" else arrays.copy_of(emitter, value)
        elif not (arrays.is_array(value) and arrays.element_kind(value.type) is kind):
            raise self._refusal(name, f"an array of {np.dtype(kind)}", value)
        else:
            arrays.require_writable(value)
        described = f"an array of the shape ({', '.join(map(str, shape))})"
        if value.type.ndim != len(shape):
            raise self._refusal(name, described, value)
        cause = f"{name} of {self._name} must be {described}, in one piece"
        emitter.fail_if(self._builder.not_(self._fits(value, shape)), cause, TypeError)
        return self._builder.ptrtoint(arrays.members_of(emitter, value).data, cgutils.intp_t)

    def _fits(self, array: Value, shape: tuple[str | int, ...]) -> Any:
        """The first array that has one of C's size arguments in its shape decides that size."""
        builder, members = self._builder, arrays.members_of(self._emitter, array)
        sizes, strides = (
            cgutils.unpack_tuple(builder, own) for own in (members.shape, members.strides)
        )
        fits = cgutils.true_bit
        for axis, (size, wanted) in enumerate(zip(sizes, shape, strict=True)):
            if wanted in self._declared and wanted not in self._given:
                self._given[str(wanted)] = builder.trunc(size, cgutils.int32_t)
            stride = functools.reduce(builder.mul, sizes[axis + 1 :], members.itemsize)
            is_dense = builder.or_(
                builder.icmp_signed("==", strides[axis], stride),
                builder.icmp_signed("<=", size, cgutils.intp_t(1)),
            )
            has_size = builder.icmp_signed("==", size, self._size(wanted))
            fits = builder.and_(fits, builder.and_(has_size, is_dense))
        return fits

    def _size(self, size: str | int) -> Any:
        builder, given = self._builder, self._given
        if isinstance(size, int):
            return cgutils.intp_t(size)
        if size == functions.STATE_SIZE:
            count = call_c_function(builder, size, cgutils.int32_t, [given["m"], given["sig"]])
            return builder.sext(count, cgutils.intp_t)
        if size in given:
            return builder.sext(given[size], cgutils.intp_t)
        return model_size(self._emitter, given["m"], size)

    def _refusal(self, name: str, wanted: str, value: Value) -> Refusal:
        return Refusal(f"{name} of {self._name} must be {wanted}, not {value.type}.")
