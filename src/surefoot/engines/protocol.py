"""What an algorithm may ask of an engine. Arrays are float32 and parameters are unpadded."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import Architecture, Shapes
from surefoot.spaces.observations import Observations

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5  # as in the PPO authors' code and in Stable-Baselines3

OPTIMIZERS = ("adam", "soap")
SOAP_DECAY = 0.97  # of the running means of G Gᵀ and Gᵀ G
SOAP_REFRESH_STEPS = 16
# The power iteration adds this share of the trace to each eigenvalue, so that it has full rank.
SOAP_SHIFT = 1e-5
SOAP_MAX_WIDTH = 384  # A step's cost grows with the cube of a layer's width.


class Distribution(NamedTuple):
    """The action distribution in each of N states."""

    outputs: Array  # (N, outputs): a Gaussian's means, a categorical's log π, a Bernoulli's logits
    log_std: Array  # (outputs,): zero outside Gaussian heads


class CellStates(NamedTuple):
    """The states of one recurrent cell, as it runs through a rollout."""

    before: Array  # (N, state_size): before each step
    final: Array  # (K, state_size): after each segment's last step


class Memory(NamedTuple):
    """What a recurrent network needs to learn from a rollout's sequences in any order."""

    starts: Array  # (N,) bool: whether a sequence starts here. None spans two segments.
    actor: CellStates
    critic: CellStates


class Batch(NamedTuple):
    """A rollout of N steps in K segments as the network sees it, and what it made of them."""

    observations: Observations  # normalised
    actions: Array  # (N, action_size), as sampled
    rewards: Array  # (N,), scaled
    terminated: Array  # (N,)
    gamma: float
    gae_lambda: float
    segment_ends: Array  # (K,): one past each segment's last step
    final_observations: Observations  # what each segment's last step returned
    old_values: Array  # (N,): V before the update
    old: Distribution  # π before the update
    old_parameters: Array  # for a network with dropout, whose π_old depends on the draw
    advantages: Array = np.empty(0)  # (N,), from `compute_advantages`
    targets: Array = np.empty(0)  # (N,): the critic's
    memory: Memory | None = None


class Objective(NamedTuple):
    """The loss, with r = π(a|s) / π_old(a|s) and ε = `clip_range`:

    -mean(min(r Â, clip(r, 1 - ε, 1 + ε) Â)) + kl_coef · KL(π_old ‖ π)
        + vf_coef · mean((V - target)²) - ent_coef · entropy

    V is held within `clip_range_vf` of its value before the update. An infinite range clips
    nothing, so the defaults give the plain surrogate mean(r Â). With `normalize_advantage`, Â is
    standardised over the samples that the mean is taken over.
    """

    clip_range: float = math.inf
    kl_coef: float = 0.0
    ent_coef: float = 0.0
    vf_coef: float = 0.0
    clip_range_vf: float = math.inf
    normalize_advantage: bool = False


class Losses(NamedTuple):
    """Means over samples of the terms of an `Objective`, without their coefficients."""

    surrogate: float
    kl: float
    entropy: float
    clip_fraction: float
    value_loss: float


class OptimizerConfig(NamedTuple):
    """How a gradient becomes a step."""

    actor_rate: float
    critic_rate: float
    max_grad_norm: float = math.inf
    max_kl: float = math.inf  # The epoch ends at the first minibatch whose KL is above this.
    weight_decay: float = 0.0  # as in AdamW, for every parameter but log σ
    actor_epsilon: float = ADAM_EPSILON  # also for a trunk. The critic always has the default.


class EpochReport(NamedTuple):
    """What one pass over the minibatches did."""

    losses: Losses  # each minibatch measured before its step
    grad_norm: float  # mean over the steps taken, before clipping
    steps: int
    skipped: int  # steps not taken because their gradient was not finite
    stopped_early: bool
    auxiliary_loss: float = 0.0


class Minibatches(NamedTuple):
    """Minibatch i is the rows `order[edges[i]:edges[i + 1]]`. They may span several epochs.

    For a recurrent network it holds whole sequences, each with its steps in order.
    """

    order: Array
    edges: Array


