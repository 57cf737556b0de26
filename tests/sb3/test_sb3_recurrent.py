"""The adapter's RecurrentPPO, beside sb3-contrib's and together with SB3's helpers."""

import copy
import inspect
import subprocess
import sys
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers.beside_sb3 import named, weights
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import surefoot as sf
from surefoot.cli import main
from surefoot.policy.policy import state_of
from surefoot.sb3 import PPO, RecurrentPPO
from surefoot.sb3.common.callbacks import BaseCallback
from surefoot.sb3.common.env_util import make_vec_env
from surefoot.sb3.common.recurrent.type_aliases import RNNStates
from surefoot.sb3.ppo_recurrent import MlpLstmPolicy

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 2, "learning_rate": 1e-2, "seed": 0}
SIZES = {"lstm_hidden_size": 6, "net_arch": {"pi": [5], "vf": [4, 3]}}
BOX, VECTOR = Box(-2, 2, (2,)), Box(-1, 1, (3,))
IMAGE = Box(0, 255, (36, 36, 1), np.uint8)


class Drawn(gym.Env):
    """Random observations, in episodes of 3 to 12 steps that end in either way."""

    def __init__(self, action_space=BOX, observation_space=VECTOR):
        self.action_space = copy.deepcopy(action_space)
        self.observation_space, self.steps = copy.deepcopy(observation_space), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time, self.length = 0, self.np_random.integers(3, 13)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        self.steps.append((self.shown, self.time == 0, np.copy(action)))
        self.time, self.shown = self.time + 1, self.observation_space.sample()
        over, odd = self.time == self.length, self.length % 2 == 1
        return self.shown, float(np.sum(action)), over and odd, over and not odd, {}


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = torch.nn.Linear(3, 4)

    def forward(self, observation):
        return self.layer(observation).tanh()


def make(cls, env, options=(), policy="MlpLstmPolicy", **settings):
    return cls(policy, env, policy_kwargs=SIZES | dict(options), **SMALL | settings)


def scramble(model):
    """Give it weights under which the actions depend much on the state."""
    torch.manual_seed(0)
    for name, parameter in model.policy.named_parameters():
        if name.startswith(("lstm_", "action_net")):
            parameter.data.uniform_(-1, 1)
    return model


def assert_acts_alike(model, theirs, env, single=False):
    """Along a sequence with episode starts, in which each carries its own state."""
    observations, starts, states, ends = env.reset(), None, [None, None], 0
    for _ in range(14):
        shown = observations[0] if single else observations
        action, states[0] = model.predict(shown, states[0], starts, deterministic=True)
        expected, states[1] = theirs.predict(shown, states[1], starts, deterministic=True)
        assert (type(states[0]), action.shape) == (tuple, expected.shape)
        np.testing.assert_allclose(action, expected, atol=1e-5)
        np.testing.assert_allclose(states[0], states[1], atol=1e-5, strict=True)
        observations, _, starts, _ = env.step(expected[None] if single else expected)
        ends += starts.sum()
    assert ends


def test_signatures_and_defaults():
    def parameters(function):
        return [(name, p.default) for name, p in inspect.signature(function).parameters.items()]

    theirs = sb3_contrib.RecurrentPPO
    assert parameters(RecurrentPPO) == parameters(theirs)
    for method in ("learn", "predict", "load", "save"):
        assert parameters(getattr(RecurrentPPO, method)) == parameters(getattr(theirs, method))


@pytest.mark.filterwarnings("error:.*would train differently")
@pytest.mark.parametrize("space", [BOX, Discrete(4), MultiDiscrete([3, 2])], ids=str)
def test_sb3_contribs_file_gives_its_actions_and_states(space):
    theirs = scramble(make(sb3_contrib.RecurrentPPO, Drawn(space), n_epochs=1).learn(8))
    theirs.save("model")
    (loaded := RecurrentPPO.load("model")).save("again")
    assert loaded.policy_kwargs == SIZES
    for model in (loaded, loaded.policy, RecurrentPPO.load("again", policy_kwargs=SIZES)):
        assert_acts_alike(model, theirs, make_vec_env(lambda: Drawn(space), 3, seed=0))
        assert_acts_alike(model, theirs, make_vec_env(lambda: Drawn(space), seed=0), single=True)

    learner = loaded._trainer.learner
    moments = learner.policy_state.architecture.split(learner._engine.optimizer.state().first)
    expected = theirs.policy.optimizer.state[theirs.policy.lstm_critic.weight_hh_l0]["exp_avg"]
    np.testing.assert_array_equal(moments["critic.cell.hidden.weight"], expected)
    loaded.set_env(make_vec_env(lambda: Drawn(space), 2))
    assert loaded.learn(32, reset_num_timesteps=False).num_timesteps == 40


