"""Run folders from every released format version still open. Never regenerate a fixture."""

import json
import shutil
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.wrappers import NormalizeReward
from helpers import FIXTURES
from helpers.envs import Bandit, Constant
from helpers.games import Stakes
from helpers.runs import Recorder
from torch import nn

import surefoot as sf
from surefoot.cli import main
from surefoot.config import file as config_file
from surefoot.policy import container
from surefoot.sb3 import PPO

RUNS = sorted(config.parent for config in FIXTURES.glob("v*/*/config.toml"))
each_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)


def check_answers(policy, observations, answers):
    actions = policy.predict(observations, deterministic=True)
    np.testing.assert_allclose(actions, answers["actions"], rtol=1e-6, atol=1e-4)
    np.testing.assert_allclose(policy.value(observations), answers["values"], rtol=1e-4)
    log_probs = policy.log_prob(observations, answers["actions"])
    np.testing.assert_allclose(log_probs, answers["log_probs"], atol=1e-4)


def test_each_version_has_a_fixture():
    """Each format counts its own versions, and they are read from the files themselves."""
    configs = {tomllib.loads((run / "config.toml").read_text())["format_version"] for run in RUNS}
    policies = {container.unpack(run / "last.safetensors").header["format_version"] for run in RUNS}
    assert configs == set(range(1, config_file.FORMAT_VERSION + 1))
    assert policies == set(range(1, container.FORMAT_VERSION + 1))


@each_run
def test_a_stored_policy_answers_as_it_did(run):
    expected = json.loads((run / "expected.json").read_text())
    observations = expected["observations"]
    for name in ("best", "last"):
        policy, answers = sf.load(run / f"{name}.safetensors"), expected[name]
        if "state" in answers:  # It is recurrent, and saw the observations in turn.
            state = None
            for observation, wanted in zip(observations, answers["actions"], strict=True):
                action, state = policy.step(observation, state)
                np.testing.assert_allclose(action, wanted, atol=1e-4)
            np.testing.assert_allclose(state, answers["state"], atol=1e-4)
            continue
        assert policy.deterministic
        check_answers(policy, observations, answers)
    assert len(sf.evaluate(sf.load(run), episodes=1).returns) == 1


@each_run
def test_a_stored_config_gives_the_same_settings(run, tmp_path):
    assert main(["train", "--config", str(run / "config.toml"), "--out", str(tmp_path)]) == 0
    old, new = (tomllib.loads((folder / "config.toml").read_text()) for folder in (run, tmp_path))
    if old.pop("format_version") == 1:
        old |= {"max_std_ratio": "none", "weight_decay": 0}
        old["preset"] = old["preset"].replace("default", "general")
    assert old.items() <= new.items()


