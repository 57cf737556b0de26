"""A module on a device with its parameters in one flat tensor."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, Architecture
from surefoot.engines.networks import CNN
from surefoot.engines.tied_weights import parameter_mirror
from surefoot.engines.torch.assembly import ModuleArchitecture, module_of
from surefoot.engines.torch.distributions import TorchDistribution, from_outputs
from surefoot.engines.torch.modules import structured, trainable, untrained
from surefoot.maths.distributions import MAX_LOG_STD, MIN_LOG_STD, spans
from surefoot.spaces.observations import Observations


class Minibatch(NamedTuple):
    """Some rows of a batch, and the seed of any random layers that run on them."""

    rows: Tensor
    rows_on_host: Array
    seed: int


class Inputs(NamedTuple):
    """`Observations` on the device, with the `starts` and `states` of any cells."""

    numbers: Tensor
    pixels: Tensor
    masks: Tensor
    starts: Array | None  # on the host, where they decide a cell's loop
    states: dict[str, Tensor]

    def rows(self, index: slice | Minibatch) -> "Inputs":
        def select(part: Tensor) -> Tensor:
            if isinstance(index, slice):
                return part[index]
            return part.index_select(0, index.rows)  # ten times as fast as []

        on_host = index if isinstance(index, slice) else index.rows_on_host
        starts = None if self.starts is None else self.starts[on_host]
        states = {name: select(part) for name, part in self.states.items()}
        return Inputs(select(self.numbers), select(self.pixels), select(self.masks), starts, states)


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
        self.parameters_of: dict[str, list[Any]] = {name: [] for name in architecture.networks}
        start = 0
        for name, parameter in trainable(self.module).items():
            parameter.data = self.flat[start : start + parameter.numel()].view(parameter.shape)
            start += parameter.numel()
            self.parameters_of[architecture.owner_of(name)].append(parameter)
        for name, tensor in untrained(self.module).items():
            tensor.data = torch.tensor(buffers[name], dtype=tensor.dtype, device=self.device)
        self.spans = list(spans(architecture.heads))
        self._gaussian = torch.tensor(architecture.gaussian_outputs, device=self.device).long()
        self._zeros = torch.zeros(architecture.outputs, device=self.device)
        self._mirror: tuple[Tensor, Tensor] | None = None
        if mirror := parameter_mirror(architecture):
            order = torch.as_tensor(mirror.order, device=self.device)
            self._mirror = order, self.tensor(mirror.signs)

    def tensor(self, array: Array) -> Tensor:
        """An array as float32 on the device."""
        return torch.as_tensor(np.ascontiguousarray(array, np.float32), device=self.device)

    def buffers(self) -> dict[str, Array]:
        """A copy of what it holds besides its parameters."""
        return {name: to_numpy(tensor) for name, tensor in untrained(self.module).items()}

    def inputs(self, observations: Observations) -> Inputs:
        """On the device, with every cell's state at 0."""
        numbers, pixels, masks = (torch.as_tensor(x, device=self.device) for x in observations)
        return Inputs(numbers, pixels, masks, None, {})

    def seen_by_networks(self, inputs: Inputs) -> dict[str, Any]:
        """What each network reads: the observations, or a shared trunk's features."""
        observation: Any = inputs.numbers
        if isinstance(self.architecture, ModuleArchitecture):
            layout, own = self.architecture.layout, isinstance(self.architecture.network, CNN)
            observation = structured(layout, inputs.numbers, inputs.pixels, scaled=not own)
        return self.module.inputs_of(observation)

    def run(
        self,
        networks: Sequence[str],
        inputs: Inputs,
        actions: Tensor | None = None,
        seen: Mapping[str, Any] | None = None,
    ) -> tuple[dict[str, Tensor], ...]:
        """These networks' outputs, and each cell's state after each row.

        Critics of actions read `actions`, or else zeros. `seen` saves running a trunk again.
        """
        seen, rows = seen or self.seen_by_networks(inputs), len(inputs.numbers)
        outputs, next_states = {}, {}
        for name in networks:
            network, spec = self.module.get_submodule(name), self.architecture.networks[name]
            if spec.actions:
                read = inputs.numbers.new_zeros(rows, spec.actions) if actions is None else actions
                outputs[name] = network(seen[name], read)
                continue
            if not spec.cell:
                outputs[name] = network(seen[name]).reshape(rows, -1)
                continue
            states = inputs.states.get(name)
            if states is None:
                states = inputs.numbers.new_zeros(rows, spec.state_size)
            result, next_states[name] = network(seen[name], states, inputs.starts)
            outputs[name] = result.reshape(rows, -1)
        return outputs, next_states

    def log_std(self) -> Tensor:
        """With an entry for each of the actor's outputs."""
        log_std: Tensor = self._zeros if self.module.log_std is None else self.module.log_std
        if self.architecture.log_std_size < len(self._gaussian):
            return log_std.repeat(self.architecture.action_rows)
        if len(log_std) < len(self._zeros):
            return self._zeros.index_copy(0, self._gaussian, log_std)
        return log_std

    def bound_log_std(self) -> None:
        if self.module.log_std is not None:
            self.module.log_std.data.clamp_(MIN_LOG_STD, MAX_LOG_STD)

    def symmetrise(self, networks: Sequence[str], gradient: Tensor | None = None) -> None:
        """Keep only the symmetric part of neighbouring networks' gradient, or else parameters."""
        if self._mirror is None:
            return
        (order, signs), by_name = self._mirror, self.architecture.spans
        span = slice(by_name[networks[0]].start, by_name[networks[-1]].stop)
        values = self.flat[span] if gradient is None else gradient
        values.addcmul_(signs[span], values.index_select(0, order[span] - span.start)).mul_(0.5)

    def distribution_of(self, outputs: Tensor, masks: Tensor) -> TorchDistribution:
        """π, from the actor's means and logits."""
        pi = from_outputs(self.spans, outputs, self.log_std(), masks)
        return pi._replace(has_absent_means=self.architecture.has_absent_means)

    def policy(self, inputs: Inputs) -> TorchDistribution:
        """π in these states."""
        outputs, _ = self.run([ACTOR], inputs)
        return self.distribution_of(outputs[ACTOR], inputs.masks)


class Uploads:
    """A rollout's observations on the device, and the arrays that have been used with them."""

    def __init__(self, model: FlatModule, observations: Observations) -> None:
        self.model, self.observations, self.inputs = model, observations, model.inputs(observations)
        self._latest: dict[Hashable, tuple[Array, Tensor]] = {}
        self._sending = threading.Lock()

    def tensor(self, key: Hashable, array: Array) -> Tensor:
        """The array on the device. It is sent only if it is not the last one given for this key."""
        with self._sending:  # TRPO may fit its critic on another thread.
            if key not in self._latest or self._latest[key][0] is not array:
                self._latest[key] = array, self.model.tensor(array)
            return self._latest[key][1]


def gradient_of(scalar: Tensor, parameters: list[Any], **options: Any) -> Tensor:
    """The gradient as one flat tensor. It is 0 for a parameter that the scalar does not use."""
    if not (parameters and scalar.requires_grad):
        return scalar.new_zeros(sum(parameter.numel() for parameter in parameters))
    parts: Any = torch.autograd.grad(scalar, parameters, materialize_grads=True, **options)
    return torch.cat([part.reshape(-1) for part in parts])


def to_numpy(tensor: Tensor) -> Array:
    """A copy in NumPy."""
    return tensor.detach().to("cpu", copy=True).numpy()
