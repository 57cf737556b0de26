"""The run folder, and the hook that saves policies in it."""

import math
from pathlib import Path

from surefoot.core.errors import FileError
from surefoot.core.files import writing
from surefoot.policy.file import write_checkpoint
from surefoot.training.hooks import EndEvent, EvaluationEvent, Hook, UpdateEvent
from surefoot.training.learner import Learner

CONFIG = "config.toml"
METRICS = "metrics.csv"
BEST = "best.safetensors"
LAST = "last.safetensors"
_RUN_FILES = (CONFIG, METRICS, BEST, LAST)

SECONDS_BETWEEN_SAVES = 5.0


def check_free(folder: Path) -> None:
    """Refuse a folder that holds any file which a run would write."""
    with writing(folder):
        if taken := [name for name in _RUN_FILES if (folder / name).exists()]:
            raise _occupied(folder, taken)


def claim(folder: Path, config_text: str, *, overwrite: bool) -> None:
    """Make `folder` this run's by creating its config.toml, which only one run can do."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if overwrite:
            for name in _RUN_FILES:
                (folder / name).unlink(missing_ok=True)
        try:
            with (folder / CONFIG).open("x", encoding="utf-8") as file:
                file.write(config_text)
        except FileExistsError:
            raise _occupied(folder, [CONFIG]) from None


def _occupied(folder: Path, names: list[str]) -> FileError:
    return FileError(
        f"{folder} already holds a run ({', '.join(names)}). Choose another folder, or replace the "
        "run with --overwrite (overwrite=True in Python)."
    )


def policy_file(path: Path) -> Path:
    """`path` itself, or a run folder's best policy, or its last if none was evaluated."""
    try:
        if not path.is_dir():
            return path
        return next(path / name for name in (BEST, LAST) if (path / name).exists())
    except StopIteration:
        raise FileError(f"{path} holds no {BEST} or {LAST}. Give a run's own folder.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error


class Saver(Hook):
    """Keeps the best policy, and a checkpoint that is a few seconds old at most."""

    def __init__(self, folder: Path, learner: Learner) -> None:
        self._folder, self._learner = folder, learner
        self._saved_at = -math.inf

    def on_evaluation(self, event: EvaluationEvent) -> None:
        if event.is_best:
            event.policy.save(self._folder / BEST)

    def on_update(self, event: UpdateEvent) -> None:
        if event.elapsed - self._saved_at >= SECONDS_BETWEEN_SAVES:
            self._saved_at = event.elapsed
            write_checkpoint(self._folder / LAST, self._learner.checkpoint())

    def on_end(self, event: EndEvent) -> None:
        write_checkpoint(self._folder / LAST, self._learner.checkpoint())
