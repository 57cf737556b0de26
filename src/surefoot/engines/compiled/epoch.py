"""A whole epoch of gradient steps in one call, on one thread or two.

A separate actor and critic meet only in the gradient's norm. So the leading thread works on the
actor, and offers each of the critic's turns to a helper. It takes back a turn that the helper has
not begun, so a helper that is late or absent holds up nothing and changes no result.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import bool_

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inner, reduction
from surefoot.engines.compiled.intrinsics import Pointer, at, raise_to, read, relax
from surefoot.engines.compiled.layout import NetworkMemory
from surefoot.engines.compiled.loss import KL, VALUE_LOSS, LossData, loss_and_gradient
from surefoot.engines.compiled.optimizer import OptimizerMemory, step_layers
from surefoot.engines.compiled.through_time import SequenceData, sequence_loss
from surefoot.engines.protocol import Minibatches, Objective, OptimizerConfig

# Places in `EpochWork.turns` and in `EpochWork.shared`, a cache line apart. The critic's loss terms
# come first in `shared`.
OFFERED, TAKEN, DONE = 0, 8, 16
SQUARES, SCALE = 8, 16
EPOCH_OVER = 2**62


class EpochWork(NamedTuple):
    """The work, and what the threads tell each other about it."""

    optimizer: OptimizerMemory
    data: LossData
    sequences: tuple[SequenceData, SequenceData] | None  # the actor's and the critic's
    minibatches: Minibatches
    objective: Objective
    config: OptimizerConfig
    layers: tuple[int, int]  # the range to step
    means: Array  # Row i gets minibatch i's loss terms,
    norms: Array  # and entry i its gradient's norm.
    turns: Array  # how many of the critic's turns are offered, taken and done
    shared: Array  # the critic's results, and the scale of the gradient. NaN at first.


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
    work: EpochWork,
    sequences: tuple[SequenceData, SequenceData] | None,
    rows: Array,
    layers: tuple[int, int],
    means: Array,
) -> None:
    """Numba compiles only the branch that the type of `sequences` selects."""
    if sequences is None:
        loss_and_gradient(net, work.data, rows, work.objective, layers, bool_(True), means)
    else:
        own = sequences[0] if layers[0] < net.critic_first else sequences[1]
        sequence_loss(net, work.data, own, rows, work.objective, layers, bool_(True), means)


@inner
def take_turn(
    net: NetworkMemory, work: EpochWork, layers: tuple[int, int], i: int, means: Array
) -> float:
    """For these layers, take the step of minibatch i - 1, then find the gradient of minibatch i.

    Returns that gradient's sum of squares. There is no step while the shared scale is NaN.
    """
    (order, edges), scale = work.minibatches, work.shared[SCALE]
    start = as_int(0) if layers[0] < net.critic_first else net.critic_at
    end = len(net.parameters) if layers[1] > net.critic_first else net.critic_at
    if math.isfinite(scale):
        step_layers(net, work.optimizer, layers, work.config, scale)
    if i + 1 == len(edges):
        return 0.0
    rows = order[edges[i] : edges[i + 1]]
    find_gradient(net, work, work.sequences, rows, layers, means)
    return sum_of_squares(at(net.gradient, start), end - start)


@inner
def take_offered_turn(critic: NetworkMemory, work: EpochWork, i: int) -> bool:
    """Take the critic's turn i. False if the other thread has."""
    if not raise_to(work.turns, TAKEN, i + 1):
        return False
    layers = critic.critic_first, len(critic.layers)
    work.shared[SQUARES] = take_turn(critic, work, layers, i, work.shared[: VALUE_LOSS + 1])
    raise_to(work.turns, DONE, i + 1)
    return True


@inner
def run_minibatches(net: NetworkMemory, critic: NetworkMemory, work: EpochWork) -> int:
    """Go through the minibatches, and return how many were reached before the KL limit."""
    layers, means, norms = work.layers, work.means, work.norms
    separate = net.actor_first == 0 and layers[0] < net.critic_first
    own, count = (layers[0], net.critic_first if separate else layers[1]), len(norms)
    for i in range(count + 1):
        if separate:
            raise_to(work.turns, OFFERED, i + 1)
        squares = take_turn(net, work, own, i, means[min(i, count - 1)])
        if separate:
            take_offered_turn(critic, work, i)
            while read(work.turns, DONE) <= i:
                relax()
        if i == count:
            break
        if separate:
            squares, means[i, VALUE_LOSS] = squares + work.shared[SQUARES], work.shared[VALUE_LOSS]
        if means[i, KL] > work.config.max_kl:
            return i
        norm = norms[i] = math.sqrt(squares)
        finite = math.isfinite(norm)
        scale = min(1.0, work.config.max_grad_norm / (norm + 1e-6))
        work.shared[SCALE] = scale if finite else np.nan
        work.optimizer.moments.steps[0] += finite
    return count


@concurrent_kernel
def run_epoch(net: NetworkMemory, critic: NetworkMemory, work: EpochWork, helping: bool) -> int:
    """Take a step for each minibatch, and return how many were reached before the KL limit.

    With `helping`, help the thread that does, and return the number of turns taken.
    `critic` is `net` with a block of activations of its own. A step that is not finite is skipped.
    """
    if not helping:
        return run_minibatches(net, critic, work)
    taken = earlier = offered = as_int(0)
    while offered < EPOCH_OVER:
        if offered > earlier and take_offered_turn(critic, work, offered - 1):
            taken += 1
        relax()
        earlier, offered = offered, read(work.turns, OFFERED)
    return taken
