"""Telling MuJoCo's objects from others, without importing MuJoCo, which is slow to import."""

import sys
from collections.abc import Sequence
from typing import Any

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError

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


def held_by(env: Any) -> dict[str, Any]:
    """Each model and data by its name. A model that only a data holds has one like "data.model"."""
    structs = structs_of(env)
    held = {name: getattr(env, name) for name in structs}
    for name in structs:
        if structs[name] == DATA and held[name].model not in held.values():
            held[f"{name}.model"] = held[name].model
    return held


def refuse_sharing(envs: Sequence[Any]) -> None:
    """Raise an `EnvError` if two copies of a `CompiledEnv` hold the same model or data."""
    taken: set[Any] = set()
    for env in envs:
        held = held_by(env)
        if shared := [name for name in held if held[name] in taken]:
            raise EnvError(
                f"The copies of {type(env).__name__} share self.{shared[0]}, so they would change "
                "each other's simulation. Make a new one for each, as with copy.copy(model)."
            )
        taken.update(held.values())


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
