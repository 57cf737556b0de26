"""A worker process on this machine: one message each way per rollout."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

from surefoot.rollout.child import BOOTSTRAP, encoded
from surefoot.rollout.pool import Replies, Request, Sign
from surefoot.rollout.workers import Seeds

# One worker runs on each core, so a library's own threads would only fight with them.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
_SECONDS_TO_CLOSE = 5
_POSIX = os.name == "posix"


def usable_cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Process:
    """`Member` documents the methods.

    Threads serve both pipes: Windows cannot select them, and a hung worker reads nothing.
    """

    def __init__(self, sources: bytes, seeds: Seeds, replies: Replies) -> None:
        self._last_words = tempfile.TemporaryFile()  # noqa: SIM115 (`wait` closes it)
        descriptors = [self._last_words.fileno()] if _POSIX else []
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", BOOTSTRAP, *map(str, descriptors)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=ONE_THREAD | dict(os.environ),
            pass_fds=descriptors,
        )
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outbox.put(encoded((sys.path, sources, seeds)))
        threading.Thread(target=self._speak, daemon=True).start()
        threading.Thread(target=self._listen, args=(replies,), daemon=True).start()

    def send(self, request: Request) -> None:
        self._outbox.put(encoded(request))

    def end(self, *, hung: bool) -> str:
        if hung and _POSIX:
            self._process.send_signal(signal.SIGUSR1)  # which makes it write its traceback
            time.sleep(0.25)
        self.hang_up(busy=hung)
        code = self._exit_code()
        self._last_words.seek(0)
        where = self._last_words.read(20_000).decode(errors="replace").strip()
        self._last_words.close()
        if hung:
            return where and f"It was here:\n{where}"
        return (
            f"ended with exit code {code}. An environment may have crashed or run out of memory. "
            f"Use workers=1 to debug it, or worker_restarts to go on.\n{where}"
        ).rstrip()

    def hang_up(self, *, busy: bool) -> None:
        if busy:
            self._process.kill()
        self._outbox.put(b"")

    def wait(self) -> None:
        self._exit_code()
        self._last_words.close()

    def _exit_code(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_SECONDS_TO_CLOSE)
        self._process.kill()
        return self._process.wait()

    def _speak(self) -> None:
        pipe: Any = self._process.stdin
        with suppress(OSError), pipe:  # The listener reports a worker that has gone.
            while message := self._outbox.get():
                pipe.write(message)
                pipe.flush()

    def _listen(self, replies: Replies) -> None:
        pipe: Any = self._process.stdout
        with suppress(Exception), pipe:
            while True:
                replies.put((self, pickle.load(pipe)))
        replies.put((self, Sign.GONE))
