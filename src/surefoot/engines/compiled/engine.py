"""The `Engine` protocol on top of the kernels."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial, reduce

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, DenseArchitecture
from surefoot.engines.compiled.action_critics import action_values
from surefoot.engines.compiled.epoch import (
    CHUNK,
    EPOCH_OVER,
    GRADIENT,
    OPEN,
    TASK_PITCH,
    EpochWork,
    run_epoch,
)
from surefoot.engines.compiled.fisher import cache_activations, fisher_product
from surefoot.engines.compiled.forward import forward
from surefoot.engines.compiled.layout import (
    ACTOR_INDEX,
    BLOCK,
    NetworkMemory,
    aligned_zeros,
    allocate,
    layout_of,
)
from surefoot.engines.compiled.loss import LossData, term_tables
from surefoot.engines.compiled.optimizer import CompiledOptimizer
from surefoot.engines.compiled.sets import forward_sets
from surefoot.engines.compiled.through_critics import ActionData
from surefoot.engines.compiled.through_sets import prepare_set_fisher, set_fisher_product
from surefoot.engines.compiled.through_time import SequenceData, Trace, allocate_trace
from surefoot.engines.compiled.ties import Ties, ties_of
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
from surefoot.engines.tied_weights import parameter_mirror
from surefoot.maths.distributions import MAX_LOG_STD, MIN_LOG_STD
from surefoot.maths.mirror import Mirror
from surefoot.spaces.observations import Observations

# Less work is over before another thread has woken up. It is in rows times parameters, for a
# forward pass, and a backward pass counts twice as much again.
LEAST_WORK_TO_SHARE = 16_000_000

# Rows are cut into shards by their number and the model's size alone. Each shard has a gradient.
LEAST_SHARD_ROWS, LEAST_FISHER_SHARD_ROWS = 512, 2048
MOST_SHARDS, MOST_SHARDED_PARAMETERS = 16, 2**26


class ThreadMemory(threading.local):
    """Each thread that uses an engine gets its own: the same weights, with other working memory."""

    def __init__(self, net: NetworkMemory, optimizer: CompiledOptimizer) -> None:
        self.net = net._replace(
            activations=aligned_zeros(len(net.activations)),
            deltas=aligned_zeros(len(net.deltas)),
            readings=net.readings.copy(),
        )
        self.optimizer = optimizer.new_memory()
        self._trace: Trace | None = None

    def trace_for(self, longest: int) -> Trace:
        """With room for sequences of this length."""
        if self._trace is None or len(self._trace.rows) < longest:
            self._trace = allocate_trace(self.net.layers, longest)
        return self._trace


class CompiledEngine:
    """Dense networks with their optimiser. `Engine` documents the methods.

    Work that is large enough is shared among up to `threads`. The results are the same, bit for
    bit, for any number of them.
    """

    def __init__(
        self,
        architecture: DenseArchitecture,
        parameters: Array,
        *,
        optimizer: str = "adam",
        threads: int = 1,
    ) -> None:
        self.architecture, self._names = architecture, list(architecture.networks)
        self._net = net = allocate(architecture, parameters)
        self._layout = layout_of(architecture)
        self._log_std = net.parameters[net.log_std_at : net.log_std_at + architecture.outputs]
        self.optimizer = CompiledOptimizer(architecture, optimizer)
        self._memory = ThreadMemory(net, self.optimizer)
        self._gradients = net.gradient[None]  # one for each shard
        self._most_shards = min(MOST_SHARDS, MOST_SHARDED_PARAMETERS // architecture.size) or 1
        self._threads = threads
        self._helpers = ThreadPoolExecutor(max(threads - 1, 1))  # It starts each when needed.

    def parameters(self, network: str | None = None) -> Array:
        return self._net.parameters.take(self._positions(network))

    def set_parameters(self, network: str, parameters: Array) -> None:
        self._net.parameters[self._positions(network)] = parameters
        self._log_std.clip(MIN_LOG_STD, MAX_LOG_STD, out=self._log_std)

    def log_std(self) -> Array:
        return self._net.parameters.take(self._layout.log_std_positions)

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
        *,
        logits: bool = False,
    ) -> tuple[Array, Array]:
        """With `logits`, the actor's outputs are neither masked nor normalised."""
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
        heads = self._net.heads if network == ACTOR and not logits else self._net.heads[:0]
        model = self._layout.paths[network], heads, self._net.parameters
        sets = self._layout.sets

        def run(rows: Array) -> None:
            block = self._memory.net.activations
            if sets is None:
                forward(*model, block, numbers, masks, rows, times, carried, outputs)
            elif len(rows):  # With no cell, they are consecutive.
                own, plans = slice(rows[0], rows[-1] + 1), sets[self._names.index(network) :]
                samples = numbers[own], masks[own], outputs[own]
                forward_sets(self._net.layers, plans, heads, self._net.parameters, block, *samples)

        if times.any():
            run(order)
        else:
            self._share_rows(run, order)
        return outputs, carried

    def action_values(self, critic: str, observations: Observations, actions: Array) -> Array:
        numbers = self._checked_observations(observations).numbers
        count, index, sets = len(numbers), self._names.index(critic), self._layout.sets
        actions = _contiguous(actions, np.float32, count, self.architecture.action_size)
        values = np.empty(count, np.float32)

        def run(rows: Array) -> None:
            action_values(self._memory.net, sets, index, numbers, actions, rows, values)

        self._share_rows(run, np.arange(count))
        return values

    def measure(self, batch: Batch, terms: Sequence[Term]) -> Means:
        work, _ = self._run(batch, terms, _whole(batch), None, backward=False)
        return named_means(terms, work.means[0])

    def gradient(self, batch: Batch, terms: Sequence[Term]) -> tuple[Means, Array]:
        work, _ = self._run(batch, terms, _whole(batch), None, backward=True)
        names = self._names[slice(*work.networks)]
        positions = np.concatenate(list(map(self._positions, names)))
        return named_means(terms, work.means[0]), work.gradients[0].take(positions)

    def fisher_product(self, observations: Observations) -> Callable[[Array], Array]:
        assert not self.architecture.trunk
        assert not self.architecture.state_size
        numbers, _, masks = self._checked_observations(observations)
        net, count = self._net, len(numbers)
        blocks, shards, sets = math.ceil(count / BLOCK), 1, self._layout.sets
        if sets is None:
            after_actor = net.layers[net.networks[ACTOR_INDEX]["last"]]
            block_size = after_actor["output_at"]  # The other networks' slots are not needed.
            cache = aligned_zeros(blocks * block_size).reshape(blocks, block_size)
            cache_activations(net, numbers, masks, cache)
        else:
            prepare_set_fisher(net)
        if self._is_worth_sharing(count):
            shards = min(max(count // LEAST_FISHER_SHARD_ROWS, 2), self._most_shards, blocks)
        actor_end = net.networks[ACTOR_INDEX]["end"]
        gradients = [aligned_zeros(actor_end) for _ in range(shards)]
        positions, vector = self._positions(ACTOR), aligned_zeros(actor_end)
        mirror = self._mirror and self._mirror.within(self.architecture.spans[ACTOR])

        def run(shard: int) -> None:
            own = self._memory.net._replace(gradient=gradients[shard])
            part = blocks * shard // shards, blocks * (shard + 1) // shards
            if sets is None:
                fisher_product(own, cache, count, vector, part)
            else:
                samples = np.arange(part[0] * BLOCK, min(part[1] * BLOCK, count))
                set_fisher_product(own, sets, numbers, masks, vector, samples)

        def multiply(direction: Array) -> Array:
            vector[positions] = direction
            self._run_all([partial(run, shard) for shard in range(shards)])
            product = reduce(np.add, gradients).take(positions)
            return mirror.symmetric_part(product) if mirror else product

        return multiply

    def epoch(
        self, batch: Batch, terms: Sequence[Term], minibatches: Minibatches, config: OptimizerConfig
    ) -> EpochReport:
        work, reached = self._run(batch, terms, minibatches, config, backward=True)
        return epoch_report(terms, work.means, work.norms[:reached], len(work.norms))

    def _run(
        self,
        batch: Batch,
        terms: Sequence[Term],
        minibatches: Minibatches,
        config: OptimizerConfig | None,
        *,
        backward: bool,
    ) -> tuple[EpochWork, int]:
        """Go through the minibatches, with steps if there is a `config`. See `run_epoch`."""
        starts, states, longest = self._sequences(batch)
        # A gradient that is asked for by itself is one shard, since no phase would sum more.
        most_shards = self._most_shards if config or not backward else 1
        cuts = _cut_into_shards(minibatches, most_shards, starts, longest)
        work = self._plan(self._loss_data(batch, terms), minibatches.order, cuts, config, backward)

        sets, acting = self._layout.sets, self._action_data(batch)

        def run(place: float) -> int:
            own, sequences = self._memory, None
            if starts is not None:
                sequences = SequenceData(starts, states, own.trace_for(longest))
            return run_epoch(own.net, own.optimizer, sequences, sets, acting, work, place)

        threads = 1
        if self._is_worth_sharing(len(minibatches.order) * (3 if backward else 1)):
            costly = self.optimizer.count_costly_steps(work.layers) if config else 0
            threads = min(self._threads, max(work.tasks[GRADIENT], costly))
        try:
            for thread in range(1, threads):
                self._helpers.submit(run, thread / threads)
            return work, run(0.0)
        finally:
            work.phases[OPEN] = EPOCH_OVER  # which ends the helpers' wait for another phase

    def _plan(
        self,
        data: LossData,
        order: Array,
        cuts: Array,
        config: OptimizerConfig | None,
        backward: bool,
    ) -> EpochWork:
        """The tasks of each phase, and room for their results."""
        count, shards = len(cuts), cuts.shape[1] - 1
        indices = data.terms["network"].tolist()
        first, last = min(indices), max(indices) + 1
        names = self.architecture.in_order(self._names[index] for index in indices)
        first_layer, _, start, _ = self._net.networks[first].tolist()
        _, last_layer, _, end = self._net.networks[last - 1].tolist()
        layers = 0 if first == ACTOR_INDEX else first_layer, last_layer
        gradient_tasks = shards * (1 if self.architecture.trunk else len(names))
        rules, tasks = np.zeros((len(self._names), 3)), (gradient_tasks, 0, 0)
        if config:
            rules[first:last] = [config.rules[name] for name in names]
            chunks = math.ceil((end - start) / CHUNK) if shards > 1 else 0
            tasks = gradient_tasks, chunks, layers[1] - layers[0]
        gradients, size = self._gradients, self._layout.parameter_size
        if len(gradients) < shards:
            gradients = self._gradients = aligned_zeros(shards * size).reshape(shards, size)
        return EpochWork(
            data=data,
            order=order,
            cuts=cuts,
            networks=(first, last),
            layers=layers,
            tasks=tasks,
            backward=backward,
            rules=rules,
            max_grad_norm=float(config.max_grad_norm) if config else math.inf,
            soap_interval=config.soap_interval if config else 1,
            ties=self._ties,
            gradients=gradients,
            shard_means=np.empty((shards, len(data.terms))),
            squares=np.empty(max(tasks) + 1),
            phases=np.zeros(TASK_PITCH * (max(tasks) + 1), np.int64),
            means=np.empty((count, len(data.terms))),
            norms=np.empty(count),
        )

    @cached_property
    def _mirror(self) -> Mirror | None:
        return parameter_mirror(self.architecture)

    @cached_property
    def _ties(self) -> Ties:
        return ties_of(self._layout, self._mirror)

    def _positions(self, network: str | None) -> Array:
        """Where the padded buffers have a network's parameters, or all."""
        positions = self._layout.positions
        return positions[self.architecture.spans[network]] if network else positions

    def _sequences(self, batch: Batch) -> tuple[Array | None, Array, int]:
        """The sequences' starts, their states and the longest's length. No cells, no starts."""
        sizes = [spec.state_size for spec in self.architecture.networks.values()]
        count = len(batch.actions)
        states = np.zeros((len(sizes), count, max(sizes)), np.float32)
        if not any(sizes):
            return None, states, 1
        assert batch.starts is not None
        starts = _contiguous(batch.starts, np.bool_, count)
        firsts = np.union1d(0, np.flatnonzero(starts))  # No other rows' states are read.
        for name, own in batch.states.items():
            states[self._names.index(name), firsts, : own.shape[1]] = own[firsts]
        return starts, states, int(np.diff(firsts, append=count).max())

    def _is_worth_sharing(self, rows: int) -> bool:
        return rows * self.architecture.work >= LEAST_WORK_TO_SHARE

    def _share_rows(self, run: Callable[[Array], None], order: Array) -> None:
        """Call `run` on consecutive pieces of `order`, one for each thread that is worth it."""
        count = len(order)
        threads = self._threads if self._is_worth_sharing(count) else 1
        pieces = [order[count * i // threads : count * (i + 1) // threads] for i in range(threads)]
        self._run_all([partial(run, rows) for rows in pieces])

    def _run_all(self, tasks: list[Callable[[], None]]) -> None:
        """Offer all but the first to the helpers, and take back those that none has begun."""
        if self._threads == 1:
            for task in tasks:
                task()
            return
        offers = [(task, self._helpers.submit(task)) for task in tasks[1:]]
        tasks[0]()
        for task, offer in reversed(offers):
            if offer.cancel():
                task()
        for _, offer in offers:
            if not offer.cancelled():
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

    def _action_data(self, batch: Batch) -> ActionData | None:
        if not self.architecture.has_action_critics:
            return None
        assert batch.bounds is not None
        assert batch.noise is not None
        size = self.architecture.action_size
        bounds = _contiguous(batch.bounds, np.float32, 2, size)
        noise = _contiguous(batch.noise, np.float32, len(batch.actions), size)
        return ActionData(bounds, noise, self._layout.actions_at)


def _whole(batch: Batch) -> Minibatches:
    return Minibatches(np.arange(len(batch.actions)), np.array([0, len(batch.actions)]))


def _cut_into_shards(
    minibatches: Minibatches, most: int, starts: Array | None, longest: int
) -> Array:
    """`EpochWork.cuts`. Where there are sequences, each cut moves on to the start of one."""
    order, edges = minibatches
    firsts, sizes = edges[:-1, None], (edges[1:] - edges[:-1])[:, None]
    shards = min(int(sizes.min()) // max(LEAST_SHARD_ROWS, 2 * longest), most) or 1
    cuts: Array = firsts + sizes * np.arange(shards + 1) // shards
    if starts is not None and shards > 1:
        places = np.flatnonzero(starts[order])
        cuts[:, 1:-1] = places[np.searchsorted(places, cuts[:, 1:-1])]
    return cuts


def _contiguous(array: Array, dtype: type[np.generic], *shape: int) -> Array:
    """Kernels read through raw pointers, so nothing else may reach them."""
    if array.shape != shape:
        raise ValueError(f"Expected an array of shape {shape}, got {array.shape}.")
    return np.ascontiguousarray(array, dtype)
