"""`PPO` and its policies, where SB3 has them."""

from surefoot.sb3.algorithms import PPO
from surefoot.sb3.ppo.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["PPO", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
