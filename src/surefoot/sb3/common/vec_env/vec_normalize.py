"""Normalising a vector environment's observations and rewards, by SB3's rules."""

import copy
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box, Dict

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.core.files import PathLike, as_path, write_atomically
from surefoot.interchange.pickles import Node, array, mapping, number
from surefoot.interchange.pickles import read as read_pickle
from surefoot.interchange.sb3_model import reading
from surefoot.policy.normaliser import RunningMoments
from surefoot.sb3.common.vec_env.base_vec_env import StepResult, VecEnvWrapper, normalising_layers
from surefoot.sb3.images import is_image, parts_of

__all__ = ["VecNormalize"]

_SWITCHES = ("training", "norm_obs", "norm_reward")
_NUMBERS = ("clip_obs", "clip_reward", "gamma", "epsilon")


@dataclass
class RunningMeanStd:
    """Moments under SB3's names."""

    mean: Array
    var: Array
    count: Any = 1e-4  # the weight of SB3's prior, a standard normal

    def update(self, rows: Array) -> None:
        shape, flat = np.shape(self.mean), np.reshape(rows, (len(rows), -1))
        moments = RunningMoments(self.count, np.ravel(self.mean), np.ravel(self.var))
        self.count, mean, variance = moments.merged(flat)
        self.mean, self.var = mean.reshape(shape), variance.reshape(shape)


