"""Calling the installed MuJoCo library from compiled code."""

import ctypes
import inspect
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from surefoot.envs.compiled.intrinsics import call_c
from surefoot.envs.compiled.twins.base import NotCompiled, Simulator

_FUNCTIONS = ("mj_step", "mj_forward", "mj_resetData", "mj_rnePostConstraint")
_CALLBACK_GETTERS = [name for name in dir(mujoco) if name.startswith("get_mjcb_")]
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION  # all that the next step depends on


class _LogMessage(ctypes.Structure):
    """The start of MuJoCo's `mjLogMessage`."""

    _fields_ = (("level", ctypes.c_int), ("topic", ctypes.c_int), ("subject", ctypes.c_char * 1024))


_LogHandler = ctypes.CFUNCTYPE(None, ctypes.POINTER(_LogMessage))


@cache
def _library() -> ctypes.CDLL:
    """The library that the bindings have loaded. Only Linux's wheel is known to work."""
    try:
        (path,) = Path(mujoco.__file__).parent.glob("libmujoco.so.4.*")
        library = ctypes.CDLL(str(path))
        library._mjPRIVATE_setTlsLogHandler.argtypes = [ctypes.c_void_p]
        library._mjPRIVATE_setTlsLogHandler.restype = ctypes.c_void_p
        library._mjPRIVATE_getGlobalLogHandler.restype = _LogHandler
    except (AttributeError, OSError, ValueError) as error:
        raise NotCompiled("its twin needs MuJoCo 4, from the wheel for Linux") from error
    return library


def _refuse_what_only_python_can_run(model: Any) -> None:
    for name in _FUNCTIONS:
        if not inspect.isbuiltin(getattr(mujoco, name)):
            raise NotCompiled(f"mujoco.{name} has been replaced")
    for name in _CALLBACK_GETTERS:
        if getattr(mujoco, name)() is not None:
            raise NotCompiled(f"MuJoCo's callback {name.removeprefix('get_')} is set")
    if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
        raise NotCompiled("its bodies may sleep, which a checkpoint cannot store")


class MujocoTwin(Simulator):
    """It shares the model that Gymnasium built, and has an `MjData` of its own.

    `qpos` and the like are NumPy's views of that data, so nothing depends on its C layout.
    """

    _writable_tables = ("qpos", "qvel", "ctrl", "scratch")

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        library = _library()
        _refuse_what_only_python_can_run(real.model)
        self.model, self.data = real.model, mujoco.MjData(real.model)
        self.model_address, self.data_address = self.model._address, self.data._address
        self.mj_step, self.mj_forward, self.mj_reset_data, self.mj_rne_post_constraint = (
            ctypes.cast(library[name], ctypes.c_void_p).value for name in _FUNCTIONS
        )
        self.qpos, self.qvel, self.ctrl = self.data.qpos, self.data.qvel, self.data.ctrl
        self.initial_qpos = np.array(real.init_qpos, np.float64).reshape(self.qpos.shape)
        self.initial_qvel = np.array(real.init_qvel, np.float64).reshape(self.qvel.shape)
        self.frame_skip, self.dt = int(real.frame_skip), float(real.dt)
        # Room for the computed parts of an observation.
        self.scratch = np.zeros(2 * len(self.qpos) + len(self.qvel) + self.data.cfrc_ext.size)

    def call(self, function: Any) -> None:
        """One of the library's functions, on the model and the data."""
        call_c(function, self.model_address, self.data_address)

    def simulate(self, action: Any) -> None:
        for i in range(len(self.ctrl)):
            self.ctrl[i] = action[i]
        for _ in range(self.frame_skip):
            self.call(self.mj_step)

    def put_state_into(self, real: Any) -> None:
        mujoco.mj_setState(real.model, real.data, np.frombuffer(self.save_simulator()), _STATE)

    def save_simulator(self) -> bytes:
        state = np.empty(mujoco.mj_stateSize(self.model, _STATE))
        mujoco.mj_getState(self.model, self.data, state, _STATE)
        return state.tobytes()

    def load_simulator(self, saved: bytes) -> None:
        mujoco.mj_setState(self.model, self.data, np.frombuffer(saved), _STATE)

    def run_guarded(self, task: Callable[[], None], fail: Callable[[Exception], None]) -> None:
        """MuJoCo ends the process if its handler returns from an error, so this one does not."""
        library = _library()

        def handle(message: Any) -> None:
            if message.contents.level == mujoco.mjtLogLevel.mjLOG_ERROR.value:
                fail(mujoco.FatalError(message.contents.subject.decode(errors="replace")))
                threading.Event().wait()
            library._mjPRIVATE_getGlobalLogHandler()(message)  # A warning shows as it always does.

        handler = _LogHandler(handle)
        before = library._mjPRIVATE_setTlsLogHandler(handler)  # for this thread alone
        try:
            task()
        finally:
            library._mjPRIVATE_setTlsLogHandler(before)
