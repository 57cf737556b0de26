"""Faults that a learning curve would not show."""

import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation, TransformReward
from helpers.envs import Bandit, Constant, Counter, Faulty, ShortOrLong
from helpers.runs import NARROW, Recorder, train, weights

import surefoot as sf


@pytest.mark.parametrize("norm_reward", [True, False])
def test_a_time_limit_is_bootstrapped(norm_reward):
    ppo = sf.PPO(gamma=0.9, n_steps=32, batch_size=64, learning_rate=sf.Schedule(3e-3))
    run = train(lambda: Constant(5), ppo, network=NARROW, steps=40_000, norm_reward=norm_reward)
    assert run.policy.value([0]) == pytest.approx(10, abs=0.1)


def test_termination_is_not_bootstrapped():
    ppo = sf.PPO(gamma=0.9, gae_lambda=1, n_steps=50)
    run = train(lambda: Counter(terminates=True), ppo, network=NARROW, steps=30_000)
    exact = [sum(0.9**k for k in range(5 - t)) for t in range(5)]
    np.testing.assert_allclose(run.policy.value(np.arange(5)[:, None]), exact, atol=0.05)


def test_the_final_observation_survives_a_reused_array():
    seen = Recorder()
    train(Counter, sf.PPO(n_steps=12), n_envs=1, steps=24, norm_obs=False, hooks=seen)
    first, second = seen.rollouts
    assert first.observations[:, 0].tolist() == [0, 1, 2, 3, 4] * 2 + [0, 1]
    assert first.final_observations[:, 0].tolist() == [5, 5, 2]
    assert second.final_observations[:, 0].tolist() == [5, 5, 4]
    assert second.segment_ends.tolist() == [3, 8, 12]


def test_the_bootstrap_uses_the_final_observation():
    # Each episode is one step, cut in a state that pays 1 for ever. Half of them start there.
    class IntoParadise(Constant):
        observation_space = Discrete(2)

        def observe(self):
            self.state = 1 if self.t else int(self.np_random.integers(2))
            return self.state

        def step(self, action):
            self.reward = float(self.state)
            return super().step(action)

    run = train(
        lambda: IntoParadise(1), sf.PPO(gamma=0.5, n_steps=32), network=NARROW, steps=15_000
    )
    np.testing.assert_allclose(run.policy.value([0, 1]), [1, 2], atol=0.02)


def test_the_last_minibatch_is_no_sliver():
    seen, ppo = Recorder(), sf.PPO(n_steps=65, batch_size=64, n_epochs=10)
    run = train("CartPole-v1", ppo, n_envs=1, steps=650, norm_obs=False, hooks=seen)
    assert np.isfinite(weights(run.policy)).all()
    assert seen.metric("gradient_steps").tolist() == [10] * 10
    assert not seen.metric("skipped_steps").any()


def shifted_cartpole():
    space = Box(-np.inf, np.inf, (4,))
    return TransformObservation(gym.make("CartPole-v1"), lambda x: x * 1000 + 500, space)


def test_the_normaliser_travels_with_the_policy_and_evaluation_leaves_it_alone(tmp_path):
    policy = train(shifted_cartpole, network=NARROW, steps=25_000).policy
    policy.save(tmp_path / "before")
    assert sf.evaluate(policy, shifted_cartpole, episodes=3).mean > 300
    policy.save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()

    observations = np.random.default_rng(0).normal(500, 100, (50, 4)).tolist()
    script = f"import surefoot as sf; print(sf.load('after').predict({observations}).tolist())"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert json.loads(output) == policy.predict(observations).tolist()
    assert set(json.loads(output)) == {0, 1}


def test_the_normaliser_has_seen_exactly_the_training_observations():
    seen = Recorder()
    run = train(shifted_cartpole, steps=5000, eval_every=1000, eval_episodes=2, hooks=seen)
    observed = np.concatenate([rollout.observations for rollout in seen.rollouts])
    samples, mean, variance = run.policy._state.normaliser.moments
    assert samples == 5000
    np.testing.assert_allclose([mean, variance], [observed.mean(0), observed.var(0)])


def test_with_a_rate_of_zero_the_ratio_is_one():
    seen = Recorder()
    train("Pendulum-v1", sf.PPO(learning_rate=0, clip_range=1e-9), steps=5000, hooks=seen)
    assert np.abs(seen.metric("kl")).max() < 1e-12
    assert not seen.metric("clip_fraction").any()


def test_precision_a_tiny_signal_on_a_huge_offset_is_learnt():
    def env():
        return Bandit(
            Box(-np.inf, np.inf, (1,), np.float64),
            Discrete(2),
            draw=lambda rng: 1e9 + rng.choice([-1.0, 1.0], 1),
            pay=lambda observation, action: action == (observation[0] > 1e9),
        )

    assert sf.evaluate(train(env, network=NARROW, steps=10_000).policy, env, episodes=50).mean == 1


def test_action_scale_a_wide_box_is_learnt():
    def env():
        return Bandit(
            Discrete(1), Box(0, 2000, (1,)), lambda rng: 0, lambda _, a: -abs(a[0] - 1500)
        )

    assert train(env, network=NARROW, steps=40_000).policy.predict(0)[0] == pytest.approx(
        1500, abs=30
    )


@pytest.mark.parametrize("factor", [1e6, 1e-6])
def test_reward_scale_does_not_matter(factor):
    def scaled():
        return TransformReward(gym.make("CartPole-v1"), lambda reward: reward * factor)

    ours, plain = (
        train(env, network=NARROW, steps=30_000).policy for env in (scaled, "CartPole-v1")
    )
    assert sf.evaluate(ours, "CartPole-v1").mean >= 475
    assert ours.value(np.zeros(4)) / factor == pytest.approx(plain.value(np.zeros(4)), rel=0.05)


