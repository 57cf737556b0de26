"""What the twins of the MuJoCo tasks share."""

import inspect
from typing import Any

import mujoco
import numpy as np

from surefoot.envs.compiled.physics import library
from surefoot.envs.compiled.twins.base import NotCompiled, Twin

_FUNCTIONS = ("mj_step", "mj_forward", "mj_resetData", "mj_rnePostConstraint")
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION  # all that the next step depends on


class MujocoTwin(Twin):
    """It shares the model that Gymnasium built, and has an `MjData` of its own."""

    _writable_tables = ("scratch",)

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        if obstacle := library.obstacle():
            raise NotCompiled(obstacle)
        for name in _FUNCTIONS:
            if not inspect.isbuiltin(getattr(mujoco, name)):
                raise NotCompiled(f"mujoco.{name} has been replaced")
        if real.model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
            raise NotCompiled("its bodies may sleep, which a twin's checkpoint does not store")
        if real.data.model is not real.model:
            raise NotCompiled("its data was made for another model")
        self.model, self.data = real.model, mujoco.MjData(real.model)
        self.qpos, self.qvel, self.ctrl = self.data.qpos, self.data.qvel, self.data.ctrl
        self.initial_qpos = np.array(real.init_qpos, np.float64).reshape(self.qpos.shape)
        self.initial_qvel = np.array(real.init_qvel, np.float64).reshape(self.qvel.shape)
        self.frame_skip, self.dt = int(real.frame_skip), float(real.dt)
        # Room for the computed parts of an observation.
        self.scratch = np.zeros(2 * len(self.qpos) + len(self.qvel) + self.data.cfrc_ext.size)

    def simulate(self, action: Any) -> None:
        for i in range(len(self.ctrl)):
            self.ctrl[i] = action[i]
        mujoco.mj_step(self.model, self.data, self.frame_skip)

    def put_state_into(self, real: Any) -> None:
        _copy_state(self.data, real.data)

    def prepare_for_call(self, real: Any) -> None:
        """What MuJoCo derives from the state is found anew, since the twin does not keep it."""
        _copy_state(self.data, real.data)
        mujoco.mj_forward(real.model, real.data)
        mujoco.mj_rnePostConstraint(real.model, real.data)
        _copy_state(self.data, real.data)

    def take_state_from(self, real: Any) -> None:
        _copy_state(real.data, self.data)


def _copy_state(source: Any, target: Any) -> None:
    """With the bodies' places, from which some tasks measure their speed."""
    mujoco.mj_copyState(target.model, source, target, _STATE)
    target.xpos[:], target.xipos[:] = source.xpos, source.xipos
