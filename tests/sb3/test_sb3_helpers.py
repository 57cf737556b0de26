"""The rest of what SB3's scripts import, with SB3's own as the oracle."""

import copy
import csv
import importlib
import inspect
import json
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium.spaces import Box, Dict, Discrete
from helpers.envs import Constant, Seeded
from stable_baselines3.common import callbacks as their_callbacks
from stable_baselines3.common import env_util as their_env_util
from stable_baselines3.common import monitor as their_monitor
from stable_baselines3.common import results_plotter as their_plotter
from stable_baselines3.common import utils as their_utils
from stable_baselines3.common import vec_env as theirs

import surefoot as sf
from surefoot.cli import main
from surefoot.sb3 import PPO
from surefoot.sb3.common import callbacks, results_plotter, utils
from surefoot.sb3.common import vec_env as ours
from surefoot.sb3.common.env_checker import check_env
from surefoot.sb3.common.env_util import make_vec_env
from surefoot.sb3.common.logger import configure
from surefoot.sb3.common.monitor import Monitor, load_results

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}
VECTOR, IMAGE = Box(3, 90, (2, 3)), Box(0, 255, (5, 6, 2), np.uint8)


def transcript(vector):
    vector.seed(3)
    rows = [copy.deepcopy(vector.reset())]
    for t in range(60):
        *arrays, infos = vector.step(np.array([t % 2, 1]))
        kept = [{**info, "episode": {**info.get("episode", {}), "t": 0}} for info in infos]
        rows.append(copy.deepcopy([arrays, kept]))
    return rows


def assert_close(found, wanted):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair)
        return
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    if np.ndim(wanted):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)


@pytest.mark.parametrize(
    ("space", "wrap"),
    [
        (VECTOR, lambda m, v: m.VecNormalize(m.VecMonitor(v), clip_obs=1.5, gamma=0.9)),
        (VECTOR, lambda m, v: m.VecFrameStack(m.VecNormalize(v, norm_reward=False), 3)),
        (IMAGE, lambda m, v: m.VecNormalize(m.VecFrameStack(v, 2))),
        (Box(0, 255, (2, 5, 6), np.uint8), lambda m, v: m.VecFrameStack(v, 4)),
        (Dict(a=VECTOR, b=IMAGE), lambda m, v: m.VecFrameStack(v, 2, {"a": "first", "b": None})),
        (Dict(a=VECTOR, b=Discrete(3)), lambda m, v: m.VecNormalize(v, norm_obs_keys=["a"])),
        (IMAGE, lambda m, v: m.VecCheckNan(m.VecFrameStack(m.VecTransposeImage(v), 2))),
        (Dict(a=VECTOR, b=IMAGE), lambda m, v: m.VecTransposeImage(v)),
        (IMAGE, lambda m, v: m.VecTransposeImage(v, skip=True)),
    ],
)
def test_wrappers_give_what_sb3s_give(space, wrap):
    own, peer = (wrap(m, m.DummyVecEnv([partial(Seeded, space)] * 2)) for m in (ours, theirs))
    assert own.observation_space == peer.observation_space
    assert_close(transcript(own), transcript(peer))


@pytest.mark.parametrize("module", [ours, theirs])
@pytest.mark.parametrize("space", [VECTOR, Dict(a=VECTOR, b=VECTOR)])
def test_saved_statistics_load_from_either_library(module, space):
    makers = [partial(Seeded, space)] * 2
    saved = module.VecNormalize(module.DummyVecEnv(makers), clip_reward=0.5)
    transcript(saved)
    saved.save("statistics.pkl")
    loaded = ours.VecNormalize.load("statistics.pkl", ours.DummyVecEnv(makers))
    assert_close(transcript(loaded), transcript(saved))
    with pytest.raises(sf.SettingError, match=r"of shape|only a Box"):
        ours.VecNormalize.load("statistics.pkl", make_vec_env("CartPole-v1"))


def test_processes_give_what_one_process_gives_and_report_failures():
    makers = [partial(Seeded, Dict(a=VECTOR))] * 2
    with closing(ours.SubprocVecEnv(makers)) as vector:
        assert_close(transcript(vector), transcript(ours.DummyVecEnv(makers)))
        vector.set_attr("level", 4, indices=1)
        with pytest.raises(sf.EnvError, match=r"(?s)Environment 0 failed.*absent"):
            vector.env_method("absent")
        assert vector.get_attr("level") == [0, 4]
        assert (vector.has_attr("level"), vector.has_attr("absent")) == (True, False)
        assert PPO("MultiInputPolicy", vector, **SMALL).learn(64).num_timesteps == 64
        vector.processes[1].kill()
        with pytest.raises(sf.EnvError, match="Environment 1 has lost its process"):
            vector.reset()
    assert not any(process.is_alive() for process in vector.processes)


