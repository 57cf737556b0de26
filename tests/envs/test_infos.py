"""Success, info keys, recorded numbers, best_by, and evaluation with sampled actions."""

import json
import math
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers.compiled_envs import Course
from helpers.envs import Constant
from helpers.runs import Interrupt, Recorder, train

import surefoot as sf
from surefoot.cli import main
from surefoot.training.metrics_log import read_metrics

SHORT = {"n_envs": 2, "norm_obs": False, "eval_episodes": 3}
PPO = sf.PPO(n_steps=20, n_epochs=1)  # Episodes of 7 steps straddle its rollouts.
FUEL = {"fuel_mean": 4, "fuel_sum": 28, "fuel_max": 7, "fuel_last": 7}


def vector_of_courses(mode):
    def course():
        env = Course()
        env._put_fields_in_info(("fuel",))
        return env

    return SyncVectorEnv([course, course], autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Course, {}),
        (Course, {"compile_env": False}),
        (Course, {"compile_env": False, "workers": 2}),
        *((partial(vector_of_courses, mode), {}) for mode in AutoresetMode),
    ],
)
def test_every_collector_logs_success_and_infos(env, settings, tmp_path):
    seen, job = Recorder(), SHORT | settings | {"steps": 400, "eval_every": 400}
    train(env, PPO, info_keys="fuel", hooks=seen, out=tmp_path, **job)
    row = read_metrics(tmp_path / "metrics.csv")[-1]
    each = row["episodes"] // 2
    assert row["success_rate"] == pytest.approx(math.ceil(each / 2) / each)
    for prefix in ("info", "eval_info"):
        assert {name: row[f"{prefix}/{name}"] for name in FUEL} == FUEL
    assert 0 < row["eval_success_rate"] <= 1
    assert seen.of(sf.RolloutEvent)[-1].info == FUEL


class Reports(Constant):
    """Episode i ends with the info `endings[i]`, and later ones with the last of those."""

    def __init__(self, *endings):
        super().__init__()
        self.endings, self.episodes = endings, -1

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return (
            observation,
            reward,
            True,
            False,
            self.endings[min(self.episodes, len(self.endings) - 1)],
        )


@pytest.mark.parametrize(
    ("endings", "rate"),
    [
        ([{"success": 1.0}, {"success": np.False_}, {}, {"is_success": np.ones(1)}], 0.5),
        ([{"is_success": False, "success": True}], 0),
        ([{"success": "no"}, {"success": [1, 0]}, {"success": None}, None], None),
    ],
)
def test_success_is_read_from_an_episodes_last_info(endings, rate):
    policy = train(Constant, steps=10).policy
    assert sf.evaluate(policy, Reports(*endings), episodes=4).success_rate == rate


def test_episodes_before_the_first_success_count_as_failures(tmp_path):
    env = Reports(*[{}] * 30, {"success": True})
    train(env, PPO, steps=40, norm_obs=False, out=tmp_path)
    first, second = read_metrics(tmp_path / "metrics.csv")
    assert "success_rate" not in first
    assert second["success_rate"] == (env.episodes - 30) / 40


def test_a_key_that_never_appears_gets_a_warning_and_one_that_is_no_number_an_error():
    with pytest.warns(UserWarning, match="'fule', which no step") as caught:
        policy = train(Course, PPO, steps=200, info_keys=["fuel", "fule"], **SHORT).policy
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="'fule'"):
        assert sf.evaluate(policy, Course, info_keys="fule").info == {}
    with pytest.raises(sf.EnvError, match=r"step 1: the info\['fuel'\] is 'full'"):
        train(Reports({"fuel": "full"}), steps=10, info_keys="fuel")


class Counts(sf.Hook):
    def on_update(self, event):
        if event.steps > 100:
            event.record('laps, "so far"', np.float32(event.steps))


def test_a_resumed_run_logs_the_same_and_new_columns_keep_the_old_rows(tmp_path):
    job = SHORT | {"steps": 240, "info_keys": "fuel", "eval_every": 80, "best_by": "success_rate"}
    train(Course, PPO, out=tmp_path / "whole", hooks=Counts(), **job)
    with pytest.raises(KeyboardInterrupt):
        train(Course, PPO, out=tmp_path / "cut", hooks=[Counts(), Interrupt(160)], **job)
    sf.resume(tmp_path / "cut", env=Course, hooks=Counts(), verbose=False)
    whole, cut = (
        [{k: v for k, v in row.items() if "seconds" not in k} for row in read_metrics(path)]
        for path in (tmp_path / "whole/metrics.csv", tmp_path / "cut/metrics.csv")
    )
    assert whole == cut
    assert [row.get('laps, "so far"') for row in cut] == [None, None, 120, 160, 200, 240]
    best = [(tmp_path / run / "best.safetensors").read_bytes() for run in ("whole", "cut")]
    assert best[0] == best[1]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("kl", 1, "Surefoot's own"),
        ("info/x", 1, "Surefoot's own"),
        ("=SUM(A1)", 1, "starts with a letter"),
        ("a\nb", 1, "printable"),
        ("level", "high", "one number"),
    ],
)
def test_what_cannot_be_recorded_is_refused(name, value, message):
    hook = type("Records", (sf.Hook,), {"on_start": lambda _, event: event.record(name, value)})()
    with pytest.raises(sf.SettingError, match=message):
        train(Constant, steps=10, hooks=hook)


