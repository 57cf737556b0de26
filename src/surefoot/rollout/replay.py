"""Bringing an environment back to where it was, by repeating its episode.

That needs no pickle, which would silently lose a MuJoCo environment's state, and no code for any
one environment. Checksums of what the episode showed tell whether it goes as before.
"""

import bisect
import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs.checks import as_reward
from surefoot.envs.factory import unwrapped
from surefoot.envs.masks import mask_reader
from surefoot.policy.actor import Actor
from surefoot.policy.container import StoredData
from surefoot.rollout import heartbeat
from surefoot.spaces.observations import Observations

# A longer episode is not kept, because its actions travel with every rollout.
MAX_STEPS, MAX_NUMBERS = 30_000, 1_000_000

Digest = tuple[int, ...]


class EpisodeLog(NamedTuple):
    """An unfinished episode."""

    seed: int  # of the environment's latest seeded reset
    generator: dict[str, Any] | None  # its state before this episode's reset, if that had no seed
    actions: Array | None = None  # as the environment got them; None once they are too many
    digest: Digest = (0, 0, 0)  # of the observations before each action, and of the rewards
    call_steps: tuple[int, ...] = ()  # the steps before each of the run's latest calls
    checks: Array | None = None  # (steps, 2), from `step_checks`. Older checkpoints have none.

    def extended(self, raw: Observations, actions: Array, rewards: Array) -> "EpisodeLog":
        """With more steps."""
        if self.actions is None:
            return self
        joined = np.concatenate([self.actions, actions])
        if len(joined) > MAX_STEPS or joined.size > MAX_NUMBERS:
            return self._replace(actions=None, checks=None)
        checks = step_checks(raw, rewards)
        if self.checks is not None:
            checks = np.concatenate([self.checks, checks])
        digest = extend_digest(self.digest, raw, rewards)
        return self._replace(actions=joined, digest=digest, checks=checks)

    def with_call(self) -> "EpisodeLog":
        """With a call of one of the environment's methods, after the steps so far."""
        if self.actions is None:
            return self
        return self._replace(call_steps=(*self.call_steps, len(self.actions)))

    def ending_at(self, observation: Observations) -> "EpisodeLog":
        """With the present observation in its digest."""
        return self._replace(digest=extend_digest(self.digest, observation, np.empty(0)))


class EnvSnapshot(NamedTuple):
    """Where an environment is, between two rollouts."""

    rng: dict[str, Any]  # the state of its own random stream
    steps: int = 0
    in_episode: bool = False  # if not, its next rollout starts from a seeded reset
    episode: EpisodeLog | None = None  # with the present observation in its digest
    episode_return: float = 0.0
    state: bytes | None = None  # of a compiled environment, which needs no replay

    def with_new_episode(self) -> "EnvSnapshot":
        """A start that does not lead into the same crash again."""
        stream = np.random.PCG64()
        stream.state = self.rng  # type: ignore[assignment]
        return EnvSnapshot(dict(stream.jumped().state), self.steps)


EnvSnapshots = Mapping[int, EnvSnapshot]  # by environment


def stored_snapshots(snapshots: EnvSnapshots) -> StoredData:
    """The environments' piece of a checkpoint.

    Each tensor holds one environment after another, and the header has the lengths of their shares.
    """
    slots, actions, checks, states = {}, [], [], []
    for index, snapshot in snapshots.items():
        episode: dict[str, Any] | None = None
        if (log := snapshot.episode) and log.actions is not None:
            actions.append(log.actions)
            episode = {
                "seed": log.seed,
                "generator": log.generator,
                "actions": len(log.actions),
                "digest": log.digest,
            }
            if log.call_steps:
                episode["call_steps"] = log.call_steps
            if log.checks is not None:
                checks.append(log.checks)
                episode["step_checks"] = len(log.checks)
            # The states of some generators hold arrays.
            episode = json.loads(json.dumps(episode, default=lambda array: array.tolist()))
        slots[str(index)] = {
            "rng": snapshot.rng,
            "steps": snapshot.steps,
            "under_way": snapshot.in_episode,
            "episode": episode,
            "episode_return": snapshot.episode_return,
        }
        if snapshot.state is not None:
            states.append(snapshot.state)
            slots[str(index)]["state"] = len(snapshot.state)
    tensors = {"actions": np.concatenate(actions) if actions else np.zeros((0, 0))}
    if checks:
        tensors["step_checks"] = np.concatenate(checks)
    if states:
        tensors["env_states"] = np.frombuffer(b"".join(states), np.uint8)
    return StoredData({"slots": slots}, tensors)


