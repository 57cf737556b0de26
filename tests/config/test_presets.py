"""The default recipe: what it adapts to, and what it yields to."""

import math
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from helpers.envs import Constant
from helpers.runs import NARROW, Recorder, train, weights

import surefoot as sf
from surefoot.algorithms import ALGORITHMS
from surefoot.algorithms.ppo import MAX_RATE_FACTOR, MIN_RATE_FACTOR, steered_rate_factor
from surefoot.cli.flags import default_text
from surefoot.config.presets import PRESETS, REMOVED_PRESETS
from surefoot.config.run import resolve
from surefoot.core.settings import FROM_PRESET, declarations, values


class Hidden(gym.Env):
    """A task inside a user's class, which shows neither its name nor its time limit."""

    def __init__(self, task):
        self._env = gym.make(task)
        self.observation_space = self._env.observation_space
        self.action_space = self._env.action_space

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed)

    def step(self, action):
        return self._env.step(action)


class Lengths(Constant):
    """Its episodes have these lengths in turn. A negative one is cut, as by a time limit."""

    def __init__(self, lengths):
        super().__init__()
        self._lengths = iter(lengths)

    def reset(self, *, seed=None, options=None):
        self._length, self._taken = next(self._lengths, 10**6), 0
        return super().reset(seed=seed)

    def step(self, action):
        self._taken += 1
        ended = self._taken == abs(self._length)
        return self.observe(), 1.0, ended and self._length > 0, ended and self._length < 0, {}


def settings_of(env, algorithm=None, **given):
    """A run's settings, with the γ and λ that its one update used."""
    seen = Recorder()
    settings = train(env, algorithm, steps=8, hooks=seen, **given).settings
    return dict(settings) | {name: seen.metric(name)[0] for name in ("gamma", "gae_lambda")}


@pytest.mark.parametrize("algorithm", [sf.PPO, sf.TRPO, sf.PolicyGradient])
@pytest.mark.parametrize("task", ["Ant-v5", "HalfCheetah-v5", "Pendulum-v1"])
def test_hiding_a_task_changes_no_setting_but_where_gamma_comes_from(task, algorithm):
    named, hidden = (
        settings_of(env, algorithm(), n_envs=1) for env in (task, lambda: Hidden(task))
    )
    assert named["preset"] == "adaptive"
    assert hidden == named | {"gamma": 0.97}


@pytest.mark.parametrize(("limit", "gamma"), [(20, 0.97), (200, 0.975), (500, 0.99), (9000, 0.995)])
def test_gamma_comes_from_the_time_limit_and_is_printed(limit, gamma, capsys):
    kwargs = {"max_episode_steps": limit}
    assert settings_of("CartPole-v1", env_kwargs=kwargs, verbose=True)["gamma"] == gamma
    assert f"Gamma is {gamma}, from the time limit of {limit:,} steps" in capsys.readouterr().out


def test_a_vector_environment_has_the_time_limit_of_what_it_holds():
    assert settings_of(gym.make_vec("Pendulum-v1", 2, "sync"))["gamma"] == 0.975


def test_with_no_declared_limit_gamma_follows_the_episodes(capsys):
    seen, lengths = Recorder(), [9, 11] * 5 + [50, 50, 100, -400]
    options = {"n_envs": 1, "norm_obs": False, "action_masks": False, "verbose": True}
    train(lambda: Lengths(lengths), sf.PPO(n_steps=100), steps=800, hooks=seen, **options)
    by_longest = [0.97, 1 - 1 / 50, 1 - 1 / 100, 1 - 1 / 100, 1 - 1 / 200, 0.995]
    assert seen.metric("gamma") == pytest.approx([*by_longest, 1 - 5 / 400, 1 - 5 / 400])
    assert "Gamma ended at 0.9875, from the episodes and rewards" in capsys.readouterr().out


def test_a_gamma_from_the_episodes_is_used_as_a_given_one_is():
    runs = [
        train(lambda: Hidden("Pendulum-v1"), sf.PPO(gamma=gamma, n_steps=256), steps=3000, n_envs=1)
        for gamma in ("auto", 0.975, 0.99)
    ]
    same = [np.array_equal(weights(runs[0].policy), weights(run.policy)) for run in runs[1:]]
    assert same == [True, False]


@pytest.mark.parametrize("algorithm", [sf.PPO, sf.TRPO])
def test_swimmers_exception_is_told_and_yields_to_the_user(algorithm, capsys):
    def gamma(env, *asked, **given):
        return settings_of(env, *asked, n_envs=1, **given)["gamma"]

    assert gamma("Swimmer-v5", algorithm(), verbose=True) == 0.9999
    assert "Gamma is 0.9999, the preset's exception for this task" in capsys.readouterr().out
    assert gamma("Swimmer-v5", algorithm(gamma="auto")) == 0.995
    assert gamma("Swimmer-v5", algorithm(gamma=0.9), verbose=True) == 0.9
    assert "Gamma" not in capsys.readouterr().out
    assert gamma("Swimmer-v5", algorithm(), preset="paper") == 0.99


