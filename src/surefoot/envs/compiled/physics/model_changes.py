"""What has changed in an `MjModel` since its environment was made."""

import zlib
from typing import Any, NamedTuple

import mujoco
import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs.compiled.physics import structs
from surefoot.envs.compiled.physics.objects import MODEL

# The stretches of the struct itself that a task or `mj_setConst` may change.
_STRETCHES = (("ngravcomp", "nuserdata"), ("flg_gravcomp", "buffer"))


class _Place(NamedTuple):
    """Of an array or an option, among the bytes that may change."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def view(self, words: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, words, self.offset)


class ModelChanges:
    """All that may change is read as one row of 8-byte words. Meshes are no part of it."""

    def __init__(self, model: Any) -> None:
        self._model = model  # which owns the memory
        self._places: dict[str, _Place] = {}
        self._spans = [structs.memory_at(*span).view(np.uint64) for span in self._find_spans()]
        self._original = self._words()
        self._names = list(self._places)
        self._offsets = np.array([place.offset for place in self._places.values()])
        self.checksum = len(self._original)
        for place in self._places.values():
            self.checksum = zlib.crc32(place.view(self._original).tobytes(), self.checksum)

    def save(self) -> bytes:
        """The indices of the words that have changed, and then their values."""
        return self._encode(self._words())

    def load(self, saved: bytes) -> None:
        words, first = self._decode(saved), 0
        for span in self._spans:
            span[:] = words[first : first + len(span)]
            first += len(span)

    def with_changes_since(self, before: bytes, saved: bytes) -> bytes:
        """`saved`, with the present value of each number that has changed since `before`."""
        now, earlier, words = self._words(), self._decode(before), self._decode(saved)
        for name in self._names_of(now != earlier):
            view = self._places[name].view
            np.copyto(view(words), view(now), where=view(now) != view(earlier))
        return self._encode(words)

    def changed(self) -> dict[str, Array]:
        """Copies of the arrays and options that have changed, such as "opt.gravity"."""
        words = self._words()
        names = self._names_of(words != self._original)
        return {name: self._places[name].view(words) for name in names}

    def original(self, name: str) -> Array:
        """One of those, as it was at first."""
        return self._places[name].view(self._original)

    def _words(self) -> Array:
        return np.concatenate(self._spans)

    def _encode(self, words: Array) -> bytes:
        indices = np.flatnonzero(words != self._original)
        return indices.astype(np.uint64).tobytes() + words[indices].tobytes()

    def _decode(self, saved: bytes) -> Array:
        indices, values = np.frombuffer(saved, np.uint64).reshape(2, len(saved) // 16)
        words = self._original.copy()
        words[indices] = values
        return words

    def _names_of(self, flags: Array) -> list[str]:
        """Of the places that the flagged words belong to. Two options may share a word."""
        starts = 8 * np.flatnonzero(flags)
        places = self._offsets.searchsorted(np.append(starts, starts + 4), side="right") - 1
        return [self._names[i] for i in np.unique(places).tolist()]

    def _find_spans(self) -> list[tuple[int, int]]:
        """The address and size of each stretch of memory. This also fills `_places`."""
        spans, total = [], 0
        for first, end in _STRETCHES:
            start, stop = (structs.offset_of(MODEL, name) for name in (first, end))
            for name, offset, dtype in _members(structs.dtype_of(MODEL), start, stop):
                self._places[name] = _Place(total + offset - start, dtype.base, dtype.shape)
            spans.append((self._model._address + start, stop - start))
            total += stop - start
        for name, array in _arrays_that_may_change(self._model).items():
            address, size = array.ctypes.data, -(-array.nbytes // 8) * 8
            gap = address - sum(spans[-1])
            if 0 <= gap < structs.ALIGNMENT:  # It follows the array before.
                spans[-1] = spans[-1][0], spans[-1][1] + gap + size
                total += gap
            else:
                spans.append((address, size))
            self._places[name] = _Place(total, array.dtype, array.shape)
            total += size
        return spans


def _members(struct: np.dtype[Any], start: int, stop: int) -> list[tuple[str, int, np.dtype[Any]]]:
    """The name, offset and type of each number or array between two offsets, at any depth."""
    found = []
    for name, (dtype, offset, *_) in (struct.fields or {}).items():
        if start <= offset < stop and dtype.names:
            inner = _members(dtype, 0, dtype.itemsize)
            found += [(f"{name}.{part}", offset + at, kind) for part, at, kind in inner]
        elif start <= offset < stop:
            found.append((name, offset, dtype))
    return found


def _arrays_that_may_change(model: mujoco.MjModel) -> dict[str, Array]:
    names = filter(structs.may_change, structs.extents_of(MODEL))
    arrays = {name: getattr(model, name, None) for name in names}
    # `mj_setConst` computes the bodies' bounding boxes, which come before the meshes'.
    arrays["bvh_aabb"] = model.bvh_aabb[: max(0, (model.body_bvhadr + model.body_bvhnum).max())]
    return {name: a for name, a in arrays.items() if isinstance(a, np.ndarray) and a.size}
