"""Every evaluation gives what one new environment does, playing the episodes in turn."""

import gymnasium as gym
import numpy as np
import pytest
from helpers.compiled_envs import Course
from helpers.envs import Constant
from helpers.runs import Recorder, train

import surefoot as sf


class Weeks(Constant):
    """Each reset moves on to the next week of its data. The pay rises every fourth week."""

    week = -1

    def reset(self, *, seed=None, options=None):
        self.week += 1
        self.reward = float(self.week // 4)
        return super().reset(seed=seed)


class Tape(Constant):
    """Each step reads the next number, and no reset winds it back."""

    def __init__(self):
        super().__init__(length=2)
        self.numbers = iter(range(10**9))

    def step(self, action):
        self.reward = next(self.numbers)
        return super().step(action)


def evaluations(env, **settings):
    recorder, algorithm = Recorder(), sf.PPO(n_steps=10, n_epochs=1)
    job = {"n_envs": 2, "steps": 60, "eval_every": 20, "norm_obs": False, "eval_episodes": 10}
    run = train(env, algorithm, hooks=recorder, **job | settings)
    results = [event.evaluation for event in recorder.of(sf.EvaluationEvent)]
    assert len(results) == 3
    return run.policy, results


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("env", "returns"),
    [(Weeks, [0] * 4 + [5] * 4 + [10] * 2), (Tape, list(range(1, 40, 4)))],
)
def test_an_environment_in_python_starts_each_evaluation_anew(env, returns, workers):
    policy, results = evaluations(env, workers=workers)
    assert [result.returns for result in results] == [returns] * 3
    assert sf.evaluate(policy, env).returns == returns


@pytest.mark.parametrize(
    "form", [{}, {"compile_env": False}, {"workers": 2, "worker_restarts": 1}], ids=str
)
def test_a_field_that_start_counts_up_goes_on_from_episode_to_episode(form):
    """Course's odd episodes succeed. A compiled evaluation has only 64 copies."""
    _, results = evaluations(Course, eval_episodes=70, info_keys="episodes", **form)
    for result in results:
        assert result.info["episodes_last"] == np.mean(range(1, 71))
        assert result.success_rate == 0.5


def test_a_hooks_calls_reach_each_new_evaluation_environment():
    class Lengthen(sf.Hook):
        def on_update(self, event):
            event.call("lengthen", evaluation=True)

    class Growing(Weeks):
        def lengthen(self):
            self.length += 1

    recorder, job = Recorder(), {"n_envs": 1, "steps": 30, "eval_every": 10, "norm_obs": False}
    train(Growing, sf.PPO(n_steps=10), eval_episodes=5, hooks=[Lengthen(), recorder], **job)
    returns = [event.evaluation.returns for event in recorder.of(sf.EvaluationEvent)]
    assert returns == [[0, 0, 0, 0, length] for length in (6, 7, 8)]


def test_an_environment_that_forgets_its_episodes_is_made_only_once():
    made = []

    def make():
        made.append(None)
        return gym.make("CartPole-v1")

    evaluations("CartPole-v1", eval_env=make, compile_env=False, eval_episodes=2)
    with_three = len(made)
    train("CartPole-v1", steps=20, eval_every=20, eval_env=make, compile_env=False)
    assert len(made) == 2 * with_three
