"""The environment that a model is given, and how our collector steps it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Space, Tuple

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.policy.actor import Actor
from surefoot.rollout.buffer import SegmentEnd
from surefoot.rollout.vector import EpisodeEnd, VectorStep
from surefoot.sb3.common.env_util import make_env
from surefoot.sb3.common.maskable.utils import check_masking
from surefoot.sb3.common.monitor import Monitor, is_monitored
from surefoot.sb3.common.vec_env import DummyVecEnv
from surefoot.sb3.common.vec_env.base_vec_env import is_vec_env, normalising_layers
from surefoot.sb3.env_use import CallCounter, StateWatch
from surefoot.sb3.images import channels_first, converter
from surefoot.sb3.masks import read_env_masks
from surefoot.sb3.shapes import shaped_observation, shaped_rewards
from surefoot.spaces.actions import ActionLayout

# (actions, samples, observations, rewards, dones, infos) -> whether to go on
StepListener = Callable[[Any, Array, Any, Array, Array, Any], bool]


def vectorised(env: Any) -> Any:
    """An id, an environment or a vector environment as the last of these, with a `Monitor`."""
    if is_vec_env(env):
        return _transposed(env) if normalising_layers(env) else env
    made = make_env(env, {}) if isinstance(env, str) else DummyVecEnv([lambda: env]).envs[0]
    return DummyVecEnv([lambda: made if is_monitored(made) else Monitor(made)])


def _transposed(env: Any) -> Any:
    """With SB3's `VecTransposeImage` around it, where SB3 would add one.

    SB3's `EvalCallback` copies `VecNormalize`'s statistics only between equal stacks of wrappers.
    """
    theirs = sys.modules.get("stable_baselines3.common.vec_env")
    if theirs is None or channels_first(env.observation_space) == env.observation_space:
        return env
    return theirs.VecTransposeImage(env)


def spaces_of(vector: Any) -> tuple[Space[Any], Space[Any]]:
    """The observation and action spaces, as the model has them."""
    if isinstance(vector.action_space, Dict | Tuple) or isinstance(vector.observation_space, Tuple):
        raise EnvError(
            "SB3's interface takes no Tuple spaces and no Dict of actions. Use surefoot.train."
        )
    return channels_first(vector.observation_space), vector.action_space


class BatchedVecEnv:
    """SB3's `VecEnv` as a `BatchedEnv`. `listener` may edit the rewards, or use the environment."""

    masks: Array | None = None

    def __init__(self, env: Any) -> None:
        self.env, self.size = env, int(env.num_envs)
        self.observations: Any = None
        self.listener: StepListener = lambda *_: True
        self._space = env.observation_space
        self._counter, self._state = CallCounter(env), StateWatch(env)
        self._is_counting, self._known_calls, self._is_first_step = False, 0, True
        self._masked_actions: ActionLayout | None = None

    def use_masks(self, actions: ActionLayout | None) -> None:
        """Read the masks of these actions now and after each step, or with None read none."""
        if actions is not None:
            check_masking(self.env)
        self._masked_actions = actions
        self.masks = None if actions is None else read_env_masks(self.env, actions)

    def includes(self, env: Any) -> bool:
        return env is self.env

    def reset(self, actor: Actor, seed: int) -> None:
        """The seeds are the environment's own, from its `seed` method."""
        self._layout, self._convert = actor.observations, converter(actor.observations.space)
        self._latest = self._layout.empty(self.size)
        self._write_latest = self._layout.writer(self._latest)
        self._observe(self.env.reset())
        self.remember_calls()

    @contextmanager
    def learning(self, listener: StepListener, *, has_callback: bool) -> Iterator[None]:
        """The time in which `learn` uses this environment."""
        self.listener, self._is_counting, self._is_first_step = listener, has_callback, True
        try:
            with self._counter.counting() if has_callback else nullcontext():
                yield
        finally:
            self._state.remember()

    def remember_calls(self) -> None:
        """Remember the call count, to detect a later reset or step by other code."""
        self._known_calls = self._counter.calls

    def was_used_by_callback(self) -> bool:
        """Whether other code has reset or stepped the environments since `remember_calls`."""
        return self._counter.calls != self._known_calls

    def was_used_since_learning(self) -> bool:
        """Whether other code has done so since the end of `learning`."""
        return self._state.has_changed()

    def step(self, actions: Any, samples: Array) -> VectorStep:
        if self._is_first_step:
            with self._state.finding_state():
                observations, rewards, dones, infos = self.env.step(actions)
            self._is_first_step = False
        else:
            observations, rewards, dones, infos = self.env.step(actions)
        self._observe(observations)
        rewards = shaped_rewards(rewards, self.size)
        episode_ends = {i: self._episode_end(infos[i]) for i in dones.nonzero()[0].tolist()}
        if self._is_counting:
            self._write_latest(slice(None), self.observations)  # A wrapper may reuse its array.
            self.remember_calls()
        go_on = self.listener(actions, samples, observations, rewards, dones, infos)
        if self._is_counting and self.was_used_by_callback():
            # This step is sound, but its episodes are gone. They end here, as at a time limit.
            for i in range(self.size):
                final = self._latest.rows(np.array([i]))
                episode_ends.setdefault(i, (SegmentEnd.INTERRUPTED, final))
            self._observe(self.env.reset())
        if self._masked_actions is not None:  # after the listener, which may change the masks
            self.masks = read_env_masks(self.env, self._masked_actions)
        return VectorStep(rewards, episode_ends, (), not go_on)

    def _observe(self, batch: Any) -> None:
        self.observations = self._convert(shaped_observation(self._space, batch, (self.size,)))

    def _episode_end(self, info: dict[str, Any]) -> EpisodeEnd:
        final = info.get("terminal_observation")
        if final is not None and info.get("TimeLimit.truncated"):
            final = self._convert(shaped_observation(self._space, final))
            return SegmentEnd.TRUNCATED, self._layout.copied(final)
        # A terminal state's value is 0, so its observation is not used. With no state to bootstrap
        # from, a truncated episode counts as terminated too.
        blank = self._layout.empty(1)
        blank.numbers[:] = self._layout.starts
        return SegmentEnd.TERMINATED, blank
