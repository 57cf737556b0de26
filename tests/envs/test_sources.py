"""Vector environments, wrappers, and the other ways to name an environment."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers.envs import TAXI, Constant, Counter, Faulty, ShortOrLong
from helpers.runs import NARROW, Recorder, train, weights

import surefoot as sf
from surefoot.cli import main
from surefoot.config.run import RandomStreams
from surefoot.engines.backend import AUTO_ON_CPU
from surefoot.envs.factory import make_factory
from surefoot.policy.state import Behaviour
from surefoot.rollout.collector import Steps
from surefoot.workers.local import LocalWorker

each_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


class Fresh(Counter):
    def observe(self):
        return super().observe().copy()


def assert_unbroken(rollout):
    """In a `Counter`, each step leads from t to t + 1."""
    following = np.roll(rollout.observations, -1, axis=0)
    following[rollout.segment_ends - 1] = rollout.final_observations
    np.testing.assert_array_equal(following, rollout.observations + 1)


@each_mode
@pytest.mark.parametrize("lengths", [(3, 3), (1, 3, 7)], ids=str)
def test_no_reset_step_is_trained_on_or_counted(mode, lengths):
    kind = Fresh if mode == AutoresetMode.SAME_STEP else Counter
    members, seen = [kind(length=n, terminates=n == 3) for n in lengths], Recorder()
    env = SyncVectorEnv([lambda one=one: one for one in members], copy=False, autoreset_mode=mode)
    run = train(env, sf.PPO(n_steps=5), steps=301, hooks=seen)
    assert 301 <= run.steps == sum(one.total_steps for one in members) < 301 + len(lengths)
    assert sum(map(len, seen.rollouts)) == run.steps
    for rollout in seen.rollouts:
        assert_unbroken(rollout)
        assert (rollout.rewards == 1).all()
        assert set(rollout.episode_returns) == set(rollout.episode_lengths) <= set(lengths)
        ended = rollout.final_observations[:, 0] == 3
        ended &= np.array(lengths)[rollout.segment_envs] == 3
        assert (
            np.flatnonzero(rollout.terminated).tolist()
            == (rollout.segment_ends[ended] - 1).tolist()
        )
    episodes = sum(one.total_steps // one.length for one in members)
    assert sum(len(rollout.episode_returns) for rollout in seen.rollouts) == episodes
    assert not any(one.closed for one in members)


@each_mode
def test_an_async_vector_environment(mode):
    def env():
        return AsyncVectorEnv([lambda: gym.make(TAXI)] * 2, autoreset_mode=mode, context="fork")

    seen = Recorder()
    train(env, network=NARROW, steps=900, eval_every=900, eval_episodes=1, hooks=seen)
    assert {-1, -10} & set(seen.rollouts[0].rewards) == {-1}  # a masked move would cost 10


@pytest.mark.parametrize("algorithm", [sf.PPO(), sf.TRPO()], ids=["ppo", "trpo"])
def test_gymnasiums_native_cartpole_is_learnt(algorithm):
    def env():
        return gym.make_vec("CartPole-v1", 16, vectorization_mode="vector_entry_point")

    run = train(env, algorithm, steps=30_000, seed=1, eval_every=30_000)
    assert (run.settings["n_envs"], run.settings["n_steps"]) == (16, 128)
    assert sf.evaluate(run.policy, "CartPole-v1").mean >= 475


@each_mode
def test_evaluation_on_a_vector_environment_plays_the_same_episodes(mode):
    policy = train(ShortOrLong, steps=10).policy
    env = SyncVectorEnv([ShortOrLong] * 3, autoreset_mode=mode)
    assert sf.evaluate(policy, env, episodes=5, seed=1) == sf.evaluate(
        policy, ShortOrLong, episodes=5, seed=1
    )


def test_one_vector_environment_for_training_and_evaluation():
    env, seen = SyncVectorEnv([lambda: Counter(length=10)] * 2), Recorder()
    train(
        env, sf.PPO(n_steps=13), eval_env=env, steps=260, eval_every=20, eval_episodes=1, hooks=seen
    )
    for rollout in seen.rollouts:
        assert_unbroken(rollout)
        assert set(rollout.episode_returns) <= {10}


def test_an_actor_on_a_device_steps_single_environments_in_lock_step():
    policy = train(Counter, steps=1).policy._state
    worker = LocalWorker(make_factory(Counter, {}), RandomStreams(0).envs(3), None, AUTO_ON_CPU)
    rollout = worker.collect(Behaviour(policy), Steps(dict.fromkeys(range(3), 12)))
    assert_unbroken(rollout)
    assert rollout.final_observations[:, 0].tolist() == [5, 5, 2] * 3


SHARED = Constant()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (lambda: SHARED, {}, "same environment more than once"),
        (Constant, {"n_envs": 3}, "n_envs is 2"),
        (Constant, {"frame_stack": 2}, "single environments"),
        (lambda: Faulty("reward"), {}, "Environment 0, step 7: the reward is nan"),
        (lambda: Faulty("observation"), {}, "Environment 0, step 7: the observation has inf"),
        (lambda: Faulty("raise"), {}, "(?s)failed at step 7.*burnt out"),
        (lambda: Faulty("four values"), {}, "expected 5, got 4.*terminated, truncated"),
    ],
)
def test_what_is_wrong_with_a_vector_environment_is_named(env, options, message):
    with pytest.raises(sf.SurefootError, match=message):
        train(SyncVectorEnv([env] * 2), steps=1000, **options)


def test_an_environment_of_the_old_api_is_named():
    class NotGymnasium:
        def step(self, action): ...

    class BareReset(Constant):
        def reset(self, seed=None, options=None):
            return self.observe()

    class Unseeded(Constant):
        def reset(self): ...

    for env in (NotGymnasium, BareReset, Unseeded):
        with pytest.raises(sf.EnvError, match=r"return \(observation, info\) from reset"):
            train(env)


def test_wrappers_from_flags_python_and_the_config_give_one_run_and_apply_in_eval(tmp_path, capsys):
    common = ["--steps", "600", "--eval-episodes", "1", "--out"]
    flags = [
        "--wrappers",
        "TimeAwareObservation, ClipReward(min_reward=-0.5)",
        "--frame-stack",
        "3",
    ]
    assert main(["train", "Pendulum-v1", *flags, *common, str(tmp_path / "a")]) == 0
    assert (
        main(["train", "--config", str(tmp_path / "a/config.toml"), *common, str(tmp_path / "b")])
        == 0
    )
    wrappers = [gym.wrappers.TimeAwareObservation, "gymnasium.wrappers:ClipReward(min_reward=-0.5)"]
    policy = train("Pendulum-v1", wrappers=wrappers, frame_stack=3, steps=600).policy
    assert policy.observation_space.shape == (3, 4)
    for name in "ab":
        np.testing.assert_array_equal(weights(sf.load(tmp_path / name)), weights(policy))
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "a"), "--episodes", "1"]) == 0
    assert -100 <= float(capsys.readouterr().out.split()[4]) < 0
    assert sf.evaluate(policy, gym.make("Pendulum-v1"), episodes=1).mean >= -100


def test_a_file_cannot_make_us_import_a_wrapper_or_an_environment(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_lab.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Lab-v0', 'helpers.envs:Constant')\n"
        "def paying(env, reward):\n"
        "    return gym.wrappers.TransformReward(env, lambda _: reward)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    out, own = str(tmp_path / "run"), ["--wrappers", "my_lab.paying(7)"]
    assert (
        main(["train", "my_lab:Lab-v0", *own, "--steps", "100", "--workers", "2", "--out", out])
        == 0
    )
    assert "--env my_lab:Lab-v0 --wrappers 'my_lab.paying(7)'" in capsys.readouterr().out
    assert main(["eval", out, "--env", "my_lab:Lab-v0"]) == 1
    assert "would import a module" in capsys.readouterr().err
    assert main(["eval", out, "--env", "my_lab:Lab-v0", *own]) == 0
    assert "mean 35.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        ("TimeAwareObservations", "Did you mean 'TimeAwareObservation'"),
        ("ClipReward(low=0)", "ClipReward.*unexpected keyword argument 'low'"),
        ("ClipReward(open('x'))", "Python literals"),
        ("ClipReward(", "wrappers must be"),
        ("NormalizeObservation", "norm_obs does the same"),
        ("no_such_package.Wrapper", "Cannot import"),
        ([lambda env: env], "give a factory"),
    ],
)
def test_a_bad_wrapper_is_named(wrappers, message):
    with pytest.raises(sf.SurefootError, match=message):
        train("CartPole-v1", wrappers=wrappers)


def test_rewards_are_clipped_for_learning_only():
    seen, options = Recorder(), {"steps": 500, "norm_reward": False}
    clipped = train(lambda: Constant(reward=50.0), clip_reward=1, hooks=seen, **options).policy
    np.testing.assert_array_equal(weights(clipped), weights(train(Constant, **options).policy))
    assert seen.of(sf.RolloutEvent)[-1].mean_return == 250
