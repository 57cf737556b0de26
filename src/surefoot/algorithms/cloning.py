"""Behaviour cloning, and the policy evaluation that gives a clone its critic."""

import math
from typing import NamedTuple

import numpy as np

from surefoot.algorithms.advantages import Experience, recompute_advantages, value_losses
from surefoot.algorithms.base import AlgorithmState, OnPolicy
from surefoot.algorithms.epochs import minibatches_of
from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, Architecture, DenseArchitecture
from surefoot.engines.losses import KL
from surefoot.engines.optimizers import OptimizerConfig, StepRule
from surefoot.engines.protocol import Batch, Distribution, Engine, EpochReport
from surefoot.maths.distributions import MASKED, HeadKind, spans
from surefoot.maths.schedules import Schedule, value_at

# The actor learns a distribution around the expert's action: a Gaussian of this σ, or the
# expert's choice with this share of the probability spread over all allowed ones.
EXPERT_STD, SMOOTHING = 0.2, 0.1

ACTOR_STEPS, ACTOR_BATCH_SIZE, ACTOR_RATE = 100, 256, Schedule(3e-3)
MODULES_RATE = Schedule(5e-4)  # An MLP's rate can leave a convolution's ReLUs all dead.
CRITIC_EPOCHS, CRITIC_BATCH_SIZE, CRITIC_RATE = 8, 128, Schedule(2e-3, 2e-4)


class FitReport(NamedTuple):
    """One update of either."""

    skipped_steps: int


class Cloning(OnPolicy):
    """Minimise KL(expert ‖ π), on a rollout whose actions are an expert's."""

    _name = "cloning"
    _report = FitReport

    def _update(
        self, engine: Engine, experience: Experience, state: AlgorithmState, progress: float
    ) -> FitReport:
        report = clone_actions(engine, experience.batch, state.rng, progress, ACTOR_RATE)
        return FitReport(report.skipped)


def clone_actions(
    engine: Engine, batch: Batch, rng: np.random.Generator, progress: float, dense_rate: Schedule
) -> EpochReport:
    """Take `ACTOR_STEPS` gradient steps towards the batch's actions."""
    allowed = engine.architecture.allowed_actions(batch.observations)
    expert = expert_distribution(engine.architecture, batch.actions, allowed)
    batch = batch._replace(old=expert, old_parameters=None)
    steps_per_epoch = max(1, len(batch.actions) // ACTOR_BATCH_SIZE)
    epochs = math.ceil(ACTOR_STEPS / steps_per_epoch)
    minibatches = minibatches_of(batch, ACTOR_BATCH_SIZE, rng, epochs)
    minibatches = minibatches._replace(edges=minibatches.edges[: ACTOR_STEPS + 1])
    rate = dense_rate if isinstance(engine.architecture, DenseArchitecture) else MODULES_RATE
    config = OptimizerConfig({ACTOR: StepRule(value_at(rate, progress))}, 1.0)
    return engine.epoch(batch, [KL(weight=1.0)], minibatches, config)


class PolicyEvaluation(OnPolicy):
    """Fit the critic to the returns of an actor that stays as it is, with any shared trunk."""

    _name = "policy_evaluation"
    _report = FitReport

    def _update(
        self, engine: Engine, experience: Experience, state: AlgorithmState, progress: float
    ) -> FitReport:
        rule = StepRule(value_at(CRITIC_RATE, progress))
        config = OptimizerConfig(dict.fromkeys(engine.architecture.networks, rule), 1.0)
        skipped = 0
        for epoch in range(CRITIC_EPOCHS):
            if epoch > 0:
                experience = recompute_advantages(engine, experience, self.critic_target)
            batch, terms = experience.batch, value_losses(experience)
            minibatches = minibatches_of(batch, CRITIC_BATCH_SIZE, state.rng)
            skipped += engine.epoch(batch, terms, minibatches, config).skipped
        return FitReport(skipped)


def expert_distribution(architecture: Architecture, samples: Array, masks: Array) -> Distribution:
    """The distribution that the actor should have in each state, around the expert's sample."""
    rows = len(samples)
    outputs, log_std = np.zeros((rows, architecture.outputs)), np.zeros(architecture.outputs)
    if not masks.size:
        masks = np.ones((rows, architecture.mask_size), bool)
    for span in spans(architecture.heads):
        sample, allowed = samples[:, span.action], masks[:, span.mask]
        if span.kind == HeadKind.GAUSSIAN:
            outputs[:, span.outputs], log_std[span.outputs] = sample, math.log(EXPERT_STD)
        elif span.kind == HeadKind.CATEGORICAL:
            outputs[:, span.outputs] = _smoothed(sample, allowed)
        else:
            pairs = _smoothed(sample[..., None], allowed.reshape(rows, -1, 2))
            outputs[:, span.outputs] = pairs[..., 1] - pairs[..., 0]
    return Distribution(outputs.astype(np.float32), log_std.astype(np.float32))


def _smoothed(chosen: Array, allowed: Array) -> Array:
    """Log-probabilities of the choices along the last axis."""
    one_hot = chosen == np.arange(allowed.shape[-1])
    probabilities = (1 - SMOOTHING) * one_hot + SMOOTHING / allowed.sum(axis=-1, keepdims=True)
    return np.where(allowed, np.log(probabilities), MASKED)
