"""Evaluation episodes in copies of a compiled environment."""

from collections.abc import Sequence

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.envs import infos
from surefoot.envs.compiled.intrinsics import generator_words
from surefoot.policy.actor import Actor
from surefoot.rollout import compiled_kernel as kernel
from surefoot.rollout.audit import EVALUATION_SHARE, AuditError
from surefoot.rollout.buffer import EpisodeTracker, SegmentEnd
from surefoot.rollout.compiled import CompiledCollector
from surefoot.rollout.evaluation import Episode, EpisodeSettings, noise_generator

_STEPS_AT_ONCE = 1024  # of each episode in one call, which bounds the memory


class CompiledEvaluator(CompiledCollector):
    """It gives the episodes that one new environment would, playing them in turn.

    It plays them side by side, until that shows an episode whose start depends on the one before.
    """

    _resets_after_last_episode = False
    _audit_share = EVALUATION_SHARE
    _carries_state = False

    @property
    def size(self) -> int:
        return len(self._copies)

    @property
    def is_twin(self) -> bool:
        return self._copies.is_twin

    def run_episodes(
        self, actor: Actor, seeds: Sequence[int], settings: EpisodeSettings
    ) -> list[Episode]:
        """One episode for each seed, until it ends or hits the cap."""
        try:
            if not self._carries_state:
                if episodes := self._play_side_by_side(actor, seeds, settings):
                    return episodes
                self._carries_state = True
            return self._play_in_turn(actor, seeds, settings)
        except EnvError as error:
            kind = AuditError if isinstance(error, AuditError) else EnvError
            raise kind(f"In evaluation: {error}") from error

    def _play_side_by_side(
        self, actor: Actor, seeds: Sequence[int], settings: EpisodeSettings
    ) -> list[Episode] | None:
        """None if the episodes would have been others in turn."""
        episodes: list[Episode] = []
        for first in range(0, len(seeds), self.size):
            own = seeds[first : first + self.size]
            for copy, seed in enumerate(own):
                self._copies.seed(copy, seed)
            episodes += self._play(actor, own, settings)
            following = seeds[first + 1 : first + 1 + self.size]
            if not self.is_twin and not all(map(self._starts_as_new, range(self.size), following)):
                return None
        return episodes

    def _starts_as_new(self, copy: int, seed: int) -> bool:
        """Whether a copy that has played an episode starts this one as a new copy does."""
        copies = self._copies
        try:
            copies.seed_generator(copy, seed)
            copies.reset(copy)
            after_episode = copies.state_of(copy)
            copies.seed(copy, seed)
            copies.reset(copy)
        except Exception:  # Playing the episodes in turn will say where it fails.
            return False
        return copies.state_of(copy) == after_episode

    def _play_in_turn(
        self, actor: Actor, seeds: Sequence[int], settings: EpisodeSettings
    ) -> list[Episode]:
        episodes = []
        self._copies.seed(0, seeds[0])
        for seed in seeds:
            self._copies.seed_generator(0, seed)
            episodes += self._play(actor, [seed], settings)
        return episodes

    def _play(self, actor: Actor, seeds: Sequence[int], settings: EpisodeSettings) -> list[Episode]:
        """An episode in each of the first copies, which have been seeded."""
        size = self.size
        cap = settings.cap(int(self._copies.records["_time_limit"].max()))
        self._tracker = EpisodeTracker(size)
        self._cursors["in_episode"] = 0
        for copy, seed in enumerate(seeds):
            self._streams[copy] = generator_words(noise_generator(seed).bit_generator.state)
        summaries = infos.no_summaries(size, self._info_keys)
        running: Array = np.arange(size) < len(seeds)
        totals = np.zeros(size)
        lengths = self._tracker.steps
        states = self._tracker.first_states(actor, np.arange(size))
        while (quotas := running * np.minimum(cap - lengths, _STEPS_AT_ONCE)).any():
            noise = self._begin(actor, quotas, episodes=1)
            if not settings.deterministic:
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
