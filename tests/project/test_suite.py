"""The suite's own problems, its scores and its record. Nothing here trains or compiles."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from suite import records, run
from suite.evaluation import controller_return, has_masks, mean_return, random_return
from suite.problems import PROBLEMS, Problem
from suite.records import Reference, Run
from suite.report import print_scores
from suite.variants import Job

import surefoot as sf

OWN = [name for name, problem in PROBLEMS.items() if isinstance(problem.factory, type)]


class Countdown(sf.CompiledEnv):
    """Pays the action at each of 1 to 5 steps. Only the actions 1 and 3 are legal."""

    observation_space, action_space = gym.spaces.Box(0, 5, (1,)), gym.spaces.Discrete(4)
    left: int = 0

    def start(self, rng):
        self.left = rng.integers(1, 6)

    def advance(self, action, rng):
        assert self.left > 0
        assert self.action_masks()[action]
        self.left -= 1
        return action, self.left == 0

    def action_masks(self):
        return False, True, False, True

    def observe(self):
        return self.left


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("name", OWN)
def test_a_problem_follows_gymnasiums_api(name):
    check_env(PROBLEMS[name].factory(), skip_render_check=True)


@pytest.mark.parametrize("name", OWN)
def test_a_controller_clearly_beats_random_actions(name):
    few_episodes = PROBLEMS[name]._replace(episodes=10)
    reference = records.references([name])[name]
    assert reference.controller > reference.random
    assert reference.score(random_return(few_episodes)) < 0.3
    assert reference.score(controller_return(few_episodes)) > 0.7


@pytest.mark.parametrize("name", ["sliding_point", "scheduling"])
def test_the_controller_as_a_policy_scores_1(name):
    problem = PROBLEMS[name]

    def act(observations, **masks):
        assert bool(masks) == has_masks(problem.factory())
        return [problem.controller(observation) for observation in observations]

    assert records.score(name, mean_return(problem, act)) == pytest.approx(1, abs=1e-4)


def test_each_episode_counts_once_and_random_actions_are_legal_and_uniform():
    problem, batches = Problem(Countdown, "tune", lambda _: 3, episodes=200), []

    def lowest_legal(observations, action_masks):
        batches.append(observations)
        return action_masks.argmax(axis=1)

    result = mean_return(problem, lowest_legal)
    mean_length = np.mean(batches[0], dtype=float)
    assert result == pytest.approx(mean_length)
    assert controller_return(problem) == pytest.approx(3 * mean_length)
    assert random_return(problem) == pytest.approx(2 * mean_length, rel=0.1)


def test_a_score_is_linear_and_not_clipped():
    reference = Reference(random=-300, controller=-100)
    assert [reference.score(value) for value in (-400, -300, -150, 0)] == [-0.5, 0, 0.75, 1.5]


def test_references_are_measured_only_where_the_file_lacks_them(tmp_path):
    path = tmp_path / "references.csv"
    path.write_text("problem,random,controller\nferry,-7,7\n")
    found = records.references(["ferry", "key_and_door"], path)
    assert found == {"ferry": (-7, 7), **records.references(["key_and_door"])}
    assert len(path.read_text().splitlines()) == 3


def test_only_the_missing_runs_are_done(tmp_path):
    path = tmp_path / "runs.csv"
    first = [Run("ppo", "ferry", 10, 0, 0.5, 1.0), Run("ppo", "ferry", 20, 0, 0.75, 2.0)]
    second = [Run("ppo", "ferry", 20, 1, 1.0, 2.0), Run("trpo", "ferry", 10, 1, 0.0, 1.0)]
    records.add_runs(second, path)
    records.add_runs(first, path)
    assert records.read_runs(path) == first + second
    jobs = run.missing_jobs(records.read_runs(path), ["ppo"], ["ferry"], [0, 1, 2], [20, 10])
    assert jobs == [Job("ppo", "ferry", 1, (10,)), Job("ppo", "ferry", 2, (10, 20))]


def test_a_halfs_mean_weighs_problems_equally_and_needs_them_all(capsys):
    references = dict.fromkeys(["ferry", "heater", "barge"], Reference(0, 10))
    returns = [("ferry", 0, 2), ("ferry", 1, 6), ("heater", 0, 10), ("barge", 0, 3)]
    runs = [Run("ppo", name, 10, seed, value, 1) for name, seed, value in returns]
    print_scores([*runs, Run("sb3", "ferry", 10, 0, 5, 1)], references, ["ppo", "sb3"])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| ferry | 0.40 (0.20 to 0.60, n=2) | 0.50 (0.50 to 0.50, n=1) |",
        "| heater | 1.00 (1.00 to 1.00, n=1) |  |",
        "| **Mean, tune** | **0.70** |  |",
        "| barge | 0.30 (0.30 to 0.30, n=1) |  |",
        "| **Mean, held_out** | **0.30** |  |",
    ]


def test_the_command_reports_only_the_chosen_half_seeds_and_budget(tmp_path, capsys):
    path, best = tmp_path / "runs.csv", records.references(["ferry"])["ferry"].controller
    chosen = Run("ppo", "ferry", 10, 0, best, 1)
    others = [{"seed": 1}, {"budget": 20}, {"problem": "barge"}]
    records.add_runs([chosen, *(chosen._replace(mean_return=0, **other) for other in others)], path)
    flags = "--report --variants ppo --problems tune --seeds 0 --budgets 10"
    run.main([*flags.split(), "--runs", str(path)])
    table = capsys.readouterr().out
    assert "| ferry | 1.00 (1.00 to 1.00, n=1) |" in table
    assert "barge" not in table
