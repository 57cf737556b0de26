"""The shape of a network, and the order of its parameters."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.core.kinds import WIDTHS, choice, real
from surefoot.core.settings import Settings, setting

# Every step keeps the log standard deviation in this range, so densities stay finite.
MIN_LOG_STD = -20.0
MAX_LOG_STD = 5.0

# A larger observation or reward is refused like an infinite one: its variance could overflow.
MAX_MAGNITUDE = 1e100

MAX_PARAMETERS = 100_000_000


class MLP(Settings):
    """An actor and a critic of dense layers, separate or on a shared trunk."""

    actor_layers: tuple[int, ...] = setting(
        default=(128, 128), kind=WIDTHS, help="Widths of the actor's hidden layers."
    )
    critic_layers: tuple[int, ...] = setting(
        default=(128, 128), kind=WIDTHS, help="Widths of the critic's hidden layers."
    )
    shared_layers: tuple[int, ...] = setting(
        default=(),
        kind=WIDTHS,
        help="Widths of a trunk that feeds both. With a trunk, actor and critic have hidden "
        "layers of their own only if you give them.",
    )
    activation: str = setting(
        default="tanh", kind=choice("tanh", "relu"), help="Activation of the hidden layers."
    )
    log_std_init: float = setting(
        default=-1.0,
        kind=real(MIN_LOG_STD, MAX_LOG_STD),
        help="Initial log standard deviation of Box actions.",
    )


class HeadKind(IntEnum):
    """The family of a head's distribution."""

    GAUSSIAN = 0
    CATEGORICAL = 1


class Head(NamedTuple):
    """One independent part of the action distribution, fed by `size` of the actor's outputs."""

    kind: HeadKind
    size: int

    @property
    def action_size(self) -> int:
        """How many numbers a sample has: one per dimension, or the index of the choice."""
        return self.size if self.kind == HeadKind.GAUSSIAN else 1


class Dense(NamedTuple):
    """One layer, named as in "actor.0". Each part's last layer is linear, except the trunk's."""

    name: str
    inputs: int
    outputs: int
    hidden: bool


@dataclass(frozen=True)
class Architecture:
    """An `MLP` fitted to an environment.

    Its parameters travel as one flat float32 vector: trunk, actor, log std, critic. Weights are
    (outputs, inputs), as in PyTorch.
    """

    inputs: int
    heads: tuple[Head, ...]
    mlp: MLP

    def __post_init__(self) -> None:
        if self.size > MAX_PARAMETERS:
            raise SettingError(
                f"The network would have {self.size:,} parameters and the limit is "
                f"{MAX_PARAMETERS:,}. Use fewer or narrower layers."
            )

    @property
    def outputs(self) -> int:
        """The width of the actor's last layer."""
        return sum(head.size for head in self.heads)

    @property
    def action_size(self) -> int:
        """How many numbers a sampled action has."""
        return sum(head.action_size for head in self.heads)

    @cached_property
    def gaussian_outputs(self) -> list[int]:
        """Which of the actor's outputs are means, each with a log standard deviation."""
        kinds = [head.kind for head in self.heads for _ in range(head.size)]
        return [output for output, kind in enumerate(kinds) if kind == HeadKind.GAUSSIAN]

    @property
    def trunk(self) -> list[Dense]:
        """The layers that feed both actor and critic."""
        return _chain("trunk", [self.inputs, *self.mlp.shared_layers], ends_linear=False)

    @property
    def actor(self) -> list[Dense]:
        """The layers from the features to the action distribution."""
        return _chain("actor", [self._features, *self.mlp.actor_layers, self.outputs])

    @property
    def critic(self) -> list[Dense]:
        """The layers from the features to the value."""
        return _chain("critic", [self._features, *self.mlp.critic_layers, 1])

    @property
    def _features(self) -> int:
        return (self.inputs, *self.mlp.shared_layers)[-1]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each parameter's shape, in the order of the flat vector."""
        log_std = {"log_std": (len(self.gaussian_outputs),)} if self.gaussian_outputs else {}
        return _shapes(self.trunk + self.actor) | log_std | _shapes(self.critic)

    @cached_property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def actor_size(self) -> int:
        """The length of the flat vector's leading part, which decides the action distribution."""
        return self.size - sum(map(math.prod, _shapes(self.critic).values()))

    def split(self, flat: Array) -> dict[str, Array]:
        """Named views of a flat vector."""
        named, start = {}, 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            named[name], start = flat[start:end].reshape(shape), end
        return named


def _chain(part: str, widths: list[int], *, ends_linear: bool = True) -> list[Dense]:
    last = len(widths) - 2
    return [
        Dense(f"{part}.{i}", widths[i], widths[i + 1], hidden=i < last or not ends_linear)
        for i in range(last + 1)
    ]


def _shapes(layers: list[Dense]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in layers:
        shapes[f"{layer.name}.weight"] = (layer.outputs, layer.inputs)
        shapes[f"{layer.name}.bias"] = (layer.outputs,)
    return shapes
