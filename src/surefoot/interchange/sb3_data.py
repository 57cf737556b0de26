"""The objects that Stable-Baselines3 pickles: spaces and schedules."""

import base64
import math
from pathlib import PurePath
from typing import Any

import numpy as np
from gymnasium import spaces

from surefoot.interchange import pickles
from surefoot.interchange.pickles import Node, array, mapping, number
from surefoot.spaces.tree import MAX_SPACE_SIZE

# A schedule is kept as its values at this many even steps of the remaining progress, from 0 to 1.
SCHEDULE_POINTS = 101

_UTILS = "stable_baselines3.common.utils"
# Each function's successor, and the variables of its closure, in Python's order.
_OLDER_SCHEDULES = {
    "constant_fn.<locals>.func": ("ConstantSchedule", ("val",)),
    "get_linear_fn.<locals>.func": ("LinearSchedule", ("end", "end_fraction", "start")),
    "get_schedule_fn.<locals>.<lambda>": ("FloatSchedule", ("value_schedule",)),
}
_MOST_LAYERS = 100


def decoded(entry: Any) -> Any:
    """An entry of a model's `data`, which is JSON if it can be, and otherwise a pickle."""
    if isinstance(entry, dict) and ":serialized:" in entry:
        return pickles.read(base64.b64decode(entry[":serialized:"]))
    return entry


def plain_value(entry: Any) -> Any:
    """The same, with a NumPy scalar as a Python number and a path as text."""
    value = decoded(entry)
    if not isinstance(value, Node):
        return value
    if value.name.startswith("numpy.") and value.kind in ("scalar", "_reconstruct", "_frombuffer"):
        found = array(value)
        return found.item() if found.size == 1 else value
    if value.name.startswith("pathlib."):
        return str(PurePath(*value.arguments))
    return value


def space_in(node: Any) -> spaces.Space[Any]:
    """A space of Gymnasium or of the old Gym. SB3 nests them one deep at most."""
    if node.kind != "Dict":
        return _leaf(node)
    parts, size = [], 0
    for key, part in mapping(node.state["spaces"]).items():
        parts.append((key, _leaf(part)))
        if (size := size + math.prod(parts[-1][1].shape or ())) > MAX_SPACE_SIZE:
            raise ValueError(f"a space has over {MAX_SPACE_SIZE:,} numbers")
    return spaces.Dict(parts)


def _leaf(node: Any) -> spaces.Space[Any]:
    def entry(name: str) -> Any:
        found = array(mapping(node.state)[name])
        if found.size > MAX_SPACE_SIZE:
            raise ValueError(f"a space has over {MAX_SPACE_SIZE:,} numbers")
        return found

    match node.kind:  # SB3 ignores a `start`, so its actions count from 0 whatever that says.
        case "Box":
            return spaces.Box(entry("low"), entry("high"), dtype=entry("low").dtype.type)
        case "Discrete":
            return spaces.Discrete(int(entry("n")))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(entry("nvec"))
        case "MultiBinary":
            n = node.state["n"]
            shape = pickles.whole_numbers(n) if isinstance(n, tuple) else int(number(n))
            return spaces.MultiBinary(shape)
    raise ValueError(f"the space {node.kind} is not supported")


def schedule_in(value: Any) -> float | list[float] | None:
    """A constant, a table of `SCHEDULE_POINTS` values, or None for a function of the user's."""
    name, parts = _describe_schedule(value)
    for _ in range(_MOST_LAYERS):  # Each load by SB3 may have added one.
        if name != f"{_UTILS}.FloatSchedule":
            break
        value = parts["value_schedule"]
        name, parts = _describe_schedule(value)
    if not isinstance(value, Node) or value.kind == "scalar":
        return number(value)
    if name == f"{_UTILS}.ConstantSchedule":
        return number(parts["val"])
    if name == f"{_UTILS}.LinearSchedule":
        start, end, span = (number(parts[key]) for key in ("start", "end", "end_fraction"))
        spent = np.linspace(1, 0, SCHEDULE_POINTS)
        return list(map(float, np.interp(spent, [0, span], [start, end])))
    if name == "rl_zoo3.utils.SimpleLinearSchedule":  # "lin_3e-4" in RL Zoo's settings
        start = number(parts["initial_value"])
        return list(map(float, np.linspace(0, start, SCHEDULE_POINTS)))
    return None


def _describe_schedule(value: Any) -> tuple[str, Any]:
    """Its class's name and its attributes. SB3's older functions count as their successors."""
    if not isinstance(value, Node):
        return "", None
    if value.kind != "_make_function" or value.state is None:
        return value.name, value.state
    about = mapping(value.state[1])
    if about["__module__"] != _UTILS or about["__qualname__"] not in _OLDER_SCHEDULES:
        return value.name, None
    successor, names = _OLDER_SCHEDULES[about["__qualname__"]]
    contents = [cell.arguments[0] for cell in about["__closure__"]]
    return f"{_UTILS}.{successor}", dict(zip(names, contents, strict=True))
