"""One rollout in compiled environments: running its kernel on threads, and explaining a failure."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.engines.compiled.layout import BLOCK, aligned_zeros
from surefoot.envs import infos
from surefoot.envs.checks import step_failure
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.envs.compiled.line_errors import UnsafeCall
from surefoot.envs.compiled.record import OBSERVATION_AT
from surefoot.envs.masks import mask_reader
from surefoot.policy.actor import Actor
from surefoot.rollout import compiled_kernel as kernel
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer
from surefoot.rollout.collector import EnvGroup
from surefoot.rollout.threads import Hung, run_on_threads
from surefoot.spaces.actions import ActionLayout


class CompiledRollout(ABC):
    """`cursors` give each copy its rows. It keeps what it takes to repeat any step in Python."""

    def __init__(
        self,
        group: EnvGroup,
        copies: EnvCopies,
        cursors: Array,
        tracker: EpisodeTracker,
        actor: Actor,
        actions: ActionLayout,
    ) -> None:
        self._copies, self._cursors, self._tracker, self._actor = copies, cursors, tracker, actor
        self._first, self._threads = min(group.envs), group.threads
        self._info_keys = group.factory.info_keys
        self.buffer = RolloutBuffer.allocate(actor, cursors["end_row"][-1])
        self.actions = actions
        self.env_actions = np.empty(
            (len(self.buffer), len(actions.offset))
        )  # as the copies got them
        # These have a row for each copy.
        self._states = tracker.actor_states(actor)[self._first :]
        self.before = copies.save()
        self.was_in_episode = cursors["in_episode"].copy()
        self.first_rows = cursors["first_row"]  # in `env_actions`
        self.earlier_steps = tracker.steps[self._first :].copy()

    @property
    def taken(self) -> Array:
        """The steps of each copy so far."""
        taken: Array = self._cursors["row"] - self.first_rows
        return taken

    def name_of(self, copy: int) -> str:
        """For a message."""
        return self._tracker.name_of(self._first + copy)

    @abstractmethod
    def newest_frames(self, label: str) -> Array:
        """Those of one leaf of the observations, at each step."""

    @abstractmethod
    def _take_steps(self, info_offsets: Array, info_bytes: Array) -> None:
        """Give the work to `_run_kernel`."""

    @abstractmethod
    def _describe_invalid(self, copy: int) -> str:
        """Why a copy's present row cannot be acted on, as the end of a sentence."""

    def run(self, *, resets_after_last_episode: bool) -> None:
        """Take the steps, and complete the buffer."""
        self.resets_after_ends = resets_after_last_episode
        buffer, cursors, copies = self.buffer, self._cursors, self._copies
        buffer.segment_causes[:] = kernel.NO_END  # Until the kernel is done, it is by step.
        info_fields = copies.envs[0]._info_fields(self._info_keys)
        info_offsets = copies.entry.layout.bytes_of(info_fields)
        info_bytes = np.zeros((len(buffer), len(info_offsets)), np.uint8)
        self._take_steps(info_offsets, info_bytes)
        if info_fields:
            self._write_infos(info_fields, info_bytes)

        rows = np.flatnonzero(buffer.segment_causes != kernel.NO_END)
        envs = self._first + np.searchsorted(cursors["end_row"], rows, side="right")
        finals = buffer.final_observations[rows], buffer.final_pixels[rows]
        buffer.end_segments(envs, rows, buffer.segment_causes[rows], *finals)
        if self.taken.sum() == len(buffer):
            buffer.keep_rows(slice(None))
        else:
            quotas = np.diff(self.first_rows, append=len(buffer))
            buffer.keep_rows(np.flatnonzero(np.arange(len(buffer)) < cursors["row"].repeat(quotas)))
        self._tracker.record(buffer, self._actor.observations)

    def _write_infos(self, fields: tuple[str, ...], info_bytes: Array) -> None:
        """Each row of `info_bytes` has those fields as they were after a step."""
        packed = np.dtype([(name, self._copies.records.dtype[name]) for name in fields])
        steps = info_bytes.view(packed).ravel()
        if success := next((key for key in infos.SUCCESS_KEYS if key in fields), None):
            self.buffer.successes[:] = np.abs(np.sign(steps[success].astype(np.float64)))
        chosen = (one.name for one in infos.candidates(self._info_keys, fields) if one.is_chosen)
        self.buffer.write_infos(slice(None), {name: steps[name] for name in chosen})

    def _run_kernel(
        self, for_thread: Callable[[], Callable[[], None]], shares: int, stop: Array
    ) -> None:
        """`for_thread` binds the kernel to new working memory. The work has so many `shares`."""
        simulators, cursors = self._copies.simulators, self._cursors
        count, timeout = min(self._threads.size, shares), self._threads.timeout

        def task(fail: Callable[[Exception], None]) -> None:
            run = for_thread()
            if simulators:
                simulators[0].run_guarded(run, fail)
            else:
                run()

        try:
            run_on_threads(task, count, stop, lambda: int(cursors["row"].sum()), timeout)
        except Hung:
            raise EnvError(
                f"{self.name_of(self._failed_copy(kernel.RUNNING_ITS_CODE))} took no step in "
                f"{timeout:g} s. Look for a loop that never ends. If it is only that slow, raise "
                "step_timeout."
            ) from None
        except Exception as error:
            copy = self._failed_copy(kernel.RUNNING_ITS_CODE)
            if not (self._copies.is_twin or isinstance(error, UnsafeCall)):
                error = self._repeat_in_python(copy) or error
            step = int(self.earlier_steps[copy] + self.taken[copy])
            raise step_failure(self.name_of(copy), step, error) from error
        if cursors["doing"].any():
            copy = self._failed_copy(kernel.CHECKING_ITS_DATA)
            what = self._describe_invalid(copy)
            raise self._tracker.invalid_data(self._first + copy, self.taken[copy], what)

    def _failed_copy(self, doing: int) -> int:
        return int(np.argmax(self._cursors["doing"] == doing))

    def _repeat_in_python(self, copy: int) -> Exception | None:
        """What the Python form raises for the copy's actions. Compiled code has no traceback."""
        self._copies.load(copy, self.before.of(copy))
        env, actions = self._copies.python_form(copy), self.actions
        action_at, read_mask = actions.reader(self.env_actions), mask_reader(env, actions)
        compiled_error = sys.exception()
        try:
            if not self.was_in_episode[copy]:
                env.reset()
            for row in range(self.first_rows[copy], self._cursors["row"][copy]):
                if any(env.step(action_at(row))[2:4]):
                    env.reset()
            if read_mask:
                read_mask({})
        except Exception as error:
            if error.__context__ is compiled_error:  # Its traceback has only our own lines.
                error.__context__ = None
            return error
        return None


