"""Numbers that remember whether they are Python's or NumPy's.

A number's *kind* is its class in Python: `int`, `np.int64`, `np.float32` and so on. The kind
decides the arithmetic: `True + True` is 2 and `np.True_ + np.True_` is true, and a float32 times a
`float` is a float32, but times an `np.float64` it is a float64. Numba has one type for both of such
a pair. Here its `boolean`, `int64` and `float64` stand for Python's, and `Number` for the rest.
"""

from collections.abc import Iterable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import lower_cast, models, register_model

Kind = type[Any]

PYTHON_KINDS: tuple[Kind, ...] = (bool, int, float)
_SIGNED = np.int8, np.int16, np.int32, np.int64
_UNSIGNED = np.uint8, np.uint16, np.uint32, np.uint64
KINDS: tuple[Kind, ...] = (*PYTHON_KINDS, np.bool_, *_SIGNED, *_UNSIGNED, np.float32, np.float64)

_MACHINE_TYPES = {kind: numba.from_dtype(np.dtype(kind)) for kind in KINDS} | {int: types.int64}
_NUMPY_KINDS = {_MACHINE_TYPES[kind]: kind for kind in KINDS if kind not in PYTHON_KINDS}
_PLAIN_KINDS = _NUMPY_KINDS | {_MACHINE_TYPES[kind]: kind for kind in PYTHON_KINDS}


class Number(types.Type):  # type: ignore[misc]
    """A number of one of these kinds. After `total = 0` and `total += array[i]` there are two."""

    def __init__(self, kinds: Iterable[Kind]) -> None:
        self.kinds = tuple(sorted(set(kinds), key=KINDS.index))
        super().__init__(" or ".join(map(name_of, self.kinds)))

    def unify(self, context: Any, other: Any) -> Any:
        return Number(self.kinds + kinds_of(other)) if kinds_of(other) else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if kinds_of(other) and self.unify(context, other) == self else None


@register_model(Number)
class _NumberModel(models.StructModel):  # type: ignore[misc]
    """`kind` is an index into `KINDS`. LLVM drops it where it is known or has no effect."""

    def __init__(self, manager: Any, number: Number) -> None:
        members = [("kind", types.int8), ("whole", types.int64), ("real", types.float64)]
        super().__init__(manager, number, members)


def kinds_of(numba_type: Any) -> tuple[Kind, ...]:
    """The kinds that a value of this type may have. There are none if it is not a number."""
    if isinstance(numba_type, Number):
        return numba_type.kinds
    if isinstance(numba_type, types.IntEnumMember):
        return (int,)
    kind = _PLAIN_KINDS.get(types.unliteral(numba_type))
    return (kind,) if kind else ()


def type_for(kinds: Iterable[Kind]) -> Any:
    """The reverse of `kinds_of`."""
    number = Number(kinds)
    is_plain = len(number.kinds) == 1 and number.kinds[0] in PYTHON_KINDS
    return machine_type(number.kinds[0]) if is_plain else number


def machine_type(kind: Kind) -> Any:
    """Numba's own type, which is also that of an array's element."""
    return _MACHINE_TYPES[kind]


def numpy_kind(numba_type: Any) -> Kind | None:
    """The kind of an element of this type, unless it is something else, such as a complex."""
    return _NUMPY_KINDS.get(types.unliteral(numba_type))


def common_kind(kinds: Iterable[Kind]) -> Kind:
    """The dtype of an array that is made from numbers of these kinds."""
    return np.dtype(np.result_type(*(machine_type(kind).name for kind in kinds)).name).type


def family(kind: Kind) -> str:
    """NumPy's letter: `b` for a bool, `i` and `u` for integers, or `f`."""
    return np.dtype(kind).kind


def name_of(kind: Kind) -> str:
    return kind.__name__ if kind in PYTHON_KINDS else f"np.{np.dtype(kind).name}"


def pack(context: Any, builder: Any, kind: Kind, machine_value: Any) -> Any:
    """A `Number` from a value of the kind's machine type."""
    whole, real = context.get_constant(types.int64, 0), context.get_constant(types.float64, 0.0)
    if family(kind) == "f":
        real = context.cast(builder, machine_value, machine_type(kind), types.float64)
    else:
        whole = context.cast(builder, machine_value, machine_type(kind), types.int64)
    return cgutils.make_anonymous_struct(builder, [cgutils.int8_t(KINDS.index(kind)), whole, real])


def unpack(context: Any, builder: Any, kind: Kind, number: Any) -> Any:
    """The reverse of `pack`."""
    if family(kind) == "b":
        return builder.trunc(builder.extract_value(number, 1), cgutils.bool_t)
    member, held = (2, types.float64) if family(kind) == "f" else (1, types.int64)
    return context.cast(builder, builder.extract_value(number, member), held, machine_type(kind))


@lower_cast(Number, Number)  # type: ignore[untyped-decorator]
def _to_more_kinds(context: Any, builder: Any, given: Number, wanted: Number, value: Any) -> Any:
    return value


@lower_cast(types.Number, Number)  # type: ignore[untyped-decorator]
@lower_cast(types.Boolean, Number)  # type: ignore[untyped-decorator]
@lower_cast(types.IntEnumMember, Number)  # type: ignore[untyped-decorator]
def _from_plain(context: Any, builder: Any, given: Any, wanted: Number, value: Any) -> Any:
    return pack(context, builder, kinds_of(given)[0], value)
