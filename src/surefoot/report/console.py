"""The hook that shows a run: a progress bar on a terminal, plain lines anywhere else."""

import math
import shutil
import sys
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.config.criterion import excesses
from surefoot.config.plan import Plan
from surefoot.maths.horizon import Horizon
from surefoot.policy.policy import Policy, state_of
from surefoot.report.evaluation_text import outcome_lines
from surefoot.report.output import TolerantStream, say
from surefoot.report.text import (
    by_name,
    duration,
    in_columns,
    info_table,
    mean_and_std,
    number,
    percentage,
    printable,
    task_figures,
)
from surefoot.rollout.evaluation import Evaluation
from surefoot.rollout.matches import won_and_lost
from surefoot.spaces.teams import Team
from surefoot.training import hooks
from surefoot.training.evaluator import BestPolicy

if TYPE_CHECKING:
    from rich.progress import Progress

SPEED_WINDOW_SECONDS = 20.0
SECONDS_BETWEEN_LINES = 10.0
MOST_NAMES_IN_A_LINE = 2  # of numbers from the infos. More get lines of their own.
_NETWORK_NAMES = {"modules": "Your modules", "entities": "Entities"}
SAMPLES = "The policy samples its actions, since that returns clearly more than its likeliest ones"
_CRITIC_SEES = {
    "state": "the environment's state",
    "observations": "all agents' observations",
    "own": "only its agent's observation",
}


