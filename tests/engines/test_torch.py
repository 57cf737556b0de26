"""The torch engine: the same updates, a user's own modules, and the CNN."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from ale_py import AtariVectorEnv
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from helpers import oracle
from helpers.envs import Bandit, Catch, Constant, Sampled
from helpers.runs import Recorder, completed, train, weights
from hypothesis import given, settings
from torch import nn

import surefoot as sf
from surefoot.algorithms.base import AlgorithmState
from surefoot.cli import main
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.torch import engine as torch_engine

each_device = pytest.mark.parametrize("device", oracle.DEVICES)
both_algorithms = pytest.mark.parametrize("algorithm", [sf.PPO, sf.TRPO])

EPOCHS = {"n_epochs": 3, "batch_size": 50, "recompute_advantage": False, "ent_coef": 0.01}
ALGORITHMS = {
    "clipped": sf.PPO(clip_range=0.01, clip_range_vf=0.01, **EPOCHS),
    "unclipped": sf.PPO(objective="unclipped", max_grad_norm=None, **EPOCHS),
    "fixed_kl": sf.PPO(objective="fixed_kl", kl_coef=30, **EPOCHS),
    "adaptive_kl": sf.PPO(objective="adaptive_kl", normalize_advantage=False, **EPOCHS),
    "pg": sf.PolicyGradient(ent_coef=0.01),
    "trpo": sf.TRPO(cg_max_steps=4, n_critic_updates=2, sub_sampling_factor=2),
}


@each_device
@pytest.mark.parametrize("name", ALGORITHMS)
@settings(max_examples=15)
@given(data=oracle.st.data())
def test_both_engines_give_the_same_update(name, device, data):
    architecture, old, _, batch = data.draw(oracle.problems(max_width=20, trunk=name != "trpo"))
    engines = (
        CompiledEngine(architecture, old),
        torch_engine.TorchEngine(architecture, old, device=device),
    )
    algorithm = completed(ALGORITHMS[name])
    with pytest.MonkeyPatch.context() as patch:  # so that some batches come in several blocks
        patch.setattr(torch_engine, "BLOCK_NUMBERS", 500)
        reports = [
            algorithm._update(
                one, batch.experience(), AlgorithmState(np.random.default_rng(0)), 0.0
            )
            for one in engines
        ]
    oracle.assert_close(engines[1].parameters() - old, engines[0].parameters() - old, 5e-3)
    np.testing.assert_allclose(*reports, rtol=2e-3, atol=2e-5)


@each_device
@both_algorithms
def test_an_mlp_trains_alike_and_its_file_loads_in_either_engine(
    algorithm, device, tmp_path, capsys
):
    options = {"steps": 1200, "preset": "paper", "verbose": True}
    ours = train("Pendulum-v1", algorithm(), **options).policy
    assert "MLP on the compiled engine" in capsys.readouterr().out
    train("Pendulum-v1", algorithm(), engine="torch", device=device, out=tmp_path, **options)
    assert f"MLP on the torch engine ({device})" in capsys.readouterr().out
    observations = np.random.default_rng(0).normal(size=(9, 3))
    compiled, on_torch = sf.load(tmp_path), sf.load(tmp_path, engine="torch", device=device)
    assert isinstance(on_torch._actor.engine, torch_engine.TorchEngine)
    for method in (sf.Policy.predict, sf.Policy.value):
        oracle.assert_close(method(on_torch, observations), method(compiled, observations), 1e-5)
        oracle.assert_close(method(compiled, observations), method(ours, observations), 0.02)


def layers(*middle, inputs=3, outputs=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


@each_device
@pytest.mark.parametrize(
    "layer", [nn.Dropout(0.5), nn.BatchNorm1d(8)], ids=["dropout", "batch norm"]
)
@pytest.mark.parametrize("place", ["trunk", "actor"])
def test_with_a_rate_of_zero_the_ratio_is_one(layer, place, device):
    network = sf.Modules(**{place: layers(layer, outputs=1)})
    seen, ppo = Recorder(), sf.PPO(learning_rate=0, clip_range=1e-4, n_steps=16, n_epochs=2)
    train("Pendulum-v1", ppo, network=network, device=device, steps=600, hooks=seen)
    assert np.abs(seen.metric("kl")).max() < 1e-9
    assert not seen.metric("clip_fraction").any()


@each_device
def test_dropout_acts_in_the_gradient_step_and_only_there(device):
    def moved(p):
        """Which inputs of the actor's last layer got a gradient from one sample."""
        torch.manual_seed(0)
        actor = nn.Sequential(nn.Linear(3, 200), nn.Dropout(p), nn.Tanh(), nn.Linear(200, 1))
        ppo, options = (
            sf.PPO(n_epochs=1, weight_decay=0),
            {"steps": 1, "norm_obs": False, "device": device},
        )
        network = sf.Modules(actor=actor)
        # A GPU steps all environments at once, so more of them would give more samples.
        policy = train("Pendulum-v1", ppo, network=network, n_envs=1, **options).policy
        assert policy.predict([1, 0, 0]) == policy.predict([1, 0, 0])
        return (policy.torch_module().actor[-1].weight != actor[-1].weight).sum()

    assert moved(0.0) == 200
    assert 70 < moved(0.5) < 130  # 100 ± 7 by chance


