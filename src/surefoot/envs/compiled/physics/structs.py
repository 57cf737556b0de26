"""The layout of MuJoCo's C structs, worked out from the declarations in `mujoco.introspect`."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from mujoco.introspect import ast_nodes
from mujoco.introspect.structs import STRUCTS

from surefoot.core.arrays import Array
from surefoot.envs.compiled.physics.objects import MODEL

NUMBERS = {
    "mjtNum": np.float64,
    "float": np.float32,
    "int": np.int32,
    "mjtSize": np.int64,
    "mjtByte": np.uint8,
    "mjtBool": np.bool_,
    "size_t": np.uintp,
    "uintptr_t": np.uintp,
    "uint64_t": np.uint64,
}

ALIGNMENT = 64  # of each array in MuJoCo's buffers, in bytes

# The model's arrays that no task changes, and that may be large.
_MESHES = ("mesh_", "skin_", "oct_", "bvh_")
_FIXED = (*_MESHES, "tex_", "name", "paths", "hfield_pathadr")


@cache
def dtype_of(struct: str) -> np.dtype[Any]:
    """A struct, such as "mjData", with each pointer as an integer."""
    return _dtype(STRUCTS[struct])


def offset_of(struct: str, name: str) -> int:
    """In bytes."""
    fields: Any = dtype_of(struct).fields
    return int(fields[name][1])


@cache
def extents_of(struct: str) -> dict[str, tuple[str | int, ...]]:
    """The arrays that it points to, in order, each with its shape, such as ("nbody", 3)."""
    return {
        field.name: field.array_extent for field in STRUCTS[struct].fields if field.array_extent
    }


def may_change(name: str) -> bool:
    """Whether this array of the model is part of a copy's state."""
    return not name.startswith(_FIXED)


def is_mesh_data(name: str) -> bool:
    """Whether this array of the model has a row for each vertex, face or the like."""
    return name.startswith(_MESHES) and extents_of(MODEL)[name][0] not in ("nmesh", "nskin")


def memory_at(address: int, size: int) -> Array:
    """A view of bytes. Whatever owns them must outlive it."""
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    return np.frombuffer(memory, np.uint8)


def bytes_of(struct: str, owner: Any) -> Array:
    """A view of the C struct behind an `MjModel` or an `MjData`."""
    memory = memory_at(owner._address, dtype_of(struct).itemsize)
    assert memory.view(dtype_of(struct))["signature"][0] == owner.signature  # its last member
    return memory


def _dtype(declared: Any) -> np.dtype[Any]:
    if isinstance(declared, ast_nodes.PointerType):
        return np.dtype(np.intp)
    if isinstance(declared, ast_nodes.ArrayType):
        return np.dtype((_dtype(declared.inner_type), declared.extents))
    if isinstance(declared, ast_nodes.ValueType):
        name = declared.name
        return np.dtype(NUMBERS[name]) if name in NUMBERS else dtype_of(name)
    return np.dtype([(field.name, _dtype(field.type)) for field in declared.fields], align=True)