class OneAgentRollout(CompiledRollout):
    """Its kernel runs the actor on blocks of copies."""

    def __init__(
        self,
        group: EnvGroup,
        copies: EnvCopies,
        cursors: Array,
        tracker: EpisodeTracker,
        actor: Actor,
        noise: Array,
    ) -> None:
        super().__init__(group, copies, cursors, tracker, actor, actor.actions)
        self._noise, self._observed_columns = noise, copies.columns_for(actor.observations)

    def newest_frames(self, label: str) -> Array:
        frames, columns = self._copies.frames[label], self._observed_columns
        return self.buffer.observations[:, (frames.newest <= columns) & (columns < frames.end)]

    def _take_steps(self, info_offsets: Array, info_bytes: Array) -> None:
        actor, copies = self._actor, self._copies
        # A simulator's step outweighs the network's, so single ones are shared out most evenly.
        share = math.ceil(len(copies) / self._threads.size)
        block_size = 1 if copies.simulators else min(share, BLOCK)
        work = _actors_work(actor, self.buffer, self._noise, self.env_actions)._replace(
            entry=copies.entry.address,
            records=copies.words,
            record_bytes=copies.words.view(np.uint8),
            observed_words=OBSERVATION_AT + self._observed_columns,
            cursors=self._cursors,
            block_size=block_size,
            turns=np.zeros(math.ceil(len(copies) / block_size), np.int64),
            states=self._states,
            info_bytes=info_bytes,
            info_offsets=info_offsets,
            resets_after_last_episode=self.resets_after_ends,
        )

        def for_thread() -> Callable[[], None]:
            block = aligned_zeros(len(actor.dense_network[-1]))
            return partial(kernel.run_rollout, work, block, actor.sets)

        self._run_kernel(for_thread, len(work.turns), work.stop)

    def _describe_invalid(self, copy: int) -> str:
        raw = self.buffer.observation_rows(slice(None))
        return self._actor.describe_invalid(raw, self._cursors["row"][copy])


def by_time(noise: Array, quotas: Array) -> Iterator[Array]:
    """Views (T, copies, outputs) of the noise, one for each run of copies with the same quota T."""
    first_row, firsts = 0, np.flatnonzero(np.diff(quotas, prepend=-1))
    for quota, copies in zip(quotas[firsts], np.diff(firsts, append=len(quotas)), strict=True):
        own = noise[first_row : first_row + copies * quota]
        yield own.reshape(copies, quota, noise.shape[1]).swapaxes(0, 1)
        first_row += len(own)


def load_kernels(actor: Actor) -> None:
    """Compile or load them now, with a rollout of no environments."""
    buffer, noise = RolloutBuffer.allocate(actor, 0), np.zeros((0, actor.outputs), np.float32)
    work = _actors_work(actor, buffer, noise, np.zeros((0, 0)))
    kernel.draw_noise(np.zeros((0, 0), np.uint64), work.cursors, actor.heads, noise)
    kernel.run_rollout(work, actor.dense_network[-1], actor.sets)
    kernel.repeat_steps(0, 0, np.zeros((0, 0)), np.zeros(0, bool))


def _actors_work(
    actor: Actor, buffer: RolloutBuffer, noise: Array, env_actions: Array
) -> kernel.RolloutWork:
    """The kernel's work with its actor and its buffer, but no environments."""
    layers, parameters, log_std_at, _ = actor.dense_network
    mask_columns = actor.behaviour.policy.mask_columns
    return kernel.RolloutWork(
        layers=layers,
        parameters=parameters,
        log_std_at=log_std_at,
        observation_table=actor.observation_table,
        choosing=actor.choosing(buffer.masks, noise, buffer.actions, env_actions),
        observations=buffer.observations,
        rewards=buffer.rewards,
        causes=buffer.segment_causes,
        final_observations=buffer.final_observations,
        stop=np.zeros(1, np.int64),
        mask_columns=np.zeros(0, np.intp) if mask_columns is None else mask_columns,
    )
