"""The collector for compiled environments: a whole rollout with no Python in its step loop."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError, SurefootError
from surefoot.engines.compiled.layout import BLOCK, aligned_zeros
from surefoot.envs import infos
from surefoot.envs.calls import EnvCall, repeat_call
from surefoot.envs.checks import step_failure
from surefoot.envs.compiled.copies import EnvCopies, SavedStates
from surefoot.envs.compiled.intrinsics import generator_state, generator_words
from surefoot.envs.masks import mask_reader
from surefoot.policy.actor import Actor
from surefoot.rollout import compiled_kernel as kernel
from surefoot.rollout.audit import TRAINING_SHARE, Audit, Rollout
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer
from surefoot.rollout.replay import EnvSnapshot, EnvSnapshots
from surefoot.rollout.threads import Hung, ThreadSettings, run_on_threads

EPISODES_AT_ONCE = 64  # in an evaluation


class CompiledCollector:
    """Copies of a compiled environment. `seeds` has each one's, by its index in the run."""

    _resets_after_last_episode = True  # if `episodes` ends a rollout
    _audit_share = TRAINING_SHARE

    def __init__(
        self,
        copies: EnvCopies,
        seeds: Mapping[int, np.random.SeedSequence],
        threads: ThreadSettings,
        info_keys: Sequence[str],
    ) -> None:
        self._info_keys = info_keys
        self._copies, self._threads, self._indices = copies, threads, np.array(list(seeds))
        self._first = int(self._indices[0])  # The others follow it.
        self._tracker = EpisodeTracker(self._first + len(copies))
        self._cursors = np.zeros(len(copies), kernel.CURSOR)
        streams = [generator_words(np.random.PCG64(seed).state) for seed in seeds.values()]
        self._streams = np.array(streams)  # for the actions' noise and the seeds of resets
        self._audit = Audit(copies, self._first, self._audit_share)

    def collect(
        self, actor: Actor, steps: Mapping[int, int], episodes: int | None
    ) -> RolloutBuffer:
        """`steps[i]` steps of environment i, or fewer if it ends `episodes` episodes first."""
        quotas = np.zeros(len(self._copies), np.intp)
        quotas[np.fromiter(steps, np.intp) - self._first] = np.fromiter(steps.values(), np.intp)
        noise = self._begin(actor, quotas, episodes)
        kernel.draw_noise(self._streams, self._cursors, actor.heads, noise)
        actor.correlate(noise[own["first_row"] : own["end_row"]] for own in self._cursors)
        for copy in np.flatnonzero((self._cursors["in_episode"] == 0) & (quotas > 0)):
            rng = np.random.default_rng(0)
            rng.bit_generator.state = generator_state(self._streams[copy])
            self._copies.seed(int(copy), int(rng.integers(2**31)))
            self._streams[copy] = generator_words(rng.bit_generator.state)
        return self._fill_buffer(actor, noise, self._tracker.first_states(actor, self._indices))

    def snapshots(self) -> EnvSnapshots:
        own = slice(self._first, None)
        counts = self._tracker.steps[own].copy(), self._tracker.returns[own].copy()
        in_episode = self._cursors["in_episode"].copy()
        return _Snapshots(
            self._first, self._streams.copy(), *counts, in_episode, self._copies.save()
        )

    def call(self, call: EnvCall) -> list[Any]:
        for copy in np.flatnonzero(self._cursors["in_episode"] == 0):
            self._copies.seed(int(copy), int(copy))  # Its next episode will start from there too.
        self._audit.note_call()
        return self._copies.call(call)

    def restore(self, actor: Actor, snapshots: EnvSnapshots, calls: Sequence[EnvCall]) -> list[int]:
        """Returns the environments whose episodes are lost."""
        for call in calls:
            repeat_call(self.call, call)
        lost, tracker = [], self._tracker
        for index, snapshot in snapshots.items():
            copy = index - self._first
            self._streams[copy], tracker.steps[index] = (
                generator_words(snapshot.rng),
                snapshot.steps,
            )
            loaded = snapshot.state is not None and self._copies.load(copy, snapshot.state)
            self._cursors["in_episode"][copy] = loaded
            tracker.abandon_episodes(index)
            if loaded:
                tracker.returns[index] = snapshot.episode_return
                tracker.lengths[index] = self._copies.records["_episode_steps"][copy]
            elif snapshot.in_episode:
                lost.append(index)
        return lost

    def abandon_episodes_of(self, env: object) -> None:
        """No other code can step these copies."""

    def _begin(self, actor: Actor, quotas: Array, episodes: int | None) -> Array:
        """Give each environment its rows. Returns zeros for their noise."""
        cursors, ends = self._cursors, np.cumsum(quotas)
        cursors["first_row"] = cursors["row"] = ends - quotas
        cursors["end_row"], cursors["episodes_left"] = ends, episodes or -1
        return np.zeros((ends[-1], actor.outputs), np.float32)

    def _fill_buffer(self, actor: Actor, noise: Array, states: Array) -> RolloutBuffer:
        buffer, cursors = RolloutBuffer.allocate(actor, len(noise), self._info_keys), self._cursors
        buffer.segment_causes[:] = kernel.NO_END  # Until the kernel is done, it is by step.
        before = self._copies.save()
        was_in_episode = cursors["in_episode"].copy()
        earlier_steps = self._tracker.steps[self._first :].copy()
        env_actions = self._run_kernel(actor, buffer, noise, states, before, was_in_episode)

        rows = np.flatnonzero(buffer.segment_causes != kernel.NO_END)
        envs = self._indices[np.searchsorted(cursors["end_row"], rows, side="right")]
        buffer.end_segments(
            envs, rows, buffer.segment_causes[rows], buffer.final_observations[rows]
        )
        taken = cursors["row"] - cursors["first_row"]
        if taken.sum() == len(buffer):
            buffer.keep_rows(slice(None))
        else:
            spans = map(np.arange, cursors["first_row"], cursors["row"])
            buffer.keep_rows(np.concatenate(list(spans)))
        self._tracker.record(buffer, actor.observations)
        rollout = Rollout(
            buffer,
            before,
            was_in_episode,
            cursors["first_row"],
            taken,
            earlier_steps,
            env_actions,
            self._resets_after_last_episode,
        )
        self._audit.check(rollout, actor.actions)
        return buffer

    def _run_kernel(
        self,
        actor: Actor,
        buffer: RolloutBuffer,
        noise: Array,
        states: Array,
        before: SavedStates,
        was_in_episode: Array,
    ) -> Array:
        """Returns the actions as the environments got them."""
        copies, cursors = self._copies, self._cursors
        # A simulator's step outweighs the network's, so single ones are shared out most evenly.
        share = math.ceil(len(copies) / self._threads.size)
        block_size = 1 if copies.simulators else min(share, BLOCK)
        layout, columns = copies.entry.layout, self._info_columns()
        work = _rollout_work(
            actor,
            buffer,
            noise,
            states,
            copies.entry.address,
            copies.words,
            cursors,
            block_size,
            layout.bytes_of(columns.values()),
        )._replace(resets_after_last_episode=self._resets_after_last_episode)
        env_actions = work.choosing[-1]
        count, timeout = min(self._threads.size, len(work.turns)), self._threads.timeout

        def task(fail: Callable[[Exception], None]) -> None:
            run = partial(kernel.run_rollout, work, aligned_zeros(len(actor.dense_network[-1])))
            if copies.simulators:
                copies.simulators[0].run_guarded(run, fail)
            else:
                run()

        try:
            run_on_threads(task, count, work.stop, lambda: int(self._cursors["row"].sum()), timeout)
        except Hung:
            index = self._first + self._failed_copy(kernel.RUNNING_ITS_CODE)
            raise EnvError(
                f"Environment {index} took no step in {timeout:g} s. Look for a loop that never "
                "ends. If it is only that slow, raise step_timeout."
            ) from None
        except Exception as error:
            copy = self._failed_copy(kernel.RUNNING_ITS_CODE)
            actions = env_actions[cursors["first_row"][copy] : cursors["row"][copy]]
            if not copies.is_twin:
                copies.load(copy, before.of(copy))
                error = (
                    _repeat_in_python(actor, copies, copy, actions, was_in_episode[copy]) or error
                )
            raise self._step_failure(copy, error) from error
        if cursors["doing"].any():
            copy = self._failed_copy(kernel.CHECKING_ITS_DATA)
            what = actor.describe_invalid(
                buffer.observation_rows(slice(None)), cursors["row"][copy]
            )
            raise self._tracker.invalid_data(self._first + copy, self._taken(copy), what)
        if columns:
            packed = np.dtype([(str(i), layout.dtype[name]) for i, name in columns.items()])
            for column in columns:
                buffer.infos[:, column] = work.info_bytes.view(packed)[str(column)].ravel()
            buffer.infos[:, 0] = np.abs(np.sign(buffer.infos[:, 0]))
        return env_actions

    def _info_columns(self) -> dict[int, str]:
        """The field that fills each column of a step's info, where there is one."""
        numbers = {field.name for field in self._copies.entry.layout.state if field.shape is None}
        success = next((key for key in infos.SUCCESS_KEYS if key in numbers), "")
        return {i: key for i, key in enumerate((success, *self._info_keys)) if key in numbers}

    def _failed_copy(self, doing: int) -> int:
        return int(np.argmax(self._cursors["doing"] == doing))

    def _taken(self, copy: int) -> int:
        return int(self._cursors["row"][copy] - self._cursors["first_row"][copy])

    def _step_failure(self, copy: int, error: BaseException) -> SurefootError:
        index = self._first + copy
        step = int(self._tracker.steps[index]) + self._taken(copy)
        return step_failure(f"Environment {index}", step, error)


