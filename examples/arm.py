"""An arm that brings its tip to a target and holds it there, without hitting the table.

surefoot train examples/arm.py:Arm --steps 200k --info-keys distance,table_force --out runs/arm
surefoot video runs/arm --env examples/arm.py:Arm --out arm.mp4
"""

from pathlib import Path

import mujoco
import numpy as np
from gymnasium.spaces import Box

import surefoot as sf

XML = str(Path(__file__).with_suffix(".xml"))
HOME = np.array([0.0, 0.3, 1.2, 0.5])


class Arm(sf.CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (18,))
    action_space = Box(-2.5, 2.5, (4,))  # how fast each joint's set point moves, in rad/s
    max_episode_steps = 75  # 3 s

    distance: float = 0.0
    table_force: float = 0.0
    is_success: bool = False

    def __init__(self, **values):
        super().__init__(**values)
        self.model = mujoco.MjModel.from_xml_path(XML)
        self.data = mujoco.MjData(self.model)

    def start(self, rng):
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:] = HOME + rng.uniform(-0.3, 0.3, 4)
        self.data.ctrl[:] = self.data.qpos
        angle, radius = rng.uniform(-1.5, 1.5), rng.uniform(0.2, 0.45)
        target = self.data.mocap_pos[0]
        target[0], target[1] = radius * np.cos(angle), radius * np.sin(angle)
        target[2] = rng.uniform(0.04, 0.35)
        mujoco.mj_forward(self.model, self.data)

    def advance(self, action, rng):
        low, high = self.model.jnt_range[:, 0], self.model.jnt_range[:, 1]
        self.data.ctrl[:] = np.clip(self.data.ctrl + 0.04 * action, low, high)
        mujoco.mj_step(self.model, self.data, 4)

        force, self.table_force = np.zeros(6), 0.0
        for i in range(self.data.ncon):  # Every contact is with the table.
            mujoco.mj_contactForce(self.model, self.data, i, force)
            self.table_force += force[0]
        self.distance = np.linalg.norm(self.to_target())
        self.is_success = self.distance < 0.02
        nearness = np.exp(-self.distance / 0.05) - 2 * self.distance
        return nearness - 0.005 * (action @ action) - 0.02 * min(self.table_force, 50.0), False

    def observe(self):
        data = self.data
        return data.qpos, data.qvel, data.ctrl - data.qpos, data.mocap_pos[0], self.to_target()

    def to_target(self):
        return self.data.mocap_pos[0] - self.data.site("tip").xpos
