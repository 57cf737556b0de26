"""Train on an environment of your own: a car with a gear and a pedal must stop at a mark."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import surefoot as sf

REVERSE, NEUTRAL, FORWARD = -1, 0, 1


class Parking(gym.Env):
    observation_space = spaces.Dict(
        distance=spaces.Box(-np.inf, np.inf, (), np.float64), gear=spaces.Discrete(3, start=REVERSE)
    )
    action_space = spaces.Dict(gear=spaces.Discrete(3, start=REVERSE), pedal=spaces.Box(0, 1, ()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.distance, self.gear = self.np_random.uniform(-1, 1), NEUTRAL
        return self.observe(), {}

    def step(self, action):
        self.gear = action["gear"]
        self.distance -= 0.2 * self.gear * float(action["pedal"])
        return self.observe(), -abs(self.distance), False, False, {}

    def observe(self):
        return {"distance": np.array(self.distance), "gear": self.gear}

    def action_masks(self):
        """The way between reverse and forward leads through neutral."""
        return [self.gear != FORWARD, True, self.gear != REVERSE]


gym.register("Parking-v0", Parking, max_episode_steps=30)

run = sf.train("Parking-v0", steps=40_000, out="runs/parking", overwrite=True)
policy = sf.load("runs/parking")

car = Parking()
observation, _ = car.reset(seed=0)
print(observation, "->", policy.predict(observation, action_masks=car.action_masks()))
score = sf.evaluate(policy, episodes=20, seed=100)
print(f"Return: {score.mean:.2f} ± {score.std:.2f}")
