"""The hook that writes metrics.csv."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from surefoot.core.files import writing
from surefoot.training.hooks import (
    EndEvent,
    EvaluationEvent,
    Event,
    Hook,
    RolloutEvent,
    StartEvent,
    UpdateEvent,
)
from surefoot.training.loop import RECENT_EPISODES

_FIRST = ("steps", "episodes", "mean_return", "mean_length", "eval_mean", "eval_std", "eval_best")
_LAST = ("rollout_seconds", "update_seconds", "eval_seconds", "elapsed_seconds")


class MetricsLog(Hook):
    """One row for each update, and a last row for whatever came after the last update."""

    def __init__(self, path: Path, update_columns: Sequence[str]) -> None:
        self._path, self._columns = path, (*_FIRST, *update_columns, *_LAST)
        self._row: dict[str, float] = {}
        self._lengths: deque[int] = deque(maxlen=RECENT_EPISODES)
        self._episodes = 0
        self._training: dict[str, float] = {}

    def on_start(self, event: StartEvent) -> None:
        self._append(self._columns)

    def on_rollout(self, event: RolloutEvent) -> None:
        self._lengths.extend(event.rollout.episode_lengths.tolist())
        self._episodes += len(event.rollout.episode_lengths)
        self._training = {
            "episodes": self._episodes,
            "mean_return": event.mean_return,
            "mean_length": statistics.fmean(self._lengths) if self._lengths else math.nan,
        }
        self._row["rollout_seconds"] = self._row.get("rollout_seconds", 0.0) + event.seconds

    def on_evaluation(self, event: EvaluationEvent) -> None:
        self._row |= {
            "eval_mean": event.evaluation.mean,
            "eval_std": event.evaluation.std,
            "eval_best": event.best_mean,
            "eval_seconds": event.seconds,
        }

    def on_update(self, event: UpdateEvent) -> None:
        self._write_row(event, {**event.metrics, "update_seconds": event.seconds})

    def on_end(self, event: EndEvent) -> None:
        if self._row:
            self._write_row(event, {})

    def _write_row(self, event: Event, update: Mapping[str, float]) -> None:
        row = {"steps": event.steps, "elapsed_seconds": event.elapsed}
        row |= {**self._training, **self._row, **update}
        self._row = {}
        self._append([_cell(row.get(column, math.nan)) for column in self._columns])

    def _append(self, cells: Sequence[str]) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(",".join(cells) + "\n")


def _cell(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    return "" if math.isnan(value) else f"{value:.9g}"
