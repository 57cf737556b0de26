"""The `policy_kwargs` that we support, and their form in a file."""

import sys
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError, require, suggestion
from surefoot.core.validators import MAX_WIDTH, whole
from surefoot.engines.optimizers import ADAM_EPSILON
from surefoot.interchange.sb3_model import LSTM_DEFAULTS, unsupported_lstm_option

_LSTM_HIDDEN_SIZE = 256
_ONLY_DEFAULT = {"use_sde": False, "full_std": True, "use_expln": False, "squash_output": False}


class PolicyKwargs(NamedTuple):
    """The `policy_kwargs` that we support. None stands for the policy's default."""

    net_arch: Any = None
    activation_fn: Any = None
    ortho_init: bool = True
    log_std_init: float = 0.0
    features_extractor_class: Any = None
    features_extractor_kwargs: Any = None
    share_features_extractor: bool = True
    normalize_images: bool = True
    lstm_hidden_size: int | None = None  # None unless the policy is recurrent

    @property
    def cell_settings(self) -> dict[str, Any]:
        """The settings that give one of our networks its LSTMs, if it has any."""
        size = self.lstm_hidden_size
        return {"cell": "lstm", "hidden_size": size} if size else {}


def parse_policy_kwargs(policy_kwargs: dict[str, Any], *, recurrent: bool) -> PolicyKwargs:
    """Check `policy_kwargs`. What is not supported is refused, unless it has its default value."""
    if recurrent:
        policy_kwargs = _with_lstm_checked(policy_kwargs)
    elif keys := policy_kwargs.keys() & {"lstm_hidden_size", *LSTM_DEFAULTS}:
        raise SettingError(f"policy_kwargs has {min(keys)}. Remove it, or use RecurrentPPO.")
    rest = {k: v for k, v in policy_kwargs.items() if k not in PolicyKwargs._fields}
    for name, value in rest.items():
        if name == "optimizer_class":
            usual = getattr(value, "__module__", None) == "torch.optim.adam"
        elif name == "optimizer_kwargs":
            usual = value in (None, {"eps": ADAM_EPSILON})
        elif name in _ONLY_DEFAULT:
            usual = value == _ONLY_DEFAULT[name]
        else:
            hint = suggestion(str(name), PolicyKwargs._fields)
            raise SettingError(f"policy_kwargs has the unknown key {name!r}. {hint}")
        if not usual:
            raise SettingError(f"{name}={value!r} in policy_kwargs is not supported. Remove it.")
    return PolicyKwargs(**{k: v for k, v in policy_kwargs.items() if k not in rest})


def _with_lstm_checked(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """With `lstm_hidden_size`, and without the LSTM's other keys, which must be the defaults."""
    if name := unsupported_lstm_option(policy_kwargs):
        raise SettingError(
            f"{name}={policy_kwargs[name]!r} in policy_kwargs is not supported. Remove it: actor "
            "and critic each have one plain LSTM layer."
        )
    size = policy_kwargs.get("lstm_hidden_size", _LSTM_HIDDEN_SIZE)
    others = {key: value for key, value in policy_kwargs.items() if key not in LSTM_DEFAULTS}
    return others | {"lstm_hidden_size": whole(1, MAX_WIDTH).read("lstm_hidden_size", size)}


def refuse_sde() -> SettingError:
    """The error for training with `use_sde`, whose noise our policies do not have."""
    return SettingError(
        "use_sde is not supported in training. Remove it, or keep to SB3 for this. A model that "
        "SB3 trained with it trains on with ordinary Gaussian noise after load(path, env, "
        "use_sde=False)."
    )


def stored_policy_kwargs(parsed: PolicyKwargs) -> dict[str, Any]:
    """Every supported key with its value, for `stored_form`."""
    stored = parsed._asdict()
    if not parsed.lstm_hidden_size:
        del stored["lstm_hidden_size"]
    return stored


def extractor_kwargs_as_data(parsed: PolicyKwargs) -> tuple[Any, dict[str, Array]]:
    """`features_extractor_kwargs` as JSON data, and the arrays of any modules in them."""
    from surefoot.sb3.torch_storage import Writer

    writer = Writer()
    return writer.write(parsed.features_extractor_kwargs), writer.tensors


def stored_form(value: Any) -> Any:
    """`policy_kwargs` as JSON data. A class becomes its name, and any other object is marked."""
    if isinstance(value, dict):
        return {str(key): stored_form(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(stored_form, value))
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, type):
        return {":class": [value.__module__, value.__qualname__]}
    return {":class": ["", type(value).__name__]}


def differing_keys(parsed: PolicyKwargs, stored: dict[str, Any]) -> list[str]:
    """The keys that a file stores with another value. A class may have moved to another module."""
    given = stored_form(stored_policy_kwargs(parsed))
    return [k for k in given if k in stored and _comparable(given[k]) != _comparable(stored[k])]


def _comparable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_comparable, value))
    if not isinstance(value, dict):
        return value
    if ":class" in value:
        return value[":class"][1].rpartition(".")[2]
    return {key: _comparable(part) for key, part in value.items()} or None


def restored(value: Any) -> Any:
    """The reverse. A class must be a layer or an extractor that the program has already loaded."""
    if isinstance(value, list):
        return list(map(restored, value))
    if not isinstance(value, dict):
        return value
    if ":class" not in value:
        return {key: restored(part) for key, part in value.items()}
    module, name = value[":class"]
    torch = require("torch", extra="torch", purpose="This model")
    if module.startswith("stable_baselines3.") and module not in sys.modules:
        module = "surefoot.sb3.torch_layers"  # which has the same extractors
        require(module, extra="torch", purpose="This model")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    is_layer = isinstance(found, type) and issubclass(found, torch.nn.Module)
    if is_layer and (module.startswith("torch.nn.") or hasattr(found, "features_dim")):
        return found
    raise SettingError(
        f"The model was built with {name}, and its file holds no code. Define or import that "
        "before you load it, or give load the same policy_kwargs."
    )
