"""The dicts of observations, actions and masks, whose keys are known when compiling.

Numba's own dict holds values of one type, and allocates. This one is its values side by side, as a
tuple is. So it cannot be changed in place: `observation[key] = ...` gives the variable a new one.
"""

import operator
from collections.abc import Mapping
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import lower_cast, models, register_model

from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Value

Key = str | int

WRITE_IN_BRACES = 'Write the dict in braces, with constant keys, as in {"sensed": x, "hidden": y}.'
CANNOT_CHANGE = f"Compiled code cannot change this dict. {WRITE_IN_BRACES}"


class FixedDict(types.Type):  # type: ignore[misc]
    """`entries` has the type of each key's value."""

    def __init__(self, entries: Mapping[Key, Any]) -> None:
        self.entries = dict(entries)
        super().__init__("{" + ", ".join(f"{key!r}: {own}" for key, own in entries.items()) + "}")

    @property
    def key(self) -> Any:
        """What Numba tells types apart by."""
        return tuple(self.entries.items())

    def unify(self, context: Any, other: Any) -> Any:
        if not self._has_keys_of(other):
            return None
        pairs = {key: (own, other.entries[key]) for key, own in self.entries.items()}
        unified = {key: context.unify_pairs(*pair) for key, pair in pairs.items()}
        return None if None in unified.values() else FixedDict(unified)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if self.unify(context, other) == self else None

    def _has_keys_of(self, other: Any) -> bool:
        return isinstance(other, FixedDict) and other.entries.keys() == self.entries.keys()


@register_model(FixedDict)
class _FixedDictModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: FixedDict) -> None:
        members = [(f"value{index}", own) for index, own in enumerate(kind.entries.values())]
        super().__init__(manager, kind, members)


@lower_cast(FixedDict, FixedDict)  # type: ignore[untyped-decorator]
def _convert(context: Any, builder: Any, given: FixedDict, wanted: FixedDict, held: Any) -> Any:
    emitter = Emitter(builder, context)
    entries = entries_of(emitter, Value(given, held))
    converted = {key: emitter.cast(entries[key], own) for key, own in wanted.entries.items()}
    return dict_of(emitter, converted).llvm


def dict_of(emitter: Emitter, entries: Mapping[Key, Value]) -> Value:
    values = {key: emitter.cast(x, types.unliteral(x.type)) for key, x in entries.items()}
    held = cgutils.make_anonymous_struct(emitter.builder, [x.llvm for x in values.values()])
    return Value(FixedDict({key: x.type for key, x in values.items()}), held)


def entries_of(emitter: Emitter, fixed: Value) -> dict[Key, Value]:
    return {
        key: Value(own, emitter.builder.extract_value(fixed.llvm, index))
        for index, (key, own) in enumerate(fixed.type.entries.items())
    }


def as_keys(emitter: Emitter, value: Value) -> Value:
    """For a loop, `in` and `len`, a fixed dict is the tuple of its keys. All else stays."""
    if not isinstance(value.type, FixedDict):
        return value
    return emitter.constant(tuple(value.type.entries))


def get_entry(emitter: Emitter, constant: Any, fixed: Value, key: Value) -> Value:
    """`fixed[key]`. `constant` is the key too, if it is known when compiling."""
    entries = entries_of(emitter, fixed)
    if constant is not None:
        if constant not in entries:
            raise Refusal(f"This dict has no key {constant!r}. Its keys are {list(entries)}.")
        return entries[constant]
    if not entries:
        raise Refusal("This dict is empty.")
    chosen, is_found = next(iter(entries.values())), cgutils.false_bit
    for own_key, value in entries.items():
        is_this = emitter.call(operator.eq, key, emitter.constant(own_key)).llvm
        chosen = emitter.select(is_this, value, chosen)
        is_found = emitter.builder.or_(is_found, is_this)
    emitter.fail_if(emitter.builder.not_(is_found), "the dict has no such key", KeyError)
    return chosen


def call_dict_method(emitter: Emitter, name: str, fixed: Value, *_arguments: Any) -> Value:
    """Each of the three views is a tuple."""
    entries = entries_of(emitter, fixed)
    if name == "keys":
        return as_keys(emitter, fixed)
    if name == "values":
        return emitter.tuple_of(list(entries.values()))
    if name == "items":
        pairs = [[emitter.constant(key), value] for key, value in entries.items()]
        return emitter.tuple_of(list(map(emitter.tuple_of, pairs)))
    raise Refusal(f"Compiled code has no method {name} of this dict. {WRITE_IN_BRACES}")
