"""Choosing the collector for some environments."""

import sys
from collections.abc import Callable

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from surefoot.envs.factory import is_vector
from surefoot.rollout.collector import Collector, EnvGroup
from surefoot.rollout.compiled import compiled_collector
from surefoot.rollout.sequential import SequentialCollector
from surefoot.rollout.vector import vector_collector


def tensor_collector(group: EnvGroup) -> Collector | None:
    """For a vector environment that may have tensors. None can before PyTorch is imported."""
    first = min(group.envs, default=0)
    env = group.envs.get(first)
    has_arrays = "torch" not in sys.modules or isinstance(env, SyncVectorEnv | AsyncVectorEnv)
    if has_arrays or not is_vector(env):
        return None
    from surefoot.rollout.tensors import TensorCollector

    return TensorCollector(env, group.seeds[first], group.factory.info_keys, group.trained_on)


# Each gives a collector, or None if it does not suit the environments. They are asked in order.
COLLECTORS: list[Callable[[EnvGroup], Collector | None]] = [
    compiled_collector,
    tensor_collector,
    vector_collector,
    SequentialCollector,
]


def make_collector(group: EnvGroup) -> Collector:
    """The first that suits."""
    return next(filter(None, (make(group) for make in COLLECTORS)))
