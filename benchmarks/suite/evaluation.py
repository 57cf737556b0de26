"""Mean returns over fixed episodes of a problem's plain Python environment."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from suite.problems import Problem

FIRST_SEED = 1_000_000  # far from any seed of a training run


def mean_return(problem: Problem, act: Callable[..., Any]) -> float:
    """The mean return of a policy that acts on a batch, as Surefoot's `policy.predict` does.

    The episodes run side by side. `act` gets the observations of those that have not ended, and
    the keyword `action_masks` if the problem has masks. It returns one action for each.
    """
    envs = [problem.factory() for _ in range(problem.episodes)]
    running = {env: env.reset(seed=FIRST_SEED + i)[0] for i, env in enumerate(envs)}
    masked, total = has_masks(envs[0]), 0.0
    while running:
        observations = _stack(list(running.values()))
        if masked:
            masks = np.array([env.action_masks() for env in running])
            actions = act(observations, action_masks=masks)
        else:
            actions = act(observations)
        for env, action in zip(list(running), actions, strict=True):
            running[env], reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if terminated or truncated:
                del running[env]
                env.close()
    return total / problem.episodes


def controller_return(problem: Problem) -> float:
    """The mean return of the problem's controller, on the episodes of `mean_return`."""
    controller = problem.controller
    with problem.factory() as env:
        returns = [
            _play_episode(env, controller() if inspect.isclass(controller) else controller, episode)
            for episode in range(problem.episodes)
        ]
    return float(np.mean(returns))


def random_return(problem: Problem) -> float:
    """The mean return of uniformly random legal actions, on the episodes of `mean_return`."""
    with problem.factory() as env:
        space = env.action_space  # highway-env makes a new, unseeded one at each reset.
        space.seed(0)

        def act(_observation: Any) -> Any:
            mask = np.array(env.action_masks(), np.int8) if has_masks(env) else None
            return space.sample(mask)

        returns = [_play_episode(env, act, episode) for episode in range(problem.episodes)]
    return float(np.mean(returns))


def has_masks(env: gym.Env) -> bool:
    return hasattr(env, "action_masks")


def _play_episode(env: gym.Env, act: Callable[[Any], Any], episode: int) -> float:
    observation, _ = env.reset(seed=FIRST_SEED + episode)
    total, ended = 0.0, False
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(act(observation))
        total, ended = total + float(reward), terminated or truncated
    return total


def _stack(observations: list[Any]) -> Any:
    if isinstance(observations[0], dict):
        return {key: np.array([one[key] for one in observations]) for key in observations[0]}
    return np.array(observations)
