"""What an algorithm may ask of an engine. Arrays are float32 and parameters are unpadded."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import Architecture
from surefoot.engines.losses import Term
from surefoot.engines.optimizers import Optimizer, OptimizerConfig
from surefoot.spaces.observations import Observations

Means = dict[str, float]  # of each term over some samples, by its name and without its weight


class Distribution(NamedTuple):
    """The action distribution in each of N states."""

    outputs: Array  # (N, outputs): a Gaussian's means, a categorical's log π, a Bernoulli's logits
    log_std: Array  # (outputs,): zero outside Gaussian heads


class Batch(NamedTuple):
    """The N samples that a loss is taken over."""

    observations: Observations  # normalised
    actions: Array  # (N, action_size), as sampled
    old: Distribution  # π_old, which the terms compare π with
    # The model's that gave π_old, if any did. With dropout, π_old is found anew for each draw.
    old_parameters: Array | None = None
    # A network with a cell runs through sequences, and each sequence starts from a stored state.
    starts: Array | None = None  # (N,) bool
    states: Mapping[str, Array] = {}  # (N, state_size) for each network: before each step
    # The terms of a model with critics of actions need these two.
    bounds: Array | None = None  # (2, action_size): the lowest and the highest sample that counts
    noise: Array | None = None  # (N, action_size): the ε of each action μ + σ ε that a term draws


class Minibatches(NamedTuple):
    """Minibatch i is the rows `order[edges[i]:edges[i + 1]]`. They may span several epochs.

    For a recurrent network it holds whole sequences, each with its steps in order.
    """

    order: Array
    edges: Array


class EpochReport(NamedTuple):
    """What one pass over the minibatches did."""

    means: Means  # each minibatch measured before its step
    grad_norm: float  # mean over the steps taken, before clipping
    steps: int
    skipped: int  # steps not taken because their gradient was not finite
    stopped_early: bool  # at a term's limit
    auxiliary_loss: float = 0.0


class Engine(Protocol):
    """A model's networks and their optimiser. A loss runs only the networks that its terms name.

    An engine may keep a copy of a `Batch`, or of observations that come with `starts`, for as long
    as it gets the same `Observations` object. So their arrays are replaced, never changed.

    With a symmetry, gradients, Fisher products and steps keep to `tied_weights.py`'s ties.
    """

    @property
    def architecture(self) -> Architecture:
        """What the networks are, and what their parameters mean."""

    @property
    def optimizer(self) -> Optimizer:
        """What takes the steps of `epoch`."""

    def parameters(self, network: str | None = None) -> Array:
        """A copy of the architecture's flat vector, or of one network's span in it."""

    def set_parameters(self, network: str, parameters: Array) -> None:
        """Replace one network's, holding log σ within its bounds."""

    def log_std(self) -> Array:
        """That of a `Distribution`."""

    def buffers(self) -> dict[str, Array]:
        """A copy of what the networks hold besides their parameters."""

    def track_statistics(self, observations: Observations) -> None:
        """Let layers such as batch norm see these states. At any other time they are frozen."""

    def forward(
        self,
        network: str,
        observations: Observations,
        states: Array | None = None,
        starts: Array | None = None,
    ) -> tuple[Array, Array]:
        """A network's outputs (N, outputs), and its cell's state after each row (N, state_size).

        The actor's outputs are those of a `Distribution`. Each row begins from its row of `states`,
        or from zeros. With `starts`, only row 0 and the rows that it marks do, and each of the
        others goes on from the row before it. Without a cell, states have no columns.
        """

    def action_values(self, critic: str, observations: Observations, actions: Array) -> Array:
        """Q(s, a) by a critic of actions, (N,). Each is a position among its bins."""

    def measure(self, batch: Batch, terms: Sequence[Term]) -> Means:
        """The terms over the whole batch."""

    def gradient(self, batch: Batch, terms: Sequence[Term]) -> tuple[Means, Array]:
        """The same, and the loss's gradient by the parameters of the terms' networks."""

    def fisher_product(self, observations: Observations) -> Callable[[Array], Array]:
        """v -> H v, with H the Hessian of the mean KL over these states, for a separate actor.

        The function holds until the actor's parameters change.
        """

    def epoch(
        self, batch: Batch, terms: Sequence[Term], minibatches: Minibatches, config: OptimizerConfig
    ) -> EpochReport:
        """Step the terms' networks down the loss, once for each minibatch.

        If no term names the actor and no trunk is shared, another thread may use the actor.
        """


def named_means(terms: Sequence[Term], means: Array) -> Means:
    """From an array in the order of the terms."""
    return {term.name: mean for term, mean in zip(terms, means.tolist(), strict=True)}


def epoch_report(terms: Sequence[Term], means: Array, norms: Array, count: int) -> EpochReport:
    """From the terms in each of `count` minibatches, and the gradient norm of each one reached."""
    taken, reached = norms[np.isfinite(norms)], len(norms)
    with np.errstate(invalid="ignore", over="ignore"):
        overall = named_means(terms, means[: max(reached, 1)].mean(axis=0))
    grad_norm = float(taken.mean()) if len(taken) else math.nan
    return EpochReport(overall, grad_norm, len(taken), reached - len(taken), reached < count)


def combine(epochs: Sequence[EpochReport]) -> EpochReport:
    """Several epochs as one: counts are added, and means are weighted by the steps tried."""
    weights = [max(epoch.steps + epoch.skipped, 1) for epoch in epochs]

    def mean(figures: Sequence[float]) -> float:
        return sum(w * figure for w, figure in zip(weights, figures, strict=True)) / sum(weights)

    return EpochReport(
        {name: mean([epoch.means[name] for epoch in epochs]) for name in epochs[0].means},
        mean([epoch.grad_norm for epoch in epochs]),
        sum(epoch.steps for epoch in epochs),
        sum(epoch.skipped for epoch in epochs),
        epochs[-1].stopped_early,
        mean([epoch.auxiliary_loss for epoch in epochs]),
    )
