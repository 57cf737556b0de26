"""Scoring a policy on episodes that are fixed in advance."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.errors import EnvError
from surefoot.envs.factory import EnvFactory, time_limit
from surefoot.envs.scenarios import leave_scenario
from surefoot.maths.intervals import Interval, share_interval
from surefoot.policy.actor import Actor
from surefoot.rollout.buffer import UNSTABLE
from surefoot.rollout.choice import make_collector
from surefoot.rollout.collector import EnvGroup, Episodes
from surefoot.rollout.estimates import (
    LimitCheck,
    PairedDifference,
    figure_interval,
    paired_difference,
)
from surefoot.rollout.summaries import Summaries
from surefoot.rollout.threads import ONE_THREAD, ThreadSettings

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


class Episode(NamedTuple):
    """One evaluation episode."""

    total_reward: float
    length: int
    capped: bool  # cut by the step cap, not ended by the environment
    info: Summaries  # of one row
    unstable: bool = False  # whether it ended because its simulation became unstable
    side: str = ""  # that the policy played, in a game against an opponent
    points: float = 0.0  # of that game: 1 for a win, and ½ for a draw


class Outcomes(NamedTuple):
    """The shares of some games that were won, drawn and lost."""

    win: float
    draw: float
    loss: float
    games: int


Play = Callable[[Episodes], list[Episode]]


class SweepPoint(NamedTuple):
    """The evaluation with one value in place of the usual one."""

    name: str
    value: Any
    evaluation: "Evaluation"


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, in the environment's units, and its length.

    Every interval is a 95% one, and is infinite if the episodes are too few to tell.
    """

    returns: list[float]
    lengths: list[int]
    success_rate: float | None = None  # None if no episode's last info reports success or failure
    info: Mapping[str, float] = field(default_factory=dict)  # KEY_mean, _sum, _max and _last
    cut: list[bool] = field(default_factory=list)  # whether each was stopped before its end
    # Each episode's own KEY_mean, _sum, _max and _last, for the keys that it had.
    infos: list[dict[str, float]] = field(default_factory=list, repr=False)
    groups: Mapping[str, float] = field(default_factory=dict)  # one agent's mean return, in each
    # By opponent, and then by the side that the policy played.
    outcomes: Mapping[str, Mapping[str, Outcomes]] = field(default_factory=dict)
    rating: float | None = None  # in a run with opponents, where the random player has 0
    # Only `evaluate` fills in the rest.
    seeds: list[int] = field(default_factory=list, repr=False)
    labels: list[str] = field(default_factory=list, repr=False)  # of the scenarios, if any
    limits: Mapping[str, LimitCheck] = field(default_factory=dict)
    baseline: "Evaluation | None" = field(default=None, repr=False)  # of the same episodes
    sweep: list[SweepPoint] = field(default_factory=list, repr=False)
    verdict: str = ""  # in plain words, if there is a baseline or a limit

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        """The standard deviation of the returns (divided by N, as NumPy does)."""
        return float(np.std(self.returns))

    @property
    def interval(self) -> Interval:
        """That of the mean return."""
        return figure_interval(self.returns)

    @property
    def success_interval(self) -> Interval | None:
        """That of `success_rate`."""
        if self.success_rate is None:
            return None
        return share_interval(round(self.success_rate * len(self.returns)), len(self.returns))

    @property
    def info_intervals(self) -> dict[str, Interval]:
        """That of each figure in `info`."""
        return {
            name: figure_interval([own[name] for own in self.infos if name in own])
            for name in self.info
        }

    @property
    def difference(self) -> PairedDifference | None:
        """The return minus the baseline's, episode by episode."""
        return paired_difference(self.returns, self.baseline.returns) if self.baseline else None

    def sums(self, name: str) -> list[float]:
        """Each episode's sum of `info[name]`, which is 0 if no step of it had that key."""
        return [own.get(f"{name}_sum", 0.0) for own in self.infos]

    def has_info(self, name: str) -> bool:
        """Whether any step had that key."""
        return any(f"{name}_sum" in own for own in self.infos)


