"""What runs inside a worker process, and what it is given at its start."""

import dataclasses
import logging
import pickle
import warnings
from contextlib import closing, suppress
from typing import IO, Any

import cloudpickle
import gymnasium as gym

from surefoot.core.errors import SurefootError
from surefoot.rollout.faults import failure
from surefoot.rollout.source import Source
from surefoot.rollout.workers import LocalWorker, Seeds

# A worker is a fresh interpreter. It neither forks nor imports the user's main module, so it
# starts alike on every system, from a script without a `__main__` guard and from a notebook.
# Its pipes move off standard input and output first, so nothing that an environment prints or
# reads can reach them. Ctrl-C is left to the trainer.
BOOTSTRAP = """
import gc, os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:], sources, seeds = pickle.load(requests)
from surefoot.rollout.child import serve
serve(sources, seeds, requests, replies)
gc.freeze()  # Otherwise the exit spends 0.3 s on collecting the imported modules.
"""


def pack_sources(source: Source, eval_source: Source | None) -> bytes:
    """The sources and the registered ids, with lambdas and `__main__` classes copied by value."""
    registered = []
    for spec in list(gym.registry.values()):
        with suppress(Exception):  # An id that cannot travel matters only if it is used.
            if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                creator: Any = gym.envs.registration.load_env_creator(spec.entry_point)
                spec = dataclasses.replace(spec, entry_point=creator)
            registered.append(cloudpickle.dumps(spec))
    return bytes(cloudpickle.dumps((registered, source, eval_source)))


def send(pipe: IO[bytes], message: Any) -> None:
    """Write one message. A user's network may be of a class that the other side cannot import."""
    pipe.write(cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def serve(sources: bytes, seeds: Seeds, requests: IO[bytes], replies: IO[bytes]) -> None:
    """Answer (method, arguments) requests until the trainer hangs up or one fails."""
    logging.getLogger("surefoot").disabled = True
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    with suppress(BrokenPipeError), replies:
        try:
            with closing(_unpack(sources, seeds)) as worker:
                while requests.peek(1):  # type: ignore[attr-defined]
                    method, arguments = pickle.load(requests)
                    send(replies, getattr(worker, method)(*arguments))
        except SurefootError as error:
            send(replies, error)
        except Exception as error:
            send(replies, failure("A worker failed (workers=1 runs without any)", error))


def _unpack(sources: bytes, seeds: Seeds) -> LocalWorker:
    registered, source, eval_source = pickle.loads(sources)
    for packed in registered:
        with suppress(Exception):
            spec = pickle.loads(packed)
            gym.registry[spec.id] = spec
    return LocalWorker(source, seeds, eval_source)