@pytest.mark.parametrize(
    ("actions", "std", "exponent", "gae_lambda", "kl"),
    [(1, 1, 0.35, 0.9, 0.04), (6, 0.35, 0.167, 0.9, 0.042), (17, 0.247, 0.059, 0.8, 0.119)],
)
def test_the_recipe_follows_the_number_of_actions(actions, std, exponent, gae_lambda, kl):
    found = settings_of(lambda: Constant(action_space=gym.spaces.Box(-1, 1, (actions,))))
    assert math.exp(found["log_std_init"]) == pytest.approx(std, abs=1e-3)
    assert (found["noise_exponent"], found["gae_lambda"]) == (exponent, gae_lambda)
    assert found["desired_kl"].start == kl


@pytest.mark.parametrize(
    ("actions", "damping", "delta"),
    [(1, 0.1, (0.025, 0.0075)), (6, 0.6, (0.045, 0.0135)), (17, 0.8, (0.053, 0.0159))],
)
def test_trpos_step_follows_the_number_of_actions(actions, damping, delta):
    space = gym.spaces.Box(-1, 1, (actions,))
    found = settings_of(lambda: Constant(action_space=space), sf.TRPO())
    assert (found["cg_damping"], found["target_kl"]) == (damping, sf.Schedule(*delta))


@pytest.mark.parametrize(
    ("preset", "algo"), [(name, algo) for name in PRESETS for algo in PRESETS[name].by_algorithm]
)
def test_each_preset_has_a_value_for_each_setting(preset, algo):
    assert (
        FROM_PRESET
        not in resolve({"preset": preset}, ALGORITHMS[algo](), sf.MLP()).values().values()
    )


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_an_algorithm_declares_no_default_that_the_default_recipe_replaces(algo):
    recipe, declared = PRESETS["adaptive"].settings_for(algo), values(ALGORITHMS[algo]())
    assert {declared[name] for name in recipe.keys() & declared.keys()} == {FROM_PRESET}


def test_settings_show_only_what_was_given():
    assert (repr(sf.PPO()), repr(sf.MLP())) == ("PPO()", "MLP()")
    assert repr(replace(sf.TRPO(gamma="0.9"), batch_size=8)).count("optimizer") == 0
    assert repr(sf.TRPO(gamma="0.9", cg_damping=0.1)) == "TRPO(gamma=0.9, cg_damping=0.1)"


def test_the_help_shows_each_algorithms_own_default():
    shown = default_text("optimizer", declarations(sf.PPO)["optimizer"], list(ALGORITHMS))
    assert shown == "soap; pg: adam"


@pytest.mark.parametrize("preset", REMOVED_PRESETS)
def test_a_removed_preset_is_refused_before_the_environment_is_made(preset):
    with pytest.raises(sf.SettingError, match=f"'{preset}' has been removed.*adaptive"):
        train(lambda: 1 / 0, preset=preset)


@pytest.mark.parametrize(
    ("given", "steered"),
    [
        ({}, True),
        ({"clip_range": 0.1}, True),
        ({"learning_rate": 3e-4}, False),
        ({"target_kl": 0.01}, False),
        ({"objective": "adaptive_kl"}, False),
        ({"learning_rate": 3e-4, "desired_kl": 0.01}, True),
    ],
)
def test_steering_yields_to_a_user_who_sets_the_size_of_an_update(given, steered):
    assert bool(settings_of("CartPole-v1", sf.PPO(**given))["desired_kl"]) is steered


@pytest.mark.parametrize(
    ("factor", "kl", "expected"),
    [
        (0.5, 0.02, 0.5),
        (0.5, 0.04, 0.5 * 2**-0.3),
        (0.5, 1e-9, 0.65),
        (0.5, 9.0, 0.3),
        (0.5, math.nan, 0.3),
        (0.5, 0.0, 0.5),
        (MAX_RATE_FACTOR, 1e-9, MAX_RATE_FACTOR),
        (MIN_RATE_FACTOR, 9.0, MIN_RATE_FACTOR),
    ],
)
def test_the_steering_rule(factor, kl, expected):
    assert steered_rate_factor(factor, kl, 0.02) == pytest.approx(expected)


@pytest.mark.parametrize("desired", [0.002, 0.03])
def test_steering_brings_the_kl_of_a_real_run_near_the_desired_one(desired):
    seen, ppo = Recorder(), sf.PPO(desired_kl=desired, n_steps=64, max_std_ratio=None)
    train("Hopper-v5", ppo, network=NARROW, steps=20_000, hooks=seen)
    assert desired / 1.5 < np.median(seen.metric("kl")[-20:]) < desired * 1.5


def test_a_policy_keeps_its_network_under_another_preset():
    first = train("Hopper-v5", preset="paper", steps=8, n_envs=1).policy
    again = settings_of("Hopper-v5", start_from=first, n_envs=1)
    assert (again["preset"], again["activation"]) == ("adaptive", "tanh")


def test_a_trunk_keeps_the_small_epsilon():
    networks = (sf.MLP(), sf.MLP(shared_layers=(8,)))
    assert [resolve({}, sf.PPO(), net).algorithm.actor_epsilon for net in networks] == [1e-3, 1e-5]
