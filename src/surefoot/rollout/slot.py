"""One training environment and its random stream."""

from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError, SurefootError
from surefoot.core.rollout import Rollout
from surefoot.core.spaces import ObservationLayout, unusable
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.actor import Actor
from surefoot.rollout.source import Env, failure, old_api


class Slot:
    """The stream belongs to the slot, so results do not depend on which worker runs it."""

    def __init__(self, index: int, env: Env, seed: np.random.SeedSequence) -> None:
        self.index, self.env = index, env
        self._rng = np.random.default_rng(seed)
        self._steps = 0
        self.abandon_episode()

    def abandon_episode(self) -> None:
        """Start the next rollout from a seeded reset. The last one already cut the episode."""
        self._observation: Array | None = None
        self._return, self._length = 0.0, 0

    def collect(self, actor: Actor, steps: int, episodes: int | None) -> Rollout:
        """Act for `steps` steps, or until `episodes` episodes have ended if that comes first."""
        layout, tape = actor.observations, actor.tape(steps, self._rng)
        observations, act, action_at = (
            tape.observations,
            tape.act,
            actor.actions.reader(tape.mapped),
        )
        rewards, terminations = np.empty(steps), np.zeros(steps, bool)
        ends: list[int] = []
        finals: list[Array] = []
        step, t = self.env.step, 0
        try:
            observation: Any = self._observation
            if observation is None:
                observation = reset(self.env, layout, int(self._rng.integers(2**31)))
            for t in range(steps):
                observations[t] = observation
                if act(t, t + 1) != ALL_VALID:
                    raise self._invalid(t, f"observation {layout.fault(observations[t])}")
                observation, rewards[t], terminated, truncated, _ = step(action_at(t))
                if terminated or truncated:
                    terminations[t] = terminated
                    ends.append(t + 1)
                    finals.append(np.array(observation, np.float64))  # reset may reuse the array
                    observation, _ = self.env.reset()
                    if len(ends) == episodes:
                        break
            self._observation = np.array(observation, np.float64)
            count, finished = t + 1, len(ends)
            if ends[-1:] != [count]:
                ends.append(count)
                finals.append(self._observation)
            final_observations = np.reshape(finals, (len(ends), layout.size))
        except SurefootError:
            raise
        except Exception as error:
            where = f"Environment {self.index} failed at its step {self._steps + t + 1}"
            raise failure(where, error) from error

        self._check(layout, rewards[:count], ends, final_observations)
        continued = self._length > 0
        returns, lengths = self._count_episodes(rewards[:count], ends, finished)
        self._steps += count
        return Rollout(
            observations=observations.reshape(steps, layout.size)[:count],
            actions=tape.samples[:count],
            rewards=rewards[:count],
            terminated=terminations[:count],
            segment_ends=np.array(ends),
            final_observations=final_observations,
            segment_slots=np.full(len(ends), self.index),
            segment_is_first=np.arange(len(ends)) >= continued,
            episode_returns=returns,
            episode_lengths=lengths,
        )

    def _count_episodes(
        self, rewards: Array, ends: list[int], finished: int
    ) -> tuple[Array, Array]:
        """The returns and lengths of the finished episodes. An unfinished one is carried over."""
        edges = np.array([0, *ends])
        returns, lengths = np.add.reduceat(rewards, edges[:-1]), np.diff(edges)
        returns[0] += self._return
        lengths[0] += self._length
        self._return, self._length = float(returns[finished:].sum()), int(lengths[finished:].sum())
        return returns[:finished], lengths[:finished]

    def _check(
        self, layout: ObservationLayout, rewards: Array, ends: list[int], finals: Array
    ) -> None:
        for t in unusable(rewards):
            raise self._invalid(t + 1, f"reward is {rewards[t]}")
        if layout.categories or len(unusable(finals)):
            for end, final in zip(ends, finals, strict=True):
                if fault := layout.fault(final):
                    raise self._invalid(end, f"observation {fault}")

    def _invalid(self, steps_taken: int | np.integer[Any], what: str) -> EnvError:
        return invalid(f"Environment {self.index}", self._steps + int(steps_taken), what)


def invalid(who: str, step: int, what: str) -> EnvError:
    """The error for data that cannot be learnt from."""
    return EnvError(
        f"{who}, step {step}: the {what}. Fix the environment, or wrap it to mend this."
    )


def reset(env: Env, layout: ObservationLayout, seed: int) -> Any:
    """The first observation of a seeded episode, checked against the API and the space's shape."""
    result: Any = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise old_api("The environment's reset did not return (observation, info)")
    if np.shape(result[0]) != layout.shape:
        raise EnvError(
            f"The environment returned an observation of shape {np.shape(result[0])}, but its "
            f"observation_space has shape {layout.shape}. Make them agree."
        )
    return result[0]
