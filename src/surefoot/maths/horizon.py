"""The γ, λ and rollout length that suit a task's episodes and the time at which its rewards come.

A horizon of H steps means γ = 1 - 1 / H.
"""

import math
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.maths.intervals import chance_correlation

MIN_GAMMA, MAX_GAMMA_BY_LENGTH, MAX_GAMMA = 0.97, 0.995, 0.9999
MAX_LAMBDA = 0.995

# A reward is large if it is over this many standard deviations from the mean. Equal rewards are
# that large when they come less than once in 26 steps.
LARGE = 5.0

# The horizons whose discounted returns are compared with the plain sums.
TRIED_HORIZONS = np.array([34.0, 50.0, 100.0, 200.0, 400.0, 800.0, 1600.0, 3200.0])
REVERSED = -0.7  # a correlation between the two that shows them to be in opposite orders


class Horizon(NamedTuple):
    """What is known of a task's timing, in steps. 0 means that nothing of the kind is known."""

    time_limit: int = 0
    longest: int = 0  # of all episodes, finished or not
    wait: float = 0.0  # for a large reward, times the share of the rewards' variance in those
    misleading: float = 0.0  # the longest horizon that has ranked episodes in the wrong order
    has_fixed_length: bool = False  # Every episode so far has terminated after `longest` steps.

    @property
    def gamma(self) -> float:
        """The higher of what the episodes' length asks for and what the rewards ask for."""
        return max(self.gamma_by_length, self.gamma_by_rewards)

    @property
    def gamma_by_length(self) -> float:
        """1 - 5 / T for a time limit T, as in TD-MPC2 (arXiv 2310.16828), within the bounds.

        With no limit it is 1 - 1 / T for the longest episode, since such episodes end by what the
        agent does, and it has to foresee that.

        A task that always ends at its time limit, or always after the same few steps, is about its
        plain sum. A discount would make it put off its costs, and would remove little variance.
        """
        is_short = self.longest < 1 / (1 - MIN_GAMMA)
        if self.has_fixed_length and (is_short or self.longest == self.time_limit):
            return MAX_GAMMA_BY_LENGTH
        steps_ahead = self.time_limit / 5 if self.time_limit else self.longest
        return min(max(1 - 1 / max(steps_ahead, 1), MIN_GAMMA), MAX_GAMMA_BY_LENGTH)

    @property
    def gamma_by_rewards(self) -> float:
        """A horizon that reaches the next large reward, and is well past any that misleads."""
        return min(1 - 1 / max(self.wait, 4 * self.misleading, 1), MAX_GAMMA)

    def gae_lambda(self, actions: int) -> float:
        """1 - n / 60 for n Box actions, from 0.8 to 0.9, or 1 - 10 / wait if that is higher.

        An advantage holds the rewards of about 1 / (1 - λ) steps, and the critic's guess of the
        rest. Where large rewards are much further apart than that, it is nearly all guess.
        """
        by_actions = round(min(max(1 - actions / 60, 0.8), 0.9), 3)
        steps_ahead = max(self.wait, self.misleading, 1)
        return min(max(by_actions, 1 - 10 / steps_ahead), MAX_LAMBDA)

    def rollout_steps(self, usual: int) -> int:
        """The least multiple of the `usual` steps that holds 8 large rewards.

        Episodes start together, so a shorter rollout often holds none. The critic then unlearns
        them, and the actor takes a full step along its errors. A larger usual rollout has more
        environments, and needs one large reward for each 256 of its steps.
        """
        return usual * max(math.ceil(max(8, usual // 256) * self.wait / usual), 1)


def misleading_horizon(discounted: Array, sums: Array, gamma: float) -> float:
    """The longest of `TRIED_HORIZONS` under which the episodes with higher sums look worse, or 0.

    `discounted` has a row for each episode and a column for each horizon. Its correlation with the
    sums must be below `REVERSED`, and four standard errors below 0 by Fisher's transformation.
    Horizons shorter than that of `gamma`, which is in use, do no harm and do not count.
    """
    if len(sums) < 8:
        return 0.0
    discounted, sums = discounted - discounted.mean(axis=0), sums - sums.mean()
    covariances, spreads = sums @ discounted, np.sqrt((sums @ sums) * (discounted**2).sum(axis=0))
    is_reversed = covariances < min(REVERSED, -chance_correlation(len(sums))) * spreads
    return float(TRIED_HORIZONS[is_reversed & (gamma <= 1 - 1 / TRIED_HORIZONS)].max(initial=0.0))
