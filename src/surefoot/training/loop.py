"""The one training loop: collect, evaluate, update. Hooks do everything else."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from surefoot.core.rollout import Rollout
from surefoot.policy.policy import Policy
from surefoot.rollout.workers import Workers
from surefoot.training import budget
from surefoot.training.config import Config
from surefoot.training.evaluation import summarise
from surefoot.training.hooks import (
    EndEvent,
    EvaluationEvent,
    Hook,
    RolloutEvent,
    StartEvent,
    UpdateEvent,
)
from surefoot.training.learner import Learner
from surefoot.training.seeds import Streams

RECENT_EPISODES = 100


class Loop:
    """One run. Afterwards, `policy` is its last policy and `best` its best evaluated one."""

    def __init__(
        self,
        config: Config,
        learner: Learner,
        collectors: Workers,
        evaluators: Workers,
        hooks: Sequence[Hook],
    ) -> None:
        self._config, self._learner, self._hooks = config, learner, hooks
        self._collectors, self._evaluators = collectors, evaluators
        self._eval_seeds = Streams(config.run.seed).evaluation(config.run.eval_episodes)
        self._recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._stopped, self._began = False, perf_counter()
        self._evaluated: Policy | None = None
        self._best_mean = -math.inf
        self.steps = 0
        self.policy = Policy(learner.checkpoint.contents)
        self.best: Policy | None = None

    def run(self) -> None:
        """Train. Every hook that saw the start sees the end, whatever happens in between."""
        started: list[Hook] = []
        try:
            for hook in self._hooks:
                hook.on_start(StartEvent(*self._now(), self._config.values()))
                started.append(hook)
            self._train()
        except BaseException as error:
            self._end(started, error)
            raise
        self._end(started, None)

    def _train(self) -> None:
        config, every = self._config, self._config.run.eval_every
        priming = budget.priming_steps(config)
        if priming and self._learner.checkpoint.contents.normaliser and not self._stopped:
            self._learner.prime(self._collect(priming, episodes=None))
            self.policy = Policy(self._learner.checkpoint.contents)

        marks_passed = 0
        while self.steps < config.run.steps and not self._stopped:
            steps = budget.next_rollout_steps(config, self.steps)
            rollout = self._collect(steps, config.algorithm.n_episodes)
            if every and self.steps // every > marks_passed:
                marks_passed = self.steps // every
                self._evaluate()
            if not self._stopped:
                self._update(rollout)
        if every and self._evaluated is not self.policy:
            self._evaluate()

    def _collect(self, steps: int, episodes: int | None) -> Rollout:
        began, shares = perf_counter(), budget.share_out(steps, self._config.run.n_envs)
        rollout = self._collectors.collect(self._learner.checkpoint.contents, shares, episodes)
        self.steps += len(rollout)
        self._recent_returns.extend(rollout.episode_returns.tolist())
        mean_return = statistics.fmean(self._recent_returns) if self._recent_returns else math.nan
        event = RolloutEvent(*self._now(), rollout, mean_return, perf_counter() - began)
        for hook in self._hooks:
            hook.on_rollout(event)
        return rollout

    def _evaluate(self) -> None:
        began, cap = perf_counter(), self._config.run.eval_max_steps
        episodes = self._evaluators.play(self._learner.checkpoint.contents, self._eval_seeds, cap)
        evaluation, self._evaluated = summarise(episodes, cap), self.policy
        is_best = evaluation.mean >= self._best_mean  # Of equals, the later has learnt more.
        if is_best:
            self.best, self._best_mean = self.policy, evaluation.mean
        seconds = perf_counter() - began
        event = EvaluationEvent(*self._now(), evaluation, self._best_mean, is_best, seconds)
        for hook in self._hooks:
            hook.on_evaluation(event)

    def _update(self, rollout: Rollout) -> None:
        began = perf_counter()
        metrics = self._learner.learn(rollout)
        self.policy = Policy(self._learner.checkpoint.contents)
        event = UpdateEvent(*self._now(), metrics, perf_counter() - began)
        for hook in self._hooks:
            hook.on_update(event)

    def _end(self, hooks: Sequence[Hook], error: BaseException | None) -> None:
        event = EndEvent(*self._now(), error)
        with ExitStack() as each:  # One hook's failure does not keep the others from their end.
            for hook in reversed(hooks):
                each.callback(hook.on_end, event)

    def _now(self) -> tuple[int, int, float, Policy, Any]:
        elapsed = perf_counter() - self._began
        return self.steps, self._config.run.steps, elapsed, self.policy, self._stop

    def _stop(self) -> None:
        self._stopped = True
