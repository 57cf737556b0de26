"""Handing values to Numba's own functions, lists and dicts, which would convert them unchecked."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.extending import _Intrinsic
from numba.extending import is_jitted, models, register_model, typeof_impl

from surefoot.envs.compiled.language import numbers
from surefoot.envs.compiled.language.arrays import is_array, require_number
from surefoot.envs.compiled.language.dicts import Key, as_keys, dict_of
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Scalar, Value
from surefoot.envs.compiled.language.numbers import Kind, Number, family, kinds_of, name_of
from surefoot.envs.compiled.language.scalars import convert, holds, plain_number, truth

_COUNTERPARTS = {bool: np.bool_, int: np.int64, float: np.float64}
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2}


class Library(types.Dummy):  # type: ignore[misc]
    """A function of Python's or NumPy's. Its calls follow our rule for it, not Numba's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        module = getattr(function, "__module__", None) or "numpy"  # which a ufunc may lack
        module = module.removesuffix("._functions")  # MuJoCo's
        prefix = f"{module.lstrip('_')}.".replace("numpy", "np").removeprefix("builtins.")
        super().__init__(prefix + getattr(function, "__name__", type(function).__name__))


register_model(Library)(models.OpaqueModel)
typeof_impl.register(Library)(lambda library, _context: library)


def is_library_function(value: Any) -> bool:
    """Whether this becomes a `Library`. A class that may serve as a dtype stays as it is."""
    if isinstance(value, type):
        own = tuple, enum.Enum, BaseException, np.generic
        return value is tuple or not (issubclass(value, own) or value in (bool, int, float))
    return callable(value) and not (is_jitted(value) or isinstance(value, types.Type | _Intrinsic))


def plain(emitter: Emitter, value: Value) -> Value:
    """With Numba's own types for its numbers. One that may be an int or a float is a float."""
    if isinstance(value.type, Number):
        return plain_number(emitter, value, numbers.common_kind(value.type.kinds)).plain
    return _on_parts(emitter, plain, value)


def keep_kind(emitter: Emitter, value: Value) -> Value:
    """For where paths meet. Numba would make a float of an int that meets a float."""
    if kinds_of(value.type) and not isinstance(value.type, types.IntEnumMember):
        return emitter.cast(value, Number(kinds_of(value.type)))
    return _on_parts(emitter, keep_kind, value)


def fixed_dict(emitter: Emitter, keys: tuple[Key, ...], *values: Value) -> Value:
    """A dict in braces. Its numbers keep their kinds, wherever it may meet another."""
    kept = [keep_kind(emitter, value) for value in values]
    return dict_of(emitter, dict(zip(keys, kept, strict=True)))


def as_pythons(emitter: Emitter, value: Value) -> Value:
    """With Python's numbers, as `x.item()` and a `numba.njit` function give them."""
    if kinds_of(value.type) and not isinstance(value.type, types.IntEnumMember):
        return emitter.for_each_kind(lambda e, x: convert(e, x, _python_kind(x.kind)), value)
    return _on_parts(emitter, as_pythons, value)


def as_index(emitter: Emitter, value: Value) -> Value:
    """An int, or a tuple of them, where Python takes nothing else: a size, an axis or a bound."""

    def whole(emitter: Emitter, x: Scalar) -> Scalar:
        if family(x.kind) == "f" or x.kind is np.bool_:
            raise Refusal(f"An index or a size cannot be {name_of(x.kind)}. Convert it with int().")
        return convert(emitter, x, int)

    value = emitter.present(value)
    if kinds_of(value.type) and types.unliteral(value.type) != types.int64:
        return emitter.for_each_kind(whole, value)
    return _on_parts(emitter, as_index, value)


def as_float(emitter: Emitter, value: Value, use: str = "float") -> Scalar:
    return plain_number(emitter, require_number(emitter.present(value), use), float)


def as_bool(emitter: Emitter, value: Value) -> Value:
    if isinstance(value.type, types.Optional) and isinstance(value.type.type, Number):
        optional = emitter.context.make_helper(emitter.builder, *value)
        flag = as_bool(emitter, Value(value.type.type, optional.data))
        chosen = emitter.builder.select(optional.valid, flag.llvm, optional.valid)
        return Value(types.boolean, chosen)
    if kinds_of(value.type):
        return emitter.for_each_kind(truth, value)
    if is_array(value):
        size = Scalar(int, emitter.attribute(value, "size").llvm)
        cause = "the truth of an array is ambiguous, unless it has one element"
        emitter.fail_if(holds(emitter, size, "!=", 1), cause, ValueError)
        return as_bool(emitter, emitter.call_method(value, "item"))
    return emitter.call(bool, value)


