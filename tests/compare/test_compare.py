"""`surefoot compare`."""

import csv
import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import FIXTURES
from helpers.runs import train, weights
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.cli import main
from surefoot.compare.grid import make_jobs, varied
from surefoot.compare.schedule import run_all, score_of
from surefoot.config.file import parse_table
from surefoot.config.run import resolve
from surefoot.maths.intervals import confidence_interval, interquartile_mean


def test_the_interquartile_mean_ignores_the_outer_quarters():
    assert interquartile_mean(np.array([1000, 3, -1000, 4, 5, 900, 8, -7])) == 5
    assert interquartile_mean(np.array([1, 2, 6])) == 3


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (10, 2.262), (10_000, 1.960)])
def test_the_interval_has_the_tabulated_t(count, t):
    scores = np.random.default_rng(1).normal(5, 2, count)
    error = scores.std() / np.sqrt(count - 1)
    ends = (np.array(confidence_interval(scores)) - scores.mean()) / error
    assert ends == pytest.approx([-t, t], abs=1e-3)


def test_a_grid_is_every_combination():
    assert varied("actor-layers=[8,8], [4]") == ("actor-layers", ["[8,8]", "[4]"])
    table = {"envs": ["A", "B"], "seeds": "4-5", "grid": {"gamma": [0.5, 0.6]}, "steps": "1k"}
    jobs = make_jobs(table | {"variants": {"mine": {"n-epochs": 2}, "other": {"algo": "trpo"}}})
    assert len({job[:3] for job in jobs}) == len(jobs) == 16
    assert jobs[-1][:3] == ("B", "other gamma=0.6", 5)
    assert {"algo": "trpo", "gamma": "0.6", "steps": "1000"}.items() <= jobs[-1].identity().items()


@given(
    st.lists(st.text(min_size=1).map(str.strip).filter(bool), min_size=1, max_size=3, unique=True)
)
def test_any_names_get_folders_of_their_own_inside_the_output(tmp_path_factory, names):
    out = tmp_path_factory.getbasetemp()
    jobs = make_jobs({"envs": ["../.."], "seeds": 1, "variants": {name: {} for name in names}})
    folders = {job.folder(out).resolve().relative_to(out) for job in jobs}
    assert [len(folder.parts) for folder in folders] == [3] * len(names)


def test_new_runs_match_those_that_an_earlier_release_made(tmp_path):
    old, *new = make_jobs({"env": "Pendulum-v1", "seeds": 2, "grid": {"ent_coef": [0, 0.1]}})
    (folder := old.folder(tmp_path)).mkdir(parents=True)
    shutil.copy(FIXTURES / "v4/ppo-soap/config.toml", folder)
    (folder / "job.json").write_text(json.dumps(old.identity()))
    (folder / "last.safetensors").touch()
    new += make_jobs({"env": "Pendulum-v1", "seeds": 1, "variants": {"own": {"gamma": 0.5}}})
    started = []
    run_all(new, tmp_path, lambda job, *_: started.append(job.table), 1, print)
    assert [table["gamma"] for table in started] == [0.975] * 3 + [0.5]
    for table in started:
        algorithm, network, run = parse_table(table)
        used = resolve(run, algorithm, network).algorithm
        assert (used.gae_lambda, used.max_kl_ratio, used.max_rollout_steps) == (0.9, None, None)
        assert (used.finite_horizon, used.count_forced_steps) == (False, True)


def test_a_new_variant_gets_the_trust_region_that_the_comparison_began_with(tmp_path):
    old, new = make_jobs({"env": "A", "algo": "trpo", "seeds": 1, "grid": {"gamma": [0.9, 0.8]}})
    (folder := old.folder(tmp_path)).mkdir(parents=True)
    (folder / "config.toml").write_text("format_version = 5\ncg_damping = 0.1\ntarget_kl = 0.025")
    (folder / "job.json").write_text(json.dumps(old.identity()))
    (folder / "last.safetensors").touch()
    started = []
    run_all([new], tmp_path, lambda job, *_: started.append(job.table), 1, print)
    assert [started[0][name] for name in ("cg_damping", "target_kl", "gamma")] == [0.1, 0.025, 0.8]


def test_a_long_comparison_keeps_the_sizes_that_it_began_with(tmp_path):
    table = {"env": "A", "steps": "10M", "seeds": 2, "grid": {"gamma": [0.9, 0.8]}}
    old, *new = make_jobs(table)
    (folder := old.folder(tmp_path)).mkdir(parents=True)
    sizes = {"n_envs": 8, "n_steps": 256, "batch_size": 256, "n_epochs": 8}
    lines = ["format_version = 5", *(f"{name} = {value}" for name, value in sizes.items())]
    (folder / "config.toml").write_text("\n".join(lines))
    (folder / "job.json").write_text(json.dumps(old.identity()))
    (folder / "last.safetensors").touch()
    started = []
    run_all(new, tmp_path, lambda job, *_: started.append(job.table), 1, print)
    assert [{name: table[name] for name in sizes} for table in started] == [sizes] * 3


