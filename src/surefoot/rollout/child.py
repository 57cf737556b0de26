"""What runs inside a worker process."""

import os
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import IO, Any

import cloudpickle

from surefoot.rollout import pulse
from surefoot.rollout.pool import SECONDS_BETWEEN_BEATS, Sign
from surefoot.rollout.servant import Servant, as_reply
from surefoot.rollout.workers import Seeds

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
last_words = int(sys.argv.pop()) if sys.argv[1:] else 2
faulthandler.enable(last_words)
if hasattr(signal, "SIGUSR1"):
    faulthandler.register(signal.SIGUSR1, last_words)
requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:], sources, seeds = pickle.load(requests)
from surefoot.rollout.child import serve
serve(sources, seeds, requests, replies)
gc.freeze()  # Otherwise the exit spends 0.3 s on collecting the imported modules.
"""


def encoded(message: Any) -> bytes:
    """One message. A user's network may be of a class that the other side cannot import."""
    return bytes(cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def serve(sources: bytes, seeds: Seeds, requests: IO[bytes], replies: IO[bytes]) -> None:
    """Answer requests until the trainer hangs up."""
    turn = threading.Lock()

    def say(message: Any) -> None:
        with turn:
            replies.write(encoded(message))
            replies.flush()

    threading.Thread(target=_heartbeat, args=(say,), daemon=True).start()
    with suppress(BrokenPipeError), closing(Servant(sources, seeds)) as servant:
        try:
            ready = False
            while requests.peek(1):  # type: ignore[attr-defined]
                request = pickle.load(requests)
                if not ready:
                    say(servant.prepare(request))
                    ready = True
                say(servant.answer(request))
        except Exception as error:  # The request has a network that cannot be rebuilt here.
            say(as_reply(error))


def _heartbeat(say: Callable[[Any], None]) -> None:
    """Report progress, and end the process if the trainer has died."""
    trainer, reported = os.getppid(), pulse.steps
    with suppress(OSError):
        while os.getppid() == trainer:
            time.sleep(SECONDS_BETWEEN_BEATS)
            if pulse.steps != reported:
                reported = pulse.steps
                say(Sign.BEAT)
    os._exit(1)
