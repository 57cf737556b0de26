"""Adam and SOAP on a flat tensor of parameters.

`torch.optim.Adam` takes the same steps, but importing it loads PyTorch's compiler, and it spends
longer on a small network's dozen tensors than the backward pass does.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.engines.architecture import ACTOR, Architecture
from surefoot.engines.optimizers import (
    ADAM_BETAS,
    SOAP_DECAY,
    SOAP_REFRESH_STEPS,
    SOAP_SHIFT,
    OptimizerState,
    StepRule,
    soap_shapes,
)
from surefoot.engines.torch.flat_module import to_numpy


class Eigenbasis:
    """The running mean of G Gᵀ or of Gᵀ G, and its eigenvectors as the columns of Q."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.statistic = torch.zeros(size, size, dtype=torch.float32, device=device)
        self.q = torch.eye(size, dtype=torch.float32, device=device)

    def add(self, g: Tensor) -> None:
        self.statistic.addmm_(g, g.T, beta=SOAP_DECAY, alpha=1 - SOAP_DECAY)

    def refresh(self) -> Tensor:
        """One power iteration and a QR factorisation. Returns where each new column came from."""
        powers, trace = self.statistic @ self.q, self.statistic.diagonal().sum()
        order = (powers * self.q).sum(0).argsort(descending=True, stable=True)
        shifted = powers / trace.clamp(min=1e-30) + SOAP_SHIFT * self.q
        columns = shifted[:, order]
        # Not every version of PyTorch has a QR factorisation for Apple's GPUs.
        self.q.copy_(torch.linalg.qr(columns.cpu() if columns.is_mps else columns).Q)
        return order


class SoapMatrix(NamedTuple):
    """A weight matrix that SOAP steps."""

    start: int  # in the flat vector
    outputs: Eigenbasis
    inputs: Eigenbasis

    def view(self, flat: Tensor, offset: int = 0) -> Tensor:
        """Its entries in a tensor that begins at `offset` of the flat vector."""
        shape, start = (len(self.outputs.q), len(self.inputs.q)), self.start - offset
        return flat[start : start + math.prod(shape)].view(shape)

    def rotated(self, x: Tensor) -> Tensor:
        return self.outputs.q.T @ x @ self.inputs.q

    def rotated_back(self, x: Tensor) -> Tensor:
        return self.outputs.q @ x @ self.inputs.q.T


class TorchOptimizer:
    """An `Optimizer`, Adam or SOAP by `name`. SOAP keeps both moments in rotated coordinates."""

    def __init__(self, architecture: Architecture, parameters: Tensor, name: str) -> None:
        self._architecture, self._parameters, self.steps = architecture, parameters, 0
        self._first, self._second = torch.zeros_like(parameters), torch.zeros_like(parameters)
        self._matrices: list[SoapMatrix] = []
        self._sides: dict[str, Eigenbasis] = {}
        shapes, start = soap_shapes(architecture, name), 0
        for key, shape in architecture.shapes.items():
            if key in shapes:
                outputs, inputs = (Eigenbasis(size, parameters.device) for size in shape)
                self._matrices.append(SoapMatrix(start, outputs, inputs))
                self._sides |= {f"{key}.outputs": outputs, f"{key}.inputs": inputs}
            start += math.prod(shape)

    def state(self) -> OptimizerState:
        sides = {
            key: np.stack([to_numpy(side.statistic), to_numpy(side.q)])
            for key, side in self._sides.items()
        }
        return OptimizerState(to_numpy(self._first), to_numpy(self._second), self.steps, sides)

    def load_state(self, state: OptimizerState) -> None:
        self._first[:], self._second[:] = torch.tensor(state.first), torch.tensor(state.second)
        self.steps = state.steps
        for key, side in self._sides.items():
            side.statistic[:], side.q[:] = torch.tensor(state.soap[key])

    def changed_by(self, rules: Mapping[str, StepRule]) -> list[Tensor]:
        """Everything that a step under these rules changes, besides the count."""
        groups = self._groups(rules)
        span = slice(groups[0][0].start, groups[-1][0].stop)
        changed = [flat[span] for flat in (self._parameters, self._first, self._second)]
        for start, outputs, inputs in self._matrices:
            if span.start <= start < span.stop:
                changed += outputs.statistic, outputs.q, inputs.statistic, inputs.q
        return changed

    def step(self, gradient: Tensor, rules: Mapping[str, StepRule], soap_interval: int = 1) -> None:
        """Step neighbouring networks, which `gradient` covers together. It is overwritten."""
        beta1, beta2 = ADAM_BETAS
        groups = self._groups(rules)
        start, stop = groups[0][0].start, groups[-1][0].stop
        matrices = [matrix for matrix in self._matrices if start <= matrix.start < stop]
        self.steps += 1
        for matrix in matrices:
            g = matrix.view(gradient, start)
            if self.steps % soap_interval == 0:
                matrix.outputs.add(g)
                matrix.inputs.add(g.T)
            g.copy_(matrix.rotated(g))

        first = self._first[start:stop].lerp_(gradient, 1 - beta1).clone()
        second = self._second[start:stop].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        correction = math.sqrt(1 - beta2**self.steps)
        spread = second.sqrt()
        places = [slice(part.start - start, part.stop - start) for part, _ in groups]
        for (_, rule), own in zip(groups, places, strict=True):
            spread[own] += rule.epsilon * correction
        for matrix in matrices:  # Their quotient is taken first, and then rotated back.
            above, below = matrix.view(first, start), matrix.view(spread, start)
            above.copy_(matrix.rotated_back(above / below))
            below.fill_(1.0)
        for (part, (rate, weight_decay, _)), own in zip(groups, places, strict=True):
            if weight_decay:
                self._parameters[part] *= 1 - rate * weight_decay
            size = rate * correction / (1 - beta1**self.steps)
            self._parameters[part].addcdiv_(first[own], spread[own], value=-size)

        if self.steps % (SOAP_REFRESH_STEPS * soap_interval) == 0:
            for matrix in matrices:
                self._refresh(matrix)

    def _groups(self, rules: Mapping[str, StepRule]) -> list[tuple[slice, StepRule]]:
        """The spans of the flat vector, each with its rule. log σ does not decay."""
        groups = [(self._architecture.spans[name], rule) for name, rule in rules.items()]
        if ACTOR in rules:
            log_std, rule = self._architecture.log_std_span, rules[ACTOR]
            groups[:1] = (slice(0, log_std.start), rule), (log_std, rule._replace(weight_decay=0.0))
        return groups

    def _refresh(self, matrix: SoapMatrix) -> None:
        """The first moment moves into the new bases. The second stays with its eigenvectors."""
        first, second = matrix.view(self._first), matrix.view(self._second)
        plain = matrix.rotated_back(first)
        rows, columns = matrix.outputs.refresh(), matrix.inputs.refresh()
        first.copy_(matrix.rotated(plain))
        second.copy_(second[rows][:, columns])
