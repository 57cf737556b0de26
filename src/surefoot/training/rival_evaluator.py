"""The evaluations of a run with opponents: games against them, and a rating from those."""

import math
from dataclasses import replace

from surefoot.config.criterion import is_further_over
from surefoot.config.run import RunSettings
from surefoot.config.validation import Validation
from surefoot.policy.policy import state_of
from surefoot.policy.state import PolicyState
from surefoot.rollout.evaluation import Episode
from surefoot.rollout.matches import outcomes_by_side, play_match
from surefoot.training.evaluator import BestPolicy, RunEvaluator
from surefoot.training.league import League, Points
from surefoot.training.progress import Progress
from surefoot.workers.pool import Workers

PAST_SELVES = 4  # of the pool's strongest, that an evaluation plays


class RivalEvaluator(RunEvaluator):
    """The episodes are shared evenly among the opponents and the sides."""

    def __init__(
        self,
        run: RunSettings,
        workers: Workers,
        progress: Progress,
        validation: Validation,
        league: League,
    ) -> None:
        super().__init__(run, workers, progress, validation)
        self._league = league
        self._opponents = dict(enumerate(league.anchors.values())) | league.strongest(PAST_SELVES)
        self._games = math.ceil(len(self._seeds) / (len(league.anchors) + PAST_SELVES))
        self._latest_points: Points = {}

    def evaluate(self, policy: PolicyState, *, is_last: bool) -> tuple[BestPolicy, bool]:
        """The evaluation's returns are those against the anchors, or else the random player."""
        matches = self._play_all(policy)
        self._latest_points = _points_in(matches)
        rating = self._league.rate(self._latest_points)
        if self._progress.best is None:  # as at the start, and after a change of the task
            self._league.take_latest_as_best()

        by_anchor = {name: matches[player] for player, name in enumerate(self._league.anchors)}
        scored = list(by_anchor.values())[1:] or [matches[0]]
        latest = self._score(policy, [game for match in scored for game in match])
        assert latest.evaluation is not None
        outcomes = {name: outcomes_by_side(match) for name, match in by_anchor.items()}
        evaluation = replace(latest.evaluation, rating=rating, outcomes=outcomes)
        if self._run.best_by == "return":
            latest = latest._replace(score=latest.score._replace(value=rating))
        return latest._replace(evaluation=evaluation), self._progress.made_trial

    def better_of(self, latest: BestPolicy, earlier: BestPolicy) -> BestPolicy:
        """Limits and any `best_by` decide as in other runs, and otherwise the games do."""
        both = latest.score.limits, earlier.score.limits
        if self._run.best_by != "return" or is_further_over(*both) or is_further_over(*both[::-1]):
            best = super().better_of(latest, earlier)
        else:
            best = earlier if self._is_stronger(state_of(earlier.policy)) else latest
        if best is latest:
            self._league.take_latest_as_best()
        return best

    def _is_stronger(self, best: PolicyState) -> bool:
        """Than the latest policy, which has learnt more and so has the benefit of any doubt.

        A policy may be rated higher only because it sets more traps for weak opponents. So against
        today's opponents it must lose fewer games too.
        """
        if not self._league.is_best_clearly_ahead():
            return False
        points = _points_in(self._play_all(best))
        self._league.add_games_of_best(points)
        loses_fewer = _count_losses(points) < _count_losses(self._latest_points)
        return loses_fewer and self._league.is_best_clearly_ahead()

    def under_cap_of(self, policy: PolicyState, best: BestPolicy) -> BestPolicy:
        """Its games stay in the ratings as they were."""
        return best

    def _play_all(self, policy: PolicyState) -> dict[int, list[Episode]]:
        """A match against each opponent. Each start is played from every side, so luck cancels."""
        assert policy.team is not None
        sides = len(policy.team.sides)
        starts = self._episodes(self._seeds[: math.ceil(self._games / sides)], policy.deterministic)
        until = starts._replace(
            seeds=[seed for seed in starts.seeds for _ in range(sides)],
            scenarios=[scenario for scenario in starts.scenarios for _ in range(sides)],
        )
        return {
            player: play_match(self._workers.run_episodes, policy, opponent, until)
            for player, opponent in self._opponents.items()
        }


def _points_in(matches: dict[int, list[Episode]]) -> Points:
    return {player: [game.points for game in match] for player, match in matches.items()}


def _count_losses(points: Points) -> int:
    return sum(own.count(0.0) for own in points.values())
