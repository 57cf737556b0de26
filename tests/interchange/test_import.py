"""Reading the files of Stable-Baselines3."""

import base64
import copy
import inspect
import io
import json
import pickle
import sys
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers.archives import members, with_pickle, zipped
from helpers.envs import Sampled
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common import utils
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import surefoot as sf
from surefoot.cli import main
from surefoot.interchange import pickles
from surefoot.interchange.sb3_model import PLAIN_SETTINGS, SCHEDULES, read_model
from surefoot.interchange.sb3_preprocessing import read_normalisation
from surefoot.sb3 import PPO, TRPO, MaskablePPO

SMALL = {"n_steps": 32, "batch_size": 32, "learning_rate": 1e-2, "seed": 0}
MIXED = Dict(b=Box(3, 90, (2, 2)), a=Discrete(3), c=Box(20, 30, (1,), np.float64))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A small model, and its VecNormalize."""
    folder, env = tmp_path_factory.mktemp("sb3"), VecNormalize(make_vec_env("Pendulum-v1"))
    sb3.PPO("MlpPolicy", env, policy_kwargs={"net_arch": [2]}, **SMALL).learn(32).save(folder / "m")
    env.save(folder / "v.pkl")
    return folder / "m.zip", folder / "v.pkl"


@pytest.mark.parametrize(
    ("cls", "seen", "done", "options"),
    [
        (sb3.PPO, Box(-9, 9, (3,), np.float64), Box(-0.3, 2, (2,)), {}),
        (sb3.PPO, Discrete(5), MultiDiscrete([2, 3]), {"activation_fn": nn.ReLU, "net_arch": []}),
        (sb3.PPO, MultiDiscrete([2, 3]), MultiBinary(3), {"activation_fn": nn.LeakyReLU}),
        (sb3.PPO, MIXED, Box(-1, 1, (2, 2)), {"net_arch": {"pi": [5], "vf": [7, 3]}}),
        (sb3_contrib.TRPO, MultiBinary([2, 2]), Discrete(4), {"activation_fn": nn.ELU}),
    ],
)
def test_an_imported_model_acts_as_in_sb3_and_trains_on(cls, seen, done, options):
    policy = "MultiInputPolicy" if isinstance(seen, Dict) else "MlpPolicy"
    theirs = cls(policy, Sampled(seen, done), policy_kwargs=options, gamma=0.9, **SMALL).learn(64)
    theirs.save("model")
    assert main(["import", "model"]) == 0
    imported, loaded = sf.load("model.safetensors"), (PPO if cls is sb3.PPO else TRPO).load("model")

    batch = make_vec_env(lambda: Sampled(seen, done), 30, seed=0).reset()
    expected = theirs.predict(batch, deterministic=True)[0]
    np.testing.assert_allclose(imported.predict(batch), expected, atol=1e-5)
    np.testing.assert_allclose(loaded.predict(batch, deterministic=True)[0], expected, atol=1e-5)
    values = theirs.policy.predict_values(theirs.policy.obs_to_tensor(batch)[0]).detach()
    np.testing.assert_allclose(imported.value(batch), values[:, 0], atol=1e-5)

    adam, state = loaded._trainer.learner._engine.optimizer.state(), theirs.policy.optimizer.state
    last = state[theirs.policy.value_net.bias]
    assert (adam.steps, adam.first[-1]) == (last["step"], last["exp_avg"].item())
    total = sum(one["exp_avg_sq"].sum().item() for one in state.values())
    assert adam.second.sum() == pytest.approx(total, rel=1e-4)
    loaded.set_env(Sampled(seen, done))
    assert (loaded.learn(32, reset_num_timesteps=False).num_timesteps, loaded.gamma) == (96, 0.9)


@pytest.mark.parametrize("seen", [Box(3, 90, (3,)), MIXED])
def test_vecnormalize_becomes_part_of_the_policy(seen, capsys):
    raw, keys = make_vec_env(lambda: Sampled(seen, Box(-9, 9, (2,))), 20), None
    if isinstance(seen, Dict):
        keys = ["b"]
    env = VecNormalize(raw, clip_obs=1.5, norm_obs_keys=keys)
    theirs = sb3.PPO("MultiInputPolicy" if keys else "MlpPolicy", env, n_epochs=1, **SMALL)
    theirs.learn(32).save("model")
    env.save("statistics.pkl")
    assert main(["import", "model.zip", "--out", "p"]) == 1
    assert "--vecnormalize" in capsys.readouterr().err
    assert main(["import", "model.zip", "--out", "p", "--vecnormalize", "none"]) == 0
    command = ["import", "model.zip", "--vecnormalize", "statistics.pkl", "--out", "p"]
    assert (main(command), main([*command, "--overwrite"])) == (1, 0)
    batch = raw.reset()
    expected = theirs.predict(env.normalize_obs(batch), deterministic=True)[0]
    np.testing.assert_allclose(sf.load("p").predict(batch), expected, atol=1e-5)


def test_the_environment_is_checked_and_recorded(files, capsys):
    command = ["import", str(files[0]), "--vecnormalize", str(files[1]), "--out", "p", "--env"]
    assert main([*command, "CartPole-v1"]) == 1
    assert "observation space" in capsys.readouterr().err
    assert main([*command, "Pendulum-v1"]) == main(["eval", "p", "--episodes", "1"]) == 0


def test_a_schedule_is_recovered_or_named(recwarn):
    clip_range = utils.LinearSchedule(1, 3, 0.5)
    settings = SMALL | {"learning_rate": lambda left: 0.25, "clip_range": clip_range}
    sb3.PPO("MlpPolicy", "CartPole-v1", **settings).save("model")
    with pytest.warns(UserWarning, match="learning_rate is a function, and is replaced by 0.25"):
        assert PPO.load("model").clip_range(0.75) == pytest.approx(2)
    assert PPO.load("model", custom_objects={"learning_rate": 0.5}).lr_schedule(1) == 0.5
    assert not [warning for warning in recwarn if "function" in str(warning.message)]


@pytest.mark.filterwarnings("error:.*would train differently")
@pytest.mark.parametrize(("theirs", "ours"), [(sb3.PPO, PPO), (sb3_contrib.TRPO, TRPO)])
def test_numpy_scalars_are_read_as_settings(theirs, ours):
    settings = {"target_kl": np.float32(0.5), "gamma": np.array(0.75), "use_sde": np.False_}
    settings |= {"normalize_advantage": np.False_, "verbose": np.int8(-1)}
    for name, parameter in inspect.signature(theirs).parameters.items():
        if type(parameter.default) is int:
            settings.setdefault(name, np.int64(64))
        elif type(parameter.default) is float and name not in SCHEDULES:
            settings.setdefault(name, np.float32(0.25))
    theirs("MlpPolicy", "CartPole-v1", tensorboard_log=Path("a/b"), **settings).save("model")
    loaded = ours.load("model")
    for name, value in settings.items():
        assert (getattr(loaded, name), type(getattr(loaded, name))) == (value, type(value.item()))
    assert (loaded.n_steps, Path(loaded.tensorboard_log)) == (64, Path("a/b"))


def test_the_reader_knows_every_setting_of_the_adapter():
    known = {*PLAIN_SETTINGS, *SCHEDULES, "rollout_buffer_class", "rollout_buffer_kwargs"}
    assert {*PPO._setting_names(), *TRPO._setting_names()} <= known
    assert set(MaskablePPO._setting_names()) <= known


class OwnBuffer(RolloutBuffer):
    pass


class LinearSchedule:
    """Not SB3's class of that name."""

    def __call__(self, progress_remaining):
        return 0.25


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ent_coef": torch.tensor(0.5)}, "ent_coef is not a plain value"),
        ({"clip_range": LinearSchedule()}, "clip_range is a function"),
        ({"rollout_buffer_class": OwnBuffer}, "rollout buffer"),
        ({"policy_kwargs": {"optimizer_kwargs": {"eps": 1e-3}}}, "epsilon is 0.001"),
        ({"policy_kwargs": {"optimizer_class": torch.optim.RAdam}}, "not a plain Adam"),
        ({"policy_kwargs": {"optimizer_class": torch.optim.Adamax}}, "not a plain Adam"),
    ],
)
def test_a_lost_setting_must_be_chosen_to_train_on(settings, message):
    sb3.PPO("MlpPolicy", "CartPole-v1", n_epochs=1, **SMALL, **settings).learn(32).save("model")
    with pytest.warns(UserWarning, match=message):
        PPO.load("model").save("again")
    with pytest.raises(sf.SettingError, match=message):
        PPO.load("again", "CartPole-v1").learn(32)
    choices = {"ent_coef": 0.5, "clip_range": 0.25, "rollout_buffer_class": None}
    chosen = {name: choices[name] for name in settings if name in choices} or {"optimizer": "adam"}
    assert PPO.load("again", "CartPole-v1", **chosen).learn(32).num_timesteps == 32


