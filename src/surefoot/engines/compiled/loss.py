"""A list of terms and its gradient, over any rows of a batch.

The terms are the rows of a table, so one compilation serves every loss.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import float64

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, inner
from surefoot.engines.compiled import dense, heads
from surefoot.engines.compiled.intrinsics import at
from surefoot.engines.compiled.layout import ACTOR_INDEX, BLOCK, NetworkMemory, TableRow
from surefoot.engines.compiled.matrix import fill_zeros
from surefoot.engines.losses import (
    READS_ENTROPY,
    READS_KL,
    READS_OUTPUT,
    READS_RATIO,
    Term,
    value_and_slope,
)

# `first` and `second` are rows of `LossData.arrays`. The first is used as (x - shift) · scale.
_WHOLE_FIELDS = ("network", "reads", "branch", "first", "second", "standardise", "critic")
_REAL_FIELDS = ("weight", "limit", "clip_range", "shift", "scale")
TERM = np.dtype(
    [(name, np.intp) for name in _WHOLE_FIELDS] + [(name, float) for name in _REAL_FIELDS],
    align=True,
)

READING, SLOPE = 0, 1  # in `NetworkMemory.readings`


class LossData(NamedTuple):
    """A `Batch` and its terms, as kernels read them: contiguous, and float32 but for the masks."""

    observations: Array
    masks: Array
    actions: Array
    old_outputs: Array
    old_log_std: Array
    terms: Array
    arrays: Array  # the terms' own, one to a row


def term_tables(terms: Sequence[Term], networks: list[str], count: int) -> tuple[Array, Array]:
    """The `terms` and `arrays` of a `LossData` with `count` samples."""
    records, arrays = [], [np.zeros(count, np.float32)]  # Row 0 stands in for a missing array.
    for term in terms:
        first, second, *_ = (*range(len(arrays), len(arrays) + len(term.arrays)), 0, 0)
        arrays += term.arrays
        network = networks.index(term.network)
        critic = networks.index(getattr(term, "critic", term.network))
        whole = network, term.reads, term.branch, first, second, term.standardise, critic
        records.append((*whole, term.weight, term.limit, term.clip_range, 0.0, 1.0))
    return np.array(records, TERM), np.array(arrays, np.float32)


@inner
def shift_and_scale(values: Array, rows: Array) -> tuple[float, float]:
    """What standardises the values in these rows. A single one is left as it is."""
    count = len(rows)
    if count < 2:
        return 0.0, 1.0
    mean = squares = 0.0
    for i in range(count):
        mean += values[rows[i]]
    mean /= count
    for i in range(count):
        squares += (values[rows[i]] - mean) * (values[rows[i]] - mean)
    return mean, 1 / (math.sqrt(squares / (count - 1)) + 1e-8)


@inner
def prepare_loss(
    net: NetworkMemory, data: LossData, rows: Array, networks: tuple[int, int]
) -> None:
    """Find what all shards of a minibatch have in common."""
    for k in range(len(data.terms)):
        term = data.terms[k]
        if term.standardise:
            term.shift, term.scale = shift_and_scale(data.arrays[term.first], rows)
    if networks[0] == ACTOR_INDEX:
        heads.prepare_variances(net, data.old_log_std)


@inner
def clear_sums(net: NetworkMemory, data: LossData, networks: tuple[int, int], means: Array) -> None:
    """Those of these networks' terms, and the gradient of log σ."""
    for k in range(len(data.terms)):
        if networks[0] <= data.terms[k].network < networks[1]:
            means[k] = 0.0
    if networks[0] == ACTOR_INDEX:
        fill_zeros(at(net.gradient, net.log_std_at), len(data.old_log_std))


