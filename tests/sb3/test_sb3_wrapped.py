"""A model that was trained inside vector wrappers, once it is a file."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3
from gymnasium.spaces import Box, Dict, Discrete
from helpers import FIXTURES
from helpers.envs import Sampled
from stable_baselines3.common import vec_env as theirs

import surefoot as sf
from surefoot.cli import main
from surefoot.sb3 import PPO
from surefoot.sb3.common import vec_env as ours
from surefoot.sb3.common.callbacks import CheckpointCallback, EvalCallback

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "learning_rate": 0.05, "seed": 0}
PENDULUM = partial(gym.make, "Pendulum-v1", max_episode_steps=12)
RAW = np.array([[0.6, 0.8, -3.0], [-1.0, 0.0, 5.0]], np.float32)


class Scaled(ours.VecEnvWrapper):
    def __init__(self, venv, factor):
        super().__init__(venv)
        self.factor = factor

    def reset(self):
        return self.venv.reset() * self.factor

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        observations *= self.factor
        return observations, *rest


def pendulum(module=ours):
    return module.DummyVecEnv([PENDULUM])


def actions(model, observations):
    return model.predict(observations, deterministic=True)[0]


def play(model, vector):
    """The return of the episode with seed 0, as an SB3 script plays it."""
    if normalising := model.get_vec_normalize_env():
        normalising.training = normalising.norm_reward = False
    vector.seed(0)
    observations, total = vector.reset(), 0.0
    for _ in range(12):
        observations, rewards, *_ = vector.step(actions(model, observations))
        total += rewards[0]
    return pytest.approx(total, rel=1e-5)


def score(path):
    return sf.evaluate(sf.load(path), PENDULUM, episodes=1).mean


@pytest.mark.parametrize("module", [ours, theirs])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m, v: m.VecNormalize(v, clip_obs=1.2),
        lambda m, v: m.VecNormalize(v, norm_obs=False),
        lambda m, v: m.VecFrameStack(v, 3),
        lambda m, v: m.VecNormalize(m.VecFrameStack(m.VecMonitor(v), 3)),
        lambda m, v: m.VecCheckNan(m.VecFrameStack(m.VecNormalize(v), 3)),
        lambda m, v: Scaled(m.VecNormalize(v), 1),
    ],
)
def test_the_file_plays_the_episode_that_the_wrapped_model_plays(module, wrap):
    vector = wrap(module, pendulum(module))
    model = PPO("MlpPolicy", vector, **SMALL).learn(64)
    model.save("model")
    PPO.load("model").save("again")
    copy.deepcopy(model).save("copy")
    assert main(["import", "model.zip"]) == 0
    expected = play(model, vector)
    for path in ("model.zip", "again.zip", "copy.zip", "model.safetensors"):
        assert score(path) == expected
    assert play(PPO.load("model", vector), vector) == expected  # so it is not normalised twice


def test_the_files_of_callbacks_and_their_exports_hold_the_statistics():
    vector = ours.VecNormalize(pendulum())
    evaluation = EvalCallback(ours.VecNormalize(pendulum()), None, None, 1, 40, None, ".")
    checkpoint = CheckpointCallback(40, ".", save_vecnormalize=True)
    PPO("MlpPolicy", vector, **SMALL).learn(64, [evaluation, checkpoint])
    loaded = ours.VecNormalize.load("rl_model_vecnormalize_40_steps.pkl", pendulum())
    for path in ("best_model.zip", "rl_model_40_steps.zip"):
        expected = actions(PPO.load(path, loaded), loaded.normalize_obs(RAW))
        assert np.abs(expected - actions(PPO.load(path), RAW)).max() > 1e-2
        np.testing.assert_allclose(sf.load(path).predict(RAW), expected, atol=1e-5)
    assert main(["export", path, "--out", "model.onnx"]) == 0
    session = onnxruntime.InferenceSession("model.onnx")
    exported = session.run(None, {session.get_inputs()[0].name: RAW})[0]
    np.testing.assert_allclose(exported, expected, atol=1e-5)


def test_a_dicts_entries_keep_their_own_statistics():
    space = Dict(a=Box(3, 90, (2, 2)), b=Discrete(3), c=Box(20, 30, (1,)))
    raw = ours.DummyVecEnv([partial(Sampled, space, Box(-9, 9, (2,)))] * 4)
    vector = ours.VecNormalize(raw, norm_obs_keys=["c"])
    model = PPO("MultiInputPolicy", vector, **SMALL).learn(1)
    model.save("model")
    expected = actions(model, vector.normalize_obs(batch := raw.reset()))
    np.testing.assert_allclose(sf.load("model.zip").predict(batch), expected, atol=1e-5)


def test_the_statistics_are_those_that_the_weights_were_last_trained_with():
    vector = ours.VecNormalize(pendulum())
    model = PPO("MlpPolicy", vector, **SMALL).learn(32)
    expected = actions(model, vector.normalize_obs(RAW))
    model.set_env(pendulum())
    model.save("model")
    PPO.load("model", ours.VecNormalize(pendulum())).save("again")
    for path in ("model.zip", "again.zip"):
        np.testing.assert_allclose(sf.load(path).predict(RAW), expected, atol=1e-5)
    model.learn(32).save("raw")
    np.testing.assert_array_equal(sf.load("raw.zip").predict(RAW), actions(model, RAW))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Scaled(pendulum(), 2), "Scaled"),
        (lambda: Scaled(ours.VecNormalize(pendulum()), 2), "VecNormalize, Scaled"),
        (lambda: ours.VecNormalize(ours.VecNormalize(pendulum())), "VecNormalize, VecNormalize"),
        (lambda: gym.wrappers.NormalizeObservation(PENDULUM()), "NormalizeObservation"),
    ],
)
def test_a_wrapper_that_no_file_can_hold_is_named(make, name, capsys):
    model = PPO("MlpPolicy", make(), **SMALL).learn(32)
    model.save("model")
    np.testing.assert_array_equal(actions(PPO.load("model"), RAW), actions(model, RAW))
    with pytest.raises(sf.FileError, match=f"came through {name}, which"):
        sf.load("model.zip")
    assert main(["import", "model.zip"]) == 1
    assert "--wrappers" in capsys.readouterr().err
    assert main(["import", "model.zip", "--wrappers", "none"]) == 0


def test_transposed_and_normalised_images_are_not_taken_for_raw_ones():
    env = partial(Sampled, Box(0, 255, (4, 5, 2), np.uint8), Box(-9, 9, (1,)))
    transposed = ours.VecTransposeImage(ours.DummyVecEnv([env]))
    vector = ours.VecNormalize(transposed)
    model = PPO("MlpPolicy", vector, **SMALL).learn(32)
    model.save("model")
    expected = actions(model, vector.normalize_obs(images := transposed.reset()))
    np.testing.assert_allclose(sf.load("model.zip").predict(images), expected, atol=1e-4)
    with pytest.raises(sf.EnvError, match="observation space"):
        sf.evaluate(sf.load("model.zip"), env)


def test_sb3s_file_stays_incomplete_until_it_gets_its_statistics():
    vector = theirs.VecNormalize(pendulum(theirs))
    model = sb3.PPO("MlpPolicy", vector, **SMALL).learn(32)
    model.save("theirs")
    vector.save("statistics.pkl")
    PPO.load("theirs").save("without")
    with pytest.raises(sf.FileError, match="--vecnormalize"):
        sf.load("without.zip")
    assert main(["import", "without.zip"]) == 1
    assert main(["import", "without.zip", "--vecnormalize", "statistics.pkl"]) == 0
    PPO.load("theirs", ours.VecNormalize.load("statistics.pkl", pendulum())).save("with")
    assert score("with.zip") == score("without.safetensors") == play(model, vector)
    with pytest.raises(sf.EnvError, match="a second time"):
        PPO.load("without.safetensors", vector)


def test_a_stored_model_keeps_its_statistics_apart_from_its_network():
    path = FIXTURES / "v5/policies/adapter-vecnormalize.zip"
    np.testing.assert_allclose(sf.load(path).predict(RAW).ravel(), [-0.123873, 0.01752], atol=1e-5)
    model = PPO.load(path, ours.VecNormalize(pendulum()))  # It was trained on two environments.
    np.testing.assert_allclose(actions(model, RAW).ravel(), [-0.149334, 0.340185], atol=1e-5)
