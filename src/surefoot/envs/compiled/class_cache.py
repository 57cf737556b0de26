"""Where users' compiled classes are kept. The code holds their global arrays, so it is private."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

import numba
from numba.misc.appdirs import user_cache_dir

MAX_BYTES = 200_000_000
MAX_UNUSED_DAYS = 30

_USER = os.getuid() if hasattr(os, "getuid") else 0  # On Windows, `st_uid` is 0 too.


def private_folder() -> Path | None:
    """A folder that only this user can open, or None if there can be none."""
    if numba.config.CACHE_DIR:  # which several users may share
        folder = Path(numba.config.CACHE_DIR, f"surefoot-{_USER}")
    else:
        folder = Path(user_cache_dir("surefoot", appauthor=False), "environments")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == _USER:
            folder.chmod(0o700)
            if os.name == "nt" or not folder.stat().st_mode & 0o077:  # Some disks ignore modes.
                return folder
    return None


def tidy(folder: Path, digest: str) -> None:
    """Note a use of the class with this digest, and remove the classes that are over the limits."""
    files = []
    for file in folder.glob("*/*"):
        with suppress(OSError):  # Another process may have removed it.
            if digest in file.name:
                file.chmod(0o600)
                os.utime(file)
            files.append((file.stat(), file))
    oldest, total = time.time() - MAX_UNUSED_DAYS * 86_400, 0
    for status, file in sorted(files, key=lambda pair: pair[0].st_mtime, reverse=True):
        total += status.st_size
        if status.st_mtime < oldest or total > MAX_BYTES:
            with suppress(OSError):
                file.unlink()


def remove_readable_classes() -> None:
    """Earlier releases kept them beside the engine's code, in any of Numba's three places."""
    folders = [Path(__file__).with_name("__pycache__")]
    for root in filter(None, (numba.config.CACHE_DIR, user_cache_dir("numba", appauthor=False))):
        with suppress(OSError):
            folders += Path(root).glob("compiled_*")
    for folder in folders:
        with suppress(OSError):
            for file in folder.glob("entry._entry_*"):
                file.unlink(missing_ok=True)
