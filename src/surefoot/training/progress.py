"""How far a run has come, and how the rest of its budget is cut into rollouts."""

import json
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot.config.criterion import Score
from surefoot.config.run import Config, RunSettings
from surefoot.envs.calls import EnvCall
from surefoot.envs.infos import WILDCARD, absent_keys
from surefoot.maths.horizon import Horizon
from surefoot.policy.container import StoredData, join_pieces, json_tensor
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.summaries import FIGURES, Summaries

RECENT_EPISODES = 100
PRIMING_STEPS = 256


class RecentInfos(NamedTuple):
    """What the latest training episodes' infos said. Both have all names that any step has had."""

    finished: Summaries  # of the latest episodes
    unfinished: Summaries  # of each environment's episode so far
    has_success: bool  # whether any episode has reported its success or failure

    def success_rate(self) -> float | None:
        return self.finished.success_rate() if self.has_success else None

    def figures(self, keys: Sequence[str]) -> dict[str, float]:
        """Those of the latest episodes. A key that has not appeared yet has NaN."""
        names = self.finished.names
        absent = absent_keys(
            (key for key in keys if key not in names and WILDCARD not in key), names
        )
        waiting = {f"{key}_{figure}": math.nan for key in absent for figure in FIGURES}
        return self.finished.figures(keys) | waiting

    def stored(self) -> StoredData:
        """Its piece of a checkpoint."""
        header = {"info_names": self.finished.names, "has_success": self.has_success}
        tensors = {"infos.finished": self.finished.rows, "infos.unfinished": self.unfinished.rows}
        return StoredData(header, tensors)


def _read_infos(checkpoint: StoredData, keys: Sequence[str]) -> RecentInfos | None:
    """The inverse of `RecentInfos.stored`, or None if the run has had nothing to tell."""
    header, tensors = checkpoint
    if "infos.finished" not in tensors:
        return None
    both = tensors["infos.finished"], tensors["infos.unfinished"]
    if "info_names" in header:
        finished, unfinished = (Summaries(tuple(header["info_names"]), rows) for rows in both)
        return RecentInfos(finished, unfinished, header["has_success"])

    # Up to version 3, a row had only the sum and the last value of each of the run's keys. The
    # mean and the highest value of those episodes stay unknown, even if more steps follow.
    has_success, *has_keys = header["infos_seen"]
    names = tuple(sorted(key for key, seen in zip(keys, has_keys, strict=True) if seen))
    padded = (np.pad(rows, [(0, 0), (0, 2 * len(keys))], constant_values=np.nan) for rows in both)
    finished, unfinished = (Summaries(tuple(keys), rows).with_names(names) for rows in padded)
    return RecentInfos(finished, unfinished, has_success)


def _infos_after(
    before: RecentInfos | None, rollout: RolloutBuffer, run: RunSettings, earlier_episodes: int
) -> RecentInfos | None:
    """With a rollout's steps included. None as long as there is nothing to tell."""
    ended = rollout.ends_an_episode()
    has_success = not np.isnan(rollout.successes[rollout.segment_ends[ended] - 1]).all()
    if before is None:
        if not (run.info_keys or rollout.infos or has_success):
            return None
        silent = Summaries.empty(min(earlier_episodes, RECENT_EPISODES))
        before = RecentInfos(silent, Summaries.empty(run.n_envs), has_success=False)

    summaries = rollout.info_summaries(before.unfinished)
    finished = Summaries.concatenate([before.finished, summaries.select(ended)])
    return RecentInfos(
        finished.select(slice(-RECENT_EPISODES, None)),
        before.unfinished.with_rows(rollout.seats[~ended], summaries.select(~ended)),
        before.has_success or has_success,
    )


class Progress(NamedTuple):
    """The loop's own state."""

    steps: int = 0
    updates: int = 0
    episodes: int = 0
    returns: tuple[float, ...] = ()  # of the latest training episodes
    lengths: tuple[int, ...] = ()
    evaluated_at: int | None = None  # the steps at the latest evaluation
    best: Score | None = None
    infos: RecentInfos | None = None
    calls: tuple[EnvCall, ...] = ()  # that hooks have made
    made_trial: bool = False  # whether evaluation has played one cut episode on, to see if it ends
    unstable_episodes: int = 0  # that ended because a simulation became unstable
    baseline_returns: tuple[float, ...] = ()  # in the evaluation's episodes

    def after(self, rollout: RolloutBuffer, run: RunSettings) -> "Progress":
        """With a rollout's steps and episodes counted."""
        returns = rollout.episode_returns.tolist()
        return self._replace(
            steps=self.steps + len(rollout),
            episodes=self.episodes + len(returns),
            unstable_episodes=self.unstable_episodes + len(rollout.unstable_rows()),
            returns=(*self.returns, *returns)[-RECENT_EPISODES:],
            lengths=(*self.lengths, *rollout.episode_lengths.tolist())[-RECENT_EPISODES:],
            infos=_infos_after(self.infos, rollout, run, self.episodes),
        )

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns or [math.nan])

    @property
    def mean_length(self) -> float:
        return statistics.fmean(self.lengths or [math.nan])

    def stored(self) -> StoredData:
        """Its piece of a checkpoint. Of the best score that has only the mean return."""
        header = {
            "steps": self.steps,
            "updates": self.updates,
            "episodes": self.episodes,
            "lengths": self.lengths,
            "evaluated_at": self.evaluated_at,
            "best_mean": self.best.mean_return if self.best else None,
            "recent_returns": self.returns,
            "made_trial": self.made_trial,
        }
        if self.unstable_episodes:
            header["unstable_episodes"] = self.unstable_episodes
        own = StoredData(header, {"calls": json_tensor(self.calls)} if self.calls else {})
        if self.baseline_returns:
            own.tensors["baseline_returns"] = np.array(self.baseline_returns)
        return join_pieces(own, self.infos.stored()) if self.infos else own


def read_progress(checkpoint: StoredData, info_keys: Sequence[str]) -> Progress:
    """The inverse of `Progress.stored`. An older checkpoint needs the run's `info_keys`."""
    header, tensors = checkpoint
    calls = json.loads(tensors["calls"].tobytes()) if "calls" in tensors else []
    return Progress(
        steps=header["steps"],
        updates=header["updates"],
        episodes=header["episodes"],
        returns=header["recent_returns"],
        lengths=header["lengths"],
        evaluated_at=header["evaluated_at"],
        best=None if header["best_mean"] is None else Score(None, header["best_mean"]),
        infos=_read_infos(checkpoint, info_keys),
        calls=tuple(EnvCall(*call) for call in calls),
        made_trial=header.get("made_trial", False),
        unstable_episodes=header.get("unstable_episodes", 0),
        baseline_returns=tuple(map(float, tensors.get("baseline_returns", ()))),
    )


def priming_steps(config: Config) -> int:
    """The length of the short first rollout that gives the normaliser its statistics."""
    return min(PRIMING_STEPS, config.rollout_steps, config.run.steps // 10)


def next_rollout_steps(config: Config, taken: int, horizon: Horizon) -> int:
    """A full rollout, or all that is left if less than half a rollout would remain after it."""
    left = config.run.steps - taken
    full = min(horizon.rollout_steps(config.rollout_steps), config.longest_rollout)
    return left if 2 * left < 3 * full else full


def split_steps(steps: int, n_envs: int) -> dict[int, int]:
    """Each environment's steps, as equal as can be. One with none is left out."""
    each, extra = divmod(steps, n_envs)
    return dict.fromkeys(range(min(n_envs, steps)), each) | dict.fromkeys(range(extra), each + 1)
