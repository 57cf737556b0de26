"""The hook that writes metrics.csv, and reading that file."""

import csv
import io
import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from surefoot.algorithms import ALGORITHMS
from surefoot.config.criterion import highest_mean
from surefoot.core.errors import FileError, SettingError
from surefoot.core.files import write_atomically, writing
from surefoot.envs.infos import as_number
from surefoot.policy.policy import state_of
from surefoot.rollout.matches import group_returns
from surefoot.training import hooks
from surefoot.training.learner import LEARNER_METRICS
from surefoot.training.progress import Progress
from surefoot.training.run_folder import METRICS

Row = dict[str, float]

_FIRST = ("steps", "episodes", "mean_return", "mean_length", "eval_mean", "eval_std", "eval_best")
_LAST = ("rollout_seconds", "update_seconds", "eval_seconds", "elapsed_seconds")
_OF_UPDATES = [name for algorithm in ALGORITHMS.values() for name in algorithm._report._fields]
_OF_SOME_RUNS = (
    "success_rate",
    "eval_success_rate",
    "eval_baseline",
    "eval_rating",
    "eval_cut",
    "eval_sampled",
    "unstable_episodes",
)
_PREFIXES = ("info/", "limits/", "groups/", "against/")  # Each may have eval_ before it.
_OWN = {*_FIRST, *_LAST, *_OF_UPDATES, *LEARNER_METRICS, *_OF_SOME_RUNS}

MAX_NAME_LENGTH = 200


def is_recorded(column: str) -> bool:
    """Whether this is a name for a hook's own number."""
    return column not in _OWN and not column.removeprefix("eval_").startswith(_PREFIXES)


def checked_record(name: object, value: object) -> float:
    """The number that a hook records. A spreadsheet cannot take the name for a formula."""
    is_text = isinstance(name, str) and name.isprintable() and len(name) <= MAX_NAME_LENGTH
    if not (is_text and re.match(r"\w", str(name))):
        raise SettingError(
            f"record needs a name of at most {MAX_NAME_LENGTH} printable characters that starts "
            f"with a letter or a digit, not {reprlib.repr(name)}."
        )
    if not is_recorded(str(name)):
        raise SettingError(f"{name!r} is a name of Surefoot's own metrics. Record another.")
    if (number := as_number(value)) is None:
        raise SettingError(f"record needs one number for {name!r}, not {reprlib.repr(value)}.")
    return number


