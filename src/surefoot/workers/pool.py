"""Workers outside this process: sharing out the work, noticing failures, and replacing them."""

import math
import queue
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from surefoot.core.errors import EnvError
from surefoot.envs.calls import EnvCall, first_failure
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.rollout import heartbeat
from surefoot.rollout.audit import AuditError
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.collector import Episodes, Seeds, Steps
from surefoot.rollout.evaluation import Episode
from surefoot.rollout.replay import EnvSnapshot, EnvSnapshots
from surefoot.workers.evaluation_env import Carryover, Share
from surefoot.workers.local import LocalWorker
from surefoot.workers.server import WorkerCall, WorkerStatus

SECONDS_TO_START = 120.0
LEAST_SECONDS_TO_CLOSE = 5.0

# Of an evaluation. Each share carries the policy, which takes longer than a short episode.
SHARES_PER_WORKER = 8


class WorkerHandle(Protocol):
    """A process or a Ray actor. It puts (itself, reply) on the queue that it was launched with."""

    replies_sent: int  # so far, heartbeats too

    def send(self, request: WorkerCall) -> None:
        """Ask for work, without waiting."""

    def kill_and_explain(self, *, hung: bool) -> str:
        """Make sure that it is gone, and say what is known of its last moment."""

    def request_stop(self) -> None:
        """Ask it to give up any work after the present step, and to close its environments."""

    def has_ended(self, within: float) -> bool:
        """Wait a while for it, after `request_stop`."""

    def kill(self) -> None:
        """Make sure that it is gone."""


Replies = queue.SimpleQueue[tuple[WorkerHandle, Any]]
Launch = Callable[[Seeds, Replies], WorkerHandle]


class RestartPolicy(NamedTuple):
    """The settings `step_timeout`, `worker_restarts` and `replay`."""

    timeout: float | None
    restarts: int
    replay: bool


@dataclass(eq=False)
class _Worker:
    """Some consecutive environments, and the handle of whichever process has them now."""

    seeds: Seeds
    handle: WorkerHandle
    snapshots: EnvSnapshots
    ready: bool = False
    is_replacement: bool = False  # and has yet to be sent the snapshots
    call: WorkerCall | None = None  # that it is working on
    call_failed: bool = False
    silence: float = 0.0
    env_calls: tuple[EnvCall, ...] = ()  # that its environments had had at the snapshots

    def restoring(self, policy: PolicyState) -> WorkerCall:
        """The call that takes new environments to where these are."""
        return WorkerCall(LocalWorker.restore, policy, (policy, self.snapshots, self.env_calls))


