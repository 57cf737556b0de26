"""Deciding which environments a run uses and where they are stepped."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from surefoot.core.errors import EnvError, SettingError
from surefoot.rollout.child import pack_sources
from surefoot.rollout.processes import ProcessWorkers, usable_cores
from surefoot.rollout.source import EnvLike, Source
from surefoot.rollout.workers import LocalWorker, Workers
from surefoot.training.config import RunSettings
from surefoot.training.seeds import Streams


class Crew(NamedTuple):
    """Who collects rollouts and who evaluates. They are mostly the same."""

    collectors: Workers
    evaluators: Workers
    processes: int


def limited_to_one_env(given: Mapping[str, Any], *, has_eval_env: bool) -> dict[str, Any]:
    """The run settings for a ready `Env`, which cannot be cloned."""
    asked = RunSettings(**given)
    for name in ("n_envs", "workers"):
        if name in given and getattr(asked, name) != 1:
            raise SettingError(
                f"{name}={given[name]} needs copies of the environment, and a ready Env cannot be "
                "copied. Give an id or a factory."
            )
    if has_eval_env:
        return {**given, "n_envs": 1, "workers": 1}
    if "eval_every" in given and asked.eval_every:
        raise SettingError(
            "Evaluation needs a second environment, and a ready Env cannot be copied. Give "
            "eval_env, or an id or a factory as env."
        )
    return {**given, "n_envs": 1, "workers": 1, "eval_every": 0}


def evaluation_source(source: Source, eval_env: EnvLike | None, run: RunSettings) -> Source | None:
    """Where evaluation environments come from. An id takes the run's `env_kwargs` too."""
    if not run.eval_every:
        return None
    if eval_env is None:
        return source
    return Source(eval_env, run.env_kwargs if isinstance(eval_env, str) else {})


def start_crew(
    source: Source, eval_source: Source | None, run: RunSettings, stack: ExitStack
) -> Crew:
    """Start the workers, which `stack` will close. Processes go on starting in the background."""
    seeds = Streams(run.seed).slots(run.n_envs)
    count = min(run.workers or usable_cores(), run.n_envs)
    evaluate_here = eval_source is not None and eval_source.is_instance
    packed = _packed(source, None if evaluate_here else eval_source, run) if count > 1 else None
    if packed is None:
        local = stack.enter_context(closing(LocalWorker(source, seeds, eval_source)))
        return Crew(local, local, 1)
    processes = stack.enter_context(closing(ProcessWorkers(count, packed, seeds)))
    if evaluate_here:
        return Crew(processes, LocalWorker(source, {}, eval_source), count)
    return Crew(processes, processes, count)


def _packed(source: Source, eval_source: Source | None, run: RunSettings) -> bytes | None:
    try:
        return pack_sources(source, eval_source)
    except Exception as error:
        problem = f"The environment's factory cannot be sent to worker processes ({error})."
        if run.workers:
            raise EnvError(f"{problem} Create that object inside it, or set workers=1.") from error
        warnings.warn(f"{problem} Training runs in this process instead.", stacklevel=4)
        return None
