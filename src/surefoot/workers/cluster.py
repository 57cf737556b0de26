"""Workers as Ray actors. Ray is imported only once it is asked for."""

import logging
import os
import pickle
import queue
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from surefoot.core.errors import EnvError, SettingError, require
from surefoot.envs.checks import sendable_error
from surefoot.rollout import heartbeat
from surefoot.rollout.collector import Seeds
from surefoot.workers import server
from surefoot.workers.pool import Replies

RESTARTS = 10
_SECONDS_TO_EXIT = 5


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, connected to a running cluster. A connection that exists is kept."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = require("ray", extra="ray", purpose="A Ray cluster")
    _refuse_ray_client(ray, address)
    if ray.is_initialized():
        yield ray
        return
    _check_reachable(address)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise _unreachable(address, error) from error
    try:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray has put in its own.
        yield ray
    finally:
        ray.shutdown()


def cores_of(ray: Any) -> int:
    """The cluster's CPUs."""
    return int(ray.cluster_resources().get("CPU", 0))


def _refuse_ray_client(ray: Any, address: str) -> None:
    """Ray Client lacks the concurrency group of a heartbeat and the generator of a comparison."""
    from ray.util.client import ray as client

    if address == "auto" and not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS", address)  # as Ray does
    is_client = client.is_connected()  # type: ignore[no-untyped-call]
    if is_client or str(address).startswith("ray://"):
        raise SettingError(
            "Ray Client (a ray:// address) is not supported. Run this on a node of the cluster, or "
            "send it there with ray job submit, and give the head's HOST:PORT, such as HOST:6379."
        )


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    if address == "auto":
        return
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", str(address))
    if not match:
        raise SettingError(f"ray must be a head's HOST:PORT, or auto, not {address!r}.")
    try:
        socket.create_connection((match[1], int(match[2])), timeout=10).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise _unreachable(address, error) from error


def _unreachable(address: str, error: Exception) -> SettingError:
    return SettingError(
        f"Cannot join a Ray cluster at {address} ({error}). Start one with ray start --head, and "
        "give the address that it prints."
    )


def _reply(handle: Callable[[server.WorkerCall], Any], request: bytes) -> bytes:
    try:
        return server.encode_message(handle(pickle.loads(request)))
    except Exception as error:
        return server.encode_message(sendable_error(error))
    except heartbeat.Closing:
        return server.encode_message(server.WorkerStatus.HEARTBEAT)


class _RayActor:
    """The actor. Messages are bytes, because Ray would hand arrays over read-only."""

    def __init__(self, factories: bytes, seeds: Seeds) -> None:
        self._server = server.WorkerServer(factories, seeds)

    def prepare(self, request: bytes) -> bytes:
        return _reply(self._server.prepare, request)

    def answer(self, request: bytes) -> bytes:
        return _reply(self._server.answer, request)

    def heartbeat(self) -> tuple[int, str]:
        """How far its environments have come, and where it is working."""
        stacks = (traceback.format_stack(frame) for frame in sys._current_frames().values())
        working = next((stack for stack in stacks if any("in answer" in s for s in stack)), [])
        return heartbeat.steps, "".join(working[-8:])

    def interrupt(self) -> None:
        """End any work after its present step."""
        heartbeat.is_closing = True

    def close(self) -> bytes:
        try:
            self._server.close()
        except Exception:  # Ray shows what an actor prints, as a process of ours would.
            traceback.print_exc()
        return server.encode_message(server.WorkerStatus.GONE)


class RayLauncher:
    """Starts actors, spread over the nodes.

    Each of the first `count` reserves a CPU. A replacement reserves none, since a cluster that
    has lost a node may have none left.
    """

    def __init__(self, ray: Any, factories: bytes, count: int) -> None:
        self._ray, self._factories, self._unreserved = ray, factories, count
        groups = {"max_concurrency": 1, "concurrency_groups": {"heartbeat": 1}}
        self._actor_class = ray.remote(scheduling_strategy="SPREAD", **groups)(_RayActor)

    def __call__(self, seeds: Seeds, replies: Replies) -> "RayHandle":
        cpus, self._unreserved = int(self._unreserved > 0), self._unreserved - 1
        try:
            actor = self._actor_class.options(num_cpus=cpus).remote(self._factories, seeds)
        except Exception as error:
            raise EnvError(f"Ray cannot start a worker ({error}). Check the cluster.") from error
        return RayHandle(self._ray, actor, replies)


class RayHandle:
    """A `WorkerHandle`. A thread waits for each answer, and asks for the heartbeat meanwhile."""

    def __init__(self, ray: Any, actor: Any, replies: Replies) -> None:
        self._ray, self._actor, self._replies = ray, actor, replies
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._steps, self._where, self._cause = 0, "", ""
        self.replies_sent = 0
        self._prepared = False
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def send(self, request: server.WorkerCall) -> None:
        message = server.encode_message(request)
        if not self._prepared:
            self._jobs.put(self._actor.prepare.remote(message))
            self._prepared = True
        self._jobs.put(self._actor.answer.remote(message))

    def kill_and_explain(self, *, hung: bool) -> str:
        self.kill()
        if hung:
            return f"It was here:\n{self._where}" if self._where else "It may lack a free CPU."
        return f"was lost on the Ray cluster. {self._cause}"

    def request_stop(self) -> None:
        with suppress(Exception):  # The cluster may be gone.
            self._actor.interrupt.options(concurrency_group="heartbeat").remote()
            self._jobs.put(self._actor.close.remote())
        self._jobs.put(None)

    def has_ended(self, within: float) -> bool:
        self._thread.join(within)
        return not self._thread.is_alive()

    def kill(self) -> None:
        self._jobs.put(None)
        with suppress(Exception):
            self._ray.kill(self._actor)
        self._thread.join(_SECONDS_TO_EXIT)

    def _pass_on(self, reply: Any) -> None:
        self._replies.put((self, reply))
        self.replies_sent += 1

    def _listen(self) -> None:
        try:
            while (job := self._jobs.get()) is not None:
                self._pass_on(pickle.loads(self._awaited(job)))
        except Exception as error:
            self._cause = " ".join(str(error).split())[-400:]
            self._pass_on(server.WorkerStatus.GONE)

    def _awaited(self, job: Any) -> bytes:
        probe = None
        while not self._ray.wait([job], timeout=2 * heartbeat.SECONDS)[0]:
            if probe is None:
                probe = self._actor.heartbeat.options(concurrency_group="heartbeat").remote()
            if self._ray.wait([probe], timeout=0.02)[0]:
                (steps, self._where), probe = self._ray.get(probe), None
                if steps != self._steps:
                    self._steps = steps
                    self._pass_on(server.WorkerStatus.HEARTBEAT)
        return bytes(self._ray.get(job))
