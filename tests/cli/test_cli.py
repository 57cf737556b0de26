"""The command line."""

import json
import math
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers.envs import HAS_TWINS
from helpers.processes import environment
from helpers.runs import train, weights

import surefoot as sf
from surefoot.cli import main
from surefoot.training.metrics_log import read_metrics

QUICK = ["--steps", "3k", "--workers", "1", "--eval-episodes", "2"]


@pytest.mark.parametrize("command", ["train", "compare"])
def test_help_shows_the_common_flags_and_the_way_to_the_rest(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main([command, "--help"]) == 0
    short = capsys.readouterr().out
    assert len(short.splitlines()) <= (24 if command == "train" else 40)
    assert "--steps" in short
    assert "--gae-lambda" not in short
    assert main(short.split()[-2:]) == 0  # the command that its last line suggests
    assert "--gae-lambda" in capsys.readouterr().out


def test_train_then_eval(capsys):
    assert main(["train", "CartPole-v1", *QUICK, "--eval-every", "1000", "--preset", "sb3"]) == 0
    output = capsys.readouterr().out
    assert "preset sb3" in output
    assert re.search(r"100% 3,000 steps \| return [\d.]+", output)  # One update gives no speed.
    assert re.search(r"Evaluation at 3,000 steps: [\d.]+ ± [\d.]+, best [\d.]+", output)
    assert "\x1b" not in output

    expected = sf.evaluate(sf.load("runs/CartPole-v1-ppo-1"), episodes=3, seed=5)
    command = ["eval", "runs/CartPole-v1-ppo-1", "--episodes", "3", "--seed", "5"]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "returns": expected.returns,
        "lengths": expected.lengths,
        "mean": expected.mean,
        "std": expected.std,
        "min": min(expected.returns),
        "max": max(expected.returns),
        "interval": [end if math.isfinite(end) else None for end in expected.interval],
    }
    assert main(command) == 0
    _, *rows, summary, interval = capsys.readouterr().out.splitlines()
    assert interval.startswith("95% interval of the mean: ")
    assert [int(row.split()[2]) for row in rows] == expected.lengths
    assert re.fullmatch(r"mean [\d.]+ ± [\d.]+, highest [\d.]+, lowest [\d.]+", summary)


def test_flags_python_and_the_saved_config_give_one_run(tmp_path):
    flags = "--learning-rate cosine:1e-3:1e-4 --actor-layers 16,8 --log-std-init -1 --seed 3"
    flags += " --max-grad-norm none --no-norm-reward --preset paper --quiet"
    assert main(["train", "Pendulum-v1", *QUICK, *flags.split(), "--env-kwargs", '{"g": 3}']) == 0
    assert main(["train", "--config", "runs/Pendulum-v1-ppo-1/config.toml"]) == 0
    run = train(
        "Pendulum-v1",
        sf.PPO(learning_rate=sf.Schedule(1e-3, 1e-4, "cosine"), max_grad_norm=None),
        network=sf.MLP(actor_layers=(16, 8), log_std_init=-1),
        steps=3000,
        seed=3,
        norm_reward=False,
        preset="paper",
        env_kwargs={"g": 3},
    )
    folders = sorted((tmp_path / "runs").iterdir())
    assert len({(folder / "config.toml").read_text() for folder in folders}) == 1 < len(folders)
    for folder in folders:
        last = sf.load(folder / "last.safetensors")
        np.testing.assert_array_equal(weights(last), weights(run.policy))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows_is_read_and_flags_win_over_it(encoding, tmp_path):
    text = 'env = "CartPole-v1"\r\nsteps = 1e6\r\ngae-lambda = 0.5\r\nalgo = "TRPO"\r\n'
    (tmp_path / "my 设置.toml").write_bytes(f'{text}activation = "ReLU"'.encode(encoding))
    assert main(["train", "--config", "my 设置.toml", *QUICK, "--out", "实验 1"]) == 0
    saved = (tmp_path / "实验 1/config.toml").read_text().splitlines()
    assert {"steps = 3000", "gae_lambda = 0.5", 'algo = "trpo"', 'activation = "relu"'} <= set(
        saved
    )
    assert main(["resume", "实验 1", "--steps", "4e3"]) == 0


