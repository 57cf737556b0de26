"""Deciding where a run's environments are stepped."""

import warnings
from contextlib import ExitStack, closing
from functools import partial

import cloudpickle

from surefoot.config.plan import Plan
from surefoot.config.run import RandomStreams
from surefoot.core.errors import EnvError, SettingError
from surefoot.core.machine import usable_cores
from surefoot.engines.architecture import DenseArchitecture
from surefoot.envs.factory import EnvFactory
from surefoot.policy.state import PolicyState
from surefoot.rollout.threads import ThreadSettings
from surefoot.workers import cluster
from surefoot.workers.local import LocalWorker
from surefoot.workers.pool import Launch, RestartPolicy, WorkerPool, Workers
from surefoot.workers.process import ProcessHandle
from surefoot.workers.server import pack_factories


def start_workers(plan: Plan, ray: str | None, stack: ExitStack) -> Workers:
    """Start the workers, which `stack` will close. Processes go on starting in the background."""
    run, factory, eval_factory = plan.config.run, plan.factory, plan.validation.factory
    seeds, device = RandomStreams(run.seed).envs(run.n_envs), plan.backend.device
    # An MLP acts fastest in the compiled step, wherever it is trained.
    on_cpu = device == "cpu" or isinstance(plan.policy.architecture, DenseArchitecture)
    if plan.policy.team:  # Its agents act one at a time, for which a GPU is too slow to reach.
        on_cpu = True
    if not on_cpu and ((run.workers or 1) > 1 or run.worker_restarts or ray):
        raise SettingError(
            f"A network on {device} acts for all environments at once, in this process. Remove "
            "workers, worker_restarts and ray. To step them in parallel, give an AsyncVectorEnv."
        )
    evaluate_here = eval_factory is not None and eval_factory.is_instance
    pack = partial(_pack, factory, None if evaluate_here else eval_factory, plan.policy)
    launch: Launch
    if ray is not None:
        if factory.is_instance:
            raise SettingError("A ready environment cannot go to Ray. Give an id or a factory.")
        packed, module = pack(required=True), stack.enter_context(cluster.connected(ray))
        assert packed is not None
        count = _count_ray_actors(plan, cluster.cores_of(module))
        launch, restarts = cluster.RayLauncher(module, packed, count), cluster.RESTARTS
    else:
        count = min(run.workers or usable_cores(), plan.most_workers) if on_cpu else 1
        if factory.compiled and not run.worker_restarts:
            threads = ThreadSettings(count, run.step_timeout)
            local = LocalWorker(factory, seeds, eval_factory, threads=threads)
            return stack.enter_context(closing(local))
        required = bool(run.workers or run.worker_restarts)
        packed = pack(required=required) if count > 1 or run.worker_restarts else None
        if packed is None:
            accelerator = None if on_cpu else plan.backend
            local = LocalWorker(
                factory,
                seeds,
                eval_factory,
                accelerator,
                trained_on=plan.backend,
                actor_threads=run.threads,
            )
            return stack.enter_context(closing(local))
        launch, restarts = partial(ProcessHandle, packed), 0
    restarts = restarts if run.worker_restarts is None else run.worker_restarts
    restart_policy = RestartPolicy(run.step_timeout, restarts, run.replay)
    evaluator = LocalWorker(factory, {}, eval_factory) if evaluate_here else None
    return stack.enter_context(closing(WorkerPool(count, seeds, launch, restart_policy, evaluator)))


def _count_ray_actors(plan: Plan, cores: int) -> int:
    if (count := min(plan.config.run.workers or cores or 1, plan.most_workers)) > cores:
        raise SettingError(
            f"{count} workers need as many CPUs, and the Ray cluster has {cores}. Lower workers, "
            "or add a node."
        )
    return count


def _pack(
    factory: EnvFactory, eval_factory: EnvFactory | None, state: PolicyState, *, required: bool
) -> bytes | None:
    what = "network"
    try:
        cloudpickle.dumps(state.architecture)
        what = "environment's factory"
        return pack_factories(factory, eval_factory)
    except Exception as error:
        problem = f"The {what} cannot be sent to worker processes ({error})."
        if required:
            raise EnvError(f"{problem} Create that object inside it, or set workers=1.") from error
        warnings.warn(f"{problem} Training runs in this process instead.", stacklevel=4)
        return None
