"""A model as named networks: what each is, the order of its parameters, and their first values."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.engines.networks import CELLS, MLP, Entities, Network
from surefoot.maths.bins import BINS
from surefoot.maths.distributions import Head, HeadKind, spans
from surefoot.maths.mirror import Symmetry
from surefoot.spaces.observations import Observations

ACTOR, CRITIC = "actor", "critic"
SECOND_CRITIC = "second_critic"  # The reward has two critics of actions.

MAX_PARAMETERS = 100_000_000

HIDDEN_GAIN = math.sqrt(2)
ACTOR_GAIN = 0.01  # The first policy then barely depends on the observation.
CRITIC_GAIN = 1.0

# A critic of actions reads the action times this, since a policy's noise is far smaller than 1.
ACTION_GAIN = 4.0
ACTION_CRITIC_LAYERS = (128, 128)  # in place of none, with which no action could be a best one
NORM_EPSILON = 1e-4  # A normalised layer gives h / √(mean h² + this), with h = relu(W x + b).

Shapes = dict[str, tuple[int, ...]]


def cost_critic(index: int) -> str:
    """The name of the network that estimates the return of a run's cost with this index."""
    return f"cost_critic_{index}"


class InputUse(NamedTuple):
    """How a network reads the observed numbers, as far as that bears on normalising them."""

    groups: Array | None = None  # a label for each, the same for those that reach the same weights
    indices: tuple[int, ...] = ()  # the columns that it only looks up or compares


class NetworkSpec(NamedTuple):
    """One network of a model: its inputs, any encoder, any recurrent cell, and dense layers."""

    sees_critic_only: bool  # whether its inputs include those entries of the observation
    encoder: Literal["shared", "own"] | None  # the model's trunk, or a copy of it
    cell: str | None
    cell_size: int
    layers: tuple[int, ...]  # the widths of the hidden ones
    outputs: int
    last_gain: float  # of the last layer's first weights
    # If not 0, it is a critic of actions. Its dense layers read so many numbers of an action, its
    # hidden ones are normalised, and its outputs are the logits of bins.
    actions: int = 0

    @property
    def state_size(self) -> int:
        """How many numbers its cell carries from step to step. 0 if there is none."""
        return CELLS[self.cell].states * self.cell_size if self.cell else 0


