"""A model's file: our own format under SB3's file names, or one that SB3 wrote."""

import copy
import io
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.spaces import Dict

from surefoot.core.errors import FileError, SettingError, require, suggestion
from surefoot.core.files import as_path, write_atomically
from surefoot.core.validators import choice, whole
from surefoot.engines.networks import MLP, Network
from surefoot.interchange.sb3_model import ACTIVATIONS, INITIALISATION, SCHEDULES, read_model
from surefoot.interchange.sb3_preprocessing import (
    MISSING_STATISTICS,
    NO_PREPROCESSING,
    Preprocessing,
    add_preprocessing,
    split_preprocessing,
)
from surefoot.policy.container import StoredData, as_file_error, is_zip, unpack
from surefoot.policy.file import (
    PolicyFile,
    parse_policy_file,
    policy_file_bytes,
    read_spaces,
    read_training_data,
)
from surefoot.sb3 import networks
from surefoot.sb3.policy_kwargs import (
    differing_keys,
    extractor_kwargs_as_data,
    refuse_sde,
    restored,
    stored_form,
    stored_policy_kwargs,
)
from surefoot.sb3.preprocessing import WrapperStack
from surefoot.sb3.schedules import schedule_as_data, schedule_from_data
from surefoot.training.run_folder import find_policy_file

_KEY = "sb3"
CLASS_NAMES = {
    "ppo": "PPO",
    "trpo": "TRPO",
    "maskable_ppo": "MaskablePPO",
    "recurrent_ppo": "RecurrentPPO",
}
_COUNTERS = ("num_timesteps", "_n_updates", "_current_progress_remaining", "n_envs")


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


class LostSettings:
    """The settings that a file could not give back. A model acts without them, but cannot train."""

    def __init__(self, model: Any, sentences: dict[str, str]) -> None:
        self._model = model
        self._sentences = sentences
        self._stand_ins = {name: self._present_value(name) for name in sentences}

    def remaining(self) -> dict[str, str]:
        """A sentence for each setting that the script has not assigned since."""
        unchanged = (n for n, value in self._stand_ins.items() if self._present_value(n) is value)
        return {name: self._sentences[name] for name in unchanged}

    def refuse_training(self) -> None:
        if lost := self.remaining():
            raise SettingError(f"This model would not train as it did. {_describe_lost(lost)}")

    def _present_value(self, name: str) -> Any:
        return getattr(self._model, "lr_schedule" if name == "learning_rate" else name, None)


def save_model(model: Any, target: Any, excluded: Any) -> None:
    """Write to a binary file, or to a path, which gets .zip if it has no suffix."""
    names = [name for name in (*model._setting_names(), *_COUNTERS) if name not in excluded]
    settings = {name: getattr(model, name) for name in names}
    settings["policy"] = model._policy_name
    if settings.get("tensorboard_log"):
        settings["tensorboard_log"] = str(settings["tensorboard_log"])
    lost = model._lost_settings.remaining()
    for name, schedule in model._scheduled.schedules().items():
        if name in excluded:
            continue
        try:
            settings[name] = schedule_as_data(schedule)
        except Exception as error:  # The function may raise anything, and the weights matter more.
            settings[name] = float(model._scheduled.latest(name))
            lost[name] = f"Its {name} is a function, and is replaced by {settings[name]}."
            warnings.warn(
                f"The {name} schedule cannot be saved as a table ({type(error).__name__}: "
                f"{error}). To train on from this file, give it to load as {name}=.",
                stacklevel=3,
            )
    settings["lost"] = lost
    file = add_preprocessing(model._trainer.to_file(), _preprocessing_of(model))
    if "policy_kwargs" not in excluded:
        kwargs = model._parse_policy_kwargs()
        settings["policy_kwargs"] = stored_policy_kwargs(kwargs)
        if kwargs.features_extractor_kwargs:
            settings["extractor_kwargs"], tensors = extractor_kwargs_as_data(kwargs)
            file = file.adding({}, tensors)
    content = policy_file_bytes(
        file.adding({_KEY: {"algo": model._algo, **stored_form(settings)}}, {})
    )
    if isinstance(target, io.IOBase):
        target.write(content)
    else:
        path = as_path("path", target)
        write_atomically(path if path.suffix else Path(f"{path}.zip"), content)


def load_model(
    cls: Any, source: Any, env: Any, device: Any, custom: dict[str, Any], kwargs: dict[str, Any]
) -> Any:
    """The body of `load`."""
    given = _given_settings(cls._setting_names(), custom, kwargs)
    saved = _read(source)
    _check_class(cls, saved)
    if given.get("use_sde") and not saved.settings.get("use_sde"):
        raise refuse_sde()
    with as_file_error(saved.path):
        sentences = dict(saved.settings.get("lost", {}))
        lost = {str(name): str(sentences[name]) for name in sentences if name not in given}
    choice("adam").read("optimizer", given.pop("optimizer", "adam"))

    inputs = "MultiInput" if isinstance(saved.spaces[0], Dict) else "Mlp"
    policy = saved.settings.get("policy", f"{inputs}LstmPolicy" if cls._cell else f"{inputs}Policy")
    arguments = saved.arguments(cls._setting_names()) | given
    model = cls(policy, None, device=device, _init_setup_model=False, **arguments)
    vars(model).update({name: saved.settings[name] for name in _COUNTERS if name in saved.settings})
    with as_file_error(saved.path):
        whole(0).read("num_timesteps", model.num_timesteps)
        if "learning_rate" not in given:  # Then it is a table or a constant, and has no state.
            model._scheduled.rate = model.lr_schedule(float(model._current_progress_remaining))
    model._seed_and_attach(env)
    # As in SB3, `custom_objects` replaces what the file holds, and a keyword must equal it.
    if "policy_kwargs" in (given if saved.ready else kwargs):
        _check_policy_kwargs(model, saved)
    _restore_network(model, saved)
    if env is not None:
        model._check_env(model.env)
    model._lost_settings = LostSettings(model, lost)
    if lost and saved.stored is None:  # Our own `save` has warned already.
        warnings.warn(f"{saved.path} acts as it did. {_describe_lost(lost)}", stacklevel=3)
    return model


