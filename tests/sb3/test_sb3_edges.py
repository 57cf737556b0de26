"""The adapter, where a script or an environment does something unusual."""

import copy
import itertools
import math
import os
import sys
import threading
import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers.beside_sb3 import saved
from helpers.envs import Constant, Counter, Sampled
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.logger import TensorBoardOutputFormat, configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import surefoot as sf
from surefoot.sb3 import PPO
from surefoot.sb3.common import callbacks as own
from surefoot.sb3.common.env_util import make_vec_env
from surefoot.sb3.common.evaluation import evaluate_policy
from surefoot.sb3.common.monitor import Monitor

TINY = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0}
CALLS = []


def tiny(env=None, policy="MlpPolicy", **settings):
    return PPO(policy, Constant() if env is None else env, **TINY | settings)


def at_step(model, step, action):
    """A callback that calls `action` once."""

    def callback(*_):
        if model.num_timesteps == step:
            action()
        return True

    return callback


class Edited(Constant):
    """`edit` gets the step count and what `step` would return, as a list to change."""

    def __init__(self, edit, space=None, **options):
        super().__init__(**options)
        self.edit, self.observation_space = edit, space or Box(-1, 1, (3,))

    def observe(self):
        return self.observation_space.sample()

    def step(self, action):
        result = list(super().step(action))
        self.edit(self.total_steps, result)
        return tuple(result)


def replacing(index, value, step=None):
    def edit(count, result):
        if step in (None, count):
            result[index] = value

    return edit


@pytest.mark.parametrize("route", ["set_env", "no reset", "assignment"])
def test_a_callbacks_new_environment_is_used_from_the_next_rollout(route):
    easy, hard = Constant(), Constant()
    model = tiny(easy)
    change = {
        "set_env": lambda: model.set_env(hard),
        "no reset": lambda: model.set_env(hard, force_reset=False),
        "assignment": lambda: setattr(model, "env", hard),
    }
    model.learn(32, at_step(model, 3, change[route]))
    assert (easy.total_steps, hard.total_steps) == (8, 24)


def test_an_assigned_environment_is_used_and_checked():
    model, other = tiny(), make_vec_env(Constant, 2)
    model.env = other
    assert (model.learn(16).n_envs, other.get_attr("total_steps")) == (2, [8, 8])
    model.env = gym.make("CartPole-v1")
    with pytest.raises(sf.EnvError, match="observation space"):
        model.learn(8)
    model.env = None
    with pytest.raises(sf.SettingError, match="no environment"):
        model.learn(8)


def test_a_callback_may_change_the_size_of_the_rollouts():
    model, other = tiny(), make_vec_env(Constant, 3)

    def change():
        model.set_env(other)
        model.n_steps = 4

    model.learn(30, at_step(model, 1, change))
    assert (model.num_timesteps, model._n_updates) == (8 + 12 + 12, 3)


def test_a_seed_set_in_a_callback_reaches_the_environment():
    model = tiny(env := Constant())
    model.learn(16, at_step(model, 1, lambda: model.set_random_seed(77)))
    assert env.np_random_seed == 77


def test_the_users_environment_is_left_as_it_was():
    env, twin = Counter(length=100), Counter()
    twin.reset()
    model = tiny(env)
    model.learn(8, at_step(model, 3, lambda: copy.copy(env).step(0)))
    with pytest.raises(ZeroDivisionError):
        tiny(Counter()).learn(8, lambda *_: 1 / 0)
    copy.copy(env).step(0)
    assert env.t == env.total_steps == 8
    assert vars(env).keys() - vars(twin).keys() <= {"_np_random", "_np_random_seed"}
    assert (Counter.step, Counter.reset) == (Constant.step, Constant.reset)


@pytest.mark.parametrize(
    ("between", "expected"),
    [(lambda env: setattr(env, "reward", 2.0), 16), (lambda env: env.step(0), 8)],
)
def test_only_a_moved_environment_is_reset_between_calls_of_learn(between, expected):
    model = tiny(env := Counter(length=100)).learn(8)
    between(env)
    model.learn(8, reset_num_timesteps=False)
    assert env.t == expected


