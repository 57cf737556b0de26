"""The one training loop: collect, update, evaluate. Hooks do everything else."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter
from typing import Any

from surefoot.config.criterion import highest_mean
from surefoot.config.run import Config
from surefoot.config.validation import NO_VALIDATION, Validation
from surefoot.core.errors import SettingError
from surefoot.envs.calls import EnvCall, first_failure
from surefoot.policy.policy import Policy, state_of
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.collector import Steps
from surefoot.training import hooks
from surefoot.training.evaluator import BestPolicy, RunEvaluator
from surefoot.training.learner import Learner
from surefoot.training.metrics_log import checked_record
from surefoot.training.progress import Progress, next_rollout_steps, priming_steps, split_steps
from surefoot.training.rival_evaluator import RivalEvaluator
from surefoot.training.team_learner import TeamLearner
from surefoot.workers.local import RolloutSource
from surefoot.workers.pool import Workers


class TrainingLoop:
    """One run. Afterwards, `policy` is its last policy and `best` the best that it evaluated."""

    def __init__(
        self,
        config: Config,
        learner: Learner | TeamLearner,
        collector: RolloutSource,
        workers: Workers | None,
        all_hooks: Sequence[hooks.Hook],
        progress: Progress,
        best: BestPolicy | None = None,
        validation: Validation = NO_VALIDATION,
    ) -> None:
        self._config, self._learner, self._hooks = config, learner, all_hooks
        self._collector, self._workers = collector, workers
        self._stopped, self._began = False, perf_counter()
        self.progress, self.policy = progress, Policy(learner.policy_state)
        self.best, self._validation = best, validation
        self._has_ended = False

    def run(self) -> None:
        """Train. Every hook that saw the start sees the end, whatever happens in between."""
        started: list[hooks.Hook] = []
        try:
            for hook in self._hooks:
                hook.on_start(hooks.StartEvent(*self._event_fields(), self._config.values()))
                started.append(hook)
            self._train()
        except BaseException as error:
            self._end(started, error)
            raise
        self._end(started, None)

    def stop(self) -> None:
        """`Event.stop`."""
        self._stopped = True

    def record(self, name: str, value: float) -> None:
        """`Event.record`."""
        self._refuse_after_end("record")
        number = checked_record(name, value)
        for hook in self._hooks:
            hook._on_record(name, number)

    def call(self, call: EnvCall) -> list[Any]:
        """`Event.call`. A call that fails is kept too, since it may have changed something."""
        assert self._workers is not None
        self._refuse_after_end("call")
        results = self._workers.call(self._learner.policy_state, call)
        failure = first_failure(results)
        earlier = self.progress.calls
        kept = call._replace(may_fail=failure is not None)
        self.progress = self.progress._replace(calls=(*earlier, kept))
        if failure:
            raise failure
        alike = (
            old.arguments for old in reversed(earlier) if old.evaluation and old.name == call.name
        )
        if call.evaluation and call.arguments != next(alike, None):
            # Earlier scores no longer compare.
            self.progress = self.progress._replace(best=None, baseline_returns=())
        return results

    def _refuse_after_end(self, method: str) -> None:
        if self._has_ended:
            raise SettingError(
                f"The run is over, so {method} cannot be used in on_end or later. Use it in "
                "on_update or on_evaluation."
            )

    def _train(self) -> None:
        config, normaliser = self._config, self._learner.policy_state.normaliser
        priming = priming_steps(config)
        if priming and normaliser and not normaliser.moments.samples and not self._finished:
            self._learner.prime(self._collect(priming, episodes=None))
            self.policy = Policy(self._learner.policy_state)

        while not self._finished:
            spent = self.progress.steps
            steps = next_rollout_steps(config, spent, self._learner.horizon)
            buffer = self._collect(steps, config.algorithm.n_episodes)
            if self._stopped:
                self._learner.skip(buffer)
            else:
                self._update(buffer, spent / config.run.steps)
                self._evaluate_if_due()
                self._send("_on_round", hooks.RoundEvent, self.progress)
        self._evaluate_if_due()  # for a run that was stopped before an update

    @property
    def _finished(self) -> bool:
        return self._stopped or self.progress.steps >= self._config.run.steps

    def _collect(self, steps: int, episodes: int | None) -> RolloutBuffer:
        self._learner.observe_calls(self.progress.calls)
        began, shares = perf_counter(), split_steps(steps, self._config.run.n_envs)
        buffer = self._collector.collect(self._learner.behaviour(), Steps(shares, episodes))
        seconds = perf_counter() - began
        self.progress = self.progress.after(buffer, self._config.run)
        longest = int(buffer.episode_lengths.max(initial=0))
        if longest > self._learner.policy_state.longest_episode:
            self._learner.policy_state = replace(
                self._learner.policy_state, longest_episode=longest
            )

        mean_return, infos = self.progress.mean_return, self.progress.infos
        success_rate = infos.success_rate() if infos else None
        info = infos.figures(self._config.run.info_keys) if infos else {}
        figures = mean_return, seconds, success_rate, info
        self._send("on_rollout", hooks.RolloutEvent, buffer, *figures)
        return buffer

    def _update(self, buffer: RolloutBuffer, spent: float) -> None:
        began = perf_counter()
        metrics = self._learner.update(buffer, spent)
        self.policy = Policy(self._learner.policy_state)
        self.progress = self.progress._replace(updates=self.progress.updates + 1)
        self._send("on_update", hooks.UpdateEvent, metrics, perf_counter() - began)

    def _evaluate_if_due(self) -> None:
        every, steps = self._config.run.eval_every, self.progress.steps
        latest = self.progress.evaluated_at
        if (
            every
            and latest != steps
            and (self._finished or steps // every > (latest or 0) // every)
        ):
            self._evaluate()

    def _evaluate(self) -> None:
        assert self._workers is not None
        began = perf_counter()
        run = self._config.run, self._workers, self.progress, self._validation
        league = self._learner.league if isinstance(self._learner, TeamLearner) else None
        evaluator = RivalEvaluator(*run, league) if league else RunEvaluator(*run)
        latest, made_trial = evaluator.evaluate(self._learner.policy_state, is_last=self._finished)
        checks = latest.score.limits
        self._learner.observe_evaluation({name: highest_mean(checks[name]) for name in checks})
        self.policy = latest.policy
        self._learner.policy_state = state = state_of(latest.policy)

        best = latest
        if self.best and self.progress.best:
            best = evaluator.better_of(latest, evaluator.under_cap_of(state, self.best))
        new_best = None if best is self.best else best
        self.best = best
        self.progress = self.progress._replace(
            evaluated_at=self.progress.steps,
            best=best.score,
            made_trial=made_trial,
            baseline_returns=evaluator.baseline_returns(),
        )
        assert latest.evaluation is not None
        paired = self.progress.baseline_returns[: len(latest.evaluation.returns)]
        baseline_mean = statistics.fmean(paired) if paired else None
        figures = latest.evaluation, best.score.mean_return, best is latest, perf_counter() - began
        self._send("on_evaluation", hooks.EvaluationEvent, *figures, baseline_mean, new_best)

    def _send(self, method: str, kind: type[hooks.Event], *fields: Any) -> None:
        """Call this method of each hook, with an event that has these fields of its own."""
        event = kind(*self._event_fields(), *fields)
        for hook in self._hooks:
            getattr(hook, method)(event)

    def _end(self, started: Sequence[hooks.Hook], error: BaseException | None) -> None:
        event, self._has_ended = hooks.EndEvent(*self._event_fields(), error), True
        with ExitStack() as each:  # One hook's failure does not keep the others from their end.
            for hook in reversed(started):
                each.callback(hook.on_end, event)

    def _event_fields(self) -> tuple[int, int, float, Policy, hooks.RunControls]:
        elapsed = perf_counter() - self._began
        controls = hooks.RunControls(self.stop, self.record, self.call)
        return self.progress.steps, self._config.run.steps, elapsed, self.policy, controls
