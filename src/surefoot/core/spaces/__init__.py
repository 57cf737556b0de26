"""How Gymnasium's spaces map to the flat rows that a network reads and writes."""

from surefoot.core.spaces.actions import ActionLayout
from surefoot.core.spaces.observations import ObservationLayout, Observations

__all__ = ["ActionLayout", "ObservationLayout", "Observations"]
