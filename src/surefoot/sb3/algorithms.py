"""PPO and TRPO, with the signatures and defaults of Stable-Baselines3 and sb3-contrib."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from surefoot import algorithms
from surefoot.config.presets import PRESETS
from surefoot.core.settings import belonging_to
from surefoot.sb3.base import OnPolicyAlgorithm
from surefoot.sb3.schedules import ScheduleLike, as_function

_BOTH = ("n_steps", "batch_size", "gamma", "gae_lambda", "normalize_advantage", "target_kl")
_LOGGED = {name: name for name in ("value_loss", "explained_variance", "learning_rate")}
_RANGES = ("clip_range", "clip_range_vf")
_LEAST_RANGE = 1e-12  # A schedule may bring a clip range down to 0.

# The values of the settings that SB3 has no argument for.
_PPO = belonging_to(algorithms.PPO, PRESETS["sb3"].settings_for("ppo"))
_TRPO = belonging_to(algorithms.TRPO, PRESETS["sb3"].settings_for("trpo"))


class PPO(OnPolicyAlgorithm):
    """Proximal policy optimisation."""

    _algo = "ppo"
    _logged: ClassVar[Mapping[str, str]] = _LOGGED | {
        "policy_gradient_loss": "policy_loss",
        "approx_kl": "kl",
        "clip_fraction": "clip_fraction",
        "clip_range": "clip_range",
    }

    batch_size: int | None
    max_grad_norm: float

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: ScheduleLike = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        clip_range_vf: ScheduleLike | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: Any = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._set_up(locals())

    def _set_up(self, arguments: Mapping[str, Any]) -> None:
        """As in SB3, the model's clip ranges are functions of the remaining progress."""
        given = [name for name in _RANGES if arguments[name] is not None]
        super()._set_up({**arguments, **{name: as_function(arguments[name]) for name in given}})

    def _settings(self) -> algorithms.PPO:
        own = vars(self)
        values = {name: own[name] for name in (*_BOTH, "n_epochs", "ent_coef", "vf_coef")}
        for name in _RANGES:
            if own[name] is not None:
                values[name] = self._scheduled.latest(name) or _LEAST_RANGE
        values["learning_rate"] = self._scheduled.latest("learning_rate")
        values["max_grad_norm"] = None if self.max_grad_norm == math.inf else self.max_grad_norm
        return algorithms.PPO(**_PPO | values)

    def _record(self, metrics: Mapping[str, float]) -> None:
        used: Any = self._trainer.learner.algorithm
        self._n_updates += used.n_epochs
        value_term, bonus = used.vf_coef * metrics["value_loss"], used.ent_coef * metrics["entropy"]
        self.logger.record("train/entropy_loss", -metrics["entropy"])
        self.logger.record("train/loss", metrics["policy_loss"] + value_term - bonus)
        if used.clip_range_vf is not None:
            self.logger.record("train/clip_range_vf", used.clip_range_vf)


class TRPO(OnPolicyAlgorithm):
    """Trust region policy optimisation."""

    _algo = "trpo"
    _logged: ClassVar[Mapping[str, str]] = _LOGGED | {"kl_divergence_loss": "kl"}

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: ScheduleLike = 1e-3,
        n_steps: int = 2048,
        batch_size: int = 128,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float = 0.95,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: Any = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: float = 0.01,
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._set_up(locals())

    def _settings(self) -> algorithms.TRPO:
        search = ("line_search_shrinking_factor", "line_search_max_iter")
        others = ("cg_max_steps", "cg_damping", "n_critic_updates", "sub_sampling_factor")
        values = {name: getattr(self, name) for name in (*_BOTH, *search, *others)}
        values["learning_rate"] = self._scheduled.latest("learning_rate")
        return algorithms.TRPO(**_TRPO | values)

    def _record(self, metrics: Mapping[str, float]) -> None:
        self._n_updates += 1
        self.logger.record("train/policy_objective", -metrics["policy_loss"])
        self.logger.record("train/is_line_search_success", 1.0 - metrics["rejected"])
