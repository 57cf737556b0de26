"""The adapter, beside the real Stable-Baselines3 and together with its helpers."""

import copy
import inspect
import io
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import ROOT
from helpers.beside_sb3 import weights
from helpers.envs import Constant, Counter, Sampled
from helpers.runs import train
from stable_baselines3.common import callbacks, env_util, evaluation, vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import surefoot as sf
from surefoot.sb3 import PPO, TRPO
from surefoot.sb3.common import callbacks as own
from surefoot.sb3.common.env_util import make_vec_env
from surefoot.sb3.common.evaluation import evaluate_policy
from surefoot.training.learner import Learner

SMALL = {"n_steps": 32, "batch_size": 32, "seed": 0}
IMAGE = Box(0, 255, (40, 38, 3), np.uint8)
THEIRS = {PPO: sb3.PPO, TRPO: sb3_contrib.TRPO}


class Each(own.BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


class Squares(BaseFeaturesExtractor):
    def __init__(self, space, width=5):
        super().__init__(space, width)
        self.layer = torch.nn.Linear(gym.spaces.flatdim(space), width)

    def forward(self, observation):
        return self.layer(observation.flatten(1)).square()


@pytest.fixture
def rollouts(monkeypatch):
    """What is trained on."""
    seen, learn = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda *call: seen.append(call[1]) or learn(*call))
    return seen


@pytest.mark.parametrize("ours", THEIRS)
def test_signatures_and_defaults(ours):
    def parameters(function):
        return {name: p.default for name, p in inspect.signature(function).parameters.items()}

    for method in ("__init__", "predict", "load", "save", "set_env"):
        pair = [list(parameters(getattr(cls, method)).items()) for cls in (ours, THEIRS[ours])]
        assert pair[0] == pair[1]
    assert list(parameters(ours.learn)) == list(parameters(THEIRS[ours].learn))


def after_one_update(ours, env, policy="MlpPolicy", **settings):
    """Both libraries' weights, from the same weights and on our rollout, and those before."""
    settings = {"n_steps": 250, "batch_size": 500, "seed": 1} | settings
    theirs = THEIRS[ours](policy, env_util.make_vec_env(env, 2), **settings)
    model, actions = ours(policy, make_vec_env(env, 2), **settings), []
    model.policy.load_state_dict(theirs.policy.state_dict())
    before = weights(theirs).copy()
    model.learn(
        1000, Each(lambda self: actions.append(self.locals["actions"]) or len(actions) < 251)
    )

    def replay(observation):  # SB3 then steps, bootstraps and estimates advantages by itself.
        taken = torch.tensor(actions.pop(0))
        return taken, *theirs.policy.evaluate_actions(observation, taken)[:2]

    theirs.policy.forward = replay
    theirs.learn(1000, lambda *_: theirs.num_timesteps <= 500)
    assert list(model.policy.state_dict()) == list(theirs.policy.state_dict())
    return weights(model), weights(theirs), before


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"learning_rate": lambda left: 1e-2 * left, "clip_range_vf": 0.5}),
        ("CartPole-v1", {"learning_rate": 1e-2, "ent_coef": 0.1, "clip_range": lambda x: x / 5}),
        ("Pendulum-v1", {"policy_kwargs": {"features_extractor_class": Squares}}),
    ],
)
def test_a_ppo_update_equals_sb3s(env, settings):
    ours, theirs, before = after_one_update(PPO, env, **settings)
    assert np.abs(theirs - before).max() > 2e-3
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_a_trpo_update_equals_sb3_contribs(env):
    # Its conjugate gradient starts from noise, so both are run until they converge.
    ours, theirs, before = after_one_update(TRPO, env, cg_max_steps=40)
    assert np.abs(theirs - before).max() > 2e-2
    np.testing.assert_allclose(ours, theirs, atol=5e-5)