class ConsoleReport(hooks.Hook):
    """Tells which run this is, how it is going and where it was saved."""

    def __init__(self, plan: Plan, workers: int, folder: Path | None) -> None:
        self._engine = f"the {plan.backend.engine} engine"
        if plan.backend.engine == "torch":
            self._engine += f" ({plan.backend.device})"
        self._env, self._env_form = plan.factory.label, plan.env_form
        self._time_limit, self._has_tasks_gamma = plan.time_limit, plan.has_tasks_gamma
        self._gamma_shown = self._gamma_so_far = plan.config.algorithm.gamma
        self._workers, self._folder, self._team = workers, folder, plan.policy.team
        self._has_opponents = plan.config.run.has_opponents
        self._bar: Progress | None = None
        self._marks: deque[tuple[float, int]] = deque()  # (elapsed, steps), for the speed
        self._first_mark: tuple[float, int] | None = None  # The time before it includes compiling.
        self._recent = "rating -" if self._has_opponents else "return -"
        self._is_best_by_return = plan.config.run.best_by == "return" and not self._has_opponents
        self._deciding_figure = plan.config.run.criterion.name.removeprefix("info/")
        self._means_elapsed = -math.inf  # when those lines were last shown
        self._best: BestPolicy | None = None
        self._baseline_mean: float | None = None
        self._chooses_actions = plan.config.run.deterministic == "auto"
        self._line_elapsed, self._line_tenth = 0.0, 0
        self._episodes = self._unstable_episodes = 0

    def on_start(self, event: hooks.StartEvent) -> None:
        settings, n_envs = event.settings, event.settings["n_envs"]
        rollout = f"{settings['n_steps']:,} steps"
        if settings["n_episodes"]:
            rollout = _count(settings["n_episodes"], "episode")
        self._say(
            f"Training {self._env} with {settings['algo'].upper()}, preset {settings['preset']}, "
            f"seed {settings['seed']}, for {event.total_steps:,} steps"
        )
        if event.steps:
            self._say(f"Resuming at {event.steps:,} steps")
        self._line_tenth = 10 * event.steps // event.total_steps
        evaluation = "no evaluation"
        if settings["eval_every"]:
            evaluation = f"evaluation every {settings['eval_every']:,} steps"
        envs, workers = _count(n_envs, "environment"), _count(self._workers, "worker")
        self._say(f"{envs} × {rollout} per update, {workers}, {evaluation}")
        network = _NETWORK_NAMES.get(settings["network"], settings["network"].upper())
        masks = ", with action masks" if state_of(event.policy).actions.masked else ""
        if settings["cell"]:
            cell = f"{settings['cell'].upper()} of {settings['hidden_size']}"
            network = cell if settings["network"] == "mlp" else f"{network} and {cell}"
        symmetric = "Symmetric " if settings["symmetry"] else ""
        self._say(f"{symmetric}{network} on {self._engine}{masks}")
        self._say(f"The environment runs {self._env_form}")
        if self._team:
            for line in _describe_team(self._team, settings["opponents"], event.policy):
                self._say(line)
        if limits := [f"{name} ≤ {limit:g}" for name, limit in settings["limits"].items()]:
            self._say(f"Limits on the mean episode sums: {', '.join(limits)}")
        if self._has_tasks_gamma:
            self._say(f"Gamma is {settings['gamma']:g}, the preset's exception for this task")
        elif settings["gamma"] == "auto" and (limit := self._time_limit):
            self._gamma_shown = self._gamma_so_far = gamma = Horizon(time_limit=limit).gamma
            self._say(f"Gamma is {gamma:g}, from the time limit of {limit:,} steps")
        elif settings["gamma"] == "auto":
            self._say("Gamma follows the episodes, since no time limit is declared")
        if self._folder:
            self._say(f"Run folder: {self._folder}")
        self._bar = start_bar(event.total_steps)

    def on_rollout(self, event: hooks.RolloutEvent) -> None:
        if self._has_opponents:  # The returns are against players that change.
            return
        self._recent = f"return {number(event.mean_return)}"
        if event.success_rate is not None:
            self._recent += f" | success {percentage(event.success_rate)}"
        self._unstable_episodes += len(event.rollout.unstable_rows())
        if self._unstable_episodes:
            self._recent += f" | {self._unstable_episodes:,} unstable"

    def on_update(self, event: hooks.UpdateEvent) -> None:
        self._gamma_so_far = event.metrics["gamma"]
        self._marks.append((event.elapsed, event.steps))
        self._first_mark = self._first_mark or self._marks[0]
        while len(self._marks) > 2 and event.elapsed - self._marks[0][0] > SPEED_WINDOW_SECONDS:
            self._marks.popleft()
        tenth = 10 * event.steps // event.total_steps
        if self._bar:
            task = self._bar.task_ids[0]
            self._bar.update(task, completed=event.steps, description=self._status(event))
        elif tenth > self._line_tenth or event.elapsed - self._line_elapsed > SECONDS_BETWEEN_LINES:
            self._line_elapsed, self._line_tenth = event.elapsed, tenth
            self._say(f"{event.steps / event.total_steps:4.0%} {self._status(event)}")

    def on_evaluation(self, event: hooks.EvaluationEvent) -> None:
        self._best = event._new_best or self._best
        if event.evaluation.rating is not None:
            self._recent = f"rating {event.evaluation.rating:,.0f}"
        if self._baseline_mean is None and event.baseline_mean is not None:
            self._say(f"Baseline in the evaluation's episodes: {number(event.baseline_mean)}")
        if event.is_best or self._baseline_mean is None:
            self._baseline_mean = event.baseline_mean
        label = f"Evaluation at {event.steps:>{len(f'{event.total_steps:,}')},} steps"
        best = f", best {number(event.best_mean)}" if self._is_best_by_return else ""
        if event.is_best:
            best += " (new)" if best else " (new best)"
        self._say(f"{label}: {self._figures(event.evaluation, event.policy)}{best}")
        means = {name: own["mean"] for name, own in by_name(event.evaluation.info).items()}
        is_due = event.elapsed - self._means_elapsed > SECONDS_BETWEEN_LINES
        if len(means) > MOST_NAMES_IN_A_LINE and is_due and event.steps < event.total_steps:
            self._means_elapsed = event.elapsed
            self._say("  Means per step:")
            for line in in_columns(means, shutil.get_terminal_size().columns - 2):
                self._say(f"  {line}")

    def _on_round(self, event: hooks.RoundEvent) -> None:
        self._episodes = event.progress.episodes
        self._unstable_episodes = event.progress.unstable_episodes  # A resume has earlier ones.

    def on_end(self, event: hooks.EndEvent) -> None:
        if self._bar:
            self._bar.stop()
        finished = event.error is None and event.steps >= event.total_steps
        speed = _speed_since(self._first_mark, event)
        self._say(
            f"{'Finished' if finished else 'Stopped after'} {event.steps:,} steps in "
            f"{duration(event.elapsed)}{f' ({speed:,.0f} steps/s)' if speed else ''}"
        )
        if self._unstable_episodes:
            episodes = _count(max(self._episodes, self._unstable_episodes), "episode")
            self._say(
                f"The simulation became unstable in {self._unstable_episodes:,} of {episodes}"
            )
        if self._gamma_so_far != self._gamma_shown:
            self._say(f"Gamma ended at {self._gamma_so_far:g}, from the episodes and rewards")
        if self._best and self._best.evaluation:
            score = self._figures(self._best.evaluation, self._best.policy)
            self._say(f"Best evaluation: {score} at {self._best.steps:,} steps")
            if self._best.score.limits and not excesses(self._best.score.limits):
                self._say("It is within its limits")
            if self._baseline_mean is not None:
                self._say(
                    f"The baseline returns {number(self._baseline_mean)} there. To compare them "
                    "fairly, use eval with --baseline on other episodes"
                )
            if self._chooses_actions and not self._best.policy.deterministic:
                self._say(SAMPLES)
            for line in outcome_lines(self._best.evaluation) if self._has_opponents else ():
                self._say(f"  {line}")
            if self._best.evaluation.info:
                for line in info_table(self._best.evaluation.info):
                    self._say(f"  {line}")

    def _figures(self, evaluation: Evaluation, policy: Policy) -> str:
        """Of the infos it has means per step, since a sum also grows with an episode's length."""
        names = [name for name in by_name(evaluation.info) if name not in evaluation.limits]
        shown = [f"{name}_mean" for name in names] if len(names) <= MOST_NAMES_IN_A_LINE else []
        if self._deciding_figure in evaluation.info and self._deciding_figure not in shown:
            shown.append(self._deciding_figure)
        rating = evaluation.rating
        returns = mean_and_std(evaluation) if rating is None else f"rating {rating:,.0f}"
        returns += "" if policy.deterministic else " sampled"
        others = [*_team_figures(evaluation), *_costs_of(evaluation)]
        return ", ".join(filter(None, [returns, *others, task_figures(evaluation, shown)]))

    def _status(self, event: hooks.Event) -> str:
        speed = _speed_since(self._marks[0], event)
        if not speed:
            return f"{event.steps:,} steps | {self._recent}"
        left = duration(max(event.total_steps - event.steps, 0) / speed)
        return f"{event.steps:,} steps | {speed:,.0f} steps/s | {self._recent} | {left} left"

    def _say(self, line: str) -> None:
        if self._bar:
            self._bar.console.out(printable(line), highlight=False)
        else:
            say(line)


