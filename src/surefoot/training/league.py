"""The opponents of a run: who they are, how often each is played, and everyone's rating."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.config.opponents import Opponents
from surefoot.core.arrays import Array
from surefoot.maths.ratings import bradley_terry
from surefoot.policy.container import StoredData, inside, join_pieces, nested
from surefoot.policy.file import parse_policy, stored_policy
from surefoot.policy.state import Lineups, PolicyState, Rival
from surefoot.policy.teams import groups_of, random_player
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.credit import reward_key
from surefoot.rollout.matches import RANDOM, results_of, seats_of_sides

# The pool has at most so many past selves, and unless that leaves fewer than two, so many weights.
POOL_SIZE, POOL_PARAMETERS = 20, 16_000_000
SNAPSHOTS = 40  # in a run
KEPT_EVALUATIONS = 100  # whose games count in the ratings

# The shares of the games in self-play. The rest go to the pool and any anchors.
AGAINST_PRESENT = 0.4
# The random player leads to positions that good players never reach. But where the policy has to
# guess, learning to exploit it would move the policy off the equilibrium.
AGAINST_RANDOM, AGAINST_RANDOM_IF_GUESSING = 0.3, 0.05
LEAST_WEIGHT = 0.02  # of an opponent that never wins, where one that always wins has 1
DECAY = 0.9  # of the recent results, at each update

Points = Mapping[int, Sequence[float]]  # in each game, by the opponent's player


class PastSelf(NamedTuple):
    """A member of the pool."""

    player: int  # in the table of results
    policy: PolicyState
    stored: StoredData  # which every checkpoint holds


class League:
    """Its opponents are the random player, the anchors, and the pool, in that order.

    The table of results has a player for each of the first two kinds, for the present policy from
    one snapshot to the next, and for each evaluated policy.
    """

    def __init__(self, policy: PolicyState, opponents: Opponents, n_envs: int, steps: int) -> None:
        assert policy.team is not None
        self._team, self._is_self_play = policy.team, opponents.is_self_play
        self.anchors: dict[str, Rival] = {RANDOM: random_player(policy)} | opponents.rivals()
        self._against_random = (
            AGAINST_RANDOM if policy.deterministic else AGAINST_RANDOM_IF_GUESSING
        )
        self._pool: list[PastSelf] = []
        size = sum(own.architecture.size for own in groups_of(policy))
        self._pool_size = min(POOL_SIZE, max(POOL_PARAMETERS // size, 2))
        self._network, self._sides = policy.architecture.network, seats_of_sides(policy.team)
        self._snapshot_every, self._steps_since_snapshot = max(steps // SNAPSHOTS, 1), 0
        self._recent = np.zeros((len(self.anchors), 2))  # points and games, against each opponent
        self._returns = np.zeros((n_envs, len(policy.team.names)))  # in the unfinished games
        self._results: dict[tuple[int, int], tuple[float, float]] = {}  # points and games
        self._present, self._last_player = len(self.anchors), len(self.anchors)
        self._evaluated: list[int] = []
        self._best = 0

    @property
    def opponents(self) -> tuple[Rival, ...]:
        return (*self.anchors.values(), *(past.policy for past in self._pool))

    @property
    def _players(self) -> list[int]:
        """Those of `opponents`."""
        return [*range(len(self.anchors)), *(past.player for past in self._pool)]

    def lineups(self) -> Lineups:
        """The policy plays one side against an opponent, the more often the more it loses."""
        points, games = self._recent.T
        weights = LEAST_WEIGHT + (1 - (points + 0.5) / (games + 1)) ** 2
        weights[0], of_present = 0.0, 0.0
        if self._is_self_play:
            weights *= (1 - AGAINST_PRESENT - self._against_random) / (weights.sum() or 1)
            weights[0] = self._against_random
            of_present = 1 - weights.sum()
        count = len(self._sides)
        players = [np.where(self._sides, 0, 1 + opponent) for opponent in range(len(weights))]
        chances = np.append(of_present, weights.repeat(count) / count)
        everyone = np.zeros((1, len(self._team.names)), int)
        return Lineups(
            self.opponents, np.concatenate([everyone, *players]), chances / chances.sum()
        )

    def observe(self, joint: RolloutBuffer, players: Array) -> None:
        """Count a rollout's games. `players` are those of each segment, by agent."""
        rewards = np.column_stack([joint.infos[reward_key(name)] for name in self._team.names])
        returns = np.add.reduceat(rewards, joint.segment_ends - joint.segment_sizes)
        returns += joint.carried_in(self._returns)
        self._returns = joint.carried_out(self._returns, returns)
        counts = joint.ends_an_episode() & players.any(axis=1)
        own_side = ((players[counts] == 0) @ self._sides.T).argmax(axis=1)
        _, points = results_of(returns[counts], self._sides, own_side)
        opponents, size = players[counts].max(axis=1) - 1, len(self._recent)
        new = np.column_stack([np.bincount(opponents, x, size) for x in (points, None)])
        self._recent = DECAY * self._recent + new
        for opponent, (scored, games) in zip(self._players, new.tolist(), strict=True):
            self._record(self._present, opponent, scored, games)
        self._steps_since_snapshot += len(joint)

    def snapshot_if_due(self, policy: PolicyState) -> None:
        """In a full pool, it replaces the member that the policy beats most often."""
        if self._steps_since_snapshot < self._snapshot_every:
            return
        player, self._present, self._steps_since_snapshot = self._present, self._new_player(), 0
        if not self._is_self_play:
            return
        policy = replace(policy, deterministic=False)
        past, first = PastSelf(player, policy, stored_policy(policy)), len(self.anchors)
        if len(self._pool) < self._pool_size:
            self._pool.append(past)
            self._recent = np.vstack([self._recent, [0.0, 0.0]])
        else:
            points, games = self._recent[first:].T
            weakest = int(np.argmax((points + 0.5) / (games + 1)))
            self._pool[weakest], self._recent[first + weakest] = past, 0.0

    def strongest(self, count: int) -> dict[int, Rival]:
        """So many members of the pool, by their players."""
        places, ratings, _ = self._fit()
        ranked = sorted(self._pool, key=lambda past: -ratings[places[past.player]])
        return {past.player: past.policy for past in ranked[:count]}

    def rate(self, points: Points) -> float:
        """The rating of a newly evaluated policy."""
        self._evaluated.append(self._new_player())
        if len(self._evaluated) > KEPT_EVALUATIONS:
            oldest = next(player for player in self._evaluated if player != self._best)
            self._evaluated.remove(oldest)
            self._results = {pair: x for pair, x in self._results.items() if pair[0] != oldest}
        self._record_games(self._evaluated[-1], points)
        places, ratings, _ = self._fit()
        return float(ratings[places[self._evaluated[-1]]])

    def take_latest_as_best(self) -> None:
        """Of the evaluated policies."""
        self._best = self._evaluated[-1]

    def add_games_of_best(self, points: Points) -> None:
        """They correct a rating that came from weaker opponents."""
        self._record_games(self._best, points)

    def is_best_clearly_ahead(self) -> bool:
        """Of the latest evaluated policy, by over two standard errors."""
        places, ratings, covariance = self._fit()
        pair, signs = [places[self._best], places[self._evaluated[-1]]], np.array([1, -1])
        variance = signs @ covariance[np.ix_(pair, pair)] @ signs
        return bool(signs @ ratings[pair] > 2 * np.sqrt(max(variance, 0)))

    def _record_games(self, player: int, points: Points) -> None:
        for opponent, own in points.items():
            self._record(player, opponent, sum(own), len(own))

    def _new_player(self) -> int:
        self._last_player += 1
        return self._last_player

    def _record(self, player: int, opponent: int, points: float, games: float) -> None:
        if games:
            before = self._results.get((player, opponent), (0.0, 0.0))
            self._results[player, opponent] = before[0] + points, before[1] + games

    def _fit(self) -> tuple[dict[int, int], Array, Array]:
        """Each player's place in the other two: the ratings, and their covariance."""
        players = sorted({*self._players, *(one for pair in self._results for one in pair)})
        places = {player: place for place, player in enumerate(players)}
        table = np.zeros((2, len(players), len(players)))
        for (player, opponent), result in self._results.items():
            table[:, places[player], places[opponent]] = result
        return places, *bradley_terry(*table)

    def stored(self) -> StoredData:
        """A copy of all but the anchors, as part of a checkpoint."""
        header = {
            "pool": [past.player for past in self._pool],
            "present": self._present,
            "last_player": self._last_player,
            "steps_since_snapshot": self._steps_since_snapshot,
            "evaluated": list(self._evaluated),
            "best": self._best,
        }
        results = np.array([(*pair, *result) for pair, result in self._results.items()])
        tensors = {"recent": self._recent.copy(), "returns": self._returns, "results": results}
        pool = (nested(f"pool_{i}", past.stored) for i, past in enumerate(self._pool))
        return join_pieces(StoredData(header, tensors), *pool)

    def restore(self, stored: StoredData) -> None:
        """The inverse."""
        header, tensors = stored
        for i, player in enumerate(header["pool"]):
            own = inside(f"pool_{i}", stored)
            policy = parse_policy(Path("A member of the pool"), own, self._network)
            self._pool.append(PastSelf(player, policy, own))
        self._present, self._last_player = header["present"], header["last_player"]
        self._steps_since_snapshot = header["steps_since_snapshot"]
        self._evaluated, self._best = list(header["evaluated"]), header["best"]
        self._recent, self._returns = tensors["recent"].copy(), tensors["returns"]
        for player, opponent, points, games in tensors["results"].tolist():
            self._record(int(player), int(opponent), points, games)
