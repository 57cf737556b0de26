"""From a policy's name and `policy_kwargs` to one of our networks."""

import importlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Space

from surefoot.config.first_policy import make_initial_policy
from surefoot.core.errors import SettingError, suggestion
from surefoot.core.validators import WIDTHS
from surefoot.engines.architecture import DenseArchitecture
from surefoot.engines.backend import Backend, choose_backend
from surefoot.engines.networks import MLP, Network
from surefoot.envs.probe import EnvInfo
from surefoot.interchange.sb3_model import ACTIVATIONS
from surefoot.policy.state import PolicyState
from surefoot.sb3.common.utils import import_torch
from surefoot.sb3.images import is_image, parts_of
from surefoot.sb3.policy_kwargs import PolicyKwargs
from surefoot.spaces.actions import ActionLayout


def policy_name(model: Any, policy: Any) -> str:
    """The name of one of the model's three policies, given as that or as its class."""
    for class_name, name in model._policies.items():
        if policy == name or _is_theirs(policy, class_name):
            return str(name)
    names = list(model._policies.values())
    if isinstance(policy, str):
        hint = suggestion(policy, names)
        raise SettingError(f"The policy {policy!r} is not one of {type(model).__name__}'s. {hint}")
    raise SettingError(
        f"The policy class {getattr(policy, '__name__', policy)} is not supported. Use {names[0]} "
        "with a features_extractor_class, or surefoot.train with surefoot.Modules."
    )


def first_policy(
    model: Any, name: str, kwargs: PolicyKwargs, observations: Space[Any], actions: Space[Any]
) -> PolicyState:
    """An untrained policy, with weights drawn as SB3 draws them."""
    network = network_for(model, name, kwargs, observations, actions)
    env_info = EnvInfo(observations, actions, masked=model._maskable, vector_size=None)
    config = model._config(network, model.n_steps * model.n_envs)
    state = make_initial_policy(config, env_info, None)
    if isinstance(network, MLP) and not kwargs.ortho_init:
        state = _with_uniform_weights(state, model._rng)
    if network.cell:
        state = _with_uniform_cells(state, model._rng)
    return state


def network_for(
    model: Any, policy: str, kwargs: PolicyKwargs, observations: Space[Any], actions: Space[Any]
) -> Network:
    """An `MLP` if the compiled engine can run this, and otherwise `Modules`."""
    for_dicts = "MultiInputLstmPolicy" if kwargs.lstm_hidden_size else "MultiInputPolicy"
    if isinstance(observations, Dict) != (policy == for_dicts):
        raise SettingError(f"Use {for_dicts} for Dict observations, and for no others.")
    purpose, policy = f"This {policy}", policy.replace("Lstm", "")  # The extractors are the same.
    extractor, activation = kwargs.features_extractor_class, _compiled(kwargs.activation_fn)
    if _only_flattens(extractor):
        kwargs, extractor = kwargs._replace(features_extractor_class=None), None
    nature = _is_theirs(extractor, "NatureCNN") or (policy == "CnnPolicy" and extractor is None)
    actor, critic = _widths(kwargs.net_arch, default=() if nature else (64, 64))
    plain = not (nature or extractor or kwargs.features_extractor_kwargs)
    if plain and activation and not any(map(is_image, parts_of(observations).values())):
        sizes: dict[str, Any] = {"actor_layers": actor, "critic_layers": critic}
        sizes |= kwargs.cell_settings
        return MLP(**sizes, activation=activation, log_std_init=kwargs.log_std_init)

    import_torch(purpose, model._seed)
    from surefoot.sb3.torch_layers import modules_for

    outputs = sum(head.size for head in ActionLayout(actions, rescale=False).heads)
    if model._algo == "trpo":
        kwargs = kwargs._replace(share_features_extractor=False)
    return modules_for(policy, kwargs, observations, (*actor, outputs), (*critic, 1))


def backend_for(network: Network, device: str) -> Backend:
    """As in SB3, a machine without CUDA uses its CPU for "cuda"."""
    if device.startswith("cuda") and not _has_cuda():
        device = "cpu"
    return choose_backend(network, "auto", device)


