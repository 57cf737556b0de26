"""Calls, attributes and constants: which rule each one gets, by the type of what it names."""

import inspect
import re
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.core import typing

from surefoot.envs.compiled.language import numbers, numpy_calls, python_calls
from surefoot.envs.compiled.language.arrays import is_array
from surefoot.envs.compiled.language.dicts import FixedDict, call_dict_method
from surefoot.envs.compiled.language.emitter import Emitter, Refusal, Rule, Value, no_such_function
from surefoot.envs.compiled.language.mujoco_types import is_mujocos
from surefoot.envs.compiled.language.numbers import family, kinds_of, name_of
from surefoot.envs.compiled.language.random_calls import call_random_method
from surefoot.envs.compiled.language.scalars import plain_number
from surefoot.envs.compiled.language.values import Library, as_bool, as_pythons, plain
from surefoot.envs.compiled.line_errors import ONE_NUMBER
from surefoot.envs.compiled.physics import objects
from surefoot.envs.compiled.self_type import SelfType

_CONTAINERS = types.List | types.Set | types.DictType


def follows_python(function: FunctionType) -> bool:
    """Whether `rewrite.py` gives it our rules. A user's `numba.njit` function has Numba's."""
    return "FOLLOWS_PYTHON" in function.__globals__


def call(emitter: Emitter, names: tuple[str, ...], function: Value, *arguments: Value) -> Any:
    """`function(...)`. The first of `arguments` are keyword arguments, and have these `names`."""
    given, named = arguments[len(names) :], dict(zip(names, arguments, strict=False))
    callee = function.type
    if isinstance(callee, types.NamedTupleClass):
        return _named_tuple(emitter, callee.instance_class, given, named)
    if isinstance(callee, types.NumberClass) and (kind := numbers.numpy_kind(callee.dtype)):
        return _follow(
            emitter, lambda e, x: numpy_calls.convert_to(e, kind, x), name_of(kind), given, named
        )
    if isinstance(callee, types.Dispatcher):
        if follows_python(callee.dispatcher.py_func):
            return emitter.call(callee, *given, **named)
        keywords = {name: plain(emitter, value) for name, value in named.items()}
        result = emitter.call(callee, *(plain(emitter, value) for value in given), **keywords)
        return as_pythons(emitter, result)
    key: Any = (
        callee.function if isinstance(callee, Library) else getattr(callee, "typing_key", None)
    )
    rule = numpy_calls.rule_for(key) if numpy_calls.is_numpys(key) else python_calls.RULES.get(key)
    if objects.is_function(key):
        from surefoot.envs.compiled.language.mujoco_calls import call_function  # slow to import

        rule = partial(call_function, key.__name__)
    if rule is None:
        raise no_such_function(callee)
    return _follow(emitter, rule, str(Library(key)), given, named)


def call_method(emitter: Emitter, name: str, names: tuple[str, ...], *values: Value) -> Any:
    """`owner.name(...)`. `values` has the owner, and then the arguments as for `call`."""
    owner, arguments = emitter.present(values[0]), values[1:]
    given, named = arguments[len(names) :], dict(zip(names, arguments, strict=False))
    method: Any
    if is_mujocos(owner):
        method = _mujoco_attributes().call_method
    elif is_array(owner) or kinds_of(owner.type):
        method = numpy_calls.call_array_method
    elif isinstance(owner.type, types.NumPyRandomGeneratorType):
        method = call_random_method
    elif isinstance(owner.type, _CONTAINERS):
        method = python_calls.call_container_method
    elif isinstance(owner.type, FixedDict):
        method = call_dict_method
    elif isinstance(emitter.attribute_type(owner, name), types.BoundFunction):
        return emitter.call_method(owner, name, *given, **named)
    else:
        return call(emitter, names, Value(emitter.attribute_type(owner, name), None), *arguments)
    return _follow(emitter, lambda e, *a, **k: method(e, name, owner, *a, **k), name, given, named)


def get_attribute(emitter: Emitter, name: str, owner: Value) -> Value:
    owner = emitter.present(owner)
    if isinstance(owner.type, SelfType):
        if holds_numpy_or_huge_number(owner.type.frozen.get(name)):
            return emitter.constant(owner.type.frozen[name])
        if name in owner.type.numpy_constants:
            return emitter.as_numpys(emitter.attribute(owner, name))
    if is_mujocos(owner):
        found_there: Value = _mujoco_attributes().get_attribute(emitter, name, owner)
        return found_there
    if is_array(owner) and name not in numpy_calls.ARRAY_ATTRIBUTES:
        raise Refusal(f"Compiled code has no attribute {name} of an array.")
    found = emitter.attribute_type(owner, name)
    if isinstance(found, types.BoundFunction):
        raise Refusal(f"Compiled code cannot keep the method {name} in a variable. Call it.")
    return emitter.attribute(owner, name)


