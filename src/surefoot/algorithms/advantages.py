"""A rollout as an algorithm gets it, and GAE for each of its reward channels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.losses import Regression
from surefoot.engines.protocol import Batch, Engine
from surefoot.maths.returns import generalized_advantages, td_errors
from surefoot.spaces import Observations

REWARD = "reward"  # the channel of the environment's own reward


class Discounting(NamedTuple):
    """How a channel's later rewards count."""

    gamma: float
    gae_lambda: float
    terminated: Array  # (N,): whether nothing counts after a step


class RewardChannel(NamedTuple):
    """The reward or a cost, and what its critic makes of it. The arrays are (N,)."""

    critic: str  # the network that estimates its return
    rewards: Array  # scaled
    discounting: Discounting
    # These three come from the algorithm's `_estimate`.
    old_values: Array = np.empty(0)  # V before the update
    advantages: Array = np.empty(0)
    targets: Array = np.empty(0)
    multiplier: float = 0.0  # μ, for a cost


class Experience(NamedTuple):
    """A rollout of N steps in K segments, as the networks see it."""

    batch: Batch
    channels: Mapping[str, RewardChannel]
    segment_ends: Array  # (K,): one past each segment's last step
    final_observations: Observations  # what each segment's last step returned
    penalties: Array | float = 0.0  # (N,): taken off the reward's advantages

    @property
    def advantages(self) -> Array:
        """What the policy follows: (Â - Σ μ Â_cost) / (1 + Σ μ). With no limits, simply Â."""
        mixed, total = self.channels[REWARD].advantages - self.penalties, 1.0
        for channel in self.channels.values():
            if channel.multiplier:
                mixed = mixed - channel.multiplier * channel.advantages
                total += channel.multiplier
        return mixed / total


class Unrolled(NamedTuple):
    """A network's pass through a rollout. Without a cell, its states have no columns."""

    outputs: Array  # (N, outputs)
    states: Array  # (N, state_size): before each step
    final_states: Array  # (K, state_size): after each segment's last step


def first_rows(segment_ends: Array) -> Array:
    """The first step of each segment."""
    return np.concatenate([[0], segment_ends[:-1]])


def unroll_segments(
    engine: Engine, network: str, observations: Observations, ends: Array, first_states: Array
) -> Unrolled:
    """Run a network through each whole segment, from its row of `first_states`."""
    firsts, count = first_rows(ends), ends[-1]
    starts = np.zeros(count, bool)
    states = np.zeros((count, first_states.shape[1]), np.float32)
    starts[firsts], states[firsts] = True, first_states
    outputs, after = engine.forward(network, observations, states, starts)
    states[1:] = after[:-1]
    states[firsts] = first_states
    return Unrolled(outputs, states, after[ends - 1])


def with_advantages(
    channel: RewardChannel, values: Array, final_values: Array, ends: Array, critic_target: str
) -> RewardChannel:
    """Add Â and the critic's targets, from V at each step and after each segment's last one."""
    gamma, gae_lambda, terminated = channel.discounting
    next_values = np.roll(values, -1)
    next_values[ends - 1] = final_values
    with np.errstate(invalid="ignore", over="ignore"):  # The engine skips non-finite steps.
        errors = td_errors(channel.rewards, values, next_values, terminated, gamma)
        advantages = generalized_advantages(errors, ends, gamma * gae_lambda)
        targets = values + (advantages if critic_target == "gae" else errors)
        return channel._replace(
            old_values=channel.old_values if len(channel.old_values) else values,
            advantages=advantages.astype(values.dtype),
            targets=targets.astype(values.dtype),
        )


def compute_advantages(
    engine: Engine, experience: Experience, passes: Mapping[str, Unrolled], critic_target: str
) -> Experience:
    """The same for each channel. `passes` are the critics' as they are now."""
    ends, channels = experience.segment_ends, {}
    for name, channel in experience.channels.items():
        outputs, _, final_states = passes[channel.critic]
        finals, _ = engine.forward(channel.critic, experience.final_observations, final_states)
        channels[name] = with_advantages(channel, outputs[:, 0], finals[:, 0], ends, critic_target)
    return experience._replace(channels=channels)


def recompute_advantages(engine: Engine, experience: Experience, critic_target: str) -> Experience:
    """The same once the critics have changed, and with them the states of their cells."""
    batch, ends = experience.batch, experience.segment_ends
    passes, states = {}, dict(batch.states)
    for critic in (channel.critic for channel in experience.channels.values()):
        first_states = states[critic][first_rows(ends)]
        passes[critic] = unroll_segments(engine, critic, batch.observations, ends, first_states)
        states[critic] = passes[critic].states
    experience = experience._replace(batch=batch._replace(states=states))
    return compute_advantages(engine, experience, passes, critic_target)


def value_losses(
    experience: Experience, weight: float = 1.0, clip_range: float = np.inf
) -> list[Regression]:
    """(V - target)² for each channel. Each is reported under its critic's name."""
    return [
        Regression(
            name=channel.critic,
            network=channel.critic,
            weight=weight,
            targets=channel.targets,
            old_values=channel.old_values,
            clip_range=clip_range,
        )
        for channel in experience.channels.values()
    ]
