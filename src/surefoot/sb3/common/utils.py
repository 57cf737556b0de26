"""Seeding the global random generators, and schedules."""

import importlib
import random
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from surefoot.core.errors import require
from surefoot.sb3.schedules import ConstantSchedule, FloatSchedule, LinearSchedule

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

# SB3's older names.
constant_fn = ConstantSchedule
get_linear_fn = LinearSchedule
get_schedule_fn = FloatSchedule


def set_random_seed(seed: int, using_cuda: bool = False) -> None:
    """Seed Python's and NumPy's generators, and PyTorch's if that is installed."""
    with suppress(ImportError):
        torch = importlib.import_module("torch")
        if using_cuda:
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.benchmark = False
    seed_globals(seed)


def seed_globals(seed: int) -> None:
    """Seed Python's and NumPy's, and PyTorch's if that has been imported."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def import_torch(purpose: str, seed: int) -> None:
    """Import PyTorch. If that is its first import, `seed_globals` missed it, so it gets `seed`."""
    is_new = "torch" not in sys.modules
    torch = require("torch", extra="torch", purpose=purpose)
    if is_new:
        torch.manual_seed(seed)


def update_learning_rate(optimizer: Any, learning_rate: float) -> None:
    """Set the rate of each of a PyTorch optimiser's groups."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
