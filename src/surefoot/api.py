"""`train`, `load` and `evaluate`: they resolve settings and put the parts together."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym

from surefoot.algorithms import PPO, Algorithm
from surefoot.core.errors import SettingError
from surefoot.core.files import PathLike, as_path
from surefoot.core.kinds import KEYWORDS, SWITCH
from surefoot.core.network import MLP
from surefoot.core.spaces import ActionLayout, ObservationLayout
from surefoot.policy.actor import Actor
from surefoot.policy.file import read_policy
from surefoot.policy.policy import Policy, contents_of
from surefoot.report.console import ConsoleReport
from surefoot.rollout.episodes import play
from surefoot.rollout.source import EnvLike, Source, check_fit, probe
from surefoot.training import environments, run_folder
from surefoot.training.config import EPISODE_CAP, EPISODES, SEED, resolve
from surefoot.training.config_file import config_text
from surefoot.training.evaluation import Evaluation, summarise
from surefoot.training.hooks import Hook, checked_hooks
from surefoot.training.learner import Learner, first_policy
from surefoot.training.loop import Loop
from surefoot.training.metrics_log import MetricsLog
from surefoot.training.seeds import Streams


@dataclass(frozen=True)
class Run:
    """What `train` returns."""

    policy: Policy  # the final one
    best: Policy  # the one with the best evaluation, or the final one if none was evaluated
    steps: int  # fewer than the budget only if a hook stopped the run
    out: Path | None
    settings: Mapping[str, Any]  # resolved, by the names of config.toml


def train(
    env: EnvLike,
    algorithm: Algorithm | None = None,
    *,
    steps: int | float | str | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    preset: str | None = None,
    n_envs: int | None = None,
    workers: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    network: MLP | None = None,
    eval_env: EnvLike | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    eval_max_steps: int | None = None,
    norm_obs: bool | None = None,
    norm_reward: bool | None = None,
    rescale_actions: bool | None = None,
    hooks: Hook | Iterable[Hook] = (),
    verbose: bool = True,
) -> Run:
    """Train a policy on `env`: an id, a function that makes an environment, or an environment.

    `algorithm` is `PPO()` unless given. The run is saved in the folder `out`, if there is one. A
    setting left at None takes the preset's value, or else its default: `surefoot train --help`
    describes each.
    """
    named = {
        "steps": steps,
        "seed": seed,
        "preset": preset,
        "n_envs": n_envs,
        "workers": workers,
        "env_kwargs": env_kwargs,
        "eval_every": eval_every,
        "eval_episodes": eval_episodes,
        "eval_max_steps": eval_max_steps,
        "norm_obs": norm_obs,
        "norm_reward": norm_reward,
        "rescale_actions": rescale_actions,
    }
    given = {name: value for name, value in named.items() if value is not None}
    if isinstance(env, gym.Env):
        given = environments.limited_to_one_env(given, has_eval_env=eval_env is not None)
    config = resolve(
        given, PPO() if algorithm is None else algorithm, MLP() if network is None else network
    )
    run, user_hooks = config.run, checked_hooks(hooks)
    folder = None if out is None else as_path("out", out)
    overwrite = SWITCH.read("overwrite", overwrite)
    if folder and not overwrite:
        run_folder.check_free(folder)

    source, streams = Source(env, run.env_kwargs), Streams(run.seed)
    eval_source = environments.evaluation_source(source, eval_env, run)
    spaces = probe(source, needs_copies=run.n_envs > 1 or eval_source is source)
    observations = ObservationLayout(spaces[0])
    actions = ActionLayout(spaces[1], rescale=run.rescale_actions)
    contents = first_policy(config, observations, actions, source.name, streams.network())
    if eval_source and eval_source is not source:
        check_fit(contents, eval_source, probe(eval_source, needs_copies=False))

    with ExitStack() as stack:
        crew = environments.start_crew(source, eval_source, run, stack)
        learner = Learner(config, contents, streams.updates())
        Actor(contents).warm_up()
        own_hooks: list[Hook] = []
        if folder:
            run_folder.claim(folder, config_text(config, source.name), overwrite=overwrite)
            own_hooks.append(run_folder.Saver(folder, learner))
            own_hooks.append(MetricsLog(folder / run_folder.METRICS, learner.metric_names))
        if verbose:
            own_hooks.append(ConsoleReport(source.label, crew.processes, folder))
        loop = Loop(config, learner, crew.collectors, crew.evaluators, own_hooks + user_hooks)
        loop.run()
    return Run(loop.policy, loop.best or loop.policy, loop.steps, folder, config.values())


def load(path: PathLike) -> Policy:
    """Read a policy file. A run folder means its best policy, or its last if it has no best."""
    return Policy(read_policy(run_folder.policy_file(as_path("path", path))))


def evaluate(
    policy: Policy,
    env: EnvLike | None = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
) -> Evaluation:
    """Play deterministic episodes. Episode i starts from `reset(seed=seed + i)`.

    Without `env`, or with the id that the policy was trained on, the training `env_kwargs` apply,
    under any given here. An episode is cut at `max_steps`, or at 10,000 if there is no time limit.
    """
    if not isinstance(policy, Policy):
        raise SettingError(f"policy must be a Policy, such as surefoot.load(path), not {policy!r}.")
    count, first = EPISODES.read("episodes", episodes), SEED.read("seed", seed)
    cap = EPISODE_CAP.read("max_steps", max_steps)
    kwargs = KEYWORDS.read("env_kwargs", {} if env_kwargs is None else env_kwargs)
    env = _recorded_id(policy) if env is None else env
    if isinstance(env, str) and env == policy.env_id:
        kwargs = policy.env_kwargs | kwargs

    source, contents = Source(env, kwargs), contents_of(policy)
    with ExitStack() as stack:
        made, actor = source.open(stack), Actor(contents)
        check_fit(contents, source, (made.observation_space, made.action_space))
        return summarise([play(made, actor, first + i, cap) for i in range(count)], cap)


def _recorded_id(policy: Policy) -> str:
    if policy.env_id is None:
        raise SettingError(
            "The policy does not name its environment, because it was not trained on an id with "
            "JSON kwargs. Give one with --env (env= in Python)."
        )
    if ":" in policy.env_id:
        raise SettingError(
            f"The policy names {policy.env_id!r}, and making that would import a module. If you "
            "trust it, give it with --env (env= in Python)."
        )
    return policy.env_id