def as_key(emitter: Emitter, value: Value) -> Value:
    """For a set or a dict, where equal numbers are one key whatever their kinds."""
    if isinstance(value.type, Number):
        kind = _python_kind(numbers.common_kind(value.type.kinds))
        return plain_number(emitter, value, kind).plain
    return _on_parts(emitter, as_key, value)


def as_item(emitter: Emitter, value: Value) -> Value:
    """For a list or a dict, with room for NumPy's number where it now has Python's, or the reverse.

    Numba fixes the type of a list's items before it sees what is assigned to them.
    """
    if kinds := set(kinds_of(value.type)):
        for pair in _COUNTERPARTS.items():
            if not kinds.isdisjoint(pair):
                kinds.update(pair)
        if not isinstance(value.type, types.IntEnumMember):
            return emitter.cast(value, Number(kinds))
    return _on_parts(emitter, as_item, value)


def fitted(emitter: Emitter, value: Value, wanted: Any) -> Value:
    """For a list, a set or a dict that holds the type `wanted`. Numba would cut 0.5 to 0."""
    room = kinds_of(wanted)
    refusal = Refusal(
        f"This list, set or dict holds {wanted}, and is given {value.type}. Convert the new "
        "item, or start with items of its type, as in [0.0] * 3."
    )

    def fit(emitter: Emitter, x: Scalar) -> Value:
        if x.kind not in room:
            wider = [kind for kind in room if _RANKS[family(kind)] > _RANKS[family(x.kind)]]
            if not wider:
                raise refusal
            x = convert(emitter, x, wider[0] if x.kind in numbers.PYTHON_KINDS else wider[-1])
        return emitter.cast(emitter.held(x), wanted)

    if types.unliteral(value.type) == wanted:
        return value
    if room and kinds_of(value.type):
        return emitter.for_each_kind(fit, value)
    are_tuples = all(isinstance(one, types.BaseTuple) for one in (value.type, wanted))
    if are_tuples and len(value.type) == len(wanted):
        parts = [fitted(emitter, *pair) for pair in zip(emitter.parts(value), wanted, strict=True)]
        return Value(wanted, emitter.tuple_of(parts).llvm)
    if emitter.common_type([value.type, wanted]) != wanted:
        raise refusal
    return emitter.cast(value, wanted)


def as_iterable(emitter: Emitter, value: Value) -> Value:
    """Numba can loop over a tuple, or index it with a variable, only if its items have one type."""
    value = as_keys(emitter, emitter.present(value))
    if isinstance(value.type, types.Set):
        raise Refusal("A set has another order in compiled code. Keep its items in a list too.")
    if isinstance(value.type, types.BaseTuple) and not isinstance(value.type, types.UniTuple):
        item = emitter.common_type(list(value.type)) if len(value.type) else None
        if item is not None:
            return emitter.tuple_of([emitter.cast(part, item) for part in emitter.parts(value)])
    return value


def dtype_kind(dtype: Value | None) -> Kind | None:
    """The kind that a `dtype` argument names."""
    if dtype is None:
        return None
    if isinstance(dtype.type, types.NumberClass | types.DType):
        kind = numbers.numpy_kind(dtype.type.dtype)
    elif isinstance(dtype.type, types.StringLiteral):
        kind = np.dtype(np.dtype(dtype.type.literal_value).name).type
    else:
        kind = _COUNTERPARTS.get(getattr(dtype.type, "typing_key", object))
    if kind not in numbers.KINDS:
        raise Refusal(f"Compiled code has no dtype {dtype.type}. Use a bool, an int or a float.")
    return kind


def _python_kind(kind: Kind) -> Kind:
    return {"b": bool, "f": float}.get(family(kind), int)


def _on_parts(emitter: Emitter, rule: Callable[[Emitter, Value], Value], value: Value) -> Value:
    """A tuple with the rule applied to each part. Anything else stays as it is."""
    if not isinstance(value.type, types.BaseTuple):
        return value
    parts = [rule(emitter, part) for part in emitter.parts(value)]
    if [part.type for part in parts] == list(value.type):
        return value
    return emitter.tuple_of(parts, getattr(value.type, "instance_class", None))
