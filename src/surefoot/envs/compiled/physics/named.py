"""What the Python bindings give: each array's dtype, and the array behind `model.geom(0).size`.

Only the bindings know that, so it is read from a small model that has one object of each kind.
"""

from functools import cache
from typing import Any

import mujoco
import numpy as np
from mujoco import mjtJoint, mjtObj

from surefoot.core.arrays import Array
from surefoot.envs.compiled.physics import structs
from surefoot.envs.compiled.physics.objects import DATA, MODEL

# Each kind of object, with its type and the size that counts it.
KINDS = {
    "body": (mjtObj.mjOBJ_BODY, "nbody"),
    "joint": (mjtObj.mjOBJ_JOINT, "njnt"),
    "geom": (mjtObj.mjOBJ_GEOM, "ngeom"),
    "site": (mjtObj.mjOBJ_SITE, "nsite"),
    "camera": (mjtObj.mjOBJ_CAMERA, "ncam"),
    "light": (mjtObj.mjOBJ_LIGHT, "nlight"),
    "hfield": (mjtObj.mjOBJ_HFIELD, "nhfield"),
    "material": (mjtObj.mjOBJ_MATERIAL, "nmat"),
    "pair": (mjtObj.mjOBJ_PAIR, "npair"),
    "equality": (mjtObj.mjOBJ_EQUALITY, "neq"),
    "tendon": (mjtObj.mjOBJ_TENDON, "ntendon"),
    "actuator": (mjtObj.mjOBJ_ACTUATOR, "nactuator"),
    "sensor": (mjtObj.mjOBJ_SENSOR, "nsensor"),
    "numeric": (mjtObj.mjOBJ_NUMERIC, "nnumeric"),
    "keyframe": (mjtObj.mjOBJ_KEY, "nkey"),
}
ALIASES = {
    "jnt": "joint",
    "cam": "camera",
    "mat": "material",
    "eq": "equality",
    "ten": "tendon",
    "key": "keyframe",
}

# Where an object may have several rows of an array: the model's arrays with its first row and with
# their number. A joint's number follows from its type, and is 1 for a hinge or a slide.
ROWS: dict[tuple[str, Any], tuple[str, str | dict[Any, int]]] = {
    ("joint", "nq"): ("jnt_qposadr", {mjtJoint.mjJNT_FREE: 7, mjtJoint.mjJNT_BALL: 4}),
    ("joint", "nv"): ("jnt_dofadr", {mjtJoint.mjJNT_FREE: 6, mjtJoint.mjJNT_BALL: 3}),
    ("actuator", "nu"): ("actuator_ctrladr", "actuator_ctrlnum"),
    ("actuator", "nout"): ("actuator_outadr", "actuator_outnum"),
    ("sensor", "nsensordata"): ("sensor_adr", "sensor_dim"),
    ("numeric", "nnumericdata"): ("numeric_adr", "numeric_size"),
}

SAMPLE = """
<mujoco>
  <size nuser_body="2" nuser_jnt="2" nuser_geom="2" nuser_site="2" nuser_cam="2" nuser_tendon="2"
        nuser_actuator="2" nuser_sensor="2"/>
  <asset><material name="paint"/><hfield name="hills" nrow="2" ncol="2" size="1 1 1 1"/></asset>
  <worldbody>
    <light/><camera/><site name="post"/><geom name="floor" type="plane" size="1 1 1"/>
    <body mocap="true"/>
    <body name="ball"><freejoint/><geom name="ball" size="1"/><site name="top" pos="0 0 1"/></body>
  </worldbody>
  <contact><pair geom1="floor" geom2="ball"/></contact>
  <equality><connect site1="post" site2="top"/></equality>
  <tendon><spatial name="rope"><site site="post"/><site site="top"/></spatial></tendon>
  <actuator><general tendon="rope" dyntype="integrator"/></actuator>
  <sensor><gyro site="top"/></sensor>
  <custom><numeric name="numbers" data="1 2"/></custom>
  <keyframe><key/></keyframe>
</mujoco>
"""


@cache
def _samples() -> dict[str, Any]:
    model = mujoco.MjModel.from_xml_string(SAMPLE)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return {MODEL: model, DATA: data}


@cache
def arrays_of(struct: str) -> dict[str, Array]:
    """A sample of each array that compiled code can use: of the arena, the constraints' only."""
    if struct not in (MODEL, DATA):
        return {}
    arrays, is_in_arena = {}, False
    for name, extents in structs.extents_of(struct).items():
        is_in_arena = is_in_arena or name == "contact"
        is_constraints = name.startswith("efc_") and extents[0] == "nefc" and "_row" not in name
        if is_constraints or not is_in_arena:
            array = getattr(_samples()[struct], name, None)
            if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
                arrays[name] = array
    return arrays


def kinds_of(struct: str) -> list[str]:
    """The kinds of object that this struct gives by name."""
    return [kind for kind in KINDS if hasattr(_samples().get(struct), kind)]


@cache
def attributes_of(struct: str, kind: str) -> dict[str, tuple[str, bool]]:
    """For each attribute of such an object: its array, and whether it is one row of that."""
    sample, found = getattr(_samples()[struct], kind)(0), {}
    names = {array.ctypes.data: name for name, array in arrays_of(struct).items() if array.size}
    for attribute in (name for name in dir(sample) if not name.startswith("_")):
        view = getattr(sample, attribute)
        if isinstance(view, np.ndarray) and view.size and (name := names.get(view.ctypes.data)):
            extent, *others = structs.extents_of(struct)[name]
            if extent == KINDS[kind][1] or (kind, extent) in ROWS:
                found[attribute] = name, view.ndim == len(others)
    return found
