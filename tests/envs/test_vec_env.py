"""rsl_rl's `VecEnv`, and Isaac Lab's environments, through the public functions."""

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import oracle
from helpers.runs import Interrupt, Recorder
from helpers.simulators import IsaacLike, Legged, TensorVectorEnv

import surefoot as sf
from surefoot.config.plan import make_plan
from surefoot.rollout.buffer import SegmentEnd

each_backend = pytest.mark.parametrize(
    "backend",
    [{"engine": "compiled"}, *({"engine": "torch", "device": one} for one in oracle.DEVICES)],
    ids=lambda backend: "-".join(backend.values()),
)
pytestmark = pytest.mark.usefixtures("_one_core")


def train(env, *, steps=200, n_steps=10, layers=(8,), rate=3e-4, **settings):
    algorithm = sf.PPO(n_steps=n_steps, n_epochs=2, batch_size=160, learning_rate=rate)
    defaults = {"network": sf.MLP(actor_layers=layers, critic_layers=layers), "preset": "paper"}
    return sf.train(env, algorithm, steps=steps, verbose=False, **defaults | settings)


def on(backend):
    return {"device": backend.get("device", "cpu")}


def plan_of(env, network=None, **given):
    return make_plan(env, None, given, sf.PPO(), network)


class Balancing(Legged):
    """It is paid for staying near 0."""

    def step(self, actions):
        observations, _, dones, extras = super().step(actions)
        return observations, 1 - extras["final_obs"]["policy"].square().sum(1) / 5, dones, extras


@each_backend
def test_it_learns_and_exports_a_policy_that_acts_without_the_critic_group(backend):
    env = Balancing(num_envs=32, **on(backend))
    run = train(env, steps=4_000, rate=0.02, **backend)
    assert run.settings["critic_only"] == ("critic",)
    doing_nothing = 7 * (1 - env.starts.square().sum(1) / 5).mean().item()
    assert sf.evaluate(run.policy, env, episodes=32).mean > doing_nothing + 1
    sf.export(run.policy, "policy.onnx")
    session, seen = onnxruntime.InferenceSession("policy.onnx"), np.float32([[1, -1]])
    (given,) = session.get_inputs()
    action = run.policy.predict({"policy": seen})
    np.testing.assert_allclose(session.run(None, {given.name: seen})[0], action, atol=1e-5)
    assert not run.policy.action_space.is_bounded("above")


@each_backend
@pytest.mark.parametrize("Env", [Legged, IsaacLike])
def test_episodes_are_staggered_and_only_whole_ones_are_counted(Env, backend):
    env, recorder = Env(num_envs=40, **on(backend)), Recorder()
    env.push = 0.0
    train(env, steps=800, n_steps=20, norm_obs=False, hooks=[recorder], **backend)
    (buffer,) = recorder.rollouts
    firsts = np.flatnonzero(np.diff(buffer.segment_envs, prepend=-1))
    assert set(buffer.segment_sizes[firsts]) == set(range(1, 8))
    is_short = buffer.segment_sizes[firsts] < 7
    np.testing.assert_array_equal(buffer.segment_causes[firsts] == SegmentEnd.INTERRUPTED, is_short)
    assert set(buffer.episode_lengths) == {7}
    assert not buffer.terminated.any()
    clocks = buffer.final_observations[buffer.segment_causes != SegmentEnd.ROLLOUT_ENDED, 0]
    assert set(clocks) == {7}  # from before the reset


@each_backend
@pytest.mark.parametrize("flag", [None, 0.0, 1.0])
def test_only_an_episode_that_is_done_can_time_out(flag, backend):
    class Flagged(Legged):
        def step(self, actions):
            *result, extras = super().step(actions)
            flags = {} if flag is None else {"time_outs": torch.full_like(self.reward, flag)}
            return *result, {"final_obs": extras["final_obs"]} | flags

    env, recorder = Flagged(**on(backend)), Recorder()
    env.push = 0.0
    train(env, steps=100, n_steps=20, norm_obs=False, hooks=[recorder], **backend)
    (buffer,) = recorder.rollouts
    assert buffer.episode_lengths.max() == 7
    assert buffer.terminated.sum() == (0 if flag else len(buffer.episode_lengths))


