"""The latest steps of a run, and drawing from them with a bias to the newest."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from surefoot.core.arrays import Array
from surefoot.rollout.buffer import TERMINATED, RolloutBuffer, SegmentEnd
from surefoot.spaces import ObservationLayout

SEGMENT_LENGTH = 32  # the most consecutive steps that one draw takes

# A draw's age is u⁴ of the replay's length, with u uniform, and then up to `EVEN_ROWS` more. So
# recent steps weigh most, but the networks do not fit themselves to the latest few episodes.
AGE_POWER, EVEN_ROWS = 4, 4096

# A row's cause is a `SegmentEnd` if its step was a segment's last, and otherwise one of these.
GOES_ON, NO_STEP = -1, -2

Rows = dict[str, Array]  # consecutive rows of each of the replay's arrays


class ReplayBuffer:
    """A ring with a row for each step, as it was collected: nothing is normalised or clipped.

    A segment's steps are followed by a row that only has its final observation, so each step's next
    observation is in the next row. Rows are numbered from the start of the run, and those in
    [first, end) are held.
    """

    def __init__(
        self, capacity: int, observations: ObservationLayout, actions: int, costs: Sequence[str]
    ) -> None:
        self.capacity, self._costs = capacity, costs
        self.first = self.end = 0
        self._arrays: Rows = {  # Memory is taken only as they are written.
            "observations": np.zeros((capacity, observations.size)),
            "pixels": np.zeros((capacity, observations.pixel_size), np.uint8),
            "actions": np.zeros((capacity, actions), np.float32),
            "rewards": np.zeros(capacity),
            "costs": np.zeros((capacity, len(costs))),
            "causes": np.zeros(capacity, np.int8),
        }

    def clear(self) -> None:
        self.first = self.end

    def add(self, rollout: RolloutBuffer) -> None:
        """Append a rollout, in place of the oldest rows if there is no room."""
        segments = np.arange(rollout.n_segments)
        steps = np.arange(len(rollout)) + np.repeat(segments, rollout.segment_sizes)
        finals, count = rollout.segment_ends + segments, len(rollout) + len(segments)
        rows = {
            name: np.zeros((count, *array.shape[1:]), array.dtype)
            for name, array in self._arrays.items()
        }
        for name in ("observations", "pixels", "actions", "rewards"):
            rows[name][steps] = getattr(rollout, name)
        for column, name in enumerate(self._costs):
            rows["costs"][steps, column] = rollout.info_or_zero(name)
        rows["observations"][finals] = rollout.final_observations
        rows["pixels"][finals] = rollout.final_pixels
        rows["causes"][steps] = GOES_ON
        rows["causes"][finals - 1] = rollout.segment_causes
        rows["causes"][finals] = NO_STEP
        self.end += count
        self.first = max(self.first, self.end - self.capacity)
        self.write_rows(self.end, rows)

    def write_rows(self, end: int, rows: Mapping[str, Array]) -> None:
        """Set the rows that come just before `end`, as far as they are held."""
        count = min(len(rows["causes"]), end - self.first)
        places = np.arange(end - count, end) % self.capacity
        for name, array in self._arrays.items():
            array[places] = rows[name][-count:]

    def rows_since(self, start: int) -> Rows:
        """A copy of the rows from `start` on, as far as they are held."""
        places = np.arange(max(start, self.first), self.end) % self.capacity
        return {name: array[places] for name, array in self._arrays.items()}

    def draw(self, ratio: float, newest: int, rng: np.random.Generator) -> RolloutBuffer:
        """About `ratio` times as many steps as the latest rollout has, which is `newest` rows.

        The range of ages reaches past both ends, or the rows there would be drawn less often.
        """
        held, count = self.end - self.first, math.ceil(ratio * newest / SEGMENT_LENGTH)
        even = min(max(EVEN_ROWS, newest), held)
        ages = (rng.random(count) ** AGE_POWER * (held - even)).astype(np.int64)
        ages += rng.integers(2, even + SEGMENT_LENGTH, count)
        drawn = self.segments_from(self.end - ages)
        return drawn if len(drawn) else self.draw(ratio, newest, rng)

    def segments_from(self, starts: Array) -> RolloutBuffer:
        """The steps among the `SEGMENT_LENGTH` rows from each of these on."""
        numbers = starts[:, None] + np.arange(SEGMENT_LENGTH)
        causes = self._arrays["causes"][numbers % self.capacity]
        is_step = (self.first <= numbers) & (numbers < self.end) & (causes != NO_STEP)
        causes[causes[:, -1] == GOES_ON, -1] = SegmentEnd.ROLLOUT_ENDED
        numbers, causes = numbers[is_step], causes[is_step]
        lasts = np.flatnonzero(causes != GOES_ON)
        places, finals = numbers % self.capacity, (numbers[lasts] + 1) % self.capacity
        rows = {name: array.take(places, axis=0) for name, array in self._arrays.items()}
        unknown = np.zeros(len(lasts), np.int64)  # Learning needs nothing of whole episodes.
        return RolloutBuffer(
            observations=rows["observations"],
            pixels=rows["pixels"],
            masks=np.zeros((len(places), 0), bool),
            actions=rows["actions"],
            rewards=rows["rewards"],
            terminated=causes == TERMINATED,
            successes=np.full(len(places), np.nan),
            segment_ends=lasts + 1,
            segment_envs=unknown,
            segment_agents=unknown,
            segment_causes=causes[lasts],
            final_observations=self._arrays["observations"][finals],
            final_pixels=self._arrays["pixels"][finals],
            segment_is_first=unknown.astype(bool),
            returns_so_far=unknown.astype(float),
            lengths_so_far=unknown,
            n_segments=len(lasts),
            infos=dict(zip(self._costs, rows["costs"].T, strict=True)),
        )
