"""Named recipes. Each lies between the user's settings and the declared defaults."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Preset:
    """Settings for every algorithm and for each by name.

    `rollout_steps` is the number of steps in one update, over all environments.
    """

    rollout_steps: dict[str, int] = field(default_factory=dict)
    common: dict[str, Any] = field(default_factory=dict)
    by_algorithm: dict[str, dict[str, Any]] = field(default_factory=dict)

    def settings_for(self, algorithm: str) -> dict[str, Any]:
        return self.common | self.by_algorithm.get(algorithm, {})


# The named recipes spell out every value that tuning could move, so they outlast the defaults.
_PAPER = Preset(
    rollout_steps={"ppo": 2048},
    common={
        "actor_layers": (64, 64),
        "critic_layers": (64, 64),
        "activation": "tanh",
        "log_std_init": 0.0,
        "norm_obs": True,
        "norm_reward": True,
        "rescale_actions": True,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "normalize_advantage": True,
    },
    by_algorithm={
        "ppo": {
            "learning_rate": 3e-4,
            "batch_size": 64,
            "n_epochs": 10,
            "clip_range": 0.2,
            "ent_coef": 0.0,
            "vf_coef": 0.5,
            "max_grad_norm": 0.5,
            "target_kl": None,
            "recompute_advantage": False,
        },
    },
)

_RAW = {"norm_obs": False, "norm_reward": False, "rescale_actions": False}

PRESETS = {
    "default": Preset(rollout_steps={"ppo": 2048}),
    "paper": _PAPER,
    "sb3": replace(_PAPER, common=_PAPER.common | _RAW),
}
