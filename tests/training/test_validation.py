"""A run's evaluations with scenarios, arguments of their own and a baseline."""

import csv

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers.runs import Interrupt, Recorder, train

import surefoot as sf
from surefoot.cli import main

SHORT = {"steps": 600, "eval_every": 200, "n_envs": 2, "algorithm": sf.PPO(n_steps=50)}


class Till(gym.Env):
    """One step pays the scenario's price, the sum of `extra`, and the action if it `sells`."""

    observation_space, action_space = Box(0, 1, (1,)), Box(0, 1, (1,))

    def __init__(self, extra=(), sells=False):
        self.extra, self.sells = sum(extra), sells

    def reset(self, *, seed=None, options=None):
        self.price = options["price"] if options else 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = self.price + self.extra + self.sells * float(action[0])
        return np.zeros(1, np.float32), reward, True, False, {}

    def set_extra(self, extra):
        self.extra = extra


def half(observation):
    return [0.5]


def column(folder, name):
    with (folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def test_only_evaluation_gets_its_scenarios_and_arguments():
    seen, scenarios = Recorder(), [{"price": 1.0}, {"price": 2.0}, {"price": 4.0}]
    kwargs = {"env_kwargs": {"extra": [10]}, "eval_env_kwargs": {"extra": [100]}}
    train(Till, eval_scenarios=scenarios, hooks=seen, **kwargs, **SHORT)
    assert {event.mean_return for event in seen.of(sf.RolloutEvent)} == {10}
    for event in seen.of(sf.EvaluationEvent):
        assert event.evaluation.returns == [101, 102, 104]


def test_a_resume_keeps_the_scenarios_and_the_baseline_without_their_files(tmp_path):
    days, out = tmp_path / "days.csv", tmp_path / "run"
    days.write_text("price\n1\n3\n")
    given = {"eval_scenarios": days, "baseline": half, "eval_env_kwargs": {"sells": True}}
    with pytest.raises(KeyboardInterrupt):
        train(Till, out=out, hooks=Interrupt(400), **given, **SHORT)
    days.unlink()
    sf.resume(out, env=Till, verbose=False)
    assert column(out, "eval_baseline") == [2.5] * 3
    assert all(2 < mean < 3 for mean in column(out, "eval_mean"))
    assert main(["plot", str(out), "--out", "curves.svg"]) == 0
    assert ">baseline<" in (tmp_path / "curves.svg").read_text()

    sf.resume(out, env=Till, steps=800, eval_env_kwargs={"extra": [7]}, verbose=False)
    assert (out / "best-until-600.safetensors").exists()
    assert column(out, "eval_mean")[-1] == 9
    assert len(column(out, "eval_baseline")) == 3  # That was of another task.


def test_the_baseline_follows_a_call_that_changes_the_evaluation():
    class Raise(Recorder):
        def on_update(self, event):
            if event.steps == event.total_steps:
                event.call("set_extra", 5, evaluation=True)

    train(Till, baseline=half, hooks=(seen := Raise()), **SHORT)
    assert [event.baseline_mean for event in seen.of(sf.EvaluationEvent)] == [0, 0, 5]


def test_arguments_that_json_would_change_must_be_given_again(tmp_path):
    train(Till, eval_env_kwargs={"extra": np.ones(2)}, out=tmp_path, **SHORT)
    with pytest.raises(sf.SettingError, match="No file can hold this run's eval_env_kwargs"):
        sf.resume(tmp_path, env=Till, steps=700)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"eval_scenarios": [{"price": 1}], "eval_episodes": 5}, "leave out eval_episodes"),
        ({"eval_scenarios": [{"price": 1, "prize": 2}]}, "never reads the option 'prize'"),
        ({"baseline": lambda observation: 1 / 0}, "ZeroDivisionError"),
        ({"baseline": half, "eval_every": 0}, "baseline is for evaluations"),
        ({"eval_env_kwargs": {"sells": True}, "eval_every": 0}, "eval_env_kwargs is for"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_run_starts(settings, error, tmp_path):
    with pytest.raises(sf.SurefootError, match=error):
        train(Till, out=tmp_path / "run", **SHORT | settings)
    assert not (tmp_path / "run").exists()
