"""`event.call`: curricula that reach every environment, and outlast resumes and restarts."""

import os
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import SyncVectorEnv
from helpers.compiled_envs import Course
from helpers.envs import Constant
from helpers.runs import Interrupt, Recorder, train, weights

import surefoot as sf
from surefoot.envs.calls import make_call

JOB = {"n_envs": 2, "norm_obs": False, "eval_episodes": 2, "eval_every": 40, "steps": 200}
PPO = sf.PPO(n_steps=20, n_epochs=1)
FORMS = [{}, {"compile_env": False}, {"compile_env": False, "workers": 2}]


class Calls(sf.Hook):
    """Makes the calls in `script` after the updates at their steps."""

    def __init__(self, script, **keywords):
        self.script, self.keywords, self.results = script, keywords, []

    def on_update(self, event):
        if event.steps in self.script:
            self.results.append(event.call(*self.script[event.steps], **self.keywords))


def figures(seen):
    rewards = [set(event.rollout.rewards) for event in seen.of(sf.RolloutEvent)]
    return rewards, [event.evaluation.mean / 7 for event in seen.of(sf.EvaluationEvent)]


@pytest.mark.parametrize("evaluation", [False, True])
@pytest.mark.parametrize(
    ("env", "form"), [*((Course, f) for f in FORMS), (lambda: SyncVectorEnv([Course] * 2), {})]
)
def test_a_call_changes_every_training_environment_and_evaluation_if_asked(env, form, evaluation):
    script = {80: ("set_level", 3, 0.5), 160: ("set_level", 2)}
    calls, seen = Calls(script, evaluation=evaluation), Recorder()
    run = train(env, PPO, hooks=[calls, seen], **JOB | form)
    assert calls.results[0] == [6, 6]
    rewards, evaluated = figures(seen)
    assert rewards == [{1}, {1}, {3.5}, {3.5}, {2}]
    assert evaluated == ([1, 3.5, 3.5, 2, 2] if evaluation else [1] * 5)
    assert run.best is run.policy  # The score on the earlier task no longer counts.


def test_a_compiled_environment_takes_another_type_and_a_shorter_time_limit():
    calls, seen = Calls({40: ("set_level", 0.25), 80: ("set_limit", 2)}), Recorder()
    train(Course, PPO, hooks=[calls, seen], **JOB)
    assert figures(seen)[0][1] == {0.25}
    lengths = seen.of(sf.RolloutEvent)[2].rollout.episode_lengths
    assert set(lengths) == {6, 2}  # The episodes under way were past the new limit.


class Climbs(Constant):
    """`climb` cannot be repeated without effect, draws a number, and shows in each reward."""

    def __init__(self, dies_once=None):
        super().__init__()
        self.level, self.dies_once = 0.0, dies_once

    def climb(self, by):
        self.level += by["by"][0]
        self.gust = self.np_random.random()

    def reset(self, **options):
        self.gust = 0.0
        return super().reset(**options)

    def step(self, action):
        if self.level > 2 and self.dies_once and not self.dies_once.exists():
            self.dies_once.touch()
            os._exit(1)
        observation = super().step(action)[0]
        reward = self.level + self.gust + self.np_random.random()
        return observation, reward, self.t == 47, False, {}


CLIMB = {steps: ("climb", {"by": np.ones(1)}) for steps in range(40, 200, 40)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("env", "script", "form"),
    [
        (Climbs, CLIMB, {}),
        (Climbs, CLIMB, {"workers": 2}),
        (Course, {40: ("set_level", 3, 0.5), 160: ("set_level", 2)}, {}),
    ],
)
def test_a_resumed_run_has_had_the_calls_at_their_steps(env, script, form, tmp_path):
    calls, whole, rest = Calls(script, evaluation=True), Recorder(), Recorder()
    expected = train(env, PPO, hooks=[calls, whole], **JOB)
    with pytest.raises(KeyboardInterrupt):
        train(env, PPO, hooks=[calls, Interrupt(200)], out=tmp_path, **JOB | form)
    resumed = sf.resume(
        tmp_path, env=env, hooks=[Calls(script, evaluation=True), rest], verbose=False
    )
    np.testing.assert_array_equal(weights(resumed.policy), weights(expected.policy))
    assert [part[-1] for part in figures(rest)] == [part[-1] for part in figures(whole)]


def test_a_replaced_worker_has_had_the_calls(tmp_path):
    expected = train(Climbs, PPO, hooks=Calls(CLIMB), **JOB)
    mortal = partial(Climbs, tmp_path / "died")
    with pytest.warns(UserWarning, match="Worker restart 1"):
        run = train(mortal, PPO, hooks=Calls(CLIMB), worker_restarts=1, **JOB)
    np.testing.assert_array_equal(weights(run.policy), weights(expected.policy))


class Gate(Constant):
    action_space, allowed = Discrete(2), 0

    def __init__(self):
        super().__init__()
        self.action_space = Discrete(2)

    def action_masks(self):
        return np.arange(2) == self.allowed

    def allow(self, action):
        self.allowed = action

    def lock(self):
        return threading.Lock()


@pytest.mark.parametrize("env", [Gate, lambda: SyncVectorEnv([Gate] * 2)])
def test_a_mask_that_a_call_changes_holds_from_the_next_step(env):
    seen = Recorder()
    train(env, sf.PPO(n_steps=19), hooks=[Calls({38: ("allow", 1)}), seen], **JOB | {"steps": 76})
    assert [set(event.rollout.actions.flat) for event in seen.of(sf.RolloutEvent)] == [{0}, {1}]


@pytest.mark.parametrize(
    ("env", "call", "form", "message"),
    [
        (Course, ("set_levle", 1), {}, "no method 'set_levle'. Did you mean 'set_level'"),
        (Course, ("level", 1), {}, "no method 'level'"),
        (Course, ("set_level",), {}, r"(?s)failed in set_level.*missing 1 required"),
        (Course, ("reset",), {}, "break the episodes"),
        (Course, ("set_level", print), {}, "cannot take a builtin_function"),
        (Gate, ("lock",), {"workers": 2}, "cannot leave its worker"),
    ],
)
def test_a_call_that_cannot_work_says_why(env, call, form, message):
    with pytest.raises(sf.SurefootError, match=message):
        train(env, PPO, hooks=Calls({40: call}), **JOB | form)


def test_a_call_reaches_a_wrapper_and_an_environment_that_also_evaluates_only_once():
    class Tally(gym.Wrapper):
        count = 0

        def bump(self):
            self.count += 1

    env, job = Tally(Constant()), JOB | {"n_envs": 1}
    train(env, PPO, eval_env=env, hooks=Calls({40: ("bump",)}, evaluation=True), **job)
    assert env.count == 1


def test_arguments_keep_their_types():
    given = [(1, 2.5), {3: [None, "a"], "numpy": True}, np.float32(2), np.eye(2, dtype=np.uint8)]
    call = make_call("f", given, {"limit": float("inf")}, evaluation=False)
    assert repr(call.invoke(lambda *a, **k: (list(a), k))) == repr((given, {"limit": float("inf")}))