def test_with_dropout_the_ratio_is_against_the_parameters_before_the_update():
    seen, ppo = Recorder(), sf.PPO(learning_rate=0.03, batch_size=None, n_epochs=5)
    train("Pendulum-v1", ppo, network=layers(nn.Dropout(0.1)), steps=200, hooks=seen)
    assert seen.metric("clip_fraction") > 0.02


@both_algorithms
def test_batch_norm_tracks_the_rollouts_and_is_saved(algorithm, tmp_path):
    def network():
        return sf.Modules(actor=nn.Sequential(nn.BatchNorm1d(1, momentum=None), nn.Linear(1, 2)))

    def env():
        return Sampled(Box(10, 12, (1,)), Discrete(2))

    options = {"steps": 1000, "norm_obs": False, "out": tmp_path}
    run = train(env, algorithm(n_steps=25), network=network(), **options)
    loaded = sf.load(tmp_path, network=network())
    norm = loaded.torch_module().actor[0]
    assert (norm.running_mean, norm.running_var) == pytest.approx((11, 1 / 3), abs=0.06)
    assert norm.num_batches_tracked == 5
    assert loaded.log_prob([10.5], 1) == run.policy.log_prob([10.5], 1)


class Pulled(nn.Module):
    """Only its auxiliary loss depends on `spare`."""

    def __init__(self):
        super().__init__()
        self.layer, self.spare = nn.Linear(3, 1), nn.Parameter(torch.zeros(()))
        self.fixed = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, x):
        return self.layer(x) * self.fixed

    def auxiliary_loss(self):
        return (self.spare - 2) ** 2


@pytest.mark.parametrize(("algorithm", "place"), [(sf.PPO, "trunk"), (sf.TRPO, "critic")])
def test_an_auxiliary_loss_is_minimised_and_logged(algorithm, place):
    mine, seen = Pulled(), Recorder()
    chosen = algorithm(learning_rate=0.05, n_steps=16, batch_size=32, weight_decay=0)
    run = train("Pendulum-v1", chosen, network=sf.Modules(**{place: mine}), steps=700, hooks=seen)
    trained = getattr(run.policy.torch_module(), place)
    assert (trained.spare.item(), trained.fixed, mine.spare) == (pytest.approx(2, abs=0.05), 1, 0)
    assert seen.metric("auxiliary_loss")[0] > 1 > seen.metric("auxiliary_loss")[-1]


def test_trpo_trains_attention_within_its_trust_region():
    torch.manual_seed(0)
    attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    tokens = nn.Linear(4, 16), nn.Unflatten(1, (2, 8))
    actor = nn.Sequential(*tokens, attention, nn.Flatten(), nn.Linear(16, 2))
    seen = Recorder()
    trpo, network = sf.TRPO(target_kl=0.01), sf.Modules(actor=actor)
    run = train("CartPole-v1", trpo, network=network, steps=500, hooks=seen)
    before, after = (
        m[2].self_attn.in_proj_weight for m in (actor, run.policy.torch_module().actor)
    )
    assert not torch.equal(before, after)
    assert 0.002 < seen.metric("kl")[0] <= 0.01


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        return 2 * gradient


class OnceDifferentiable(nn.Module):
    def forward(self, x):
        return Doubled.apply(x)


@pytest.mark.parametrize("layer", [nn.Hardsigmoid, OnceDifferentiable])
def test_trpo_names_an_actor_with_no_second_derivative(layer):
    actor = nn.Sequential(nn.Linear(4, 8), layer(), nn.Linear(8, 2))
    with pytest.raises(sf.SettingError, match=r"second derivative.*use PPO"):
        train("CartPole-v1", sf.TRPO(), network=sf.Modules(actor=actor), steps=100)


def test_trpo_moves_an_actor_layer_named_value_proj():
    actor = nn.Sequential()
    actor.add_module("value_proj", nn.Linear(3, 4))
    actor.add_module("critic", nn.Linear(4, 1))
    policy = train("Pendulum-v1", sf.TRPO(), network=sf.Modules(actor=actor), steps=500).policy
    for before, after in zip(
        actor.parameters(), policy.torch_module().actor.parameters(), strict=True
    ):
        assert (before != after).all()


