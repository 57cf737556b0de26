"""A compiled rollout keeps every promise of the others."""

import runpy
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete
from helpers import ROOT, compiled_envs
from helpers.compiled_envs import FAULT_AT, Cart, Echo, Ring
from helpers.processes import environment
from helpers.runs import NARROW, Interrupt, Recorder, assert_close_rollouts, train, weights

import surefoot as sf
from surefoot.rollout.buffer import SegmentEnd

SHORT = sf.PPO(n_steps=40)  # more than a thread takes in one turn


def rollouts(env, algorithm=SHORT, **settings):
    recorder = Recorder()
    train(env, algorithm, **{"n_envs": 3, "steps": 300} | settings, hooks=recorder)
    return recorder.rollouts


def start_up_line(capsys, env, **settings):
    train(env, SHORT, **{"n_envs": 1, "steps": 40} | settings, verbose=True)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "environment runs" in line)
    return line


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        (Cart, {}),
        (Ring, {}),
        (Echo, {"action_space": MultiDiscrete([3, 4], start=[-1, 2])}),
        (Echo, {"action_space": MultiBinary(2)}),
    ],
)
def test_it_fills_the_same_buffers_as_the_python_form(env, kwargs, capsys):
    assert start_up_line(capsys, env, env_kwargs=kwargs) == "The environment runs compiled"
    compiled, python = (rollouts(env, env_kwargs=kwargs, compile_env=on) for on in (True, False))
    assert len(compiled) == 3
    assert_close_rollouts(compiled, python)
    if env is not Echo:
        causes = np.concatenate([rollout.segment_causes for rollout in compiled])
        assert set(causes) == {
            SegmentEnd.ROLLOUT_ENDED,
            SegmentEnd.TERMINATED,
            SegmentEnd.TRUNCATED,
        }


def test_a_masked_action_is_never_taken():
    (rollout,) = rollouts(Ring, steps=120)
    assert not rollout.masks.all()
    assert rollout.masks[np.arange(120), rollout.actions[:, 0].astype(int)].all()


@pytest.mark.parametrize("algorithm", [SHORT, sf.TRPO(n_steps=40)])
def test_the_number_of_workers_changes_no_weight(algorithm):
    settings = {"n_envs": 5, "steps": 600, "eval_every": 200}
    one, two = (train(Cart, algorithm, workers=workers, **settings) for workers in (1, 2))
    np.testing.assert_array_equal(weights(one.policy), weights(two.policy))


def test_the_first_of_thousands_of_environments_are_those_of_a_small_run():
    algorithm = sf.PPO(n_steps=4, n_epochs=1)
    (many,) = rollouts(Cart, algorithm, n_envs=4096, steps=4 * 4096, norm_obs=False, workers=2)
    (few,) = rollouts(Cart, algorithm, n_envs=64, steps=4 * 64, norm_obs=False)
    np.testing.assert_array_equal(many.observations[: len(few)], few.observations)
    assert len(np.unique(many.observations[::4, 0])) > 4090  # float32 may repeat a few
    assert np.isfinite(many.rewards).all()


def test_a_time_limit_bootstraps():
    """A reward of 1 for ever is worth 10. The 7 steps of an episode alone are worth at most 5.2."""
    algorithm = sf.PPO(gamma=0.9, n_steps=64, learning_rate=3e-3)
    run = train(
        Echo, algorithm, network=NARROW, env_kwargs={"action_space": MultiBinary(2)}, steps=12_000
    )
    assert run.policy.value(np.zeros((2, 1))) == pytest.approx(10, abs=1)


def test_the_shorter_of_two_time_limits_counts(capsys):
    def limited():
        return gym.wrappers.TimeLimit(Cart(edge=np.inf), 5)

    assert start_up_line(capsys, limited) == "The environment runs compiled"
    assert set(rollouts(limited)[0].episode_lengths) == {5}


@pytest.mark.parametrize(("env", "episodes"), [(Cart, 5), (Ring, 70)])
def test_evaluation_gives_the_returns_of_the_python_form(env, episodes):
    results = []
    for on in (True, False):
        recorder, settings = Recorder(), {"eval_every": 40, "eval_episodes": episodes}
        # `lifetime` would carry over from one episode to the next in the Python form.
        kwargs = {"winds": [0.1], "max_episode_steps": 2, "edge": np.inf} if env is Cart else {}
        train(
            env,
            SHORT,
            n_envs=1,
            steps=40,
            env_kwargs=kwargs,
            compile_env=on,
            hooks=recorder,
            **settings,
        )
        results.append(recorder.of(sf.EvaluationEvent)[-1].evaluation)
    compiled, python = results
    assert compiled.lengths == python.lengths
    assert compiled.returns == pytest.approx(python.returns, rel=1e-4)
    assert len(set(compiled.returns)) == episodes


def interrupted_run(folder, **settings):
    with pytest.raises(KeyboardInterrupt):
        train(Cart, SHORT, n_envs=3, steps=600, out=folder, hooks=Interrupt(240), **settings)
    return folder


@pytest.mark.parametrize("replay", [True, False])
def test_a_resume_is_exact_with_state_that_outlives_an_episode(replay, tmp_path):
    unbroken = train(Cart, SHORT, n_envs=3, steps=600)
    with warnings.catch_warnings(action="error"):
        settings = {"workers": 2, "replay": replay, "verbose": False}
        resumed = sf.resume(interrupted_run(tmp_path), env=Cart, **settings)
    np.testing.assert_array_equal(weights(resumed.policy), weights(unbroken.policy))


