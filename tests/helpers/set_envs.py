"""Environments whose observations hold a set of rows."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence

import surefoot as sf

ACTIONS = {
    "pick": Discrete,
    "pick or wait": lambda n: Discrete(n + 1, start=1),
    "box": lambda n: Box(-3, 7, (n, 2)),
    "bits": MultiBinary,
    "choices": lambda n: MultiDiscrete([3] * n),
    "pooled": lambda n: Box(-1, 1, (2,)),
}


def small(**settings):
    layers = {"row_layers": (8,), "actor_layers": (8,), "critic_layers": (8,)}
    return sf.Entities(
        **{"rows": "items", "present": "there", "act_on_rows": True} | layers | settings
    )


class Shelf(gym.Env):
    """Random items, of which the absent ones hold `filling`. It refuses to act on one of those."""

    def __init__(self, kind="pick", rows=4, filling=np.nan, mask=False):
        self.kind, self.rows, self.filling, self.action_space = (
            kind,
            rows,
            filling,
            ACTIONS[kind](rows),
        )
        entries = {
            "clock": Box(0, 9, (1,)),
            "items": Box(0, 99, (rows, 2)),
            "there": MultiBinary(rows),
        }
        if mask:
            entries["action_mask"] = MultiBinary(int(self.action_space.n))
        self.observation_space = Dict(entries | {"weather": Discrete(2)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(np.mean(action))
        if self.kind.startswith("pick"):
            row = action - self.action_space.start
            assert row == self.rows or self.there[row] or not self.there.any()
            reward = self.items[row, 0] if row < self.rows and self.there[row] else 0.0
        elif self.kind != "pooled":
            assert not action[~self.there].any()
        self.steps += 1
        return self.observe(), reward, False, self.steps == 6, {"wear": abs(reward)}

    def observe(self):
        rng = self.np_random
        self.there = rng.random(self.rows) < 0.6
        self.items = (rng.random((self.rows, 2)) + np.array([0, 50])).astype(np.float32)
        self.items[~self.there] = self.filling
        seen = {
            "items": self.items,
            "there": self.there.astype(np.int8),
            "weather": rng.integers(2),
        }
        if "action_mask" in self.observation_space.spaces:  # Waiting is always allowed.
            seen["action_mask"] = np.append(self.items[:, 1] < 50.7, True).astype(np.int8)
        return seen | {"clock": np.float32([self.steps])}


class AsSequence(gym.ObservationWrapper):
    """A `Shelf` whose present items come first, as a Sequence: by itself, or in a Dict."""

    def __init__(self, kind="pick or wait", rows=4, stack=True, in_dict=True):
        super().__init__(Shelf(kind, rows))
        self.stack, self.in_dict = stack, in_dict
        items = Sequence(Box(0, 99, (2,)), stack=stack)
        self.observation_space = Dict(items=items, clock=Box(0, 9, (1,))) if in_dict else items

    def observation(self, seen):
        order = np.argsort(~self.env.there, kind="stable")
        self.env.items, self.env.there = self.env.items[order], self.env.there[order]
        items = self.env.items[self.env.there]
        items = items if self.stack else tuple(items)
        return {"items": items, "clock": seen["clock"]} if self.in_dict else items


class Yard(sf.CompiledEnv):
    """A Box for each row, and NaN in absent rows. It pays for following each row's feature."""

    max_episode_steps = 7

    items: np.ndarray = np.zeros((5, 1))
    there: np.ndarray = np.zeros(5, bool)
    wear: float = 0.0

    observation_space = Dict(items=Box(-1, 1, (5, 1)), there=MultiBinary(5), wear=Box(0, 9, (1,)))
    action_space = Box(-2, 3, (5,))

    def start(self, rng):
        for row in range(5):
            self.there[row] = rng.random() < 0.5
            self.items[row, 0] = rng.uniform(-1, 1) if self.there[row] else np.nan

    def advance(self, action, rng):
        reward, self.wear = 0.0, 0.0
        for row in range(5):
            if self.there[row]:
                reward -= abs(action[row] - self.items[row, 0])
                self.wear += 0.1 * abs(action[row])
            elif action[row] != 0:
                raise ValueError("An absent row was acted on.")
        self.start(rng)
        return reward, False

    def observe(self):
        return {"items": self.items, "there": self.there, "wear": self.wear}
