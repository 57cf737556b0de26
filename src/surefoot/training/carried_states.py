"""A recurrent network's states, carried from one rollout to the next.

The learner runs both cells through every rollout anyway, with the weights that collected it. So it
knows the state that the actor ended on, and gives it to the collectors with the next policy. They
keep none between rollouts, and a worker that restarts has none to lose.
"""

import numpy as np

from surefoot.algorithms.sequences import sequence_starts, unroll_segments
from surefoot.core.arrays import Array
from surefoot.engines.protocol import Distribution, Engine, Memory
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.spaces import Observations


class CarriedStates:
    """Each environment's states after its latest step. The arrays are replaced, never changed."""

    def __init__(self, n_envs: int, state_size: int) -> None:
        self.actor: Array = np.zeros((n_envs, state_size), np.float32)
        self.critic: Array = np.zeros((n_envs, state_size), np.float32)

    def unroll(
        self, engine: Engine, buffer: RolloutBuffer, observations: Observations
    ) -> tuple[Distribution, Array, Memory]:
        """Run actor and critic through the next rollout, and keep the states at its end."""
        ends, length = buffer.segment_ends, engine.architecture.network.sequence_length
        assert length is not None
        distribution, actor = unroll_segments(
            engine.unroll_actor, observations, ends, _first_states(buffer, self.actor)
        )
        values, critic = unroll_segments(
            engine.unroll_critic, observations, ends, _first_states(buffer, self.critic)
        )
        self.actor = _last_states(buffer, self.actor, actor.final)
        self.critic = _last_states(buffer, self.critic, critic.final)
        return distribution, values, Memory(sequence_starts(ends, length), actor, critic)


def _first_states(buffer: RolloutBuffer, carried: Array) -> Array:
    """The state before each segment."""
    return np.where(buffer.segment_is_first[:, None], np.float32(0), carried[buffer.segment_envs])


def _last_states(buffer: RolloutBuffer, carried: Array, final: Array) -> Array:
    """The state after each environment's last segment. One that took no step keeps its own."""
    last_of_env, states = np.diff(buffer.segment_envs, append=-1) != 0, carried.copy()
    states[buffer.segment_envs[last_of_env]] = final[last_of_env]
    return states
