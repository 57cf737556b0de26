"""Two problems that pay 1 on success and nothing else. Random actions seldom succeed."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

import surefoot as sf
from surefoot.core.arrays import Array

MOVES = NORTH, EAST, SOUTH, WEST = (-1, 0), (0, 1), (1, 0), (0, -1)


class Ferry(sf.CompiledEnv):
    """Bring a boat to a buoy, in a current that differs in each episode."""

    observation_space = Box(-np.inf, np.inf, (6,))
    action_space = Box(-1.0, 1.0, (2,))  # the throttle, east and north
    max_episode_steps = 80

    top_speed = 3.0  # m/s, and a step is a second
    buoy_radius = 3.0

    to_buoy: np.ndarray = np.zeros(2)
    velocity: np.ndarray = np.zeros(2)  # through the water
    current: np.ndarray = np.zeros(2)

    def start(self, rng: np.random.Generator) -> None:
        bearing, distance = rng.uniform(0.0, math.tau), rng.uniform(20.0, 40.0)
        self.to_buoy[0] = distance * math.cos(bearing)
        self.to_buoy[1] = distance * math.sin(bearing)
        self.velocity[:] = 0.0
        self.current[:] = rng.uniform(-0.5, 0.5, 2)

    def advance(self, action: Array, rng: np.random.Generator) -> tuple[float, bool]:
        self.velocity += 0.3 * (self.top_speed * action - self.velocity)
        self.to_buoy -= self.velocity + self.current
        arrived = np.linalg.norm(self.to_buoy) < self.buoy_radius
        return (1.0 if arrived else 0.0), arrived

    def observe(self) -> tuple:
        return self.to_buoy, self.velocity, self.current


def control_ferry(observation: Array) -> Array:
    """PD control, with the current taken off."""
    to_buoy, velocity, current = observation.reshape(3, 2)
    return np.clip(0.15 * to_buoy - 0.2 * velocity - current / Ferry.top_speed, -1, 1)


class KeyAndDoor(sf.CompiledEnv):
    """Fetch the key from a random cell of a grid, and take it to the door in the last corner."""

    size = 7

    observation_space = Box(0, size - 1, (5,))
    action_space = Discrete(len(MOVES))
    max_episode_steps = 50

    row: int = 0
    column: int = 0
    key_row: int = 0
    key_column: int = 0
    has_key: bool = False

    def start(self, rng: np.random.Generator) -> None:
        self.row, self.column = rng.integers(0, self.size), rng.integers(0, self.size)
        self.key_row = rng.integers(0, self.size - 1)  # never the door's row
        self.key_column = rng.integers(0, self.size)
        self.has_key = False

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        last = self.size - 1
        self.row = min(max(self.row + MOVES[action][0], 0), last)
        self.column = min(max(self.column + MOVES[action][1], 0), last)
        if self.row == self.key_row and self.column == self.key_column:
            self.has_key = True
        opened = self.has_key and self.row == last and self.column == last
        return (1.0 if opened else 0.0), opened

    def observe(self) -> tuple:
        return self.row, self.column, self.key_row, self.key_column, self.has_key


def control_key_and_door(observation: Array) -> int:
    """Walk to the key, and then to the door."""
    row, column, goal_row, goal_column, has_key = observation
    if has_key:
        goal_row = goal_column = KeyAndDoor.size - 1
    if row != goal_row:
        return MOVES.index(SOUTH if row < goal_row else NORTH)
    return MOVES.index(EAST if column < goal_column else WEST)
