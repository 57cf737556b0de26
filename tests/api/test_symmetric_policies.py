"""Whole runs with a symmetry, on a task that would make a free policy favour one side."""

import json
import shutil
import tomllib

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers.exports import compiled, flat, named
from helpers.runs import Interrupt, train, weights

import surefoot as sf
from surefoot.cli import main

LEGS = {"order": [1, 0, 2], "signs": [-1, -1, 1]}
STEER = {"order": [2, 1, 0]}
SMALL = {"actor_layers": (12, 7), "critic_layers": (8,)}


class Lopsided(gym.Env):
    observation_space = Dict(
        action_mask=Box(0, 1, (3,)),
        body=Box(-np.inf, np.inf, (5,)),
        lane=Discrete(3, start=-1),
        wind=Box(-np.inf, np.inf, (1,)),
    )
    action_space = Dict(legs=Box(np.float32([-1, -3, 2]), np.float32([3, 1, 4])), steer=Discrete(3))
    symmetry = {  # noqa: RUF012
        "observation": {
            "action_mask": STEER,
            "body": [LEGS, {"signs": [-1]}, 1],
            "lane": STEER,
            "wind": {"signs": [-1]},
        },
        "action": {"legs": LEGS, "steer": STEER},
    }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = action["legs"] @ self.seen["body"][:3] + action["steer"] * self.seen["lane"]
        return self.observe(), float(reward), self.np_random.random() < 0.1, False, {}

    def observe(self):
        self.seen = draw(self.np_random)
        return self.seen


def draw(rng, *frames):
    return {
        "action_mask": np.float32([[1, 1, 0], [1, 1, 1]])[rng.integers(2, size=frames)],
        "body": np.float32(rng.normal([1, 3, -2, 4, 5], [1, 2, 3, 1, 2], (*frames, 5))),
        "lane": rng.integers(-1, 2, size=frames or None),
        "wind": np.float32(rng.normal(2, 1, (*frames, 1))),
    }


def mirrored(seen):
    return {
        "action_mask": seen["action_mask"][..., ::-1].copy(),
        "body": seen["body"][..., [1, 0, 2, 3, 4]] * np.float32([-1, -1, 1, -1, 1]),
        "lane": -seen["lane"],
        "wind": -seen["wind"],
    }


def mirrored_action(action):
    legs = action["legs"][..., [1, 0, 2]] * np.float32([-1, -1, 1])
    return {"legs": legs, "steer": 2 - action["steer"]}


def largest_asymmetry(policy, *frames):
    """Over one episode and its image: of the actions, the samples' densities and the values."""
    rng, errors, legs = np.random.default_rng(0), [], []
    state = image_state = critic = image_critic = None
    for _ in range(12):
        seen = draw(rng, *frames)
        sample, _ = policy.step(seen, state, deterministic=False, rng=rng)
        density, _ = policy.log_prob(seen, sample, state)
        image_density, _ = policy.log_prob(mirrored(seen), mirrored_action(sample), image_state)
        action, state = policy.step(seen, state, deterministic=True)
        image, image_state = policy.step(mirrored(seen), image_state, deterministic=True)
        value, critic = policy.value(seen, critic_state=critic)
        image_value, image_critic = policy.value(mirrored(seen), critic_state=image_critic)
        wanted = mirrored_action(action)
        errors += [*(image["legs"] - wanted["legs"]), image["steer"] - wanted["steer"]]
        errors += [image_density - density, (image_value - value) / max(abs(value), 1)]
        legs.append(action["legs"][0])
    assert np.std(legs) > 1e-3
    return np.abs(errors).max()


def short_run(algorithm=None, env=Lopsided, **settings):
    usual = {"steps": 1024, "n_envs": 2, "network": sf.MLP(**SMALL)}
    return train(env, algorithm or sf.PPO(n_steps=128), **usual | settings)


@pytest.fixture(scope="module")
def run():
    return short_run()


CASES = {
    "trpo": {"algorithm": sf.TRPO(n_steps=128)},
    "policy gradient": {"algorithm": sf.PolicyGradient(learning_rate=0.01)},
    "torch": {"engine": "torch"},
    "torch trpo": {"algorithm": sf.TRPO(n_steps=128), "engine": "torch"},
    "shared layers": {"network": sf.MLP(shared_layers=[9], activation="relu")},
    "gru": {"network": sf.Recurrent(hidden_size=7, critic_only=["wind"], **SMALL)},
    "lstm": {"network": sf.Recurrent(cell="lstm", hidden_size=6, **SMALL)},
    "raw": {"norm_obs": False, "rescale_actions": False},
    "vector": {"env": lambda: gym.vector.SyncVectorEnv([Lopsided] * 2)},
}


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_a_trained_policy_is_symmetric(settings):
    assert largest_asymmetry(short_run(**settings).policy) < 5e-5


def test_a_declared_symmetry_counts_unless_it_is_turned_off(run):
    assert largest_asymmetry(run.policy) < 5e-5
    free = short_run(network=sf.MLP(**SMALL, symmetry=None))
    assert free.settings["symmetry"] is None
    assert largest_asymmetry(free.policy) > 0.1


