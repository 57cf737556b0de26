"""The exported C header gives the actions that `step` gives."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from envs import Sampled, train
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from oracle import random_masks

import surefoot as sf
from surefoot.cli import main
from surefoot.policy.env_spec import EnvName, WrapperSpec
from surefoot.spaces.tree import leaves_of

STRICT = ["-Wall", "-Wextra", "-Wconversion", "-Wdouble-promotion", "-pedantic", "-Werror"]
VECTOR = Box(400, 600, (3,))
MIXED = Dict(gear=Discrete(3, start=-1), pedal=Box(2, 5, (2,)), lights=MultiBinary(3))
SMALL = {"actor_layers": (9, 7), "critic_layers": (4,)}

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


class Masked(Sampled):
    def action_masks(self):
        return np.ones(9, bool)


def varied(make, network=None, **changes):
    """Noise makes an untrained policy depend on what it sees."""
    state = train(make, steps=256, network=network or sf.MLP(**SMALL)).policy._state
    noise = np.random.default_rng(0).normal(0, 0.4, state.parameters.shape).astype(np.float32)
    return sf.Policy(replace(state, parameters=state.parameters + noise, **changes))


def compiled(policy, folder):
    sf.export(policy, folder / "policy.h")
    # Twice, for the guard. The pointer gives the static function an address that can be found.
    pointer = "void (*act)(void) = (void (*)(void))policy_act;\n"
    (folder / "use.c").write_text(2 * '#include "policy.h"\n' + pointer)
    command = ["cc", "-std=c99", *STRICT, "-O1", "-shared", "-fPIC", "use.c", "-o", "use.so", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    address = ctypes.c_void_p.in_dll(ctypes.CDLL(folder / "use.so"), "act").value

    def act(*arrays):
        function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arrays))(address)
        return function(*(array.ctypes.data for array in arrays))

    return act


def flat(space, value):
    parts = [np.ravel(leaf.pick(value)) for leaf in leaves_of(space, "any")]
    return np.concatenate(parts).astype(np.float32)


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


def test_bad_input_is_reported_and_changes_nothing(tmp_path):
    network = sf.MLP(**SMALL, cell="gru", hidden_size=5)
    policy = varied(lambda: Masked(Tuple([Discrete(3), Box(0, 1, (1,))]), MIXED), network)
    act, allowed = compiled(policy, tmp_path), np.ones(9, bool)
    no_gear, no_bit = np.arange(9) > 2, np.arange(9) < 7
    cases = [([3, 0], allowed), ([0.5, 0], allowed), ([0, np.nan], allowed), ([0, np.inf], allowed)]
    for observation, mask in [*cases, ([0, 0], no_gear), ([0, 0], no_bit)]:
        action, state = np.full(6, 7, np.float32), np.full(5, 0.5, np.float32)
        assert act(np.float32(observation), action, mask, state) == 1
        assert (action == 7).all()
        assert (state == 0.5).all()


def test_users_text_stays_a_comment(tmp_path):
    text = "*/\n#error é /* ??/\n\\"
    named = {"env": EnvName(text, {}), "wrapping": WrapperSpec((f"ClipReward({text!r})",), 2)}
    check(varied(lambda: Sampled(Dict({text: VECTOR}), Dict({text: MIXED})), **named), tmp_path)
    assert (tmp_path / "policy.h").read_bytes().isascii()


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
