"""`evaluate` with functions, scenarios, a baseline, limits, a sweep and a report."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from helpers.scenarios import Shop, Tank

import surefoot as sf
from surefoot.cli import main
from surefoot.policy.policy import state_of

DAYS = [{"name": f"day {i}", "price": 1 + i / 10} for i in range(40)]
PRICES = np.array([day["price"] for day in DAYS])
LUCK = np.array([np.random.default_rng(seed).random() for seed in range(40)])


def sell(observation):
    return 1


def wait(observation):
    return 0


def vector_of(env):
    return partial(gym.vector.SyncVectorEnv, [env] * 3)


def untrained(env, **settings):
    return sf.train(env, steps=8, eval_every=0, workers=1, verbose=False, **settings).policy


@pytest.fixture(scope="module")
def policy():
    return untrained(Shop)


@pytest.mark.parametrize("env", [Shop, Shop(), vector_of(Shop)])
def test_both_play_each_scenario_once_with_its_seed(env):
    result = sf.evaluate(sell, env, scenarios=DAYS, baseline=wait, limits={"waste": 3})
    assert result.baseline.returns == pytest.approx(3 * LUCK)
    assert result.difference.by_episode == pytest.approx(3 * PRICES)
    margin = 2.0227 * np.std(3 * PRICES, ddof=1) / np.sqrt(40)
    assert result.difference.interval == pytest.approx((8.85 - margin, 8.85 + margin), abs=1e-3)
    assert (result.difference.won, result.labels[7]) == (1, "day 7")
    assert result.sums("waste") == (3.0 * (LUCK < 0.5)).tolist()
    assert result.limits["waste"].mean == pytest.approx(3 * np.mean(LUCK < 0.5))
    assert result.baseline.limits["waste"][1:] == (0, (0, 0), "within")
    assert result.verdict.startswith("The policy is better than the baseline, and it keeps")


def test_success_and_each_info_figure_have_an_interval():
    class Judged(Shop):
        def step(self, action):
            *results, info = super().step(action)
            return *results, info | {"success": self.price < 1.95, "price": self.price}

    result = sf.evaluate(sell, Judged, scenarios=DAYS, info_keys="price")
    assert result.success_interval == pytest.approx((0.1325, 0.4152), abs=1e-3)  # of 10 in 40
    assert result.info_intervals["price_last"] == pytest.approx((2.576, 3.324), abs=1e-3)
    assert result.infos[10] == {"price_mean": 2, "price_sum": 6, "price_max": 2, "price_last": 2}


def test_a_long_scenario_is_played_to_its_end(monkeypatch):
    class Long(Shop):
        def step(self, action):
            return *super().step(action)[:2], self.step_count == self.price, False, {}

    monkeypatch.setattr("surefoot.rollout.evaluation.DEFAULT_CAP", 10)
    days = [{"price": 2}, {"price": 50}]
    assert sf.evaluate(wait, Long, scenarios=days).lengths == [2, 50]


@pytest.mark.parametrize("env", [Shop, vector_of(Shop)])
def test_a_function_and_a_policy_that_act_alike_tie(env, policy):
    result = sf.evaluate(policy, env, episodes=7, seed=3, baseline=policy.predict)
    assert result.returns == result.baseline.returns
    assert "not shown to be better" in result.verdict
    assert "includes 0" in result.verdict


@pytest.mark.parametrize("env", [Shop, vector_of(Shop)])
def test_a_class_gets_an_instance_for_each_episode(env):
    class Once:
        has_sold = False

        def __call__(self, observation):
            action, self.has_sold = int(not self.has_sold), True
            return action

    assert sf.evaluate(Once, env, episodes=7).returns == pytest.approx(3 * LUCK[:7] + 1)


@pytest.mark.parametrize("copies", [None, 3])
def test_a_function_gets_masks_and_pictures(copies):
    class Masked(Shop):
        observation_space = Box(0, 255, (8, 8, 3), np.uint8)

        def observe(self):
            return np.full((8, 8, 3), 7, np.uint8)

        def action_masks(self):
            return [False, True]

        def step(self, action):
            assert action == 1
            return super().step(action)

    def first_allowed(picture, action_masks):
        assert (picture.dtype, picture.max()) == (np.uint8, 7)
        return int(action_masks.argmax())

    result = sf.evaluate(first_allowed, vector_of(Masked) if copies else Masked, episodes=4)
    assert result.returns == pytest.approx(3 * LUCK[:4] + 3)


def test_a_baseline_has_the_policys_task_but_not_its_encoding():
    class Hidden(Shop):
        observation_space = Dict(seen=Shop.observation_space, luck=Box(0, 1, (1,)))

        def observe(self):
            return {"seen": super().observe(), "luck": np.float32([self.luck])}

    def rule(observation):
        assert (observation["seen"].shape, observation["luck"].shape) == ((2,), (1,))
        return 0

    own = untrained(Hidden, network=sf.MLP(critic_only=["luck"]), frame_stack=2)
    other = untrained(Hidden, wrappers="FlattenObservation, TimeLimit(2)")
    assert sf.evaluate(own, Hidden, baseline=rule).baseline.lengths == [3] * 10
    assert sf.evaluate(other, Hidden, baseline=rule).baseline.lengths == [2] * 10
    assert sf.evaluate(other, Hidden, baseline=other).difference.interval == (0, 0)
    paired = sf.evaluate(rule, Hidden, baseline=own)
    assert paired.baseline.returns == sf.evaluate(own, Hidden).returns


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ("waste=0.1", "but it breaks the limit on waste"),
        ("waste=1.1", "but it probably breaks the limit on waste.*includes the limit"),
        ("waste=1.6", "but it is not shown to keep the limit on waste.*includes the limit"),
        ("waste=3,wsate=3", "but it could not be checked against the limit on wsate"),
    ],
)
def test_a_policy_is_called_better_only_within_its_limits(limits, words):
    verdict = sf.evaluate(sell, Shop, scenarios=DAYS, baseline=wait, limits=limits).verdict
    assert re.search(words, verdict)
    assert "is better" not in verdict


def test_a_policys_own_limits_are_checked_and_an_absent_key_is_not_within(policy):
    limited = sf.Policy(replace(state_of(policy), limits={"fuel": 1.0, "waste": 2.0}))
    checks = sf.evaluate(limited, Shop, limits={"waste": 5}, baseline=sell).limits
    assert (checks["fuel"].status, checks["fuel"].within) == ("absent", False)
    assert (checks["waste"].limit, checks["waste"].within) == (5, True)


def test_a_sweep_changes_an_argument_a_column_or_a_field():
    sweep = {"fee": [0, 5], "price": np.array([2, 4])}
    points = sf.evaluate(sell, Shop, scenarios=DAYS, baseline=wait, sweep=sweep).sweep
    assert [own.difference.mean for *_, own in points] == pytest.approx([8.85, -6.15, 6, 12])
    assert "lower return" in points[1].evaluation.verdict

    low, high = sf.evaluate(lambda _: 0.0, Tank, sweep="level=1,2").sweep  # which `start` draws
    assert high.evaluation.mean - low.evaluation.mean == pytest.approx(3)
    with pytest.raises(sf.EnvError, match=r"with hour=1.*overwritten"):
        sf.evaluate(lambda _: [0.0], Tank, sweep="hour=1,2")
    with pytest.warns(UserWarning, match="Every value of fee gave the same"):
        sf.evaluate(wait, Shop, sweep="fee=1,2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": None}, "names no environment"),
        ({"baseline": lambda _: 1 / 0}, "(?s)The baseline failed.*ZeroDivisionError"),
        ({"policy": lambda _: 7}, "The policy returned 7"),
        ({"baseline": 3}, "baseline must be"),
        ({"baseline": "rule.py"}, "Name the function"),
        ({"scenarios": DAYS, "episodes": 5}, "leave out episodes"),
        ({"sweep": "fee"}, "sweep must be"),
        ({"sweep": "fees=1"}, "(?s)with fees=1.*fees"),
        ({"report": "out.pdf"}, r"\.html"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(sf.SurefootError, match=message):
        sf.evaluate(**{"policy": sell, "env": Shop} | arguments)


def test_the_command_prints_it_all_and_writes_a_page_in_which_text_stays_text(capsys, policy):
    Path("rule.py").write_text("def sell(observation):\n    return 1\n")
    Path("days.csv").write_text("name,price\n<script>\x1b[2J,1\nb,2\nc,4\n")
    policy.save("old.safetensors")
    command = ["eval", "rule.py:sell", "--env", "helpers.scenarios:Shop", "--sweep", "fee=0,9"]
    command += ["--baseline", "old.safetensors", "--scenarios", "days.csv"]
    command += ["--limits", "waste=0,fuel=1"]
    assert main([*command, "--report", "out.html"]) == 0
    printed, page = capsys.readouterr().out, Path("out.html").read_text(encoding="utf-8")
    assert "\x1b" not in printed + page
    assert "&lt;script&gt;" in page
    assert not re.search("<script|http|src=", page)

    assert main([*command, "--json"]) == 0
    data = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert data["returns"] == pytest.approx(3 * np.add(LUCK[:3], [1, 2, 4]))
    assert data["limits"]["fuel"]["within"] is False
    assert [point["value"] for point in data["sweep"]] == [0, 9]
    assert data["verdict"] in " ".join(printed.split())
    assert data["verdict"].partition(". ")[0] in page