@pytest.mark.parametrize("steps", [32, 40])  # SB3 ends 40 steps at 64, where the rate is negative.
def test_a_linear_rate_that_was_trained_to_its_end_loads_and_trains_on(steps):
    linear = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    sb3.PPO("MlpPolicy", "CartPole-v1", n_epochs=1, **SMALL | linear).learn(steps).save("model")
    with pytest.warns(UserWarning, match="learning_rate is a function, and is replaced by 0.0003"):
        loaded = PPO.load("model", "CartPole-v1", clip_range=0.2)
    assert loaded.learning_rate == 3e-4
    loaded.lr_schedule = linear["learning_rate"]
    assert loaded.learn(32).num_timesteps == 32
    loaded = PPO.load("model", "CartPole-v1", custom_objects=linear)
    assert loaded.lr_schedule(0.5) == 5e-4
    assert loaded.learn(32).num_timesteps == 32


def test_rl_zoos_linear_schedule_is_recovered(files):
    schedule = b"crl_zoo3.utils\nSimpleLinearSchedule\n)\x81"  # an instance, then its attributes
    schedule += pickle.dumps({"initial_value": 0.5}, 2)[:-1] + b"b."
    Path("m.zip").write_bytes(with_pickle(files[0].read_bytes(), "learning_rate", schedule))
    assert PPO.load("m.zip").lr_schedule(0.25) == pytest.approx(0.125)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_sde(sb3.PPO, squash_output=True), "use_sde with squash_output"),
        (lambda: sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=1), "SACPolicy"),
        (
            lambda: sb3_contrib.RecurrentPPO(
                "MlpLstmPolicy", "CartPole-v1", policy_kwargs={"n_lstm_layers": 2}
            ),
            "n_lstm_layers=2",
        ),
        (
            lambda: sb3.PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"activation_fn": nn.GELU}),
            "activation GELU",
        ),
    ],
)
def test_what_cannot_be_imported_is_named(make, message):
    make().save("model")
    with pytest.raises(sf.FileError, match=f"cannot be imported.*{message}"):
        PPO.load("model")


