"""A call of an environment's method, as data that can be sent to a worker and stored."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from surefoot.core.errors import EnvError, SettingError, SurefootError, suggestion
from surefoot.core.plain_data import PLAIN_DATA, NotPlainData, from_json, to_json
from surefoot.envs.checks import FAILURES, env_failure

_RESERVED = ("step", "reset", "close", "start", "advance")


class EnvCall(NamedTuple):
    """A checkpoint has it as a list. The arguments are JSON, so each environment gets a copy."""

    name: str
    arguments: str
    evaluation: bool  # whether evaluation environments get it too
    may_fail: bool = False  # when it is repeated, as one does that failed the first time

    def invoke(self, method: Callable[..., Any]) -> Any:
        """Call this function with the arguments."""
        positional, keywords = from_json(self.arguments)
        return method(*positional, **keywords)


class CallFailure(NamedTuple):
    """A result that stands for an error. It is not raised in a worker, which would be replaced."""

    error: SurefootError


def make_call(
    name: object, positional: Sequence[Any], keywords: Mapping[str, Any], evaluation: bool
) -> EnvCall:
    """A hook's call, checked."""
    if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_"):
        raise SettingError(
            f'call takes the name of a public method first, as in event.call("set_level", 3), not '
            f"{reprlib.repr(name)}."
        )
    if name in _RESERVED:
        raise SettingError(
            f"Calling {name} would break the episodes that are under way. Call a method of your "
            "own, and let the next episode use what it sets."
        )
    try:
        return EnvCall(name, to_json([list(positional), dict(keywords)]), evaluation)
    except NotPlainData as kind:
        raise SettingError(
            f"A call is stored with the run, so it cannot take a {kind}. Give {PLAIN_DATA}."
        ) from None


def may_change_task(calls: Sequence[EnvCall], index: int) -> bool:
    """Whether one of a run's calls may have. Nothing shows that, so most are taken to.

    A method named get_… is taken to only read. One named set_… is taken to change nothing if it
    repeats its last call, and only such methods have been called since.
    """
    call = calls[index]
    if not call.name.startswith("set_"):
        return not call.name.startswith("get_")
    for earlier in (calls[i] for i in reversed(range(index))):
        if earlier.name == call.name:
            return earlier.arguments != call.arguments or not any(from_json(call.arguments))
        if not earlier.name.startswith(("get_", "set_")):
            break
    return True


def call_env(env: Any, call: EnvCall) -> Any:
    """The result of the outermost wrapper's method of that name, or a `CallFailure`."""
    inner = getattr(env, "unwrapped", env)
    try:
        method = (
            env.get_wrapper_attr(call.name) if isinstance(env, Env) else getattr(env, call.name)
        )
    except AttributeError:
        method = None
    if not callable(method):
        names = (name for name in dir(type(inner)) if callable(getattr(type(inner), name, None)))
        hint = suggestion(call.name, (name for name in names if not name.startswith("_")))
        return CallFailure(EnvError(f"{type(inner).__name__} has no method {call.name!r}. {hint}"))
    try:
        return call.invoke(method)
    except FAILURES as error:
        return CallFailure(env_failure(f"The environment failed in {call.name}", error))


def call_vector_env(vector: Any, call: EnvCall) -> list[Any]:
    """The same for each of its environments, or for itself if it is not made of single ones."""
    inner = getattr(vector, "unwrapped", vector)
    if isinstance(inner, SyncVectorEnv):
        return [call_env(env, call) for env in inner.envs]
    if not isinstance(inner, AsyncVectorEnv):
        return [call_env(vector if hasattr(vector, call.name) else inner, call)]
    try:
        return list(call.invoke(partial(inner.call, call.name)))
    except FAILURES as error:
        return [CallFailure(env_failure(f"The environment failed in {call.name}", error))]


def repeat_call(call_all: Callable[[EnvCall], list[Any]], call: EnvCall) -> None:
    """Make an earlier call again, in environments that are new."""
    failure = first_failure(call_all(call))
    if failure and not call.may_fail:
        raise EnvError(
            f"A hook has called {call.name} in this run, and that cannot be repeated, so the task "
            "would change. Restore the method, or resume with --drop-hooks (drop_hooks=True in "
            f"Python). {failure}"
        )


def first_failure(results: Sequence[Any]) -> SurefootError | None:
    """The error of the first environment whose call failed."""
    return next((result.error for result in results if isinstance(result, CallFailure)), None)
