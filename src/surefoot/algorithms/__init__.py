"""One file for each algorithm: its settings and its update."""

from surefoot.algorithms.base import Algorithm
from surefoot.algorithms.pathwise import Pathwise
from surefoot.algorithms.policy_gradient import PolicyGradient
from surefoot.algorithms.ppo import PPO
from surefoot.algorithms.trpo import TRPO

__all__ = ["ALGORITHMS", "PPO", "TRPO", "Algorithm", "Pathwise", "PolicyGradient"]

ALGORITHMS: dict[str, type[Algorithm]] = {
    cls._name: cls for cls in (PPO, TRPO, PolicyGradient, Pathwise)
}
