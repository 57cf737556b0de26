"""A network fitted to an environment: the order of its parameters, and their first values."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.engines.networks import CELLS, MLP, Network
from surefoot.maths.distributions import Head, HeadKind

MAX_PARAMETERS = 100_000_000

HIDDEN_GAIN = math.sqrt(2)
ACTOR_GAIN = 0.01  # The first policy then barely depends on the observation.
CRITIC_GAIN = 1.0

Shapes = dict[str, tuple[int, ...]]


class InputUse(NamedTuple):
    """How a network reads the observed numbers, as far as that bears on normalising them."""

    groups: Array | None = None  # a label for each, the same for those that reach the same weights
    indices: tuple[int, ...] = ()  # the columns that it only looks up or compares


class Architecture:
    """Parameters travel as one flat float32 vector: trunk, actor, log std, critic."""

    heads: tuple[Head, ...]
    network: Network
    random_actor: bool = False  # whether its outputs vary from call to call in training
    random_critic: bool = False
    actor_has_auxiliary_loss: bool = False

    @cached_property
    def shapes(self) -> Shapes:
        """Each parameter's shape, in the order of the flat vector."""
        raise NotImplementedError

    @property
    def buffer_shapes(self) -> Shapes:
        """The shapes of what a network holds but no gradient moves, such as running statistics."""
        return {}

    @cached_property
    def outputs(self) -> int:
        """The width of the actor's last layer."""
        return sum(head.size for head in self.heads)

    @cached_property
    def action_size(self) -> int:
        """How many numbers a sampled action has."""
        return sum(head.action_size for head in self.heads)

    @cached_property
    def mask_size(self) -> int:
        """How many flags an action mask has."""
        return sum(head.mask_size for head in self.heads)

    @property
    def state_size(self) -> int:
        """How many numbers a recurrent cell carries from step to step. 0 if there is none."""
        return self.network._state_size

    @cached_property
    def gaussian_outputs(self) -> list[int]:
        """Which of the actor's outputs are means, each with a log standard deviation."""
        kinds = [head.kind for head in self.heads for _ in range(head.size)]
        return [output for output, kind in enumerate(kinds) if kind == HeadKind.GAUSSIAN]

    @cached_property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def groups(self) -> dict[str, slice]:
        """The flat vector's three parts. A shared trunk belongs to "actor"."""
        sizes = (math.prod(s) for name, s in self.shapes.items() if name.startswith("critic."))
        critic_start = self.size - sum(sizes)
        log_std_start = critic_start - len(self.gaussian_outputs)
        return {
            "actor": slice(0, log_std_start),
            "log_std": slice(log_std_start, critic_start),
            "critic": slice(critic_start, self.size),
        }

    @cached_property
    def actor_size(self) -> int:
        """The length of "actor" and "log_std" together, which decide the action distribution."""
        return int(self.groups["log_std"].stop)

    def trace_inputs(self) -> InputUse:
        """In dense layers, each observed number has weights of its own."""
        return InputUse()

    def split(self, flat: Array) -> dict[str, Array]:
        """Named views of a flat vector."""
        named, start = {}, 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            named[name], start = flat[start:end].reshape(shape), end
        return named


def check_size(parameters: int) -> None:
    """Refuse a network that is too large."""
    if parameters > MAX_PARAMETERS:
        raise SettingError(
            f"The network would have {parameters:,} parameters and the limit is "
            f"{MAX_PARAMETERS:,}. Use fewer or narrower layers."
        )


class Dense(NamedTuple):
    """One layer, named as in "actor.0". Each part's last layer is linear, except the trunk's.

    A recurrent cell has two linear layers: from its input to its gates, and from h to its gates.
    """

    name: str
    inputs: int
    outputs: int
    hidden: bool


