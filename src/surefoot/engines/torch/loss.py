"""A list of terms on a batch, for autograd to differentiate."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.engines.architecture import ACTOR
from surefoot.engines.losses import (
    READS_BINS,
    READS_KL,
    READS_OUTPUT,
    READS_OVERSHOOT,
    READS_RATIO,
    ActionValue,
    Term,
)
from surefoot.engines.protocol import Batch
from surefoot.engines.torch.devices import seeded
from surefoot.engines.torch.distributions import TorchDistribution, entropy, kl, log_prob
from surefoot.engines.torch.flat_module import FlatModule, Inputs, Minibatch, Uploads
from surefoot.engines.torch.modules import auxiliary_layers, enter_training, mean_position


class TorchLoss:
    """The batch and the terms' arrays on the model's device, and the networks that they train."""

    def __init__(self, uploads: Uploads, batch: Batch, terms: Sequence[Term]) -> None:
        model, tensor = uploads.model, uploads.tensor
        self.model, self.terms, self._old_parameters = model, terms, batch.old_parameters
        self.networks = model.architecture.in_order(term.network for term in terms)
        self.parameters = [p for name in self.networks for p in model.parameters_of[name]]
        trained = ["trunk", *self.networks] if ACTOR in self.networks else self.networks
        self.modules = nn.ModuleList(map(model.module.get_submodule, trained))
        self._auxiliary, self._zero = auxiliary_layers(self.modules), model.flat.new_zeros(())
        with_cells = {name: own for name, own in batch.states.items() if own.shape[1]}
        states = {name: tensor(("states", name), own) for name, own in with_cells.items()}
        self.inputs = uploads.inputs._replace(starts=batch.starts, states=states)
        self._actions = tensor("actions", batch.actions)
        if model.architecture.has_action_critics:
            assert batch.bounds is not None
            assert batch.noise is not None
            self._bounds, self._noise = tensor("bounds", batch.bounds), tensor("noise", batch.noise)
        outputs, log_std = map(tensor, batch.old._fields, batch.old)
        has_absent_means = model.architecture.has_absent_means
        self._old = TorchDistribution(model.spans, outputs, log_std, has_absent_means)
        self._arrays = [
            [tensor((term.name, i), array) for i, array in enumerate(term.arrays)] for term in terms
        ]

    def of_block(self, rows: slice) -> tuple[Tensor, list[Tensor]]:
        """The loss and each term's mean in these rows, as a part of the whole batch."""
        wholes = map(_standardised, self.terms, self._arrays)
        arrays = [[array[rows] for array in own] for own in wholes]
        return self._sum_terms(rows, self.inputs.rows(rows), self._old_in(rows), arrays)

    def of_minibatch(self, minibatch: Minibatch) -> tuple[Tensor, list[Tensor], Tensor]:
        """The same for a gradient step, with the auxiliary loss added, and that loss by itself."""
        rows, _, seed = minibatch
        inputs, old = self.inputs.rows(minibatch), self._old_in(rows)
        if self._old_model:  # π_old and π get the same dropout masks, so only θ sets them apart.
            with self._drawing(seed), torch.no_grad():
                old = self._old_model.policy(inputs)
        arrays = [[array[rows] for array in own] for own in self._arrays]
        arrays = list(map(_standardised, self.terms, arrays))
        with self._drawing(seed):
            loss, means = self._sum_terms(rows, inputs, old, arrays)
            auxiliary = sum((layer.auxiliary_loss() for layer in self._auxiliary), self._zero)
        return loss + auxiliary if self._auxiliary else loss, means, auxiliary

    def _sum_terms(
        self,
        rows: slice | Tensor,
        inputs: Inputs,
        old: TorchDistribution,
        arrays: list[list[Tensor]],
    ) -> tuple[Tensor, list[Tensor]]:
        seen, actions = self.model.seen_by_networks(inputs), self._actions[rows]
        outputs, _ = self.model.run(self.networks, inputs, actions, seen)
        if ACTOR in outputs:
            new = self.model.distribution_of(outputs[ACTOR], inputs.masks)
        if any(term.reads == READS_RATIO for term in self.terms):
            ratio = (log_prob(new, actions) - log_prob(old, actions)).exp()
        loss, means = self._zero, []
        for term, own in zip(self.terms, arrays, strict=True):
            with torch.set_grad_enabled(torch.is_grad_enabled() and term.weight != 0):
                if term.reads == READS_OUTPUT:
                    x = outputs[term.network][:, 0]
                elif term.reads == READS_RATIO:
                    x = ratio
                elif term.reads == READS_BINS:
                    x = outputs[term.network]
                elif term.reads == READS_OVERSHOOT:
                    beyond = new.outputs - new.outputs.clamp(*self._bounds)
                    x = new.if_present(slice(None), beyond).square().sum(dim=1)
                elif isinstance(term, ActionValue):
                    drawn = new.outputs + new.log_std.exp() * self._noise[rows]
                    x = self._action_value(term.critic, seen, drawn.clamp(*self._bounds))
                else:
                    x = kl(old, new) if term.reads == READS_KL else entropy(new)
                means.append(term.mean(x, *own))
            if term.weight:
                loss = loss + term.weight * means[-1]
        return loss, means

    def _action_value(self, critic: str, seen: dict[str, Any], actions: Tensor) -> Tensor:
        """Q(s, a), with a gradient that goes to a alone: not to the critic, nor to its trunk."""
        network, read = self.model.module.get_submodule(critic), actions.detach().requires_grad_()
        values = mean_position(network(seen[critic], read))
        if not values.requires_grad:
            return values
        (slopes,) = torch.autograd.grad(values.sum(), read)
        return values.detach() + (slopes * (actions - actions.detach())).sum(dim=1)

    def _old_in(self, rows: slice | Tensor) -> TorchDistribution:
        return self._old._replace(outputs=self._old.outputs[rows])

    @cached_property
    def _old_model(self) -> FlatModule | None:
        """The actor that gave π_old, if it is trained here and has random layers."""
        model, architecture = self.model, self.model.architecture
        is_random = ACTOR in self.networks and ACTOR in architecture.random_networks
        if not is_random or self._old_parameters is None:
            return None
        old = FlatModule(architecture, self._old_parameters, model.buffers(), str(model.device))
        enter_training(old.module)
        return old

    def _drawing(self, seed: int) -> AbstractContextManager[Any]:
        is_random = self.model.architecture.random_networks
        return seeded(seed, self.model.device) if is_random else nullcontext()


def _standardised(term: Term, arrays: list[Tensor]) -> list[Tensor]:
    """A term's arrays as it takes them. A single sample is left as it is."""
    if not (term.standardise and len(arrays[0]) > 1):
        return arrays
    first, *others = arrays
    return [(first - first.mean()) / (first.std() + 1e-8), *others]
