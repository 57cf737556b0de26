"""From a model to what its file holds, and back."""

import copy
import warnings
from typing import Any

from gymnasium.spaces import Dict

from surefoot.core.errors import SettingError
from surefoot.core.validators import choice, whole
from surefoot.interchange.sb3_preprocessing import (
    MISSING_STATISTICS,
    NO_PREPROCESSING,
    Preprocessing,
    add_preprocessing,
    split_preprocessing,
)
from surefoot.policy.container import as_file_error
from surefoot.sb3 import networks, storage
from surefoot.sb3.policy_kwargs import (
    INITIALISATION,
    differing_keys,
    extractor_kwargs_as_data,
    restored,
    stored_policy_kwargs,
)
from surefoot.sb3.preprocessing import WrapperStack
from surefoot.sb3.schedules import schedule_as_data
from surefoot.sb3.sde import refuse_sde

CLASS_NAMES = {
    "ppo": "PPO",
    "trpo": "TRPO",
    "maskable_ppo": "MaskablePPO",
    "recurrent_ppo": "RecurrentPPO",
}
_COUNTERS = ("num_timesteps", "_n_updates", "_current_progress_remaining", "n_envs")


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
    """The body of `save`."""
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
    storage.save(target, file, model._algo, settings)


def load_model(
    cls: Any, source: Any, env: Any, device: Any, custom: dict[str, Any], kwargs: dict[str, Any]
) -> Any:
    """The body of `load`."""
    given = storage.load_overrides(cls._setting_names(), custom, kwargs)
    saved = storage.load(source)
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


def _check_class(cls: Any, saved: storage.SavedModel) -> None:
    if saved.algo is None and saved.ready:
        state = saved.ready.policy_state
        networks.check_cell(saved.path, state.architecture.network, cls._cell)
        if state.actions.masked and state.actions.mask_key is None and not cls._maskable:
            fix = "surefoot.load" if cls._cell else "MaskablePPO"
            raise SettingError(f"{saved.path} was trained with action masks. Load it with {fix}.")
    if saved.algo not in (None, cls._algo):
        other = CLASS_NAMES.get(str(saved.algo), "another algorithm")
        raise SettingError(f"{saved.path} is a model of {other}. Load it with that class.")


def _check_policy_kwargs(model: Any, saved: storage.SavedModel) -> None:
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


def _restore_network(model: Any, saved: storage.SavedModel) -> None:
    if not model.policy_kwargs:
        model.policy_kwargs = _saved_policy_kwargs(saved)
    file = saved.ready
    if file is None:
        kwargs = model._parse_policy_kwargs()
        file = saved.with_modules(model._build_network(model._policy_name, kwargs, *saved.spaces))
    with as_file_error(saved.path):
        file, model._loaded_preprocessing = split_preprocessing(file)
        model._start_trainer(file)


def _saved_policy_kwargs(saved: storage.SavedModel) -> dict[str, Any]:
    stored = saved.settings.get("policy_kwargs", {})
    if saved.ready:
        with as_file_error(saved.path):
            return storage.policy_kwargs_of(saved.ready.policy_state.architecture.network, stored)
    if "extractor_kwargs" not in saved.settings:
        return dict(restored(stored))
    kwargs = dict(restored(stored | {"features_extractor_kwargs": None}))
    return kwargs | {"features_extractor_kwargs": saved.extractor_kwargs()}
