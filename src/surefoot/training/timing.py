"""Measuring, from the rollouts, how long episodes are and when their rewards come."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.algorithms.advantages import Discounting
from surefoot.algorithms.base import Algorithm
from surefoot.core.arrays import Array
from surefoot.maths.horizon import LARGE, TRIED_HORIZONS, Horizon, misleading_horizon
from surefoot.policy.container import StoredData
from surefoot.policy.normaliser import RunningMoments
from surefoot.rollout.buffer import RolloutBuffer, SegmentEnd

_RECENT_EPISODES = 64
_LOG_GAMMAS = np.append(np.log1p(-1 / TRIED_HORIZONS), 0.0)  # The last gives the plain sum.


class Timing:
    """The statistics behind the settings that are "auto". docs/defaults.md has the rules."""

    def __init__(self, n_envs: int, declared_limit: int | None) -> None:
        self._declared_limit = declared_limit
        self._truncated = self._longest = 0  # the most steps of an episode: cut by a limit, or any
        self._shortest = sys.maxsize  # of the finished episodes
        self._rewards = RunningMoments.empty()
        self._weighted_waits = 0.0  # Σ (reward - mean)² · wait, over the large rewards
        self._at_limit = RunningMoments.empty()  # of the rewards of the steps that a limit cut
        self._misleading = 0.0
        self._recent_returns = np.zeros((0, len(_LOG_GAMMAS)))  # of finished episodes, by γ
        # Of each environment's present episode:
        self._waited = np.zeros(n_envs, np.int64)  # since its start or its last large reward
        self._returns = np.zeros((n_envs, len(_LOG_GAMMAS)))

    @property
    def horizon(self) -> Horizon:
        squares = self._rewards.samples * float(self._rewards.variance)
        wait = self._weighted_waits / squares if squares else 0.0
        limit = self._declared_limit or self._truncated
        has_fixed_length = self._shortest == self._longest and not self._truncated
        return Horizon(limit, self._longest, wait, self._misleading, has_fixed_length)

    @property
    def pays_at_limit(self) -> bool:
        """Whether the rewards at the time limit are large, measured by those of all other steps."""
        every, last = self._rewards, self._at_limit
        if not 0 < last.samples < every.samples:
            return False
        share = last.samples / every.samples
        gap = (last.mean - every.mean) / (1 - share)  # between their mean and the others'
        others = (every.variance - share * last.variance) / (1 - share) - share * gap**2
        return bool(last.variance + gap**2 > LARGE**2 * max(others, 0.0))

    def observe(self, buffer: RolloutBuffer, rewards: Array) -> None:
        """Include a buffer's steps, with these rewards for them."""
        lengths, cut = buffer.lengths_so_far, buffer.segment_causes == SegmentEnd.TRUNCATED
        self._truncated = int(lengths[cut].max(initial=self._truncated))
        self._longest = int(lengths.max(initial=self._longest))
        finished = lengths[buffer.ends_an_episode()]
        self._shortest = int(finished.min(initial=self._shortest))
        self._rewards = self._rewards.merged(rewards)
        if cut.any():
            self._at_limit = self._at_limit.merged(rewards[buffer.segment_ends[cut] - 1])
        self._observe_waits(buffer, rewards)
        self._observe_returns(buffer, rewards)

    def _observe_waits(self, buffer: RolloutBuffer, rewards: Array) -> None:
        squares = (rewards - self._rewards.mean) ** 2
        is_large = squares > LARGE**2 * self._rewards.variance
        # A wait ends at a large reward or with its segment.
        ends = np.union1d(buffer.segment_ends, np.flatnonzero(is_large) + 1)
        waits = np.diff(ends, prepend=0)
        last_of_segment = np.searchsorted(ends, buffer.segment_ends)
        first_of_segment = np.append(0, last_of_segment[:-1] + 1)
        waits[first_of_segment] += buffer.carried_in(self._waited)
        paid = is_large[ends - 1]
        self._weighted_waits += float(squares[ends[paid] - 1] @ waits[paid])
        self._waited = buffer.carried_out(self._waited, np.where(paid, 0, waits)[last_of_segment])

    def _observe_returns(self, buffer: RolloutBuffer, rewards: Array) -> None:
        ends = buffer.segment_ends
        sizes = np.diff(ends, prepend=0)
        earlier_steps = np.arange(len(rewards)) + np.repeat(buffer.lengths_so_far - ends, sizes)
        discounted = np.outer(_LOG_GAMMAS, earlier_steps.astype(np.float64))
        np.exp(discounted, out=discounted)
        discounted *= rewards
        returns = np.add.reduceat(discounted, ends - sizes, axis=1).T
        returns += buffer.carried_in(self._returns)
        self._returns = buffer.carried_out(self._returns, returns)
        finished = returns[buffer.ends_an_episode()]
        kept = max(len(finished), _RECENT_EPISODES)
        self._recent_returns = recent = np.concatenate([self._recent_returns, finished])[-kept:]
        found = misleading_horizon(recent[:, :-1], recent[:, -1], self.horizon.gamma_by_length)
        self._misleading = max(self._misleading, found)  # Once the policy is right, it cannot show.

    def stored(self) -> StoredData:
        """A copy of the statistics, as part of a checkpoint."""
        header: dict[str, Any] = {"truncated": self._truncated, "longest": self._longest}
        header |= {"shortest": self._shortest}
        header |= {"rewards": self._rewards.as_list(), "at_limit": self._at_limit.as_list()}
        header |= {"weighted_waits": self._weighted_waits, "misleading": self._misleading}
        arrays = {"recent": self._recent_returns, "waited": self._waited, "returns": self._returns}
        tensors = {f"horizon.{name}": array.copy() for name, array in arrays.items()}
        return StoredData({"horizon": header}, tensors)

    def restore(self, training: StoredData) -> None:
        """Take whichever of them a checkpoint has."""
        header, tensors = training.header.get("horizon", {}), training.tensors
        self._truncated = int(header.get("truncated", 0))
        self._longest = int(header.get("longest", 0))
        if header:  # With 0, a run from before the rule for a fixed length keeps its γ.
            self._shortest = int(header.get("shortest", 0))
        if "rewards" in header:
            self._rewards = RunningMoments.from_list(header["rewards"])
            self._at_limit = RunningMoments.from_list(header["at_limit"])
            self._weighted_waits = float(header["weighted_waits"])
            self._misleading = float(header["misleading"])
            self._recent_returns = tensors["horizon.recent"]
            self._waited, self._returns = tensors["horizon.waited"], tensors["horizon.returns"]


def gamma_for(algorithm: Algorithm, timings: Sequence[Timing]) -> float:
    """The setting, or with "auto" the highest that any of these timings asks for."""
    given = algorithm.gamma
    return max(timing.horizon.gamma for timing in timings) if given == "auto" else given


def lambda_for(algorithm: Algorithm, timings: Sequence[Timing], actions: int) -> float:
    """The same for GAE's λ, with so many numbers in a Box action."""
    if algorithm.gae_lambda != "auto":
        return algorithm.gae_lambda
    return max(timing.horizon.gae_lambda(actions) for timing in timings)


def discounting_for(
    algorithm: Algorithm, timings: Sequence[Timing], buffer: RolloutBuffer, actions: int
) -> Discounting:
    """Both, and the steps that nothing follows: in a finite horizon, also those at a time limit."""
    terminal, given = buffer.terminated.copy(), algorithm.finite_horizon
    if any(timing.pays_at_limit for timing in timings) if given == "auto" else given:
        terminal[buffer.segment_ends[buffer.ends_an_episode()] - 1] = True
    gamma = gamma_for(algorithm, timings)
    return Discounting(gamma, lambda_for(algorithm, timings, actions), terminal)
