"""The `Engine` protocol on PyTorch's autograd."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.engines.architecture import Architecture
from surefoot.engines.protocol import (
    ADAM_EPSILON,
    Batch,
    Distribution,
    EpochReport,
    Losses,
    Minibatches,
    Objective,
    OptimizerConfig,
    epoch_report,
)
from surefoot.engines.torch import distributions, modules
from surefoot.engines.torch.devices import limit_threads, seeded
from surefoot.engines.torch.distributions import actor_loss, standardised, value_loss
from surefoot.engines.torch.flat_module import (
    FlatModule,
    Inputs,
    gradient_of,
    to_numpy,
)
from surefoot.engines.torch.optimizer import ParameterGroup, TorchOptimizer
from surefoot.maths.distributions import MAX_LOG_STD, MIN_LOG_STD
from surefoot.spaces.observations import Observations

# A pass over a whole rollout takes this many input numbers at a time, which bounds its memory.
BLOCK_NUMBERS = 4_000_000
STATISTICS_ROWS = 512


class _Tensors(NamedTuple):
    """A `Batch` on the device."""

    inputs: Inputs
    actions: Tensor
    advantages: Tensor
    targets: Tensor
    old_values: Tensor
    old: distributions.TorchDistribution

    def old_of(self, rows: slice | Tensor) -> distributions.TorchDistribution:
        return self.old._replace(outputs=self.old.outputs[rows])


class TorchEngine:
    """Any actor and critic with their optimiser. `Engine` documents the methods.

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

    def parameters(self) -> Array:
        return to_numpy(self._model.flat)

    def actor_parameters(self) -> Array:
        return to_numpy(self._model.flat[: self.architecture.actor_size])

    def set_actor_parameters(self, parameters: Array) -> None:
        self._model.flat[: self.architecture.actor_size] = self._model.tensor(parameters)
        self._bound_log_std()

    def buffers(self) -> dict[str, Array]:
        return {name: to_numpy(tensor) for name, tensor in modules.untrained(self.module).items()}

    @torch.no_grad()
    def track_statistics(self, observations: Observations) -> None:
        layers, count = modules.statistics_layers(self.module), len(observations.numbers)
        if layers and count > 1:
            some = observations.rows(slice(None, None, math.ceil(count / STATISTICS_ROWS)))
            for layer in layers:
                layer.train()
            model, inputs = self._model, self._model.inputs(some)
            zeros = model.tensor(np.zeros((len(some.numbers), self.architecture.state_size)))
            inputs = inputs._replace(actor_states=zeros, critic_states=zeros)
            features = model.features(inputs)
            model.run_actor(features, inputs)
            model.run_critic(features, inputs)
            self.module.eval()

    @torch.no_grad()
    def values(self, observations: Observations) -> Array:
        model, inputs = self._model, self._model.inputs(observations)
        blocks = (inputs.rows(rows) for rows, _ in _blocks(inputs))
        return to_numpy(torch.cat([model.values(model.features(some), some) for some in blocks]))

    @torch.no_grad()
    def distribution(self, observations: Observations) -> Distribution:
        inputs = self._model.inputs(observations)
        parts = [_policy(self._model, inputs.rows(rows)) for rows, _ in _blocks(inputs)]
        outputs = torch.cat([part.outputs for part in parts])
        return Distribution(to_numpy(outputs), to_numpy(parts[0].log_std))

    @torch.no_grad()
    def unroll_actor(
        self, observations: Observations, starts: Array, states: Array
    ) -> tuple[Distribution, Array]:
        model = self._model
        outputs, next_states = _unroll(model, model.run_actor, observations, starts, states)
        policy = model.distribution_of(outputs, model.inputs(observations).masks)
        return Distribution(to_numpy(policy.outputs), to_numpy(policy.log_std)), next_states

    @torch.no_grad()
    def unroll_critic(
        self, observations: Observations, starts: Array, states: Array
    ) -> tuple[Array, Array]:
        model = self._model
        outputs, next_states = _unroll(model, model.run_critic, observations, starts, states)
        return to_numpy(outputs.reshape(-1)), next_states

    @torch.no_grad()
    def actor_losses(self, batch: Batch, objective: Objective) -> Losses:
        shares = [terms for _, terms in self._actor_blocks(batch, objective)]
        return Losses(*np.sum(shares, axis=0).tolist())

    @torch.enable_grad()
    def actor_gradient(self, batch: Batch, objective: Objective) -> tuple[Losses, Array]:
        means = np.zeros(len(Losses._fields))
        gradient = np.zeros(self.architecture.actor_size, np.float32)
        for loss, terms in self._actor_blocks(batch, objective):
            means += terms
            gradient += to_numpy(gradient_of(loss, self._model.actor_parameters))
        return Losses(*means.tolist()), gradient

    def fisher_product(self, observations: Observations) -> Callable[[Array], Array]:
        inputs, parameters = self._model.inputs(observations), self._model.actor_parameters
        blocks = list(_blocks(inputs))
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
            v, product = self._model.tensor(direction), np.zeros(len(direction), np.float32)
            for index in range(len(blocks)):
                product += to_numpy(gradient_of(graph(index) @ v, parameters, retain_graph=True))
            return product

        return multiply

    def critic_epoch(
        self, batch: Batch, minibatches: Minibatches, config: OptimizerConfig
    ) -> EpochReport:
        return self._epoch(batch, minibatches, Objective(vf_coef=1.0), config, with_actor=False)

    def epoch(
        self, batch: Batch, minibatches: Minibatches, objective: Objective, config: OptimizerConfig
    ) -> EpochReport:
        return self._epoch(batch, minibatches, objective, config, with_actor=True)

    @torch.enable_grad()
    def _epoch(
        self,
        batch: Batch,
        minibatches: Minibatches,
        objective: Objective,
        config: OptimizerConfig,
        *,
        with_actor: bool,
    ) -> EpochReport:
        model, parts = self._model, self.architecture.groups
        actor = ParameterGroup(
            parts["actor"], config.actor_rate, config.weight_decay, config.actor_epsilon
        )
        log_std = actor._replace(part=parts["log_std"], weight_decay=0.0)
        critic = ParameterGroup(
            parts["critic"], config.critic_rate, config.weight_decay, ADAM_EPSILON
        )
        groups, parameters = [critic], model.critic_parameters
        if with_actor:
            groups, parameters = [actor, log_std, critic], model.actor_parameters + parameters
        order = torch.as_tensor(minibatches.order, device=model.device)
        cuts = [order[start:end] for start, end in pairwise(minibatches.edges.tolist())]
        means, norms = [], []
        with _learning(self.module if with_actor else self.module.critic):
            loss_of = self._minibatch_loss(batch, objective, with_actor)
            first_seed = zlib.crc32(minibatches.order.tobytes(), self.optimizer.steps % 2**32)
            for seed, rows in enumerate(cuts, first_seed):
                loss, terms = loss_of(rows, seed)
                gradient = gradient_of(loss, parameters)
                *measured, norm = torch.stack([*terms, gradient.norm()]).tolist()
                means.append(measured)
                if Losses(*measured[:-1]).kl > config.max_kl:
                    break
                norms.append(norm)
                if math.isfinite(norm):
                    gradient *= min(1.0, config.max_grad_norm / (norm + 1e-6))
                    self.optimizer.step(gradient, groups)
                    if with_actor:
                        self._bound_log_std()
        table = np.array(means)
        report = epoch_report(table[:, :-1], np.array(norms), len(cuts))
        return report._replace(auxiliary_loss=float(table[:, -1].mean()))

    def _minibatch_loss(
        self, batch: Batch, objective: Objective, with_actor: bool
    ) -> Callable[[Tensor, int], tuple[Tensor, list[Tensor]]]:
        """(rows, seed) -> the loss, and its terms: those of `Losses`, then the auxiliary one."""
        model, data = self._model, self._tensors(batch)
        auxiliary = modules.auxiliary_layers(self.module if with_actor else self.module.critic)
        zero = torch.zeros((), device=model.device)
        before = None
        if with_actor and self.architecture.random_actor:
            weights = batch.old_parameters, self.buffers()
            before = FlatModule(self.architecture, *weights, str(model.device))
            modules.enter_training(before.module)

        def loss_of(rows: Tensor, seed: int) -> tuple[Tensor, list[Tensor]]:
            inputs, old, loss, terms = data.inputs.rows(rows), data.old_of(rows), zero, [zero] * 4
            if before:  # π_old and π get the same dropout masks, so only θ sets them apart.
                with self._drawing(seed), torch.no_grad():
                    old = _policy(before, inputs)
            with self._drawing(seed):
                features = model.features(inputs)
                new = model.distribution(features, inputs) if with_actor else None
                values = model.values(features, inputs)
                extra = sum((layer.auxiliary_loss() for layer in auxiliary), zero)
            if new:
                advantages = standardised(data.advantages[rows], objective)
                loss, terms = actor_loss(old, new, data.actions[rows], advantages, objective)
            error = value_loss(values, data.old_values[rows], data.targets[rows], objective)
            return loss + objective.vf_coef * error + extra, [*terms, error, extra]

        return loss_of

    def _actor_blocks(self, batch: Batch, objective: Objective) -> Iterator[tuple[Tensor, Array]]:
        """Each block's share of the actor's loss and of its terms."""
        data = self._tensors(batch)
        advantages = standardised(data.advantages, objective)
        for rows, share in _blocks(data.inputs):
            old, new = data.old_of(rows), _policy(self._model, data.inputs.rows(rows))
            loss, terms = actor_loss(old, new, data.actions[rows], advantages[rows], objective)
            yield share * loss, share * np.array([*torch.stack(terms).tolist(), 0.0])

    def _tensors(self, batch: Batch) -> _Tensors:
        tensor = self._model.tensor
        return _Tensors(
            self._model.inputs(batch.observations, batch.memory),
            tensor(batch.actions),
            tensor(batch.advantages),
            tensor(batch.targets),
            tensor(batch.old_values),
            distributions.TorchDistribution(self._model.spans, *map(tensor, batch.old)),
        )

    def _drawing(self, seed: int) -> AbstractContextManager[Any]:
        random = self.architecture.random_actor or self.architecture.random_critic
        return seeded(seed, self._model.device) if random else nullcontext()

    def _bound_log_std(self) -> None:
        if self.module.log_std is not None:
            self.module.log_std.data.clamp_(MIN_LOG_STD, MAX_LOG_STD)


