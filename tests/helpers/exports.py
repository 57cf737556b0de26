"""Policies to export, and the means to call an ONNX graph or a C header."""

import ctypes
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import surefoot as sf
from helpers.envs import Sampled
from helpers.runs import train
from surefoot.spaces.tree import leaves_of

STRICT = ["-Wall", "-Wextra", "-Wconversion", "-Wdouble-promotion", "-pedantic", "-Werror"]
VECTOR = Box(400, 600, (3,))
MIXED = Dict(gear=Discrete(3, start=-1), pedal=Box(2, 5, (2,)), lights=MultiBinary(3))
SMALL = {"actor_layers": (9, 7), "critic_layers": (4,)}


def varied(make, network=None, **changes):
    """Noise makes an untrained policy depend on what it sees."""
    state = train(make, steps=256, network=network or sf.MLP(**SMALL)).policy._state
    noise = np.random.default_rng(0).normal(0, 0.4, state.parameters.shape).astype(np.float32)
    return sf.Policy(replace(state, parameters=state.parameters + noise, **changes))


def compiled(policy, folder, *flags, **options):
    folder = Path(tempfile.mkdtemp(dir=folder))  # A library is loaded once for each path.
    sf.export(policy, folder / "policy.h", **options)
    # Twice, for the guard. The pointer gives the static function an address that can be found.
    pointer = "void (*act)(void) = (void (*)(void))policy_act;\n"
    (folder / "use.c").write_text(2 * '#include "policy.h"\n' + pointer)
    # Linking with -Ofast would change how this whole process rounds tiny numbers.
    for command in (
        ["cc", "-std=c99", *STRICT, "-O1", *flags, "-fPIC", "-c", "use.c"],
        ["cc", "-shared", "use.o", "-o", "use.so", "-lm"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    address = ctypes.c_void_p.in_dll(ctypes.CDLL(folder / "use.so"), "act").value

    def act(*arrays):
        kinds = (ctypes.c_int if isinstance(one, int) else ctypes.c_void_p for one in arrays)
        function = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(address)
        return function(*(one if isinstance(one, int) else one.ctypes.data for one in arrays))

    act.text = (folder / "policy.h").read_text("ascii")
    types = re.search(r"int policy_act\(const (\w+) .*?(\w+) \*action", act.text)
    act.dtypes = [{"float": np.float32, "double": np.float64}[name] for name in types.groups()]
    return act


def flat(space, value, dtype=np.float32):
    parts = [np.ravel(leaf.pick(value)) for leaf in leaves_of(space, "any")]
    return np.concatenate(parts).astype(dtype)


def named(role, space, batch):
    leaves = leaves_of(space, role)
    return {".".join([role, *map(str, leaf.path)]): leaf.pick(batch) for leaf in leaves}


class Masked(Sampled):
    def action_masks(self):
        return np.ones(9, bool)
