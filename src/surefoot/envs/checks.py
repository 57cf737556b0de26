"""Checking what an environment returns, and the errors for one that misbehaves."""

import copy
import re
import reprlib
import signal
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, EnvError, SurefootError
from surefoot.spaces.observations import ObservationLayout

# What to catch around an environment's code. Its `sys.exit(0)` must not pass for success.
FAILURES = (Exception, SystemExit)

Scenario = Mapping[str, Any]  # the `options` of one episode's `reset`

_NEW_API = (
    "Surefoot needs Gymnasium's API: subclass gymnasium.Env, return (observation, info) from "
    "reset(seed=..., options=...) and (observation, reward, terminated, truncated, info) from step."
)
_LIBRARIES = re.compile(r"(gymnasium|surefoot|importlib)(\.|$)")


def pass_on_signal(error: BaseException) -> None:
    """Raise `error` again if it is a signal handler's exit, which only passed through the code."""
    if isinstance(error, SystemExit):
        handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error


def env_failure(what: str, error: BaseException) -> SurefootError:
    """An error that carries the environment's traceback as text, so it can cross processes."""
    pass_on_signal(error)
    if isinstance(error, SurefootError):
        return error
    if isinstance(error, DataError):
        return EnvError(f"{what}: the {error}.")
    if re.search(r"expected 5, got 4|unexpected keyword argument '(seed|options)'", str(error)):
        return EnvError(f"{what} {type(error).__name__}: {error}. {_NEW_API}")
    return EnvError(f"{what}:\n{''.join(traceback.format_exception(error)).rstrip()}")


def step_failure(who: str, step: int, error: BaseException) -> SurefootError:
    """The error for whatever went wrong in a step, or with the data that it gave."""
    if isinstance(error, DataError):
        return invalid_data(who, step, str(error))
    return env_failure(f"{who} failed at step {step}", error)


def users_lines(error: BaseException) -> str:
    """The part of a traceback that is outside Gymnasium and Surefoot, on lines of its own."""
    pass_on_signal(error)
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _LIBRARIES.match(frame.f_globals.get("__name__", ""))
    ]
    return "\n".join(["", "".join(traceback.StackSummary.extract(iter(frames)).format())]).rstrip()


def sendable_error(error: BaseException) -> SurefootError:
    """The same as `env_failure`, for whatever a worker raised."""
    return env_failure("A worker failed (workers=1 runs without any)", error)


def old_api_error(what: str) -> EnvError:
    """The error for an environment that is written for the old Gym."""
    return EnvError(f"{what}. {_NEW_API}")


def invalid_data(who: str, step: int, what: str) -> EnvError:
    """The error for data that cannot be learnt from."""
    advice = "Fix the environment, or wrap it to mend this."
    return EnvError(f"{who}, step {step}: the {what}. {advice}")


def as_reward(reward: Any) -> float:
    """A number, or an array that holds just one."""
    return float(reward if isinstance(reward, float | int) else as_rewards(reward, 1)[0])


def as_rewards(rewards: Any, count: int) -> Array:
    """One number for each of `count` environments."""
    try:
        array = np.asarray(rewards, np.float64)
    except (TypeError, ValueError):
        raise DataError(f"reward is {reprlib.repr(rewards)}, and must be a number") from None
    if array.size != count:
        expected = "one number" if count == 1 else f"{count} numbers"
        raise DataError(f"reward has shape {array.shape}, and must be {expected}")
    return array.ravel()


def seeded_reset(env: Any, seed: int, scenario: Scenario | None = None) -> Any:
    """What `reset` returns. It gets a copy of the scenario, which it may change."""
    options = {} if scenario is None else {"options": copy.deepcopy(scenario)}
    try:
        return env.reset(seed=seed, **options)
    except FAILURES as error:
        shown = "" if scenario is None else f", options={reprlib.repr(scenario)}"
        raise env_failure(f"The environment failed in reset(seed={seed}{shown})", error) from error


def checked_reset(
    env: Any,
    layout: ObservationLayout,
    seed: int,
    batch: tuple[int, ...] = (),
    scenario: Scenario | None = None,
) -> tuple[Any, Any]:
    """The first observation and info of a seeded episode, or of a `batch` of them."""
    result: Any = seeded_reset(env, seed, scenario)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise old_api_error("The environment's reset did not return (observation, info)")
    for leaf, in_pixels, _, _ in layout.parts:
        try:
            found = np.asarray(leaf.pick(result[0]))
        except DataError as error:
            raise env_failure(f"After reset(seed={seed})", error) from None
        except (LookupError, TypeError, ValueError):
            raise space_mismatch(f"no array{leaf.label}", f"one of shape {leaf.shape}") from None
        if found.shape != (shape := (*batch, *leaf.shape)):
            raise space_mismatch(f"shape {found.shape}{leaf.label}", f"shape {shape}")
        if in_pixels and found.dtype.kind == "f":
            raise space_mismatch(f"{found.dtype} pixels{leaf.label}", "uint8")
    return result


def space_mismatch(found: str, declared: str) -> EnvError:
    """The error for an observation that is not as its space declares."""
    return EnvError(
        f"The environment returned an observation with {found}, but its observation_space has "
        f"{declared}. Make them agree."
    )
