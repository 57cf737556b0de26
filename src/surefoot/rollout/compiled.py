"""The collector for compiled environments: a whole rollout with no Python in its step loop."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs.calls import EnvCall, repeat_call
from surefoot.envs.compiled.copies import EnvCopies, SavedStates
from surefoot.envs.compiled.intrinsics import generator_state, generator_words
from surefoot.envs.compiled.selection import source_of
from surefoot.envs.compiled.twins.base import NotCompiled
from surefoot.policy.actor import Actor
from surefoot.policy.team_actor import TeamActor
from surefoot.rollout import collector
from surefoot.rollout import compiled_kernel as kernel
from surefoot.rollout.audit import EVALUATION_SHARE, TRAINING_SHARE, Audit
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer
from surefoot.rollout.collector import Collector, EnvGroup, Episodes, Steps, noise_generator
from surefoot.rollout.compiled_rollout import CompiledRollout, OneAgentRollout, by_time
from surefoot.rollout.replay import EnvSnapshot, EnvSnapshots
from surefoot.rollout.sequential import SequentialCollector
from surefoot.rollout.team_rollout import TeamNoise, TeamRollout

EPISODES_AT_ONCE = 64  # in an evaluation


def compiled_collector(group: EnvGroup) -> Collector | None:
    """For environments that a trial has compiled."""
    if not (group.factory.compiled and group.envs):
        return None
    try:
        copies = EnvCopies([source_of(env) for env in group.envs.values()])
    except NotCompiled as reason:  # The factory does not always make the same environment.
        label = group.factory.label
        warnings.warn(f"{label} runs in Python after all, because {reason}.", stacklevel=1)
        return None
    return CompiledCollector(group, copies)


class CompiledCollector(Collector):
    """Copies of a compiled environment, which have consecutive indices in the run."""

    checks_carryover = True

    def __init__(self, group: EnvGroup, copies: EnvCopies) -> None:
        self._group, self._copies = group, copies
        self._first = min(group.envs)
        self._tracker = EpisodeTracker(self._first + len(copies))
        self._cursors = np.zeros(len(copies), kernel.CURSOR)
        streams = [generator_words(np.random.PCG64(seed).state) for seed in group.seeds.values()]
        self._streams = np.array(streams)  # for the actions' noise and the seeds of resets
        self._audit = Audit(copies, EVALUATION_SHARE if group.is_evaluation else TRAINING_SHARE)
        self._carries_over = False  # whether an episode's start has depended on the one before
        self._calls_made = 0
        self.episodes_at_once = len(copies)
        self.can_share_episodes = copies.is_twin

    def collect(self, actor: Actor, until: Steps) -> RolloutBuffer:
        cursors, quotas = self._cursors, np.zeros(len(self._copies), np.intp)
        quotas[np.fromiter(until.by_env, np.intp) - self._first] = list(until.by_env.values())
        if until.seeded:  # The noise is drawn for each buffer, so its length is a fixed one.
            quotas = quotas.clip(max=collector.STEPS_AT_ONCE)
        ends = np.cumsum(quotas)
        cursors["first_row"] = cursors["row"] = ends - quotas
        cursors["end_row"], cursors["episodes_left"] = ends, until.episodes or -1

        make_rollout = self._with_noise(actor, until, quotas)
        if not until.seeded:
            for copy in np.flatnonzero((cursors["in_episode"] == 0) & (quotas > 0)).tolist():
                self._seed_from_stream(copy)

        rollout = make_rollout(self._group, self._copies, cursors, self._tracker)
        rollout.run(resets_after_last_episode=not until.seeded)
        self._audit.check(rollout)
        return rollout.buffer

    def _with_noise(
        self, actor: Actor, until: Steps, quotas: Array
    ) -> Callable[..., CompiledRollout]:
        """Draw the noise, and return what makes the actor's kind of rollout."""
        if isinstance(actor, TeamActor):
            by_step = until.seeded and not until.deterministic
            of_team = TeamNoise(actor, self._streams, quotas.sum(), by_step=by_step)
            if not (until.seeded or until.deterministic):
                of_team.draw(self._cursors, quotas)
            return partial(TeamRollout, noise=of_team)
        noise = np.zeros((quotas.sum(), actor.outputs), np.float32)
        if not until.deterministic:
            kernel.draw_noise(self._streams, self._cursors, actor.heads, noise)
            actor.correlate(by_time(noise, quotas))
        return partial(OneAgentRollout, actor=actor, noise=noise)

    def seed_episodes(self, actor: Actor, episodes: Episodes) -> None:
        self._tracker = EpisodeTracker(len(self._copies), episodes.seeds)
        self._cursors["in_episode"] = 0
        seed_copy = self._copies.seed_generator if self._carries_over else self._copies.seed
        for copy, seed in enumerate(episodes.seeds):
            if episodes.scenarios:
                self._copies.start_scenario(copy, seed, episodes.scenarios[copy])
                self._cursors["in_episode"][copy] = 1
            else:
                seed_copy(copy, seed)
            self._streams[copy] = generator_words(noise_generator(seed).bit_generator.state)

    def collect_episodes(self, actor: Actor, until: Episodes) -> Iterator[RolloutBuffer]:
        """They are those that one new environment would give, playing them in turn."""
        if not until.scenarios:
            yield from self._collect_with_carryover(actor, until)
        elif self._copies.is_twin:  # Only the real task knows what its options mean.
            yield from SequentialCollector(self._group).collect_episodes(actor, until)
        else:  # A scenario leaves nothing for the next episode.
            yield from super().collect_episodes(actor, until)
        self._cursors["in_episode"] = 0

    def _collect_with_carryover(self, actor: Actor, until: Episodes) -> Iterator[RolloutBuffer]:
        """Play them side by side, unless that shows one whose start depends on the one before.

        Then they all begin again, in one copy.
        """
        seeds, size = until.seeds, len(self._copies)
        for first in range(0, len(seeds), size):
            if self._carries_over:
                break
            yield from self._collect_side_by_side(actor, until, slice(first, first + size))
            following = [] if self._copies.is_twin else seeds[first + 1 : first + 1 + size]
            self._carries_over = not all(map(self._starts_as_new, range(size), following))
        if self._carries_over:
            self.episodes_at_once = 1
            self._copies.seed(0, seeds[0])
            yield from super().collect_episodes(actor, until)

    def call(self, call: EnvCall) -> list[Any]:
        """Each call finds `np_random` seeded for it, so it draws the same when it is repeated."""
        copies = self._copies
        for copy in np.flatnonzero(self._cursors["in_episode"] == 0).tolist():
            copies.seed(copy, copy)  # Its next episode will start from there too.
        of_episodes = copies.records["_generator"].copy()
        self._calls_made += 1
        for copy, seed in enumerate(self._group.seeds.values()):
            key = (*seed.spawn_key, self._calls_made)
            copies.seed_generator(copy, np.random.SeedSequence(seed.entropy, spawn_key=key))
        of_call = copies.records["_generator"].copy()

        self._audit.note_call()
        results = copies.call(call)
        is_unused = (copies.records["_generator"] == of_call).all(axis=1)
        copies.records["_generator"][is_unused] = of_episodes[is_unused]
        return results

    def snapshots(self) -> EnvSnapshots:
        return _Snapshots(
            envs=range(self._first, self._first + len(self._copies)),
            streams=self._streams.copy(),
            steps=self._tracker.steps.copy(),
            returns=self._tracker.returns.copy(),
            in_episode=self._cursors["in_episode"].copy(),
            states=self._copies.save(),
        )

    def restore(self, actor: Actor, snapshots: EnvSnapshots, calls: Sequence[EnvCall]) -> list[int]:
        for call in calls:
            repeat_call(self.call, call)
        lost, tracker = [], self._tracker
        for index, snapshot in snapshots.items():
            copy = index - self._first
            self._streams[copy] = generator_words(snapshot.rng)
            tracker.steps[index] = snapshot.steps
            loaded = snapshot.state is not None and self._copies.load(copy, snapshot.state)
            self._cursors["in_episode"][copy] = loaded
            tracker.abandon_episodes(index)
            if loaded:
                tracker.returns[index] = snapshot.episode_return
                tracker.lengths[index] = self._copies.records["_episode_steps"][copy]
            elif snapshot.in_episode:
                lost.append(index)
        return lost

    def _seed_from_stream(self, copy: int) -> None:
        rng = np.random.default_rng(0)
        rng.bit_generator.state = generator_state(self._streams[copy])
        self._copies.seed(copy, int(rng.integers(2**31)))
        self._streams[copy] = generator_words(rng.bit_generator.state)

    def _starts_as_new(self, copy: int, seed: int) -> bool:
        """Whether a copy that has played an episode starts this one as a new copy does."""
        copies = self._copies
        try:
            copies.seed_generator(copy, seed)
            copies.reset(copy)
            after_episode = copies.fingerprint(copy)
            copies.seed(copy, seed)
            copies.reset(copy)
        except Exception:  # Playing the episodes in turn will say where it fails.
            return False
        return copies.fingerprint(copy) == after_episode


@dataclass(eq=False)
class _Snapshots(Mapping[int, EnvSnapshot]):
    """Snapshots are taken after every update and seldom written, so each is built when read."""

    envs: range
    steps: Array  # These two are by environment, and the others by copy.
    returns: Array
    streams: Array
    in_episode: Array
    states: SavedStates

    def __getitem__(self, index: int) -> EnvSnapshot:
        if index not in self.envs:
            raise KeyError(index)
        copy = index - self.envs.start
        rng, steps = generator_state(self.streams[copy]), int(self.steps[index])
        if not self.in_episode[copy]:
            return EnvSnapshot(rng, steps)
        return EnvSnapshot(rng, steps, True, None, float(self.returns[index]), self.states.of(copy))

    def __iter__(self) -> Iterator[int]:
        return iter(self.envs)

    def __len__(self) -> int:
        return len(self.envs)
