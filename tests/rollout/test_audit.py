"""The audit stops a compiled run that is not its Python form, and changes nothing in any other."""

import os

import compiled_env
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco.walker2d_v5 import Walker2dEnv
from helpers.compiled_envs import FAULT_AT, NAN_REWARD, Cart, Course, Ring, copies_of
from helpers.envs import HAS_TWINS
from helpers.runs import Recorder, train, weights

import surefoot as sf
from surefoot.envs.calls import EnvCall
from surefoot.envs.compiled.comparison import Comparison
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.rollout import audit

SHORT = sf.PPO(n_steps=200, n_epochs=1)
NEEDS_TWINS = pytest.mark.skipif(not HAS_TWINS, reason="the twins follow Gymnasium 1.4")


@pytest.fixture(autouse=True)
def no_time_limit(monkeypatch):
    """The sample then follows from the rollouts alone, however slow the machine is."""
    monkeypatch.setattr(audit, "HEAD_START", 1e9)


class Edit(sf.Hook):
    """Replaces a class's attribute once it is compiled, so that only the Python form has that."""

    def __init__(self, monkeypatch, owner, name, value, after=0):
        self.edit = lambda: monkeypatch.setattr(owner, name, value)
        self.after = after

    def on_start(self, event):
        if event.steps >= self.after:
            self.edit()

    on_update = on_start


def followed_by(method, change):
    def changed(self, *arguments):
        return change(self, method(self, *arguments))

    return changed


def test_a_difference_past_the_trial_stops_the_run_before_it_is_learnt(monkeypatch, tmp_path):
    hooks = [Edit(monkeypatch, Cart, "fault", NAN_REWARD), recorder := Recorder()]
    what = r"after advance, reward is -\d.* when compiled, and nan in Python.\n.*compile_env=False"
    with pytest.raises(sf.EnvError, match=f"^Environment 0, step {FAULT_AT}: {what}"):
        train(Cart, SHORT, n_envs=2, steps=2000, hooks=hooks, out=tmp_path)
    assert not recorder.rollouts
    assert (tmp_path / "last.safetensors").exists()


def push(env, result):
    env.speeds[1] *= 1.001
    return result


def count(env, result):
    env.lifetime += 2
    return result


def draw(env, result):
    env.np_random.random()
    return result


@pytest.mark.parametrize(
    ("env", "method", "change", "message"),
    [
        (Cart, "advance", push, r"after advance, self\.speeds\[1\] is"),
        (Cart, "advance", count, r"self\.lifetime is 1 when compiled, and 3 in Python"),
        (Cart, "start", count, r"after start, self\.lifetime is"),
        (Cart, "advance", draw, "advance draws other numbers from rng"),
        (Cart, "advance", lambda _, got: (got[0], False), "terminated is True when compiled"),
        (Cart, "advance", lambda *_: 1 / 0, r"(?s)raises ZeroDivisionError.*test_audit\.py"),
        (Ring, "observe", lambda *_: 2, r"observation\[0\] is [3-6]"),
        (Ring, "action_masks", lambda *_: (True,) * 3, r"after action_masks, mask\[\d\] is False"),
    ],
)
def test_the_error_names_what_differs(env, method, change, message, monkeypatch):
    edit = Edit(monkeypatch, env, method, followed_by(getattr(env, method), change))
    with pytest.raises(sf.EnvError, match=message):
        train(env, sf.PPO(n_steps=1 if change is count else 200), n_envs=1, steps=200, hooks=edit)


@pytest.mark.parametrize("method", ["advance", "start"])
def test_an_episodes_end_and_the_next_start_are_audited_late_in_a_run(method, monkeypatch):
    """Of 2,000 steps, one ends an episode. Nothing else sets it apart."""

    def at_the_end(env, result):
        env.noise += env.t in (0, 1999)
        return result

    changed = followed_by(getattr(Course, method), at_the_end)
    edit = Edit(monkeypatch, Course, method, changed, after=9000)
    kwargs = {"length": 1999, "max_episode_steps": 5000}
    with pytest.raises(sf.EnvError, match=rf"step 9995: after {method}, self\.noise"):
        train(Course, SHORT, n_envs=1, steps=13_000, env_kwargs=kwargs, hooks=edit, norm_obs=False)


def test_the_steps_after_a_hooks_call_are_audited(monkeypatch):
    """The one step that differs is unremarkable, and comes after thousands like it."""

    class Promote(sf.Hook):
        def on_update(self, event):
            if event.steps == 7000:
                event.call("set_level", 1, 1e-9)

    def once(env, result):
        env.noise += env.bonus > 0 and (env.episodes, env.t) == (1003, 3)
        return result

    edit = Edit(monkeypatch, sf.CompiledEnv, "step", followed_by(Course.step, once))
    with pytest.raises(sf.EnvError, match=r"step 7017: after advance, self\.noise"):
        train(Course, SHORT, n_envs=1, steps=8000, hooks=[edit, Promote()], norm_obs=False)


def test_evaluation_is_audited_too(monkeypatch):
    changed = followed_by(Course.step, lambda _, got: (got[0], 2.0, *got[2:]))
    edit = Edit(monkeypatch, sf.CompiledEnv, "step", changed, after=200)
    with pytest.raises(sf.EnvError, match=r"^In evaluation: .*reward is 1\.0 when compiled, and 2"):
        train(Course, SHORT, n_envs=1, steps=200, eval_every=200, hooks=edit, norm_obs=False)


