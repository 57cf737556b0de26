"""A module on a device with its parameters in one flat tensor."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.core.arrays import Array
from surefoot.engines.architecture import Architecture
from surefoot.engines.networks import CNN
from surefoot.engines.protocol import Memory
from surefoot.engines.torch.assembly import ModuleArchitecture, module_of
from surefoot.engines.torch.distributions import TorchDistribution, from_outputs
from surefoot.engines.torch.modules import structured, trainable, untrained
from surefoot.maths.distributions import spans
from surefoot.spaces.observations import Observations


class Inputs(NamedTuple):
    """`Observations` on the device, and for a recurrent network what its `Memory` has of them."""

    numbers: Tensor
    pixels: Tensor
    masks: Tensor
    starts: Tensor | None = None
    actor_states: Tensor | None = None
    critic_states: Tensor | None = None

    def rows(self, index: slice | Tensor) -> "Inputs":
        def select(part: Any) -> Any:
            if isinstance(index, slice):
                return part[index]
            return part.index_select(0, index)  # ten times as fast as []

        return Inputs._make(None if part is None else select(part) for part in self)


class FlatModule:
    """Each parameter is a view of `flat`, so one operation on it steps or replaces them all."""

    def __init__(
        self,
        architecture: Architecture,
        parameters: Array,
        buffers: Mapping[str, Array],
        device: str,
    ) -> None:
        self.architecture, self.device = architecture, torch.device(device)
        self.module = module_of(architecture).to(self.device)
        self.flat = self.tensor(parameters).clone()
        named, start = trainable(self.module), 0
        for parameter in named.values():
            parameter.data = self.flat[start : start + parameter.numel()].view(parameter.shape)
            start += parameter.numel()
        self.actor_parameters = [p for name, p in named.items() if not name.startswith("critic.")]
        self.critic_parameters = [p for name, p in named.items() if name.startswith("critic.")]
        for name, tensor in untrained(self.module).items():
            tensor.data = torch.tensor(buffers[name], dtype=tensor.dtype, device=self.device)
        self.spans = list(spans(architecture.heads))
        self._gaussian = torch.tensor(architecture.gaussian_outputs, device=self.device).long()
        self._zeros = torch.zeros(architecture.outputs, device=self.device)

    def tensor(self, array: Array) -> Tensor:
        """An array as float32 on the device."""
        return torch.as_tensor(np.ascontiguousarray(array, np.float32), device=self.device)

    def inputs(self, observations: Observations, memory: Memory | None = None) -> Inputs:
        states = (memory.starts, memory.actor.before, memory.critic.before) if memory else ()
        parts = (*observations, *states)
        return Inputs(*(torch.as_tensor(part, device=self.device) for part in parts))

    def features(self, inputs: Inputs) -> Any:
        """What the actor and the critic read."""
        if isinstance(self.architecture, ModuleArchitecture):
            layout, own = self.architecture.layout, isinstance(self.architecture.network, CNN)
            batch = structured(layout, inputs.numbers, inputs.pixels, scaled=not own)
            return self.module.trunk(batch)
        return self.module.trunk(inputs.numbers)

    def distribution(self, features: Any, inputs: Inputs) -> TorchDistribution:
        outputs, _ = self.run_actor(features, inputs)
        return self.distribution_of(outputs, inputs.masks)

    def distribution_of(self, outputs: Tensor, masks: Tensor) -> TorchDistribution:
        """π, from the actor's means and logits."""
        log_std: Tensor = self._zeros if self.module.log_std is None else self.module.log_std
        if len(log_std) < len(self._zeros):
            log_std = self._zeros.index_copy(0, self._gaussian, log_std)
        return from_outputs(self.spans, outputs.reshape(len(masks), -1), log_std, masks)

    def values(self, features: Any, inputs: Inputs) -> Tensor:
        return self.run_critic(features, inputs)[0].reshape(-1)

    def run_actor(self, features: Any, inputs: Inputs) -> tuple[Tensor, Any]:
        """Its outputs, and any cell's state after each row."""
        seen = self.module.for_actor(features)
        return self._run(self.module.actor, seen, inputs.actor_states, inputs.starts)

    def run_critic(self, features: Any, inputs: Inputs) -> tuple[Tensor, Any]:
        """The same for the critic."""
        return self._run(self.module.critic, features, inputs.critic_states, inputs.starts)

    def _run(self, part: nn.Module, features: Any, states: Any, starts: Any) -> tuple[Tensor, Any]:
        if not self.architecture.state_size:
            return part(features), None
        assert states is not None
        outputs, next_states = part(features, states, starts)
        return outputs, next_states


def gradient_of(scalar: Tensor, parameters: list[Any], **options: Any) -> Tensor:
    """The gradient as one flat tensor. It is 0 for a parameter that the scalar does not use."""
    if not (parameters and scalar.requires_grad):
        return scalar.new_zeros(sum(parameter.numel() for parameter in parameters))
    parts: Any = torch.autograd.grad(scalar, parameters, materialize_grads=True, **options)
    return torch.cat([part.reshape(-1) for part in parts])


def to_numpy(tensor: Tensor) -> Array:
    """A copy in NumPy."""
    return tensor.detach().to("cpu", copy=True).numpy()
