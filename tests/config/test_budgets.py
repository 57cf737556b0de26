"""How the default recipe follows the budget."""

import gymnasium as gym
import numpy as np
import pytest
from helpers.envs import Constant
from helpers.runs import NARROW, Recorder, train, weights
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.config.plan import make_plan
from surefoot.config.presets import PRESETS
from surefoot.config.run import resolve
from surefoot.maths.horizon import Horizon

SIZES = ("n_envs", "n_steps", "batch_size", "n_epochs", "eval_every")


def sizes(env="Acrobot-v1", algorithm=None, names=SIZES, **run):
    run = {"compile_env": False, **run}
    found = make_plan(env, None, run, algorithm or sf.PPO(), None).config.values()
    return tuple(found[name] for name in names)


def robot():
    return Constant(action_space=gym.spaces.Box(-1, 1, (12,)))


@pytest.mark.parametrize(
    ("env", "steps", "expected"),
    [
        ("Acrobot-v1", 200_000, (8, 256, 128, 8, 10_000)),
        ("Acrobot-v1", 500_000, (8, 256, 256, 8, 10_000)),
        ("Acrobot-v1", 1_000_000, (16, 256, 256, 4, 20_000)),
        ("Acrobot-v1", 10_000_000, (64, 256, 1024, 1, 200_000)),
        ("Acrobot-v1", 10**9, (64, 1024, 4096, 1, 20_000_000)),
        (robot, 500_000, (8, 256, 256, 8, 10_000)),
        (robot, 3_000_000, (32, 256, 1024, 6, 60_000)),
    ],
)
def test_the_sizes_at_each_budget(env, steps, expected):
    assert sizes(env, steps=steps) == expected


@given(st.integers(1, 500_000), st.integers(1, 10_000))
def test_a_short_run_has_the_usual_rollout_for_any_number_of_environments(steps, n_envs):
    config = resolve({"steps": steps, "n_envs": n_envs}, sf.PPO(), sf.MLP())
    assert 2048 <= config.rollout_steps < 2048 + n_envs
    assert (config.algorithm.n_epochs, config.run.eval_every) == (8, 10_000)


@given(st.integers(1_000_000, 10**10), st.integers(1, 10_000))
def test_a_long_run_has_many_updates_of_several_minibatches(steps, n_envs):
    config = resolve({"steps": steps, "n_envs": n_envs}, sf.PPO(), sf.MLP())
    assert steps / config.rollout_steps >= 60
    assert config.rollout_steps / config.algorithm.batch_size >= 8


def test_thousands_of_environments_get_24_steps_each():
    config = resolve({"steps": "100M", "n_envs": 4096}, sf.PPO(), sf.MLP())
    assert (config.algorithm.n_steps, config.algorithm.batch_size) == (24, 6144)


def test_a_users_rollout_is_not_multiplied_by_more_environments():
    assert sizes(algorithm=sf.PPO(n_steps=128), steps="10M")[:3] == (8, 128, 256)


def test_large_observations_keep_rollouts_small():
    class Camera(Constant):
        observation_space = gym.spaces.Box(-1, 1, (20_000,))

        def observe(self):
            return np.zeros(20_000, np.float32)

    assert sizes(Camera, steps="10M")[:4] == (8, 256, 256, 8)


def test_trpo_takes_its_fisher_products_on_a_sample_of_a_large_rollout():
    names = ("n_envs", "n_critic_updates", "sub_sampling_factor")
    assert sizes(robot, sf.TRPO(), names, steps="500k") == (8, 8, 1)
    assert sizes(robot, sf.TRPO(), names, steps="10M") == (64, 4, 4)


@pytest.mark.parametrize(
    ("own", "factor"),
    [({}, 16), ({"n_steps": 128}, 1), ({"n_steps": 2048}, 4), ({"n_episodes": 1}, 1)],
)
def test_trpo_keeps_enough_states_of_a_users_own_rollout(own, factor):
    config = resolve({"steps": "100M"}, sf.TRPO(**own), sf.MLP())
    assert config.algorithm.sub_sampling_factor == factor


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"adaptive"}))
def test_a_named_recipe_is_the_same_at_any_budget(preset):
    short, long = (
        resolve({"preset": preset, "steps": steps}, sf.PPO(), sf.MLP()).values()
        for steps in (1_000, 10**9)
    )
    assert short | {"steps": 10**9} == long


def test_each_of_many_environments_waits_for_its_late_reward():
    rollout = Horizon(wait=600).rollout_steps(64 * 256)
    assert rollout / 64 == 768


def test_a_resume_with_a_long_budget_keeps_the_runs_own_sizes(tmp_path):
    class Stop(sf.Hook):
        def on_update(self, event):
            event.stop()

    train("CartPole-v1", network=NARROW, steps=600, out=tmp_path)
    seen = Recorder()
    run = sf.resume(tmp_path, steps="10M", hooks=[seen, Stop()], verbose=False)
    assert [run.settings[name] for name in ("n_envs", "n_epochs")] == [8, 8]
    assert len(seen.rollouts[-1]) == 2048


def test_a_long_run_has_the_same_weights_for_any_number_of_workers():
    class Stop(sf.Hook):
        def on_update(self, event):
            if event.steps > 30_000:
                event.stop()

    one, two = (train("CartPole-v1", steps="10M", workers=n, hooks=Stop()) for n in (1, 2))
    assert np.array_equal(weights(one.policy), weights(two.policy))
