"""Making vector environments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

from surefoot.core.files import PathLike, as_path
from surefoot.envs.factory import make_factory
from surefoot.sb3.common.monitor import Monitor
from surefoot.sb3.common.vec_env import DummyVecEnv

__all__ = ["make_vec_env"]

Keywords = dict[str, Any] | None


def make_vec_env(
    env_id: str | Callable[..., gym.Env[Any, Any]],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: PathLike | None = None,
    wrapper_class: Callable[..., gym.Env[Any, Any]] | None = None,
    env_kwargs: Keywords = None,
    vec_env_cls: Callable[..., Any] | None = None,
    vec_env_kwargs: Keywords = None,
    monitor_kwargs: Keywords = None,
    wrapper_kwargs: Keywords = None,
) -> Any:
    """`n_envs` copies, each inside a `Monitor` and then `wrapper_class`."""
    folder = None if monitor_dir is None else as_path("monitor_dir", monitor_dir)

    def make(index: int) -> gym.Env[Any, Any]:
        env = make_env(env_id, env_kwargs or {})
        if seed is not None:
            env.action_space.seed(seed + index)
        log = None if folder is None else folder / str(index)
        env = Monitor(env, log, **monitor_kwargs or {})
        return wrapper_class(env, **wrapper_kwargs or {}) if wrapper_class else env

    makers = [partial(make, index) for index in range(start_index, start_index + n_envs)]
    vector = (vec_env_cls or DummyVecEnv)(makers, **vec_env_kwargs or {})
    vector.seed(seed)
    return vector


def make_env(env: str | Callable[..., Any], kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    """One environment. An id that can draw images gets that render mode, as in SB3."""
    made: gym.Env[Any, Any] = make_factory(env, kwargs).make()
    can_draw = "rgb_array" in made.metadata.get("render_modes", ())
    if isinstance(env, str) and can_draw and "render_mode" not in kwargs:
        made.close()
        made = make_factory(env, kwargs | {"render_mode": "rgb_array"}).make(quiet=True)
    return made
