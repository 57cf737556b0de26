"""TensorBoard's event files.

They are written by hand, because TensorBoard's own writer needs its whole server installed, and
tensorboardX spends over a second on importing PyTorch wherever that is present.
"""

import math
import secrets
import struct
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from surefoot.core.files import writing
from surefoot.training.metrics_log import is_recorded

# Field numbers and values from TensorFlow's event.proto, summary.proto and tensor.proto.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = 1, 2, 3, 5, 7
_VALUE, _TAG, _SIMPLE_VALUE, _TENSOR, _METADATA = 1, 1, 2, 8, 9
_STATUS, _START = 1, 1
_DTYPE, _STRING, _STRING_VALUE, _PLUGIN_DATA, _PLUGIN_NAME = 1, 7, 8, 1, 1


class EventFile:
    """A new event file in a folder."""

    def __init__(self, folder: Path) -> None:
        name = f"events.out.tfevents.{time.time():.6f}.surefoot-{secrets.token_hex(4)}"
        self._path = folder / name
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._append(0, _nested(_FILE_VERSION, b"brain.Event:2"))

    def write(self, step: int, values: Mapping[str, float | str]) -> None:
        """Numbers and texts, by tag. NaN stands for no value."""
        known = ((tag, v) for tag, v in values.items() if isinstance(v, str) or not math.isnan(v))
        entries = (_nested(_VALUE, _nested(_TAG, tag.encode()) + _value(v)) for tag, v in known)
        self._append(step, _nested(_SUMMARY, b"".join(entries)))

    def restart_at(self, step: int) -> None:
        """Tell readers to drop what earlier files hold from this step on."""
        self._append(step, _nested(_SESSION_LOG, _integer(_STATUS, _START)))

    def _append(self, step: int, body: bytes) -> None:
        event = struct.pack("<Bd", _WALL_TIME << 3 | 1, time.time()) + _integer(_STEP, step) + body
        length = struct.pack("<Q", len(event))
        with writing(self._path), self._path.open("ab") as file:
            file.write(length + _checksum(length) + event + _checksum(event))


class MetricsMirror:
    """Writes each row of metrics.csv as events, in a file that it makes for the first."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder, self._first_step = folder, first_step
        self._events: EventFile | None = None

    def __call__(self, row: Mapping[str, float]) -> None:
        if self._events is None:
            self._events = EventFile(self._folder)
            self._events.restart_at(self._first_step + 1)
        values = {_tag(name): row[name] for name in row if name != "steps"}
        self._events.write(int(row["steps"]), values)


def _tag(column: str) -> str:
    if is_recorded(column):
        return f"recorded/{column}"
    if "/" in column:
        return column
    if column.endswith("_seconds"):
        return f"time/{column}"
    is_of_episodes = column.startswith(("episodes", "mean_", "eval_", "success_"))
    return f"{'episodes' if is_of_episodes else 'update'}/{column}"


def _value(value: float | str) -> bytes:
    if isinstance(value, str):
        tensor = _integer(_DTYPE, _STRING) + _nested(_STRING_VALUE, value.encode())
        plugin = _nested(_PLUGIN_DATA, _nested(_PLUGIN_NAME, b"text"))
        return _nested(_TENSOR, tensor) + _nested(_METADATA, plugin)
    held = value if abs(value) <= _LARGEST else math.copysign(math.inf, value)
    return struct.pack("<Bf", _SIMPLE_VALUE << 3 | 5, held)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _integer(field: int, number: int) -> bytes:
    return _varint(field << 3) + _varint(number)


def _nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _crc_table() -> list[int]:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = np.where(table & 1, table >> 1 ^ np.uint32(0x82F63B78), table >> 1)
    return list(map(int, table))


_CRC_TABLE, _LARGEST = _crc_table(), float(np.finfo(np.float32).max)


def _checksum(content: bytes) -> bytes:
    """CRC-32C, rotated and offset as the record format asks."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