class WorkerPool:
    """`LocalWorker`s in other processes. A ready evaluation environment stays in `evaluator`."""

    def __init__(
        self,
        count: int,
        seeds: Seeds,
        launch: Launch,
        restart_policy: RestartPolicy,
        evaluator: LocalWorker | None,
    ) -> None:
        self.size, self._evaluator = count, evaluator
        self._replies: Replies = queue.SimpleQueue()
        self._launch, self._restart_policy, self._restarts = launch, restart_policy, 0
        self._workers: list[_Worker] = []
        self._carryover: Carryover | None = None
        try:
            for share in np.array_split(list(seeds), count):
                own = {i: seeds[i] for i in share.tolist()}
                starts = {i: EnvSnapshot(dict(np.random.PCG64(own[i]).state)) for i in own}
                self._workers.append(_Worker(own, launch(own, self._replies), starts))
        except BaseException:
            self.close()
            raise

    def collect(self, behaviour: Behaviour, until: Steps) -> RolloutBuffer:
        calls = {}
        for worker in self._workers:
            if own := {i: until.by_env[i] for i in worker.seeds if i in until.by_env}:
                arguments = behaviour, until._replace(by_env=own)
                calls[worker] = WorkerCall(LocalWorker.collect, behaviour.policy, arguments)
        return RolloutBuffer.concatenate(self._ask(calls))

    def run_episodes(self, policy: PolicyState | Behaviour, until: Episodes) -> list[Episode]:
        if self._evaluator:
            return self._evaluator.run_episodes(policy, until)
        state = policy.policy if isinstance(policy, Behaviour) else policy
        if self._carryover is None:
            call = WorkerCall(LocalWorker.find_carryover, state, (policy, until))
            (self._carryover,) = self._ask({self._workers[0]: call})
        carryover, seeds = self._carryover, until.seeds
        assert carryover is not None
        size = (
            len(seeds)
            if carryover.needs_one_worker
            else math.ceil(len(seeds) / (SHARES_PER_WORKER * self.size))
        )

        # Episodes differ in length, so each share goes to whichever worker is free next.
        waiting = deque(slice(first, first + size) for first in range(0, len(seeds), size))
        free = self._workers[::-1]
        latest: dict[_Worker, slice] = {}
        played: dict[int, list[Episode]] = {}
        while waiting or len(free) < len(self._workers):
            while waiting and free:
                worker = free.pop()
                share = Share(until, waiting.popleft(), worker not in latest, carryover)
                latest[worker] = share.episodes
                self._send(worker, WorkerCall(LocalWorker.play, state, (policy, share.trimmed())))
            worker, episodes = self._receive()
            played[latest[worker].start] = episodes
            free.append(worker)
        return [episode for first in sorted(played) for episode in played[first]]

    def call(self, policy: PolicyState, call: EnvCall) -> list[Any]:
        if self._evaluator:
            self._evaluator.call(policy, call)
        request = WorkerCall(LocalWorker.call, policy, (policy, call))
        results = self._ask(dict.fromkeys(self._workers, request))
        for worker, own in zip(self._workers, results, strict=True):
            worker.env_calls += (call._replace(may_fail=first_failure(own) is not None),)
        return [result for own in results for result in own]

    def snapshots(self) -> EnvSnapshots:
        return {i: snapshot for worker in self._workers for i, snapshot in worker.snapshots.items()}

    def restore(
        self, policy: PolicyState, snapshots: EnvSnapshots, calls: Sequence[EnvCall]
    ) -> list[int]:
        if self._evaluator:
            self._evaluator.restore(policy, {}, calls)
        for worker in self._workers:
            worker.snapshots = {i: snapshots.get(i, old) for i, old in worker.snapshots.items()}
            worker.env_calls = tuple(calls)
        lost = self._ask({worker: worker.restoring(policy) for worker in self._workers})
        return [i for own in lost for i in own]

    def close(self) -> None:
        _close_workers(self._workers, self._restart_policy.timeout)

    def _ask(self, calls: Mapping[_Worker, WorkerCall]) -> list[Any]:
        """The results in the order of the calls, on which the workers work at once."""
        for worker, call in calls.items():
            self._send(worker, call)
        results = dict(self._receive() for _ in calls)
        return [results[worker] for worker in calls]

    def _send(self, worker: _Worker, call: WorkerCall) -> None:
        worker.call, worker.silence = call, 0.0
        if worker.is_replacement and call.method is not LocalWorker.restore:
            call = call._replace(restore=worker.restoring(call.policy))
        worker.handle.send(call)
        worker.is_replacement = False

    def _receive(self) -> tuple[_Worker, Any]:
        """The next result, however many replacements it takes."""
        while True:
            worker, reply = self._listen()
            if worker is None:
                continue
            worker.silence = 0.0
            if reply is WorkerStatus.GONE:
                cause = worker.handle.kill_and_explain(hung=False)
                self._replace(worker, EnvError(f"{_describe(worker)} {cause}"))
            elif isinstance(reply, WorkerStatus):
                worker.ready |= reply is WorkerStatus.READY
            elif isinstance(reply, Exception):
                self._replace(worker, reply, raised=True)
            else:
                worker.call, worker.call_failed = None, False
                result, snapshots = reply
                worker.snapshots = snapshots or worker.snapshots
                return worker, result

    def _listen(self) -> tuple[_Worker | None, Any]:
        """Wait briefly for a reply, and count the wait against each busy worker."""
        handle, reply, began = None, None, time.monotonic()
        with suppress(queue.Empty):  # On Windows, only a wait that times out sees Ctrl-C.
            handle, reply = self._replies.get(timeout=heartbeat.SECONDS)
        # A longer wait means that we were suspended, and most likely the workers too.
        waited, timeout = min(time.monotonic() - began, 1.0), self._restart_policy.timeout
        for worker in self._workers:
            if timeout and worker.call and worker.handle is not handle:
                worker.silence += waited
                limit = timeout if worker.ready else max(timeout, SECONDS_TO_START)
                if worker.silence > limit + 2 * heartbeat.SECONDS:
                    message = (
                        f"{_describe(worker)} took no step in {limit:g} s. If its environment is "
                        "only that slow, raise step_timeout. "
                    ) + worker.handle.kill_and_explain(hung=True)
                    self._replace(worker, EnvError(message.rstrip()))
        return next((worker for worker in self._workers if worker.handle is handle), None), reply

    def _replace(self, worker: _Worker, error: Exception, *, raised: bool = False) -> None:
        allowed = self._restart_policy.restarts
        if raised:
            _close_workers([worker], self._restart_policy.timeout)
        may_be_mended = isinstance(error, EnvError) and not isinstance(error, AuditError)
        if not (allowed and may_be_mended):
            raise error
        if self._restarts >= allowed:
            raise EnvError(f"{error}\nAll {allowed} worker_restarts are used up.")
        self._restarts += 1
        warnings.warn(f"Worker restart {self._restarts} of {allowed}. {error}", stacklevel=1)
        # What the environment raised, it would raise again. One lost process may be bad luck.
        method = worker.call.method if worker.call else None
        collecting = worker.ready and method is LocalWorker.collect
        if not self._restart_policy.replay or (collecting and (raised or worker.call_failed)):
            worker.snapshots = {i: old.with_new_episode() for i, old in worker.snapshots.items()}
        worker.handle = self._launch(worker.seeds, self._replies)
        worker.ready, worker.is_replacement = False, True
        worker.call_failed |= collecting
        if worker.call:
            self._send(worker, worker.call)