def start_bar(total: int, *, keep: bool = False) -> "Progress | None":
    """A running progress bar, if the output is a terminal. With `keep`, it stays at the end."""
    # Imported here, because a quiet run draws nothing.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    stream: Any = TolerantStream(sys.stdout)
    console = Console(file=stream)
    if not console.is_interactive:
        return None
    columns = BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=not keep, refresh_per_second=4, expand=True)
    bar.add_task("starting", total=total)
    bar.start()
    return bar


def _speed_since(mark: tuple[float, int] | None, event: hooks.Event) -> float:
    """Steps per second since an earlier (elapsed, steps), or 0 if no step lies between."""
    if mark is None or event.steps == mark[1]:
        return 0.0
    return (event.steps - mark[1]) / (event.elapsed - mark[0])


def _describe_team(team: Team, opponents: str, policy: Policy) -> list[str]:
    networks = ", ".join(f"{group.name} ({len(group.agents)})" for group in team.groups)
    step = "one agent's move" if team.in_turns else "one move of all of them"
    lines = [f"{_count(len(team.names), 'agent')}, and a step is {step}"]
    lines.append(f"Networks: {networks}. A critic sees {_CRITIC_SEES[team.critic_sees]}")
    if team.are_rivals:
        how = "takes its likeliest moves" if policy.deterministic else "samples its moves"
        lines.append(f"They are rivals, and the policy {how}. Opponents: {opponents}")
    else:
        lines.append("They are a team. A return is the mean of the agents'")
    return lines


def _team_figures(evaluation: Evaluation) -> list[str]:
    """Each of several groups' returns, or the shares won and lost against each anchor."""
    groups = evaluation.groups if len(evaluation.groups) > 1 else {}
    texts = [f"{name} {number(mean)}" for name, mean in groups.items()]
    for opponent, by_side in evaluation.outcomes.items():
        win, loss = won_and_lost(by_side)
        texts.append(f"{win:.0%} won and {loss:.0%} lost against {opponent}")
    return texts


def _costs_of(evaluation: Evaluation) -> list[str]:
    """Such as "unmet 2.9 (may be over)", for each limit."""
    texts, over = [], excesses(evaluation.limits)
    for name, check in evaluation.limits.items():
        verdict = " (over)" if check.is_over else " (may be over)" if name in over else ""
        texts.append(f"{name} {number(check.mean)}{verdict}")
    return texts


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
