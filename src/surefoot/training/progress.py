"""How far a run has come, and how the rest of its budget is cut into rollouts."""

import json
import math
import statistics
from typing import NamedTuple

import numpy as np

from surefoot.config.criterion import Score
from surefoot.config.run import Config, RunSettings
from surefoot.core.arrays import Array
from surefoot.envs import infos
from surefoot.envs.calls import EnvCall
from surefoot.maths.horizon import Horizon
from surefoot.policy.container import StoredData, join_pieces, json_tensor
from surefoot.rollout.buffer import RolloutBuffer

RECENT_EPISODES = 100
PRIMING_STEPS = 256


class RecentInfos(NamedTuple):
    """What the infos of the latest training episodes said, as the summaries of `envs/infos.py`."""

    finished: Array  # of the latest episodes
    unfinished: Array  # of each environment's episode so far
    seen: Array  # for success and then each key: whether any step has had it

    def success_rate(self) -> float | None:
        """None until an episode has reported its success or failure."""
        return infos.success_rate_of(self.finished) if self.seen[0] else None

    def stored(self) -> StoredData:
        """Its piece of a checkpoint."""
        tensors = {"infos.finished": self.finished, "infos.unfinished": self.unfinished}
        return StoredData({"infos_seen": self.seen.tolist()}, tensors)


def _read_infos(checkpoint: StoredData) -> RecentInfos | None:
    """The inverse of `RecentInfos.stored`, or None if the run has had nothing to tell."""
    header, tensors = checkpoint
    if "infos_seen" not in header:
        return None
    seen = np.array(header["infos_seen"], bool)
    return RecentInfos(tensors["infos.finished"], tensors["infos.unfinished"], seen)


def _infos_after(
    before: RecentInfos | None,
    rollout: RolloutBuffer,
    keys: tuple[str, ...],
    n_envs: int,
    earlier_episodes: int,
) -> RecentInfos | None:
    """With a rollout's steps included. None as long as there is nothing to tell."""
    ended = rollout.ends_an_episode()
    has_success = not np.isnan(rollout.infos[rollout.segment_ends[ended] - 1, 0]).all()
    if before is None:
        if not (keys or has_success):
            return None
        silent = infos.no_summaries(min(earlier_episodes, RECENT_EPISODES), keys)
        before = RecentInfos(
            silent, infos.no_summaries(n_envs, keys), np.zeros(1 + len(keys), bool)
        )

    summaries, unfinished = rollout.info_summaries(before.unfinished), before.unfinished.copy()
    unfinished[rollout.seats[~ended]] = summaries[~ended]
    finished = np.concatenate([before.finished, summaries[ended]])[-RECENT_EPISODES:]
    has_keys = ~np.isnan(rollout.infos[:, 1:]).all(axis=0)
    return RecentInfos(finished, unfinished, before.seen | np.append(has_success, has_keys))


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

    def after(self, rollout: RolloutBuffer, run: RunSettings) -> "Progress":
        """With a rollout's steps and episodes counted."""
        returns = rollout.episode_returns.tolist()
        return self._replace(
            steps=self.steps + len(rollout),
            episodes=self.episodes + len(returns),
            unstable_episodes=self.unstable_episodes + len(rollout.unstable_rows()),
            returns=(*self.returns, *returns)[-RECENT_EPISODES:],
            lengths=(*self.lengths, *rollout.episode_lengths.tolist())[-RECENT_EPISODES:],
            infos=_infos_after(self.infos, rollout, run.info_keys, run.n_envs, self.episodes),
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
        return join_pieces(own, self.infos.stored()) if self.infos else own


def read_progress(checkpoint: StoredData) -> Progress:
    """The inverse of `Progress.stored`."""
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
        infos=_read_infos(checkpoint),
        calls=tuple(EnvCall(*call) for call in calls),
        made_trial=header.get("made_trial", False),
        unstable_episodes=header.get("unstable_episodes", 0),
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
