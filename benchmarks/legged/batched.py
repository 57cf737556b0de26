"""The task of task.py for many robots at once, on `mujoco.batch`, as rsl_rl's `VecEnv`."""

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from task import (
    COMMAND_EVERY,
    COMMAND_LIMITS,
    EPISODE_STEPS,
    HOME,
    PUSH_EVERY,
    SUBSTEPS,
    TRUNK,
    TRUNK_MASS,
    XML,
    feet_of,
)
from tensordict import TensorDict


def squared(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


class BatchedLegged:
    num_actions, max_episode_length, device, cfg = 12, EPISODE_STEPS, "cpu", None

    def __init__(self, num_envs: int, seed: int, threads: int) -> None:
        model = mujoco.MjModel.from_xml_path(XML)
        self.num_envs, self.rng, self.feet = num_envs, np.random.default_rng(seed), feet_of(model)
        self.batch = batch = Batch(model, num_envs, threads)
        self.masses, self.frictions = batch.expand("body_mass"), batch.expand("geom_friction")
        self.qpos, self.qvel, self.ctrl = batch.qpos, batch.qvel, batch.ctrl
        self.xmat, self.touch, self.forces = batch.xmat, batch.sensordata, batch.actuator_force
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.drawn = np.zeros((num_envs, 3))  # the payload, the friction and the latency
        self.command, self.last_action = np.zeros((num_envs, 3)), np.zeros((num_envs, 12))
        self._reset(np.arange(num_envs))
        self.observations = self._observe()

    def get_observations(self) -> TensorDict:
        return self.observations

    def step(self, actions: torch.Tensor) -> tuple:
        action, steps = actions.clamp(-1, 1).double().numpy(), self.episode_length_buf.numpy()
        by_latency = [self.drawn[:, 2] == latency for latency in range(SUBSTEPS)]
        for latency in range(1, SUBSTEPS):
            self.batch.step(by_latency[latency], latency)
        self.ctrl[:] = HOME + 0.5 * action
        for latency in range(SUBSTEPS):
            self.batch.step(by_latency[latency], SUBSTEPS - latency)
        steps += 1
        pushed = np.flatnonzero(steps % PUSH_EVERY == 0)
        self.qvel[pushed, :2] += self.rng.uniform(-0.5, 0.5, (len(pushed), 2))
        change, self.last_action = action - self.last_action, action
        final = self.observations = self._observe()

        miss = squared(self.command[:, :2] - self.velocity[:, :2])
        reward = np.exp(-4 * miss) + 0.5 * np.exp(-4 * (self.command[:, 2] - self.qvel[:, 5]) ** 2)
        reward -= 0.5 * self.velocity[:, 2] ** 2 + 2 * squared(self.gravity[:, :2])
        reward -= 0.01 * squared(change) + 1e-4 * squared(self.forces)
        fell = (self.gravity[:, 2] > -0.5) | (self.qpos[:, 2] < 0.15)
        timed_out = (steps >= EPISODE_STEPS) & ~fell
        self._choose_commands(np.flatnonzero(steps % COMMAND_EVERY == 0))
        if len(ended := np.flatnonzero(fell | timed_out)):
            self._reset(ended)
            self.observations = final.clone()
            self.observations[ended] = self._observe()[ended]
        extras = {"time_outs": torch.from_numpy(timed_out), "final_obs": final}
        self.velocity_errors, self.fell = np.sqrt(miss), fell
        ends = torch.from_numpy(fell | timed_out)
        return self.observations, torch.from_numpy(reward).float(), ends, extras

    def _reset(self, ids: np.ndarray) -> None:
        rng, count = self.rng, len(ids)
        self.drawn[ids, :2] = rng.uniform([-1, 0.4], [2, 1.1], (count, 2))
        self.drawn[ids, 2] = rng.integers(0, SUBSTEPS, count)
        self.masses[ids, TRUNK] = TRUNK_MASS + self.drawn[ids, 0]
        self.frictions[ids[:, None], self.feet, 0] = self.drawn[ids, 1:2]
        self.batch.set_const(ids)
        self.batch.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
        self.qpos[ids, 2], self.ctrl[ids] = 0.33, HOME
        self.qpos[ids, 7:] = HOME + rng.uniform(-0.1, 0.1, (count, 12))
        self.batch.forward(ids)
        self.episode_length_buf.numpy()[ids], self.last_action[ids] = 0, 0
        self._choose_commands(ids)

    def _choose_commands(self, ids: np.ndarray) -> None:
        self.command[ids] = self.rng.uniform(-1, 1, (len(ids), 3)) * COMMAND_LIMITS

    def _observe(self) -> TensorDict:
        rotations = self.xmat[:, TRUNK].reshape(-1, 3, 3)
        self.velocity = np.einsum("nji,nj->ni", rotations, self.qvel[:, :3])
        self.gravity = -rotations[:, 2]
        sensed = np.hstack([self.qvel[:, 3:6], self.gravity])
        sensed += self.rng.uniform(-0.05, 0.05, sensed.shape)
        joints = self.qpos[:, 7:] - HOME, self.qvel[:, 6:], self.last_action
        groups = {
            "state": np.hstack([sensed, self.command, *joints]),
            "priv": np.hstack([self.velocity, self.touch > 1, self.drawn, self.qpos[:, 2:3]]),
        }
        tensors = {name: torch.from_numpy(rows).float() for name, rows in groups.items()}
        return TensorDict(tensors, [self.num_envs])
