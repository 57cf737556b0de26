"""What several agents learn with the default settings: a team, and three games by self-play.

A run's final policy is scored. Each result is added to runs.csv, and runs that are already there
are skipped. A run has one worker.
"""

import argparse
import csv
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from agents.games import EQUILIBRIUM, RockPaperScissors, count_lost_lines
from machine import header, row
from mpe2 import simple_spread_v4
from pettingzoo.classic.tictactoe.tictactoe import env as tic_tac_toe

import surefoot as sf

RUNS = Path(__file__).with_name("runs.csv")
EXAMPLE = Path(__file__).resolve().parents[2] / "examples/connect_four.py"
SPREAD, CONNECT_FOUR = simple_spread_v4.parallel_env, f"{EXAMPLE}:ConnectFour"


def score_spread(policy: sf.Policy) -> str:
    return f"return {sf.evaluate(policy, SPREAD, episodes=500, seed=1000).mean:.1f}"


def score_tic_tac_toe(policy: sf.Policy) -> str:
    lost, lines = zip(
        *(count_lost_lines(policy, moves_first=x) for x in (True, False)), strict=True
    )
    return f"loses {lost[0]} of {lines[0]} lines as first, and {lost[1]} of {lines[1]} as second"


def score_connect_four(policy: sf.Policy) -> str:
    """A draw counts as half a game in the score."""

    def shares(bot: str) -> Any:
        match = sf.evaluate(
            policy, CONNECT_FOUR, against=f"{EXAMPLE}:{bot}", episodes=500, seed=1000
        )
        (by_side,) = match.outcomes.values()
        return np.mean([(side.win, side.draw) for side in by_side.values()], axis=0)

    wins, score = shares("lookahead")[0], shares("search") @ [1, 0.5]
    return f"wins {wins:.1%} against lookahead, and scores {score:.1%} against search"


def score_stakes(policy: sf.Policy) -> str:
    """Of the agent that is further from the equilibrium."""
    by_agent = (
        np.exp(policy.log_prob(np.zeros(3, int), np.arange(3), agent=agent))
        for agent in RockPaperScissors.possible_agents
    )
    gap = max(np.abs(chances - EQUILIBRIUM).max() for chances in by_agent)
    manner = "its likeliest move" if policy.deterministic else "sampling"
    return f"within {gap:.3f} of the equilibrium, and plays by {manner}"


class Task(NamedTuple):
    env: Any
    steps: int
    score: Callable[[sf.Policy], str]


TASKS = {
    "simple_spread": Task(SPREAD, 1_000_000, score_spread),
    "tic_tac_toe": Task(tic_tac_toe, 500_000, score_tic_tac_toe),
    "connect_four": Task(CONNECT_FOUR, 30_000_000, score_connect_four),
    "rock_paper_scissors": Task(RockPaperScissors, 500_000, score_stakes),
}


def read_runs() -> list[list[str]]:
    with RUNS.open(newline="") as file:
        return list(csv.reader(file))[1:]


def run_once(name: str, seed: int, out: Path) -> None:
    task, folder = TASKS[name], out / f"{name}-{seed}"
    key = [name, str(task.steps), str(seed)]
    if any(run[:3] == key for run in read_runs()):
        return
    if (folder / "last.safetensors").exists():
        run = sf.resume(folder, env=task.env, workers=1, verbose=False)
    else:
        run = sf.train(task.env, steps=task.steps, seed=seed, out=folder, workers=1, verbose=False)
    result = task.score(run.policy)
    with RUNS.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow([*key, result])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/agents"))
    options = parser.parse_args()
    for seed in options.seeds:
        for name in options.tasks:
            run_once(name, seed, options.out)
    header("Task", "Steps", "Seed", "The final policy")
    for name, steps, seed, result in sorted(read_runs()):
        row(name, f"{int(steps):,}", seed, result)


if __name__ == "__main__":
    main()