@pytest.mark.parametrize(
    ("policy", "seen", "done", "options"),
    [
        ("MlpPolicy", Discrete(4), MultiDiscrete([2, 3]), {"net_arch": {"pi": [7], "vf": []}}),
        ("MlpPolicy", Box(-1, 1, (2, 3)), MultiBinary(3), {"activation_fn": torch.nn.GELU}),
        ("MlpPolicy", Box(0, 255, (2, 2, 1), np.uint8), Discrete(3), {"ortho_init": False}),
        ("MlpPolicy", Box(0, 255, (2, 2), np.uint8), Discrete(3), {"activation_fn": torch.nn.SiLU}),
        ("CnnPolicy", IMAGE, Box(-1, 2, (2,)), {"share_features_extractor": False}),
        ("MultiInputPolicy", Dict(a=IMAGE, b=Discrete(3)), Discrete(3), {"log_std_init": -1}),
        ("MultiInputPolicy", Dict(a=Box(0, 1, (2,)), b=Discrete(3)), Box(-1, 1, (2, 2)), {}),
        ("MlpPolicy", Box(-1, 1, (3,)), Discrete(3), {"features_extractor_class": Squares}),
    ],
)
def test_each_policy_is_sb3s_and_survives_its_file(policy, seen, done, options, tmp_path):
    settings = {"policy_kwargs": options, "n_epochs": 2, **SMALL}
    model = PPO(policy, Sampled(seen, done), **settings).learn(32)
    theirs = sb3.PPO(policy, Sampled(seen, done), **settings)
    theirs.policy.load_state_dict(model.policy.state_dict())
    model.save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model.zip")

    batch = make_vec_env(lambda: Sampled(seen, done), 5, seed=0).reset()
    for observation in (batch, seen.sample()):
        expected = theirs.predict(observation, deterministic=True)[0]
        for one in (model, loaded, model.policy):
            action, state = one.predict(observation, deterministic=True)
            assert (type(action), action.shape, state) == (np.ndarray, expected.shape, None)
            np.testing.assert_allclose(action, expected, atol=1e-5)
    tensors = theirs.policy.obs_to_tensor(batch)[0]
    actions = model.policy(model.policy.obs_to_tensor(batch)[0])[0].float()
    actions = actions.flatten(1) if actions.ndim > 2 else actions
    answers = [one.policy.evaluate_actions(tensors, actions) for one in (loaded, theirs)]
    torch.testing.assert_close(*answers)


@pytest.mark.parametrize("evaluate", [evaluate_policy, evaluation.evaluate_policy])
@pytest.mark.parametrize("source", ["own", "stacked", "subprocess"])
@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_evaluating_on_the_training_env_breaks_no_transition(evaluate, source, rollouts):
    def copying():  # SB3's vector environments lose a final observation whose array is reused.
        return gym.wrappers.TransformObservation(Counter(length=10), np.copy, None)

    env = Counter(length=10)
    if source == "stacked":
        env = vec_env.VecFrameStack(env_util.make_vec_env(copying, 2), 2)
    if source == "subprocess":
        env = vec_env.SubprocVecEnv([copying], start_method="fork")
    model = PPO("MlpPolicy", env, n_epochs=1, **SMALL)
    for _ in range(2):
        sometimes = Each(lambda self: self.n_calls % 13 or evaluate(model, env, 2))
        model.learn(64, sometimes, reset_num_timesteps=False)
        evaluate(model, env, 2)
    env.close()
    assert sum(map(len, rollouts)) == 128
    for rollout in rollouts:
        following = np.roll(rollout.observations, -1, axis=0)
        following[rollout.segment_ends - 1] = rollout.final_observations
        np.testing.assert_array_equal(following[:, -1], rollout.observations[:, -1] + 1)
        assert not rollout.terminated.any()
    assert 3 in rollouts[0].final_observations[:, -1]  # where the first evaluation cut it
    assert {episode["l"] for episode in model.ep_info_buffer} <= {10}


def test_callbacks_run_live_edit_rewards_and_stop(rollouts):
    env = Counter(length=1000)

    def step(self):
        assert self.n_calls == self.num_timesteps == env.total_steps == self.locals["new_obs"][0, 0]
        assert self.training_env.env_method("observe")[0] == self.n_calls
        self.locals["rewards"][0] = self.n_calls
        self.model.ent_coef = 0.5
        return self.n_calls < 70

    model = PPO("MlpPolicy", env, **SMALL).learn(1000, [Each(step)])
    assert model.num_timesteps == 70
    assert np.concatenate([rollout.rewards for rollout in rollouts]).tolist() == list(range(1, 65))
    assert model._trainer.learner.algorithm.ent_coef == 0.5


