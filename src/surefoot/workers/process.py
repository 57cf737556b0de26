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
from collections.abc import Callable
from contextlib import closing, suppress
from typing import IO, Any

from surefoot.core.machine import ONE_THREAD
from surefoot.envs.checks import sendable_error
from surefoot.rollout import heartbeat
from surefoot.rollout.collector import Seeds
from surefoot.workers.pool import Replies
from surefoot.workers.server import WorkerCall, WorkerServer, WorkerStatus, encode_message

# A worker is a fresh interpreter. It neither forks nor imports the user's main module, so it
# starts alike on every system, from a script without a `__main__` guard and from a notebook.
# Its pipes move off standard input and output first, so nothing that an environment prints or
# reads can reach them. Ctrl-C is left to the trainer.
BOOTSTRAP = """
import faulthandler, gc, os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
if sys.platform == "linux":  # PR_SET_PDEATHSIG ends even a worker that hangs in C code.
    import ctypes
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)
crash_log = int(sys.argv.pop()) if sys.argv[1:] else 2
faulthandler.enable(crash_log)
if hasattr(signal, "SIGUSR1"):
    faulthandler.register(signal.SIGUSR1, crash_log)
requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:], factories, seeds = pickle.load(requests)
from surefoot.workers.process import serve
serve(factories, seeds, requests, replies)
gc.freeze()  # Otherwise the exit spends 0.3 s on collecting the imported modules.
"""


def serve(factories: bytes, seeds: Seeds, requests: IO[bytes], replies: IO[bytes]) -> None:
    """Answer requests until the trainer closes the pipe."""
    lock = threading.Lock()

    def send(message: Any) -> None:
        with lock:
            replies.write(encode_message(message))
            replies.flush()

    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_heartbeat, args=(send,), daemon=True).start()
    threading.Thread(target=_read_requests, args=(requests, inbox), daemon=True).start()
    with (
        suppress(BrokenPipeError, heartbeat.Closing),
        closing(WorkerServer(factories, seeds)) as server,
    ):
        try:
            ready = False
            while message := inbox.get():
                request = pickle.loads(message)
                if not ready:
                    send(server.prepare(request))
                    ready = True
                send(server.answer(request))
        except Exception as error:  # The request has a network that cannot be rebuilt here.
            send(sendable_error(error))


def _read_requests(requests: IO[bytes], inbox: queue.SimpleQueue[bytes]) -> None:
    """This has a thread, so that a busy worker too sees that the trainer has closed the pipe."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(requests))
    heartbeat.is_closing = True
    inbox.put(b"")


def _heartbeat(send: Callable[[Any], None]) -> None:
    """Report progress, and end the process if the trainer has died."""
    trainer, reported = os.getppid(), heartbeat.steps
    with suppress(OSError):
        while os.getppid() == trainer:
            time.sleep(heartbeat.SECONDS)
            if heartbeat.steps != reported:
                reported = heartbeat.steps
                send(WorkerStatus.HEARTBEAT)
    os._exit(1)


_SECONDS_TO_EXIT = 5  # once its pipe has closed
_POSIX = os.name == "posix"


class ProcessHandle:
    """A `WorkerHandle`.

    Threads serve both pipes: Windows cannot select them, and a hung worker reads nothing.
    """

    def __init__(self, factories: bytes, seeds: Seeds, replies: Replies) -> None:
        self._crash_log = tempfile.TemporaryFile()  # noqa: SIM115 (`kill` closes it)
        descriptors = [self._crash_log.fileno()] if _POSIX else []
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", BOOTSTRAP, *map(str, descriptors)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=ONE_THREAD | dict(os.environ),
            pass_fds=descriptors,
        )
        self.replies_sent = 0
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outbox.put(encode_message((sys.path, factories, seeds)))
        threading.Thread(target=self._write_requests, daemon=True).start()
        threading.Thread(target=self._listen, args=(replies,), daemon=True).start()

    def send(self, request: WorkerCall) -> None:
        self._outbox.put(pickle.dumps(encode_message(request)))  # It is decoded on another thread.

    def kill_and_explain(self, *, hung: bool) -> str:
        if hung and _POSIX:
            self._process.send_signal(signal.SIGUSR1)  # which makes it write its traceback
            time.sleep(0.25)
        if not hung:
            self.has_ended(within=_SECONDS_TO_EXIT)
        self._crash_log.seek(0)
        where = self._crash_log.read(20_000).decode(errors="replace").strip()
        self.kill()
        code = self._process.returncode
        if hung:
            return where and f"It was here:\n{where}"
        return (
            f"ended with exit code {code}. An environment may have crashed or run out of memory. "
            f"Use workers=1 to debug it, or worker_restarts to go on.\n{where}"
        ).rstrip()

    def request_stop(self) -> None:
        self._outbox.put(b"")

    def has_ended(self, within: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(within)
        return self._process.returncode is not None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.request_stop()  # which ends the thread that writes to it
        self._crash_log.close()

    def _write_requests(self) -> None:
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
                self.replies_sent += 1
        replies.put((self, WorkerStatus.GONE))
