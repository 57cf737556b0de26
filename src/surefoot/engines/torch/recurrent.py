"""A recurrent network, with the equations of PyTorch's GRU and LSTM."""

from typing import Any

import torch
from torch import Tensor, nn

from surefoot.engines.networks import CELLS
from surefoot.engines.torch.modules import flattened


class Cell(nn.Module):
    """Its state is h, followed by an LSTM's c. Unlike `nn.LSTM`, it gives every step's c."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.kind, self.size, gates = kind, size, CELLS[kind].gates * size
        self.input, self.hidden = nn.Linear(inputs, gates), nn.Linear(size, gates)

    def forward(self, x: Tensor, states: Tensor, starts: Tensor | None = None) -> Tensor:
        """The state after each row, as in `Engine.forward`. Without `starts`, all start."""
        if starts is None:
            return self._step(self.input(x), states)
        rows, counts = _by_time(starts)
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


def _by_time(starts: Tensor) -> tuple[Tensor, list[int]]:
    """The rows of all first steps, then of all second ones, and so on, and how many each time has.

    Longer sequences come first, so those that go on are always the leading ones.
    """
    firsts = torch.cat([starts.new_ones(1), starts[1:]]).nonzero()[:, 0]
    lengths = torch.diff(firsts, append=firsts.new_tensor([len(starts)]))
    lengths, by_length = lengths.sort(descending=True, stable=True)
    times = torch.arange(int(lengths[0]), device=starts.device)[:, None]
    under_way = times < lengths
    return (firsts[by_length] + times)[under_way], under_way.sum(dim=1).tolist()


class RecurrentPart(nn.Module):
    """A network: its own trunk if it has one, a cell, and a head that reads h."""

    def __init__(self, trunk: nn.Module, cell: Cell, head: nn.Module) -> None:
        super().__init__()
        self.trunk, self.cell, self.head = trunk, cell, head

    def forward(
        self, features: Any, states: Tensor, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and the state after each row."""
        after = self.cell(flattened(self.trunk(features)), states, starts)
        return self.head(after[:, : self.cell.size]), after
