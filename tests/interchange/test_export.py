"""ONNX Runtime gives the actions that `predict` gives."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from helpers.envs import Sampled
from helpers.exports import MIXED, VECTOR, Masked, named
from helpers.oracle import random_masks
from helpers.runs import train
from torch import nn

import surefoot as sf

IMAGE = Box(0, 255, (16, 18, 3), np.uint8)
POOLED = nn.Sequential(nn.GELU(), nn.Unflatten(1, (1, 8)), nn.MaxPool1d(3, 1, 1), nn.Flatten())


def check(policy, path, masked=False):
    state = policy._state  # Noise makes an untrained policy depend on what it sees.
    noise = np.random.default_rng(0).normal(0, 0.1, state.parameters.shape).astype(np.float32)
    policy = sf.Policy(replace(state, parameters=state.parameters + noise))
    sf.export(policy, path)
    session, varies = onnxruntime.InferenceSession(path), False
    for size in (1, 7):
        (space := batch_space(policy.observation_space, size)).seed(size)
        batch, rng = space.sample(), np.random.default_rng(0)
        masks = (
            {"action_masks": random_masks(policy._state.actions.heads, size, rng)} if masked else {}
        )
        feed = named("observation", policy.observation_space, batch) | masks
        expected = named("action", policy.action_space, policy.predict(batch, **masks))
        for found, wanted in zip(session.run(list(expected), feed), expected.values(), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)
            assert (found.shape, found.dtype) == (np.shape(wanted), np.asarray(wanted).dtype)
            varies |= bool((wanted != wanted[0]).any())
    assert varies


@pytest.mark.parametrize(
    ("seen", "done", "activation"),
    [
        (VECTOR, Box(2, 5, (2,)), "tanh"),
        (Box(1e9, 1e9 + 2, (2, 2), np.float64), Box(-np.inf, 3, (2, 1), np.float64), "relu"),
        (Discrete(9, start=-2), Discrete(30, start=5), "elu"),
        (MultiDiscrete([[2], [3]], start=[[1], [-1]]), MultiDiscrete([4, 5]), "leaky_relu"),
        (MultiBinary([2, 3]), MultiBinary(8), "tanh"),
        (Box(0, 255, (2, 2), np.uint8), Box(0, 90, (3,), np.int32), "tanh"),
        (
            Dict(b=VECTOR, a=Tuple([Discrete(3), Box(0, 1, ())])),
            Tuple([MIXED, Box(0, 1, ())]),
            "tanh",
        ),
    ],
    ids=str,
)
def test_each_kind_of_space(seen, done, activation, tmp_path):
    network = sf.MLP(activation=activation, shared_layers=[8] * (activation == "relu"))
    check(
        train(lambda: Sampled(seen, done), steps=300, network=network).policy,
        tmp_path / "p.onnx",
    )


def test_masks(tmp_path):
    check(train(lambda: Masked(VECTOR, MIXED), steps=300).policy, tmp_path / "p.onnx", masked=True)


@pytest.mark.parametrize(
    ("seen", "network"),
    [
        (Dict(image=IMAGE, speed=VECTOR), sf.CNN(cnn_features=8)),
        (VECTOR, nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), POOLED, nn.Dropout(0.1))),
    ],
    ids=["cnn", "modules"],
)
def test_a_torch_network(seen, network, tmp_path):
    policy = train(lambda: Masked(seen, MIXED), steps=100, network=network).policy
    check(policy, tmp_path / "p.onnx", masked=True)


def test_a_module_that_exports_with_another_meaning_is_refused(tmp_path):
    class Shifted(nn.Module):
        def forward(self, x):
            return x + 50 * torch.compiler.is_exporting()

    policy = train(lambda: Sampled(VECTOR, MIXED), steps=16, network=Shifted()).policy
    with pytest.raises(sf.SettingError, match=r"would not act as predict does.*its modules"):
        sf.export(policy, tmp_path / "p.onnx")
    assert not (tmp_path / "p.onnx").exists()


def test_a_bad_row_gets_no_action_and_keeps_its_state(tmp_path):
    seen, network = Dict(choice=Discrete(3), x=Box(0, 1, ())), sf.Recurrent(hidden_size=5)
    policy = train(lambda: Masked(seen, MIXED), steps=16, network=network).policy
    sf.export(policy, tmp_path / "p.onnx")
    batch = {"choice": np.zeros(8, np.int64), "x": np.zeros(8, np.float32)}
    masks, state = np.ones((8, 9), bool), np.full((8, 5), 0.5, np.float32)
    batch["choice"][1:3], batch["x"][3:5] = (-1, 3), (np.nan, np.inf)
    masks[5, :3] = masks[6, 7:] = False
    state[7, 0] = np.inf
    feed = named("observation", seen, batch) | {"action_masks": masks, "state": state}
    gear, lights, pedal, next_state = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(
        ["action.gear", "action.lights", "action.pedal", "next_state"], feed
    )
    assert {"gear": gear[0], "lights": lights[0], "pedal": pedal[0]} in MIXED
    assert (gear[1:] == -(2**63)).all()
    assert (lights[1:] == -128).all()
    assert np.isnan(pedal[1:]).all()
    assert (next_state == state).all(axis=1).tolist() == [False] + [True] * 7


def test_a_space_that_has_no_number_to_spare_gets_a_flag(tmp_path):
    policy = train(lambda: Sampled(VECTOR, Box(0, 255, (2,), np.uint8)), steps=16).policy
    sf.export(policy, tmp_path / "p.onnx")
    feed = {"observation": np.float32([[500, 500, 500], [500, np.nan, 500]])}
    (valid,) = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(["valid"], feed)
    assert valid.tolist() == [True, False]


def test_the_command_needs_no_pytorch(tmp_path):
    train("Pendulum-v1", steps=100, out=tmp_path)
    script = "import sys; sys.modules['torch'] = None; from surefoot.cli import run; run()"
    subprocess.run([sys.executable, "-c", script, "export", "."], cwd=tmp_path, check=True)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (action,) = session.run(["action"], {"observation": np.float32([[1, 0, 3]])})
    np.testing.assert_allclose(action, sf.load(tmp_path).predict([[1, 0, 3]]), atol=1e-5)
