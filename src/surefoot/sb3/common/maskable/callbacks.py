"""Evaluating under action masks while `learn` runs."""

from typing import Any

from surefoot.sb3.common.callbacks import EvalCallback
from surefoot.sb3.common.maskable.evaluation import evaluate_policy
from surefoot.sb3.common.maskable.utils import check_masking

__all__ = ["MaskableEvalCallback"]


class MaskableEvalCallback(EvalCallback):
    """An `EvalCallback` that keeps to the masks of `eval_env`, if `use_masking`."""

    def __init__(self, *args: Any, use_masking: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_masking = use_masking

    def _init_callback(self) -> None:
        if self.use_masking:
            check_masking(self.eval_env)

    def _evaluate_policy(self, *arguments: Any, **keywords: Any) -> Any:
        keywords["use_masking"] = self.use_masking
        return evaluate_policy(*arguments, **keywords)
