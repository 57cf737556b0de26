"""`model.rollout_buffer`: the rollout in SB3's arrays, whose edits the update takes over."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.maths.returns import generalized_advantages, td_errors
from surefoot.sb3.images import parts_of
from surefoot.sb3.logger import AbsentError
from surefoot.sb3.rollout import RolloutSteps
from surefoot.spaces.actions import ActionLayout


class Estimates(NamedTuple):
    """What an update takes from the buffer, one environment after another."""

    values: Array
    advantages: Array
    returns: Array


class EditableRolloutBuffer:
    """Each array has the shape (n_steps, n_envs, ...), and its first `pos` rows are filled.

    It costs nothing until a script asks the model for it. From then on it follows every step.
    """

    pos: int
    full: bool
    observations: Any  # an array, or for a Dict a dict of them
    actions: Array
    rewards: Array
    episode_starts: Array
    values: Array
    log_probs: Array
    advantages: Array
    returns: Array
    _unedited: dict[str, Array]  # the arrays that may be edited, as we filled them
    _last_computed: dict[str, Array]  # the same, when the advantages were last computed

    def __init__(self, model: Any) -> None:
        self._model = model
        self._rollout: RolloutSteps | None = None
        self._is_used = False

    def __getattr__(self, name: str) -> Any:
        raise AbsentError(
            f"rollout_buffer.{name} is not supported. Use its arrays, and "
            "compute_returns_and_advantage."
        )

    @property
    def gamma(self) -> float:
        return float(self._model.gamma)

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._model.gamma = value

    @property
    def gae_lambda(self) -> float:
        return float(self._model.gae_lambda)

    @gae_lambda.setter
    def gae_lambda(self, value: float) -> None:
        self._model.gae_lambda = value

    def size(self) -> int:
        """The number of filled rows."""
        return self.pos

    def compute_returns_and_advantage(self, last_values: Any, dones: Any) -> None:
        """GAE over `rewards` and `values`. The arguments are those of the state after the last."""
        if hasattr(last_values, "detach"):
            last_values = last_values.detach().cpu().numpy()
        next_values = np.vstack([self.values[1:], np.reshape(last_values, (1, self.n_envs))])
        ended = np.vstack([self.episode_starts[1:], np.reshape(dones, (1, self.n_envs))]) != 0
        errors = td_errors(self.rewards, self.values, next_values, ended, self.gamma)
        ended[-1] = True
        segment_ends = np.flatnonzero(_by_env(ended)) + 1
        decay = self.gamma * self.gae_lambda
        advantages = generalized_advantages(_by_env(errors), segment_ends, decay)
        self.advantages[:] = advantages.reshape(self.n_envs, -1).T
        self.returns = self.advantages + self.values
        self._last_computed = self._copy_estimates()

    def use(self) -> "EditableRolloutBuffer":
        """Itself, with the steps so far."""
        if not self._is_used:
            self._is_used = True
            self._allocate()
        self.catch_up()
        return self

    def follow(self, rollout: RolloutSteps | None) -> None:
        """Empty the buffer for this rollout, or for one that is about to begin."""
        self._rollout = rollout
        if self._is_used:
            self._allocate()

    def catch_up(self) -> None:
        """Add the new steps and, once the rollout is complete, the advantages."""
        rollout = self._rollout
        if not self._is_used or rollout is None:
            return
        while self.pos < len(rollout.steps):
            self._add(rollout, self.pos)
            self.pos += 1
        if rollout.is_complete and not self.full:
            self.full = True
            last_values, dones = rollout.values(self.pos), rollout.episode_starts(self.pos)
            self.compute_returns_and_advantage(last_values, dones)
            self._unedited |= {"advantages": self.advantages.copy(), "returns": self.returns.copy()}

    def edited_estimates(self) -> Estimates | None:
        """What the update must use, or None if nothing was edited and its own estimates hold."""
        if not self._is_used or self._rollout is None:
            return None
        self._refuse_other_edits(self._rollout)
        now = self._copy_estimates()
        if not _differing(now, self._unedited):
            return None
        for name, array in now.items():
            if array.shape != self._unedited[name].shape or not np.isfinite(array).all():
                raise SettingError(
                    f"rollout_buffer.{name} must stay finite, and of shape "
                    f"{self._unedited[name].shape}. Fix the callback that edits it."
                )
        if _differing(now, self._last_computed) == ["rewards"]:
            warnings.warn(
                "rollout_buffer.rewards was edited after the advantages were computed, so as in "
                "SB3 the edit is not trained on. Follow it with compute_returns_and_advantage("
                'self.locals["values"], self.locals["dones"]).',
                stacklevel=1,
            )
        return Estimates(
            _by_env(now["values"]), _by_env(now["advantages"]), _by_env(now["returns"])
        )

    def _allocate(self) -> None:
        model = self._model
        sized = self._rollout or model
        self.buffer_size = int(sized.n_steps)
        self.n_envs = int(sized.n_envs)
        self.observation_space = model.observation_space
        self.action_space = model.action_space
        self.device = model.device
        self.pos = 0
        self.full = False
        shape = (self.buffer_size, self.n_envs)
        parts: Any = parts_of(self.observation_space)
        arrays = {
            key: np.zeros(shape + (part.shape or (1,)), part.dtype) for key, part in parts.items()
        }
        self.observations = arrays.get(None, arrays)
        action_dim = int(np.prod(self.action_space.shape))
        self.actions = np.zeros((*shape, action_dim), self.action_space.dtype)
        self.rewards = np.zeros(shape, np.float32)
        self.episode_starts = np.zeros(shape, np.float32)
        self.values = np.zeros(shape, np.float32)
        self.log_probs = np.zeros(shape, np.float32)
        self.advantages = np.zeros(shape, np.float32)
        self.returns = np.zeros(shape, np.float32)
        if model._maskable:
            mask_size = ActionLayout(self.action_space, rescale=False).mask_size
            self.action_masks = np.ones((*shape, mask_size), np.float32)
        self._unedited = self._copy_estimates()

    def _add(self, rollout: RolloutSteps, t: int) -> None:
        for _, array, row in self._fixed_rows(rollout, t):
            array[t] = row.reshape(array[t].shape)
        self.rewards[t] = self._unedited["rewards"][t] = rollout.rewards(t, self.gamma)
        self.values[t] = self._unedited["values"][t] = rollout.values(t)

    def _fixed_rows(self, rollout: RolloutSteps, t: int) -> list[tuple[str, Array, Array]]:
        """The arrays that the update does not take over: each one's name, itself, and its row t."""
        seen = rollout.observations(t)
        rows = [
            ("actions", self.actions, rollout.actions(t)),
            ("episode_starts", self.episode_starts, rollout.episode_starts(t)),
            ("log_probs", self.log_probs, rollout.log_probs(t)),
        ]
        if isinstance(seen, dict):
            rows += [("observations", self.observations[key], seen[key]) for key in seen]
        else:
            rows.append(("observations", self.observations, seen))
        if self._model._maskable and rollout.masks(t).size:
            rows.append(("action_masks", self.action_masks, rollout.masks(t)))
        return rows

    def _refuse_other_edits(self, rollout: RolloutSteps) -> None:
        for t in range(len(rollout.steps)):
            for name, array, row in self._fixed_rows(rollout, t):
                if not np.array_equal(array[t].ravel(), row.astype(array.dtype).ravel()):
                    raise SettingError(
                        f"A callback edited rollout_buffer.{name}, which is not supported. Edit "
                        "only rewards, values, advantages and returns, or use a wrapper."
                    )

    def _copy_estimates(self) -> dict[str, Array]:
        names = ("rewards", "values", "advantages", "returns")
        return {name: np.array(getattr(self, name), np.float32) for name in names}


def _by_env(array: Array) -> Array:
    """(n_steps, n_envs) as one environment's steps after another's."""
    return array.T.flatten()


def _differing(first: dict[str, Array], second: dict[str, Array]) -> list[str]:
    return [name for name in first if not np.array_equal(first[name], second[name])]