def test_a_variant_with_its_own_longest_rollout_does_not_fix_anothers_length(tmp_path):
    variants = {"short": {"max_rollout_steps": 4096}, "usual": {}}
    old, new = make_jobs({"env": "A", "seeds": 1, "variants": variants})
    (folder := old.folder(tmp_path)).mkdir(parents=True)
    (folder / "config.toml").write_text("n_steps = 256\nmax_rollout_steps = 4096")
    (folder / "job.json").write_text(json.dumps(old.identity()))
    (folder / "last.safetensors").touch()
    started = []
    run_all([new], tmp_path, lambda job, *_: started.append(job.table), 1, print)
    assert "n_steps" not in started[0]  # which would turn the lengthening off


def test_a_failure_stops_nothing_and_finished_runs_are_kept(tmp_path, capsys):
    text = 'envs = ["Pendulum-v1"]\nsteps = 600\nepisodes = 2\n[variants."=1|2"]\ngamma = 0.9\n'
    (tmp_path / "c.toml").write_text(text + "[variants.broken]\nenv_kwargs = {mass = 1}")
    assert main(["compare", "--config", "c.toml", "--seeds", "2", "--out", "out"]) == 1
    output, error = capsys.readouterr()
    assert "2 of 4 runs failed" in error
    assert "FAILED. Error: Cannot make" in output
    assert r"=1\|2" in (tmp_path / "out/results.md").read_text()
    good, broken = csv.DictReader(
        (tmp_path / "out/results.csv").read_text("utf-8-sig").splitlines()
    )
    assert (good["variant"], broken["failed"], broken["mean"]) == ("'=1|2", "2", "")
    policies = [train("Pendulum-v1", sf.PPO(gamma=0.9), steps=600, seed=s).policy for s in (0, 1)]
    scores = sorted(sf.evaluate(one, episodes=2, seed=1000).mean for one in policies)
    found = [float(good[name]) for name in ("ci_low", "ci_high", "mean")]
    assert found == pytest.approx([*confidence_interval(np.array(scores)), np.mean(scores)])
    assert (tmp_path / "out/curves.png").stat().st_size > 10_000

    (tmp_path / "c.toml").write_text(text.replace("600", '"0.6k"'))
    assert main(["compare", "--config", "c.toml", "--seeds", "2", "--out", "out"]) == 0
    assert "of which 0 are still to do" in capsys.readouterr().out
    assert main(["compare", "--config", "c.toml", "--out", "out", "--steps", "700"]) == 1
    assert "whose steps is 600" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_a_broken_comparison_resumes(tmp_path):
    words = ["compare", "CartPole-v1", "--steps", "60k", "--seeds", "1", "--episodes", "1"]
    words += ["--preset", "paper"]
    folder = tmp_path / "runs/compare/CartPole-v1/ppo/seed-0"
    with subprocess.Popen([sys.executable, "-m", "surefoot", *words]) as process:
        while not list(folder.glob("events*")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, (folder / "score.json").exists()) == (143, False)
    assert main(words) == 0
    expected = train("CartPole-v1", steps=60_000, preset="paper").policy
    np.testing.assert_array_equal(weights(sf.load(folder)), weights(expected))
    assert len(list(folder.glob("events*"))) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Name one or more"),
        ("A --vary gama=1,2", "Did you mean 'gamma'"),
        ("A --vary gamma=0.5,2", "from 0 to 1"),
        ("A --vary gamma", "like gamma="),
        ("A --algo ppo,trpo --clip-range 0.1", "not of trpo"),
        ("A --vary seed=1,2", "give seeds"),
        ("A --seeds 0", "as a count"),
        ("A B --seeds 9000", "the limit is 10,000"),
    ],
)
def test_a_mistake_is_refused_before_any_run(flags, message, capsys, tmp_path):
    assert main(["compare", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["{}", '{"mean": null}', "[" * 3000], ids=lambda text: text[:4])
def test_a_damaged_score_is_named(text, tmp_path):
    (job,) = make_jobs({"envs": ["A"], "seeds": 1})
    job.folder(tmp_path).mkdir(parents=True)
    (job.folder(tmp_path) / "score.json").write_text(text)
    with pytest.raises(sf.FileError, match=r"score\.json.*Remove it"):
        score_of(job, tmp_path)
