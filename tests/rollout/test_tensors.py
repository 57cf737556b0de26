"""Vector environments that give and take tensors: the rollout on their device, and as arrays."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from helpers import oracle
from helpers import simulators as sims
from helpers.reads import Reads

import surefoot as sf
from surefoot.config.plan import make_plan
from surefoot.engines.backend import AUTO_ON_CPU, Backend
from surefoot.maths.noise import coloured
from surefoot.policy.actor import Actor
from surefoot.policy.device_actor import DeviceActor
from surefoot.policy.state import Behaviour
from surefoot.rollout.choice import make_collector
from surefoot.rollout.collector import EnvGroup, Steps
from surefoot.rollout.vector import vector_collector


class Shade(torch.nn.Module):
    def forward(self, observation):
        return torch.cat([observation["image"].mean(dim=(1, 2))[:, None], observation["x"] / 9], 1)


each_device = pytest.mark.parametrize("device", oracle.DEVICES)
each_engine = pytest.mark.parametrize("engine", ["compiled", "torch"])
SAME_STEP, NEXT_STEP = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP
SMALL = {"actor_layers": (8,), "critic_layers": (8,)}
CASES = {
    "same step": (sims.TensorVectorEnv, {}, sf.MLP(**SMALL)),
    "ManiSkill": (sims.TensorVectorEnv, {"finals": "final_observation"}, sf.MLP(**SMALL)),
    "next step": (sims.MixedEnv, {"mode": NEXT_STEP}, sf.MLP(cell="gru", hidden_size=4, **SMALL)),
    "no autoreset": (sims.MixedEnv, {"mode": AutoresetMode.DISABLED}, sf.MLP(**SMALL)),
    "mask in info": (sims.MixedEnv, {}, sf.MLP(critic_only=["a_clock"], **SMALL)),
    "mask method": (sims.MaskMethodEnv, {}, sf.MLP(cell="lstm", hidden_size=4, **SMALL)),
    "mask observed": (sims.ObservedMaskEnv, {}, sf.MLP(**SMALL)),
    "image": (sims.ImageEnv, {"push": 0.1}, sf.Modules(trunk=Shade())),
}


def collector_and_actor(env, backend=AUTO_ON_CPU, network=None, make=make_collector):
    """The policy has large weights, and a normaliser that shifts, scales and clips."""
    plan = make_plan(env, None, {"info_keys": "height", "device": "cpu"}, sf.PPO(), network)
    rng, policy = np.random.default_rng(0), plan.policy
    normaliser = policy.normaliser.merged(rng.normal(0.3, 0.1, (9, policy.observations.size)))
    shaken = policy.parameters + rng.normal(0, 0.3, len(policy.parameters)).astype(np.float32)
    policy = replace(policy, parameters=shaken, normaliser=normaliser)
    group = EnvGroup(plan.factory, {0: env}, {0: np.random.SeedSequence(1)}, trained_on=backend)
    return make(group), Actor(policy)


def collect(collector, actor, steps=9, episodes=None):
    return collector.collect(actor, Steps(dict.fromkeys(range(5), steps), episodes))


@pytest.fixture
def _same_noise(monkeypatch):
    """The device has its own generator, so both sides are given this noise instead."""

    def noise(rows, actor):
        return np.random.default_rng(2).normal(size=(rows, actor.outputs)).astype(np.float32)

    def on_device(self, times, n, rng):
        return torch.tensor(noise(times * n, self.actor), device=self.device).view(times, n, -1)

    monkeypatch.setattr(Actor, "draw_noise", lambda self, rows, rng: noise(rows, self))
    monkeypatch.setattr(DeviceActor, "noise", on_device)


@each_device
@each_engine
@pytest.mark.usefixtures("_same_noise")
@pytest.mark.parametrize(("Env", "arguments", "network"), CASES.values(), ids=CASES)
def test_the_buffer_is_the_one_that_arrays_give(Env, arguments, network, engine, device):
    env = Env(device=device, **arguments)
    collector, actor = collector_and_actor(env, Backend(engine, device), network)
    arrays = sims.WithArrays(Env(**arguments))
    reference, same_actor = collector_and_actor(arrays, network=network, make=vector_collector)
    causes = set()
    for steps, episodes in [(9, None), (2, None), (20, 1), (3, None)]:
        found = collect(collector, actor, steps, episodes)
        expected = collect(reference, same_actor, steps, episodes)
        causes.update(found.segment_causes.tolist())
        found_arrays, expected_arrays = (
            vars(one) | {"infos": one.infos["height"]} for one in (found, expected)
        )
        for name in found_arrays:
            own, theirs = np.asarray(found_arrays[name]), np.asarray(expected_arrays[name])
            assert (own.dtype, own.shape) == (theirs.dtype, theirs.shape), name
            tolerance = 1e-4 if device == "cpu" else 1e-2  # A GPU may multiply in TF32.
            np.testing.assert_allclose(own, theirs, atol=tolerance, err_msg=name)
    assert causes == {0, 1, 2}


@each_device
@pytest.mark.parametrize("case", [name for name in CASES if name != "no autoreset"])
def test_the_host_reads_no_value_until_the_rollouts_end(case, device):
    Env, arguments, network = CASES[case]
    env = Env(device=device, **arguments)
    collector, actor = collector_and_actor(env, Backend("torch", device), network)
    collect(collector, actor, 1)
    counts = []
    for steps in (4, 16):
        first = env.steps
        with Reads(lambda: env.steps) as reads:
            collect(collector, actor, steps)
        if case == "next step":  # It then makes up for the steps that were only resets.
            assert min(reads.at) == first + steps
        else:
            assert set(reads.at) == {first + steps}
            counts.append(len(reads.at))
    assert len(set(counts)) <= 1


@each_device
def test_training_on_a_vec_env_reads_no_value_within_a_rollout(device):
    env = sims.Legged(device=device)
    algorithm, keys = sf.PPO(n_steps=8, n_epochs=1), ["height", "Metrics/two"]
    settings = {"preset": "paper", "norm_obs": False, "engine": "torch", "verbose": False}
    with Reads(lambda: env.steps) as reads:
        run = sf.train(env, algorithm, steps=120, info_keys=keys, **settings)
    assert run.settings["device"] == device
    assert set(reads.at) == {1, 9, 17, 25}  # The first step times the episodes out.


@each_device
def test_the_noise_on_a_device_has_each_heads_distribution(device):
    _, actor = collector_and_actor(sims.MixedEnv())

    def noise(exponent, seed=0):
        behaviour = Behaviour(actor.behaviour.policy, exponent)
        on_device = DeviceActor(Actor(behaviour), torch.device(device), None)
        return on_device.noise(10, 2000, np.random.default_rng(seed)).cpu().numpy()

    white, pink = noise(0.0), noise(1.0)
    logistic, gumbel = np.pi / np.sqrt(3), np.pi / np.sqrt(6)
    means, stds = [0, 0, *[np.euler_gamma] * 3, 0, 0], [logistic] * 2 + [gumbel] * 3 + [1, 1]
    np.testing.assert_allclose(white.mean(axis=(0, 1)), means, atol=0.05)
    np.testing.assert_allclose(white.std(axis=(0, 1)), stds, atol=0.05)
    np.testing.assert_allclose(pink[:, 3, 5:], coloured(white[:, 3, 5:], 1.0), atol=1e-5)
    np.testing.assert_array_equal(pink[..., :5], white[..., :5])
    assert (noise(0.0, seed=1) != white).mean() > 0.99


def spoil_observation(env):
    env.x[3, 1] = torch.nan


def spoil_reward(env):
    env.reward[3] = torch.inf


def spoil_choice(env):
    env.episode_length_buf[3] = -5


def spoil_mask(env):
    flags = env.flags()
    flags[3, 4:] = False
    env.flags = lambda: flags


def spoil_shape(env):
    env.observe = lambda: {"a_clock": env.episode_length_buf + 1, "x": env.x[:, :1]}


@each_device
@each_engine
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_observation, r"Environment 3, step 4: the observation\['x'\] has nan at index 1"),
        (spoil_reward, "Environment 3, step 4: the reward is inf"),
        (spoil_choice, r"Environment 3, step 4: the observation\['a_clock'\] is -4, which is not"),
        (spoil_mask, "Environment 3, step 4: the action mask allows no action among its flags 4"),
        (spoil_shape, r"step 4: the observation\['x'\] has shape \(5, 1\)"),
        (lambda env: 1 / 0, "(?s)failed at step 4:.*ZeroDivisionError"),
    ],
)
def test_invalid_data_is_named_with_its_step(spoil, message, engine, device):
    env = sims.MixedEnv(device=device)
    env.push, env.spoil = 0.0, lambda env: spoil(env) if env.steps == 4 else None
    collector, actor = collector_and_actor(env, Backend(engine, device))
    collect(collector, actor, 2)
    with pytest.raises(sf.EnvError, match=message):
        collect(collector, actor, 4)
    assert env.x[:3].isfinite().all()


@each_device
@each_engine
def test_a_time_out_with_no_final_observation_is_valued_by_the_last_one_seen(engine, device):
    env = sims.TensorVectorEnv(finals=None, device=device)
    env.push = 0.001
    collector, actor = collector_and_actor(env, Backend(engine, device))
    collect(collector, actor, 6)  # Nothing has timed out, so nothing is said.
    with pytest.warns(UserWarning, match="no final observation") as said:
        buffers = [collect(collector, actor, 8) for _ in range(2)]
    assert len(said) == 1
    for buffer in buffers:
        cut = buffer.ends_an_episode()
        assert cut.sum() >= 5
        assert not buffer.terminated.any()
        last_seen = buffer.observations[buffer.segment_ends[cut] - 1]
        np.testing.assert_array_equal(buffer.final_observations[cut], last_seen)


@each_engine
def test_final_observations_and_infos_may_come_one_by_one(engine):
    class OneByOne(sims.TensorVectorEnv):
        def step(self, actions):
            *result, info = super().step(actions)
            rows = zip(info["final_obs"], result[2] | result[3], strict=True)
            finals = [row if over else None for row, over in rows]
            return *result, info | {"final_obs": finals, "height": list(info["height"])}

    found, expected = (
        collect(*collector_and_actor(Env(), Backend(engine, "cpu")))
        for Env in (OneByOne, sims.TensorVectorEnv)
    )
    np.testing.assert_array_equal(found.final_observations, expected.final_observations)
    np.testing.assert_array_equal(found.infos["height"], expected.infos["height"])


@each_device
def test_evaluation_gives_what_arrays_give(device):
    _, actor = collector_and_actor(sims.MixedEnv())
    policy, settings = sf.Policy(actor.behaviour.policy), {"episodes": 7, "info_keys": "height"}
    found = sf.evaluate(policy, sims.MixedEnv(device=device), **settings)
    expected = sf.evaluate(policy, sims.WithArrays(sims.MixedEnv(device=device)), **settings)
    assert found == expected
    assert found.success_rate is not None


def test_arrays_get_the_same_rollout_whether_or_not_pytorch_is_imported(monkeypatch):
    collector, actor = collector_and_actor(
        sims.WithArrays(sims.MixedEnv()), Backend("torch", "cpu")
    )
    env = sims.WithArrays(sims.MixedEnv())
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        plain, _ = collector_and_actor(env)
        assert "torch" not in sys.modules
    assert type(plain) is not type(collector)
    np.testing.assert_array_equal(collect(collector, actor).actions, collect(plain, actor).actions)
