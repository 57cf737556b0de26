"""The rollout buffer, which a collector fills and the learner reads, and its episode counts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Self

import numpy as np

from surefoot.core.arrays import Array, invalid_indices
from surefoot.core.errors import EnvError
from surefoot.envs.checks import invalid_data
from surefoot.policy.actor import Actor
from surefoot.spaces import ObservationLayout, Observations

# The arrays with a row for each step, and those with a row for each segment.
_STEPS = {"rows": "steps"}
_SEGMENTS = {"rows": "segments"}


class SegmentEnd(IntEnum):
    """Why a run of consecutive steps ended."""

    ROLLOUT_ENDED = 0  # The episode goes on in the next rollout.
    TERMINATED = 1
    TRUNCATED = 2
    INTERRUPTED = 3  # by other code that used the environment, so the return means nothing


@dataclass(eq=False)
class RolloutBuffer:
    """N steps as K segments, one environment after another.

    A collector allocates it, writes each step in place, calls `end_segment` after a segment's last
    step, and ends with `keep_rows`. Each rollout has its own buffer, since hooks may keep it.
    """

    observations: Array = field(metadata=_STEPS)  # (N, size) float64, not normalised
    pixels: Array = field(metadata=_STEPS)  # (N, pixel_size) uint8: images for PyTorch
    masks: Array = field(metadata=_STEPS)  # (N, mask_size) bool, or no columns
    actions: Array = field(metadata=_STEPS)  # (N, size) float32, before rescaling and clipping
    rewards: Array = field(metadata=_STEPS)  # (N,) float64: not scaled
    terminated: Array = field(metadata=_STEPS)  # (N,) bool: false at a time limit
    infos: Array = field(metadata=_STEPS)  # (N, 1 + info keys), as `envs/infos.py` describes
    segment_ends: Array = field(metadata=_SEGMENTS)  # (K,): one past each segment's last step
    segment_envs: Array = field(metadata=_SEGMENTS)  # (K,): which environment
    segment_causes: Array = field(metadata=_SEGMENTS)  # (K,): a `SegmentEnd`
    final_observations: Array = field(metadata=_SEGMENTS)  # (K, size): from its last step
    final_pixels: Array = field(metadata=_SEGMENTS)  # (K, pixel_size)
    segment_is_first: Array = field(metadata=_SEGMENTS)  # (K,): whether it starts its episode
    returns_so_far: Array = field(metadata=_SEGMENTS)  # (K,): of its episode, at its end
    lengths_so_far: Array = field(metadata=_SEGMENTS)
    n_segments: int = 0

    @classmethod
    def allocate(cls, actor: Actor, rows: int, info_keys: Sequence[str] = ()) -> Self:
        """Room for `rows` steps, each of which might end a segment."""
        raw, final = actor.empty_observations(rows), actor.observations.empty(rows)
        return cls(
            observations=raw.numbers,
            pixels=raw.pixels,
            masks=raw.masks,
            actions=np.empty((rows, actor.action_size), np.float32),
            rewards=np.empty(rows),
            terminated=np.zeros(rows, bool),
            infos=np.full((rows, 1 + len(info_keys)), np.nan),
            segment_ends=np.empty(rows, np.int64),
            segment_envs=np.empty(rows, np.int64),
            segment_causes=np.empty(rows, np.int8),
            final_observations=final.numbers,
            final_pixels=final.pixels,
            segment_is_first=np.empty(rows, bool),
            returns_so_far=np.empty(rows),
            lengths_so_far=np.empty(rows, np.int64),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """One buffer with the steps of several workers, in order."""
        if len(parts) == 1:
            return parts[0]
        names = _arrays_of(_STEPS) + _arrays_of(_SEGMENTS)
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        starts = np.cumsum([0, *map(len, parts[:-1])])
        arrays["segment_ends"] += np.repeat(starts, [part.n_segments for part in parts])
        return cls(**arrays, n_segments=len(arrays["segment_ends"]))

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def episode_returns(self) -> Array:
        """Of the episodes that ended in this rollout."""
        return self.returns_so_far[self.ends_an_episode()]

    @property
    def episode_lengths(self) -> Array:
        return self.lengths_so_far[self.ends_an_episode()]

    def observation_rows(self, rows: slice) -> Observations:
        """A view to write observations and masks into."""
        return Observations(self.observations[rows], self.pixels[rows], self.masks[rows])

    def end_segment(self, env: int, row: int, cause: SegmentEnd, final: Observations) -> None:
        """Note that the step in `row` was a segment's last, and led to the one row of `final`."""
        k, self.n_segments = self.n_segments, self.n_segments + 1
        self.terminated[row] = cause == SegmentEnd.TERMINATED
        self.segment_ends[k], self.segment_envs[k], self.segment_causes[k] = row + 1, env, cause
        self.final_observations[k], self.final_pixels[k] = final.numbers[0], final.pixels[0]

    def end_segments(self, envs: Array, rows: Array, causes: Array, finals: Array) -> None:
        """The same for all of a rollout's segments at once, if it has no pixels."""
        self.n_segments = count = len(rows)
        self.terminated[rows] = causes == SegmentEnd.TERMINATED
        self.segment_ends[:count], self.segment_envs[:count] = rows + 1, envs
        self.segment_causes[:count], self.final_observations[:count] = causes, finals

    def keep_rows(self, rows: slice | Array) -> None:
        """Drop the unused room. `rows` are those with steps, one environment after another."""
        kept, place = np.arange(len(self))[rows], np.empty(len(self), np.int64)
        place[kept] = np.arange(len(kept))
        self.segment_ends = place[self.segment_ends[: self.n_segments] - 1] + 1
        order = np.argsort(self.segment_ends)
        for name in _arrays_of(_STEPS):
            setattr(self, name, getattr(self, name)[rows])
        for name in _arrays_of(_SEGMENTS):
            setattr(self, name, getattr(self, name)[order])

    def ends_an_episode(self) -> Array:
        """For each segment."""
        causes = self.segment_causes
        ended: Array = (causes == SegmentEnd.TERMINATED) | (causes == SegmentEnd.TRUNCATED)
        return ended

    def carried_in(self, by_env: Array) -> Array:
        """For each segment, its environment's row of `by_env`, or zeros if it starts an episode."""
        rows: Array = by_env[self.segment_envs]
        rows[self.segment_is_first] = 0
        return rows

    def carried_out(self, by_env: Array, by_segment: Array) -> Array:
        """A copy of `by_env`, in which each environment that stepped has its last segment's row."""
        last_of_env, rows = np.diff(self.segment_envs, append=-1) != 0, by_env.copy()
        rows[self.segment_envs[last_of_env]] = by_segment[last_of_env]
        return rows