def test_a_difference_in_a_worker_process_is_not_hidden_by_a_restart():
    trainer = os.getpid()

    def make():
        if os.getpid() != trainer:
            sf.CompiledEnv._observation = lambda env: np.zeros(4)
        return Cart()

    with pytest.raises(sf.EnvError, match=r"^Environment 0, step \d+: after \w+, observation") as e:
        train(make, SHORT, n_envs=1, steps=400, worker_restarts=2)
    assert "worker_restarts" not in str(e.value)


@NEEDS_TWINS
def test_a_twin_is_audited_against_gymnasiums_task(monkeypatch):
    edit = Edit(monkeypatch, Walker2dEnv, "control_cost", lambda *_: 0.0, after=400)
    with pytest.raises(sf.EnvError, match="after advance, reward is"):
        train("Walker2d-v5", SHORT, n_envs=1, steps=1000, hooks=edit, norm_obs=False)


def test_rounding_is_no_difference_even_where_it_is_all_that_is_left(monkeypatch):
    def in_float32(env, result):
        env.x = float(np.float32(env.x))
        return (result[0] + 4.0) - 4.0, result[1]

    edit = Edit(monkeypatch, Cart, "advance", followed_by(Cart.advance, in_float32))
    assert train(Cart, SHORT, n_envs=4, steps=8000, hooks=edit).steps == 8000


def test_rounding_that_tips_a_comparison_only_by_chance_is_no_difference(monkeypatch):
    """The Python form gives the compiled reward for one state in five, by its last bits."""

    def mostly_tipped(env, result):
        return result[0] + (np.float64(env.x).view(np.int64) % 5 != 0), result[1]

    copies = copies_of(Cart(edge=np.inf, max_episode_steps=None))
    copies.seed(0, 0)
    monkeypatch.setattr(Cart, "advance", followed_by(Cart.advance, mostly_tipped))
    both_forms = Comparison(copies, None, lambda _: 0.0)
    both_forms.reset(0)
    assert not any(both_forms.step(0, [0.1, -0.1]) for _ in range(100))


class Lever(sf.CompiledEnv):
    """It scales its action in place, and observes how much of its own time limit is left."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-1, 1, (1,))
    max_episode_steps = 20
    t: int = 0

    def start(self, rng):
        self.t = 0

    def advance(self, action, rng):
        if abs(action[0]) > 1:
            raise ValueError("the action is outside its space")
        action *= 10
        self.t += 1
        return action[0], False

    def observe(self):
        return 1 - self.t / self.max_episode_steps


def test_an_action_that_advance_changes_is_repeated_as_it_was_given():
    assert train(Lever, SHORT, n_envs=2, steps=800).steps == 800


def test_a_wrappers_time_limit_does_not_replace_the_one_that_the_code_reads():
    copies = copies_of(gym.wrappers.TimeLimit(Lever(), 2))
    both_forms = Comparison(copies, None, lambda _: 0.0)
    for _ in range(2):
        both_forms.reset(0)
        assert [both_forms.step(0, [0.0]) for _ in range(2)] == [False, True]
        assert copies.records["_observation"][0] == pytest.approx(0.9)
        copies.call(EnvCall("observe", "[[], {}]", evaluation=False))


@pytest.mark.parametrize("env", [Cart, Ring, pytest.param("Walker2d-v5", marks=NEEDS_TWINS)])
def test_it_repeats_the_runs_own_steps_and_changes_no_weight(env, monkeypatch):
    rewards, step, compare = [], EnvCopies.step_with_info, Comparison.step

    def noted_comparison(self, copy, action):
        with monkeypatch.context() as patch:
            patch.setattr(EnvCopies, "step_with_info", noted_step)
            return compare(self, copy, action)

    def noted_step(*arguments):
        rewards.append((result := step(*arguments))[1])
        return result

    monkeypatch.setattr(Comparison, "step", noted_comparison)
    job = {"algorithm": sf.PPO(n_steps=50), "n_envs": 3, "steps": 1500}
    audited = train(env, **job, hooks=(recorder := Recorder()))
    assert len(rewards) > 10
    assert set(rewards) <= set(np.concatenate([one.rewards for one in recorder.rollouts]))

    monkeypatch.setattr(audit.Audit, "check", lambda *_: None)
    np.testing.assert_array_equal(weights(train(env, **job).policy), weights(audited.policy))


def test_a_slow_python_form_gets_a_smaller_sample(monkeypatch):
    """On a clock that counts 1 s for a rollout and 0.1 s for a step in Python."""

    class Clock(sf.Hook):
        seconds = in_python = 0.0

        def perf_counter(self):
            return self.seconds + self.in_python

        process_time = perf_counter

        def thread_time(self):
            return self.in_python

        def on_update(self, event):
            self.seconds += 1
            event.call("set_level", 1)

        def count(self, env, result):
            self.in_python += 0.1
            return result

    monkeypatch.setattr(audit, "time", clock := Clock())
    monkeypatch.setattr(audit, "HEAD_START", 1.5)
    edit = Edit(monkeypatch, sf.CompiledEnv, "step", followed_by(Course.step, clock.count))
    algorithm = sf.PPO(n_steps=20, n_epochs=1)
    train(Course, algorithm, n_envs=1, steps=2000, hooks=[edit, clock], norm_obs=False)
    assert 0.01 < clock.in_python / clock.perf_counter() < 0.03


def test_the_benchmark_counts_the_audits_steps_and_time():
    timer = compiled_env.time_audit(Cart, 500, seed=0, workers=1, eval_every=0)
    assert 0 < timer.audited_steps <= 500
    assert 0 < timer.audit_seconds < timer.seconds