def test_a_process_finishes_a_slow_close_even_in_the_middle_of_a_step():
    class SlowToClose(Constant):  # local, so that the process need not import this file
        def close(self):
            time.sleep(5.5)
            Path("recording").write_text("whole")

    vector = ours.SubprocVecEnv([SlowToClose])
    vector.reset()
    vector.step_async([vector.action_space.sample()])
    vector.close()
    assert Path("recording").read_text() == "whole"


def test_the_global_seed_gives_sb3s_episodes():
    firsts = []
    for make, seeding in ((make_vec_env, utils), (their_env_util.make_vec_env, their_utils)):
        seeding.set_random_seed(3)
        firsts.append([make("CartPole-v1", 2).reset() for _ in range(2)])
    np.testing.assert_array_equal(*firsts)


def test_set_attr_reaches_the_wrapper_that_sb3s_reaches():
    own, peer = make_vec_env("CartPole-v1"), their_env_util.make_vec_env("CartPole-v1")
    peer.set_attr("gravity", 1.0)
    with pytest.warns(UserWarning, match="set_wrapper_attr"):
        own.set_attr("gravity", 1.0)
    for vector in (own, peer):
        assert (vector.get_attr("gravity"), vector.envs[0].unwrapped.gravity) == ([1.0], 9.8)
    own.env_method("set_wrapper_attr", "length", 2.0)
    assert own.envs[0].unwrapped.length == 2.0


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.get_linear_fn(1e-3, 1e-4, 0.5),
        lambda m: m.FloatSchedule(m.LinearSchedule(1e-4, 1e-3, 1.0)),
        lambda m: m.get_schedule_fn(m.constant_fn(0.25)),
        lambda m: m.ConstantSchedule(0.5),
    ],
)
def test_a_schedule_equals_sb3s_and_comes_back_from_either_librarys_file(make):
    PPO("MlpPolicy", Constant(), make(utils)).save("ours")
    sb3.PPO("MlpPolicy", Constant(), make(their_utils)).save("theirs")
    points = np.linspace(0, 1, 12).tolist()
    for schedule in (make(utils), PPO.load("ours").lr_schedule, PPO.load("theirs").lr_schedule):
        assert list(map(schedule, points)) == pytest.approx(list(map(make(their_utils), points)))


@pytest.mark.parametrize("module", [ours, theirs])
def test_a_number_that_is_not_finite_is_traced_to_its_source(module):
    env = Constant()
    env.step = lambda _: (np.zeros(1), np.inf, False, False, {})
    inner = module.DummyVecEnv([lambda: env])
    inner.reset()
    with pytest.warns(UserWarning, match="found inf in rewards") as caught:
        list(map(module.VecCheckNan(inner).step, np.zeros((2, 1))))
    assert len(caught) == 1
    strict = module.VecCheckNan(inner, raise_exception=True, check_inf=False)
    strict.step(np.zeros(1))
    with pytest.raises(ValueError, match=r"(?s)found nan in actions.*model"):
        strict.step(np.array([np.nan]))


class Brightening(Constant):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def render(self):
        return np.full((15, 21, 3), 20 * self.total_steps, np.uint8)


def test_films_have_sb3s_names_frames_and_grid():
    inner = ours.DummyVecEnv([Brightening] * 3)
    vector = ours.VecVideoRecorder(inner, "films", lambda step: step % 6 == 0, video_length=3)
    vector.reset()
    for _ in range(7):
        vector.step([vector.action_space.sample()] * 3)
    peer = theirs.DummyVecEnv([lambda env=env: env for env in inner.envs])
    np.testing.assert_array_equal(vector.render(), peer.render())
    vector.close()
    films = {one.name: list(imageio_ffmpeg.read_frames(one))[1:] for one in Path("films").iterdir()}
    assert {name: [round(frame[0] / 20) for frame in films[name]] for name in films} == {
        "rl-video-step-0-to-step-3.mp4": [0, 1, 2, 3],
        "rl-video-step-6-to-step-9.mp4": [6, 7],
    }
    with pytest.raises(sf.EnvError, match="render_mode"):
        ours.VecVideoRecorder(make_vec_env(Constant), "films", bool)


