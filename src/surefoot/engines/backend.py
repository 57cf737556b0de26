"""Which engine runs a network. PyTorch is imported here, and only once it is needed."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from gymnasium import Space

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError, require
from surefoot.core.validators import Validator, choice
from surefoot.engines.architecture import Architecture, DenseArchitecture, initial_parameters
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.entities import EntityArchitecture
from surefoot.engines.networks import MLP, Entities, Network
from surefoot.engines.protocol import Engine
from surefoot.engines.tied_weights import tie_parameters
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.entities import EntityKeys, EntityLayout, row_actions
from surefoot.spaces.observations import ObservationLayout
from surefoot.spaces.symmetry import fit_symmetry


def _to_device(value: Any) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|(cuda|mps)(:\d{1,3})?", name, re.ASCII):
        raise ValueError
    return name


ENGINE = choice("auto", "compiled", "torch")
DEVICE = Validator("cpu, cuda, cuda:N, mps or auto", _to_device)


class Backend(NamedTuple):
    """An engine and its device. With "auto", the compiled engine runs what it can."""

    engine: str
    device: str

    def is_compiled(self, architecture: Architecture) -> TypeGuard[DenseArchitecture]:
        """Whether the compiled engine runs this network."""
        return self.engine != "torch" and isinstance(architecture, DenseArchitecture)


AUTO_ON_CPU = Backend("auto", "cpu")


def choose_backend(network: Network, engine: str, device: str) -> Backend:
    """What the settings `engine` and `device` come to for this network, on this machine."""
    dense, on_cpu = isinstance(network, MLP | Entities), device in ("cpu", "auto")
    if engine == "compiled" and not (dense and on_cpu):
        asked = f"the device {device}" if dense else f"the network {network._name}"
        raise SettingError(
            f"The compiled engine runs MLPs and Entities on the CPU, so it cannot serve {asked}. "
            "Set engine to auto or torch."
        )
    if engine != "torch" and dense and on_cpu:
        return Backend("compiled", "cpu")
    _require_torch(network)
    from surefoot.engines.torch.devices import available

    return Backend("torch", available(device))


def observation_layout(space: Space[Any], network: Network) -> ObservationLayout:
    """How this network reads observations."""
    if isinstance(network, Entities):
        keys = EntityKeys(network.rows, network.present, network.max_rows, network.act_on_rows)
        return EntityLayout(space, keys, network.critic_only)
    images = not isinstance(network, MLP)
    return ObservationLayout(space, images=images, critic_only=network.critic_only)


def make_architecture(
    network: Network,
    observations: ObservationLayout,
    actions: ActionLayout,
    seed: int = 0,
    costs: int = 0,
    has_action_critics: bool = False,
) -> Architecture:
    """The network for these spaces, with a critic for each cost. `seed` is for lazy layers."""
    heads, hidden_from_actor = actions.heads, observations.width - observations.actor_width
    if isinstance(network, Entities):
        assert isinstance(observations, EntityLayout)
        rows = observations.inputs
        return EntityArchitecture(
            inputs=observations.width,
            heads=heads,
            network=network,
            critic_only_inputs=hidden_from_actor,
            costs=costs,
            has_action_critics=has_action_critics,
            rows=rows,
            row_actions=row_actions(actions, rows.count) if network.act_on_rows else None,
        )
    if isinstance(network, MLP):
        symmetry = network.symmetry and fit_symmetry(network.symmetry, observations, actions)
        return DenseArchitecture(
            observations.width,
            heads,
            network,
            hidden_from_actor,
            symmetry,
            costs,
            has_action_critics,
        )
    _require_torch(network)
    from surefoot.engines.torch.assembly import ModuleArchitecture

    return ModuleArchitecture(observations, heads, network, seed, costs, has_action_critics)


def initial_weights(
    architecture: Architecture, rng: np.random.Generator
) -> tuple[Array, dict[str, Array]]:
    """An untrained network's parameters and buffers."""
    if isinstance(architecture, DenseArchitecture):
        return tie_parameters(architecture, initial_parameters(architecture, rng)), {}
    from surefoot.engines.torch.assembly import ModuleArchitecture

    assert isinstance(architecture, ModuleArchitecture)
    return architecture.initial(rng)


def make_engine(
    architecture: Architecture,
    parameters: Array,
    buffers: Mapping[str, Array],
    backend: Backend,
    *,
    optimizer: str = "adam",
    threads: int = 1,
) -> Engine:
    """An engine with a copy of these parameters and buffers. It may keep `threads` cores busy."""
    if backend.is_compiled(architecture):
        return CompiledEngine(architecture, parameters, optimizer=optimizer, threads=threads)
    _require_torch(architecture.network)
    from surefoot.engines.torch.engine import TorchEngine

    return TorchEngine(architecture, parameters, buffers, backend.device, optimizer)


def actor_in_onnx(
    architecture: Architecture, parameters: Array, buffers: Mapping[str, Array], opset: int
) -> bytes:
    """A PyTorch network's actor as a serialised ONNX model."""
    require("onnxscript", extra="torch", purpose="Exporting a PyTorch network")
    from surefoot.engines.torch.export import actor_bytes
    from surefoot.engines.torch.flat_module import FlatModule

    return actor_bytes(FlatModule(architecture, parameters, buffers, "cpu"), opset)


def one_torch_thread() -> AbstractContextManager[None]:
    """Within this, PyTorch's results do not depend on the number of cores."""
    from surefoot.engines.torch.devices import one_thread

    return one_thread()


def _require_torch(network: Network) -> None:
    if isinstance(network, MLP | Entities):
        require("torch", extra="torch", purpose="The torch engine")
    else:
        otherwise = "An MLP (--network mlp) needs no PyTorch."
        require("torch", extra="torch", purpose=f"The network {network._name}", otherwise=otherwise)
