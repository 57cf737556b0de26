"""The exported C header gives the actions that `step` gives."""

import shutil
import subprocess

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers.envs import Sampled
from helpers.exports import MIXED, SMALL, VECTOR, Masked, compiled, flat, varied
from helpers.oracle import random_masks
from helpers.runs import train

import surefoot as sf
from surefoot.cli import main
from surefoot.policy.env_spec import EnvName, WrapperSpec

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def check(policy, folder):
    act, layout = compiled(policy, folder), policy._state.actions
    space, rng = policy._actor.observations.space, np.random.default_rng(0)
    space.seed(0)
    theirs, ours, seen = None, np.zeros(policy._actor.state_size, np.float32), set()
    for _ in range(40):
        observation = space.sample()
        mask = random_masks(layout.heads, 1, rng)[0] if layout.masked else None
        wanted, theirs = policy.step(observation, theirs, action_masks=mask)
        wanted = flat(policy.action_space, wanted)
        action = np.full_like(wanted, np.nan)
        extra = [part for part in (mask, ours) if part is not None and part.size]
        assert act(flat(space, observation), action, *extra) == 0
        np.testing.assert_allclose(action, wanted, rtol=0, atol=3e-5)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
        seen.add(wanted.tobytes())
    assert len(seen) > 1
    assert act.dtypes == [np.float32, np.float32]


@pytest.mark.parametrize(
    ("seen", "done", "activation"),
    [
        (VECTOR, Box(2, 5, (2,)), "tanh"),
        (Box(1e6, 1e6 + 2, (2, 2)), Box(-np.inf, 3, (2, 1), np.float64), "relu"),
        (Discrete(9, start=-2), Discrete(30, start=5), "elu"),
        (MultiDiscrete([[2], [3]], start=[[1], [-1]]), MultiDiscrete([4, 5]), "leaky_relu"),
        (Box(0, 255, (2, 2), np.uint8), Box(0, 90, (3,), np.int32), "tanh"),
        (Dict(b=VECTOR, a=Tuple([Discrete(3), MultiBinary(2)])), Tuple([MIXED, MIXED]), "tanh"),
    ],
    ids=str,
)
def test_each_kind_of_space(seen, done, activation, tmp_path):
    network = sf.MLP(**SMALL, activation=activation, shared_layers=[8] * (activation == "relu"))
    check(varied(lambda: Sampled(seen, done), network), tmp_path)


@pytest.mark.parametrize("cell", [None, "gru", "lstm"])
def test_masks_memory_and_a_critic_that_sees_more(cell, tmp_path):
    network = sf.MLP(**SMALL, cell=cell, hidden_size=cell and 5, critic_only=["a"])
    seen = Dict(a=Discrete(4), b=VECTOR, c=Discrete(2))
    check(varied(lambda: Masked(seen, MIXED), network), tmp_path)


def test_a_cell_after_shared_layers(tmp_path):
    network = sf.MLP(**SMALL, cell="lstm", hidden_size=5, shared_layers=[8, 3])
    check(varied(lambda: Sampled(VECTOR, MIXED), network), tmp_path)


@pytest.mark.parametrize("level", ["-O1", "-Ofast"])
@pytest.mark.parametrize(("low", "dtype"), [(0, np.float32), (1e9, np.float64)])
def test_bad_input_is_reported_and_changes_nothing(low, dtype, level, tmp_path):
    network = sf.MLP(**SMALL, cell="gru", hidden_size=5)
    seen = Tuple([Discrete(3), Box(low, low + 1, (1,), dtype)])
    policy = varied(lambda: Masked(seen, MIXED), network, deterministic=False)
    act = compiled(policy, tmp_path, level)

    def refuses(observation=(0, low), mask=range(9), memory=0.5):
        action, state = np.full(6, 7, np.float32), np.full(5, memory, np.float32)
        written = action, state, (rng := np.uint64([1]))
        before = [array.tobytes() for array in written]
        code = act(np.array(observation, dtype), action, np.isin(range(9), mask), state, rng)
        assert code == (before == [array.tobytes() for array in written])
        return code

    assert not refuses()
    for bad in (np.nan, np.inf, -np.inf):
        assert refuses((0, bad))
        assert refuses((bad, low))
        assert refuses(memory=bad)
    for choice in (-1, 0.5, 3):
        assert refuses((choice, low))
    assert refuses(mask=range(3, 9))  # no gear
    assert refuses(mask=range(7))  # no value for the last bit


def test_floats_given_for_doubles_do_not_compile(tmp_path):
    seen = Box(1e9, 1e9 + 1, (1,), np.float64)
    sf.export(varied(lambda: Sampled(seen, Discrete(2))), tmp_path / "policy.h")
    call = "int use(const float *seen, float *done) { return policy_act(seen, done); }\n"
    (tmp_path / "use.c").write_text('#include "policy.h"\n' + call)
    done = subprocess.run(["cc", "-c", "use.c"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode
    assert "incompatible" in done.stderr


def test_users_text_stays_a_comment(tmp_path):
    text = "*/\n#error é /* ??/\n\\"
    named = {"env": EnvName(text, {}), "wrapping": WrapperSpec((f"ClipReward({text!r})",), 2)}
    check(varied(lambda: Sampled(Dict({text: VECTOR}), Dict({text: MIXED})), **named), tmp_path)


def test_two_policies_in_one_file_do_not_compile(tmp_path):
    for name, size in (("a.h", 2), ("b.h", 3)):
        sf.export(varied(lambda size=size: Sampled(VECTOR, Discrete(size))), tmp_path / name)
    (tmp_path / "both.c").write_text('#include "a.h"\n#include "b.h"\n')
    done = subprocess.run(["cc", "-c", "both.c"], cwd=tmp_path, capture_output=True, text=True)
    assert "redefinition" in done.stderr


def test_a_cnn_is_refused_by_the_command(tmp_path, capsys):
    image = Box(0, 255, (16, 16, 1), np.uint8)
    train(
        lambda: Sampled(image, Discrete(2)), steps=8, out=tmp_path, network=sf.CNN(cnn_features=4)
    )
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "p.h")]) == 1
    assert ".onnx" in capsys.readouterr().err
    assert not (tmp_path / "p.h").exists()
