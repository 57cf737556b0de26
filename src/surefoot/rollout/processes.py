"""Worker processes that own their environments: one message each way per rollout."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from surefoot.core.errors import EnvError
from surefoot.core.rollout import Episode, Rollout, concatenate
from surefoot.policy.contents import Contents
from surefoot.rollout.child import BOOTSTRAP, send
from surefoot.rollout.workers import Seeds

# One worker runs on each core, so a library's own threads would only fight with them.
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
_SECONDS_TO_CLOSE = 5
_GONE = object()


def usable_cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Child:
    """One process, and a thread that moves its replies to a queue (Windows cannot select pipes)."""

    def __init__(self, slots: list[int], replies: queue.SimpleQueue[tuple["_Child", Any]]) -> None:
        self.slots, self.busy = slots, False
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_ONE_THREAD | dict(os.environ),
        )
        threading.Thread(target=self._listen, args=(replies,), daemon=True).start()

    def _listen(self, replies: queue.SimpleQueue[tuple["_Child", Any]]) -> None:
        assert self.process.stdout is not None
        with suppress(Exception), self.process.stdout as pipe:
            while True:
                replies.put((self, pickle.load(pipe)))
        replies.put((self, _GONE))

    def send(self, message: Any) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):  # The listener reports a worker that has gone.
            send(self.process.stdin, message)

    def request(self, method: str, *arguments: Any) -> None:
        self.busy = True
        self.send((method, arguments))

    def hang_up(self) -> None:
        """Let an idle worker close its environments. A busy one might never finish."""
        if self.busy:
            self.process.kill()
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.close()

    def wait(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(_SECONDS_TO_CLOSE)
        self.process.kill()
        return self.process.wait()


class ProcessWorkers:
    """Each process owns a run of consecutive slots. `Workers` documents the methods."""

    def __init__(self, count: int, sources: bytes, seeds: Seeds) -> None:
        self._replies: queue.SimpleQueue[tuple[_Child, Any]] = queue.SimpleQueue()
        shares = np.array_split(list(seeds), count)
        self._children = [_Child(share.tolist(), self._replies) for share in shares]
        for child in self._children:
            child.send((sys.path, sources, {slot: seeds[slot] for slot in child.slots}))

    def collect(self, policy: Contents, steps: Mapping[int, int], episodes: int | None) -> Rollout:
        asked = []
        for child in self._children:
            if own := {slot: steps[slot] for slot in child.slots if slot in steps}:
                child.request("collect", policy, own, episodes)
                asked.append(child)
        parts = dict(self._receive() for _ in asked)
        return concatenate([parts[child] for child in asked])

    def play(self, policy: Contents, seeds: Sequence[int], max_steps: int | None) -> list[Episode]:
        # Episodes differ in length, so each goes to whichever worker is free next.
        waiting, free = deque(enumerate(seeds)), list(self._children)
        playing: dict[_Child, int] = {}
        episodes: dict[int, Episode] = {}
        while waiting or playing:
            while waiting and free:
                child = free.pop()
                playing[child], seed = waiting.popleft()
                child.request("play", policy, [seed], max_steps)
            child, (episode,) = self._receive()
            episodes[playing.pop(child)] = episode
            free.append(child)
        return [episodes[i] for i in range(len(seeds))]

    def close(self) -> None:
        for child in self._children:
            child.hang_up()
        for child in self._children:
            child.wait()

    def _receive(self) -> tuple[_Child, Any]:
        while True:
            with suppress(queue.Empty):  # On Windows, only a wait that times out sees Ctrl-C.
                child, reply = self._replies.get(timeout=0.25)
                break
        child.busy = False
        if reply is _GONE:
            raise EnvError(
                f"The worker of environments {child.slots} ended with exit code {child.wait()}. "
                "An environment may have crashed or run out of memory. Use workers=1 to debug it."
            )
        if isinstance(reply, Exception):
            raise reply
        return child, reply
