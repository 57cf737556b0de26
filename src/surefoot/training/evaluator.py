"""A run's evaluations: how long their episodes may be, and whether their actions are sampled."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from surefoot.config.criterion import Score, highest_mean, is_further_over
from surefoot.config.run import RandomStreams, RunSettings
from surefoot.config.validation import Validation
from surefoot.policy.container import StoredData
from surefoot.policy.file import PolicyFile
from surefoot.policy.policy import Policy, state_of
from surefoot.policy.state import PolicyState
from surefoot.rollout.collector import Episodes
from surefoot.rollout.estimates import LimitCheck, check_limit
from surefoot.rollout.evaluation import (
    Episode,
    Evaluation,
    default_cap,
    replay_if_long,
    summarise,
)
from surefoot.rollout.matches import with_groups
from surefoot.rollout.summaries import Summaries
from surefoot.training.progress import Progress
from surefoot.workers.pool import Workers

# The likeliest and the sampled actions are compared over at least so many episodes each.
DECIDING_EPISODES = 10

# With `eval_episodes="auto"`, an evaluation has about a quarter of `eval_every`'s steps.
LEAST_STEPS_FOR_LIMITS, MOST_AUTO_EPISODES = 10_000, 1_000


class BestPolicy(NamedTuple):
    """The policy with the best evaluation so far."""

    policy: Policy
    score: Score
    steps: int  # at which it was the run's policy
    evaluation: Evaluation | None = None  # unless it was read from a file

    def to_file(self) -> PolicyFile:
        """The policy with its steps and its score."""
        header: dict[str, Any] = {"steps": self.steps, "eval_mean": self.score.mean_return}
        if self.score.value is not None:
            header["eval_value"] = self.score.value
        if self.score.is_overstated:
            header["eval_overstated"] = True
        if self.score.limits:
            header["eval_limits"] = {
                name: [check.mean, highest_mean(check), check.status]
                for name, check in self.score.limits.items()
            }
        return PolicyFile(state_of(self.policy), StoredData(header, {}))

    @classmethod
    def from_file(cls, file: PolicyFile) -> "BestPolicy":
        """The inverse of `to_file`."""
        header = file.training.header if file.training else {}
        is_overstated = bool(header.get("eval_overstated"))
        limits = {
            name: LimitCheck(file.policy_state.limits[name], mean, (-math.inf, highest), status)
            for name, (mean, highest, status) in header.get("eval_limits", {}).items()
        }
        score = Score(header.get("eval_value"), float(header["eval_mean"]), is_overstated, limits)
        return cls(Policy(file.policy_state), score, int(header["steps"]))


class RunEvaluator:
    """Plays the run's evaluation episodes in `workers`. Their seeds are the same each time."""

    def __init__(
        self, run: RunSettings, workers: Workers, progress: Progress, validation: Validation
    ) -> None:
        self._run, self._workers, self._progress = run, workers, progress
        self._validation = validation
        count = count_episodes(run, progress)
        self._deciding_seeds = RandomStreams(run.seed).evaluation(max(count, DECIDING_EPISODES))
        self._seeds = self._deciding_seeds[:count]

    def evaluate(self, policy: PolicyState, *, is_last: bool) -> tuple[BestPolicy, bool]:
        """The scored policy, marked with how it is best played, and `progress.made_trial` now."""
        progress, was_sampling = self._progress, not policy.deterministic
        policy = replace(policy, deterministic=self._run.deterministic is not False)
        episodes = self._play(policy, self._seeds)

        made_trial = progress.made_trial
        if not made_trial:  # Training may be far from the end of its first long episode.
            made_trial = any(episode.capped for episode in episodes)
            play = partial(self._workers.run_episodes, self._validation.fitted(policy))
            until = self._episodes(self._seeds, policy.deterministic)
            episodes, longest = replay_if_long(play, until, episodes, policy.longest_episode)
            policy = replace(policy, longest_episode=longest)

        is_open = self._run.deterministic == "auto"
        if is_open and (was_sampling or _sampling_may_help(episodes, progress, is_last)):
            policy, episodes = self._choose_actions(policy, episodes, was_sampling)
        return self._score(policy, episodes), made_trial

    def better_of(self, latest: BestPolicy, earlier: BestPolicy) -> BestPolicy:
        """By the run's limits and `best_by`."""
        return latest if self._run.criterion.is_as_good(latest.score, earlier.score) else earlier

    def baseline_returns(self) -> tuple[float, ...]:
        """Those of the progress, unless this evaluation has episodes that the baseline lacks."""
        known = self._progress.baseline_returns
        if self._validation.baseline is None or len(known) >= len(self._seeds):
            return known
        until = self._episodes(self._seeds, deterministic=True)
        return self._validation.baseline_returns(until, self._progress.calls)

    def under_cap_of(self, policy: PolicyState, best: BestPolicy) -> BestPolicy:
        """The best policy, evaluated again if its episodes had less room than this policy's."""
        old = state_of(best.policy)
        has_grown = default_cap(policy.longest_episode) > default_cap(old.longest_episode)
        if self._run.eval_max_steps or not has_grown:
            return best
        state = replace(old, longest_episode=policy.longest_episode)
        episodes = self._play(state, self._seeds)
        return self._score(state, episodes)._replace(steps=best.steps)

    def _score(self, policy: PolicyState, played: list[Episode]) -> BestPolicy:
        """The policy with the figures of its episodes, as a candidate for the best."""
        run, progress = self._run, self._progress
        evaluation = summarise(played, run.eval_max_steps, run.info_keys)
        evaluation = replace(evaluation, limits=self._check_limits(played))
        evaluation = with_groups(evaluation, played, policy.team)
        if evaluation.success_rate is None and progress.infos and progress.infos.has_success:
            evaluation = replace(evaluation, success_rate=0.0)  # It speaks only of its successes.
        score = run.criterion.score_of(evaluation, has_own_cap=run.eval_max_steps is not None)
        return BestPolicy(Policy(policy), score, progress.steps, evaluation)

    def _check_limits(self, played: list[Episode]) -> dict[str, LimitCheck]:
        """`Notices` refuses a key that training has never met, so here an absent one is 0."""
        if not self._run.limits:
            return {}
        summaries = Summaries.concatenate([episode.info for episode in played])
        return {
            name: check_limit(limit, summaries.sums(name).tolist(), is_reported=True)
            for name, limit in self._run.limits.items()
        }

    def _episodes(self, seeds: Sequence[int], deterministic: bool) -> Episodes:
        return self._validation.episodes(seeds, deterministic, self._run.eval_max_steps)

    def _play(self, policy: PolicyState, seeds: Sequence[int]) -> list[Episode]:
        until = self._episodes(seeds, policy.deterministic)
        return self._workers.run_episodes(self._validation.fitted(policy), until)

    def _choose_actions(
        self, policy: PolicyState, episodes: list[Episode], was_sampling: bool
    ) -> tuple[PolicyState, list[Episode]]:
        """Sampling must win clearly to take over. From then on, it stays as long as it wins.

        The best policy within a limit often mixes actions, of which the likeliest alone breaks it.
        """
        sampling = replace(policy, deterministic=False)
        sampled = self._play(sampling, self._deciding_seeds)
        likeliest = episodes
        if len(episodes) < len(sampled):
            likeliest = self._play(policy, self._deciding_seeds)
        if was_sampling:
            is_better = bool(np.mean(_returns(sampled)) > np.mean(_returns(likeliest)))
            is_better |= is_further_over(*map(self._check_limits, (likeliest, sampled)))
        else:
            is_better = is_clearly_higher(_returns(sampled), _returns(likeliest))
        return (sampling, sampled[: len(episodes)]) if is_better else (policy, episodes)


