"""The calls that a worker takes, and its side of them: in a process of ours or in a Ray actor."""

import dataclasses
import logging
import pickle
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym

from surefoot.core.errors import EnvError
from surefoot.envs.calls import CallFailure, EnvCall
from surefoot.envs.checks import sendable_error
from surefoot.envs.factory import EnvFactory
from surefoot.envs.user_code import folders_on_this_node
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.evaluation import Episode, EpisodeSettings
from surefoot.rollout.replay import EnvSnapshots
from surefoot.workers.evaluator import Carryover, Share
from surefoot.workers.local import LocalWorker, Seeds, warm_up


class Collect(NamedTuple):
    """A call for a rollout. The answer has the snapshots after it too."""

    behaviour: Behaviour
    steps: Mapping[int, int]
    episodes: int | None

    @property
    def policy(self) -> PolicyState:
        return self.behaviour.policy

    def run(self, worker: LocalWorker) -> tuple[RolloutBuffer, EnvSnapshots]:
        return worker.collect(self.behaviour, self.steps, self.episodes), worker.snapshots()


class FindCarryover(NamedTuple):
    """A call to find out how evaluation episodes may be shared out."""

    policy: PolicyState
    seeds: Sequence[int]
    settings: EpisodeSettings

    def run(self, worker: LocalWorker) -> Carryover:
        return worker.find_carryover(self.policy, self.seeds, self.settings)


class Evaluate(NamedTuple):
    """A call for some evaluation episodes."""

    policy: PolicyState
    share: Share
    settings: EpisodeSettings

    def run(self, worker: LocalWorker) -> list[Episode]:
        return worker.play(self.policy, self.share, self.settings)


class Restore(NamedTuple):
    """A call to go back to snapshots."""

    policy: PolicyState
    snapshots: EnvSnapshots
    calls: Sequence[EnvCall]

    def run(self, worker: LocalWorker) -> list[int]:
        return worker.restore(self.policy, self.snapshots, self.calls)


class CallEnvs(NamedTuple):
    """A call of the environments' own method. The answer has the snapshots after it too."""

    policy: PolicyState
    call: EnvCall

    def run(self, worker: LocalWorker) -> tuple[list[Any], EnvSnapshots]:
        results = worker.call(self.policy, self.call)
        try:
            encode_message(results)
        except Exception as error:
            problem = f"The result of {self.call.name} cannot leave its worker ({error})."
            results = [CallFailure(EnvError(f"{problem} Return plain data."))]
        return results, worker.snapshots()


WorkerCall = Collect | FindCarryover | Evaluate | Restore | CallEnvs


class Request(NamedTuple):
    """A call as it is sent. A worker that replaces another first restores its environments."""

    call: WorkerCall
    restore: Restore | None


class WorkerStatus(Enum):
    """What a worker may send besides a result or an exception."""

    READY = auto()  # It has started, and from now on only an environment can hold it up.
    HEARTBEAT = auto()  # Its environments have moved on since the last one.
    GONE = auto()


def encode_message(message: Any) -> bytes:
    """A user's network may be of a class that the other side cannot import."""
    return bytes(cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def pack_factories(factory: EnvFactory, eval_factory: EnvFactory | None) -> bytes:
    """The factories and the registered ids, with lambdas and `__main__` classes copied by value."""
    registered = []
    for spec in list(gym.registry.values()):
        with suppress(Exception):  # An id that cannot travel matters only if it is used.
            if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                creator: Any = gym.envs.registration.load_env_creator(spec.entry_point)
                spec = dataclasses.replace(spec, entry_point=creator)
            registered.append(cloudpickle.dumps(spec))
    codes = [one.code for one in (factory, eval_factory) if one]
    folders = [folder for code in codes for folder in code.folders]
    sources = {path: text for code in codes for path, text in code.with_imports().items()}
    factories = cloudpickle.dumps((factory, eval_factory))
    return pickle.dumps((folders, sources, registered, factories))


class WorkerServer:
    """Makes its environments at once. If that fails, the error is its answer to everything."""

    def __init__(self, factories: bytes, seeds: Seeds) -> None:
        logging.getLogger("surefoot").disabled = True
        warnings.filterwarnings("ignore", message=".*Overriding environment")
        self._worker: LocalWorker | None = None
        self._stack = ExitStack()
        try:
            self._factories = factory, eval_factory = _unpack(factories, self._stack)
            self._worker = LocalWorker(factory, seeds, eval_factory)
        except Exception as error:
            self._error = sendable_error(error)

    def prepare(self, request: Request) -> WorkerStatus:
        """Do the last slow part of starting, before the first request is answered."""
        with suppress(Exception):  # `answer` will meet the same fault, and report it.
            warm_up(request.call.policy, *self._factories)
        return WorkerStatus.READY

    def answer(self, request: Request) -> Any:
        """The result, or an error that can be sent."""
        if self._worker is None:
            return self._error
        try:
            if request.restore:
                request.restore.run(self._worker)
            return request.call.run(self._worker)
        except Exception as error:
            return sendable_error(error)

    def close(self) -> None:
        with self._stack:
            if self._worker:
                self._worker.close()


def _unpack(packed: bytes, stack: ExitStack) -> tuple[EnvFactory, EnvFactory | None]:
    folders, sources, registered, factories = pickle.loads(packed)
    others = [entry for entry in sys.path if entry not in folders]
    if (own := folders_on_this_node(folders, sources, stack)) != folders:
        sys.path[:] = others + own
    factory, eval_factory = pickle.loads(factories)
    for one in filter(None, (factory, eval_factory)):
        one.code.run_files()  # before an id's class is looked for in them
    for packed_spec in registered:
        with suppress(Exception):
            spec = pickle.loads(packed_spec)
            gym.registry[spec.id] = spec
    return factory, eval_factory
