"""Turning rollouts into better policies."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from surefoot.algorithms.advantages import (
    REWARD,
    Experience,
    RewardChannel,
    Unrolled,
)
from surefoot.algorithms.base import AlgorithmState, OnPolicy
from surefoot.algorithms.epochs import sequence_starts
from surefoot.config.run import Config, RandomStreams
from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.engines.architecture import ACTOR, CRITIC
from surefoot.engines.backend import Backend, make_engine
from surefoot.engines.optimizers import OptimizerState
from surefoot.engines.protocol import Batch, Distribution, Engine
from surefoot.envs.calls import EnvCall
from surefoot.maths.horizon import Horizon
from surefoot.maths.returns import explained_variance
from surefoot.policy.container import StoredData, join_pieces
from surefoot.policy.file import PolicyFile
from surefoot.policy.normaliser import ObservationEncoder, RunningMoments
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.spaces import Observations
from surefoot.training.carried_states import CarriedStates
from surefoot.training.costs import Costs
from surefoot.training.magnet import Magnet
from surefoot.training.new_columns import NewColumns
from surefoot.training.reward_scale import RewardScaler
from surefoot.training.timing import Timing, discounting_for, gamma_for, lambda_for

LEARNER_METRICS = ("explained_variance", "gamma", "gae_lambda")

# A trained critic's unit counts as this many samples of the new run's returns.
_WEIGHT_OF_OLD_UNIT = 10_000

# The less noise an actor has, the larger the KL of a step. So for a trained one, a steered rate
# starts at this share, and rises while the critic adjusts.
_FIRST_RATE_FACTOR = 0.03


class Learner:
    """Owns all that learning changes. `algorithm` may be replaced between updates."""

    def __init__(
        self,
        config: Config,
        policy: PolicyState,
        backend: Backend,
        *,
        time_limit: int | None = None,
        seats: int | None = None,  # for a group of agents, in place of the number of environments
    ) -> None:
        seats = seats or config.run.n_envs
        self.algorithm, self._clip_reward = config.algorithm, config.run.clip_reward
        rng = RandomStreams(config.run.seed).updates()
        self._algorithm_state = AlgorithmState(rng, bins=dict(policy.bins))
        self._backend, self._threads = backend, config.run.threads
        self.policy_state, self._engine = policy, self._make_engine(policy)
        self._timing, self._reward_scaler = Timing(seats, time_limit), None
        if config.run.norm_reward:
            self._reward_scaler = RewardScaler(seats)
        self._costs = Costs(config.run.limits, seats, self._timing, time_limit)
        self._carried = CarriedStates(policy.architecture, seats)
        self._bounds = policy.actions.sample_bounds
        self._new_columns: NewColumns | None = None
        self._magnet = None
        if isinstance(self.algorithm, OnPolicy) and self.algorithm.magnet_coef:
            self._magnet = Magnet(self._make_engine(policy), self.algorithm.magnet_coef)

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The keys of what `update` returns, besides those of any limits."""
        return (*self.algorithm._report._fields, *LEARNER_METRICS)

    @property
    def horizon(self) -> Horizon:
        """What the rollouts so far show of the task's timing."""
        return self._timing.horizon

    @property
    def gamma(self) -> float:
        """The setting, or with "auto" what suits the episodes so far."""
        return gamma_for(self.algorithm, [self._timing])

    @property
    def gae_lambda(self) -> float:
        """The same."""
        return lambda_for(self.algorithm, [self._timing], self._box_actions)

    @property
    def _box_actions(self) -> int:
        return len(self.policy_state.architecture.gaussian_outputs)

    def behaviour(self) -> Behaviour:
        """The policy, with what it needs to go on with the training episodes."""
        states = self._carried.by_network[ACTOR]
        return Behaviour(self.policy_state, self.algorithm.noise_exponent, states)

    def resize_states(self, n_envs: int) -> None:
        """Get ready for another number of environments, all of which start new episodes."""
        if len(self._carried.by_network[ACTOR]) != n_envs:
            self._carried = CarriedStates(self.policy_state.architecture, n_envs)

    def skip(self, buffer: RolloutBuffer) -> None:
        """Carry a recurrent network's states through a rollout that is not learnt from."""
        if self.policy_state.architecture.state_size:
            self._carried.unroll(self._engine, buffer, self._encode(buffer)[0])

    def prime(self, buffer: RolloutBuffer) -> None:
        """Take a first rollout's statistics, without learning from it."""
        buffer = _transitions_of(buffer)
        reward_scale = self._observe_rewards(buffer)
        self.skip(buffer)
        self._publish_policy(buffer, reward_scale)

    def update(self, buffer: RolloutBuffer, progress: float) -> dict[str, float]:
        """Learn from a rollout. The normaliser stays as it was in it until the update is over."""
        buffer = _transitions_of(buffer)
        algorithm, engine = self.algorithm, self._engine
        if new := self._new_columns:
            self._new_columns, self.policy_state = new.observe(
                self.policy_state, buffer.observations
            )
        reward_scale = self._observe_rewards(buffer)
        experience = self._costs.with_multipliers(self._make_experience(buffer, reward_scale))
        if self._magnet:
            experience = self._magnet.pull(experience, engine)
        report = algorithm._update(engine, experience, self._algorithm_state, progress)
        engine.track_statistics(experience.batch.observations)
        self._publish_policy(buffer, reward_scale)
        if report.skipped_steps:
            warnings.warn(
                "Gradient steps were skipped because they were not finite (see skipped_steps in "
                "the metrics). Lower learning_rate, or turn on norm_obs and norm_reward.",
                stacklevel=1,
            )
        reward = experience.channels[REWARD]
        fit = explained_variance(reward.old_values, reward.targets)
        figures = (*report, fit, reward.discounting.gamma, reward.discounting.gae_lambda)
        return dict(zip(self.metric_names, figures, strict=True)) | self._costs.metrics()

    def observe_calls(self, calls: Sequence[EnvCall]) -> None:
        """Before each rollout, see all that hooks have asked of the environments so far."""

    def observe_evaluation(self, highest_means: Mapping[str, float]) -> None:
        """Learn the most that each limited cost may be for the policy as it is deployed."""
        self._costs.observe_evaluation(highest_means)

    def adopt_trained_policy(self) -> None:
        """Begin a new run gently, so that its first updates keep what the policy has learnt."""
        self._algorithm_state.coefficients["rate_factor"] = _FIRST_RATE_FACTOR
        self._new_columns = NewColumns.of(self.policy_state)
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
        pieces = [
            StoredData(*self._engine.optimizer.state().stored()),
            StoredData(self._algorithm_state.stored(), {}),
            self._timing.stored(),
            self._carried.stored(),
            self._costs.stored(),
        ]
        if self._reward_scaler:
            pieces.append(self._reward_scaler.stored())
        if self._magnet:
            pieces.append(self._magnet.stored())
        if self._new_columns:
            pieces.append(self._new_columns.stored())
        return PolicyFile(self.policy_state, join_pieces(*pieces))

    def restore(self, training: StoredData) -> None:
        """Take whichever parts of a file's training state are there."""
        if optimizer_state := OptimizerState.from_stored(*training):
            self._engine.optimizer.load_state(optimizer_state)
        self._algorithm_state.restore(training.header)
        self._timing.restore(training)
        self._carried.restore(training)
        self._costs.restore(training)
        if self._magnet:
            self._magnet.restore(training)
        self._new_columns = NewColumns.from_stored(training)
        if self._reward_scaler:
            self._reward_scaler.restore(training)

    def _make_engine(self, policy: PolicyState) -> Engine:
        weights = policy.architecture, policy.parameters, policy.buffers
        optimizer = self.algorithm.optimizer
        return make_engine(*weights, self._backend, optimizer=optimizer, threads=self._threads)

    def _rewards_in(self, buffer: RolloutBuffer) -> Array:
        limit = self._clip_reward
        return buffer.rewards.clip(-limit, limit) if limit else buffer.rewards

    def _observe_rewards(self, buffer: RolloutBuffer) -> float:
        """Add to the rewards' statistics. Returns the critic's unit."""
        rewards, scale = self._rewards_in(buffer), self.policy_state.value_scale
        algorithm = self.algorithm
        has_auto = "auto" in (algorithm.gamma, algorithm.gae_lambda, algorithm.finite_horizon)
        if has_auto or algorithm.max_rollout_steps:
            self._timing.observe(buffer, rewards)
        if self._reward_scaler:
            self._reward_scaler.observe(buffer, rewards, self.gamma)
            scale = self._reward_scaler.scale
        self._costs.observe(buffer, algorithm)
        return scale

    def _encode(self, buffer: RolloutBuffer) -> tuple[Observations, Observations]:
        """Each step's observation and each segment's final one. The collector has checked them."""
        encoder = ObservationEncoder(self.policy_state.observations, self.policy_state.normaliser)
        no_masks = np.zeros((buffer.n_segments, 0), bool)
        raw = Observations(buffer.observations, buffer.pixels, buffer.masks)
        raw_final = Observations(buffer.final_observations, buffer.final_pixels, no_masks)
        return encoder.encode(raw)[0], encoder.encode(raw_final)[0]

    def _make_experience(self, buffer: RolloutBuffer, reward_scale: float) -> Experience:
        """The buffer as the networks see it."""
        engine, ends = self._engine, buffer.segment_ends
        observations, final_observations = self._encode(buffer)
        passes = self._carried.unroll(engine, buffer, observations)
        length = engine.architecture.network.sequence_length
        batch = Batch(
            observations=observations,
            actions=buffer.actions,
            old=Distribution(passes[ACTOR].outputs, engine.log_std()),
            old_parameters=engine.parameters(),
            starts=sequence_starts(ends, length) if length else None,
            states={name: unrolled.states for name, unrolled in passes.items()},
            bounds=self._bounds,
        )
        discounting = discounting_for(self.algorithm, [self._timing], buffer, self._box_actions)
        rewards = self._rewards_in(buffer) / reward_scale
        channels = {REWARD: RewardChannel(CRITIC, rewards, discounting)}
        channels |= self._costs.channels(buffer, self.algorithm, self._box_actions)
        return self._add_advantages(Experience(batch, channels, ends, final_observations), passes)

    def _add_advantages(self, experience: Experience, passes: dict[str, Unrolled]) -> Experience:
        return self.algorithm._estimate(self._engine, experience, passes, self._algorithm_state)

    def _publish_policy(self, buffer: RolloutBuffer, value_scale: float) -> None:
        old = self.policy_state
        self.policy_state = replace(
            old,
            parameters=self._engine.parameters(),
            buffers=self._engine.buffers(),
            normaliser=old.normaliser.merged(buffer.observations) if old.normaliser else None,
            value_scale=value_scale,
            bins=dict(self._algorithm_state.bins),
        )


def _transitions_of(buffer: RolloutBuffer) -> RolloutBuffer:
    transitions = buffer.transitions()
    if not len(transitions):
        raise EnvError(
            "MuJoCo's simulation became unstable in every step of a rollout, so there is nothing "
            "to learn from. Shorten the model's timestep, or lower its gains."
        )
    return transitions
