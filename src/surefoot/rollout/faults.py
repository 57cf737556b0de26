"""The errors for an environment that misbehaves."""

import re
import traceback

from surefoot.core.errors import EnvError

_NEW_API = (
    "Surefoot needs Gymnasium's API: subclass gymnasium.Env, return (observation, info) from "
    "reset(seed=..., options=...) and (observation, reward, terminated, truncated, info) from step."
)


def failure(what: str, error: Exception) -> EnvError:
    """An error that carries the environment's traceback as text, so it can cross processes."""
    if re.search(r"expected 5, got 4|unexpected keyword argument '(seed|options)'", str(error)):
        return EnvError(f"{what} {type(error).__name__}: {error}. {_NEW_API}")
    return EnvError(f"{what}:\n{''.join(traceback.format_exception(error)).rstrip()}")


def old_api(what: str) -> EnvError:
    """The error for an environment that is written for the old Gym."""
    return EnvError(f"{what}. {_NEW_API}")


def invalid(who: str, step: int, what: str) -> EnvError:
    """The error for data that cannot be learnt from."""
    return EnvError(
        f"{who}, step {step}: the {what}. Fix the environment, or wrap it to mend this."
    )
