"""One file for each algorithm: its settings and its update."""

from surefoot.algorithms.base import Algorithm
from surefoot.algorithms.ppo import PPO

__all__ = ["ALGORITHMS", "PPO", "Algorithm"]

ALGORITHMS: dict[str, type[Algorithm]] = {cls._name: cls for cls in (PPO,)}
