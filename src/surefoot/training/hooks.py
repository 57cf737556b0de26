"""Hooks, and the events that the training loop sends them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from surefoot.core.validators import SWITCH
from surefoot.envs.calls import EnvCall, make_call
from surefoot.policy.policy import Policy
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.evaluation import Evaluation
from surefoot.training.evaluator import BestPolicy
from surefoot.training.progress import Progress


class RunControls(NamedTuple):
    """What an event's methods of the same names ask of the training loop."""

    stop: Callable[[], None]
    record: Callable[[str, float], None]
    call: Callable[[EnvCall], list[Any]]


@dataclass(frozen=True)
class Event:
    """What every event tells."""

    steps: int  # taken so far
    total_steps: int  # the budget
    elapsed: float  # seconds since training began or was resumed
    policy: Policy  # as it is now; safe to keep
    _run: RunControls = field(repr=False)

    def stop(self) -> None:
        """End the run with no further rollout or update. It is evaluated and saved as usual."""
        self._run.stop()

    def record(self, name: str, value: float) -> None:
        """Put a number of your own into the next row of metrics.csv, and into TensorBoard."""
        self._run.record(name, value)

    def call(
        self, method: str, /, *args: Any, evaluation: bool = False, **kwargs: Any
    ) -> list[Any]:
        """Call a method of every training environment, wherever it runs, and return the results.

        With `evaluation`, the evaluation environments get the call too. A resumed run and a
        replaced worker repeat every call.
        """
        return self._run.call(
            make_call(method, args, kwargs, SWITCH.read("evaluation", evaluation))
        )


@dataclass(frozen=True)
class StartEvent(Event):
    """Before the first step, also of a resumed run."""

    settings: Mapping[str, Any]  # resolved, by the names of config.toml


@dataclass(frozen=True)
class RolloutEvent(Event):
    """After `policy` collected a rollout, and before the update on it."""

    rollout: RolloutBuffer
    mean_return: float  # of the last 100 training episodes; NaN until one has ended
    seconds: float
    success_rate: float | None  # of the same episodes; None until one has reported it
    info: Mapping[str, float]  # their KEY_mean, _sum, _max and _last, for `info_keys`, or NaN


@dataclass(frozen=True)
class UpdateEvent(Event):
    """After an update."""

    metrics: Mapping[str, float]  # by the names of metrics.csv
    seconds: float


@dataclass(frozen=True)
class EvaluationEvent(Event):
    """After `policy` was evaluated."""

    evaluation: Evaluation
    best_mean: float  # the mean return of the best policy so far, this one included
    is_best: bool
    seconds: float
    baseline_mean: float | None  # the mean return of the run's baseline, in the same episodes
    _new_best: BestPolicy | None = field(repr=False)  # if the best policy or its score has changed


@dataclass(frozen=True)
class RoundEvent(Event):
    """After an update and any evaluation of it: a point that a run can resume from. Not public."""

    progress: Progress


@dataclass(frozen=True)
class EndEvent(Event):
    """At the end, however the run ended."""

    error: BaseException | None  # what ended it, if not the budget or a hook's `stop`


class Hook:
    """Subclass this and override any of its methods."""

    def on_start(self, event: StartEvent) -> None:
        """Called once, before the first step."""

    def on_rollout(self, event: RolloutEvent) -> None:
        """Called after each rollout."""

    def on_update(self, event: UpdateEvent) -> None:
        """Called after each update."""

    def on_evaluation(self, event: EvaluationEvent) -> None:
        """Called after each evaluation."""

    def _on_record(self, name: str, value: float) -> None:
        """Called for each number that a hook records."""

    def _on_round(self, event: RoundEvent) -> None:
        """Called when the run's record can take its next entry."""

    def on_end(self, event: EndEvent) -> None:
        """Called once, also after an error or Ctrl-C."""
