"""Gradient steps on a series of minibatches, with one wait for the device.

A read of a tensor's value makes the host wait until a GPU has done all its queued work, and the GPU
then idles until more comes. Yet two decisions depend on values: to skip a step that is not finite,
and to stop at a term's limit. So all the steps are queued as if neither applied, and their figures
are read together at the end. If one did apply, the steps are undone and taken again.
"""

import math
import zlib
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR
from surefoot.engines.optimizers import OptimizerConfig
from surefoot.engines.protocol import EpochReport, Minibatches, epoch_report
from surefoot.engines.torch.flat_module import Minibatch, gradient_of, to_numpy
from surefoot.engines.torch.loss import TorchLoss
from surefoot.engines.torch.modules import enter_training
from surefoot.engines.torch.optimizer import TorchOptimizer

# A minibatch's figures are each term's mean, the auxiliary loss and the gradient's norm.
MEANS, AUXILIARY, NORM = slice(-2), -2, -1


class Epoch:
    """One call of `Engine.epoch`."""

    def __init__(
        self,
        loss: TorchLoss,
        optimizer: TorchOptimizer,
        minibatches: Minibatches,
        config: OptimizerConfig,
    ) -> None:
        self._loss, self._optimizer = loss, optimizer
        self._max_norm, self._soap_interval = config.max_grad_norm, config.soap_interval
        self._rules = {name: config.rules[name] for name in loss.networks}
        self._limits = np.array([term.limit for term in loss.terms])
        order, edges = minibatches
        on_device = torch.as_tensor(order, device=loss.model.device)
        first_seed = zlib.crc32(order.tobytes(), optimizer.steps % 2**32)
        self._minibatches = [
            Minibatch(on_device[start:end], order[start:end], seed)
            for seed, (start, end) in enumerate(pairwise(edges.tolist()), first_seed)
        ]

    def run(self, *, on_host: bool) -> EpochReport:
        """Take the steps. A CPU has no queue, so it would gain nothing by going past a limit."""
        has_limit, count = np.isfinite(self._limits).any(), len(self._minibatches)
        enter_training(self._loss.modules)
        try:
            figures = self._one_by_one() if count == 1 or (on_host and has_limit) else self._ahead()
        finally:
            self._loss.modules.eval()
        norms = figures[: self._within_limits(figures), NORM]
        report = epoch_report(self._loss.terms, figures[:, MEANS], norms, count)
        return report._replace(auxiliary_loss=float(figures[:, AUXILIARY].mean()))

    def _ahead(self) -> Array:
        """The same as `_one_by_one`, with a single read unless a gradient is not finite."""
        undo, queued = self._save(), []
        for minibatch in self._minibatches:
            gradient, own = self._measure(minibatch)
            self._step(gradient, own[NORM])
            queued.append(own)
        figures = to_numpy(torch.stack(queued)).astype(float)
        reached = self._within_limits(figures)
        if not np.isfinite(figures[:reached, NORM]).all():
            undo()
            return self._one_by_one()
        if reached < len(figures):
            undo()
            for minibatch in self._minibatches[:reached]:
                gradient, own = self._measure(minibatch)
                self._step(gradient, own[NORM])
        return figures[: reached + 1]

    def _one_by_one(self) -> Array:
        """Read each minibatch's figures before its step. Returns them, up to one over a limit."""
        figures = []
        for minibatch in self._minibatches:
            gradient, own = self._measure(minibatch)
            figures.append(read := np.array(own.tolist()))
            if (read[MEANS] > self._limits).any():
                break
            if math.isfinite(read[NORM]):
                self._step(gradient, own[NORM])
        return np.array(figures)

    def _measure(self, minibatch: Minibatch) -> tuple[Tensor, Tensor]:
        """The gradient and the figures."""
        total, means, auxiliary = self._loss.of_minibatch(minibatch)
        gradient = gradient_of(total, self._loss.parameters)
        self._loss.model.symmetrise(self._loss.networks, gradient)
        return gradient, torch.stack([*means, auxiliary, gradient.norm()]).detach()

    def _step(self, gradient: Tensor, norm: Tensor) -> None:
        if self._max_norm < math.inf:
            norm = norm if norm.is_mps else norm.double()  # Apple's GPUs have no float64.
            gradient *= torch.div(self._max_norm, norm + 1e-6).clamp_(max=1.0)
        # Until such a step is undone, NaN weights could make a user's module raise an error.
        self._optimizer.step(gradient.nan_to_num_(0.0, 0.0, 0.0), self._rules, self._soap_interval)
        self._loss.model.symmetrise(self._loss.networks)
        if ACTOR in self._rules:
            self._loss.model.bound_log_std()

    def _within_limits(self, figures: Array) -> int:
        """How many minibatches come before the first that is over a limit."""
        is_over = (figures[:, MEANS] > self._limits).any(axis=1)
        return int(is_over.argmax()) if is_over.any() else len(figures)

    def _save(self) -> Callable[[], None]:
        """Copy, on the device, all that steps can change. Returns a function that puts it back."""
        modules, steps = self._loss.modules, self._optimizer.steps
        copies = [(one, one.clone()) for one in self._optimizer.changed_by(self._rules)]
        buffers = {name: one.detach().clone() for name, one in modules.named_buffers()}

        def undo() -> None:
            self._optimizer.steps = steps
            for one, copy in copies:
                one.copy_(copy)
            for name, copy in buffers.items():  # Spectral norm changes its own in each pass.
                modules.get_buffer(name).data = copy

        return undo
