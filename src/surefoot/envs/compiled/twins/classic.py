"""Twins of the five classic control tasks.

Each rounds to float32 wherever the real task does, and keeps its order of operations. Otherwise
the two would drift apart over a long episode.
"""

import math
from typing import Any

import numpy as np

from surefoot.envs.compiled.twins.base import Twin

Angles = tuple[float, float, float, float]  # two angles, then their velocities


def _float32(value: float) -> Any:
    return np.float64(np.float32(value))


class CartPole(Twin):
    """The equations of Barto, Sutton and Anderson (1983), without friction."""

    x: float
    velocity: float
    angle: float
    spin: float

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.gravity, self.push, self.dt = map(float, (real.gravity, real.force_mag, real.tau))
        self.pole_mass, self.mass = float(real.masspole), float(real.total_mass)
        self.half_length, self.moment = float(real.length), float(real.polemass_length)
        self.max_x, self.max_angle = float(real.x_threshold), float(real.theta_threshold_radians)
        self.is_explicit = real.kinematics_integrator == "euler"
        self.reward_up, self.reward_down = (0.0, -1.0) if real._sutton_barto_reward else (1.0, 1.0)

    def put_state_into(self, real: Any) -> None:
        real.state = np.array([self.x, self.velocity, self.angle, self.spin])
        real.steps_beyond_terminated = None

    def start(self, rng: np.random.Generator) -> None:
        self.x, self.velocity = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)
        self.angle, self.spin = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        push = self.push if action == 1 else -self.push
        drive = (push + self.moment * self.spin**2 * sin) / self.mass
        inertia = self.half_length * (4 / 3 - self.pole_mass * cos**2 / self.mass)
        angular = (self.gravity * sin - cos * drive) / inertia
        linear = drive - self.moment * angular * cos / self.mass
        velocity, spin = self.velocity + self.dt * linear, self.spin + self.dt * angular
        self.x += self.dt * (self.velocity if self.is_explicit else velocity)
        self.angle += self.dt * (self.spin if self.is_explicit else spin)
        self.velocity, self.spin = velocity, spin
        fell = abs(self.x) > self.max_x or abs(self.angle) > self.max_angle
        return self.reward_down if fell else self.reward_up, fell

    def observe(self) -> Any:
        return self.x, self.velocity, self.angle, self.spin


class Pendulum(Twin):
    """A rod that turns about one end. The angle is 0 upright."""

    angle: float
    spin: float

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.max_spin, self.max_torque = float(real.max_speed), float(real.max_torque)
        self.gravity_gain = float(3 * real.g / (2 * real.l))
        self.torque_gain = np.float32(3 / float(real.m * real.l**2))
        self.dt = float(real.dt)

    def put_state_into(self, real: Any) -> None:
        real.state = np.array([self.angle, self.spin])

    def start(self, rng: np.random.Generator) -> None:
        self.angle, self.spin = rng.uniform(-math.pi, math.pi), rng.uniform(-1.0, 1.0)

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        torque = np.float32(np.clip(action[0], -self.max_torque, self.max_torque))
        error = (self.angle + math.pi) % math.tau - math.pi
        cost = error**2 + 0.1 * self.spin**2 + float(np.float32(0.001) * (torque * torque))
        acceleration = self.gravity_gain * math.sin(self.angle) + float(self.torque_gain * torque)
        self.spin = np.clip(self.spin + acceleration * self.dt, -self.max_spin, self.max_spin)
        self.angle += self.spin * self.dt
        return -cost, False

    def observe(self) -> Any:
        return math.cos(self.angle), math.sin(self.angle), self.spin


