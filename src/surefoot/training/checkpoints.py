"""All that a run needs to go on, as part of a policy file, and the hook that saves it."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from surefoot.config.criterion import Score
from surefoot.config.file import config_text
from surefoot.config.plan import Plan
from surefoot.core.arrays import Array
from surefoot.core.errors import FileError
from surefoot.core.files import write_atomically
from surefoot.core.plain_data import from_json, to_json
from surefoot.engines.networks import Network
from surefoot.envs.calls import EnvCall
from surefoot.policy.container import as_file_error
from surefoot.policy.file import PolicyFile, read_policy_file, write_policy_file
from surefoot.policy.policy import Policy, state_of
from surefoot.rollout.replay import EnvSnapshot, EnvSnapshots, EpisodeLog
from surefoot.training.evaluator import BestPolicy
from surefoot.training.hook_states import HookState, TrackedHook
from surefoot.training.hooks import EndEvent, EvaluationEvent, Hook, RoundEvent
from surefoot.training.learner import Learner
from surefoot.training.progress import Progress
from surefoot.training.recent_infos import RecentInfos
from surefoot.training.run_folder import BEST, CONFIG, LAST
from surefoot.workers.local import Workers

SECONDS_BETWEEN_SAVES = 5.0
LEAST_TRAINING_PER_SAVE = 100  # A network that is slow to save is saved less often,
MOST_SECONDS_BETWEEN_SAVES = 300.0  # but one save on a busy disk must not put off the next.


class RunOrigin(NamedTuple):
    """How a run was set up."""

    config: str  # the text of config.toml
    needs: list[str]  # the arguments of `train` that no file can hold
    eval_env: str | None  # if that was an id
    env_title: str | None = None


def origin_of(plan: Plan, eval_env: object, start_from: Path | None) -> RunOrigin:
    """What to store of a new or resumed run, so that the next resume goes on in the same way."""
    by_id, needs = eval_env if isinstance(eval_env, str) else None, []
    env = plan.factory.name
    if env and env.unstored:
        needs.append("env_kwargs")
    if eval_env is not None and (by_id is None or ":" in by_id):
        needs.append("eval_env")
    config = config_text(plan.config, env.as_json() if env else None, start_from)
    return RunOrigin(config, needs, by_id, plan.env_title)


class TrainState(NamedTuple):
    """A run between two updates."""

    learner: PolicyFile
    progress: Progress
    env_snapshots: EnvSnapshots
    origin: RunOrigin
    hooks: Sequence[HookState] | None = ()  # None in a checkpoint from before they were stored


def write_checkpoint(path: Path, state: TrainState) -> None:
    """Write a checkpoint that can be resumed. docs/files.md describes its keys."""
    progress, origin, env_snapshots = state.progress, state.origin, dict(state.env_snapshots)
    logs = [snapshot.episode for snapshot in env_snapshots.values()]
    actions = [np.zeros((0, state.learner.policy_state.architecture.action_size))]
    actions += [log.actions for log in logs if log and log.actions is not None]
    snapshots = {i: _stored_snapshot(snapshot) for i, snapshot in env_snapshots.items()}
    header = {
        "steps": progress.steps,
        "updates": progress.updates,
        "episodes": progress.episodes,
        "lengths": progress.lengths,
        "evaluated_at": progress.evaluated_at,
        "best_mean": progress.best.mean_return if progress.best else None,
        "origin": origin._asdict(),
        "slots": json.loads(json.dumps(snapshots, default=lambda array: array.tolist())),
        "recent_returns": progress.returns,
        "made_trial": progress.made_trial,
    }
    tensors = {"actions": np.concatenate(actions)}
    if checks := [log.checks for log in logs if log and log.checks is not None]:
        tensors["step_checks"] = np.concatenate(checks)
    if states := b"".join(snapshot.state or b"" for snapshot in env_snapshots.values()):
        tensors["env_states"] = np.frombuffer(states, np.uint8)
    if progress.infos:
        tensors["infos.finished"] = progress.infos.finished
        tensors["infos.unfinished"] = progress.infos.unfinished
        header["infos_seen"] = progress.infos.seen.tolist()
    if progress.calls:  # A header has a size limit, and a tensor has none.
        tensors["calls"] = _json_tensor(_stored_calls(progress.calls))
    if state.hooks is not None:
        tensors["hooks"] = _json_tensor([_stored_hook(hook) for hook in state.hooks])
    write_policy_file(path, state.learner.adding(header, tensors))


def read_checkpoint(folder: Path, network: Network | None) -> TrainState:
    """A run folder's checkpoint. `network` has any modules that it needs."""
    learner = read_policy_file(folder / LAST, network)
    if learner.training is None or "origin" not in learner.training.header:
        raise FileError(
            f"{folder / LAST} holds a policy but no run. Start a new run from it with --start-from."
        )
    header, tensors = learner.training
    with as_file_error(folder / LAST):
        infos, best_mean = None, header["best_mean"]
        if "infos_seen" in header:
            summaries = tensors["infos.finished"], tensors["infos.unfinished"]
            infos = RecentInfos(*summaries, np.array(header["infos_seen"], bool))
        calls = json.loads(tensors["calls"].tobytes()) if "calls" in tensors else []
        progress = Progress(
            steps=header["steps"],
            updates=header["updates"],
            episodes=header["episodes"],
            returns=header["recent_returns"],
            lengths=header["lengths"],
            evaluated_at=header["evaluated_at"],
            best=None if best_mean is None else Score(None, best_mean),  # `read_best` has it whole
            infos=infos,
            calls=tuple(EnvCall(*call) for call in calls),
            made_trial=header.get("made_trial", False),
        )
        snapshots, origin = _read_snapshots(header["slots"], tensors), header["origin"]
        origin = RunOrigin(
            origin["config"], origin["needs"], origin["eval_env"], origin.get("env_title")
        )
        hooks = None
        if "hooks" in tensors:
            hooks = [_read_hook(stored) for stored in json.loads(tensors["hooks"].tobytes())]
        return TrainState(learner, progress, snapshots, origin, hooks)