def with_sde(cls, seen=None, **options):
    """A model with gSDE, whose log_std is on both sides of 0."""
    seen = seen or Box(-2, 2, (3,))
    env = make_vec_env(lambda: Sampled(seen, Box(-0.5, 2, (2,))), 4)
    policy = "MultiInputPolicy" if isinstance(seen, Dict) else "MlpPolicy"
    model = cls(policy, env, use_sde=True, policy_kwargs={"net_arch": [6, 5]} | options, **SMALL)
    model.policy.log_std.data.uniform_(-3, 1)
    return model


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("cls", "seen", "options"),
    [
        (sb3.PPO, None, {}),
        (sb3.PPO, MIXED, {"full_std": False, "activation_fn": nn.ReLU}),
        (sb3.PPO, Discrete(4), {"use_expln": True, "net_arch": []}),
        (sb3.PPO, None, {"activation_fn": nn.LeakyReLU}),
        (sb3_contrib.TRPO, None, {"activation_fn": nn.ELU}),
    ],
)
def test_gsde_keeps_its_mean_and_the_size_of_its_noise(cls, seen, options):
    theirs, ours = with_sde(cls, seen, **options).learn(32), PPO if cls is sb3.PPO else TRPO
    theirs.save("model")
    batch = make_vec_env(lambda: Sampled(theirs.observation_space, Discrete(2)), 30).reset()
    expected = theirs.predict(batch, deterministic=True)[0]
    actions = ours.load("model").predict(batch, deterministic=True)[0]
    np.testing.assert_allclose(actions, expected, atol=1e-5)

    last = theirs.policy.obs_to_tensor(theirs._last_obs)[0]
    variance = theirs.policy.get_distribution(last).distribution.variance.mean(dim=0)
    plain = ours.load("model", theirs.env, use_sde=False)
    torch.testing.assert_close(plain.policy.log_std.exp(), variance.sqrt())
    plain.learn(32).predict(batch)
    assert (plain.predict(batch, deterministic=True)[0] != actions).any()


