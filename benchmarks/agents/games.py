"""The games of run.py that are not examples, and the exhaustive test of tic-tac-toe."""

from functools import cache

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import surefoot as sf

EQUILIBRIUM = np.array([0.25, 0.5, 0.25])
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


class RockPaperScissors(ParallelEnv):
    """One throw. Rock's win over scissors pays 2, and the other two wins pay 1."""

    metadata = {"name": "rock_paper_scissors"}  # noqa: RUF012
    possible_agents = ["player_0", "player_1"]  # noqa: RUF012
    PAYS = np.array([[0, -1, 2], [1, 0, -1], [-2, 1, 0]])

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        both, self.agents = self.agents, []
        pay = self.PAYS[actions[both[0]], actions[both[1]]]
        flags = dict.fromkeys(both, True), dict.fromkeys(both, False)
        rewards = dict(zip(both, (pay, -pay), strict=True))
        return dict.fromkeys(both, 0), rewards, *flags, {agent: {} for agent in both}


def count_lost_lines(policy: sf.Policy, *, moves_first: bool) -> tuple[int, int]:
    """Of all ways that an opponent can play tic-tac-toe: how many beat the policy, and how many
    there are. The policy takes its likeliest moves."""

    def has_won(marks: frozenset[int]) -> bool:
        return any(marks.issuperset(line) for line in LINES)

    @cache
    def count(own: frozenset[int], other: frozenset[int], is_own_turn: bool) -> np.ndarray:
        free = [square for square in range(9) if square not in own | other]
        if has_won(own) or has_won(other) or not free:
            return np.array([has_won(other), 1])
        if not is_own_turn:
            return sum(count(own, other | {square}, True) for square in free)
        planes = np.array([[square in own, square in other] for square in range(9)])
        seen = {"observation": planes.reshape(3, 3, 2), "action_mask": np.isin(range(9), free)}
        return count(own | {policy.predict(seen, deterministic=True)}, other, False)

    lost, total = count(frozenset(), frozenset(), moves_first)
    return int(lost), int(total)
