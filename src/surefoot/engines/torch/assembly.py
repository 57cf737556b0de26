"""From a network's settings to a module, and its first parameters."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.engines.architecture import (
    ACTOR_GAIN,
    CRITIC_GAIN,
    Architecture,
    DenseArchitecture,
    InputUse,
    Shapes,
    check_size,
    initialise_noise_and_cells,
    orthogonal,
)
from surefoot.engines.networks import CNN, Modules, Network
from surefoot.engines.torch import trial
from surefoot.engines.torch.cnn import ImageTrunk, is_convolved
from surefoot.engines.torch.devices import seeded
from surefoot.engines.torch.modules import (
    ActorCritic,
    DenseLayers,
    auxiliary_layers,
    flattened,
    trainable,
    untrained,
)
from surefoot.engines.torch.recurrent import Cell, RecurrentPart
from surefoot.engines.torch.sharing import trace_inputs
from surefoot.maths.distributions import Head
from surefoot.spaces.observations import ObservationLayout


class ModuleArchitecture(Architecture):
    """A `CNN` or `Modules` fitted to an environment. Engines work on copies of `template`."""

    def __init__(
        self, layout: ObservationLayout, heads: tuple[Head, ...], network: Network, seed: int
    ) -> None:
        self.layout, self.heads, self.network = layout, heads, network
        self.actor_layout = ObservationLayout(layout.without_critic_only(layout.space), images=True)
        with seeded(seed), torch.no_grad():
            self.template = self._cnn(network) if isinstance(network, CNN) else self._users(network)
        acting = nn.Sequential(self.template.trunk, self.template.actor)
        self.actor_has_auxiliary_loss = bool(auxiliary_layers(acting))
        check_size(self.size)

    @cached_property
    def shapes(self) -> Shapes:
        return {name: tuple(p.shape) for name, p in trainable(self.template).items()}

    @property
    def buffer_shapes(self) -> Shapes:
        return {name: tuple(tensor.shape) for name, tensor in untrained(self.template).items()}

    def initial(self, rng: np.random.Generator) -> tuple[Array, dict[str, Array]]:
        """Parameters and buffers: orthogonal in our layers, and as they came in a user's."""
        flat = np.empty(self.size, np.float32)
        named = self.split(flat)
        for name, parameter in trainable(self.template).items():
            named[name][...] = parameter.detach().numpy()
        for name, layer in self.template.named_modules():
            if gain := vars(layer).get("orthogonal_gain"):
                weight = named[f"{name}.weight"]
                matrix = orthogonal(len(weight), weight[0].size, rng)
                weight[:], named[f"{name}.bias"][:] = gain * matrix.reshape(weight.shape), 0
        initialise_noise_and_cells(self.network, named, rng)
        return flat, {name: t.numpy().copy() for name, t in untrained(self.template).items()}

    def trace_inputs(self) -> InputUse:
        with seeded(0), torch.enable_grad():
            return trace_inputs(self.template, self.layout, self.state_size)

    def _cnn(self, network: CNN) -> ActorCritic:
        width = network.cnn_features
        critics = _within_limit(lambda: ImageTrunk(self.layout, width))
        actors = critics if network._shared else copy.deepcopy(critics)
        if network.critic_only:
            actors = _within_limit(lambda: _actors_own_trunk(self.actor_layout, width))
        ends = _actor_end(self, width), _critic_end(self, width)
        return self._joined((actors, critics), (width, width), *ends)

    def _users(self, network: Network) -> ActorCritic:
        assert isinstance(network, Modules)
        trunk, actor, critic = _copies(network)
        critics = trunk
        if network.critic_only:  # The trunks get different inputs, so each sizes its lazy layers.
            critics = copy.deepcopy(trunk)
        actor_width, self.random_actor = self._try(self.actor_layout, trunk, "actor", actor)
        if not (network._shared or network.critic_only):
            critics = copy.deepcopy(trunk)
        critic_width, self.random_critic = self._try(self.layout, critics, "critic", critic)
        actor = _actor_end(self, actor_width) if actor is None else actor
        critic = _critic_end(self, critic_width) if critic is None else critic
        return self._joined((trunk, critics), (actor_width, critic_width), actor, critic)

    def _try(
        self, layout: ObservationLayout, trunk: nn.Module | None, role: str, end: nn.Module | None
    ) -> tuple[int, bool]:
        """Run a user's modules. Returns the features' width, and whether either is random."""
        features, random = trial.sample_batch(layout), False
        if trunk is not None:
            features, random = trial.run("trunk", trunk, features)
        width = flattened(features).shape[1]
        if self.network.hidden_size:
            features = torch.randn(trial.ROWS, self.network.hidden_size)
        if end is not None:
            random |= trial.run_end(role, end, features, self.outputs if role == "actor" else 1)
        return width, random

    def _joined(
        self, trunks: tuple[Any, Any], widths: tuple[int, int], actor: nn.Module, critic: nn.Module
    ) -> ActorCritic:
        """`trunks` and `widths` are the actor's and the critic's."""
        network, shared = self.network, nn.Identity()
        if network._shared:
            shared, trunks = trunks[0], (None, None)
        actor = _part(network, trunks[0], widths[0], actor)
        critic = _part(network, trunks[1], widths[1], critic)
        noisy = len(self.gaussian_outputs)
        return ActorCritic(shared, actor, critic, noisy, network.critic_only).eval()


