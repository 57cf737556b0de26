"""SB3's `VecEnv` interface, and a wrapper that passes all of it on."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.core.errors import EnvError
from surefoot.envs.factory import is_vector

__all__ = ["VecEnv", "VecEnvWrapper"]

Indices = int | Iterable[int] | None
StepResult = tuple[Any, Any, Any, list[dict[str, Any]]]


class VecEnv(ABC):
    """Several environments. One that ends is reset, and its info gets `terminal_observation`."""

    render_mode: str | None = None

    def __init__(
        self, num_envs: int, observation_space: gym.Space[Any], action_space: gym.Space[Any]
    ) -> None:
        self.num_envs = num_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.reset_infos: list[dict[str, Any]] = [{} for _ in range(num_envs)]
        self._seeds: list[int | None] = [None] * num_envs
        self._options: list[Any] = [None] * num_envs
        pass_as_sb3s()

    @property
    def unwrapped(self) -> Any:
        return layers_of(self)[-1]

    @abstractmethod
    def reset(self) -> Any:
        """Start a new episode in each, and return the observations."""

    @abstractmethod
    def step_async(self, actions: Any) -> None:
        """Begin a step."""

    @abstractmethod
    def step_wait(self) -> StepResult:
        """Its observations, rewards, whether each episode ended, and infos."""

    @abstractmethod
    def close(self) -> None:
        """Close each environment."""

    def step(self, actions: Any) -> StepResult:
        self.step_async(actions)
        return self.step_wait()

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seed the next reset: environment i gets `seed` + i.

        Without a seed, NumPy's global generator draws one, so `set_random_seed` repeats it.
        """
        if seed is None:
            seed = int(np.random.randint(2**32 - 1, dtype=np.uint32))  # noqa: NPY002
        self._seeds = list(range(seed, seed + self.num_envs))
        return self._seeds

    def set_options(self, options: Any = None) -> None:
        """Give the next reset a dict of options, or a list with one for each environment."""
        self._options = options if isinstance(options, list) else [options] * self.num_envs

    def get_images(self) -> list[Any]:
        """What each environment renders."""
        raise EnvError(f"To render, {type(self).__name__} must define get_images.")

    def render(self, mode: str | None = None) -> Any:
        """Render as each environment's `render_mode` says. Images are put in a grid."""
        if "human" in (mode, self.render_mode) and self.render_mode != "human":
            raise EnvError('To see a window, make the environment with render_mode="human".')
        images = self.get_images()
        return _in_a_grid(images) if self.render_mode == "rgb_array" else images[0]

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        """SB3's wrappers ask this before they look up an attribute of ours."""
        return type(self).__name__ if already_found and hasattr(self, name) else None

    def _take_starts(self) -> list[tuple[int | None, Any]]:
        """Each environment's seed and options, which serve one reset."""
        starts = list(zip(self._seeds, self._options, strict=True))
        self._seeds, self._options = [None] * self.num_envs, [None] * self.num_envs
        return starts

    def _get_indices(self, indices: Indices) -> list[int]:
        if indices is None:
            return list(range(self.num_envs))
        return list(indices) if isinstance(indices, Iterable) else [indices]


class VecEnvWrapper(VecEnv):
    """Define `reset` and `step_wait`. Everything else is that of `venv`."""

    def __init__(self, venv: Any, observation_space: Any = None, action_space: Any = None) -> None:
        if not is_vec_env(venv):
            raise EnvError(
                f"{type(self).__name__} goes around a vector environment, not {venv!r}. Use "
                "make_vec_env, or DummyVecEnv([lambda: env])."
            )
        self.venv, self.render_mode = venv, getattr(venv, "render_mode", None)
        seen = venv.observation_space if observation_space is None else observation_space
        done = venv.action_space if action_space is None else action_space
        super().__init__(venv.num_envs, seen, done)
        del self.reset_infos  # It is found in `venv`.

    def __getattr__(self, name: str) -> Any:
        if name == "venv" or name.startswith("__"):  # as while it is copied or unpickled
            raise AttributeError(name)
        return getattr(self.venv, name)

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(actions)

    def close(self) -> None:
        self.venv.close()

    def seed(self, seed: int | None = None) -> list[int | None]:
        return list(self.venv.seed(seed))

    def set_options(self, options: Any = None) -> None:
        self.venv.set_options(options)

    def get_images(self) -> list[Any]:
        return list(self.venv.get_images())

    def render(self, mode: str | None = None) -> Any:
        return self.venv.render(mode)


def _in_a_grid(images: list[Any]) -> Any:
    """Images as one that is as near to square as can be, row by row. Spare places are black."""
    rows = math.ceil(math.sqrt(len(images)))
    columns = math.ceil(len(images) / rows)
    places = images + [np.zeros_like(images[0])] * (rows * columns - len(images))
    return np.vstack([np.hstack(places[i : i + columns]) for i in range(0, len(places), columns)])


def pass_as_sb3s() -> None:
    """If SB3 is loaded, make its `isinstance` checks accept our class of each name."""
    if theirs := sys.modules.get("stable_baselines3.common.vec_env"):
        classes: list[type] = [VecEnv, *VecEnv.__subclasses__(), *VecEnvWrapper.__subclasses__()]
        for ours in classes:
            if ours.__module__.startswith(f"{__package__}."):
                getattr(theirs, ours.__name__).register(ours)


def is_vec_env(env: Any) -> bool:
    """Whether this behaves as one of SB3's vector environments."""
    if isinstance(env, str | gym.Env):
        return False
    if is_vector(env):
        raise EnvError(
            f"{type(env).__name__} is a Gymnasium VectorEnv or an rsl_rl VecEnv, which SB3's "
            "interface does not take. Use make_vec_env, or give it to surefoot.train."
        )
    return all(hasattr(env, name) for name in ("num_envs", "observation_space", "reset", "step"))


def layers_of(env: Any) -> list[Any]:
    """A vector environment's wrappers, outermost first, and then what they wrap."""
    inner = vars(env).get("venv")
    return [env] if inner is None else [env, *layers_of(inner)]


def normalising_layers(env: Any) -> list[Any]:
    """Each `VecNormalize` among a vector environment's wrappers, outermost first."""
    return [layer for layer in layers_of(env) if "ret_rms" in vars(layer)]
