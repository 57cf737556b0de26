"""Ordinary Gaussian noise of the same size as that of gSDE (Raffin et al. 2021).

Under gSDE, action j has the usual mean, and the variance Σ_i h_i(s)² σ_ij² + ε, where h(s) is the
actor's last hidden layer. A policy file has one standard deviation for each action.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, DenseArchitecture
from surefoot.interchange.c_arithmetic import ACTIVATIONS, lstm_step
from surefoot.interchange.pickles import array, mapping
from surefoot.interchange.sb3_data import decoded
from surefoot.maths.distributions import MAX_LOG_STD, MIN_LOG_STD
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.spaces.observations import ObservationLayout

_EPSILON = 1e-6
_MAX_STATES = 256


def gaussian_log_std(log_std: Array, features: Array | None, n_actions: int, expln: bool) -> Array:
    """The log of the root of gSDE's variance, averaged over states. Its shape is (n_actions,).

    `log_std` is (width, n_actions), or (width, 1) without `full_std`. `features` is h(s), of shape
    (states, width). Without it, each h_i² counts as 1.
    """
    if log_std.ndim != 2 or log_std.shape[1] not in (1, n_actions):
        raise ValueError("its log_std does not fit its actions")
    log_std = log_std.astype(np.float64)
    std = np.exp(log_std.clip(max=100))
    if expln:
        std = np.where(log_std > 0, 1 + np.log1p(log_std.clip(min=0) + _EPSILON), std)
    squares = np.ones(len(std)) if features is None else np.square(features).mean(axis=0)
    variance = np.broadcast_to(squares @ np.square(std) + _EPSILON, n_actions)
    found: Array = (np.log(variance) / 2).clip(MIN_LOG_STD, MAX_LOG_STD)
    return found.astype(np.float32)


def last_features(
    data: dict[str, Any],
    layout: ObservationLayout,
    tensors: Mapping[str, Array],
    architecture: DenseArchitecture,
) -> Array | None:
    """h(s) at the last observations of training, if the file has usable ones.

    `tensors` has the parameters by our names. An LSTM starts from 0, since its state is not saved.
    """
    try:
        last = decoded(data.get("_last_obs"))
        if layout.leaves[0].path:
            batch: Any = {key: array(part)[:_MAX_STATES] for key, part in mapping(last).items()}
        else:
            batch = array(last)[:_MAX_STATES]
        inputs, invalid_row = ObservationEncoder(layout, None).encode(layout.read(batch)[0])
    except (ValueError, AttributeError):
        return None
    features = inputs.numbers.astype(np.float64)
    if size := architecture.network.hidden_size:
        from_input = features @ tensors["actor.cell.input.weight"].T
        bias = tensors["actor.cell.input.bias"] + tensors["actor.cell.hidden.bias"]
        features = lstm_step(from_input, bias, np.zeros((len(features), 2 * size)))[:, :size]
    for layer in (layer for layer in architecture.dense[ACTOR].head if layer.hidden):
        weight, bias = tensors[f"{layer.name}.weight"], tensors[f"{layer.name}.bias"]
        features = ACTIVATIONS[architecture.network.activation](features @ weight.T + bias)
    usable = invalid_row == ALL_VALID and len(features) and np.isfinite(features).all()
    return features if usable else None