def test_text_in_a_csv_file_is_no_formula():
    logger = configure("logs", ["csv"])
    for row in ({"=a": "=1+1"}, {"=a": -1, "b": "@x"}):
        for key, value in row.items():
            logger.record(key, value)
        logger.dump()
    lines = Path("logs/progress.csv").read_text().splitlines()
    assert list(csv.reader(lines)) == [["'=a", "b"], ["'=1+1", ""], ["-1", "'@x"]]

    env = Constant()
    env.step = lambda _: (np.zeros(1), -1.0, True, False, {"+note": "=1+1"})
    Monitor(env, "logs/run", info_keywords=["+note"]).step(0)
    assert Path("logs/run.monitor.csv").read_text().splitlines()[2].endswith(",'=1+1")
    assert load_results("logs")[["r", "+note"]].to_numpy().tolist() == [[-1.0, "=1+1"]]


def test_sb3s_evaluation_gets_the_statistics_of_our_wrapper():
    training, scoring = (ours.VecNormalize(make_vec_env("CartPole-v1")) for _ in range(2))
    scoring.training = False
    callback = their_callbacks.EvalCallback(scoring, eval_freq=32, n_eval_episodes=1, verbose=0)
    PPO("MlpPolicy", training, **SMALL).learn(32, callback)
    assert np.array_equal(scoring.obs_rms.mean, training.obs_rms.mean)


@pytest.mark.parametrize("seed", range(5))
def test_the_stopping_callbacks_stop_when_sb3s_do(seed):
    def answers(module):
        rng, model = np.random.default_rng(seed), SimpleNamespace(num_timesteps=0)
        model.get_env = lambda: SimpleNamespace(num_envs=2)
        parent = SimpleNamespace(best_mean_reward=-np.inf)
        made = [
            module.StopTrainingOnRewardThreshold(1.0),
            module.StopTrainingOnNoModelImprovement(2, min_evals=3),
            module.StopTrainingOnMaxEpisodes(4),
            module.EveryNTimesteps(5, module.StopTrainingOnMaxEpisodes(1)),
        ]
        for callback in made:
            callback.parent = parent
            callback.init_callback(model)
        for _ in range(30):
            model.num_timesteps += 2
            parent.best_mean_reward = max(parent.best_mean_reward, rng.normal())
            dones = rng.random(2) < 0.3
            for callback in made:
                callback.update_locals({"dones": dones})
                yield callback.on_step()

    assert list(answers(callbacks)) == list(answers(their_callbacks))


def test_results_are_read_as_sb3_reads_them():
    PPO("MlpPolicy", make_vec_env("CartPole-v1", 2, monitor_dir="."), **SMALL).learn(256)
    Monitor(Constant(), "unused")
    for axis in (results_plotter.X_TIMESTEPS, results_plotter.X_EPISODES, "walltime_hrs"):
        own = results_plotter.ts2xy(load_results("."), axis)
        assert len(own[0]) > 3
        np.testing.assert_allclose(
            own, their_plotter.ts2xy(their_monitor.load_results("."), axis), atol=1e-8
        )
    with pytest.raises(sf.FileError, match="has no"):
        load_results("absent")


def test_a_configured_logger_writes_each_format(tmp_path, capsys):
    logger = configure("logs", ["stdout", "log", "csv", "json"])
    for step, row in enumerate([{"a": 1}, {"a": 2, "b/c": 'x,"y'}, {"a": 3}]):
        for key, value in row.items():
            logger.record(key, value)
        logger.record("hidden", 0, exclude=("csv", "json", "log"))
        logger.dump(step)
    lines = (tmp_path / "logs/progress.csv").read_text().splitlines()
    assert list(csv.reader(lines)) == [["a", "b/c"], ["1", ""], ["2", 'x,"y'], ["3", ""]]
    assert json.loads((tmp_path / "logs/progress.json").read_text().splitlines()[2]) == {"a": 3}
    assert "hidden" in capsys.readouterr().out
    assert "| a " in (tmp_path / "logs/log.txt").read_text()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.zeros(2), 0.0, False, False, {}), "shape"),
        ((np.full(1, np.nan), 0.0, False, False, {}), "nan"),
        ((np.full(1, 1e9, np.float32), 0.0, False, False, {}), "outside"),
        ((np.zeros(1), None, False, False, {}), "reward"),
        ((np.zeros(1), 0.0, "no", False, {}), "terminated"),
        ((np.zeros(1), 0.0, False, False, None), "info"),
        ((np.zeros(1), 0.0, False, {}), "truncated"),
    ],
)
def test_check_env_names_the_fault(result, message):
    check_env(env := Constant())
    env.step = lambda _: result
    with pytest.raises(sf.EnvError, match=message):
        check_env(env)


