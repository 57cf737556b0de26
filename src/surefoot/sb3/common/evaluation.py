"""Scoring a model."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot.core.validators import whole
from surefoot.sb3.common.monitor import Monitor, reported_episode
from surefoot.sb3.common.vec_env import DummyVecEnv
from surefoot.sb3.common.vec_env.base_vec_env import is_vec_env, layers_of

__all__ = ["evaluate_policy"]


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
) -> Any:
    """The mean and standard deviation of the returns, or else all returns and lengths.

    A `Monitor`'s figures count where there is one. `warn` is accepted, and there is no warning.
    """
    count = whole(1).read("n_eval_episodes", n_eval_episodes)
    vector = env if is_vec_env(env) else DummyVecEnv([lambda: env])
    monitored = _is_monitored(vector)
    # Each environment has a fixed share, so that short episodes are not favoured.
    owed = [len(share) for share in np.array_split(range(count), vector.num_envs)][::-1]
    running = [{"r": 0.0, "l": 0} for _ in owed]
    episodes: list[dict[str, Any]] = []
    observations, state, dones = vector.reset(), None, np.ones(vector.num_envs, bool)
    arguments = {"n_eval_episodes": count, "deterministic": deterministic, "render": render}
    while any(owed):
        actions, state = model.predict(observations, state, dones, deterministic=deterministic)
        observations, rewards, dones, infos = vector.step(actions)
        for i in (i for i, left in enumerate(owed) if left):
            running[i] = {"r": running[i]["r"] + float(rewards[i]), "l": running[i]["l"] + 1}
            if callback:
                batch = {"observations": observations, "actions": actions, "rewards": rewards}
                batch |= {"dones": dones, "infos": infos, "model": model, "env": env}
                own = {"i": i, "reward": rewards[i], "done": dones[i], "info": infos[i]}
                callback(arguments | batch | own, {})
            # Under a Monitor, an end with no report is a lost life, and the episode goes on.
            if dones[i] and (episode := reported_episode(infos[i]) if monitored else running[i]):
                episodes.append(episode)
                owed[i], running[i] = owed[i] - 1, {"r": 0.0, "l": 0}
        if render:
            vector.render()

    returns = [episode["r"] for episode in episodes]
    if reward_threshold is not None and not np.mean(returns) > reward_threshold:
        raise AssertionError(
            f"The mean return {np.mean(returns):g} is not over {reward_threshold}."
        )
    if return_episode_rewards:
        return returns, [episode["l"] for episode in episodes]
    return np.mean(returns), np.std(returns)


def _is_monitored(vector: Any) -> bool:
    theirs = getattr(sys.modules.get("stable_baselines3.common.monitor"), "Monitor", Monitor)
    if any(type(layer).__name__ == "VecMonitor" for layer in layers_of(vector)):
        return True
    return any(vector.env_is_wrapped(kind)[0] for kind in {Monitor, theirs})
