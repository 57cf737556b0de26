"""Worker processes: the same results, any kind of factory, and a clean end."""

import os
import random
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
from helpers.envs import Constant, Faulty
from helpers.runs import NARROW, Recorder, train, weights

import surefoot as sf


@pytest.mark.parametrize(
    ("env", "algorithm", "compile_env"),
    [
        ("Walker2d-v5", sf.PPO(n_steps=200), False),
        ("CartPole-v1", sf.TRPO(n_episodes=5), False),
        ("CartPole-v1", sf.TRPO(n_episodes=5), True),
    ],
)
def test_the_seed_alone_decides_the_weights(env, algorithm, compile_env):
    def trained(**settings):
        settings["compile_env"] = compile_env
        return weights(
            train(
                env, algorithm, network=NARROW, steps=2200, n_envs=3, eval_episodes=2, **settings
            ).policy
        )

    alone = trained(seed=7)
    np.testing.assert_array_equal(trained(seed=7, workers=2), alone)
    np.testing.assert_array_equal(trained(seed=7, workers=3, eval_every=1000), alone)
    np.testing.assert_array_equal(trained(seed=7, eval_every=1000), alone)
    assert not np.array_equal(trained(seed=8), alone)


def test_no_global_generator_is_touched():
    def states():
        return random.getstate(), str(np.random.get_state())  # noqa: NPY002

    before = states()
    train("Pendulum-v1", steps=500, eval_every=500).policy.predict([1, 0, 0], deterministic=False)
    assert states() == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)step 7.*envs\.py.*the motor burnt out"),
        ("exit", "exit code 3"),
        ("crash", r"(?s)exit code -11.*envs\.py.*in step"),
        ("hang in C", r"(?s)no step in 1 s.*raise step_timeout.*envs\.py.*in step"),
    ],
)
def test_a_failed_worker_is_reported_after_saving_and_leaves_no_process(fault, message, tmp_path):
    before, settings = psutil.Process().children(), {"step_timeout": 1, "norm_obs": False}
    with pytest.raises(sf.EnvError, match=message):
        train(lambda: Faulty(fault), sf.PPO(n_steps=3), workers=2, out=tmp_path, **settings)
    assert psutil.Process().children() == before
    run = sf.resume(
        tmp_path, env=lambda: Constant(50), steps=72, workers=1, hooks=(s := Recorder())
    )
    assert (s.events[0].steps, run.steps) == (48, 72)


def test_a_slow_rollout_is_not_taken_for_a_hang():
    class Slow(Constant):
        def step(self, action):
            time.sleep(0.1)
            return super().step(action)

    assert train(Slow, steps=70, n_envs=2, workers=2, step_timeout=1.5, norm_obs=False).steps == 70


def failing_once(marker, how):
    class Flaky(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 300 and not marker.exists():
                marker.touch()
                how()
            return self.env.step(action)

    return lambda: Flaky(gym.make("Pendulum-v1"))


@pytest.mark.parametrize("network", [None, sf.Recurrent(hidden_size=4)], ids=["mlp", "recurrent"])
def test_a_lost_worker_is_replaced_and_the_run_is_the_same(network, tmp_path):
    settings = {"steps": 2000, "n_envs": 2, "algorithm": sf.PPO(n_steps=64), "network": network}
    env = failing_once(tmp_path / "failed", lambda: os._exit(1))
    with pytest.warns(UserWarning, match="restart 1 of 1"):
        run = train(env, worker_restarts=1, **settings)
    np.testing.assert_array_equal(weights(run.policy), weights(train(env, **settings).policy))


def test_restarts_avoid_a_crash_that_would_repeat_and_are_bounded():
    class Cursed(Constant):  # Its first episode always fails.
        def reset(self, *, seed=None, options=None):
            self.seed = seed
            return super().reset(seed=seed)

        def step(self, action):
            assert self.seed != cursed or self.t < 30
            return super().step(action)

    cursed, trial = -1, Cursed(10**6)
    settings = {"steps": 100, "n_envs": 1, "algorithm": sf.PPO(n_steps=20)}
    train(trial, **settings)
    cursed = trial.seed
    with pytest.warns(UserWarning, match=r"(?s)restart 1 of 1.*AssertionError"):
        assert train(lambda: Cursed(10**6), worker_restarts=1, **settings).steps == 100
    with pytest.warns(UserWarning, match="restart"), pytest.raises(sf.EnvError, match="used up"):
        train(lambda: Faulty("raise"), worker_restarts=1, **settings)


def test_every_environment_is_closed_in_its_worker(tmp_path):
    class Logged(Constant):
        def __init__(self):
            super().__init__()
            self.log("made")

        def close(self):
            self.log("closed")

        def log(self, word):
            with (tmp_path / "log").open("a") as file:
                file.write(f"{word}\n")

    train(Logged, steps=100, n_envs=4, workers=2, eval_every=50)
    words = (tmp_path / "log").read_text().split()
    assert words.count("closed") == words.count("made") >= 6


def test_a_ready_evaluation_environment_is_used_beside_workers():
    judge = Constant(3)
    train(Constant, steps=100, workers=2, eval_env=judge, eval_every=1000, eval_episodes=2)
    assert (judge.total_steps, judge.closed) == (6, 0)


def test_a_factory_that_cannot_travel():
    lock = threading.Lock()

    def factory():
        with lock:
            return Constant()

    with pytest.raises(sf.EnvError, match=r"cannot be sent.*workers=1"):
        train(factory, steps=10, workers=2)


UNGUARDED = """
import gymnasium as gym
import surefoot as sf
from gymnasium.envs.classic_control import CartPoleEnv

print("top level ran")

class Chatty(CartPoleEnv):
    def step(self, action):
        print("noise on standard output")
        return super().step(action)

gym.register("ByClass-v0", Chatty, max_episode_steps=20)
gym.register("ByName-v0", "__main__:Chatty", max_episode_steps=20)
for env in ("ByClass-v0", lambda: gym.make("ByName-v0")):
    print("steps", sf.train(env, steps=300, workers=2, verbose=False).steps)
"""


def test_a_script_needs_no_main_guard_and_may_define_and_register_its_environment(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["top level ran", "steps 300", "steps 300"], done.stderr


def test_restarts_are_not_said_to_be_used_up_by_an_error_that_takes_none():
    class Refusing(Constant):
        def step(self, action):
            raise sf.SettingError("no such level")

    with pytest.raises(sf.SettingError, match=r"^no such level$"):
        train(Refusing, steps=100, n_envs=1, worker_restarts=3)
