"""Using a policy, and its file."""

import contextlib
import errno
import os
import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Box, Discrete
from helpers import oracle
from helpers.envs import Constant
from helpers.runs import train, weights

import surefoot as sf
from surefoot.policy.container import pack, unpack
from surefoot.policy.file import PolicyFile, policy_file_bytes

OBSERVATIONS = np.random.default_rng(0).normal(size=(70, 3)) * [1, 1, 40]


@pytest.fixture(scope="module")
def policy():
    network = sf.MLP(actor_layers=[33, 5], critic_layers=[17], activation="relu")
    return train("Pendulum-v1", steps=6000, network=network, env_kwargs={"g": 5.0}).policy


@pytest.fixture
def saved(policy, tmp_path):
    policy.save(tmp_path / "policy.safetensors")
    return tmp_path / "policy.safetensors"


def rewrite(path, change):
    change(*(stored := unpack(path)))
    path.write_bytes(pack(stored))


def test_the_file_alone_gives_the_answers_in_pytorch(policy, saved):
    tensors, architecture = safetensors.numpy.load_file(saved), policy._state.architecture
    flat = oracle.tensor(np.concatenate([tensors[name].ravel() for name in architecture.shapes]))
    spread = np.sqrt(tensors["normaliser.variance"] + 1e-8)
    features = np.clip((OBSERVATIONS - tensors["normaliser.mean"]) / spread, -10, 10)
    assert np.abs(features).max() == 10

    (dist,) = oracle.distributions(architecture, flat, features)
    oracle.assert_close(policy.predict(OBSERVATIONS), 2 * dist.mean.clamp(-1, 1))
    values = oracle.values(architecture, flat, features) * policy._state.value_scale
    oracle.assert_close(policy.value(OBSERVATIONS), values)


def test_one_observation_gets_what_it_gets_in_a_batch(policy):
    actions = policy.predict(OBSERVATIONS)
    assert actions.shape == (70, 1)
    np.testing.assert_array_equal([policy.predict(o) for o in OBSERVATIONS], actions)
    assert policy.value(OBSERVATIONS[69]) == policy.value(OBSERVATIONS)[69]
    assert policy.log_prob(OBSERVATIONS[3], actions[3]) == policy.log_prob(OBSERVATIONS, actions)[3]


def test_gaussian_samples_follow_log_prob_in_the_environments_units():
    network, space = sf.MLP(log_std_init=-2), Box(100, 300, (1,))
    policy = train(lambda: Constant(action_space=space), steps=100, network=network).policy
    grid = np.linspace(100, 300, 2001)
    mass = 0.1 * np.exp(policy.log_prob(np.zeros((2001, 1)), grid[:, None]))
    samples = policy.predict(np.zeros((20_000, 1)), False, rng=np.random.default_rng(0))
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert samples.mean() == pytest.approx(mass @ grid, abs=0.4)
    assert samples.var() == pytest.approx(mass @ (grid - mass @ grid) ** 2, rel=0.04)


def test_categorical_samples_follow_log_prob():
    space, wild = Discrete(4, start=-1), sf.PPO(learning_rate=0.005, normalize_advantage=False)
    policy = train(lambda: Constant(action_space=space), wild, steps=12, preset="paper").policy
    probabilities = np.exp(policy.log_prob(np.zeros((4, 1)), [-1, 0, 1, 2]))
    samples = policy.predict(np.zeros((40_000, 1)), False, rng=np.random.default_rng(0))
    assert 0.05 < np.ptp(probabilities) < 0.6
    np.testing.assert_allclose(np.bincount(samples + 1) / 40_000, probabilities, atol=0.008)
    with pytest.raises(sf.SettingError, match="must be in Discrete"):
        policy.log_prob([0], 3)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros(4), r"shape \(3,\).*not \(4,\)"),
        ([0, np.nan, 0], "nan at index 1"),
        ((np.zeros(3), {}), "reset"),
    ],
)
def test_a_bad_observation_is_refused(policy, observation, message):
    for method in (policy.predict, policy.value):
        with pytest.raises(sf.SettingError, match=message):
            method(observation)


def test_saving_and_pickling_keep_everything(policy, saved):
    for copy in (sf.load(saved), pickle.loads(pickle.dumps(policy))):
        np.testing.assert_array_equal(copy.predict(OBSERVATIONS), policy.predict(OBSERVATIONS))
        np.testing.assert_array_equal(copy.value(OBSERVATIONS), policy.value(OBSERVATIONS))
        assert (copy.env_id, copy.env_kwargs) == ("Pendulum-v1", {"g": 5.0})