class OptimizerState(NamedTuple):
    """Adam's moments, in the order of the parameters, its step count, and what SOAP adds."""

    first: Array
    second: Array
    steps: int
    # For "NAME.outputs" and "NAME.inputs" of each weight matrix: the statistic and Q, (2, n, n).
    soap: Mapping[str, Array] = {}


def soap_shapes(architecture: Architecture, optimizer: str) -> Shapes:
    """The weight matrices that take SOAP's steps. All other parameters take Adam's."""
    return {
        name: shape
        for name, shape in architecture.shapes.items()
        if optimizer == "soap"
        and len(shape) == 2
        and 0 < min(shape) <= max(shape) <= SOAP_MAX_WIDTH
    }


class Optimizer(Protocol):
    """Turns an engine's gradients into steps, and owns the state that this takes."""

    def state(self) -> OptimizerState:
        """A copy of that state."""

    def load_state(self, state: OptimizerState) -> None:
        """Go on from a saved state."""


class Engine(Protocol):
    """An actor, a critic and their optimiser."""

    @property
    def architecture(self) -> Architecture:
        """What the parameters mean."""

    @property
    def optimizer(self) -> Optimizer:
        """What takes the steps of `epoch` and `critic_epoch`."""

    def parameters(self) -> Array:
        """A copy of all parameters, as the architecture's flat vector."""

    def actor_parameters(self) -> Array:
        """A copy of the leading `architecture.actor_size` parameters."""

    def set_actor_parameters(self, parameters: Array) -> None:
        """Replace those, holding log σ within its bounds."""

    def buffers(self) -> dict[str, Array]:
        """A copy of what the network holds besides its parameters."""

    def track_statistics(self, observations: Observations) -> None:
        """Let layers such as batch norm see these states. At any other time they are frozen."""

    def values(self, observations: Observations) -> Array:
        """V(s) for each row."""

    def distribution(self, observations: Observations) -> Distribution:
        """π(·|s) for each row."""

    def unroll_actor(
        self, observations: Observations, starts: Array, states: Array
    ) -> tuple[Distribution, Array]:
        """`distribution` for a recurrent network, and its cell's state after each row.

        Row 0 and the rows that `starts` marks begin from their row of `states`. Each of the others
        goes on from the row before it.
        """

    def unroll_critic(
        self, observations: Observations, starts: Array, states: Array
    ) -> tuple[Array, Array]:
        """The same for `values`."""

    def actor_losses(self, batch: Batch, objective: Objective) -> Losses:
        """The actor's terms of the loss over the whole batch. The critic is not run."""

    def actor_gradient(self, batch: Batch, objective: Objective) -> tuple[Losses, Array]:
        """The same terms, and their loss's gradient by the parameters of a separate actor."""

    def fisher_product(self, observations: Observations) -> Callable[[Array], Array]:
        """v -> H v, with H the Hessian of the mean KL over these states, for a separate actor.

        The function holds until the actor's parameters change.
        """

    def critic_epoch(
        self, batch: Batch, minibatches: Minibatches, config: OptimizerConfig
    ) -> EpochReport:
        """One step down a separate critic's squared error for each minibatch.

        One thread may run this while another calls the actor's methods.
        """

    def epoch(
        self, batch: Batch, minibatches: Minibatches, objective: Objective, config: OptimizerConfig
    ) -> EpochReport:
        """One step down the loss for each minibatch."""


def epoch_report(means: Array, norms: Array, count: int) -> EpochReport:
    """From the loss's terms in each minibatch, and the gradient norm of each one reached."""
    taken, reached = norms[np.isfinite(norms)], len(norms)
    with np.errstate(invalid="ignore", over="ignore"):
        losses = Losses(*means[: max(reached, 1)].mean(axis=0).tolist())
    grad_norm = float(taken.mean()) if len(taken) else math.nan
    return EpochReport(losses, grad_norm, len(taken), reached - len(taken), reached < count)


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
        mean([epoch.auxiliary_loss for epoch in epochs]),
    )
