"""Action distributions on tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from surefoot.maths.distributions import ABSENT, MASKED, HeadKind, HeadSpan

_HALF_LOG_2_PI = math.log(2 * math.pi) / 2


class TorchDistribution(NamedTuple):
    """As the protocol's `Distribution`, with the heads' columns."""

    spans: Sequence[HeadSpan]
    outputs: Tensor
    log_std: Tensor
    has_absent_means: bool = False

    def if_present(self, columns: slice, values: Tensor) -> Tensor:
        """`values` for a Gaussian head's columns, with 0 where the mean is `ABSENT`."""
        if not self.has_absent_means:
            return values
        return values.where(self.outputs[:, columns] != ABSENT, 0)


def from_outputs(
    spans: Sequence[HeadSpan], outputs: Tensor, log_std: Tensor, masks: Tensor
) -> TorchDistribution:
    """Mask the actor's logits, and turn a categorical's into log-probabilities."""
    parts = []
    for kind, columns, _, flags in spans:
        own = outputs if len(spans) == 1 else outputs[:, columns]
        if kind == HeadKind.CATEGORICAL:
            own = own.where(masks[:, flags], MASKED) if masks.shape[1] else own
            own = own.log_softmax(dim=1)
        elif kind == HeadKind.BERNOULLI and masks.shape[1]:
            zero, one = masks[:, flags][:, 0::2], masks[:, flags][:, 1::2]
            own = own.where(zero, -MASKED).where(one, MASKED)
        parts.append(own)
    joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    return TorchDistribution(spans, joined, log_std)


def log_prob(pi: TorchDistribution, actions: Tensor) -> Tensor:
    """log π(a|s)."""
    terms = []
    for kind, columns, action, _ in pi.spans:
        own, taken = pi.outputs[:, columns], actions[:, action]
        if kind == HeadKind.GAUSSIAN:
            z = pi.if_present(columns, taken - own) * (-pi.log_std[columns]).exp()
            densities = -z.square() / 2 - (pi.log_std[columns] + _HALF_LOG_2_PI)
            terms.append(pi.if_present(columns, densities))
        elif kind == HeadKind.BERNOULLI:
            terms.append(logsigmoid((2 * taken - 1) * own))
        else:
            terms.append(own.gather(1, taken.long()))
    return _total(terms)


def entropy(pi: TorchDistribution) -> Tensor:
    """-E[log π]."""
    terms = []
    for kind, columns, _, _ in pi.spans:
        if kind == HeadKind.GAUSSIAN:
            own = (pi.log_std[columns] + (_HALF_LOG_2_PI + 0.5)).expand(len(pi.outputs), -1)
            terms.append(pi.if_present(columns, own))
        else:
            log_p = _log_probabilities(kind, pi.outputs[:, columns])
            terms.append(-log_p.exp() * log_p)
    return _total(terms)


def kl(old: TorchDistribution, new: TorchDistribution) -> Tensor:
    """KL(old ‖ new)."""
    terms = []
    for kind, columns, _, _ in new.spans:
        before, after = old.outputs[:, columns], new.outputs[:, columns]
        if kind == HeadKind.GAUSSIAN:
            widening = new.log_std[columns] - old.log_std[columns]
            shift = new.if_present(columns, after - before) * (-new.log_std[columns]).exp()
            own = shift.square() / 2 + (widening + (-2 * widening).expm1() / 2)
            terms.append(new.if_present(columns, own))
        else:
            log_p, log_q = _log_probabilities(kind, before), _log_probabilities(kind, after)
            terms.append(log_p.exp() * (log_p - log_q))
    return _total(terms)


def _log_probabilities(kind: HeadKind, outputs: Tensor) -> Tensor:
    """Of every outcome: each category, or each bit's 0 and 1."""
    if kind == HeadKind.BERNOULLI:
        return logsigmoid(torch.cat([-outputs, outputs], dim=1))
    return outputs


def _total(terms: list[Tensor]) -> Tensor:
    return (terms[0] if len(terms) == 1 else torch.cat(terms, dim=1)).sum(dim=1)
