"""Twins of the eleven MuJoCo v5 tasks: their resets, rewards, ends, observations and infos."""

import math
from abc import abstractmethod
from typing import Any

import mujoco
import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs.compiled.twins.mujoco_base import MujocoTwin


def _scatter(target: Array, centre: Array, radius: float, rng: np.random.Generator) -> None:
    for i in range(len(target)):
        target[i] = centre[i] + rng.uniform(-radius, radius)


def _clip_into(scratch: Array, values: Array, low: float, high: float) -> Array:
    for i in range(len(values)):
        scratch[i] = np.clip(values[i], low, high)
    return scratch[: len(values)]


def _cos_and_sin(scratch: Array, angles: Array) -> tuple[Array, Array]:
    count = len(angles)
    for i in range(count):
        scratch[i], scratch[count + i] = math.cos(angles[i]), math.sin(angles[i])
    return scratch[:count], scratch[count : 2 * count]


def _sum_of_squares(values: Array) -> float:
    total = 0.0
    for value in values:
        total += value * value
    return total


def _control_cost(action: Array, weight: float) -> Any:
    """In float32, as the actions are."""
    total = np.float32(0.0)
    for value in action:
        total += np.float32(value) * np.float32(value)
    return np.float64(np.float32(weight) * total)


def _all_within(values: Array, low: float, high: float) -> bool:
    within = True
    for value in values:
        within &= low < value < high
    return within


def _distance(first: Array, second: Array) -> float:
    x, y, z = first[0] - second[0], first[1] - second[1], first[2] - second[2]
    return math.sqrt(x * x + y * y + z * z)


class _NoisyStart(MujocoTwin):
    """A task that starts near its initial pose. Only the velocities' noise may be Gaussian."""

    has_gaussian_velocities = False

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.noise = float(real._reset_noise_scale)

    def start(self, rng: np.random.Generator) -> None:
        mujoco.mj_resetData(self.model, self.data)
        _scatter(self.qpos, self.initial_qpos, self.noise, rng)
        if self.has_gaussian_velocities:
            for i in range(len(self.qvel)):
                self.qvel[i] = self.initial_qvel[i] + self.noise * rng.standard_normal()
        else:
            _scatter(self.qvel, self.initial_qvel, self.noise, rng)
        mujoco.mj_forward(self.model, self.data)
        self.started()

    def started(self) -> None:
        """What else a task does at a reset."""

    def is_finite(self) -> bool:
        low, high = -math.inf, math.inf
        return _all_within(self.qpos, low, high) and _all_within(self.qvel, low, high)


class InvertedPendulum(_NoisyStart):
    """A reward of 1 while the pole is within 0.2 rad of upright."""

    info_names = ("reward_survive",)
    reward_survive = 0.0

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.simulate(action)
        fell = not self.is_finite() or abs(self.qpos[1]) > 0.2
        self.reward_survive = 0.0 if fell else 1.0
        return self.reward_survive, fell

    def observe(self) -> Any:
        return self.qpos, self.qvel


class InvertedDoublePendulum(_NoisyStart):
    """A bonus while the tip is above 1 m, less costs for its place and the hinges' speeds."""

    info_names = ("reward_survive", "distance_penalty", "velocity_penalty")
    reward_survive = distance_penalty = velocity_penalty = 0.0
    has_gaussian_velocities = True

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.bonus = float(real._healthy_reward)
        self.tip, self.constraint_forces = self.data.site_xpos[0], self.data.qfrc_constraint

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.simulate(action)
        fell = self.tip[2] <= 1
        place_cost = 0.01 * self.tip[0] ** 2 + (self.tip[2] - 2) ** 2
        speed_cost = 0.001 * self.qvel[1] ** 2 + 0.005 * self.qvel[2] ** 2
        self.reward_survive = 0.0 if fell else self.bonus
        self.distance_penalty, self.velocity_penalty = -place_cost, -speed_cost
        return self.reward_survive - place_cost - speed_cost, fell

    def observe(self) -> Any:
        cos, sin = _cos_and_sin(self.scratch, self.qpos[1:])
        velocities = _clip_into(self.scratch[2 * len(cos) :], self.qvel, -10.0, 10.0)
        force = np.clip(self.constraint_forces[0], -10.0, 10.0)
        return (self.qpos[:1], sin, cos, velocities), force


