"""The libraries and recipes that are compared. Each trains on one core."""

import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium as gym
from suite.evaluation import has_masks, mean_return
from suite.problems import PROBLEMS, Problem
from suite.records import Run, rounded

import surefoot as sf

# What each of Surefoot's variants gives to `train`.
SUREFOOT = {"ppo": {}, "trpo": {"algorithm": sf.TRPO()}, "pathwise": {"algorithm": sf.Pathwise()}}
# SB3's defaults, in SB3 itself and through the adapter, which has the same updates and is faster.
SB3_DEFAULTS = {"sb3": ("stable_baselines3", "sb3_contrib"), "adapter": ("surefoot.sb3",) * 2}
VARIANTS = [*SB3_DEFAULTS, *SUREFOOT]


class Job(NamedTuple):
    """The runs of one variant, problem and seed. `budgets` are in steps, and ascend."""

    variant: str
    problem: str
    seed: int
    budgets: tuple[int, ...]


def can_train(variant: str, problem: Problem) -> bool:
    """Pathwise takes only Box actions."""
    if variant != "pathwise":
        return True
    with problem.factory() as env:
        return isinstance(env.action_space, gym.spaces.Box)


def run_job(job: Job) -> list[Run]:
    """Train, and evaluate the final deterministic policy of each budget."""
    problem = PROBLEMS[job.problem]
    train = _train_sb3 if job.variant in SB3_DEFAULTS else _train_surefoot
    runs = []
    for budget, act, seconds in train(job, problem):
        figures = rounded(mean_return(problem, act)), round(seconds, 1)
        runs.append(Run(job.variant, job.problem, budget, job.seed, *figures))
    return runs


def _train_surefoot(job: Job, problem: Problem) -> Iterator[tuple[int, Any, float]]:
    """A separate run for each budget, since a schedule depends on the length of the run."""
    settings = {"seed": job.seed, "workers": 1, "eval_every": 0, "verbose": False}
    for budget in job.budgets:
        began = time.process_time()
        run = sf.train(problem.factory, steps=budget, **settings, **SUREFOOT[job.variant])
        yield budget, run.policy.predict, time.process_time() - began


def _train_sb3(job: Job, problem: Problem) -> Iterator[tuple[int, Any, float]]:
    """One run with SB3's defaults, paused at the first update at or after each budget.

    Its learning rate is constant, so the policy there is that of a run with this budget.
    """
    plain, maskable = SB3_DEFAULTS[job.variant]
    env = problem.factory()
    algorithm = import_module(maskable).MaskablePPO if has_masks(env) else import_module(plain).PPO
    is_dict = isinstance(env.observation_space, gym.spaces.Dict)
    model = algorithm("MultiInputPolicy" if is_dict else "MlpPolicy", env, seed=job.seed)

    def act(observations: Any, **masks: Any) -> Any:
        return model.predict(observations, deterministic=True, **masks)[0]

    seconds = 0.0
    for budget in job.budgets:
        began = time.process_time()
        model.learn(budget - model.num_timesteps, reset_num_timesteps=False)
        seconds += time.process_time() - began
        yield budget, act, seconds
