"""Drawing an environment that holds a MuJoCo model and its data, and has no `render`."""

import copy
import math
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np

from surefoot.core.arrays import Array
from surefoot.report.screens import Simulator, find_simulator

WIDTH, ASPECT = 640, 4 / 3
AZIMUTH, ELEVATION = 120.0, -25.0  # in degrees: from the front right of a robot that faces along x
# How much larger the picture is than a travelling robot, and than the poses of a fixed one.
ROOM_TO_MOVE, ROOM_TO_REACH = 1.5, 1.15
POSES = 256  # that are drawn at random, to find what a fixed robot can reach
GRID_LINES = 24  # on each side of the robot


class Framing(NamedTuple):
    """What the camera looks at, at the start of an episode."""

    centre: Array
    distance: float
    followed: int | None  # the root body of a robot that can travel


class MuJoCoView(gym.Wrapper[Any, Any, Any, Any]):
    """Gives such an environment a `render`. Nothing is written to its model or its data."""

    render_mode = "rgb_array"

    def __init__(self, env: Any, width: int | None) -> None:
        super().__init__(env)
        self._width, self._renderer = width or WIDTH, None

    def reset(self, **options: Any) -> Any:
        """An episode may have another model, such as other terrain, so the view is made anew."""
        result = self.env.reset(**options)
        model, data = self._posed()
        self.close()
        self._renderer = _open_renderer(model, self._width)
        self._framing = _frame(model, data)
        self._camera = _make_camera(model, self._framing)
        return result

    def render(self) -> Any:
        model, data = self._posed()
        renderer: Any = self._renderer
        centre, distance, followed = self._framing
        lookat = self._camera.lookat
        if followed is not None:
            # The camera keeps its height while the robot is near it, so that a hop shows.
            x, y, z = data.subtree_com[followed]
            lookat[:] = x, y, np.clip(lookat[2], z - distance / 10, z + distance / 10)
        options, everything = mujoco.MjvOption(), mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, options, None, self._camera, everything, renderer.scene)
        _light(renderer.scene, model, lookat, lookat - centre, distance)
        if followed is not None:
            _draw_grid(renderer.scene, model, data, lookat, spacing=distance / 4)
        return renderer.render()

    def close(self) -> None:
        """Close the view. The environment is closed by whoever opened it."""
        if self._renderer:
            self._renderer.close()

    def _posed(self) -> Simulator:
        """The model, and a copy of the data whose positions follow from `qpos` as it is now."""
        simulator = find_simulator(self.env)
        assert simulator is not None
        data = copy.copy(simulator.data)
        mujoco.mj_fwdPosition(simulator.model, data)
        return Simulator(simulator.model, data)


def _open_renderer(model: Any, width: int) -> Any:
    model, height = copy.copy(model), round(width / ASPECT)
    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    model.vis.quality.shadowsize = min(model.vis.quality.shadowsize, 2 * width)  # for speed
    max_geom = 10_000 + model.ngeom + model.nsite
    return mujoco.Renderer(model, height, width, max_geom)


def _make_camera(model: Any, framing: Framing) -> Any:
    """The model's own camera if it is named "track", as in Gymnasium's robots."""
    camera = mujoco.MjvCamera()
    camera.lookat[:], camera.distance = framing.centre, framing.distance
    camera.azimuth, camera.elevation = AZIMUTH, ELEVATION
    camera.fixedcamid = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
    if camera.fixedcamid >= 0:
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
    return camera


def _frame(model: Any, data: Any) -> Framing:
    """Show a robot that can travel from close by, and a fixed one with all that it can reach."""
    robot = _robot(model)
    joints = np.flatnonzero(model.body_rootid[model.jnt_bodyid] == robot)
    kinds, roots = model.jnt_type[joints], model.body_rootid[model.geom_bodyid]
    slides = (kinds == mujoco.mjtJoint.mjJNT_SLIDE) & ~model.jnt_limited[joints].astype(bool)
    solid = model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE
    own = solid & (roots == robot)
    if not own.any():
        return Framing(model.stat.center.copy(), 2 * model.stat.extent, None)
    if slides.any() or (kinds == mujoco.mjtJoint.mjJNT_FREE).any():
        centre = data.subtree_com[robot].copy()
        reaches = np.linalg.norm(data.geom_xpos[own] - centre, axis=1) + model.geom_rbound[own]
        radius = ROOM_TO_MOVE * reaches.max()
        return Framing(centre, _distance_to_show(model, np.zeros((1, 3)), radius), robot)

    objects = solid & (roots != 0) & ~own  # such as what it is to move, or a target
    centres, radii = [data.geom_xpos[objects | own]], [model.geom_rbound[objects | own]]
    floor = data.geom_xpos[~solid, 2].min(initial=math.inf) if not solid.all() else -math.inf
    rng = np.random.default_rng(0)
    for _ in range(POSES):
        _pose_at_random(model, data, joints, rng)
        above = own & (data.geom_xpos[:, 2] >= floor)
        centres.append(data.geom_xpos[above])
        radii.append(model.geom_rbound[above])
    points = np.concatenate(centres)
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    distance = _distance_to_show(model, points - centre, np.concatenate(radii))
    return Framing(centre, ROOM_TO_REACH * distance, None)


