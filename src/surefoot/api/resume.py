"""`resume`."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from surefoot.algorithms import Algorithm
from surefoot.api.policies import load, recorded_id, wrapping_over
from surefoot.api.running import Run, decide_actions, finished_run, run_training
from surefoot.api.user_hooks import HooksLike, read_hooks
from surefoot.config.file import FILE_KEYS, parse_table, parse_toml, read_config, upgraded
from surefoot.config.opponents import Opponents, SelfPlay, read_opponents
from surefoot.config.plan import as_network, make_plan
from surefoot.config.run import RunSettings
from surefoot.core.errors import FileError, SettingError
from surefoot.core.files import PathLike, as_path, writing
from surefoot.core.plain_data import from_json, to_json
from surefoot.core.settings import NOT_GIVEN, declarations, passed
from surefoot.core.validators import SWITCH
from surefoot.engines.networks import network_declarations
from surefoot.envs.factory import EnvLike, kwargs_taken_by
from surefoot.policy.env_spec import EnvName, same_env
from surefoot.policy.policy import Policy, state_of
from surefoot.policy.state import PolicyState
from surefoot.report.output import say
from surefoot.report.text import printable
from surefoot.training.checkpoints import (
    RunOrigin,
    TrainState,
    origin_of,
    read_best,
    read_checkpoint,
)
from surefoot.training.hook_states import TrackedHook, continue_hooks
from surefoot.training.run_folder import BEST, CONFIG, LAST, locked, set_best_aside
from surefoot.workers.players import PlayerLike, read_player


def resume(
    path: PathLike,
    *,
    steps: int | float | str | None = NOT_GIVEN,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = NOT_GIVEN,
    wrappers: str | Sequence[str | type] | None = None,
    compile_env: bool | None = NOT_GIVEN,
    eval_env: EnvLike | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = NOT_GIVEN,
    baseline: PlayerLike | None = None,
    opponents: SelfPlay | PlayerLike | Sequence[PlayerLike] | None = None,
    network: Any = None,
    workers: int | str | None = NOT_GIVEN,
    device: str | None = NOT_GIVEN,
    step_timeout: float | str | None = NOT_GIVEN,
    worker_restarts: int | str | None = NOT_GIVEN,
    replay: bool | None = NOT_GIVEN,
    ray: str | None = None,
    hooks: HooksLike = (),
    drop_hooks: bool = False,
    verbose: bool = True,
) -> Run:
    """Go on with the run in a folder, from its latest checkpoint.

    `steps` is a new budget for the whole run. A setting that is left out stays as it was, and None
    turns one off, as in `train`. Each change is stored with the run. What a file cannot hold is
    given again: a factory or a ready environment, your own wrappers and modules, and hooks. With
    `drop_hooks`, the run goes on even if a hook that has made calls is missing. Without `baseline`,
    the run keeps the returns that its baseline had.
    """
    changes = passed(RunSettings, locals())
    if wrappers is None:  # As for `env`, that means the run's own.
        del changes["wrappers"]
    del changes["opponents"]  # They are the run's own, which no file can hold.
    folder, modules = _folder(path), as_network(network)
    drop_hooks = SWITCH.read("drop_hooks", drop_hooks)
    with locked(folder):
        user_hooks = read_hooks(hooks)  # Their file may be a script that would overwrite the run.
        start = read_checkpoint(folder, modules)
        _ask_again(start.origin, changes | {"eval_env": eval_env, "opponents": opponents})
        table = _settings(folder, start)
        algorithm, _, given = parse_table(table | changes | {"network": "auto"})
        run = RunSettings(**given)
        state = start.learner.policy_state
        if env is None:
            named = table.get("env", state.env.id if state.env and state.env.is_id else None)
            env = recorded_id(named, "run", () if wrappers else run.wrappers)
        wrapping_over(run.wrapping, wrappers, None)  # which refuses those that a file would import
        as_saved = parse_toml(start.origin.config, folder / LAST).get("env_kwargs")
        is_change = "env_kwargs" in changes or table.get("env_kwargs") != as_saved
        given["env_kwargs"] = _kwargs_for(env, run.env_kwargs, state.env, is_change=is_change)
        eval_env = start.origin.eval_env if eval_env is None else eval_env
        network = state.architecture.network
        stays = "compile_env" not in changes and _fell_back_to_python(start, folder)
        plan = make_plan(
            env,
            eval_env,
            given,
            algorithm,
            network,
            state,
            resuming=True,
            stays_in_python=stays,
            scenarios=from_json(start.origin.eval_scenarios or "[]"),
            baseline=None if baseline is None else read_player("baseline", baseline, load),
            opponents=_same_opponents(run.opponents, opponents),
        )

        budget, taken = plan.config.run.steps, start.progress.steps
        if "steps" in changes and budget < taken:
            raise SettingError(
                f"The run has already taken {taken:,} steps, and steps is the budget of the whole "
                f"run. To take {budget:,} more, give {taken + budget:,}."
            )
        best = read_best(folder, modules)
        if taken >= budget:
            if verbose:
                say(f"The run has finished its {taken:,} steps. To extend it, give more steps.")
            final = decide_actions(plan, Policy(state), start.progress, folder, start)
            return finished_run(plan, final, best, taken, folder)

        _continue_hooks(user_hooks, start, drop_hooks)
        progress = start.progress
        if drop_hooks:
            calls = tuple(call._replace(may_fail=True) for call in progress.calls)
            progress = progress._replace(calls=calls)

        files = {name: Path(str(table[name])) for name in FILE_KEYS if name in table}
        origin = origin_of(plan, eval_env, files)
        is_new_task = best is not None and (
            _has_another_env(state_of(best.policy), plan.policy)
            or _has_another_evaluation(start.origin, origin, folder)
        )
        if is_new_task:
            best = None
            progress = progress._replace(made_trial=False)
        if is_new_task or baseline is not None:
            progress = progress._replace(baseline_returns=())
        was_changed_by_a_call = progress.best is None
        score = None if best is None or was_changed_by_a_call else best.score
        start = start._replace(
            learner=start.learner._replace(policy_state=plan.policy),
            progress=progress._replace(best=score),
            origin=origin,
        )

        def claim() -> None:
            if best is None and (folder / BEST).exists():
                kept = printable(set_best_aside(folder, taken))
                cause = "is for the task as it was" if is_new_task else "is damaged or has no score"
                logging.getLogger("surefoot").warning(f"{BEST} {cause}, so it is kept as {kept}")

        return run_training(plan, start, folder, user_hooks, verbose, ray, claim, best)


def _same_opponents(stored: str, given: Any) -> Opponents | None:
    """A run's opponents, if they were given again. Its ratings are of games against them."""
    opponents = None if given is None else read_opponents(given, load)
    if opponents and opponents.text.count(",") != stored.count(","):
        raise SettingError(
            f"The run's opponents are {stored}, and a resume cannot add or remove any. Give those, "
            "or start a new run with --start-from."
        )
    return opponents


