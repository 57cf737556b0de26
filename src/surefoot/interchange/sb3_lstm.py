"""How the LSTMs of sb3-contrib's RecurrentPPO correspond to our recurrent cells."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from surefoot.core.arrays import Array

# Our names within the actor or the critic, and those of `torch.nn.LSTM`. Their gates agree.
LSTM_PARAMETERS = {
    "cell.input.weight": "weight_ih_l0",
    "cell.hidden.weight": "weight_hh_l0",
    "cell.input.bias": "bias_ih_l0",
    "cell.hidden.bias": "bias_hh_l0",
}
# The keys of `policy_kwargs` that are supported only at their defaults.
LSTM_DEFAULTS = {
    "n_lstm_layers": 1,
    "shared_lstm": False,
    "enable_critic_lstm": True,
    "lstm_kwargs": None,
}
_MAX_SEQUENCE_LENGTH = 10**6


def unsupported_option(options: Mapping[str, Any]) -> str | None:
    """The first of `LSTM_DEFAULTS` that has another value in these `policy_kwargs`."""
    for name, default in LSTM_DEFAULTS.items():
        value = options.get(name, default)
        if (value or None) != (default or None):  # so an empty `lstm_kwargs` is the default too
            return name
    return None


def sequence_length(n_steps: int, batch_size: int | None) -> int:
    """The most steps that a gradient goes back in sb3-contrib: a minibatch, within one rollout."""
    return int(min(batch_size or n_steps, n_steps, _MAX_SEQUENCE_LENGTH))


def first_output(tensors: Mapping[str, Array], inputs: Array) -> Array:
    """The actor's h after the first step of an episode, for each row of `inputs`."""
    bias = tensors["actor.cell.input.bias"] + tensors["actor.cell.hidden.bias"]
    i, _, g, o = np.split(inputs @ tensors["actor.cell.input.weight"].T + bias, 4, axis=1)
    h: Array = _sigmoid(o) * np.tanh(_sigmoid(i) * np.tanh(g))
    return h


def _sigmoid(x: Array) -> Array:
    y: Array = (1 + np.tanh(x / 2)) / 2
    return y
