"""A recurrent network, with the equations of PyTorch's GRU and LSTM."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.core.arrays import Array
from surefoot.engines.networks import CELLS
from surefoot.engines.torch.modules import flattened


class Cell(nn.Module):
    """Its state is h, followed by an LSTM's c. Unlike `nn.LSTM`, it gives every step's c."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.kind, self.size, gates = kind, size, CELLS[kind].gates * size
        self.input, self.hidden = nn.Linear(inputs, gates), nn.Linear(size, gates)

    def forward(self, x: Tensor, states: Tensor, starts: Array | None = None) -> Tensor:
        """The state after each row, as in `Engine.forward`. Without `starts`, all start."""
        if starts is None:
            return self._step(self.input(x), states)
        order, counts = _by_time(starts)
        rows = torch.from_numpy(order).to(x.device, non_blocking=True)
        state, after = states[rows[: counts[0]]], []
        for from_input in self.input(x).index_select(0, rows).split(counts):
            state = self._step(from_input, state[: len(from_input)])
            after.append(state)
        return torch.cat(after).index_select(0, rows.argsort())

    def _step(self, from_input: Tensor, state: Tensor) -> Tensor:
        h = state[:, : self.size]
        if self.kind == "gru":
            (a_r, a_z, a_n), (b_r, b_z, b_n) = from_input.chunk(3, 1), self.hidden(h).chunk(3, 1)
            r, z = torch.sigmoid(a_r + b_r), torch.sigmoid(a_z + b_z)
            return (1 - z) * torch.tanh(a_n + r * b_n) + z * h
        i, f, g, o = (from_input + self.hidden(h)).chunk(4, 1)
        c = f.sigmoid() * state[:, self.size :] + i.sigmoid() * g.tanh()
        return torch.cat([o.sigmoid() * c.tanh(), c], dim=1)


def _by_time(starts: Array) -> tuple[Array, list[int]]:
    """The rows of all first steps, then of all second ones, and so on, and how many each time has.

    Longer sequences come first, so those that go on are always the leading ones.
    """
    firsts = np.flatnonzero(np.append(True, starts[1:]))
    lengths = np.diff(firsts, append=len(starts))
    by_length = np.argsort(-lengths, kind="stable")
    times = np.arange(lengths.max())[:, None]
    under_way = times < lengths[by_length]
    return (firsts[by_length] + times)[under_way], under_way.sum(axis=1).tolist()


class RecurrentPart(nn.Module):
    """A network: its own trunk if it has one, a cell, and a head that reads h."""

    def __init__(self, trunk: nn.Module, cell: Cell, head: nn.Module) -> None:
        super().__init__()
        self.trunk, self.cell, self.head = trunk, cell, head

    def forward(
        self, features: Any, states: Tensor, starts: Array | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and the state after each row."""
        after = self.cell(flattened(self.trunk(features)), states, starts)
        return self.head(after[:, : self.cell.size]), after