def set_attribute(emitter: Emitter, name: str, in_place: bool, owner: Value, value: Value) -> None:
    """`owner.name = value`. With `in_place`, this is the end of `owner.name += ...`."""
    owner = emitter.present(owner)
    if is_mujocos(owner):
        _mujoco_attributes().set_attribute(emitter, name, in_place, owner, emitter.present(value))
        return
    value = _for_field(emitter, name, in_place, owner, value)
    if not (emitter.is_scratch or is_array(value)):  # `self.array += 1` has changed the array.
        signature = typing.signature(types.none, owner.type, value.type)
        emitter.context.get_setattr(name, signature)(emitter.builder, (owner.llvm, value.llvm))


def _mujoco_attributes() -> Any:
    from surefoot.envs.compiled.language import mujoco_attributes  # slow to import

    return mujoco_attributes


def _for_field(emitter: Emitter, name: str, in_place: bool, owner: Value, value: Value) -> Value:
    """The value for `self.name = value`, unless that would do something else than in Python."""
    if not isinstance(owner.type, SelfType):
        raise Refusal("Compiled code can set only the attributes of self.")
    value, field = emitter.present(value), owner.type.fields.get(name)
    if name in owner.type.structs:
        raise Refusal(f"self.{name} is set once, in __init__. Change it in place.")
    if field is None or field not in owner.type.layout.state:
        emitter.attribute_type(owner, name)  # which explains a name that does not exist
        raise Refusal(
            f"self.{name} is a constant. To make it part of the state, annotate it as float, "
            f"int, bool or np.ndarray, as in `{name}: float = 0.0`."
        )
    if field.shape is not None:
        if not in_place:
            raise Refusal(f"An array keeps its place. Write `self.{name}[:] = ...`.")
        return value
    kind, declared, accepted = {
        "f": (float, "a float", "biuf"),
        "i": (int, "an int", "biu"),
        "b": (bool, "a bool", "b"),
    }[np.dtype(field.dtype).kind]

    kinds = kinds_of(value.type)
    if not kinds or any(family(one) not in accepted for one in kinds):
        fix = ONE_NUMBER if is_array(value) else "Convert it, or change the annotation."
        raise Refusal(f"self.{name} is {declared}, and is given {value.type}. {fix}")
    return plain_number(emitter, value, kind).plain


def holds_numpy_or_huge_number(constant: Any) -> bool:
    """Whether Numba would take this constant for another: Python's number, or a uint64."""
    if isinstance(constant, tuple):
        return any(map(holds_numpy_or_huge_number, constant))
    is_huge = type(constant) is int and not -(2**63) <= constant < 2**63
    return is_huge or isinstance(constant, np.generic)


def _follow(emitter: Emitter, rule: Rule, name: str, given: Any, named: Any) -> Any:
    """A rule takes the arguments that the function does, and gets None as None."""

    def prepared(value: Value) -> Value | None:
        return None if value.type == types.none else emitter.present(value)

    if rule is as_bool:  # It alone has an answer for a value that may be None.
        return rule(emitter, *given)
    try:
        return rule(emitter, *map(prepared, given), **{k: prepared(v) for k, v in named.items()})
    except TypeError as error:
        if not (found := re.search(r"(missing|takes|got|too many) .*argument.*", str(error))):
            raise
        unknown = re.search(r"unexpected keyword argument ('\w+')", found[0])
        fault = (
            f"no argument {unknown[1]}" if unknown else f"other arguments than these {len(given)}"
        )
        raise Refusal(f"In compiled code, {name} takes {fault}.") from None


def _named_tuple(emitter: Emitter, cls: Any, given: Any, named: Any) -> Value:
    """Numba's constructor has no defaults."""
    try:
        bound = inspect.signature(cls).bind(*given, **named)
    except TypeError as error:
        raise Refusal(f"This does not make a {cls.__name__}: {error}.") from None
    parts = [
        bound.arguments.get(name) or emitter.constant(cls._field_defaults[name])
        for name in cls._fields
    ]
    return emitter.tuple_of(parts, cls)
