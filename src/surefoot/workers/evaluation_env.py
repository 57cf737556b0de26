"""A worker's evaluation environment.

Each evaluation gives what one new environment would, playing the episodes in turn. Most
environments forget everything at a seeded reset, so they are kept and the episodes are shared out.
A short trial finds those that do not, such as one that moves on to the next week of its data.
"""

from collections import deque
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import SyncVectorEnv

from surefoot.envs.calls import EnvCall, first_failure
from surefoot.envs.checks import seeded_reset
from surefoot.envs.factory import EnvFactory, unwrapped
from surefoot.policy.actor import Actor
from surefoot.rollout import heartbeat
from surefoot.rollout.collector import Collector, EnvGroup, Episodes
from surefoot.rollout.compiled import EPISODES_AT_ONCE
from surefoot.rollout.evaluation import Episode, Evaluator

TRIAL_STEPS = 1_000  # of each episode

_MOST_NUMBERS = 100_000  # A larger array is taken for data that never changes.
_RESULT = "the episode's result"  # No attribute has this name.


class Carryover(NamedTuple):
    """What follows from the state that an environment carries from one episode to the next."""

    needs_new_env: bool = False  # for each evaluation
    needs_one_worker: bool = False  # which plays all the episodes


class Share(NamedTuple):
    """The episodes of an evaluation that a worker plays next."""

    whole: Episodes  # the evaluation
    episodes: slice
    is_first: bool  # of this worker's shares in this evaluation
    carryover: Carryover

    def trimmed(self) -> "Share":
        """Without the other episodes, unless it needs them. Their scenarios may be large."""
        if self.carryover.needs_new_env:
            return self
        return self._replace(whole=self.whole.part(self.episodes), episodes=slice(0, None))


class EvaluationEnv:
    """It is opened at the first evaluation, and may be one that `collector` trains on."""

    def __init__(self, factory: EnvFactory, training: EnvGroup, collector: Collector) -> None:
        self._factory = factory
        self._threads = training.threads
        self._training_collector = collector
        self._trains_on = training.factory.make() if training.factory.is_instance else None
        self._stack = ExitStack()
        self._evaluator: Evaluator | None = None
        self._calls_made = 0
        self._next_episode = 0
        self._carryover: Carryover | None = None
        self.calls: list[EnvCall] = []  # all that evaluation environments get

    def find_carryover(self, actor: Actor, until: Episodes) -> Carryover:
        """The trial is made once."""
        if self._carryover is None:
            with self._factory.code.own_imports():
                self._carryover = self._try_env(actor, until)
        return self._carryover

    def play(self, actor: Actor, share: Share) -> list[Episode]:
        """The share's episodes."""
        whole, own = share.whole, share.whole.part(share.episodes)
        if share.is_first and share.carryover.needs_new_env:
            self.close()
        with self._factory.code.own_imports():
            evaluator = self._prepared(len(own.seeds))
            if share.carryover.needs_new_env:
                # It counts the episodes that other workers have played.
                for i in range(self._next_episode, share.episodes.start):
                    seeded_reset(evaluator.envs[0], whole.seeds[i], whole.scenario(i))
                    heartbeat.beat()
                self._next_episode = share.episodes.stop
            return evaluator.play(actor, own)

    def close(self) -> None:
        """Close the environment. The next evaluation would open a new one."""
        self._evaluator = None
        self._calls_made = 0
        self._next_episode = 0
        self._stack.close()

    def _prepared(self, episodes: int) -> Evaluator:
        """An evaluator whose environments are open, and have had all calls."""
        copies = min(episodes, EPISODES_AT_ONCE) if self._factory.compiled else 1
        if self._evaluator is None or len(self._evaluator.envs) < copies:
            self.close()
            envs = [open_counted(self._factory, self._stack) for _ in range(copies)]
            self._evaluator = Evaluator(self._factory, envs, self._threads)
        evaluator = self._evaluator
        if not self._is_training_env(evaluator):  # which has had them already
            for call in self.calls[self._calls_made :]:
                self._calls_made += 1
                if failure := first_failure(evaluator.collector.call(call)):
                    raise type(failure)(f"In evaluation: {failure}")
        self._training_collector.abandon_episodes_of(evaluator.envs[0])
        return evaluator

    def _is_training_env(self, evaluator: Evaluator) -> bool:
        return unwrapped(evaluator.envs[0]) is unwrapped(self._trains_on)

    def _try_env(self, actor: Actor, until: Episodes) -> Carryover:
        """Play one episode twice. A second environment tells carried state from mere noise."""
        evaluator = self._prepared(len(until.seeds))
        if self._factory.is_instance or self._is_training_env(evaluator):
            return Carryover(needs_one_worker=True)
        needs_one_worker = not evaluator.collector.can_share_episodes
        cap = min(until.max_steps or TRIAL_STEPS, TRIAL_STEPS)
        trial = until.part(slice(1))._replace(max_steps=cap)
        changes = {} if evaluator.collector.checks_carryover else self._changes(actor, trial)
        if not changes:
            return Carryover(needs_one_worker=needs_one_worker)
        self.close()
        again = self._changes(actor, trial)
        carried = [values[1] for name, values in changes.items() if again.get(name) == values]
        # A count that changed no result may be only for a log, which should not slow the run.
        only_counts = all(isinstance(value, int) for value in carried)
        return Carryover(bool(carried), needs_one_worker or not only_counts)

    def _changes(self, actor: Actor, trial: Episodes) -> dict[str, tuple[object, object]]:
        """The values that differ after an episode and after the same episode again."""
        evaluator, outcomes = self._prepared(1), []
        for _ in range(2):
            (episode,) = evaluator.play(actor, trial)
            result = {_RESULT: (episode.total_reward, episode.length)}
            outcomes.append(_plain_attributes(evaluator.envs[0]) | result)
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
