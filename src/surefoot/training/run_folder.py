"""The files of a run folder, and who may write them."""

import errno
import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from surefoot.core.errors import FileError
from surefoot.core.files import TEMPORARY, writing

CONFIG = "config.toml"
METRICS = "metrics.csv"
BEST = "best.safetensors"
EARLIER_BEST = "best-until-*.safetensors"
LAST = "last.safetensors"
EVENTS = "events.out.tfevents.*.surefoot-*"
LOCK = ".lock"
REPLAY, REPLAY_ROWS = "replay", "rows-until-*.safetensors"  # a folder, and the files in it
_RUN_FILES = (LAST, CONFIG, METRICS, BEST)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


def check_free(folder: Path) -> None:
    """Refuse a folder that holds any file which a run would write."""
    with writing(folder):
        if taken := [name for name in _RUN_FILES if (folder / name).exists()]:
            raise FileError(
                f"{folder} already holds a run ({', '.join(taken)}). Choose another folder, go on "
                "with surefoot resume, or replace it with --overwrite (overwrite=True in Python)."
            )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system releases the lock however this process ends."""
    import filelock  # here, because it is slow to import and no worker needs it

    # A soft lock is a file that outlives a killed job, and would bar its resume on another node.
    lock = filelock.FileLock(folder / LOCK, fallback_to_soft=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileError(
                f"Another process is writing {folder}. Wait for it or stop it, or choose another "
                "folder."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            warnings.warn(
                f"The file system of {folder} has no locks ({error.strerror}). Make sure that no "
                "other run writes to this folder.",
                stacklevel=1,
            )
    try:
        with writing(folder):
            for left_by_a_kill in (*folder.glob(TEMPORARY), *(folder / REPLAY).glob(TEMPORARY)):
                left_by_a_kill.unlink()
        yield
    finally:
        lock.release()


def clear(folder: Path) -> None:
    """Remove a run's files, and no others."""
    with writing(folder):
        others = [
            *folder.glob(EVENTS),
            *folder.glob(EARLIER_BEST),
            *(folder / REPLAY).glob(REPLAY_ROWS),
        ]
        for path in (*(folder / name for name in _RUN_FILES), *others):
            path.unlink(missing_ok=True)


def set_best_aside(folder: Path, steps: int) -> Path:
    """Give the best policy a name of its own, which tells how far the run had come."""
    labels = itertools.chain([str(steps)], (f"{steps}-{number}" for number in itertools.count(2)))
    paths = (folder / EARLIER_BEST.replace("*", label) for label in labels)
    with writing(folder / BEST):
        return (folder / BEST).rename(next(path for path in paths if not path.exists()))


def find_policy_file(path: Path) -> Path:
    """`path` itself, or a run folder's best policy, or its last if none was evaluated."""
    try:
        if not path.is_dir():
            return path
        return next(path / name for name in (BEST, LAST) if (path / name).exists())
    except StopIteration:
        raise FileError(f"{path} holds no {BEST} or {LAST}. Give a run's own folder.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
