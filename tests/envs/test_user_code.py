"""Environments and wrappers that are named by a file, or by a package in the working folder."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.runs import train, weights

import surefoot as sf
from surefoot.cli import main

ARM = """
from __future__ import annotations
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from arm_parts import LENGTH

Path("imported").touch()

@dataclass
class Joint:
    angle: float = 0.0

class Arm(gym.Env):
    metadata = {"render_modes": ["rgb_array"]}
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=1.0, render_mode=None):
        self.pay, self.render_mode = pay, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return self.np_random.random(1, np.float32), self.pay, self.t == LENGTH, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

class Times(gym.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward

def make_arm():
    return Arm(pay=2.0)

if __name__ == "__main__":
    raise SystemExit("This is the user's own script.")
"""


@pytest.fixture(autouse=True)
def project(monkeypatch):
    """A folder with spaces in its name. What a test imports from it is forgotten afterwards."""
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("my robot").mkdir()
    Path("my robot/arm.py").write_text("\ufeff" + ARM, encoding="utf-8", newline="\r\n")
    Path("my robot/arm_parts.py").write_text("LENGTH = 5")
    yield
    for name in ("arm", "arm_parts", "robots"):
        sys.modules.pop(name, None)


def test_a_class_and_a_wrapper_in_a_file_work_in_every_command(capsys):
    env, wrapper = "my robot/arm.py:Arm", "my robot/arm.py:Times(3)"
    named = ["--env", env, "--wrappers", wrapper]
    flags = ["--wrappers", wrapper, "--steps", "200", "--env-kwargs", '{"pay": 2}']
    assert main(["train", env, *flags, "--workers", "2", "--out", "run"]) == 0
    assert main(["resume", "run", *named, "--steps", "300", "--workers", "1"]) == 0
    assert main(["video", "run", *named, "--out", "arm.gif"]) == 0
    assert main(["compare", env, *flags, "--seeds", "1", "--out", "grid"]) == 0
    assert ": 30.0\n" in capsys.readouterr().out

    Path("imported").unlink()
    for command in ("eval", "video", "resume"):
        assert main([command, "run"]) == 1
        assert shlex.join(named) in " ".join(capsys.readouterr().err.split())
    assert not Path("imported").exists()
    elsewhere = str(Path("my robot/arm.py").absolute()) + ":Arm"  # The kwargs still apply.
    assert sf.evaluate(sf.load("run"), elsewhere, wrappers=wrapper).mean == 30


def test_an_edit_during_a_run_reaches_no_worker():
    class Edits(sf.Hook):
        def on_start(self, event):
            Path("my robot/arm.py").write_text("raise RuntimeError")

    job = {"steps": 200, "n_envs": 2}
    expected = train("my robot/arm.py:make_arm", **job)
    run = train("my robot/arm.py:make_arm", workers=2, hooks=Edits(), **job)
    np.testing.assert_array_equal(weights(run.policy), weights(expected.policy))


def test_a_package_in_the_working_folder_is_found_also_by_workers():
    Path("robots").mkdir()
    Path("robots/__init__.py").write_text(
        ARM.replace("from arm_parts import LENGTH", "LENGTH = 4")
        + "gym.register('Arm-v0', 'robots:Arm')"
    )
    policy = train("robots:Arm-v0", steps=100, workers=2).policy
    assert sf.evaluate(policy, "robots:make_arm").mean == 8


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("my robot/arm.py", "as in my robot/arm.py:MyEnv"),
        ("my robot/arm.py:arm", "no class or function 'arm'. Did you mean 'Arm'"),
        ("my robot/leg.py:Leg", "Cannot read .*leg.py"),
        ("my robot/arm.py:Joint", "Expected an environment"),
        ("broken.py:Arm", r"(?s)ZeroDivisionError.*line 2"),
        ("robot:Arm-v0", "put it in the working folder"),
    ],
)
def test_a_wrong_name_says_what_to_write(env, message):
    Path("broken.py").write_text("\n1 / 0")
    with pytest.raises(sf.SurefootError, match=message):
        train(env, steps=10)
