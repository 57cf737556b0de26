"""Which steps of a compiled rollout the audit repeats.

A fault that the trial has missed is in a branch that seldom runs. So besides random steps, the
sample has each step that is unlike those audited so far: in how it ends, its reward, its place in
the episode, its action or what it leads to. The sample follows from the rollouts alone.
"""

import math
from collections.abc import Iterator

import numpy as np

from surefoot.core.arrays import Array
from surefoot.rollout.buffer import RolloutBuffer

FIRST_STEPS = 128  # of the run and after a call, which are all repeated in one environment
MOST_NEW_STEPS = 64  # that are unlike the earlier ones, in one rollout
STEPS_PER_NEW_STEP = 512  # in the long run
STEPS_PER_RANDOM_STEP = 2048
COLUMNS = 4  # of the actions and observations, drawn anew for each rollout

# A number's kind is the start of its float32: the sign, the exponent and two more bits.
_KIND_BITS = 11
_KINDS = 2**_KIND_BITS


class AuditSample:
    """A twin has passed tests that users' code has not, so it gets no burst of first steps."""

    def __init__(self, *, is_twin: bool) -> None:
        self._is_twin = is_twin
        self._rng = np.random.default_rng(0)
        self.start_anew()

    def start_anew(self) -> None:
        """Forget what has been audited, since the environments have changed."""
        self._audited: dict[str | int, Array] = {}  # for each feature, a flag for each kind
        self._first_steps = 1 if self._is_twin else FIRST_STEPS
        self._new_steps = 4.0 if self._is_twin else float(MOST_NEW_STEPS)

    def rows(self, buffer: RolloutBuffer, candidates: Array | None) -> Iterator[int]:
        """Rows of the buffer, the most telling first. `candidates` may limit them."""
        rows = np.arange(len(buffer)) if candidates is None else candidates
        kinds = self._kinds_of(buffer, slice(None) if candidates is None else candidates)
        for feature in kinds.keys() - self._audited.keys():
            self._audited[feature] = np.zeros(_KINDS, bool)
        self._new_steps = min(self._new_steps + len(rows) / STEPS_PER_NEW_STEP, MOST_NEW_STEPS)

        taken = set()
        for i in self._choose(buffer, kinds):
            if i not in taken:
                taken.add(i)
                for feature, own in kinds.items():
                    self._audited[feature][own[i]] = True
                yield int(rows[i])

    def _choose(self, buffer: RolloutBuffer, kinds: dict[str | int, Array]) -> Iterator[int]:
        count = len(kinds["end"])
        # These are drawn first, so that the next rollout's do not depend on how far this one gets.
        fractions = self._rng.random(1 + math.ceil(count / STEPS_PER_RANDOM_STEP)).tolist()
        yield from self._new_in(kinds, "end")
        if self._first_steps:
            first_env = buffer.segment_envs == buffer.segment_envs[0]
            for i in range(min(self._first_steps, buffer.segment_ends[first_env][-1], count)):
                self._first_steps -= 1
                yield i
        yield from self._new_in(kinds, "reward")
        if len(ends := np.flatnonzero(kinds["end"])):
            yield int(ends[int(fractions[0] * len(ends))])
        for fraction in fractions[1:]:
            yield int(fraction * count)
        for feature in kinds:
            if feature not in ("end", "reward"):
                yield from self._new_in(kinds, feature)

    def _new_in(self, kinds: dict[str | int, Array], feature: str | int) -> Iterator[int]:
        """A step of each kind that is still unaudited, the rarest kind first."""
        own, audited = kinds[feature], self._audited[feature]
        # Ends and rewards may borrow, so that the other features cannot crowd them out.
        least = -MOST_NEW_STEPS if feature in ("end", "reward") and not self._is_twin else 0
        if self._new_steps < least + 1 or audited[own].all():
            return
        new = np.flatnonzero(~audited[own])
        _, firsts, counts = np.unique(own[new], return_index=True, return_counts=True)
        for i in new[firsts[np.argsort(counts, kind="stable")]].tolist():
            if self._new_steps < least + 1:
                return
            if not audited[own[i]]:
                self._new_steps -= 1
                yield i

    def _kinds_of(self, buffer: RolloutBuffer, rows: slice | Array) -> dict[str | int, Array]:
        """For each feature, the kind of each step."""
        last_rows = buffer.segment_ends - 1
        ends = np.zeros(len(buffer), np.intp)
        ends[last_rows] = buffer.segment_causes
        sizes = buffer.segment_sizes
        ages = np.arange(len(buffer)) + np.repeat(buffer.lengths_so_far - last_rows, sizes)
        kinds: dict[str | int, Array] = {
            "end": ends[rows],
            "reward": _kind_of(buffer.rewards[rows]),
        }

        action_size = buffer.actions.shape[1]
        columns = self._rng.permutation(action_size + buffer.observations.shape[1])[:COLUMNS]
        for column in columns.tolist():
            if column < action_size:
                values = buffer.actions[:, column]
            else:
                values = np.empty(len(buffer))
                values[:-1] = buffer.observations[1:, column - action_size]
                values[last_rows] = buffer.final_observations[:, column - action_size]
            kinds[column] = _kind_of(values[rows])
        kinds["age"] = ages[rows] & (_KINDS - 1)
        return kinds


def _kind_of(values: Array) -> Array:
    kinds: Array = values.astype(np.float32).view(np.uint32) >> (32 - _KIND_BITS)
    return kinds.astype(np.intp)