def _fell_back_to_python(start: TrainState, folder: Path) -> bool:
    """Whether the run was stepped in Python with `compile_env` on.

    This release may be able to compile it, but only the Python form can replay its episodes.
    """
    stored = upgraded(parse_toml(start.origin.config, folder / LAST), folder / LAST)
    snapshots = start.env_snapshots.values()
    in_python = any(snapshot.in_episode and snapshot.state is None for snapshot in snapshots)
    return in_python and stored.get("compile_env") is True


def _kwargs_for(
    env: EnvLike, kwargs: dict[str, Any], recorded: EnvName | None, *, is_change: bool
) -> dict[str, Any]:
    """The run's `env_kwargs` from now on. The policy's record has the old ones with their types.

    A change replaces those, unless it only supplies what no file could hold.
    """
    if recorded is None:
        return kwargs if is_change else kwargs_taken_by(env, kwargs)
    old = kwargs_taken_by(env, recorded.kwargs)
    if not is_change:
        return old
    return old | kwargs if kwargs and kwargs.keys() == set(recorded.unstored) else kwargs


def _continue_hooks(given: list[TrackedHook], start: TrainState, drop_hooks: bool) -> None:
    """Refuse to go on without a hook that has made calls, since the task would stop changing."""
    if start.hooks is None:
        if drop_hooks or given or not start.progress.calls:
            return
        which, how = "a hook", "--hooks file.py:Class"
    else:
        missing = [state for state in continue_hooks(given, start.hooks) if state.made_calls]
        if drop_hooks or not missing:
            return
        which = f"the hook {missing[0].name}"
        sources = (state.source or f"file.py:{state.name}" for state in start.hooks)
        how = shlex.join(["--hooks", ", ".join(sources)])
    raise SettingError(
        f"This run had {which}, which has called its environments. Give it again, with {how} "
        "(hooks= in Python). To go on without it, and with the environments as its calls have left "
        "them, add --drop-hooks (drop_hooks=True)."
    )


def _ask_again(origin: RunOrigin, given: Mapping[str, Any]) -> None:
    """Refuse to go on without an argument that no file can hold, or that would import a module."""
    if given["eval_env"] is None and ":" in str(origin.eval_env):
        raise SettingError(
            f"The run names the eval_env {origin.eval_env!r}, and making that would import a "
            "module. If you trust it, give it in Python: surefoot.resume(path, eval_env=...)."
        )
    if "opponents" in origin.needs and given["opponents"] is None:
        raise SettingError(
            "No file can hold this run's opponents. Give them again, with --opponents (opponents= "
            "in Python), as its config.toml names them."
        )
    if missing := [name for name in origin.needs if given.get(name) is None]:
        raise SettingError(
            f"No file can hold this run's {missing[0]}. Give it again, in Python: "
            f"surefoot.resume(path, {missing[0]}=...)."
        )


def _has_another_env(best: PolicyState, now: PolicyState) -> bool:
    """Whether the best policy is known to have been trained on another environment."""
    if best.wrapping != now.wrapping or best.actions.masked != now.actions.masked:
        return True
    if not (best.env and now.env):
        return False
    return not same_env(best.env.id, now.env.id) or _as_text(best.env) != _as_text(now.env)


def _as_text(env: EnvName) -> dict[str, str]:
    """Its keyword arguments in a form that compares, arrays too. A tuple may have become a list."""
    return {key: to_json(value) for key, value in (env.as_json() or env).kwargs.items()}


def _has_another_evaluation(old: RunOrigin, new: RunOrigin, folder: Path) -> bool:
    before, now = (upgraded(parse_toml(o.config, folder / LAST), folder / LAST) for o in (old, new))
    differs = any(
        before.get(name) != now.get(name) for name in ("eval_max_steps", "eval_env_kwargs")
    )
    return differs or old.eval_env != new.eval_env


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
    declared = declarations(RunSettings) | network_declarations()
    declared |= declarations(Algorithm)
    for name in ["algo", "network", *(name for name in declared if declared[name].fixed)]:
        if table.get(name) != stored.get(name):
            raise SettingError(
                f"{name} was changed in {folder / CONFIG}, and a run cannot go on with another. "
                f"Set it back to {stored.get(name)}, or start a new run with --start-from."
            )
    return table
