"""The vector collector, for environments that are stepped together: one actor call serves all."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, EnvError
from surefoot.envs import instability
from surefoot.envs.autoreset import FinalObservationCheck, autoreset_mode
from surefoot.envs.calls import EnvCall, call_vector_env, repeat_call
from surefoot.envs.checks import (
    FAILURES,
    Scenario,
    as_rewards,
    checked_reset,
    invalid_data,
    step_failure,
)
from surefoot.envs.factory import is_vector, unwrapped
from surefoot.envs.infos import SUCCESS_KEYS, InfoKeys, batched_info, read_numbers, read_successes
from surefoot.envs.masks import (
    INFO_KEY,
    mask_in_info,
    masks_in_batch,
    missing_mask,
    vector_mask_method,
)
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.actor import Actor
from surefoot.rollout import heartbeat
from surefoot.rollout.buffer import TERMINATED, TRUNCATED, EpisodeTracker, RolloutBuffer, SegmentEnd
from surefoot.rollout.collector import (
    Collector,
    EnvGroup,
    Episodes,
    Steps,
    noise_generator,
    steps_at_once,
)
from surefoot.rollout.replay import EnvSnapshot, EnvSnapshots
from surefoot.spaces import Observations
from surefoot.spaces.tree import nest

NO_ENVS = np.zeros(0, np.intp)


class EpisodeEnds(NamedTuple):
    """The episodes that one step has ended. Each array has a row for each."""

    envs: Array
    causes: Array  # a `SegmentEnd`
    finals: Observations  # raw

    def where(self, wanted: Array) -> "EpisodeEnds":
        if np.count_nonzero(wanted) == len(wanted):
            return self
        return EpisodeEnds(self.envs[wanted], self.causes[wanted], self.finals.rows(wanted))


class VectorStep(NamedTuple):
    """One step of every environment."""

    rewards: Any
    ends: EpisodeEnds | None
    resetting: Array = NO_ENVS  # those that will spend the next step on a reset
    stop: bool = False  # whether the rollout ends here
    successes: Array | None = None  # These have a value for each environment, or NaN.
    infos: Mapping[str, Array] | None = None


class BatchedEnv(Protocol):
    """Environments that are stepped together, and that start their next episodes by themselves."""

    size: int
    observations: Any  # of the present states, batched
    masks: Array | None

    def reset(self, actor: Actor, seed: int) -> None:
        """Start a new episode in each environment, for this actor's spaces."""

    def step(self, actions: Any, samples: Array) -> VectorStep:
        """Take a batch of actions. `samples` are the same before rescaling and clipping."""

    def includes(self, env: Any) -> bool:
        """Whether stepping `env` would disturb these episodes."""


