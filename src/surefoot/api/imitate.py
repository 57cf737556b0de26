"""`imitate`."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict

from surefoot.algorithms import PPO
from surefoot.api.policies import factory_for, load
from surefoot.config.plan import Plan, make_plan
from surefoot.config.run import RandomStreams, RunSettings
from surefoot.core import settings
from surefoot.core.errors import SettingError
from surefoot.core.files import PathLike
from surefoot.engines.architecture import DenseArchitecture
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.probe import check_spaces, probe
from surefoot.policy.actor import Actor
from surefoot.policy.function import FunctionActor
from surefoot.policy.policy import Policy, actor_of, state_of
from surefoot.policy.state import PolicyState
from surefoot.report.output import say
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.choice import make_collector
from surefoot.rollout.collector import EnvGroup, Episodes, Seeds, Steps
from surefoot.rollout.evaluation import Episode, Evaluator, trial_length
from surefoot.rollout.threads import ThreadSettings
from surefoot.training import cloning
from surefoot.training.evaluator import is_clearly_higher
from surefoot.training.student import fit_student
from surefoot.training.teacher import Teacher
from surefoot.workers.local import LocalWorker

CLONE_STEPS, STUDENT_STEPS = 20_000, 100_000  # the default budgets
ROUNDS = 5
SCORED_EPISODES = 20
MOST_HALVINGS = 5
# Shares of what a policy gains over an untrained one: how much of it the noise may cost, and how
# much of the expert's gain a clone may lack without a warning.
NOISE_COST, SHORTFALL = 0.1, 0.25


class ScoredClone(NamedTuple):
    """A clone with its noise, and its mean returns."""

    policy: PolicyState
    likeliest: float
    noisy: float
    untrained: float  # of a new policy, to measure gains from


def imitate(
    env: EnvLike,
    expert: Policy | PathLike | Callable[..., Any] | tuple[Any, ...],
    *,
    steps: int | float | str | None = None,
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

    `expert` is a trained policy or its path, a function from an observation to an action, or a
    recording as the pair (observations, actions). A recurrent network needs (observations, actions,
    episode_starts). The expert may see entries that are the network's `critic_only`.

    The actor is fitted over `steps` steps of `env`: 100,000 for a policy, and otherwise 20,000.
    Give the `gamma` that you will train with, if that is not the default.
    """
    given = settings.passed(RunSettings, locals()) | {"eval_every": 0, "opponents": "none"}
    algorithm = PPO(**settings.without_none(gamma=gamma))
    if isinstance(expert, str | os.PathLike):
        expert = load(expert)
    if isinstance(expert, Policy):
        its_factory = factory_for(expert, env, env_kwargs, wrappers)
        given = {"steps": STUDENT_STEPS} | _settings_of_student(given, expert, its_factory)
        plan = _plan_for_one_agent(env, given, algorithm, network)
        policy, report = _imitate_teacher(plan, expert, its_factory.wrapping.frame_stack)
    else:
        plan = _plan_for_one_agent(env, {"steps": CLONE_STEPS} | given, algorithm, network)
        policy, report = _imitate_controller(plan, expert)
    if verbose:
        say(report)
    return Policy(policy)


def _plan_for_one_agent(env: EnvLike, given: dict[str, Any], algorithm: PPO, network: Any) -> Plan:
    plan = make_plan(env, None, given, algorithm, network)
    if plan.policy.team:
        raise SettingError(
            f"imitate copies one agent, and {plan.factory.label} has several. Train with the "
            "expert as a baseline or as an opponent."
        )
    return plan


def _settings_of_student(
    given: dict[str, Any], teacher: Policy, factory: EnvFactory
) -> dict[str, Any]:
    """By default, it gets the environment as its teacher did."""
    wrappers, frame_stack = factory.wrapping
    defaults = {"frame_stack": frame_stack, "rescale_actions": state_of(teacher).actions.rescale}
    return defaults | given | {"env_kwargs": factory.kwargs, "wrappers": wrappers}


def _imitate_teacher(plan: Plan, expert: Policy, frames: int) -> tuple[PolicyState, str]:
    """The student of a policy that stacks so many `frames`, and what to say of it."""
    run, streams = plan.config.run, RandomStreams(plan.config.run.seed)
    own = _score_teacher(plan, expert, frames)
    units = state_of(expert).actions
    typical = units.offset + np.outer([-0.5, 0.5], units.scale)  # to which those units are fitted
    architecture = plan.policy.architecture
    actions = plan.policy.actions.fitted_to(
        typical, architecture.symmetry, architecture.action_rows
    )
    student = replace(plan.policy, actions=actions)
    teacher = Teacher(actor_of(expert), frames, student, run.n_envs, streams.teacher())
    with closing(_worker(plan, plan.factory, streams.envs(run.n_envs))) as worker:
        student = fit_student(student, plan, worker, teacher)
    with closing(_worker(plan, plan.factory, {})) as worker:
        scored = _choose_noise(plan, student, worker.run_episodes)
    advice = (
        "To work out what it cannot see, a student needs memory: frame_stack, or "
        "network=Recurrent(...). If it has that, give more steps or a larger network."
    )
    report = _report(scored, own, ("teacher", "student"), advice)
    return _with_critic(plan, scored.policy, min(run.steps, CLONE_STEPS)), report


