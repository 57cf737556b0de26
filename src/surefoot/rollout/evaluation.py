"""Scoring a policy on episodes that are fixed in advance."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.errors import DataError
from surefoot.envs.checks import (
    FAILURES,
    as_reward,
    checked_reset,
    invalid_data,
    step_failure,
)
from surefoot.envs.factory import is_vector, time_limit
from surefoot.envs.masks import mask_reader
from surefoot.envs.wrappers import Env
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.actor import Actor
from surefoot.rollout import heartbeat
from surefoot.rollout.vector import BatchedGymEnv

# Where an episode is cut if the environment has no TimeLimit and the user gave no cap.
DEFAULT_CAP = 10_000


class Episode(NamedTuple):
    """One evaluation episode."""

    total_reward: float
    length: int
    capped: bool  # cut by the step cap, not ended by the environment


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, in the environment's units, and its length."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        """The standard deviation of the returns (divided by N, as NumPy does)."""
        return float(np.std(self.returns))


def summarise(episodes: Sequence[Episode], max_steps: int | None) -> Evaluation:
    """Collect the results, with a warning if a cap that the user did not choose cut any short."""
    capped = [episode.length for episode in episodes if episode.capped]
    if capped and max_steps is None:
        warnings.warn(
            f"Evaluation episodes were cut at {capped[0]:,} steps, because the environment has no "
            "time limit. Give it one (max_episode_steps), or set the cap: eval_max_steps in "
            "training, max_steps in evaluation.",
            stacklevel=2,
        )
    return Evaluation([e.total_reward for e in episodes], [e.length for e in episodes])


def run_episodes(
    env: Any, actor: Actor, seeds: Sequence[int], max_steps: int | None
) -> list[Episode]:
    """One episode of the likeliest actions for each seed, until it ends or hits the cap."""
    cap = max_steps or time_limit(env) or DEFAULT_CAP
    with actor.repeatable():
        if not is_vector(env):
            return [_run_episode(env, actor, seed, cap) for seed in seeds]
        vector, episodes = BatchedGymEnv(env), []
        for start in range(0, len(seeds), vector.size):
            episodes += _run_vector_episodes(vector, actor, seeds[start : start + vector.size], cap)
        return episodes


def _run_episode(env: Env, actor: Actor, seed: int, cap: int) -> Episode:
    raw, read_mask = actor.empty_observations(1), mask_reader(env, actor.actions)
    act, env_actions = actor.bind(raw, None)
    write, action_at = actor.observations.writer(raw), actor.actions.reader(env_actions)
    who, total, length, over = f"The evaluation episode with seed {seed}", 0.0, 0, False
    try:
        observation, info = checked_reset(env, actor.observations, seed)
        while not over and length < cap:
            write(0, observation)
            if read_mask:
                raw.masks[0] = read_mask(info)
            if act(0, 1) != ALL_VALID:
                raise DataError(actor.describe_invalid(raw, 0))
            length += 1
            observation, reward, terminated, truncated, info = env.step(action_at(0))
            total, over = total + as_reward(reward), terminated or truncated
            heartbeat.steps += 1
            if not math.isfinite(total):
                raise DataError(f"reward is {reward}")
    except FAILURES as error:
        raise step_failure(who, length, error) from error
    return Episode(total, length, capped=not over)


def _run_vector_episodes(
    env: BatchedGymEnv, actor: Actor, seeds: Sequence[int], cap: int
) -> list[Episode]:
    """Only each environment's first episode counts, so short ones are not favoured."""
    raw, every = actor.empty_observations(env.size), slice(None)
    act, env_actions = actor.bind(raw, None)
    write, actions_in = actor.observations.writer(raw), actor.actions.batch_reader(env_actions)
    running = np.arange(env.size) < len(seeds)
    totals, lengths = np.zeros(env.size), np.zeros(env.size, int)
    env.reset(actor, seeds[0])
    for t in range(cap):
        try:
            write(every, env.observations)
        except DataError as error:
            raise invalid_data("The vector environment", t, str(error)) from None
        if env.masks is not None:
            raw.masks[:] = env.masks
        if (i := act(0, env.size)) != ALL_VALID:
            raise invalid_data(f"Evaluation environment {i}", t, actor.describe_invalid(raw, i))
        heartbeat.steps += 1
        step = env.step(actions_in(every), env_actions)
        totals, lengths = totals + np.where(running, step.rewards, 0), lengths + running
        if not np.isfinite(totals).all():
            i = int(np.isfinite(totals).argmin())
            raise invalid_data(f"Evaluation environment {i}", t + 1, f"reward is {totals[i]}")
        running[list(step.episode_ends)] = False
        if not running.any():
            break
    return list(map(Episode, totals.tolist(), lengths.tolist(), running.tolist()))[: len(seeds)]
