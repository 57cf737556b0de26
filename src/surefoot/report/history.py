"""What run folders have recorded, grouped so that only the seeds differ within a group."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefoot.config.file import read_config
from surefoot.config.run import incidental_settings
from surefoot.core.arrays import Array
from surefoot.core.errors import FileError
from surefoot.core.plain_data import to_json
from surefoot.core.validators import KEYWORDS
from surefoot.policy.container import as_file_error, unpack
from surefoot.policy.env_spec import read_env_entries
from surefoot.policy.file import read_training_data
from surefoot.policy.limits import LIMITS
from surefoot.training.checkpoints import read_origin
from surefoot.training.metrics_log import Row, read_metrics
from surefoot.training.run_folder import CONFIG, LAST, METRICS

_DEEPEST = 4  # how far below a given folder runs are looked for


class RunHistory(NamedTuple):
    """One run."""

    folder: Path
    settings: dict[str, Any]
    rows: list[Row]

    @property
    def limits(self) -> dict[str, float]:
        return LIMITS.read("limits", self.settings.get("limits"))

    def series(self, column: str) -> tuple[Array, Array]:
        """The steps at which a column has a finite value, and those values."""
        pairs = np.array([(row["steps"], row.get(column, np.nan)) for row in self.rows])
        known = pairs[np.isfinite(pairs[:, 1])]
        return known[:, 0], known[:, 1]


Groups = dict[str, dict[str, list[RunHistory]]]  # by environment, then by label


def read_history(folder: Path) -> RunHistory:
    """A run as far as it has come."""
    settings = read_config(folder / CONFIG) if (folder / CONFIG).exists() else {}
    if "env" not in settings:
        with suppress(FileError):  # A folder without its checkpoint can still be drawn.
            settings |= _recorded_env(folder / LAST)
    return RunHistory(folder, settings, read_metrics(folder / METRICS))


def _recorded_env(checkpoint: Path) -> dict[str, Any]:
    """What config.toml cannot tell of an environment, as the settings `env` and `env_kwargs`."""
    stored = unpack(checkpoint)
    with as_file_error(checkpoint):
        training, env = read_training_data(stored), read_env_entries(stored.header)
        origin = read_origin(training) if training else None
    if origin is None or origin.env_title is None:
        return {}
    kwargs = {name: _in_brief(value) for name, value in env.kwargs.items()} if env else {}
    return {"env": origin.env_title, "env_kwargs": kwargs}


def _in_brief(value: Any) -> str:
    """A checksum stands for a value that is too long for a label, such as an array."""
    text = to_json(value)
    return _as_typed(value) if len(text) <= 100 else f"#{zlib.crc32(text.encode()):08x}"


def find_histories(folders: Sequence[Path]) -> list[RunHistory]:
    """The runs in or under these folders that have at least one row."""
    found: dict[Path, Path] = {}
    for folder in folders:
        patterns = ("*/" * depth + METRICS for depth in range(_DEEPEST + 1))
        files = sorted(file for pattern in patterns for file in folder.glob(pattern))
        if not files:
            raise FileError(f"There is no {METRICS} in or under {folder}. Give a run's folder.")
        found |= {file.parent.resolve(): file.parent for file in files}
    if not (histories := [one for one in map(read_history, found.values()) if one.rows]):
        raise FileError("No run has finished an update yet. Try again in a moment.")
    return histories


def grouped(histories: Sequence[RunHistory]) -> Groups:
    """Label each run by the settings that set it apart from the others."""
    groups: Groups = {}
    for history in histories:
        env = _env(history)
        peers = [other for other in histories if _env(other) == env]
        groups.setdefault(env, {}).setdefault(_label(history, peers), []).append(history)
    return {env: _split_repeated_seeds(by_label) for env, by_label in groups.items()}


def _split_repeated_seeds(by_label: dict[str, list[RunHistory]]) -> dict[str, list[RunHistory]]:
    """Runs with the same settings and seed differ in their code or hooks, and are not averaged."""
    split = {}
    for label, histories in by_label.items():
        if len({one.settings.get("seed") for one in histories}) == len(histories):
            split[label] = histories
            continue
        folders = [one.folder.resolve() for one in histories]
        common = os.path.commonpath([folder.parent for folder in folders])
        for folder, one in zip(folders, histories, strict=True):
            split[f"{label} in {folder.relative_to(common)}"] = [one]
    return split


def _env(history: RunHistory) -> str:
    return str(history.settings.get("env", "Unnamed environment"))


def _label(history: RunHistory, peers: Sequence[RunHistory]) -> str:
    own, words = _shown_settings(history), []
    others = list(map(_shown_settings, peers))
    for key in ("algo", "preset"):  # Each decides many other settings, which need no mention.
        if any(other.get(key) != own.get(key) for other in others):
            words.append(_algorithm(history) if key == "algo" else f"preset={own.get(key)}")
        others = [other for other in others if other.get(key) == own.get(key)]
    for name, value in own.items():
        if any(other.get(name) != value for other in others):
            words.append(f"{name}={_as_typed(value)}")
    return " ".join(words) or _algorithm(history)


def _algorithm(history: RunHistory) -> str:
    return str(history.settings.get("algo", history.folder.name)).upper()


def _shown_settings(history: RunHistory) -> dict[str, Any]:
    """Those that a label may name. Each of the `env_kwargs` counts as one."""
    ignored = incidental_settings() | {"env", "seed", "steps", "info_keys", "best_by"}
    named = history.settings.items()
    shown = {k: v for k, v in named if k not in ignored and not k.startswith("eval_")}
    shown["symmetry"] = "none" if shown.get("symmetry", "none") == "none" else "given"
    kwargs = KEYWORDS.read("env_kwargs", shown.pop("env_kwargs", {}))
    shown.pop("limits", None)
    shown |= {f"limits.{name}": f"{limit:g}" for name, limit in history.limits.items()}
    return shown | {f"env.{name}": value for name, value in kwargs.items()}


def _as_typed(value: Any) -> str:
    return (",".join(map(str, value)) or "none") if isinstance(value, list) else str(value)
