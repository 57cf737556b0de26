"""Giving each copy of an environment a model of its own, with meshes that all copies share.

An `__init__` may take one model from a global, which the copies would all change. Or it may load a
new one each time, whose meshes would take most of a run's memory.
"""

import copy
import gc
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import mujoco
import numpy as np

from surefoot.envs.compiled.physics import library, objects


def give_own_models(env: Any) -> None:
    """Replace each model and data of a `CompiledEnv`, unless it or a wrapper keeps their parts."""
    if not hasattr(mujoco, "mj_copyData"):  # Older releases cannot, so each keeps what it made.
        return
    inner = env.unwrapped
    names = objects.structs_of(inner)
    others = [value for name, value in vars(inner).items() if name not in names]
    if _hold_mujocos([env, *others], apart_from=inner):
        return
    old = set(objects.held_by(inner).values())
    new = {model: _own_model(model) for model in old if type(model) is mujoco.MjModel}
    for data in old - new.keys():
        new[data] = mujoco.MjData(new[data.model])
        mujoco.mj_copyData(new[data], new[data].model, data)
    for name in names:
        setattr(inner, name, new[getattr(inner, name)])


def _hold_mujocos(values: list[Any], apart_from: Any) -> bool:
    """Whether any of MuJoCo's objects or arrays can be reached from these."""
    seen = {id(apart_from)}
    while values:
        value = values.pop()
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray):
            values.append(value.base)
        elif isinstance(value, FunctionType):
            values += [value.__closure__, value.__defaults__]
        elif type(value).__name__ == "PyCapsule":  # the base of each of MuJoCo's arrays
            return True
        elif objects.is_mujocos(value):
            if not (objects.is_function(value) or objects.is_enum_member(value)):
                return True
        elif not isinstance(value, np.random.Generator):
            values += gc.get_referents(value)
    return False


def _own_model(model: Any) -> Any:
    if model.nmesh and not library.obstacle():
        from surefoot.envs.compiled.physics.shared_meshes import copy_with_shared_meshes

        with suppress(OSError):  # With no room for a temporary file, a run takes more memory.
            return copy_with_shared_meshes(model)
    return copy.copy(model)
