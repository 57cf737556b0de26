"""Telling MuJoCo's objects from others, without importing MuJoCo, which is slow to import."""

import sys
from typing import Any

from surefoot.core.arrays import Array

MODEL, DATA = "mjModel", "mjData"  # the names of the C structs


def structs_of(env: Any) -> dict[str, str]:
    """The attributes that hold a model or a data, each with `MODEL` or `DATA`."""
    if not (mujoco := sys.modules.get("mujoco")):
        return {}
    structs = {mujoco.MjModel: MODEL, mujoco.MjData: DATA}
    attributes: dict[str, Any] = {}
    for owner in (*reversed(type(env).__mro__), env):
        attributes |= vars(owner)
    found = {name: type(value) for name, value in attributes.items() if type(value) in structs}
    return {name: structs[found[name]] for name in sorted(found)}


def is_view_of(data: Any, array: Array) -> bool:
    """Whether the array is a part of one of an `MjData`'s, of which `qpos` is the first."""
    return bool(0 <= array.ctypes.data - data.qpos.ctypes.data < data.nbuffer)


def is_mujocos(value: Any) -> bool:
    """Whether this is one of MuJoCo's functions or classes, or an object of such a class."""
    module = getattr(value, "__module__", None)
    return isinstance(module, str) and module.startswith("mujoco._")


def is_function(value: Any) -> bool:
    return is_mujocos(value) and callable(value) and not isinstance(value, type)


def is_enum_member(value: Any) -> bool:
    return is_mujocos(value) and hasattr(type(value), "__members__")