def _robot(model: Any) -> int:
    """The root of the tree of bodies that has the most actuators, and then the most joints."""
    kinds, targets = model.actuator_trntype, model.actuator_trnid[:, 0]
    joints = targets[kinds == mujoco.mjtTrn.mjTRN_JOINT]
    sites = targets[kinds == mujoco.mjtTrn.mjTRN_SITE]
    driven = model.body_rootid[np.append(model.jnt_bodyid[joints], model.site_bodyid[sites])]
    jointed = model.body_rootid[model.jnt_bodyid]
    return int(
        max(jointed, key=lambda root: ((driven == root).sum(), (jointed == root).sum()), default=0)
    )


def _pose_at_random(model: Any, data: Any, joints: Array, rng: np.random.Generator) -> None:
    for joint in joints:
        first = model.jnt_qposadr[joint]
        if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_BALL:
            data.qpos[first : first + 4] = rng.normal(size=4)  # MuJoCo normalises it.
        else:
            limits = model.jnt_range[joint] if model.jnt_limited[joint] else (-math.pi, math.pi)
            data.qpos[first] = rng.uniform(*limits)
    mujoco.mj_kinematics(model, data)


def _distance_to_show(model: Any, offsets: Array, radii: Array | float) -> float:
    """The least distance from which these spheres around the centre are all in the picture."""
    azimuth, elevation = math.radians(AZIMUTH), math.radians(ELEVATION)
    level = np.array([math.cos(azimuth), math.sin(azimuth), 0])
    forward = math.cos(elevation) * level + [0, 0, math.sin(elevation)]
    right = np.cross(level, [0, 0, 1])
    slope = math.tan(math.radians(model.vis.global_.fovy) / 2)
    needed = [
        (np.abs(offsets @ axis) + radii * math.hypot(1, spread)) / spread - offsets @ forward
        for axis, spread in ((np.cross(right, forward), slope), (right, ASPECT * slope))
    ]
    return float(np.max(needed))


def _light(scene: Any, model: Any, lookat: Array, travelled: Array, distance: float) -> None:
    """The world's lights go with the camera, so the robot keeps its shadow. With none, add one."""
    fixed = model.light_mode == mujoco.mjtCamLight.mjCAMLIGHT_FIXED
    stands = (fixed & (model.light_bodyid == 0))[model.light_active.astype(bool)]
    lights = [light for light in scene.lights[: scene.nlight] if not light.headlight]
    for light, is_standing in zip(lights, stands, strict=False):
        if is_standing:
            light.pos += travelled
    if not lights:
        sun = scene.lights[scene.nlight]
        scene.nlight += 1
        sun.pos, sun.dir = np.add(lookat, [0, 0, distance]), [0, 0, -1]
        sun.ambient, sun.diffuse, sun.specular = [0] * 3, [0.45] * 3, [0.1] * 3
        sun.type, sun.headlight, sun.castshadow = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, 0, 1
        scene.lights[0].ambient = [0.35] * 3  # the headlight's, which no shadow dims


def _draw_grid(scene: Any, model: Any, data: Any, lookat: Array, spacing: float) -> None:
    """Lines on a level floor that has no texture, without which no travel would show."""
    is_level = (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (data.geom_xmat[:, 8] > 0.9999)
    if not is_level.any():
        return
    floor = is_level.argmax()
    if (material := model.geom_matid[floor]) >= 0 and (model.mat_texid[material] >= 0).any():
        return
    middle = np.append(np.round(lookat[:2] / spacing) * spacing, data.geom_xpos[floor, 2])
    box, upright, grey = mujoco.mjtGeom.mjGEOM_BOX, np.eye(3).ravel(), np.array([0.3, 0.3, 0.3, 1])
    for along, across in ((0, 1), (1, 0)):
        size = spacing * np.array([0.01, 0.01, 0.002])
        size[along] = spacing * GRID_LINES
        for line in range(-GRID_LINES, GRID_LINES + 1):
            place = middle + line * spacing * np.eye(3)[across]
            mujoco.mjv_initGeom(scene.geoms[scene.ngeom], box, size, place, upright, grey)
            scene.ngeom += 1
