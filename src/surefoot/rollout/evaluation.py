"""Scoring a policy on episodes that are fixed in advance."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError
from surefoot.envs import infos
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

# Where an episode is cut if the user gave no cap, and no longer one is declared or known to end.
DEFAULT_CAP = 10_000
# How far one episode is played, to tell a long one from an endless one.
TRIAL_CAP = 100_000


def default_cap(longest_episode: int) -> int:
    """A cap with room for the longest episode that has ended. It doubles, so it seldom changes."""
    cap = DEFAULT_CAP
    while 4 * cap < 5 * longest_episode:
        cap *= 2
    return cap


class EpisodeSettings(NamedTuple):
    """How evaluation episodes are played."""

    max_steps: int | None
    deterministic: bool
    info_keys: tuple[str, ...]
    longest_episode: int = 0  # that is known to have ended

    def cap(self, time_limit: int | None) -> int:
        """Where an episode is cut, in an environment that declares this time limit."""
        return self.max_steps or max(time_limit or 0, default_cap(self.longest_episode))


class Episode(NamedTuple):
    """One evaluation episode."""

    total_reward: float
    length: int
    capped: bool  # cut by the step cap, not ended by the environment
    info: Array  # its summary, as `envs/infos.py` describes it


Play = Callable[[Sequence[int], EpisodeSettings], list[Episode]]  # one episode for each seed


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, in the environment's units, and its length."""

    returns: list[float]
    lengths: list[int]
    success_rate: float | None = None  # None if no episode's last info reports success or failure
    info: Mapping[str, float] = field(default_factory=dict)  # the mean KEY_sum and KEY_last
    cut: list[bool] = field(default_factory=list)  # whether each was stopped before its end

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        """The standard deviation of the returns (divided by N, as NumPy does)."""
        return float(np.std(self.returns))


def summarise(episodes: Sequence[Episode], settings: EpisodeSettings) -> Evaluation:
    """Collect the results, with a warning if a cap that the user did not choose cut any short."""
    capped = [episode.length for episode in episodes if episode.capped]
    if capped and settings.max_steps is None:
        warnings.warn(
            f"Evaluation episodes were cut at {capped[0]:,} steps, because they seem endless, so "
            "their returns are not whole. Give the environment a time limit (max_episode_steps), "
            "or set the cap: eval_max_steps in training, max_steps in evaluation.",
            stacklevel=2,
        )
    summaries = np.array([episode.info for episode in episodes])
    return Evaluation(
        returns=[episode.total_reward for episode in episodes],
        lengths=[episode.length for episode in episodes],
        success_rate=None if np.isnan(summaries[:, 0]).all() else infos.success_rate_of(summaries),
        info=infos.means_of(summaries, settings.info_keys),
        cut=[episode.capped for episode in episodes],
    )


def trial_length(play: Play, seed: int, settings: EpisodeSettings) -> int:
    """The length of one episode, or 0 if it does not end within `TRIAL_CAP` steps."""
    (episode,) = play([seed], settings._replace(max_steps=TRIAL_CAP))
    return 0 if episode.capped else episode.length


def replay_if_long(
    play: Play, seeds: Sequence[int], settings: EpisodeSettings, episodes: list[Episode]
) -> tuple[list[Episode], int]:
    """If the default cap has cut an episode that does end, play them all again with room for it.

    Returns the episodes, and the longest that is now known to end.
    """
    cut = [seed for seed, episode in zip(seeds, episodes, strict=True) if episode.capped]
    if cut and settings.max_steps is None:
        length = trial_length(play, cut[0], settings)
        if length > settings.longest_episode:
            return play(seeds, settings._replace(longest_episode=length)), length
    return episodes, settings.longest_episode


def noise_generator(seed: int) -> np.random.Generator:
    """For the sampled actions of the episode with this seed. It is not the environment's stream."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))


def run_episodes(
    env: Any, actor: Actor, seeds: Sequence[int], settings: EpisodeSettings
) -> list[Episode]:
    """One episode for each seed, until it ends or hits the cap."""
    cap = settings.cap(time_limit(env))
    with actor.repeatable():
        if not is_vector(env):
            return [_run_episode(env, actor, seed, cap, settings) for seed in seeds]
        vector, episodes = BatchedGymEnv(env, settings.info_keys), []
        for start in range(0, len(seeds), vector.size):
            own = seeds[start : start + vector.size]
            episodes += _run_vector_episodes(vector, actor, own, cap, settings)
        return episodes


def _run_episode(env: Env, actor: Actor, seed: int, cap: int, settings: EpisodeSettings) -> Episode:
    raw, read_mask = actor.empty_observations(1), mask_reader(env, actor.actions)
    act, env_actions = actor.bind_for_reuse(
        raw, None if settings.deterministic else noise_generator(seed)
    )
    write, action_at = actor.observations.writer(raw), actor.actions.reader(env_actions)
    who, total, length, over = f"The evaluation episode with seed {seed}", 0.0, 0, False
    keys, steps = settings.info_keys, []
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
            heartbeat.beat()
            if not math.isfinite(total):
                raise DataError(f"reward is {reward}")
            if keys or over or length == cap:
                steps.append([infos.success_in(info), *infos.values_in(info, keys)])
    except FAILURES as error:
        raise step_failure(who, length, error) from error
    return Episode(total, length, not over, infos.summary_of(steps))


def _run_vector_episodes(
    env: BatchedGymEnv, actor: Actor, seeds: Sequence[int], cap: int, settings: EpisodeSettings
) -> list[Episode]:
    """Only each environment's first episode counts, so short ones are not favoured."""
    raw, every = actor.empty_observations(env.size), slice(None)
    act, env_actions = actor.bind_for_reuse(
        raw, None if settings.deterministic else noise_generator(seeds[0])
    )
    write, actions_in = actor.observations.writer(raw), actor.actions.batch_reader(env_actions)
    running = np.arange(env.size) < len(seeds)
    totals, lengths = np.zeros(env.size), np.zeros(env.size, int)
    steps = [[[math.nan] * (1 + len(settings.info_keys))] for _ in range(env.size)]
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
        heartbeat.beat()
        step = env.step(actions_in(every), env_actions)
        totals, lengths = totals + np.where(running, step.rewards, 0), lengths + running
        if not np.isfinite(totals).all():
            i = int(np.isfinite(totals).argmin())
            raise invalid_data(f"Evaluation environment {i}", t + 1, f"reward is {totals[i]}")
        for i in (i for i in step.infos if running[i]):
            steps[i].append(step.infos[i])
        running[list(step.episode_ends)] = False
        if not running.any():
            break
    summaries = map(infos.summary_of, steps[: len(seeds)])
    return list(map(Episode, totals.tolist(), lengths.tolist(), running.tolist(), summaries))
