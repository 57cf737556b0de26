"""A whole epoch of gradient steps in one call, on one thread or two.

Networks that share no trunk meet only in the gradient's norm. So the leading thread works on the
first, and offers each turn of the others to a helper. It takes back a turn that the helper has not
begun, so a helper that is late or absent holds up nothing and changes no result.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import bool_

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inner, reduction
from surefoot.engines.compiled.adam import StepSettings
from surefoot.engines.compiled.intrinsics import Pointer, at, raise_to, read, relax
from surefoot.engines.compiled.layout import NetworkMemory
from surefoot.engines.compiled.loss import LossData, loss_and_gradient
from surefoot.engines.compiled.optimizer import OptimizerMemory, step_network
from surefoot.engines.compiled.through_time import SequenceData, sequence_loss
from surefoot.engines.protocol import Minibatches

LEADING, HELPING = 0, 1  # the two shares of the networks

# Places in `EpochWork.turns` and in `EpochWork.shared`, a cache line apart.
OFFERED, TAKEN, DONE = 0, 8, 16
SQUARES, SCALE = 8, 16
EPOCH_OVER = 2**62


class EpochWork(NamedTuple):
    """The work, and what the threads tell each other about it."""

    optimizer: OptimizerMemory
    data: LossData
    sequences: tuple[SequenceData, SequenceData] | None  # for each share
    minibatches: Minibatches
    rules: Array  # (networks, 3): each one's `StepRule`
    max_grad_norm: float
    networks: tuple[int, int, int]  # Share s has those from entry s up to entry s + 1.
    means: Array  # Row i gets the means of minibatch i's terms,
    norms: Array  # and entry i its gradient's norm.
    turns: Array  # how many turns are offered, taken and done
    shared: Array  # the offered turn's result, and the scale of the gradient. NaN at first.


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
    share: int,
    i: int,
) -> None:
    """That of minibatch i. Numba compiles only the branch that the type of `sequences` selects."""
    order, edges = work.minibatches
    rows, means = order[edges[i] : edges[i + 1]], work.means[i]
    networks = work.networks[share], work.networks[share + 1]
    if sequences is None:
        loss_and_gradient(net, work.data, rows, networks, bool_(True), means)
    else:
        sequence_loss(net, work.data, sequences[share], rows, networks, bool_(True), means)


@inner
def take_turn(net: NetworkMemory, work: EpochWork, share: int, i: int) -> float:
    """For a share's networks, take the step of minibatch i - 1, then find the gradient of i.

    Returns that gradient's sum of squares. There is no step while the shared scale is NaN.
    """
    first, last, scale = work.networks[share], work.networks[share + 1], work.shared[SCALE]
    if math.isfinite(scale):
        for network in range(first, last):
            rule = work.rules[network]
            step = StepSettings(rule[0], rule[1], rule[2], scale)
            step_network(net, work.optimizer, network, step, share)
    if i == len(work.norms):
        return 0.0
    find_gradient(net, work, work.sequences, share, i)
    start, end = net.networks[first].start, net.networks[last - 1].end
    return sum_of_squares(at(net.gradient, start), end - start)


@inner
def take_offered_turn(net: NetworkMemory, work: EpochWork, i: int) -> bool:
    """Take the offered turn i. False if the other thread has."""
    if not raise_to(work.turns, TAKEN, i + 1):
        return False
    work.shared[SQUARES] = take_turn(net, work, as_int(HELPING), i)
    raise_to(work.turns, DONE, i + 1)
    return True


@inner
def run_minibatches(net: NetworkMemory, second: NetworkMemory, work: EpochWork) -> int:
    """Go through the minibatches, and return how many were reached before a term's limit."""
    count, terms = len(work.norms), work.data.terms
    has_offers = work.networks[HELPING] < work.networks[HELPING + 1]
    for i in range(count + 1):
        if has_offers:
            raise_to(work.turns, OFFERED, i + 1)
        squares = take_turn(net, work, as_int(LEADING), i)
        if has_offers:
            take_offered_turn(second, work, i)
            while read(work.turns, DONE) <= i:
                relax()
            squares += work.shared[SQUARES]
        if i == count:
            break
        for k in range(len(terms)):
            if work.means[i, k] > terms[k].limit:
                return i
        norm = work.norms[i] = math.sqrt(squares)
        finite = math.isfinite(norm)
        scale = min(1.0, work.max_grad_norm / (norm + 1e-6))
        work.shared[SCALE] = scale if finite else np.nan
        work.optimizer.moments.steps[0] += finite
    return count


@concurrent_kernel
def run_epoch(net: NetworkMemory, second: NetworkMemory, work: EpochWork, helping: bool) -> int:
    """Take a step for each minibatch, and return how many were reached before a term's limit.

    With `helping`, help the thread that does, and return the number of turns taken.
    `second` is `net` with a block of its own. A step that is not finite is skipped.
    """
    if not helping:
        return run_minibatches(net, second, work)
    taken = earlier = offered = as_int(0)
    while offered < EPOCH_OVER:
        if offered > earlier and take_offered_turn(second, work, offered - 1):
            taken += 1
        relax()
        earlier, offered = offered, read(work.turns, OFFERED)
    return taken
