"""Each environment in a process of its own, where a `DummyVecEnv` holds it."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from surefoot.core.errors import EnvError
from surefoot.sb3.common.vec_env.base_vec_env import Indices, StepResult, VecEnv
from surefoot.sb3.common.vec_env.dummy_vec_env import DummyVecEnv, warn_of_hidden_attribute

__all__ = ["SubprocVecEnv"]


class SubprocVecEnv(VecEnv):
    """As with SB3's, a script must make it under `if __name__ == "__main__":`."""

    def __init__(
        self, env_fns: Sequence[Callable[[], gym.Env[Any, Any]]], start_method: str | None = None
    ) -> None:
        if not env_fns:
            raise EnvError("Give one or more functions, each of which makes a new environment.")
        context: Any = multiprocessing.get_context(start_method or "spawn")
        self.processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._asked: list[int] = []  # the processes whose replies have not been read
        try:
            for index, make in enumerate(env_fns):
                ours, theirs = context.Pipe()
                arguments = theirs, cloudpickle.dumps(make)
                process = context.Process(target=_serve, args=arguments, daemon=True)
                with theirs:
                    process.start()
                self.processes.append(process)
                self._pipes.append(ours)
                self._asked.append(index)
            seen, done, self.render_mode, self.metadata = self._replies()[0]
        except BaseException:
            self.close()
            raise
        super().__init__(len(env_fns), seen, done)

    def reset(self) -> Any:
        self._send({i: (_reset, start, {}) for i, start in enumerate(self._take_starts())})
        observations, self.reset_infos = map(list, zip(*self._replies(), strict=True))
        return _joined(observations)

    def step_async(self, actions: Any) -> None:
        self._actions = actions
        self._send({i: (_step, (actions[i],), {}) for i in range(self.num_envs)})

    def step_wait(self) -> StepResult:
        observations, rewards, dones, infos, reset_infos = zip(*self._replies(), strict=True)
        self.reset_infos = list(reset_infos)
        return _joined(observations), _joined(rewards), _joined(dones), list(infos)

    def close(self) -> None:
        """Wait for each environment's `close`, however long it takes. Ctrl-C ends the wait."""
        try:
            with suppress(EnvError):
                self._replies()  # A process cannot go on until its reply is read.
            for pipe in self._pipes:
                with suppress(OSError):
                    pipe.send(None)
            for process in self.processes:
                process.join()
        finally:
            self._asked.clear()
            for pipe, process in zip(self._pipes, self.processes, strict=True):
                pipe.close()
                process.kill()

    def get_images(self) -> list[Any]:
        return self._ask(None, DummyVecEnv.get_images)

    def has_attr(self, attr_name: str) -> bool:
        self._send(dict.fromkeys(range(self.num_envs), (DummyVecEnv.has_attr, (attr_name,), {})))
        return all(self._replies())

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return self._ask(indices, DummyVecEnv.get_attr, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        if any(self._ask(indices, DummyVecEnv._set_outermost, attr_name, value)):
            warn_of_hidden_attribute(attr_name)

    def env_method(
        self, method_name: str, *arguments: Any, indices: Indices = None, **keywords: Any
    ) -> list[Any]:
        return self._ask(indices, DummyVecEnv.env_method, method_name, *arguments, **keywords)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        return self._ask(indices, DummyVecEnv.env_is_wrapped, wrapper_class)

    def _ask(self, indices: Indices, method: Any, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of `DummyVecEnv` that gives a list."""
        self._send(dict.fromkeys(self._get_indices(indices), (method, arguments, keywords)))
        return [reply[0] for reply in self._replies()]

    def _send(self, requests: dict[int, Any]) -> None:
        self._replies()  # those that an interrupted call left
        for index, request in requests.items():
            if self._pipes[index].closed:
                raise EnvError("This SubprocVecEnv is closed. Make a new one.")
            with suppress(OSError):  # Reading the reply reports a process that has gone.
                self._pipes[index].send(request)
            self._asked.append(index)

    def _replies(self) -> list[Any]:
        replies, failures = [], []
        while self._asked:
            index = self._asked[0]
            try:
                reply, failure = self._pipes[index].recv()
            except (EOFError, OSError):
                reply, failure = None, _GONE
            self._asked.pop(0)
            replies.append(reply)
            if failure:
                failures.append(f"Environment {index} {failure}")
        if failures:
            raise EnvError(failures[0])
        return replies


_GONE = (
    "has lost its process. A script must make a SubprocVecEnv under "
    'if __name__ == "__main__". If it does, use DummyVecEnv to see the cause.'
)


def _serve(pipe: Connection, make: bytes) -> None:
    """Answer each request with a result, or with what failed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is left to the script.
    try:
        env = DummyVecEnv([cloudpickle.loads(make)])
        spaces = env.observation_space, env.action_space
        pipe.send(((*spaces, env.render_mode, env.metadata), None))
    except Exception:
        with suppress(OSError):
            pipe.send((None, f"could not be made:\n{traceback.format_exc()}"))
        return
    with closing(env), suppress(EOFError, OSError):
        while request := pipe.recv():
            function, arguments, keywords = request
            try:
                pipe.send((function(env, *arguments, **keywords), None))
            except Exception:
                pipe.send((None, f"failed:\n{traceback.format_exc()}"))


def _reset(env: DummyVecEnv, seed: int | None, options: Any) -> Any:
    if seed is not None:
        env.seed(seed)
    env.set_options([options])
    return env.reset(), env.reset_infos[0]


def _step(env: DummyVecEnv, action: Any) -> Any:
    observations, rewards, dones, infos = env.step([action])
    return observations, rewards, dones, infos[0], env.reset_infos[0]


def _joined(batches: Sequence[Any]) -> Any:
    if not isinstance(batches[0], dict):
        return np.concatenate(batches)
    return {key: _joined([batch[key] for batch in batches]) for key in batches[0]}
