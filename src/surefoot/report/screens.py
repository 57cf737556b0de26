"""Getting MuJoCo to draw: its simulator, a back end that works, and Gymnasium's camera."""

import importlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

from surefoot.core.errors import EnvError
from surefoot.envs.factory import unwrapped

_FIXED = 2  # mjCAMERA_FIXED: one of the model's own cameras
_TRIAL = """
import mujoco
model = mujoco.MjModel.from_xml_string("<mujoco/>")
with mujoco.Renderer(model, 8, 8) as renderer:
    renderer.update_scene(mujoco.MjData(model))
    renderer.render()
"""


class Simulator(NamedTuple):
    """A `mujoco.MjModel` and its `mujoco.MjData`."""

    model: Any
    data: Any


def find_simulator(env: Any) -> Simulator | None:
    """Those among an environment's attributes. Of several, `model` and `data`, or the first."""
    if not (mujoco := sys.modules.get("mujoco")):
        return None
    inner, found = unwrapped(env), []
    owners = (inner, *type(inner).__mro__)
    attributes = [pair for owner in owners for pair in getattr(owner, "__dict__", {}).items()]
    for usual_name, kind in (("model", mujoco.MjModel), ("data", mujoco.MjData)):
        own = {name: value for name, value in attributes if isinstance(value, kind)}
        if not own:
            return None
        found.append(getattr(inner, usual_name if usual_name in own else next(iter(own))))
    return Simulator(*found)


def has_screen() -> bool:
    """Whether a window can open."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


@contextmanager
def drawing() -> Iterator[None]:
    """Make and film an environment within this, in case it draws with MuJoCo.

    It may open a `mujoco.Renderer` as soon as it is made, so the back end is chosen beforehand.
    """
    try:
        choose_back_end()
        lacking = None
    except EnvError as error:
        lacking = error  # Other environments do without one.
    try:
        yield
    except Exception as error:
        if lacking and _comes_from_mujoco(error):
            raise lacking from error
        raise


def choose_back_end() -> None:
    """Make MuJoCo use the first back end that works. One that MUJOCO_GL names is the only one."""
    if sys.platform != "linux":
        return
    chosen = os.environ.get("MUJOCO_GL")
    usual = ["glfw", "egl", "osmesa"] if has_screen() else ["egl", "osmesa"]
    candidates = [chosen] if chosen else usual
    working = next(filter(_works, candidates), None)
    if not working:
        advice = "Unset MUJOCO_GL. " if chosen else ""
        raise EnvError(
            f"MuJoCo cannot draw with {' or '.join(candidates)}. {advice}"
            "Without a screen it needs EGL or OSMesa: on Debian or Ubuntu, apt install libosmesa6."
        )
    os.environ["MUJOCO_GL"] = working
    if mujoco := sys.modules.get("mujoco"):  # It read MUJOCO_GL when it was imported.
        contexts = importlib.reload(sys.modules[mujoco.Renderer.__module__].gl_context)
        vars(mujoco)["GLContext"] = contexts.GLContext


def follow_body(env: Any, kwargs: Mapping[str, Any]) -> None:
    """Use a MuJoCo model's tracking camera, unless one was chosen.

    Gymnasium's default stands still, so a body that has learnt to run leaves the picture.
    """
    renderer = getattr(unwrapped(env), "mujoco_renderer", None)
    if renderer is None or renderer.camera_id != -1 or any("camera" in key for key in kwargs):
        return
    with suppress(KeyError):
        renderer.camera_id = renderer.model.camera("track").id
        renderer.default_cam_config = {"type": _FIXED, "fixedcamid": renderer.camera_id}


def _comes_from_mujoco(error: BaseException | None) -> bool:
    """Whether this or one of its causes is MuJoCo's own error, as when it has no OpenGL context."""
    if error is None:
        return False
    return type(error).__module__ == "mujoco" or _comes_from_mujoco(error.__cause__)


@cache
def _works(name: str) -> bool:
    """A back end that fails can abort its process, so each is tried in a process of its own."""
    command, variables = [sys.executable, "-P", "-c", _TRIAL], os.environ | {"MUJOCO_GL": name}
    with suppress(subprocess.TimeoutExpired):
        trial = subprocess.run(command, env=variables, capture_output=True, timeout=60)
        return trial.returncode == 0
    return False
