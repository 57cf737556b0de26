"""Everything that a policy is, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefoot.core.architecture import Architecture
from surefoot.core.arrays import Array
from surefoot.core.spaces import ActionLayout, ObservationLayout
from surefoot.core.wrapping import Wrapping
from surefoot.policy.normaliser import Normaliser


class EnvName(NamedTuple):
    """What `gymnasium.make` needs to make an environment again."""

    id: str
    kwargs: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Contents:
    """Never changed in place, so an old policy stays as it was while training goes on."""

    observations: ObservationLayout
    actions: ActionLayout
    architecture: Architecture
    parameters: Array
    buffers: Mapping[str, Array]
    normaliser: Normaliser | None
    value_scale: float  # the critic's unit, in the environment's rewards
    env: EnvName | None
    wrapping: Wrapping