@pytest.mark.parametrize(
    ("best_by", "best"),
    [("return", 0), ("success_rate", 2), ("info/cost_last", 3), ("min:info/cost_mean", 1)],
)
def test_best_by_chooses_the_policy_and_the_return_decides_between_equals(best_by, best):
    class Scripted(Reports):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.endings[self.episodes]["pay"], *rest

    figures = [(9, False, 5), (1, True, 2), (3, True, 4), (2, True, 8)]
    scripted = Scripted(
        *(dict(zip(("pay", "success", "cost"), one, strict=True)) for one in figures)
    )
    seen, job = Recorder(), SHORT | {"steps": 160, "eval_every": 40, "eval_episodes": 1}
    env = partial(Reports, {"cost": 0})
    run = train(env, PPO, eval_env=scripted, best_by=best_by, hooks=seen, **job)
    assert run.best is seen.of(sf.EvaluationEvent)[best].policy


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"best_by": "fuel"}, "info/KEY_sum"), ({"best_by": "success_rate"}, "this run has none")],
)
def test_a_best_by_that_cannot_work_is_refused(settings, message):
    with pytest.raises(sf.SettingError, match=message):
        train(Constant, steps=10, **settings)


def test_the_commands_show_success_and_infos(tmp_path, capsys):
    env, flags = (
        "helpers.compiled_envs:Course",
        ["--steps", "200", "--workers", "1", "--info-keys", "fuel"],
    )
    assert main(["train", env, *flags, "--out", "run", "--stochastic"]) == 0
    printed = capsys.readouterr().out
    assert " | success " in printed
    assert "success 50%, fuel_mean 4," in printed
    assert main(["eval", "run", "--env", env, "--json", "--info-keys", "fuel"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["success_rate"], shown["info"]) == (0.5, FUEL)
    assert main(["plot", "run", "--out", "curves.svg"]) == 0
    for title in ("training success rate", "evaluation success rate", "info/fuel_sum"):
        assert title in (tmp_path / "curves.svg").read_text()
    assert main(["compare", env, *flags, "--seeds", "1", "--out", "grid"]) == 0
    head, row = (tmp_path / "grid/results.csv").read_text().splitlines()
    assert head.endswith("success_rate," + ",".join(f"info/{name}" for name in FUEL))
    assert row.endswith("0.5,4.0,28.0,7.0,7.0")
    last_line = (tmp_path / "grid/results.md").read_text().splitlines()[-1]
    assert [cell.strip() for cell in last_line.split("|")[2:4]] == ["info/fuel_last", "7"]


class Alternate(sf.CompiledEnv):
    """It pays for an action other than the last one, which it does not show."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
    max_episode_steps = 1100  # more than one call of a compiled evaluation

    last: int = 0

    def start(self, rng):
        self.last = 0

    def advance(self, action, rng):
        reward, self.last = float(action != self.last), action
        return reward, False

    def observe(self):
        return 0.0


def test_sampled_evaluation_is_seeded_and_the_same_in_each_form():
    job = SHORT | {"steps": 200, "eval_every": 200, "deterministic": False}
    returns = []
    for form in ({}, {"compile_env": False}, {"compile_env": False, "workers": 2}):
        run = train(Alternate, sf.PPO(learning_rate=0), hooks=(seen := Recorder()), **job | form)
        returns.append(seen.of(sf.EvaluationEvent)[0].evaluation.returns)
    assert returns[0] == returns[1] == returns[2]
    assert returns[0] == pytest.approx([550] * 3, abs=70)

    play = partial(sf.evaluate, run.policy, Alternate, episodes=2, max_steps=200)
    assert max(play(deterministic=True).returns) <= 1
    first, second = play(deterministic=False, seed=4).returns
    assert first != second == play(deterministic=False, seed=5).returns[0]
    vector = SyncVectorEnv([Alternate] * 2)
    assert sf.evaluate(run.policy, vector, episodes=2, max_steps=200, deterministic=False).mean > 70