_ALONG_X = ("x_position", "x_velocity", "reward_forward", "reward_ctrl")
_IN_A_PLANE = (*_ALONG_X, "y_position", "y_velocity", "distance_from_origin")


class _Locomotion(_NoisyStart):
    """A task that rewards speed along x. The observation may leave out where the body is."""

    x_position = y_position = x_velocity = y_velocity = distance_from_origin = 0.0
    reward_forward = reward_ctrl = 0.0
    place_size = 1  # how many numbers of qpos say that
    x: float  # after the last step, since MuJoCo's state does not hold the bodies' places

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.speed_weight = float(real._forward_reward_weight)
        self.control_weight = float(real._ctrl_cost_weight)
        self.hidden = self.place_size if real._exclude_current_positions_from_observation else 0

    def take_state_from(self, real: Any) -> None:
        super().take_state_from(real)
        self.started()

    def started(self) -> None:
        self.x = self.measure(0)

    def measure(self, axis: int) -> Any:
        """Where the body is along x or y."""
        return self.qpos[axis]

    def move(self, action: Any) -> Any:
        """Simulate, and return the reward for speed. Only a body in a plane reports its y."""
        x, y = self.x, self.measure(1)
        self.simulate(action)
        self.x = self.measure(0)
        self.x_velocity, self.y_velocity = (self.x - x) / self.dt, (self.measure(1) - y) / self.dt
        self.x_position, self.y_position = self.qpos[0], self.qpos[1]
        self.distance_from_origin = math.hypot(self.x_position, self.y_position)
        self.reward_forward = self.speed_weight * self.x_velocity
        return self.reward_forward

    def cost(self, action: Any) -> Any:
        self.reward_ctrl = -_control_cost(action, self.control_weight)
        return -self.reward_ctrl

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        return self.move(action) - self.cost(action), False

    def observe(self) -> Any:
        return self.qpos[self.hidden :], self.qvel


class HalfCheetah(_Locomotion):
    """Speed less effort, with no end."""

    info_names = _ALONG_X
    has_gaussian_velocities = True


class Swimmer(_Locomotion):
    """Speed less effort, with no end."""

    info_names = _IN_A_PLANE
    place_size = 2


class _Upright(_Locomotion):
    """Locomotion with a bonus while the body is healthy, which may end when it is not."""

    reward_survive = 0.0

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.bonus, self.ends = float(real._healthy_reward), bool(real._terminate_when_unhealthy)
        self.min_z, self.max_z = map(float, real._healthy_z_range)

    @abstractmethod
    def is_healthy(self) -> Any:
        """Each task has its own rule."""

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        reward = self.move(action)
        healthy = self.is_healthy()
        self.reward_survive = healthy * self.bonus
        return reward + self.reward_survive - self.cost(action), self.ends and not healthy


class Walker2d(_Upright):
    """Healthy while its torso's height and angle are in range."""

    info_names = (*_ALONG_X, "reward_survive", "z_distance_from_origin")
    z_distance_from_origin = 0.0

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.min_angle, self.max_angle = map(float, real._healthy_angle_range)

    def move(self, action: Any) -> Any:
        reward = _Locomotion.move(self, action)
        self.z_distance_from_origin = self.qpos[1] - self.initial_qpos[1]
        return reward

    def is_healthy(self) -> Any:
        height, angle = self.qpos[1], self.qpos[2]
        return self.min_z < height < self.max_z and self.min_angle < angle < self.max_angle

    def observe(self) -> Any:
        return self.qpos[self.hidden :], _clip_into(self.scratch, self.qvel, -10.0, 10.0)


class Hopper(Walker2d):
    """Its joints' angles and all its velocities must be in range too."""

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.low, self.high = map(float, real._healthy_state_range)

    def is_healthy(self) -> Any:
        has_calm_angles = _all_within(self.qpos[2:], self.low, self.high)
        is_calm = has_calm_angles and _all_within(self.qvel, self.low, self.high)
        return Walker2d.is_healthy(self) and is_calm


