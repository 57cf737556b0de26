"""What random play shows of several agents: whether they are rivals, and must guess."""

from contextlib import ExitStack

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.envs.factory import EnvFactory
from surefoot.envs.probe import EnvInfo
from surefoot.maths.intervals import chance_correlation
from surefoot.policy.team_actor import TeamActor
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.collector import Episodes
from surefoot.rollout.credit import reward_key
from surefoot.rollout.evaluation import Evaluator
from surefoot.spaces.teams import VIEWS
from surefoot.workers.players import random_team

TRIAL_EPISODES, TRIAL_STEPS = 200, 2_000  # It ends with the episode that reaches either.
OPPOSED = -0.3  # a correlation of two agents' rewards that shows them to be rivals


class GameTrial:
    """Some episodes in which every agent acts at random."""

    def __init__(self, env_info: EnvInfo, factory: EnvFactory) -> None:
        actor, self._label = TeamActor(random_team(env_info)), factory.label
        self._layout = actor.layout
        self._episodes: list[RolloutBuffer] = []
        with factory.code.own_imports(), ExitStack() as stack:
            collector = Evaluator(factory, [factory.open(stack, quiet=True)]).collector
            for seed in range(TRIAL_EPISODES):
                pieces = collector.collect_episodes(actor, Episodes([seed], False, TRIAL_STEPS))
                self._episodes.append(RolloutBuffer.concatenate(list(pieces)))
                if sum(map(len, self._episodes)) >= TRIAL_STEPS:
                    break

    def shows_rivals(self) -> bool:
        """Whether one agent gains as another loses: in the same steps, or over whole episodes."""
        episodes = list(map(self._rewards_in, self._episodes))
        rewards, returns = np.concatenate(episodes), np.array([x.sum(axis=0) for x in episodes])
        if not rewards.any():
            raise SettingError(
                f"Random play in {self._label} earned nothing, so it does not show whether its "
                "agents are rivals. Give opponents=surefoot.SelfPlay() (--opponents self) if they "
                "are, or opponents=None (--opponents none) if they are a team."
            )
        # Agents that are merely paid at different times have a negative correlation too.
        centred = rewards - rewards.mean(axis=0)
        in_steps = np.maximum(_cosines(rewards), _cosines(centred)) < OPPOSED
        beyond_chance = -chance_correlation(len(returns))
        in_episodes = _cosines(returns - returns.mean(axis=0)) < min(OPPOSED, beyond_chance)
        is_zero_sum = np.abs(returns.sum(axis=1)).max() <= 1e-6 * np.abs(returns).max()
        return bool(is_zero_sum or (in_steps | in_episodes).any())

    def shows_guessing(self) -> bool:
        """Whether the same move in the same position has had two outcomes, or agents act at once.

        If not, nothing is hidden from the mover, and there is a best move that needs no chance.
        """
        if not self._layout.team.in_turns:
            return True
        outcomes: dict[bytes, bytes] = {}
        for episode in self._episodes:
            rewards, rows = self._rewards_in(episode), range(len(episode))
            positions = [self._position(episode, row) for row in rows]
            # The last step may have been cut by a clock that no agent sees.
            for row in rows if episode.terminated[-1] else rows[:-1]:
                move = positions[row] + episode.actions[row, : self._layout.state_at].tobytes()
                outcome = rewards[row].tobytes() + b"".join(positions[row + 1 : row + 2])
                if outcomes.setdefault(move, outcome) != outcome:
                    return True
        return False

    def _rewards_in(self, episode: RolloutBuffer) -> Array:
        """(steps, agents)."""
        keys = map(reward_key, self._layout.team.names)
        rewards: Array = np.nan_to_num(np.column_stack([episode.infos[key] for key in keys]))
        return rewards

    def _position(self, episode: RolloutBuffer, row: int) -> bytes:
        """Who moves, and what it sees."""
        moves = episode.observations[row, self._layout.moves]
        mover, seen = self._layout.team.names[moves.argmax()], [moves]
        for leaf, in_pixels, columns, _ in self._layout.observations.parts:
            if leaf.path[:2] == (VIEWS, mover):
                seen.append((episode.pixels if in_pixels else episode.observations)[row, columns])
        return b"".join(part.tobytes() for part in seen)


def _cosines(columns: Array) -> Array:
    """Between each two columns, or NaN for one that is all 0."""
    lengths = np.linalg.norm(columns, axis=0)
    with np.errstate(invalid="ignore"):
        cosines: Array = columns.T @ columns / np.outer(lengths, lengths)
    return cosines
