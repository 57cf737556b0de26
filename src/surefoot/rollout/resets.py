"""An environment's first reset, which shows whether it keeps to the API and to its space."""

from typing import Any

import numpy as np

from surefoot.core.errors import EnvError
from surefoot.core.spaces import ObservationLayout
from surefoot.rollout.faults import old_api


def reset(
    env: Any, layout: ObservationLayout, seed: int, batch: tuple[int, ...] = ()
) -> tuple[Any, Any]:
    """The first observation and info of a seeded episode, or of a `batch` of them."""
    result: Any = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise old_api("The environment's reset did not return (observation, info)")
    for leaf, in_pixels, _, _ in layout.parts:
        try:
            found = np.asarray(leaf.pick(result[0]))
        except (LookupError, TypeError, ValueError):
            raise _mismatch(f"no array{leaf.label}", f"one of shape {leaf.shape}") from None
        if found.shape != (*batch, *leaf.shape):
            raise _mismatch(f"shape {found.shape}{leaf.label}", f"shape {(*batch, *leaf.shape)}")
        if in_pixels and found.dtype.kind == "f":
            raise _mismatch(f"{found.dtype} pixels{leaf.label}", "uint8")
    return result


def _mismatch(found: str, declared: str) -> EnvError:
    return EnvError(
        f"The environment returned an observation with {found}, but its observation_space has "
        f"{declared}. Make them agree."
    )
