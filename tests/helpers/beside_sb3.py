"""For tests that compare the adapter with Stable-Baselines3."""

import importlib
import io
from functools import partial

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks, env_util

from surefoot.sb3 import PPO
from surefoot.sb3.common.env_util import make_vec_env

SMALL = {"n_steps": 12, "batch_size": 24, "n_epochs": 2, "learning_rate": 1e-2, "seed": 1}
PENDULUM = partial(gym.make, "Pendulum-v1", max_episode_steps=5)


class Events(callbacks.BaseCallback):
    def __init__(self, step=None, end=None):
        super().__init__()
        self.step, self.end, self.actions = step, end, []

    def _on_step(self):
        self.actions.append(self.locals["actions"])
        if self.step:
            self.step(self)
        return True

    def _on_rollout_end(self):
        if self.end:
            self.end(self)


def train_both(env, steps=24, classes=(PPO, sb3.PPO), policy="MlpPolicy", settings=(), **events):
    """Our model and SB3's, after the same callback, from the same weights and actions."""
    settings = SMALL | dict(settings)
    model = classes[0](policy, make_vec_env(env, 2), **settings)
    theirs = classes[1](policy, env_util.make_vec_env(env, 2), **settings)
    model.policy.load_state_dict(theirs.policy.state_dict())
    model.learn(steps, callback := Events(**events))
    forward = theirs.policy.forward

    def replay(observation, *memory, **masks):
        taken = torch.tensor(callback.actions.pop(0))
        scores = theirs.policy.evaluate_actions(observation, taken, *memory, **masks)[:2]
        return taken, *scores, *forward(observation, *memory, **masks)[3:]

    theirs.policy.forward = replay
    return model, theirs.learn(steps, Events(**events))


def weights(model):
    return torch.cat([tensor.flatten() for tensor in model.policy.state_dict().values()]).numpy()


def named(library, path):
    module, _, name = f"{library}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def saved(model):
    model.save(file := io.BytesIO())
    return file
