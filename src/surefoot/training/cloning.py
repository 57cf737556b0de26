"""Fitting a policy to an expert: its actor, its noise and its critic."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from surefoot.algorithms import Algorithm
from surefoot.algorithms.cloning import EXPERT_STD, Cloning, PolicyEvaluation
from surefoot.config.plan import Plan
from surefoot.core import settings
from surefoot.engines.architecture import ACTOR
from surefoot.maths.distributions import MIN_LOG_STD, HeadKind, spans
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.collector import Steps
from surefoot.training.learner import Learner
from surefoot.workers.local import RolloutSource

# Each runs the actor through the demonstrations again, so a cell's stored states keep up with it.
ACTOR_UPDATES = 10


def fit_actor(policy: PolicyState, plan: Plan, data: RolloutBuffer) -> PolicyState:
    """Behaviour cloning. The actions in `data` are the expert's, in the environment's units."""
    samples = (data.actions - policy.actions.offset) / policy.actions.scale
    data = replace(data, actions=samples.astype(np.float32))
    start = _with_log_std(policy, math.log(EXPERT_STD))
    fitted = _learn(Cloning, start, plan, lambda _: data, ACTOR_UPDATES)
    return replace(fitted, value_scale=policy.value_scale)


def fit_critic(policy: PolicyState, plan: Plan, source: RolloutSource) -> PolicyState:
    """Evaluate the noisy actor, over the run's budget."""
    config = plan.config
    steps = Steps(
        dict.fromkeys(range(config.run.n_envs), config.rollout_steps // config.run.n_envs)
    )
    updates = math.ceil(config.run.steps / config.rollout_steps)
    fitted = _learn(PolicyEvaluation, policy, plan, lambda now: source.collect(now, steps), updates)
    return replace(fitted, buffers=policy.buffers)


def _learn(
    kind: type[Algorithm],
    policy: PolicyState,
    plan: Plan,
    collect: Callable[[Behaviour], RolloutBuffer],
    updates: int,
) -> PolicyState:
    """So many updates, with the run's common settings and the normaliser held still."""
    algorithm = kind(**settings.belonging_to(kind, settings.values(plan.config.algorithm)))
    config = replace(plan.config, algorithm=algorithm)
    learner = Learner(config, policy, plan.backend, time_limit=plan.time_limit)
    for done in range(updates):
        learner.update(collect(learner.behaviour()), done / updates)
        learner.policy_state = replace(learner.policy_state, normaliser=policy.normaliser)
    return learner.policy_state


def with_noise(policy: PolicyState, halvings: int) -> PolicyState:
    """A fitted actor whose σ is its `log_std_init`, halved so often. Its choices sharpen alike.

    That σ becomes its `log_std_init`, to which a run's floor and ceiling on the noise are relative.
    """
    architecture, network = policy.architecture, policy.architecture.network
    log_std = max(network.log_std_init - halvings * math.log(2), MIN_LOG_STD)
    noisy = _with_log_std(policy, log_std)
    if getattr(network, "actor", None) is None:  # A user's actor need not end in a dense layer.
        named = architecture.split(noisy.parameters)
        *_, weight, bias = (part for name, part in named.items() if name.startswith(f"{ACTOR}."))
        for span in spans(architecture.heads):
            if span.kind != HeadKind.GAUSSIAN:
                weight[span.outputs] *= 1 + halvings / 2
                bias[span.outputs] *= 1 + halvings / 2
    return replace(noisy, architecture=architecture.with_settings(log_std_init=round(log_std, 3)))


def _with_log_std(policy: PolicyState, log_std: float) -> PolicyState:
    parameters = policy.parameters.copy()
    parameters[policy.architecture.log_std_span] = log_std
    return replace(policy, parameters=parameters)
