"""The rollout buffer, which a collector fills and the learner reads, and its episode counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np

from surefoot.core.arrays import Array, invalid_indices
from surefoot.core.errors import EnvError
from surefoot.envs.checks import invalid_data
from surefoot.policy.actor import Actor
from surefoot.rollout.summaries import MOST_NAMES, Summaries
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
    UNSTABLE = 4  # Its last step lost MuJoCo's state. That ends the episode, and is no transition.


# For what runs at every step: NumPy takes microseconds to convert a member of an enum.
TERMINATED, TRUNCATED = int(SegmentEnd.TERMINATED), int(SegmentEnd.TRUNCATED)
UNSTABLE = int(SegmentEnd.UNSTABLE)


@dataclass(eq=False)
class RolloutBuffer:
    """N steps as K segments, each of one agent in one environment. They are in order of `seats`.

    A collector allocates it, writes each step in place, calls `end_segment` after a segment's last
    step, and ends with `keep_rows`. Each rollout has its own buffer, since hooks may keep it.
    """

    observations: Array = field(metadata=_STEPS)  # (N, size) float64, not normalised
    pixels: Array = field(metadata=_STEPS)  # (N, pixel_size) uint8: images for PyTorch
    masks: Array = field(metadata=_STEPS)  # (N, mask_size) bool, or no columns
    actions: Array = field(metadata=_STEPS)  # (N, size) float32, before rescaling and clipping
    rewards: Array = field(metadata=_STEPS)  # (N,) float64: not scaled
    terminated: Array = field(metadata=_STEPS)  # (N,) bool: false at a time limit
    successes: Array = field(metadata=_STEPS)  # (N,): 1, 0 or NaN. Only a segment's last counts.
    segment_ends: Array = field(metadata=_SEGMENTS)  # (K,): one past each segment's last step
    segment_envs: Array = field(metadata=_SEGMENTS)  # (K,): which environment
    segment_agents: Array = field(metadata=_SEGMENTS)  # (K,): which of its agents
    segment_causes: Array = field(metadata=_SEGMENTS)  # (K,): a `SegmentEnd`
    final_observations: Array = field(metadata=_SEGMENTS)  # (K, size): from its last step
    final_pixels: Array = field(metadata=_SEGMENTS)  # (K, pixel_size)
    segment_is_first: Array = field(metadata=_SEGMENTS)  # (K,): whether it starts its episode
    returns_so_far: Array = field(metadata=_SEGMENTS)  # (K,): of its episode, at its end
    lengths_so_far: Array = field(metadata=_SEGMENTS)
    n_segments: int = 0
    n_agents: int = 1  # in each environment
    # (N,) for each number that `info_keys` choose and some step gave, with NaN in the other steps
    infos: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def allocate(cls, actor: Actor, rows: int) -> Self:
        """Room for `rows` steps, each of which might end a segment."""
        raw, final = actor.empty_observations(rows), actor.observations.empty(rows)
        return cls(
            observations=raw.numbers,
            pixels=raw.pixels,
            masks=raw.masks,
            actions=np.empty((rows, actor.action_size), actor.action_dtype),
            rewards=np.empty(rows),
            terminated=np.zeros(rows, bool),
            successes=np.full(rows, np.nan),
            segment_ends=np.empty(rows, np.int64),
            segment_envs=np.empty(rows, np.int64),
            segment_agents=np.zeros(rows, np.int64),
            segment_causes=np.empty(rows, np.int8),
            final_observations=final.numbers,
            final_pixels=final.pixels,
            segment_is_first=np.empty(rows, bool),
            returns_so_far=np.empty(rows),
            lengths_so_far=np.empty(rows, np.int64),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """One buffer with the steps of several, in order."""
        if len(parts) == 1:
            return parts[0]
        names = _STEP_ARRAYS + _SEGMENT_ARRAYS
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        starts = np.cumsum([0, *map(len, parts[:-1])])
        arrays["segment_ends"] += np.repeat(starts, [part.n_segments for part in parts])
        n_segments = len(arrays["segment_ends"])
        whole = cls(**arrays, n_segments=n_segments, n_agents=parts[0].n_agents, infos={})
        for start, part in zip(starts, parts, strict=True):
            whole.write_infos(slice(start, start + len(part)), part.infos)
        return whole

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def seats(self) -> Array:
        """Each segment's environment and agent as one index, for what outlasts a rollout."""
        seats: Array = self.segment_envs * self.n_agents + self.segment_agents
        return seats

    @property
    def segment_sizes(self) -> Array:
        sizes = self.segment_ends.copy()
        sizes[1:] -= self.segment_ends[:-1]
        return sizes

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

    def write_infos(self, rows: int | slice | Array, numbers: Mapping[str, Any]) -> None:
        """Note the numbers that these steps gave, by name."""
        for name, values in numbers.items():
            if name not in self.infos and len(self.infos) < MOST_NAMES:
                self.infos[name] = np.full(len(self), np.nan)
            if name in self.infos:
                self.infos[name][rows] = values

    def end_segment(self, env: int, row: int, cause: SegmentEnd, final: Observations) -> None:
        """Note that the step in `row` was a segment's last, and led to the one row of `final`."""
        k, self.n_segments = self.n_segments, self.n_segments + 1
        self.terminated[row] = cause == SegmentEnd.TERMINATED
        self.segment_ends[k], self.segment_envs[k], self.segment_causes[k] = row + 1, env, cause
        self.final_observations[k], self.final_pixels[k] = final.numbers[0], final.pixels[0]

    def end_segments(
        self, envs: Array, rows: Array, causes: Array, numbers: Array, pixels: Array
    ) -> None:
        """The same for many segments at once. `numbers` and `pixels` are their final rows."""
        k = slice(self.n_segments, self.n_segments + len(rows))
        self.n_segments = k.stop
        self.terminated[rows] = causes == TERMINATED
        self.segment_ends[k], self.segment_envs[k], self.segment_causes[k] = rows + 1, envs, causes
        self.final_observations[k], self.final_pixels[k] = numbers, pixels

    def keep_rows(self, rows: slice | Array) -> None:
        """Drop the unused room. `rows` are those with steps, one environment after another."""
        kept, place = np.arange(len(self))[rows], np.empty(len(self), np.int64)
        place[kept] = np.arange(len(kept))
        self.segment_ends = place[self.segment_ends[: self.n_segments] - 1] + 1
        order = np.argsort(self.segment_ends)
        for name in _STEP_ARRAYS:
            array = getattr(self, name)
            kept = array[rows] if isinstance(rows, slice) else array.take(rows, axis=0)
            setattr(self, name, kept)
        for name in _SEGMENT_ARRAYS:
            setattr(self, name, getattr(self, name)[order])
        infos = {name: values[rows] for name, values in self.infos.items()}
        self.infos = {name: values for name, values in infos.items() if not np.isnan(values).all()}

    def ends_an_episode(self) -> Array:
        """For each segment."""
        causes = self.segment_causes
        ended: Array = (causes == TERMINATED) | (causes == TRUNCATED) | (causes == UNSTABLE)
        return ended

    def unstable_rows(self) -> Array:
        """The steps in which a simulation became unstable."""
        rows: Array = self.segment_ends[self.segment_causes == UNSTABLE] - 1
        return rows

    def transitions(self) -> Self:
        """Without the unstable steps. Such a segment then ends a step sooner, as if interrupted."""
        is_unstable = self.segment_causes == UNSTABLE
        if not is_unstable.any():
            return self
        rows = np.delete(np.arange(len(self)), self.unstable_rows())
        shorter = replace(
            self,
            segment_ends=self.segment_ends - np.cumsum(is_unstable),
            segment_causes=np.where(
                is_unstable, np.int8(SegmentEnd.INTERRUPTED), self.segment_causes
            ),
            lengths_so_far=self.lengths_so_far - is_unstable,
        )
        segments = np.flatnonzero(shorter.segment_sizes)
        arrays = {name: getattr(self, name)[rows] for name in _STEP_ARRAYS}
        arrays |= {name: getattr(shorter, name)[segments] for name in _SEGMENT_ARRAYS}
        infos = {name: values[rows] for name, values in self.infos.items()}
        return replace(self, **arrays, n_segments=len(segments), infos=infos)

    def info_or_zero(self, name: str) -> Array:
        """One of the infos' numbers at each step, with 0 where the step lacks it."""
        given = self.infos.get(name, np.zeros(len(self)))
        return np.where(np.isnan(given), 0.0, given)

    def carried_in(self, by_seat: Array, at_start: float = 0) -> Array:
        """For each segment, its seat's row of `by_seat`, or `at_start` if it starts an episode."""
        rows: Array = by_seat[self.seats]
        rows[self.segment_is_first] = at_start
        return rows

    def carried_out(self, by_seat: Array, by_segment: Array) -> Array:
        """A copy of `by_seat`, in which each seat that stepped has its last segment's row."""
        seats, rows = self.seats, by_seat.copy()
        is_last = np.append(seats[:-1] != seats[1:], True)
        rows[seats[is_last]] = by_segment[is_last]
        return rows

    def info_summaries(self, by_seat: Summaries) -> Summaries:
        """For each segment, the summary of its episode so far. `by_seat` has the earlier steps'."""
        earlier = by_seat._replace(rows=self.carried_in(by_seat.rows, np.nan))
        own = Summaries.of_segments(self.successes, self.infos, self.segment_ends)
        return earlier.followed_by(own)


