"""Saving all of an `MjData`, as `mj_copyData` copies it.

MuJoCo's state alone would not do. A task may read sensors, positions and contacts before its next
`mj_step`. They are from before the last step's integration, so `mj_forward` would give others.
"""

from typing import Any

import numpy as np

from surefoot.envs.compiled.physics import structs
from surefoot.envs.compiled.physics.objects import DATA

# The stretches of the struct itself. The rest is addresses, timers and statistics.
_STRETCHES = (("warning", "timer"), ("ncon", "buffer"))
# One holds addresses, and the other is only for drawing and has a flag for each face of a mesh.
_LEFT_OUT = ("plugin_data", "bvh_active")


class WholeData:
    """Arrays of a fixed size are in its buffer. Contacts and constraints are in its arena."""

    def __init__(self, data: Any) -> None:
        self._data = data  # which owns the memory
        memory = structs.bytes_of(DATA, data)
        self._struct = struct = memory.view(structs.dtype_of(DATA))[0]

        def stretch(first: str, end: str) -> Any:
            return memory[structs.offset_of(DATA, first) : structs.offset_of(DATA, end)]

        self._spans = [stretch(*names) for names in _STRETCHES]
        start = int(struct["buffer"])
        for array in (getattr(data, name) for name in _LEFT_OUT):
            if array.size:
                self._spans.append(structs.memory_at(start, array.ctypes.data - start))
                start = array.ctypes.data + array.nbytes
        self._spans.append(structs.memory_at(start, int(struct["buffer"]) + data.nbuffer - start))
        self._arena = structs.memory_at(int(struct["arena"]), data.narena)
        self._arena_pointers = stretch("contact", "signature").view(np.intp)
        self.checksum = sum(map(len, self._spans)) + len(self._arena)

    def save(self) -> bytes:
        """The spans, where each array of the arena starts or else -1, and the arena's used part."""
        pointers = self._arena_pointers
        offsets = np.where(pointers == 0, -1, pointers - self._struct["arena"])
        parts = *self._spans, offsets, self._arena[: self._struct["parena"]]
        return b"".join(part.data for part in parts)

    def load(self, saved: bytes) -> None:
        rest = np.frombuffer(saved, np.uint8)
        for span in self._spans:
            span[:], rest = rest[: len(span)], rest[len(span) :]
        size = self._arena_pointers.nbytes
        offsets, used = rest[:size].view(np.intp), rest[size:]
        self._arena_pointers[:] = np.where(offsets < 0, 0, offsets + self._struct["arena"])
        self._arena[: len(used)] = used
        self._struct["parena"] = len(used)
        self._struct["pstack"] = self._struct["pbase"] = 0  # A fatal error leaves the stack in use.
