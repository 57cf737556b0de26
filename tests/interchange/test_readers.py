"""Our own readers on mutated input: a result or a `SurefootError`, in bounded time and memory.

For a longer search, set READER_ROUNDS to a number such as 50.
"""

import base64
import copy
import io
import json
import os
import pickle
import pickletools
import random
import signal
import tracemalloc
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers.archives import members, with_pickle, zipped
from helpers.envs import Sampled
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

import surefoot as sf
from surefoot.engines.architecture import DenseArchitecture
from surefoot.interchange.archives import TorchFile
from surefoot.interchange.sb3_model import read_model
from surefoot.interchange.sb3_preprocessing import read_normalisation
from surefoot.policy.container import StoredData, pack, unpack
from surefoot.policy.env_spec import WRAPPERS, EnvName, WrapperSpec, parse
from surefoot.policy.file import PolicyFile, read_policy_file, write_policy_file
from surefoot.policy.normaliser import Normaliser, RunningMoments
from surefoot.policy.state import PolicyState
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.observations import ObservationLayout

ROUNDS = int(os.environ.get("READER_ROUNDS", "1"))
MAX_MEMORY = 30_000_000  # bytes, for inputs of a few kilobytes
MAX_CPU_SECONDS = 20  # A read takes milliseconds, and a busy machine adds no CPU time.

NUMBERS = [0, 1, -1, 2, 255, 99_999, 2**31 - 1, 2**39, 2**63, 10**400]
FLOATS = [0.5, -1e-9, 1e300, float("inf"), float("nan")]
LEAVES = {"a": Box(-1, 2, (2,)), "b": Discrete(3), "c": MultiDiscrete([2, 3]), "d": MultiBinary(2)}


@contextmanager
def limits():
    """Fail if the block hangs, or if Python and NumPy allocate too much in it."""
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("The reader hangs."))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MAX_MEMORY
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


def check_reader(read, mutate, count):
    """Call `read(mutate(rng))` for `count` seeds. Some inputs must be read, and some refused."""
    outcomes = Counter()
    for seed in range(count * ROUNDS):
        given = mutate(random.Random(seed))
        try:
            with limits():
                try:
                    read(given)
                    outcomes["read"] += 1
                except sf.SurefootError as error:
                    # A reader may wrap any exception, but must not have run out of memory.
                    outcomes[type(error.__cause__)] += 1
        except BaseException as error:
            error.add_note(f"The input is that of seed {seed}.")
            raise
    assert 0 < outcomes["read"] < count * ROUNDS
    assert not [cause for cause in outcomes if cause != "read" and issubclass(cause, MemoryError)]


def mutated_bytes(content, rng):
    """Overwrite a few bytes, often with the extremes that a length can have."""
    content = bytearray(content)
    new = rng.choice([rng.randbytes(1), b"\0", b"\xff", b"\xff\xff\xff\x7f", b"\0\0\0\x08"])
    at = rng.randrange(len(content))
    content[at : at + rng.choice([len(new), len(new), 0, 50])] = new
    return bytes(content)


def pushing(number):
    """The pickle instruction that pushes a number."""
    return pickle.dumps(number, 2)[2:-1]


