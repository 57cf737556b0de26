"""The distributions that `model.policy` gives, with the methods of SB3's."""

from typing import Any

import torch
from torch import Tensor, distributions

from surefoot.core.errors import SettingError
from surefoot.engines.torch.modules import flattened
from surefoot.maths.distributions import MASKED, HeadKind, spans
from surefoot.policy.state import PolicyState
from surefoot.sb3.predict_arguments import read_given_masks
from surefoot.spaces.masks import describe_invalid_mask


class ActionDistribution:
    """π(·|s) for a batch. `distribution` is PyTorch's, or a list of them for a MultiDiscrete."""

    def __init__(self, state: PolicyState, outputs: Tensor, log_std: Any) -> None:
        self._parts: list[Any] = []
        for kind, columns, _, _ in spans(state.actions.heads):
            own = outputs[:, columns]
            if kind == HeadKind.GAUSSIAN:
                self._parts.append(distributions.Normal(own, log_std.exp(), validate_args=False))
            elif kind == HeadKind.BERNOULLI:
                self._parts.append(distributions.Bernoulli(logits=own, validate_args=False))
            else:
                self._parts.append(distributions.Categorical(logits=own, validate_args=False))
        self.distribution = self._parts[0] if len(self._parts) == 1 else self._parts
        self._shape = state.actions.space.shape or ()

    def get_actions(self, deterministic: bool = False) -> Tensor:
        parts = [part.mode if deterministic else part.sample() for part in self._parts]
        return flattened(parts).reshape(-1, *self._shape)

    def mode(self) -> Tensor:
        return self.get_actions(deterministic=True)

    def sample(self) -> Tensor:
        return self.get_actions()

    def log_prob(self, actions: Tensor) -> Tensor:
        pairs = zip(self._parts, flattened(actions).chunk(len(self._parts), dim=1), strict=True)
        terms = [part.log_prob(own.reshape(part.batch_shape).float()) for part, own in pairs]
        return flattened(terms).sum(dim=1)

    def entropy(self) -> Tensor:
        return flattened([part.entropy() for part in self._parts]).sum(dim=1)


class MaskableActionDistribution(ActionDistribution):
    """As in sb3-contrib, `distributions` has a categorical for each dimension, also for a bit."""

    def __init__(self, state: PolicyState, outputs: Tensor) -> None:
        self._layout, self._shape = state.actions, state.actions.space.shape or ()
        self._logits: list[Tensor] = []
        self._widths: list[int] = []  # from the layout, since a trace turns a shape into a tensor
        for kind, columns, _, _ in spans(state.actions.heads):
            own, size = outputs[:, columns], columns.stop - columns.start
            if kind == HeadKind.BERNOULLI:
                self._logits += torch.stack([torch.zeros_like(own), own], dim=2).unbind(dim=1)
                self._widths += [2] * size
            else:
                self._logits.append(own)
                self._widths.append(size)
        self.apply_masking(None)

    def apply_masking(self, masks: Any) -> None:
        """Give what `masks` forbids a probability of 0, in place of any earlier masks."""
        logits = self._logits
        if masks is not None:
            allowed = torch.split(self._read_flags(masks), self._widths, dim=1)
            logits = [part.where(own, MASKED) for part, own in zip(logits, allowed, strict=True)]
        self._parts = [distributions.Categorical(logits=x, validate_args=False) for x in logits]
        self.distributions = self._parts
        self.distribution = self._parts[0] if len(self._parts) == 1 else self._parts

    def _read_flags(self, masks: Any) -> Tensor:
        """The masks with a row for each state. An export must see only operations on tensors."""
        device = self._logits[0].device
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if is_tracing or torch.compiler.is_compiling():
            given: Tensor = masks if isinstance(masks, Tensor) else torch.as_tensor(masks)
            return given.to(device).reshape(-1, self._layout.mask_size) != 0
        flags = read_given_masks(masks, self._layout, len(self._logits[0]))
        given = torch.tensor(flags, device=device)
        if not all(part.any(dim=1).all() for part in torch.split(given, self._widths, dim=1)):
            faults = (describe_invalid_mask(self._layout, row) for row in flags)
            raise SettingError(f"The {next(filter(None, faults))}.")
        return given