@dataclass(frozen=True)
class DenseArchitecture(Architecture):
    """An `MLP`, which either engine can run. Weights are (outputs, inputs), as in PyTorch."""

    inputs: int
    heads: tuple[Head, ...]
    network: MLP
    critic_only_inputs: int = 0  # They are the last of the inputs.

    def __post_init__(self) -> None:
        check_size(self.size)

    @property
    def trunk(self) -> list[Dense]:
        """The layers that feed both actor and critic."""
        return _chain("trunk", [self.inputs, *self.network.shared_layers], ends_linear=False)

    @property
    def actor(self) -> list[Dense]:
        """The layers from the features to the action distribution."""
        features = self._features - self.critic_only_inputs
        return self._part("actor", features, [*self.network.actor_layers, self.outputs])

    @property
    def critic(self) -> list[Dense]:
        """The layers from the features to the value."""
        return self._part("critic", self._features, [*self.network.critic_layers, 1])

    def _part(self, name: str, features: int, widths: list[int]) -> list[Dense]:
        cell, size = self.network.cell, self.network.hidden_size
        if not (cell and size):
            return _chain(name, [features, *widths])
        gates = CELLS[cell].gates * size
        return [
            Dense(f"{name}.cell.input", features, gates, hidden=False),
            Dense(f"{name}.cell.hidden", size, gates, hidden=False),
            *_chain(f"{name}.head", [size, *widths]),
        ]

    @property
    def _features(self) -> int:
        return (self.inputs, *self.network.shared_layers)[-1]

    @cached_property
    def shapes(self) -> Shapes:
        log_std = {"log_std": (len(self.gaussian_outputs),)} if self.gaussian_outputs else {}
        return _shapes(self.trunk + self.actor) | log_std | _shapes(self.critic)


def _chain(part: str, widths: list[int], *, ends_linear: bool = True) -> list[Dense]:
    last = len(widths) - 2
    return [
        Dense(f"{part}.{i}", widths[i], widths[i + 1], hidden=i < last or not ends_linear)
        for i in range(last + 1)
    ]


def _shapes(layers: list[Dense]) -> Shapes:
    shapes: Shapes = {}
    for layer in layers:
        shapes[f"{layer.name}.weight"] = (layer.outputs, layer.inputs)
        shapes[f"{layer.name}.bias"] = (layer.outputs,)
    return shapes


def initial_parameters(architecture: DenseArchitecture, rng: np.random.Generator) -> Array:
    """Orthogonal weights and zero biases, as one flat vector."""
    flat = np.zeros(architecture.size, np.float32)
    named = architecture.split(flat)
    for layers, last_gain in (
        (architecture.trunk + architecture.actor, ACTOR_GAIN),
        (architecture.critic, CRITIC_GAIN),
    ):
        for layer in (layer for layer in layers if ".cell." not in layer.name):
            gain = HIDDEN_GAIN if layer.hidden else last_gain
            named[f"{layer.name}.weight"][:] = gain * orthogonal(layer.outputs, layer.inputs, rng)
    initialise_noise_and_cells(architecture.network, named, rng)
    return flat


def initialise_noise_and_cells(
    network: Network, named: dict[str, Array], rng: np.random.Generator
) -> None:
    """Set log σ, and the parameters of any recurrent cells.

    The second gate says how much of the state is kept. Its biases give the units memories from 2
    steps up to the sequence length (Tallec and Ollivier 2018, arXiv 1804.11188).
    """
    if "log_std" in named:
        named["log_std"][:] = network.log_std_init
    if not (network.hidden_size and network.sequence_length):
        return
    size, keeping = network.hidden_size, math.log(network.sequence_length)
    for cell in ("actor.cell", "critic.cell"):
        from_input, from_hidden = named[f"{cell}.input.weight"], named[f"{cell}.hidden.weight"]
        gates, inputs = from_input.shape
        from_input[:] = math.sqrt(max(1, gates / inputs)) * orthogonal(gates, inputs, rng)
        from_hidden[:] = orthogonal(gates, size, rng)
        bias = named[f"{cell}.input.bias"]
        bias[:] = named[f"{cell}.hidden.bias"][:] = 0
        bias[size : 2 * size] = np.linspace(0, keeping, size)
        if network.cell == "lstm":  # Its input gate admits as much as it forgets.
            bias[:size] = -bias[size : 2 * size]


def orthogonal(rows: int, columns: int, rng: np.random.Generator) -> Array:
    """A uniformly random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    uniform: Array = q * np.sign(np.diag(r))
    return uniform if rows >= columns else uniform.T
