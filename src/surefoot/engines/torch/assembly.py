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
    ACTOR,
    Architecture,
    DenseArchitecture,
    InputUse,
    NetworkSpec,
    Shapes,
    check_size,
    initialise_noise_and_cells,
    orthogonal,
)
from surefoot.engines.entities import EntityArchitecture
from surefoot.engines.networks import CNN, Modules, Network
from surefoot.engines.torch import trial
from surefoot.engines.torch.cnn import ImageTrunk, is_convolved
from surefoot.engines.torch.devices import seeded
from surefoot.engines.torch.entities import EntityModule
from surefoot.engines.torch.modules import (
    ActorCritic,
    AfterTrunk,
    DenseLayers,
    auxiliary_layers,
    flattened,
    structured,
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
        self,
        layout: ObservationLayout,
        heads: tuple[Head, ...],
        network: Network,
        seed: int,
        costs: int = 0,
        has_action_critics: bool = False,
    ) -> None:
        self.layout, self.heads, self.network, self.costs = layout, heads, network, costs
        self.has_action_critics = has_action_critics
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
        initialise_noise_and_cells(self, named, rng)
        return flat, {name: t.numpy().copy() for name, t in untrained(self.template).items()}

    def trace_inputs(self) -> InputUse:
        with seeded(0), torch.enable_grad():
            return trace_inputs(self.template, self.layout)

    def _cnn(self, network: CNN) -> ActorCritic:
        width = network.cnn_features
        trunk = _within_limit(lambda: ImageTrunk(self.layout, width))
        networks = {}
        for name, spec in self.networks.items():
            own: nn.Module | None
            if network.critic_only and not spec.sees_critic_only:
                own = _within_limit(lambda: _actors_own_trunk(self.actor_layout, width))
            else:
                own = copy.deepcopy(trunk) if spec.encoder == "own" else None
            networks[name] = _network(self, spec, width, own)
        shared = trunk if network._shared else nn.Identity()
        return ActorCritic(self, shared, networks, network.critic_only).eval()

    def _users(self, network: Network) -> ActorCritic:
        assert isinstance(network, Modules)
        trunk, actor, critic = _copies(network)
        # With other inputs, a copy of the trunk must size its lazy layers for itself.
        original = copy.deepcopy(trunk) if network.critic_only else trunk
        parts = {}
        for name, spec in self.networks.items():
            end = actor if name == ACTOR else copy.deepcopy(critic)
            own = trunk if name == ACTOR or spec.encoder == "shared" else copy.deepcopy(original)
            parts[name] = self._try(name, own, end), own if spec.encoder == "own" else None, end
        networks = {name: _network(self, self.networks[name], *parts[name]) for name in parts}
        shared = trunk if network._shared else nn.Identity()
        return ActorCritic(self, shared, networks, network.critic_only).eval()

    def _try(self, name: str, trunk: nn.Module | None, end: nn.Module | None) -> int:
        """Run a user's modules, and note whether either is random. Returns the features' width."""
        spec, random = self.networks[name], False
        layout = self.layout if spec.sees_critic_only else self.actor_layout
        features = structured(layout, *trial.sample_rows(layout))
        if trunk is not None:
            features, random = trial.run("trunk", trunk, features)
        width = flattened(features).shape[1]
        if spec.cell:
            features = torch.randn(trial.ROWS, spec.cell_size)
        if end is not None:
            random |= trial.run_end(name, end, features, spec.outputs)
        if random:
            self.random_networks |= {name}
        return width


def module_of(architecture: Architecture) -> ActorCritic:
    """A new module in evaluation mode. Its parameters are yet to be set."""
    if isinstance(architecture, ModuleArchitecture):
        return copy.deepcopy(architecture.template)
    assert isinstance(architecture, DenseArchitecture)
    settings = architecture.network
    networks: dict[str, nn.Module] = {}
    with seeded(0):
        widths = [architecture.inputs, *settings.shared_layers]
        trunk = DenseLayers(widths, settings.activation, None)
        for name, (_, cell, head) in architecture.dense.items():
            if isinstance(architecture, EntityArchitecture):
                networks[name] = EntityModule(architecture, name)
            else:
                features = (cell or head)[0].inputs - head[0].actions
                networks[name] = _network(architecture, architecture.networks[name], features)
    return ActorCritic(architecture, trunk, networks, architecture.critic_only_inputs).eval()


def _network(
    architecture: Architecture,
    spec: NetworkSpec,
    features: int,
    trunk: nn.Module | None = None,
    end: nn.Module | None = None,
) -> nn.Module:
    """Any trunk of its own, any cell, and a user's `end` or else dense layers."""
    if end is None:
        widths = [(spec.cell_size or features) + spec.actions, *spec.layers, spec.outputs]
        activation, normalised = architecture.network.activation, spec.actions > 0
        end = _within_limit(lambda: DenseLayers(widths, activation, spec.last_gain, normalised))
    if kind := spec.cell:
        cell: Any = _within_limit(lambda: Cell(kind, features, spec.cell_size))
        return RecurrentPart(nn.Identity() if trunk is None else trunk, cell, end)
    return end if trunk is None else AfterTrunk(trunk, end)


def _actors_own_trunk(layout: ObservationLayout, width: int) -> nn.Module:
    """The CNN, or one dense layer if every image is the critic's."""
    if any(map(is_convolved, layout.parts)):
        return ImageTrunk(layout, width)
    return DenseLayers([layout.width, width], "relu", None)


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
