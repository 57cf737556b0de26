"""A model's file: our own format under SB3's file names, or one that SB3 wrote."""

import io
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space

from surefoot.core.errors import FileError, SettingError, require, suggestion
from surefoot.core.files import as_path, write_atomically
from surefoot.engines.networks import MLP, Network
from surefoot.interchange.archives import Archive
from surefoot.interchange.pickles import mapping, number
from surefoot.interchange.sb3_data import decoded
from surefoot.interchange.sb3_model import ACTIVATIONS, MAX_DATA_BYTES, SCHEDULES, read_model
from surefoot.interchange.sb3_preprocessing import MISSING_STATISTICS, add_preprocessing
from surefoot.policy.container import StoredData, as_file_error, is_zip, unpack
from surefoot.policy.file import (
    PolicyFile,
    parse_policy_file,
    policy_file_bytes,
    read_spaces,
    read_training_data,
)
from surefoot.sb3.policy_kwargs import INITIALISATION, stored_form
from surefoot.sb3.schedules import schedule_from_data
from surefoot.training.learner import stored_optimizer
from surefoot.training.run_folder import find_policy_file

_KEY = "sb3"


class MissingFileError(FileError, FileNotFoundError):
    """Scripts catch the built-in error to start a new model."""


class SavedModel(NamedTuple):
    """A file's model. If it has PyTorch modules, it is not `ready` until they are built."""

    path: Path
    algo: str | None
    settings: dict[str, Any]
    spaces: tuple[Space[Any], Space[Any]]
    ready: PolicyFile | None
    stored: StoredData | None = None

    def arguments(self, names: list[str]) -> dict[str, Any]:
        """Those of the constructor's arguments that the file has."""
        with as_file_error(self.path):
            found = {name: self.settings[name] for name in names if name in self.settings}
            return found | {n: schedule_from_data(found[n]) for n in SCHEDULES if n in found}

    def extractor_kwargs(self) -> Any:
        """`features_extractor_kwargs`, with any modules and arrays in them."""
        require("torch", extra="torch", purpose="This model")
        from surefoot.sb3.torch_storage import Reader

        assert self.stored is not None
        training = read_training_data(self.stored)
        assert training is not None
        with as_file_error(self.path):
            return Reader(training.tensors).read(self.settings["extractor_kwargs"])

    def with_modules(self, network: Network) -> PolicyFile:
        assert self.stored is not None
        return parse_policy_file(self.path, self.stored, network)


def save(target: Any, checkpoint: PolicyFile, algo: str, settings: dict[str, Any]) -> None:
    """Write to a binary file, or to a path, which gets .zip if it has no suffix."""
    data = stored_form(settings)
    content = policy_file_bytes(checkpoint.adding({_KEY: {"algo": algo, **data}}, {}))
    if isinstance(target, io.IOBase):
        target.write(content)
    else:
        path = as_path("path", target)
        write_atomically(path if path.suffix else Path(f"{path}.zip"), content)


def load(source: Any) -> SavedModel:
    """Read either kind of file."""
    with _as_file(source) as path:
        if is_zip(path):
            return _imported(path)
        stored = unpack(path)
    with as_file_error(path):
        settings = dict(stored.header.get("training", {}).get(_KEY, {}))
        needs_modules = stored.header["network"]["type"] == "modules" and bool(settings)
        spaces = read_spaces(stored)
    ready = None if needs_modules else parse_policy_file(path, stored, None)
    if ready and not settings:  # from surefoot.train, whose optimiser had other settings
        ready = PolicyFile(ready.policy_state)
    return SavedModel(path, settings.pop("algo", None), settings, spaces, ready, stored)


def policy_kwargs_of(network: Network, stored: dict[str, Any]) -> dict[str, Any]:
    """An MLP's `policy_kwargs`. `stored` are the file's, which say how it was initialised."""
    if not isinstance(network, MLP):
        return {}
    found: dict[str, Any] = {
        k: stored[k] for k, v in INITIALISATION.items() if stored.get(k, v) != v
    }
    found["net_arch"] = {"pi": list(network.actor_layers), "vf": list(network.critic_layers)}
    if network.hidden_size:
        found["lstm_hidden_size"] = network.hidden_size
    if network.activation != "tanh" and (layers := sys.modules.get("torch.nn")):
        name = next(name for name in ACTIVATIONS if ACTIVATIONS[name] == network.activation)
        found["activation_fn"] = getattr(layers, name)
    return found


def _imported(path: Path) -> SavedModel:
    state, algo, settings, adam, lost, was_normalised = read_model(path)
    settings = settings | {"policy_kwargs": _initialisation_in(path), "lost": lost}
    checkpoint = PolicyFile(state, stored_optimizer(adam) if adam else None)
    if was_normalised:
        checkpoint = add_preprocessing(checkpoint, MISSING_STATISTICS)
    spaces = state.observations.space, state.actions.space
    return SavedModel(path, algo, settings, spaces, checkpoint)


def _initialisation_in(path: Path) -> dict[str, Any]:
    """Those of an SB3 model's `policy_kwargs` that its network does not show."""
    with as_file_error(path):
        data = json.loads(Archive(path.read_bytes()).read("data", MAX_DATA_BYTES))
        kwargs = mapping(decoded(data["policy_kwargs"]))
        return {k: type(v)(number(kwargs.get(k, v))) for k, v in INITIALISATION.items()}


@contextmanager
def _as_file(source: Any) -> Iterator[Path]:
    if isinstance(source, io.IOBase):
        with tempfile.TemporaryDirectory() as folder:
            source.seek(0)
            (path := Path(folder, "model")).write_bytes(source.read())
            yield path
        return
    path = as_path("path", source)
    try:
        found = next((p for p in (path, Path(f"{path}.zip")) if p.is_file()), None)
        if found is None and not path.is_dir():
            raise MissingFileError(f"Neither {path} nor {path}.zip exists. Give a saved model.")
        yield found or find_policy_file(path)
    except MissingFileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error


def load_overrides(
    known: list[str], custom: dict[str, Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The settings that `load` was given. Spaces are in the file as data, and need no stand-in."""
    given = {k: v for k, v in custom.items() if k not in ("observation_space", "action_space")}
    if "lr_schedule" in given:
        given.setdefault("learning_rate", given.pop("lr_schedule"))
    if unknown := (given | kwargs).keys() - {*known, "policy_kwargs", "optimizer"}:
        name = unknown.pop()
        raise SettingError(f"load cannot set {name!r}. {suggestion(name, known)}")
    return given | kwargs
