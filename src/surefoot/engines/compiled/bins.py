"""A critic's distribution over its bins, for one sample. `maths/bins.py` explains them."""

import math

from numpy import float32

from surefoot.core.jit import inlined, reduction
from surefoot.engines.compiled.intrinsics import Pointer
from surefoot.maths.bins import BINS, POSITIONS, TARGET_STD

_POSITIONS = POSITIONS.astype(float32)
_LEAST_EXPONENT = float32(-20)  # Much smaller probabilities would give denormal products.
_C2, _C3, _C4, _C5, _C6, _C7 = (float32(1 / math.factorial(n)) for n in range(2, 8))


@inlined
def exp_of_negative(x: float32) -> float32:
    """exp(x / 16)¹⁶ by a Taylor series, since a call of the C library would not vectorise."""
    u = (_LEAST_EXPONENT if x < _LEAST_EXPONENT else x) * float32(-1 / 16)
    series = ((((_C7 * u + _C6) * u + _C5) * u + _C4) * u + _C3) * u + _C2
    y = float32(1) / ((series * u + float32(1)) * u + float32(1))
    y *= y
    y *= y
    y *= y
    return y * y


@reduction
def softmax(logits: Pointer) -> float:
    """Turn logits into probabilities, in place. Returns log Σ exp(logit)."""
    top = logits[0]
    for j in range(1, BINS):
        top = logits[j] if logits[j] > top else top
    total = float32(0)
    for j in range(BINS):
        logits[j] = exp_of_negative(logits[j] - top)
        total += logits[j]
    share = float32(1) / total
    for j in range(BINS):
        logits[j] *= share
    return float(top + math.log(total))


@reduction
def mean_position(logits: Pointer, slopes: Pointer, weight: float32) -> float:
    """Q = Σ p x. `slopes` gets `weight` times its derivative p (x - Q). The logits become p."""
    softmax(logits)
    q = float32(0)
    for j in range(BINS):
        q += logits[j] * _POSITIONS[j]
    for j in range(BINS):
        slopes[j] = weight * logits[j] * (_POSITIONS[j] - q)
    return float(q)


@reduction
def cross_entropy(logits: Pointer, target: float32, slopes: Pointer, weight: float32) -> float:
    """-Σ t log p. `slopes` gets `weight` times its derivative p - t. The logits become p."""
    for j in range(BINS):
        distance = (_POSITIONS[j] - target) * float32(1 / TARGET_STD)
        slopes[j] = float32(-0.5) * distance * distance
    softmax(slopes)
    matched = float32(0)
    for j in range(BINS):
        matched += slopes[j] * logits[j]
    log_total = softmax(logits)
    for j in range(BINS):
        slopes[j] = weight * (logits[j] - slopes[j])
    return float(log_total - matched)
