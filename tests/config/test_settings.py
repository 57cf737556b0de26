"""Validation, and the order of precedence."""

import dataclasses

import numpy as np
import pytest
from helpers.envs import Constant
from helpers.runs import train

import surefoot as sf
from surefoot.config.run import RunSettings, resolve


def resolved(algorithm=None, network=None, **run):
    return resolve(run, algorithm or sf.PPO(), network or sf.MLP()).values()


@pytest.mark.parametrize("spelling", ["500k", "500_000", "5e5", "0.5M", 5e5, np.int64(500_000)])
def test_spellings_of_a_count(spelling):
    steps = RunSettings(steps=spelling).steps
    assert (steps, type(steps)) == (500_000, int)


@pytest.mark.parametrize("value", [0, -1, 1.5, "1.2345k", "1,000", "lots", True, np.nan, np.inf])
def test_what_is_no_count(value):
    with pytest.raises(sf.SettingError, match="steps must be a whole number from 1"):
        RunSettings(steps=value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sf.PPO(gama=0.9), "no setting 'gama'. Did you mean 'gamma'"),
        (lambda: sf.PPO(gamma=1.5), "gamma must be a number from 0 to 1, or auto, not 1.5"),
        (lambda: sf.PPO(gamma=np.nan), "gamma must be"),
        (lambda: sf.PPO(clip_range=0), "above 0"),
        (lambda: sf.PPO(learning_rate=lambda p: p), "use surefoot.Schedule"),
        (lambda: sf.PPO(learning_rate="linear:1e-3:-1"), "end must be a number of at least 0"),
        (lambda: sf.PPO(learning_rate="liner:1e-3:0"), "Did you mean 'linear'"),
        (lambda: sf.PPO("MlpPolicy", "CartPole-v1"), "by name"),
        (lambda: sf.MLP(actor_layers=[64, 0]), "layer widths"),
        (lambda: train(Constant, sf.PPO), r"such as surefoot\.PPO\(\)"),
        (lambda: train(Constant, preset="papers"), "Did you mean 'paper'"),
        (lambda: train(Constant, network=sf.MLP(actor_layers=[60_000] * 2)), "limit is"),
        (lambda: train(Constant, sf.PPO(n_steps=10**8), steps=10**12), "GB for rollouts"),
        (lambda: train(Constant(), n_envs=4), "cannot be copied"),
        (lambda: train(Constant(), eval_every=10), "eval_env"),
        (lambda: train(Constant(), env_kwargs={"length": 3}), "ready Env"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises(sf.SettingError, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: 3, "an environment id, a factory"),
        (lambda: lambda: None, "not None"),
    ],
)
def test_an_unsupported_environment_is_named(make, message):
    with pytest.raises(sf.EnvError, match=message):
        train(make())


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        sf.PPO().gamma = 0.5


def test_the_user_wins_over_the_preset_even_with_a_default_value():
    default = sf.PPO().vf_coef
    assert resolved(preset="textbook")["vf_coef"] == 1 != default
    assert resolved(sf.PPO(vf_coef=default), preset="textbook")["vf_coef"] == default
    assert resolved(preset="sb3", norm_obs=True)["norm_obs"] is True


def test_the_paper_and_sb3_presets():
    paper, sb3 = resolved(preset="paper", n_envs=2), resolved(preset="sb3", n_envs=2)
    expected = {"n_steps": 1024, "learning_rate": 3e-4, "n_epochs": 10, "gae_lambda": 0.95}
    expected |= {"critic_layers": (64, 64), "log_std_init": 0, "recompute_advantage": False}
    assert {name: paper[name] for name in expected} == expected
    differences = {name for name in paper if paper[name] != sb3[name]}
    assert differences == {"preset", "norm_obs", "norm_reward", "rescale_actions"}


def test_a_ready_environment_means_one_copy_and_no_evaluation():
    settings = sf.train(Constant(), steps=10, verbose=False).settings
    assert (settings["n_envs"], settings["eval_every"]) == (1, 0)
