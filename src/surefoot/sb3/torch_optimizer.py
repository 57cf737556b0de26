"""`model.policy.optimizer`: PyTorch's Adam, which shows the engine's and passes edits on to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.engines.optimizers import ADAM_EPSILON, OptimizerState

_ENGINES_OPTIONS: dict[str, Any] = {
    "betas": (0.9, 0.999),
    "eps": ADAM_EPSILON,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}


def write_moments(
    optimizer: Any, parameters: Sequence[nn.Parameter], state: OptimizerState
) -> None:
    """Show the engine's state. `parameters` are in the order of its flat vectors."""
    if not state.steps:
        return
    sizes = [parameter.numel() for parameter in parameters]
    firsts = torch.split(torch.tensor(state.first), sizes)
    seconds = torch.split(torch.tensor(state.second), sizes)
    for parameter, first, second in zip(parameters, firsts, seconds, strict=True):
        optimizer.state[parameter] = {
            "step": torch.tensor(float(state.steps)),
            "exp_avg": first.view_as(parameter).to(parameter.device),
            "exp_avg_sq": second.view_as(parameter).to(parameter.device),
        }


def read_moments(optimizer: Any, parameters: Sequence[nn.Parameter]) -> OptimizerState:
    """The reverse. A parameter that has had no step of Adam has moments of 0."""
    states = [optimizer.state.get(parameter, {}) for parameter in parameters]

    def flat(key: str) -> Array:
        pairs = zip(states, parameters, strict=True)
        parts = [
            state.get(key, torch.zeros_like(parameter)).flatten() for state, parameter in pairs
        ]
        return np.asarray(torch.cat(parts).detach().cpu(), np.float32)

    steps = max(int(state.get("step", 0)) for state in states)
    return OptimizerState(flat("exp_avg"), flat("exp_avg_sq"), steps)


def check_adam(optimizer: Any, parameters: Sequence[nn.Parameter]) -> None:
    """Refuse an optimiser whose steps would not be the engine's."""
    if fault := _describe_difference(optimizer, parameters):
        raise SettingError(
            f"model.policy.optimizer {fault}, which training does not support. Keep the model's "
            f"own: one Adam over all parameters, with eps={ADAM_EPSILON}."
        )


def _describe_difference(optimizer: Any, parameters: Sequence[nn.Parameter]) -> str | None:
    if type(optimizer) is not torch.optim.Adam:
        return f"is {type(optimizer).__name__}"
    if len(optimizer.param_groups) != 1:
        return f"has {len(optimizer.param_groups)} groups of parameters"
    (group,) = optimizer.param_groups
    if not set(map(id, parameters)) <= set(map(id, group["params"])):
        return "leaves parameters out"
    for name, value in _ENGINES_OPTIONS.items():
        if not np.array_equal(group[name], value):
            return f"has {name}={group[name]}"
    return None
