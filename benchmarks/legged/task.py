"""Following velocity commands with a quadruped, under pushes and random mass, friction and latency.

The reward has no term for the gait, and the observation no clock.
"""

from pathlib import Path

import mujoco
import numpy as np
from gymnasium.spaces import Box, Dict

import surefoot as sf

XML = str(Path(__file__).with_name("robot.xml"))
HOME = np.tile([0.0, 0.8, -1.5], 4)
COMMAND_LIMITS = np.array([1.0, 0.4, 1.0])  # forwards and to the left in m/s, turning in rad/s
TRUNK, TRUNK_MASS, SUBSTEPS = 1, 5.5, 4
EPISODE_STEPS, PUSH_EVERY, COMMAND_EVERY = 500, 150, 250

# Left and right change places in the mirror.
LEGS = {"order": [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8], "signs": [-1, 1, 1] * 4}
VECTOR, SPIN, COMMAND = {"signs": [1, -1, 1]}, {"signs": [-1, 1, -1]}, {"signs": [1, -1, -1]}
MIRRORED = {
    "state": [SPIN, VECTOR, COMMAND, LEGS, LEGS, LEGS],
    "priv": [VECTOR, {"order": [1, 0, 3, 2]}, {"signs": [1] * 4}],
}
SYMMETRY = {"observation": MIRRORED, "action": LEGS}


def feet_of(model: mujoco.MjModel) -> np.ndarray:
    return np.array([model.geom(f"{leg}_foot").id for leg in ("FL", "FR", "RL", "RR")])


class Legged(sf.CompiledEnv):
    observation_space = Dict(
        state=Box(-np.inf, np.inf, (45,), np.float64), priv=Box(-np.inf, np.inf, (11,), np.float64)
    )
    action_space = Box(-1, 1, (12,))
    max_episode_steps = EPISODE_STEPS
    symmetry = SYMMETRY

    steps: int = 0
    payload: float = 0.0
    friction: float = 0.0
    latency: int = 0  # substeps before an action takes effect
    command: np.ndarray = np.zeros(3)
    last_action: np.ndarray = np.zeros(12)
    velocity: np.ndarray = np.zeros(3)  # These two are in the trunk's frame.
    gravity: np.ndarray = np.zeros(3)
    readings: np.ndarray = np.zeros(9)  # the noisy gyro and gravity, and the command
    velocity_error: float = 0.0
    is_success: bool = True

    def __init__(self):
        super().__init__()
        self.model = mujoco.MjModel.from_xml_path(XML)
        self.data = mujoco.MjData(self.model)
        self.feet = feet_of(self.model)

    def start(self, rng):
        model, data = self.model, self.data
        self.payload, self.friction = rng.uniform(-1, 2), rng.uniform(0.4, 1.1)
        self.latency = rng.integers(0, SUBSTEPS)
        model.body_mass[TRUNK] = TRUNK_MASS + self.payload
        model.geom_friction[self.feet, 0] = self.friction
        mujoco.mj_setConst(model, data)
        mujoco.mj_resetData(model, data)
        data.qpos[2] = 0.33
        data.qpos[7:] = HOME + rng.uniform(-0.1, 0.1, 12)
        data.ctrl[:] = HOME
        mujoco.mj_forward(model, data)
        self.steps = 0
        self.last_action[:] = 0
        self.command[:] = rng.uniform(-1, 1, 3) * COMMAND_LIMITS
        self.sense(rng)

    def sense(self, rng):
        rotation = self.data.xmat[TRUNK].reshape(3, 3)
        self.velocity[:] = rotation.T @ self.data.qvel[:3]
        self.gravity[:] = -rotation[2]
        self.readings[:3] = self.data.qvel[3:6]
        self.readings[3:6] = self.gravity
        self.readings[:6] += rng.uniform(-0.05, 0.05, 6)
        self.readings[6:] = self.command

    def advance(self, action, rng):
        model, data = self.model, self.data
        if self.latency:
            mujoco.mj_step(model, data, self.latency)
        data.ctrl[:] = HOME + 0.5 * action
        mujoco.mj_step(model, data, SUBSTEPS - self.latency)
        self.steps += 1
        if self.steps % PUSH_EVERY == 0:
            data.qvel[:2] += rng.uniform(-0.5, 0.5, 2)
        change = action - self.last_action
        self.last_action[:] = action
        self.sense(rng)

        miss, tilt = self.command[:2] - self.velocity[:2], self.gravity[:2]
        self.velocity_error = np.sqrt(miss @ miss)
        reward = np.exp(-4 * (miss @ miss))
        reward += 0.5 * np.exp(-4 * (self.command[2] - data.qvel[5]) ** 2)
        reward -= 0.5 * self.velocity[2] ** 2 + 2 * (tilt @ tilt) + 0.01 * (change @ change)
        reward -= 1e-4 * (data.actuator_force @ data.actuator_force)
        self.is_success = self.gravity[2] <= -0.5 and data.qpos[2] >= 0.15
        if self.steps % COMMAND_EVERY == 0:
            self.command[:] = rng.uniform(-1, 1, 3) * COMMAND_LIMITS
        return reward, not self.is_success

    def observe(self):
        data = self.data
        drawn = self.payload, self.friction, self.latency
        return {
            "state": (self.readings, data.qpos[7:] - HOME, data.qvel[6:], self.last_action),
            "priv": (self.velocity, data.sensordata > 1, drawn, data.qpos[2]),
        }
