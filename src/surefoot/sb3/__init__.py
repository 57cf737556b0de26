"""Stable-Baselines3's interface on Surefoot's trainer. It neither contains nor needs SB3."""

from surefoot.sb3.algorithms import PPO, TRPO
from surefoot.sb3.ppo_mask import MaskablePPO
from surefoot.sb3.ppo_recurrent import RecurrentPPO

__all__ = ["PPO", "TRPO", "MaskablePPO", "RecurrentPPO"]
