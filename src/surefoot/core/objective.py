"""One record of coefficients that covers every first-order objective."""

import math
from typing import NamedTuple


class Objective(NamedTuple):
    """The loss, with r = π(a|s) / π_old(a|s) and ε = `clip_range`:

    -mean(min(r Â, clip(r, 1 - ε, 1 + ε) Â)) + kl_coef · KL(π_old ‖ π)
        + vf_coef · mean((V - target)²) - ent_coef · entropy

    V is held within `clip_range_vf` of its value before the update. An infinite range clips
    nothing, so the defaults give the plain surrogate mean(r Â). With `normalize_advantage`, Â is
    standardised over the samples that the mean is taken over.
    """

    clip_range: float = math.inf
    kl_coef: float = 0.0
    ent_coef: float = 0.0
    vf_coef: float = 0.0
    clip_range_vf: float = math.inf
    normalize_advantage: bool = False
