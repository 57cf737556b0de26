"""Environments in, rollouts and evaluation episodes out."""