@each_backend
def test_hooks_info_keys_resume_and_start_from(backend):
    class Curriculum(sf.Hook):
        def on_update(self, event):
            event.call("set_push", 0.25)

    keys, recorder = ["height", "Curriculum/push", "Metrics/two"], Recorder()
    hooks = [Curriculum(), Interrupt(150)]
    with pytest.raises(KeyboardInterrupt):
        train(Legged(**on(backend)), steps=400, out="run", info_keys=keys, hooks=hooks, **backend)
    env = Legged(**on(backend))
    with pytest.warns(UserWarning, match="could not be replayed"):
        run = sf.resume(
            "run", env=env, hooks=[Curriculum(), Interrupt(999), recorder], verbose=False
        )
    assert (run.steps, env.push) == (400, 0.25)
    info = recorder.of(sf.RolloutEvent)[-1].info
    assert info["Metrics/two_sum"] == info["Metrics/two_last"] == 2
    assert 0.25 <= info["Curriculum/push_last"] < 0.5
    assert np.isfinite(info["height_sum"])
    again = train(Legged(**on(backend)), start_from="run", network=None, **backend)
    assert again.settings["critic_only"] == ("critic",)


class PastTheLimit(Legged):
    """As Genesis's examples do, it times out one step after its limit."""

    def advance(self, actions):
        return super().advance(actions)[0], self.episode_length_buf > self.max_episode_length


class OwnLimits(Legged):
    max_episode_length = torch.tensor([3, 4, 5, 6, 7])


class WithReset(Legged):
    seeds = ()

    def seed(self, seed):
        self.seeds += (seed,)

    def reset(self):
        self.restart()


@pytest.fixture(scope="module")
def policy():
    return sf.Policy(plan_of(Legged()).policy)


@pytest.mark.parametrize(
    ("Env", "lengths"),
    [
        (Legged, [7] * 5),
        (PastTheLimit, [8] * 5),
        (OwnLimits, [3, 4, 5, 6, 7]),
        (WithReset, [7] * 5),
        (IsaacLike, [7] * 5),
    ],
)
def test_evaluation_plays_whole_episodes(policy, Env, lengths):
    env = Env()
    env.push = 0.0
    env.episode_length_buf += 2
    evaluation = sf.evaluate(policy, env, episodes=10, seed=3)
    assert evaluation.lengths == 2 * lengths
    np.testing.assert_allclose(evaluation.returns[:5], env.starts[:, 0].numpy() * lengths, 1e-6)
    assert getattr(env, "seeds", (3, 8)) == (3, 8)


def test_one_that_cannot_be_restarted_trains_but_is_not_evaluated():
    env, recorder = Legged(), Recorder()
    env.push, env.episode_length_buf[:] = 0.0, 4
    names = ("num_envs", "num_actions", "get_observations", "step")
    bare = type("Bare", (), {name: getattr(env, name) for name in names})()
    run = train(bare, steps=500, hooks=[recorder])
    assert {length for buffer in recorder.rollouts for length in buffer.episode_lengths} == {7}
    with pytest.raises(sf.EnvError, match=r"cannot start new episodes.*Give it a reset\(\)"):
        sf.evaluate(run.policy, bare)


def test_a_factory_is_evaluated_but_seldom():
    recorder = Recorder()
    train(Legged, hooks=[recorder])
    assert len(recorder.of(sf.EvaluationEvent)) == 1
    assert plan_of(lambda: Legged(num_envs=1000)).config.run.eval_every == 4 * 1000 * 7
    assert plan_of(lambda: Legged(num_envs=1000), eval_every=50).config.run.eval_every == 50


def test_the_user_decides_what_the_actor_sees():
    class ThreeGroups(Legged):
        def get_observations(self):
            return super().get_observations() | {"teacher": self.x}

    assert plan_of(Legged(), sf.MLP(critic_only=())).config.network.critic_only == ()
    assert plan_of(ThreeGroups(), sf.MLP(critic_only="teacher")).config.network.critic_only == (
        "teacher",
    )
    with pytest.warns(UserWarning, match="The actor reads the observation groups policy, teacher"):
        assert plan_of(ThreeGroups()).config.network.critic_only == ("critic",)


@pytest.mark.parametrize("Env", [Legged, TensorVectorEnv])
def test_the_policy_goes_to_the_gpu_that_the_environment_names(Env, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    env = Env()
    env.device = "cuda:1"
    assert plan_of(env).backend == ("torch", "cuda:1")
    assert plan_of(env, device="cpu").backend == ("compiled", "cpu")
    assert plan_of(env, engine="compiled").backend == ("compiled", "cpu")


def test_an_environment_that_gives_arrays_from_a_gpu_leaves_the_policy_on_the_cpu():
    env = TensorVectorEnv()
    env.device, env.observe = "cuda", env.x.numpy
    assert plan_of(env).backend == ("compiled", "cpu")


def test_older_interfaces_of_rsl_rl_are_refused_with_the_present_one():
    env = Legged()
    env.get_observations = lambda: (env.x, {})
    with pytest.raises(sf.EnvError, match=r"observes a tuple\. As in rsl_rl 3"):
        train(env)
    env = WithReset()
    env.step = lambda actions: (env.x, None, env.reward, env.episode_length_buf, {})
    with pytest.raises(sf.EnvError, match=r"step gave 5 values\. As in rsl_rl 3"):
        train(env)