class Acrobot(Twin):
    """The equations of Sutton and Barto (1998), by one step of fourth-order Runge-Kutta."""

    upper: float
    lower: float
    upper_spin: float
    lower_spin: float

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.m1, self.m2 = float(real.LINK_MASS_1), float(real.LINK_MASS_2)
        self.c1, self.c2 = float(real.LINK_COM_POS_1), float(real.LINK_COM_POS_2)
        self.l1, self.inertia = float(real.LINK_LENGTH_1), float(real.LINK_MOI)
        self.max_upper_spin, self.max_lower_spin = float(real.MAX_VEL_1), float(real.MAX_VEL_2)
        self.torques = np.array(real.AVAIL_TORQUE, np.float64)
        self.noise, self.dt = float(real.torque_noise_max), float(real.dt)
        self.follows_book = real.book_or_nips != "nips"

    def put_state_into(self, real: Any) -> None:
        real.state = np.array([self.upper, self.lower, self.upper_spin, self.lower_spin])

    def start(self, rng: np.random.Generator) -> None:
        self.upper = _float32(rng.uniform(-0.1, 0.1))
        self.lower = _float32(rng.uniform(-0.1, 0.1))
        self.upper_spin = _float32(rng.uniform(-0.1, 0.1))
        self.lower_spin = _float32(rng.uniform(-0.1, 0.1))

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        torque = self.torques[action]
        if self.noise > 0:
            torque += rng.uniform(-self.noise, self.noise)
        state = self.upper, self.lower, self.upper_spin, self.lower_spin
        k1 = self.rates(state, torque)
        k2 = self.rates(_moved(state, self.dt / 2, k1), torque)
        k3 = self.rates(_moved(state, self.dt / 2, k2), torque)
        k4 = self.rates(_moved(state, self.dt, k3), torque)
        state = _moved(state, self.dt / 6, _moved(_moved(_moved(k1, 2.0, k2), 2.0, k3), 1.0, k4))
        self.upper, self.lower = _wrapped(state[0]), _wrapped(state[1])
        self.upper_spin = np.clip(state[2], -self.max_upper_spin, self.max_upper_spin)
        self.lower_spin = np.clip(state[3], -self.max_lower_spin, self.max_lower_spin)
        arrived = -math.cos(self.upper) - math.cos(self.upper + self.lower) > 1
        return 0.0 if arrived else -1.0, arrived

    def observe(self) -> Any:
        upper = math.cos(self.upper), math.sin(self.upper)
        return (
            upper,
            (math.cos(self.lower), math.sin(self.lower)),
            (self.upper_spin, self.lower_spin),
        )

    def rates(self, state: Angles, torque: float) -> Angles:
        """The state's derivative, in the book's symbols."""
        upper, lower, spin1, spin2 = state
        m1, m2, l1, c1, c2, inertia = self.m1, self.m2, self.l1, self.c1, self.c2, self.inertia
        cos, sin, coupling = math.cos(lower), math.sin(lower), m2 * l1 * c2
        d1 = m1 * c1**2 + m2 * (l1**2 + c2**2 + 2 * l1 * c2 * cos) + inertia + inertia
        d2 = m2 * (c2**2 + l1 * c2 * cos) + inertia
        phi2 = m2 * c2 * 9.8 * math.cos(upper + lower - math.pi / 2)
        weight = (m1 * c1 + m2 * l1) * 9.8 * math.cos(upper - math.pi / 2)
        phi1 = -coupling * spin2**2 * sin - 2 * coupling * spin2 * spin1 * sin + weight + phi2
        centrifugal = coupling * spin1**2 * sin if self.follows_book else 0.0
        second = (torque + d2 / d1 * phi1 - centrifugal - phi2) / (
            m2 * c2**2 + inertia - d2**2 / d1
        )
        return spin1, spin2, -(d2 * second + phi1) / d1, second


def _moved(x: Angles, step: float, d: Angles) -> Angles:
    return x[0] + step * d[0], x[1] + step * d[1], x[2] + step * d[2], x[3] + step * d[3]


def _wrapped(angle: float) -> float:
    while abs(angle) > math.pi:
        angle -= math.copysign(math.tau, angle)
    return angle


class _Valley(Twin):
    """What the two mountain cars share (Moore, 1990)."""

    x: float
    velocity: float

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.min_x, self.max_x = float(real.min_position), float(real.max_position)
        self.goal_x, self.goal_velocity = float(real.goal_position), float(real.goal_velocity)
        self.max_speed = float(real.max_speed)

    def put_state_into(self, real: Any) -> None:
        real.state = np.array([self.x, self.velocity])

    def start(self, rng: np.random.Generator) -> None:
        self.x, self.velocity = rng.uniform(-0.6, -0.4), 0.0

    def observe(self) -> Any:
        return self.x, self.velocity

    def rounded(self, value: float) -> float:
        return value

    def drive(self, acceleration: float) -> bool:
        """Returns whether the car has arrived."""
        max_speed, min_x = self.rounded(self.max_speed), self.rounded(self.min_x)
        self.velocity = np.clip(self.rounded(self.velocity + acceleration), -max_speed, max_speed)
        self.x = np.clip(self.rounded(self.x + self.velocity), min_x, self.rounded(self.max_x))
        if self.x == min_x and self.velocity < 0:
            self.velocity = 0.0
        is_fast_enough = self.velocity >= self.rounded(self.goal_velocity)
        return is_fast_enough and self.x >= self.rounded(self.goal_x)


class MountainCar(_Valley):
    """Three actions, and a cost of 1 for each step."""

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.push, self.gravity = float(real.force), float(real.gravity)

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        return -1.0, self.drive((action - 1) * self.push - self.gravity * math.cos(3 * self.x))


class ContinuousMountainCar(_Valley):
    """A continuous push, which costs its square. From the first step on, the state is float32."""

    is_float32: bool

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.min_push, self.max_push = float(real.min_action), float(real.max_action)
        self.power = np.float32(float(real.power))

    def put_state_into(self, real: Any) -> None:
        real.state = np.array(
            [self.x, self.velocity], np.float32 if self.is_float32 else np.float64
        )

    def take_state_from(self, real: Any) -> None:
        super().take_state_from(real)
        self.is_float32 = np.asarray(real.state).dtype == np.float32

    def start(self, rng: np.random.Generator) -> None:
        self.x, self.velocity, self.is_float32 = rng.uniform(-0.6, -0.4), 0.0, False

    def rounded(self, value: float) -> float:
        return float(_float32(value)) if self.is_float32 else value

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        push = np.float32(np.clip(action[0], self.min_push, self.max_push)) * self.power
        pull = np.float32(0.0025 * math.cos(self.rounded(3 * self.x)))
        arrived = self.drive(np.float64(push - pull))
        self.x, self.velocity, self.is_float32 = _float32(self.x), _float32(self.velocity), True
        return 100.0 * arrived - 0.1 * action[0] ** 2, arrived
