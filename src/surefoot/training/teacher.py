"""A trained policy that says what it would have done at each step of a student's rollouts."""

from dataclasses import replace

import numpy as np

from surefoot.algorithms.advantages import first_rows, unroll_segments
from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR
from surefoot.policy.actor import Actor
from surefoot.policy.state import PolicyState
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.spaces import Observations


class Teacher:
    """It follows the student's episodes from rollout to rollout, with a memory of its own.

    Its `actor` reads some of the entries that the rollouts hold, of which it stacks `frames`.
    """

    def __init__(
        self, actor: Actor, frames: int, student: PolicyState, n_envs: int, rng: np.random.Generator
    ) -> None:
        self._actor, self._frames, self._students_actions = actor, frames, student.actions
        self._rng = None if actor.behaviour.policy.deterministic else rng
        self._recorded = {part.leaf.path: part for part in student.observations.parts}
        # Of each environment's latest step: the cell's state after it, and what the teacher saw.
        self._states = np.zeros((n_envs, actor.state_size), np.float32)
        self._latest = actor.observations.empty(n_envs)

    def label(self, buffer: RolloutBuffer) -> RolloutBuffer:
        """The next rollout, with the teacher's actions in place of the student's."""
        actor, raw = self._actor, self._observe(buffer)
        act, env_actions = actor.bind(raw, self._rng, self._states_before(buffer, raw))
        actor.check(raw, act(0, len(buffer)))
        actions = actor.actions.batch_reader(env_actions)(slice(None))
        samples = self._students_actions.samples_of(actions)
        return replace(buffer, actions=samples.astype(np.float32))

    def _observe(self, buffer: RolloutBuffer) -> Observations:
        """Each step's observation, as an environment with the teacher's stack would give it."""
        raw = self._actor.observations.empty(len(buffer))._replace(masks=buffer.masks)
        for leaf, in_pixels, columns, _ in self._actor.observations.parts:
            recorded, frame_size = self._recorded[leaf.path], leaf.size // self._frames
            source = buffer.pixels if recorded.in_pixels else buffer.observations
            newest = source[:, recorded.columns.stop - frame_size : recorded.columns.stop]
            latest = (self._latest.pixels if in_pixels else self._latest.numbers)[:, columns]
            stacks = _stacked(newest, buffer, latest.reshape(-1, self._frames, frame_size))
            rows = stacks.reshape(len(buffer), leaf.size)
            (raw.pixels if in_pixels else raw.numbers)[:, columns] = rows
            latest[:] = buffer.carried_out(latest, rows[buffer.segment_ends - 1])
        return raw

    def _states_before(self, buffer: RolloutBuffer, raw: Observations) -> Array | None:
        """Its cell's state before each step, if it has a cell."""
        actor = self._actor
        if not actor.state_size:
            return None
        inputs, first_states = actor.inputs(raw), buffer.carried_in(self._states)
        unrolled = unroll_segments(actor.engine, ACTOR, inputs, buffer.segment_ends, first_states)
        self._states = buffer.carried_out(self._states, unrolled.final_states)
        return unrolled.states


def _stacked(newest: Array, buffer: RolloutBuffer, latest: Array) -> Array:
    """Each step's stack (N, frames, size), oldest first, from its `newest` frame (N, size).

    `latest` has each environment's stack before this rollout. An episode's first frame stands for
    those before it, as in Gymnasium's `FrameStackObservation`.
    """
    firsts, begins = first_rows(buffer.segment_ends), buffer.segment_is_first
    before = buffer.carried_in(latest)
    before[begins] = newest[firsts[begins], None]
    stacks = np.empty((len(newest), *latest.shape[1:]), latest.dtype)
    stacks[:, -1] = newest
    for frame in reversed(range(latest.shape[1] - 1)):
        stacks[1:, frame] = stacks[:-1, frame + 1]
        stacks[firsts, frame] = before[:, frame + 1]
    return stacks
