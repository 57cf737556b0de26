"""The interface to whatever steps the environments, and its in-process form."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from surefoot.engines.backend import AUTO_ON_CPU, Backend
from surefoot.envs.calls import EnvCall, call_env, call_vector_env, first_failure
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.envs.compiled.selection import source_of
from surefoot.envs.compiled.twins.base import NotCompiled
from surefoot.envs.factory import EnvFactory, is_vector, unwrapped
from surefoot.policy.actor import Actor
from surefoot.policy.state import PolicyState
from surefoot.rollout import heartbeat
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.compiled import EPISODES_AT_ONCE, CompiledCollector, load_kernels
from surefoot.rollout.evaluation import Episode, EpisodeSettings, run_episodes
from surefoot.rollout.replay import EnvSnapshots
from surefoot.rollout.sequential import SequentialCollector
from surefoot.rollout.threads import ONE_THREAD, ThreadSettings
from surefoot.rollout.vector import BatchedGymEnv, VectorCollector

Seeds = Mapping[int, np.random.SeedSequence]  # by environment


class Collector(Protocol):
    """Whatever gathers experience."""

    def collect(
        self, policy: PolicyState, steps: Mapping[int, int], episodes: int | None
    ) -> RolloutBuffer:
        """`steps[i]` steps of each environment named, in order. `episodes` may end one early."""


class Workers(Collector, Protocol):
    """Results depend on the environments' seeds alone, never on how the work is shared out."""

    def run_episodes(
        self, policy: PolicyState, seeds: Sequence[int], settings: EpisodeSettings
    ) -> list[Episode]:
        """One episode for each seed, in that order, in an evaluation environment."""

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
        with ExitStack() as stack:
            self._collector = _make_collector(factory, seeds, stack, threads, bool(accelerator))
            self._stack = stack.pop_all()
        self._eval_factory, self._backend = eval_factory, accelerator or AUTO_ON_CPU
        self._threads, self._trains_on = threads, factory.make() if factory.is_instance else None
        self._eval_env: Any = None  # opened for the first evaluation
        self._eval_calls: list[EnvCall] = []  # waiting for the next one

    def collect(
        self, policy: PolicyState, steps: Mapping[int, int], episodes: int | None
    ) -> RolloutBuffer:
        actor = Actor(policy, self._backend)
        with actor.repeatable():
            return self._collector.collect(actor, steps, episodes)

    def run_episodes(
        self, policy: PolicyState, seeds: Sequence[int], settings: EpisodeSettings
    ) -> list[Episode]:
        actor = Actor(policy, self._backend)
        if self._eval_env is None:
            self._eval_env = self._open_for_evaluation(min(len(seeds), EPISODES_AT_ONCE))
        while self._eval_calls:
            self._call_eval_env(self._eval_calls.pop(0))
        if isinstance(self._eval_env, CompiledCollector):
            return self._eval_env.run_episodes(actor, seeds, settings)
        self._collector.abandon_episodes_of(self._eval_env)
        return run_episodes(self._eval_env, actor, seeds, settings)

    def call(self, policy: PolicyState, call: EnvCall) -> list[Any]:
        self._eval_calls += [call] if call.evaluation else []
        return self._collector.call(call)

    def snapshots(self) -> EnvSnapshots:
        return self._collector.snapshots()

    def restore(
        self, policy: PolicyState, snapshots: EnvSnapshots, calls: Sequence[EnvCall]
    ) -> list[int]:
        self._eval_calls = [call for call in calls if call.evaluation]
        return self._collector.restore(Actor(policy, self._backend), snapshots, calls)

    def close(self) -> None:
        self._stack.close()

    def _call_eval_env(self, call: EnvCall) -> None:
        env = self._eval_env
        if isinstance(env, CompiledCollector):
            results = env.call(call)
        elif self._trains_on is not None and unwrapped(env) is unwrapped(self._trains_on):
            return  # It has had the call already.
        else:
            results = call_vector_env(env, call) if is_vector(env) else [call_env(env, call)]
        if failure := first_failure(results):
            raise type(failure)(f"In evaluation: {failure}")

    def _open_for_evaluation(self, count: int) -> Any:
        """An environment, or a collector with `count` compiled copies of it."""
        factory = self._eval_factory
        assert factory is not None
        if not factory.compiled:
            return factory.open(self._stack, quiet=True)
        envs = [factory.open(self._stack, quiet=True) for _ in range(count)]
        unused_seeds = dict.fromkeys(range(count), np.random.SeedSequence(0))
        return _compiled_collector(factory, envs, unused_seeds, self._threads) or envs[0]


def warm_up(policy: PolicyState, *factories: EnvFactory | None) -> None:
    """Compile or load the kernels that act, so that no timeout counts it and workers find them."""
    actor, compiled = Actor(policy), {factory.compiled for factory in factories if factory}
    if False in compiled:
        actor.warm_up()
    if True in compiled:
        load_kernels(actor)


def _compiled_collector(
    factory: EnvFactory, envs: Iterable[Any], seeds: Seeds, threads: ThreadSettings
) -> CompiledCollector | None:
    try:
        return CompiledCollector(
            EnvCopies(list(map(source_of, envs))), seeds, threads, factory.info_keys
        )
    except NotCompiled as reason:  # The factory does not always make the same environment.
        warnings.warn(f"{factory.label} runs in Python after all, because {reason}.", stacklevel=1)
        return None


def _make_collector(
    factory: EnvFactory, seeds: Seeds, stack: ExitStack, threads: ThreadSettings, batched: bool
) -> SequentialCollector | VectorCollector[BatchedGymEnv] | CompiledCollector:
    envs, keys = {}, factory.info_keys
    for index, seed in seeds.items():
        envs[index] = factory.open(stack, quiet=True)
        heartbeat.steps += 1
        if is_vector(envs[index]):
            return VectorCollector(BatchedGymEnv(envs[index], keys), seed, keys)
    if factory.compiled and envs:
        compiled = _compiled_collector(factory, envs.values(), seeds, threads)
        return compiled or SequentialCollector(envs, seeds, keys)
    if not batched:
        return SequentialCollector(envs, seeds, keys)
    makers = [partial(envs.__getitem__, index) for index in envs]
    # In the other modes, a final observation could be lost or a step spent on a reset.
    joined = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
    return VectorCollector(BatchedGymEnv(joined, keys), seeds[0], keys)
