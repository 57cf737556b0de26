"""Start a short run, watch it or stop it, and look into its policy."""

from dataclasses import asdict, replace

import numpy as np

import surefoot as sf
from surefoot.config.run import resolve

# An update of it takes a tenth of the default network's time. It is for a long run whose subject
# is not the default recipe.
NARROW = sf.MLP(actor_layers=(16, 16), critic_layers=(16, 16))


def train(env, algorithm=None, **settings):
    """`sf.train`, quiet, in this process and without evaluation unless a test says otherwise."""
    defaults = {"workers": 1, "eval_every": 0, "deterministic": True, "verbose": False}
    return sf.train(env, algorithm, **defaults | settings)


def completed(algorithm, preset="paper"):
    """The algorithm with a preset's values for what it was not given, as `_update` needs it."""
    return resolve({"preset": preset}, algorithm, sf.MLP()).algorithm


def weights(policy):
    return policy._state.parameters


def assert_close_rollouts(rollouts, expected):
    """Two runs' buffers, which may differ by rounding."""
    for buffers in zip(rollouts, expected, strict=True):
        ours, theirs = map(asdict, buffers)
        for arrays in (ours, theirs):
            arrays |= {f"info {key}": values for key, values in arrays.pop("infos").items()}
        assert ours.keys() == theirs.keys()
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], 1e-4, 1e-4, err_msg=name)


class Interrupt(sf.Hook):
    def __init__(self, at):
        self.at = at

    def on_update(self, event):
        if event.steps >= self.at:
            raise KeyboardInterrupt


class Recorder(sf.Hook):
    def __init__(self):
        self.events = []

    def on_start(self, event):
        self.events.append(event)

    on_rollout = on_update = on_evaluation = on_end = on_start

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def rollouts(self):
        return [event.rollout for event in self.of(sf.RolloutEvent)]

    def metric(self, name):
        return np.array([event.metrics[name] for event in self.of(sf.UpdateEvent)])


def shaken(policy, size=0.3):
    """An untrained policy hardly depends on what it has seen. This one does."""
    state = policy._state
    named = state.architecture.split(parameters := state.parameters.copy())
    for name in named.keys() - {"log_std"}:
        named[name] += np.random.default_rng(len(name)).normal(0, size, named[name].shape)
    return sf.Policy(replace(state, parameters=parameters))


def pathwise(**settings):
    """Few gradient steps, for a run whose subject is not how well it learns."""
    return sf.Pathwise(**{"n_steps": 16, "replay_ratio": 4, "batch_size": 64} | settings)
