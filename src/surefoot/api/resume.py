"""`resume`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from surefoot.algorithms import Algorithm
from surefoot.api.policies import recorded_id, wrapping_over
from surefoot.api.running import Run, run_training
from surefoot.config.file import parse_table, parse_toml, read_config, upgraded
from surefoot.config.plan import as_network, make_plan
from surefoot.config.run import RunSettings
from surefoot.core.errors import FileError, SettingError
from surefoot.core.files import PathLike, as_path, writing
from surefoot.core.settings import declarations, without_none
from surefoot.engines.networks import CNN, MLP
from surefoot.envs.factory import EnvLike
from surefoot.policy.env_spec import same_env
from surefoot.policy.policy import Policy
from surefoot.policy.state import PolicyState
from surefoot.report.output import say
from surefoot.training.checkpoints import (
    RunOrigin,
    TrainState,
    origin_of,
    read_best,
    read_checkpoint,
)
from surefoot.training.hooks import Hook, checked_hooks
from surefoot.training.run_folder import CONFIG, LAST, locked


def resume(
    path: PathLike,
    *,
    steps: int | float | str | None = None,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: str | Sequence[str | type] | None = None,
    compile_env: bool | None = None,
    eval_env: EnvLike | None = None,
    network: Any = None,
    workers: int | str | None = None,
    device: str | None = None,
    step_timeout: float | str | None = None,
    worker_restarts: int | str | None = None,
    replay: bool | None = None,
    ray: str | None = None,
    hooks: Hook | Iterable[Hook] = (),
    verbose: bool = True,
) -> Run:
    """Go on with the run in a folder, from its latest checkpoint.

    `steps` is a new budget for the whole run. Each change is stored with the run. What a file
    cannot hold is given again: a factory or a ready environment, your own modules, and hooks.
    """
    changes = without_none(
        steps=steps,
        env_kwargs=env_kwargs,
        wrappers=wrappers,
        compile_env=compile_env,
        workers=workers,
        device=device,
        step_timeout=step_timeout,
        worker_restarts=worker_restarts,
        replay=replay,
    )
    folder, modules, user_hooks = _folder(path), as_network(network), checked_hooks(hooks)
    with locked(folder):
        start = read_checkpoint(folder, modules)
        _ask_again(start.origin, without_none(env_kwargs=env_kwargs, eval_env=eval_env))
        table = _settings(folder, start)
        algorithm, _, given = parse_table(table | changes | {"network": "auto"})
        wrapping = RunSettings(**given).wrapping
        if env is None:
            env = recorded_id(table.get("env"), "run", () if wrappers else wrapping.wrappers)
        elif not isinstance(env, str) and env_kwargs is None:
            given["env_kwargs"] = {}
        wrapping_over(wrapping, wrappers, None)
        state = start.learner.policy_state
        eval_env = start.origin.eval_env if eval_env is None else eval_env
        plan = make_plan(env, eval_env, given, algorithm, state.architecture.network, state)

        budget, taken = plan.config.run.steps, start.progress.steps
        if steps is not None and budget < taken:
            raise SettingError(
                f"The run has already taken {taken:,} steps, and steps is the budget of the whole "
                f"run. To take {budget:,} more, give {taken + budget:,}."
            )
        first_start = Path(str(table["start_from"])) if "start_from" in table else None
        origin = origin_of(plan, eval_env, first_start)
        kept = read_best(folder, modules)
        best, score = (Policy(kept[0]), kept[1]) if kept else (None, None)
        if taken >= budget:
            if verbose:
                say(f"The run has finished its {taken:,} steps. To extend it, give more steps.")
            final = Policy(state)
            return Run(final, best or final, taken, folder, plan.config.values())
        was_changed_by_a_call = start.progress.best is None
        if was_changed_by_a_call or (
            kept and _is_another_task(kept[0], plan.policy, start.origin, origin)
        ):
            score = None  # The next evaluation replaces the best policy.
        start = start._replace(
            learner=start.learner._replace(policy_state=plan.policy),
            progress=start.progress._replace(best=score),
            origin=origin,
        )
        return run_training(plan, start, folder, user_hooks, verbose, ray, best=best)


def _ask_again(origin: RunOrigin, given: Mapping[str, Any]) -> None:
    """Refuse to go on without an argument that no file can hold, or that would import a module."""
    if "eval_env" not in given and ":" in str(origin.eval_env):
        raise SettingError(
            f"The run names the eval_env {origin.eval_env!r}, and making that would import a "
            "module. If you trust it, give it in Python: surefoot.resume(path, eval_env=...)."
        )
    if missing := [name for name in origin.needs if name not in given]:
        raise SettingError(
            f"No file can hold this run's {missing[0]}. Give it again, in Python: "
            f"surefoot.resume(path, {missing[0]}=...)."
        )


def _is_another_task(best: PolicyState, now: PolicyState, old: RunOrigin, new: RunOrigin) -> bool:
    """Whether the best policy's score is known to come from other episodes than the next one."""
    renamed = False
    if best.env and now.env:
        renamed = not same_env(best.env.id, now.env.id) or best.env.kwargs != now.env.kwargs
    return renamed or best.wrapping != now.wrapping or old.eval_env != new.eval_env


def _folder(path: PathLike) -> Path:
    folder = as_path("path", path)
    with writing(folder):
        folder = folder.parent if folder.name == LAST and folder.is_file() else folder
        if not (folder / LAST).is_file():
            raise FileError(
                f"{folder} holds no {LAST}, so there is no run to resume. Give a run's own folder, "
                "or start the run with surefoot train."
            )
    return folder


def _settings(folder: Path, start: TrainState) -> dict[str, Any]:
    """config.toml as a table. The checkpoint has a copy, in case the file is gone."""
    stored = upgraded(parse_toml(start.origin.config, folder / LAST), folder / LAST)
    if not (folder / CONFIG).exists():
        return stored
    table = stored | read_config(folder / CONFIG)
    declared = declarations(RunSettings) | declarations(MLP) | declarations(CNN)
    declared |= declarations(Algorithm)
    for name in ["algo", "network", *(name for name in declared if declared[name].fixed)]:
        if table.get(name) != stored.get(name):
            raise SettingError(
                f"{name} was changed in {folder / CONFIG}, and a run cannot go on with another. "
                f"Set it back to {stored.get(name)}, or start a new run with --start-from."
            )
    return table
