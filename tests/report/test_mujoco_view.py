"""Films of a MuJoCo model for which nobody wrote a `render`."""

from functools import partial

import imageio_ffmpeg
import mujoco
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers.envs import Constant
from helpers.runs import train

import surefoot as sf
from surefoot.report import screens

FLOOR, RED = '<geom type="plane" size="0 0 1"/>', 'rgba="1 0 0 1" contype="0" conaffinity="0"'
PUCK = f'<body pos="0 0 .3"><freejoint/><geom size=".1" {RED}/></body>'
# The cube has more degrees of freedom, but the arm has the motor.
ARM = f"""<body pos="3.3 4 .05"><freejoint/><geom type="box" size=".05 .05 .05"/></body>
<body pos="3 4 .2"><joint name="waist"/><geom type="capsule" fromto="0 0 0 .6 0 .4" size=".02"/>
<geom pos=".6 0 .4" size=".07" {RED}/></body>"""
WIDTH = 96


class Moving(sf.CompiledEnv):
    """A red ball that flies off, or that an arm swings round. `start` finds no positions."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)
    max_episode_steps = 8

    def __init__(self, bodies=PUCK, substeps=(4,), lights=""):
        super().__init__()
        motor = '<actuator><motor joint="waist"/></actuator>' * (bodies == ARM)
        self.robot = mujoco.MjModel.from_xml_string(
            '<mujoco><option timestep=".005" gravity="0 0 0"/>'
            '<visual><quality offsamples="0"/></visual>'
            f"<worldbody>{lights}{FLOOR}{bodies}</worldbody>{motor}</mujoco>"
        )
        self.now, self.substeps = mujoco.MjData(self.robot), substeps

    def start(self, rng):
        mujoco.mj_resetData(self.robot, self.now)
        self.now.qvel[-1 if self.robot.nu else 0], self.t = 40, 0

    def advance(self, action, rng):
        reward = self.now.xpos[-1, 0]  # which a forward pass for the picture would change
        mujoco.mj_step(self.robot, self.now, self.substeps[self.t % len(self.substeps)])
        self.t += 1
        return reward, False

    def observe(self):
        return 0.0


class Painted(Moving):
    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((72, WIDTH, 3), (0, 0, 200), np.uint8)


@pytest.fixture(scope="module")
def policy():
    return train(Constant, steps=10).policy


@pytest.fixture
def film(policy, monkeypatch):
    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM"):  # so that they are put back afterwards
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    try:
        screens.choose_back_end()
    except sf.EnvError as error:
        pytest.skip(str(error))

    def film(env, **settings):
        result = sf.video(policy, "film.mp4", env, width=WIDTH, **settings)
        assert result == sf.evaluate(policy, env, **{"episodes": 1} | settings)
        about, *frames = imageio_ffmpeg.read_frames("film.mp4")
        pixels = np.frombuffer(b"".join(frames), np.uint8).reshape(-1, 72, WIDTH, 3)
        return about["fps"], pixels.astype(int)

    return film


def ball_in(frames):
    """Its row and column in each frame."""
    red = frames[..., 0] > frames[..., 1] + 50
    assert red.any(axis=(1, 2)).all()
    return np.array([np.argwhere(one).mean(axis=0) for one in red])


@pytest.mark.parametrize("lights", ["", '<light pos="0 0 3"/>'])
def test_the_camera_and_the_light_follow_a_free_body_over_a_floor_that_shows_it(film, lights):
    rate, frames = film("test_mujoco_view:Moving", env_kwargs={"lights": lights}, episodes=2)
    assert (rate, len(frames)) == (50, 18)
    np.testing.assert_allclose(ball_in(frames), [[36, 48]] * 18, atol=4)
    assert frames[..., 1].mean(axis=(1, 2)).min() > 0.9 * frames[0, ..., 1].mean() > 45
    assert (np.abs(frames[1] - frames[0]) > 20).sum() > 50


def test_a_fixed_arm_stays_in_the_picture_and_fills_it(film):
    places = ball_in(film(partial(Moving, ARM))[1])
    assert np.ptp(places[:, 1]) > WIDTH / 2


def test_a_camera_named_track_is_used(film):
    aside = PUCK.replace("<freejoint/>", '<freejoint/><camera name="track" pos=".3 0 1"/>')
    assert ball_in(film(partial(Moving, aside))[1])[:, 1].max() < 30


@pytest.mark.parametrize(
    ("substeps", "rate"), [((1,), 50), ((3,), 33.33), ((8,), 25), ((4, 9), 50)]
)
def test_the_film_lasts_as_long_as_the_simulation(film, substeps, rate):
    found, frames = film(partial(Painted, substeps=substeps))
    assert found == pytest.approx(rate, abs=0.01)
    assert (len(frames) - 1) / found == pytest.approx(8 * 0.005 * np.mean(substeps), abs=1e-3)


@pytest.mark.parametrize("env", [Painted, "test_mujoco_view:Painted"])
def test_a_render_of_ones_own_wins(film, env):
    assert np.abs(film(env)[1] - (0, 0, 200)).max() < 8
