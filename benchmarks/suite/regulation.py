"""Two problems of holding a set point against disturbances, in long episodes."""

import math

import numpy as np
from gymnasium.spaces import Box

import surefoot as sf
from surefoot.core.arrays import Array

# What each thruster of the barge gives at full throttle. The rows are the force ahead and the
# force to port, in kN, and the torque, in kN·m.
THRUSTERS = np.array(
    [
        [10.0, 10.0, 0.0, 0.0, 7.0, 7.0, -7.0, -7.0],
        [0.0, 0.0, 10.0, 10.0, 7.0, -7.0, 7.0, -7.0],
        [-30.0, 30.0, 80.0, -80.0, 60.0, -60.0, -60.0, 60.0],
    ]
)
THROTTLES_FOR_LOAD = np.linalg.pinv(THRUSTERS)


class Heater(sf.CompiledEnv):
    """Hold a tank at a set temperature, with an element that is slow to warm and to cool."""

    observation_space = Box(0.0, np.inf, (4,))  # in K
    action_space = Box(0.0, 2000.0, (1,))  # in W
    max_episode_steps = 400

    dt = 10.0  # s
    element_capacity, tank_capacity = 2_000.0, 12_000.0  # J/K
    element_conductance, wall_conductance = 50.0, 20.0  # W/K

    element: float = 0.0
    tank: float = 0.0
    room: float = 0.0
    set_point: float = 0.0

    def start(self, rng: np.random.Generator) -> None:
        self.room = rng.uniform(283.0, 298.0)
        self.element = self.tank = rng.uniform(300.0, 340.0)
        self.set_point = rng.uniform(310.0, 355.0)

    def advance(self, action: Array, rng: np.random.Generator) -> tuple[float, bool]:
        heating = self.element_conductance * (self.element - self.tank)
        loss = self.wall_conductance * (self.tank - self.room) + rng.normal(0.0, 100.0)
        self.element += self.dt * (action[0] - heating) / self.element_capacity
        self.tank += self.dt * (heating - loss) / self.tank_capacity
        cost = abs(self.tank - self.set_point) + 0.0005 * action[0]
        if rng.random() < 0.005:
            self.set_point = rng.uniform(310.0, 355.0)
        return -cost, False

    def observe(self) -> tuple:
        return self.element, self.tank, self.room, self.set_point


def control_heater(observation: Array) -> Array:
    """Proportional control, on top of the power that the walls lose at the set point."""
    _, tank, room, set_point = observation
    steady_power = Heater.wall_conductance * (set_point - room)
    return np.clip([steady_power + 300 * (set_point - tank)], 0, 2000)


class Barge(sf.CompiledEnv):
    """Keep a barge's place and heading in a gusty wind, with eight thrusters that burn fuel.

    Each array holds the surge, the sway and the yaw. The yaw is small, so the axes do not turn.
    """

    observation_space = Box(-np.inf, np.inf, (9,))
    action_space = Box(-1.0, 1.0, (THRUSTERS.shape[1],))
    max_episode_steps = 1000

    dt = 1.0  # s
    inertia = np.array([100.0, 150.0, 10_000.0])  # t and t·m²
    drag = np.array([10.0, 20.0, 2_000.0])
    gusts = np.array([1.0, 1.0, 4.0])

    offset: np.ndarray = np.zeros(3)  # m and rad
    velocity: np.ndarray = np.zeros(3)
    wind: np.ndarray = np.zeros(3)  # kN and kN·m

    def start(self, rng: np.random.Generator) -> None:
        self.offset[:] = np.array([5.0, 5.0, 0.2]) * rng.uniform(-1.0, 1.0, 3)
        self.velocity[:] = 0.0
        self.wind[:] = 5.0 * self.gusts * rng.standard_normal(3)

    def advance(self, action: Array, rng: np.random.Generator) -> tuple[float, bool]:
        self.wind += self.gusts * rng.standard_normal(3) - 0.02 * self.wind
        load = THRUSTERS @ action + self.wind - self.drag * self.velocity
        self.velocity += self.dt * load / self.inertia
        self.offset += self.dt * self.velocity
        distance, yaw = math.hypot(self.offset[0], self.offset[1]), abs(self.offset[2])
        adrift = distance > 25.0 or yaw > 0.8
        return math.exp(-distance / 3.0 - 3.0 * yaw) - 0.02 * (action @ action), adrift

    def observe(self) -> tuple:
        return self.offset, self.velocity, self.wind


def control_barge(observation: Array) -> Array:
    """PD control with the wind taken off, shared among the thrusters by least squares."""
    offset, velocity, wind = observation.reshape(3, 3)
    load = -Barge.inertia * (0.1 * offset + 0.5 * velocity) - wind
    return np.clip(THROTTLES_FOR_LOAD @ load, -1, 1)