def module_of(architecture: Architecture) -> ActorCritic:
    """A new module in evaluation mode. Its parameters are yet to be set."""
    if isinstance(architecture, ModuleArchitecture):
        return copy.deepcopy(architecture.template)
    assert isinstance(architecture, DenseArchitecture)
    network, critic_only = architecture.network, architecture.critic_only_inputs
    widths = [architecture.inputs, *network.shared_layers]
    actor_width, critic_width = widths[-1] - critic_only, widths[-1]
    with seeded(0):
        trunk = DenseLayers(widths, network.activation, None)
        actor = _part(network, None, actor_width, _actor_end(architecture, actor_width))
        critic = _part(network, None, critic_width, _critic_end(architecture, critic_width))
    return ActorCritic(trunk, actor, critic, len(architecture.gaussian_outputs), critic_only).eval()


def _part(network: Network, trunk: nn.Module | None, features: int, end: nn.Module) -> nn.Module:
    """The actor or the critic: any trunk of its own, any cell, and its end."""
    kind, size = network.cell, network.hidden_size
    if kind and size:
        cell: Any = _within_limit(lambda: Cell(kind, features, size))
        return RecurrentPart(nn.Identity() if trunk is None else trunk, cell, end)
    return end if trunk is None else nn.Sequential(trunk, end)


def _actors_own_trunk(layout: ObservationLayout, width: int) -> nn.Module:
    """The CNN, or one dense layer if every image is the critic's."""
    if any(map(is_convolved, layout.parts)):
        return ImageTrunk(layout, width)
    return DenseLayers([layout.width, width], "relu", None)


def _actor_end(architecture: Architecture, features: int) -> nn.Module:
    network = architecture.network
    widths = [network.hidden_size or features, *network.actor_layers, architecture.outputs]
    return _within_limit(lambda: DenseLayers(widths, network.activation, ACTOR_GAIN))


def _critic_end(architecture: Architecture, features: int) -> nn.Module:
    network = architecture.network
    widths = [network.hidden_size or features, *network.critic_layers, 1]
    return _within_limit(lambda: DenseLayers(widths, network.activation, CRITIC_GAIN))


def _within_limit(build: Callable[[], nn.Module]) -> nn.Module:
    """Count the parameters before any is allocated."""
    with torch.device("meta"):
        check_size(sum(parameter.numel() for parameter in build().parameters()))
    return build()


def _copies(network: Modules) -> list[Any]:
    """The trunk, actor and critic, copied so that training leaves the user's own alone."""
    given = [network.trunk, network.actor, network.critic]
    owned = [id(p) for module in given if module is not None for p in module.parameters()]
    if len(set(owned)) < len(owned):
        raise SettingError(
            "Two of the trunk, the actor and the critic have parameters in common. Give the shared "
            "layers once, as the trunk."
        )
    try:
        return [m if m is None else copy.deepcopy(m).to("cpu", torch.float32) for m in given]
    except Exception as error:
        raise SettingError(
            f"The network cannot be copied ({error}). Give modules that copy.deepcopy accepts."
        ) from error
