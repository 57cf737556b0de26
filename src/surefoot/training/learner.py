"""Turning rollouts into better policies."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from surefoot.algorithms.base import Experience, State, make_batch
from surefoot.core.rollout import Rollout, seen_in
from surefoot.engines.choice import make_engine
from surefoot.maths.statistics import explained_variance
from surefoot.policy.actor import Actor
from surefoot.policy.contents import Contents
from surefoot.policy.file import TrainingState
from surefoot.training.config import Config
from surefoot.training.rewards import RewardScaler


class Checkpoint(NamedTuple):
    """A policy and the training state of the same moment."""

    contents: Contents
    training: TrainingState


class Learner:
    """Owns all that learning changes. `checkpoint` is whole even if an update is interrupted."""

    def __init__(
        self, config: Config, contents: Contents, rng: np.random.Generator, device: str | None
    ) -> None:
        self._algorithm, self._clip_reward = config.algorithm, config.run.clip_reward
        self._engine = make_engine(
            contents.architecture, contents.parameters, contents.buffers, device
        )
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
        self._finish(rollout, self._reward_scale(self._clipped(rollout)))

    def learn(self, rollout: Rollout) -> dict[str, float]:
        """One update. The normaliser stays as it was in the rollout until the update is over."""
        rollout = self._clipped(rollout)
        actor, scale = Actor(self.checkpoint.contents), self._reward_scale(rollout)
        seen, finals = map(actor.inputs, seen_in(rollout))
        experience = Experience(
            seen,
            rollout.actions,
            rollout.rewards / scale,
            rollout.terminated,
            rollout.segment_ends,
            finals,
        )
        batch = make_batch(self._algorithm, self._engine, experience)
        progress = self._steps / self._budget
        report = self._algorithm._update(self._engine, experience, batch, self._state, progress)
        self._engine.track_statistics(seen)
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

    def _clipped(self, rollout: Rollout) -> Rollout:
        limit = self._clip_reward
        return replace(rollout, rewards=rollout.rewards.clip(-limit, limit)) if limit else rollout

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
            buffers=self._engine.buffers(),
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
