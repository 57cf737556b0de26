"""Evaluation finds out how long episodes are, and whether a policy needs to sample its actions."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from helpers.envs import Constant
from helpers.runs import Interrupt, Recorder, train, weights

import surefoot as sf
from surefoot.cli import main
from surefoot.config.criterion import Criterion
from surefoot.envs.factory import time_limit
from surefoot.rollout import evaluation
from surefoot.training.checkpoints import read_best
from surefoot.training.metrics_log import read_metrics

PPO = sf.PPO(n_steps=50, n_epochs=1)
JOB = {"n_envs": 2, "norm_obs": False, "eval_every": 100, "eval_episodes": 2}


@pytest.fixture
def small_caps(monkeypatch):
    """A hundredth of the real ones."""
    monkeypatch.setattr(evaluation, "DEFAULT_CAP", 100)
    monkeypatch.setattr(evaluation, "TRIAL_CAP", 1000)


def evaluations(seen):
    return [event.evaluation for event in seen.of(sf.EvaluationEvent)]


@pytest.mark.filterwarnings("error")
def test_episodes_of_15000_steps_are_whole_before_training_has_finished_one(tmp_path):
    seen, job = Recorder(), JOB | {"eval_episodes": 1, "steps": 100}
    train(Constant, PPO, env_kwargs={"length": 15_000}, hooks=seen, out=tmp_path, **job)
    assert [(one.returns, one.cut) for one in evaluations(seen)] == [([15_000], [False])]
    env = Constant(15_000)
    assert sf.evaluate(sf.load(tmp_path), env, episodes=1).returns == [15_000]
    assert env.total_steps == 15_000  # The policy knows, so there was no trial.


@pytest.mark.filterwarnings("error")
def test_evaluate_finds_out_what_the_policy_does_not_know(small_caps):
    policy = train(Constant, steps=10).policy
    assert sf.evaluate(policy, Constant(150), episodes=2).lengths == [150, 150]
    assert sf.evaluate(policy, Constant(150), episodes=1, max_steps=120).cut == [True]


@pytest.mark.filterwarnings("ignore:Evaluation episodes were cut")
def test_a_cut_score_is_made_whole_when_training_sees_an_episode_end(small_caps, tmp_path):
    job = JOB | {"steps": 2600, "env_kwargs": {"length": 1200, "reward": -1.0}}
    seen = Recorder()
    train(Constant, PPO, hooks=seen, out=tmp_path / "whole", **job)
    events = seen.of(sf.EvaluationEvent)
    assert [event.evaluation.mean for event in events] == [-100] * 23 + [-1200] * 3
    assert [event.best_mean for event in events] == [-100] * 23 + [-1200] * 3
    rows = read_metrics(tmp_path / "whole/metrics.csv")
    assert [row.get("eval_cut") for row in rows] == [2] * 23 + [None] * 3


@pytest.mark.filterwarnings("ignore:Evaluation episodes were cut")
def test_a_best_policy_that_stays_best_under_a_longer_cap_is_saved_again(small_caps, tmp_path):
    class Pays(Constant):
        """For action 1, and after `turn` steps for action 0."""

        def __init__(self, turn=np.inf):
            super().__init__(1200)
            self.turn = turn

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(action == (self.total_steps < self.turn)), *rest

    seen, ppo = Recorder(), sf.PPO(n_steps=50, n_epochs=2, gamma=0)
    train(lambda: Pays(200), ppo, eval_env=Pays, hooks=seen, out=tmp_path, steps=2400, **JOB)
    last = seen.of(sf.EvaluationEvent)[-1]
    assert (last.evaluation.mean, last.best_mean) == (0, 1200)
    assert read_best(tmp_path, None).score.mean_return == 1200
    assert sf.evaluate(sf.load(tmp_path), Pays, episodes=1).returns == [1200]


def test_an_endless_episode_gets_one_trial_and_a_best_policy(small_caps, tmp_path, capsys):
    env, job = Constant(-1), JOB | {"steps": 400, "out": tmp_path}
    warns = partial(pytest.warns, UserWarning, match="cut at 100 steps")
    with warns(), pytest.raises(KeyboardInterrupt):
        train(lambda: Constant(-1), PPO, eval_env=env, hooks=Interrupt(300), **job)
    with warns():
        sf.resume(tmp_path, env=lambda: Constant(-1), eval_env=env)
    assert env.total_steps == 4 * 2 * 100 + 1000
    assert "Best evaluation: 100.0 ± 0.0, 2 of 2 episodes cut" in capsys.readouterr().out
    command = [
        "eval",
        str(tmp_path),
        "--env",
        "helpers.envs:Constant",
        "--max-steps",
        "3",
        "--json",
    ]
    assert main([*command, "--episodes", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["cut"] == [True]


def test_a_cut_episode_beats_a_whole_one_only_if_it_was_gaining():
    def wins(cut_return, whole_return, has_own_cap=False):
        score = partial(Criterion().score_of, has_own_cap=has_own_cap)
        cut = score(sf.Evaluation([cut_return], [10_000], cut=[True]))
        return Criterion().is_as_good(cut, score(sf.Evaluation([whole_return], [9], cut=[False])))

    assert wins(10_000, 9)
    assert not wins(-10_000, -18_000)
    assert wins(-10_000, -18_000, has_own_cap=True)


def limited(*limits):
    env = Constant(-1)
    for limit in limits:
        env = TimeLimit(env, limit)
    return env


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (partial(limited, 30, 800), 30),
        (partial(limited, 800, 30), 30),
        (limited, None),
        *(
            (partial(gym.make_vec, "CartPole-v1", 2, mode, max_episode_steps=800), 800)
            for mode in ("vector_entry_point", "sync", "async")
        ),
        (partial(gym.make_vec, "CartPole-v1", 2), 500),
        (partial(gym.make_vec, "CartPole-v1", 2, "sync", max_episode_steps=-1), None),
        (lambda: gym.wrappers.vector.ClipReward(SyncVectorEnv([partial(limited, 7)]), 0, 1), 7),
        (partial(SyncVectorEnv, [partial(limited, 7), partial(limited, 9)]), 9),
        (partial(AsyncVectorEnv, [partial(limited, 7), limited]), None),
    ],
)
def test_the_time_limit_is_the_one_that_is_enforced(make, limit):
    env = make()
    assert time_limit(env) == limit
    env.reset()
    env.close()


class Alternate(Constant):
    """It pays for an action other than the last one, which it does not show."""

    def __init__(self, offset=0.0):
        super().__init__(20)
        self.offset, self.last = offset, 0

    def step(self, action):
        observation, _, *rest = super().step(action)
        reward, self.last = self.offset + (action != self.last), action
        return observation, reward, *rest


class Noisy(Constant):
    """Its return is noise, whatever the actions."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.np_random.normal() + 0.01 * action, *rest