class MetricsLog(hooks.Hook):
    """One row for each update. A resumed run first drops the rows after its checkpoint.

    `mirror` gets each row too. A column that not every run has is added with its first value.
    """

    def __init__(
        self, folder: Path, metrics: Sequence[str], start: Progress, mirror: Callable[[Row], None]
    ) -> None:
        self._path, self._metrics = folder / METRICS, metrics
        self._columns: list[str] = []
        self._start, self._mirror = start, mirror
        self._row: Row = {}
        self._seconds_before = 0.0

    def on_start(self, event: hooks.StartEvent) -> None:
        earlier = read_metrics(self._path) if self._start.steps and self._path.exists() else []
        kept = [row for row in earlier if row["steps"] <= self._start.steps]
        self._seconds_before = kept[-1].get("elapsed_seconds", 0.0) if kept else 0.0
        self._rewrite(kept)

    def on_rollout(self, event: hooks.RolloutEvent) -> None:
        self._row["rollout_seconds"] = self._row.get("rollout_seconds", 0.0) + event.seconds
        self._row |= _task_columns("", event.success_rate, event.info)

    def _on_record(self, name: str, value: float) -> None:
        self._row[name] = value

    def on_update(self, event: hooks.UpdateEvent) -> None:
        self._row |= {**event.metrics, "update_seconds": event.seconds}

    def on_evaluation(self, event: hooks.EvaluationEvent) -> None:
        self._row |= {
            "eval_mean": event.evaluation.mean,
            "eval_std": event.evaluation.std,
            "eval_best": event.best_mean,
            "eval_seconds": event.seconds,
        }
        if any(event.evaluation.cut):
            self._row["eval_cut"] = sum(event.evaluation.cut)
        if not event.policy.deterministic:
            self._row["eval_sampled"] = 1
        self._row |= _task_columns("eval_", event.evaluation.success_rate, event.evaluation.info)
        for name, check in event.evaluation.limits.items():
            self._row[f"eval_limits/{name}_sum"] = check.mean
            self._row[f"eval_limits/{name}_highest"] = highest_mean(check)
        self._row |= {f"eval_groups/{name}": x for name, x in event.evaluation.groups.items()}
        for opponent, by_side in event.evaluation.outcomes.items():
            for side, (win, draw, loss, _) in by_side.items():
                shares = {"win": win, "draw": draw, "loss": loss}
                self._row |= {f"eval_against/{opponent}/{side}_{k}": x for k, x in shares.items()}
        if event.evaluation.rating is not None:
            self._row["eval_rating"] = event.evaluation.rating
        if event.baseline_mean is not None:
            self._row["eval_baseline"] = event.baseline_mean

    def _on_round(self, event: hooks.RoundEvent) -> None:
        so_far = event.progress
        self._row |= {
            "episodes": so_far.episodes,
            "mean_return": so_far.mean_return,
            "mean_length": so_far.mean_length,
        }
        team = state_of(event.policy).team
        if team and not team.are_rivals and so_far.infos and so_far.returns:
            returns = group_returns(so_far.infos.finished, team)
            self._row |= {f"groups/{name}": mean for name, mean in returns.items()}
        if so_far.unstable_episodes:
            self._row["unstable_episodes"] = so_far.unstable_episodes
        self._write_row(event)

    def on_end(self, event: hooks.EndEvent) -> None:
        if "eval_mean" in self._row and event.error is None:  # stopped before an update
            self._write_row(event)

    def sync(self) -> None:
        """Put the rows on the disk, so that no checkpoint outlives the rows before it."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _write_row(self, event: hooks.Event) -> None:
        elapsed = self._seconds_before + event.elapsed
        row, self._row = {"steps": event.steps, "elapsed_seconds": elapsed} | self._row, {}
        if any(name not in self._columns and not math.isnan(row[name]) for name in row):
            self._rewrite([*read_metrics(self._path), row])
        else:
            with writing(self._path), self._path.open("ab") as file:
                file.write(self._line(row).encode())
        self._mirror(row)

    def _rewrite(self, rows: list[Row]) -> None:
        usual = (*_FIRST, *self._metrics)
        others = {name for row in rows for name in row} - {*usual, *_LAST}
        self._columns = [*usual, *sorted(others), *_LAST]
        csv.writer(head := io.StringIO(), lineterminator="\n").writerow(self._columns)
        write_atomically(self._path, "".join([head.getvalue(), *map(self._line, rows)]).encode())

    def _line(self, row: Row) -> str:
        return ",".join(_cell(row.get(column, math.nan)) for column in self._columns) + "\n"


def _task_columns(prefix: str, success_rate: float | None, info: Mapping[str, float]) -> Row:
    success = {} if success_rate is None else {f"{prefix}success_rate": success_rate}
    known = {name: mean for name, mean in info.items() if not math.isnan(mean)}
    return success | {f"{prefix}info/{name}": mean for name, mean in known.items()}


def read_metrics(path: Path) -> list[Row]:
    """The rows, without their empty cells. A last line that is still being written is left out."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        reader = csv.DictReader(text.splitlines())
        lines = [line for line in reader if any(line.values())]
        if lines and not text.endswith("\n") and not lines[-1].get(_LAST[-1]):
            lines.pop()
        rows = [{k: _number(cell) for k, cell in line.items() if k and cell} for line in lines]
        if not all(math.isfinite(row.get("steps", math.nan)) for row in rows):
            raise ValueError("a row has no steps")
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Give a run's folder.") from error
    except (ValueError, csv.Error) as error:
        raise FileError(
            f"{path} is not as Surefoot wrote it ({error}). Restore it, or move it away."
        ) from error
    return rows


def _number(cell: str) -> float:
    return int(cell) if cell.isdecimal() else float(cell)


def _cell(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    return "" if math.isnan(value) else f"{value:.9g}"
