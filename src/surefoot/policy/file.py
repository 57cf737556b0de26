"""The policy file: tensors and one versioned JSON string, in safetensors.

Reading one unpickles nothing, evaluates nothing and imports nothing that the file names.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from surefoot.core import settings, spaces
from surefoot.core.arrays import Array
from surefoot.core.errors import FileError, SurefootError
from surefoot.core.files import write_atomically
from surefoot.core.network import MLP, Architecture
from surefoot.maths.statistics import RunningMoments
from surefoot.policy.contents import Contents, EnvName
from surefoot.policy.normaliser import Normaliser

FORMAT_VERSION = 1
_KEY = "surefoot"


class TrainingState(NamedTuple):
    """What a checkpoint holds besides its policy."""

    values: dict[str, Any]
    tensors: dict[str, Array]


def write_policy(path: Path, contents: Contents, training: TrainingState | None = None) -> None:
    """Write the file, leaving any older one intact if that fails."""
    tensors = contents.architecture.split(contents.parameters)
    header: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "observation_space": spaces.describe(contents.observations.space),
        "action_space": spaces.describe(contents.actions.space),
        "rescale_actions": contents.actions.rescale,
        "network": {"type": "MLP", **settings.values(contents.architecture.mlp)},
        "normaliser": None,
        "value_scale": contents.value_scale,
        "env": contents.env._asdict() if contents.env else None,
    }
    if contents.normaliser:
        (samples, mean, variance), clip, epsilon = contents.normaliser
        header["normaliser"] = {"samples": samples, "clip": clip, "epsilon": epsilon}
        tensors |= {"normaliser.mean": mean, "normaliser.variance": variance}
    if training:
        header["training"] = training.values
        tensors |= {f"training.{name}": tensor for name, tensor in training.tensors.items()}
    # safetensors writes the wrong values for a view that is not contiguous.
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    write_atomically(path, safetensors.numpy.save(tensors, {_KEY: json.dumps(header)}))


def read_policy(path: Path) -> Contents:
    """Read and check a policy file or a checkpoint."""
    try:
        with path.open("rb") as file:
            if file.read(4) == b"PK\x03\x04":
                raise FileError(f"{path} is a zip archive. Give a .safetensors file from Surefoot.")
        with safetensors.safe_open(path, framework="np") as opened:
            header = _header(path, opened.metadata())
            return _contents(header, opened)
    except FileError:
        raise
    except FileNotFoundError:
        raise FileError(f"{path} does not exist. Give a policy file or a run folder.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (
        safetensors.SafetensorError,
        SurefootError,
        LookupError,
        TypeError,
        ValueError,
        OverflowError,
        AssertionError,  # how Gymnasium refuses some spaces
    ) as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else str(error)
        raise FileError(
            f"{path} is damaged or is not a policy file ({cause}). Give a whole .safetensors file "
            "that Surefoot wrote."
        ) from error


def _header(path: Path, metadata: dict[str, str] | None) -> dict[str, Any]:
    if _KEY not in (metadata := metadata or {}):
        raise FileError(f"{path} holds tensors but no policy. Give a file that Surefoot wrote.")
    header: dict[str, Any] = json.loads(metadata[_KEY])
    if header["format_version"] > FORMAT_VERSION:
        raise FileError(
            f"{path} has format version {header['format_version']}, and this Surefoot reads up to "
            f"{FORMAT_VERSION}. Upgrade Surefoot."
        )
    return header


def _contents(header: dict[str, Any], opened: Any) -> Contents:
    def tensor(name: str, shape: tuple[int, ...]) -> Array:
        found: Array = opened.get_tensor(name)
        if found.shape != shape or not np.isfinite(found).all():
            raise ValueError(f"{name} should be finite and of shape {shape}")
        return found.ravel()

    observations = spaces.ObservationLayout(spaces.rebuild(header["observation_space"]))
    actions = spaces.ActionLayout(
        spaces.rebuild(header["action_space"]), rescale=bool(header["rescale_actions"])
    )
    # Every setting is read from the file, so a change of the defaults cannot change a policy.
    mlp = MLP(**{name: header["network"][name] for name in settings.declarations(MLP)})
    architecture = Architecture(observations.width, actions.heads, mlp)
    parts = [tensor(name, shape) for name, shape in architecture.shapes.items()]

    normaliser = None
    if stored := header["normaliser"]:
        mean, variance = (
            tensor(f"normaliser.{name}", (observations.size,)).astype(np.float64)
            for name in ("mean", "variance")
        )
        moments = RunningMoments(int(stored["samples"]), mean, variance)
        normaliser = Normaliser(moments, float(stored["clip"]), float(stored["epsilon"]))
        if not (variance.min() >= 0 and normaliser.clip > 0 and 0 < normaliser.epsilon < math.inf):
            raise ValueError("the normaliser is out of range")

    env = header["env"]
    return Contents(
        observations,
        actions,
        architecture,
        np.concatenate(parts, dtype=np.float32),
        normaliser,
        float(header["value_scale"]),
        EnvName(str(env["id"]), dict(env["kwargs"])) if env else None,
    )
