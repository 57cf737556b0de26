"""The three policies, to give to `PPO` as its `policy`. The network itself is `model.policy`."""

__all__ = ["CnnPolicy", "MlpPolicy", "MultiInputPolicy"]

MlpPolicy, CnnPolicy, MultiInputPolicy = "MlpPolicy", "CnnPolicy", "MultiInputPolicy"
