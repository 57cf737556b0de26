"""PPO with action masks, with the signature and defaults of sb3-contrib's `MaskablePPO`."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium.spaces import Box

from surefoot.core.errors import EnvError
from surefoot.policy.file import PolicyFile
from surefoot.sb3.algorithms import PPO
from surefoot.sb3.common.maskable import policies
from surefoot.sb3.common.maskable.utils import check_masking
from surefoot.sb3.predict_arguments import read_given_masks
from surefoot.sb3.schedules import ScheduleLike

__all__ = ["CnnPolicy", "MaskablePPO", "MlpPolicy", "MultiInputPolicy"]

MlpPolicy = policies.MaskableActorCriticPolicy
CnnPolicy = policies.MaskableActorCriticCnnPolicy
MultiInputPolicy = policies.MaskableMultiInputActorCriticPolicy


class MaskablePPO(PPO):
    """PPO in which an action that `env.action_masks()` forbids has probability 0."""

    _algo = "maskable_ppo"
    _maskable = True
    _policies: ClassVar[dict[str, str]] = PPO._policies | {
        MlpPolicy.__name__: "MlpPolicy",
        CnnPolicy.__name__: "CnnPolicy",
        MultiInputPolicy.__name__: "MultiInputPolicy",
    }

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: ScheduleLike = 3e-4,
        n_steps: int = 2048,
        batch_size: int | None = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        clip_range_vf: ScheduleLike | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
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

    def learn(  # type: ignore[override]
        self,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = 1,
        tb_log_name: str = "MaskablePPO",
        reset_num_timesteps: bool = True,
        use_masking: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As PPO's. The policy is marked as masked, or not, by the latest `use_masking`."""
        env = self._present_collector().env.env
        if use_masking:
            check_masking(env)
        self._trainer.mark_masked(bool(use_masking))
        return self._learn(locals())

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """The action or actions among those that `action_masks` allows, and `state` as it came."""
        layouts, observation = self._trainer.learner.policy_state, self._convert(observation)
        arrays, single = layouts.observations.split(observation)
        actions, rows = layouts.actions, len(arrays[0])
        if action_masks is None and actions.masked and actions.mask_key is None:
            warnings.warn(
                "This model was trained with action masks. As in sb3-contrib, predict without "
                "action_masks may choose an action that is not allowed.",
                stacklevel=2,
            )
            action_masks = np.ones((rows, actions.mask_size), bool)
        if action_masks is not None:
            flags = read_given_masks(action_masks, actions, rows)
            action_masks = flags[0] if single else flags
        return self._act(observation, deterministic, action_masks=action_masks)[0], state

    def _start_trainer(self, file: PolicyFile) -> None:
        if isinstance(space := file.policy_state.actions.space, Box):
            raise EnvError(
                "MaskablePPO needs Discrete, MultiDiscrete or MultiBinary actions, not "
                f"{space}. Use PPO."
            )
        super()._start_trainer(file)
