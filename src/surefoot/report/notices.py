"""The hook that points out what a run's figures suggest is amiss."""

import warnings
from collections.abc import Iterable

from surefoot.config.run import RunSettings
from surefoot.training import hooks
from surefoot.training.progress import Progress

_ENOUGH_EPISODES = 10


class Notices(hooks.Hook):
    """Tells of a figure that never appears, and of an unstable simulation."""

    def __init__(self, run: RunSettings) -> None:
        self._run, self._progress, self._has_checked_keys = run, Progress(), False
        self._lacks_success = False

    def on_evaluation(self, event: hooks.EvaluationEvent) -> None:
        self._lacks_success = event.evaluation.success_rate is None

    def _on_round(self, event: hooks.RoundEvent) -> None:
        if event.progress.unstable_episodes and not self._progress.unstable_episodes:
            warnings.warn(
                "MuJoCo's simulation became unstable. Such a step ends its episode and is not "
                "learnt from (see unstable_episodes in the metrics). If that happens often, "
                "shorten the model's timestep, or lower its gains.",
                stacklevel=1,
            )
        self._progress = event.progress
        if event.progress.episodes >= _ENOUGH_EPISODES:
            self._check_keys()

    def on_end(self, event: hooks.EndEvent) -> None:
        if event.error is not None or not self._progress.steps:
            return
        self._check_keys()
        if self._lacks_success and self._run.criterion.name == "success_rate":
            warnings.warn(
                "best_by is success_rate, but no episode's last info had is_success or success. So "
                "the return chose the best policy.",
                stacklevel=1,
            )

    def _check_keys(self) -> None:
        if self._progress.infos and not self._has_checked_keys:
            self._has_checked_keys = True
            seen = zip(self._run.info_keys, self._progress.infos.seen[1:], strict=True)
            warn_of_absent_keys(key for key, was_seen in seen if not was_seen)


def warn_of_absent_keys(keys: Iterable[str]) -> None:
    """Warn of those `info_keys` that no step has had."""
    for key in keys:
        warnings.warn(
            f"info_keys has {key!r}, which no step's info has had so far. Check its spelling. A "
            "CompiledEnv needs an annotated field of that name, which holds one number.",
            stacklevel=3,
        )
