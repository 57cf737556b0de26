"""A learner whose updates draw on earlier rollouts too, for as long as the task stays the same."""

import warnings
from collections.abc import Sequence

import numpy as np

from surefoot.algorithms.advantages import Experience
from surefoot.algorithms.base import OffPolicy
from surefoot.config.memory import replay_capacity
from surefoot.config.plan import Plan
from surefoot.envs.calls import EnvCall, may_change_task
from surefoot.policy.container import StoredData
from surefoot.policy.file import PolicyFile
from surefoot.policy.state import PolicyState
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.training.learner import Learner
from surefoot.training.replay_buffer import ReplayBuffer

CHANGES_BEFORE_WARNING = 20  # of the task, in as many rollouts in a row


class ReplayLearner(Learner):
    """A checkpoint names the rows that its replay holds. `replay_files.py` stores them."""

    algorithm: OffPolicy

    def __init__(self, plan: Plan, policy: PolicyState) -> None:
        super().__init__(plan.config, policy, plan.backend, time_limit=plan.time_limit)
        layout, architecture = policy.observations, policy.architecture
        capacity = replay_capacity(self.algorithm, layout, architecture)
        self.replay = ReplayBuffer(capacity, layout, architecture.action_size, list(policy.limits))
        self._calls_seen = self._changes_in_a_row = 0
        # A change often takes effect only with the next episode. So the replay is emptied once
        # more, when the environments in this list have all begun one.
        self._in_old_episodes: list[int] | None = None
        self._n_envs, self._task = plan.config.run.n_envs, plan.task

    def observe_calls(self, calls: Sequence[EnvCall]) -> None:
        new = range(self._calls_seen, len(calls))
        changes = [calls[i].name for i in new if may_change_task(calls, i)]
        self._calls_seen = len(calls)
        self._changes_in_a_row = self._changes_in_a_row + 1 if changes else 0
        if changes and self.replay.end:
            self.replay.clear()
            self._in_old_episodes = list(range(self._n_envs))
        elif self._in_old_episodes == []:
            self.replay.clear()
            self._in_old_episodes = None
        if self._changes_in_a_row == CHANGES_BEFORE_WARNING:
            warnings.warn(
                f"A hook calls {changes[0]} before every rollout. That may change the task, so the "
                "replay is emptied each time, and learning takes more steps. Change the task less "
                "often. If the method only reads, begin its name with get_.",
                stacklevel=1,
            )

    def prime(self, buffer: RolloutBuffer) -> None:
        super().prime(buffer)
        self._keep(buffer.transitions())

    def to_file(self) -> PolicyFile:
        own = {"first": self.replay.first, "end": self.replay.end, "calls_seen": self._calls_seen}
        header = {"replay": own | {"in_old_episodes": self._in_old_episodes, "task": self._task}}
        return super().to_file().adding(header, {})

    def restore(self, training: StoredData) -> None:
        super().restore(training)
        if "replay" not in training.header:  # as in a new run's first checkpoint
            return
        own, replay = training.header["replay"], self.replay
        replay.end = int(own["end"])
        replay.first = max(int(own["first"]), replay.end - replay.capacity)
        self._calls_seen, self._in_old_episodes = int(own["calls_seen"]), own["in_old_episodes"]
        if own["task"] != self._task and replay.end > replay.first:
            warnings.warn(
                "The environment's code or arguments have changed, so the replay's steps may be of "
                "another task. The run goes on with an empty replay.",
                stacklevel=1,
            )
            replay.clear()

    def _keep(self, buffer: RolloutBuffer) -> None:
        self.replay.add(buffer)
        if self._in_old_episodes:
            restarted = buffer.segment_envs[buffer.segment_is_first]
            self._in_old_episodes = np.setdiff1d(self._in_old_episodes, restarted).tolist()

    def _make_experience(self, buffer: RolloutBuffer, reward_scale: float) -> Experience:
        """Of steps that are drawn from the replay, once it has this rollout too."""
        self._keep(buffer)
        rows, rng = len(buffer) + buffer.n_segments, self._algorithm_state.rng
        drawn = self.replay.draw(self.algorithm.replay_ratio, rows, rng)
        return super()._make_experience(drawn, reward_scale)
