"""Running a planned run, new or resumed."""

import logging
import shlex
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.api.policies import import_flags
from surefoot.config.plan import Plan
from surefoot.core.machine import usable_cores
from surefoot.engines.networks import Modules
from surefoot.policy.container import as_file_error
from surefoot.policy.policy import Policy
from surefoot.report.console import ConsoleReport
from surefoot.report.notices import Notices
from surefoot.report.tensorboard import MetricsMirror
from surefoot.report.text import printable
from surefoot.training import run_folder
from surefoot.training.checkpoints import CheckpointSaver, TrainState
from surefoot.training.hooks import Hook
from surefoot.training.learner import Learner
from surefoot.training.loop import TrainingLoop
from surefoot.training.metrics_log import MetricsLog
from surefoot.training.signals import SignalHandler
from surefoot.training.workers import WorkerGroup, start_workers
from surefoot.workers.local import warm_up


@dataclass(frozen=True)
class Run:
    """What `train` and `resume` return."""

    policy: Policy  # the final one
    best: Policy  # the one with the best evaluation, or the final one if none was evaluated
    steps: int  # fewer than the budget only if a hook stopped the run
    out: Path | None
    settings: Mapping[str, Any]  # resolved, by the names of config.toml


def run_training(
    plan: Plan,
    start: TrainState,
    folder: Path | None,
    user_hooks: list[Hook],
    verbose: bool,
    ray: str | None,
    claim: Callable[[], None] = lambda: None,
    best: Policy | None = None,
) -> Run:
    """Train from `start`. `claim` takes the folder, once nothing else can refuse the run."""
    config, signals = plan.config, SignalHandler()
    with signals.handled(), ExitStack() as stack:
        workers = start_workers(plan, ray, stack)
        spare_core = min(workers.size, usable_cores()) > 1  # Workers are idle during an update.
        learner = Learner(config, plan.policy, plan.backend, spare_core=spare_core)
        if start.learner.training:
            with as_file_error(Path(folder or "", run_folder.LAST)):
                learner.restore(start.learner.training)
        warm_up(plan.policy, plan.factory, plan.eval_factory)
        claim()
        if start.env_snapshots:
            _restore_envs(workers, plan, start)

        hooks: list[Hook] = []
        if folder:
            mirror = MetricsMirror(folder, start.progress.steps)
            log = MetricsLog(folder, learner.metric_names, start.progress, mirror)
            saver = CheckpointSaver(folder, start, learner, workers.collectors, log.sync)
            saver.begin()
            hooks += [log, saver]  # Each row is written before the checkpoint that follows it.
            stack.push(lambda kind, *_: _tell_to_resume(plan, folder, saver, ray) if kind else None)
        if verbose:
            hooks.append(ConsoleReport(plan, workers.size, folder))
        hooks += [Notices(config.run), *user_hooks, signals]
        loop = TrainingLoop(config, learner, workers.collectors, workers, hooks, start.progress)
        loop.run()
    kept = loop.best or best or loop.policy
    return Run(loop.policy, kept, loop.progress.steps, folder, config.values())


def _restore_envs(workers: WorkerGroup, plan: Plan, start: TrainState) -> None:
    snapshots, replay = start.env_snapshots, plan.config.run.replay
    if not replay:
        snapshots = {i: snapshot._replace(episode=None) for i, snapshot in snapshots.items()}
    if lost := workers.restore(plan.policy, snapshots, start.progress.calls):
        reason = "could not be replayed" if replay else "were not replayed, as asked"
        warnings.warn(
            f"The episodes of {len(lost)} of {plan.config.run.n_envs} environments {reason}. The "
            "run goes on with new episodes, so it will differ from an unbroken one.",
            stacklevel=4,
        )


def _tell_to_resume(plan: Plan, folder: Path, saver: CheckpointSaver, ray: str | None) -> None:
    if not (saver.saved and saver.saved.progress.steps):
        return
    run = plan.config.run
    needs = [] if plan.factory.name else ["env"]
    needs += saver.saved.origin.needs
    if isinstance(plan.config.network, Modules):
        needs.append("network")
    if needs:
        again = [f"{name}=..." for name in needs] + ([f"ray={ray!r}"] if ray else [])
        how = f"surefoot.resume({str(folder)!r}, {', '.join(again)})"
    else:
        flags = import_flags(plan.factory.env_id, run.wrappers) + (["--ray", ray] if ray else [])
        how = shlex.join(["surefoot", "resume", str(folder), *flags])
    message = f"The run is saved at {saver.saved.progress.steps:,} steps. Go on with: {how}"
    logging.getLogger("surefoot").warning(printable(message))