class Architecture:
    """A model's networks, fitted to an environment.

    Parameters travel as one flat float32 vector, one network after another. The actor's come first:
    any shared trunk, its own layers, and log σ.
    """

    heads: tuple[Head, ...]
    network: Network  # the settings
    symmetry: Symmetry | None = None  # that setting, fitted to the spaces
    costs: int = 0  # Each has a critic of its own, like the reward's.
    has_action_critics: bool = False  # whether the critics estimate Q(s, a), and not V(s)
    random_networks: frozenset[str] = frozenset()  # whose outputs vary by the call in training
    actor_has_auxiliary_loss: bool = False

    @cached_property
    def networks(self) -> dict[str, NetworkSpec]:
        """Each network by its name. The engines run whichever are listed here."""
        settings = self.network
        actor = NetworkSpec(
            sees_critic_only=False,
            encoder="shared" if settings._shared else "own" if settings._has_trunk else None,
            cell=settings.cell,
            cell_size=settings.hidden_size or 0,
            layers=settings.actor_layers,
            outputs=self.outputs,
            last_gain=ACTOR_GAIN,
        )
        critic = actor._replace(
            sees_critic_only=True, layers=settings.critic_layers, outputs=1, last_gain=CRITIC_GAIN
        )
        if self.has_action_critics:
            layers = settings.critic_layers or ACTION_CRITIC_LAYERS
            critic = critic._replace(
                layers=layers, outputs=BINS, last_gain=ACTOR_GAIN, actions=self.action_size
            )
        critics = [*self.critics_like(CRITIC), *map(cost_critic, range(self.costs))]
        return {ACTOR: actor} | dict.fromkeys(critics, critic)

    def critics_like(self, critic: str) -> tuple[str, ...]:
        """The networks that estimate the same return as this one. They share any bins."""
        is_pair = self.has_action_critics and critic == CRITIC
        return (CRITIC, SECOND_CRITIC) if is_pair else (critic,)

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
        """That of the actor."""
        return self.networks[ACTOR].state_size

    @cached_property
    def gaussian_outputs(self) -> list[int]:
        """Which of the actor's outputs are means, each with a log standard deviation."""
        kinds = [head.kind for head in self.heads for _ in range(head.size)]
        return [output for output, kind in enumerate(kinds) if kind == HeadKind.GAUSSIAN]

    @property
    def log_std_size(self) -> int:
        """How many parameters those have. Where that is fewer, they repeat."""
        return len(self.gaussian_outputs)

    @property
    def has_row_parts(self) -> bool:
        """Whether an action has a part for each row of a set."""
        return False

    @property
    def has_absent_means(self) -> bool:
        """Whether a mean may be `ABSENT`."""
        return False

    @property
    def action_rows(self) -> int:
        """Into how many interchangeable parts an action divides."""
        return 1

    @cached_property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def work(self) -> int:
        """About how many multiplications a forward pass of dense layers takes for one sample."""
        return self.size

    def owner_of(self, parameter: str) -> str:
        """The network that a named parameter belongs to."""
        prefix = parameter.partition(".")[0]
        return prefix if prefix in self.networks else ACTOR

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each network's parameters are in the flat vector."""
        spans, start = {}, 0
        for network in self.networks:
            own = (shape for name, shape in self.shapes.items() if self.owner_of(name) == network)
            spans[network] = slice(start, start + sum(map(math.prod, own)))
            start = spans[network].stop
        return spans

    @property
    def log_std_span(self) -> slice:
        """The same for log σ."""
        end = self.spans[ACTOR].stop
        return slice(end - self.log_std_size, end)

    def in_order(self, networks: Iterable[str]) -> list[str]:
        """These networks, each once. Those of one loss must be neighbours in the flat vector."""
        names = list(self.networks)
        places = sorted({names.index(name) for name in networks})
        assert places[-1] - places[0] < len(places)
        return names[places[0] : places[-1] + 1]

    def with_settings(self, **changes: Any) -> Self:
        """The same model with other settings, which must be ones that no shape depends on."""
        changed = copy.copy(self)
        vars(changed)["network"] = replace(self.network, **changes)
        return changed

    def trace_inputs(self) -> InputUse:
        """In dense layers, each observed number has weights of its own."""
        return InputUse()

    def allowed_actions(self, observations: Observations) -> Array:
        """The action masks of these inputs, with whatever else the actor never chooses."""
        return observations.masks

    def scale_logits(self, parameters: Array, factor: float) -> None:
        """Multiply the logits, in place in a flat vector whose actor ends in a dense layer."""
        named = self.split(parameters)
        *_, weight, bias = (part for name, part in named.items() if name.startswith(f"{ACTOR}."))
        for span in spans(self.heads):
            if span.kind != HeadKind.GAUSSIAN:
                weight[span.outputs] *= factor
                bias[span.outputs] *= factor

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
    """One layer, named as in "actor.0". A network's last layer is linear, and a hidden one not."""

    name: str
    inputs: int
    outputs: int
    hidden: bool
    normalised: bool = False  # If so, its activation is the one at `NORM_EPSILON`.
    actions: int = 0  # how many of its last inputs are an action's


class DenseNetwork(NamedTuple):
    """The layers of one network, in the order in which they run."""

    encoder: list[Dense]  # the shared trunk, if it reads that
    cell: list[Dense]  # if it has one, two linear layers: from its input and from h to its gates
    head: list[Dense]

    @property
    def layers(self) -> list[Dense]:
        return self.encoder + self.cell + self.head


