"""Small environments whose right answers are known."""

import copy
import ctypes
import os
import time

import gymnasium as gym
import numpy as np
import psutil
from gymnasium.spaces import Box, Discrete

# `make floors` runs the tests on an older Gymnasium.
TAXI = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"
CLIFF = "CliffWalking-v1" if "CliffWalking-v1" in gym.registry else "CliffWalking-v0"
HAS_TWINS = gym.__version__ >= "1.4"


class Constant(gym.Env):
    """The same observation and reward for `length` steps. It checks every action."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, length=5, terminates=False, reward=1.0, action_space=None):
        self.length, self.terminates, self.reward = length, terminates, reward
        self.action_space = Discrete(2) if action_space is None else action_space
        self.total_steps = self.closed = 0

    def observe(self):
        return np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t, self.total_steps = self.t + 1, self.total_steps + 1
        over = self.t == self.length
        flags = over and self.terminates, over and not self.terminates
        return self.observe(), self.reward, *flags, {}

    def close(self):
        self.closed += 1


class Counter(Constant):
    """Observes its step count, always in one array."""

    observation_space = Box(0, np.inf, (1,))

    def __init__(self, **options):
        super().__init__(**options)
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.t
        return self.array


class Bandit(gym.Env):
    """One step: `draw(rng)` is observed and `pay(observation, action)` is the reward."""

    def __init__(self, observation_space, action_space, draw, pay):
        self.observation_space, self.action_space = observation_space, action_space
        self.draw, self.pay = draw, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = self.draw(self.np_random)
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation, float(self.pay(self.observation, action)), True, False, {}


class ShortOrLong(Constant):
    """An episode with an even seed has 1 step, and one with an odd seed has 100."""

    def reset(self, *, seed=None, options=None):
        self.length = 100 if seed is not None and seed % 2 else 1
        return super().reset(seed=seed)


class Faulty(Constant):
    """Goes wrong at its seventh step."""

    def __init__(self, fault, length=50):
        super().__init__(length)
        self.fault = fault

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.total_steps == 7:
            match self.fault:
                case "raise":
                    raise RuntimeError("the motor burnt out")
                case "exit":
                    os._exit(3)
                case "crash":
                    ctypes.string_at(0)
                case "hang in C":  # which keeps the GIL
                    print("hanging", flush=True)
                    ctypes.PyDLL(None).sleep(1000)
                case "too large for float32":
                    observation = np.array([1e60])
                case "reward":
                    reward = np.nan
                case "huge reward":
                    reward = 1e200
                case "huge observation":
                    observation = np.array([1e200])
                case "observation":
                    observation = observation + np.inf
                case "four values":
                    return observation, reward, False, {}
        return observation, reward, *rest


class Sampled(Constant):
    """Observes random elements of any space, and checks every action."""

    def __init__(self, observation_space, action_space):
        super().__init__(action_space=action_space)
        self.observation_space = copy.deepcopy(observation_space)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return super().reset(seed=seed)

    def observe(self):
        return self.observation_space.sample()


class Cue(gym.Env):
    """One of three cues shows at the first step, and `delay` steps later is the right action.

    Until then the only action allowed is to wait, and at the end one wrong choice is forbidden.
    """

    observation_space, action_space = Box(0, 1, (4,)), Discrete(4)

    def __init__(self, delay=20):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, (self.cue, self.other, _) = 0, self.np_random.permutation(3)
        return np.eye(4, dtype=np.float32)[self.cue], {}

    def action_masks(self):
        return np.isin(range(4), [self.cue, self.other] if self.t == self.delay else [3])

    def step(self, action):
        assert self.action_masks()[action]
        over, self.t = self.t == self.delay, self.t + 1
        observation = np.array([0, 0, 0, self.t == self.delay], np.float32)
        return observation, float(action == self.cue), over, False, {}


class Catch(gym.Env):
    """A ball falls for 7 steps, and the paddle must be under it. Only pixels show them."""

    observation_space = Box(0, 255, (16, 16, 1), np.uint8)
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(8, size=2)
        return self.observe(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action, 0), 7)
        landed = self.row == 7
        return self.observe(), float(landed and self.ball == self.paddle), landed, False, {}

    def observe(self):
        cells = np.zeros((8, 8, 1), np.uint8)
        cells[self.row, self.ball], cells[7, self.paddle] = 255, 128
        return cells.repeat(2, axis=0).repeat(2, axis=1)


class Seeded(gym.Env):
    """Random observations of a space, random rewards and random ends, all from its seed."""

    action_space = Discrete(2)

    def __init__(self, space):
        self.observation_space, self.level = copy.deepcopy(space), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, ends = self.np_random.normal(3 * action, 40), self.np_random.random(2) < 0.1
        return self.observation_space.sample(), reward, *map(bool, ends), {}


def recording(folder, seconds_to_close, fails_at=None):
    """A factory. In a worker, `close` takes a while, and leaves a file if it finishes."""
    trainer = psutil.Process().pid

    class Recording(Constant):
        def step(self, action):
            if fails_at and self.total_steps == fails_at:
                (folder / "failed").touch(exist_ok=False)  # This raises in the second worker.
            if (folder / "failed").exists():
                time.sleep(0.05)
            return super().step(action)

        def close(self):
            if (worker := psutil.Process().pid) != trainer:
                time.sleep(seconds_to_close)
                (folder / f"{worker}-{id(self)}.closed").touch()

    return Recording


class Terms(Constant):
    """Its info has nested numbers, some that only certain steps have, and what is no number."""

    def __init__(self, length=7, extras=0):
        super().__init__(length)
        self.extras = extras

    def set_extras(self, extras):
        self.extras = extras

    def step(self, action):
        *result, _ = super().step(action)
        terms = {"speed": self.t, "legs": {"left": -self.t}, "pose": np.zeros(3)}
        info = {"terms": terms, "r_gait": "trot", "unasked": 1.0}
        info |= {f"r_extra_{i}": self.t + i for i in range(self.extras)}
        if self.t % 2:
            info["r_odd"] = self.t
        if self.t == self.length:
            info["r_end"] = 9.0
        return *result, info


class Throttles(gym.Env):
    """For 10 steps, each of two throttles pays its setting, and has a cost of its square.

    So within a limit d on a cost, that throttle earns at most √(10 d). `unit` scales the heat, and
    `chance` is the standard deviation of a factor on the wear, which is drawn for each episode.
    """

    observation_space, action_space = Box(0, 10, (1,)), Box(0, 1, (2,))

    def __init__(self, unit=1.0, chance=0.0, pay=1.0):
        self.unit, self.chance, self.pay = unit, chance, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.factor = 0, 1 + self.chance * self.np_random.standard_normal()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        first, second = action.tolist()
        info = {"heat": self.unit * first**2, "wear": self.factor * second**2}
        observation = np.full(1, self.t, np.float32)
        return observation, self.pay * (first + second), self.t == 10, False, info


class Regulator(gym.Env):
    """s' = A s + B a, at a cost of s² + R a². The reward is `shift` - `scale` times that cost."""

    A, B, R = 0.9, 0.5, 0.5
    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-2, 2, (1,))

    def __init__(self, scale=1.0, shift=0.0):
        self.scale, self.shift = scale, shift

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.s = 0, self.np_random.uniform(-1, 1)
        return np.float32([self.s]), {}

    def step(self, action):
        a = float(action[0])
        reward = self.shift - self.scale * (self.s**2 + self.R * a**2)
        self.t, self.s = self.t + 1, self.A * self.s + self.B * a
        return np.float32([self.s]), reward, False, self.t == 5, {}

    def set_scale(self, scale):
        self.scale = scale

    def get_scale(self):
        return self.scale