def load_kernels(actor: Actor) -> None:
    """Compile or load them now, with a rollout of no environments."""
    cursors, noise = np.zeros(0, kernel.CURSOR), np.zeros((0, actor.outputs), np.float32)
    kernel.draw_noise(np.zeros((0, 0), np.uint64), cursors, actor.heads, noise)
    buffer, states = RolloutBuffer.allocate(actor, 0), np.zeros((0, 0), np.float32)
    work = _rollout_work(
        actor, buffer, noise, states, 0, np.zeros((0, 0)), cursors, 1, np.zeros(0, np.intp)
    )
    kernel.run_rollout(work, actor.dense_network[-1])
    kernel.repeat_steps(0, 0, np.zeros((0, 0)), np.zeros(0, bool))


def _rollout_work(
    actor: Actor,
    buffer: RolloutBuffer,
    noise: Array,
    states: Array,
    entry: int,
    records: Array,
    cursors: Array,
    block_size: int,
    info_offsets: Array,
) -> kernel.RolloutWork:
    layers, parameters, log_std_at, _ = actor.dense_network
    env_actions = np.empty(buffer.actions.shape)
    return kernel.RolloutWork(
        entry=entry,
        records=records,
        record_bytes=records.view(np.uint8),
        cursors=cursors,
        block_size=block_size,
        turns=np.zeros(math.ceil(len(cursors) / block_size), np.int64),
        stop=np.zeros(1, np.int64),
        layers=layers,
        parameters=parameters,
        log_std_at=log_std_at,
        states=states,
        observation_table=actor.observation_table,
        choosing=actor.choosing(buffer.masks, noise, buffer.actions, env_actions),
        observations=buffer.observations,
        rewards=buffer.rewards,
        causes=buffer.segment_causes,
        final_observations=buffer.final_observations,
        info_bytes=np.zeros((len(buffer), len(info_offsets)), np.uint8),
        info_offsets=info_offsets,
        resets_after_last_episode=True,
    )


