"""A network of `Entities`, by the equations in `engines/entities.py`."""

import math

import torch
from torch import Tensor, nn

from surefoot.engines.architecture import ACTION_GAIN, Dense
from surefoot.engines.entities import EntityArchitecture
from surefoot.engines.torch.modules import DenseLayers
from surefoot.maths.distributions import ABSENT


class EntityModule(nn.Module):
    """It runs absent rows too, as zeros, so that no shape depends on a tensor's values."""

    def __init__(self, architecture: EntityArchitecture, name: str) -> None:
        super().__init__()
        rows, pool, each, _ = architecture.chains[name]
        activation, gain = architecture.network.activation, architecture.networks[name].last_gain
        self.inputs, self.actions = architecture.rows, architecture.row_actions
        self.rows = DenseLayers(_widths(rows), activation, None, rows[0].normalised)
        self.pool = DenseLayers(_widths(pool), activation, gain, rows[0].normalised)
        self.each = DenseLayers(_widths(each), activation, gain) if each else None

    def forward(self, inputs: Tensor, actions: Tensor | None = None) -> Tensor:
        """From (N, inputs) to (N, outputs). A critic of actions also takes (N, action_size)."""
        samples, (count, features, _, context_at) = len(inputs), self.inputs
        flags = self.inputs.present(inputs)
        if flags is None:
            flags = inputs.new_ones((samples, count), dtype=torch.bool)
        present, context = flags[..., None], inputs[:, context_at:]
        rows = inputs[:, : count * features].reshape(samples, count, features).where(present, 0)
        own_parts = []
        if actions is not None and self.actions:
            own_parts.append(ACTION_GAIN * actions.reshape(samples, count, -1).where(present, 0))
        elif actions is not None:
            context = torch.cat([context, ACTION_GAIN * actions], dim=1)
        rows = torch.cat([rows, context[:, None].expand(-1, count, -1), *own_parts], dim=2)
        encoded = self.rows(rows.flatten(0, 1)).unflatten(0, (samples, count))

        n = present.sum(dim=1).to(inputs.dtype)
        mean = encoded.where(present, 0).sum(dim=1) / n.clamp(min=1)
        maximum = encoded.where(present, -math.inf).amax(dim=1).where(n > 0, 0)
        pooled: Tensor = self.pool(torch.cat([mean, maximum, n.log1p(), context], dim=1))
        if self.each is None or self.actions is None:
            return pooled

        shift, further = pooled[:, : encoded.shape[2]], pooled[:, encoded.shape[2] :]
        own = self.each((encoded + shift[:, None]).flatten(0, 1)).unflatten(0, (samples, count))
        absent = torch.full_like(own, ABSENT)
        absent[:, :, 0] = self.actions.first_if_absent
        absent[:, 0, :1].masked_fill_(n == 0, self.actions.first_if_empty)
        return torch.cat([own.where(present, absent).flatten(1), further], dim=1)


def _widths(layers: list[Dense]) -> list[int]:
    return [layers[0].inputs, *(layer.outputs for layer in layers)]
