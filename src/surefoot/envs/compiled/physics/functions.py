"""The MuJoCo functions that compiled code can call, with what their C declarations leave unsaid."""

from functools import cache

import mujoco
from mujoco import mjtObj

from surefoot.envs.compiled.physics import library

STATE_SIZE = "mj_stateSize"

# These take only the model, the data, numbers, names and arrays of a declared size.
_DECLARED_IN_FULL = """
    mj_step mj_step1 mj_step2 mj_forward mj_forwardSkip mj_inverse mj_resetData mj_resetCtrl
    mj_resetDataKeyframe mj_setConst mj_kinematics mj_comPos mj_comVel mj_camlight mj_tendon
    mj_fwdKinematics mj_fwdPosition mj_fwdVelocity mj_fwdActuation mj_subtreeVel
    mj_rnePostConstraint mj_energyPos mj_energyVel mj_sensorPos mj_sensorVel mj_sensorAcc
    mj_contactForce mj_objectVelocity mj_objectAcceleration mj_geomDistance mj_insideSite
    mj_getTotalmass mj_setTotalmass mj_name2id mj_stateSize
    mju_zero3 mju_copy3 mju_scl3 mju_add3 mju_sub3 mju_addTo3 mju_subFrom3 mju_addToScl3
    mju_addScl3 mju_normalize3 mju_norm3 mju_dot3 mju_dist3 mju_mulMatVec3 mju_mulMatTVec3
    mju_cross mju_zero4 mju_unit4 mju_copy4 mju_normalize4 mju_transformSpatial mju_rotVecQuat
    mju_negQuat mju_mulQuat mju_mulQuatAxis mju_axisAngle2Quat mju_quat2Vel mju_subQuat
    mju_quat2Mat mju_mat2Quat mju_derivQuat mju_quatIntegrate mju_quatZ2Vec mju_mat2Rot
    mju_euler2Quat mju_mulPose mju_negPose mju_trnVecPose mju_eig3 mju_springDamper mju_min
    mju_max mju_clip mju_sign mju_round mju_isBad mju_sigmoid
"""

_JACOBIANS = {"jacp": (3, "nv"), "jacr": (3, "nv")}

# For each function, the shapes of its other arrays. A size is the model's, or else one of the C
# function's arguments, which the bindings leave out.
SUPPORTED: dict[str, dict[str, tuple[str | int, ...]]] = {
    **{name: {} for name in _DECLARED_IN_FULL.split()},
    **{f"mj_jac{of}": dict(_JACOBIANS) for of in ("", "Body", "BodyCom", "Geom", "Site", "Dot")},
    "mj_jacSubtreeCom": {"jacp": (3, "nv")},
    "mj_angmomMat": {"mat": (3, "nv")},
    "mj_fullM": {"dst": ("nv", "nv")},
    "mj_mulM": {"res": ("nv",), "vec": ("nv",)},
    "mj_solveM": {"x": ("n", "nv"), "y": ("n", "nv")},
    "mj_rne": {"result": ("nv",)},
    "mj_applyFT": {"qfrc_target": ("nv",)},
    "mj_differentiatePos": {"qvel": ("nv",), "qpos1": ("nq",), "qpos2": ("nq",)},
    "mj_integratePos": {"qpos": ("nq",), "qvel": ("nv",)},
    "mj_normalizeQuat": {"qpos": ("nq",)},
    "mj_getState": {"state": (STATE_SIZE,)},
    "mj_setState": {"state": (STATE_SIZE,)},
    "mj_ray": {"geomgroup": (mujoco.mjNGROUP,)},
    "mju_norm": {"res": ("n",)},
    "mju_normalize": {"res": ("n",)},
    "mju_dot": {"vec1": ("n",), "vec2": ("n",)},
    "mju_mulMatVec": {"res": ("nr",), "mat": ("nr", "nc"), "vec": ("nc",)},
    "mju_mulMatTVec": {"res": ("nc",), "mat": ("nr", "nc"), "vec": ("nr",)},
    "mju_cholFactor": {"mat": ("n", "n")},
    "mju_cholSolve": {"res": ("n",), "mat": ("n", "n"), "vec": ("n",)},
}

OPTIONAL = {"mj_step": "nstep", "mj_ray": "normal"}  # a last argument that may be left out

# The arguments that are ids, each with the size that it must be below. That of `objid` follows from
# `objtype`. The library itself has an answer for any id of a contact or a keyframe.
ID_COUNTS = {
    "body": "nbody",
    "geom": "ngeom",
    "geom1": "ngeom",
    "geom2": "ngeom",
    "site": "nsite",
    "siteid": "nsite",
}
OBJECT_COUNTS = {
    mjtObj.mjOBJ_BODY: "nbody",
    mjtObj.mjOBJ_XBODY: "nbody",
    mjtObj.mjOBJ_GEOM: "ngeom",
    mjtObj.mjOBJ_SITE: "nsite",
    mjtObj.mjOBJ_CAMERA: "ncam",
}


@cache
def link() -> None:
    """Before any code that calls them is compiled or loaded."""
    library.link(name for name in SUPPORTED if hasattr(mujoco, name))
