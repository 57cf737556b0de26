"""How often the torch engine waits for its device, and how often it sends it a batch."""

import time

import numpy as np
import pytest
import torch
from helpers import oracle
from helpers.reads import Reads
from helpers.runs import Recorder, train, weights
from torch import nn

import surefoot as sf
from surefoot.algorithms.epochs import minibatches_of
from surefoot.engines.architecture import ACTOR, CRITIC, DenseArchitecture
from surefoot.engines.torch import engine as torch_engine
from surefoot.engines.torch.engine import TorchEngine
from surefoot.engines.torch.epoch import Epoch
from surefoot.maths.distributions import Head, HeadKind

each_device = pytest.mark.parametrize("device", oracle.DEVICES)
HEADS = Head(HeadKind.GAUSSIAN, 2), Head(HeadKind.CATEGORICAL, 3), Head(HeadKind.BERNOULLI, 2)
LAYERS = {"actor_layers": [6], "critic_layers": [5]}
MLP = DenseArchitecture(4, HEADS, sf.MLP(**LAYERS))
GRU = DenseArchitecture(4, HEADS, sf.MLP(cell="gru", sequence_length=3, hidden_size=4, **LAYERS))
LOSS = oracle.Objective(clip_range=0.2, ent_coef=0.01, vf_coef=0.5, normalize_advantage=True)
CONFIG = oracle.rates(1e-2, 1e-2, max_grad_norm=0.5, weight_decay=0.1)
TWO_UPDATES = {"preset": "sb3", "n_envs": 2, "steps": 100, "compile_env": False}  # n_steps is 25.


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    """Engines behave as if their device had its own memory and a queue."""
    initialise, as_tensor = TorchEngine.__init__, torch.as_tensor

    def off_host(engine, *arguments, **options):
        initialise(engine, *arguments, **options)
        engine._on_host = False

    monkeypatch.setattr(TorchEngine, "__init__", off_host)
    monkeypatch.setattr(torch, "as_tensor", lambda *a, **k: as_tensor(*a, **k).clone())


def minibatches(batch):
    """About 20, so that SOAP refreshes its bases among them."""
    return minibatches_of(batch, 6, np.random.default_rng(0))


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
@pytest.mark.parametrize("architecture", [MLP, GRU], ids=["mlp", "gru"])
def test_an_epoch_reads_once(architecture, optimizer):
    if architecture is MLP:
        _, old, _, batch = oracle.random_problem(MLP, 120, seed=0, masked=True)
    else:
        _, old, _, batch = oracle.random_sequences(GRU, [50, 1, 69], seed=0, masked=True)
    engine = TorchEngine(architecture, old, optimizer=optimizer)
    with Reads() as reads:
        report = engine.epoch(batch, LOSS.terms(batch), minibatches(batch), CONFIG)
    assert (report.steps, reads.count) == (20, 1)


def test_a_pass_over_many_blocks_reads_no_more_than_over_one(monkeypatch):
    _, old, _, batch = oracle.random_problem(MLP, 120, seed=0)
    engine, terms = TorchEngine(MLP, old), LOSS.terms(batch)
    monkeypatch.setattr(torch_engine, "BLOCK_NUMBERS", 100)
    multiply = engine.fisher_product(batch.observations)
    with Reads() as reads:
        engine.forward(CRITIC, batch.observations)
        engine.measure(batch, terms)
        engine.gradient(batch, terms)  # the means, and the gradient
        multiply(engine.parameters(ACTOR))  # and the parameters
    assert reads.count == 6


@each_device
@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize(
    ("max_kl", "poisoned"), [(0.05, None), (-1, None), (0.05, 2), (0.05, 19), (1e9, 17)]
)
def test_steps_past_a_limit_or_a_nan_are_undone(max_kl, poisoned, device, monkeypatch):
    _, old, _, batch = oracle.random_problem(MLP, 120, seed=1)
    cuts = minibatches(batch)
    if poisoned:
        batch.targets[cuts.order[cuts.edges[poisoned]]] = np.nan

    def two_epochs():
        engine = TorchEngine(MLP, old, device=device, optimizer="soap")
        with Reads() as reads:
            report = engine.epoch(batch, LOSS.terms(batch, max_kl), cuts, CONFIG)
        engine.epoch(batch, LOSS.terms(batch), cuts, CONFIG)  # It shows what the optimiser holds.
        return report, engine.parameters(), reads.count

    report, parameters, reads = two_epochs()
    monkeypatch.setattr(Epoch, "_ahead", Epoch._one_by_one)
    expected_report, expected_parameters, _ = two_epochs()
    np.testing.assert_equal(report, expected_report)
    np.testing.assert_array_equal(parameters, expected_parameters)
    assert report.stopped_early == (max_kl < 1)
    assert report.skipped == (poisoned in (2, 17))
    assert reads == 1 or report.skipped


class CountsSteps(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        self.passes = self.passes + self.training
        return super().forward(x)


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_undoing_covers_a_modules_buffers():
    ppo = sf.PPO(target_kl=1e-4, batch_size=4, n_steps=25, n_epochs=1)
    seen, network = Recorder(), sf.Modules(critic=CountsSteps())
    policy = train("Pendulum-v1", ppo, network=network, hooks=seen, **TWO_UPDATES).policy
    steps = seen.metric("gradient_steps")
    assert 0 < steps.min() < 12  # of 13
    assert policy.torch_module().critic.passes == steps.sum()


@pytest.mark.parametrize(
    "algorithm",
    [
        sf.PPO(n_steps=25, n_epochs=3, batch_size=10, recompute_advantage=True),
        sf.TRPO(n_steps=25, n_critic_updates=2, cg_max_steps=2, sub_sampling_factor=2),
    ],
    ids=["ppo", "trpo"],
)
def test_each_rollout_is_uploaded_once(algorithm, request, monkeypatch):
    def trained():
        return weights(train("Pendulum-v1", algorithm, engine="torch", **TWO_UPDATES).policy)

    expected, shapes = trained(), []
    request.getfixturevalue("_as_on_a_gpu")
    upload = torch.as_tensor

    def slow_upload(array, **options):
        shapes.append(array.shape)
        time.sleep(0.02 * (array.shape == (50, 1)))  # TRPO's other thread asks for it meanwhile.
        return upload(array, **options)

    monkeypatch.setattr(torch, "as_tensor", slow_upload)
    np.testing.assert_array_equal(trained(), expected)  # So no copy was out of date.
    assert shapes.count((50, 3)) == 2  # the observations of each rollout
    assert shapes.count((50, 1)) == 4  # their actions, and π_old's means