def counted_in_a_global(remaining):
    CALLS.append(remaining)
    return remaining / 100


@pytest.mark.parametrize("name", ["learning_rate", "clip_range", "clip_range_vf"])
@pytest.mark.parametrize("kind", ["closure", "global", "object"])
def test_only_an_update_calls_a_schedule(name, kind):
    class Schedule:
        def __call__(self, remaining):
            self.calls.append(remaining)
            return remaining / 100

    calls = CALLS if kind == "global" else []
    calls.clear()
    instance = Schedule()
    instance.calls = calls
    schedule = {
        "closure": lambda remaining: calls.append(remaining) or remaining / 100,
        "global": counted_in_a_global,
        "object": instance,
    }
    model = tiny(**{name: schedule[kind]}).learn(16)
    loaded = PPO.load(saved(model))
    assert calls == ([1.0, 0.5, 0.0] if name == "learning_rate" else [0.5, 0.0])  # as in SB3
    assert getattr(loaded, name)(0.25) == pytest.approx(0.0025)


def test_a_schedule_may_refer_to_its_model():
    holder = SimpleNamespace(rate=0.01)
    holder.model = tiny(learning_rate=lambda remaining: holder.rate * remaining)
    assert PPO.load(saved(holder.model)).lr_schedule(0.5) == pytest.approx(0.005)


def test_a_schedule_with_no_table_must_be_given_again_to_train_on():
    count, lock = itertools.count(1), threading.Lock()
    for schedule in (lambda _: 0.03 / next(count), lambda _: lock and 0.01):
        model = tiny(learning_rate=schedule).learn(16)
        with pytest.warns(UserWarning, match="learning_rate schedule cannot be saved"):
            file = saved(model)
        assert PPO.load(file).learning_rate == pytest.approx(0.01)
        with pytest.raises(sf.SettingError, match=r"load\(path, env, learning_rate=...\)"):
            PPO.load(file, Constant()).learn(8)
        assert PPO.load(file, Constant(), learning_rate=0.1).learn(8).num_timesteps == 8
    assert next(count) == 4


def test_saving_a_random_schedule_draws_no_numbers():
    model = tiny(learning_rate=lambda _: np.random.rand() / 100)  # noqa: NPY002
    before = np.random.get_state()  # noqa: NPY002
    with pytest.warns(UserWarning, match="more than the progress"):
        saved(model)
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.parametrize("library", [PPO, sb3.PPO])
def test_load_refuses_other_policy_kwargs(library):
    kwargs = {"net_arch": [4], "activation_fn": torch.nn.ReLU, "log_std_init": -1}
    file = saved(library("MlpPolicy", Constant(), policy_kwargs=kwargs, **TINY))
    others = {
        "net_arch": [5],
        "activation_fn": torch.nn.ELU,
        "log_std_init": 0,
        "ortho_init": False,
    }
    for source in (file, saved(PPO.load(file))):
        assert PPO.load(source, policy_kwargs=kwargs).policy_kwargs == kwargs
        assert PPO.load(source).policy_kwargs == kwargs | {"net_arch": {"pi": [4], "vf": [4]}}
        for key, value in others.items():
            with pytest.raises(sf.SettingError, match=f"differs .* in {key}"):
                PPO.load(source, policy_kwargs=kwargs | {key: value})
    with pytest.raises(sf.SettingError, match="activation_fn"):
        PPO.load(file, custom_objects={"policy_kwargs": {"net_arch": [4]}})


def test_load_refuses_other_policy_kwargs_for_an_extractor():
    class Scaled(BaseFeaturesExtractor):
        def __init__(self, space, factor):
            super().__init__(space, 1)
            self.factor = factor

        def forward(self, observation):
            return observation * self.factor

    kwargs = {"features_extractor_class": Scaled, "features_extractor_kwargs": {"factor": 2}}
    other = kwargs | {"features_extractor_kwargs": {"factor": 3}}
    file = saved(tiny(policy_kwargs=kwargs))
    assert PPO.load(file, policy_kwargs=kwargs).policy.features_extractor.factor == 2
    with pytest.raises(sf.SettingError, match="features_extractor_kwargs"):
        PPO.load(file, policy_kwargs=other)
    replaced = PPO.load(file, custom_objects={"policy_kwargs": other})
    assert replaced.policy.features_extractor.factor == 3


