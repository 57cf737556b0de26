"""MuJoCo's C library, which compiled code calls without the Python bindings."""

import ctypes
import threading
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import mujoco

from surefoot.envs.compiled.intrinsics import name_c_function

VERSION: str = mujoco.__version__

# The library's file in the wheels for Linux, macOS and Windows.
FILE_PATTERNS = ("libmujoco.so.4.*", "libmujoco.4.*.dylib", "mujoco.dll")

_CALLBACK_GETTERS = [name for name in dir(mujoco) if name.startswith("get_mjcb_")]


class _LogMessage(ctypes.Structure):
    """The start of MuJoCo's `mjLogMessage`."""

    _fields_ = (("level", ctypes.c_int), ("topic", ctypes.c_int), ("subject", ctypes.c_char * 1024))


_LogHandler = ctypes.CFUNCTYPE(None, ctypes.POINTER(_LogMessage))


def obstacle() -> str | None:
    """Why compiled code cannot use the installed MuJoCo now, as the end of a sentence."""
    is_known = VERSION.startswith("4.") and hasattr(mujoco.MjData, "_address")
    if not (is_known and mujoco.MJTNUM_BYTES == 8 and _library_files()):
        return "compiled code needs MuJoCo 4, from its wheel"
    for name in _CALLBACK_GETTERS:
        if getattr(mujoco, name)() is not None:
            return f"MuJoCo's callback {name.removeprefix('get_')} is set"
    return None


@cache
def _library_files() -> list[Path]:
    folder = Path(mujoco.__file__).parent
    return [path for pattern in FILE_PATTERNS for path in folder.glob(pattern)]


@cache
def library() -> ctypes.CDLL:
    """The one that the bindings have loaded."""
    loaded = ctypes.CDLL(str(_library_files()[0]))
    loaded.mju_setLogHandler.argtypes = [_LogHandler]
    loaded.mju_setLogHandler.restype = _LogHandler
    return loaded


def link(names: Iterable[str]) -> None:
    """Let compiled code call these functions by name, since cached code can hold no address."""
    for name in names:
        name_c_function(name, ctypes.cast(library()[name], ctypes.c_void_p).value or 0)


class _FatalErrors:
    """MuJoCo's one log handler, while any thread runs compiled code that may call MuJoCo."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fail_by_thread: dict[int, Callable[[Exception], None]] = {}
        self._handler = _LogHandler(self._handle)
        self._earlier_handler: Any = None

    def run_guarded(self, task: Callable[[], Any], fail: Callable[[Exception], None]) -> None:
        """Run `task`. After a fatal error in MuJoCo, call `fail` and never return."""
        with self._lock:
            if not self._fail_by_thread:
                self._earlier_handler = library().mju_setLogHandler(self._handler)
            self._fail_by_thread[threading.get_ident()] = fail
        try:
            task()
        finally:
            self._release()

    def _release(self) -> None:
        with self._lock:
            del self._fail_by_thread[threading.get_ident()]
            if not self._fail_by_thread:
                library().mju_setLogHandler(self._earlier_handler)

    def _handle(self, message: Any) -> None:
        fail = self._fail_by_thread.get(threading.get_ident())
        if fail and message.contents.level == mujoco.mjtLogLevel.mjLOG_ERROR.value:
            self._release()
            fail(mujoco.FatalError(message.contents.subject.decode(errors="replace")))
            threading.Event().wait()  # MuJoCo would end the process if this returned.
        with self._lock:
            earlier_handler = self._earlier_handler
        earlier_handler(message)  # A warning shows as it always does.


run_guarded = _FatalErrors().run_guarded