@inner
def run_trunk(net: NetworkMemory, observations: Array, rows: Array) -> None:
    """Put these rows in the block and run any trunk, whose deltas the networks then add to."""
    block, trunk_end = at(net.activations, 0), net.networks[ACTOR_INDEX].first
    dense.gather_observations(block, observations, rows)
    if trunk_end:
        dense.dense_forward(net.layers, as_int(0), trunk_end, net.parameters, block, len(rows))
        features = net.layers[trunk_end - 1]
        fill_zeros(at(net.deltas, features.output_at), len(rows) * features.pitch)


@inner
def add_terms(
    net: NetworkMemory,
    data: LossData,
    network: int,
    layer: TableRow,
    rows: Array,
    share: float,
    backward: bool,
    means: Array,
) -> None:
    """Add a block to the means of one network's terms, and set the deltas of its outputs.

    `layer` says where those outputs are. Each sample weighs `share`.
    """
    table = net.readings
    for i in range(len(rows)):
        new = at(net.activations, layer.output_at + i * layer.pitch)
        if network == ACTOR_INDEX:
            old = at(data.old_outputs, rows[i] * layer.outputs)
            action = at(data.actions, rows[i] * data.actions.shape[1])
            heads.to_distribution(net.heads, new, data.masks, rows[i])
            log_ratio, kl, entropy = heads.compare(net, new, old, at(data.old_log_std, 0), action)
            table[READING, READS_RATIO, i] = math.exp(log_ratio)
            table[READING, READS_KL, i] = kl
            table[READING, READS_ENTROPY, i] = entropy
        table[READING, READS_OUTPUT, i] = new[0]
        for reads in range(table.shape[1]):
            table[SLOPE, reads, i] = 0.0

    for k in range(len(data.terms)):
        term = data.terms[k]
        if term.network == network and term.reads < table.shape[1]:
            mean, weight, reads = means[k], share * term.weight, term.reads
            for i in range(len(rows)):
                first = (data.arrays[term.first, rows[i]] - term.shift) * term.scale
                second = float64(data.arrays[term.second, rows[i]])
                value, slope = value_and_slope(
                    term, table[READING, reads, i], first, second, weight
                )
                mean += share * value
                table[SLOPE, reads, i] += slope
            means[k] = mean

    if not backward:
        return
    fill_zeros(at(net.deltas, layer.output_at), len(rows) * layer.pitch)
    for i in range(len(rows)):
        delta = at(net.deltas, layer.output_at + i * layer.pitch)
        if network == ACTOR_INDEX:
            new = at(net.activations, layer.output_at + i * layer.pitch)
            old = at(data.old_outputs, rows[i] * layer.outputs)
            action = at(data.actions, rows[i] * data.actions.shape[1])
            on_log_prob = table[SLOPE, READS_RATIO, i]
            slopes = on_log_prob, table[SLOPE, READS_KL, i], table[SLOPE, READS_ENTROPY, i]
            heads.differentiate(net, new, old, action, slopes, delta)
        else:
            delta[0] = table[SLOPE, READS_OUTPUT, i]


@inner
def loss_and_gradient(
    net: NetworkMemory,
    data: LossData,
    rows: Array,
    networks: tuple[int, int],
    share: float,
    backward: bool,
    means: Array,
) -> None:
    """Put the terms' means in `means` and, with `backward`, the gradient in `net.gradient`.

    `networks` is the range to run, and each sample weighs `share`. Call `prepare_loss` first.
    """
    block, trunk_end = at(net.activations, 0), net.networks[ACTOR_INDEX].first
    clear_sums(net, data, networks, means)
    for start in range(as_int(0), len(rows), BLOCK):
        some = rows[start : start + BLOCK]
        run_trunk(net, data.observations, some)
        for network in range(networks[1] - 1, networks[0] - 1, -1):
            first, last = net.networks[network].first, net.networks[network].last
            dense.dense_forward(net.layers, first, last, net.parameters, block, len(some))
            add_terms(net, data, network, net.layers[last - 1], some, share, backward, means)
            if backward:
                dense.dense_backward(net, first, last, block, len(some), start > 0)
        if backward:
            dense.dense_backward(net, as_int(0), trunk_end, block, len(some), start > 0)
