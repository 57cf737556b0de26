"""The costs that a run has limits on: each one's reward channel, and its multiplier."""

import math
from collections.abc import Mapping

import numpy as np

from surefoot.algorithms.advantages import REWARD, Experience, RewardChannel
from surefoot.algorithms.base import Algorithm
from surefoot.core.arrays import Array, invalid_indices
from surefoot.core.errors import EnvError
from surefoot.engines.architecture import cost_critic
from surefoot.maths.multiplier import (
    expected_gap,
    relative_excess,
    running_covariance,
    steered_multiplier,
)
from surefoot.policy.container import StoredData, inside, join_pieces, nested
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.training.reward_scale import RewardScaler
from surefoot.training.timing import Timing, discounting_for, gamma_for

KEPT_EPISODES = 100  # whose sums give a cost's spread
LATEST_EPISODES = 16  # whose mean is J, or all of the latest rollout's if those are more
KEPT_GAPS = 5  # of so many evaluations


class Cost:
    """One limit. Its multiplier follows the training episodes, since those come at every update.

    They are noisy, and the policy is deployed with no noise. So each evaluation measures the gap
    between the two costs, and training aims at the limit less that gap. No gap lowers that aim
    until an evaluation has been over the limit, since the limit may never bind.
    """

    def __init__(self, name: str, limit: float, n_envs: int, time_limit: int | None) -> None:
        self.name, self._limit = name, limit
        self.timing, self._scaler = Timing(n_envs, time_limit), RewardScaler(n_envs)
        self._unfinished = np.zeros(n_envs)  # the sum of each environment's present episode
        self._sums = np.zeros(0)  # of the episodes that have ended, the latest last
        self._latest = LATEST_EPISODES
        self._gaps: list[float] = []
        self._was_exceeded = False
        self._evaluated: float | None = None  # the cost of the policy that collects next
        self._covariance = np.zeros((2, 2))  # of the reward's advantages and the cost's
        self._integral = self._multiplier = 0.0
        self._rollout_steps = 1  # of the latest one

    def figures(self) -> dict[str, float]:
        """Of the latest update."""
        known = self._training_cost if len(self._sums) else math.nan
        return {"sum": known, "target": self._target, "multiplier": self._multiplier}

    @property
    def _training_cost(self) -> float:
        """Where no episode has ended, the gap is the whole cost."""
        return float(self._sums[-self._latest :].mean()) if len(self._sums) else 0.0

    @property
    def _target(self) -> float:
        """What the training episodes' mean should be."""
        gap = expected_gap(self._gaps) if self._gaps else 0.0
        return self._limit - (gap if self._was_exceeded else min(gap, 0.0))

    def observe(self, buffer: RolloutBuffer, gamma: float) -> None:
        """Include a rollout's costs in the statistics."""
        costs = self._costs_in(buffer)
        self._rollout_steps = len(costs)
        self.timing.observe(buffer, costs)
        self._scaler.observe(buffer, costs, gamma)
        sums = np.add.reduceat(costs, buffer.segment_ends - buffer.segment_sizes)
        sums += buffer.carried_in(self._unfinished)
        self._unfinished = buffer.carried_out(self._unfinished, sums)
        ended = sums[buffer.ends_an_episode()]
        if len(ended):
            self._latest = max(len(ended), LATEST_EPISODES)
            self._sums = np.append(self._sums, ended)[-max(len(ended), KEPT_EPISODES) :]
        if self._evaluated is not None:
            self._gaps = [*self._gaps, self._evaluated - self._training_cost][-KEPT_GAPS:]
            self._evaluated = None

    def observe_evaluation(self, highest_mean: float) -> None:
        """Note the most that the evaluated policy's mean cost may be. Its rollout is next."""
        self._evaluated = highest_mean
        self._was_exceeded |= highest_mean > self._limit

    def steer_multiplier(self, advantages: Array, of_reward: Array) -> float:
        """One step of the controller. Returns μ in the units of these advantages."""
        self._covariance = running_covariance(self._covariance, of_reward, advantages)
        reward_spread, cost_spread = map(math.sqrt, self._covariance.diagonal())
        if not (cost_spread and (len(self._sums) or self._gaps)):
            return 0.0
        reward_spread = reward_spread or cost_spread
        sums = self._sums if len(self._sums) else np.zeros(1)
        excess = relative_excess(sums, self._latest, self._target)
        rho = float(self._covariance[0, 1]) / (reward_spread * cost_spread)
        delay = LATEST_EPISODES * self.timing.horizon.longest / self._rollout_steps
        self._integral, self._multiplier = steered_multiplier(self._integral, excess, rho, delay)
        return self._multiplier * reward_spread / cost_spread

    def scaled_costs(self, buffer: RolloutBuffer) -> Array:
        """Each step's, in its critic's unit."""
        return self._costs_in(buffer) / self._scaler.scale

    def _costs_in(self, buffer: RolloutBuffer) -> Array:
        """A step whose info lacks the number costs nothing."""
        costs = buffer.info_or_zero(self.name)
        if len(rows := invalid_indices(costs)):
            raise EnvError(
                f"info[{self.name!r}] is {costs[rows[0]]} in a step, and it has a limit. Make it "
                "finite in every step."
            )
        return costs

    def stored(self) -> StoredData:
        """A copy of all its state, which has the keys of the rewards' statistics among others."""
        header = {"latest": self._latest, "gaps": self._gaps, "integral": self._integral}
        header |= {"evaluated": self._evaluated, "was_exceeded": self._was_exceeded}
        tensors = {
            "unfinished": self._unfinished,
            "sums": self._sums,
            "covariance": self._covariance,
        }
        return join_pieces(StoredData(header, tensors), self.timing.stored(), self._scaler.stored())

    def restore(self, stored: StoredData) -> None:
        """The inverse."""
        header, tensors = stored
        self._latest, self._integral = int(header["latest"]), float(header["integral"])
        self._gaps, self._evaluated = list(map(float, header["gaps"])), header["evaluated"]
        self._was_exceeded = bool(header.get("was_exceeded", True))  # as older runs took it to be
        self._unfinished, self._sums = tensors["unfinished"], tensors["sums"]
        self._covariance = tensors["covariance"]
        self.timing.restore(stored)
        self._scaler.restore(stored)