def count_episodes(run: RunSettings, progress: Progress) -> int:
    """With "auto", short episodes come in larger numbers, which narrows the intervals."""
    if run.eval_episodes != "auto":
        return run.eval_episodes
    steps = max(LEAST_STEPS_FOR_LIMITS if run.limits else 0, run.eval_every // 4)
    fitting = steps // max(progress.lengths) if progress.lengths else 0
    return min(max(fitting, DECIDING_EPISODES), MOST_AUTO_EPISODES)


def _sampling_may_help(likeliest: list[Episode], progress: Progress, is_last: bool) -> bool:
    """Whether sampled episodes are worth their time. Training's episodes are such, and are free."""
    if is_last and (not progress.returns or any(episode.capped for episode in likeliest)):
        return True  # Training has no episodes like these.
    if not progress.returns:
        return False
    could_be_best = progress.best is None or progress.mean_return > progress.best.mean_return
    return (is_last or could_be_best) and is_clearly_higher(progress.returns, _returns(likeliest))


def is_clearly_higher(returns: Sequence[float], others: Sequence[float]) -> bool:
    """The gap between the means must be over two standard errors, and also large.

    Large is a third of the returns' size, or twice their spread, since an offset inflates the size.
    """
    first, second = np.array(returns), np.array(others)
    standard_error = math.sqrt(first.var() / len(first) + second.var() / len(second))
    size = max(abs(first.mean()), abs(second.mean()))
    spread = max(first.std(), second.std())
    return bool(first.mean() - second.mean() > max(2 * standard_error, min(size / 3, 2 * spread)))


def _returns(episodes: list[Episode]) -> list[float]:
    return [episode.total_reward for episode in episodes]
