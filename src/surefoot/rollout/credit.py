"""From a team's joint steps to each agent's own.

An agent's step runs from its move to its next turn, or to its end, and has all the rewards that it
gets in between. So a step may begin in one rollout and end in the next, which then has it.
"""

from collections.abc import Sequence

import numpy as np

from surefoot.core.arrays import Array
from surefoot.policy.actor import Actor
from surefoot.policy.container import StoredData
from surefoot.policy.state import PolicyState
from surefoot.policy.team_actor import IS_ANONYMOUS, PLAYERS_AT
from surefoot.policy.teams import JointLayout, groups_of
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer, SegmentEnd
from surefoot.spaces import Observations
from surefoot.spaces.teams import AGENT_REWARDS

GOES_ON, UNFINISHED = -1, -2  # besides a `SegmentEnd`, for how a step ends


def reward_key(agent: str) -> str:
    """The name of an agent's reward among a joint buffer's infos."""
    return f"{AGENT_REWARDS}.{agent}"


def sums_between(values: Array, firsts: Array, lasts: Array) -> Array:
    """Σ values[first : last + 1]. Unlike a running sum's difference, it depends on no other."""
    edges = np.column_stack([firsts, lasts + 1]).ravel()
    return np.add.reduceat(np.append(values, 0.0), edges)[::2]


