"""The terms of a loss. A loss is a list of them, and its value is Σ weight · mean(term).

A term is a function of one number for each sample, which the engine finds and backpropagates
through. Each is written twice in this file: `mean` is its formula for autograd, and its branch of
`value_and_slope` has the derivative by hand, for the compiled engine. The terms of a model with
critics of actions have theirs in `compiled/through_critics.py`.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from surefoot.core.arrays import Array
from surefoot.core.jit import clamp, inlined
from surefoot.engines.architecture import ACTOR
from surefoot.maths.bins import POSITIONS, TARGET_STD

# What a term can read: r = π(a|s) / π_old(a|s), KL(π_old ‖ π), π's entropy, or a network's output.
READS = READS_RATIO, READS_KL, READS_ENTROPY, READS_OUTPUT = range(4)

# With critics of actions, also: a critic's logits, its Q at an action that π draws, or π's means.
READS_BINS, READS_ACTION_VALUE, READS_OVERSHOOT = range(len(READS), len(READS) + 3)

SURROGATE, CLIP_FRACTION, IDENTITY, REGRESSION = range(4)  # the branches of `value_and_slope`


@dataclass(frozen=True, kw_only=True, eq=False)
class Term:
    """What all terms have. By itself, a term is the number that it reads."""

    reads: ClassVar[int]
    branch: ClassVar[int] = IDENTITY

    name: str  # under which its mean is reported
    network: str = ACTOR
    weight: float = 0.0  # With 0, it is only measured.
    limit: float = math.inf  # An epoch ends at the first minibatch whose mean is above this.
    clip_range: float = math.inf
    standardise: bool = False  # its first array, over the samples that the mean is taken over

    @property
    def arrays(self) -> tuple[Array, ...]:
        """Up to two arrays of shape (N,) that it needs, with an entry for each sample."""
        return ()

    def mean(self, x: Any, *arrays: Any) -> Any:
        """Its mean, from PyTorch tensors of what it reads and of its arrays."""
        return x.mean()


@dataclass(frozen=True, kw_only=True, eq=False)
class Surrogate(Term):
    """min(r Â, clip(r, 1 - ε, 1 + ε) Â), where ε is `clip_range`. By default, simply r Â."""

    reads = READS_RATIO
    branch = SURROGATE

    name: str = "surrogate"
    advantages: Array

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.advantages,)

    def mean(self, x: Any, *arrays: Any) -> Any:
        (advantages,) = arrays
        held = x.clamp(1 - self.clip_range, 1 + self.clip_range)
        return (x * advantages).minimum(held * advantages).mean()


@dataclass(frozen=True, kw_only=True, eq=False)
class ClipFraction(Term):
    """1 where r is further from 1 than `clip_range`, and 0 elsewhere."""

    reads = READS_RATIO
    branch = CLIP_FRACTION

    name: str = "clip_fraction"

    def mean(self, x: Any, *arrays: Any) -> Any:
        return (x.clamp(1 - self.clip_range, 1 + self.clip_range) != x).float().mean()


@dataclass(frozen=True, kw_only=True, eq=False)
class KL(Term):
    """KL(π_old ‖ π), exact in each state."""

    reads = READS_KL

    name: str = "kl"


@dataclass(frozen=True, kw_only=True, eq=False)
class Entropy(Term):
    """The entropy of π."""

    reads = READS_ENTROPY

    name: str = "entropy"


@dataclass(frozen=True, kw_only=True, eq=False)
class Regression(Term):
    """(V - target)², where V is the network's output, held within `clip_range` of `old_values`."""

    reads = READS_OUTPUT
    branch = REGRESSION

    targets: Array
    old_values: Array

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.targets, self.old_values

    def mean(self, x: Any, *arrays: Any) -> Any:
        from torch.nn.functional import mse_loss

        targets, old_values = arrays
        if self.clip_range < math.inf:
            x = old_values + (x - old_values).clamp(-self.clip_range, self.clip_range)
        return mse_loss(x, targets)


@dataclass(frozen=True, kw_only=True, eq=False)
class CrossEntropy(Term):
    """-Σ t log p over the bins, where p is a critic's distribution for the batch's action.

    t is a Gaussian around the target, which is a position among the bins.
    """

    reads = READS_BINS

    targets: Array

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.targets,)

    def mean(self, x: Any, *arrays: Any) -> Any:
        (targets,) = arrays
        distances = (x.new_tensor(POSITIONS) - targets[:, None]) / TARGET_STD
        return -((-distances.square() / 2).softmax(dim=1) * x.log_softmax(dim=1)).sum(dim=1).mean()


@dataclass(frozen=True, kw_only=True, eq=False)
class ActionValue(Term):
    """A critic's Q(s, a), as a position, where a is μ + σ ε clipped to the bounds.

    Its gradient reaches the actor through a, and does not train the critic.
    """

    reads = READS_ACTION_VALUE

    critic: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Overshoot(Term):
    """The squared distance from π's mean to the box of actions."""

    reads = READS_OVERSHOOT

    name: str = "overshoot"


@inlined
def value_and_slope(
    term: Any, x: float, first: float, second: float, weight: float
) -> tuple[float, float]:
    """A term at one sample, and `weight` times its derivative by x. For r, that is by log π.

    `first` and `second` are the sample's entries in the term's arrays.
    """
    if term.branch == SURROGATE:
        advantage = first
        held = clamp(x, 1 - term.clip_range, 1 + term.clip_range)
        if held * advantage < x * advantage:
            return held * advantage, 0.0
        return x * advantage, weight * x * advantage  # ∇r = r ∇log π
    if term.branch == CLIP_FRACTION:
        held = clamp(x, 1 - term.clip_range, 1 + term.clip_range)
        return 1.0 if held != x else 0.0, 0.0
    if term.branch == REGRESSION:
        target, old_value = first, second
        error = clamp(x, old_value - term.clip_range, old_value + term.clip_range) - target
        if abs(x - old_value) > term.clip_range:
            return error * error, 0.0
        return error * error, 2 * weight * error
    return x, weight