def _repeat_in_python(
    actor: Actor, copies: EnvCopies, copy: int, actions: Array, in_episode: bool
) -> Exception | None:
    """What the Python form raises for these actions. Unlike compiled code, it has a traceback."""
    env, action_at = copies.python_form(copy), actor.actions.reader(actions)
    read_mask, compiled_error = mask_reader(env, actor.actions), sys.exception()
    try:
        if not in_episode:
            env.reset()
        for t in range(len(actions)):
            if any(env.step(action_at(t))[2:4]):
                env.reset()
        if read_mask:
            read_mask({})
    except Exception as error:
        if error.__context__ is compiled_error:  # Its traceback has only our own lines.
            error.__context__ = None
        return error
    return None


class _Snapshots(Mapping[int, EnvSnapshot]):
    """Snapshots are taken after every update and seldom written, so each is built when read."""

    def __init__(
        self,
        first: int,
        streams: Array,
        steps: Array,
        returns: Array,
        in_episode: Array,
        states: SavedStates,
    ) -> None:
        self._indices, self._streams, self._states = (
            range(first, first + len(steps)),
            streams,
            states,
        )
        self._steps, self._returns, self._in_episode = steps, returns, in_episode

    def __getitem__(self, index: int) -> EnvSnapshot:
        if index not in self._indices:
            raise KeyError(index)
        copy = index - self._indices.start
        rng, steps = generator_state(self._streams[copy]), int(self._steps[copy])
        if not self._in_episode[copy]:
            return EnvSnapshot(rng, steps)
        return EnvSnapshot(
            rng, steps, True, None, float(self._returns[copy]), self._states.of(copy)
        )

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)
