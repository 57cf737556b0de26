"""All that a run needs to go on, as part of a policy file, and the hook that saves it."""

import json
import warnings
from collections.abc import Callable, Mapping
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
from surefoot.engines.networks import Network
from surefoot.envs.calls import EnvCall
from surefoot.policy.container import as_file_error
from surefoot.policy.file import PolicyFile, read_policy_file, write_policy_file
from surefoot.policy.policy import state_of
from surefoot.policy.state import PolicyState
from surefoot.rollout.replay import EnvSnapshot, EnvSnapshots, EpisodeLog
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


def origin_of(plan: Plan, eval_env: object, start_from: Path | None) -> RunOrigin:
    """What to store of a new or resumed run, so that the next resume goes on in the same way."""
    by_id, needs = eval_env if isinstance(eval_env, str) else None, []
    if plan.config.run.env_kwargs and not plan.factory.name:
        needs.append("env_kwargs")
    if eval_env is not None and (by_id is None or ":" in by_id):
        needs.append("eval_env")
    return RunOrigin(config_text(plan.config, plan.factory.name, start_from), needs, by_id)


class TrainState(NamedTuple):
    """A run between two updates."""

    learner: PolicyFile
    progress: Progress
    env_snapshots: EnvSnapshots
    origin: RunOrigin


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
        "origin": {"config": origin.config, "needs": origin.needs, "eval_env": origin.eval_env},
        "slots": json.loads(json.dumps(snapshots, default=lambda array: array.tolist())),
        "recent_returns": progress.returns,
    }
    tensors = {"actions": np.concatenate(actions)}
    if states := b"".join(snapshot.state or b"" for snapshot in env_snapshots.values()):
        tensors["env_states"] = np.frombuffer(states, np.uint8)
    if progress.infos:
        tensors["infos.finished"] = progress.infos.finished
        tensors["infos.unfinished"] = progress.infos.unfinished
        header["infos_seen"] = progress.infos.seen.tolist()
    if progress.calls:  # A header has a size limit, and a tensor has none.
        calls = [[call.name, call.arguments, call.evaluation] for call in progress.calls]
        tensors["calls"] = np.frombuffer(json.dumps(calls).encode(), np.uint8)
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
        )
        snapshots, origin = _read_snapshots(header["slots"], tensors), header["origin"]
        origin = RunOrigin(origin["config"], origin["needs"], origin["eval_env"])
        return TrainState(learner, progress, snapshots, origin)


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
    for index, entry in stored.items():
        log = state = None
        if "state" in entry:
            state, states = states[: entry["state"]].tobytes(), states[entry["state"] :]
        if episode := entry["episode"]:
            own, actions = np.split(actions, [episode["actions"]])
            digest, call_steps = tuple(episode["digest"]), tuple(episode.get("call_steps", ()))
            log = EpisodeLog(episode["seed"], episode["generator"], own, digest, call_steps)
        snapshots[int(index)] = EnvSnapshot(
            entry["rng"], entry["steps"], entry["under_way"], log, entry["episode_return"], state
        )
    return snapshots


def read_best(folder: Path, network: Network | None) -> tuple[PolicyState, Score] | None:
    """The kept policy and its score. It may be from just after the latest checkpoint."""
    if not (folder / BEST).exists():
        return None
    try:
        state, training = read_policy_file(folder / BEST, network)
        with as_file_error(folder / BEST):
            scores: Any = training
            return state, Score(scores.header.get("eval_value"), float(scores.header["eval_mean"]))
    except FileError:
        warnings.warn(f"{folder / BEST} is damaged. The next evaluation replaces it.", stacklevel=3)
        return None


class CheckpointSaver(Hook):
    """Keeps the best policy and a recent checkpoint. `before_saving` secures the metrics."""

    def __init__(
        self,
        folder: Path,
        start: TrainState,
        learner: Learner,
        workers: Workers,
        before_saving: Callable[[], None],
    ) -> None:
        self._folder, self._learner, self._workers = folder, learner, workers
        self._latest, self._before_saving, self._due_at = start, before_saving, 0.0
        self.saved: TrainState | None = None

    def begin(self) -> None:
        """Write the checkpoint before all else, so the folder opens as soon as it has a file."""
        self._save()
        write_atomically(self._folder / CONFIG, self._latest.origin.config.encode())

    def on_evaluation(self, event: EvaluationEvent) -> None:
        self._due_at = 0.0
        if event.is_best:
            score = {"steps": event.steps, "eval_mean": event.best_mean}
            if event._best_value is not None:
                score["eval_value"] = event._best_value
            best = PolicyFile(state_of(event.policy)).adding(score, {})
            write_policy_file(self._folder / BEST, best)

    def _on_round(self, event: RoundEvent) -> None:
        self._latest = TrainState(
            learner=self._learner.to_file(),
            progress=event.progress,
            env_snapshots=self._workers.snapshots(),
            origin=self._latest.origin,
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
