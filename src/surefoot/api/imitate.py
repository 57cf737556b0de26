"""`imitate`."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from surefoot.algorithms import PPO
from surefoot.config.plan import Plan, make_plan
from surefoot.config.run import RandomStreams, RunSettings
from surefoot.core import settings
from surefoot.envs.factory import EnvLike, time_limit
from surefoot.policy.actor import Actor
from surefoot.policy.function import FunctionActor
from surefoot.policy.policy import Policy
from surefoot.policy.state import PolicyState
from surefoot.report.output import say
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.choice import make_collector
from surefoot.rollout.collector import EnvGroup, Episodes, Steps
from surefoot.rollout.evaluation import Evaluator, trial_length
from surefoot.training import cloning
from surefoot.training.evaluator import is_clearly_higher
from surefoot.workers.local import LocalWorker

ROUNDS = 5
SCORED_EPISODES = 20
MOST_HALVINGS = 5
# Shares of what a policy gains over an untrained one: how much of it the noise may cost, and how
# much of the expert's gain a clone may lack without a warning.
NOISE_COST, SHORTFALL = 0.1, 0.25


def imitate(
    env: EnvLike,
    expert: Callable[..., Any] | tuple[Any, ...],
    *,
    steps: int | float | str = 20_000,
    seed: int | None = None,
    network: Any = None,
    gamma: float | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: str | Sequence[str | type] | None = None,
    frame_stack: int | None = None,
    action_masks: bool | None = None,
    rescale_actions: bool | None = None,
    verbose: bool = True,
) -> Policy:
    """A policy that acts as `expert` does, and is ready for `train(start_from=...)`.

    `expert` is a function from an observation to an action, or a recording as the pair
    (observations, actions). A recurrent network needs (observations, actions, episode_starts).
    The actor is fitted over `steps` steps of `env`, and the critic over as many again. Give the
    `gamma` that you will train with, if that is not the default.
    """
    given = settings.passed(RunSettings, locals())
    algorithm = PPO(**settings.without_none(gamma=gamma))
    plan = make_plan(env, None, given | {"eval_every": 0}, algorithm, network)
    streams = RandomStreams(plan.config.run.seed)
    factory = replace(plan.factory, compiled=False)  # The expert is asked in Python.
    recording = None if callable(expert) else cloning.read_recording(plan.policy, expert)
    with factory.code.own_imports(), ExitStack() as stack:
        made = factory.open(stack, quiet=True)
        clone = _clone(plan, EnvGroup(factory, {0: made}, streams.envs(1)), expert, recording)
        evaluator, scored = Evaluator(factory, [made]), streams.evaluation(SCORED_EPISODES)

        def score(actor: Actor, *, deterministic: bool) -> list[float]:
            episodes = evaluator.play(actor, Episodes(scored, deterministic))
            return [episode.total_reward for episode in episodes]

        if time_limit(made) is None:
            length = trial_length(partial(evaluator.play, Actor(clone)), scored[0], True)
            clone = replace(clone, longest_episode=length)
        # An untrained actor in the clone's units, or its poor return would excuse any clone.
        first = replace(plan.policy, actions=clone.actions, longest_episode=clone.longest_episode)
        untrained = float(np.mean(score(Actor(first), deterministic=False)))
        likeliest = score(Actor(clone), deterministic=True)
        cloned = float(np.mean(likeliest))
        tolerated = cloned - NOISE_COST * abs(cloned - untrained)
        for halvings in range(MOST_HALVINGS + 1):  # to find the most noise that is tolerated
            policy = cloning.with_noise(clone, halvings)
            sampled = score(Actor(policy), deterministic=False)
            if np.mean(sampled) >= tolerated:
                break
        noisy = float(np.mean(sampled))
        if is_clearly_higher(sampled, likeliest):  # as it is where the expert must be random
            policy = replace(policy, deterministic=False)
        report = f"The clone returns {cloned:,.5g}, and {noisy:,.5g} with its noise."
        if not policy.deterministic:
            report += " So it samples its actions."
        if callable(expert):
            own = float(np.mean(score(FunctionActor(clone, expert), deterministic=True)))
            report = f"The expert returns {own:,.5g}. {report}"
            played = cloned if policy.deterministic else noisy
            if played < own - SHORTFALL * abs(own - untrained):
                warnings.warn(
                    f"{report} The expert must depend on nothing but the observation. If it does, "
                    "give more steps or a larger network.",
                    stacklevel=2,
                )
    with closing(LocalWorker(plan.factory, streams.envs(plan.config.run.n_envs), None)) as worker:
        policy = cloning.fit_critic(policy, plan, worker)
    if verbose:
        say(report)
    return Policy(policy)


def _clone(
    plan: Plan, group: EnvGroup, expert: Any, recording: RolloutBuffer | None
) -> PolicyState:
    """DAgger (Ross et al. 2011, arXiv 1011.0686): the expert plays first, and then the clone.

    A recording cannot label the clone's states, so those serve only the normaliser.
    """
    policy, run, collector = plan.policy, plan.config.run, make_collector(group)
    labelled = []
    until = Steps({0: math.ceil(run.steps / ROUNDS)})
    for index in range(ROUNDS):
        collector.abandon_episodes_of(group.envs[0])  # So every segment starts its episode.
        if recording is None:
            seen = collector.collect(FunctionActor(policy, expert, only_labels=index > 0), until)
        else:
            seen = collector.collect(Actor(policy), until) if index else recording
        if recording is None or index == 0:
            labelled.append(seen)
        if policy.normaliser:
            policy = replace(policy, normaliser=policy.normaliser.merged(seen.observations))
        data = RolloutBuffer.concatenate(labelled)
        actions = plan.policy.actions.fitted_to(data.actions, policy.architecture.symmetry)
        policy = replace(policy, actions=actions)
        policy = cloning.fit_actor(policy, plan, data)
    return policy