class GroupSteps:
    """Makes the rollouts of one group. A seat is one of its agents in one environment.

    `costs` are the infos' numbers that have limits. Each agent is charged them as it is rewarded.
    """

    def __init__(self, policy: PolicyState, group: int, n_envs: int, costs: Sequence[str]) -> None:
        self._layout = layout = JointLayout(policy, for_critics=True)
        self._agents, state = layout.team.groups[group].agents, groups_of(policy)[group]
        self._members = np.array([layout.team.names.index(name) for name in self._agents])
        self._views = [
            layout.view_of(name, layout.team.groups[group], state) for name in self._agents
        ]
        self._actor, self._costs = Actor(state), costs
        self.seats = n_envs * len(self._agents)
        self._tracker = EpisodeTracker(self.seats)
        # Each seat's unfinished step, if it `waits` for one. `sums` has its reward and costs.
        self._open: dict[str, Array] = self._actor.empty_observations(self.seats)._asdict() | {
            "actions": np.zeros((self.seats, self._actor.action_size), np.float32),
            "sums": np.zeros((self.seats, 1 + len(costs))),
            "waits": np.zeros(self.seats, bool),
        }

    def take(self, joint: RolloutBuffer) -> RolloutBuffer | None:
        """The steps that the policy has finished for these agents, if there are any."""
        size, count = len(joint), len(self._members)
        envs = joint.segment_envs.repeat(joint.segment_sizes)
        first_rows = np.flatnonzero(np.diff(envs, prepend=-1))
        self._drop_lost_episodes(joint)

        # These are (agents, joint steps). A step that waits goes on from its environment's first.
        players = joint.actions[:, self._layout.state_at + PLAYERS_AT + self._members].T
        moves = (joint.observations[:, self._layout.moves].T[self._members] != 0) & (players == 0)
        waits = np.zeros_like(moves)
        waits[:, first_rows] = self._open["waits"].reshape(-1, count)[envs[first_rows]].T
        outcomes = self._outcomes(joint, moves)

        firsts = np.flatnonzero(moves | waits)
        if not len(firsts):
            return None
        possible_lasts = np.flatnonzero(np.isfinite(outcomes))
        lasts = possible_lasts[np.searchsorted(possible_lasts, firsts)]
        sums = np.column_stack([sums_between(x, firsts, lasts) for x in self._earnings(joint)])
        seats = envs[firsts % size] * count + firsts // size
        order = np.argsort(seats, kind="stable")
        seats, firsts, lasts, sums = seats[order], firsts[order], lasts[order], sums[order]

        steps = self._rows_at(joint, firsts // size, firsts % size) | {"sums": sums}
        was_open = waits.flat[firsts]
        sums[was_open] += self._open["sums"][seats[was_open]]
        for name in steps.keys() - {"sums"}:
            steps[name][was_open] = self._open[name][seats[was_open]]
        causes = outcomes.flat[lasts].astype(np.int8)
        finished = self._keep_unfinished(steps, seats, causes)
        if not finished.any():
            return None
        steps = {name: rows[finished] for name, rows in steps.items()}
        return self._buffer_of(joint, steps, seats[finished], lasts[finished], causes[finished])

    def _drop_lost_episodes(self, joint: RolloutBuffer) -> None:
        """An environment may have begun anew since the last rollout, as after a worker's crash."""
        is_first_of_env = np.diff(joint.segment_envs, prepend=-1) > 0
        envs, count = (
            joint.segment_envs[is_first_of_env & joint.segment_is_first],
            len(self._members),
        )
        seats = (envs[:, None] * count + np.arange(count)).ravel()
        self._open["waits"][seats] = False
        self._tracker.abandon_episodes(seats)

    def _outcomes(self, joint: RolloutBuffer, moves: Array) -> Array:
        """How an agent's step ends with each joint step, or NaN if it does not end there."""
        layout, lasts = self._layout, joint.segment_ends - 1
        ends = np.roll(joint.observations[:, layout.ends].T[self._members], -1, axis=1)
        ends[:, lasts] = joint.final_observations[:, layout.ends].T[self._members]
        outcomes = np.where(np.roll(moves, -1, axis=1), GOES_ON, np.nan)
        moves_next = joint.final_observations[:, layout.moves].T[self._members] != 0
        is_cut = joint.segment_causes == SegmentEnd.ROLLOUT_ENDED
        outcomes[:, lasts] = np.where(is_cut & ~moves_next, UNFINISHED, joint.segment_causes)
        return np.where(ends != 0, ends, outcomes)

    def _earnings(self, joint: RolloutBuffer) -> list[Array]:
        """The rewards and each cost, for each agent in turn at each joint step."""
        names = [[reward_key(agent) for agent in self._agents]]
        names += [[cost] * len(self._agents) for cost in self._costs]
        return [np.concatenate([joint.info_or_zero(name) for name in own]) for own in names]

    def _rows_at(self, joint: RolloutBuffer, members: Array, rows: Array) -> dict[str, Array]:
        """What these agents saw and did in these joint steps."""
        raw = self._actor.empty_observations(len(rows))
        actions = np.empty((len(rows), self._actor.action_size), np.float32)
        self._fill(
            joint.observation_rows(slice(None)), rows, members, self._anonymous(joint)[rows], raw
        )
        for member, agent in enumerate(self._members):
            own = np.flatnonzero(members == member)
            actions[own] = joint.actions[rows[own], self._layout.action_columns[agent]]
        return raw._asdict() | {"actions": actions}

    def _anonymous(self, joint: RolloutBuffer) -> Array:
        return joint.actions[:, self._layout.state_at + IS_ANONYMOUS]

    def _fill(
        self, source: Observations, rows: Array, members: Array, anonymous: Array, raw: Observations
    ) -> None:
        """A row of -1 is left as it is."""
        for member, view in enumerate(self._views):
            own = np.flatnonzero((members == member) & (rows >= 0))
            view.fill(source, rows[own], raw, own, anonymous[own])

    def _keep_unfinished(self, steps: dict[str, Array], seats: Array, causes: Array) -> Array:
        """Returns flags for the others. The step before an unfinished one now ends a segment."""
        unfinished = causes == UNFINISHED
        self._open["waits"][seats] = False
        self._open["waits"][seats[unfinished]] = True
        for name, rows in steps.items():
            self._open[name][seats[unfinished]] = rows[unfinished]
        causes[(causes == GOES_ON) & np.roll(unfinished, -1)] = SegmentEnd.ROLLOUT_ENDED
        finished: Array = ~unfinished
        return finished

    def _buffer_of(
        self,
        joint: RolloutBuffer,
        steps: dict[str, Array],
        seats: Array,
        lasts: Array,
        causes: Array,
    ) -> RolloutBuffer:
        buffer, count = RolloutBuffer.allocate(self._actor, len(seats)), len(self._members)
        buffer.observations, buffer.pixels = steps["numbers"], steps["pixels"]
        buffer.masks, buffer.actions, buffer.n_agents = steps["masks"], steps["actions"], count
        buffer.rewards, *costs = np.ascontiguousarray(steps["sums"].T)
        buffer.infos = dict(zip(self._costs, costs, strict=True))

        ends = np.flatnonzero(causes != GOES_ON)
        members, rows = np.divmod(lasts[ends], len(joint))
        segments = np.searchsorted(joint.segment_ends, rows + 1)
        is_final = joint.segment_ends[segments] == rows + 1
        finals, anonymous = self._actor.observations.empty(len(ends)), self._anonymous(joint)[rows]
        following = joint.observation_rows(slice(None))
        self._fill(following, np.where(is_final, -1, rows + 1), members, anonymous, finals)
        of_segments = Observations(joint.final_observations, joint.final_pixels, joint.masks)
        self._fill(of_segments, np.where(is_final, segments, -1), members, anonymous, finals)

        buffer.end_segments(seats[ends] // count, ends, causes[ends], finals.numbers, finals.pixels)
        buffer.segment_agents[: len(ends)] = members
        buffer.keep_rows(slice(None))
        self._tracker.record(buffer, self._actor.observations)
        return buffer

    def stored(self) -> StoredData:
        """A copy of the unfinished steps and episodes, as part of a checkpoint."""
        waiting = self._open["waits"]
        tensors = {name: rows[waiting] for name, rows in self._open.items()}
        tensors |= {
            "returns": self._tracker.returns.copy(),
            "lengths": self._tracker.lengths.copy(),
        }
        return StoredData({}, tensors | {"waits": waiting.copy()})

    def restore(self, stored: StoredData) -> None:
        """The inverse."""
        tensors = stored.tensors
        for name in self._open.keys() - {"waits"}:
            self._open[name][tensors["waits"]] = tensors[name]
        self._open["waits"][:] = tensors["waits"]
        self._tracker.returns[:], self._tracker.lengths[:] = tensors["returns"], tensors["lengths"]
