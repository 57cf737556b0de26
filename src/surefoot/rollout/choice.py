"""Choosing the collector for some environments."""

from collections.abc import Callable

from surefoot.rollout.collector import Collector, EnvGroup
from surefoot.rollout.compiled import compiled_collector
from surefoot.rollout.sequential import SequentialCollector
from surefoot.rollout.vector import vector_collector

# Each gives a collector, or None if it does not suit the environments. They are asked in order.
COLLECTORS: list[Callable[[EnvGroup], Collector | None]] = [
    compiled_collector,
    vector_collector,
    SequentialCollector,
]


def make_collector(group: EnvGroup) -> Collector:
    """The first that suits."""
    return next(filter(None, (make(group) for make in COLLECTORS)))