def _score_teacher(plan: Plan, expert: Policy, frames: int) -> float:
    """Its mean return. The environment must have all that its actor reads, and may have more."""
    factory = replace(plan.factory, wrapping=plan.factory.wrapping._replace(frame_stack=frames))
    observations, actions, *_ = probe(factory, needs_copies=False)
    whole = state_of(expert)
    acting = replace(whole, observations=actor_of(expert).observations)
    needed, read = acting.observations.space, observations
    if isinstance(observations, Dict) and isinstance(needed, Dict):
        read = Dict({key: part for key, part in observations.items() if key in needed.spaces})
    check_spaces(acting, factory.label, (read, actions))

    is_dense = isinstance(whole.architecture, DenseArchitecture)
    compiled = factory.compiled and is_dense and whole.observations.accepts(observations)
    until = Episodes(_scored_seeds(plan), whole.deterministic)
    with closing(_worker(plan, replace(factory, compiled=compiled), {})) as worker:
        return float(np.mean(_returns(worker.run_episodes(whole if compiled else acting, until))))


def _imitate_controller(plan: Plan, expert: Any) -> tuple[PolicyState, str]:
    """The clone of a function or of a recording, and what to say of it."""
    streams = RandomStreams(plan.config.run.seed)
    factory = replace(plan.factory, compiled=False)  # The expert is asked in Python.
    recording = None if callable(expert) else cloning.read_recording(plan.policy, expert)
    with factory.code.own_imports(), ExitStack() as stack:
        made = factory.open(stack, quiet=True)
        clone = _clone(plan, EnvGroup(factory, {0: made}, streams.envs(1)), expert, recording)
        play, own = Evaluator(factory, [made]).play, None
        scored = _choose_noise(plan, clone, lambda policy, until: play(Actor(policy), until))
        if callable(expert):
            episodes = play(
                FunctionActor(scored.policy, expert), Episodes(_scored_seeds(plan), True)
            )
            own = float(np.mean(_returns(episodes)))
    advice = (
        "The expert must depend on nothing but the observation. If it does, give more steps or a "
        "larger network."
    )
    report = _report(scored, own, ("expert", "clone"), advice)
    return _with_critic(plan, scored.policy, plan.config.run.steps), report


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
        symmetry, rows = policy.architecture.symmetry, policy.architecture.action_rows
        actions = plan.policy.actions.fitted_to(data.actions, symmetry, rows)
        policy = replace(policy, actions=actions)
        policy = cloning.fit_actor(policy, plan, data)
    return policy


def _choose_noise(
    plan: Plan, clone: PolicyState, play: Callable[[PolicyState, Episodes], list[Episode]]
) -> ScoredClone:
    """Give a fitted actor the most noise that costs it little."""
    seeds = _scored_seeds(plan)
    if plan.time_limit is None:
        longest = trial_length(partial(play, clone), Episodes(seeds[:1], deterministic=True))
        clone = replace(clone, longest_episode=longest)
    # An untrained actor in the clone's units, or its poor return would excuse any clone.
    first = replace(plan.policy, actions=clone.actions, longest_episode=clone.longest_episode)
    untrained = float(np.mean(_returns(play(first, Episodes(seeds, deterministic=False)))))
    likeliest = _returns(play(clone, Episodes(seeds, deterministic=True)))
    cloned = float(np.mean(likeliest))
    tolerated = cloned - NOISE_COST * abs(cloned - untrained)
    for halvings in range(MOST_HALVINGS + 1):
        policy = cloning.with_noise(clone, halvings)
        sampled = _returns(play(policy, Episodes(seeds, deterministic=False)))
        if np.mean(sampled) >= tolerated:
            break
    if is_clearly_higher(sampled, likeliest):  # as it is where the expert must be random
        policy = replace(policy, deterministic=False)
    return ScoredClone(policy, cloned, float(np.mean(sampled)), untrained)


def _report(scored: ScoredClone, own: float | None, names: tuple[str, str], advice: str) -> str:
    """The returns in words. If they are far below the expert's `own`, it warns with `advice`."""
    (expert, clone), (policy, likeliest, noisy, untrained) = names, scored
    report = f"The {clone} returns {likeliest:,.5g}, and {noisy:,.5g} with its noise."
    if not policy.deterministic:
        report += " So it samples its actions."
    if own is not None:
        report = f"The {expert} returns {own:,.5g}. {report}"
        played = likeliest if policy.deterministic else noisy
        if played < own - SHORTFALL * abs(own - untrained):
            warnings.warn(f"{report} {advice}", stacklevel=4)
    return report


def _with_critic(plan: Plan, policy: PolicyState, steps: int) -> PolicyState:
    seeds = RandomStreams(plan.config.run.seed).envs(plan.config.run.n_envs)
    with closing(_worker(plan, plan.factory, seeds)) as worker:
        return cloning.fit_critic(policy, plan, worker, steps)


def _worker(plan: Plan, factory: EnvFactory, seeds: Seeds) -> LocalWorker:
    threads = ThreadSettings(plan.config.run.threads, plan.config.run.step_timeout)
    return LocalWorker(factory, seeds, None, threads=threads)


def _scored_seeds(plan: Plan) -> list[int]:
    return RandomStreams(plan.config.run.seed).evaluation(SCORED_EPISODES)


def _returns(episodes: list[Episode]) -> list[float]:
    return [episode.total_reward for episode in episodes]