def test_a_resume_with_another_constant_goes_on_with_that(tmp_path):
    recorder, kwargs = Recorder(), {"edge": 0.0}
    with warnings.catch_warnings(action="error"):
        sf.resume(
            interrupted_run(tmp_path), env=Cart, env_kwargs=kwargs, hooks=recorder, verbose=False
        )
    assert recorder.rollouts[0].terminated.all()
    assert not recorder.rollouts[0].segment_is_first.all()


@pytest.mark.parametrize("change", [{"env_kwargs": {"lifetime": 1}}, {"compile_env": False}])
def test_a_resume_that_cannot_use_the_stored_state_starts_new_episodes(change, tmp_path):
    recorder = Recorder()
    with pytest.warns(UserWarning, match="new episodes"):
        sf.resume(interrupted_run(tmp_path), env=Cart, hooks=recorder, verbose=False, **change)
    assert recorder.rollouts[0].segment_is_first.all()
    assert recorder.rollouts[0].observations[0, 3] == ("env_kwargs" in change)  # lifetime % 2


@pytest.mark.parametrize(
    ("env", "fault", "message"),
    [
        (Cart, compiled_envs.NAN_OBSERVATION, "observation.* nan"),
        (Cart, compiled_envs.NAN_REWARD, "reward is nan"),
        (Ring, compiled_envs.EMPTY_MASK, "mask"),
    ],
)
def test_bad_data_gets_the_message_of_the_python_form(env, fault, message):
    kwargs, texts = {"fault": fault} | ({"edge": np.inf} if env is Cart else {}), set()
    for on in (True, False):
        with pytest.raises(sf.EnvError, match=f"Environment 0, step {FAULT_AT}: .*{message}") as e:
            rollouts(env, n_envs=1, env_kwargs=kwargs, compile_env=on)
        texts.add(str(e.value))
    assert len(texts) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_an_index_out_of_range_is_shown_in_the_users_file(workers):
    with pytest.raises(sf.EnvError, match=rf"Environment \d failed at step {FAULT_AT}:") as caught:
        rollouts(Cart, steps=400, workers=workers, env_kwargs={"fault": compiled_envs.BAD_INDEX})
    text = str(caught.value)
    assert f'"{compiled_envs.__file__}", line' in text
    assert "self.winds[day]" in text
    assert text.endswith("IndexError: index 7 is out of bounds for axis 0 with size 7")
    assert text.count("Traceback") == 1


class TooLong(sf.CompiledEnv):
    observation_space = action_space = Box(-1, 1, (1,))

    def start(self, rng):
        pass

    def advance(self, action, rng):
        return 0.0, False

    def observe(self):
        return 0.0, 0.0


def test_an_observation_of_the_wrong_size_is_named_in_one_line():
    with pytest.raises(sf.EnvError, match="observation has 2 numbers, and its space has 1") as e:
        train(TooLong)
    assert "\n" not in str(e.value)


ENDLESS = """
import signal, sys, threading
import surefoot as sf
from helpers.compiled_envs import ENDLESS_LOOP, Cart

def train(**settings):
    settings |= dict(env_kwargs={"fault": ENDLESS_LOOP}, n_envs=1, norm_obs=False, eval_every=0)
    sf.train(Cart, sf.PPO(n_steps=64), verbose=False, **settings)

try:
    train(step_timeout=0.3)
except sf.EnvError as error:
    print(error)

class Interrupt(sf.Hook):
    def on_update(self, event):  # The next rollout is the one that never ends.
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    train(step_timeout="none", out=sys.argv[1], hooks=Interrupt())
except KeyboardInterrupt:
    print("interrupted")
"""


def test_a_loop_that_never_ends_yields_to_step_timeout_and_to_ctrl_c(tmp_path):
    command = [sys.executable, "-c", ENDLESS, tmp_path]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "Environment 0 took no step in 0.3 s. Look for a loop that never ends" in done.stdout
    assert done.stdout.endswith("interrupted\n")
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 2


class OwnStep(Cart):
    def step(self, action):
        return super().step(action)


KEPT = []


def kept():
    KEPT.append(Cart())
    return KEPT[-1]


@pytest.mark.parametrize(
    ("env", "settings", "reason"),
    [
        (Cart, {"compile_env": False}, "compile_env is off"),
        (Cart, {"wrappers": "ClipAction"}, "it is inside a ClipAction wrapper"),
        (Cart(), {}, "a ready environment is stepped itself"),
        (OwnStep, {}, "it has a step of its own"),
        (kept, {}, "its factory keeps the environments"),
    ],
)
def test_the_start_up_line_says_why_it_runs_in_python(env, settings, reason, capsys):
    assert f"runs in Python, because {reason}" in start_up_line(capsys, env, **settings)


class Clock:
    ticks = 0

    @property
    def now(self):
        self.ticks += 1
        return self.ticks


CLOCK = Clock()


class ReadsAClock(TooLong):
    observation_space = Box(-1, 1, (2,))

    def advance(self, action, rng):
        return CLOCK.now, False  # Compiled code reads a global once.


def test_a_compiled_form_that_differs_is_not_used(capsys):
    with pytest.warns(UserWarning, match="gives another reward"):
        assert "runs in Python" in start_up_line(capsys, ReadsAClock)


@pytest.mark.parametrize("name", ["crane", "inventory", "maze"])
@pytest.mark.usefixtures("_one_core")
def test_an_example_runs_compiled_and_learns_its_task(name, capsys):
    names = runpy.run_path(ROOT / f"examples/compiled_{name}.py", run_name="__main__")
    assert "The environment runs compiled" in capsys.readouterr().out
    score = sf.evaluate(names["run"].best, names[name.title()])
    assert score.mean > {"crane": 70, "inventory": 200, "maze": -20}[name]