def summarise(
    episodes: Sequence[Episode], max_steps: int | None, info_keys: Sequence[str]
) -> Evaluation:
    """Collect the results, with a warning if a cap that the user did not choose cut any short."""
    capped = [episode.length for episode in episodes if episode.capped]
    if capped and max_steps is None:
        warnings.warn(
            f"Evaluation episodes were cut at {capped[0]:,} steps, because they seem endless, so "
            "their returns are not whole. Give the environment a time limit (max_episode_steps), "
            "or set the cap: eval_max_steps in training, max_steps in evaluation.",
            stacklevel=2,
        )
    if unstable := sum(episode.unstable for episode in episodes):
        warnings.warn(
            f"MuJoCo's simulation became unstable in {unstable} of the {len(episodes)} episodes of "
            "an evaluation, which ended there. Shorten the model's timestep, or lower its gains.",
            stacklevel=2,
        )
    summaries = Summaries.concatenate([episode.info for episode in episodes])
    return Evaluation(
        returns=[episode.total_reward for episode in episodes],
        lengths=[episode.length for episode in episodes],
        success_rate=None if np.isnan(summaries.successes).all() else summaries.success_rate(),
        info=summaries.with_names(summaries.given_names()).figures(info_keys),
        cut=[episode.capped for episode in episodes],
        infos=summaries.figures_of_each(),
    )


def trial_length(play: Play, one: Episodes) -> int:
    """The length of one episode, or 0 if it does not end within `TRIAL_CAP` steps."""
    (episode,) = play(one._replace(max_steps=TRIAL_CAP))
    return 0 if episode.capped else episode.length


def replay_if_long(
    play: Play, until: Episodes, episodes: list[Episode], longest: int
) -> tuple[list[Episode], int]:
    """If the default cap has cut an episode that does end, play them all again with room for it.

    `longest` is the longest episode that is known to end. Returns the episodes, and that again.
    """
    cut = [i for i, episode in enumerate(episodes) if episode.capped]
    if cut and until.max_steps is None:
        length = trial_length(play, until.part(slice(cut[0], cut[0] + 1)))
        if length > longest:
            return play(until._replace(max_steps=default_cap(length))), length
    return episodes, longest


class Evaluator:
    """Collects seeded episodes in some open environments, and keeps only their sums."""

    def __init__(
        self, factory: EnvFactory, envs: Sequence[Any], threads: ThreadSettings = ONE_THREAD
    ) -> None:
        self.envs = envs
        unused_seeds = dict.fromkeys(range(len(envs)), np.random.SeedSequence(0))
        group = EnvGroup(factory, dict(enumerate(envs)), unused_seeds, threads, is_evaluation=True)
        self.collector = make_collector(group)

    def play(self, actor: Actor, until: Episodes) -> list[Episode]:
        """Without `max_steps`, the cap has room for any time limit and the longest episode."""
        if until.max_steps is None:
            room = default_cap(actor.behaviour.policy.longest_episode)
            until = until._replace(max_steps=max(time_limit(self.envs[0]) or 0, room))
        try:
            with actor.repeatable():
                return self._sum_up(actor, until)
        except EnvError as error:
            error.args = (f"In evaluation: {error}",)
            raise
        finally:
            if until.scenarios:
                leave_scenario(self.envs[0])

    def _sum_up(self, actor: Actor, until: Episodes) -> list[Episode]:
        count = len(until.seeds)
        totals, lengths, capped = np.zeros(count), np.zeros(count, int), np.zeros(count, bool)
        summaries = Summaries.empty(count)
        unstable = np.zeros(count, bool)
        for buffer in self.collector.collect_episodes(actor, until):
            seats = buffer.seats
            totals[seats] = buffer.carried_in(totals)
            # One reward after another, so that a return does not depend on the buffers' size.
            np.add.at(totals, seats.repeat(buffer.segment_sizes), buffer.rewards)
            lengths[seats], capped[seats] = buffer.lengths_so_far, ~buffer.ends_an_episode()
            summaries = summaries.with_rows(seats, buffer.info_summaries(summaries))
            unstable[seats] = buffer.segment_causes == UNSTABLE
        infos = (summaries.select(slice(i, i + 1)) for i in range(count))
        columns = totals.tolist(), lengths.tolist(), capped.tolist(), infos, unstable.tolist()
        return list(map(Episode, *columns))