def test_multibinary_actions():
    """sb3-contrib can act with them, but fails in its update."""
    theirs = scramble(make(sb3_contrib.RecurrentPPO, Drawn(MultiBinary(2))))
    theirs.save("model")
    model = RecurrentPPO.load("model", env := make_vec_env(lambda: Drawn(MultiBinary(2)), 2))
    assert_acts_alike(model, theirs, env)
    assert (weights(model.learn(16)) != weights(theirs)).any()


def test_surefoot_import_takes_a_dict_and_vecnormalize(capsys):
    seen = Dict(b=VECTOR, a=Discrete(3))
    env = env_util.make_vec_env(lambda: Drawn(BOX, seen), 2)
    env = vec_env.VecNormalize(env, norm_obs_keys=["b"])
    theirs = make(sb3_contrib.RecurrentPPO, env, policy="MultiInputLstmPolicy", n_epochs=1)
    scramble(theirs.learn(16)).save("model")
    env.save("statistics.pkl")
    assert main(["import", "model", "--vecnormalize", "statistics.pkl"]) == 0
    assert "recurrent" in capsys.readouterr().out
    policy, loaded = sf.load("model.safetensors"), RecurrentPPO.load("model.safetensors")
    assert state_of(policy).architecture.network.sequence_length == 8
    states = [None] * 3
    for observation, _, _ in env.get_attr("steps")[0]:
        normalised = env.normalize_obs(observation)
        expected, states[0] = theirs.predict(normalised, states[0], deterministic=True)
        action, states[1] = policy.step(observation, states[1])
        same, states[2] = loaded.predict(observation, states[2], deterministic=True)
        np.testing.assert_allclose([action, same], [expected] * 2, atol=1e-5)


def test_a_model_with_gsde_acts_deterministically():
    env = env_util.make_vec_env(Drawn, 4)
    theirs = scramble(make(sb3_contrib.RecurrentPPO, env, use_sde=True, n_epochs=1).learn(32))
    theirs.save("model")
    model = RecurrentPPO.load("model", Drawn())
    assert_acts_alike(model, theirs, make_vec_env(Drawn, 2, seed=0))
    with pytest.raises(sf.SettingError, match="gSDE"):
        model.predict(np.zeros(3))
    with pytest.raises(sf.SettingError, match="use_sde"):
        model.learn(8)
    zeros = (torch.zeros(1, 4, 6),) * 2
    first = theirs.policy.get_distribution(torch.tensor(theirs._last_obs), zeros, torch.ones(4))[0]
    variance = (2 * RecurrentPPO.load("model", use_sde=False).policy.log_std).exp()
    torch.testing.assert_close(variance, first.distribution.variance.mean(dim=0))


@pytest.mark.parametrize(
    ("space", "options"),
    [(BOX, {}), (Discrete(3), {}), (BOX, {"features_extractor_class": Extractor})],
)
def test_two_full_batch_updates_equal_sb3_contribs(space, options, monkeypatch):
    settings = {"n_steps": 20, "batch_size": None, "n_epochs": 3, "ent_coef": 0.1}
    theirs, model = (
        make(cls, env_util.make_vec_env(lambda: Drawn(space), 2), options, **settings)
        for cls in (sb3_contrib.RecurrentPPO, RecurrentPPO)
    )
    model.set_parameters({"policy": scramble(theirs).policy.state_dict()})
    before, steps, forward = weights(theirs).copy(), [], theirs.policy.forward
    model.learn(80, lambda names, _: steps.append(names["actions"]) or True)

    def replay(observation, states, starts):
        taken = torch.tensor(steps.pop(0))
        values, log_prob, _ = theirs.policy.evaluate_actions(observation, taken, states, starts)
        return taken, values, log_prob, forward(observation, states, starts)[3]

    theirs.policy.forward = replay
    monkeypatch.setattr(np.random, "randint", lambda _: 0)  # where it cuts the rollout once more
    theirs.learn(80)
    assert np.abs(weights(theirs) - before).max() > 1e-2
    np.testing.assert_allclose(weights(model), weights(theirs), atol=2e-5)


def quiet(env, options=()):
    """A model that neither explores nor learns, so that `predict` can repeat its rollouts."""
    model = scramble(make(RecurrentPPO, env, options, learning_rate=0.0, n_epochs=1))
    model.policy.log_std.data.fill_(-15)
    return model


def assert_remembered(model, vector, count):
    """Each action of training came from the state that the episode's earlier steps had left."""
    for steps in vector.get_attr("steps"):
        assert len(steps) == count
        state = None
        for observation, start, taken in steps:
            action, state = model.predict(observation, state, start, deterministic=True)
            np.testing.assert_allclose(taken, action, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"features_extractor_class": Extractor}])
