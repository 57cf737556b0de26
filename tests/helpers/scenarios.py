"""Environments that take scenarios."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import surefoot as sf


class Shop(gym.Env):
    """Three steps. Action 1 sells at the scenario's price, and wastes some on an unlucky day."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def __init__(self, fee=0.0):
        self.fee = fee

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.price, self.luck = (options or {}).get("price", 1.0), self.np_random.random()
        self.step_count = 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.price, self.step_count], np.float32)

    def step(self, action):
        self.step_count += 1
        info = {"waste": 1.0} if action and self.luck < 0.5 else {}
        reward = self.luck + action * (self.price - self.fee)
        return self.observe(), reward, self.step_count == 3, False, info


class Tank(sf.CompiledEnv):
    """It draws what a scenario does not give, unless it is `careless`. `wear` carries over."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))
    max_episode_steps = 3
    careless = False

    price: np.ndarray = np.zeros(3)
    level: float = 0.0
    bonus: float = 0.0
    hour: int = 0
    wear: int = 0

    def start(self, rng):
        if self.careless or not self.in_scenario("price"):
            for hour in range(3):
                self.price[hour] = rng.random()
        if not self.in_scenario("level"):
            self.level = rng.random()
        self.hour = 0

    def advance(self, action, rng):
        self.level += 0.1 * action[0] * rng.random()
        reward = self.price[self.hour] + self.level + self.bonus - self.wear
        self.hour, self.wear = self.hour + 1, self.wear + 1
        return reward, False

    def observe(self):
        return self.level, self.price[self.hour % 3]

    def set_bonus(self, bonus):
        self.bonus = bonus
