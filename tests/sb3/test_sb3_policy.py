"""`model.policy`: assigning it, tracing it, its optimiser, and the modules that it is given."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from helpers.beside_sb3 import PENDULUM, SMALL, Events, saved, train_both, weights
from helpers.envs import Sampled
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import surefoot as sf
from surefoot.sb3 import PPO, MaskablePPO, RecurrentPPO

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")

OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


class Encoded(BaseFeaturesExtractor):
    def __init__(self, space, encoder, scales=None):
        super().__init__(space, 4)
        self.encoder, self.scales = encoder, scales or {0: (1.0,)}
        assert isinstance(self.scales[0], tuple)

    def forward(self, observation):
        return self.encoder(observation) * float(self.scales[0][0])


class Recurrent(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.cell = gain, nn.GRU(3, 4)
        self.register_buffer("shift", torch.rand(4), persistent=False)

    def forward(self, x):
        return self.gain * self.cell(x[None])[0][0] + self.shift


def make(library=PPO, policy="MlpPolicy", **policy_kwargs):
    return library(policy, PENDULUM(), policy_kwargs=policy_kwargs, **SMALL)


def actions(model):
    return model.predict(OBSERVATIONS, deterministic=True)[0]


@pytest.mark.parametrize("library", [PPO, sb3.PPO])
@pytest.mark.parametrize(
    "kwargs",
    [
        {"activation_fn": nn.ReLU},
        {"activation_fn": nn.GELU, "net_arch": [5]},
        {
            "features_extractor_class": Encoded,
            "features_extractor_kwargs": {"encoder": nn.Linear(3, 4)},
        },
    ],
)
def test_an_assigned_policy_brings_its_network_and_is_the_one_trained(library, kwargs):
    model, other = make().learn(12), make(library, **kwargs).learn(12)
    expected = actions(other)
    model.policy = other.policy
    np.testing.assert_allclose(actions(model), expected, atol=1e-5)
    model.learn(12)
    assert np.abs(actions(model) - expected).max() > 1e-2
    for alike in (other, PPO.load(saved(model))):
        np.testing.assert_allclose(actions(alike), actions(model), atol=1e-5)


def test_a_copy_of_the_policy_brings_back_its_weights_and_its_optimiser():
    model, kept = make().learn(12), {}

    def go_back(self):
        if self.n_calls == 1:
            kept["policy"] = copy.deepcopy(model.policy)
        if self.n_calls == 13:
            model.policy = kept["policy"]

    model.learn(24, Events(step=go_back))
    assert model.policy is kept["policy"]
    assert model.policy.optimizer.state[model.policy.log_std]["step"] == 2 + 2


def test_a_recurrent_policy_of_sb3_contrib_is_assigned():
    model = make(RecurrentPPO, "MlpLstmPolicy", lstm_hidden_size=8)
    other = make(sb3_contrib.RecurrentPPO, "MlpLstmPolicy", lstm_hidden_size=8, net_arch=[3])
    model.policy = other.policy
    np.testing.assert_allclose(actions(model), actions(other), atol=1e-6)
    with pytest.raises(sf.SettingError, match="lstm_hidden_size"):
        model.policy = make(RecurrentPPO, "MlpLstmPolicy", lstm_hidden_size=4).policy
    with pytest.raises(sf.SettingError, match="another algorithm"):
        make().policy = model.policy


def test_a_policy_that_cannot_be_taken_whole_is_refused():
    model, changed = make(), make(sb3.PPO).policy
    changed.mlp_extractor.policy_net[1] = nn.ReLU()
    with pytest.raises(sf.SettingError, match="other layers"):
        model.policy = changed
    with pytest.raises(sf.SettingError, match="policy class Linear"):
        model.policy = nn.Linear(3, 1)
    with pytest.raises(sf.EnvError, match="the assigned policy"):
        model.policy = PPO("MlpPolicy", "CartPole-v1").policy
    np.testing.assert_array_equal(actions(model), actions(make()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.policy.mlp_extractor.policy_net.__setitem__(1, nn.ReLU()), "was replaced"),
        (lambda m: setattr(m.policy, "evaluate_actions", print), "was replaced"),
        (lambda m: m.policy.action_net.weight.register_hook(torch.sign), "hooks"),
        (lambda m: setattr(m, "train", print), "model.train would never be called"),
        (lambda m: m.policy.optimizer.param_groups[0].update(weight_decay=1), "weight_decay=1"),
        (
            lambda m: setattr(m.policy, "optimizer", torch.optim.SGD(m.policy.parameters(), 1e-2)),
            "SGD",
        ),
    ],
)
def test_a_change_that_training_would_not_see_is_refused(change, message):
    change(model := make())
    with pytest.raises(sf.SettingError, match=message):
        model.learn(12)


class Choice(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation, masks):
        return self.policy(observation, True, masks)[0]


@pytest.mark.filterwarnings("ignore:.*jit.trace", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("space", "mask", "only"),
    [
        (Discrete(3), [0, 0, 1], 2),
        (MultiDiscrete([2, 3]), [0, 1, 1, 0, 0], [1, 0]),
        (MultiBinary(2), [0, 1, 1, 0], [1, 0]),
    ],
)
def test_a_traced_policy_takes_its_masks_as_an_input(space, mask, only):
    module = Choice(MaskablePPO("MlpPolicy", Sampled(Box(-9, 9, (3,)), space)).policy)
    observations, masks = torch.tensor(OBSERVATIONS), torch.tensor([mask] * 20).bool()
    example = observations[:2], ~masks[:2]
    assert torch.jit.trace(module, example)(observations, masks).tolist() == [only] * 20
    exported = torch.export.export(module, example).module()
    assert exported(observations[:2], masks[:2]).tolist() == [only] * 2


def test_the_optimiser_shows_what_sb3s_shows():
    rates = []

    def look(self):
        rates.append(self.model.policy.optimizer.param_groups[0]["lr"])

    settings = {"learning_rate": lambda left: 1e-3 * (1 + left)}
    model, theirs = train_both(PENDULUM, 48, settings=settings, end=look)
    assert rates == [2e-3, 1.5e-3] * 2
    states = [one.get_parameters()["policy.optimizer"] for one in (model, theirs)]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    torch.testing.assert_close(states[0]["state"], states[1]["state"], atol=1e-5, rtol=1e-3)
    assert PPO.load(saved(model)).policy.optimizer.param_groups[0]["lr"] == 1e-3


def write_rate(self):
    self.model.policy.optimizer.param_groups[0]["lr"] = 0.05


def test_a_written_rate_is_replaced_by_the_schedule_as_in_sb3_and_is_named():
    with pytest.warns(UserWarning, match="lr_schedule"):
        model, theirs = train_both(PENDULUM, end=write_rate)
    np.testing.assert_allclose(weights(model), weights(theirs), atol=2e-5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_written_rate_holds_if_the_script_overrides_the_schedules_update():
    override = {"_update_learning_rate": lambda self, optimizers: None}
    classes = [type("Own", (library,), override) for library in (PPO, sb3.PPO)]
    model, theirs = train_both(PENDULUM, classes=classes, end=write_rate)
    assert model.logger.name_to_value["train/learning_rate"] == 0.05
    np.testing.assert_allclose(weights(model), weights(theirs), atol=1e-4)


def test_set_parameters_brings_adams_state():
    source = make().learn(12)
    for given in (source.get_parameters(), saved(source)):
        model = make()
        model.set_parameters(given)
        states = [
            one._trainer.learner.optimizer.state() for one in (source, PPO.load(saved(model)))
        ]
        np.testing.assert_equal(*states)


@pytest.mark.parametrize(
    "encoder",
    [
        lambda: nn.Sequential(nn.Linear(3, 4), shared := nn.PReLU(), nn.LayerNorm(4), shared),
        lambda: Recurrent(2.0),
    ],
)
def test_a_module_among_the_extractors_arguments_is_trained_and_loaded(encoder):
    given = {"encoder": encoder(), "scales": {0: (np.array(0.5),)}}
    model = make(features_extractor_class=Encoded, features_extractor_kwargs=given).learn(12)
    expected, inputs = actions(model), torch.tensor(OBSERVATIONS)
    trained = model.policy.features_extractor.encoder
    torch.testing.assert_close(given["encoder"](inputs), trained(inputs))
    loaded = PPO.load(saved(PPO.load(saved(model))), PENDULUM())
    np.testing.assert_array_equal(actions(loaded), expected)
    assert (actions(loaded.learn(12)) != expected).any()
    again = PPO.load(saved(model), policy_kwargs=model.policy_kwargs)
    np.testing.assert_array_equal([actions(again), actions(model)], [expected] * 2)


def test_a_module_that_no_file_can_hold_is_asked_for():
    class Local(nn.Linear):
        pass

    kwargs = {
        "features_extractor_class": Encoded,
        "features_extractor_kwargs": {"encoder": Local(3, 4)},
    }
    file = saved(model := make(**kwargs))
    with pytest.raises(sf.FileError, match=r"Local.*give load the same policy_kwargs"):
        PPO.load(file)
    np.testing.assert_array_equal(actions(PPO.load(file, policy_kwargs=kwargs)), actions(model))


def test_wide_action_bounds_are_neither_refused_nor_rescaled():
    model = PPO("MlpPolicy", Sampled(Box(-9, 9, (3,)), Box(-1e5, 1e5, (1,))), **SMALL).learn(12)
    assert np.abs(model.predict(OBSERVATIONS)[0]).max() < 10


@pytest.mark.skipif(torch.cuda.is_available(), reason="This machine has CUDA.")
def test_cuda_falls_back_to_the_cpu_as_in_sb3():
    model, theirs = (cls("MlpPolicy", PENDULUM(), device="cuda:0") for cls in (PPO, sb3.PPO))
    loaded = PPO.load(saved(model), device=torch.device("cuda"))
    assert model.device == loaded.device == str(theirs.device) == "cpu"


def test_the_seed_reaches_a_pytorch_that_the_model_imports():
    script = """
from surefoot.sb3 import PPO
policy = PPO("MlpPolicy", "CartPole-v1", seed=5).policy
import torch
assert torch.initial_seed() == 5
"""
    subprocess.run([sys.executable, "-c", script], check=True)
