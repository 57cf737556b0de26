"""Real environments are learnt, and each option does what it says."""

import gymnasium as gym
import numpy as np
import pytest
from helpers.envs import TAXI
from helpers.runs import NARROW, Recorder, train, weights

import surefoot as sf


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        pytest.param(sf.PPO(), {}, id="ppo"),
        pytest.param(sf.PPO(objective="fixed_kl", kl_coef=3), {"network": NARROW}, id="fixed_kl"),
        pytest.param(sf.PPO(objective="adaptive_kl"), {"network": NARROW}, id="adaptive_kl"),
        pytest.param(sf.PPO(), {"network": sf.MLP(shared_layers=(64, 64))}, id="trunk"),
        pytest.param(sf.PPO(), {"preset": "textbook", "steps": 100_000}, id="textbook"),
        pytest.param(sf.TRPO(), {}, id="trpo"),
        pytest.param(sf.TRPO(line_search=False, sub_sampling_factor=4), {}, id="natural"),
        pytest.param(sf.PolicyGradient(), {"steps": 100_000}, id="pg"),
    ],
)
def test_cartpole(algorithm, settings):
    run = train("CartPole-v1", algorithm, **{"steps": 50_000, "seed": 1} | settings)
    assert sf.evaluate(run.policy, episodes=20, seed=100).mean >= 475


def test_pendulum():
    run = train("Pendulum-v1", steps=70_000, seed=1)
    assert sf.evaluate(run.policy, episodes=50, seed=100).mean >= -250


def test_masked_taxi():
    network = sf.MLP(actor_layers=[32], critic_layers=[32])
    run = train(TAXI, sf.PPO(learning_rate=3e-3), network=network, steps=80_000, seed=1)
    assert sf.evaluate(run.policy, episodes=30, seed=100).mean > 0


def test_discrete_observations():
    def shifted():
        env, space = gym.make("FrozenLake-v1", is_slippery=False), gym.spaces.Discrete(16, start=5)
        return gym.wrappers.TransformObservation(env, lambda state: state + 5, space)

    assert sf.evaluate(train(shifted, network=NARROW, steps=30_000).policy, shifted).mean == 1


@pytest.mark.usefixtures("_one_core")
def test_walker_improves_on_real_mujoco(tmp_path):
    kwargs = {"exclude_current_positions_from_observation": False}
    train("Walker2d-v5", steps=30_000, env_kwargs=kwargs, workers=2, out=tmp_path)
    policy = sf.load(tmp_path)
    assert policy.observation_space.shape == (18,)
    assert sf.evaluate(policy, "Walker2d-v5", episodes=3).mean > 200


def observed(algorithm, **settings):
    seen = Recorder()
    run = train("Pendulum-v1", algorithm, **{"steps": 4400, "hooks": seen} | settings)
    return run, seen


def test_target_kl_ends_updates_early():
    _, free = observed(sf.PPO(learning_rate=1e-2))
    _, held = observed(sf.PPO(learning_rate=1e-2, target_kl=1e-3))
    assert (held.metric("gradient_steps") < free.metric("gradient_steps")).all()


def test_the_entropy_bonus_raises_entropy():
    plain, bonus = (observed(sf.PPO(ent_coef=c))[1].metric("entropy")[-1] for c in (0, 1))
    assert bonus > plain + 0.05


def test_value_clipping_holds_the_critic_back():
    losses = [
        observed(sf.PPO(clip_range_vf=limit, recompute_advantage=False))[1].metric("value_loss")[0]
        for limit in (None, 1e-3)
    ]
    assert losses[1] > 1.2 * losses[0]


def test_recomputed_advantages_matter_from_the_second_epoch_on():
    for epochs, same in ((1, True), (2, False)):
        runs = [observed(sf.PPO(n_epochs=epochs, recompute_advantage=r))[0] for r in (True, False)]
        assert np.array_equal(*(weights(run.policy) for run in runs)) == same


def test_the_clip_range_and_entropy_coefficient_follow_schedules():
    ppo = sf.PPO(n_steps=125, clip_range="linear:0.4:0.2", ent_coef=sf.Schedule(0.04))
    _, seen = observed(ppo, steps=4000, norm_obs=False)
    assert seen.metric("clip_range") == pytest.approx([0.4, 0.35, 0.3, 0.25])
    assert seen.metric("ent_coef") == pytest.approx([0.04, 0.03, 0.02, 0.01])
