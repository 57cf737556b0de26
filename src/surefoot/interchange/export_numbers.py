"""What both export formats need to know of the numbers that a policy observes and draws."""

import numpy as np

from surefoot.core.arrays import Array
from surefoot.policy.state import PolicyState


def observed_columns(policy: PolicyState) -> Array:
    """For each number that an export takes, in order, its column in a raw observation."""
    columns = np.arange(policy.observations.size)
    parts = (part for part in policy.observations.for_acting().parts if not part.in_pixels)
    return np.concatenate([columns[part.columns] for part in parts])


def between_floats(policy: PolicyState) -> Array:
    """For each observed number, whether it kept nearer to its mean than any float32 values could.

    A constant such as 101325.3 does. Given as float32, it must meet a mean that is rounded alike.
    """
    if policy.normaliser is None:
        return np.zeros(policy.observations.size, bool)
    _, mean, variance = policy.normaliser.moments
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = mean.astype(np.float32)
        between: Array = variance < np.abs(mean - nearest) * np.spacing(np.abs(nearest)) / 4
    return between


def noise_scale(policy: PolicyState) -> Array:
    """What multiplies each output's standard noise: σ for a mean, and 1 for a logit."""
    architecture = policy.architecture
    scale = np.ones(architecture.outputs, np.float32)
    log_std = policy.parameters[architecture.groups["log_std"]]
    scale[architecture.gaussian_outputs] = np.exp(log_std)
    return scale
