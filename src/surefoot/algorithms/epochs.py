"""Passes over a batch in random minibatches: of single steps, or of a cell's whole sequences."""

import math
from collections.abc import Sequence

import numpy as np

from surefoot.algorithms.advantages import first_rows
from surefoot.core.arrays import Array
from surefoot.engines.losses import Term
from surefoot.engines.optimizers import OptimizerConfig
from surefoot.engines.protocol import Batch, Engine, EpochReport, Minibatches

# A call of the engine has a fixed cost, but Ctrl-C has to wait for its end.
MOST_JOINED_ROWS = 32_768


def run_epochs(
    engine: Engine,
    batch: Batch,
    terms: Sequence[Term],
    config: OptimizerConfig,
    *,
    epochs: int,
    batch_size: int | None,
    rng: np.random.Generator,
) -> list[EpochReport]:
    """Step down the loss for so many epochs, or up to a term's limit. Short ones share a call."""
    has_limit = any(term.limit < math.inf for term in terms)
    per_call = 1 if has_limit else max(1, MOST_JOINED_ROWS // len(batch.actions))
    reports = []
    for done in range(0, epochs, per_call):
        minibatches = minibatches_of(batch, batch_size, rng, min(per_call, epochs - done))
        reports.append(engine.epoch(batch, terms, minibatches, config))
        if reports[-1].stopped_early:
            break
    return reports


def minibatches_of(
    batch: Batch, batch_size: int | None, rng: np.random.Generator, epochs: int = 1
) -> Minibatches:
    """Random minibatches for each epoch. With no `batch_size`, each is the whole batch."""
    if batch.starts is None:
        return make_minibatches(len(batch.actions), batch_size, rng, epochs)
    return make_sequence_minibatches(batch.starts, batch_size, rng, epochs)


def make_minibatches(
    count: int, batch_size: int | None, rng: np.random.Generator, epochs: int = 1
) -> Minibatches:
    """Single steps in random order. A remainder of under half of a minibatch joins the last."""
    size = batch_size or count
    starts = np.arange(max(1, (count + size // 2) // size)) * size
    edges = np.append(np.arange(epochs)[:, None] * count + starts, epochs * count)
    return Minibatches(np.concatenate([rng.permutation(count) for _ in range(epochs)]), edges)


def sequence_starts(segment_ends: Array, sequence_length: int) -> Array:
    """Cut each segment into sequences of this length, and a shorter last one."""
    firsts = first_rows(segment_ends)
    times = np.arange(segment_ends[-1]) - np.repeat(firsts, segment_ends - firsts)
    starts: Array = times % sequence_length == 0
    return starts


def make_sequence_minibatches(
    starts: Array, batch_size: int | None, rng: np.random.Generator, epochs: int
) -> Minibatches:
    """Whole sequences in random order, cut where that comes nearest to equal minibatches."""
    count, firsts = len(starts), np.flatnonzero(starts)
    lengths, size = np.diff(firsts, append=count), batch_size or count
    wanted = np.linspace(0, count, max(1, (count + size // 2) // size) + 1)
    orders, edges = [], []
    for epoch in range(epochs):
        chosen = rng.permutation(len(firsts))
        places = np.append(0, np.cumsum(lengths[chosen]))  # where each begins in the new order
        orders.append(np.arange(count) + np.repeat(firsts[chosen] - places[:-1], lengths[chosen]))
        nearest = np.searchsorted((places[:-1] + places[1:]) / 2, wanted)
        edges.append(epoch * count + places[nearest])
    return Minibatches(np.concatenate(orders), np.unique(edges))
