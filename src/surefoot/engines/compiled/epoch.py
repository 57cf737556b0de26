"""A whole epoch of gradient steps in one call, on any number of threads.

Each minibatch has three phases, and each phase is a fixed list of tasks:

1. The gradient of each shard of its rows, for each network. Networks on one trunk are one task.
2. If there are several shards, the sum of their gradients, in order, for each chunk of parameters.
3. The optimiser's step, for each layer.

The tasks do not depend on the threads, so neither does any result. The leading thread opens each
phase, and does every task that no helper has begun. So a late or absent helper holds up nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inner, reduction
from surefoot.engines.compiled.adam import StepSettings
from surefoot.engines.compiled.dense import transpose_weights
from surefoot.engines.compiled.intrinsics import Pointer, at, raise_to, read, relax, yield_core
from surefoot.engines.compiled.layout import ACTOR_INDEX, NetworkMemory, with_gradient
from surefoot.engines.compiled.loss import LossData, loss_and_gradient, prepare_loss
from surefoot.engines.compiled.optimizer import OptimizerMemory, step_layer
from surefoot.engines.compiled.through_critics import ActionData, action_loss
from surefoot.engines.compiled.through_sets import set_loss
from surefoot.engines.compiled.through_time import SequenceData, sequence_loss
from surefoot.engines.compiled.ties import Ties, symmetrise

GRADIENT, SUM, STEP = range(3)  # Phase p of minibatch i has the number 3 i + p + 1.
CHUNK = 16_384  # parameters in a task of the sum

# `EpochWork.phases` has the open phase's number. Then for each task, a cache line apart, it has the
# latest phase in which a thread took it, and the latest in which it was done.
OPEN, TAKEN, DONE, TASK_PITCH = 0, 16, 24, 16
EPOCH_OVER = 2**62

# A thread that has waited so many turns, some microseconds, lets others have its core.
PATIENCE = 200


class EpochWork(NamedTuple):
    """The work, and what the threads tell each other about it."""

    data: LossData
    order: Array
    cuts: Array  # Shard s of minibatch i is the rows `order[cuts[i, s]:cuts[i, s + 1]]`.
    networks: tuple[int, int]  # the range to run
    layers: tuple[int, int]  # the range to step
    tasks: tuple[int, int, int]  # how many each phase has
    backward: bool  # whether to find gradients at all
    rules: Array  # (networks, 3): each one's `StepRule`
    max_grad_norm: float
    soap_interval: int
    ties: Ties
    gradients: Array  # one for each shard. The first gets their sum.
    shard_means: Array  # (shards, terms)
    squares: Array  # of each task's part of the gradient, summed. The last entry is its scale.
    phases: Array
    means: Array  # Row i gets the means of minibatch i's terms,
    norms: Array  # and entry i its gradient's norm.


@reduction
def sum_of_squares(values: Pointer, count: int) -> float:
    """Σ x², which is infinite or NaN if any x is."""
    total = np.float32(0)
    for i in range(count):
        total += values[i] * values[i]
    return float(total)


@inner
def find_gradient(
    net: NetworkMemory,
    sequences: SequenceData | None,
    sets: Array | None,
    acting: ActionData | None,
    work: EpochWork,
    i: int,
    task: int,
) -> None:
    """A task of minibatch i. Numba compiles no branch for an argument that is None."""
    shards = len(work.shard_means)
    shard, count = task % shards, (work.networks[1] - work.networks[0]) * shards // work.tasks[0]
    first = work.networks[0] + task // shards * count
    networks, own = (first, first + count), with_gradient(net, work.gradients[shard])
    rows = work.order[work.cuts[i, shard] : work.cuts[i, shard + 1]]
    share, means = 1 / (work.cuts[i, shards] - work.cuts[i, 0]), work.shard_means[shard]
    if acting is not None:
        action_loss(own, work.data, sets, acting, rows, networks, share, work.backward, means)
    elif sets is not None:
        set_loss(own, work.data, sets, rows, networks, share, work.backward, means)
    elif sequences is None:
        loss_and_gradient(own, work.data, rows, networks, share, work.backward, means)
    else:
        sequence_loss(own, work.data, sequences, rows, networks, share, work.backward, means)
    if work.backward:
        first_layer = 0 if first == ACTOR_INDEX else net.networks[first].first  # with any trunk
        last_layer = net.networks[first + count - 1].last
        symmetrise(work.ties, at(own.gradient, 0), first_layer, last_layer)
    if work.tasks[STEP] and not work.tasks[SUM]:
        start, end = net.networks[first].start, net.networks[first + count - 1].end
        work.squares[task] = sum_of_squares(at(own.gradient, start), end - start)


@inner
def sum_shards(net: NetworkMemory, work: EpochWork, task: int) -> None:
    """Add one chunk of each later shard's gradient to the first's."""
    start = net.networks[work.networks[0]].start + task * CHUNK
    count = min(CHUNK, net.networks[work.networks[1] - 1].end - start)
    total = at(work.gradients, start)
    for shard in range(1, len(work.shard_means)):
        part = at(total, shard * work.gradients.shape[1])
        for j in range(count):
            total[j] += part[j]
    work.squares[task] = sum_of_squares(total, count)


@inner
def take_step(net: NetworkMemory, optimizer: OptimizerMemory, work: EpochWork, task: int) -> None:
    """Step one layer by its network's rule."""
    layer, network = work.layers[0] + task, work.networks[0]
    while layer >= net.networks[network].last:
        network += 1
    rule = work.rules[network]
    step = StepSettings(rule[0], rule[1], rule[2], work.squares[len(work.squares) - 1])
    step_layer(with_gradient(net, work.gradients[0]), optimizer, layer, step, work.soap_interval)
    symmetrise(work.ties, at(net.parameters, 0), layer, layer + 1)
    transpose_weights(net, layer, layer + 1)


