"""The `Engine` protocol on top of the kernels."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import DenseArchitecture
from surefoot.engines.compiled.cells import unroll
from surefoot.engines.compiled.dense import forward
from surefoot.engines.compiled.epoch import DONE, EPOCH_OVER, OFFERED, SCALE, EpochWork, run_epoch
from surefoot.engines.compiled.fisher import cache_activations, fisher_product
from surefoot.engines.compiled.layout import BLOCK, aligned_zeros, allocate, layout_of
from surefoot.engines.compiled.loss import LossData, loss_and_gradient
from surefoot.engines.compiled.optimizer import CompiledOptimizer
from surefoot.engines.compiled.through_time import (
    SequenceData,
    Trace,
    allocate_trace,
    sequence_loss,
)
from surefoot.engines.protocol import (
    Batch,
    Distribution,
    EpochReport,
    Losses,
    Minibatches,
    Objective,
    OptimizerConfig,
    epoch_report,
)
from surefoot.maths.distributions import MAX_LOG_STD, MIN_LOG_STD
from surefoot.spaces.observations import Observations

# A shorter epoch is over before a second thread has woken up.
LEAST_ROWS_TO_SHARE = 512
# The same for a single pass through the network, in rows times parameters.
LEAST_WORK_TO_HALVE = 16_000_000


class CompiledEngine:
    """An MLP actor and critic with their optimiser. `Engine` documents the methods.

    With `spare_core`, a second thread takes a separate critic's part of `epoch`, and half of the
    rows in a forward pass or a Fisher product. The results are the same, bit for bit.
    """

    def __init__(
        self,
        architecture: DenseArchitecture,
        parameters: Array,
        *,
        optimizer: str = "adam",
        spare_core: bool = False,
    ) -> None:
        self.architecture, self._state_size = architecture, architecture.state_size
        self._net = net = allocate(architecture, parameters)
        self._layout = layout_of(architecture)
        self._actor_positions = self._layout.positions[: architecture.actor_size]
        self._log_std = net.parameters[net.log_std_at : net.log_std_at + architecture.outputs]
        self.optimizer = CompiledOptimizer(architecture, optimizer)
        # A separate critic shares only the observations' slot with the actor. With a block of its
        # own, it can be fitted while the actor is at work.
        self._critic_net = net._replace(activations=aligned_zeros(len(net.activations)))
        self._free_blocks: list[Array] = []  # one for each forward pass that runs at the same time
        self._traces: list[Trace] = []  # of the actor's cell and the critic's
        self._all_layers = (0, len(net.layers))
        self._actor_layers = (0, net.critic_first)
        self._critic_layers = (net.critic_first, len(net.layers))
        self._helper = ThreadPoolExecutor(1) if spare_core else None

    def parameters(self) -> Array:
        return self._net.parameters.take(self._layout.positions)

    def actor_parameters(self) -> Array:
        return self._net.parameters.take(self._actor_positions)

    def set_actor_parameters(self, parameters: Array) -> None:
        self._net.parameters[self._actor_positions] = parameters
        self._log_std.clip(MIN_LOG_STD, MAX_LOG_STD, out=self._log_std)

    def buffers(self) -> dict[str, Array]:
        return {}

    def track_statistics(self, observations: Observations) -> None:
        """Dense layers keep none."""

    def values(self, observations: Observations) -> Array:
        return self._forward(observations, *self._critic_layers)[:, 0]

    def distribution(self, observations: Observations) -> Distribution:
        net = self._net
        outputs = self._forward(observations, net.actor_first, net.critic_first)
        return Distribution(outputs, self._log_std.copy())

    def unroll_actor(
        self, observations: Observations, starts: Array, states: Array
    ) -> tuple[Distribution, Array]:
        outputs, next_states = self._unroll(observations, starts, states, self._actor_layers)
        return Distribution(outputs, self._log_std.copy()), next_states

    def unroll_critic(
        self, observations: Observations, starts: Array, states: Array
    ) -> tuple[Array, Array]:
        outputs, next_states = self._unroll(observations, starts, states, self._critic_layers)
        return outputs[:, 0], next_states

    def actor_losses(self, batch: Batch, objective: Objective) -> Losses:
        return self._losses(batch, objective, self._actor_layers, backward=False)

    def actor_gradient(self, batch: Batch, objective: Objective) -> tuple[Losses, Array]:
        assert not self.architecture.trunk
        losses = self._losses(batch, objective, self._actor_layers, backward=True)
        return losses, self._net.gradient.take(self._actor_positions)

    def fisher_product(self, observations: Observations) -> Callable[[Array], Array]:
        assert not self.architecture.trunk
        assert not self._state_size
        numbers, _, masks = self._checked_observations(observations)
        net, count = self._net, len(numbers)
        block_size = net.layers[net.critic_first]["output_at"]  # the critic's part is not needed
        cache = aligned_zeros(math.ceil(count / BLOCK) * block_size).reshape(-1, block_size)
        cache_activations(net, numbers, masks, cache)
        gradient, deltas = aligned_zeros(len(net.gradient)), aligned_zeros(len(net.deltas))
        second_net = net._replace(gradient=gradient, deltas=deltas)
        positions, vector = self._actor_positions, aligned_zeros(len(net.parameters))
        middle, end = len(cache) // 2, len(cache)

        def multiply(direction: Array) -> Array:
            vector[positions] = direction
            if end < 2 or not self._worth_halving(count):
                fisher_product(net, cache, count, vector, (0, end))
                return net.gradient.take(positions)
            self._run_both(
                partial(fisher_product, net, cache, count, vector, (0, middle)),
                partial(fisher_product, second_net, cache, count, vector, (middle, end)),
            )
            product: Array = (net.gradient + second_net.gradient).take(positions)
            return product

        return multiply

    def critic_epoch(
        self, batch: Batch, minibatches: Minibatches, config: OptimizerConfig
    ) -> EpochReport:
        assert not self.architecture.trunk
        return self._epoch(batch, minibatches, Objective(vf_coef=1.0), config, self._critic_layers)

    def loss_gradient(self, batch: Batch, objective: Objective) -> tuple[Losses, Array]:
        """The loss's terms and its gradient by every parameter, over the whole batch."""
        losses = self._losses(batch, objective, self._all_layers, backward=True)
        return losses, self._net.gradient.take(self._layout.positions)

    def epoch(
        self, batch: Batch, minibatches: Minibatches, objective: Objective, config: OptimizerConfig
    ) -> EpochReport:
        return self._epoch(batch, minibatches, objective, config, self._all_layers)

    def _forward(self, observations: Observations, first: int, last: int) -> Array:
        assert not self._state_size
        numbers, _, masks = self._checked_observations(observations)
        outputs = np.empty((len(numbers), self._net.layers[last - 1]["outputs"]), np.float32)

        def run(rows: slice) -> None:
            try:
                block = self._free_blocks.pop()
            except IndexError:
                block = aligned_zeros(self._layout.block_size)
            forward(self._net, block, numbers[rows], masks[rows], (first, last), outputs[rows])
            self._free_blocks.append(block)

        if self._helper and self._worth_halving(len(numbers)):
            middle = len(numbers) // 2
            self._run_both(partial(run, slice(middle)), partial(run, slice(middle, None)))
        else:
            run(slice(None))
        return outputs

    def _unroll(
        self, observations: Observations, starts: Array, states: Array, layers: tuple[int, int]
    ) -> tuple[Array, Array]:
        numbers, _, masks = self._checked_observations(observations)
        count, size = len(numbers), self._state_size
        rows = np.arange(count)
        times = rows - np.maximum.accumulate(rows * _contiguous(starts, np.bool_, count))
        outputs = np.empty((count, self._net.layers[layers[1] - 1]["outputs"]), np.float32)
        carried, order = _float32(states, count, size).copy(), np.argsort(times, kind="stable")
        block = aligned_zeros(self._layout.block_size)
        unroll(self._net, block, numbers, masks, layers, order, times, carried, outputs)
        return outputs, carried

    def _sequence_data(self, batch: Batch) -> tuple[SequenceData, SequenceData] | None:
        """The actor's and the critic's, if the network is recurrent."""
        if not self._state_size:
            return None
        assert batch.memory is not None
        count, (starts, actor, critic) = len(batch.actions), batch.memory
        starts, shape = _contiguous(starts, np.bool_, count), (count, self._state_size)
        longest = int(np.diff(np.flatnonzero(starts), prepend=0, append=count).max())
        if not self._traces or len(self._traces[0].rows) < longest:
            self._traces = [allocate_trace(self._net.layers, longest) for _ in range(2)]
        return (
            SequenceData(starts, _float32(actor.before, *shape), self._traces[0]),
            SequenceData(starts, _float32(critic.before, *shape), self._traces[1]),
        )

    def _worth_halving(self, rows: int) -> bool:
        return rows * len(self._layout.positions) >= LEAST_WORK_TO_HALVE

    def _run_both(self, first: Callable[[], None], second: Callable[[], None]) -> None:
        """Offer `second` to the helper, and take it back if that has not begun it in time."""
        offer = self._helper.submit(second) if self._helper else None
        first()
        if offer is None or offer.cancel():
            second()
        else:
            offer.result()

    def _losses(
        self, batch: Batch, objective: Objective, layers: tuple[int, int], *, backward: bool
    ) -> Losses:
        means, rows = np.empty(len(Losses._fields)), np.arange(len(batch.actions))
        net, data, sequences = self._net, self._loss_data(batch), self._sequence_data(batch)
        if sequences is None:
            loss_and_gradient(net, data, rows, objective, layers, backward, means)
            return Losses(*means.tolist())
        sequence_loss(net, data, sequences[0], rows, objective, self._actor_layers, backward, means)
        if layers == self._all_layers:
            own, critic = np.empty_like(means), self._critic_layers
            sequence_loss(net, data, sequences[1], rows, objective, critic, backward, own)
            means += own
        return Losses(*means.tolist())

    def _epoch(
        self,
        batch: Batch,
        minibatches: Minibatches,
        objective: Objective,
        config: OptimizerConfig,
        layers: tuple[int, int],
    ) -> EpochReport:
        count, data = len(minibatches.edges) - 1, self._loss_data(batch)
        means, norms = np.empty((count, len(Losses._fields))), np.empty(count)
        net = self._critic_net if layers == self._critic_layers else self._net
        turns, shared = np.zeros(DONE + 1, np.int64), np.full(SCALE + 1, math.nan)
        given = data, self._sequence_data(batch), minibatches, objective, config, layers
        work = EpochWork(self.optimizer.memory, *given, means, norms, turns, shared)
        run = partial(run_epoch, net, self._critic_net, work)
        both_apart = net is self._net and net.actor_first == 0
        try:
            if self._helper and both_apart and len(minibatches.order) >= LEAST_ROWS_TO_SHARE:
                self._helper.submit(run, True)
            reached = run(False)
        finally:
            turns[OFFERED] = EPOCH_OVER  # which ends the helper's wait for another turn
        return epoch_report(means, norms[:reached], count)

    def _checked_observations(self, observations: Observations) -> Observations:
        numbers, pixels, masks = observations
        count, flags = len(numbers), self.architecture.mask_size if masks.shape[1] else 0
        return Observations(
            _float32(numbers, count, self.architecture.inputs),
            _contiguous(pixels, np.uint8, count, 0),
            _contiguous(masks, np.bool_, count, flags),
        )

    def _loss_data(self, batch: Batch) -> LossData:
        numbers, _, masks = self._checked_observations(batch.observations)
        count, outputs = len(numbers), self.architecture.outputs
        return LossData(
            observations=numbers,
            masks=masks,
            actions=_float32(batch.actions, count, self.architecture.action_size),
            advantages=_float32(batch.advantages, count),
            targets=_float32(batch.targets, count),
            old_values=_float32(batch.old_values, count),
            old_outputs=_float32(batch.old.outputs, count, outputs),
            old_log_std=_float32(batch.old.log_std, outputs),
        )


def _float32(array: Array, *shape: int) -> Array:
    return _contiguous(array, np.float32, *shape)


def _contiguous(array: Array, dtype: type[np.generic], *shape: int) -> Array:
    """Kernels read through raw pointers, so nothing else may reach them."""
    if array.shape != shape:
        raise ValueError(f"Expected an array of shape {shape}, got {array.shape}.")
    return np.ascontiguousarray(array, dtype)
