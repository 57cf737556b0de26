"""The one training loop: collect, update, evaluate. Hooks do everything else."""

from collections.abc import Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from surefoot.config.run import Config, RandomStreams
from surefoot.policy.policy import Policy
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.evaluation import summarise
from surefoot.training import hooks
from surefoot.training.learner import Learner
from surefoot.training.progress import Progress, next_rollout_steps, priming_steps, split_steps
from surefoot.workers.local import Collector, Workers


class TrainingLoop:
    """One run. Afterwards, `policy` is its last policy and `best` the best that it evaluated."""

    def __init__(
        self,
        config: Config,
        learner: Learner,
        collector: Collector,
        evaluators: Workers | None,
        all_hooks: Sequence[hooks.Hook],
        progress: Progress,
    ) -> None:
        self._config, self._learner, self._hooks = config, learner, all_hooks
        self._collector, self._evaluators = collector, evaluators
        self._eval_seeds = RandomStreams(config.run.seed).evaluation(config.run.eval_episodes)
        self._stopped, self._began = False, perf_counter()
        self.progress, self.policy = progress, Policy(learner.policy_state)
        self.best: Policy | None = None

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

    def _train(self) -> None:
        config, normaliser = self._config, self._learner.policy_state.normaliser
        priming = priming_steps(config)
        if priming and normaliser and not normaliser.moments.samples and not self._finished:
            self._learner.prime(self._collect(priming, episodes=None))
            self.policy = Policy(self._learner.policy_state)

        while not self._finished:
            spent = self.progress.steps
            steps = next_rollout_steps(config, spent)
            buffer = self._collect(steps, config.algorithm.n_episodes)
            if self._stopped:
                self._learner.skip(buffer)
            else:
                self._update(buffer, spent / config.run.steps)
                self._evaluate_if_due()
                event = hooks.RoundEvent(*self._event_fields(), self.progress)
                for hook in self._hooks:
                    hook._on_round(event)
        self._evaluate_if_due()  # for a run that was stopped before an update

    @property
    def _finished(self) -> bool:
        return self._stopped or self.progress.steps >= self._config.run.steps

    def _collect(self, steps: int, episodes: int | None) -> RolloutBuffer:
        began, shares = perf_counter(), split_steps(steps, self._config.run.n_envs)
        buffer = self._collector.collect(self._learner.rollout_policy(), shares, episodes)
        self.progress, seconds = self.progress.after(buffer), perf_counter() - began
        mean_return = self.progress.mean_return
        event = hooks.RolloutEvent(*self._event_fields(), buffer, mean_return, seconds)
        for hook in self._hooks:
            hook.on_rollout(event)
        return buffer

    def _update(self, buffer: RolloutBuffer, spent: float) -> None:
        began = perf_counter()
        metrics = self._learner.update(buffer, spent)
        self.policy = Policy(self._learner.policy_state)
        self.progress = self.progress._replace(updates=self.progress.updates + 1)
        event = hooks.UpdateEvent(*self._event_fields(), metrics, perf_counter() - began)
        for hook in self._hooks:
            hook.on_update(event)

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
        assert self._evaluators is not None
        began, cap, best = perf_counter(), self._config.run.eval_max_steps, self.progress.best_mean
        episodes = self._evaluators.run_episodes(self._learner.policy_state, self._eval_seeds, cap)
        evaluation = summarise(episodes, cap)
        is_best = best is None or evaluation.mean >= best  # Of equals, the later has learnt more.
        if best is None or is_best:
            self.best, best = self.policy, evaluation.mean
        self.progress = self.progress._replace(evaluated_at=self.progress.steps, best_mean=best)
        seconds = perf_counter() - began
        event = hooks.EvaluationEvent(*self._event_fields(), evaluation, best, is_best, seconds)
        for hook in self._hooks:
            hook.on_evaluation(event)

    def _end(self, started: Sequence[hooks.Hook], error: BaseException | None) -> None:
        event = hooks.EndEvent(*self._event_fields(), error)
        with ExitStack() as each:  # One hook's failure does not keep the others from their end.
            for hook in reversed(started):
                each.callback(hook.on_end, event)

    def _event_fields(self) -> tuple[int, int, float, Policy, Any]:
        elapsed = perf_counter() - self._began
        return self.progress.steps, self._config.run.steps, elapsed, self.policy, self._stop

    def _stop(self) -> None:
        self._stopped = True
