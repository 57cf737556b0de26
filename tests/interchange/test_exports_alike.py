"""Both kinds of export act as `predict` does: on fine numbers, by sampling, and with masks."""

import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from helpers.envs import Sampled
from helpers.exports import MIXED, VECTOR, compiled, flat, named, varied
from helpers.runs import train

import surefoot as sf
from surefoot.interchange import c_arithmetic, onnx_policy
from surefoot.policy.container import pack, unpack
from surefoot.policy.normaliser import ObservationEncoder

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

STEER = Box(-1, 1, (2,))


class Header:
    """Acts on one observation, and gives the flat action, or None if it refuses."""

    def __init__(self, policy, folder, **options):
        self.policy, self.act = policy, compiled(policy, folder, "-Ofast", **options)
        self.dtype = self.act.dtypes[0]
        self.rng = [np.uint64([0])] if "uint64_t *rng" in self.act.text else []

    def __call__(self, observation):
        action = np.zeros(self.policy._actor.action_size, self.act.dtypes[1])
        given = flat(self.policy.observation_space, observation, self.dtype)
        return None if self.act(given, action, *self.rng) else action


class Onnx:
    """The same."""

    def __init__(self, policy, folder, **options):
        sf.export(policy, folder / "policy.onnx", **options)
        onnxruntime.set_seed(0)
        self.policy, self.session = policy, onnxruntime.InferenceSession(folder / "policy.onnx")
        names = {one.name: one.type[len("tensor(") : -1] for one in self.session.get_inputs()}
        self.dtypes = {key: "float32" if name == "float" else name for key, name in names.items()}
        self.dtype = np.result_type(*self.dtypes.values())

    def __call__(self, observation):
        parts = named("observation", self.policy.observation_space, observation)
        feed = {name: np.array([part], self.dtypes[name]) for name, part in parts.items()}
        action = np.concatenate([np.ravel(part) for part in self.session.run(None, feed)])
        return None if (action == -(2**63)).any() else action


both = pytest.mark.parametrize("kind", [Header, Onnx])


class Sensor(Sampled):
    """Gives a float64 reading, whatever its space declares, beside an ordinary number."""

    def __init__(self, read, declared, action_space=STEER):
        super().__init__(Box(-np.inf, np.inf, (2,), declared), action_space)
        self.read, self.rng = read, np.random.default_rng(0)

    def observe(self):
        return np.array([self.read(self.rng), self.rng.normal()])


def assert_alike(export, policy, observations, tolerance=1e-4):
    wanted = [flat(policy.action_space, policy.predict(one), float) for one in observations]
    assert np.ptp(wanted, axis=0).max() > 100 * tolerance
    np.testing.assert_allclose(list(map(export, observations)), wanted, rtol=0, atol=tolerance)


READINGS = {
    "ordinary": (lambda rng: 3 + rng.normal(), np.float32),
    "constant": (lambda rng: 101325.3, np.float32),
    "unix time": (lambda rng: 1.7e9 + rng.uniform(0, 60), np.float64),
    "unix time over an hour": (lambda rng: 1.7e9 + rng.uniform(0, 3600), np.float64),
    "latitude": (lambda rng: 51.477 + 1e-5 * rng.normal(), np.float64),
    "beyond float": (lambda rng: 1e50 * rng.normal(), np.float64),
}


@both
@pytest.mark.parametrize("declared", [np.float32, np.float64])
@pytest.mark.parametrize("reading", READINGS)
def test_double_is_taken_where_float_would_lose_the_signal(reading, declared, kind, tmp_path):
    read, needed = READINGS[reading]
    env = Sensor(read, declared)
    varied(lambda: Sensor(read, declared)).save(tmp_path / "policy.safetensors")
    policy = sf.load(tmp_path / "policy.safetensors")
    export = kind(policy, tmp_path)
    assert_alike(export, policy, [env.observe() for _ in range(30)])
    assert export.dtype == (needed if kind is Header else np.result_type(needed, declared))


@both
@pytest.mark.parametrize("reading", ["constant", "unix time", "unix time over an hour"])
def test_an_older_file_has_only_its_moments_to_go_by(reading, kind, tmp_path):
    env, path = Sensor(READINGS[reading][0], np.float32), tmp_path / "policy.safetensors"
    varied(lambda: Sensor(env.read, np.float32)).save(path)
    stored = unpack(path)
    del stored.header["normaliser"]["finer_than_float32"]
    path.write_bytes(pack(stored))
    policy = sf.load(path)
    assert_alike(kind(policy, tmp_path), policy, [env.observe() for _ in range(30)])


