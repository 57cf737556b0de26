"""What test_ray.py runs inside its namespace: python -m helpers.on_ray FOLDER."""

import logging
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from two_nodes import ADDRESS, Cluster

import surefoot as sf
from helpers.envs import Cue, Faulty, recording
from helpers.games import Nim
from helpers.runs import train, weights
from surefoot.cli import main

folder = Path(sys.argv[1])
os.environ |= {"RAY_health_check_period_ms": "300"}  # Ray then gives up a lost node sooner.
cluster = Cluster(Path(tempfile.mkdtemp(dir=sys.argv[2])))
os.chdir(folder)


def sleepy():
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: time.sleep(1000))


grid = ["compare", "CartPole-v1", "--steps", "3k", "--seeds", "2", "--episodes", "2"]
assert main([*grid, "--ray", ADDRESS, "--out", "remote"]) == 0
assert (
    main(
        ["train", "CartPole-v1", "--steps", "3k", "--seed", "1", "--out", "local", "--workers", "1"]
    )
    == 0
)
pair = ["remote/CartPole-v1/ppo/seed-1", "local"]
np.testing.assert_array_equal(*(weights(sf.load(f"{run}/last.safetensors")) for run in pair))

Path("helper.py").write_text("REWARD = 2.0")
Path("mine.py").write_text(
    "from helpers.envs import Constant\nfrom helper import REWARD\n"
    "class Mine(Constant):\n    def reward_plus(self, x):\n        return REWARD + x"
)


class Asks(sf.Hook):
    def on_update(self, event):
        assert event.call("reward_plus", 1) == [3.0] * 8


train("mine.py:Mine", ray=ADDRESS, workers=2, steps=500, hooks=Asks())

with_memory = {"network": sf.Recurrent(hidden_size=4), "steps": 500}
pair = [train(Cue, sf.PPO(n_steps=15), **with_memory | where) for where in ({}, {"ray": ADDRESS})]
np.testing.assert_array_equal(*(weights(run.policy) for run in pair))

by_self_play = {"opponents": "self", "steps": 500, "eval_every": 250, "eval_episodes": 4}
pair = [train(Nim, sf.PPO(n_steps=15), **by_self_play | where) for where in ({}, {"ray": ADDRESS})]
np.testing.assert_array_equal(*(weights(run.policy) for run in pair))

with pytest.raises(sf.EnvError, match=r"(?s)step 7.*the motor burnt out"):
    train(lambda: Faulty("raise"), ray=ADDRESS, worker_restarts=0)
busy = {"n_envs": 2, "workers": 2, "steps": 10**5, "norm_obs": False, "worker_restarts": 0}
with pytest.raises(sf.EnvError, match="FileExistsError"):
    train(recording(folder, 0.3, fails_at=3), sf.PPO(n_steps=50_000), ray=ADDRESS, **busy)
assert len(list(folder.glob("*.closed"))) == 2
with pytest.raises(sf.EnvError, match=r"(?s)no step in 1 s.*in <lambda>"):
    train(sleepy, ray=ADDRESS, worker_restarts=0, step_timeout=1)
with pytest.raises(sf.SettingError, match="has 2"):
    train("CartPole-v1", ray=ADDRESS, workers=3)


class Crash(sf.Hook):
    def on_update(self, event):
        assert event.steps < 3000


logging.getLogger("surefoot").addHandler(logging.FileHandler("told"))
with pytest.raises(AssertionError):
    train("CartPole-v1", ray=ADDRESS, steps=9000, out="crashed", hooks=Crash())
assert f"resume('{folder}/crashed', ray='{ADDRESS}', hooks=...)" in Path("told").read_text()


def walker():
    if ray := sys.modules.get("ray"):
        (folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
    return gym.make("Walker2d-v5")


class Saboteur(sf.Hook):
    def on_update(self, event):
        if 3000 < event.steps < 4000:
            assert len(list(folder.glob("node-*"))) == 2
            cluster.lose_second_node()


job = {"algorithm": sf.PPO(n_steps=125), "steps": 7000, "eval_every": 2000, "eval_episodes": 2}
expected = train("Walker2d-v5", **job)
with warnings.catch_warnings(record=True, action="always") as caught:
    run = train(walker, ray=ADDRESS, workers=None, hooks=Saboteur(), **job)
assert any("lost on the Ray cluster" in str(warning.message) for warning in caught)
np.testing.assert_array_equal(weights(run.policy), weights(expected.policy))
np.testing.assert_array_equal(weights(run.best), weights(expected.best))
print("All held.")