def test_memory_lasts_across_rollouts_calls_and_a_stop(options):
    model = quiet(env := make_vec_env(Drawn, 3), options).learn(48)
    model.learn(48, lambda names, _: names["n_steps"] < 2, reset_num_timesteps=False)
    model.policy.value_net.bias.data += 1  # An edit must not lose the states.
    model.learn(24, reset_num_timesteps=False).learn(24)
    assert_remembered(model, env, 16 + 3 + 8 + 8)


@pytest.mark.parametrize("n_envs", [1, 2, 4])
def test_memory_after_set_env_and_load(n_envs):
    first = make_vec_env(Drawn, 2)
    second, third = (make_vec_env(Drawn, n_envs, seed=seed) for seed in (1, 2))
    model = quiet(first)

    def switch(names, _):
        if (names["iteration"], names["n_steps"]) == (1, 3):
            model.set_env(second)
        return True

    model.learn(32 + 16 * n_envs, switch).save("model")
    RecurrentPPO.load("model", third).learn(16 * n_envs, reset_num_timesteps=False)
    for env in (first, second, third):
        assert_remembered(model, env, 16)


def test_no_episode_goes_on_from_a_state_that_an_error_left_behind():
    class Interrupt(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            raise KeyboardInterrupt

    model = quiet(env := make_vec_env(Drawn, 3)).learn(24)
    with suppress(KeyboardInterrupt):
        model.learn(24, Interrupt(), reset_num_timesteps=False)
    assert_remembered(model.learn(24, reset_num_timesteps=False), env, 24)


def test_the_sequence_length_follows_the_minibatch():
    def length(model):
        return model._trainer.learner._engine.architecture.network.sequence_length

    model = make(RecurrentPPO, Drawn(), n_steps=16, batch_size=4)
    assert length(model) == 4
    model.batch_size = 64
    model.learn(16).save("model")
    assert (length(model), length(RecurrentPPO.load("model", batch_size=5))) == (16, 5)


@pytest.mark.filterwarnings("ignore:Evaluation environment")
@pytest.mark.parametrize(("library", "n_envs"), [("surefoot.sb3", 2), ("stable_baselines3", 1)])
def test_either_librarys_evaluation_carries_the_state(library, n_envs):
    """SB3 stops marking the episode starts of an environment that has had its share."""
    model, judge = quiet(env_util.make_vec_env(Drawn)), env_util.make_vec_env(Drawn, n_envs)
    scoring = named(library, "common.callbacks.EvalCallback")(
        judge, eval_freq=8, n_eval_episodes=4, verbose=0
    )
    model.learn(8, scoring)
    count = len(judge.get_attr("steps")[0])
    named(library, "common.evaluation.evaluate_policy")(model, judge, 4)
    assert 6 <= count <= len(judge.get_attr("steps")[0]) - 6
    assert_remembered(model, judge, len(judge.get_attr("steps")[0]))


@pytest.mark.parametrize("ortho_init", [True, False])
def test_the_first_weights_are_distributed_as_sb3_contribs(ortho_init):
    options = {"ortho_init": ortho_init, "log_std_init": -0.5}
    ours, theirs = (
        cls(policy, Drawn(), policy_kwargs=options, seed=0).policy.state_dict()
        for cls, policy in [
            (RecurrentPPO, MlpLstmPolicy),
            (sb3_contrib.RecurrentPPO, "MlpLstmPolicy"),
        ]
    )
    assert [(k, v.shape) for k, v in ours.items()] == [(k, v.shape) for k, v in theirs.items()]
    for name in (name for name in ours if ours[name].numel() >= 64 or ortho_init):
        sizes = [one[name].square().mean().sqrt() for one in (ours, theirs)]
        torch.testing.assert_close(*sizes, rtol=0.25, atol=0)


@pytest.mark.parametrize(
    ("policy", "seen", "options"),
    [
        ("MlpLstmPolicy", VECTOR, {"activation_fn": torch.nn.ReLU}),
        ("CnnLstmPolicy", IMAGE, {"features_extractor_kwargs": {"features_dim": 4}}),
        (
            "MlpLstmPolicy",
            VECTOR,
            {"features_extractor_class": Extractor, "share_features_extractor": False},
        ),
    ],
)
def test_the_module_and_a_saved_copy_equal_sb3_contribs(policy, seen, options):
    kind = named("sb3_contrib", f"ppo_recurrent.{policy}")
    theirs = make(sb3_contrib.RecurrentPPO, Drawn(BOX, seen), options, kind)
    scramble(make(RecurrentPPO, Drawn(BOX, seen), options, kind).learn(8)).save("model")
    model = RecurrentPPO.load("model")
    theirs.policy.load_state_dict(model.get_parameters()["policy"])
    assert_acts_alike(model, theirs, make_vec_env(lambda: Drawn(BOX, seen), 2, seed=0))

    obs, _ = model.policy.obs_to_tensor(np.stack([seen.sample() for _ in range(6)]))
    states = RNNStates(*(tuple(torch.randn(2, 1, 2, 6)) for _ in range(2)))
    starts, actions = torch.tensor([0.0, 0, 1, 0, 0, 0]), torch.randn(6, 2)
    for call in (
        lambda module: module(obs, states, starts, deterministic=True),
        lambda module: module.evaluate_actions(obs, actions, states, starts),
        lambda module: module.predict_values(obs, states.vf, starts),
    ):
        torch.testing.assert_close(call(model.policy), call(theirs.policy))
    with pytest.raises(sf.SettingError, match=r"differs.*lstm_hidden_size"):
        RecurrentPPO.load("model", policy_kwargs=SIZES | options | {"lstm_hidden_size": 7})


@pytest.mark.parametrize(
    "options",
    [
        {"n_lstm_layers": 2},
        {"shared_lstm": True, "enable_critic_lstm": False},
        {"enable_critic_lstm": False},
        {"lstm_kwargs": {"bias": False}},
    ],
)
def test_other_lstms_are_refused_by_name(options):
    name = next(iter(options))
    with pytest.raises(sf.SettingError, match=f"{name}.*not supported"):
        make(RecurrentPPO, Drawn(), options)
    make(sb3_contrib.RecurrentPPO, Drawn(), options).save("model")
    with pytest.raises(sf.FileError, match=f"cannot be imported: it has {name}"):
        RecurrentPPO.load("model")


def test_bad_arguments_are_named():
    defaults = {"n_lstm_layers": 1, "shared_lstm": False, "enable_critic_lstm": True}
    model = make(RecurrentPPO, Drawn(), defaults | {"lstm_kwargs": {}})
    batch = np.zeros((2, 3))
    state = model.predict(batch)[1]
    for call, message in [
        (lambda: make(RecurrentPPO, Drawn(), policy="MlpPolicy"), "MlpLstmPolicy"),
        (lambda: make(RecurrentPPO, Drawn(), policy=type("Mine", (MlpLstmPolicy,), {})), "Mine"),
        (lambda: make(RecurrentPPO, Drawn(BOX, Dict(a=VECTOR))), "Use MultiInputLstmPolicy"),
        (lambda: make(RecurrentPPO, Drawn(), {"lstm_hidden_size": 0}), "lstm_hidden_size"),
        (lambda: make(PPO, Drawn(), policy="MlpPolicy"), "lstm_hidden_size.*RecurrentPPO"),
        (MlpLstmPolicy, "cannot be built"),
        (lambda: model.predict(batch[0], state), r"\(h, c\) of shape \(1, 1, 6\)"),
        (lambda: model.policy.predict(batch, "state"), r"\(h, c\) of shape \(1, 2, 6\)"),
        (lambda: model.predict(batch, (state[0], state[1] * np.nan)), "not finite"),
        (lambda: model.predict(batch, state, [True] * 3), "episode_start.*2 observations"),
    ]:
        with pytest.raises(sf.SettingError, match=message):
            call()


def test_no_class_loads_a_file_with_another_kind_of_memory():
    for cls in (RecurrentPPO, sb3_contrib.RecurrentPPO):
        make(cls, Drawn()).save("lstm")
        with pytest.raises(sf.SettingError, match="model of RecurrentPPO"):
            PPO.load("lstm")
    assert main(["import", "lstm"]) == 0
    with pytest.raises(sf.SettingError, match="Load it with RecurrentPPO"):
        PPO.load("lstm.safetensors")
    PPO("MlpPolicy", Drawn()).save("plain")
    sf.load("plain.zip").save("plain.safetensors")
    for path in ("plain", "plain.safetensors"):
        with pytest.raises(sf.SettingError, match=r"of PPO|without memory"):
            RecurrentPPO.load(path)


def test_neither_sb3_nor_pytorch_is_needed():
    make(sb3_contrib.RecurrentPPO, "CartPole-v1").save("theirs")
    script = """
import sys
sys.modules.update(torch=None, stable_baselines3=None, sb3_contrib=None)
from surefoot.sb3 import RecurrentPPO
from surefoot.sb3.common.evaluation import evaluate_policy
RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_steps=8, n_epochs=1).learn(8).save("ours")
for name in ("ours", "theirs"):
    model = RecurrentPPO.load(name, "CartPole-v1").learn(8)
    print(evaluate_policy(model, model.get_env(), 1)[0])
"""
    scores = subprocess.check_output([sys.executable, "-c", script]).split()
    assert [float(score) > 7 for score in scores] == [True, True]
