"""Wildcards and nested keys in `info_keys`, a number's four figures, and showing many numbers."""

import math
import shutil
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from helpers import FIXTURES, simulators
from helpers.compiled_envs import Course
from helpers.envs import Constant, Terms
from helpers.runs import Interrupt, Recorder, train
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.cli import main
from surefoot.envs.infos import numbers_in
from surefoot.report.text import by_name
from surefoot.rollout import summaries
from surefoot.rollout.summaries import Summaries
from surefoot.training.metrics_log import read_metrics

SHORT = {"n_envs": 2, "norm_obs": False, "eval_episodes": 3}
PPO = sf.PPO(n_steps=20, n_epochs=1)  # Episodes of 7 steps straddle its rollouts.

step_values = st.dictionaries(st.sampled_from("abc"), st.integers(-9, 9))


@given(st.lists(step_values, min_size=1, max_size=12), st.data())
def test_an_episodes_figures_are_the_same_wherever_it_is_cut(steps, data):
    cuts = sorted(data.draw(st.sets(st.integers(1, len(steps)))) | {len(steps)})
    summary = Summaries.empty(1)
    for start, end in zip([0, *cuts], cuts, strict=False):
        part = steps[start:end]
        names = {name for step in part for name in step}
        numbers = {name: np.array([step.get(name, math.nan) for step in part]) for name in names}
        own = Summaries.of_segments(np.zeros(len(part)), numbers, np.array([len(part)]))
        summary = summary.followed_by(own)
    given = {name: [step[name] for step in steps if name in step] for name in "abc"}
    assert by_name(summary.figures(["*"])) == {
        name: {"mean": sum(own) / len(own), "sum": sum(own), "max": max(own), "last": own[-1]}
        for name, own in given.items()
        if own
    }


INFO = {
    "r_a": 1,
    "r_text": "no number",
    "r[0]": 2,
    "r0": 3,
    "_r_a": True,
    "line\nbreak": 4,
    "terms": {"r_b": np.float32(5), "pose": np.zeros(3), 7: {"deep": np.ones(1)}},
    "flat.dot": 6,
}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("r_*", {"r_a": 1}),
        ("*r_*", {"r_a": 1, "terms.r_b": 5}),
        ("r[0]", {"r[0]": 2}),
        ("r?", {}),
        ("_r_a", {"_r_a": 1}),
        ("terms", {"terms.r_b": 5, "terms.7.deep": 1}),
        ("ter*", {"terms.r_b": 5, "terms.7.deep": 1}),
        ("term", {}),
        ("terms.r_b", {"terms.r_b": 5}),
        ("*.deep", {"terms.7.deep": 1}),
        ("flat.dot", {"flat.dot": 6}),
        ("r_a.x", {}),
        ("*", {"r_a": 1, "r[0]": 2, "r0": 3, "terms.r_b": 5, "terms.7.deep": 1, "flat.dot": 6}),
    ],
)
def test_what_a_key_chooses(key, expected):
    assert numbers_in(INFO, (key,)) == expected


def vector(mode, wrapper=lambda env: env):
    return wrapper(SyncVectorEnv([Terms] * 2, autoreset_mode=mode))


KEYS = "terms, r_*"
FIGURES = {
    "terms.legs.left": {"mean": -4, "sum": -28, "max": -1, "last": -7},
    "terms.speed": {"mean": 4, "sum": 28, "max": 7, "last": 7},
    "r_end": {"mean": 9, "sum": 9, "max": 9, "last": 9},
    "r_odd": {"mean": 4, "sum": 16, "max": 7, "last": 7},
}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Terms, {}),
        (Terms, {"workers": 2}),
        *((partial(vector, mode), {}) for mode in AutoresetMode),
        *((partial(vector, mode, DictInfoToList), {}) for mode in AutoresetMode),
    ],
)
def test_every_collector_finds_nested_and_late_numbers(env, settings):
    seen, job = Recorder(), SHORT | settings | {"steps": 120, "eval_every": 120}
    train(env, PPO, info_keys=KEYS, hooks=seen, **job)
    (evaluation,) = (event.evaluation for event in seen.of(sf.EvaluationEvent))
    for info in (seen.of(sf.RolloutEvent)[-1].info, evaluation.info):
        assert list(by_name(info).items()) == list(FIGURES.items())


