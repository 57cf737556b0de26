"""What an algorithm may ask of an engine. Arrays are float32 and parameters are unpadded."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from surefoot.core.arrays import Array
from surefoot.core.network import Architecture
from surefoot.core.objective import Objective


class Distribution(NamedTuple):
    """The action distribution in each of N states."""

    outputs: Array  # (N, outputs): means, or log-probabilities, according to the head
    log_std: Array  # (outputs,): zero outside Gaussian heads


class Batch(NamedTuple):
    """N steps to learn from, and what the network made of them before the update."""

    observations: Array  # (N, inputs), normalised
    actions: Array  # (N, action_size), as sampled
    advantages: Array  # (N,)
    targets: Array  # (N,)
    old_values: Array  # (N,)
    old: Distribution


class Losses(NamedTuple):
    """Means over samples of the terms of an `Objective`, without their coefficients."""

    surrogate: float
    kl: float
    entropy: float
    clip_fraction: float
    value_loss: float


class StepRule(NamedTuple):
    """How a gradient becomes an Adam step."""

    actor_rate: float
    critic_rate: float
    max_grad_norm: float = math.inf
    max_kl: float = math.inf  # The epoch ends at the first minibatch whose KL is above this.


class EpochReport(NamedTuple):
    """What one pass over the minibatches did."""

    losses: Losses  # each minibatch measured before its step
    grad_norm: float  # mean over the steps taken, before clipping
    steps: int
    skipped: int  # steps not taken because their gradient was not finite
    stopped_early: bool


class Minibatches(NamedTuple):
    """Minibatch i is the rows `order[edges[i]:edges[i + 1]]`."""

    order: Array
    edges: Array


class AdamState(NamedTuple):
    """Adam's moments, in the order of the parameters, and its step count."""

    first: Array
    second: Array
    steps: int


class Engine(Protocol):
    """An actor, a critic and their optimiser."""

    architecture: Architecture

    def parameters(self) -> Array:
        """A copy of all parameters, as the architecture's flat vector."""

    def actor_parameters(self) -> Array:
        """A copy of the leading `architecture.actor_size` parameters."""

    def set_actor_parameters(self, parameters: Array) -> None:
        """Replace those, holding log σ within its bounds."""

    def adam_state(self) -> AdamState:
        """A copy of the optimiser's state."""

    def values(self, observations: Array) -> Array:
        """V(s) for each row."""

    def distribution(self, observations: Array) -> Distribution:
        """π(·|s) for each row."""

    def actor_losses(self, batch: Batch, objective: Objective) -> Losses:
        """The actor's terms of the loss over the whole batch. The critic is not run."""

    def actor_gradient(self, batch: Batch, objective: Objective) -> tuple[Losses, Array]:
        """The same terms, and their loss's gradient by the parameters of a separate actor."""

    def fisher_product(self, observations: Array) -> Callable[[Array], Array]:
        """v -> H v, with H the Hessian of the mean KL over these states, for a separate actor.

        The function holds until the actor's parameters change.
        """

    def critic_epoch(self, batch: Batch, minibatches: Minibatches, rate: float) -> EpochReport:
        """One Adam step down a separate critic's squared error for each minibatch.

        One thread may run this while another calls the actor's methods.
        """

    def epoch(
        self, batch: Batch, minibatches: Minibatches, objective: Objective, rule: StepRule
    ) -> EpochReport:
        """One Adam step down the loss for each minibatch."""


def combine(epochs: Sequence[EpochReport]) -> EpochReport:
    """Several epochs as one: counts are added, and means are weighted by the steps tried."""
    weights = [max(epoch.steps + epoch.skipped, 1) for epoch in epochs]

    def mean(terms: Sequence[float]) -> float:
        return sum(w * term for w, term in zip(weights, terms, strict=True)) / sum(weights)

    return EpochReport(
        Losses(*map(mean, zip(*(epoch.losses for epoch in epochs), strict=True))),
        mean([epoch.grad_norm for epoch in epochs]),
        sum(epoch.steps for epoch in epochs),
        sum(epoch.skipped for epoch in epochs),
        epochs[-1].stopped_early,
    )