@both
def test_whole_numbers_and_actions_that_float_cannot_hold(kind, tmp_path):
    seen = Box(1_700_000_000_000, 1_700_000_060_000, (1,), np.int64, seed=0)
    done = Tuple([Box(1e9, 1e9 + 2, (1,), np.float64), Discrete(3, start=2**25)])
    policy = varied(lambda: Sampled(seen, done))
    assert_alike(kind(policy, tmp_path), policy, [seen.sample() for _ in range(30)])


@both
def test_statistics_that_cells_share(kind, tmp_path):
    board = Box(0, 1, (12, 12))
    state = varied(lambda: Sampled(board, STEER))._state
    boards = np.eye(144)  # One piece, which is 12 standard deviations out: past the usual clip.
    shared = state.normaliser._replace(moments=state.normaliser.moments.empty(144))
    shared = shared._replace(groups=np.zeros(144, int)).merged(boards)
    policy = sf.Policy(replace(state, normaliser=shared, parameters=state.parameters / 3))
    assert_alike(kind(policy, tmp_path), policy, boards[::9].reshape(-1, 12, 12))


@both
@pytest.mark.parametrize("frames", [1, 2])
def test_the_mask_comes_from_the_observation(frames, kind, tmp_path):
    class Board(Sampled):
        def observe(self):
            observation = super().observe()
            observation["action_mask"][self.np_random.integers(5)] = 1
            return observation

    seen = Dict(a=VECTOR, action_mask=Box(0, 1, (5,), np.int8))
    state = train(lambda: Board(seen, Discrete(5)), steps=16, frame_stack=frames).policy._state
    policy = sf.Policy(state)
    export, space = kind(policy, tmp_path), policy.observation_space

    def act(flags):
        observation = {"a": space["a"].low, "action_mask": np.ones(space["action_mask"].shape)}
        observation["action_mask"].flat[-5:] = flags
        return export(observation)

    assert [act(flags)[0] for flags in np.eye(5)] == [0, 1, 2, 3, 4]
    assert act([0, 0, 0, 0, 0]) is None
    assert act([1, 2, 0, 0, 0]) is None


@both
def test_a_policy_that_samples_is_exported_so_unless_told_otherwise(kind, tmp_path):
    done = Tuple([Box(-np.inf, np.inf, (2,)), Discrete(3), MultiBinary(2)])
    policy, draws = varied(lambda: Sampled(VECTOR, done), deterministic=False), 4000
    observation = np.float32([450, 500, 580])

    def features(rows):
        return np.hstack([rows[:, :2], rows[:, [2]] == [0, 1], rows[:, 3:]])

    sampled = policy.predict(np.tile(observation, (draws, 1)), rng=np.random.default_rng(0))
    wanted, export = features(np.column_stack(sampled)), kind(policy, tmp_path)
    found = features(np.array([export(observation) for _ in range(draws)]))
    scale = wanted.std(axis=0)
    assert scale.min() > 0.2
    np.testing.assert_allclose(found.mean(axis=0) / scale, wanted.mean(axis=0) / scale, atol=0.08)
    np.testing.assert_allclose(np.cov((found / scale).T), np.cov((wanted / scale).T), atol=0.15)

    likeliest = flat(done, policy.predict(observation, deterministic=True))
    found = kind(policy, tmp_path, deterministic=True)(observation)
    np.testing.assert_allclose(found, likeliest, atol=1e-5)


@pytest.mark.parametrize(("name", "module"), [("p.h", c_arithmetic), ("p.onnx", onnx_policy)])
def test_a_mismatch_is_refused_and_an_older_file_is_kept(name, module, tmp_path, monkeypatch):
    class ClippedEarly(ObservationEncoder):
        def __init__(self, layout, normaliser):
            super().__init__(layout, normaliser._replace(clip=2.0))

    policy = varied(lambda: Sampled(Box(-np.inf, np.inf, (3,)), MIXED))
    (tmp_path / name).write_text("older")
    monkeypatch.setattr(module, "ObservationEncoder", ClippedEarly)
    with pytest.raises(sf.SettingError, match=r"would not act as predict does.*off by up to"):
        sf.export(policy, tmp_path / name)
    assert (tmp_path / name).read_text() == "older"
