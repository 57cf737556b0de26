"""Turning rollouts into better policies."""

import math
import warnings
from dataclasses import replace

import numpy as np

from surefoot.algorithms.base import AlgorithmState, compute_advantages
from surefoot.config.run import Config, RandomStreams
from surefoot.core.arrays import Array
from surefoot.engines.backend import Backend, make_engine
from surefoot.engines.protocol import Batch, Engine, OptimizerState
from surefoot.maths.horizon import Horizon
from surefoot.maths.returns import explained_variance, running_returns
from surefoot.policy.container import StoredData
from surefoot.policy.file import PolicyFile
from surefoot.policy.normaliser import ObservationEncoder, RunningMoments
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.spaces import Observations
from surefoot.training.carried_states import CarriedStates
from surefoot.training.timing import Timing

LEARNER_METRICS = ("explained_variance", "gamma", "gae_lambda")

# A trained critic's unit counts as this many samples of the new run's returns.
_WEIGHT_OF_OLD_UNIT = 10_000

# The less noise an actor has, the larger the KL of a step. So for a trained one, a steered rate
# starts at this share, and rises while the critic adjusts.
_FIRST_RATE_FACTOR = 0.03


class RewardScaler:
    """Tracks the spread of the discounted return, which becomes the critic's unit."""

    def __init__(self, n_envs: int) -> None:
        self.moments = RunningMoments.empty()
        self.returns = np.zeros(n_envs)  # each environment's so far, in its present episode

    def observe(self, buffer: RolloutBuffer, rewards: Array, gamma: float) -> None:
        """Include the rewards of a buffer's steps."""
        ends = buffer.segment_ends
        returns = running_returns(rewards, ends, buffer.carried_in(self.returns), gamma)
        self.returns = buffer.carried_out(self.returns, returns[ends - 1])
        self.moments = self.moments.merged(returns)

    @property
    def scale(self) -> float:
        """The standard deviation, but at least a tenth of the mean's size.

        The floor serves returns that hardly vary. No constant is added, so rewards of any
        magnitude are learnt alike.
        """
        return max(math.sqrt(self.moments.variance), abs(float(self.moments.mean)) / 10) or 1.0