def test_a_module_gets_the_observation_nested_and_shaped():
    class Looks(nn.Module):
        def forward(self, observation):
            (choice, bits), image = observation["pair"], observation["image"]
            assert [x.shape[1:] for x in (choice, bits, image)] == [(3,), (2, 2), (4, 5, 3)]
            assert 0 <= image.min() <= image.max() <= 1
            return choice

    space = Dict(
        pair=Tuple([Discrete(3), MultiBinary([2, 2])]), image=Box(0, 255, (4, 5, 3), np.uint8)
    )
    assert train(lambda: Sampled(space, Discrete(2)), network=Looks(), steps=50).steps == 50


def test_the_seed_alone_decides_the_weights_and_no_global_generator_is_touched():
    class Local(nn.Sequential):
        """Workers cannot import this."""

    network = sf.Modules(trunk=Local(nn.LazyLinear(8), nn.Dropout(0.2), nn.BatchNorm1d(8)))
    before, options = torch.get_rng_state(), {"network": network, "steps": 700, "n_envs": 2}
    alone = train("Pendulum-v1", sf.PPO(n_steps=100), **options).policy
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    shared = train(
        "Pendulum-v1", sf.PPO(n_steps=100), workers=2, eval_every=500, eval_episodes=1, **options
    )
    np.testing.assert_array_equal(weights(shared.policy), weights(alone))


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x)


class Mixes(nn.Module):
    def forward(self, x):
        return x - x.mean(dim=0)


TIED = layers(outputs=1)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (sf.PPO, {"network": nn.Linear}, "instance of torch.nn.Module"),
        (sf.PPO, {"network": layers(inputs=5)}, r"trunk failed on a batch of shape \(3, 3\)"),
        (sf.PPO, {"network": sf.Modules(actor=layers())}, r"shape \(3, 1\), not \(3, 8\)"),
        (sf.PPO, {"network": sf.Modules(actor=TIED, critic=TIED)}, "in common.*trunk"),
        (sf.PPO, {"network": AlwaysDrops()}, "even in evaluation mode"),
        (sf.PPO, {"network": Mixes()}, "depends on the others"),
        (sf.PPO, {"network": layers(), "engine": "compiled"}, "runs MLPs and Entities on"),
        (sf.PPO, {"network": sf.CNN()}, "needs an image"),
        (sf.PPO, {"device": "cuda:99"}, "cuda:99 is not available"),
        (sf.PPO, {"device": "gpu"}, "cpu, cuda"),
        (sf.TRPO, {"network": layers()}, "shared trunk.*share_trunk"),
        (sf.TRPO, {"network": sf.Modules(actor=layers(nn.Dropout(), outputs=1))}, "dropout.*PPO"),
        (sf.TRPO, {"network": sf.Modules(actor=Pulled())}, "auxiliary_loss"),
    ],
)
def test_a_network_that_cannot_work_is_refused_with_the_reason(algorithm, options, message):
    with pytest.raises(sf.SettingError, match=message):
        train("Pendulum-v1", algorithm(), steps=10, **options)


def test_loading_needs_the_same_modules(tmp_path):
    network = sf.Modules(trunk=layers(), share_trunk=False, critic_layers=[4])
    policy = train("Pendulum-v1", sf.TRPO(), network=network, steps=100, out=tmp_path).policy
    assert sf.load(tmp_path, network=layers()).value([1, 0, 0]) == policy.value([1, 0, 0])
    with pytest.raises(sf.FileError, match="as network="):
        sf.load(tmp_path)
    with pytest.raises(sf.FileError, match=r"is \(8, 8\) in .* but \(9, 8\) in the network"):
        sf.load(tmp_path, network=layers(outputs=9))


@each_device
def test_the_cnn_learns_from_pixels_that_stay_uint8(device, tmp_path):
    seen, ppo = Recorder(), sf.PPO(n_steps=64, n_epochs=4, batch_size=128, learning_rate=1e-3)
    options = {"network": sf.CNN(cnn_features=64), "device": device, "hooks": seen, "out": tmp_path}
    train(Catch, ppo, steps=16_000, **options)
    assert (seen.rollouts[0].pixels.dtype, seen.rollouts[0].observations.size) == (np.uint8, 0)
    policy = sf.load(tmp_path)
    assert sf.evaluate(policy, Catch, episodes=100).mean > 0.6  # by chance, 1 in 8
    image = Catch().reset(seed=0)[0]
    value = policy.torch_module()(torch.tensor(image[None]) / 255)[1].item()
    assert value * policy._state.value_scale == pytest.approx(policy.value(image), abs=1e-5)
    with pytest.raises(sf.SettingError, match="0 to 255"):
        policy.predict(Catch().reset()[0] / 255)


