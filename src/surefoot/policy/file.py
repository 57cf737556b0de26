"""The policy file: tensors and one versioned JSON string, in safetensors.

Reading one unpickles nothing, evaluates nothing and imports nothing that the file names.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from surefoot.core.architecture import Architecture
from surefoot.core.arrays import Array
from surefoot.core.errors import FileError, SettingError, SurefootError
from surefoot.core.files import write_atomically
from surefoot.core.network import MLP, NETWORKS, Modules, Network
from surefoot.core.spaces import ActionLayout, ObservationLayout
from surefoot.core.spaces.description import count_numbers, describe, rebuild
from surefoot.core.spaces.tree import MAX_PIXELS, MAX_SPACE_SIZE
from surefoot.core.wrapping import FRAME_STACK, WRAPPERS, Wrapping
from surefoot.engines import choice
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
    network, tensors = (
        contents.architecture.network,
        contents.architecture.split(contents.parameters),
    )
    tensors |= {f"buffer.{name}": buffer for name, buffer in contents.buffers.items()}
    header: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "observation_space": describe(contents.observations.space),
        "action_space": describe(contents.actions.space),
        "rescale_actions": contents.actions.rescale,
        "action_masks": contents.actions.masked,
        "network": {"type": network._name, **network._storable()},
        "normaliser": None,
        "value_scale": contents.value_scale,
        "env": contents.env._asdict() if contents.env else None,
        **contents.wrapping._asdict(),
    }
    if contents.normaliser:
        (samples, mean, variance), clip, epsilon = contents.normaliser
        header["normaliser"] = {"samples": samples, "clip": clip, "epsilon": epsilon}
        tensors |= {"normaliser.mean": mean, "normaliser.variance": variance}
    if training:
        header["training"] = training.values
        tensors |= {f"training.{name}": tensor for name, tensor in training.tensors.items()}
    # safetensors writes the wrong values for a view that is not contiguous.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    write_atomically(path, safetensors.numpy.save(tensors, {_KEY: json.dumps(header)}))


def read_policy(path: Path, network: Network | None = None) -> Contents:
    """Read and check a policy file or a checkpoint. `network` has the modules that it needs."""
    try:
        with path.open("rb") as file:
            if file.read(4) == b"PK\x03\x04":
                raise FileError(f"{path} is a zip archive. Give a .safetensors file from Surefoot.")
        with safetensors.safe_open(path, framework="np") as opened:
            header = _header(path, opened.metadata())
            return _contents(path, header, opened, network)
    except _NotTheFilesFault as wrapped:
        raise wrapped.args[0] from None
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


def _contents(path: Path, header: dict[str, Any], opened: Any, given: Network | None) -> Contents:
    def tensor(name: str, shape: tuple[int, ...]) -> Array:
        found: Array = opened.get_tensor(name)
        if found.shape != shape or not np.isfinite(found).all():
            raise ValueError(f"{name} should be finite and of shape {shape}")
        return found.ravel()

    network = _network(path, header["network"], given)
    observations = ObservationLayout(
        _space(header["observation_space"]), images=not isinstance(network, MLP)
    )
    actions = ActionLayout(
        _space(header["action_space"]),
        rescale=bool(header["rescale_actions"]),
        masked=bool(header["action_masks"]),
    )
    if not isinstance(network, MLP):
        with _users_own():
            choice.choose_device(network, "torch", "cpu")
    with _users_own() if given else nullcontext():
        architecture = choice.fit(network, observations, actions.heads)
    if isinstance(network, Modules):
        _check_modules(path, architecture, opened)
    parts = [tensor(name, shape) for name, shape in architecture.shapes.items()]
    buffers = {name: opened.get_tensor(f"buffer.{name}") for name in architecture.buffer_shapes}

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
        buffers,
        normaliser,
        float(header["value_scale"]),
        EnvName(str(env["id"]), dict(env["kwargs"])) if env else None,
        Wrapping(
            WRAPPERS.read("wrappers", header["wrappers"]),
            FRAME_STACK.read("frame_stack", header["frame_stack"]),
        ),
    )


class _NotTheFilesFault(Exception):
    """Carries an error in the user's network or installation past the handler for damage."""


@contextmanager
def _users_own() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise _NotTheFilesFault(error) from None


def _space(description: dict[str, Any]) -> Any:
    if count_numbers(description) > MAX_PIXELS + MAX_SPACE_SIZE:
        raise ValueError("a space is larger than any that Surefoot supports")
    return rebuild(description)


def _network(path: Path, stored: dict[str, Any], given: Network | None) -> Network:
    """Every setting is read from the file, so a change of the defaults cannot change a policy."""
    kind = NETWORKS[stored["type"]]
    settings = {name: stored[name] for name in kind()._storable()}
    if kind is not Modules:
        return kind(**settings)
    if not isinstance(given, Modules):
        raise FileError(
            f"{path} holds the weights of your own PyTorch modules, but a file cannot hold their "
            "code. Give them again, in Python: surefoot.load(path, network=...)."
        )
    return Modules(trunk=given.trunk, actor=given.actor, critic=given.critic, **settings)


def _check_modules(path: Path, architecture: Architecture, opened: Any) -> None:
    """Refuse modules that are not those which were trained."""
    buffers = {f"buffer.{name}": shape for name, shape in architecture.buffer_shapes.items()}
    given, names = architecture.shapes | buffers, opened.keys()
    own = (name for name in names if not name.startswith(("normaliser.", "training.")))
    stored = {name: tuple(opened.get_slice(name).get_shape()) for name in own}
    for name in given | stored:
        if given.get(name) != stored.get(name):
            raise FileError(
                f"{name} is {stored.get(name, 'absent')} in {path}, but "
                f"{given.get(name, 'absent')} in the network that you gave. Give the same modules "
                "as in training."
            )
