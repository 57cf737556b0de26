"""Turning a team's joint rollouts into better policies, with a `Learner` for each group."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from surefoot.algorithms.base import OffPolicy
from surefoot.config.plan import Plan
from surefoot.core.arrays import Array
from surefoot.envs.calls import EnvCall
from surefoot.maths.horizon import Horizon
from surefoot.policy.container import StoredData, inside, join_pieces, nested
from surefoot.policy.file import PolicyFile
from surefoot.policy.state import Behaviour, Lineups, PolicyState
from surefoot.policy.team_actor import PLAYERS_AT
from surefoot.policy.teams import JointLayout, groups_of, joined
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.credit import GroupSteps
from surefoot.training.league import League
from surefoot.training.learner import Learner
from surefoot.training.replay_learner import ReplayLearner

# In this share of the episodes, agents are not told which they are. So a network that they share
# also learns to act for a caller who gives no name.
ANONYMOUS_SHARE = 0.1


class TeamLearner:
    """It has the methods of a `Learner` that the training loop and the checkpoints use."""

    def __init__(self, plan: Plan, policy: PolicyState) -> None:
        assert policy.team is not None
        run, self._team = plan.config.run, policy.team
        self._steps, self._learners = [], []
        for index, own in enumerate(groups_of(policy)):
            steps = GroupSteps(policy, index, run.n_envs, list(run.limits))
            limit = None if policy.team.in_turns else plan.time_limit
            self._steps.append(steps)
            self._learners.append(
                Learner(plan.config, own, plan.backend, time_limit=limit, seats=steps.seats)
            )
        self.league = None
        if policy.team.are_rivals:
            self.league = League(policy, plan.opponents, run.n_envs, run.steps)
        self._state_at = JointLayout(policy, for_critics=False).state_at
        self._actor_states: Array = np.zeros((run.n_envs, 0), np.float32)
        self.metric_names = self._learners[0].metric_names

    @property
    def policy_state(self) -> PolicyState:
        return joined(self._team, [learner.policy_state for learner in self._learners])

    @policy_state.setter
    def policy_state(self, policy: PolicyState) -> None:
        for learner, own in zip(self._learners, groups_of(policy), strict=True):
            learner.policy_state = own

    @property
    def horizon(self) -> Horizon:
        """That of the group whose large rewards are rarest, in joint steps of one environment."""
        horizon = max((learner.horizon for learner in self._learners), key=lambda one: one.wait)
        return horizon._replace(wait=horizon.wait / self._agents_per_step)

    @property
    def _agents_per_step(self) -> int:
        return 1 if self._team.in_turns else len(self._team.names)

    def behaviour(self) -> Behaviour:
        everyone = Lineups.without_opponents(len(self._team.names))
        lineups = self.league.lineups() if self.league else everyone
        if any(group.has_index for group in self._team.groups):
            lineups = lineups._replace(anonymous=ANONYMOUS_SHARE)
        exponent = self._learners[0].algorithm.noise_exponent
        return Behaviour(self.policy_state, exponent, self._actor_states, lineups)

    def skip(self, joint: RolloutBuffer) -> None:
        for learner, buffer in self._by_group(joint):
            learner.skip(buffer)

    def prime(self, joint: RolloutBuffer) -> None:
        for learner, buffer in self._by_group(joint):
            learner.prime(buffer)

    def update(self, joint: RolloutBuffer, progress: float) -> dict[str, float]:
        """Each metric is the mean over the groups that have acted."""
        reports = [learner.update(buffer, progress) for learner, buffer in self._by_group(joint)]
        if self.league:
            self.league.snapshot_if_due(self.policy_state)
        if len(reports) == 1:
            return reports[0]
        unknown = dict.fromkeys(self.metric_names, math.nan)
        names = reports[0] if reports else ()
        return unknown | {name: statistics.fmean(own[name] for own in reports) for name in names}

    def _by_group(self, joint: RolloutBuffer) -> list[tuple[Learner, RolloutBuffer]]:
        """Also keep what the next rollout goes on from, and count the games."""
        states = joint.actions[joint.segment_ends - 1, self._state_at :]
        if self._actor_states.shape[1] != states.shape[1]:
            self._actor_states = np.zeros((len(self._actor_states), states.shape[1]), np.float32)
        self._actor_states = joint.carried_out(self._actor_states, states)
        transitions = joint.transitions()
        if self.league:
            last_rows = transitions.actions[transitions.segment_ends - 1]
            players = last_rows[:, self._state_at + PLAYERS_AT :][:, : len(self._team.names)]
            self.league.observe(transitions, players.astype(int))
        buffers = (steps.take(transitions) for steps in self._steps)
        return [(learner, own) for learner, own in zip(self._learners, buffers, strict=True) if own]

    def observe_calls(self, calls: Sequence[EnvCall]) -> None:
        """Its learners keep no steps that a call could make stale."""

    def observe_evaluation(self, highest_means: Mapping[str, float]) -> None:
        for learner in self._learners:
            learner.observe_evaluation(highest_means)

    def adopt_trained_policy(self) -> None:
        for learner in self._learners:
            learner.adopt_trained_policy()

    def to_file(self) -> PolicyFile:
        pieces = [StoredData({}, {"actor_states": self._actor_states})]
        for index, (learner, steps) in enumerate(zip(self._learners, self._steps, strict=True)):
            training = learner.to_file().training
            assert training is not None
            pieces += [
                nested(f"learner_{index}", training),
                nested(f"steps_{index}", steps.stored()),
            ]
        if self.league:
            pieces.append(nested("league", self.league.stored()))
        return PolicyFile(self.policy_state, join_pieces(*pieces))

    def restore(self, training: StoredData) -> None:
        if "actor_states" not in training.tensors:  # The run had not begun.
            return
        self._actor_states = training.tensors["actor_states"]
        for index, (learner, steps) in enumerate(zip(self._learners, self._steps, strict=True)):
            learner.restore(inside(f"learner_{index}", training))
            steps.restore(inside(f"steps_{index}", training))
        if self.league:
            self.league.restore(inside("league", training))


def make_learner(plan: Plan, policy: PolicyState) -> Learner | TeamLearner:
    """The one for this policy."""
    if policy.team:
        return TeamLearner(plan, policy)
    if isinstance(plan.config.algorithm, OffPolicy):
        return ReplayLearner(plan, policy)
    return Learner(plan.config, policy, plan.backend, time_limit=plan.time_limit)
