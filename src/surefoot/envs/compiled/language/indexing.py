"""Reading, assigning and unpacking the items of arrays, tuples, lists and dicts."""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from surefoot.envs.compiled.language import arrays, dicts
from surefoot.envs.compiled.language.arrays import element_kind, is_array, shape_of
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Value
from surefoot.envs.compiled.language.numbers import kinds_of
from surefoot.envs.compiled.language.operators import key_for
from surefoot.envs.compiled.language.scalars import plain_number
from surefoot.envs.compiled.language.values import as_index, as_iterable, fitted, keep_kind, plain


def get_item(emitter: Emitter, constant: Any, container: Value, index: Value | None = None) -> Any:
    """`container[index]`. `constant` is the index too, if it is known when compiling."""
    container = emitter.present(container)
    if index is None:
        index = emitter.constant(constant)
    if isinstance(container.type, types.BaseTuple):
        return _tuple_item(
            emitter, getattr(index.type, "literal_value", constant), container, index
        )
    if isinstance(container.type, dicts.FixedDict):
        key = getattr(index.type, "literal_value", constant)
        return dicts.get_entry(emitter, key, container, plain(emitter, index))
    if isinstance(container.type, types.Record) and isinstance(constant, str):
        return emitter.as_numpys(emitter.attribute(container, constant))
    if is_array(container):
        index = _array_index(emitter, container, index)
        return emitter.as_numpys(emitter.call(operator.getitem, container, index))
    if kinds_of(container.type):
        raise Refusal("This is one number, so it has no index.")
    return emitter.call(operator.getitem, container, _position(emitter, container, index))


def set_item(emitter: Emitter, container: Value, index: Value, value: Value) -> None:
    container, value = emitter.present(container), emitter.present(value)
    if is_array(container):
        _set_array_item(emitter, container, _array_index(emitter, container, index), value)
        return
    if isinstance(container.type, dicts.FixedDict):
        raise Refusal(dicts.CANNOT_CHANGE)
    if isinstance(index.type, types.SliceType):
        if value.type != container.type:
            raise Refusal(f"A slice of {container.type} cannot take {value.type}.")
        value = emitter.call_method(value, "copy")
    elif isinstance(container.type, types.List):
        value = fitted(emitter, value, container.type.dtype)
    elif isinstance(container.type, types.DictType):
        value = fitted(emitter, value, container.type.value_type)
    else:
        raise Refusal("Only an array, a list or a dict can be assigned an item.")
    emitter.call(operator.setitem, container, _position(emitter, container, index), value)


def with_entry(emitter: Emitter, key: str, container: Value, value: Value) -> Value:
    """What a variable holds after `variable[key] = value`."""
    if not isinstance(container.type, dicts.FixedDict):
        set_item(emitter, container, emitter.constant(key), value)
        return container
    entries = dicts.entries_of(emitter, container)
    return dicts.dict_of(emitter, entries | {key: keep_kind(emitter, value)})


def delete_item(emitter: Emitter, container: Value, index: Value) -> None:
    if isinstance(container.type, dicts.FixedDict):
        raise Refusal(dicts.CANNOT_CHANGE)
    emitter.call(operator.delitem, container, _position(emitter, container, index))


def unpack(emitter: Emitter, count: int, value: Value) -> Value:
    """For `a, b = value`."""
    value = emitter.present(value)
    if isinstance(value.type, types.BaseTuple):
        return value
    if not is_array(value):
        return as_iterable(emitter, value)
    if not value.type.ndim:
        raise Refusal("This array has no axis to unpack.")
    differs = emitter.builder.icmp_signed("!=", shape_of(emitter, value)[0], cgutils.intp_t(count))
    emitter.fail_if(differs, f"an array's first axis must have the length {count}", ValueError)
    return emitter.tuple_of([get_item(emitter, index, value) for index in range(count)])


def loop_item(emitter: Emitter, iterator: Value, item: Value) -> Value:
    """What a `for` loop gets. The numbers that come out of an array are NumPy's."""

    def restore(source: Any, item: Value) -> Value:
        if isinstance(source, types.ArrayIterator):
            return emitter.as_numpys(item)
        if isinstance(source, types.NumpyNdEnumerateType):
            position, element = emitter.parts(item)
            return emitter.tuple_of([position, emitter.as_numpys(element)])
        if isinstance(source, types.EnumerateType):
            sources = [None, source.source_type]
        elif isinstance(source, types.ZipType):
            sources = source.source_types
        else:
            return item
        return emitter.tuple_of(list(map(restore, sources, emitter.parts(item))))

    return restore(iterator.type, item)


