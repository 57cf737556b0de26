"""Fitting an MLP to an expert: its actor, its noise and its critic."""

import math
from dataclasses import replace

import numpy as np

from surefoot.algorithms import PPO
from surefoot.config.run import Config
from surefoot.core.arrays import Array
from surefoot.engines.architecture import DenseArchitecture
from surefoot.engines.backend import AUTO_ON_CPU, make_engine
from surefoot.engines.protocol import Batch, Distribution, Minibatches, Objective, OptimizerConfig
from surefoot.maths.distributions import MASKED, MIN_LOG_STD, HeadKind, spans
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.policy.state import PolicyState
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.collector import Steps
from surefoot.training.learner import Learner
from surefoot.workers.local import RolloutSource

# The actor learns a distribution around the expert's action: a Gaussian of this σ, or the
# expert's choice with this share of the probability spread over all allowed ones.
EXPERT_STD, SMOOTHING = 0.2, 0.1

# A fit has these many stages of these many gradient steps. The rate falls from stage to stage.
STAGES, STAGE_STEPS, BATCH_SIZE, LEARNING_RATE = 10, 100, 256, 3e-3


def expert_distribution(policy: PolicyState, samples: Array, masks: Array) -> Distribution:
    """The distribution that the actor should have in each state, around the expert's sample."""
    architecture, rows = policy.architecture, len(samples)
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


def fit_actor(policy: PolicyState, data: RolloutBuffer, rng: np.random.Generator) -> PolicyState:
    """Behaviour cloning: minimise KL(expert ‖ π), which is PPO's penalty with no advantages."""
    start = policy.parameters.copy()
    start[policy.architecture.groups["log_std"]] = math.log(EXPERT_STD)
    engine = make_engine(policy.architecture, start, {}, AUTO_ON_CPU, optimizer="soap")
    raw = data.observation_rows(slice(None))
    inputs, _ = ObservationEncoder(policy.observations, policy.normaliser).encode(raw)
    samples = (data.actions - policy.actions.offset) / policy.actions.scale
    rows = len(samples)
    zeros = np.zeros(rows, np.float32)
    batch = Batch(
        observations=inputs,
        actions=samples.astype(np.float32),
        rewards=zeros,
        terminated=np.zeros(rows, bool),
        gamma=0.0,
        gae_lambda=0.0,
        segment_ends=np.array([rows]),
        final_observations=inputs.rows(slice(1)),
        old_values=zeros,
        old=expert_distribution(policy, samples, data.masks),
        old_parameters=start,
        advantages=zeros,
        targets=zeros,
    )
    edges = BATCH_SIZE * np.arange(STAGE_STEPS + 1)
    for stage in range(STAGES):
        minibatches = Minibatches(rng.integers(rows, size=edges[-1]), edges)
        config = OptimizerConfig(LEARNING_RATE * (1 - stage / STAGES), 0.0, max_grad_norm=1.0)
        engine.epoch(batch, minibatches, Objective(kl_coef=1.0), config)
    return replace(policy, parameters=engine.parameters())


def with_noise(policy: PolicyState, halvings: int) -> PolicyState:
    """A fitted actor whose σ is its `log_std_init`, halved so often. Its choices sharpen alike.

    That σ becomes its `log_std_init`, to which a run's floor and ceiling on the noise are relative.
    """
    architecture, parameters = policy.architecture, policy.parameters.copy()
    assert isinstance(architecture, DenseArchitecture)
    log_std = max(architecture.network.log_std_init - halvings * math.log(2), MIN_LOG_STD)
    parameters[architecture.groups["log_std"]] = log_std
    named, last = architecture.split(parameters), architecture.actor[-1].name
    for span in spans(architecture.heads):
        if span.kind != HeadKind.GAUSSIAN:
            named[f"{last}.weight"][span.outputs] *= 1 + halvings / 2
            named[f"{last}.bias"][span.outputs] *= 1 + halvings / 2
    network = replace(architecture.network, log_std_init=round(log_std, 3))
    return replace(
        policy, architecture=replace(architecture, network=network), parameters=parameters
    )


def fit_critic(
    policy: PolicyState, config: Config, collector: RolloutSource, time_limit: int | None
) -> PolicyState:
    """Evaluate the noisy actor: PPO's updates with the actor and the normaliser held still."""
    assert isinstance(config.algorithm, PPO)
    frozen = replace(
        config.algorithm, learning_rate=0.0, min_std_ratio=None, max_std_ratio=None, desired_kl=None
    )
    learner = Learner(replace(config, algorithm=frozen), policy, AUTO_ON_CPU, time_limit=time_limit)
    assert frozen.n_steps is not None
    steps = Steps(dict.fromkeys(range(config.run.n_envs), frozen.n_steps))
    rollouts = math.ceil(config.run.steps / config.rollout_steps)
    for done in range(rollouts):
        learner.update(collector.collect(learner.behaviour(), steps), done / rollouts)
        learner.policy_state = replace(learner.policy_state, normaliser=policy.normaliser)
    return learner.policy_state
