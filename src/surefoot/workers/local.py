"""A worker: some of a run's environments, their collector, and an evaluation environment."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from surefoot.engines.backend import AUTO_ON_CPU, Backend
from surefoot.envs.calls import EnvCall
from surefoot.envs.factory import EnvFactory, is_vector
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.policy.team_actor import TeamActor, make_actor
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.choice import make_collector
from surefoot.rollout.collector import EnvGroup, Episodes, Seeds, Steps
from surefoot.rollout.compiled_rollout import load_kernels
from surefoot.rollout.evaluation import Episode
from surefoot.rollout.replay import EnvSnapshots
from surefoot.rollout.team_rollout import load_team_kernels
from surefoot.rollout.threads import ONE_THREAD, ThreadSettings
from surefoot.workers.evaluation_env import Carryover, EvaluationEnv, Share, open_counted


class RolloutSource(Protocol):
    """Whatever gives a learner its rollouts."""

    def collect(self, behaviour: Behaviour, until: Steps) -> RolloutBuffer:
        """The steps of all environments, in their order."""


class LocalWorker:
    """Results depend on the environments' seeds alone, never on how the work is shared out.

    An actor on an `accelerator` acts for all environments at once, as for a vector environment.
    Compiled environments are shared among `threads`, and a large vector step among `actor_threads`.
    """

    def __init__(
        self,
        factory: EnvFactory,
        seeds: Seeds,
        eval_factory: EnvFactory | None,
        accelerator: Backend | None = None,
        threads: ThreadSettings = ONE_THREAD,
        trained_on: Backend = AUTO_ON_CPU,
        actor_threads: int = 1,
    ) -> None:
        self._code, self.size = factory.code, threads.size
        self._actor = partial(make_actor, backend=accelerator or AUTO_ON_CPU, threads=actor_threads)
        with ExitStack() as stack:
            envs = {}
            for index in seeds:
                envs[index] = open_counted(factory, stack)
                if is_vector(envs[index]):  # It holds all of them.
                    break
            group = EnvGroup(
                factory, envs, seeds, threads, bool(accelerator), trained_on=trained_on
            )
            self._collector = make_collector(group)
            self._evaluation = EvaluationEnv(eval_factory or factory, group, self._collector)
            stack.callback(self._evaluation.close)
            self._stack = stack.pop_all()

    def collect(self, behaviour: Behaviour, until: Steps) -> RolloutBuffer:
        actor = self._actor(behaviour, for_critics=True)
        with actor.repeatable(), self._code.own_imports():
            return self._collector.collect(actor, until)

    def run_episodes(self, policy: PolicyState | Behaviour, until: Episodes) -> list[Episode]:
        """One episode for each seed, as a new evaluation environment gives them in turn."""
        carryover = self.find_carryover(policy, until)
        return self.play(policy, Share(until, slice(0, len(until.seeds)), True, carryover))

    def find_carryover(self, policy: PolicyState | Behaviour, until: Episodes) -> Carryover:
        """How the evaluation environment's episodes depend on each other."""
        return self._evaluation.find_carryover(self._actor(policy), until)

    def play(self, policy: PolicyState | Behaviour, share: Share) -> list[Episode]:
        """Some of an evaluation's episodes."""
        return self._evaluation.play(self._actor(policy), share)

    def call(self, policy: PolicyState, call: EnvCall) -> list[Any]:
        """Each training environment's result or `CallFailure`, in order."""
        if call.evaluation:
            self._evaluation.calls.append(call)
        with self._code.own_imports():
            return self._collector.call(call)

    def snapshots(self) -> EnvSnapshots:
        """Where each environment is."""
        return self._collector.snapshots()

    def restore(
        self, policy: PolicyState, snapshots: EnvSnapshots, calls: Sequence[EnvCall]
    ) -> list[int]:
        """Take new environments there, through the run's calls. Returns those that start anew."""
        self._evaluation.calls = [call for call in calls if call.evaluation]
        with self._code.own_imports():
            return self._collector.restore(self._actor(policy, for_critics=True), snapshots, calls)

    def close(self) -> None:
        with self._code.own_imports():
            self._stack.close()


def warm_up(policy: PolicyState, *factories: EnvFactory | None) -> None:
    """Compile or load the kernels that act, so that no timeout counts it and workers find them."""
    actor, compiled = make_actor(policy), {factory.compiled for factory in factories if factory}
    if False in compiled:
        actor.warm_up()
    if True in compiled and isinstance(actor, TeamActor):
        load_team_kernels(actor)
    elif True in compiled:
        load_kernels(actor)
