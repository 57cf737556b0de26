"""Two problems of reaching a goal, with a reward at each step that falls with the distance."""

import math

import numpy as np
from gymnasium.spaces import Box

import surefoot as sf
from surefoot.core.arrays import Array


class SlidingPoint(sf.CompiledEnv):
    """Push a point that slides with friction to a goal 2.3 m away."""

    observation_space = Box(-np.inf, np.inf, (6,))
    action_space = Box(-2.0, 2.0, (2,))
    max_episode_steps = 60

    position: np.ndarray = np.zeros(2)
    velocity: np.ndarray = np.zeros(2)
    goal: np.ndarray = np.zeros(2)

    def start(self, rng: np.random.Generator) -> None:
        bearing = rng.uniform(0.0, math.tau)
        self.goal[0], self.goal[1] = 2.3 * math.cos(bearing), 2.3 * math.sin(bearing)
        self.position[:] = 0.0
        self.velocity[:] = 0.0

    def advance(self, action: Array, rng: np.random.Generator) -> tuple[float, bool]:
        self.velocity[:] = 0.9 * self.velocity + 0.1 * action
        self.position += 0.1 * self.velocity
        distance = np.linalg.norm(self.goal - self.position)
        arrived = distance < 0.12
        cost = 0.1 * distance + 0.005 * (action @ action)
        return (5.0 if arrived else 0.0) - cost, arrived

    def observe(self) -> tuple:
        return self.position, self.velocity, self.goal - self.position


def control_sliding_point(observation: Array) -> Array:
    """PD control."""
    velocity, to_goal = observation[2:4], observation[4:]
    return np.clip(3 * to_goal - velocity, -2, 2)


class Parking(sf.CompiledEnv):
    """Drive a two-wheeled robot to the origin, and arrive facing along the x axis."""

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Box(np.float32([-1.0, -1.5]), np.float32([1.0, 1.5]))  # m/s and rad/s
    max_episode_steps = 120

    dt = 0.2

    x: float = 0.0
    y: float = 0.0
    heading: float = 0.0

    def start(self, rng: np.random.Generator) -> None:
        bearing, distance = rng.uniform(0.0, math.tau), rng.uniform(2.0, 4.0)
        self.x, self.y = distance * math.cos(bearing), distance * math.sin(bearing)
        self.heading = rng.uniform(-math.pi, math.pi)

    def advance(self, action: Array, rng: np.random.Generator) -> tuple[float, bool]:
        self.heading = wrap_angle(self.heading + self.dt * action[1])
        self.x += self.dt * action[0] * math.cos(self.heading)
        self.y += self.dt * action[0] * math.sin(self.heading)
        distance = math.hypot(self.x, self.y)
        parked = distance < 0.3 and abs(self.heading) < 0.3
        return (100.0 if parked else 0.0) - distance - 0.1 * abs(self.heading), parked

    def observe(self) -> tuple:
        return self.x, self.y, math.cos(self.heading), math.sin(self.heading)


def control_parking(observation: Array) -> Array:
    """Drive to the spot, forwards or in reverse, and then turn there."""
    x, y, cos, sin = observation
    heading = math.atan2(sin, cos)
    ahead, left = -x * cos - y * sin, x * sin - y * cos
    if math.hypot(x, y) < 0.2:
        turn = -heading
    else:
        turn = math.atan2(left, ahead) if ahead > 0 else math.atan2(-left, -ahead)
    return np.clip([3 * ahead, 4 * turn], [-1, -1.5], [1, 1.5])


def wrap_angle(angle: float) -> float:
    """The same angle, between -π and π."""
    return (angle + math.pi) % math.tau - math.pi