def _json_tensor(value: Any) -> Array:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _stored_calls(calls: Sequence[EnvCall]) -> list[list[Any]]:
    return [[call.name, call.arguments, call.evaluation, call.may_fail] for call in calls]


def _stored_hook(hook: HookState) -> dict[str, Any]:
    return {
        "name": hook.name,
        "source": hook.source,
        "attributes": to_json(hook.attributes),
        "unsaved": hook.unsaved,
        "made_calls": hook.made_calls,
        "start_calls": _stored_calls(hook.start_calls),
    }


def _read_hook(stored: dict[str, Any]) -> HookState:
    return HookState(
        name=stored["name"],
        source=stored["source"],
        attributes=dict(from_json(stored["attributes"])),
        unsaved=stored["unsaved"],
        made_calls=stored["made_calls"],
        start_calls=[EnvCall(*call) for call in stored["start_calls"]],
    )


def _stored_snapshot(snapshot: EnvSnapshot) -> dict[str, Any]:
    episode, log = None, snapshot.episode
    if log and log.actions is not None:
        episode = {
            "seed": log.seed,
            "generator": log.generator,
            "actions": len(log.actions),  # They are in a tensor.
            "digest": log.digest,
        }
        if log.call_steps:
            episode["call_steps"] = log.call_steps
        if log.checks is not None:
            episode["step_checks"] = len(log.checks)
    stored = {
        "rng": snapshot.rng,
        "steps": snapshot.steps,
        "under_way": snapshot.in_episode,
        "episode": episode,
        "episode_return": snapshot.episode_return,
    }
    if snapshot.state is not None:
        stored["state"] = len(snapshot.state)  # Its bytes are in a tensor.
    return stored


