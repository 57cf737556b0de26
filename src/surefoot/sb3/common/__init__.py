"""The helpers that most scripts import from `stable_baselines3.common`."""
