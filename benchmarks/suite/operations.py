"""Three problems of running a business, with rewards in money and much chance in them."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import surefoot as sf
from surefoot.core.arrays import Array

LEAD_TIME, QUEUE_SLOTS = 4, 6


class Inventory(sf.CompiledEnv):
    """Order stock each day, for delivery four days later. Demand that is not met is lost."""

    observation_space = Box(0, np.inf, (1 + LEAD_TIME,))
    action_space = Discrete(7)  # how many cases to order
    max_episode_steps = 90

    case, mean_demand, capacity = 10, 20.0, 200  # Units beyond the capacity are thrown away.
    price, unit_cost, delivery_fee, holding_cost = 25.0, 15.0, 60.0, 0.8

    stock: int = 0
    on_order: np.ndarray = np.zeros(LEAD_TIME, np.int64)  # by the days until delivery

    def start(self, rng: np.random.Generator) -> None:
        self.stock = rng.integers(40, 120)
        self.on_order[:] = 0

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        ordered = self.case * action
        self.stock = min(self.stock + self.on_order[0], self.capacity)
        self.on_order[:-1] = self.on_order[1:].copy()
        self.on_order[-1] = ordered
        demand = rng.poisson(rng.gamma(8.0, self.mean_demand / 8.0))
        sold = min(self.stock, demand)
        self.stock -= sold
        purchase = self.unit_cost * ordered + (self.delivery_fee if ordered > 0 else 0.0)
        return self.price * sold - purchase - self.holding_cost * self.stock, False

    def observe(self) -> tuple:
        return self.stock, self.on_order


def control_inventory(observation: Array) -> int:
    """Order five cases whenever the stock and the open orders come to less than 100 units."""
    return 5 if observation.sum() < 100 else 0


class Scheduling(sf.CompiledEnv):
    """Choose which waiting job a machine does next. Each job has a cost for every hour it waits.

    The shift ends itself after 20 jobs, with no time limit. The whole bill comes at that step.
    """

    observation_space = Box(0, np.inf, (2 * QUEUE_SLOTS + 2,))
    action_space = Discrete(QUEUE_SLOTS)

    jobs_in_shift, arrivals_per_hour = 20, 0.2

    hours: np.ndarray = np.zeros(QUEUE_SLOTS)  # that each job takes, and 0 in an empty slot
    hourly_costs: np.ndarray = np.zeros(QUEUE_SLOTS)
    jobs_to_come: int = 0
    bill: float = 0.0

    def start(self, rng: np.random.Generator) -> None:
        self.hours[:] = 0.0
        self.hourly_costs[:] = 0.0
        self.jobs_to_come, self.bill = self.jobs_in_shift, 0.0
        self.admit(len(self.hours), rng)

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        hours = self.hours[action]
        self.hours[action] = self.hourly_costs[action] = 0.0
        self.bill += hours * self.hourly_costs.sum()
        arrivals = rng.poisson(self.arrivals_per_hour * hours)
        # An idle machine waits for the next job.
        self.admit(arrivals if self.hours.any() else max(arrivals, 1), rng)
        finished = not self.hours.any()
        return (-self.bill if finished else 0.0), finished

    def admit(self, arrivals: int, rng: np.random.Generator) -> None:
        """Put new jobs into the empty slots. Those that find none come back later."""
        for slot in range(len(self.hours)):
            if self.hours[slot] == 0 and arrivals > 0 and self.jobs_to_come > 0:
                self.hours[slot] = rng.uniform(0.5, 8.0)
                self.hourly_costs[slot] = rng.uniform(1.0, 10.0)
                arrivals -= 1
                self.jobs_to_come -= 1

    def action_masks(self) -> Array:
        return self.hours > 0

    def observe(self) -> tuple:
        return self.hours, self.hourly_costs, self.jobs_to_come, self.bill


def control_scheduling(observation: Array) -> int:
    """Smith's rule: the job with the highest cost per hour of work."""
    hours, hourly_costs = observation[: 2 * QUEUE_SLOTS].reshape(2, QUEUE_SLOTS)
    waiting = np.flatnonzero(hours)
    return waiting[np.argmax(hourly_costs[waiting] / hours[waiting])]


class SchedulingRows(Scheduling):
    """The same shift with a row for each slot, and with any number of slots and jobs."""

    def __init__(self, slots: int = QUEUE_SLOTS, jobs: int = Scheduling.jobs_in_shift) -> None:
        super().__init__()
        self.jobs_in_shift = jobs
        self.hours, self.hourly_costs = np.zeros(slots), np.zeros(slots)
        self.action_space = Discrete(slots)
        rows, shift = Box(0, np.inf, (slots, 2)), Box(0, np.inf, (2,))
        self.observation_space = Dict(jobs=rows, waiting=MultiBinary(slots), shift=shift)

    def observe(self) -> dict:
        return {
            "jobs": np.stack((self.hours, self.hourly_costs), axis=1),
            "waiting": self.hours > 0,
            "shift": (self.jobs_to_come, self.bill),
        }


def control_scheduling_rows(observation: dict[str, Array]) -> int:
    """Smith's rule again."""
    waiting = np.flatnonzero(observation["waiting"])
    hours, hourly_costs = observation["jobs"][waiting].T
    return waiting[np.argmax(hourly_costs / hours)]


class Battery(sf.CompiledEnv):
    """Buy and sell power for a week, hour by hour, at a price that reverts to its mean."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(-1.0, 1.0, (1,))  # the share of full power, and positive to charge
    max_episode_steps = 168

    capacity, power, efficiency = 4.0, 1.0, 0.95  # MWh, MW, and the share kept each way
    mean_price, reversion, volatility, wear_cost = 60.0, 0.15, 12.0, 2.0  # Money is per MWh.

    price: float = 0.0
    charge: float = 0.0

    def start(self, rng: np.random.Generator) -> None:
        self.price, self.charge = rng.normal(self.mean_price, 20.0), 0.0

    def advance(self, action: Array, rng: np.random.Generator) -> tuple[float, bool]:
        stored = min(max(self.power * action[0], -self.charge), self.capacity - self.charge)
        self.charge += stored
        bought = stored / self.efficiency if stored > 0 else stored * self.efficiency
        profit = -self.price * bought - self.wear_cost * abs(stored)
        self.price += self.reversion * (self.mean_price - self.price)
        self.price += rng.normal(0.0, self.volatility)
        return profit, False

    def observe(self) -> tuple:
        return self.price, self.charge


def control_battery(observation: Array) -> Array:
    """Buy at full power when the price is well below its mean, and sell when it is well above."""
    excess = observation[0] - Battery.mean_price
    return np.array([-np.sign(excess) if abs(excess) > 10 else 0.0])