@pytest.mark.parametrize(
    ("command", "config", "message"),
    [
        ("train Walker2D-v5", "", "Did you mean: `Walker2d`"),
        ("train Walker2d-v2", "", "current version is Walker2d-v5"),
        ("train no_such_package:Env-v0", "", "No module named"),
        ('train CartPole-v1 --env-kwargs {"mass":1}', "", "mass.*Check env_kwargs"),
        ("train CartPole-v1 --env-kwargs {g:1}", "", "JSON object"),
        ("train CartPole-v1 --gamma 1.5", "", "from 0 to 1"),
        ("train CartPole-v1 --gama 0.5", "", "--gamma"),
        ("train CartPole-v1 --lr 0.5", "", "Did you mean '--learning-rate'"),
        ("train CartPole-v1 --lr=0.5", "", "--lr. Did you mean '--learning-rate'"),
        ("eval run --lr 0.5", "", "See --help"),
        ("train CartPole-v1 --config c.toml", "lr = 1", "Did you mean 'learning_rate'"),
        ("train CartPole-v1 --algo dqn", "", "one of ppo"),
        ("train CartPole-v1 --out c.toml", "", "Cannot write .*c.toml"),
        ("train", "", "Name an environment"),
        ("train CartPole-v1 --config none.toml", "", "Cannot read .*none.toml"),
        ("train CartPole-v1 --config c.toml", "gama = 1", "Did you mean 'gamma'"),
        ("train CartPole-v1 --config c.toml", "steps = 500k", "not valid TOML.*line 1"),
        ("train CartPole-v1 --config c.toml", "[ppo]\ngamma = 1", "no sections"),
        ("train CartPole-v1 --config c.toml", "format_version = 99", "Upgrade"),
        *(
            pytest.param("train CartPole-v1 --config c.toml", text, message, id=text[:16])
            for text, message in (
                ("seed = " + "[" * 3000 + "]" * 3000, "over 50 deep"),
                ("env_kwargs" + ".a" * 1500 + " = 1", "over 50 deep"),
                ("seed = " + "9" * 5000, "not valid TOML"),
            )
        ),
        ("train CartPole-v1 --algo trpo --shared-layers 64", "", "shared trunk.*use PPO"),
        ("train CartPole-v1 --algo trpo --clip-range 0.1", "", "setting of ppo, not of trpo"),
        ("train CartPole-v1 --kl-coef 3", "", "no effect on the clipped objective"),
        ("train CartPole-v1 --shared-layers 8 --critic-learning-rate 0.1", "", "separate critic"),
        ("bound Pendulum-v1", "", "must be Discrete.*Box observations"),
        ("bound FrozenLake-v1 --gamma 1", "", "gamma must be"),
        ("bound FrozenLake-v1 --out plot.txt", "", "must end in one of .png"),
        ("resume missing", "", "no run to resume"),
        ("import c.toml", "gamma = 1", "not a Stable-Baselines3 model"),
        ("plot .", "", "no metrics.csv"),
        ("plot . --out a.jpeg", "", "must end in one of .png"),
        ("eval missing", "", "missing does not exist"),
        ("eval .", "", "holds no best.safetensors"),
        ("eval c.toml", "gamma = 1", "not a policy file"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(command, config, message, tmp_path, capsys):
    (tmp_path / "c.toml").write_text(config)
    assert main(command.split()) in (1, 2)
    output, error = capsys.readouterr()
    assert not output
    (line,) = error.splitlines()
    assert re.search(f"^Error: .*{message}", line)
    assert [file.name for file in tmp_path.iterdir()] == ["c.toml"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such folder")
def test_users_text_stays_text_under_the_progress_bar(capsys, monkeypatch, tmp_path):
    for name, value in (("FORCE_COLOR", "1"), ("TERM", "xterm"), ("COLUMNS", "100")):
        monkeypatch.setenv(name, value)
    command = ["train", "CartPole-v1", *QUICK, "--n-steps", "100"]
    assert main([*command, "--out", "[/red] :smile: é\x1b[2J"]) == 0
    output = capsys.readouterr().out
    assert rf"Run folder: {tmp_path}/[/red] :smile: é\x1b[2J" in output
    assert "━" in output
    assert "0:00 left" in output


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize(
    ("form", "processes"), [("--no-compile-env", 2), ("", 0 if HAS_TWINS else 2)]
)
def test_ctrl_c_saves_the_run_and_ends_the_workers(form, processes, tmp_path):
    command = "train CartPole-v1 --steps 1e9 --workers 2 --eval-every 6k --eval-episodes 1 "
    command += f"--n-steps 256 --out run {form}"  # so that updates come before that evaluation
    with subprocess.Popen(
        [sys.executable, "-m", "surefoot", *command.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stdout if line.startswith("Evaluation"))
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        output, error = process.communicate(timeout=60)
    assert (process.returncode, len(workers)) == (130, processes)
    assert "Stopped after" in output
    assert f"Go on with: surefoot resume {tmp_path}/run" in error
    assert "Traceback" not in error
    assert not any(worker.is_running() for worker in workers)
    assert sf.load("run/last.safetensors").env_id == "CartPole-v1"


@pytest.mark.parametrize("algo", ["ppo", "trpo", "pg"])
@pytest.mark.parametrize("preset", ["adaptive", "paper", "sb3", "textbook"])
def test_every_algorithm_and_preset_repeats_from_its_config(algo, preset, tmp_path):
    flags = ["--algo", algo, "--preset", preset, "--out", "first"]
    assert main(["train", "CartPole-v1", *QUICK, *flags]) == 0
    assert main(["train", "--config", "first/config.toml", "--out", "second"]) == 0
    first, second = (tmp_path / name / "last.safetensors" for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()


def test_bound_prints_both_rules_and_draws(tmp_path, capsys):
    flags = ["--gamma", "0.9", "--iterations", "3", "--env-kwargs", '{"is_slippery": false}']
    assert main(["bound", "FrozenLake-v1", *flags, "--out", "plots/bound.svg"]) == 0
    output = capsys.readouterr().out
    assert f"and {0.9**5:.6g} at best" in output  # the goal is six steps away
    mdp = sf.theory.FiniteMDP.from_env(
        "FrozenLake-v1", gamma=0.9, env_kwargs={"is_slippery": False}
    )
    printed = [float(line.split()[1]) for line in output.splitlines() if line.startswith("   3")]
    rules = ("penalty", "constraint")
    assert printed == pytest.approx([sf.theory.improve(mdp, r)[2].bound.J for r in rules])
    assert "the peak of M" in (tmp_path / "plots/bound.svg").read_text(encoding="utf-8")


def test_a_closed_pipe_gives_no_traceback():
    command = [sys.executable, "-m", "surefoot", "bound", "FrozenLake-v1", "--iterations", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")
def test_a_full_standard_output_gives_one_message_and_the_run_is_finished():
    command = [sys.executable, "-m", "surefoot", "train", "CartPole-v1", *QUICK, "--out", "run"]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"Error: Cannot write to standard output .*No space.*\n", done.stderr)
    assert read_metrics(Path("run/metrics.csv"))[-1]["steps"] == 3000


NOISY = """
import atexit, ctypes, os, sys, gymnasium as gym
print("at import")
atexit.register(print, "at exit")

def make():
    print("from Python", file=sys.__stdout__)
    ctypes.CDLL(None).puts(b"from C")
    os.system("echo from a child")
    return gym.make("CartPole-v1").unwrapped

gym.register("Noisy-v0", make)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="calls the C library")
def test_under_json_whatever_the_environment_prints_goes_to_standard_error(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    policy = train("CartPole-v1", steps=10, out="run").policy
    command = [sys.executable, "-m", "surefoot", "eval", "run", "--env", "noisy:Noisy-v0", "--json"]
    buffered = environment(PYTHONUNBUFFERED="")
    done = subprocess.run(command, env=buffered, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["returns"] == sf.evaluate(policy).returns
    printed = {"at import", "at exit", "from Python", "from C", "from a child"}
    assert printed <= set(done.stderr.splitlines())


def test_a_warning_about_the_id_is_shown_once(capsys):
    assert main(["train", "CartPole", *QUICK]) == 0
    assert capsys.readouterr().err.count("Warning: Using the latest versioned") == 1
