"""A checkpoint is a policy file with a piece from each part of a run. A hook here saves it.

Each part writes and reads its own keys, which docs/files.md lists. This file joins the pieces, and
adds one of its own: how the run was set up.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from surefoot.config.file import as_json_text, config_text, parse_toml
from surefoot.config.plan import Plan
from surefoot.core.errors import FileError
from surefoot.core.files import write_atomically
from surefoot.core.plain_data import to_json
from surefoot.engines.networks import Network
from surefoot.policy.container import StoredData, as_file_error, join_pieces
from surefoot.policy.file import PolicyFile, read_policy_file, write_policy_file
from surefoot.rollout.replay import EnvSnapshots, read_snapshots, stored_snapshots
from surefoot.training.evaluator import BestPolicy
from surefoot.training.hook_states import HookState, TrackedHook, read_hook_states, stored_hooks
from surefoot.training.hooks import EndEvent, EvaluationEvent, Hook, RoundEvent
from surefoot.training.learner import Learner
from surefoot.training.progress import Progress, read_progress
from surefoot.training.replay_files import ReplayFiles
from surefoot.training.run_folder import BEST, CONFIG, LAST
from surefoot.training.team_learner import TeamLearner
from surefoot.workers.pool import Workers

SECONDS_BETWEEN_SAVES = 5.0
LEAST_TRAINING_PER_SAVE = 100  # A network that is slow to save is saved less often,
MOST_SECONDS_BETWEEN_SAVES = 300.0  # but one save on a busy disk must not put off the next.


class RunOrigin(NamedTuple):
    """How a run was set up, so that a resume goes on in the same way."""

    config: str  # the text of config.toml
    needs: list[str]  # the arguments of `train` that no file can hold
    eval_env: str | None  # if that was an id
    env_title: str | None  # None in an older checkpoint
    eval_scenarios: str = ""  # as typed JSON, so that a resume does not depend on their file

    def stored(self) -> StoredData:
        """Its piece of a checkpoint."""
        header = self._asdict()
        text = header.pop("eval_scenarios")
        tensors = {"eval_scenarios": np.frombuffer(text.encode(), np.uint8)} if text else {}
        return StoredData({"origin": header}, tensors)


def read_origin(training: StoredData) -> RunOrigin | None:
    """The inverse of `RunOrigin.stored`, or None for a policy file that is not a checkpoint."""
    if "origin" not in training.header:
        return None
    origin = training.header["origin"]
    scenarios = bytes(training.tensors.get("eval_scenarios", b"")).decode()
    title = origin.get("env_title")
    return RunOrigin(origin["config"], origin["needs"], origin["eval_env"], title, scenarios)


def origin_of(plan: Plan, eval_env: object, files: Mapping[str, Path]) -> RunOrigin:
    """That of a new or resumed run. `files` are for `config_text`."""
    eval_id = eval_env if isinstance(eval_env, str) else None
    env, needs = plan.factory.name, []
    if env and env.unstored:
        needs.append("env_kwargs")
    if eval_env is not None and (eval_id is None or ":" in eval_id):
        needs.append("eval_env")
    if as_json_text(plan.config.run.eval_env_kwargs) is None:
        needs.append("eval_env_kwargs")
    if plan.opponents.anchors:
        needs.append("opponents")
    config = config_text(plan.config, env.as_json() if env else None, files)
    rows = plan.validation.rows
    return RunOrigin(config, needs, eval_id, plan.env_title, to_json(list(rows)) if rows else "")


class TrainState(NamedTuple):
    """A run between two updates."""

    learner: PolicyFile
    progress: Progress
    env_snapshots: EnvSnapshots
    origin: RunOrigin
    hooks: Sequence[HookState] | None = ()  # None in a checkpoint from before they were stored


def write_checkpoint(path: Path, state: TrainState) -> None:
    """Write a checkpoint that can be resumed."""
    pieces = join_pieces(
        state.progress.stored(),
        state.origin.stored(),
        stored_snapshots(state.env_snapshots),
        stored_hooks(state.hooks),
    )
    write_policy_file(path, state.learner.adding(*pieces))


def read_checkpoint(folder: Path, network: Network | None) -> TrainState:
    """A run folder's checkpoint. `network` has any modules that it needs."""
    file = read_policy_file(folder / LAST, network)
    with as_file_error(folder / LAST):
        pieces = file.training
        if pieces is None or (origin := read_origin(pieces)) is None:
            raise FileError(
                f"{folder / LAST} holds a policy but no run. Start a new run from it with "
                "--start-from."
            )
        info_keys = parse_toml(origin.config, folder / LAST).get("info_keys", [])
        progress = read_progress(pieces, info_keys)
        return TrainState(file, progress, read_snapshots(pieces), origin, read_hook_states(pieces))


def read_best(folder: Path, network: Network | None) -> BestPolicy | None:
    """The kept policy and its score, unless there is no such file or it is damaged.

    It may be from just after the latest checkpoint.
    """
    try:
        file = read_policy_file(folder / BEST, network)
        with as_file_error(folder / BEST):
            return BestPolicy.from_file(file)
    except FileError:
        return None


class CheckpointSaver(Hook):
    """Keeps the best policy and a recent checkpoint. `before_saving` secures the metrics."""

    def __init__(
        self,
        folder: Path,
        start: TrainState,
        learner: Learner | TeamLearner,
        workers: Workers,
        user_hooks: Sequence[TrackedHook],
        before_saving: Callable[[], None],
        replay: ReplayFiles | None = None,
    ) -> None:
        self._folder, self._learner, self._workers = folder, learner, workers
        self._latest, self._before_saving, self._due_at = start, before_saving, 0.0
        self._user_hooks, self._replay = user_hooks, replay
        self.saved: TrainState | None = None

    def begin(self) -> None:
        """Write the checkpoint before all else, so the folder opens as soon as it has a file."""
        self._save()
        write_atomically(self._folder / CONFIG, self._latest.origin.config.encode())

    def on_evaluation(self, event: EvaluationEvent) -> None:
        self._due_at = 0.0
        if event._new_best:
            write_policy_file(self._folder / BEST, event._new_best.to_file())

    def _on_round(self, event: RoundEvent) -> None:
        latest = TrainState(
            learner=self._learner.to_file(),
            progress=event.progress,
            env_snapshots=self._workers.snapshots(),
            origin=self._latest.origin,
            hooks=[hook.state() for hook in self._user_hooks],
        )
        if self._replay:
            self._replay.note()
        self._latest = latest
        if perf_counter() >= self._due_at:
            self._save()

    def on_end(self, event: EndEvent) -> None:
        if self.saved is not self._latest:
            self._save()

    def _save(self) -> None:
        if self._replay:  # Each row is written once, so saving less often would spare none of this.
            self._replay.write()
        began = perf_counter()
        if self.saved:
            self._before_saving()
        write_checkpoint(self._folder / LAST, self._latest)
        self.saved, ended = self._latest, perf_counter()
        gap = max(SECONDS_BETWEEN_SAVES, LEAST_TRAINING_PER_SAVE * (ended - began))
        self._due_at = ended + min(gap, MOST_SECONDS_BETWEEN_SAVES)
        if self._replay:
            self._replay.delete_unneeded()
