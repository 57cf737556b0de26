"""Running a planned run, new or resumed."""

import logging
import shlex
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from surefoot.api.policies import as_flags, import_arguments
from surefoot.config.criterion import excesses
from surefoot.config.plan import Plan
from surefoot.config.validation import NO_VALIDATION
from surefoot.engines.networks import Modules
from surefoot.policy.container import as_file_error
from surefoot.policy.policy import Policy, state_of
from surefoot.report.console import SAMPLES, ConsoleReport
from surefoot.report.notices import Notices, SlowEnvHint, warn_of_broken_limits
from surefoot.report.output import say
from surefoot.report.tensorboard import MetricsMirror
from surefoot.report.text import printable
from surefoot.training import run_folder
from surefoot.training.checkpoints import CheckpointSaver, TrainState, write_checkpoint
from surefoot.training.evaluator import DECIDING_EPISODES, BestPolicy, RunEvaluator
from surefoot.training.hook_states import TrackedHook
from surefoot.training.hooks import Hook
from surefoot.training.loop import TrainingLoop
from surefoot.training.metrics_log import MetricsLog
from surefoot.training.progress import Progress
from surefoot.training.replay_files import ReplayFiles
from surefoot.training.replay_learner import ReplayLearner
from surefoot.training.signals import SignalHandler
from surefoot.training.team_learner import make_learner
from surefoot.training.workers import start_workers
from surefoot.workers.local import LocalWorker, warm_up
from surefoot.workers.pool import Workers


@dataclass(frozen=True)
class Run:
    """What `train` and `resume` return."""

    policy: Policy  # the final one, or in a run with limits the best
    best: Policy  # the one with the best evaluation, or the final one if none was evaluated
    steps: int  # fewer than the budget only if a hook stopped the run
    out: Path | None
    settings: Mapping[str, Any]  # resolved, by the names of config.toml
    # For each limit that `best` is not shown to meet, by how much its mean cost may be over it.
    excess: Mapping[str, float] = field(default_factory=dict)


def finished_run(
    plan: Plan, final: Policy, best: BestPolicy | None, steps: int, folder: Path | None
) -> Run:
    """The result, with a warning if its best policy breaks a limit."""
    checks, kept = best.score.limits if best else {}, best.policy if best else final
    warn_of_broken_limits(checks)
    # Costs swing about their limits from update to update, so the final policy may well break one.
    policy = kept if checks else final
    return Run(policy, kept, steps, folder, plan.config.values(), excesses(checks))


def run_training(
    plan: Plan,
    start: TrainState,
    folder: Path | None,
    user_hooks: list[TrackedHook],
    verbose: bool,
    ray: str | None,
    claim: Callable[[], None] = lambda: None,
    best: BestPolicy | None = None,
) -> Run:
    """Train from `start`. `claim` takes the folder, once nothing else can refuse the run."""
    config, signals = plan.config, SignalHandler()
    start = start._replace(hooks=[hook.first_state for hook in user_hooks])
    first_policy = plan.policy
    if isinstance(config.run.deterministic, bool):
        first_policy = replace(first_policy, deterministic=config.run.deterministic)
    saver = None
    with signals.handled(), ExitStack() as stack:
        workers = start_workers(plan, ray, stack)
        learner = make_learner(plan, first_policy)
        if start.learner.training:
            with as_file_error(Path(folder or "", run_folder.LAST)):
                learner.restore(start.learner.training)
        elif plan.has_trained_policy:
            learner.adopt_trained_policy()
            start = start._replace(learner=learner.to_file())  # for the first checkpoint
        replay = None
        if folder and isinstance(learner, ReplayLearner):
            replay = ReplayFiles(folder, learner.replay)
            replay.read()
        warm_up(plan.policy, plan.factory, plan.validation.factory)
        if start.env_snapshots:
            _restore_envs(workers, plan, start)
        claim()

        hooks: list[Hook] = []
        if folder:
            mirror = MetricsMirror(folder, start.progress.steps)
            log = MetricsLog(folder, learner.metric_names, start.progress, mirror)
            saver = CheckpointSaver(folder, start, learner, workers, user_hooks, log.sync, replay)
            saver.begin()
            hooks += [log, saver]  # Each row is written before the checkpoint that follows it.
            stack.push(lambda kind, *_: _tell_to_resume(plan, folder, saver, ray) if kind else None)
        if verbose:
            hooks += [ConsoleReport(plan, workers.size, folder), SlowEnvHint(plan)]
        hooks += [Notices(config.run), *user_hooks, signals]
        loop = TrainingLoop(
            config, learner, workers, workers, hooks, start.progress, best, plan.validation
        )
        loop.run()
    final = decide_actions(plan, loop.policy, loop.progress, folder, saver.saved if saver else None)
    if verbose and final is not loop.policy and not final.deterministic:
        say(SAMPLES)
    return finished_run(plan, final, loop.best, loop.progress.steps, folder)


def decide_actions(
    plan: Plan, policy: Policy, progress: Progress, folder: Path | None, saved: TrainState | None
) -> Policy:
    """The final policy of a run without evaluation, marked as sampling if that is clearly better.

    Call it when the run's own environments are closed, since there may be room for no other. A
    run is left alone if this would play more episodes than it has trained on.
    """
    run = plan.config.run
    if run.eval_every or run.deterministic != "auto" or progress.episodes < 2 * DECIDING_EPISODES:
        return policy
    cap = run.eval_max_steps or 2 * max(progress.lengths)  # The likeliest actions may get stuck.
    run = replace(run, eval_episodes=DECIDING_EPISODES, eval_max_steps=cap)
    with closing(LocalWorker(plan.factory, {}, plan.factory)) as worker:
        worker.restore(state_of(policy), {}, progress.calls)
        evaluator = RunEvaluator(run, worker, progress, NO_VALIDATION)
        scored, _ = evaluator.evaluate(state_of(policy), is_last=True)
    if scored.policy.deterministic == policy.deterministic:
        return policy
    if folder and saved:
        marked = replace(saved.learner.policy_state, deterministic=scored.policy.deterministic)
        learner = saved.learner._replace(policy_state=marked)
        write_checkpoint(folder / run_folder.LAST, saved._replace(learner=learner))
    return scored.policy


def _restore_envs(workers: Workers, plan: Plan, start: TrainState) -> None:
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
    env, hooks = plan.policy.env, saver.saved.hooks or ()
    needs = [] if env and env.is_id else ["env"]
    needs += saver.saved.origin.needs
    has_named_opponents = all(own.is_named for own in plan.opponents.anchors)
    if needs == ["opponents"] and has_named_opponents:
        needs = []
    if isinstance(plan.config.network, Modules):
        needs.append("network")
    sources = [hook.source for hook in hooks if hook.source]
    if hooks and (needs or len(sources) < len(hooks)):
        needs.append("hooks")
    imports = import_arguments(plan.factory.env_id, run.wrappers)
    if plan.opponents.anchors and has_named_opponents:
        imports["opponents"] = plan.opponents.text
    if ray:
        imports["ray"] = ray
    if needs:
        again = [f"{name}={value!r}" for name, value in imports.items() if name not in needs]
        again += [f"{name}=..." for name in needs]
        how = f"surefoot.resume({str(folder)!r}, {', '.join(again)})"
    else:
        if sources:
            imports["hooks"] = ", ".join(sources)
        how = shlex.join(["surefoot", "resume", str(folder), *as_flags(imports)])
    message = f"The run is saved at {saver.saved.progress.steps:,} steps. Go on with: {how}"
    logging.getLogger("surefoot").warning(printable(message))
