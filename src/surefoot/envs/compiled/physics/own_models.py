"""Giving each copy of an environment a model of its own, with meshes that all copies share.

An `__init__` may take one model from a global, which the copies would all change. Or it may load a
new one each time, whose meshes would take most of a run's memory.
"""

import copy
import ctypes
import gc
import weakref
from types import FunctionType, ModuleType
from typing import Any

import mujoco
import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs.compiled.physics import library, objects, structs
from surefoot.envs.compiled.physics.objects import DATA, MODEL

_shared_meshes: "weakref.WeakValueDictionary[Any, Array]" = weakref.WeakValueDictionary()


def give_own_models(env: Any) -> None:
    """Replace each model and data of a `CompiledEnv`, unless it or a wrapper keeps their parts."""
    inner = env.unwrapped
    names = objects.structs_of(inner)
    others = [value for name, value in vars(inner).items() if name not in names]
    if library.obstacle() or _hold_mujocos([env, *others], apart_from=inner):
        return
    old = {name: getattr(inner, name) for name in names}
    new = {old[name]: _own_model(old[name]) for name in names if names[name] == MODEL}
    for data in {old[name] for name in names if names[name] == DATA}:
        new[data] = mujoco.MjData(new.get(data.model, data.model))
        mujoco.mj_copyData(new[data], new[data].model, data)
    for name in names:
        setattr(inner, name, new[old[name]])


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
    if not model.nmesh:
        return copy.copy(model)
    original = structs.bytes_of(MODEL, model)
    address = _allocate(len(original))
    memory = structs.memory_at(address, len(original))
    memory[:] = original
    struct = memory.view(structs.dtype_of(MODEL))[0]

    arrays = _arrays_of(model)
    own, own_offsets = _packed({n: a for n, a in arrays.items() if not structs.is_of_meshes(n)})
    meshes, mesh_offsets = _packed({n: a for n, a in arrays.items() if structs.is_of_meshes(n)})
    key = model.signature, len(meshes)
    if np.array_equal(known := _shared_meshes.get(key, meshes[:0]), meshes):
        meshes = known
    _shared_meshes[key] = meshes

    struct["buffer"] = buffer = _allocate(len(own))
    structs.memory_at(buffer, len(own))[:] = own
    for first, offsets in ((buffer, own_offsets), (meshes.ctypes.data, mesh_offsets)):
        for name, offset in offsets.items():
            struct[name] = first + offset
    made = mujoco.MjModel._from_model_ptr(address)  # which frees both allocations in the end
    for name in mesh_offsets:
        array = getattr(made, name)
        array.flags.writeable = False
        weakref.finalize(array, id, meshes)  # They last as long as the model or any view of them.
    return made


def _arrays_of(model: Any) -> dict[str, Array]:
    """Each as bytes. The bindings give some as text."""
    struct = structs.bytes_of(MODEL, model).view(structs.dtype_of(MODEL))[0]
    starts = {name: int(struct[name]) for name in structs.extents_of(MODEL)}
    sizes = {name: memoryview(getattr(model, name)).nbytes for name in starts}
    return {name: structs.memory_at(start, sizes[name]) for name, start in starts.items()}


def _packed(arrays: dict[str, Array]) -> tuple[Array, dict[str, int]]:
    """One after another, each aligned as in MuJoCo's buffer, and where each starts."""
    offsets, size, step = {}, 0, structs.ALIGNMENT
    for name, array in arrays.items():
        offsets[name], size = size, size + -(-len(array) // step) * step
    room = np.zeros(size + step, np.uint8)
    packed = room[-room.ctypes.data % step :][:size]
    for name, array in arrays.items():
        packed[offsets[name] : offsets[name] + len(array)] = array
    return packed, offsets


def _allocate(size: int) -> int:
    allocate = library.library().mju_malloc
    allocate.argtypes, allocate.restype = [ctypes.c_size_t], ctypes.c_void_p
    return int(allocate(size))
