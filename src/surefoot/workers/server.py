"""The calls that a worker takes, and its side of them: in a process of ours or in a Ray actor."""

import dataclasses
import logging
import pickle
import sys
import warnings
from collections.abc import Callable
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
from surefoot.policy.state import PolicyState
from surefoot.rollout.collector import Seeds
from surefoot.rollout.replay import EnvSnapshots
from surefoot.workers.local import LocalWorker, warm_up


class WorkerCall(NamedTuple):
    """A call of one of `LocalWorker`'s methods. A worker that starts needs `policy` in any case."""

    method: Callable[..., Any]
    policy: PolicyState
    arguments: tuple[Any, ...]
    restore: "WorkerCall | None" = None  # which a worker that replaces another runs first

    def run(self, worker: LocalWorker) -> tuple[Any, EnvSnapshots | None]:
        """Its result, and the snapshots after it if it has moved the training environments on."""
        if self.restore:
            self.restore.run(worker)
        result = self.method(worker, *self.arguments)
        if self.method is LocalWorker.call:
            result = _sendable_results(result, self.arguments[1])
        has_moved = self.method in (LocalWorker.collect, LocalWorker.call)
        return result, worker.snapshots() if has_moved else None


def _sendable_results(results: list[Any], call: EnvCall) -> list[Any]:
    try:
        encode_message(results)
    except Exception as error:
        problem = f"The result of {call.name} cannot leave its worker ({error})."
        return [CallFailure(EnvError(f"{problem} Return plain data."))]
    return results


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

    def prepare(self, request: WorkerCall) -> WorkerStatus:
        """Do the last slow part of starting, before the first request is answered."""
        with suppress(Exception):  # `answer` will meet the same fault, and report it.
            warm_up(request.policy, *self._factories)
        return WorkerStatus.READY

    def answer(self, request: WorkerCall) -> Any:
        """The result, or an error that can be sent."""
        if self._worker is None:
            return self._error
        try:
            return request.run(self._worker)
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
