"""A network's first parameters."""

import math

import numpy as np

from surefoot.core.architecture import DenseArchitecture
from surefoot.core.arrays import Array

HIDDEN_GAIN = math.sqrt(2)
ACTOR_GAIN = 0.01  # The first policy then barely depends on the observation.
CRITIC_GAIN = 1.0


def initial_parameters(architecture: DenseArchitecture, rng: np.random.Generator) -> Array:
    """Orthogonal weights and zero biases, as one flat vector."""
    flat = np.zeros(architecture.size, np.float32)
    named = architecture.split(flat)
    for layers, last_gain in (
        (architecture.trunk + architecture.actor, ACTOR_GAIN),
        (architecture.critic, CRITIC_GAIN),
    ):
        for layer in layers:
            gain = HIDDEN_GAIN if layer.hidden else last_gain
            named[f"{layer.name}.weight"][:] = gain * orthogonal(layer.outputs, layer.inputs, rng)
    if "log_std" in named:
        named["log_std"][:] = architecture.network.log_std_init
    return flat


def orthogonal(rows: int, columns: int, rng: np.random.Generator) -> Array:
    """A uniformly random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    uniform: Array = q * np.sign(np.diag(r))
    return uniform if rows >= columns else uniform.T
