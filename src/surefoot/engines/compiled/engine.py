"""The `Engine` protocol on top of the kernels."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, DenseArchitecture
from surefoot.engines.compiled.epoch import DONE, EPOCH_OVER, OFFERED, SCALE, EpochWork, run_epoch
from surefoot.engines.compiled.fisher import cache_activations, fisher_product
from surefoot.engines.compiled.forward import forward
from surefoot.engines.compiled.layout import ACTOR_INDEX, BLOCK, aligned_zeros, allocate, layout_of
from surefoot.engines.compiled.loss import LossData, loss_and_gradient, term_tables
from surefoot.engines.compiled.optimizer import CompiledOptimizer
from surefoot.engines.compiled.through_time import (
    SequenceData,
    Trace,
    allocate_trace,
    sequence_loss,
)
from surefoot.engines.losses import Term
from surefoot.engines.optimizers import OptimizerConfig
from surefoot.engines.protocol import (
    Batch,
    EpochReport,
    Means,
    Minibatches,
    epoch_report,
    named_means,
)
from surefoot.maths.distributions import MAX_LOG_STD, MIN_LOG_STD
from surefoot.spaces.observations import Observations

# A shorter epoch is over before a second thread has woken up.
LEAST_ROWS_TO_SHARE = 512
# The same for a single pass through the network, in rows times parameters.
LEAST_WORK_TO_HALVE = 16_000_000


class CompiledEngine:
    """Dense networks with their optimiser. `Engine` documents the methods.

    With `spare_core`, a second thread takes some of the networks in `epoch`, and half of the rows
    in a forward pass or a Fisher product. The results are the same, bit for bit.
    """

    def __init__(
        self,
        architecture: DenseArchitecture,
        parameters: Array,
        *,
        optimizer: str = "adam",
        spare_core: bool = False,
    ) -> None:
        self.architecture, self._names = architecture, list(architecture.networks)
        self._net = net = allocate(architecture, parameters)
        self._layout = layout_of(architecture)
        self._log_std = net.parameters[net.log_std_at : net.log_std_at + architecture.outputs]
        self.optimizer = CompiledOptimizer(architecture, optimizer)
        # With a block of their own, the other networks can be fitted while the actor is at work.
        self._second_net = net._replace(
            activations=aligned_zeros(len(net.activations)), readings=net.readings.copy()
        )
        self._free_blocks: list[Array] = []  # one for each forward pass that runs at the same time
        self._traces: list[Trace] = []  # one for each thread
        self._helper = ThreadPoolExecutor(1) if spare_core else None

    def parameters(self, network: str | None = None) -> Array:
        return self._net.parameters.take(self._positions(network))

    def set_parameters(self, network: str, parameters: Array) -> None:
        self._net.parameters[self._positions(network)] = parameters
        self._log_std.clip(MIN_LOG_STD, MAX_LOG_STD, out=self._log_std)

    def log_std(self) -> Array:
        return self._log_std.copy()

    def buffers(self) -> dict[str, Array]:
        return {}

    def track_statistics(self, observations: Observations) -> None:
        """Dense layers keep none."""

    def forward(
        self,
        network: str,
        observations: Observations,
        states: Array | None = None,
        starts: Array | None = None,
    ) -> tuple[Array, Array]:
        numbers, _, masks = self._checked_observations(observations)
        count, spec = len(numbers), self.architecture.networks[network]
        outputs = np.empty((count, spec.outputs), np.float32)
        carried = np.zeros((count, spec.state_size), np.float32)
        if states is not None:
            carried[:] = states
        order, times = np.arange(count), np.zeros(count, np.intp)
        if spec.cell and starts is not None:
            times = order - np.maximum.accumulate(order * starts)
            order = np.argsort(times, kind="stable")
        heads = self._net.heads if network == ACTOR else self._net.heads[:0]
        model = self._layout.paths[network], heads, self._net.parameters

        def run(rows: Array) -> None:
            try:
                block = self._free_blocks.pop()
            except IndexError:
                block = aligned_zeros(self._layout.block_size)
            forward(*model, block, numbers, masks, rows, times, carried, outputs)
            self._free_blocks.append(block)

        if self._helper and self._worth_halving(count) and not spec.cell:
            self._run_both(partial(run, order[: count // 2]), partial(run, order[count // 2 :]))
        else:
            run(order)
        return outputs, carried

    def measure(self, batch: Batch, terms: Sequence[Term]) -> Means:
        return self._run_loss(batch, terms, backward=False)

    def gradient(self, batch: Batch, terms: Sequence[Term]) -> tuple[Means, Array]:
        means = self._run_loss(batch, terms, backward=True)
        names = self._names[slice(*self._networks_of(terms))]
        return means, self._net.gradient.take(np.concatenate(list(map(self._positions, names))))

    def fisher_product(self, observations: Observations) -> Callable[[Array], Array]:
        assert not self.architecture.trunk
        assert not self.architecture.state_size
        numbers, _, masks = self._checked_observations(observations)
        net, count = self._net, len(numbers)
        after_actor = net.layers[net.networks[ACTOR_INDEX]["last"]]
        block_size = after_actor["output_at"]  # The other networks' slots are not needed.
        cache = aligned_zeros(math.ceil(count / BLOCK) * block_size).reshape(-1, block_size)
        cache_activations(net, numbers, masks, cache)
        gradient, deltas = aligned_zeros(len(net.gradient)), aligned_zeros(len(net.deltas))
        second_net = net._replace(gradient=gradient, deltas=deltas)
        positions, vector = self._positions(ACTOR), aligned_zeros(len(net.parameters))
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

    def epoch(
        self, batch: Batch, terms: Sequence[Term], minibatches: Minibatches, config: OptimizerConfig
    ) -> EpochReport:
        first, last = self._networks_of(terms)
        first_offered = last if self.architecture.trunk else first + 1
        rules = np.zeros((len(self._names), 3))
        rules[first:last] = [config.rules[name] for name in self._names[first:last]]
        count = len(minibatches.edges) - 1
        work = EpochWork(
            optimizer=self.optimizer.memory,
            data=self._loss_data(batch, terms),
            sequences=self._sequence_data(batch),
            minibatches=minibatches,
            rules=rules,
            max_grad_norm=float(config.max_grad_norm),
            networks=(first, first_offered, last),
            means=np.empty((count, len(terms))),
            norms=np.empty(count),
            turns=np.zeros(DONE + 1, np.int64),
            shared=np.full(SCALE + 1, math.nan),
        )
        is_leading = first == ACTOR_INDEX
        run = partial(run_epoch, self._net if is_leading else self._second_net, self._second_net)
        is_long = len(minibatches.order) >= LEAST_ROWS_TO_SHARE
        try:
            if self._helper and is_leading and first_offered < last and is_long:
                self._helper.submit(run, work, True)
            reached = run(work, False)
        finally:
            work.turns[OFFERED] = EPOCH_OVER  # which ends the helper's wait for another turn
        return epoch_report(terms, work.means, work.norms[:reached], count)

    def _positions(self, network: str | None) -> Array:
        """Where the padded buffers have a network's parameters, or all."""
        positions = self._layout.positions
        return positions[self.architecture.spans[network]] if network else positions

    def _networks_of(self, terms: Sequence[Term]) -> tuple[int, int]:
        """The range of their indices."""
        names = self.architecture.in_order(term.network for term in terms)
        return self._names.index(names[0]), self._names.index(names[-1]) + 1

    def _run_loss(self, batch: Batch, terms: Sequence[Term], *, backward: bool) -> Means:
        means, rows = np.empty(len(terms)), np.arange(len(batch.actions))
        data, networks = self._loss_data(batch, terms), self._networks_of(terms)
        if sequences := self._sequence_data(batch):
            sequence_loss(self._net, data, sequences[0], rows, networks, backward, means)
        else:
            loss_and_gradient(self._net, data, rows, networks, backward, means)
        return named_means(terms, means)

    def _sequence_data(self, batch: Batch) -> tuple[SequenceData, SequenceData] | None:
        """One for each thread, if any network has a cell."""
        sizes = [spec.state_size for spec in self.architecture.networks.values()]
        if not any(sizes):
            return None
        assert batch.starts is not None
        count = len(batch.actions)
        starts = _contiguous(batch.starts, np.bool_, count)
        firsts = np.union1d(0, np.flatnonzero(starts))
        states = np.zeros((len(sizes), count, max(sizes)), np.float32)  # read only at the firsts
        for name, own in batch.states.items():
            states[self._names.index(name), firsts, : own.shape[1]] = own[firsts]
        longest = int(np.diff(firsts, append=count).max())
        if not self._traces or len(self._traces[0].rows) < longest:
            self._traces = [allocate_trace(self._net.layers, longest) for _ in range(2)]
        leading, helping = (SequenceData(starts, states, trace) for trace in self._traces)
        return leading, helping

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

    def _checked_observations(self, observations: Observations) -> Observations:
        numbers, pixels, masks = observations
        count, flags = len(numbers), self.architecture.mask_size if masks.shape[1] else 0
        return Observations(
            _contiguous(numbers, np.float32, count, self.architecture.inputs),
            _contiguous(pixels, np.uint8, count, 0),
            _contiguous(masks, np.bool_, count, flags),
        )

    def _loss_data(self, batch: Batch, terms: Sequence[Term]) -> LossData:
        numbers, _, masks = self._checked_observations(batch.observations)
        count, outputs = len(numbers), self.architecture.outputs
        return LossData(
            numbers,
            masks,
            _contiguous(batch.actions, np.float32, count, self.architecture.action_size),
            _contiguous(batch.old.outputs, np.float32, count, outputs),
            _contiguous(batch.old.log_std, np.float32, outputs),
            *term_tables(terms, self._names, count),
        )


def _contiguous(array: Array, dtype: type[np.generic], *shape: int) -> Array:
    """Kernels read through raw pointers, so nothing else may reach them."""
    if array.shape != shape:
        raise ValueError(f"Expected an array of shape {shape}, got {array.shape}.")
    return np.ascontiguousarray(array, dtype)