class Ant(_Upright):
    """Its clipped contact forces cost, and may be observed."""

    info_names = (*_IN_A_PLANE, "reward_survive", "reward_contact")
    reward_contact = 0.0
    has_gaussian_velocities, place_size = True, 2

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.torso, self.forces = self.data.body(real._main_body).xpos, self.data.cfrc_ext.ravel()
        self.min_force, self.max_force = map(float, real._contact_force_range)
        self.contact_weight = float(real._contact_cost_weight)
        # The first six are the world's.
        self.first_observed = 6 if real._include_cfrc_ext_in_observation else len(self.forces)

    def put_state_into(self, real: Any) -> None:
        super().put_state_into(real)
        real.data.body(real._main_body).xpos[0] = self.x

    def measure(self, axis: int) -> Any:
        return self.torso[axis]

    def is_healthy(self) -> Any:
        return self.is_finite() and self.min_z <= self.qpos[2] <= self.max_z

    def clipped_forces(self) -> Array:
        return _clip_into(self.scratch, self.forces, self.min_force, self.max_force)

    def cost(self, action: Any) -> Any:
        mujoco.mj_rnePostConstraint(self.model, self.data)  # mj_step leaves the contact forces out
        contact_cost = self.contact_weight * _sum_of_squares(self.clipped_forces())
        self.reward_contact = -contact_cost
        return _Locomotion.cost(self, action) + contact_cost

    def observe(self) -> Any:
        return self.qpos[self.hidden :], self.qvel, self.clipped_forces()[self.first_observed :]


class _HumanoidBody(_NoisyStart):
    """The observation and the costs that the two humanoid tasks share."""

    def __init__(self, real: Any, contact_weight: float, contact_range: Any) -> None:
        super().__init__(real)
        self.control_weight = float(real._ctrl_cost_weight)
        self.contact_weight = float(contact_weight)
        self.min_contact_cost, self.max_contact_cost = map(float, contact_range)
        self.hidden = 2 if real._exclude_current_positions_from_observation else 0
        self.forces = self.data.cfrc_ext.ravel()

        def observed(name: str, first: int) -> Any:
            """Without the world's body, or the six motions of the free joint."""
            included = getattr(real, f"_include_{name}_in_observation")
            return getattr(self.data, name)[first : None if included else 0].ravel()

        self.inertias, self.body_velocities = observed("cinert", 1), observed("cvel", 1)
        self.motor_forces, self.body_forces = observed("qfrc_actuator", 6), observed("cfrc_ext", 1)

    def costs(self) -> tuple[float, float]:
        """Of control and of contact."""
        mujoco.mj_rnePostConstraint(self.model, self.data)  # mj_step leaves the contact forces out
        contact = self.contact_weight * _sum_of_squares(self.forces)
        contact = np.clip(contact, self.min_contact_cost, self.max_contact_cost)
        return self.control_weight * _sum_of_squares(self.ctrl), contact

    def observe(self) -> Any:
        joints = self.qpos[self.hidden :], self.qvel
        return joints, (self.inertias, self.body_velocities, self.motor_forces, self.body_forces)


class Humanoid(_HumanoidBody, _Upright):
    """Its speed is that of its centre of mass."""

    info_names = (*_IN_A_PLANE, "reward_survive", "reward_contact")
    reward_contact = 0.0

    def __init__(self, real: Any) -> None:
        super().__init__(real, real._contact_cost_weight, real._contact_cost_range)
        self.masses, self.centres = self.model.body_mass, self.data.xipos
        self.total_mass = float(self.masses.sum())

    def put_state_into(self, real: Any) -> None:
        super().put_state_into(real)
        real.data.xipos[:, 0] = self.x  # so that its centre of mass is there

    def measure(self, axis: int) -> float:
        moment = 0.0
        for body in range(len(self.masses)):
            moment += self.masses[body] * self.centres[body, axis]
        return moment / self.total_mass

    def is_healthy(self) -> Any:
        return self.min_z < self.qpos[2] < self.max_z

    def cost(self, action: Any) -> Any:
        control, contact = self.costs()
        self.reward_ctrl, self.reward_contact = -control, -contact
        return control + contact