def test_callbacks_hear_what_they_hear_in_sb3():
    def story(cls):
        told = []

        def teller(name):
            return lambda self: told.append((name, self.num_timesteps, self.n_calls)) or True

        names = ("training_start", "rollout_start", "step", "rollout_end", "training_end")
        kind = type("Teller", (callbacks.BaseCallback,), {f"_on_{n}": teller(n) for n in names})
        model = cls("MlpPolicy", env_util.make_vec_env(Constant, 2), n_steps=2, batch_size=4)
        for reset in (True, False, True):
            model.learn(5, kind(), reset_num_timesteps=reset)
        return told, [episode["r"] for episode in model.ep_info_buffer]

    assert story(PPO) == story(sb3.PPO)


@pytest.mark.parametrize("cls", THEIRS)
def test_learning_in_a_loop_is_one_run(cls):
    whole, parts = (cls("MlpPolicy", "Pendulum-v1", **SMALL) for _ in range(2))
    start = weights(whole).copy()
    whole.learn(96)
    for _ in range(3):
        parts.learn(32, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(parts), weights(whole))
    assert (parts.num_timesteps, (start != weights(whole)).any()) == (96, True)


@pytest.mark.parametrize("kit", [own, callbacks])
@pytest.mark.parametrize("make", [make_vec_env, env_util.make_vec_env])
def test_either_librarys_helpers_work(kit, make, tmp_path):
    env, judge = (vec_env.VecNormalize(make("CartPole-v1", n, seed=0)) for n in (2, 1))
    enough = callbacks.StopTrainingOnRewardThreshold(150)
    scoring = kit.EvalCallback(
        judge, enough, eval_freq=512, best_model_save_path=tmp_path, log_path=tmp_path, verbose=0
    )
    saving = kit.CheckpointCallback(512, tmp_path, save_vecnormalize=True)
    model = PPO("MlpPolicy", env, n_steps=256, seed=0)
    model.learn(30_000, kit.CallbackList([scoring, saving]))
    assert model.num_timesteps < 30_000
    assert np.load(tmp_path / "evaluations.npz")["results"][-1].mean() == scoring.best_mean_reward
    assert (tmp_path / "rl_model_vecnormalize_1024_steps.pkl").exists()
    assert PPO.load(tmp_path / "rl_model_1024_steps").num_timesteps == 1024
    np.testing.assert_array_equal(weights(PPO.load(tmp_path / "best_model")), weights(model))


def test_our_evaluation_equals_sb3s():
    model = PPO("MlpPolicy", "CartPole-v1", seed=0)
    results = [
        evaluate(model, make("CartPole-v1", 3, seed=4), 7, return_episode_rewards=True)
        for evaluate in (evaluate_policy, evaluation.evaluate_policy)
        for make in (make_vec_env, env_util.make_vec_env)
    ]
    assert results == [results[-1]] * 4


