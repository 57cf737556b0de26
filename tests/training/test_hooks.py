"""Events, stopping, and what the built-in hooks write."""

import csv
import re
import tomllib

import numpy as np
import pytest
from helpers.envs import Constant
from helpers.runs import Recorder, train, weights

import surefoot as sf

SHORT = {"n_envs": 2, "steps": 1000, "eval_every": 300, "eval_episodes": 2, "norm_obs": False}


def test_evaluation_follows_the_update_that_crosses_the_mark_and_comes_at_the_end():
    seen = Recorder()
    train("CartPole-v1", sf.PPO(n_steps=100), hooks=[seen], **SHORT)
    story = " ".join(f"{type(e).__name__[:2]}{e.steps}" for e in seen.events)
    assert story == (
        "St0 Ro200 Up200 Ro400 Up400 Ev400 Ro600 Up600 Ev600 Ro800 Up800 Ro1000 Up1000 Ev1000 "
        "En1000"
    )


def test_the_best_policy_is_the_one_that_was_evaluated(tmp_path):
    seen, wild = Recorder(), sf.PPO(n_steps=100, learning_rate=0.05)
    run = train("Pendulum-v1", wild, hooks=seen, out=tmp_path, **SHORT | {"steps": 4000})
    evaluations = seen.of(sf.EvaluationEvent)
    means = [event.evaluation.mean for event in evaluations]
    assert [event.best_mean for event in evaluations] == list(np.maximum.accumulate(means))
    assert min(means) < max(means)
    assert run.best is [e.policy for e in evaluations if e.evaluation.mean == max(means)][-1]
    np.testing.assert_array_equal(weights(sf.load(tmp_path)), weights(run.best))
    last = sf.load(tmp_path / "last.safetensors")
    np.testing.assert_array_equal(weights(last), weights(run.policy))


@pytest.mark.parametrize(
    ("method", "steps", "updates"),
    [("on_start", 0, 0), ("on_rollout", 200, 0), ("on_update", 200, 1), ("on_evaluation", 400, 2)],
)
def test_any_event_can_stop_the_run(method, steps, updates, tmp_path):
    stopper, seen = type("Stopper", (sf.Hook,), {method: lambda _, e: e.stop()})(), Recorder()
    run = train(Constant, sf.PPO(n_steps=100), hooks=[stopper, seen], out=tmp_path, **SHORT)
    assert (run.steps, len(seen.of(sf.UpdateEvent))) == (steps, updates)
    assert [event.policy for event in seen.of(sf.EvaluationEvent)] == [run.policy]
    np.testing.assert_array_equal(weights(sf.load(tmp_path)), weights(run.policy))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ZeroDivisionError()], ids=repr)
def test_an_interrupted_run_keeps_its_latest_policy(error, tmp_path):
    class Breaks(sf.Hook):
        def on_rollout(self, event):
            if event.steps == 1000:
                raise error

    seen = Recorder()
    with pytest.raises(type(error)):
        train(Constant, sf.PPO(n_steps=100), hooks=[seen, Breaks()], out=tmp_path, **SHORT)
    assert seen.events[-1].error is error
    latest = seen.of(sf.UpdateEvent)[-1].policy
    np.testing.assert_array_equal(weights(sf.load(tmp_path / "last.safetensors")), weights(latest))


def test_a_hook_that_would_never_be_called_is_refused():
    class Misspelt(sf.Hook):
        def on_eval(self, event):
            event.stop()

    for hook, message in (
        (Misspelt(), "on_evaluation"),
        (print, "instance"),
        (Recorder, "instance"),
    ):
        with pytest.raises(sf.SettingError, match=message):
            train(Constant, hooks=[hook])


def test_the_run_folder(tmp_path):
    seen = Recorder()
    train("CartPole-v1", sf.PPO(n_steps=100), hooks=seen, out=tmp_path, **SHORT)
    names = {"config.toml", "metrics.csv", "best.safetensors", "last.safetensors"}
    assert {file.name.split(".out.")[0] for file in tmp_path.glob("[!.]*")} == names | {"events"}
    config = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (config["env"], config["preset"], config["n_steps"]) == ("CartPole-v1", "adaptive", 100)

    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [int(row["steps"]) for row in rows] == [200, 400, 600, 800, 1000]
    for name in ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction"):
        assert [float(row[name]) for row in rows] == pytest.approx(seen.metric(name))
    means = [event.evaluation.mean for event in seen.of(sf.EvaluationEvent)]
    assert [float(row["eval_mean"]) for row in rows if row["eval_mean"]] == means
    returns = np.concatenate([rollout.episode_returns for rollout in seen.rollouts])
    assert float(rows[-1]["mean_return"]) == pytest.approx(returns[-100:].mean())
    assert all(rows[1].values())


def test_a_run_is_replaced_only_on_request_and_only_by_one_that_starts(tmp_path):
    train("CartPole-v1", out=tmp_path, **SHORT)
    (tmp_path / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(sf.FileError, match=r"already holds a run.*--overwrite"):
        train("CartPole-v1", out=tmp_path, **SHORT)
    with pytest.raises(sf.EnvError):
        train("CartPlot-v1", out=tmp_path, overwrite=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before

    train("Pendulum-v1", out=tmp_path, steps=100, overwrite=True)
    assert sf.load(tmp_path).env_id == "Pendulum-v1"
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_without_out_nothing_is_written(tmp_path, capsys):
    assert train("CartPole-v1", **SHORT).out is None
    assert not list(tmp_path.iterdir())
    assert not capsys.readouterr().out


def test_info_has_its_keys_before_an_episode_has_ended():
    class Burns(Constant):
        def step(self, action):
            return *super().step(action)[:4], {"fuel": 2}

    seen = Recorder()
    train(lambda: Burns(150), sf.PPO(n_steps=100), hooks=seen, info_keys="fuel", **SHORT)
    first, second, *_ = (event.info for event in seen.of(sf.RolloutEvent))
    assert first == pytest.approx(dict.fromkeys(second, np.nan), nan_ok=True)
    assert second == {"fuel_mean": 2, "fuel_sum": 300, "fuel_max": 2, "fuel_last": 2}


def test_the_speed_leaves_out_the_first_update_which_compiles(monkeypatch, capsys):
    clock = [0.0]

    class Ticks(sf.Hook):
        def on_rollout(self, event):
            clock[0] += 60 if event.steps == 200 else 1

    monkeypatch.setattr("surefoot.training.loop.perf_counter", lambda: clock[0])
    train(Constant, sf.PPO(n_steps=100), hooks=Ticks(), verbose=True, **SHORT)
    printed = capsys.readouterr().out
    assert set(re.findall(r"([\d,]+) steps/s", printed)) == {"200"}
    assert "in 1:04 (200 steps/s)" in printed
