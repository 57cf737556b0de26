"""A network's actor in ONNX."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.errors import SettingError
from surefoot.engines.networks import CNN
from surefoot.engines.torch.assembly import ModuleArchitecture
from surefoot.engines.torch.flat_module import FlatModule
from surefoot.engines.torch.modules import structured
from surefoot.spaces.observations import ObservationLayout

_ROWS = 3  # With one row, the exporter would fix the batch size.


class _Actor(nn.Module):
    """From whichever of the numbers and the pixels have columns, to the means and logits.

    A recurrent one also takes its state, and gives the next.
    """

    def __init__(self, model: FlatModule, layout: ObservationLayout, used: list[str]) -> None:
        super().__init__()
        self.layout, self.used = layout, used
        self.scaled = not isinstance(model.architecture.network, CNN)
        self.trunk, self.actor = model.module.trunk, model.module.actor

    def forward(self, *given: Tensor) -> Any:
        named = dict(zip(self.used, given, strict=True))
        numbers, pixels = named.get("numbers", given[0]), named.get("pixels", given[0])
        features = self.trunk(structured(self.layout, numbers, pixels, scaled=self.scaled))
        if "states" not in named:
            return self.actor(features).flatten(1)
        outputs, next_states = self.actor(features, named["states"])
        return outputs.flatten(1), next_states


def actor_bytes(model: FlatModule, opset: int) -> bytes:
    """A serialised model that takes a batch of any size."""
    assert isinstance(model.architecture, ModuleArchitecture)
    layout = model.architecture.actor_layout
    examples = {
        "numbers": torch.zeros(_ROWS, layout.width),
        "pixels": torch.zeros(_ROWS, layout.pixel_size, dtype=torch.uint8),
        "states": torch.zeros(_ROWS, model.architecture.state_size),
    }
    examples = {name: rows for name, rows in examples.items() if rows.numel()}
    for parameter in model.module.parameters():
        parameter.data = parameter.data.clone()  # no longer views of one tensor
    log, batch = logging.getLogger("torch.onnx"), torch.export.Dim("batch")
    level = log.level
    try:
        log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _Actor(model, layout, list(examples)).eval(),
                tuple(examples.values()),
                dynamic_shapes=(tuple({0: batch} for _ in examples),),
                opset_version=opset,
                verbose=False,
            )
        exported = program.model_proto
        if any(not one.type.tensor_type.shape.dim[0].dim_param for one in exported.graph.input):
            raise ValueError("it fixes the size of the batch; use x.shape[0] for len(x)")
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SettingError(
            f"PyTorch cannot export this network to ONNX ({cause}). Keep its forward methods to "
            "tensor operations that do not branch on the data."
        ) from error
    finally:
        log.setLevel(level)
    return bytes(exported.SerializeToString())