class Learner:
    """Owns all that learning changes. `algorithm` may be replaced between updates."""

    def __init__(
        self,
        config: Config,
        policy: PolicyState,
        backend: Backend,
        *,
        time_limit: int | None = None,
        spare_core: bool = False,
    ) -> None:
        self.algorithm, self._clip_reward = config.algorithm, config.run.clip_reward
        self._algorithm_state = AlgorithmState(RandomStreams(config.run.seed).updates())
        self._backend, self._spare_core = backend, spare_core
        self.policy_state, self._engine = policy, self._make_engine(policy)
        self._timing, self._reward_scaler = Timing(config.run.n_envs, time_limit), None
        if config.run.norm_reward:
            self._reward_scaler = RewardScaler(config.run.n_envs)
        size = policy.architecture.state_size
        self._carried = CarriedStates(config.run.n_envs, size) if size else None

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The keys of what `update` returns."""
        return (*self.algorithm._report._fields, *LEARNER_METRICS)

    @property
    def horizon(self) -> Horizon:
        """What the rollouts so far show of the task's timing."""
        return self._timing.horizon

    @property
    def gamma(self) -> float:
        """The setting, or with "auto" what suits the episodes so far."""
        given = self.algorithm.gamma
        return self.horizon.gamma if given == "auto" else given

    @property
    def gae_lambda(self) -> float:
        """The same."""
        given, actions = self.algorithm.gae_lambda, self.policy_state.architecture.gaussian_outputs
        return self.horizon.gae_lambda(len(actions)) if given == "auto" else given

    def behaviour(self) -> Behaviour:
        """The policy, with what it needs to go on with the training episodes."""
        states = self._carried.actor if self._carried else None
        return Behaviour(self.policy_state, self.algorithm.noise_exponent, states)

    def resize_states(self, n_envs: int) -> None:
        """Get ready for another number of environments, all of which start new episodes."""
        if self._carried and len(self._carried.actor) != n_envs:
            self._carried = CarriedStates(n_envs, self.policy_state.architecture.state_size)

    def skip(self, buffer: RolloutBuffer) -> None:
        """Carry a recurrent network's states through a rollout that is not learnt from."""
        if self._carried:
            self._make_batch(buffer, buffer.rewards)

    def prime(self, buffer: RolloutBuffer) -> None:
        """Take a first rollout's statistics, without learning from it."""
        _, reward_scale = self._observe_rewards(buffer)
        self.skip(buffer)
        self._publish_policy(buffer, reward_scale)

    def update(self, buffer: RolloutBuffer, progress: float) -> dict[str, float]:
        """Learn from a rollout. The normaliser stays as it was in it until the update is over."""
        algorithm, engine = self.algorithm, self._engine
        rewards, reward_scale = self._observe_rewards(buffer)
        batch = self._add_advantages(self._make_batch(buffer, rewards))
        report = algorithm._update(engine, batch, self._algorithm_state, progress)
        engine.track_statistics(batch.observations)
        self._publish_policy(buffer, reward_scale)
        if report.skipped_steps:
            warnings.warn(
                "Gradient steps were skipped because they were not finite (see skipped_steps in "
                "the metrics). Lower learning_rate, or turn on norm_obs and norm_reward.",
                stacklevel=1,
            )
        fit = explained_variance(batch.old_values, batch.targets)
        figures = (*report, fit, batch.gamma, batch.gae_lambda)
        return dict(zip(self.metric_names, figures, strict=True))

    def adopt_trained_policy(self) -> None:
        """Begin a new run gently, so that its first updates keep what the policy has learnt."""
        self._algorithm_state.coefficients["rate_factor"] = _FIRST_RATE_FACTOR
        if self._reward_scaler:
            variance = self.policy_state.value_scale**2
            self._reward_scaler.moments = RunningMoments.from_list(
                [_WEIGHT_OF_OLD_UNIT, 0.0, variance]
            )

    def set_weights(self, policy_state: PolicyState) -> None:
        """Go on from other weights of the same network, with the optimiser as it is."""
        optimizer_state = self._engine.optimizer.state()
        self.policy_state, self._engine = policy_state, self._make_engine(policy_state)
        self._engine.optimizer.load_state(optimizer_state)

    def to_file(self) -> PolicyFile:
        """A copy of everything, as it is now. `restore` reads its training part."""
        header, tensors = stored_optimizer(self._engine.optimizer.state())
        header["coefficients"] = dict(self._algorithm_state.coefficients)
        header["rng"] = self._algorithm_state.rng.bit_generator.state
        timing = self._timing.stored()
        header, tensors = header | timing.header, tensors | timing.tensors
        if self._reward_scaler:
            header["returns"] = self._reward_scaler.moments.as_list()
            tensors["running_returns"] = self._reward_scaler.returns.copy()
        if self._carried:
            tensors["states.actor"] = self._carried.actor
            tensors["states.critic"] = self._carried.critic
        return PolicyFile(self.policy_state, StoredData(header, tensors))

    def restore(self, training: StoredData) -> None:
        """Take whichever parts of a file's training state are there."""
        (header, tensors), scaler = training, self._reward_scaler
        if "adam_steps" in header:
            moments = tensors["adam.first"], tensors["adam.second"]
            soap = {k.removeprefix("soap."): v for k, v in tensors.items() if k.startswith("soap.")}
            self._engine.optimizer.load_state(
                OptimizerState(*moments, int(header["adam_steps"]), soap)
            )
        self._timing.restore(training)
        self._algorithm_state.coefficients = dict(header.get("coefficients", {}))
        if "rng" in header:
            self._algorithm_state.rng.bit_generator.state = header["rng"]
        if scaler and "returns" in header:
            scaler.moments = RunningMoments.from_list(header["returns"])
            scaler.returns[:] = tensors.get("running_returns", 0)
        if self._carried and "states.actor" in tensors:
            self._carried.actor = tensors["states.actor"]
            self._carried.critic = tensors["states.critic"]

    def _make_engine(self, policy: PolicyState) -> Engine:
        weights = policy.architecture, policy.parameters, policy.buffers
        optimizer = self.algorithm.optimizer
        return make_engine(
            *weights, self._backend, optimizer=optimizer, spare_core=self._spare_core
        )

    def _observe_rewards(self, buffer: RolloutBuffer) -> tuple[Array, float]:
        """Add to the rewards' statistics. Returns them in the critic's unit, and that unit."""
        rewards, scale = buffer.rewards, self.policy_state.value_scale
        if self._clip_reward:
            rewards = rewards.clip(-self._clip_reward, self._clip_reward)
        algorithm = self.algorithm
        has_auto = "auto" in (algorithm.gamma, algorithm.gae_lambda, algorithm.finite_horizon)
        if has_auto or algorithm.max_rollout_steps:
            self._timing.observe(buffer, rewards)
        if self._reward_scaler:
            self._reward_scaler.observe(buffer, rewards, self.gamma)
            scale = self._reward_scaler.scale
        return rewards / scale, scale

    def _make_batch(self, buffer: RolloutBuffer, rewards: Array) -> Batch:
        """The buffer as the network sees it. The collector has checked its observations."""
        encoder = ObservationEncoder(self.policy_state.observations, self.policy_state.normaliser)
        no_masks = np.zeros((buffer.n_segments, 0), bool)
        raw = Observations(buffer.observations, buffer.pixels, buffer.masks)
        raw_final = Observations(buffer.final_observations, buffer.final_pixels, no_masks)
        observations, final = encoder.encode(raw)[0], encoder.encode(raw_final)[0]
        engine, memory = self._engine, None
        if self._carried:
            distribution, values, memory = self._carried.unroll(engine, buffer, observations)
        else:
            distribution, values = engine.distribution(observations), engine.values(observations)
        return Batch(
            observations=observations,
            actions=buffer.actions,
            rewards=rewards,
            terminated=self._terminal_steps(buffer),
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            segment_ends=buffer.segment_ends,
            final_observations=final,
            old_values=values,
            old=distribution,
            old_parameters=engine.parameters(),
            memory=memory,
        )

    def _add_advantages(self, batch: Batch) -> Batch:
        return compute_advantages(self.algorithm, self._engine, batch, batch.old_values)

    def _terminal_steps(self, buffer: RolloutBuffer) -> Array:
        """For each step, whether nothing follows it: in a finite horizon, also at a time limit."""
        terminal, given = buffer.terminated.copy(), self.algorithm.finite_horizon
        if self._timing.pays_at_limit if given == "auto" else given:
            terminal[buffer.segment_ends[buffer.ends_an_episode()] - 1] = True
        return terminal

    def _publish_policy(self, buffer: RolloutBuffer, value_scale: float) -> None:
        old = self.policy_state
        self.policy_state = replace(
            old,
            parameters=self._engine.parameters(),
            buffers=self._engine.buffers(),
            normaliser=old.normaliser.merged(buffer.observations) if old.normaliser else None,
            value_scale=value_scale,
        )


def stored_optimizer(state: OptimizerState) -> StoredData:
    """The optimiser's state as part of a checkpoint."""
    moments = {"adam.first": state.first, "adam.second": state.second}
    soap = {f"soap.{key}": matrices for key, matrices in state.soap.items()}
    return StoredData({"adam_steps": state.steps}, moments | soap)