class VecNormalize(VecEnvWrapper):
    """Standardises observations, and divides rewards by the spread of the discounted return."""

    def __init__(
        self,
        venv: Any,
        training: bool = True,
        norm_obs: bool = True,
        norm_reward: bool = True,
        clip_obs: float = 10.0,
        clip_reward: float = 10.0,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        norm_obs_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(venv)
        self.training, self.norm_obs, self.norm_reward = training, norm_obs, norm_reward
        self.clip_obs, self.clip_reward = clip_obs, clip_reward
        self.gamma, self.epsilon, self.norm_obs_keys = gamma, epsilon, norm_obs_keys
        self.ret_rms = RunningMeanStd(np.zeros(()), np.ones(()))
        self.returns = np.zeros(self.num_envs)
        self.old_obs: Any = None
        self.old_reward = np.zeros(0)
        if norm_obs:
            self._set_up_observations()

    def _set_up_observations(self) -> None:
        parts: Any = parts_of(self.observation_space)
        keys = list(parts if self.norm_obs_keys is None else self.norm_obs_keys)
        moments = {}
        for key in keys:
            if not isinstance(parts.get(key), Box):
                raise SettingError(
                    f"VecNormalize can normalise only a Box, and the observations are "
                    f"{self.observation_space}. Name a Dict's Boxes in norm_obs_keys, or set "
                    "norm_obs=False."
                )
            shape = parts[key].shape
            moments[key] = RunningMeanStd(np.zeros(shape), np.ones(shape))
            if is_image(parts[key]):
                parts[key] = Box(-self.clip_obs, self.clip_obs, shape)
        self.obs_rms: Any = moments.get(None, moments)
        if None in parts:
            self.observation_space = parts[None]
        else:
            self.observation_space, self.norm_obs_keys = Dict(list(parts.items())), keys

    def reset(self) -> Any:
        self.returns = np.zeros(self.num_envs)
        return self._observe(self.venv.reset())

    def step_wait(self) -> StepResult:
        observations, self.old_reward, dones, infos = self.venv.step_wait()
        observations = self._observe(observations)
        if self.training:
            self.returns = self.gamma * self.returns + self.old_reward
            self.ret_rms.update(self.returns)
        for i in np.flatnonzero(dones):
            self.returns[i] = 0
            if (final := infos[i].get("terminal_observation")) is not None:
                infos[i]["terminal_observation"] = self.normalize_obs(final)
        return observations, self.normalize_reward(self.old_reward), dones, infos

    def normalize_obs(self, obs: Any) -> Any:
        """By the present statistics, which this does not change."""

        def normalised(part: Array, moments: Any) -> Array:
            scores = (part - moments.mean) / self._std(moments)
            return np.asarray(np.clip(scores, -self.clip_obs, self.clip_obs), np.float32)

        return self._mapped(obs, normalised)

    def unnormalize_obs(self, obs: Any) -> Any:
        return self._mapped(obs, lambda part, moments: moments.mean + self._std(moments) * part)

    def normalize_reward(self, reward: Any) -> Array:
        if self.norm_reward:
            reward = np.clip(reward / self._std(self.ret_rms), -self.clip_reward, self.clip_reward)
        return np.array(reward, np.float32)

    def unnormalize_reward(self, reward: Any) -> Any:
        return reward * self._std(self.ret_rms) if self.norm_reward else reward

    def get_original_obs(self) -> Any:
        """The latest observations, as `venv` gave them."""
        return copy.deepcopy(self.old_obs)

    def get_original_reward(self) -> Array:
        """The same for the rewards."""
        return self.old_reward.copy()

    def save(self, save_path: PathLike) -> None:
        """Write the settings and statistics, as a pickle that names no class of ours."""
        saved = {name: bool(getattr(self, name)) for name in _SWITCHES}
        values: dict[str, Any] = saved | {name: float(getattr(self, name)) for name in _NUMBERS}
        for name in {"obs_rms", "ret_rms"} & vars(self).keys():
            values[name] = _each(getattr(self, name), lambda one: SimpleNamespace(**vars(one)))
        content = pickle.dumps(SimpleNamespace(**values), protocol=4)
        write_atomically(as_path("save_path", save_path), content)

    @classmethod
    def load(cls, load_path: PathLike, venv: Any) -> Self:
        """Wrap `venv` with what our `save` or SB3's wrote. Nothing in the file is executed."""
        path = as_path("load_path", load_path)
        with reading(path, "a saved VecNormalize") as content:
            state = mapping(read_pickle(content).state)
            options: dict[str, Any] = {name: bool(number(state[name])) for name in _SWITCHES}
            options |= {name: number(state[name]) for name in _NUMBERS}
            ret_rms = _read_moments(state["ret_rms"])
            obs_rms = _each(state["obs_rms"], _read_moments) if "obs_rms" in state else None
        keys = list(obs_rms) if isinstance(obs_rms, dict) else None
        made = cls(venv, **options | {"norm_obs": obs_rms is not None}, norm_obs_keys=keys)
        made.norm_obs, made.ret_rms = options["norm_obs"], ret_rms
        if obs_rms is not None:
            saved, own = (
                _each(one, lambda part: part.mean.shape) for one in (obs_rms, made.obs_rms)
            )
            if saved != own:
                raise SettingError(
                    f"{path} is for observations of shape {saved}, and venv's have {own}. Give it "
                    "the environment and the inner wrappers that it had."
                )
            made.obs_rms = obs_rms
        return made

    def _observe(self, observations: Any) -> Any:
        self.old_obs = observations
        if self.training:
            self._mapped(observations, lambda part, moments: moments.update(part))
        return self.normalize_obs(observations)

    def _mapped(self, obs: Any, function: Callable[[Any, Any], Any]) -> Any:
        """The observation, with `function(part, its moments)` for each part that is normalised."""
        if not self.norm_obs:
            return copy.deepcopy(obs)
        if not isinstance(self.obs_rms, dict):
            return function(obs, self.obs_rms)
        changed = {key: function(obs[key], moments) for key, moments in self.obs_rms.items()}
        return {key: changed[key] if key in changed else copy.deepcopy(obs[key]) for key in obs}

    def _std(self, moments: Any) -> Any:
        return np.sqrt(moments.var + self.epsilon)


def _each(moments: Any, function: Callable[[Any], Any]) -> Any:
    """A function of the moments, or of each of a Dict observation's."""
    if isinstance(moments, dict):
        return {key: function(one) for key, one in moments.items()}
    return function(moments)


def _read_moments(node: Node) -> RunningMeanStd:
    state = mapping(node.state)
    mean, var = (array(state[name]).astype(np.float64) for name in ("mean", "var"))
    if not (np.isfinite([mean, var]).all() and (var >= 0).all()):
        raise ValueError("its statistics are out of range")
    return RunningMeanStd(mean, var, number(state["count"]))


def sync_envs_normalization(env: Any, eval_env: Any) -> None:
    """Give `eval_env` a copy of the statistics of `env`."""
    sources, targets = normalising_layers(env), normalising_layers(eval_env)
    if len(targets) < len(sources):
        raise SettingError("The training env has a VecNormalize, so give eval_env one too.")
    for source, target in zip(sources, targets, strict=False):
        for name in {"obs_rms", "ret_rms"} & vars(source).keys():
            setattr(target, name, copy.deepcopy(getattr(source, name)))