@pytest.mark.parametrize("library", ["sb3", "ours"])
@pytest.mark.parametrize("stacked_first", [False, True])
def test_an_import_with_stacked_frames_plays_the_same_episode(library, stacked_first):
    module, algorithm = (theirs, sb3.PPO) if library == "sb3" else (ours, PPO)
    timed = module.DummyVecEnv([lambda: gym.wrappers.TimeLimit(gym.make("Pendulum-v1"), 12)])
    inner = module.VecFrameStack(timed, 3) if stacked_first else timed
    normalised = module.VecNormalize(inner, norm_reward=False)
    vector = normalised if stacked_first else module.VecFrameStack(normalised, 3)
    model = algorithm("MlpPolicy", vector, **SMALL | {"learning_rate": 0.05}).learn(64)
    model.save("model")
    normalised.save("statistics.pkl")
    normalised.training = False
    vector.seed(0)
    observations, total = vector.reset(), 0.0
    for _ in range(12):
        observations, rewards, *_ = vector.step(model.predict(observations, deterministic=True)[0])
        total += rewards[0]

    command = ["import", "model.zip", "--vecnormalize", "statistics.pkl", "--env", "Pendulum-v1"]
    assert main([*command, "--frame-stack", "2"]) == 1
    assert main([*command, "--frame-stack", "3", "--wrappers", "TimeLimit(12)"]) == 0
    assert sf.evaluate(sf.load("model.safetensors"), episodes=1).mean == pytest.approx(total, 1e-5)


SCRIPT = """
import sys
sys.modules["stable_baselines3"] = None
import gymnasium as gym, torch
from surefoot.sb3.common import results_plotter
from surefoot.sb3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from surefoot.sb3.common.env_util import make_vec_env
from surefoot.sb3.common.logger import configure
from surefoot.sb3.common.torch_layers import BaseFeaturesExtractor
from surefoot.sb3.common.utils import set_random_seed
from surefoot.sb3.common.vec_env import VecMonitor, VecNormalize
from surefoot.sb3.ppo import PPO, MlpPolicy

class Features(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, features_dim=8)
        self.layer = torch.nn.Linear(4, 8)

    def forward(self, observations):
        return self.layer(observations)

set_random_seed(0)
env = VecNormalize(VecMonitor(make_vec_env("CartPole-v1", 2), "logs/run"))
model = PPO(MlpPolicy, env, n_steps=32, policy_kwargs=dict(features_extractor_class=Features))
model.set_logger(configure("logs", ["csv", "tensorboard"]))
stop = StopTrainingOnRewardThreshold(1)
model.learn(10_000, EvalCallback(VecNormalize(make_vec_env("CartPole-v1")), stop, eval_freq=50))
assert model.num_timesteps == 100
model.save("model")
PPO.load("model").predict(env.reset())
results_plotter.plot_results(["logs"], None, results_plotter.X_TIMESTEPS, "$CartPole")
"""


def test_a_script_runs_without_sb3(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    assert "eval/mean_reward" in (tmp_path / "logs/progress.csv").read_text()


@pytest.mark.parametrize(
    "name",
    [
        *(f"vec_env.{name}" for name in (*ours.__all__, "VecNormalize.load")),
        *(f"callbacks.{name}" for name in callbacks.__all__),
        *("env_checker.check_env", "logger.configure"),
        *(f"utils.{name}" for name in utils.__all__),
        *("results_plotter.plot_results", "torch_layers.BaseFeaturesExtractor"),
    ],
)
def test_the_arguments_are_sb3s(name):
    def arguments(library):
        module, *path = name.split(".")
        found = importlib.import_module(f"{library}.common.{module}")
        for part in path:
            found = getattr(found, part)
        return [(one.name, one.default) for one in inspect.signature(found).parameters.values()]

    assert arguments("surefoot.sb3") == arguments("stable_baselines3")
