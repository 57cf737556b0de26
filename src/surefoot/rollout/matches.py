"""Games of a policy against an opponent, from each side in turn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from surefoot.core.arrays import Array
from surefoot.policy.state import Behaviour, Lineups, PolicyState, Rival
from surefoot.rollout.collector import Episodes
from surefoot.rollout.credit import reward_key
from surefoot.rollout.evaluation import Episode, Evaluation, Outcomes
from surefoot.rollout.summaries import Summaries
from surefoot.spaces.teams import Team

RANDOM = "random"  # the name of `random_player`


def seats_of_sides(team: Team) -> Array:
    """(sides, agents) flags."""
    return np.array([[name in own for name in team.names] for own in team.sides.values()])


def results_of(returns: Array, sides: Array, own: Array) -> tuple[Array, Array]:
    """For each game, its own side's mean return, and its points: 1 for a win and ½ for a draw.

    `returns` is (games, agents). A side wins if its return is higher than that of every other.
    """
    by_side = returns @ sides.T / sides.sum(axis=1)
    is_own = np.arange(len(sides)) == np.reshape(own, (-1, 1))
    totals = np.where(is_own, by_side, 0).sum(axis=1)
    best_other = np.where(is_own, -np.inf, by_side).max(axis=1)
    is_draw = np.isclose(totals, best_other, rtol=1e-9, atol=0)
    return totals, np.where(is_draw, 0.5, totals > best_other)


def agent_returns(episodes: Sequence[Episode], team: Team) -> Array:
    """(episodes, agents)."""
    summaries = Summaries.concatenate([episode.info for episode in episodes])
    return np.column_stack([summaries.sums(reward_key(name)) for name in team.names])


def play_match(
    play: Callable[[Behaviour, Episodes], list[Episode]],
    policy: PolicyState,
    opponent: Rival,
    until: Episodes,
) -> list[Episode]:
    """The policy has the first side in the first episode, the next in the next, and so on.

    An episode's return is then that side's.
    """
    assert policy.team is not None
    sides, played = seats_of_sides(policy.team), {}
    for side, name in enumerate(policy.team.sides):
        own = slice(side, None, len(sides))
        if not len(until.seeds[own]):
            break
        players = np.where(sides[side : side + 1], 0, 1)
        lineups = Lineups((opponent,), players, np.ones(1), likeliest=until.deterministic)
        # The opponent may need noise, even if the policy does not.
        sampled = until.part(own)._replace(deterministic=False)
        episodes = play(Behaviour(policy, lineups=lineups), sampled)
        totals, points = results_of(agent_returns(episodes, policy.team), sides, np.array(side))
        places = range(len(until.seeds))[own]
        for i, episode, total, won in zip(places, episodes, totals, points, strict=True):
            played[i] = episode._replace(total_reward=float(total), side=name, points=float(won))
    return [played[i] for i in sorted(played)]


def outcomes_by_side(episodes: Sequence[Episode]) -> dict[str, Outcomes]:
    """Of a match."""
    outcomes = {}
    for side in dict.fromkeys(episode.side for episode in episodes):
        points = np.array([episode.points for episode in episodes if episode.side == side])
        win, draw, loss = (float(np.mean(points == x)) for x in (1, 0.5, 0))
        outcomes[side] = Outcomes(win, draw, loss, len(points))
    return outcomes


def won_and_lost(by_side: Mapping[str, Outcomes]) -> tuple[float, float]:
    """The two shares, as means over the sides."""
    sides = by_side.values()
    return fmean(side.win for side in sides), fmean(side.loss for side in sides)


def group_returns(summaries: Summaries, team: Team) -> dict[str, float]:
    """The mean return of one agent of each group."""
    return {
        group.name: float(np.mean([summaries.sums(reward_key(name)) for name in group.agents]))
        for group in team.groups
    }


def with_groups(
    evaluation: Evaluation, episodes: Sequence[Episode], team: Team | None
) -> Evaluation:
    """With each group's return, if the policy has played them all."""
    if team is None or episodes[0].side:
        return evaluation
    summaries = Summaries.concatenate([episode.info for episode in episodes])
    return replace(evaluation, groups=group_returns(summaries, team))