@pytest.mark.parametrize("steps", [1, 2, 17, 299, 1001, 1330, 1349])
def test_the_budget_is_exact_and_the_rate_stays_positive(steps):
    made, seen = [], Recorder()

    def env():
        made.append(Constant())
        return made[-1]

    ppo = sf.PPO(n_steps=100, learning_rate=sf.Schedule(1e-3, 0))
    run = train(env, ppo, n_envs=3, steps=steps, hooks=seen)
    assert run.steps == sum(e.total_steps for e in made) == steps
    updated = [len(rollout) for rollout in seen.rollouts[-len(seen.of(sf.UpdateEvent)) :]]
    assert min(updated) >= min(150, 0.9 * steps)
    spent = np.array([event.steps for event in seen.of(sf.UpdateEvent)]) - updated
    np.testing.assert_allclose(seen.metric("learning_rate"), 1e-3 * (1 - spent / steps))


def test_one_object_for_training_and_evaluation_breaks_no_transition():
    env, seen = Counter(length=10), Recorder()
    settings = {"steps": 260, "eval_every": 20, "eval_episodes": 1, "norm_obs": False}
    train(env, sf.PPO(n_steps=13), eval_env=env, hooks=seen, **settings)
    assert len(seen.of(sf.EvaluationEvent)) == 13
    for rollout in seen.rollouts:
        following = np.roll(rollout.observations, -1, axis=0)
        following[rollout.segment_ends - 1] = rollout.final_observations
        np.testing.assert_array_equal(following, rollout.observations + 1)
        assert not rollout.terminated.any()
        assert set(rollout.episode_returns) == {10}
    assert not env.closed


def test_evaluation_does_not_favour_short_episodes():
    results = []
    for workers in (1, 2):
        seen = Recorder()
        run = train(
            ShortOrLong, network=NARROW, steps=5000, eval_every=2000, workers=workers, hooks=seen
        )
        results += [event.evaluation.lengths for event in seen.of(sf.EvaluationEvent)]
    assert len(results) == 4
    assert all(lengths == results[0] for lengths in results)
    assert len(results[0]) == 10
    assert set(results[0]) == {1, 100}
    assert sf.evaluate(run.policy, ShortOrLong, episodes=4, seed=1).lengths == [100, 1, 100, 1]


def test_an_endless_episode_is_capped_with_a_warning(recwarn):
    policy = train(Constant, steps=10).policy
    assert sf.evaluate(policy, Constant(-1), episodes=1, max_steps=7).lengths == [7]
    limited = gym.wrappers.TimeLimit(Constant(-1), 12_000)
    assert sf.evaluate(policy, limited, episodes=1).lengths == [12_000]
    assert not recwarn
    with pytest.warns(UserWarning, match="cut at 10,000 steps"):
        assert sf.evaluate(policy, Constant(-1), episodes=1).lengths == [10_000]


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        Box(-1, 1, (2, 3)),
        Box(2, 5, (2,), np.float64),
        Box(-0.1, 0.3, ()),
        Box(0, 9, (2,), np.int32),
        Box(np.float32([-np.inf, 0, 1]), np.float32([np.inf, np.inf, 1])),
        Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,)),
    ],
    ids=str,
)
@pytest.mark.parametrize("rescale", [True, False])
def test_every_action_is_in_its_space(space, rescale, tmp_path):
    options = {"rescale_actions": rescale, "network": sf.MLP(log_std_init=1)}
    train(lambda: Constant(action_space=space), steps=500, out=tmp_path, **options)
    policy = sf.load(tmp_path)
    assert policy.action_space == space
    assert space.contains(policy.predict([0]))
    actions = policy.predict(np.zeros((50, 1)), deterministic=False, rng=np.random.default_rng(0))
    assert all(space.contains(actions[i, ...]) for i in range(50))
    assert np.abs(actions).max() < 100


@pytest.mark.parametrize(
    ("fault", "length", "message"),
    [
        ("reward", 50, "Environment 0, step 7: the reward is nan"),
        ("observation", 50, "Environment 0, step 7: the observation has inf at index 0"),
        ("observation", 7, "Environment 0, step 7: the observation has inf at index 0"),
        ("huge reward", 50, r"step 7: the reward is 1e\+200"),
        ("huge observation", 50, r"step 7: the observation has 1e\+200"),
        ("four values", 50, "expected 5, got 4.*terminated, truncated"),
    ],
)
def test_bad_data_is_named_and_never_learnt(fault, length, message, tmp_path):
    with pytest.raises(sf.EnvError, match=message):
        train(lambda: Faulty(fault, length), sf.PPO(n_steps=4), steps=1000, out=tmp_path)
    assert np.isfinite(weights(sf.load(tmp_path))).all()


@pytest.mark.filterwarnings("ignore:Gradient steps were skipped")
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_an_absurd_rate_leaves_finite_weights(activation):
    network = sf.MLP(activation=activation)
    run = train("Pendulum-v1", sf.PPO(learning_rate=10), network=network, steps=8000)
    assert np.isfinite(weights(run.policy)).all()
    assert np.isfinite(run.policy.predict([1, 0, 0])).all()


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_an_output_that_overflows_never_becomes_an_action(engine):
    options = {"norm_obs": False, "network": sf.MLP(activation="relu"), "engine": engine}
    with pytest.raises(sf.EnvError, match=r"Environment 0, step 7: .*output overflow"):
        train(lambda: Faulty("too large for float32"), **options)


def test_a_factory_that_shares_one_environment_is_refused():
    shared = Constant()
    with pytest.raises(sf.EnvError, match="same environment each time"):
        train(lambda: gym.Wrapper(shared), n_envs=2)
    assert not shared.closed
