"""A worker's evaluation environment.

Each evaluation gives what one new environment would, playing the episodes in turn. Most
environments forget everything at a seeded reset, so they are kept and the episodes are shared out.
A short trial finds those that do not, such as one that moves on to the next week of its data.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import SyncVectorEnv

from surefoot.envs.calls import EnvCall, call_env, call_vector_env, first_failure
from surefoot.envs.checks import checked_reset
from surefoot.envs.factory import EnvFactory, is_vector, unwrapped
from surefoot.policy.actor import Actor
from surefoot.rollout import heartbeat
from surefoot.rollout.compiled import EPISODES_AT_ONCE
from surefoot.rollout.compiled_evaluation import CompiledEvaluator
from surefoot.rollout.evaluation import Episode, EpisodeSettings, run_episodes

TRIAL_STEPS = 1_000  # of each episode

_MOST_NUMBERS = 100_000  # A larger array is taken for data that never changes.
_RESULT = "the episode's result"  # No attribute has this name.


class Carryover(NamedTuple):
    """What follows from the state that an environment carries from one episode to the next."""

    needs_new_env: bool = False  # for each evaluation
    needs_one_worker: bool = False  # which plays all the episodes


class Share(NamedTuple):
    """The episodes of an evaluation that a worker plays next."""

    seeds: Sequence[int]  # of the whole evaluation
    episodes: slice
    is_first: bool  # of this worker's shares in this evaluation
    carryover: Carryover


class Evaluator:
    """It opens its environment at the first evaluation.

    `compile_copies` gives an evaluator for some environments, or None if they do not compile.
    `before_stepping` is told which Python environment is about to be used.
    """

    def __init__(
        self,
        factory: EnvFactory,
        trains_on: Any,
        compile_copies: Callable[[list[Any]], CompiledEvaluator | None],
        before_stepping: Callable[[Any], None],
    ) -> None:
        self._factory = factory
        self._trains_on = trains_on  # a ready environment, or None
        self._compile_copies = compile_copies
        self._before_stepping = before_stepping
        self._stack = ExitStack()
        self._env: Any = None
        self._compiled: CompiledEvaluator | None = None
        self._calls_made = 0
        self._next_episode = 0
        self._carryover: Carryover | None = None
        self.calls: list[EnvCall] = []  # all that evaluation environments get

    def find_carryover(
        self, actor: Actor, seeds: Sequence[int], settings: EpisodeSettings
    ) -> Carryover:
        """The trial is made once."""
        if self._carryover is None:
            with self._factory.code.own_imports():
                self._carryover = self._try_env(actor, seeds, settings)
        return self._carryover

    def play(self, actor: Actor, share: Share, settings: EpisodeSettings) -> list[Episode]:
        """The share's episodes."""
        seeds = share.seeds[share.episodes]
        if share.is_first and share.carryover.needs_new_env:
            self.close()
        with self._factory.code.own_imports():
            self._prepare(len(seeds))
            if self._compiled:
                return self._compiled.run_episodes(actor, seeds, settings)
            if share.carryover.needs_new_env:
                # It counts the episodes that other workers have played.
                for seed in share.seeds[self._next_episode : share.episodes.start]:
                    checked_reset(self._env, actor.observations, seed)
                    heartbeat.beat()
                self._next_episode = share.episodes.stop
            return run_episodes(self._env, actor, seeds, settings)

    def close(self) -> None:
        """Close the environment. The next evaluation would open a new one."""
        self._env = None
        self._compiled = None
        self._calls_made = 0
        self._next_episode = 0
        self._stack.close()

    def _prepare(self, episodes: int) -> None:
        """Have an environment open, which has had all calls."""
        copies = min(episodes, EPISODES_AT_ONCE) if self._factory.compiled else 1
        if self._compiled and self._compiled.size < copies:
            self.close()
        if self._env is None:
            envs = [open_counted(self._factory, self._stack) for _ in range(copies)]
            self._env = envs[0]
            self._compiled = self._compile_copies(envs) if self._factory.compiled else None
        for call in self.calls[self._calls_made :]:
            self._calls_made += 1
            self._make_call(call)
        self._before_stepping(self._env)

    def _make_call(self, call: EnvCall) -> None:
        env = self._env
        if self._compiled:
            results = self._compiled.call(call)
        elif self._is_training_env():
            return  # It has had the call already.
        else:
            results = call_vector_env(env, call) if is_vector(env) else [call_env(env, call)]
        if failure := first_failure(results):
            raise type(failure)(f"In evaluation: {failure}")

    def _is_training_env(self) -> bool:
        return self._trains_on is not None and unwrapped(self._env) is unwrapped(self._trains_on)

    def _try_env(self, actor: Actor, seeds: Sequence[int], settings: EpisodeSettings) -> Carryover:
        """Play one episode twice. A second environment tells carried state from mere noise."""
        self._prepare(len(seeds))
        if self._compiled:  # It sees to this itself, if it has all the episodes.
            return Carryover(needs_one_worker=not self._compiled.is_twin)
        if self._factory.is_instance or self._is_training_env():
            return Carryover(needs_one_worker=True)
        is_batched = is_vector(self._env)  # Its first seed serves all its environments.
        short = settings._replace(max_steps=min(settings.max_steps or TRIAL_STEPS, TRIAL_STEPS))
        changes = self._changes_on_repeating(actor, seeds[0], short)
        if not changes:
            return Carryover(needs_one_worker=is_batched)
        self.close()
        self._prepare(1)
        again = self._changes_on_repeating(actor, seeds[0], short)
        carried = [values[1] for name, values in changes.items() if again.get(name) == values]
        # A count that changed no result may be only for a log, which should not slow the run.
        only_counts = all(isinstance(value, int) for value in carried)
        return Carryover(bool(carried), is_batched or not only_counts)

    def _changes_on_repeating(
        self, actor: Actor, seed: int, settings: EpisodeSettings
    ) -> dict[str, tuple[object, object]]:
        """The values that differ after an episode and after the same episode again."""
        outcomes = []
        for _ in range(2):
            (episode,) = run_episodes(self._env, actor, [seed], settings)
            result = {_RESULT: (episode.total_reward, episode.length)}
            outcomes.append(_plain_attributes(self._env) | result)
        first, second = outcomes
        pairs = {name: (first.get(name), value) for name, value in second.items()}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def open_counted(factory: EnvFactory, stack: ExitStack) -> Any:
    """A new environment. Making it and closing it each count as progress, as a step does."""
    stack.callback(heartbeat.count)
    env = factory.open(stack, quiet=True)
    heartbeat.count()
    return env


def _plain_attributes(env: Any) -> dict[str, object]:
    """An environment's own numbers and arrays, in a form that compares, and its lists' lengths."""
    inner = unwrapped(env)
    if isinstance(inner, SyncVectorEnv):
        inner = unwrapped(inner.envs[0])
    found: dict[str, object] = {}
    for name, value in getattr(inner, "__dict__", {}).items():
        if isinstance(value, int | np.integer):
            found[name] = int(value)
        elif isinstance(value, list | deque):
            found[name] = len(value)
        elif isinstance(value, float | np.floating | np.ndarray):
            array = np.asarray(value)
            if array.dtype.kind in "biuf" and array.size <= _MOST_NUMBERS:
                found[name] = array.tobytes()
    return found
