"""The default collector: each environment takes all its steps before the next one's turn."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, SurefootError
from surefoot.envs import instability
from surefoot.envs.calls import EnvCall, call_env, repeat_call
from surefoot.envs.checks import (
    FAILURES,
    Scenario,
    as_reward,
    checked_reset,
    env_failure,
    pass_on_signal,
    step_failure,
)
from surefoot.envs.factory import unwrapped
from surefoot.envs.infos import InfoKeys, numbers_in, success_in
from surefoot.envs.masks import mask_method, mask_reader
from surefoot.envs.teams import roster_of
from surefoot.envs.wrappers import Env
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.actor import Actor
from surefoot.rollout import heartbeat
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer, SegmentEnd
from surefoot.rollout.collector import (
    Collector,
    EnvGroup,
    Episodes,
    Steps,
    noise_generator,
    steps_at_once,
)
from surefoot.rollout.replay import EnvSnapshot, EnvSnapshots, EpisodeLog, generator_state, replay
from surefoot.spaces import Observations
from surefoot.spaces.teams import AGENT_REWARDS


class EnvRunner:
    """One environment. Its random stream is its own, so any worker gets the same steps from it."""

    def __init__(
        self,
        index: int,
        env: Env,
        rng: np.random.Generator,
        tracker: EpisodeTracker,
        info_keys: InfoKeys,
        seed: int | None = None,  # of its first episode, which otherwise comes from `rng`
        scenario: Scenario | None = None,  # of that episode
    ) -> None:
        self.env, self._index, self._tracker = env, index, tracker
        self._info_keys, self._mask_is_stale = info_keys, False
        self._rng, self._given_seed, self._scenario = rng, seed, scenario
        self._observation: Observations | None = None  # the present one, during an episode
        self._log = EpisodeLog(0, None)

    def snapshot(self) -> EnvSnapshot:
        """Where it is now."""
        rng, steps = dict(self._rng.bit_generator.state), int(self._tracker.steps[self._index])
        if self._observation is None:
            return EnvSnapshot(rng, steps)
        episode, total = self._log.ending_at(self._observation), self._tracker.returns[self._index]
        return EnvSnapshot(rng, steps, True, episode, float(total))

    def restore(self, actor: Actor, snapshot: EnvSnapshot, calls: Sequence[EnvCall]) -> bool:
        """Go back to a snapshot, and repeat the calls before it. False if its episode is lost."""
        waiting = deque(calls)

        def repeat_calls(left: int) -> None:
            while len(waiting) > left:
                repeat_call(lambda call: [call_env(self.env, call)], waiting.popleft())

        self.abandon_episode()
        self._rng.bit_generator.state = snapshot.rng
        self._tracker.steps[self._index], replayed = snapshot.steps, None
        try:
            if snapshot.episode:
                replayed = replay(self.env, actor, snapshot.episode, repeat_calls)
        except FAILURES as error:  # An environment that went another way may refuse an action.
            pass_on_signal(error)
            if isinstance(error, SurefootError):  # A call could not be repeated.
                raise
        repeat_calls(0)
        if replayed is None:
            return not snapshot.in_episode
        self._log, self._observation = replayed
        assert self._log.actions is not None
        self._tracker.returns[self._index] = snapshot.episode_return
        self._tracker.lengths[self._index] = len(self._log.actions)
        return True

    def call(self, call: EnvCall) -> Any:
        """Call a method, and note where in the episode that was."""
        self._log, self._mask_is_stale = self._log.with_call(), True
        return call_env(self.env, call)

    def abandon_episode(self) -> None:
        """Start the next rollout from a seeded reset. The last one already cut the episode."""
        self._observation = None
        self._tracker.abandon_episodes(self._index)

    def collect(
        self, actor: Actor, until: Steps, states: Array, buffer: RolloutBuffer, start: int
    ) -> int:
        """Fill rows from `start` on, and return how many. The next row is overwritten too."""
        index, episodes = self._index, until.episodes
        steps = min(until.by_env[index], len(buffer) - 1 - start)
        rows, step = slice(start, start + steps), self.env.step
        raw, rewards = buffer.observation_rows(slice(start, rows.stop + 1)), buffer.rewards[rows]
        rng = None if until.deterministic else self._rng
        act, env_actions = actor.bind_rollout(raw, rng, buffer.actions[rows], states, until.seeded)
        write, action_at = actor.observations.writer(raw), actor.actions.reader(env_actions)
        read_mask = mask_reader(self.env, actor.actions)
        keys, successes = self._info_keys, buffer.successes[rows]
        t = episode_start = episodes_ended = 0
        try:
            self._write_first_observation(actor, raw)
            counts = instability.counts_in(unwrapped(self.env))
            while t < steps and episodes_ended != episodes:
                if act(t, t + 1) != ALL_VALID:
                    raise DataError(actor.describe_invalid(raw, t))
                t += 1
                observation, reward, terminated, truncated, info = step(action_at(t - 1))
                heartbeat.beat()
                is_unstable = counts and instability.is_unstable(counts)
                if is_unstable:
                    instability.clear(counts)
                    reward, terminated, info = 0.0, True, {}
                try:
                    rewards[t - 1] = reward
                except (TypeError, ValueError):
                    rewards[t - 1] = as_reward(reward)
                if keys:
                    buffer.write_infos(start + t - 1, numbers_in(info, keys))
                if terminated or truncated:
                    successes[t - 1] = success_in(info)
                    cause = SegmentEnd.TERMINATED if terminated else SegmentEnd.TRUNCATED
                    if is_unstable:  # The tracker replaces its final observation.
                        cause = SegmentEnd.UNSTABLE
                    final = actor.observations.copied(observation, terminated=terminated)
                    buffer.end_segment(index, start + t - 1, cause, final)
                    if until.seeded:
                        return t
                    episode_start, episodes_ended = t, episodes_ended + 1
                    generator = generator_state(self.env)
                    observation, info = self._reset(t)
                    counts = counts and instability.counts_in(unwrapped(self.env))  # if it is new
                    states.fill(0)
                write(t, observation)
                if read_mask:
                    raw.masks[t] = read_mask(info)
        except FAILURES as error:
            total = int(self._tracker.steps[index] + t)
            raise step_failure(self._tracker.name_of(index), total, error) from error
        self._observation = raw.rows(np.array([t]))
        if episode_start < t:
            successes[t - 1] = success_in(info)
            buffer.end_segment(index, start + t - 1, SegmentEnd.ROLLOUT_ENDED, self._observation)
        if until.seeded:  # It is never replayed.
            return t
        if episodes_ended:
            self._log = EpisodeLog(self._log.seed, generator, env_actions[:0])
        latest = slice(episode_start, t)
        self._log = self._log.extended(raw.rows(latest), env_actions[latest], rewards[latest])
        return t

    def _reset(self, steps_taken: int) -> tuple[Any, Any]:
        try:
            return self.env.reset()
        except FAILURES as error:
            step = self._tracker.steps[self._index] + steps_taken
            where = f"Environment {self._index} failed in reset(seed=None), after step {step}"
            raise env_failure(where, error) from error

    def _write_first_observation(self, actor: Actor, raw: Observations) -> None:
        read_mask, was_called = mask_reader(self.env, actor.actions), self._mask_is_stale
        self._mask_is_stale = False
        if self._observation is not None:
            raw.numbers[:1], raw.pixels[:1], raw.masks[:1] = self._observation
            if was_called and read_mask and mask_method(self.env):
                raw.masks[0] = read_mask({})
            return
        seed = int(self._rng.integers(2**31)) if self._given_seed is None else self._given_seed
        self._log = EpisodeLog(seed, None, np.empty((0, len(actor.actions.offset))))
        observation, info = checked_reset(
            self.env, actor.observations, seed, scenario=self._scenario
        )
        actor.observations.writer(raw)(0, observation)
        if read_mask:
            raw.masks[0] = read_mask(info)


class SequentialCollector(Collector):
    """Python environments, one after another. The first plays all seeded episodes, in turn."""

    episodes_at_once = 256  # Short ones then share a buffer, which saves time.

    def __init__(self, group: EnvGroup) -> None:
        keys = group.factory.info_keys
        if any(map(roster_of, group.envs.values())):
            keys = (*keys, AGENT_REWARDS)
        self._info_keys = keys
        self._tracker = EpisodeTracker(max(group.envs, default=0) + 1)
        self._runners = {
            i: EnvRunner(i, env, np.random.default_rng(group.seeds[i]), self._tracker, keys)
            for i, env in group.envs.items()
        }
        self._seeded_runners: dict[int, EnvRunner] = {}

    def collect(self, actor: Actor, until: Steps) -> RolloutBuffer:
        runners = self._seeded_runners if until.seeded else self._runners
        rows = steps_at_once(actor, 1) if until.seeded else sum(until.by_env.values())
        buffer = RolloutBuffer.allocate(actor, rows + 1)
        states, filled = self._tracker.actor_states(actor), 0
        for i in until.by_env:
            if filled < rows:
                filled += runners[i].collect(actor, until, states[i : i + 1], buffer, filled)
        buffer.keep_rows(slice(filled))
        self._tracker.record(buffer, actor.observations)
        return buffer

    def seed_episodes(self, actor: Actor, episodes: Episodes) -> None:
        env, keys = self._runners[0].env, self._info_keys
        self._tracker = EpisodeTracker(len(episodes.seeds), episodes.seeds)
        self._seeded_runners = {
            i: EnvRunner(
                i, env, noise_generator(seed), self._tracker, keys, seed, episodes.scenario(i)
            )
            for i, seed in enumerate(episodes.seeds)
        }

    def snapshots(self) -> EnvSnapshots:
        return {index: runner.snapshot() for index, runner in self._runners.items()}

    def call(self, call: EnvCall) -> list[Any]:
        return [runner.call(call) for runner in self._runners.values()]

    def restore(self, actor: Actor, snapshots: EnvSnapshots, calls: Sequence[EnvCall]) -> list[int]:
        return [i for i in snapshots if not self._runners[i].restore(actor, snapshots[i], calls)]

    def abandon_episodes_of(self, env: Any) -> None:
        for runner in self._runners.values():
            if unwrapped(runner.env) is unwrapped(env):
                runner.abandon_episode()
