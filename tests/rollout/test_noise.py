"""Exploration noise: its correlation in time, and the floor and the ceiling on its size."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from helpers.envs import Constant
from helpers.runs import Recorder, train, weights

import surefoot as sf
from surefoot.maths.noise import coloured


@pytest.mark.parametrize("exponent", [0.0, 0.5, 2.0])
@pytest.mark.parametrize("steps", [2, 63, 64])
def test_coloured_noise_is_standard_normal_with_the_asked_spectrum(steps, exponent):
    # Filtering the identity gives the filter's matrix F, and the noise's covariance is F Fᵀ.
    matrix = coloured(np.eye(steps), exponent)
    covariance = matrix @ matrix.T
    np.testing.assert_allclose(np.diag(covariance), 1)
    lags, cycles = np.arange(steps), np.arange(1, steps // 2 + 1)
    power = np.cos(2 * np.pi * np.outer(cycles, lags) / steps) @ covariance[0]
    np.testing.assert_allclose(power / power[0], cycles**-exponent)


def lag_one_correlations(env, exponent, **settings):
    """Of a frozen policy's sampled actions: with the next step's, and with the next copy's."""
    seen, ppo = Recorder(), sf.PPO(n_steps=199, noise_exponent=exponent, learning_rate=0)
    network = sf.MLP(actor_layers=[], critic_layers=[], log_std_init=0)
    train(env, ppo, network=network, steps=8 * 199, norm_obs=False, hooks=seen, **settings)
    actions = seen.of(sf.RolloutEvent)[0].rollout.actions.reshape(8, 199)
    assert actions.std() == pytest.approx(1, abs=0.1)
    return (actions[:, 1:] * actions[:, :-1]).mean(), (actions[1:] * actions[:-1]).mean()


@pytest.mark.parametrize("collector", ["compiled", "sequential", "vector"])
@pytest.mark.parametrize(("exponent", "expected"), [(0, 0), (0.5, 0.33)])
def test_each_collector_correlates_the_noise_along_one_environment(collector, exponent, expected):
    env = gym.make_vec("Pendulum-v1", 8, "sync") if collector == "vector" else "Pendulum-v1"
    in_time, across = lag_one_correlations(env, exponent, compile_env=collector == "compiled")
    assert (in_time, across) == pytest.approx((expected, 0), abs=0.08)


def test_correlation_leaves_discrete_actions_and_a_trained_policys_samples_alone():
    runs = [train("CartPole-v1", sf.PPO(noise_exponent=e), steps=600) for e in (0, 1)]
    assert np.array_equal(*(weights(run.policy) for run in runs))
    policy = train("Pendulum-v1", sf.PPO(noise_exponent=2), steps=600).policy
    actions = policy.predict(
        np.zeros((2000, 3)), deterministic=False, rng=np.random.default_rng(0)
    )[:, 0]
    assert abs(np.corrcoef(actions[1:], actions[:-1])[0, 1]) < 0.1


def mixed():
    return Constant(action_space=Tuple([Box(-1, 1, (2,)), Discrete(3), Box(-1, 1, (1,))]))


class Pointing(Constant):
    """Pays for an action near 0, so learning alone would shed all noise."""

    def __init__(self):
        super().__init__(action_space=Box(-1, 1, (1,)))

    def step(self, action):
        return self.observe(), -float(action[0] ** 2), True, False, {}


def log_std(policy):
    return policy.torch_module().log_std.detach().numpy()


@pytest.mark.parametrize("kind", ["compiled", "modules"])
def test_the_ceiling_holds_the_noise_down_against_an_entropy_bonus(kind):
    trunk = {"trunk": torch.nn.LazyLinear(4)} if kind == "modules" else {}
    network = (sf.Modules if trunk else sf.MLP)(log_std_init=-0.5, **trunk)
    ppo = sf.PPO(n_steps=25, ent_coef=10, max_std_ratio="linear:1:0.2")
    seen = Recorder()
    train(mixed, ppo, network=network, steps=100, n_envs=1, norm_obs=False, hooks=seen)
    for event, ratio in zip(seen.of(sf.UpdateEvent), [1, 0.8, 0.6, 0.4], strict=True):
        assert log_std(event.policy) == pytest.approx([-0.5 + math.log(ratio)] * 3, abs=1e-6)


@pytest.mark.parametrize(("env", "ratio"), [(mixed, 5), ("CartPole-v1", 0.01)])
def test_a_ceiling_changes_nothing_when_far_off_or_without_a_box(env, ratio):
    runs = [train(env, sf.TRPO(max_std_ratio=r), steps=600) for r in (ratio, None)]
    assert np.array_equal(*(weights(run.policy) for run in runs))


@pytest.mark.parametrize("algorithm", [sf.PPO, sf.TRPO, sf.PolicyGradient])
@pytest.mark.parametrize(("ceiling", "expected"), [(None, 1.5), (1.2, 1.2)])
def test_the_floor_holds_the_noise_up_unless_the_ceiling_is_lower(algorithm, ceiling, expected):
    settings = algorithm(n_steps=25, min_std_ratio=1.5, max_std_ratio=ceiling)
    policy = train(Pointing, settings, network=sf.MLP(log_std_init=-1), steps=1000, n_envs=1).policy
    assert log_std(policy) == pytest.approx([-1 + math.log(expected)], abs=0.02)
