"""Settings that are functions of the remaining progress, and their form in a file."""

import io
import pickle
import random
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from surefoot.interchange.sb3_data import SCHEDULE_POINTS

Schedule = Callable[[float], float]
ScheduleLike = float | Schedule

_POINTS = np.linspace(0, 1, SCHEDULE_POINTS)
_FIRST_CLIP_RANGE = 0.2  # stands in for a function until the first update calls it


@dataclass
class ConstantSchedule:
    """A number as a schedule."""

    val: float

    def __call__(self, remaining: float) -> float:
        return self.val


@dataclass
class LinearSchedule:
    """Goes from `start` to `end` in the first `end_fraction` of training, and then stays."""

    start: float
    end: float
    end_fraction: float

    def __call__(self, progress_remaining: float) -> float:
        spent = 1 - progress_remaining
        if spent >= self.end_fraction:
            return self.end
        return self.start + (self.end - self.start) * spent / self.end_fraction


class FloatSchedule:
    """A number or a schedule, as a schedule that gives Python floats."""

    def __init__(self, value_schedule: ScheduleLike) -> None:
        self.value_schedule = as_function(value_schedule)

    def __call__(self, progress_remaining: float) -> float:
        return float(self.value_schedule(progress_remaining))


def as_function(schedule: ScheduleLike) -> Schedule:
    """A schedule as a function."""
    return schedule if callable(schedule) else ConstantSchedule(schedule)


class ScheduledSettings:
    """The learning rate and the clip ranges of each update.

    A function may have state, so as in SB3 each is called once for each update.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.rate: float = model.lr_schedule(1.0)  # the latest learning rate
        self._clip_ranges: dict[str, float] = {}

    def schedules(self) -> dict[str, Schedule]:
        """The model's present ones, by the names of their settings."""
        given = {name: getattr(self._model, name, None) for name in ("clip_range", "clip_range_vf")}
        given["learning_rate"] = self._model.lr_schedule
        return {name: as_function(value) for name, value in given.items() if value is not None}

    def latest(self, name: str) -> float:
        """A setting's value in the latest update."""
        if name == "learning_rate":
            return self.rate
        schedule = self.schedules()[name]
        if isinstance(schedule, ConstantSchedule):
            return schedule.val
        return self._clip_ranges.get(name, _FIRST_CLIP_RANGE)

    def advance(self, remaining: float, *, overridden: bool) -> None:
        """Get the values for the next update.

        `overridden` says that the script has replaced the model's `_update_learning_rate`.
        """
        schedules = self.schedules()
        rate_schedule = schedules.pop("learning_rate")
        if overridden or self._model._trainer.module is not None:
            self.rate = self._update_optimizer(overridden)
        else:
            self.rate = rate_schedule(remaining)
        self._clip_ranges = {name: schedule(remaining) for name, schedule in schedules.items()}

    def _update_optimizer(self, overridden: bool) -> float:
        optimizer = self._model.policy.optimizer
        found = optimizer.param_groups[0]["lr"]
        self._model._update_learning_rate(optimizer)
        rate = float(optimizer.param_groups[0]["lr"])
        if not overridden and found not in (rate, self.rate):
            warnings.warn(
                "As in SB3, the schedule replaces a rate that is written to policy.optimizer "
                "before it is used. To change the rate, set model.lr_schedule = lambda _: rate.",
                stacklevel=1,
            )
        return rate


def schedule_as_data(schedule: Schedule) -> float | list[float]:
    """A constant or a table, since a file holds no code. Only a copy of the schedule is called.

    It raises whatever that copy does, or a `ValueError` if no table describes it.
    """
    if isinstance(schedule, ConstantSchedule):
        return float(schedule.val)
    table = _tabulate(_copy_with_state(schedule))
    return table[0] if len(set(table)) == 1 else table


def schedule_from_data(stored: Any) -> Any:
    """A function that interpolates a table. Anything else passes through."""
    if not isinstance(stored, list):
        return stored
    table = np.array(stored, np.float64).reshape(SCHEDULE_POINTS)
    return lambda remaining: float(np.interp(remaining, _POINTS, table))


def _tabulate(schedule: Schedule) -> list[float]:
    """Its values at `_POINTS`. A second pass, in the other order, shows whether it has state."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        falling = [float(schedule(remaining)) for remaining in _POINTS[::-1].tolist()]
        rising = [float(schedule(remaining)) for remaining in _POINTS.tolist()]
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
    if rising != falling[::-1]:
        raise ValueError("its value depends on more than the progress")
    return rising


def _copy_with_state(schedule: Schedule) -> Schedule:
    """A deep copy that includes closures and global variables, which `copy.deepcopy` shares.

    Classes, environments and models that the schedule refers to are shared and not copied.
    """
    shared: list[Any] = []

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            is_model = hasattr(type(value), "learn") and hasattr(type(value), "get_env")
            if is_model or isinstance(value, type | gym.Env) or hasattr(type(value), "step_wait"):
                shared.append(value)
                return len(shared) - 1
            return None

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    if isinstance(schedule, types.FunctionType):
        schedule = _unimportable(schedule)
    Writer(file := io.BytesIO()).dump(schedule)
    copy: Schedule = Reader(io.BytesIO(file.getvalue())).load()
    return copy


def _unimportable(function: types.FunctionType) -> Schedule:
    """The same function as another object. cloudpickle stores an importable one only by name."""
    code, variables, closure = function.__code__, function.__globals__, function.__closure__
    twin = types.FunctionType(code, variables, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
