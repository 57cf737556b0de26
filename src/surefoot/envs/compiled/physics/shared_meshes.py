"""Copying an `MjModel` without copying its meshes.

Each copy maps one temporary file that holds them, and the system gives it a page of its own only
where it writes. Plain sharing would not do, since `mj_setConst` writes the bodies' bounding boxes,
which are in one array with the meshes'.
"""

import ctypes
import mmap
import os
import tempfile
import weakref
from typing import Any

import mujoco
import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs.compiled.physics import library, structs
from surefoot.envs.compiled.physics.objects import MODEL


class _MeshFile:
    """The meshes of the first model of one kind."""

    def __init__(self, meshes: Array) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (It lasts as long as this object.)
        weakref.finalize(self, self._file.close)
        self._file.write(meshes.data)
        self._file.flush()
        self._first = _map_privately(self._file.fileno(), len(meshes))

    def view_with(self, meshes: Array) -> Array:
        """A view with these contents. It takes memory only where they differ from the file's."""
        view, differs = _map_privately(self._file.fileno(), len(meshes)), meshes != self._first
        view[differs] = meshes[differs]
        return view


_files: "weakref.WeakValueDictionary[Any, _MeshFile]" = weakref.WeakValueDictionary()


def copy_with_shared_meshes(model: Any) -> Any:
    """It behaves as `copy.copy(model)` does."""
    arrays = _arrays_of(model)
    own, own_offsets = _packed({n: a for n, a in arrays.items() if not structs.is_mesh_data(n)})
    meshes, mesh_offsets = _packed({n: a for n, a in arrays.items() if structs.is_mesh_data(n)})
    key = model.signature, len(meshes)
    file = _files[key] = _files.get(key) or _MeshFile(meshes)
    shared = file.view_with(meshes)

    memory = _allocated_copy(structs.bytes_of(MODEL, model))
    struct = memory.view(structs.dtype_of(MODEL))[0]
    struct["buffer"] = buffer = _allocated_copy(own).ctypes.data
    for first, offsets in ((buffer, own_offsets), (shared.ctypes.data, mesh_offsets)):
        for name, offset in offsets.items():
            struct[name] = first + offset
    made = mujoco.MjModel._from_model_ptr(memory.ctypes.data)  # It will free both allocations.
    for name in mesh_offsets:  # The mapping lasts as long as the model, or any view of its arrays.
        weakref.finalize(getattr(made, name), id, (shared, file)).atexit = False
    return made


def _arrays_of(model: Any) -> dict[str, Array]:
    """Each as bytes. The bindings give some as text."""
    struct = structs.bytes_of(MODEL, model).view(structs.dtype_of(MODEL))[0]
    sizes = {name: memoryview(getattr(model, name)).nbytes for name in structs.extents_of(MODEL)}
    return {name: structs.memory_at(int(struct[name]), size) for name, size in sizes.items()}


def _packed(arrays: dict[str, Array]) -> tuple[Array, dict[str, int]]:
    """One after another, each aligned as in MuJoCo's buffer, and where each starts."""
    offsets, size = {}, 0
    for name, array in arrays.items():
        offsets[name] = size
        size += len(array) + -len(array) % structs.ALIGNMENT
    packed = np.zeros(size, np.uint8)
    for name, array in arrays.items():
        packed[offsets[name] : offsets[name] + len(array)] = array
    return packed, offsets


def _allocated_copy(memory: Array) -> Array:
    """In memory from MuJoCo's allocator."""
    allocate = library.library().mju_malloc
    allocate.argtypes, allocate.restype = [ctypes.c_size_t], ctypes.c_void_p
    copied = structs.memory_at(allocate(len(memory)), len(memory))
    copied[:] = memory
    return copied


def _map_privately(descriptor: int, size: int) -> Array:
    """A view of a file, whose changes stay in this view."""
    if os.name == "nt":
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY), np.uint8)
    # Here `mmap.mmap` would keep a file open for each copy, of the few hundred that are allowed.
    system = ctypes.CDLL(None, use_errno=True)
    system.mmap.restype = ctypes.c_ssize_t
    length, offset = ctypes.c_size_t(size), ctypes.c_int64(0)
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = system.mmap(None, length, protection, mmap.MAP_PRIVATE, descriptor, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    view = structs.memory_at(address, size)
    weakref.finalize(view, system.munmap, ctypes.c_void_p(address), length).atexit = False
    return view
