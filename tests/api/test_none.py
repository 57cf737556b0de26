"""None turns a setting off. For a setting that cannot be off, it is as if it were left out."""

import gymnasium as gym
import pytest
from helpers.runs import train

import surefoot as sf
from surefoot.config.run import RunSettings
from surefoot.core.settings import declarations

OFF = {
    "workers": None,
    "step_timeout": None,
    "worker_restarts": None,
    "wrappers": (),
    "eval_every": 0,
    "eval_max_steps": None,
    "info_keys": (),
    "clip_reward": None,
}
IN_PYTHON = {"steps": 16, "n_envs": 1, "compile_env": False}


@pytest.mark.parametrize("none", [None, "none"])
def test_none_turns_off_what_the_preset_turns_on(none):
    settings = {"preset": "atari", "frame_stack": 1} | IN_PYTHON | dict.fromkeys(OFF, none)
    run = train(lambda: gym.make("CartPole-v1"), **settings)
    assert {name: run.settings[name] for name in OFF} == OFF


def test_none_leaves_every_other_setting_to_the_preset():
    others = dict.fromkeys(declarations(RunSettings).keys() - OFF.keys())
    run = train("CartPole-v1", **others | IN_PYTHON)
    assert run.settings == train("CartPole-v1", **IN_PYTHON).settings
    assert run.settings["step_timeout"] == 60


def test_a_ready_environment_takes_none_for_its_workers():
    run = train(gym.make("CartPole-v1"), workers=None, steps=16)
    assert (run.settings["workers"], run.steps) == (None, 16)  # Its update may use every core.


def test_a_resume_turns_off_what_is_none_and_keeps_the_task(tmp_path):
    task = {"env_kwargs": {"g": 5.0}, "wrappers": ("ClipReward(-1, 0)",), "compile_env": False}
    train("Pendulum-v1", out=tmp_path, step_timeout=5, **IN_PYTHON | task)
    kept = sf.resume(tmp_path, steps=32, verbose=False).settings
    assert (kept["step_timeout"], kept["workers"]) == (5, 1)

    nones = dict.fromkeys([*task, "step_timeout", "workers", "device", "replay"])
    changed = sf.resume(tmp_path, steps=48, verbose=False, **nones).settings
    assert changed == kept | {"steps": 48, "step_timeout": None, "workers": None}
    assert sf.resume(tmp_path, steps=None, verbose=False).settings == changed
