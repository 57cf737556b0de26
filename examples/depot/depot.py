"""A depot that charges 4 to 12 vans overnight. Each hour's price is known as it starts."""

from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

import surefoot as sf

BAYS, HOURS = 12, 16
CHARGER = 11.0  # kW
PEAK_PRICE = 0.25  # for each kW of the night's highest load


class Depot(sf.CompiledEnv):
    """The reward is minus the bill. `unmet` is the energy that vans lacked as they left."""

    observation_space = Dict(
        vans=Box(0, np.inf, (BAYS, 2)),  # the kWh that each needs, and its hours until it is due
        plugged_in=MultiBinary(BAYS),
        # The hour, its price, the mean price so far, the highest load so far, and the fleet's size.
        site=Box(0, np.inf, (5,)),
    )
    action_space = Box(0, 1, (BAYS,))  # each charger's share of its full power
    max_episode_steps = HOURS

    fleet: int = 0
    price: np.ndarray = np.zeros(HOURS)
    hour: int = 0
    peak: float = 0.0
    unmet: float = 0.0
    need: np.ndarray = np.zeros(BAYS)
    arrives: np.ndarray = np.zeros(BAYS, np.int64)
    is_due: np.ndarray = np.zeros(BAYS, np.int64)
    leaves: np.ndarray = np.zeros(BAYS, np.int64)

    def __init__(self, days="train.csv"):
        super().__init__()
        lines = Path(days).read_text().splitlines()
        self.days = np.loadtxt(lines, delimiter=",", skiprows=1, usecols=range(1, 2 + HOURS))

    def start(self, rng):
        day = self.days[rng.integers(len(self.days))]
        if not self.in_scenario("fleet"):
            self.fleet = int(day[0])
        if not self.in_scenario("price"):
            self.price[:] = day[1:]
        self.hour, self.peak = 0, 0.0
        for bay in range(BAYS):
            self.need[bay] = rng.uniform(10.0, 45.0)
            self.arrives[bay] = rng.integers(0, 6) if bay < self.fleet else HOURS
            self.is_due[bay] = rng.integers(11, HOURS + 1)
            self.leaves[bay] = self.is_due[bay] - rng.binomial(2, 0.1)  # Some leave early.

    def advance(self, action, rng):
        plugged_in = self.plugged_in()
        charged = np.minimum(CHARGER * action, self.need) * plugged_in
        self.need -= charged
        load = charged.sum()
        bill = self.price[self.hour] * load + PEAK_PRICE * max(load - self.peak, 0.0)
        self.hour, self.peak = self.hour + 1, max(self.peak, load)
        self.unmet = (self.need * (plugged_in & (self.leaves == self.hour))).sum()
        return -bill, self.hour == HOURS

    def plugged_in(self):
        return (self.arrives <= self.hour) & (self.hour < self.leaves)

    def observe(self):
        hour, vans = min(self.hour, HOURS - 1), np.zeros((BAYS, 2))
        vans[:, 0], vans[:, 1] = self.need, np.maximum(self.is_due - hour, 0)
        site = hour, self.price[hour], self.price[: hour + 1].mean(), self.peak, self.fleet
        return {"vans": vans, "plugged_in": self.plugged_in(), "site": site}
