"""The compiled environments of the tests. Compiling is slow, so constants switch what they do."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import surefoot as sf
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.envs.compiled.selection import source_of

NO_FAULT, NAN_OBSERVATION, NAN_REWARD, BAD_INDEX, ENDLESS_LOOP, EMPTY_MASK = range(6)
BAD_FLAG, SHORT_PART, HUGE_INTEGER = range(6, 9)
FAULT_AT = 100  # after the trial at the start of a run


def copies_of(*envs):
    return EnvCopies(list(map(source_of, envs)))


class Cart(sf.CompiledEnv):
    """Box actions, noise, an array in the state and a table. Episodes end in both ways."""

    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Box(-2, 2, (2,))
    max_episode_steps = 12

    winds = np.linspace(-0.2, 0.2, 7)
    edge, fault = 1.5, NO_FAULT

    x: float = 0.0
    speeds: np.ndarray = np.zeros(2)
    lifetime: int = 0  # steps, over all episodes

    def start(self, rng):
        self.x = rng.uniform(-1.0, 1.0)
        self.speeds[:] = 0.0

    def advance(self, action, rng):
        self.lifetime += 1
        day = len(self.winds) if self.has(BAD_INDEX) else self.lifetime % len(self.winds)
        for i in range(2):
            self.speeds[i] += 0.3 * action[i] + self.winds[day]
        self.x += 0.2 * (self.speeds[0] + self.speeds[1]) + 0.05 * rng.standard_normal()
        while self.has(ENDLESS_LOOP):
            self.x = rng.random()
        return np.nan if self.has(NAN_REWARD) else -self.x * self.x, abs(self.x) > self.edge

    def observe(self):
        return np.nan if self.has(NAN_OBSERVATION) else self.x, self.speeds, self.lifetime % 2

    def has(self, fault):
        return self.fault == fault and self.lifetime == FAULT_AT


class Ring(sf.CompiledEnv):
    """Discrete observations and actions that do not start at 0, and masks."""

    observation_space, action_space = Discrete(5, start=2), Discrete(3, start=-1)
    max_episode_steps = 9
    fault = NO_FAULT

    place: int = 0
    lifetime: int = 0

    def start(self, rng):
        self.place = int(5 * rng.random())

    def advance(self, action, rng):
        self.lifetime += 1
        self.place = (self.place + action) % 5
        return action + rng.random(), rng.random() < 0.1

    def observe(self):
        return self.place + 2

    def action_masks(self):
        works = not (self.fault == EMPTY_MASK and self.lifetime == FAULT_AT)
        return works and self.place != 0, works and self.place != 1, works and self.place != 4


class Echo(sf.CompiledEnv):
    """Observes its latest action, from any space of two numbers."""

    observation_space = Box(-9, 9, (2, 1))
    max_episode_steps = 7
    pay = 1.0

    latest: np.ndarray = np.zeros(2)

    def __init__(self, action_space, **values):
        super().__init__(**values)
        self.action_space = action_space

    def start(self, rng):
        self.latest[:] = 0.0

    def advance(self, action, rng):
        self.latest[0], self.latest[1] = action[0], action[1]
        return self.pay, False

    def observe(self):
        return self.latest


class Course(sf.CompiledEnv):
    """Odd episodes succeed. Each lasts `length` steps, burns 1, 2, 3... and pays `level` a step."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)
    max_episode_steps = 50

    length = 7
    level = 1
    bonus: float = 0.0
    t: int = 0
    episodes: int = 0
    fuel: float = 0.0
    noise: float = 0.0
    is_success: bool = False

    def start(self, rng):
        self.t, self.episodes, self.is_success = 0, self.episodes + 1, False
        self.noise = rng.uniform(0.0, 1.0)

    def advance(self, action, rng):
        self.t += 1
        self.fuel = float(self.t)
        self.is_success = self.episodes % 2 == 1
        return self.level + self.bonus, self.t >= self.length

    def observe(self):
        return self.t, self.noise

    def set_level(self, level, bonus=0.0):
        self.level, self.bonus = level, bonus
        return self.episodes

    def set_limit(self, steps):
        self.max_episode_steps = steps


def unbounded(*shape, dtype=np.float32):
    return Box(-np.inf, np.inf, shape, dtype)


class Rover(sf.CompiledEnv):
    """Nested spaces whose keys are not sorted, with the mask in the observation."""

    observation_space = Dict(
        [
            ("sensed", unbounded(3)),
            ("hidden", Tuple([Discrete(3, start=1), Dict(wind=unbounded(2, 1, dtype=np.float64))])),
            ("action_mask", MultiBinary(5)),
        ]
    )
    action_space = Dict(
        [("push", Box(-2, 2, (2,))), ("gear", Discrete(3, start=-1)), ("horn", MultiBinary(1))]
    )
    max_episode_steps = 11
    edge, fault = 1.5, NO_FAULT

    x: float = 0.0
    gear: int = 0
    speeds: np.ndarray = np.zeros(2)
    wind: np.ndarray = np.zeros(2)
    lifetime: int = 0

    def start(self, rng):
        self.x, self.gear = rng.uniform(-1.0, 1.0), 0
        self.speeds[:] = 0.0
        self.wind[:] = rng.uniform(-0.1, 0.1, 2)

    def advance(self, action, rng):
        assert action["gear"] != self.gear
        self.lifetime += 1
        self.gear = action["gear"]
        self.speeds += 0.3 * action["push"] + self.wind
        self.x += 0.2 * self.speeds[0] + 0.1 * self.gear + 0.05 * rng.standard_normal()
        return action["horn"][0] - self.x * self.x, abs(self.x) > self.edge

    def observe(self):
        gears = self.gear != -1, self.gear != 0, self.gear != 1
        horn = 1, 2 if self.has(BAD_FLAG) else 300 if self.has(HUGE_INTEGER) else 1
        speeds = self.speeds[: 1 if self.has(SHORT_PART) else 2]
        return {
            "action_mask": (gears, horn),
            "sensed": (np.nan if self.has(NAN_OBSERVATION) else self.x, speeds),
            "hidden": (self.gear + 2, {"wind": self.wind}),
        }

    def has(self, fault):
        return self.fault == fault and self.lifetime == FAULT_AT

    def move_to(self, x):
        self.x = x
