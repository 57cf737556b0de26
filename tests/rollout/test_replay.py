"""A resume does not move a real machine in vain."""

import numpy as np
import pytest
from helpers.envs import Constant
from helpers.runs import Interrupt, Recorder, train

import surefoot as sf


class Robot(Constant):
    """One long episode. After `slips_at` moves, its sensor or its reward is a little off."""

    def __init__(self, slips_at=-1, slip="sensor"):
        super().__init__(length=10**6)
        self.slips_at, self.slip = slips_at, slip

    def observe(self):
        slips = self.slip == "sensor" and self.total_steps == self.slips_at
        return np.float32([np.sin(self.t) + 1e-4 * slips])

    def step(self, action):
        self.reward = 1 + 1e-9 * (self.slip == "reward" and self.total_steps + 1 == self.slips_at)
        return super().step(action)


@pytest.mark.parametrize(("slips_at", "slip"), [(0, "sensor"), (170, "sensor"), (170, "reward")])
def test_replay_stops_at_the_first_difference(slips_at, slip, tmp_path):
    job = {"steps": 500, "norm_obs": False, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        train(Robot(), sf.PPO(n_steps=100), hooks=Interrupt(400), **job)
    robot, recorder = Robot(slips_at, slip), Recorder()
    with pytest.warns(UserWarning, match="could not be replayed"):
        sf.resume(tmp_path, env=robot, hooks=recorder, verbose=False)
    assert robot.total_steps == slips_at + sum(map(len, recorder.rollouts))
