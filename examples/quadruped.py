"""A quadruped that trots at a commanded velocity. docs/robots.md explains it."""

from pathlib import Path

import mujoco
import numpy as np
from gymnasium.spaces import Box, Dict

import surefoot as sf

XML = str(Path(__file__).with_suffix(".xml"))
HOME = np.tile([0.0, 0.8, -1.5], 4)  # each leg's roll, pitch and knee when standing
DT = 0.02  # seconds in a step: four of the XML's

# In a trot, diagonal legs swing together, half a stride after the other pair.
STRIDE_STEPS = 22
LEG_PHASES = np.array([0.0, np.pi, np.pi, 0.0])
FOOT_RADIUS, FOOT_LIFT, TRUNK_HEIGHT = 0.022, 0.07, 0.29

# The mirror image of x is signs * x[order]. Left and right legs change places, and rolls reverse.
LEGS = {"order": [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8], "signs": [-1, 1, 1] * 4}
FEET = {"order": [1, 0, 3, 2]}
VECTOR, SPIN, COMMAND = {"signs": [1, -1, 1]}, {"signs": [-1, 1, -1]}, {"signs": [1, -1, -1]}
CLOCK = {"signs": [-1, -1]}  # half a stride later
SYMMETRY = {
    "observation": {
        "sensed": [SPIN, VECTOR, COMMAND, CLOCK, LEGS, LEGS, LEGS],
        "hidden": [VECTOR, FEET, 3],  # The last three stay as they are.
    },
    "action": LEGS,
}


class Quadruped(sf.CompiledEnv):
    observation_space = Dict(
        sensed=Box(-np.inf, np.inf, (47,)),  # what a real robot would know
        hidden=Box(-np.inf, np.inf, (10,)),  # what only the simulator knows
    )
    action_space = Box(-1, 1, (12,))  # each joint's set point, as half of this from HOME
    max_episode_steps = 500
    symmetry = SYMMETRY

    top_speed: float = 1.0  # of the commands, in m/s and rad/s
    steps: int = 0
    command: np.ndarray = np.zeros(3)  # the velocity forwards and to the left, and the turn
    last_action: np.ndarray = np.zeros(12)
    noise: np.ndarray = np.zeros(6)  # of the gyro and the direction of gravity

    # These are here to be logged.
    velocity_error: float = 0.0
    is_success: bool = True
    reward_velocity: float = 0.0
    reward_turn: float = 0.0
    reward_gait: float = 0.0
    reward_posture: float = 0.0
    reward_effort: float = 0.0

    def __init__(self, **values):
        super().__init__(**values)
        self.model = mujoco.MjModel.from_xml_path(XML)
        self.data = mujoco.MjData(self.model)
        self.feet = np.array(
            [self.model.geom(f"{leg}_foot").id for leg in ("FL", "FR", "RL", "RR")]
        )

    def start(self, rng):
        self.model.body("trunk").mass[0] = rng.uniform(4.0, 6.5)
        self.model.geom_friction[self.feet, 0] = rng.uniform(0.5, 1.1)
        mujoco.mj_setConst(self.model, self.data)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[7:] = HOME + rng.uniform(-0.1, 0.1, 12)
        mujoco.mj_forward(self.model, self.data)
        self.steps = 0
        self.last_action[:] = 0
        self.noise[:] = 0
        self.choose_command(rng)

    def choose_command(self, rng):
        self.command[:] = self.top_speed * rng.uniform(-1, 1, 3) * np.array([1.0, 0.4, 1.0])

    def advance(self, action, rng):
        self.data.ctrl[:] = HOME + 0.5 * action
        mujoco.mj_step(self.model, self.data, 4)
        self.steps += 1
        reward = self.find_reward(action)
        self.is_success = self.gravity()[2] < -0.5 and self.data.qpos[2] > 0.15

        self.last_action[:] = action
        self.noise[:] = rng.uniform(-0.05, 0.05, 6)
        if self.steps % 150 == 0:  # a push
            self.data.qvel[:2] += rng.uniform(-0.5, 0.5, 2)
        if self.steps % 250 == 0:
            self.choose_command(rng)
        return reward, not self.is_success

    def find_reward(self, action):
        velocity, gyro = self.data.sensor("velocity").data, self.data.sensor("gyro").data
        self.velocity_error = np.linalg.norm(velocity[:2] - self.command[:2])
        self.reward_velocity = 1.5 * np.exp(-(self.velocity_error**2) / 0.2)
        self.reward_turn = 0.5 * np.exp(-((gyro[2] - self.command[2]) ** 2) / 0.25)

        # In one half of the stride a foot should rise and fall, and carry no weight.
        swing = np.maximum(np.sin(self.phase() + LEG_PHASES), 0.0)
        misses, loads = self.foot_heights() - FOOT_LIFT * swing, self.data.sensordata[:4]
        self.reward_gait = np.exp(-(misses @ misses) / 0.004) - 0.01 * min(loads @ swing, 100.0)

        tilt, rolls = self.gravity()[:2], self.data.qpos[7::3]
        sag = self.data.qpos[2] - TRUNK_HEIGHT
        self.reward_posture = -5 * (tilt @ tilt) - 0.5 * (rolls @ rolls) - 50 * sag**2
        self.reward_posture -= 0.5 * velocity[2] ** 2 + 0.02 * (gyro[:2] @ gyro[:2])

        change, torques = action - self.last_action, self.data.actuator_force
        self.reward_effort = -0.02 * (change @ change) - 2e-4 * (torques @ torques)
        tracking = self.reward_velocity + self.reward_turn + self.reward_gait
        return tracking + self.reward_posture + self.reward_effort

    def observe(self):
        data, phase = self.data, self.phase()
        gyro = data.sensor("gyro").data + self.noise[:3]
        gravity = self.gravity() + self.noise[3:]
        joints = data.qpos[7:] - HOME, data.qvel[6:], self.last_action
        mass, friction = self.model.body("trunk").mass, self.model.geom("FL_foot").friction[0]
        velocity = data.sensor("velocity").data
        return {
            "sensed": (gyro, gravity, self.command, np.sin(phase), np.cos(phase), joints),
            "hidden": (velocity, self.foot_heights(), data.qpos[2], mass, friction),
        }

    def phase(self):
        return 2 * np.pi * self.steps / STRIDE_STEPS

    def gravity(self):
        """Its direction in the trunk's frame."""
        return -self.data.body("trunk").xmat[6:]

    def foot_heights(self):
        return self.data.geom_xpos[self.feet, 2] - FOOT_RADIUS