@inner
def wait_for(phases: Array, entry: int, phase: int) -> None:
    """Wait until an entry has reached this phase."""
    turns = 0
    while read(phases, entry) < phase:
        turns += 1
        if turns < PATIENCE:
            relax()
        else:
            yield_core()


@inner
def take_tasks(
    net: NetworkMemory,
    optimizer: OptimizerMemory,
    sequences: SequenceData | None,
    sets: Array | None,
    acting: ActionData | None,
    work: EpochWork,
    phase: int,
    place: float,
) -> int:
    """Do each task of a phase that is not yet taken, and return how many that was.

    A thread always begins at its `place`, a share of the list, so the weights that it works on
    tend to stay in its cache.
    """
    i, kind = (phase - 1) // 3, (phase - 1) % 3
    count, taken = work.tasks[kind], 0
    for turn in range(count):
        task = (int(place * count) + turn) % count
        flag = TAKEN + TASK_PITCH * task
        if read(work.phases, flag) < phase and raise_to(work.phases, flag, phase):
            if kind == GRADIENT:
                find_gradient(net, sequences, sets, acting, work, i, task)
            elif kind == SUM:
                sum_shards(net, work, task)
            else:
                take_step(net, optimizer, work, task)
            raise_to(work.phases, DONE + TASK_PITCH * task, phase)
            taken += 1
    return taken


@inner
def has_passed_a_limit(work: EpochWork, i: int) -> bool:
    """Join the shards' means into those of minibatch i, and compare them with the terms' limits."""
    has_passed = False
    for k in range(len(work.data.terms)):
        mean = 0.0
        for shard in range(len(work.shard_means)):
            mean += work.shard_means[shard, k]
        work.means[i, k] = mean
        has_passed |= mean > work.data.terms[k].limit
    return has_passed


@inner
def prepare_step(optimizer: OptimizerMemory, work: EpochWork, i: int) -> bool:
    """Find the gradient's norm, and the scale that clips it. False if it is not finite."""
    squares = 0.0
    for task in range(work.tasks[SUM] or work.tasks[GRADIENT]):
        squares += work.squares[task]
    norm = work.norms[i] = math.sqrt(squares)
    work.squares[len(work.squares) - 1] = min(1.0, work.max_grad_norm / (norm + 1e-6))
    optimizer.moments.steps[0] += math.isfinite(norm)
    return math.isfinite(norm)


@concurrent_kernel
def run_epoch(
    net: NetworkMemory,
    optimizer: OptimizerMemory,
    sequences: SequenceData | None,
    sets: Array | None,
    acting: ActionData | None,
    work: EpochWork,
    place: float,
) -> int:
    """Take a step for each minibatch, and return how many were reached before a term's limit.

    That is the leading thread, whose `place` is 0. Any other helps it until the epoch is over, and
    returns the number of tasks that it did. The first three arguments have each thread's own
    working memory. A step that is not finite is skipped.
    """
    if place > 0:
        taken = phase = as_int(0)
        while phase < EPOCH_OVER:
            if phase:
                taken += take_tasks(net, optimizer, sequences, sets, acting, work, phase, place)
            wait_for(work.phases, as_int(OPEN), phase + 1)
            phase = read(work.phases, OPEN)
        return taken

    if work.backward:  # The actor's gradient may come through critics that are not stepped.
        transpose_weights(
            net, work.layers[0], work.layers[1] if acting is None else len(net.layers)
        )
    for i in range(len(work.norms)):
        rows = work.order[work.cuts[i, 0] : work.cuts[i, len(work.shard_means)]]
        prepare_loss(net, work.data, rows, work.networks)
        for kind in range(3):
            if kind == SUM and has_passed_a_limit(work, i):
                return i
            if work.tasks[kind] and (kind != STEP or prepare_step(optimizer, work, i)):
                phase = 3 * i + kind + 1
                raise_to(work.phases, OPEN, phase)
                take_tasks(net, optimizer, sequences, sets, acting, work, phase, place)
                for task in range(work.tasks[kind]):
                    wait_for(work.phases, DONE + TASK_PITCH * task, phase)
    return len(work.norms)