def _policy(model: FlatModule, inputs: Inputs) -> distributions.TorchDistribution:
    return model.distribution(model.features(inputs), inputs)


def _unroll(
    model: FlatModule,
    run: Callable[[Any, Inputs], tuple[Tensor, Tensor]],
    observations: Observations,
    starts: Array,
    states: Array,
) -> tuple[Tensor, Array]:
    """The outputs of the actor or the critic, and its states. A sequence may span blocks."""
    carried = model.tensor(states).clone()
    inputs = model.inputs(observations)._replace(
        starts=torch.as_tensor(starts, device=model.device),
        actor_states=carried,
        critic_states=carried,
    )
    parts = []
    for rows, _ in _blocks(inputs):
        if rows.start and not starts[rows.start]:
            carried[rows.start] = carried[rows.start - 1]
        some = inputs.rows(rows)
        outputs, carried[rows] = run(model.features(some), some)
        parts.append(outputs)
    return torch.cat(parts), to_numpy(carried)


def _kl_gradient(model: FlatModule, inputs: Inputs, share: float) -> Tensor:
    """∇ KL(π_old ‖ π) at π = π_old, with a graph, so that it can be differentiated again."""
    with sdpa_kernel(SDPBackend.MATH):  # The fused attention kernels have no second derivative.
        new = _policy(model, inputs)
    old = new._replace(outputs=new.outputs.detach(), log_std=new.log_std.detach())
    kl = share * distributions.kl(old, new).mean()
    return gradient_of(kl, model.actor_parameters, create_graph=True)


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


@contextmanager
def _learning(module: nn.Module) -> Iterator[None]:
    modules.enter_training(module)
    try:
        yield
    finally:
        module.eval()
