"""What every collector does: act with a policy until a stopping rule, and fill a buffer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot.engines.backend import AUTO_ON_CPU, Backend
from surefoot.envs.calls import EnvCall
from surefoot.envs.checks import Scenario
from surefoot.envs.factory import EnvFactory
from surefoot.policy.actor import Actor
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.replay import EnvSnapshots
from surefoot.rollout.threads import ONE_THREAD, ThreadSettings

# Seeded episodes come in buffers with at most so many steps of each, and about so many bytes.
STEPS_AT_ONCE, BYTES_AT_ONCE = 1024, 2**25

Seeds = Mapping[int, np.random.SeedSequence]  # by environment


class Steps(NamedTuple):
    """Stop after `by_env[i]` steps of environment i, or once it has ended `episodes` episodes.

    With `seeded`, these are the episodes of `seed_episodes`. No reset follows their ends, and a
    collector may stop sooner, to keep its buffer small.
    """

    by_env: Mapping[int, int]
    episodes: int | None = None
    seeded: bool = False
    deterministic: bool = False  # whether the actions are the likeliest ones


class Episodes(NamedTuple):
    """Stop after one episode for each seed, which is cut at `max_steps`."""

    seeds: Sequence[int]
    deterministic: bool  # If not, an episode's seed decides its sampled actions too.
    max_steps: int | None = None
    scenarios: Sequence[Scenario] = ()  # none, or one for each seed

    def part(self, episodes: slice) -> "Episodes":
        """Only these episodes."""
        return self._replace(seeds=self.seeds[episodes], scenarios=self.scenarios[episodes])

    def scenario(self, episode: int) -> Scenario | None:
        """The `options` of an episode's `reset`."""
        return self.scenarios[episode] if self.scenarios else None


class EnvGroup(NamedTuple):
    """What a collector is made from. The environments are by their indices in the run."""

    factory: EnvFactory
    envs: Mapping[int, Any]
    seeds: Seeds  # of their random streams
    threads: ThreadSettings = ONE_THREAD
    lock_step: bool = False  # whether the actor, being on a GPU, should serve them all at once
    is_evaluation: bool = False
    trained_on: Backend = AUTO_ON_CPU  # the learner's, which may be where they keep tensors


class Collector(ABC):
    """Steps some environments. One collector serves either training or seeded episodes."""

    episodes_at_once = 1
    can_share_episodes = True  # whether an episode is the same whichever others are played with it
    has_scenario_for_each = True  # If not, all its environments get the same, so one is recorded.
    checks_carryover = False  # whether it notices by itself that an episode depends on the last

    @abstractmethod
    def collect(self, actor: Actor, until: Steps) -> RolloutBuffer:
        """Go on with the episodes that are under way, and start new ones where none is."""

    @abstractmethod
    def seed_episodes(self, actor: Actor, episodes: Episodes) -> None:
        """Have environment i start episode i, from its seed and its scenario if it has one.

        The actions' noise is `noise_generator`'s.
        """

    @abstractmethod
    def call(self, call: EnvCall) -> list[Any]:
        """Call a method of each environment. Returns its results or `CallFailure`s."""

    @abstractmethod
    def snapshots(self) -> EnvSnapshots:
        """Where each environment is."""

    @abstractmethod
    def restore(self, actor: Actor, snapshots: EnvSnapshots, calls: Sequence[EnvCall]) -> list[int]:
        """Take new environments there, through the run's calls. Returns those that start anew."""

    def abandon_episodes_of(self, env: Any) -> None:  # noqa: B027
        """Other code is about to step `env`. If it is one of these, its episode must be dropped."""

    def collect_episodes(self, actor: Actor, until: Episodes) -> Iterator[RolloutBuffer]:
        """The episodes in pieces, which bounds the memory. `segment_envs` index `until.seeds`."""
        size = self.episodes_at_once if self.has_scenario_for_each or not until.scenarios else 1
        for first in range(0, len(until.seeds), size):
            yield from self._collect_side_by_side(actor, until, slice(first, first + size))

    def _collect_side_by_side(
        self, actor: Actor, until: Episodes, episodes: slice
    ) -> Iterator[RolloutBuffer]:
        assert until.max_steps is not None
        own = until.part(episodes)
        self.seed_episodes(actor, own)
        rule = Steps({}, episodes=1, seeded=True, deterministic=until.deterministic)
        left = np.full(len(own.seeds), until.max_steps)
        while left.any():
            steps = dict(zip(np.flatnonzero(left).tolist(), left[left > 0].tolist(), strict=True))
            buffer = self.collect(actor, rule._replace(by_env=steps))
            left[buffer.segment_envs] -= buffer.segment_sizes
            left[buffer.segment_envs[buffer.ends_an_episode()]] = 0
            buffer.segment_envs += episodes.start
            yield buffer


def steps_at_once(actor: Actor, n_envs: int) -> int:
    """How many steps of seeded episodes a buffer should have for each environment."""
    row_bytes = 8 * actor.observations.size + actor.observations.pixel_size
    return max(1, min(STEPS_AT_ONCE, BYTES_AT_ONCE // (row_bytes * n_envs)))


def noise_generator(seed: int) -> np.random.Generator:
    """For the sampled actions of the episode with this seed. It is not the environment's stream."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))
