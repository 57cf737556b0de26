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
            engine.unroll_actor, observations, ends, buffer.carried_in(self.actor)
        )
        values, critic = unroll_segments(
            engine.unroll_critic, observations, ends, buffer.carried_in(self.critic)
        )
        self.actor = buffer.carried_out(self.actor, actor.final)
        self.critic = buffer.carried_out(self.critic, critic.final)
        return distribution, values, Memory(sequence_starts(ends, length), actor, critic)
