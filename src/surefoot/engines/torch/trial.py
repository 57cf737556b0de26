"""Trying a user's module on a few made-up observations, so that a mistake shows at once."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.core.errors import SettingError
from surefoot.engines.torch.modules import auxiliary_layers, enter_training, flattened
from surefoot.spaces.observations import ObservationLayout

ROWS = 3


def sample_rows(layout: ObservationLayout) -> tuple[Tensor, Tensor]:
    """Numbers and pixels from inside the space, since a module may use a number as an index."""
    numbers = torch.zeros(ROWS, layout.width)
    for leaf, _, _, inputs in (part for part in layout.parts if not part.in_pixels):
        own = numbers[:, inputs]
        if leaf.one_hot:
            for flags in own.split(leaf.choices.tolist(), dim=1):  # type: ignore[no-untyped-call]
                flags.scatter_(1, torch.randint(flags.shape[1], (ROWS, 1)), 1)
        else:
            low, high = getattr(leaf.space, "low", 0), getattr(leaf.space, "high", 1)
            drawn = torch.randn(own.shape).numpy().clip(np.ravel(low), np.ravel(high))
            own[:] = torch.tensor(drawn if leaf.space.dtype.kind == "f" else drawn.round())
    pixels = torch.randint(256, (ROWS, layout.pixel_size), dtype=torch.uint8)
    return numbers, pixels


def run(role: str, module: nn.Module, inputs: Any) -> tuple[Any, bool]:
    """The module's outputs, and whether it draws random numbers in training."""
    outputs, always_random = _call(role, module.eval(), inputs)
    if always_random:
        raise SettingError(
            f"The {role} draws random numbers even in evaluation mode, so it could not repeat an "
            "action's probability. Use nn.Dropout, or pass training=self.training to F.dropout."
        )
    alone, _ = _call(role, module, _map(lambda x: x[:1], inputs))
    if not torch.allclose(flattened(alone), flattened(outputs)[:1], rtol=1e-3, atol=1e-4):
        raise SettingError(
            f"The {role}'s output for an observation depends on the others in its batch, or on "
            "earlier calls, or is NaN. Keep the rows apart, and let batch norm track statistics."
        )
    learning = copy.deepcopy(module)
    enter_training(learning)
    _, random = _call(role, learning, inputs)
    for layer in auxiliary_layers(learning):
        if not (isinstance(loss := layer.auxiliary_loss(), Tensor) and loss.ndim == 0):
            raise SettingError(
                f"{type(layer).__name__}.auxiliary_loss() must return a scalar tensor, not "
                f"{_shapes(loss)}. Take the mean over the batch."
            )
    return outputs, random


def run_end(role: str, module: nn.Module, inputs: Any, width: int) -> bool:
    """The same for an actor or a critic, which must give `width` numbers for each observation."""
    outputs, random = run(role, module, inputs)
    allowed = [(ROWS, width), (ROWS,)] if role == "critic" else [(ROWS, width)]
    if not (isinstance(outputs, Tensor) and outputs.shape in allowed):
        raise SettingError(
            f"For a batch of {ROWS}, the {role} must return a tensor of shape {allowed[0]}, not "
            f"{_shapes(outputs)}. End it with nn.LazyLinear({width}), or give it as the trunk."
        )
    return random


def _call(role: str, module: nn.Module, inputs: Any) -> tuple[Any, bool]:
    try:
        module(inputs)  # A lazy layer draws its weights in its first call.
        before = torch.get_rng_state()
        outputs = module(inputs)
        # One row may come back squeezed to a scalar.
        outputs = _map(torch.atleast_1d, outputs)
    except Exception as error:
        raise SettingError(
            f"The {role} failed on a batch of shape {_shapes(inputs)} with {type(error).__name__}: "
            f"{error}. It gets float32 tensors, with choices one-hot, and must return tensors."
        ) from error
    return outputs, not torch.equal(before, torch.get_rng_state())


def _map(function: Any, nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _map(function, part) for key, part in nested.items()}
    if isinstance(nested, tuple | list):
        return tuple(_map(function, part) for part in nested)
    return function(nested)


def _shapes(nested: Any) -> Any:
    return _map(lambda x: tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__, nested)