@dataclass(frozen=True)
class DenseArchitecture(Architecture):
    """An `MLP`, which either engine can run. Weights are (outputs, inputs), as in PyTorch."""

    inputs: int
    heads: tuple[Head, ...]
    network: MLP | Entities
    critic_only_inputs: int = 0  # They are the last of the inputs.
    symmetry: Symmetry | None = field(default=None, compare=False)
    costs: int = 0
    has_action_critics: bool = False

    def __post_init__(self) -> None:
        check_size(self.size)

    @property
    def trunk(self) -> list[Dense]:
        """The layers that the networks share."""
        return chain("trunk", [self.inputs, *self.network.shared_layers], ends_linear=False)

    @cached_property
    def dense(self) -> dict[str, DenseNetwork]:
        """Each network's layers."""
        return {name: self._layers_of(name, spec) for name, spec in self.networks.items()}

    @property
    def layers(self) -> list[Dense]:
        """Every layer once, in the order of the flat vector."""
        own = (layer for network in self.dense.values() for layer in network.cell + network.head)
        return [*self.trunk, *own]

    def _layers_of(self, name: str, spec: NetworkSpec) -> DenseNetwork:
        encoder, features = [], self.inputs
        if spec.encoder:
            encoder, features = self.trunk, self.trunk[-1].outputs
        elif not spec.sees_critic_only:
            features -= self.critic_only_inputs
        widths = [*spec.layers, spec.outputs]
        if not spec.cell:
            head = chain(name, [features, *widths])
            return DenseNetwork(
                encoder, [], with_action(head, spec.actions) if spec.actions else head
            )
        gates = CELLS[spec.cell].gates * spec.cell_size
        cell = [
            Dense(f"{name}.cell.input", features, gates, hidden=False),
            Dense(f"{name}.cell.hidden", spec.cell_size, gates, hidden=False),
        ]
        return DenseNetwork(encoder, cell, chain(f"{name}.head", [spec.cell_size, *widths]))

    @cached_property
    def shapes(self) -> Shapes:
        shapes = _shapes(self.trunk)
        for name, network in self.dense.items():
            shapes |= _shapes(network.cell + network.head)
            if name == ACTOR and self.gaussian_outputs:
                shapes["log_std"] = (self.log_std_size,)
        return shapes


def chain(part: str, widths: list[int], *, ends_linear: bool = True) -> list[Dense]:
    """Layers from each of these widths to the next."""
    last = len(widths) - 2
    return [
        Dense(f"{part}.{i}", widths[i], widths[i + 1], hidden=i < last or not ends_linear)
        for i in range(last + 1)
    ]


def with_action(layers: list[Dense], actions: int) -> list[Dense]:
    """A chain as a critic of actions has it. Its first layer reads so many more inputs."""
    first, *others = (layer._replace(normalised=layer.hidden) for layer in layers)
    return [first._replace(inputs=first.inputs + actions, actions=actions), *others]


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
    gains = dict.fromkeys(architecture.trunk, HIDDEN_GAIN)
    for name, spec in architecture.networks.items():
        for layer in architecture.dense[name].head:
            gains[layer] = HIDDEN_GAIN if layer.hidden else spec.last_gain
    for layer, gain in gains.items():
        named[f"{layer.name}.weight"][:] = gain * orthogonal(layer.outputs, layer.inputs, rng)
    initialise_noise_and_cells(architecture, named, rng)
    return flat


def initialise_noise_and_cells(
    architecture: Architecture, named: dict[str, Array], rng: np.random.Generator
) -> None:
    """Set log σ, and the parameters of any recurrent cells.

    The second gate says how much of the state is kept. Its biases give the units memories from 2
    steps up to the sequence length (Tallec and Ollivier 2018, arXiv 1804.11188).
    """
    if "log_std" in named:
        named["log_std"][:] = architecture.network.log_std_init
    for name, spec in architecture.networks.items():
        if not spec.cell:
            continue
        cell, size = f"{name}.cell", spec.cell_size
        from_input, from_hidden = named[f"{cell}.input.weight"], named[f"{cell}.hidden.weight"]
        gates, inputs = from_input.shape
        from_input[:] = math.sqrt(max(1, gates / inputs)) * orthogonal(gates, inputs, rng)
        from_hidden[:] = orthogonal(gates, size, rng)
        bias = named[f"{cell}.input.bias"]
        bias[:] = named[f"{cell}.hidden.bias"][:] = 0
        longest = architecture.network.sequence_length or 1
        bias[size : 2 * size] = np.linspace(0, math.log(longest), size)
        if spec.cell == "lstm":  # Its input gate admits as much as it forgets.
            bias[:size] = -bias[size : 2 * size]


def orthogonal(rows: int, columns: int, rng: np.random.Generator) -> Array:
    """A uniformly random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    uniform: Array = q * np.sign(np.diag(r))
    return uniform if rows >= columns else uniform.T
