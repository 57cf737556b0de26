"""The environment that a model is given."""

from typing import Any

from gymnasium.spaces import Dict, Space, Tuple

from surefoot.core.errors import EnvError
from surefoot.sb3.common.env_util import make_env
from surefoot.sb3.common.monitor import Monitor, is_monitored
from surefoot.sb3.common.vec_env import DummyVecEnv, is_vec_env
from surefoot.sb3.images import channels_first


def vectorised(env: Any) -> Any:
    """An id, an environment or a vector environment as the last of these, with a `Monitor`."""
    if is_vec_env(env):
        return env
    made = make_env(env, {}) if isinstance(env, str) else DummyVecEnv([lambda: env]).envs[0]
    return DummyVecEnv([lambda: made if is_monitored(made) else Monitor(made)])


def spaces_of(vector: Any) -> tuple[Space[Any], Space[Any]]:
    """The observation and action spaces, as the model has them."""
    if isinstance(vector.action_space, Dict | Tuple) or isinstance(vector.observation_space, Tuple):
        raise EnvError(
            "SB3's interface takes no Tuple spaces and no Dict of actions. Use surefoot.train."
        )
    return channels_first(vector.observation_space), vector.action_space
