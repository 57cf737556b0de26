"""The interface to whatever steps the environments, and its in-process form."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from surefoot.engines.backend import AUTO_ON_CPU, Backend
from surefoot.envs.calls import EnvCall
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.envs.compiled.selection import source_of
from surefoot.envs.compiled.twins.base import NotCompiled
from surefoot.envs.factory import EnvFactory, is_vector
from surefoot.policy.actor import Actor
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.compiled import CompiledCollector, load_kernels
from surefoot.rollout.compiled_evaluation import CompiledEvaluator
from surefoot.rollout.evaluation import Episode, EpisodeSettings
from surefoot.rollout.replay import EnvSnapshots
from surefoot.rollout.sequential import SequentialCollector
from surefoot.rollout.threads import ONE_THREAD, ThreadSettings
from surefoot.rollout.vector import BatchedGymEnv, VectorCollector
from surefoot.workers.evaluator import Carryover, Evaluator, Share, open_counted

Seeds = Mapping[int, np.random.SeedSequence]  # by environment


class Collector(Protocol):
    """Whatever gathers experience."""

    def collect(
        self, behaviour: Behaviour, steps: Mapping[int, int], episodes: int | None
    ) -> RolloutBuffer:
        """`steps[i]` steps of each environment named, in order. `episodes` may end one early."""


class Workers(Collector, Protocol):
    """Results depend on the environments' seeds alone, never on how the work is shared out."""

    def run_episodes(
        self, policy: PolicyState, seeds: Sequence[int], settings: EpisodeSettings
    ) -> list[Episode]:
        """One episode for each seed, as a new evaluation environment gives them in turn."""

    def call(self, policy: PolicyState, call: EnvCall) -> list[Any]:
        """Each training environment's result or `CallFailure`, in order."""

    def snapshots(self) -> EnvSnapshots:
        """Where each environment is."""

    def restore(
        self, policy: PolicyState, snapshots: EnvSnapshots, calls: Sequence[EnvCall]
    ) -> list[int]:
        """Take new environments there, through the run's calls so far.

        Returns those that had to give up their episodes.
        """

    def close(self) -> None:
        """Close the environments and end the processes."""


class LocalWorker:
    """`Workers` in this process.

    An actor on an `accelerator` acts for all environments at once, as for a vector environment.
    Compiled environments are shared among `threads`.
    """

    def __init__(
        self,
        factory: EnvFactory,
        seeds: Seeds,
        eval_factory: EnvFactory | None,
        accelerator: Backend | None = None,
        threads: ThreadSettings = ONE_THREAD,
    ) -> None:
        self._code = factory.code
        self._backend = accelerator or AUTO_ON_CPU
        self._evaluator: Evaluator | None = None
        with ExitStack() as stack:
            self._collector = _make_collector(factory, seeds, stack, threads, bool(accelerator))
            if eval_factory:
                self._evaluator = Evaluator(
                    eval_factory,
                    factory.make() if factory.is_instance else None,
                    partial(_compiled_evaluator, eval_factory, threads),
                    self._collector.abandon_episodes_of,
                )
                stack.callback(self._evaluator.close)
            self._stack = stack.pop_all()

    def collect(
        self, behaviour: Behaviour, steps: Mapping[int, int], episodes: int | None
    ) -> RolloutBuffer:
        actor = Actor(behaviour, self._backend)
        with actor.repeatable(), self._code.own_imports():
            return self._collector.collect(actor, steps, episodes)

    def run_episodes(
        self, policy: PolicyState, seeds: Sequence[int], settings: EpisodeSettings
    ) -> list[Episode]:
        if not seeds:
            return []
        carryover = self.find_carryover(policy, seeds, settings)
        return self.play(policy, Share(seeds, slice(0, len(seeds)), True, carryover), settings)

    def find_carryover(
        self, policy: PolicyState, seeds: Sequence[int], settings: EpisodeSettings
    ) -> Carryover:
        """How the evaluation environment's episodes depend on each other."""
        assert self._evaluator is not None
        return self._evaluator.find_carryover(Actor(policy, self._backend), seeds, settings)

    def play(self, policy: PolicyState, share: Share, settings: EpisodeSettings) -> list[Episode]:
        """Some of an evaluation's episodes."""
        assert self._evaluator is not None
        return self._evaluator.play(Actor(policy, self._backend), share, settings)

    def call(self, policy: PolicyState, call: EnvCall) -> list[Any]:
        if call.evaluation and self._evaluator:
            self._evaluator.calls.append(call)
        with self._code.own_imports():
            return self._collector.call(call)

    def snapshots(self) -> EnvSnapshots:
        return self._collector.snapshots()

    def restore(
        self, policy: PolicyState, snapshots: EnvSnapshots, calls: Sequence[EnvCall]
    ) -> list[int]:
        if self._evaluator:
            self._evaluator.calls = [call for call in calls if call.evaluation]
        with self._code.own_imports():
            return self._collector.restore(Actor(policy, self._backend), snapshots, calls)

    def close(self) -> None:
        with self._code.own_imports():
            self._stack.close()


def warm_up(policy: PolicyState, *factories: EnvFactory | None) -> None:
    """Compile or load the kernels that act, so that no timeout counts it and workers find them."""
    actor, compiled = Actor(policy), {factory.compiled for factory in factories if factory}
    if False in compiled:
        actor.warm_up()
    if True in compiled:
        load_kernels(actor)


def _compiled_copies(factory: EnvFactory, envs: Iterable[Any]) -> EnvCopies | None:
    try:
        return EnvCopies(list(map(source_of, envs)))
    except NotCompiled as reason:  # The factory does not always make the same environment.
        warnings.warn(f"{factory.label} runs in Python after all, because {reason}.", stacklevel=1)
        return None


def _compiled_evaluator(
    factory: EnvFactory, threads: ThreadSettings, envs: list[Any]
) -> CompiledEvaluator | None:
    copies = _compiled_copies(factory, envs)
    if copies is None:
        return None
    unused_seeds = dict.fromkeys(range(len(envs)), np.random.SeedSequence(0))
    return CompiledEvaluator(copies, unused_seeds, threads, factory.info_keys)


def _make_collector(
    factory: EnvFactory, seeds: Seeds, stack: ExitStack, threads: ThreadSettings, batched: bool
) -> SequentialCollector | VectorCollector[BatchedGymEnv] | CompiledCollector:
    envs, keys = {}, factory.info_keys
    for index, seed in seeds.items():
        envs[index] = open_counted(factory, stack)
        if is_vector(envs[index]):
            return VectorCollector(BatchedGymEnv(envs[index], keys), seed, keys)
    if factory.compiled and envs:
        if copies := _compiled_copies(factory, envs.values()):
            return CompiledCollector(copies, seeds, threads, keys)
        return SequentialCollector(envs, seeds, keys)
    if not batched:
        return SequentialCollector(envs, seeds, keys)
    makers = [partial(envs.__getitem__, index) for index in envs]
    # In the other modes, a final observation could be lost or a step spent on a reset.
    joined = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
    return VectorCollector(BatchedGymEnv(joined, keys), seeds[0], keys)
