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
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer, SegmentEnd
from surefoot.rollout.evaluation import DEFAULT_CAP, Episode, EpisodeSettings, noise_generator
from surefoot.rollout.replay import EnvSnapshot, EnvSnapshots
from surefoot.rollout.threads import Hung, ThreadSettings, run_on_threads

EPISODES_AT_ONCE = 64  # in an evaluation
_EVALUATION_STEPS = 1024  # of each episode in one call, which bounds the memory


class CompiledCollector:
    """Copies of a compiled environment. `seeds` has each one's, by its index in the run."""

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

    def run_episodes(
        self, actor: Actor, seeds: Sequence[int], settings: EpisodeSettings
    ) -> list[Episode]:
        """One episode for each seed, until it ends or hits the cap."""
        size, episodes = len(self._copies), []
        cap = settings.max_steps or int(self._copies.records["_time_limit"].max()) or DEFAULT_CAP
        for start in range(0, len(seeds), size):
            try:
                own = seeds[start : start + size]
                episodes += self._run_episodes_at_once(actor, own, cap, settings.deterministic)
            except EnvError as error:
                raise EnvError(f"In evaluation: {error}") from error
        return episodes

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

    def _run_episodes_at_once(
        self, actor: Actor, seeds: Sequence[int], cap: int, deterministic: bool
    ) -> list[Episode]:
        size = len(self._copies)
        self._tracker, self._cursors["in_episode"] = EpisodeTracker(size), 0
        for copy, seed in enumerate(seeds):
            self._copies.seed(copy, seed)
            self._streams[copy] = generator_words(noise_generator(seed).bit_generator.state)
        summaries = infos.no_summaries(size, self._info_keys)
        running, totals, lengths = np.arange(size) < len(seeds), np.zeros(size), self._tracker.steps
        states = self._tracker.first_states(actor, np.arange(size))
        while (quotas := running * np.minimum(cap - lengths, _EVALUATION_STEPS)).any():
            noise = self._begin(actor, quotas, episodes=1)
            if not deterministic:
                kernel.draw_noise(self._streams, self._cursors, actor.heads, noise)
            buffer = self._fill_buffer(actor, noise, states)
            envs, later = buffer.segment_envs, infos.summaries_of(buffer.infos, buffer.segment_ends)
            summaries[envs] = infos.joined_summaries(summaries[envs], later)
            rewards = np.split(buffer.rewards, buffer.segment_ends[:-1])
            for copy, own in zip(envs, rewards, strict=True):
                totals[copy] = np.cumsum(np.append(totals[copy], own))[-1]  # in Python's order
            running[envs] = buffer.segment_causes == SegmentEnd.ROLLOUT_ENDED
        self._cursors["in_episode"] = 0
        figures = totals.tolist(), lengths.tolist(), running.tolist(), summaries[: len(seeds)]
        return list(map(Episode, *figures))

    def _begin(self, actor: Actor, quotas: Array, episodes: int | None) -> Array:
        """Give each environment its rows. Returns zeros for their noise."""
        cursors, ends = self._cursors, np.cumsum(quotas)
        cursors["first_row"] = cursors["row"] = ends - quotas
        cursors["end_row"], cursors["episodes_left"] = ends, episodes or -1
        return np.zeros((ends[-1], actor.outputs), np.float32)

    def _fill_buffer(self, actor: Actor, noise: Array, states: Array) -> RolloutBuffer:
        buffer, cursors = RolloutBuffer.allocate(actor, len(noise), self._info_keys), self._cursors
        buffer.segment_causes[:] = kernel.NO_END  # Until the kernel is done, it is by step.
        self._run_kernel(actor, buffer, noise, states)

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
        return buffer

    def _run_kernel(self, actor: Actor, buffer: RolloutBuffer, noise: Array, states: Array) -> None:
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
        )
        before, was_in_episode = (
            None if copies.is_twin else copies.save(),
            cursors["in_episode"].copy(),
        )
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
            actions = work.choosing[-1][cursors["first_row"][copy] : cursors["row"][copy]]
            if before:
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
