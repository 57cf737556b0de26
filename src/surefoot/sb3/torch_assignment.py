"""Which module `model.policy` is: a new one, or one that a script assigns."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn, optim

from surefoot.core.errors import SettingError
from surefoot.engines.backend import Backend
from surefoot.engines.networks import MLP
from surefoot.engines.optimizers import ADAM_EPSILON
from surefoot.envs.probe import check_spaces
from surefoot.policy.state import PolicyState
from surefoot.sb3.networks import backend_for, first_policy, policy_name
from surefoot.sb3.policy_kwargs import parse_policy_kwargs, refuse_sde
from surefoot.sb3.torch_lstm_policy import RecurrentTorchPolicy
from surefoot.sb3.torch_policy import MaskableTorchPolicy, TorchPolicy


def make_module(
    model: Any, state: PolicyState, backend: Backend, name: str, policy_kwargs: dict[str, Any]
) -> TorchPolicy:
    """The module of this network, which the policy of that `name` builds from `policy_kwargs`."""
    module = _module_class(model)(state, backend)
    module.optimizer = optim.Adam(module.parameters(), model._scheduled.rate, eps=ADAM_EPSILON)
    module.policy_name = name
    module.policy_kwargs = dict(policy_kwargs)
    if not isinstance(network := state.architecture.network, MLP):  # TRPO never shares.
        module.policy_kwargs["share_features_extractor"] = network._shared
    return module


def assign_policy(model: Any, other: Any) -> None:
    """As in SB3, the model takes that policy's layers, optimiser and very weights."""
    old = model._trainer.learner.policy_state
    if not isinstance(other, TorchPolicy):
        module = _convert(model, other)
    elif type(other) is _module_class(model):
        module = other
    else:
        raise SettingError(
            f"The policy that was assigned is of another algorithm than {type(model).__name__}. "
            "Copy what fits with model.policy.load_state_dict."
        )
    check_spaces(old, "the assigned policy", (module.observation_space, module.action_space))
    state = replace(module.policy_state(), actions=old.actions)
    sizes = [(one.architecture.state_size, one.observations.pixel_size) for one in (old, state)]
    if sizes[0] != sizes[1]:
        raise SettingError(
            "The policy that was assigned has another lstm_hidden_size, or reads images in another "
            "way. Make the model with that policy's policy_kwargs."
        )
    network = state.architecture.network
    model._settings()._check(network)
    model._trainer.replace_network(state, backend_for(network, model._asked_device), module)
    model._policy_name = module.policy_name
    model.policy_kwargs = dict(module.policy_kwargs)
    model.device = model._trainer.backend.device
    model._scheduled.rate = module.optimizer.param_groups[0]["lr"]


def _module_class(model: Any) -> type[TorchPolicy]:
    if model._cell:
        return RecurrentTorchPolicy
    return MaskableTorchPolicy if model._maskable else TorchPolicy


def _convert(model: Any, theirs: Any) -> TorchPolicy:
    """One of SB3's policies as our module."""
    name = policy_name(model, type(theirs))  # which refuses any other class
    kwargs = _policy_kwargs_of(theirs)
    parsed = parse_policy_kwargs(kwargs, recurrent=bool(model._cell))
    state = first_policy(model, name, parsed, theirs.observation_space, theirs.action_space)
    backend = backend_for(state.architecture.network, model._asked_device)
    module = make_module(model, state, backend, name, kwargs)
    _take_over(module, theirs)
    return module


def _policy_kwargs_of(theirs: Any) -> dict[str, Any]:
    if getattr(theirs, "use_sde", False):
        raise refuse_sde()
    names = (
        *("net_arch", "activation_fn", "log_std_init", "normalize_images", "squash_output"),
        *("features_extractor_class", "features_extractor_kwargs", "share_features_extractor"),
    )
    kwargs = {name: getattr(theirs, name) for name in names if hasattr(theirs, name)}
    if hasattr(theirs, "lstm_actor"):
        kwargs["lstm_hidden_size"] = theirs.lstm_actor.hidden_size
        kwargs["n_lstm_layers"] = theirs.lstm_actor.num_layers
        for name in ("shared_lstm", "enable_critic_lstm", "lstm_kwargs"):
            kwargs[name] = getattr(theirs, name)
    return copy.deepcopy(kwargs)  # Building a network initialises any module among them.


def _take_over(ours: Any, theirs: Any) -> None:
    """Give our module the weights and the optimiser of SB3's, and have both hold those weights."""
    shapes = [{name: x.shape for name, x in one.state_dict().items()} for one in (ours, theirs)]
    layers = [_describe_layers(one.mlp_extractor) for one in (ours, theirs)]
    if shapes[0] != shapes[1] or layers[0] != layers[1] or "forward" in vars(theirs):
        raise SettingError(
            "The policy that was assigned has other layers than its policy_kwargs give here. Use "
            "features_extractor_class for layers of your own, and load for a MaskablePPO with "
            "MultiBinary actions."
        )
    ours.load_state_dict(theirs.state_dict())
    for name, parameter in theirs.named_parameters():
        ours.get_parameter(name).requires_grad_(parameter.requires_grad)
    ours.optimizer = type(theirs.optimizer)(ours.parameters())
    ours.optimizer.load_state_dict(copy.deepcopy(theirs.optimizer.state_dict()))
    share_weights(theirs, ours)


def share_weights(follower: nn.Module, leader: nn.Module) -> None:
    """Make a module hold the memory of its copy, so that a change in either shows in both."""
    tensors = leader.state_dict()
    for name, tensor in follower.state_dict(keep_vars=True).items():
        if not nn.parameter.is_lazy(tensor):
            tensor.data = tensors[name]


def _describe_layers(module: nn.Module) -> list[list[str]]:
    return [list(map(repr, part.children())) for part in module.children()]