class Costs:
    """All of a run's, which may be none. `of_rewards` is the timing of its rewards."""

    def __init__(
        self, limits: Mapping[str, float], seats: int, of_rewards: Timing, time_limit: int | None
    ) -> None:
        self._of_rewards = of_rewards
        self._costs = {
            cost_critic(index): Cost(name, limit, seats, time_limit)
            for index, (name, limit) in enumerate(limits.items())
        }

    def observe(self, buffer: RolloutBuffer, algorithm: Algorithm) -> None:
        """Include a rollout in the statistics."""
        for cost in self._costs.values():
            cost.observe(buffer, gamma_for(algorithm, [self._of_rewards, cost.timing]))

    def observe_evaluation(self, highest_means: Mapping[str, float]) -> None:
        """Include the most that each mean cost of the evaluated policy may be."""
        for cost in self._costs.values():
            cost.observe_evaluation(highest_means[cost.name])

    def channels(
        self, buffer: RolloutBuffer, algorithm: Algorithm, box_actions: int
    ) -> dict[str, RewardChannel]:
        """By their critics' names. A cost is discounted as rewards are, or less if it is later."""
        return {
            critic: RewardChannel(
                critic,
                cost.scaled_costs(buffer),
                discounting_for(algorithm, [self._of_rewards, cost.timing], buffer, box_actions),
            )
            for critic, cost in self._costs.items()
        }

    def with_multipliers(self, experience: Experience) -> Experience:
        """Steer each multiplier, and give it to its channel. The advantages must be there."""
        channels = dict(experience.channels)
        for critic, cost in self._costs.items():
            mu = cost.steer_multiplier(channels[critic].advantages, channels[REWARD].advantages)
            channels[critic] = channels[critic]._replace(multiplier=mu)
        return experience._replace(channels=channels)

    def metrics(self) -> dict[str, float]:
        """Their columns of metrics.csv."""
        return {
            f"limits/{cost.name}_{figure}": value
            for cost in self._costs.values()
            for figure, value in cost.figures().items()
        }

    def stored(self) -> StoredData:
        """Their piece of a checkpoint."""
        return join_pieces(*(nested(key, part.stored()) for key, part in self._costs.items()))

    def restore(self, training: StoredData) -> None:
        """Take whichever of them a checkpoint has."""
        for key, part in self._costs.items():
            if key in training.header:
                part.restore(inside(key, training))
