"""The environment that a model is given, and how our collector steps it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Space, Tuple

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, EnvError
from surefoot.envs.masks import METHOD
from surefoot.policy.actor import Actor
from surefoot.rollout.buffer import TERMINATED, TRUNCATED, SegmentEnd
from surefoot.rollout.vector import NO_ENVS, EpisodeEnds, VectorStep
from surefoot.sb3.common.env_util import make_env
from surefoot.sb3.common.maskable.utils import check_masking
from surefoot.sb3.common.monitor import Monitor, wrapped_by
from surefoot.sb3.common.vec_env import DummyVecEnv, VecTransposeImage
from surefoot.sb3.common.vec_env.base_vec_env import is_vec_env, layers_of
from surefoot.sb3.env_use import CallCounter, StateWatch
from surefoot.sb3.images import channels_first
from surefoot.sb3.preprocessing import WrapperStack
from surefoot.sb3.rollout import TakenStep
from surefoot.sb3.shapes import shaped_observation, shaped_rewards
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import flat_mask

# (actions, samples, observations, rewards, dones, infos) -> whether to go on
StepListener = Callable[[Any, Array, Any, Array, Array, Any], bool]


def vectorised(env: Any) -> Any:
    """An id or an environment as a vector environment, with the wrappers that SB3 would add."""
    if not is_vec_env(env):
        made = make_env(env, {}) if isinstance(env, str) else DummyVecEnv([lambda: env]).envs[0]
        env = DummyVecEnv([lambda: made if wrapped_by(made, Monitor) else Monitor(made)])
    is_transposed = any(type(layer).__name__ == "VecTransposeImage" for layer in layers_of(env))
    if is_transposed or channels_first(env.observation_space) == env.observation_space:
        return env
    return VecTransposeImage(env)


def spaces_of(vector: Any) -> tuple[Space[Any], Space[Any]]:
    """The observation and action spaces, as the model has them."""
    if isinstance(vector.action_space, Dict | Tuple) or isinstance(vector.observation_space, Tuple):
        raise EnvError(
            "SB3's interface takes no Tuple spaces and no Dict of actions. Use surefoot.train."
        )
    return vector.observation_space, vector.action_space


class BatchedVecEnv:
    """SB3's `VecEnv` as a `BatchedEnv`. `listener` may edit the rewards, or use the environment."""

    masks: Array | None = None

    def __init__(self, env: Any) -> None:
        self.env, self.size = env, int(env.num_envs)
        self.observations: Any = None
        self.listener: StepListener = lambda *_: True
        self.wrappers = WrapperStack(env)
        self.steps: list[TakenStep] = []  # Each step is added to this.
        self.starting = NO_ENVS  # the environments that are at an episode's start
        self._space = env.observation_space
        self._counter, self._state = CallCounter(env), StateWatch(env)
        self._is_counting, self._known_calls, self._is_first_step = False, 0, True
        self._masked_actions: ActionLayout | None = None

    def use_masks(self, actions: ActionLayout | None) -> None:
        """Read the masks of these actions now and after each step, or with None read none."""
        if actions is not None:
            check_masking(self.env)
        self._masked_actions = actions
        self.masks = None if actions is None else _read_masks(self.env, actions)

    def includes(self, env: Any) -> bool:
        is_transposed = isinstance(self.env, VecTransposeImage) and env is self.env.venv
        return env is self.env or is_transposed

    def reset(self, actor: Actor, seed: int) -> None:
        """The seeds are the environment's own, from its `seed` method."""
        self._layout = actor.observations
        self.starting = np.arange(self.size)
        self._placeholder = self._layout.placeholder()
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
            with self.wrappers.watching_step(), self._state.finding_state():
                observations, rewards, dones, infos = self.env.step(actions)
            self._is_first_step = False
        else:
            observations, rewards, dones, infos = self.env.step(actions)
        self._observe(observations)
        rewards = shaped_rewards(rewards, self.size)
        ended = dones.nonzero()[0]
        ends = self._read_ends(ended, infos) if len(ended) else None
        if self._is_counting:
            self._write_latest(slice(None), self.observations)  # A wrapper may reuse its array.
            self.remember_calls()
        go_on = self.listener(actions, samples, observations, rewards, dones, infos)
        if self._is_counting and self.was_used_by_callback():
            # This step is sound, but its episodes are gone. They end here, as at a time limit.
            ended = np.arange(self.size)
            ends = self._interrupted(ends)
            self._observe(self.env.reset())
        if self._masked_actions is not None:  # after the listener, which may change the masks
            self.masks = _read_masks(self.env, self._masked_actions)
        self.steps.append(TakenStep(rewards.copy(), ends))
        self.starting = ended
        return VectorStep(rewards, ends, NO_ENVS, not go_on)

    def _observe(self, batch: Any) -> None:
        self.observations = shaped_observation(self._space, batch, (self.size,))

    def _read_ends(self, ended: Array, infos: Any) -> EpisodeEnds:
        # A terminal state's value is 0, so its observation is not used. With no state to bootstrap
        # from, a truncated episode counts as terminated too.
        causes = np.full(len(ended), TERMINATED)
        finals = self._placeholder.rows(np.zeros(len(ended), np.intp))
        for row, i in enumerate(ended.tolist()):
            final = infos[i].get("terminal_observation")
            if final is not None and infos[i].get("TimeLimit.truncated"):
                causes[row] = TRUNCATED
                self._layout.writer(finals)(row, shaped_observation(self._space, final))
        return EpisodeEnds(ended, causes, finals)

    def _interrupted(self, ends: EpisodeEnds | None) -> EpisodeEnds:
        """An end for every environment: its own, or else at its latest observation."""
        envs = np.arange(self.size)
        causes, finals = np.full(self.size, SegmentEnd.INTERRUPTED), self._latest.rows(envs)
        if ends:
            causes[ends.envs] = ends.causes
            finals.numbers[ends.envs] = ends.finals.numbers
            finals.pixels[ends.envs] = ends.finals.pixels
        return EpisodeEnds(envs, causes, finals)


def _read_masks(vector: Any, layout: ActionLayout) -> Array:
    """The present masks of a vector environment, with shape (n_envs, mask_size)."""
    masks = vector.env_method(METHOD)
    with suppress(DataError):  # Reading them one by one is slower, and finds which one is wrong.
        return flat_mask(layout, masks, (len(masks),))
    rows = []
    for i, mask in enumerate(masks):
        try:
            rows.append(flat_mask(layout, mask))
        except DataError as error:
            raise EnvError(f"Environment {i}: the {error}. Fix its {METHOD}().") from None
    return np.stack(rows)
