"""Scoring a model under its environment's action masks."""

from collections.abc import Callable
from typing import Any

from surefoot.sb3.common import evaluation
from surefoot.sb3.common.maskable.utils import check_masking, get_action_masks
from surefoot.sb3.common.vec_env import DummyVecEnv
from surefoot.sb3.common.vec_env.base_vec_env import is_vec_env

__all__ = ["evaluate_policy"]


class _MaskedPredictor:
    """Gives each `predict` of a model the present masks of a vector environment."""

    def __init__(self, model: Any, vector: Any) -> None:
        self._model, self._vector = model, vector
        self.action_masks: Any = None

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        self.action_masks = get_action_masks(self._vector)
        return self._model.predict(*arguments, **keywords, action_masks=self.action_masks)


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    use_masking: bool = True,
) -> Any:
    """As `common.evaluation.evaluate_policy`, with only allowed actions if `use_masking`."""
    how = n_eval_episodes, deterministic, render
    results = reward_threshold, return_episode_rewards
    if not use_masking:
        return evaluation.evaluate_policy(model, env, *how, callback, *results)
    vector = env if is_vec_env(env) else DummyVecEnv([lambda: env])
    check_masking(vector)
    predictor = _MaskedPredictor(model, vector)

    def call_back(locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        if callback:
            callback(locals_ | {"model": model, "action_masks": predictor.action_masks}, globals_)

    return evaluation.evaluate_policy(predictor, vector, *how, call_back, *results)
