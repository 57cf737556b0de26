"""Seeding the global random generators, and schedules."""

import importlib
from contextlib import suppress
from typing import Any

from surefoot.sb3.schedules import ConstantSchedule, FloatSchedule, LinearSchedule, ScheduleLike
from surefoot.sb3.seeding import seed_globals

__all__ = [
    "ConstantSchedule",
    "FloatSchedule",
    "LinearSchedule",
    "constant_fn",
    "get_linear_fn",
    "get_schedule_fn",
    "set_random_seed",
    "update_learning_rate",
]


def set_random_seed(seed: int, using_cuda: bool = False) -> None:
    """Seed Python's and NumPy's generators, and PyTorch's if that is installed."""
    with suppress(ImportError):
        torch = importlib.import_module("torch")
        if using_cuda:
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.benchmark = False
    seed_globals(seed)


def update_learning_rate(optimizer: Any, learning_rate: float) -> None:
    """Set the rate of each of a PyTorch optimiser's groups."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate


def get_linear_fn(start: float, end: float, end_fraction: float) -> LinearSchedule:
    """The older name of `LinearSchedule`."""
    return LinearSchedule(start, end, end_fraction)


def get_schedule_fn(value_schedule: ScheduleLike) -> FloatSchedule:
    """The older name of `FloatSchedule`."""
    return FloatSchedule(value_schedule)


def constant_fn(val: float) -> ConstantSchedule:
    """The older name of `ConstantSchedule`."""
    return ConstantSchedule(val)
