"""A rollout as a recurrent network learns from it: in sequences, each with its first state."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.protocol import Batch, CellStates, Engine, Memory, Minibatches
from surefoot.spaces import Observations

T = TypeVar("T")


def first_rows(segment_ends: Array) -> Array:
    """The first step of each segment."""
    return np.append(0, segment_ends[:-1])


def sequence_starts(segment_ends: Array, sequence_length: int) -> Array:
    """Cut each segment into sequences of this length, and a shorter last one."""
    firsts = first_rows(segment_ends)
    times = np.arange(segment_ends[-1]) - np.repeat(firsts, segment_ends - firsts)
    starts: Array = times % sequence_length == 0
    return starts


def unroll_segments(
    unroll: Callable[[Observations, Array, Array], tuple[T, Array]],
    observations: Observations,
    segment_ends: Array,
    first_states: Array,
) -> tuple[T, CellStates]:
    """Run the actor or the critic through each whole segment, from its row of `first_states`."""
    firsts, count = first_rows(segment_ends), segment_ends[-1]
    starts, before = np.zeros(count, bool), np.zeros((count, first_states.shape[1]), np.float32)
    starts[firsts], before[firsts] = True, first_states
    outputs, after = unroll(observations, starts, before)
    before[1:] = after[:-1]
    before[firsts] = first_states
    return outputs, CellStates(before, after[segment_ends - 1])


def unroll_critic_again(engine: Engine, batch: Batch, memory: Memory) -> tuple[Array, Memory]:
    """The values and the critic's states, under the critic as it is now."""
    first_states = memory.critic.before[first_rows(batch.segment_ends)]
    values, states = unroll_segments(
        engine.unroll_critic, batch.observations, batch.segment_ends, first_states
    )
    return values, memory._replace(critic=states)


def final_values(engine: Engine, batch: Batch, memory: Memory) -> Array:
    """V of what each segment's last step returned, with the whole segment in the critic's state."""
    each_alone = np.ones(len(batch.segment_ends), bool)
    return engine.unroll_critic(batch.final_observations, each_alone, memory.critic.final)[0]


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