@each_run
@pytest.mark.filterwarnings("ignore:The episodes of")  # Another platform may round differently.
def test_a_stored_run_resumes(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    steps = tomllib.loads((run / "config.toml").read_text())["steps"]
    assert sf.resume(folder, steps=steps + 100, verbose=False).steps == steps + 100
    before, after = (config_file.read_config(one / "config.toml") for one in (run, folder))
    assert (before | {"steps": steps + 100}).items() <= after.items()
    old, new = ((one / "metrics.csv").read_text().splitlines() for one in (run, folder))
    assert [row.split(",")[0] for row in new] == [r.split(",")[0] for r in old] + [str(steps + 100)]


def test_a_config_of_version_1_gains_no_setting_from_a_preset(tmp_path):
    path = tmp_path / "old.toml"
    path.write_text('format_version = 1\nenv = "Hopper-v5"\nsteps = 10\nworkers = 1')
    assert main(["train", "--config", str(path), "--eval-every", "0", "--out", str(tmp_path)]) == 0
    new = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (new["max_std_ratio"], new["weight_decay"]) == ("none", 0)


def test_a_stored_comparison_gains_a_seed_of_the_same_recipe(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "v1/comparison", tmp_path / "out")
    flags = "Pendulum-v1 --steps 600 --actor-layers 4 --critic-layers 4 --episodes 1 --seeds 2"
    assert main(["compare", *flags.split(), "--out", str(folder)]) == 0
    assert "of which 1 are still to do" in capsys.readouterr().out
    old, new = map(config_file.read_config, sorted(folder.rglob("config.toml")))
    assert old | {"seed": 1, "compile_env": True} == new


def test_a_comparison_that_names_a_removed_preset_goes_on_and_a_new_one_is_refused(
    tmp_path, capsys
):
    folder = shutil.copytree(FIXTURES / "v1/comparison", tmp_path / "out")
    identity = next(folder.rglob("job.json"))
    identity.write_text(json.dumps(json.loads(identity.read_text()) | {"preset": "general"}))
    flags = "Pendulum-v1 --steps 600 --actor-layers 4 --critic-layers 4 --episodes 1 --seeds 2"
    words = ["compare", *flags.split(), "--preset", "general", "--out"]
    assert main([*words, str(folder)]) == 0
    old, new = map(config_file.read_config, sorted(folder.rglob("config.toml")))
    assert old | {"seed": 1, "compile_env": True} == new
    assert main([*words, str(tmp_path / "new")]) == 1
    assert "'general' has been removed" in capsys.readouterr().err
    assert not list((tmp_path / "new").glob("Pendulum*"))


POLICIES = FIXTURES / "v1/policies"
ANSWERS = json.loads((POLICIES / "expected.json").read_text())


def test_a_stored_cnn_answers_as_it_did():
    images = np.outer([0, 7], np.arange(256, 512)).astype(np.uint8).reshape(2, 16, 16, 1)
    policy, (actions, values) = sf.load(POLICIES / "cnn.safetensors"), ANSWERS["cnn"]
    np.testing.assert_allclose(policy.predict(images), actions, atol=1e-5)
    np.testing.assert_allclose(policy.value(images), values, rtol=1e-3)


def test_stored_modules_answer_as_they_did():
    trunk = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    network = sf.Modules(trunk=trunk, actor_layers=[], critic_layers=[])
    policy = sf.load(POLICIES / "modules.safetensors", network=network)
    observations = [[0, 0.1, 0, -0.1], [1, -0.5, 0.1, 0.3]]
    answers = [policy.log_prob(observations, [0, 1]), policy.value(observations)]
    np.testing.assert_allclose(answers, ANSWERS["modules"], rtol=1e-4)


BOARD = FIXTURES / "v4/own-modules/board"


class Convolution(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 2, 2)

    def forward(self, observation):
        return super().forward(observation["board"]).flatten(1)


def test_a_policy_of_version_1_keeps_its_statistics_by_cell_and_its_unused_mask(tmp_path):
    expected = json.loads((BOARD / "expected.json").read_text())
    sf.load(BOARD, network=Convolution()).save(tmp_path / "again")
    assert container.unpack(tmp_path / "again").header["format_version"] == container.FORMAT_VERSION
    for path in (BOARD, tmp_path / "again"):
        policy = sf.load(path, network=Convolution())
        assert policy.deterministic
        assert expected["actions"] == [1, 1]  # which the mask forbids
        check_answers(policy, expected["observations"], expected)


@pytest.mark.filterwarnings("ignore:The episodes of")
def test_a_run_of_version_1_resumes_as_it_was_where_a_new_one_would_differ(tmp_path):
    def board():
        space = Dict(action_mask=MultiBinary(2), board=Box(0, 1, (1, 3, 3)))
        seen = {"action_mask": np.int8([1, 0]), "board": np.ones((1, 3, 3), np.float32)}
        return NormalizeReward(Bandit(space, Discrete(2), lambda _: seen, lambda _, act: act))

    folder = shutil.copytree(BOARD, tmp_path / "run")
    for steps in (650, 660):  # from its own checkpoint, and then from one of today's version
        run = sf.resume(folder, env=board, network=Convolution(), steps=steps, verbose=False)
        assert run.policy.predict(board().reset()[0]) == 1
        assert len(set(run.policy._state.normaliser.moments.mean[2:])) > 5


class Levels(Constant):
    """Shows a random board, forbids action 0, and pays its level."""

    observation_space = Dict(action_mask=MultiBinary(3), board=Box(0, 1, (1, 3, 3)))

    def __init__(self, density):
        super().__init__(action_space=Discrete(3))
        self.density = np.linspace(*density, 9).reshape(1, 3, 3)

    def set_level(self, level):
        self.reward = level

    def observe(self):
        board = self.np_random.random((1, 3, 3)) < self.density
        return {"action_mask": np.int8([0, 1, 1]), "board": board.astype(np.float32)}


class Raising(sf.Hook):
    level = 1

    def on_update(self, event):
        self.level += 1
        event.call("set_level", self.level)


def test_a_run_of_version_3_has_its_mask_statistics_sampling_kwargs_and_hook(tmp_path):
    folder = shutil.copytree(FIXTURES / "v5/own-modules/levels", tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    policy = sf.load(folder, network=Convolution())
    check_answers(policy, expected["observations"], expected)
    assert policy.log_prob(expected["observations"], [2, 0]).tolist() == [-np.inf] * 2
    assert (policy.deterministic, policy.env_kwargs) == (False, {"density": (0.1, 0.9)})

    again = {"env": Levels, "network": Convolution(), "steps": 256, "verbose": False}
    with pytest.raises(sf.SettingError, match="Raising"):
        sf.resume(folder, **again)
    hook, seen = Raising(), Recorder()
    run = sf.resume(folder, hooks=[hook, seen], **again)
    assert (set(seen.rollouts[0].rewards), hook.level) == ({4}, 5)  # after 3 stored updates
    assert len(set(run.policy._state.normaliser.moments.mean[3:])) == 1


def test_a_stored_clone_keeps_its_action_units():
    expected = json.loads((FIXTURES / "v5/policies/expected.json").read_text())
    policy = sf.load(FIXTURES / "v5/policies/clone.safetensors")
    check_answers(policy, expected["observations"], expected)


def test_a_stored_model_of_the_adapter_answers_as_it_did():
    model = PPO.load(POLICIES / "adapter.zip")
    actions, _ = model.predict(np.array([[1, 0, 0.5], [0, -1, 3]]), deterministic=True)
    np.testing.assert_allclose(actions, ANSWERS["adapter"], atol=1e-6)
    assert (model.gamma, model.n_steps, model.num_timesteps) == (0.9, 64, 64)


def test_sb3s_module_is_refused_for_a_clone_with_its_own_action_units(tmp_path):
    clone = sf.load(FIXTURES / "v5/policies/clone.safetensors")._state
    clone.actions.rescale = False
    sf.Policy(replace(clone, normaliser=None)).save(tmp_path / "clone.safetensors")
    with pytest.raises(sf.SettingError, match="maps its actions"):
        _ = PPO.load(tmp_path / "clone.safetensors").policy


def test_a_stored_policy_for_sets_answers_as_it_did():
    expected = json.loads((FIXTURES / "v7/policies/expected.json").read_text())
    policy = sf.load(FIXTURES / "v7/policies/entities.safetensors")
    check_answers(policy, expected["observations"], expected)


def test_a_stored_team_answers_as_it_did():
    policy = sf.load(FIXTURES / "v7/teams/pilots.safetensors")
    for agent, expected in json.loads((FIXTURES / "v7/teams/pilots.json").read_text()).items():
        actions = policy.predict(expected["observations"], agent=agent, **expected["masks"])
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)


def test_a_stored_game_resumes_with_its_pool(tmp_path):
    folder = shutil.copytree(FIXTURES / "v7/teams/self-play", tmp_path / "run")
    before = container.unpack(folder / "last.safetensors").header["training"]["league"]["pool"]
    run = sf.resume(folder, env=Stakes, steps=200, workers=1, verbose=False)
    after = container.unpack(folder / "last.safetensors").header["training"]["league"]["pool"]
    assert (run.steps, run.settings["magnet_coef"], run.policy.deterministic) == (200, 1, False)
    assert 0 < len(before) < len(after)
    assert after[: len(before)] == before


def test_a_stored_pathwise_run_resumes_with_its_replay(tmp_path):
    folder = shutil.copytree(FIXTURES / "v8/pathwise", tmp_path / "run")
    sf.resume(folder, steps=500, verbose=False)
    replay = container.unpack(folder / "last.safetensors").header["training"]["replay"]
    assert replay["first"] == 0
    assert replay["end"] > 500
