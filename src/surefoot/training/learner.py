"""Turning rollouts into better policies."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from surefoot.algorithms.base import Experience, State, make_batch
from surefoot.core.errors import SettingError
from surefoot.core.network import Architecture
from surefoot.core.rollout import Rollout
from surefoot.core.spaces import ActionLayout, ObservationLayout
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.initial import initial_parameters
from surefoot.maths.statistics import RunningMoments, explained_variance
from surefoot.policy.actor import Actor
from surefoot.policy.contents import Contents, EnvName
from surefoot.policy.file import TrainingState
from surefoot.policy.normaliser import Normaliser
from surefoot.training.config import Config
from surefoot.training.rewards import RewardScaler

MAX_ROLLOUT_NUMBERS = 1_000_000_000


class Checkpoint(NamedTuple):
    """A policy and the training state of the same moment."""

    contents: Contents
    training: TrainingState


def first_policy(
    config: Config,
    observations: ObservationLayout,
    actions: ActionLayout,
    env: EnvName | None,
    rng: np.random.Generator,
) -> Contents:
    """An untrained policy for these spaces."""
    numbers = min(config.rollout_steps, config.run.steps) * (observations.width + actions.width)
    if numbers > MAX_ROLLOUT_NUMBERS:
        raise SettingError(
            f"One rollout would hold {numbers:,} numbers and the limit is "
            f"{MAX_ROLLOUT_NUMBERS:,}. Lower n_steps or n_envs."
        )
    architecture = Architecture(observations.width, actions.heads, config.network)
    normalised = config.run.norm_obs and not observations.categories
    normaliser = Normaliser(RunningMoments.empty(observations.size)) if normalised else None
    parameters = initial_parameters(architecture, rng)
    return Contents(observations, actions, architecture, parameters, normaliser, 1.0, env)


class Learner:
    """Owns all that learning changes. `checkpoint` is whole even if an update is interrupted."""

    def __init__(self, config: Config, contents: Contents, rng: np.random.Generator) -> None:
        self._algorithm = config.algorithm
        self._engine = CompiledEngine(contents.architecture, contents.parameters)
        self._state = State(rng)
        self._budget, self._steps, self._updates = config.run.steps, 0, 0
        self._rewards = None
        if config.run.norm_reward:
            self._rewards = RewardScaler(config.run.n_envs, config.algorithm.gamma)
        self.checkpoint = Checkpoint(contents, self._training_state())

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The keys of what `learn` returns."""
        return (*self._algorithm._report._fields, "explained_variance")

    def prime(self, rollout: Rollout) -> None:
        """Take a first rollout's statistics, without learning from it."""
        self._finish(rollout, self._reward_scale(rollout))

    def learn(self, rollout: Rollout) -> dict[str, float]:
        """One update. The normaliser stays as it was in the rollout until the update is over."""
        actor, scale = Actor(self.checkpoint.contents), self._reward_scale(rollout)
        experience = Experience(
            actor.features(rollout.observations),
            rollout.actions,
            rollout.rewards / scale,
            rollout.terminated,
            rollout.segment_ends,
            actor.features(rollout.final_observations),
        )
        batch = make_batch(self._algorithm, self._engine, experience)
        progress = self._steps / self._budget
        report = self._algorithm._update(self._engine, experience, batch, self._state, progress)
        self._updates += 1
        self._finish(rollout, scale)
        if report.skipped_steps:
            warnings.warn(
                "Gradient steps were skipped because they were not finite (see skipped_steps in "
                "the metrics). Lower learning_rate, or turn on norm_obs and norm_reward.",
                stacklevel=1,
            )
        fit = explained_variance(batch.old_values, batch.targets)
        return dict(zip(self.metric_names, (*report, fit), strict=True))

    def _reward_scale(self, rollout: Rollout) -> float:
        if self._rewards is None:
            return 1.0
        self._rewards.observe(rollout)
        return self._rewards.scale

    def _finish(self, rollout: Rollout, value_scale: float) -> None:
        self._steps += len(rollout)
        old = self.checkpoint.contents
        contents = replace(
            old,
            parameters=self._engine.parameters(),
            normaliser=old.normaliser.merged(rollout.observations) if old.normaliser else None,
            value_scale=value_scale,
        )
        self.checkpoint = Checkpoint(contents, self._training_state())

    def _training_state(self) -> TrainingState:
        adam = self._engine.adam_state()
        values = {
            "algo": self._algorithm._name,
            "steps": self._steps,
            "updates": self._updates,
            "adam_steps": adam.steps,
            "coefficients": dict(self._state.coefficients),
            "rng": self._state.rng.bit_generator.state,
            "returns": None,
        }
        tensors = {"adam.first": adam.first, "adam.second": adam.second}
        if self._rewards:
            samples, mean, variance = self._rewards.moments
            values["returns"] = {
                "samples": samples,
                "mean": float(mean),
                "variance": float(variance),
            }
            tensors["running_returns"] = self._rewards.returns.copy()
        return TrainingState(values, tensors)