def mutated_pickle(content, rng):
    """Change whole instructions, so that most results get past the first few."""
    parsed = list(pickletools.genops(content))
    starts = [start for _, _, start in parsed]
    steps = [content[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    numbers = [at for at, (_, argument, _) in enumerate(parsed) if type(argument) in (int, float)]
    at = rng.randrange(len(steps))
    match rng.randrange(6):
        case 0 | 1 if numbers:
            steps[rng.choice(numbers)] = pushing(rng.choice(NUMBERS + FLOATS))
        case 2:
            steps[at] = rng.choice([b"", b"N", b"]", b"}", b")", rng.choice(steps)])
        case 3:
            steps[at] *= rng.choice([2, 200])
        case 4:  # a tuple that shares its halves, so that it holds 2**60 copies of a value
            steps[at] += b"q\xffh\xff\x86" * 60
        case _:
            steps[at] = mutated_bytes(steps[at], rng)
    return b"".join(steps)


def mutated_json(data, rng, words):
    """Delete, repeat or replace one value at any depth."""
    data, places = copy.deepcopy(data), []
    pending = [data]
    while pending:
        parent = pending.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            if isinstance(parent[key], dict | list):
                pending.append(parent[key])
    parent, key = rng.choice(places)
    old, (other_parent, other_key) = parent[key], rng.choice(places)
    alike = words if isinstance(old, str) else NUMBERS + FLOATS
    others = [None, True, "", [], {}, [old], [old] * 70, copy.deepcopy(other_parent[other_key])]
    if rng.random() < 0.1:
        del parent[key]
    else:
        parent[key] = rng.choice(rng.choice([alike, others]))
    return data


@pytest.fixture(scope="module")
def sb3_files(tmp_path_factory):
    """A tiny model with each kind of space, and its VecNormalize."""
    folder = tmp_path_factory.mktemp("sb3")
    env = make_vec_env(lambda: Sampled(Dict(LEAVES), Box(-1, 1, (2,))), seed=0)
    env = VecNormalize(env, norm_obs_keys=["a"])
    settings = {"n_steps": np.int64(8), "batch_size": 8, "n_epochs": 1, "seed": 0}
    settings |= {"clip_range": LinearSchedule(0.2, 0.1, 1)}
    model = sb3.PPO("MultiInputPolicy", env, policy_kwargs={"net_arch": []}, **settings)
    model.learn(8).save(folder / "model.zip")
    env.save(folder / "statistics.pkl")
    return folder / "model.zip", folder / "statistics.pkl"


@pytest.fixture
def read_zip(tmp_path):
    def read(content):
        (tmp_path / "mutated.zip").write_bytes(content)
        assert np.isfinite(read_model(tmp_path / "mutated.zip").policy_state.parameters).all()

    return read


def test_the_pickles_in_a_model(sb3_files, read_zip):
    whole = sb3_files[0].read_bytes()
    data = json.loads(members(whole)["data"])

    def mutate(rng):
        spaces = ["observation_space", "action_space"]
        key = rng.choice([*spaces, *spaces, "policy_class", "clip_range", "n_steps"])
        original = base64.b64decode(data[key][":serialized:"])
        return with_pickle(whole, key, mutated_pickle(original, rng))

    check_reader(read_zip, mutate, 80)


def test_the_pickle_of_vecnormalize(sb3_files, tmp_path):
    state, whole = read_model(sb3_files[0]).policy_state, sb3_files[1].read_bytes()

    def read(content):
        (tmp_path / "mutated.pkl").write_bytes(content)
        assert 0 < read_normalisation(tmp_path / "mutated.pkl", state, 1).reward_scale < np.inf

    check_reader(read, lambda rng: mutated_pickle(whole, rng), 60)


def test_the_torch_archives(sb3_files, read_zip):
    parts = members(sb3_files[0].read_bytes())

    def mutate(rng):
        name = rng.choice(["policy.pth", "policy.optimizer.pth"])
        if rng.random() < 0.2:
            return zipped(parts | {name: mutated_bytes(parts[name], rng)})
        inner = members(parts[name])
        if rng.random() < 0.2:
            storage = rng.choice([member for member in inner if "/data/" in member])
            inner[storage] = mutated_bytes(inner[storage], rng)
        else:
            inner["archive/data.pkl"] = mutated_pickle(inner["archive/data.pkl"], rng)
        return zipped(parts | {name: zipped(inner)})

    check_reader(read_zip, mutate, 80)


def test_the_policy_header(tmp_path):
    space = Tuple([Dict(LEAVES), Box(0, 9, (1, 2), np.uint8)])
    observations, actions = ObservationLayout(space), ActionLayout(Dict(LEAVES), rescale=True)
    network = sf.MLP(actor_layers=[2], critic_layers=[])
    architecture = DenseArchitecture(observations.width, actions.heads, network)
    moments = RunningMoments(5, np.zeros(observations.size), np.ones(observations.size))
    state = PolicyState(
        observations,
        actions,
        architecture,
        np.zeros(architecture.size, np.float32),
        {},
        Normaliser(moments, skipped=(1,)),
        1.0,
        EnvName("Some-v0", {"g": 1}),
        WrapperSpec(("ClipReward(-1, 1)",), 2),
    )
    write_policy_file(path := tmp_path / "policy", PolicyFile(state))
    header, tensors = unpack(path)
    words = ["Box", "Tuple", "Discrete", "MultiBinary", "auto", "modules", "inf", "nan", "\0"]
    words += ["uint8", "bool", "float16", "O", "f4,(", "(9999,9999)f8", "a" + ".a" * 900]

    def read(content):  # `pack` makes the checksum match, so the header itself is tested.
        path.write_bytes(content)
        found = read_policy_file(path).policy_state
        assert found.parameters.shape == (found.architecture.size,)

    check_reader(read, lambda rng: pack(StoredData(mutated_json(header, rng, words), tensors)), 300)


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore:invalid.*escape")
def test_the_wrapper_syntax():
    valid = "TimeAwareObservation, ClipReward(-1, max_reward=1.5), my.pkg:Own('a', {1: [None]})"
    pieces = [*"()[]{},:.=*-+'\"\\#\n\0 é9", "\ud800", ".a", "()", "[0]", "+1", "not ", "lambda:"]
    pieces += ["f'{a}'", "1e999", "0x", "**", " if a else ", "{[]}"]

    def mutate(rng):
        text = valid
        for _ in range(rng.randint(1, 2)):
            at, piece = rng.randrange(len(text)), rng.choice(pieces)
            text = (
                text[:at] + piece * rng.choice([0, 1, 1, 150, 900]) + text[at + rng.randrange(3) :]
            )
        return text

    def read(text):
        wrappers = WRAPPERS.read("wrappers", text)
        try:
            assert WRAPPERS.read("wrappers", list(wrappers)) == wrappers  # as a file holds them
        except sf.SurefootError:
            pytest.fail("A file could not hold these wrappers.")

    check_reader(read, mutate, 500)


@pytest.mark.parametrize("argument", ["a,b:c", "it's, b:c", '"\',b:c"', {1: True, 2: False}])
def test_a_colon_in_a_wrappers_argument_is_kept(argument):
    written = repr(argument).replace(": ", ":")
    first, second = WRAPPERS.read("wrappers", f"my.pkg:Own({written}), pkg:Other")
    assert (parse(first), second) == (("my.pkg", "Own", [argument], {}), "pkg.Other")


def test_a_stride_that_overflows_is_refused():
    # The last number would be 2**64 bytes from the first, which is 0 in NumPy's own check.
    torch.save(torch.zeros(2**23 + 1), buffer := io.BytesIO())
    file = TorchFile(buffer.getvalue())
    file.value.arguments = (*file.value.arguments[:3], (2**39,))
    with pytest.raises(ValueError, match="larger than its data"):
        file.tensor(file.value)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_tensor_that_float32_cannot_hold_is_refused():
    torch.save(torch.tensor([1e300], dtype=torch.float64), buffer := io.BytesIO())
    file = TorchFile(buffer.getvalue())
    with pytest.raises(ValueError, match="not finite"):
        file.tensor(file.value)
