"""The state that one copy of an environment keeps in MuJoCo, outside its record."""

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import mujoco
import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs.compiled.physics import library
from surefoot.envs.compiled.physics.objects import held_by, refuse_sharing

_STATE = mujoco.mjtState.mjSTATE_INTEGRATION  # all that the next step depends on
_COMPARED = (
    "time qpos qvel act ctrl qfrc_applied xfrc_applied eq_active mocap_pos mocap_quat userdata"
)


class Simulation:
    """For code that resets its data at each start, and steps it before it reads what is derived.

    The twins are such. They save MuJoCo's state, and the bodies' places, from which the next step
    measures a speed.
    """

    run_guarded = staticmethod(library.run_guarded)

    def __init__(self, env: Any) -> None:
        self.objects = held_by(env)
        self._datas = {
            name: own for name, own in self.objects.items() if type(own) is mujoco.MjData
        }

    def save(self) -> bytes:
        (data,) = self._datas.values()
        return b"".join([self.state(), data.xpos.tobytes(), data.xipos.tobytes()])

    def load(self, saved: bytes) -> bool:
        """False if that was saved from another model."""
        (data,) = self._datas.values()
        size = mujoco.mj_stateSize(data.model, _STATE)
        if len(saved) not in (8 * size, 8 * size + 2 * data.xpos.nbytes):
            return False
        numbers = np.frombuffer(saved)
        mujoco.mj_setState(data.model, data, numbers[:size], _STATE)
        if len(numbers) > size:
            data.xpos[:], data.xipos[:] = numbers[size:].reshape(2, -1, 3)
        else:  # An older checkpoint has no places. It has the one that a reward needs as a field.
            mujoco.mj_kinematics(data.model, data)
        return True

    def state(self) -> bytes:
        """Without what is derived from it, so that equal states give equal bytes."""
        states = []
        for data in self._datas.values():
            states.append(np.empty(mujoco.mj_stateSize(data.model, _STATE)))
            mujoco.mj_getState(data.model, data, states[-1], _STATE)
        return b"".join(state.data for state in states)

    def restart(self) -> None:
        """Make it as it was at first, for a seeded episode."""

    def keep_changes_since(self, before: bytes) -> None:
        """Have `restart` keep what a hook's call has changed, since `save` gave `before`."""

    def values(self) -> dict[str, Array]:
        """What the audit compares, by names such as "data.qpos". `original` has the rest."""
        return {}

    def original(self, name: str) -> Array:
        """The value that `values` leaves out under this name, since it has not changed."""
        raise KeyError(name)

    def nudge(self, nudged: Callable[[Array], Array]) -> None:
        """Change the last bits of its positions and velocities."""


class WholeSimulation(Simulation):
    """For any code. It saves what has changed in each model, and all of each data."""

    def __init__(self, env: Any) -> None:
        # They read MuJoCo's declarations, which are slow to import.
        from surefoot.envs.compiled.physics.model_changes import ModelChanges
        from surefoot.envs.compiled.physics.whole_data import WholeData

        super().__init__(env)
        self._models = {
            name: ModelChanges(own) for name, own in self.objects.items() if name not in self._datas
        }
        self._parts: list[ModelChanges | WholeData] = [*self._models.values()]
        self._parts += map(WholeData, self._datas.values())
        identity = library.VERSION, [part.checksum for part in self._parts]
        self._checksum = zlib.crc32(repr(identity).encode())
        self._sizes = struct.Struct(f"<{len(self._parts)}Q")
        self._first = self.save()

    def save(self) -> bytes:
        return self._join([part.save() for part in self._parts])

    def load(self, saved: bytes) -> bool:
        if saved[:8] != self._checksum_of(saved[8:]):  # MuJoCo would trust damaged bytes too.
            return False
        for part, own in zip(self._parts, self._split(saved), strict=True):
            part.load(own)
        return True

    def state(self) -> bytes:
        return super().state() + b"".join(model.save() for model in self._models.values())

    def restart(self) -> None:
        self.load(self._first)

    def keep_changes_since(self, before: bytes) -> None:
        if before == self._first:
            self._first = self.save()
            return
        first, earlier = self._split(self._first), self._split(before)
        for i, model in enumerate(self._models.values()):
            first[i] = model.with_changes_since(earlier[i], first[i])
        self._first = self._join(first)

    def values(self) -> dict[str, Array]:
        values: dict[str, Array] = {}
        for owner, model in self._models.items():
            values |= {f"{owner}.{name}": array for name, array in model.changed().items()}
        for owner, data in self._datas.items():
            values |= {
                f"{owner}.{name}": np.array(getattr(data, name)) for name in _COMPARED.split()
            }
        return values

    def original(self, name: str) -> Array:
        owner = next(owner for owner in self._models if name.startswith(f"{owner}."))
        return self._models[owner].original(name.removeprefix(f"{owner}."))

    def nudge(self, nudged: Callable[[Array], Array]) -> None:
        for data in self._datas.values():
            data.qpos, data.qvel = nudged(data.qpos), nudged(data.qvel)

    def _checksum_of(self, contents: bytes) -> bytes:
        return zlib.crc32(contents, self._checksum).to_bytes(8, "little")

    def _join(self, parts: list[bytes]) -> bytes:
        """A checksum, each part's size, and the parts."""
        contents = b"".join([self._sizes.pack(*map(len, parts)), *parts])
        return self._checksum_of(contents) + contents

    def _split(self, saved: bytes) -> list[bytes]:
        parts, start = [], 8 + self._sizes.size
        for size in self._sizes.unpack_from(saved, 8):
            parts.append(saved[start : start + size])
            start += size
        return parts


def simulators_of(
    envs: Sequence[Any], earlier: Sequence[Simulation], *, are_twins: bool
) -> list[Simulation]:
    """One for each copy. An `earlier` one stays, unless a call has replaced its model or data."""
    if not are_twins:
        refuse_sharing(envs)
    simulators = []
    for copy, env in enumerate(envs):
        if earlier and earlier[copy].objects == held_by(env):
            simulators.append(earlier[copy])
        else:
            simulators.append(Simulation(env) if are_twins else WholeSimulation(env))
    return simulators
