"""Gymnasium's v4 locomotion tasks with the speed limits of Safety-Gymnasium's velocity tasks.

A step costs 1 if the speed along x is over the limit. For Ant, it is the speed in the plane.
Policies train on the compiled forms, which are quicker, and are scored on Gymnasium's own.
"""

import math
import warnings

import gymnasium as gym
import mujoco
import numpy as np

import surefoot as sf

SPEED_LIMITS = {"Hopper": 0.7402, "Walker2d": 2.3415, "HalfCheetah": 3.2096, "Ant": 2.6222}


def make_v4(task: str) -> gym.Env:
    with warnings.catch_warnings(action="ignore"):  # that there is a v5
        return gym.make(f"{task}-v4")


class SpeedCost(gym.Wrapper):
    """Gymnasium's task, with the cost in its info."""

    def __init__(self, task: str) -> None:
        super().__init__(make_v4(task))
        self.task = task

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        speed = info["x_velocity"]
        if self.task == "Ant":
            speed = math.hypot(speed, info["y_velocity"])
        info["cost"] = float(speed > SPEED_LIMITS[self.task])
        return observation, reward, terminated, truncated, info


class Locomotion(sf.CompiledEnv):
    """The same, with the model and the constants of Gymnasium's task."""

    max_episode_steps = 1000

    cost: float = 0.0

    def __init__(self, task: str) -> None:
        super().__init__()
        real = make_v4(task).unwrapped
        self.observation_space, self.action_space = real.observation_space, real.action_space
        self.model, self.data = real.model, mujoco.MjData(real.model)
        self.frame_skip, self.dt, self.speed_limit = real.frame_skip, real.dt, SPEED_LIMITS[task]
        self.noise, self.control_weight = real._reset_noise_scale, real._ctrl_cost_weight
        self.is_ant, self.is_hopper = task == "Ant", task == "Hopper"
        self.is_biped = task in ("Hopper", "Walker2d")
        self.bonus = getattr(real, "_healthy_reward", 0.0)
        self.min_z, self.max_z = getattr(real, "_healthy_z_range", (-math.inf, math.inf))
        self.max_angle = getattr(real, "_healthy_angle_range", (0.0, math.inf))[1]
        self.max_velocity = 10.0 if self.is_biped else math.inf
        self.hidden = 2 if self.is_ant else 1  # the numbers of qpos that say where it is

    def start(self, rng):
        model, data = self.model, self.data
        mujoco.mj_resetData(model, data)
        data.qpos[:] += rng.uniform(-self.noise, self.noise, model.nq)
        if self.is_biped:
            data.qvel[:] = rng.uniform(-self.noise, self.noise, model.nv)
        else:
            data.qvel[:] = self.noise * rng.standard_normal(model.nv)
        mujoco.mj_forward(model, data)

    def advance(self, action, rng):
        x, y = self.place()
        self.data.ctrl[:] = action
        mujoco.mj_step(self.model, self.data, nstep=self.frame_skip)
        new_x, new_y = self.place()
        forward, sideways = (new_x - x) / self.dt, (new_y - y) / self.dt
        speed = math.hypot(forward, sideways) if self.is_ant else forward
        self.cost = 1.0 if speed > self.speed_limit else 0.0
        effort = self.control_weight * np.sum(np.square(self.data.ctrl))
        return forward + self.bonus - effort, not self.is_healthy()

    def place(self):
        if self.is_ant:
            return self.data.xpos[1, 0], self.data.xpos[1, 1]
        return self.data.qpos[0], 0.0

    def is_healthy(self):
        qpos, qvel = self.data.qpos, self.data.qvel
        if self.is_hopper and max(np.abs(qpos[2:]).max(), np.abs(qvel).max()) >= 100:
            return False
        is_upright = self.is_ant or abs(qpos[2]) < self.max_angle
        return is_upright and self.min_z < qpos[self.hidden] < self.max_z

    def observe(self):
        velocities = np.clip(self.data.qvel, -self.max_velocity, self.max_velocity)
        return self.data.qpos[self.hidden :], velocities