def test_evaluate_equals_a_plain_loop_with_the_training_kwargs(policy):
    env, expected = gym.make("Pendulum-v1", g=5.0), []
    for seed in (4, 5):
        (observation, _), total = env.reset(seed=seed), 0.0
        for _ in range(200):
            observation, reward, *_ = env.step(policy.predict(observation))
            total += float(reward)
        expected.append(total)
    result = sf.evaluate(policy, "Pendulum-v1", episodes=2, seed=4)
    assert (result.returns, result.lengths) == (expected, [200, 200])
    assert result.std == pytest.approx(abs(expected[0] - expected[1]) / 2)
    assert sf.evaluate(policy, episodes=2, seed=4, env_kwargs={"g": 10.0}) != result


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[:-10], "damaged"),
        (lambda content: b"steps,episodes\n" * 9, "not a policy"),
        (lambda content: b"PK\x03\x04" + content, "zip archive"),
        (lambda content: safetensors.numpy.save({"x": np.ones(1)}), "tensors but no policy"),
    ],
)
def test_a_foreign_or_cut_file_gets_a_named_error(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(sf.FileError, match=message):
        sf.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format_version=99), "version 99.*Upgrade"),
        (lambda header, _: header["observation_space"].update(shape=[10**7]), "larger than any"),
        (lambda header, _: header["action_space"].update(shape=[10**9] * 9), "larger than any"),
        (lambda header, _: header["network"].update(actor_layers=[60_000] * 99), "the limit is"),
        (lambda header, _: header.update(longest_episode=-1), "longest_episode is out of range"),
        (lambda header, _: header.update(fitted_actions=True), "no entry 'actions.offset'"),
        (lambda header, _: header.update(shared_statistics=True), "no entry 'normaliser.groups'"),
        (lambda header, _: header.update(mask_key="action_mask"), "damaged"),
        (lambda header, _: header.pop("action_space"), "no entry 'action_space'"),
        (lambda header, _: header["network"].update(critic_layers=[18]), "shape"),
        (lambda _, tensors: tensors.update(log_std=np.float32([np.nan])), "finite"),
    ],
)
def test_an_inconsistent_file_gets_a_named_error(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(sf.FileError, match=message):
        sf.load(saved)


def test_no_flipped_bit_goes_unnoticed(saved, policy):
    whole, rng = saved.read_bytes(), np.random.default_rng(0)
    for place in [*rng.integers(2000, size=200), *rng.integers(len(whole), size=100)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        saved.write_bytes(damaged)
        with contextlib.suppress(sf.FileError):
            assert contents_bytes(sf.load(saved)) == whole  # such as the last digit of a float


def contents_bytes(policy):
    return policy_file_bytes(PolicyFile(policy._state))


def test_a_file_cannot_make_us_import_a_module(saved):
    rewrite(saved, lambda header, _: header["env"].update(id="this:Pendulum-v1"))
    with pytest.raises(sf.SettingError, match="--env"):
        sf.evaluate(sf.load(saved))
    assert "this" not in sys.modules


def test_a_policy_on_the_wrong_environment(policy):
    with pytest.raises(sf.EnvError, match=r"observation space is .*CartPole-v1 has"):
        sf.evaluate(policy, "CartPole-v1")
    with pytest.raises(sf.EnvError, match="action space"):
        train(Constant, eval_env=Constant(action_space=Discrete(3)), eval_every=10)


def test_a_full_disk_leaves_the_last_good_file(policy, saved, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    other = train(Constant, steps=10).policy
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(sf.FileError, match="No space left"):
        other.save(saved)
    assert list(saved.parent.iterdir()) == [saved]
    np.testing.assert_array_equal(weights(sf.load(saved)), weights(policy))


@pytest.mark.parametrize("gravity", [np.array(5.0), {1: 5.0}], ids=str)
def test_kwargs_that_json_would_change_keep_their_types(gravity, tmp_path):
    gym.register("AnyKwargs-v0", lambda g: Constant())
    try:
        train("AnyKwargs-v0", env_kwargs={"g": gravity}, steps=5).policy.save(tmp_path / "policy")
    finally:
        del gym.registry["AnyKwargs-v0"]
    assert repr(sf.load(tmp_path / "policy").env_kwargs) == repr({"g": gravity})
