"""`model.logger`: the table that `verbose` prints, and `tensorboard_log`."""

import csv
import io
import itertools
import json
import numbers
import os
import re
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.core.errors import SettingError
from surefoot.core.files import as_path, write_atomically, writing
from surefoot.report.output import say
from surefoot.report.tensorboard import EventFile
from surefoot.report.text import spreadsheet_text

Formats = str | tuple[str, ...] | None

FORMATS = ("stdout", "log", "csv", "json", "tensorboard")
_FILES = {"log": "log.txt", "csv": "progress.csv", "json": "progress.json"}


class AbsentError(SettingError, AttributeError):
    """Names what is missing, and lets `hasattr` work."""


class Logger:
    """Gathers values until `dump` writes them, in each of its `FORMATS`."""

    def __init__(self, folder: Path | None = None, formats: Sequence[str] = ()) -> None:
        self.dir = None if folder is None else str(folder)
        self.name_to_value: dict[str, Any] = defaultdict(float)
        self._verbose = "stdout" in formats
        self._events = EventFile(folder) if folder and "tensorboard" in formats else None
        self._files = {name: folder / _FILES[name] for name in _FILES if folder and name in formats}
        for path in self._files.values():
            write_atomically(path, b"")
        self._columns: list[str] = []
        self._excluded: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()

    @property
    def output_formats(self) -> Any:
        """Absent. Scripts look for instances of SB3's own writers in it."""
        raise AbsentError(
            "Only SB3's logger has output_formats. Before learn, call model.set_logger("
            'stable_baselines3.common.logger.configure(folder, ["stdout", "tensorboard"])).'
        )

    def record(self, key: str, value: Any, exclude: Formats = None) -> None:
        """Keep a number or a text. `exclude` may name formats."""
        if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
            value = value.item()
        if not (value is None or isinstance(value, str | numbers.Real)):
            raise SettingError(
                f"This logger takes numbers and text, and {key!r} is a {type(value).__name__}. "
                "Give the model SB3's own logger, with set_logger."
            )
        self.name_to_value[key] = value
        self._excluded[key] = (exclude,) if isinstance(exclude, str) else exclude or ()

    def record_mean(self, key: str, value: float | None, exclude: Formats = None) -> None:
        """Keep the mean of the values since the last `dump`."""
        if value is not None:
            self._counts[key] += 1
            mean = self.name_to_value.get(key, 0.0)
            self.record(key, mean + (value - mean) / self._counts[key], exclude)

    def dump(self, step: int = 0) -> None:
        """Write what was recorded, and forget it."""
        if self._verbose and (shown := self._values_for("stdout")):
            say(_table(shown))
        if "log" in self._files and (shown := self._values_for("log")):
            self._append("log", f"{_table(shown)}\n")
        if "json" in self._files:
            self._append("json", f"{json.dumps(self._values_for('json'), default=float)}\n")
        if "csv" in self._files:
            self._add_row(self._values_for("csv"))
        if self._events:
            self._events.write(step, self._values_for("tensorboard"))
            _sync_to_wandb(step, self._values_for("tensorboard"))
        self.name_to_value.clear()
        self._counts.clear()

    def get_dir(self) -> str | None:
        """The folder of its files."""
        return self.dir

    def info(self, *words: Any) -> None:
        """Print, if the model is verbose, and add to any log.txt."""
        line = " ".join(map(str, words))
        if self._verbose:
            say(line)
        if "log" in self._files:
            self._append("log", f"{line}\n")

    log = warn = error = info

    def debug(self, *words: Any) -> None:
        """Silent, as at SB3's default level."""

    def close(self) -> None:
        """No file is kept open, so there is nothing to do."""

    def _append(self, output: str, text: str) -> None:
        path = self._files[output]
        with writing(path), path.open("a", encoding="utf-8", newline="") as file:
            file.write(text)

    def _add_row(self, row: dict[str, Any]) -> None:
        """A row with a new key has the file written again, with that column."""
        row = {as_cell(key): as_cell(value) for key, value in row.items()}
        path, new = self._files["csv"], [key for key in row if key not in self._columns]
        self._columns += new
        table = csv.DictWriter(text := io.StringIO(), self._columns)
        if new:
            with writing(path), path.open(encoding="utf-8", newline="") as file:
                table.writeheader()
                table.writerows([*csv.DictReader(file), row])
            write_atomically(path, text.getvalue().encode())
        elif row:
            table.writerow(row)
            self._append("csv", text.getvalue())

    def _values_for(self, output: str) -> dict[str, Any]:
        named = self.name_to_value.items()
        return {k: v for k, v in named if v is not None and output not in self._excluded.get(k, ())}


