"""Fitting a policy to an expert: reading a recording, then the actor, its noise and the critic."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from surefoot.algorithms import Algorithm
from surefoot.algorithms.cloning import EXPERT_STD, Cloning, PolicyEvaluation
from surefoot.config.plan import Plan
from surefoot.core import settings
from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.maths.distributions import MIN_LOG_STD
from surefoot.policy.actor import Actor
from surefoot.policy.function import action_rows, is_allowed
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer, SegmentEnd
from surefoot.rollout.collector import Steps
from surefoot.training.learner import Learner
from surefoot.workers.local import RolloutSource

# Each runs the actor through the demonstrations again, so a cell's stored states keep up with it.
ACTOR_UPDATES = 10


def read_recording(policy: PolicyState, recording: Any) -> RolloutBuffer:
    """A user's observations, actions and any episode starts, as segments with no rewards.

    Its actions are in the environment's units, as those that a `FunctionActor` records.
    """
    if not (isinstance(recording, tuple | list) and len(recording) in (2, 3)):
        raise SettingError(
            "expert must be a Policy or its path, a function from an observation to an action, "
            f"or the pair (observations, actions), not {reprlib.repr(recording)}."
        )
    raw, _ = policy.observations.with_mask_at(policy.mask_columns).read(recording[0])
    actions = action_rows(policy.actions, recording[1])
    if len(raw.numbers) != len(actions) or not len(actions):
        raise SettingError(
            f"The recording has {len(raw.numbers):,} observations and {len(actions):,} actions. "
            "Give one action for each observation, and leave out each episode's last observation."
        )
    for row in policy.observations.invalid_rows(raw.numbers):
        fault = policy.observations.describe_invalid(raw.numbers[row])
        raise SettingError(f"In row {row} of the recording, the {fault}.")
    for row, flags in enumerate(raw.masks):
        if not is_allowed(policy.actions, actions[row], flags):
            raise SettingError(
                f"In row {row} of the recording, the observation's mask forbids the action. Pair "
                "each action with the observation that came before it."
            )
    last_rows = _last_rows(policy, recording[2:], len(actions))
    buffer = RolloutBuffer.allocate(Actor(policy), len(actions))
    buffer.observations, buffer.pixels = raw.numbers, raw.pixels
    buffer.actions, buffer.rewards = actions, np.zeros(len(actions))
    if raw.masks.size:  # Otherwise every action counts as allowed.
        buffer.masks = raw.masks
    envs, causes = np.zeros_like(last_rows), np.full(len(last_rows), SegmentEnd.INTERRUPTED)
    buffer.end_segments(envs, last_rows, causes, raw.numbers[last_rows], raw.pixels[last_rows])
    buffer.keep_rows(slice(None))
    EpisodeTracker(1).record(buffer, policy.observations)
    return buffer


def _last_rows(policy: PolicyState, episode_starts: Sequence[Any], count: int) -> Array:
    """The last step of each episode. `episode_starts` holds the user's flags, or nothing."""
    if not episode_starts:
        if policy.architecture.state_size:
            raise SettingError(
                "A recurrent network must know where each episode of the recording begins. Give "
                "(observations, actions, episode_starts), with the steps in order, and "
                "episode_starts true at each episode's first step."
            )
        return np.array([count - 1])
    flags = np.asarray(episode_starts[0], object)
    if flags.shape != (count,) or not np.isin(flags, (0, 1)).all() or not flags[0]:
        raise SettingError(
            f"episode_starts must be {count:,} flags, true at each episode's first step, including "
            f"the recording's first, not {reprlib.repr(episode_starts[0])}. If you have flags for "
            "the episodes' ends, such as dones, give np.append(True, dones[:-1])."
        )
    return np.append(np.flatnonzero(flags[1:]), count - 1)


def fit_actor(policy: PolicyState, plan: Plan, data: RolloutBuffer) -> PolicyState:
    """Behaviour cloning. The actions in `data` are the expert's, in the environment's units."""
    samples = (data.actions - policy.actions.offset) / policy.actions.scale
    data = replace(data, actions=samples.astype(np.float32))
    start = with_log_std(policy, math.log(EXPERT_STD))
    fitted = _learn(Cloning, start, plan, lambda _: data, ACTOR_UPDATES)
    return replace(fitted, value_scale=policy.value_scale)


def fit_critic(policy: PolicyState, plan: Plan, source: RolloutSource, budget: int) -> PolicyState:
    """Evaluate the noisy actor, over so many steps."""
    config = plan.config
    steps = Steps(
        dict.fromkeys(range(config.run.n_envs), config.rollout_steps // config.run.n_envs)
    )
    updates = math.ceil(budget / config.rollout_steps)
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
    noisy = with_log_std(policy, log_std)
    if getattr(network, "actor", None) is None:  # A user's actor need not end in a dense layer.
        architecture.scale_logits(noisy.parameters, 1 + halvings / 2)
    return replace(noisy, architecture=architecture.with_settings(log_std_init=round(log_std, 3)))


def with_log_std(policy: PolicyState, log_std: float) -> PolicyState:
    """The same policy with this log σ for every Box action."""
    parameters = policy.parameters.copy()
    parameters[policy.architecture.log_std_span] = log_std
    return replace(policy, parameters=parameters)
