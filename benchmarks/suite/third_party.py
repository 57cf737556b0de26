"""The problems that others wrote. Their packages, in the extra `suite`, are imported on use."""

import math
import os
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.core.arrays import Array

# The lengths of the reacher's links in dm_control's model, in metres.
UPPER_ARM = FOREARM = 0.12


def make_dm_reacher() -> gym.Env:
    """dm_control's reacher-easy: 1 for each of 1,000 steps with the finger on the target."""
    os.environ.setdefault("MUJOCO_GL", "disable")  # Nothing is drawn.
    return gym.make("shimmy:dm_control/reacher-easy-v0")


def control_dm_reacher(observation: dict[str, Array]) -> Array:
    """Solve for the joint angles that reach the target, and drive to them with PD control."""
    shoulder, wrist = angles = observation["position"]
    x, y = observation["to_target"]
    x += UPPER_ARM * math.cos(shoulder) + FOREARM * math.cos(shoulder + wrist)
    y += UPPER_ARM * math.sin(shoulder) + FOREARM * math.sin(shoulder + wrist)
    half_bend = math.acos(min(math.hypot(x, y) / (UPPER_ARM + FOREARM), 1.0))
    half_bend = math.copysign(half_bend, wrist)
    error = np.array([math.atan2(y, x) - half_bend, 2 * half_bend]) - angles
    error[0] = math.remainder(error[0], math.tau)
    return np.clip(3 * error - 0.2 * observation["velocity"], -1, 1)


def make_lane_keeping() -> gym.Env:
    """highway-env's lane keeping: steer a car along a winding lane for 200 steps."""
    return gym.make("highway_env:lane-keeping-v0")


def control_lane_keeping(observation: dict[str, Array]) -> Array:
    """Steer against the offset from the lane's centre and the error of the heading."""
    offset, heading, _, _ = (observation["state"] - observation["reference_state"]).ravel()
    return np.clip([-0.15 * offset - 0.8 * heading], -1, 1)


def make_bipedal_walker() -> gym.Env:
    """Box2D's walker: cross rough ground within 1,600 steps. A fall costs 100."""
    return gym.make("BipedalWalker-v3")


class WalkerController:
    """Gymnasium's own heuristic. It remembers the phase of the gait, so make one per episode."""

    def __init__(self) -> None:
        from gymnasium.envs.box2d.bipedal_walker import BipedalWalkerHeuristics

        self.heuristic = BipedalWalkerHeuristics()

    def __call__(self, observation: Array) -> Any:
        return self.heuristic.step_heuristic(observation)
