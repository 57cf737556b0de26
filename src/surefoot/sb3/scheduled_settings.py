"""The learning rate and the clip ranges of each update."""

import warnings
from typing import Any

from surefoot.sb3.schedules import ConstantSchedule, Schedule, as_function

_FIRST_CLIP_RANGE = 0.2  # stands in for a function until the first update calls it


class ScheduledSettings:
    """A function may have state, so as in SB3 each is called once for each update."""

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