def _arrays_of(rows: dict[str, str]) -> list[str]:
    return [array.name for array in fields(RolloutBuffer) if array.metadata == rows]


class EpisodeTracker:
    """Counts each environment's steps, and carries its unfinished episode to the next rollout."""

    def __init__(self, n_envs: int) -> None:
        self.steps = np.zeros(n_envs, np.int64)
        self.returns, self.lengths = np.zeros(n_envs), np.zeros(n_envs, np.int64)

    def abandon_episodes(self, envs: int | slice) -> None:
        self.returns[envs], self.lengths[envs] = 0.0, 0

    def first_states(self, actor: Actor, envs: Array) -> Array:
        """A recurrent actor's state in each of these environments, as a rollout begins."""
        return actor.carried_states(envs, under_way=self.lengths[envs] > 0)

    def record(self, buffer: RolloutBuffer, layout: ObservationLayout) -> None:
        """Check a full buffer's numbers, and add its episodes' returns and lengths to it."""
        invalid = layout.invalid_rows(buffer.final_observations)
        unused = invalid[buffer.segment_causes[invalid] == SegmentEnd.TERMINATED]
        buffer.final_observations[unused] = layout.placeholder().numbers
        self._check(buffer, layout)
        envs, sizes = buffer.segment_envs, np.diff(buffer.segment_ends, prepend=0)
        first, last = np.diff(envs, prepend=-1) != 0, np.diff(envs, append=-1) != 0  # of each env
        earlier_steps = np.where(first, self.lengths[envs], 0)
        buffer.segment_is_first[:] = earlier_steps == 0
        buffer.lengths_so_far[:] = earlier_steps + sizes
        buffer.returns_so_far[:] = np.add.reduceat(buffer.rewards, buffer.segment_ends - sizes)
        buffer.returns_so_far[first] += self.returns[envs[first]]

        goes_on = buffer.segment_causes[last] == SegmentEnd.ROLLOUT_ENDED
        self.returns[envs[last]] = np.where(goes_on, buffer.returns_so_far[last], 0.0)
        self.lengths[envs[last]] = np.where(goes_on, buffer.lengths_so_far[last], 0)
        np.add.at(self.steps, envs, sizes)

    def invalid_data(self, env: int, steps_taken: int, what: str) -> EnvError:
        """The error for bad data, so many of an environment's steps into this rollout."""
        return invalid_data(f"Environment {env}", int(self.steps[env] + steps_taken), what)

    def _check(self, buffer: RolloutBuffer, layout: ObservationLayout) -> None:
        if len(rows := invalid_indices(buffer.rewards)):
            row, what = rows[0], f"reward is {buffer.rewards[rows[0]]}"
        elif len(bad := layout.invalid_rows(buffer.final_observations)):
            row = buffer.segment_ends[bad[0]] - 1
            what = str(layout.describe_invalid(buffer.final_observations[bad[0]]))
        else:
            return
        envs = np.repeat(buffer.segment_envs, np.diff(buffer.segment_ends, prepend=0))
        raise self.invalid_data(envs[row], int((envs[: row + 1] == envs[row]).sum()), what)
