"""The modules that networks are assembled from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.engines.architecture import (
    ACTION_GAIN,
    ACTOR,
    CRITIC,
    HIDDEN_GAIN,
    NORM_EPSILON,
    Architecture,
)
from surefoot.maths.bins import POSITIONS
from surefoot.spaces.observations import ObservationLayout
from surefoot.spaces.tree import nest


class ActorCritic(nn.Module):
    """A whole model, with each network as an attribute. Without a shared trunk, `trunk` is empty.

    `critic_only` has the keys of a dict, or the number of a matrix's last columns, that the actor
    does not get.
    """

    actor: nn.Module
    critic: nn.Module

    def __init__(
        self,
        architecture: Architecture,
        trunk: nn.Module,
        networks: Mapping[str, nn.Module],
        critic_only: tuple[str, ...] | int,
    ) -> None:
        super().__init__()
        self.specs, self.trunk, self.critic_only = architecture.networks, trunk, critic_only
        for name, network in networks.items():
            self.add_module(name, network)
        noisy = architecture.log_std_size
        self.log_std = nn.Parameter(torch.zeros(noisy)) if noisy else None

    def forward(self, observation: Any) -> tuple[Tensor, Tensor]:
        """The means and logits, and the values. A critic of actions gives that of the means."""
        inputs = self.inputs_of(observation)
        outputs = self.actor(inputs[ACTOR])
        if self.specs[CRITIC].actions:
            means = outputs.reshape(len(outputs), -1)
            return outputs, mean_position(self.critic(inputs[CRITIC], means))
        return outputs, self.critic(inputs[CRITIC]).reshape(-1)

    def inputs_of(self, observation: Any) -> dict[str, Any]:
        """What each network reads. The trunk is run once for all."""
        features, inputs = self.trunk(observation), {}
        for name, spec in self.specs.items():
            seen = features if spec.encoder == "shared" else observation
            inputs[name] = seen if spec.sees_critic_only else self._without_critic_only(seen)
        return inputs

    def _without_critic_only(self, observation: Any) -> Any:
        if not self.critic_only:
            return observation
        if isinstance(self.critic_only, int):
            return observation[:, : -self.critic_only]
        return {key: part for key, part in observation.items() if key not in self.critic_only}


def trainable(module: ActorCritic) -> dict[str, nn.Parameter]:
    """The parameters that gradients move, in the order of the flat vector."""
    order = ("trunk", ACTOR, "log_std", *module.specs)
    named = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
    return dict(sorted(named, key=lambda item: order.index(item[0].split(".")[0])))


def untrained(module: nn.Module) -> dict[str, Tensor]:
    """Buffers and frozen parameters."""
    frozen = {name: p for name, p in module.named_parameters() if not p.requires_grad}
    return dict(module.named_buffers()) | frozen


def enter_training(module: nn.Module) -> None:
    """Let dropout act. Batch norm keeps to its running statistics, as it does in a rollout."""
    module.train()
    for layer in statistics_layers(module):
        layer.eval()


def statistics_layers(module: nn.Module) -> list[nn.Module]:
    """The layers that keep running statistics."""
    return [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]


def auxiliary_layers(module: nn.Module) -> list[Any]:
    """The layers that add a term of their own to the loss."""
    return [layer for layer in module.modules() if callable(getattr(layer, "auxiliary_loss", None))]


def with_gain(layer: nn.Module, gain: float) -> nn.Module:
    """Mark one of our own layers for orthogonal initialisation. A user's keeps its weights."""
    vars(layer)["orthogonal_gain"] = gain
    return layer


class DenseLayers(nn.ModuleList):
    """Dense layers, named as the compiled engine's. With a `last_gain`, the last is linear."""

    def __init__(
        self,
        widths: Sequence[int],
        activation: str,
        last_gain: float | None,
        normalised: bool = False,
    ) -> None:
        count = len(widths) - 1
        self.hidden, self.activation = count - (last_gain is not None), activation
        self.normalised = normalised
        gains = [HIDDEN_GAIN] * self.hidden + [last_gain or 0.0]
        super().__init__(map(with_gain, map(nn.Linear, widths, widths[1:]), gains))

    def forward(self, inputs: Any, actions: Tensor | None = None) -> Tensor:
        x = flattened(inputs if actions is None else (inputs, ACTION_GAIN * actions))
        for index, layer in enumerate(self):
            x = layer(x)
            if index < self.hidden and self.normalised:
                x = x.relu()
                x = x * (x.square().mean(dim=1, keepdim=True) + NORM_EPSILON).rsqrt()
            elif index < self.hidden:
                x = getattr(nn.functional, self.activation)(x)
        return x


class AfterTrunk(nn.Sequential):
    """A network's own trunk, and the rest of it. Any action goes only to the rest."""

    def forward(self, observation: Any, *actions: Tensor) -> Any:
        trunk, rest = self
        return rest(trunk(observation), *actions)


def mean_position(logits: Tensor) -> Tensor:
    """Q, from the logits of a critic of actions."""
    return logits.softmax(dim=1) @ logits.new_tensor(POSITIONS)


def tensors_in(nested: Any) -> Iterator[Tensor]:
    """The leaves of dicts and tuples, in order."""
    if isinstance(nested, dict | tuple | list):
        for part in nested.values() if isinstance(nested, dict) else nested:
            yield from tensors_in(part)
    else:
        yield nested


def flattened(nested: Any) -> Tensor:
    """One row for each sample."""
    parts = [x if x.ndim == 2 else x.reshape(x.shape[0], -1) for x in tensors_in(nested)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def structured(
    layout: ObservationLayout, numbers: Tensor, pixels: Tensor, *, scaled: bool = True
) -> Any:
    """A batch as a module gets it: nested and shaped as the space, with images from 0 to 1.

    Unless `scaled`, images stay uint8.
    """

    def parts() -> Iterator[Tensor]:
        for leaf, in_pixels, _, inputs in layout.parts:
            x = (pixels if in_pixels else numbers)[:, inputs]
            x = x.float().div_(255) if in_pixels and scaled else x
            yield x if leaf.one_hot else x.reshape(x.shape[0], *leaf.shape)

    return nest(layout.space, parts())
