"""An inventory: order stock each day, at prices from a table, for delivery three days later."""

import numpy as np
from gymnasium.spaces import Box, Discrete

import surefoot as sf

DAYS, LEAD_TIME, CASE = 60, 3, 4


class Inventory(sf.CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (2 + LEAD_TIME,))
    action_space = Discrete(5)  # how many cases to order
    max_episode_steps = DAYS

    # An array without an annotation is a read-only table, which all copies share. This one is made
    # up. env_kwargs={"costs": np.loadtxt("costs.txt")} gives a real one, of any length.
    costs = 1.0 + 0.4 * np.sin(np.arange(1000) / 3.0)
    price, holding_cost, mean_demand = 2.0, 0.03, 6.0

    day: int = 0
    stock: int = 0
    on_order: np.ndarray = np.zeros(LEAD_TIME, np.int64)  # by the days until delivery

    def start(self, rng):
        self.day = rng.integers(0, len(self.costs) - DAYS)
        self.stock = 20
        self.on_order[:] = 0

    def advance(self, action, rng):
        self.stock += self.on_order[0]
        self.on_order[:] = np.roll(self.on_order, -1)
        self.on_order[-1] = CASE * action
        sold = min(self.stock, rng.poisson(self.mean_demand))
        self.stock -= sold
        spent = self.costs[self.day] * CASE * action + self.holding_cost * self.stock
        self.day += 1
        return self.price * sold - spent, False

    def observe(self):
        return self.costs[self.day], self.stock, self.on_order


if __name__ == "__main__":
    run = sf.train(Inventory, steps=60_000)
    print(f"Mean profit over {DAYS} days: {sf.evaluate(run.best, Inventory, episodes=50).mean:.0f}")
