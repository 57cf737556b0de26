"""Plots, films and TensorBoard's events."""

import re
import subprocess
import sys
from functools import partial

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from helpers.envs import Constant
from helpers.processes import environment
from helpers.runs import train
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import surefoot as sf
from surefoot.cli import main
from surefoot.report import screens
from surefoot.report.history import find_histories, grouped
from surefoot.report.tensorboard import EventFile


def test_seeds_are_grouped_and_labelled_by_what_differs(tmp_path):
    arms = [sf.PPO(gamma=0.9), sf.PPO(gamma=0.8), sf.TRPO()]
    for index, algorithm in enumerate(arms * 2):
        settings = {"steps": 4500, "seed": index, "eval_every": 2000, "eval_episodes": 1}
        train("CartPole-v1", algorithm, out=f"runs/{index}", **settings)
    by_label = grouped(find_histories([tmp_path, tmp_path / "runs/0"]))["CartPole-v1"]
    seeds = {label: [one.settings["seed"] for one in runs] for label, runs in by_label.items()}
    assert seeds == {"PPO gamma=0.9": [0, 3], "PPO gamma=0.8": [1, 4], "TRPO": [2, 5]}

    assert main(["plot", "runs", "--out", "plots/all.svg"]) == 0
    curves, sheet = ((tmp_path / f"plots/all{end}.svg").read_text() for end in ("", "-diagnostics"))
    assert "PPO gamma=0.8 (2 runs)" in curves
    assert curves.count("PolyCollection_") == 6  # three bands in each of two panels
    assert {"clip_fraction", "cg_residual", "entropy"} <= set(re.findall(r">(\w+)<", sheet))


def test_eight_variants_have_short_labels_and_a_repeated_seed_is_not_averaged(tmp_path):
    variants = [(length, gamma) for length in (3, 4) for gamma in (0.6, 0.7, 0.8, 0.9)]
    for name, (length, gamma) in [*enumerate(variants), ("again", variants[0])]:
        job = {"steps": 300, "env_kwargs": {"max_episode_steps": length}, "compile_env": False}
        train("CartPole-v1", sf.PPO(gamma=gamma), out=f"runs/{name}", **job)
    labels = [f"gamma={gamma} env.max_episode_steps={length}" for length, gamma in variants]
    wanted = {*labels[1:], f"{labels[0]} in 0", f"{labels[0]} in again"}
    assert set(grouped(find_histories([tmp_path]))["CartPole-v1"]) == wanted


class Priced(Constant):
    def __init__(self, prices=None):
        super().__init__()


def test_runs_on_different_environments_without_ids_are_not_averaged(tmp_path):
    envs = [Constant, Constant, lambda: Constant(), lambda: Priced(), gym.make("CartPole-v1")]
    for seed, env in enumerate(envs):
        train(env, steps=20, seed=seed, out=f"runs/{seed}")
    for seed, price in {5: 1, 6: 1, 7: 2}.items():
        kwargs = {"prices": np.full(99, price)}
        train(Priced, steps=20, seed=seed, env_kwargs=kwargs, out=f"runs/{seed}")
    seeds = {
        env: [[one.settings["seed"] for one in runs] for runs in by_label.values()]
        for env, by_label in grouped(find_histories([tmp_path])).items()
    }
    assert seeds == {
        "Constant": [[0, 1]],
        "Constant from <lambda>": [[2]],
        "Priced from <lambda>": [[3]],
        "CartPole-v1": [[4]],
        "Priced": [[5, 6], [7]],
    }


def test_a_run_is_drawn_while_it_goes_and_its_text_stays_text(tmp_path):
    class Painter(sf.Hook):
        def on_rollout(self, event):
            if event.steps == 300:
                (tmp_path / "run/config.toml").write_text('env = "$\\\\frac{ <b> 步行$"')
                statuses.append(main(["plot", "run", "--out", "now.svg"]))

    statuses = []
    train(
        Constant,
        sf.PPO(n_steps=100),
        n_envs=1,
        steps=400,
        norm_obs=False,
        out="run",
        hooks=Painter(),
    )
    assert statuses == [0]
    assert r"$\frac{ &lt;b&gt; 步行$" in (tmp_path / "now.svg").read_text(encoding="utf-8")


def test_tensorboards_reader_reads_numbers_and_text(tmp_path):
    EventFile(tmp_path).write(2**40, {"a/é": 1.5, "none": np.nan, "huge": 1e200, "note": "hello"})
    events = EventAccumulator(str(tmp_path)).Reload()
    assert set(events.Tags()["scalars"]) == {"a/é", "huge"}
    assert [(event.step, event.value) for event in events.Scalars("a/é")] == [(2**40, 1.5)]
    assert events.Tensors("note")[0].tensor_proto.string_val == [b"hello"]


def test_a_film_shows_the_walker_moving(tmp_path):
    train("Walker2d-v5", steps=300, out="run", preset="paper")
    small = ["--env-kwargs", '{"width": 90, "height": 121}', "--max-steps", "30"]
    command = [sys.executable, "-m", "surefoot", "video", "run", "--out", "walk.mp4", *small]
    command += ["--wrappers", "test_showing.FarAway"]  # so the camera has to follow it
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    if "MuJoCo cannot draw" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    about, *frames = imageio_ffmpeg.read_frames("walk.mp4")
    pixels = np.frombuffer(b"".join(frames), np.uint8).reshape(-1, 122, 90, 3).astype(int)
    assert (len(frames), about["fps"]) == (11, pytest.approx(125 / 3, abs=0.01))
    walker = pixels[..., 0] > pixels[..., 1] + 20  # It is the only thing that is reddish.
    assert walker.sum(axis=(1, 2)).min() > 20
    assert (walker[0] != walker[-1]).sum() > 20