def test_gsde_is_named_wherever_its_noise_would_count(files, capsys):
    theirs = with_sde(sb3.PPO)
    theirs.save("model")
    assert main(["import", "model"]) == 0
    assert "noise is not kept" in " ".join(capsys.readouterr().err.split())
    expected = theirs.predict(np.ones(3), deterministic=True)[0]
    np.testing.assert_allclose(sf.load("model.safetensors").predict([1, 1, 1]), expected, atol=1e-5)

    (loaded := PPO.load("model")).save("again")
    for model in (loaded, PPO.load("again"), copy.deepcopy(loaded)):
        model.set_env(theirs.env)
        with pytest.raises(sf.SettingError, match=r"use_sde is not supported.*use_sde=False"):
            model.learn(32)
        with pytest.raises(sf.SettingError, match=r"gSDE.*predict.*use_sde=False"):
            model.predict(np.ones(3))
        with pytest.raises(sf.SettingError, match=r"gSDE.*model.policy"):
            model.get_parameters()
    assert PPO.load("again", theirs.env, use_sde=False).learn(32).num_timesteps == 128
    with pytest.raises(sf.SettingError, match="use_sde is not supported"):
        PPO.load(files[0], use_sde=True)


def test_the_layers_of_an_old_files_sde_net_arch_are_left_out():
    theirs = with_sde(sb3.PPO).learn(32)
    expected = theirs.predict(np.ones(3), deterministic=True)[0]
    theirs.policy_kwargs["sde_net_arch"] = [4]
    theirs.policy.sde_features_extractor = nn.Sequential(nn.Linear(3, 4))
    theirs.policy.log_std = nn.Parameter(torch.full((4, 2), -1.0))
    theirs.save("model")
    loaded = PPO.load("model", use_sde=False)
    np.testing.assert_allclose(
        loaded.predict([1, 1, 1], deterministic=True)[0], expected, atol=1e-5
    )
    assert loaded.policy.log_std.exp().tolist() == pytest.approx([2 / np.e] * 2, rel=1e-5)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize("payload", [pickle.dumps(Trap()), b"\x80\x02cthis\ns\n."])
def test_nothing_is_executed_or_imported(payload, files, tmp_path):
    for key in ("policy_class", "policy_kwargs", "observation_space", "clip_range"):
        (tmp_path / "m.zip").write_bytes(with_pickle(files[0].read_bytes(), key, payload))
        command = ["import", "m.zip", "--vecnormalize", str(files[1]), "--overwrite"]
        assert main(command) == (key != "clip_range")
    (tmp_path / "v.pkl").write_bytes(payload)
    assert main(["import", str(files[0]), "--vecnormalize", "v.pkl", "--out", "p"]) == 1
    assert not (tmp_path / "sprung").exists()
    assert "this" not in sys.modules