@pytest.mark.parametrize("budget", [math.inf, sys.maxsize])
def test_a_callback_ends_an_endless_learn(budget):
    model = tiny()
    model.learn(budget, lambda *_: model.num_timesteps < 20, progress_bar=True)
    assert (model.num_timesteps, model._current_progress_remaining) == (20, 1.0)


def test_tensorboards_writer_is_had_from_sb3s_logger(tmp_path):
    model = tiny(tensorboard_log=tmp_path).learn(8)
    with pytest.raises(sf.SettingError, match="set_logger"):
        _ = model.logger.output_formats

    def write():
        formats = model.logger.output_formats
        own = next(one for one in formats if isinstance(one, TensorBoardOutputFormat))
        own.writer.add_scalar("own", 2.5, model.num_timesteps)

    model.set_logger(configure(folder := str(tmp_path / "theirs"), ["stdout", "tensorboard"]))
    model.learn(16, at_step(model, 3, write)).logger.close()
    events = EventAccumulator(folder).Reload()
    assert [(event.step, event.value) for event in events.Scalars("own")] == [(3, 2.5)]
    assert [event.step for event in events.Scalars("rollout/ep_len_mean")] == [8, 16]


def test_wandbs_sync_tensorboard_gets_the_events(tmp_path, monkeypatch):
    rows = []
    wandb = SimpleNamespace(patched={"tensorboard": [["a", "b"]]}, run=object(), log=rows.append)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    tiny(tensorboard_log=tmp_path).learn(16)
    events = EventAccumulator(str(tmp_path / "PPO_1")).Reload().Scalars("rollout/ep_len_mean")
    sent = [(row["global_step"], row["rollout/ep_len_mean"]) for row in rows]
    assert sent == [(event.step, event.value) for event in events] != []


def wandbs_hook(*_):
    pass


wandbs_hook.__module__ = "wandb.integration.torch.wandb_torch"


@pytest.mark.parametrize(
    "watch",  # as wandb.watch does, for the parameters and for the gradients
    [
        lambda policy: policy.register_forward_hook(wandbs_hook),
        lambda policy: policy.action_net.weight.register_hook(wandbs_hook),
    ],
)
def test_wandbs_hooks_are_warned_of_once(watch):
    model = tiny()
    watch(model.policy)
    with pytest.warns(UserWarning, match="hooks on model.policy") as caught:
        model.learn(16)
    assert len(caught) == 1


def test_an_extractors_own_hooks_are_called_in_training():
    calls = []

    class Hooked(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 1)
            self.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))

        def forward(self, observation):
            return observation

    model = tiny(policy_kwargs={"features_extractor_class": Hooked})
    model.policy.eval()
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.learn(8)
    assert any(calls)


@pytest.mark.parametrize("value", [3, "first", {"number": 3}])
def test_an_environments_own_episode_key_is_ignored(value):
    model = tiny(Edited(replacing(4, {"episode": value}))).learn(16)
    assert [episode["l"] for episode in model.ep_info_buffer] == [5, 5, 5]


def test_missing_keys_are_named():
    model = tiny(Monitor(Constant(), info_keywords=["score"]))
    model.set_parameters({}, exact_match=False)
    with pytest.raises(sf.SettingError, match="needs the key 'policy'"):
        model.set_parameters({})
    with pytest.raises(sf.EnvError, match="no 'score'"):
        model.learn(8)


