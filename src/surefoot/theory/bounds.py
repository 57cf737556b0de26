"""The surrogate L and the lower bound M (Schulman et al. 2015, arXiv 1502.05477, theorem 1)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from surefoot.core.arrays import Array
from surefoot.theory.mdp import FiniteMDP, as_policy


@dataclass(frozen=True)
class Bound:
    """What the theory says of a move from π_old to π. Always J ≥ M."""

    J_old: float
    J: float  # the true performance of π
    L: float  # J_old + Σ_s ρ_old(s) Σ_a π(a|s) A_old(s, a)
    M: float  # L - C max_kl
    C: float  # 4 ε γ / (1 - γ)²
    epsilon: float  # max |A_old|
    alpha: float  # the largest total variation in any state
    max_kl: float  # the largest KL(π_old ‖ π) in any state
    mean_kl: float  # its mean under ρ_old


class Expansion:
    """All that is known at π_old, from which L and M follow for any π."""

    def __init__(self, mdp: FiniteMDP, old: ArrayLike) -> None:
        self.mdp, self.old = mdp, as_policy(mdp, old)
        self.performance = mdp.performance(self.old)
        self.advantages = mdp.advantages(self.old)
        self.visitation = mdp.visitation(self.old)
        self.epsilon = float(np.abs(self.advantages).max())
        self.penalty = 4 * self.epsilon * mdp.gamma / (1 - mdp.gamma) ** 2

    def surrogate(self, new: Array) -> float:
        """L(π). Subtracting π_old, whose advantage is 0, keeps a tiny step clear of rounding."""
        gains = ((new - self.old) * self.advantages).sum(axis=1)
        return self.performance + float(self.visitation @ gains)

    def mean_kl(self, new: Array) -> float:
        """The KL as samples of π_old would weigh it."""
        visited = self.visitation > 0
        return float(np.average(kl(self.old, new)[visited], weights=self.visitation[visited]))

    def bound(self, new: Array) -> Bound:
        """Every quantity, for the move to `new`."""
        surrogate, max_kl = self.surrogate(new), float(kl(self.old, new).max())
        return Bound(
            J_old=self.performance,
            J=self.mdp.performance(new),
            L=surrogate,
            M=surrogate - self.penalty * max_kl if self.penalty else surrogate,
            C=self.penalty,
            epsilon=self.epsilon,
            alpha=float(np.abs(new - self.old).sum(axis=1).max() / 2),
            max_kl=max_kl,
            mean_kl=self.mean_kl(new),
        )


def bound(mdp: FiniteMDP, old: ArrayLike, new: ArrayLike) -> Bound:
    """J, L, M, ε, α and the KL, exactly, for the move from the policy `old` to `new`."""
    return Expansion(mdp, old).bound(as_policy(mdp, new))


def kl(old: Array, new: Array) -> Array:
    """KL(old ‖ new) in each state, as Σ old · (r - 1 - log r): no term cancels another."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = new / old
        terms = np.where(old > 0, old * (ratio - 1 - np.log(ratio)), new)
    divergences: Array = terms.sum(axis=1)
    return divergences