def expanding_tensor():
    torch.save({"action_net.bias": torch.zeros(1).expand(10**6, 10**6)}, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: b"", "not a zip"),
        (lambda whole: whole[:-40], "damaged"),
        (lambda _: zipped({"readme": b""}), "no member 'data'"),
        (lambda _: zipped({"data": bytes(257_000_000)}), "unpacks to over 256,000,000"),
        (lambda _: zipped({str(i): b"" for i in range(10_001)}), "over 10,000 members"),
        (lambda _: zipped({"data": b"[" * 10**6}), "damaged"),
        (lambda z: with_pickle(z, "action_space", b")" + b"\x85" * 10**5 + b"."), "over 100 deep"),
        (lambda z: with_pickle(z, "action_space", b"N" * 10**6 + b"."), "200,000 instructions"),
        (lambda z: zipped(members(z) | {"policy.pth": expanding_tensor()}), "damaged"),
    ],
)
def test_a_malformed_or_oversized_file_is_refused(damage, message, files, tmp_path):
    (tmp_path / "m.zip").write_bytes(damage(files[0].read_bytes()))
    with pytest.raises(sf.FileError, match=message):
        read_model(tmp_path / "m.zip")


def test_fuzzing_gives_a_model_or_a_file_error(files, tmp_path):
    rng, whole, path = np.random.default_rng(0), files[0].read_bytes(), tmp_path / "fuzzed"
    parts, contents = members(whole), read_model(files[0]).policy_state
    data = json.loads(parts["data"])

    def mutated(content):
        content = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at, removed, added = rng.integers(len(content)), *rng.choice([0, 1, 1, 1, 9], 2)
            content[at : at + removed] = rng.bytes(added)
        return bytes(content)

    def in_pickle():
        key = rng.choice(["observation_space", "action_space", "policy_class", "clip_range"])
        return with_pickle(whole, str(key), mutated(base64.b64decode(data[key][":serialized:"])))

    def in_tensors():
        inner = members(parts[name := str(rng.choice(["policy.pth", "policy.optimizer.pth"]))])
        inner["archive/data.pkl"] = mutated(inner["archive/data.pkl"])
        return zipped(parts | {name: zipped(inner)})

    def with_normalisation(file):
        normaliser, scale, _ = read_normalisation(file, contents, 1)
        return replace(contents, normaliser=normaliser, value_scale=scale)

    ways = [
        (lambda: mutated(whole), read_model),
        (lambda: zipped(parts | {"data": mutated(parts["data"])}), read_model),
        (in_pickle, read_model),
        (in_tensors, read_model),
        (lambda: mutated(files[1].read_bytes()), with_normalisation),
    ]
    refused = 0
    for make, read in ways * 200:
        path.write_bytes(make())
        try:
            result = read(path)
        except sf.FileError:
            refused += 1
        else:
            assert np.isfinite(sf.Policy(getattr(result, "policy_state", result)).value([1, 0, 0]))
    assert 500 < refused < 1000


plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=15,
)


@given(plain, st.integers(2, 5))
def test_plain_data_reads_as_pickle_wrote_it(value, protocol):
    assert pickles.read(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_read_as_numpy_wrote_them(protocol):
    grid = np.arange(6).reshape(2, 3)
    arrays = OrderedDict(a=grid, b=grid.T, c=grid.astype(">f4"), d=np.float32(0.5), e=grid > 2)
    found = pickles.mapping(pickles.read(pickle.dumps(arrays, protocol)))
    np.testing.assert_equal({key: pickles.array(node) for key, node in found.items()}, dict(arrays))
