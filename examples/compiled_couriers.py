"""Three couriers act at once to collect five parcels, which is quickest if they share them out.

surefoot train examples/compiled_couriers.py:Couriers
"""

import numpy as np
from gymnasium.spaces import Box

import surefoot as sf

COURIERS, PARCELS = 3, 5


class Couriers(sf.CompiledEnv):
    """Each sees the way to the waiting parcels, nearest first, and to the other couriers."""

    agents = tuple(f"courier_{i}" for i in range(COURIERS))
    observation_space = Box(-2, 2, (COURIERS, 3 * PARCELS + 2 * (COURIERS - 1)))
    action_space = Box(-1, 1, (COURIERS, 2))
    max_episode_steps = 40

    speed = 0.1
    reach = 0.15

    places: np.ndarray = np.zeros((COURIERS, 2))
    parcels: np.ndarray = np.zeros((PARCELS, 2))
    waiting: np.ndarray = np.ones(PARCELS)
    is_success: bool = False

    def start(self, rng):
        self.places[:] = rng.uniform(-1.0, 1.0, (COURIERS, 2))
        self.parcels[:] = rng.uniform(-1.0, 1.0, (PARCELS, 2))
        self.waiting[:] = 1
        self.is_success = False

    def advance(self, action, rng):
        """The team pays for each waiting parcel, by its distance from the nearest courier."""
        self.places[:] = np.clip(self.places + self.speed * action, -1.0, 1.0)
        cost = 0.0
        for parcel in range(PARCELS):
            ways = self.parcels[parcel] - self.places
            nearest = np.hypot(ways[:, 0], ways[:, 1]).min()
            if nearest < self.reach:
                self.waiting[parcel] = 0
            cost += 0.1 * self.waiting[parcel] * (0.5 + nearest)
        self.is_success = self.waiting.sum() == 0
        return -cost, self.is_success

    def observe(self):
        rows = np.zeros((COURIERS, 3 * PARCELS + 2 * (COURIERS - 1)))
        for courier in range(COURIERS):
            row, place = rows[courier], self.places[courier]
            ways = self.parcels[np.flatnonzero(self.waiting)] - place
            for i, parcel in enumerate(np.argsort(np.hypot(ways[:, 0], ways[:, 1]), kind="stable")):
                row[3 * i : 3 * i + 2] = ways[parcel]
                row[3 * i + 2] = 1
            for other in range(COURIERS - 1):
                first = 3 * PARCELS + 2 * other
                row[first : first + 2] = self.places[(courier + other + 1) % COURIERS] - place
        return rows


if __name__ == "__main__":
    sf.train(Couriers, steps=500_000)