def test_a_dicts_flags_hold_for_the_numbers_in_it():
    """Gymnasium's wrapper gives 0 for the episodes that go on, and flags only the dict."""
    policy = train(Terms, steps=10).policy
    envs = SyncVectorEnv([Terms, partial(Terms, length=3)])
    score = sf.evaluate(policy, RecordEpisodeStatistics(envs), episodes=2, info_keys="episode.l")
    assert score.info["episode.l_mean"] == (7 + 3) / 2


@pytest.mark.parametrize("compile_env", [True, False])
def test_a_wildcard_chooses_a_compiled_environments_fields(compile_env):
    seen = Recorder()
    train(Course, PPO, steps=80, info_keys="f*,t", hooks=seen, compile_env=compile_env, **SHORT)
    burnt = {"mean": 4, "sum": 28, "max": 7, "last": 7}
    assert by_name(seen.of(sf.RolloutEvent)[-1].info) == {"fuel": burnt, "t": burnt}


class NestedTensors(simulators.TensorVectorEnv):
    def info(self):
        clock = self.episode_length_buf.clone()
        late = {"clock": clock, "_clock": clock > 2}
        return {"terms": {"late": late, "place": self.x, "rate": 0.1}, "_terms": clock < 5}


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_tensors_may_be_nested(mode, engine):
    seen, env = Recorder(), NestedTensors(mode, push=0.0)
    train(env, PPO, steps=200, info_keys="*", hooks=seen, engine=engine, norm_obs=False)
    expected = {"mean": 3.5, "sum": 7, "max": 4, "last": 4}
    assert by_name(seen.of(sf.RolloutEvent)[-1].info) == {"terms.late.clock": expected}


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_wildcard_chooses_from_a_vec_envs_log(engine):
    seen = Recorder()
    train(simulators.Legged(), PPO, steps=200, info_keys="*/*", hooks=seen, engine=engine)
    info = by_name(seen.of(sf.RolloutEvent)[-1].info)
    assert {name: own["mean"] for name, own in info.items()} == {
        "Curriculum/push": 0.5,
        "Metrics/two": 2,
    }


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Terms, {"info_keys": "r_*,rew*"}, r"'rew\*', which matched nothing.* r_end, r_odd, terms"),
        (Course, {"info_keys": "lev*"}, "are: bonus, episodes, fuel, is_success, noise, t\\."),
        (Terms, {"best_by": "info/r_*_mean", "eval_every": 10}, "has a wildcard"),
    ],
)
def test_a_wildcard_that_cannot_work_is_refused_before_the_run(env, settings, message, tmp_path):
    with pytest.raises(sf.SettingError, match=message):
        train(env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_wildcard_may_match_only_at_an_episodes_end_and_a_ready_env_gets_no_trial():
    with pytest.warns(UserWarning, match="which no step"):  # The run ends before any episode.
        train(partial(Terms, length=3_000), steps=16, info_keys="r_*,*end")
    env = Terms()
    with pytest.warns(UserWarning, match=r"'rew\*', which no step"):
        train(env, PPO, steps=20, info_keys="rew*")
    assert env.total_steps == 20


def test_best_by_warns_of_a_dict():
    with pytest.warns(UserWarning, match="'terms' is a dict"):
        train(Terms, PPO, steps=40, eval_every=40, best_by="info/terms_mean", **SHORT)


def rows_of(folder):
    rows = read_metrics(folder / "metrics.csv")
    return [{name: row[name] for name in row if "seconds" not in name} for row in rows]


class Promotes(sf.Hook):
    def on_update(self, event):
        if event.steps == 80:
            event.call("set_extras", 1)


@pytest.mark.parametrize("cut_at", [80, 160])
def test_a_number_that_comes_late_in_the_run_is_logged_and_resumes_exactly(cut_at, tmp_path):
    job = SHORT | {"steps": 200, "info_keys": KEYS, "eval_every": 80}
    job["best_by"] = "min:info/terms.legs.left_max"
    train(Terms, PPO, out=tmp_path / "whole", hooks=Promotes(), **job)
    with pytest.raises(KeyboardInterrupt):
        train(Terms, PPO, out=tmp_path / "cut", hooks=[Interrupt(cut_at), Promotes()], **job)
    sf.resume(tmp_path / "cut", env=Terms, hooks=Promotes(), workers=2, verbose=False)
    rows = rows_of(tmp_path / "whole")
    assert rows == rows_of(tmp_path / "cut")
    assert [row.get("info/r_extra_0_last") for row in rows] == [None, None, 7, 7, 7]


def test_a_run_with_only_sums_and_last_values_resumes_and_gains_the_other_figures(tmp_path):
    """It stopped 5 steps into its episodes, so their means and highest values are unknown."""
    folder = shutil.copytree(FIXTURES / "v5/infos/course", tmp_path / "run")
    old, seen = rows_of(folder), Recorder()
    with pytest.warns(UserWarning, match="'absent', which no step"):
        sf.resume(folder, env=Course, steps=160, hooks=seen, verbose=False)
    rows = rows_of(folder)
    assert rows[: len(old)] == old
    assert "info/fuel_mean" not in old[-1]
    burnt = {"mean": 4, "sum": 28, "max": 7, "last": 7}
    for name in ("t", "fuel"):
        assert {figure: rows[-1][f"info/{name}_{figure}"] for figure in burnt} == burnt
    assert seen.of(sf.RolloutEvent)[0].info["noise_last"] == pytest.approx(0.5, abs=0.25)


def test_names_beyond_the_limit_are_left_out_with_a_warning():
    class Orders(Constant):
        count = 0

        def step(self, action):
            self.count += 1
            return *super().step(action)[:4], {f"order_{self.count}": 1}

    seen = Recorder()
    with pytest.warns(UserWarning, match="no further ones") as caught:
        train(Orders(), sf.PPO(n_steps=300), steps=900, info_keys="order_*", hooks=seen)
    names = by_name(seen.of(sf.RolloutEvent)[-1].info)
    assert (len(caught), len(names)) == (1, summaries.MOST_NAMES)
    assert "order_1" in names


def test_many_numbers_stay_readable(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    env = "helpers.envs:Terms"
    flags = ["--env-kwargs", '{"extras": 16}', "--info-keys", KEYS, "--workers", "1"]
    evaluated = ["--eval-every", "100", "--n-steps", "10", "--best-by", "info/r_odd_max"]
    assert main(["train", env, *flags, "--steps", "400", *evaluated, "--out", "run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(len(line) for line in lines if str(tmp_path) not in line) <= 100
    assert len(lines) < 55
    assert any("Evaluation at" in line and "r_odd_max 7" in line for line in lines)
    assert any("r_extra_15" in line for line in lines[lines.index("  Means per step:") :][:8])
    assert ["terms.speed", "4", "28.0", "7", "7"] in [line.split() for line in lines]

    assert main(["eval", "run", "--env", env, "--info-keys", "terms.*"]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[-3:]] == [
        ["info", "mean", "sum", "max", "last"],
        ["terms.legs.left", "-4", "-28.0", "-1", "-7"],
        ["terms.speed", "4", "28.0", "7", "7"],
    ]

    assert main(["plot", "run", "--out", "curves.svg"]) == 0
    drawn = (tmp_path / "curves.svg").read_text()
    assert (drawn.count("_mean<"), drawn.count("_max<"), drawn.count("_sum<")) == (20, 1, 0)