AUTO = JOB | {"steps": 600, "deterministic": "auto"}


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_task_with_no_good_deterministic_policy_gets_one_that_samples(offset, tmp_path):
    job = AUTO | {"env_kwargs": {"offset": offset}}
    seen = Recorder()
    run = train(Alternate, PPO, hooks=seen, out=tmp_path / "whole", **job)
    assert evaluations(seen)[-1].mean - 20 * offset > 5
    for policy in (run.policy, run.best, *map(sf.load, tmp_path.glob("whole/*.safetensors"))):
        assert set(policy.predict(np.zeros((50, 1)))) == {0, 1}
        assert sf.evaluate(policy, Alternate).mean - 20 * offset > 7
    assert sf.evaluate(run.best, Alternate, deterministic=True).mean - 20 * offset <= 1

    fixed = train(Alternate, PPO, **job | {"deterministic": True})
    assert fixed.policy.deterministic
    np.testing.assert_array_equal(weights(fixed.policy), weights(run.policy))


def test_a_resumed_run_decides_as_an_unbroken_one(tmp_path):
    class Stateless(Alternate):
        def reset(self, **options):
            self.last = 0
            return super().reset(**options)

    train(Stateless, PPO, out=tmp_path / "whole", **AUTO)
    with pytest.raises(KeyboardInterrupt):
        train(Stateless, PPO, out=tmp_path / "cut", hooks=Interrupt(400), **AUTO)
    sf.resume(tmp_path / "cut", env=Stateless, verbose=False)
    for name in ("best.safetensors", "last.safetensors"):
        assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.parametrize("env", [Alternate(), SyncVectorEnv([Alternate] * 2)])
def test_a_run_on_a_ready_environment_decides_at_its_end(env, tmp_path):
    run = sf.train(env, PPO, steps=600, out=tmp_path, verbose=False)
    assert [one.deterministic for one in (run.policy, run.best, sf.load(tmp_path))] == [False] * 3


def test_with_evaluation_turned_off_no_step_is_added_to_the_budget():
    env = Alternate()
    assert sf.train(env, PPO, steps=600, eval_every=0, verbose=False).policy.deterministic
    assert env.total_steps == 600


@pytest.mark.parametrize("seed", range(4))
def test_noise_does_not_make_a_policy_sample(seed):
    seen = Recorder()
    train(Noisy, PPO, hooks=seen, seed=seed, **AUTO | {"eval_episodes": 1})
    assert all(event.policy.deterministic for event in seen.events)


def test_an_ordinary_task_plays_no_sampled_episodes():
    env = Constant()
    train(Constant, PPO, eval_env=env, **AUTO)
    assert env.total_steps == 6 * 2 * 5


def test_the_commands_follow_the_policy_unless_told_otherwise(tmp_path, capsys):
    env, flags = "test_evaluation:Alternate", ["--steps", "600", "--workers", "1"]
    assert main(["train", env, *flags, "--out", "run"]) == 0
    assert "The policy samples its actions" in capsys.readouterr().out
    assert main(["train", env, *flags, "--out", "fixed", "--deterministic", "--quiet"]) == 0

    def score(*words):
        assert main(["eval", *words, "--env", env, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["mean"]

    assert score("run") == score("fixed", "--stochastic") > 7
    assert score("fixed") == score("run", "--deterministic") <= 1

    def header(*words):
        assert main(["export", *words, "--out", "policy.h"]) == 0
        return (tmp_path / "policy.h").read_text()

    assert header("run") == header("fixed", "--stochastic") != header("fixed")
    assert header("fixed") == header("run", "--deterministic")

    assert main(["compare", env, *flags, "--seeds", "1", "--out", "grid"]) == 0
    head, row = (tmp_path / "grid/results.csv").read_text().splitlines()
    assert head.endswith("seed_0,sampled")
    assert float(row.split(",")[-2]) > 7