Workers = LocalWorker | WorkerPool  # A run calls the same methods of either.


def _close_workers(workers: Sequence[_Worker], timeout: float | None) -> None:
    """Give them `timeout` for a step under way, and as long again for each environment's close."""
    # One that has said nothing yet is still starting, and has no environment.
    closing = [worker for worker in workers if worker.handle.replies_sent]
    patience = max(timeout, LEAST_SECONDS_TO_CLOSE) if timeout else math.inf
    try:
        heard, deadlines = {}, {}
        for worker in closing:
            worker.handle.request_stop()
            heard[worker] = worker.handle.replies_sent
            deadlines[worker] = time.monotonic() + patience - worker.silence
        while closing:
            worker = closing.pop(0)
            if worker.handle.has_ended(within=heartbeat.SECONDS):
                continue
            if heard[worker] != worker.handle.replies_sent:
                heard[worker] = worker.handle.replies_sent
                deadlines[worker] = time.monotonic() + patience
            if time.monotonic() < deadlines[worker]:
                closing.append(worker)
            else:
                warnings.warn(
                    f"{_describe(worker)} was ended before it had closed its environments. If a "
                    f"step or close needs over {timeout:g} s, raise step_timeout.",
                    stacklevel=1,
                )
    finally:
        for worker in workers:
            worker.handle.kill()


def _describe(worker: _Worker) -> str:
    first, last = min(worker.seeds), max(worker.seeds)
    return f"The worker of environment{f's {first} to {last}' if last > first else f' {first}'}"
