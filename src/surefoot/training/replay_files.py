"""A replay in a run folder. Each checkpoint adds one file, with only the rows that are new.

A file is named by the number of the row after its last one. So from the rows that a checkpoint
names, its files are found one after another, backwards. A file is written before its checkpoint,
and deleted only after a checkpoint that no longer needs it, so a kill leaves a whole set.
"""

import warnings
from collections import deque
from pathlib import Path

import numpy as np

from surefoot.core.errors import FileError
from surefoot.core.files import write_atomically, writing
from surefoot.policy.container import StoredData, as_file_error, pack, unpack
from surefoot.training.replay_buffer import ReplayBuffer, Rows
from surefoot.training.run_folder import REPLAY, REPLAY_ROWS


class ReplayFiles:
    """Keeps the files in step with a replay, as it was at the latest `note`."""

    def __init__(self, run_folder: Path, replay: ReplayBuffer) -> None:
        self._folder, self._replay = run_folder / REPLAY, replay
        self._first, self._end = 0, replay.end  # The first checkpoint may be one that was read.
        self._unwritten: list[tuple[int, Rows]] = []  # each with its end
        self._written: deque[int] | None = None  # the ends of the files, in order

    def read(self) -> None:
        """Fill the replay with the rows that a checkpoint has said it holds."""
        replay, end = self._replay, self._replay.end
        if end > replay.first and not self._folder.exists():
            warnings.warn(
                f"{self._folder} is gone, so the run goes on with an empty replay, and will differ "
                "from an unbroken one.",
                stacklevel=1,
            )
            replay.clear()
        while end > replay.first:
            path = self._path(end)
            try:
                rows = unpack(path).tensors
                with as_file_error(path):
                    replay.write_rows(end, rows)
            except FileError as error:
                raise FileError(
                    f"{path} is part of the run's replay, and is missing or cannot be read. "
                    f"Restore it, or delete {self._folder} to go on with an empty replay."
                ) from error
            end -= len(rows["causes"])

    def note(self) -> None:
        """Copy the new rows, since the next update may overwrite some before they are written."""
        replay = self._replay
        self._unwritten.append((replay.end, replay.rows_since(self._end)))
        self._first, self._end = replay.first, replay.end
        self._unwritten = [(end, rows) for end, rows in self._unwritten if end > self._first]

    def write(self) -> None:
        """Call this before a checkpoint is written."""
        written = self._list_files()
        if parts := [rows for _, rows in self._unwritten]:
            joined = {name: np.concatenate([rows[name] for rows in parts]) for name in parts[0]}
            write_atomically(self._path(self._end), pack(StoredData({}, joined)))
            written.append(self._end)
            self._unwritten = []

    def delete_unneeded(self) -> None:
        """Call this after it."""
        written = self._list_files()
        while written and written[0] <= self._first:
            self._delete(written.popleft())

    def _list_files(self) -> deque[int]:
        """The first time, delete any that a kill has left, which are newer than the checkpoint."""
        if self._written is None:
            labels = (path.stem.rpartition("-")[2] for path in self._folder.glob(REPLAY_ROWS))
            self._written = deque(sorted(int(label) for label in labels if label.isdecimal()))
            while self._written and self._written[-1] > self._end:
                self._delete(self._written.pop())
        return self._written

    def _delete(self, end: int) -> None:
        with writing(self._path(end)):
            self._path(end).unlink(missing_ok=True)

    def _path(self, end: int) -> Path:
        return self._folder / REPLAY_ROWS.replace("*", str(end))