def _read_snapshots(stored: dict[str, Any], tensors: Mapping[str, Array]) -> EnvSnapshots:
    snapshots, actions = {}, tensors["actions"]
    states = tensors.get("env_states", np.zeros(0, np.uint8))
    checks = tensors.get("step_checks", np.zeros((0, 2), np.uint32))
    for index, entry in stored.items():
        log = state = None
        if "state" in entry:
            state, states = states[: entry["state"]].tobytes(), states[entry["state"] :]
        if episode := entry["episode"]:
            own, actions = np.split(actions, [episode["actions"]])
            digest, call_steps = tuple(episode["digest"]), tuple(episode.get("call_steps", ()))
            log = EpisodeLog(episode["seed"], episode["generator"], own, digest, call_steps)
            if "step_checks" in episode:
                own_checks, checks = np.split(checks, [episode["step_checks"]])
                log = log._replace(checks=own_checks)
        snapshots[int(index)] = EnvSnapshot(
            entry["rng"], entry["steps"], entry["under_way"], log, entry["episode_return"], state
        )
    return snapshots


def read_best(folder: Path, network: Network | None) -> BestPolicy | None:
    """The kept policy and its score, unless there is no such file or it is damaged.

    It may be from just after the latest checkpoint.
    """
    try:
        state, training = read_policy_file(folder / BEST, network)
        with as_file_error(folder / BEST):
            stored: Any = training
            header = stored.header
            is_overstated = bool(header.get("eval_overstated"))
            score = Score(header.get("eval_value"), float(header["eval_mean"]), is_overstated)
            return BestPolicy(Policy(state), score, int(header["steps"]))
    except FileError:
        return None


def _write_best(folder: Path, best: BestPolicy) -> None:
    header: dict[str, Any] = {"steps": best.steps, "eval_mean": best.score.mean_return}
    if best.score.value is not None:
        header["eval_value"] = best.score.value
    if best.score.is_overstated:
        header["eval_overstated"] = True
    write_policy_file(folder / BEST, PolicyFile(state_of(best.policy)).adding(header, {}))


class CheckpointSaver(Hook):
    """Keeps the best policy and a recent checkpoint. `before_saving` secures the metrics."""

    def __init__(
        self,
        folder: Path,
        start: TrainState,
        learner: Learner,
        workers: Workers,
        user_hooks: Sequence[TrackedHook],
        before_saving: Callable[[], None],
    ) -> None:
        self._folder, self._learner, self._workers = folder, learner, workers
        self._latest, self._before_saving, self._due_at = start, before_saving, 0.0
        self._user_hooks = user_hooks
        self.saved: TrainState | None = None

    def begin(self) -> None:
        """Write the checkpoint before all else, so the folder opens as soon as it has a file."""
        self._save()
        write_atomically(self._folder / CONFIG, self._latest.origin.config.encode())

    def on_evaluation(self, event: EvaluationEvent) -> None:
        self._due_at = 0.0
        if event._new_best:
            _write_best(self._folder, event._new_best)

    def _on_round(self, event: RoundEvent) -> None:
        self._latest = TrainState(
            learner=self._learner.to_file(),
            progress=event.progress,
            env_snapshots=self._workers.snapshots(),
            origin=self._latest.origin,
            hooks=[hook.state() for hook in self._user_hooks],
        )
        if perf_counter() >= self._due_at:
            self._save()

    def on_end(self, event: EndEvent) -> None:
        if self.saved is not self._latest:
            self._save()

    def _save(self) -> None:
        began = perf_counter()
        if self.saved:
            self._before_saving()
        write_checkpoint(self._folder / LAST, self._latest)
        self.saved, ended = self._latest, perf_counter()
        gap = max(SECONDS_BETWEEN_SAVES, LEAST_TRAINING_PER_SAVE * (ended - began))
        self._due_at = ended + min(gap, MOST_SECONDS_BETWEEN_SAVES)
