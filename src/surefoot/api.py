"""`train`, `load` and `evaluate`: they resolve settings and put the parts together."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.algorithms import PPO, Algorithm
from surefoot.core.errors import SettingError
from surefoot.core.files import PathLike, as_path
from surefoot.core.kinds import KEYWORDS, SWITCH
from surefoot.core.wrapping import FRAME_STACK, WRAPPERS, Wrapping
from surefoot.engines.choice import DEVICE, ENGINE, choose_device
from surefoot.policy.actor import Actor
from surefoot.policy.file import read_checkpoint
from surefoot.policy.policy import Policy, actor_of, contents_of
from surefoot.report.console import ConsoleReport
from surefoot.rollout.episodes import play
from surefoot.rollout.probe import check_fit, spaces_of
from surefoot.rollout.source import EnvLike, Source, is_vector
from surefoot.training import environments, run_folder
from surefoot.training.config import EPISODE_CAP, EPISODES, SEED
from surefoot.training.config_file import config_text
from surefoot.training.evaluation import Evaluation, summarise
from surefoot.training.hooks import Hook, checked_hooks
from surefoot.training.learner import Learner
from surefoot.training.loop import Loop
from surefoot.training.metrics_log import MetricsLog
from surefoot.training.plan import as_network, make_plan
from surefoot.training.progress import Progress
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
    wrappers: str | Sequence[str | type] | None = None,
    frame_stack: int | None = None,
    action_masks: bool | None = None,
    network: Any = None,
    engine: str | None = None,
    device: str | None = None,
    eval_env: EnvLike | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    eval_max_steps: int | None = None,
    norm_obs: bool | None = None,
    norm_reward: bool | None = None,
    clip_reward: float | None = None,
    rescale_actions: bool | None = None,
    hooks: Hook | Iterable[Hook] = (),
    verbose: bool = True,
) -> Run:
    """Train a policy on `env`: an id, a factory, an environment or a vector environment.

    `algorithm` is `PPO()` unless given. `network` is an `MLP`, a `CNN`, `Modules` or one module as
    the trunk; without it, the observations decide. The run is saved in `out`, if given. A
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
        "wrappers": wrappers,
        "frame_stack": frame_stack,
        "action_masks": action_masks,
        "engine": engine,
        "device": device,
        "clip_reward": clip_reward,
        "eval_every": eval_every,
        "eval_episodes": eval_episodes,
        "eval_max_steps": eval_max_steps,
        "norm_obs": norm_obs,
        "norm_reward": norm_reward,
        "rescale_actions": rescale_actions,
    }
    given = {name: value for name, value in named.items() if value is not None}
    user_hooks, overwrite = checked_hooks(hooks), SWITCH.read("overwrite", overwrite)
    folder = None if out is None else as_path("out", out)
    if folder and not overwrite:
        run_folder.check_free(folder)
    plan = make_plan(env, eval_env, given, PPO() if algorithm is None else algorithm, network)
    config, source, eval_source, device, contents = plan

    with ExitStack() as stack:
        crew = environments.start_crew(source, eval_source, config.run, contents, device, stack)
        learner = Learner(config, contents, Streams(config.run.seed).updates(), device)
        Actor(contents).warm_up()
        own_hooks: list[Hook] = []
        if folder:
            run_folder.claim(folder, config_text(config, source.name), overwrite=overwrite)
            own_hooks.append(run_folder.Saver(folder, learner))
            own_hooks.append(
                MetricsLog(folder / run_folder.METRICS, learner.metric_names, Progress())
            )
        if verbose:
            own_hooks.append(ConsoleReport(source.label, device, crew.processes, folder))
        loop = Loop(
            config, learner, crew.collectors, crew.evaluators, own_hooks + user_hooks, Progress()
        )
        loop.run()
    return Run(loop.policy, loop.best or loop.policy, loop.progress.steps, folder, config.values())


def load(
    path: PathLike, *, network: Any = None, engine: str = "auto", device: str = "cpu"
) -> Policy:
    """Read a policy file. A run folder means its best policy, or its last if it has no best.

    A policy with your own modules needs them again, as `network`.
    """
    engine, device = ENGINE.read("engine", engine), DEVICE.read("device", device)
    file = run_folder.policy_file(as_path("path", path))
    contents = read_checkpoint(file, as_network(network)).contents
    return Policy(contents, choose_device(contents.architecture.network, engine, device))


def evaluate(
    policy: Policy,
    env: EnvLike | None = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: str | Sequence[str | type] | None = None,
    frame_stack: int | None = None,
    max_steps: int | None = None,
) -> Evaluation:
    """Play deterministic episodes. Episode i starts from `reset(seed=seed + i)`.

    Without `env`, or with the id that the policy was trained on, the training `env_kwargs` apply,
    under any given here. Its wrappers apply to any `env`, unless others are given. An episode is
    cut at `max_steps`, or at 10,000 if there is no time limit.
    """
    if not isinstance(policy, Policy):
        raise SettingError(f"policy must be a Policy, such as surefoot.load(path), not {policy!r}.")
    count, first = EPISODES.read("episodes", episodes), SEED.read("seed", seed)
    cap = EPISODE_CAP.read("max_steps", max_steps)
    kwargs = KEYWORDS.read("env_kwargs", {} if env_kwargs is None else env_kwargs)
    env = _recorded_id(policy) if env is None else env
    if isinstance(env, str) and env == policy.env_id:
        kwargs = policy.env_kwargs | kwargs

    source = Source(env, kwargs, _wrapping(policy, env, wrappers, frame_stack))
    with ExitStack() as stack:
        made = source.open(stack)
        check_fit(contents_of(policy), source.label, spaces_of(made, source))
        return summarise(play(made, actor_of(policy), range(first, first + count), cap), cap)


def _wrapping(policy: Policy, env: EnvLike, wrappers: Any, frame_stack: int | None) -> Wrapping:
    recorded = Wrapping() if is_vector(env) else contents_of(policy).wrapping
    if wrappers is None and recorded.imports:
        raise SettingError(
            f"The policy names the wrappers {', '.join(recorded.wrappers)!r}, and making "
            f"{recorded.imports[0]} would import a module. If you trust it, give them with "
            "--wrappers (wrappers= in Python)."
        )
    return Wrapping(
        recorded.wrappers if wrappers is None else WRAPPERS.read("wrappers", wrappers),
        recorded.frame_stack
        if frame_stack is None
        else FRAME_STACK.read("frame_stack", frame_stack),
    )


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
