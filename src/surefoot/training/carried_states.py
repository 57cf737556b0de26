"""The states of a model's cells, carried from one rollout to the next.

The learner runs each network through every rollout anyway, with the weights that collected it. So
it knows the state that the actor ended on, and gives it to the collectors with the next policy.
They keep none between rollouts, and a worker that restarts has none to lose.
"""

import numpy as np

from surefoot.algorithms.advantages import Unrolled, unroll_segments
from surefoot.core.arrays import Array
from surefoot.engines.architecture import Architecture
from surefoot.engines.protocol import Engine
from surefoot.policy.container import StoredData
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.spaces import Observations


class CarriedStates:
    """Each network's state in each environment, after its latest step. Q's critics have none."""

    def __init__(self, architecture: Architecture, n_envs: int) -> None:
        # The arrays are replaced, never changed. Without a cell they have no columns.
        self.by_network: dict[str, Array] = {
            name: np.zeros((n_envs, spec.state_size), np.float32)
            for name, spec in architecture.networks.items()
            if not spec.actions
        }

    def unroll(
        self, engine: Engine, buffer: RolloutBuffer, observations: Observations
    ) -> dict[str, Unrolled]:
        """Run each network through the next rollout, and keep the states at its end."""
        passes, ends = {}, buffer.segment_ends
        for name, states in self.by_network.items():
            first_states = buffer.carried_in(states)
            passes[name] = unroll_segments(engine, name, observations, ends, first_states)
            self.by_network[name] = buffer.carried_out(states, passes[name].final_states)
        return passes

    def stored(self) -> StoredData:
        """The states, as part of a checkpoint."""
        named = self.by_network.items()
        return StoredData({}, {f"states.{name}": states for name, states in named if states.size})

    def restore(self, training: StoredData) -> None:
        """Take whichever of them a checkpoint has."""
        for name, states in self.by_network.items():
            self.by_network[name] = training.tensors.get(f"states.{name}", states)
