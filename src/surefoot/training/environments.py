"""Deciding which environments a run uses and where they are stepped."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from surefoot.core.architecture import DenseArchitecture
from surefoot.core.errors import EnvError, SettingError
from surefoot.policy.contents import Contents
from surefoot.rollout import cluster
from surefoot.rollout.pool import Launch, Patience, Pool
from surefoot.rollout.processes import Process, usable_cores
from surefoot.rollout.servant import pack_sources
from surefoot.rollout.source import EnvLike, Source
from surefoot.rollout.workers import LocalWorker, Workers
from surefoot.training.config import RunSettings
from surefoot.training.seeds import Streams


class Crew(NamedTuple):
    """Who collects rollouts and who evaluates. They are mostly the same."""

    collectors: Workers
    evaluators: Workers
    processes: int


def limited_to(given: Mapping[str, Any], size: int, *, can_evaluate: bool) -> dict[str, Any]:
    """The run settings for a ready `Env` or any vector environment, of `size` environments."""
    asked, fixed = RunSettings(**given), {"n_envs": size, "workers": 1}
    for name, value in fixed.items():
        if name in given and getattr(asked, name) != value:
            raise SettingError(
                f"{name}={given[name]} does not fit: a ready Env or a vector environment cannot be "
                f"copied or shared out, so {name} is {value}. Give an id or a factory for one Env."
            )
    if asked.worker_restarts:
        raise SettingError(
            "worker_restarts needs environments that a new process can make again. Give an id or "
            "a factory for one Env."
        )
    if can_evaluate:
        return {**given, **fixed}
    if "eval_every" in given and asked.eval_every:
        raise SettingError(
            "Evaluation needs a second environment, and a ready Env cannot be copied. Give "
            "eval_env, or an id or a factory as env."
        )
    return {**given, **fixed, "eval_every": 0}


def evaluation_source(source: Source, eval_env: EnvLike | None, run: RunSettings) -> Source | None:
    """Where evaluation environments come from. An id takes the run's `env_kwargs` too."""
    if not run.eval_every:
        return None
    if eval_env is None:
        return source
    return Source(eval_env, run.env_kwargs if isinstance(eval_env, str) else {}, run.wrapping)


def start_crew(
    source: Source,
    eval_source: Source | None,
    run: RunSettings,
    contents: Contents,
    device: str | None,
    ray: str | None,
    stack: ExitStack,
) -> Crew:
    """Start the workers, which `stack` will close. Processes go on starting in the background."""
    seeds = Streams(run.seed).slots(run.n_envs)
    # An MLP acts fastest in the compiled step, wherever it is trained.
    on_cpu = device in (None, "cpu") or isinstance(contents.architecture, DenseArchitecture)
    if not on_cpu and ((run.workers or 1) > 1 or run.worker_restarts or ray):
        raise SettingError(
            f"A network on {device} acts for all environments at once, in this process. Remove "
            "workers, worker_restarts and ray. To step them in parallel, give an AsyncVectorEnv."
        )
    evaluate_here = eval_source is not None and eval_source.is_instance
    sent = (source, None if evaluate_here else eval_source, contents)
    launch: Launch
    if ray is not None:
        if source.is_instance:
            raise SettingError("A ready environment cannot go to Ray. Give an id or a factory.")
        packed, module = _packed(*sent, required=True), stack.enter_context(cluster.connected(ray))
        assert packed is not None
        count = _actors(run, cluster.cores_of(module))
        launch, restarts = cluster.Launcher(module, packed, count), cluster.RESTARTS
    else:
        count = min(run.workers or usable_cores(), run.n_envs) if on_cpu else 1
        required = bool(run.workers or run.worker_restarts)
        packed = _packed(*sent, required=required) if count > 1 or run.worker_restarts else None
        if packed is None:
            local = LocalWorker(source, seeds, eval_source, None if on_cpu else device)
            return Crew(stack.enter_context(closing(local)), local, 1)
        launch, restarts = partial(Process, packed), 0
    restarts = restarts if run.worker_restarts is None else run.worker_restarts
    patience = Patience(run.step_timeout, restarts, run.replay)
    processes = stack.enter_context(closing(Pool(count, seeds, launch, patience)))
    if evaluate_here:
        return Crew(processes, LocalWorker(source, {}, eval_source), count)
    return Crew(processes, processes, count)


def _actors(run: RunSettings, cores: int) -> int:
    if (count := min(run.workers or cores or 1, run.n_envs)) > cores:
        raise SettingError(
            f"{count} workers need as many CPUs, and the Ray cluster has {cores}. Lower workers, "
            "or add a node."
        )
    return count


def _packed(
    source: Source, eval_source: Source | None, contents: Contents, *, required: bool
) -> bytes | None:
    what = "network"
    try:
        cloudpickle.dumps(contents.architecture)
        what = "environment's factory"
        return pack_sources(source, eval_source)
    except Exception as error:
        problem = f"The {what} cannot be sent to worker processes ({error})."
        if required:
            raise EnvError(f"{problem} Create that object inside it, or set workers=1.") from error
        warnings.warn(f"{problem} Training runs in this process instead.", stacklevel=4)
        return None