@pytest.mark.parametrize("kit", [own, callbacks])
def test_evaluation_with_images_and_vecnormalize(kit):
    def make():
        space = Dict(image=Box(0, 255, (38, 38, 3), np.uint8), speed=Box(0, 1, (1,)))
        env = make_vec_env(lambda: gym.wrappers.TimeLimit(Sampled(space, Discrete(2)), 3))
        return vec_env.VecNormalize(env, norm_obs_keys=["speed"])

    env, judge = make(), make()
    scoring = kit.EvalCallback(vec_env.VecTransposeImage(judge), eval_freq=8, n_eval_episodes=1)
    judge.training = False
    model = tiny(env, "MultiInputPolicy").learn(8, scoring)
    assert judge.obs_rms["speed"].mean == env.obs_rms["speed"].mean != 0
    assert model.get_env().observation_space == model.observation_space


def test_evaluation_copies_each_vecnormalize_and_keeps_successes(tmp_path):
    def make():
        env = make_vec_env(lambda: Edited(replacing(4, {"is_success": True})))
        return vec_env.VecNormalize(vec_env.VecNormalize(env, training=False), training=False)

    env, judge = make(), make()
    env.venv.obs_rms.mean += 7
    tiny(env).learn(8, own.EvalCallback(judge, eval_freq=8, n_eval_episodes=2, log_path=tmp_path))
    assert judge.venv.obs_rms.mean.tolist() == [7, 7, 7]
    assert np.load(tmp_path / "evaluations.npz")["successes"].tolist() == [[True, True]]


def test_files_stay_in_one_folder_if_the_environment_leaves_it(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    judge = Edited(lambda *_: None)
    scoring = own.EvalCallback(judge, eval_freq=8, log_path="e", best_model_save_path="e")
    saving = own.CheckpointCallback(8, "c")
    env = make_vec_env(lambda: Edited(lambda *_: os.chdir(elsewhere)), monitor_dir="m")
    tiny(env, tensorboard_log="t").learn(8, [scoring, saving]).learn(8)
    assert not list(elsewhere.iterdir())
    found = {path.name for path in tmp_path.glob("*/*")}
    assert found >= {"evaluations.npz", "best_model.zip", "rl_model_8_steps.zip", "PPO_1", "PPO_2"}
    assert len((tmp_path / "m/0.monitor.csv").read_text().splitlines()) == 4


@pytest.mark.parametrize("step", [3, 5])  # The second is at the time limit.
@pytest.mark.parametrize(
    ("space", "wrong"),
    [
        (Box(-1, 1, (3,)), 0.5),
        (Box(-1, 1, (3,)), np.zeros(1)),
        (Box(-1, 1, (2, 3)), np.zeros((3, 2))),
        (Dict(a=Box(-1, 1, (3,))), {"a": 0.5}),
        (Dict(a=Box(-1, 1, (3,))), {"b": np.zeros(3)}),
    ],
)
def test_an_observation_of_the_wrong_shape_is_named(space, wrong, step):
    policy = "MultiInputPolicy" if isinstance(space, Dict) else "MlpPolicy"
    with pytest.raises(sf.EnvError, match="but its observation_space has"):
        tiny(Edited(replacing(0, wrong, step), space), policy).learn(8)


@pytest.mark.parametrize(("index", "message"), [(0, r"shape \(3,\)"), (1, "reward of shape")])
def test_a_vector_environments_wrong_shape_is_named(index, message):
    class Shrunk(vec_env.VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            result = list(self.venv.step_wait())
            result[index] = result[index][0]
            return tuple(result)

    with pytest.raises(sf.EnvError, match=message):
        tiny(Shrunk(make_vec_env(lambda: Edited(lambda *_: None), 2))).learn(8)


@pytest.mark.parametrize("final", [None, np.full(3, np.nan)])
def test_a_terminal_observation_is_not_used(final):
    model = tiny(Edited(replacing(0, final, 5), terminates=True)).learn(8)
    assert [episode["l"] for episode in model.ep_info_buffer] == [5]


def test_a_reward_may_be_an_array_of_one_number():
    model = tiny(Constant(reward=np.array([2.0]))).learn(8)
    assert model.ep_info_buffer[0]["r"] == 10
    assert evaluate_policy(model, Constant(reward=np.array([3.0])), 1) == (15, 0)
    with pytest.raises(sf.EnvError, match=r"reward of shape \(2,\)"):
        tiny(Constant(reward=np.ones(2))).learn(8)
