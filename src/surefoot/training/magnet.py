"""A pull towards the running average of the policy, which keeps self-play from going in circles.

Where each strategy is beaten by another, gradient steps spiral outwards from the equilibrium. A
penalty on the KL from a fixed policy, the magnet, makes them converge (Sokota et al. 2023, arXiv
2206.05825). This magnet follows the policy, so it does not bias where they end.
"""

from surefoot.algorithms.advantages import REWARD, Experience
from surefoot.engines.architecture import ACTOR
from surefoot.engines.protocol import Engine
from surefoot.maths.distributions import log_probabilities
from surefoot.policy.container import StoredData

RATE = 0.1  # at which the magnet's weights follow the actor's, in each update


class Magnet:
    """`engine` is its own, and starts with the policy's weights."""

    def __init__(self, engine: Engine, coef: float) -> None:
        self._engine, self._coef = engine, coef

    def pull(self, experience: Experience, policy: Engine) -> Experience:
        """Take coef · log(π_old / π_magnet) off each advantage, in their standard deviations."""
        own, batch = self._engine, experience.batch
        weights = own.parameters(ACTOR)
        own.set_parameters(ACTOR, weights + RATE * (policy.parameters(ACTOR) - weights))
        outputs, _ = own.forward(ACTOR, batch.observations, batch.states[ACTOR], batch.starts)
        heads = own.architecture.heads
        log_ratios = log_probabilities(heads, *batch.old, batch.actions)
        log_ratios -= log_probabilities(heads, outputs, own.log_std(), batch.actions)
        spread = experience.channels[REWARD].advantages.std()
        penalties = self._coef * spread * log_ratios
        return experience._replace(penalties=penalties.astype(outputs.dtype))

    def stored(self) -> StoredData:
        """Its piece of a checkpoint."""
        return StoredData({}, {"magnet": self._engine.parameters(ACTOR)})

    def restore(self, training: StoredData) -> None:
        """Take it from a checkpoint, if that has it."""
        if "magnet" in training.tensors:
            self._engine.set_parameters(ACTOR, training.tensors["magnet"])