def read_snapshots(checkpoint: StoredData) -> EnvSnapshots:
    """The inverse of `stored_snapshots`."""
    snapshots, actions = {}, checkpoint.tensors["actions"]
    states = checkpoint.tensors.get("env_states", np.zeros(0, np.uint8))
    checks = checkpoint.tensors.get("step_checks", np.zeros((0, 2), np.uint32))
    for index, slot in checkpoint.header["slots"].items():
        log = state = None
        if "state" in slot:
            own_state, states = np.split(states, [slot["state"]])
            state = own_state.tobytes()
        if episode := slot["episode"]:
            own_actions, actions = np.split(actions, [episode["actions"]])
            digest, call_steps = tuple(episode["digest"]), tuple(episode.get("call_steps", ()))
            log = EpisodeLog(episode["seed"], episode["generator"], own_actions, digest, call_steps)
            if "step_checks" in episode:
                own_checks, checks = np.split(checks, [episode["step_checks"]])
                log = log._replace(checks=own_checks)
        snapshots[int(index)] = EnvSnapshot(
            slot["rng"], slot["steps"], slot["under_way"], log, slot["episode_return"], state
        )
    return snapshots


def generator_state(env: Any) -> dict[str, Any]:
    """The state of an environment's `np_random`, or nothing if it has no such generator."""
    with suppress(AttributeError):
        return dict(unwrapped(env).np_random.bit_generator.state)
    return {}


def extend_digest(digest: Digest, raw: Observations, rewards: Array) -> Digest:
    """A digest with more rows. It does not matter how the rows are cut into calls."""
    parts = raw.numbers, raw.pixels, rewards
    return tuple(map(zlib.crc32, (part.ravel().data for part in parts), digest))


def step_checks(raw: Observations, rewards: Array) -> Array:
    """For each step, a checksum of the observation before it and one of its reward."""
    checks = np.empty((len(rewards), 2), np.uint32)
    checks[:, 0] = list(map(zlib.crc32, raw.pixels, map(zlib.crc32, raw.numbers)))
    checks[:, 1] = np.bitwise_xor.reduce(rewards.view(np.uint32).reshape(-1, 2), axis=1)
    return checks


def replay(
    env: Any, actor: Actor, episode: EpisodeLog, repeat_calls: Callable[[int], None]
) -> tuple[EpisodeLog, Observations] | None:
    """Repeat an episode. If it went as before, returns its log and its last observation.

    It stops at the first difference, since the environment may be a real machine.
    `repeat_calls(n)` makes the run's earlier calls, until only the last n are left.
    """
    if episode.actions is None:
        return None
    call_steps = episode.call_steps
    repeat_calls(len(call_steps))
    row = actor.empty_observations(1)
    reward = np.zeros(1)
    digest = EpisodeLog(0, None).digest
    checks = np.empty((len(episode.actions), 2), np.uint32)
    expected = episode.checks
    write, action_at = actor.observations.writer(row), actor.actions.reader(episode.actions)
    observation, info = env.reset(seed=episode.seed)  # Some settle things at their first reset.
    if episode.generator is not None:
        if episode.generator:
            unwrapped(env).np_random.bit_generator.state = episode.generator
        observation, info = env.reset()
    write(0, observation)
    for t in range(len(episode.actions)):
        if expected is not None and step_checks(row, reward)[0, 0] != expected[t, 0]:
            return None
        repeat_calls(len(call_steps) - bisect.bisect_right(call_steps, t))
        observation, given, terminated, truncated, info = env.step(action_at(t))
        reward[0] = as_reward(given)
        heartbeat.beat()
        checks[t] = step_checks(row, reward)[0]
        if terminated or truncated or (expected is not None and checks[t, 1] != expected[t, 1]):
            return None
        digest = extend_digest(digest, row, reward)
        write(0, observation)
    repeat_calls(0)
    if read_mask := mask_reader(env, actor.actions):
        row.masks[0] = read_mask(info)
    log = episode._replace(digest=digest, checks=checks)
    return (log, row) if log.ending_at(row).digest == episode.digest else None
