"""The `Engine` protocol on PyTorch's autograd."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.engines.architecture import ACTOR, Architecture
from surefoot.engines.losses import Term
from surefoot.engines.optimizers import OptimizerConfig
from surefoot.engines.protocol import Batch, EpochReport, Means, Minibatches, named_means
from surefoot.engines.torch import distributions, modules
from surefoot.engines.torch.devices import limit_threads
from surefoot.engines.torch.epoch import Epoch
from surefoot.engines.torch.flat_module import FlatModule, Inputs, Uploads, gradient_of, to_numpy
from surefoot.engines.torch.loss import TorchLoss
from surefoot.engines.torch.optimizer import TorchOptimizer
from surefoot.spaces.observations import Observations

# A pass over a whole rollout takes this many input numbers at a time, which bounds its memory.
BLOCK_NUMBERS = 4_000_000
STATISTICS_ROWS = 512


class TorchEngine:
    """Any networks with their optimiser. `Engine` documents the methods.

    The modules are in evaluation mode, except during a gradient step.
    """

    def __init__(
        self,
        architecture: Architecture,
        parameters: Array,
        buffers: Mapping[str, Array] | None = None,
        device: str = "cpu",
        optimizer: str = "adam",
    ) -> None:
        limit_threads()
        self.architecture = architecture
        self._model = FlatModule(architecture, parameters, buffers or {}, device)
        self.optimizer = TorchOptimizer(architecture, self._model.flat, optimizer)
        self.module = self._model.module
        self._has_second_derivative = False  # until it has been tried
        self._on_host = self._model.device.type == "cpu"  # Uploads and reads then cost nothing.
        self._kept: Uploads | None = None
        self._uploading = threading.Lock()

    def parameters(self, network: str | None = None) -> Array:
        flat = self._model.flat
        return to_numpy(flat[self.architecture.spans[network]] if network else flat)

    def set_parameters(self, network: str, parameters: Array) -> None:
        self._model.flat[self.architecture.spans[network]] = self._model.tensor(parameters)
        self._model.bound_log_std()

    def log_std(self) -> Array:
        return to_numpy(self._model.log_std())

    def buffers(self) -> dict[str, Array]:
        return self._model.buffers()

    @torch.no_grad()
    def track_statistics(self, observations: Observations) -> None:
        layers, count = modules.statistics_layers(self.module), len(observations.numbers)
        if layers and count > 1:
            some = observations.rows(slice(None, None, math.ceil(count / STATISTICS_ROWS)))
            for layer in layers:
                layer.train()
            self._model.run(list(self.architecture.networks), self._model.inputs(some))
            self.module.eval()

    @torch.no_grad()
    def forward(
        self,
        network: str,
        observations: Observations,
        states: Array | None = None,
        starts: Array | None = None,
    ) -> tuple[Array, Array]:
        model, spec = self._model, self.architecture.networks[network]
        after = np.zeros((len(observations.numbers), spec.state_size), np.float32)
        if not len(after):
            return np.zeros((0, spec.outputs), np.float32), after
        if states is not None:
            after[:] = states
        # With `starts`, these are a rollout's observations, which the update goes on to use.
        inputs = model.inputs(observations) if starts is None else self._upload(observations).inputs
        carried, parts = model.tensor(after) if spec.state_size else None, []
        if carried is not None:
            inputs = inputs._replace(starts=starts, states={network: carried})
        for rows, _ in _blocks(inputs):
            if carried is not None and starts is not None and rows.start and not starts[rows.start]:
                carried[rows.start] = carried[rows.start - 1]  # A sequence spans two blocks.
            own, next_states = model.run([network], inputs.rows(rows))
            parts.append(own[network])
            if carried is not None:
                carried[rows] = next_states[network]
        outputs = torch.cat(parts)
        if network == ACTOR:
            outputs = model.distribution_of(outputs, inputs.masks).outputs
        return to_numpy(outputs), after if carried is None else to_numpy(carried)

    @torch.no_grad()
    def action_values(self, critic: str, observations: Observations, actions: Array) -> Array:
        model = self._model
        inputs, read, parts = model.inputs(observations), model.tensor(actions), []
        for rows, _ in _blocks(inputs):
            outputs, _ = model.run([critic], inputs.rows(rows), read[rows])
            parts.append(modules.mean_position(outputs[critic]))
        return to_numpy(torch.cat(parts)) if parts else np.zeros(0, np.float32)

    @torch.no_grad()
    def measure(self, batch: Batch, terms: Sequence[Term]) -> Means:
        loss = TorchLoss(self._upload(batch.observations), batch, terms)
        means = [torch.stack(loss.of_block(rows)[1]) for rows, _ in _blocks(loss.inputs)]
        return named_means(terms, _over_blocks(loss.inputs, means))

    @torch.enable_grad()
    def gradient(self, batch: Batch, terms: Sequence[Term]) -> tuple[Means, Array]:
        loss, means = TorchLoss(self._upload(batch.observations), batch, terms), []
        gradient = self._model.flat.new_zeros(sum(one.numel() for one in loss.parameters))
        for rows, share in _blocks(loss.inputs):
            total, own = loss.of_block(rows)
            means.append(torch.stack(own).detach())
            gradient += gradient_of(share * total, loss.parameters)
        self._model.symmetrise(loss.networks, gradient)
        return named_means(terms, _over_blocks(loss.inputs, means)), to_numpy(gradient)

    def fisher_product(self, observations: Observations) -> Callable[[Array], Array]:
        inputs = self._model.inputs(observations)
        blocks, parameters = list(_blocks(inputs)), self._model.parameters_of[ACTOR]
        if not self._has_second_derivative:
            _check_second_derivative(self._model, inputs.rows(slice(2)))
            self._has_second_derivative = True

        def kl_gradient(index: int) -> Tensor:
            rows, share = blocks[index]
            return _kl_gradient(self._model, inputs.rows(rows), share)

        # The graph of a single block is kept. Those of many would not fit in memory.
        graph = cache(kl_gradient) if len(blocks) == 1 else kl_gradient

        @torch.enable_grad()
        def multiply(direction: Array) -> Array:
            v, product = self._model.tensor(direction), self._model.flat.new_zeros(len(direction))
            for index in range(len(blocks)):
                product += gradient_of(graph(index) @ v, parameters, retain_graph=True)
            self._model.symmetrise([ACTOR], product)
            return to_numpy(product)

        return multiply

    @torch.enable_grad()
    def epoch(
        self, batch: Batch, terms: Sequence[Term], minibatches: Minibatches, config: OptimizerConfig
    ) -> EpochReport:
        loss = TorchLoss(self._upload(batch.observations), batch, terms)
        return Epoch(loss, self.optimizer, minibatches, config).run(on_host=self._on_host)

    def _upload(self, observations: Observations) -> Uploads:
        """A GPU keeps one rollout, until it is given another."""
        if self._on_host:
            return Uploads(self._model, observations)
        with self._uploading:  # TRPO may fit its critic on another thread.
            if self._kept is None or self._kept.observations is not observations:
                self._kept = None  # There may be no room for both.
                self._kept = Uploads(self._model, observations)
            return self._kept


def _kl_gradient(model: FlatModule, inputs: Inputs, share: float) -> Tensor:
    """∇ KL(π_old ‖ π) at π = π_old, with a graph, so that it can be differentiated again."""
    with sdpa_kernel(SDPBackend.MATH):  # The fused attention kernels have no second derivative.
        new = model.policy(inputs)
    old = new._replace(outputs=new.outputs.detach(), log_std=new.log_std.detach())
    kl = share * distributions.kl(old, new).mean()
    return gradient_of(kl, model.parameters_of[ACTOR], create_graph=True)


@torch.enable_grad()
def _check_second_derivative(model: FlatModule, inputs: Inputs) -> None:
    """`autograd.grad` would take a `once_differentiable` layer's as 0, where `backward` raises."""
    try:
        gradient = _kl_gradient(model, inputs, 1.0)
        if gradient.requires_grad:
            torch.autograd.backward(gradient.sum())
    except RuntimeError as error:
        raise SettingError(
            f"TRPO needs the actor's second derivative, and PyTorch has none for it ({error}). "
            "Replace that layer, or use PPO."
        ) from error
    finally:
        model.module.zero_grad()


def _blocks(inputs: Inputs) -> Iterator[tuple[slice, float]]:
    """Slices that cover the rows, each with its share of them."""
    count = len(inputs.numbers)
    size = max(1, BLOCK_NUMBERS // (inputs.numbers.shape[1] + inputs.pixels.shape[1]))
    for start in range(0, count, size):
        yield slice(start, start + size), min(size, count - start) / count


def _over_blocks(inputs: Inputs, means: list[Tensor]) -> Array:
    """The means over all rows, from those in each block."""
    shares = np.array([share for _, share in _blocks(inputs)])
    overall: Array = (shares[:, None] * to_numpy(torch.stack(means))).cumsum(axis=0)[-1]
    return overall
