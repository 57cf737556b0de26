"""Entries of a Dict observation that only the critic sees."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers.envs import Bandit, Sampled
from helpers.exports import named
from helpers.runs import Recorder, shaken, train
from torch import nn

import surefoot as sf
from surefoot.cli import main

ACTION, IMAGE = Box(-9, 9, (2,)), Box(0, 255, (16, 16, 1), np.uint8)
# The hidden entries lie before and between the others.
SPACE = Dict(a_gear=Discrete(3, start=4), b=Box(-1, 1, (2,)), c_wind=Box(5, 6, (3,)), d=Discrete(2))
HIDDEN = ["a_gear", "c_wind"]
SMALL = {"actor_layers": [5], "critic_layers": [5], "critic_only": HIDDEN}


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(4)

    def forward(self, observation):
        return self.layer(torch.cat(list(observation.values()), dim=1))


def with_entries(**more):
    return Dict(SPACE.spaces | more)


CASES = {
    "compiled": (SPACE, sf.MLP(**SMALL), sf.PPO(), "compiled"),
    "torch": (SPACE, sf.MLP(**SMALL), sf.PPO(), "torch"),
    "trpo": (SPACE, sf.MLP(**SMALL), sf.TRPO(), "compiled"),
    "recurrent": (SPACE, sf.Recurrent(hidden_size=4, **SMALL), sf.PPO(), "compiled"),
    "modules": (SPACE, sf.Modules(trunk=Joining(), **SMALL), sf.PPO(), "torch"),
    "both see images": (
        with_entries(a_gear=IMAGE, d=IMAGE),
        sf.CNN(cnn_features=4, **SMALL),
        sf.PPO(n_epochs=1),
        "torch",
    ),
    "only the critic sees one": (
        with_entries(c_wind=IMAGE),
        sf.CNN(cnn_features=4, **SMALL),
        sf.PPO(n_epochs=1),
        "torch",
    ),
}


@pytest.mark.parametrize(("space", "network", "algorithm", "engine"), CASES.values(), ids=CASES)
def test_the_actor_does_without_them(space, network, algorithm, engine, tmp_path):
    env = partial(Sampled, space, ACTION)
    run = train(env, algorithm, network=network, engine=engine, steps=300, eval_every=300)
    shaken(run.policy).save(tmp_path / "policy")
    policy = sf.load(tmp_path / "policy", network=network, engine=engine)
    (batches := gym.vector.utils.batch_space(space, 8)).seed(0)
    whole, other = batches.sample(), batches.sample()
    visible = {key: whole[key] for key in ("b", "d")}

    actions = policy.step(whole)[0]
    np.testing.assert_array_equal(policy.step(visible)[0], actions)
    np.testing.assert_array_equal(policy.step(visible | {"c_wind": None})[0], actions)
    assert (policy.step(whole | {"b": other["b"]})[0] != actions).any()
    if not network.cell:
        for key in HIDDEN:
            assert (policy.value(whole | {key: other[key]}) != policy.value(whole)).any()
        with pytest.raises(sf.SettingError, match="a_gear"):
            policy.value(visible)

    without = Dict({key: space[key] for key in visible})
    for own in (space, without):
        assert sf.evaluate(policy, partial(Sampled, own, ACTION), episodes=1).returns == [5]
    sf.export(policy, tmp_path / "policy.onnx")
    feed = named("observation", without, visible)
    feed |= {"state": np.zeros((8, 4), np.float32)} if network.cell else {}
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert {one.name for one in session.get_inputs()} == feed.keys()
    np.testing.assert_allclose(session.run(["action"], feed)[0], actions, atol=1e-4)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_the_critic_learns_from_them_and_the_actor_cannot(engine):
    space = Dict(luck=Box(-1, 1, (1,)), seen=Box(-1, 1, (1,)))

    def draw(rng):
        return {key: rng.uniform(-1, 1, 1).astype(np.float32) for key in space}

    def pay(observation, action):
        return 10 * observation["luck"][0] + (action == (observation["seen"][0] > 0))

    network, seen = sf.MLP(actor_layers=[8], critic_layers=[8], critic_only="luck"), Recorder()
    env, ppo = partial(Bandit, space, Discrete(2), draw, pay), sf.PPO(n_steps=32, batch_size=32)
    policy = train(env, ppo, network=network, engine=engine, steps=2500, hooks=seen).policy
    assert seen.metric("explained_variance")[-1] > 0.95
    assert policy.predict({"seen": [[-0.7], [0.7]]}).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (SPACE, {"critic_only": ["c_wnid"]}, "'c_wnid', which the observation lacks.*c_wind"),
        (SPACE, {"critic_only": list(SPACE)}, "every entry"),
        (ACTION, {"critic_only": ["wind"]}, "the observation space is a Box"),
        (SPACE, {"critic_only": HIDDEN, "shared_layers": [4]}, "needs a separate critic"),
        (SPACE, {"critic_only": [1]}, "critic_only must be keys"),
    ],
)
def test_what_cannot_work_is_refused_by_name(space, settings, message):
    with pytest.raises(sf.SettingError, match=message):
        train(partial(Sampled, space, ACTION), network=sf.MLP(**settings))


@pytest.mark.filterwarnings("ignore:The episodes of")  # Its spaces have generators of their own.
def test_the_flag_and_a_resume(tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Hidden-v0", partial(Sampled, SPACE, ACTION))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    flags = ["--critic-only", "a_gear, c_wind", "--steps", "50", "--workers", "1", "--quiet"]
    assert main(["train", spec.id, *flags, "--out", str(tmp_path)]) == 0
    assert sf.resume(tmp_path, steps=99, verbose=False).settings["critic_only"] == tuple(HIDDEN)