_STEP_ARRAYS = [array.name for array in fields(RolloutBuffer) if array.metadata == _STEPS]
_SEGMENT_ARRAYS = [array.name for array in fields(RolloutBuffer) if array.metadata == _SEGMENTS]


class EpisodeTracker:
    """Counts each environment's steps, and carries its unfinished episode to the next rollout."""

    def __init__(self, n_envs: int, seeds: Sequence[int] = ()) -> None:
        self.steps = np.zeros(n_envs, np.int64)
        self.returns, self.lengths = np.zeros(n_envs), np.zeros(n_envs, np.int64)
        self._states: Array = np.zeros((n_envs, 0), np.float32)
        self._seeds = seeds  # of seeded episodes

    def abandon_episodes(self, envs: int | slice | Array) -> None:
        self.returns[envs], self.lengths[envs] = 0.0, 0

    def name_of(self, env: int) -> str:
        """For a message."""
        return f"The episode with seed {self._seeds[env]}" if self._seeds else f"Environment {env}"

    def actor_states(self, actor: Actor) -> Array:
        """A recurrent actor's states for the next rollout to act on, which are 0 at a start.

        They are its behaviour policy's, or else as the last rollout's acting has left them.
        """
        if actor.behaviour.carried_states is not None:
            self._states = actor.behaviour.carried_states[: len(self.lengths)].copy()
        elif self._states.shape[1] != actor.state_size:
            self._states = np.zeros((len(self.lengths), actor.state_size), np.float32)
        self._states[self.lengths == 0] = 0
        return self._states

    def record(self, buffer: RolloutBuffer, layout: ObservationLayout) -> None:
        """Check a full buffer's numbers, and add its episodes' returns and lengths to it."""
        if len(rows := buffer.unstable_rows()):  # What they gave came from another state.
            buffer.rewards[rows], buffer.successes[rows] = 0.0, np.nan
            buffer.write_infos(rows, dict.fromkeys(buffer.infos, np.nan))
            segments = buffer.segment_causes == UNSTABLE
            buffer.final_observations[segments] = buffer.observations[rows]
            buffer.final_pixels[segments] = buffer.pixels[rows]
        self._check(buffer, layout)
        seats, sizes = buffer.seats, buffer.segment_sizes
        buffer.segment_is_first[:] = self.lengths[seats] == 0
        buffer.segment_is_first[1:] |= seats[1:] == seats[:-1]
        sums = np.add.reduceat(buffer.rewards, buffer.segment_ends - sizes)
        returns = buffer.returns_so_far = sums + buffer.carried_in(self.returns)
        lengths = buffer.lengths_so_far = sizes + buffer.carried_in(self.lengths)

        goes_on = buffer.segment_causes == SegmentEnd.ROLLOUT_ENDED
        self.returns = buffer.carried_out(self.returns, np.where(goes_on, returns, 0))
        self.lengths = buffer.carried_out(self.lengths, np.where(goes_on, lengths, 0))
        np.add.at(self.steps, buffer.segment_envs, sizes)

    def invalid_data(self, env: int, steps_taken: int, what: str) -> EnvError:
        """The error for bad data, so many of an environment's steps into this rollout."""
        return invalid_data(self.name_of(env), int(self.steps[env] + steps_taken), what)

    def _check(self, buffer: RolloutBuffer, layout: ObservationLayout) -> None:
        bad = layout.invalid_rows(buffer.final_observations)
        if len(bad):  # Nothing is learnt from the one that terminated an episode.
            is_unused = buffer.segment_causes[bad] == SegmentEnd.TERMINATED
            buffer.final_observations[bad[is_unused]] = layout.placeholder().numbers
            bad = bad[~is_unused]
        if len(rows := invalid_indices(buffer.rewards)):
            row, what = rows[0], f"reward is {buffer.rewards[rows[0]]}"
        elif len(bad):
            row = buffer.segment_ends[bad[0]] - 1
            what = str(layout.describe_invalid(buffer.final_observations[bad[0]]))
        else:
            return
        envs = np.repeat(buffer.segment_envs, buffer.segment_sizes)
        raise self.invalid_data(envs[row], int((envs[: row + 1] == envs[row]).sum()), what)