def keys_unlike(network: Network, kwargs: PolicyKwargs) -> list[str]:
    """The keys of `policy_kwargs` that do not describe this MLP."""
    if not isinstance(network, MLP) or network.shared_layers:
        return ["net_arch"]
    extractor = kwargs.features_extractor_class
    layers = network.actor_layers, network.critic_layers
    agrees = {
        "net_arch": _widths(kwargs.net_arch, default=(64, 64)) == layers,
        "activation_fn": _compiled(kwargs.activation_fn) == network.activation,
        "features_extractor_class": extractor is None or _only_flattens(extractor),
        "features_extractor_kwargs": not kwargs.features_extractor_kwargs,
        "lstm_hidden_size": kwargs.lstm_hidden_size == network.hidden_size,
    }
    return [key for key in agrees if not agrees[key]]


def check_cell(path: Path, network: Network, cell: str | None) -> None:
    """Refuse a policy file whose recurrent cell, or lack of one, is not that of the class."""
    if network.cell == cell:
        return
    if network.cell is None:
        raise SettingError(f"{path} has a policy without memory. Load it with PPO or TRPO.")
    fix = "RecurrentPPO" if network.cell == "lstm" else "surefoot.load"
    raise SettingError(f"{path} has a recurrent policy (cell={network.cell}). Load it with {fix}.")


def _with_uniform_weights(state: PolicyState, rng: np.random.Generator) -> PolicyState:
    """An MLP as `ortho_init=False` starts it: uniform within 1 / √inputs, as PyTorch does."""
    architecture, flat = state.architecture, state.parameters.copy()
    assert isinstance(architecture, DenseArchitecture)
    named = architecture.split(flat)
    for layer in architecture.layers:
        for part in (named[f"{layer.name}.weight"], named[f"{layer.name}.bias"]):
            part[:] = rng.uniform(-1, 1, part.shape) / math.sqrt(layer.inputs)
    return replace(state, parameters=flat)


def _with_uniform_cells(state: PolicyState, rng: np.random.Generator) -> PolicyState:
    """LSTMs as PyTorch starts them: all weights and biases uniform within 1 / √hidden_size."""
    flat, size = state.parameters.copy(), state.architecture.network.hidden_size
    assert size is not None
    for name, part in state.architecture.split(flat).items():
        if name.startswith(("actor.cell.", "critic.cell.")):
            part[:] = rng.uniform(-1, 1, part.shape) / math.sqrt(size)
    return replace(state, parameters=flat)


def with_sequence_length(state: PolicyState, length: int) -> PolicyState:
    """A recurrent policy with another `sequence_length`, on which no parameter depends."""
    return replace(state, architecture=state.architecture.with_settings(sequence_length=length))


def _has_cuda() -> bool:
    try:
        return bool(importlib.import_module("torch").cuda.is_available())
    except ImportError:
        return False


def _only_flattens(extractor: Any) -> bool:
    return _is_theirs(extractor, "FlattenExtractor") or _is_theirs(extractor, "CombinedExtractor")


def _is_theirs(value: Any, name: str) -> bool:
    module = getattr(value, "__module__", None) or ""
    own = module.startswith(("stable_baselines3.", "sb3_contrib.", "surefoot."))
    return own and getattr(value, "__name__", None) == name


def _compiled(activation: Any) -> str | None:
    if activation is None:
        return "tanh"
    if not callable(activation):
        raise SettingError(f"activation_fn must be a class like torch.nn.ReLU, not {activation!r}.")
    own = isinstance(activation, type) and activation.__module__.startswith("torch.nn.")
    return ACTIVATIONS.get(activation.__name__) if own else None


def _widths(net_arch: Any, default: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(net_arch, list) and len(net_arch) == 1 and isinstance(net_arch[0], dict):
        net_arch = net_arch[0]
    if not isinstance(net_arch, dict):
        net_arch = dict.fromkeys(("pi", "vf"), default if net_arch is None else net_arch)
    if unknown := net_arch.keys() - {"pi", "vf"}:
        raise SettingError(f"net_arch has the key {unknown.pop()!r}. Give only pi and vf.")
    actor, critic = (WIDTHS.read("net_arch", net_arch.get(key, ())) for key in ("pi", "vf"))
    return actor, critic
