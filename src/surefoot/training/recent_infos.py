"""What the infos of the latest training episodes said."""

from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs import infos
from surefoot.policy.container import StoredData
from surefoot.rollout.buffer import RolloutBuffer

RECENT_EPISODES = 100


class RecentInfos(NamedTuple):
    """Summaries, as `envs/infos.py` describes them."""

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


def read_infos(checkpoint: StoredData) -> RecentInfos | None:
    """The inverse of `RecentInfos.stored`, or None if the run has had nothing to tell."""
    header, tensors = checkpoint
    if "infos_seen" not in header:
        return None
    seen = np.array(header["infos_seen"], bool)
    return RecentInfos(tensors["infos.finished"], tensors["infos.unfinished"], seen)


def infos_after(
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
