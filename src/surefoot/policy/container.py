"""A safetensors file with one versioned, checksummed JSON header."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from surefoot.core.arrays import Array
from surefoot.core.errors import FileError, SurefootError

# That of every file that is written. Each earlier one is still read.
FORMAT_VERSION = 6
_KEY = "surefoot"


class StoredData(NamedTuple):
    """What a file holds, not yet interpreted."""

    header: dict[str, Any]
    tensors: dict[str, Array]


def join_pieces(*pieces: StoredData) -> StoredData:
    """The entries of all the pieces together. Each piece has keys of its own."""
    whole = StoredData({}, {})
    for header, tensors in pieces:
        shared = whole.header.keys() & header | whole.tensors.keys() & tensors
        assert not shared, f"Two pieces store {shared}."
        whole.header.update(header)
        whole.tensors.update(tensors)
    return whole


def nested(key: str, piece: StoredData) -> StoredData:
    """A piece of a checkpoint under one key, so that there can be several of its kind."""
    tensors = {f"{key}.{name}": tensor for name, tensor in piece.tensors.items()}
    return StoredData({key: piece.header}, tensors)


def inside(key: str, whole: StoredData) -> StoredData:
    """The inverse of `nested`."""
    own = (name for name in whole.tensors if name.startswith(f"{key}."))
    tensors = {name.removeprefix(f"{key}."): whole.tensors[name] for name in own}
    return StoredData(whole.header[key], tensors)


def json_tensor(value: Any) -> Array:
    """JSON text as uint8, for data that may outgrow the size limit of a header."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def pack(stored: StoredData) -> bytes:
    """A file's bytes."""
    # safetensors writes the wrong values for a view that is not contiguous.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in stored.tensors.items()}
    header = {"format_version": FORMAT_VERSION} | stored.header
    header["checksum"] = _checksum(StoredData(header, tensors))
    return safetensors.numpy.save(tensors, {_KEY: json.dumps(header)})


def unpack(path: Path) -> StoredData:
    """Read a file, and refuse one that is foreign, newer or damaged."""
    try:
        if is_zip(path):
            raise FileError(
                f"{path} is a zip archive, not a policy file. If it is a Stable-Baselines3 model, "
                "convert it with: surefoot import"
            )
        with as_file_error(path), safetensors.safe_open(path, framework="np") as opened:
            header, names = _header(path, opened.metadata() or {}), opened.keys()
            tensors = {name: opened.get_tensor(name) for name in names}
            if header.pop("checksum") != _checksum(StoredData(header, tensors)):
                raise ValueError("its checksum does not match")
    except FileNotFoundError:
        raise FileError(f"{path} does not exist. Give a policy file or a run folder.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}.") from error
    return StoredData(header, tensors)


def is_zip(path: Path) -> bool:
    """Whether a file starts as a zip archive does."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


@contextmanager
def as_file_error(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in making sense of a file into a `FileError` that names it."""
    try:
        yield
    except FileError:
        raise
    except (
        safetensors.SafetensorError,
        SurefootError,
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
        OverflowError,
        RecursionError,
        AssertionError,  # how Gymnasium refuses some spaces
    ) as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else str(error)[:300]
        raise FileError(
            f"{path} is damaged or is not a policy file ({cause}). Give a whole .safetensors file "
            "that Surefoot wrote."
        ) from error


def _header(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    if _KEY not in metadata:
        raise FileError(f"{path} holds tensors but no policy. Give a file that Surefoot wrote.")
    header: dict[str, Any] = json.loads(metadata[_KEY])
    if header["format_version"] > FORMAT_VERSION:
        raise FileError(
            f"{path} has format version {header['format_version']}, and this Surefoot reads up to "
            f"{FORMAT_VERSION}. Upgrade Surefoot."
        )
    return header


def _checksum(stored: StoredData) -> str:
    digest = hashlib.sha256(json.dumps(stored.header).encode())
    for name, tensor in sorted(stored.tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()
