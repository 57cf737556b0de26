"""A run that is stopped, however rudely, goes on as if it had not been."""

import csv
import errno
import os
import random
import re
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
from helpers.envs import HAS_TWINS, TAXI, Constant
from helpers.processes import environment
from helpers.runs import Interrupt, Recorder, train, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import surefoot as sf
from surefoot.cli import main
from surefoot.policy.container import StoredData, join_pieces
from surefoot.rollout import replay
from surefoot.training import checkpoints

SHORT = {"steps": 3000, "n_envs": 3, "eval_every": 700, "eval_episodes": 1, "eval_max_steps": 60}
QUIET = {"verbose": False}
posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
pytestmark = pytest.mark.filterwarnings("error:The episodes of")


def interrupted(env, algorithm, out, at=1500, **settings):
    with pytest.raises(KeyboardInterrupt):
        train(env, algorithm, out=out, hooks=Interrupt(at), **SHORT | settings)


def record(folder):
    """All that a run leaves, but for its timings."""
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    table = [{k: cell for k, cell in row.items() if cell and "seconds" not in k} for row in rows]
    return table, *(file.read_bytes() for file in sorted(folder.glob("*.safetensors")))


def with_batch_norm():
    return sf.Modules(trunk=nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)))


@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        (
            "Ant-v5",
            sf.PPO(n_steps=100, objective="adaptive_kl", n_epochs=2),
            {"compile_env": False},
        ),
        ("Walker2d-v5", sf.TRPO(n_steps=100), {"frame_stack": 2, "workers": 2}),
        (TAXI, sf.PolicyGradient(n_steps=70), {}),
        ("CartPole-v1", sf.PPO(), {"preset": "textbook"}),
        ("LunarLander-v3", sf.TRPO(n_steps=100, cg_max_steps=2), {"engine": "torch"}),
        ("Pendulum-v1", sf.PPO(n_steps=100, n_epochs=2), {"network": with_batch_norm()}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_resumed_run_equals_an_unbroken_one(env, algorithm, settings, tmp_path):
    whole = train(env, algorithm, out=tmp_path / "whole", **SHORT | settings)
    interrupted(env, algorithm, tmp_path / "cut", **settings)
    again = {"network": with_batch_norm()} if "network" in settings else {"workers": 1}
    with pytest.raises(KeyboardInterrupt):
        sf.resume(tmp_path / "cut", hooks=Interrupt(2400), **again, **QUIET)
    run = sf.resume(tmp_path / "cut", **again, **QUIET)
    np.testing.assert_array_equal(weights(run.policy), weights(whole.policy))
    np.testing.assert_array_equal(weights(run.best), weights(whole.best))
    assert record(tmp_path / "cut")[:2] == record(tmp_path / "whole")[:2]


def test_rows_and_events_after_the_checkpoint_are_replaced(tmp_path):
    interrupted("CartPole-v1", sf.PPO(n_steps=100), tmp_path)
    old = {file: file.read_bytes() for file in tmp_path.glob("*.safetensors")}
    sf.resume(tmp_path, **QUIET)
    expected = record(tmp_path)
    for file, content in old.items():
        file.write_bytes(content)
    (tmp_path / "config.toml").unlink()
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("33")  # a torn row
    sf.resume(tmp_path, **QUIET)
    assert record(tmp_path) == expected
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("update/kl")
    assert [event.step for event in events] == [int(row["steps"]) for row in expected[0]]
    kls = [float(row["kl"]) for row in expected[0]]
    assert [event.value for event in events] == pytest.approx(kls, rel=1e-5)


def test_one_object_for_training_and_evaluation_resumes_exactly(tmp_path):
    env, ppo, one = gym.make("Pendulum-v1"), sf.PPO(n_steps=350), {"n_envs": 1}
    whole = train(env, ppo, eval_env=env, **SHORT | one)
    interrupted(env, ppo, tmp_path, at=1100, eval_env=env, **one)
    with pytest.raises(sf.SettingError, match="eval_env="):
        sf.resume(tmp_path, env=env)
    with pytest.raises(sf.SettingError, match="env="):
        sf.resume(tmp_path, eval_env=env)
    run = sf.resume(tmp_path, env=env, eval_env=env, **QUIET)
    np.testing.assert_array_equal(weights(run.policy), weights(whole.policy))


class Unrepeatable(Constant):
    def observe(self):
        return np.float32([random.random()])


@pytest.mark.parametrize(
    ("env", "options", "notice"),
    [
        (lambda: Unrepeatable(37), {}, "3 of 3 environments could not be replayed"),
        (lambda: gym.make_vec("CartPole-v1", 3), {}, "3 of 3 environments could not be"),
        (lambda: Constant(-1), {}, "could not be replayed"),
        (lambda: Constant(37), {"replay": False}, "not replayed, as asked"),
    ],
)
def test_what_cannot_be_replayed_resumes_with_a_notice(env, options, notice, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "MAX_STEPS", 200)
    interrupted(env, sf.PPO(n_steps=100), tmp_path)
    with pytest.warns(UserWarning, match=notice):
        run = sf.resume(tmp_path, env=env, hooks=(seen := Recorder()), **options, **QUIET)
    assert 3000 <= run.steps < 3003
    assert seen.rollouts[0].segment_is_first.all()


def test_extending_a_finished_run(tmp_path, capsys):
    train("CartPole-v1", sf.PPO(n_steps=100, learning_rate="linear:1e-3:0"), out=tmp_path, **SHORT)
    before = record(tmp_path)
    assert main(["resume", str(tmp_path)]) == 0
    assert main(["resume", str(tmp_path), "--steps", "1k"]) == 1
    output, error = capsys.readouterr()
    assert ("has finished" in output, "give 4,000" in error) == (True, True)
    assert record(tmp_path) == before

    assert main(["resume", str(tmp_path), "--steps", "6k"]) == 0
    rows = record(tmp_path)[0]
    assert (rows[: len(before[0])], rows[-1]["steps"]) == (before[0], "6000")
    first_new = rows[len(before[0])]
    assert float(first_new["learning_rate"]) == pytest.approx(
        float(rows[0]["learning_rate"]) / 2, 0.1
    )
    assert "steps = 6000" in (tmp_path / "config.toml").read_text()


def test_an_edit_of_the_config_is_followed_or_refused(tmp_path):
    interrupted("CartPole-v1", sf.PPO(n_steps=100), tmp_path)
    path = tmp_path / "config.toml"
    text = path.read_text()
    path.write_text(text.replace("n_envs = 3", "n_envs = 4"))
    with pytest.raises(sf.SettingError, match=r"n_envs was changed.*back to 3"):
        sf.resume(tmp_path)
    path.write_text(text.replace("CartPole-v1", "this:CartPole-v1"))
    with pytest.raises(sf.SettingError, match="would import a module"):
        sf.resume(tmp_path)
    path.write_text(re.sub("ent_coef = .*", "ent_coef = 0.25", text))
    assert sf.resume(tmp_path, **QUIET).settings["ent_coef"] == 0.25


def test_a_damaged_best_policy_does_not_stop_a_resume(tmp_path, caplog):
    interrupted("CartPole-v1", sf.PPO(n_steps=100), tmp_path)
    (tmp_path / "best.safetensors").write_bytes(b"part")
    run = sf.resume(tmp_path, **QUIET)
    assert "best.safetensors is damaged" in caplog.text
    assert [file.read_bytes() for file in tmp_path.glob("best-until-*")] == [b"part"]
    np.testing.assert_array_equal(weights(sf.load(tmp_path)), weights(run.best))


def test_a_new_run_starts_from_a_saved_policy(tmp_path, capsys):
    options = {"network": sf.MLP(actor_layers=[9]), "frame_stack": 2, "rescale_actions": False}
    old, seen = train("Pendulum-v1", steps=3000, out=tmp_path / "old", **options).policy, Recorder()
    new = train("Pendulum-v1", sf.TRPO(), steps=500, start_from=tmp_path / "old", hooks=seen).policy
    observation = np.ones((2, 3))
    assert seen.events[0].policy.predict(observation) == old.predict(observation)
    assert new.predict(observation) != old.predict(observation)
    assert new.value(observation) == pytest.approx(old.value(observation), rel=0.5)
    command = ["train", "--start-from", str(tmp_path / "old"), "--out", str(tmp_path / "new")]
    assert main([*command, "Pendulum-v1", "--actor-layers", "8"]) == main([*command, TAXI]) == 1
    assert re.search("actor_layers=.9,.*\n.*observation space", capsys.readouterr().err)


def test_two_writers_cannot_share_a_folder(tmp_path):
    class Intruder(sf.Hook):
        def on_start(self, event):
            for command in ("resume .", "train CartPole-v1 --overwrite --out ."):
                words = [sys.executable, "-m", "surefoot", *command.split()]
                refusals.append(subprocess.run(words, cwd=tmp_path, capture_output=True).stderr)

    refusals = []
    train("Pendulum-v1", steps=100, out=tmp_path, hooks=Intruder())
    assert [b"Another process is writing" in text for text in refusals] == [True, True]
    assert sf.resume(tmp_path, steps=200, **QUIET).policy.env_id == "Pendulum-v1"


def test_a_disk_that_fills_up_loses_nothing(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Filler(sf.Hook):
        def on_update(self, event):
            if event.steps > 1500:
                monkeypatch.setattr(os, "fsync", full)

    ppo = sf.PPO(n_steps=100)
    with pytest.raises(sf.FileError, match="No space left"):
        train("CartPole-v1", ppo, out=tmp_path, hooks=Filler(), **SHORT)
    monkeypatch.undo()
    whole = train("CartPole-v1", ppo, **SHORT).policy
    np.testing.assert_array_equal(weights(sf.resume(tmp_path, **QUIET).policy), weights(whole))


def test_settings_past_the_memory_are_refused_with_an_estimate(monkeypatch, tmp_path):
    monkeypatch.setattr("surefoot.config.memory.machine_memory", lambda: 8 * 10**9)
    with pytest.raises(sf.SettingError, match=r"about [\d,.]+ GB.*has 8.0 GB.*rollouts"):
        train("Humanoid-v5", sf.PPO(n_steps=10**6), steps=1e9, out=tmp_path)
    assert not list(tmp_path.iterdir())


def launch(command, folder):
    return subprocess.Popen(
        [sys.executable, "-m", "surefoot", *command.split()],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def all_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, processes))


@posix
@pytest.mark.parametrize(
    ("form", "processes"), [("--no-compile-env", 2), ("", 0 if HAS_TWINS else 2)]
)
@pytest.mark.usefixtures("_one_core")
def test_real_kills_change_nothing_and_leave_no_worker(form, processes, tmp_path):
    flags = "Walker2d-v5 --steps 24k --n-steps 64 --eval-every 2k --eval-episodes 1 --workers 2 "
    flags += f"--actor-layers 48,48 --critic-layers 48,48 {form}"
    command, rng = f"train {flags} --out cut", random.Random(0)
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        with launch(command, tmp_path) as process:
            next(line for line in process.stdout if line.startswith("Evaluation"))
            time.sleep(rng.uniform(0, 0.2))
            workers = psutil.Process(process.pid).children()
            process.send_signal(number)
            error = process.communicate(timeout=60)[1]
        assert (len(workers), all_gone(workers)) == (processes, True)
        if number == signal.SIGTERM:
            assert (process.returncode, "Traceback" in error) == (143, False)
            assert f"Go on with: surefoot resume {tmp_path}/cut" in error
        assert sf.load(tmp_path / "cut").env_id == "Walker2d-v5"
        command = "resume cut"
    assert main(["resume", str(tmp_path / "cut")]) == 0
    assert main(["train", *flags.split(), "--out", str(tmp_path / "whole")]) == 0
    assert record(tmp_path / "cut") == record(tmp_path / "whole")


@posix
def test_a_hung_worker_dies_with_its_trainer(tmp_path):
    script = (
        "import surefoot as sf; from helpers.envs import Faulty; "
        "sf.train(lambda: Faulty('hang in C'), workers=2, verbose=False)"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"hanging" in line)
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert (len(workers), all_gone(workers)) == (2, True)


def test_whatever_a_resume_changes_is_stored(tmp_path):
    train("Pendulum-v1", steps=40, eval_every=40, eval_episodes=1, out=tmp_path)
    changes = {"env_kwargs": {"g": 5.0}, "wrappers": ("ClipReward(-9, -8)",), "replay": False}
    with pytest.warns(UserWarning, match="not replayed"):
        sf.resume(tmp_path, steps=80, step_timeout="none", verbose=False, **changes)
    (tmp_path / "config.toml").unlink()
    with pytest.warns(UserWarning, match="not replayed"):
        run = sf.resume(tmp_path, steps=120, verbose=False)
    assert {name: run.settings[name] for name in changes} == changes
    assert run.settings["step_timeout"] is None
    assert sf.load(tmp_path).env_kwargs == {"g": 5.0}  # The old best had a higher score.


def test_a_resume_with_a_factory_is_not_followed_by_the_old_id(tmp_path):
    train("CartPole-v1", steps=40, out=tmp_path)
    sf.resume(tmp_path, steps=80, env=lambda: gym.make("CartPole-v1"), verbose=False)
    with pytest.raises(sf.SettingError, match="does not name its environment"):
        sf.resume(tmp_path, steps=120)


def test_a_stored_eval_env_is_never_imported(tmp_path):
    train("CartPole-v1", steps=40, eval_every=40, eval_env="CartPole-v1", out=tmp_path)
    state = checkpoints.read_checkpoint(tmp_path, None)
    origin = state.origin._replace(eval_env="this:CartPole-v1")
    checkpoints.write_checkpoint(tmp_path / "last.safetensors", state._replace(origin=origin))
    with pytest.raises(sf.SettingError, match="would import a module"):
        sf.resume(tmp_path, steps=80)
    assert "this" not in sys.modules


def test_one_slow_save_does_not_put_off_the_next_for_long(tmp_path, monkeypatch):
    clock, saved_at, write = [0.0], [], checkpoints.write_checkpoint

    def slow_write(path, state):
        clock[0] += 30
        saved_at.append(clock[0])
        write(path, state)

    class MinutePerUpdate(sf.Hook):
        def on_update(self, event):
            clock[0] += 60

    monkeypatch.setattr(checkpoints, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(checkpoints, "write_checkpoint", slow_write)
    train("CartPole-v1", sf.PPO(n_steps=2), steps=300, out=tmp_path, hooks=MinutePerUpdate())
    assert np.diff(saved_at).max() == 330


def test_a_run_from_a_trained_policy_resumes_from_its_first_checkpoint(tmp_path):
    settings = {"steps": 600, "start_from": train("Pendulum-v1", steps=300).policy}
    whole = train("Pendulum-v1", sf.PPO(n_steps=20), **settings)
    with pytest.raises(KeyboardInterrupt):
        train("Pendulum-v1", sf.PPO(n_steps=20), out=tmp_path, hooks=Interrupt(1), **settings)
    assert checkpoints.read_checkpoint(tmp_path, None).progress.steps == 0
    np.testing.assert_array_equal(
        weights(sf.resume(tmp_path, **QUIET).policy), weights(whole.policy)
    )


def test_two_pieces_of_a_checkpoint_cannot_share_a_key():
    first, second = StoredData({"a": 1}, {"b": np.ones(1)}), StoredData({"b": 2}, {})
    assert join_pieces(first, second).header == {"a": 1, "b": 2}
    with pytest.raises(AssertionError, match="'b'"):
        join_pieces(first, StoredData({}, {"b": np.zeros(1)}))
