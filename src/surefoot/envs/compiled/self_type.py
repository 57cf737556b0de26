"""`self` inside compiled methods: a pointer to a record, whose fields read as attributes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils, errors, imputils
from numba.core.typing import templates
from numba.extending import (
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    overload_attribute,
    overload_method,
    register_model,
)

from surefoot.envs.compiled.record import RecordLayout

Functions = Mapping[str, Callable[..., Any]]


class MujocoStruct(types.Type):  # type: ignore[misc]
    """A C struct such as "mjData", or with `kind` one object of it, as `data.body(1)` gives."""

    def __init__(self, struct: str, kind: str = "") -> None:
        self.struct, self.kind = struct, kind
        class_name = "M" + struct[1:]
        super().__init__(f"{class_name}.{kind}" if kind else class_name)


@register_model(MujocoStruct)
class _MujocoStructModel(models.StructModel):  # type: ignore[misc]
    """`model` is the address of the `mjModel` that has its sizes, and `id` is the object's."""

    def __init__(self, manager: Any, struct: MujocoStruct) -> None:
        members = [(name, types.intp) for name in ("address", "model", "id")]
        super().__init__(manager, struct, members)


class SelfType(types.Type):  # type: ignore[misc]
    """`frozen` has the attributes that are part of the code, such as tuples and strings.

    `refused` has those that compiled code cannot hold, each with the reason.
    `numpy_constants` names the numbers in the record that are NumPy's and not Python's.
    """

    def __init__(
        self,
        layout: RecordLayout,
        frozen: Mapping[str, Any],
        refused: Mapping[str, str],
        numpy_constants: Sequence[str],
    ) -> None:
        self.layout, self.frozen, self.refused = layout, frozen, refused
        self.numpy_constants = numpy_constants
        self.fields = {field.name: field for field in (*layout.state, *layout.constants)}
        self.tables = {table.name: table for table in layout.tables}
        self.structs = {own.name: own.struct for own in layout.structs}
        super().__init__(type(self).__name__)


def make_self_class(name: str, methods: Functions, properties: Functions, options: Any) -> Any:
    """A subclass for one version of one environment. `name` must tell it from all others."""
    cls = type(name, (SelfType,), {})
    register_model(cls)(models.OpaqueModel)
    for overload, functions in ((overload_method, methods), (overload_attribute, properties)):
        for attribute, function in functions.items():
            overload(cls, attribute, jit_options=options, strict=False)(_returning(function))
    return cls


def _returning(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *_arguments, **_keywords: function)


@templates.infer_getattr
class _Attributes(templates.AttributeTemplate):  # type: ignore[misc]
    key = SelfType

    def generic_resolve(self, owner: SelfType, name: str) -> Any:
        if field := owner.fields.get(name):
            number = numba.from_dtype(np.dtype(field.dtype))
            return number if field.shape is None else types.Array(number, len(field.shape), "C")
        if table := owner.tables.get(name):
            number = numba.from_dtype(np.dtype(table.dtype))
            order = "C" if table.contiguous else "A"
            return types.Array(number, table.ndim, order, readonly=not table.writable)
        if name in owner.structs:
            return MujocoStruct(owner.structs[name])
        if name in owner.frozen:
            return self.context.resolve_value_type(owner.frozen[name])
        if name == "np_random":
            raise errors.TypingError("Use the `rng` argument, which is that generator.")
        undeclared = (
            f"self.{name} is not a field, a constant or a method of yours once the environment is "
            f"made. If it is part of the state, declare it, as in `{name}: float = 0.0`."
        )
        raise errors.TypingError(owner.refused.get(name, undeclared))


@lower_getattr_generic(SelfType)  # type: ignore[untyped-decorator]
def _get_attribute(context: Any, builder: Any, owner: SelfType, record: Any, name: str) -> Any:
    kind = context.typing_context.resolve_getattr(owner, name)
    if name in owner.structs:
        first = owner.layout.offset(name)
        places = (_member(context, builder, record, at, types.intp) for at in (first, first + 8))
        return cgutils.make_anonymous_struct(
            builder, [*map(builder.load, places), cgutils.intp_t(0)]
        )
    if name not in owner.fields and name not in owner.tables:
        constant = context.get_constant_generic(builder, kind, owner.frozen[name])
        return imputils.impl_ret_borrowed(context, builder, kind, constant)
    offset = owner.layout.offset(name)
    if not isinstance(kind, types.Array):
        return context.unpack_value(builder, kind, _member(context, builder, record, offset, kind))
    item = cgutils.intp_t(math.ceil(getattr(kind.dtype, "bitwidth", 8) / 8))
    if field := owner.fields.get(name):
        data = _member(context, builder, record, offset, kind.dtype)
        shape = [cgutils.intp_t(size) for size in field.shape or ()]
    else:
        address, *words = [
            builder.load(_member(context, builder, record, offset + 8 * i, types.intp))
            for i in range(1 + 2 * kind.ndim)
        ]
        data = builder.inttoptr(address, context.get_data_type(kind.dtype).as_pointer())
        shape, strides = words[: kind.ndim], words[kind.ndim :]
    if kind.layout == "C":
        strides = [functools.reduce(builder.mul, shape[i + 1 :], item) for i in range(kind.ndim)]
    array = context.make_array(kind)(context, builder)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=item, meminfo=None
    )
    return array._getvalue()


@lower_setattr_generic(SelfType)  # type: ignore[untyped-decorator]
def _set_attribute(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    (owner, kind), (record, value) = signature.args, arguments
    if not isinstance(kind, types.Array):  # `self.array += 1` has already changed the array.
        place = _member(context, builder, record, owner.layout.offset(name), kind)
        context.pack_value(builder, kind, value, place)


def _member(context: Any, builder: Any, record: Any, offset: int, kind: Any) -> Any:
    return cgutils.pointer_add(builder, record, offset, context.get_data_type(kind).as_pointer())
