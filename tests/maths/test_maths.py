"""Advantages, statistics, schedules and minibatches against answers found another way."""

from itertools import pairwise

import numpy as np
import pytest
from helpers.envs import Constant
from helpers.runs import Recorder, train
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.algorithms.epochs import make_minibatches
from surefoot.maths.returns import explained_variance, generalized_advantages, td_errors
from surefoot.maths.schedules import value_at
from surefoot.policy.normaliser import RunningMoments
from surefoot.training.reward_scale import RewardScaler

seeds, fractions = st.integers(0, 2**31), st.floats(0, 1)
lengths = st.lists(st.integers(1, 12), min_size=1, max_size=6)


def test_advantages_by_hand():
    # An episode that terminates, then one cut by a time limit in a state worth 8.
    errors = td_errors(
        rewards=np.array([1.0, 2, 3, 4]),
        values=np.array([2.0, 4, 6, 2]),
        next_values=np.array([4.0, 99, 2, 8]),
        terminated=np.array([False, True, False, False]),
        gamma=0.5,
    )
    assert errors.tolist() == [1, -2, -2, 6]
    assert generalized_advantages(errors, np.array([2, 4]), 0.25).tolist() == [0.5, -2, -0.5, 6]


@given(lengths, fractions, fractions, seeds)
def test_gae_is_the_weighted_mean_of_n_step_advantages(sizes, gamma, lam, seed):
    rng, columns, expected = np.random.default_rng(seed), [], []
    for size in sizes:
        rewards, values, dies = rng.normal(size=size), rng.normal(size=size + 1), rng.random() < 0.5
        columns.append((rewards, values[:-1], values[1:], (np.arange(size) == size - 1) & dies))
        worth = np.append(values[:-1], 0 if dies else values[-1])
        for t in range(size):
            horizons = range(1, size - t + 1)
            returns = [
                rewards[t : t + n] @ gamma ** np.arange(n) + gamma**n * worth[t + n]
                for n in horizons
            ]
            mix = [(1 - lam) * lam ** (n - 1) for n in horizons[:-1]] + [lam ** (size - t - 1)]
            expected.append(np.dot(mix, returns) - values[t])
    errors = td_errors(*map(np.concatenate, zip(*columns, strict=True)), gamma)
    advantages = generalized_advantages(errors, np.cumsum(sizes), gamma * lam)
    np.testing.assert_allclose(advantages, expected, atol=1e-9)


@given(lengths, st.sampled_from([0, 1e9]), seeds)
def test_merged_moments_are_those_of_all_the_data(sizes, offset, seed):
    data = offset + np.random.default_rng(seed).normal(size=(sum(sizes), 3))
    moments = RunningMoments.empty(3)
    for part in np.split(data, np.cumsum(sizes)[:-1]):
        moments = moments.merged(part)
    assert moments.samples == len(data)
    np.testing.assert_allclose(moments.mean - offset, (data - offset).mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(moments.variance, (data - offset).var(axis=0), atol=1e-5)


def test_the_reward_scale_follows_episodes_across_rollouts():
    seen = Recorder()
    train(lambda: Constant(7), sf.PPO(n_steps=5), n_envs=3, steps=210, norm_obs=False, hooks=seen)
    scaler = RewardScaler(n_envs=3)
    for rollout in seen.rollouts:
        scaler.observe(rollout, rollout.rewards, gamma=0.5)
    assert scaler.scale == pytest.approx(np.std([2 - 0.5**t for t in range(7)]))
    assert [n for r in seen.rollouts for n in r.episode_lengths] == [7] * 30
    assert [total for r in seen.rollouts for total in r.episode_returns] == [7.0] * 30


def test_explained_variance():
    targets = np.array([1.0, 2, 3])
    assert explained_variance(targets + 5, targets) == 1
    assert explained_variance(targets / 2, targets) == pytest.approx(0.75)
    assert np.isnan(explained_variance(targets, np.ones(3)))


def test_schedules():
    assert [value_at(sf.Schedule(4, 2), p) for p in (0, 0.25, 1, 1.5)] == [4, 3.5, 2, 2]
    assert value_at(sf.Schedule(4, 0, "cosine"), 1 / 3) == pytest.approx(3)
    assert value_at(0.1, 0.5) == 0.1


@given(st.integers(1, 500), st.integers(1, 200))
def test_minibatches_use_each_sample_once_and_none_is_a_sliver(count, size):
    order, edges = make_minibatches(count, size, np.random.default_rng(0))
    sizes = [b - a for a, b in pairwise(edges)]
    assert sorted(order) == list(range(count))
    assert (edges[0], edges[-1]) == (0, count)
    assert set(sizes[:-1]) <= {size}
    assert min(count, size / 2) <= sizes[-1] < 1.5 * size