def _position(emitter: Emitter, container: Value, index: Value) -> Value:
    if isinstance(container.type, types.DictType):
        return key_for(emitter, container, index)
    return as_index(emitter, index)


def _tuple_item(emitter: Emitter, constant: Any, items: Value, index: Value) -> Value:
    parts = emitter.parts(items)
    if isinstance(constant, slice):
        return emitter.tuple_of(parts[constant])
    if isinstance(constant, int) and -len(parts) <= constant < len(parts):
        return parts[constant]
    return emitter.call(operator.getitem, as_iterable(emitter, items), as_index(emitter, index))


def _array_index(emitter: Emitter, array: Value, index: Value) -> Value:
    """The index as Numba takes it, once each boolean array in it is known to fit its axis."""
    is_tuple = isinstance(index.type, types.BaseTuple)
    parts = [_index_part(emitter, part) for part in (emitter.parts(index) if is_tuple else [index])]
    masks = [part for part in parts if _is_mask(part)]
    if masks and (sum(map(is_array, parts)) > 1 or masks[0].type.ndim != 1):
        raise Refusal(
            "In compiled code, a boolean index has one axis and is the only array in its "
            "brackets. Use np.where(mask, a, b), or ravel() both arrays."
        )
    if masks:
        axes = [part for part in parts if part.type != types.none]
        axis = next(i for i, part in enumerate(axes) if _is_mask(part))
        if any(part.type == types.ellipsis for part in axes[:axis]):
            axis -= len(axes)
        if not -array.type.ndim <= axis < array.type.ndim:
            raise Refusal("There are more indices than the array has axes.")
        sizes = shape_of(emitter, array)[axis], shape_of(emitter, masks[0])[0]
        cause = "a boolean index does not have the shape of its array"
        emitter.fail_if(emitter.builder.icmp_signed("!=", *sizes), cause, IndexError)
    chosen = [i for i, part in enumerate(parts) if is_array(part) or kinds_of(part.type)]
    if any(map(is_array, parts)) and chosen[-1] - chosen[0] >= len(chosen):
        raise Refusal("Compiled code cannot index with an array across a slice. Index twice.")
    return emitter.tuple_of(parts) if is_tuple else parts[0]


def _is_mask(index: Value) -> bool:
    return is_array(index) and index.type.dtype == types.boolean


def _index_part(emitter: Emitter, part: Value) -> Value:
    part = emitter.present(part)
    if arrays.is_sequence(part):
        return arrays.as_array(emitter, part)
    if bool in kinds_of(part.type):
        raise Refusal("NumPy takes a bool for a mask, not for 0 or 1. Convert it with int().")
    return as_index(emitter, part)


def _set_array_item(emitter: Emitter, array: Value, index: Value, value: Value) -> None:
    arrays.require_writable(array)
    kind = element_kind(array.type)
    scratch = Emitter()
    target = scratch.call(operator.getitem, *(scratch.unknown(x.type) for x in (array, index)))
    if kinds_of(value.type) or not is_array(target):
        value = plain_number(
            emitter, arrays.require_number(value, "assignment to an element"), kind
        ).plain
    elif not is_array(value):
        value = arrays.as_array(emitter, value, kind)

    parts = emitter.parts(index) if isinstance(index.type, types.BaseTuple) else [index]
    if is_array(target):
        # Reading first checks every index, so that nothing is written if one is out of range.
        chosen = emitter.call(operator.getitem, array, index)
        while is_array(value) and value.type.ndim > chosen.type.ndim:  # as from (1, 3) to (3,)
            value = emitter.parts(unpack(emitter, 1, value))[0]
        value = arrays.elementwise(emitter, lambda _, x: x, value, out=chosen)
        if not any(map(is_array, parts)):  # That was a view, and not a copy.
            return
        own = [emitter.call(np.copy, part) if is_array(part) else part for part in parts]
        index = emitter.tuple_of(own) if isinstance(index.type, types.BaseTuple) else own[0]
    emitter.call(operator.setitem, array, index, value)