def test_an_attribute_of_that_name_may_mean_something_else():
    env = type("Crystal", (Lopsided,), {"symmetry": "cubic"})
    assert short_run(env=env, steps=10).settings["symmetry"] is None


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"observation_space": Box(0, 255, (32, 32, 3), np.uint8)}, "features of a CNN"),
        ({"symmetry": {"group": "cubic"}}, 'a map under "observation"'),
    ],
)
def test_a_declaration_that_cannot_be_used_is_named(attributes, cause):
    with pytest.raises(sf.SettingError, match=f"Odd has an attribute symmetry.*none.*{cause}"):
        sf.train(type("Odd", (Lopsided,), attributes), steps=10, action_masks=False, verbose=False)


def test_a_declaration_is_found_under_wrappers_and_in_other_processes():
    def wrapped():
        return gym.wrappers.TimeLimit(Lopsided(), 5)

    for env in (wrapped, lambda: gym.vector.AsyncVectorEnv([wrapped] * 2)):
        assert json.loads(short_run(env=env, steps=10).settings["symmetry"]) == Lopsided.symmetry


def test_the_map_of_one_frame_serves_a_stack():
    assert largest_asymmetry(short_run(frame_stack=3).policy, 3) < 5e-5


def test_the_normaliser_has_the_datas_statistics_with_its_images(run):
    _, mean, variance = run.policy._state.normaliser.moments
    np.testing.assert_allclose(mean[3:8], [-1, 1, -2, 0, 5], atol=0.3)
    np.testing.assert_allclose(variance[3:8], [6.5, 6.5, 9, 17, 4], rtol=0.15)


def test_workers_and_a_resume_give_the_same_weights(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        short_run(out=tmp_path, hooks=Interrupt(500))
    resumed = sf.resume(tmp_path, env=Lopsided, workers=2, verbose=False)
    assert np.array_equal(weights(resumed.policy), weights(run.policy))
    assert largest_asymmetry(sf.load(tmp_path)) < 5e-5


def test_a_run_that_starts_from_a_symmetric_policy_stays_so(run):
    run.policy.save("policy.safetensors")
    assert largest_asymmetry(short_run(start_from="policy.safetensors").policy) < 5e-5


def test_a_clone_of_a_lopsided_expert_is_symmetric():
    def expert(seen):
        return {"legs": [0.5, 0.3, 3] + 0.01 * seen["body"][:3], "steer": 0}

    network = sf.MLP(**SMALL)
    options = {"steps": 500, "network": network, "rescale_actions": False, "verbose": False}
    clone = sf.imitate(Lopsided, expert, **options)
    assert clone._state.actions.is_fitted  # to the expert's actions, and their images
    assert largest_asymmetry(clone) < 5e-5


def test_onnx_is_symmetric(run):
    sf.export(run.policy, "policy.onnx")
    session, seen = onnxruntime.InferenceSession("policy.onnx"), draw(np.random.default_rng(0), 20)
    action, image = (
        dict(
            zip(["legs", "steer"], session.run(["action.legs", "action.steer"], feed), strict=True)
        )
        for feed in (
            named("observation", Lopsided.observation_space, x) for x in (seen, mirrored(seen))
        )
    )
    for key, wanted in mirrored_action(action).items():
        np.testing.assert_allclose(image[key], wanted, rtol=0, atol=2e-6)
        assert wanted.std(axis=0).min() > 0.01


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_header_is_symmetric(run, tmp_path):
    act, rng = compiled(run.policy, tmp_path), np.random.default_rng(0)
    for _ in range(20):
        seen, (action, image) = draw(rng), np.zeros((2, 4), np.float32)
        assert act(flat(Lopsided.observation_space, seen), action) == 0
        assert act(flat(Lopsided.observation_space, mirrored(seen)), image) == 0
        wanted = [-action[1], -action[0], action[2], 2 - action[3]]
        np.testing.assert_allclose(image, wanted, rtol=0, atol=2e-6)


def test_a_flag_and_a_table_in_toml_give_one_run(tmp_path, capsys):
    symmetry = {"observation": {"signs": [1, -1, -1]}, "action": {"signs": [-1]}}
    table = "[symmetry]\nobservation = {signs = [1, -1, -1]}\naction.signs = [-1]"
    (tmp_path / "own.toml").write_text(table)
    words = ["train", "Pendulum-v1", "--steps=300", "--workers=1", "--eval-every=0"]
    assert main([*words, "--out", "flag", "--symmetry", json.dumps(symmetry)]) == 0
    assert "Symmetric MLP" in capsys.readouterr().out
    assert main([*words, "--out", "table", "--config", "own.toml"]) == 0
    stored = tomllib.loads((tmp_path / "table/config.toml").read_text())
    assert json.loads(stored["symmetry"]) == symmetry
    assert np.array_equal(weights(sf.load("flag")), weights(sf.load("table")))


def test_a_symmetric_policy_learns_a_symmetric_task():
    symmetry = {"observation": {"signs": [-1] * 4}, "action": {"order": [1, 0]}}
    network = sf.MLP(actor_layers=(16, 16), critic_layers=(16, 16), symmetry=symmetry)
    policy = train("CartPole-v1", steps=20_000, network=network).policy
    assert sf.evaluate(policy, episodes=5).mean > 400