@both_algorithms
def test_an_image_and_a_vector_are_joined(algorithm):
    space = Dict(image=Box(0, 255, (3, 8, 8), np.uint8), flip=Box(500, 502, (1,)))

    def draw(rng):
        bright, flip = rng.integers(2, size=2)
        return {"image": np.full((3, 8, 8), 255 * bright, np.uint8), "flip": [500 + 2 * flip]}

    def pay(observation, action):
        return (action == [observation["image"].any(), observation["flip"][0] > 501]).sum()

    def env():
        return Bandit(space, MultiBinary(2), draw, pay)

    few = {"n_critic_updates": 1, "cg_max_steps": 5}
    if algorithm is sf.PPO:
        few = {"batch_size": 64, "n_epochs": 6, "learning_rate": 1e-3}
    run = train(env, algorithm(n_steps=16, **few), network=sf.CNN(cnn_features=64), steps=3000)
    # Blind to either part, a policy would score 1.5 on average.
    assert sf.evaluate(run.policy, env, episodes=100).mean > 1.68


@pytest.mark.parametrize(
    ("shape", "stack", "channels"),
    [
        ((40, 36), 1, 1),
        ((16, 20, 3), 1, 3),
        ((3, 20, 16), 1, 3),
        ((16, 16), 4, 4),
        ((16, 16, 3), 2, 6),
    ],
)
def test_an_image_gets_the_cnn_with_its_channels_first_or_last(shape, stack, channels):
    def env():
        return Sampled(Box(0, 255, shape, np.uint8), Box(-1, 1, (2,)))

    run = train(env, sf.PolicyGradient(), frame_stack=stack, steps=5)
    assert run.settings["network"] == "cnn"
    assert run.policy.torch_module().trunk.images[0].layers[0].in_channels == channels


def test_pong_trains_for_a_few_updates_and_evaluates(tmp_path, capsys):
    flags = "--preset atari --steps 192 --n-envs 2 --n-steps 32 --workers 1 --eval-episodes 1"
    command = [
        "train",
        "ALE/Pong-v5",
        *flags.split(),
        "--eval-max-steps",
        "50",
        "--out",
        str(tmp_path),
    ]
    assert main(command) == 0
    assert "CNN on the torch engine" in capsys.readouterr().out
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 1 + 3
    assert sf.load(tmp_path).observation_space == Box(0, 255, (4, 84, 84), np.uint8)
    assert sf.evaluate(sf.load(tmp_path), episodes=1, max_steps=150).returns[0] < 0


@pytest.mark.filterwarnings("ignore:The episodes of")
def test_the_atari_preset_leaves_a_vector_environment_its_own_preprocessing(tmp_path):
    def pong(**kwargs):
        assert not kwargs
        return AtariVectorEnv("pong", 2, num_threads=1, img_height=16, img_width=16)

    settings = {"preset": "atari", "network": sf.CNN(cnn_features=4), "steps": 8}
    for env in (pong(), pong):
        run = train(env, out=tmp_path, overwrite=True, **settings)
        assert run.policy.observation_space.shape == (4, 16, 16)
        assert (run.settings["clip_reward"], run.settings["n_epochs"]) == (1, 3)
    assert sf.resume(tmp_path, env=pong, steps=16, verbose=False).steps == 16


def test_a_presets_keyword_argument_goes_only_where_it_is_taken():
    def needing(frameskip):
        return Constant(length=frameskip)

    for env, length in ((needing, 1), (lambda: Constant(), 5), (Constant(), 5)):
        run = train(env, preset="atari", wrappers=(), steps=8)
        assert sf.evaluate(run.policy, env, episodes=1).lengths == [length]


WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, ale_py=None)
from surefoot.cli import main
quick = "--steps 300 --workers 1 --eval-episodes 1 --quiet"
for command in (
    f"train Blackjack-v1 --algo trpo --device auto --out run {quick}", "eval run",
    "train CartPole-v1 --engine torch", "eval cnn", "train ALE/Pong-v5 --preset atari",
):
    print(main(command.split()), file=sys.stderr)
"""


def test_without_torch_an_mlp_is_whole_and_the_rest_names_its_extra(tmp_path):
    train(Catch, steps=5, out=tmp_path / "cnn")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, capture_output=True, text=True
    )
    lines = [line for line in done.stderr.splitlines() if not line.startswith("Compiling")]
    assert [line for line in lines if len(line) == 1] == list("00111"), done.stderr
    extras = [line.split("surefoot[")[1][:5] for line in lines if len(line) > 1]
    assert extras == ["torch", "torch", "atari"]
