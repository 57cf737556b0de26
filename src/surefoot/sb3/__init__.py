"""Stable-Baselines3's interface on Surefoot's trainer. It neither contains nor needs SB3."""

from surefoot.sb3.algorithms import PPO, TRPO

__all__ = ["PPO", "TRPO"]