def test_monitor_files_have_sb3s_form(tmp_path):
    model = PPO("MlpPolicy", make_vec_env(Constant, 2, monitor_dir=tmp_path), **SMALL).learn(64)
    about, columns, *rows = (tmp_path / "1.monitor.csv").read_text().splitlines()
    assert (about[:11], columns) == ('#{"t_start"', "r,l,t")
    assert [row.split(",")[:2] for row in rows] == [["5.0", "5"]] * (len(model.ep_info_buffer) // 2)


@pytest.mark.parametrize("cls", THEIRS)
def test_the_table_and_tensorboard_have_sb3s_rows(cls, tmp_path, capsys):
    def rows(kind, folder):
        model = kind("MlpPolicy", "Pendulum-v1", n_steps=256, verbose=1, tensorboard_log=folder)
        model.learn(512, lambda *_: model.logger.record("my/value", 3.5) or True)
        table = capsys.readouterr().out.splitlines()
        events = EventAccumulator(str(folder / f"{cls.__name__}_1")).Reload()
        assert [(e.step, e.value) for e in events.Scalars("my/value")] == [(256, 3.5), (512, 3.5)]
        return {row.split()[1] for row in table if row[0] == "|"}, set(events.Tags()["scalars"])

    assert rows(cls, tmp_path / "ours") == rows(THEIRS[cls], tmp_path / "theirs")


def test_sb3s_logger_can_be_set(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", **SMALL)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(64)
    assert "train/approx_kl" in (tmp_path / "progress.csv").read_text()


def test_a_file_keeps_the_optimiser_and_the_schedule(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", lambda left: left**2 / 100, gamma=0.9, **SMALL).learn(
        64
    )
    model.save(buffer := io.BytesIO())
    loaded = PPO.load(buffer, env=make_vec_env("CartPole-v1", 3), n_epochs=2)
    assert (loaded.gamma, loaded.n_epochs, loaded.num_timesteps) == (0.9, 2, 64)
    assert loaded.lr_schedule(0.333) == pytest.approx(0.333**2 / 100, rel=1e-3)
    np.testing.assert_equal(
        *(one._trainer.learner._engine.optimizer.state() for one in (model, loaded))
    )
    assert loaded.learn(96, reset_num_timesteps=False).num_timesteps == 160
    with pytest.raises(FileNotFoundError):
        PPO.load(tmp_path / "missing")
    with pytest.raises(sf.SettingError, match="model of PPO"):
        TRPO.load(buffer)
    with pytest.raises(sf.EnvError, match="observation space"):
        loaded.set_env(gym.make("Acrobot-v1"))


def test_files_cross_between_the_adapter_and_the_rest(tmp_path):
    run = train("Pendulum-v1", steps=600, out=tmp_path / "run")
    model = PPO.load(tmp_path / "run", env="Pendulum-v1", **SMALL)
    assert model.predict([1, 0, 2], deterministic=True)[0] == run.policy.predict([1, 0, 2])
    model.learn(32).save(tmp_path / "model")
    again = sf.load(tmp_path / "model.zip").predict([1, 0, 2])
    assert again == model.predict([1, 0, 2], deterministic=True)[0] != run.policy.predict([1, 0, 2])


def test_an_edit_of_the_policy_module_is_taken_over():
    model = PPO("MlpPolicy", "CartPole-v1", **SMALL)
    model.policy.action_net.bias.data[1] = 50
    model.learn(32, Each(lambda self: self.locals["actions"][0] == 1 or pytest.fail("not taken")))
    model.policy.value_net.requires_grad_(False)
    with pytest.raises(sf.SettingError, match="requires_grad"):
        model.learn(32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_sde": True}, "use_sde is not supported"),
        ({"rollout_buffer_class": dict}, "rollout_buffer_class"),
        ({"policy": "MlpLstmPolicy"}, "MlpLstmPolicy"),
        ({"policy": "CnnPolicy"}, "needs a uint8 image"),
        ({"policy": "MultiInputPolicy"}, "Dict observations"),
        ({"policy": Squares}, "policy class Squares"),
        ({"policy_kwargs": {"squash_output": True}}, "squash_output"),
        ({"policy_kwargs": {"optimizer_class": torch.optim.AdamW}}, "optimizer_class"),
        ({"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 1}}}, "optimizer_kwargs"),
        ({"policy_kwargs": {"netarch": [8]}}, "Did you mean 'net_arch'"),
        ({"policy_kwargs": {"net_arch": [8, {"pi": [8]}]}}, "net_arch"),
        ({"gamma": 2}, "from 0 to 1"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(settings, message):
    with pytest.raises(sf.SettingError, match=message):
        PPO(**{"policy": "MlpPolicy", "env": "CartPole-v1"} | settings)


def test_trpo_trains_a_cnn_and_a_copy_stays_as_it_was():
    model = TRPO("CnnPolicy", Sampled(IMAGE, Discrete(2)), cg_max_steps=2, **SMALL)
    snapshot, before = copy.deepcopy(model), weights(model).copy()
    assert (weights(model.learn(32)) != before).any()
    np.testing.assert_array_equal(weights(snapshot), before)


def test_an_override_that_would_be_ignored_is_refused():
    with pytest.raises(sf.SettingError, match="train would never be called"):
        type("Mine", (PPO,), {"train": print})


def test_the_examples_need_neither_sb3_nor_pytorch(tmp_path):
    def run(name, *arguments):
        path = ROOT / "examples" / name
        block = "import runpy, sys; sys.modules.update(torch=None, stable_baselines3=None)"
        command = [sys.executable, "-c", f"{block}; runpy.run_path({str(path)!r})", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    output = run("sb3_train.py", "10000")
    assert "ep_rew_mean" in output
    assert "Step 10000:" in output
    assert run("sb3_play.py").count("return") == 3