def as_cell(value: Any) -> Any:
    """A value for a CSV file, where text must not become a spreadsheet's formula."""
    return spreadsheet_text(value) if isinstance(value, str) else value


def _sync_to_wandb(step: int, values: dict[str, Any]) -> None:
    """W&B's `sync_tensorboard` listens only to TensorBoard's own writer, so it is told here."""
    wandb: Any = sys.modules.get("wandb")
    if values and getattr(wandb, "patched", {}).get("tensorboard") and wandb.run:
        wandb.log(values | {"global_step": step})


def open_logger(verbose: int, tensorboard_log: Any, name: str, *, new: bool, cwd: Path) -> Logger:
    """The logger for one call of `learn`. A relative `tensorboard_log` starts at `cwd`."""
    printed = ["stdout"] if verbose else []
    if tensorboard_log is None:
        return Logger(None, printed)
    as_path("tensorboard_log", tensorboard_log)  # refuses what is not a path
    parent = cwd / os.path.expanduser(tensorboard_log)  # noqa: PTH111
    folder = _numbered_folder(parent, name, new=new)
    logger = Logger(folder, [*printed, "tensorboard"])
    logger.info(f"Logging to {folder}")
    return logger


def record_progress(model: Any, iteration: int) -> None:
    """The rows `rollout/` and `time/` of SB3's table."""
    record, seconds = model.logger.record, max((time.time_ns() - model.start_time) / 1e9, 1e-9)
    if model.ep_info_buffer:
        for name, key in (("ep_rew_mean", "r"), ("ep_len_mean", "l")):
            record(f"rollout/{name}", statistics.fmean(one[key] for one in model.ep_info_buffer))
    if model.ep_success_buffer:
        record("rollout/success_rate", float(np.mean(model.ep_success_buffer)))
    record("time/fps", int((model.num_timesteps - model._num_timesteps_at_start) / seconds))
    record("time/time_elapsed", int(seconds), exclude="tensorboard")
    record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
    if iteration:
        record("time/iterations", iteration, exclude="tensorboard")


def record_update(model: Any, metrics: Mapping[str, float]) -> None:
    """The rows `train/` of SB3's table, from the metrics of our update."""
    model._record(metrics)
    for theirs, ours in model._logged.items():
        model.logger.record(f"train/{theirs}", metrics[ours])
    state = model._trainer.learner.policy_state
    if len(log_std := state.parameters[state.architecture.log_std_span]):
        model.logger.record("train/std", float(np.exp(log_std).mean()))
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")


def _numbered_folder(parent: Path, name: str, *, new: bool) -> Path:
    """`name`_1, `name`_2 and so on: the next of them, or the latest."""
    with writing(parent):
        names = [child.name for child in parent.iterdir()] if parent.is_dir() else []
    found = (re.fullmatch(rf"{re.escape(name)}_([0-9]+)", one) for one in names)
    return parent / f"{name}_{max((int(match[1]) for match in found if match), default=0) + new}"


def _table(values: dict[str, Any]) -> str:
    rows = []
    for group, keys in itertools.groupby(sorted(values), lambda key: key[: key.find("/") + 1]):
        if group:
            rows.append((group, ""))
        for key in keys:
            text = f"{values[key]:.3g}" if isinstance(values[key], float) else str(values[key])
            rows.append((f"   {key.removeprefix(group)}" if group else key, text))
    left, right = (max(map(len, column)) for column in zip(*rows, strict=True))
    rule = "-" * (left + right + 7)
    return "\n".join([rule, *(f"| {k:<{left}} | {v:<{right}} |" for k, v in rows), rule])
