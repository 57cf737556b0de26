"""Noticing that a MuJoCo simulation has become unstable.

MuJoCo answers a NaN or a huge number with a warning, and by resetting its state. What the
environment then returns does not follow from the action, so the step is no transition.
"""

import sys
from typing import Any

from surefoot.core.arrays import Array

KEY = "unstable"  # in the info that a `CompiledEnv` gives for such a step

# MuJoCo's warnings of a bad position, velocity, acceleration and control, which are consecutive.
BAD_NUMBERS = ("mjWARN_BADQPOS", "mjWARN_BADQVEL", "mjWARN_BADQACC", "mjWARN_BADCTRL")


def bad_number_counts(data: Any) -> Array:
    """A view of how often an `MjData` has had each of `BAD_NUMBERS`."""
    first = int(getattr(sys.modules["mujoco"].mjtWarning, BAD_NUMBERS[0]))
    counts: Array = data.warning.number[first : first + len(BAD_NUMBERS)]
    return counts


def counts_in(env: Any) -> list[Array]:
    """Those of each `MjData` among an unwrapped environment's attributes."""
    data_class: Any = getattr(sys.modules.get("mujoco"), "MjData", None)
    values = getattr(env, "__dict__", {}).values()
    if data_class not in map(type, values):
        return []
    return [bad_number_counts(value) for value in values if type(value) is data_class]


def is_unstable(counts: list[Array]) -> bool:
    """Whether there was a bad number since these were last cleared."""
    return any(any(own.data) for own in counts)


def clear(counts: list[Array]) -> None:
    for own in counts:
        own[:] = 0