class BatchedGymEnv:
    """Gymnasium's `VectorEnv` as a `BatchedEnv`."""

    def __init__(self, env: Any, info_keys: InfoKeys) -> None:
        self._env, self.size, self._info_keys = env, int(env.num_envs), info_keys
        self._mode = autoreset_mode(env)
        self._envs = [unwrapped(one) for one in getattr(unwrapped(env), "envs", ())]
        if len(set(map(id, self._envs))) < len(self._envs):
            raise EnvError(
                "The vector environment holds the same environment more than once, so its copies "
                "would step each other's episodes. Make a new one in each of its factories."
            )
        # Only in this mode can an episode be ended from here.
        endable = self._envs if self._mode == AutoresetMode.DISABLED else []
        self._with_mujoco = [i for i, one in enumerate(endable) if instability.counts_in(one)]
        self.observations: Any = None
        self.masks: Array | None = None
        self._steps = 0
        self._resetting = NO_ENVS  # the environments whose next step is a reset

    def includes(self, env: Any) -> bool:
        theirs = [unwrapped(env), *map(unwrapped, getattr(unwrapped(env), "envs", ()))]
        return bool(set(map(id, theirs)) & set(map(id, [unwrapped(self._env), *self._envs])))

    def call(self, call: EnvCall) -> list[Any]:
        """Call a method of each environment. It may change their masks."""
        results = call_vector_env(self._env, call)
        if self.masks is not None and self._mask_method:
            with self._as_env_error():
                self._read_masks({}, ~np.isin(np.arange(self.size), self._resetting))
        return results

    def reset(self, actor: Actor, seed: int, scenario: Scenario | None = None) -> None:
        self._layout, self._actions, self._resetting = actor.observations, actor.actions, NO_ENVS
        self._steps = 0
        self._rows = self._layout.empty(self.size)  # working memory
        self._write = self._layout.writer(self._rows)
        self._final_check = FinalObservationCheck(self._env, self._layout)
        asks_for_masks = actor.actions.masked and actor.actions.mask_key is None
        with self._as_env_error():
            self._mask_method = vector_mask_method(self._env) if asks_for_masks else None
            self.observations, info = checked_reset(
                self._env, self._layout, seed, (self.size,), scenario
            )
            self.masks = actor.empty_observations(self.size).masks if actor.actions.masked else None
            self._read_masks(batched_info(info), np.ones(self.size, bool))

    def step(self, actions: Any, samples: Array) -> VectorStep:
        self._steps += 1
        with self._as_env_error():
            self.observations, rewards, terminated, truncated, info = self._env.step(actions)
            info, unstable = batched_info(info), self._take_unstable()
            if unstable:  # As after a termination, their observations may be anything.
                terminated = np.logical_or(terminated, np.isin(np.arange(self.size), unstable))
            rewards, over = as_rewards(rewards, self.size), np.logical_or(terminated, truncated)
            ended = over.nonzero()[0]
            ends = self._read_ends(ended, terminated, info) if len(ended) else None
            if ends and unstable:
                ends.causes[np.isin(ended, unstable)] = SegmentEnd.UNSTABLE
            if self._final_check.in_doubt:
                self._check_finals(ends)
            successes, infos = self._read_infos(info, over.reshape(self.size), bool(len(ended)))
            if self.masks is not None:
                self._read_masks(info, ~over | (self._mode == AutoresetMode.SAME_STEP))
            if ends and self._mode == AutoresetMode.DISABLED:
                self.observations, info = self._env.reset(options={"reset_mask": over.copy()})
                self._read_masks(batched_info(info), over)
        self._resetting = ended if self._mode == AutoresetMode.NEXT_STEP else NO_ENVS
        return VectorStep(rewards, ends, self._resetting, successes=successes, infos=infos)

    def _take_unstable(self) -> list[int]:
        """The environments whose simulation has become unstable since this was last asked."""
        unstable = []
        for i in self._with_mujoco:
            if instability.is_unstable(counts := instability.counts_in(self._envs[i])):
                instability.clear(counts)
                unstable.append(i)
        return unstable

    def _read_infos(
        self, info: Any, over: Array, any_ended: bool
    ) -> tuple[Array | None, dict[str, Array] | None]:
        """Success counts only at an episode's end, so without keys no other step is read."""
        keys, final = self._info_keys, info
        if any_ended and self._mode == AutoresetMode.SAME_STEP:
            final = batched_info(info.get("final_info"))
        if not (keys or (any_ended and isinstance(final, Mapping) and final.keys() & SUCCESS_KEYS)):
            return None, None
        successes = np.full(self.size, np.nan)
        numbers: dict[str, Array] = {}
        if keys:
            read_successes(info, ~over, successes)
            read_numbers(info, keys, ~over, numbers)
        if any_ended:
            read_successes(final, over, successes)
            read_numbers(final, keys, over, numbers)
        return successes, numbers

    def _read_ends(self, ended: Array, terminated: Any, info: Any) -> EpisodeEnds:
        terminated = np.asarray(terminated, bool).reshape(self.size)
        if self._mode == AutoresetMode.SAME_STEP:
            self._write_finals(info, ended, terminated)
        else:
            self._write(slice(None), self.observations)
        causes = np.where(terminated[ended], TERMINATED, TRUNCATED)
        ends = EpisodeEnds(ended, causes, self._rows.rows(ended))
        if self._mode != AutoresetMode.SAME_STEP:
            invalid = ended[self._layout.invalid_rows(ends.finals.numbers)]
            if len(invalid):
                self._replace_observations(invalid[terminated[invalid]])
        return ends

    def _write_finals(self, info: Any, ended: Array, terminated: Array) -> None:
        """Copy "final_obs", which is a batch like the observations, or an object for each copy."""
        if "final_obs" not in info:
            raise EnvError(
                "The vector environment resets in the same step, but its info has no 'final_obs'. "
                "Add that, or correct its metadata['autoreset_mode']."
            )
        finals, space = info["final_obs"], self._layout.space
        if isinstance(space, Dict | Tuple):
            is_batch = isinstance(finals, Mapping if isinstance(space, Dict) else tuple)
        else:
            is_batch = isinstance(finals, np.ndarray) and finals.dtype != object
        if is_batch:
            self._write(slice(None), finals)
        else:
            for i in ended.tolist():
                self._write_final(i, finals[i], terminated[i])

    def _write_final(self, i: int, observation: Any, terminated: bool) -> None:
        try:
            self._write(i, observation)
        except DataError:
            if not terminated:  # Otherwise nothing is learnt from it, so it may be anything.
                raise
            self._rows.numbers[i], self._rows.pixels[i] = self._layout.starts, 0

    def _check_finals(self, ends: EpisodeEnds | None) -> None:
        if ends:
            cut = ends.where(ends.causes == TRUNCATED)
            self._final_check.observe(self.observations, cut.envs, cut.finals)
        else:
            self._final_check.observe(self.observations, NO_ENVS, self._rows.rows(NO_ENVS))

    def _replace_observations(self, envs: Array) -> None:
        """The actor is shown a terminal observation too, though its action is then ignored."""
        leaves = self._layout.leaves
        parts = [np.array(leaf.pick(self.observations)) for leaf in leaves]
        for leaf, part in zip(leaves, parts, strict=True):
            part[envs] = leaf.starts.reshape(leaf.shape)
        self.observations = nest(self._layout.space, iter(parts))

    def _read_masks(self, info: Any, wanted: Array) -> None:
        """Replace the masks of the `wanted` environments. A final state's mask is never needed."""
        if self.masks is None or not wanted.any():
            return
        if self._actions.mask_key is not None:
            rows = self._layout.empty(self.size, self._actions.mask_size)
            self._layout.writer(rows)(slice(None), self.observations)
            self.masks[wanted] = rows.masks[wanted]
            return
        if self._mask_method:
            given = self._mask_method()
        else:
            given = mask_in_info(info)
            if not np.all(info.get(f"_{INFO_KEY}", wanted)[wanted]):
                raise missing_mask()
        self.masks[wanted] = masks_in_batch(self._actions, given, np.flatnonzero(wanted))

    @contextmanager
    def _as_env_error(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise step_failure("The vector environment", self._steps, error) from error


def vector_collector(group: EnvGroup) -> Collector | None:
    """For a vector environment, or for single ones that are to go in lock step."""
    first = min(group.envs, default=0)
    env, keys = group.envs.get(first), group.factory.info_keys
    if not is_vector(env):
        if not group.lock_step:
            return None
        makers = [partial(group.envs.__getitem__, index) for index in group.envs]
        # In the other modes, a final observation could be lost or a step spent on a reset.
        env = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
    return VectorCollector(BatchedGymEnv(env, keys), group.seeds[first])


B = TypeVar("B", bound=BatchedEnv)


class VectorCollector(Collector, Generic[B]):
    """Steps all environments together, so a rollout may be up to `size` - 1 steps too long."""

    can_share_episodes = False  # One seed serves all its environments.
    has_scenario_for_each = False

    def __init__(self, env: B, seed: np.random.SeedSequence) -> None:
        self.env = env
        self._rng = np.random.default_rng(seed)
        self._tracker, self._started = EpisodeTracker(env.size), False
        self._resetting = NO_ENVS
        self.episodes_at_once = env.size

    def abandon_episodes_of(self, env: Any) -> None:
        if self.env.includes(env):
            self.abandon_episodes()

    def abandon_episodes(self) -> None:
        """Start the next rollout from a reset."""
        self._started = False
        self._tracker.abandon_episodes(slice(None))

    def snapshots(self) -> EnvSnapshots:
        """Only the random stream, which all share. A vector environment cannot be replayed."""
        rng, steps = dict(self._rng.bit_generator.state), int(self._tracker.steps[0])
        return {0: EnvSnapshot(rng, steps, in_episode=self._started)}

    def call(self: "VectorCollector[Any]", call: EnvCall) -> list[Any]:
        results: list[Any] = self.env.call(call)
        return results

    def restore(self, actor: Actor, snapshots: EnvSnapshots, calls: Sequence[EnvCall]) -> list[int]:
        for call in calls:
            repeat_call(self.call, call)
        self._rng.bit_generator.state, self._tracker.steps[:] = snapshots[0].rng, snapshots[0].steps
        return list(range(self.env.size)) if snapshots[0].in_episode else []

    def start(self, actor: Actor) -> None:
        """Reset the environments, unless their episodes are under way."""
        if not self._started:
            self.env.reset(actor, int(self._rng.integers(2**31 - self.env.size)))
            self._started, self._resetting = True, NO_ENVS

    def seed_episodes(self: "VectorCollector[Any]", actor: Actor, episodes: Episodes) -> None:
        self._tracker, self._rng = EpisodeTracker(self.env.size), noise_generator(episodes.seeds[0])
        self.env.reset(actor, episodes.seeds[0], *episodes.scenarios[:1])
        self._started, self._resetting = True, NO_ENVS

    def collect(self, actor: Actor, until: Steps) -> RolloutBuffer:
        """As many steps as `by_env` adds up to, or until each has ended `episodes` episodes.

        Row t · n + i is environment i at time t, until the rows are sorted at the end. An
        environment whose seeded episode has ended is stepped on, but no longer recorded.
        """
        env, n, wanted = self.env, self.env.size, sum(until.by_env.values())
        self.start(actor)
        if until.seeded:
            times = min(max(until.by_env.values()), steps_at_once(actor, n))
            recorded = np.zeros((times + 1, n), bool)
            recorded[:-1, list(until.by_env)] = True
        else:  # At most every other step is a reset.
            recorded = np.ones((2 * math.ceil(wanted / n) + 2, n), bool)
        buffer = RolloutBuffer.allocate(actor, recorded.size)
        raw, states = buffer.observation_rows(slice(None)), self._tracker.actor_states(actor)
        rng = None if until.deterministic else self._rng
        act, env_actions = actor.bind_rollout(
            raw, rng, buffer.actions, states, until.seeded, recorded.ravel()
        )
        write, actions_in = actor.observations.writer(raw), actor.actions.batch_reader(env_actions)

        def observe(t: int) -> None:
            try:
                write(slice(t * n, t * n + n), env.observations)
            except DataError as error:
                step = int(self._tracker.steps.max() + t)
                raise invalid_data("The vector environment", step, str(error)) from None

        episodes_ended = np.zeros(n, int)
        t = count = 0
        while count < wanted:
            rows, resets = slice(t * n, t * n + n), self._resetting
            if len(resets):
                recorded[t, resets] = False
            observe(t)
            if env.masks is not None:
                raw.masks[rows] = env.masks
            if (row := act(rows.start, rows.stop)) != ALL_VALID:
                what = actor.describe_invalid(raw, row)
                raise self._tracker.invalid_data(row % n, int(recorded[:t, row % n].sum()), what)
            step = env.step(actions_in(rows), buffer.actions[rows])
            heartbeat.beat()
            buffer.rewards[rows], self._resetting = step.rewards, step.resetting
            if step.successes is not None:
                buffer.successes[rows] = step.successes
            if step.infos:
                buffer.write_infos(rows, step.infos)
            if len(resets):
                states[resets] = 0
            if step.ends:
                states[step.ends.envs] = 0
                envs, causes, finals = step.ends.where(recorded[t, step.ends.envs])
                buffer.end_segments(envs, t * n + envs, causes, finals.numbers, finals.pixels)
                episodes_ended[envs] += 1
                if until.seeded:
                    recorded[t + 1 :, envs] = False
            t, count = t + 1, count + int(np.count_nonzero(recorded[t]))
            if step.stop or (until.seeded and not recorded[t].any()):
                break
            if step.ends and until.episodes and episodes_ended.min() >= until.episodes:
                break

        observe(t)
        _end_rollout(buffer, recorded[:t])
        self._tracker.record(buffer, actor.observations)
        return buffer


def _end_rollout(buffer: RolloutBuffer, recorded: Array) -> None:
    """End the open segments, and keep the rows that are `recorded` (times, environments)."""
    rows = np.arange(recorded.size).reshape(recorded.shape)
    last_rows = np.where(recorded, rows, -1).max(axis=0)
    is_open = last_rows >= 0
    is_open[is_open] = ~np.isin(last_rows[is_open] + 1, buffer.segment_ends[: buffer.n_segments])
    envs = np.flatnonzero(is_open)
    following = buffer.observation_rows(slice(None)).rows(recorded.size + envs)
    causes = np.full(len(envs), SegmentEnd.ROLLOUT_ENDED)
    buffer.end_segments(envs, last_rows[envs], causes, following.numbers, following.pixels)
    buffer.keep_rows(rows.T[recorded.T])