class HumanoidStandup(_HumanoidBody):
    """A reward for height. Gymnasium takes `uph_cost_weight` and does not use it."""

    info_names = (
        *("x_position", "y_position", "z_distance_from_origin"),
        *("reward_linup", "reward_quadctrl", "reward_impact"),
    )
    x_position = y_position = z_distance_from_origin = 0.0
    reward_linup = reward_quadctrl = reward_impact = 0.0

    def __init__(self, real: Any) -> None:
        super().__init__(real, real._impact_cost_weight, real._impact_cost_range)
        self.timestep = float(self.model.opt.timestep)

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.simulate(action)
        control, contact = self.costs()
        self.x_position, self.y_position = self.qpos[0], self.qpos[1]
        self.z_distance_from_origin = self.qpos[2] - self.initial_qpos[2]
        self.reward_linup = self.qpos[2] / self.timestep
        self.reward_quadctrl, self.reward_impact = -control, -contact
        return self.reward_linup - control - contact + 1, False


class Reacher(MujocoTwin):
    """The last two joints place the target, within 0.2 m of the arm's base."""

    info_names = ("reward_dist", "reward_ctrl")
    reward_dist = reward_ctrl = 0.0

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.tip, self.target = self.data.body("fingertip").xpos, self.data.body("target").xpos
        self.distance_weight = float(real._reward_dist_weight)
        self.control_weight = float(real._reward_control_weight)

    def start(self, rng: np.random.Generator) -> None:
        mujoco.mj_resetData(self.model, self.data)
        _scatter(self.qpos, self.initial_qpos, 0.1, rng)
        x, y = 1.0, 1.0
        while math.sqrt(x * x + y * y) >= 0.2:
            x, y = rng.uniform(-0.2, 0.2), rng.uniform(-0.2, 0.2)
        _scatter(self.qvel, self.initial_qvel, 0.005, rng)
        self.qpos[-2], self.qpos[-1], self.qvel[-2], self.qvel[-1] = x, y, 0.0, 0.0
        mujoco.mj_forward(self.model, self.data)

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.simulate(action)
        self.reward_dist = -self.distance_weight * _distance(self.tip, self.target)
        self.reward_ctrl = -_control_cost(action, self.control_weight)
        return self.reward_dist + self.reward_ctrl, False

    def observe(self) -> Any:
        cos, sin = _cos_and_sin(self.scratch, self.qpos[:2])
        offset = self.tip[0] - self.target[0], self.tip[1] - self.target[1]
        return (cos, sin, self.qpos[2:], self.qvel[:2]), offset


class Pusher(MujocoTwin):
    """The last four joints place the object and the goal, over 0.17 m apart."""

    info_names = ("reward_dist", "reward_ctrl", "reward_near")
    reward_dist = reward_ctrl = reward_near = 0.0

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        bodies = map(self.data.body, ("tips_arm", "object", "goal"))
        self.tip, self.cylinder, self.goal = (body.xpos for body in bodies)
        self.near_weight = float(real._reward_near_weight)
        self.distance_weight = float(real._reward_dist_weight)
        self.control_weight = float(real._reward_control_weight)

    def start(self, rng: np.random.Generator) -> None:
        mujoco.mj_resetData(self.model, self.data)
        for i in range(len(self.qpos)):
            self.qpos[i] = self.initial_qpos[i]
        x, y = 0.0, 0.0
        while math.sqrt(x * x + y * y) <= 0.17:
            x, y = rng.uniform(-0.3, 0.0), rng.uniform(-0.2, 0.2)
        self.qpos[-4], self.qpos[-3], self.qpos[-2], self.qpos[-1] = x, y, 0.0, 0.0
        _scatter(self.qvel, self.initial_qvel, 0.005, rng)
        for i in range(-4, 0):
            self.qvel[i] = 0.0
        mujoco.mj_forward(self.model, self.data)

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.simulate(action)
        self.reward_dist = -self.distance_weight * _distance(self.cylinder, self.goal)
        self.reward_ctrl = -_control_cost(action, self.control_weight)
        self.reward_near = -self.near_weight * _distance(self.cylinder, self.tip)
        return self.reward_dist + self.reward_ctrl + self.reward_near, False

    def observe(self) -> Any:
        return (self.qpos[:7], self.qvel[:7]), (self.tip, self.cylinder, self.goal)
