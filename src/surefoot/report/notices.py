"""The hooks that point out what a run's figures suggest is amiss."""

import warnings
from collections.abc import Iterable, Mapping

from surefoot.algorithms import PPO, Pathwise
from surefoot.config.criterion import excesses
from surefoot.config.info_trial import HOW_TO_GIVE_A_COST
from surefoot.config.plan import Plan
from surefoot.config.run import RunSettings
from surefoot.core.errors import SettingError
from surefoot.envs.infos import absent_keys
from surefoot.report.output import say
from surefoot.report.text import number, percentage
from surefoot.rollout.estimates import LimitCheck
from surefoot.rollout.summaries import MOST_NAMES
from surefoot.training import hooks
from surefoot.training.progress import Progress

_ENOUGH_EPISODES = 10

# Steps are dear if they have taken this share of a run's time, and at least so many seconds.
DEAR_SHARE, DEAR_SECONDS = 0.9, 30.0


class Notices(hooks.Hook):
    """Tells of a figure that never appears or cannot be logged, and of an unstable simulation."""

    def __init__(self, run: RunSettings) -> None:
        self._run, self._progress, self._has_checked_keys = run, Progress(), False
        self._lacks_success = self._has_too_many_names = False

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
        infos = event.progress.infos
        if infos and len(infos.finished.names) == MOST_NAMES and not self._has_too_many_names:
            self._has_too_many_names = True
            warnings.warn(
                f"info_keys has chosen {MOST_NAMES} numbers, and no further ones will be logged.",
                stacklevel=1,
            )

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
            names, key = self._progress.infos.finished.names, self._run.criterion.info_key
            if unseen := [name for name in self._run.limits if name not in names]:
                raise SettingError(
                    f"limits has {unseen[0]!r}, which no step's info has had in "
                    f"{self._progress.steps:,} steps. {HOW_TO_GIVE_A_COST}"
                )
            warn_of_absent_keys(self._run.info_keys, names)
            if key and key not in names and not absent_keys([key], names):
                warnings.warn(
                    f"best_by needs one number, and {key!r} is a dict. So the return chooses the "
                    f"best policy. Name a number in it, as in info/{key}.KEY_mean.",
                    stacklevel=1,
                )


class SlowEnvHint(hooks.Hook):
    """Tells a new PPO run whose steps are dear, once, of the algorithm that needs fewer."""

    def __init__(self, plan: Plan) -> None:
        algorithm, self._rollouts = plan.config.algorithm, 0
        self._stepping = self._updating = 0.0  # seconds
        self._is_due = isinstance(algorithm, PPO)
        try:
            Pathwise()._check_env(
                plan.policy.actions.space, has_agents=plan.policy.team is not None
            )
            Pathwise()._check(plan.config.network)
        except SettingError:
            self._is_due = False

    def on_start(self, event: hooks.StartEvent) -> None:
        self._is_due &= not event.steps

    def on_rollout(self, event: hooks.RolloutEvent) -> None:
        self._rollouts += 1
        if self._rollouts > 1:  # The first one includes starting the workers.
            self._stepping += event.seconds

    def on_update(self, event: hooks.UpdateEvent) -> None:
        self._updating += event.seconds
        share = self._stepping / (self._stepping + self._updating or 1.0)
        if self._is_due and self._stepping >= DEAR_SECONDS and share >= DEAR_SHARE:
            self._is_due = False
            say(
                f"This run spends {percentage(share)} of its time in the environment. --algo "
                "pathwise (surefoot.Pathwise) computes more for each step, and often needs "
                "fewer of them."
            )


def warn_of_absent_keys(keys: Iterable[str], names: Iterable[str]) -> None:
    """Warn of those `info_keys` that have chosen no number. `names` are those that steps had."""
    for key in absent_keys(keys, names):
        warnings.warn(
            f"info_keys has {key!r}, which no step's info has had so far. Check its spelling. A "
            "CompiledEnv needs an annotated field of that name, which holds one number.",
            stacklevel=3,
        )


def warn_of_broken_limits(checks: Mapping[str, LimitCheck]) -> None:
    """Say by how much a run's best policy misses its limits, if it does."""
    misses = []
    for name, excess in excesses(checks).items():
        limit, mean, *_ = check = checks[name]
        how = f"but its 95% interval reaches {number(excess)} over"
        if check.is_over:
            how = f"which is {number(mean - limit)} over"
        misses.append(f"{name} {number(mean)} an episode, {how} the limit of {limit:g}")
    if misses:
        advice = "Evaluate it on more episodes, or train for more steps."
        if any(check.is_over for check in checks.values()):
            advice = "Train for more steps, or see whether any policy can meet the limits."
        warnings.warn(
            f"No policy of this run was shown to be within its limits. The best one has "
            f"{'; '.join(misses)}. {advice}",
            stacklevel=5,
        )
