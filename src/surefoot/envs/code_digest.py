"""A digest of the user's own code behind an environment, which shows a resume that it was edited.

It covers the classes and functions that are not installed packages', those that these name, and the
plain data that they name. Comments, layout and other code in the same file do not count.
"""

import hashlib
import site
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_NOT_THE_USERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<frozen",
    str(Path(__file__).parents[1]),
)


def digest_of(*values: Any) -> str:
    """It is the same in any process with this version of Python."""
    digest, seen = hashlib.sha256(), {}

    def add(value: Any) -> None:
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            digest.update(value.tobytes())
        elif value is None or isinstance(value, int | float | str | bytes | np.generic | Path):
            digest.update(f"{value!r},".encode(errors="replace"))
        elif id(value) not in seen:
            seen[id(value)] = value  # which keeps another object from getting its id
            for part in _parts_of(value):
                add(part)

    add(values)
    return digest.hexdigest()


def classes_of(env: Any) -> list[type]:
    """Those of an environment's wrappers, and its own. A vector of copies adds its first one's."""
    layers: dict[int, Any] = {}  # An object in `env` may well refer back to its owner.
    while env is not None and id(env) not in layers:
        layers[id(env)] = env
        own = getattr(env, "__dict__", {})
        env = (
            own["envs"][0] if isinstance(own.get("envs"), list) and own["envs"] else own.get("env")
        )
    return [type(layer) for layer in layers.values()]


def _parts_of(value: Any) -> Iterator[Any]:
    """What a value's behaviour depends on. Of any other object, that is only its class's code."""
    if isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, Mapping):
        yield from sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property | staticmethod | classmethod):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, *value.co_consts)
    elif isinstance(value, FunctionType):
        if _is_users(value):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield from _named_by(value)
    elif isinstance(value, type):
        for owner in value.__mro__:
            if any(
                isinstance(own, FunctionType) and _is_users(own) for own in vars(owner).values()
            ):
                yield {name: own for name, own in vars(owner).items() if _is_written(name, own)}
    elif not isinstance(value, ModuleType):
        yield type(value)


def _is_users(function: FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(_NOT_THE_USERS)


def _is_written(name: str, value: Any) -> bool:
    """Python gives a class attributes of its own, such as its line number."""
    return isinstance(value, FunctionType) or not name.startswith("__")


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Its closure's values and its globals. `params.GAIN` gives that attribute of the module."""
    names = sorted(_names_in(function.__code__))
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has no value yet.
            continue
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        file = getattr(value, "__file__", None) if isinstance(value, ModuleType) else None
        if file and not file.startswith(_NOT_THE_USERS):
            yield {name: vars(value)[name] for name in names if name in vars(value)}
        yield value


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