def set_parameters(model: Any, given: Any, exact_match: bool, device: Any) -> None:
    """The body of `set_parameters`."""
    if not isinstance(given, dict):  # The file's seed must not reach the global generators.
        given = model.load(given, device=device, seed=None).get_parameters()
    if unknown := given.keys() - {"policy", "policy.optimizer"}:
        raise SettingError(
            f"set_parameters cannot set {unknown.pop()!r}. Give 'policy' and 'policy.optimizer'."
        )
    if "policy" in given:
        model.policy.load_state_dict(given["policy"], strict=exact_match)
    elif exact_match:
        raise SettingError("set_parameters needs the key 'policy', as get_parameters gives it.")
    if "policy.optimizer" in given:  # PyTorch would share the moments with their source.
        model.policy.optimizer.load_state_dict(copy.deepcopy(given["policy.optimizer"]))
        model._scheduled.rate = model.policy.optimizer.param_groups[0]["lr"]


def _preprocessing_of(model: Any) -> Preprocessing:
    """That of the wrappers which the weights were last trained in.

    Before any training, it is the loaded file's. The present environment supplies what that lacks.
    """
    state = model._trainer.learner.policy_state
    loaded: Preprocessing = model._loaded_preprocessing
    wrappers: WrapperStack | None = model._trainer.wrappers
    has_statistics = loaded == MISSING_STATISTICS and model.get_vec_normalize_env() is not None
    if (
        wrappers is None
        and model.env is not None
        and (loaded == NO_PREPROCESSING or has_statistics)
    ):
        wrappers = WrapperStack(model.env)
    return loaded if wrappers is None else wrappers.preprocessing(state)


def _describe_lost(lost: dict[str, str]) -> str:
    suggested = {"optimizer": '"adam"', "rollout_buffer_class": None, "rollout_buffer_kwargs": None}
    keywords = ", ".join(f"{name}={suggested.get(name, '...')}" for name in lost)
    return f"{' '.join(lost.values())} To train on, choose with load(path, env, {keywords})."


def _check_class(cls: Any, saved: SavedModel) -> None:
    if saved.ready and saved.ready.policy_state.architecture.has_action_critics:
        raise SettingError(
            f"{saved.path} was trained by Pathwise, and has no critic of the kind that "
            f"{cls.__name__} needs. Load it with surefoot.load, or give it to surefoot.train as "
            "start_from."
        )
    if saved.algo is None and saved.ready:
        state = saved.ready.policy_state
        networks.check_cell(saved.path, state.architecture.network, cls._cell)
        if state.actions.masked and state.actions.mask_key is None and not cls._maskable:
            fix = "surefoot.load" if cls._cell else "MaskablePPO"
            raise SettingError(f"{saved.path} was trained with action masks. Load it with {fix}.")
    if saved.algo not in (None, cls._algo):
        other = CLASS_NAMES.get(str(saved.algo), "another algorithm")
        raise SettingError(f"{saved.path} is a model of {other}. Load it with that class.")


def _check_policy_kwargs(model: Any, saved: SavedModel) -> None:
    """Refuse `policy_kwargs` that are not those of the saved network."""
    parsed = model._parse_policy_kwargs()
    differing = []
    if saved.ready:
        differing = networks.keys_unlike(saved.ready.policy_state.architecture.network, parsed)
    with as_file_error(saved.path):
        keys = differing_keys(parsed, saved.settings.get("policy_kwargs", {}))
    differing += [key for key in keys if key in INITIALISATION or not saved.ready]
    if differing:
        raise SettingError(
            f"policy_kwargs differs from the saved model's in {', '.join(differing)}. A saved "
            "network cannot be changed, so leave policy_kwargs out, or give the same."
        )


def _restore_network(model: Any, saved: SavedModel) -> None:
    if not model.policy_kwargs:
        model.policy_kwargs = _saved_policy_kwargs(saved)
    file = saved.ready
    if file is None:
        kwargs = model._parse_policy_kwargs()
        network = networks.network_for(model, model._policy_name, kwargs, *saved.spaces)
        assert saved.stored is not None
        file = parse_policy_file(saved.path, saved.stored, network)
    with as_file_error(saved.path):
        file, model._loaded_preprocessing = split_preprocessing(file)
        model._start_trainer(file)


def _saved_policy_kwargs(saved: SavedModel) -> dict[str, Any]:
    stored = saved.settings.get("policy_kwargs", {})
    if saved.ready:
        with as_file_error(saved.path):
            return _mlp_policy_kwargs(saved.ready.policy_state.architecture.network, stored)
    if "extractor_kwargs" not in saved.settings:
        return dict(restored(stored))
    kwargs = dict(restored(stored | {"features_extractor_kwargs": None}))
    return kwargs | {"features_extractor_kwargs": saved.extractor_kwargs()}


def _read(source: Any) -> SavedModel:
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


def _mlp_policy_kwargs(network: Network, stored: dict[str, Any]) -> dict[str, Any]:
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
    settings = settings | {"lost": lost}
    checkpoint = PolicyFile(state, StoredData(*adam.stored()) if adam else None)
    if was_normalised:
        checkpoint = add_preprocessing(checkpoint, MISSING_STATISTICS)
    spaces = state.observations.space, state.actions.space
    return SavedModel(path, algo, settings, spaces, checkpoint)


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


def _given_settings(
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