class FarAway(gym.Wrapper):
    def reset(self, **options):
        result = self.env.reset(**options)
        self.unwrapped.set_state(self.unwrapped.data.qpos + np.eye(9)[0] * 15, np.zeros(9))
        return result


BALL = """
import sys
import mujoco
from helpers.envs import Constant
from helpers.runs import train
import surefoot as sf
from surefoot.report import screens

WORLD = '<mujoco><worldbody><geom size="1" rgba="1 0 0 1"/></worldbody></mujoco>'

class Ball(Constant):
    render_mode = "rgb_array"

    def __init__(self):
        super().__init__()
        self.model = mujoco.MjModel.from_xml_string(WORLD)
        self.renderer = mujoco.Renderer(self.model, 40, 40)

    def render(self):
        data = mujoco.MjData(self.model)
        mujoco.mj_forward(self.model, data)
        self.renderer.update_scene(data)
        return self.renderer.render()

if sys.argv[1] == "none works":
    screens._TRIAL = "raise SystemExit(1)"
sf.video(train(Constant, steps=10).policy, "ball.gif", Ball)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a screen")
def test_an_environment_with_its_own_renderer_needs_no_screen():
    def film(word):
        hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
        variables = {name: value for name, value in environment().items() if name not in hidden}
        command = [sys.executable, "-c", BALL, word]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    assert "apt install" in film("none works").stderr
    done = film("as it is")
    if "MuJoCo cannot draw" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    with Image.open("ball.gif") as picture:
        red, green, _ = picture.convert("RGB").getpixel((20, 20))
    assert red > green + 50


def test_a_gif_has_each_frame_of_the_episode(tmp_path):
    policy = train("CartPole-v1", steps=100).policy
    result = sf.video(policy, "a b.gif", seed=3, width=100)
    assert result == sf.evaluate(policy, episodes=1, seed=3)
    with Image.open("a b.gif") as film:
        milliseconds = sum(frame.info["duration"] for frame in ImageSequence.Iterator(film))
        assert (film.size, milliseconds) == ((100, 66), 40 * (1 + result.lengths[0] // 2))
    with pytest.raises(sf.EnvError, match="rgb_array"):
        sf.video(train(Constant, steps=10).policy, "none.gif", Constant)


class Fading(Constant):
    render_mode = "rgb_array"

    def render(self):
        return np.full((4, 4, 3), self.t % 256, np.uint8)


def test_floats_are_filmed_at_their_brightness_and_what_is_no_picture_is_refused():
    policy, env = train(Constant, steps=10).policy, Fading()
    for value, shape in [(0.8, (4, 4, 3)), (204.0, (4, 4, 3)), (np.uint8(204), (4, 4, 1))]:
        env.render = partial(np.full, shape, value)
        sf.video(policy, "a.gif", env)
        with Image.open("a.gif") as film:
            assert film.convert("RGB").getpixel((0, 0)) == (204, 204, 204)
    for rendered in (None, np.zeros((3, 8, 8), np.uint8)):
        env.render = lambda rendered=rendered: rendered
        with pytest.raises(sf.EnvError, match="render must return pixels"):
            sf.video(policy, "a.gif", env)


@pytest.mark.parametrize(("rate", "stride"), [(30, 2), (24, 1), (125, 5), (80, 4), (7, 1)])
def test_a_gif_plays_in_real_time(rate, stride):
    env = Fading(length=60 * stride - 1)
    env.metadata = {"render_fps": rate}
    sf.video(train(Constant, steps=10).policy, "a.gif", env)
    with Image.open("a.gif") as film:
        ends = np.cumsum([frame.info["duration"] for frame in ImageSequence.Iterator(film)])
    np.testing.assert_allclose(ends, np.arange(1, 61) * 1000 * stride / rate, atol=5.001)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a screen")
def test_without_a_screen_the_message_says_what_to_do(monkeypatch, capsys):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(screens, "_TRIAL", "import os; os.abort()")
    monkeypatch.setattr(screens, "_works", screens._works.__wrapped__)  # without its cache
    train("Hopper-v5", steps=10, out="run")
    assert main(["video", "run"]) == main(["eval", "run", "--render"]) == 1
    assert re.search("egl or osmesa.*apt install.*\n.*surefoot video", capsys.readouterr().err)


def test_help_loads_nothing_heavy_and_training_nothing_that_it_does_not_need():
    def loaded(*words):
        script = "import sys, surefoot.cli as cli; cli.main(); print(*sys.modules)"
        return set(
            subprocess.check_output([sys.executable, "-c", script, *words], text=True).split()
        )

    unneeded = {"torch", "ray", "onnx", "matplotlib", "tensorboard", "imageio_ffmpeg"}
    assert not loaded("--help") & {"numpy", "numba", "gymnasium", *unneeded}
    assert not loaded("train", "CartPole-v1", "--steps", "9", "--workers", "1") & unneeded
