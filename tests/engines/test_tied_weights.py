"""A symmetric model learns from a batch what a free one would from it and its mirror image."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from helpers import oracle

import surefoot as sf
from surefoot.engines.architecture import ACTOR, CRITIC
from surefoot.engines.backend import initial_weights, make_architecture, observation_layout
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.protocol import Distribution, Minibatches
from surefoot.engines.tied_weights import tie_parameters
from surefoot.engines.torch.engine import TorchEngine
from surefoot.spaces import ActionLayout

OBSERVED = Dict(a=Discrete(3), b=Box(-1, 1, (4,)), c=Box(-1, 1, (2,)))
ACTED = Tuple([Discrete(3), Box(-1, 1, (4,)), MultiBinary(2)])
FOUR = {"order": [2, 1, 0, 3], "signs": [-1, -1, -1, 1]}
SYMMETRY = {
    "observation": {"a": {"order": [1, 0, 2]}, "b": FOUR, "c": {"signs": [-1, 1]}},
    "action": [{"order": [2, 1, 0]}, FOUR, {"order": [1, 0]}],
}
LAYERS = {"actor_layers": (20, 7), "critic_layers": (6,)}
NETWORKS = {
    "separate": LAYERS,
    "linear": {"actor_layers": (), "critic_layers": ()},
    "shared": LAYERS | {"shared_layers": (9, 4), "activation": "elu"},
    "critic_only": LAYERS | {"critic_only": ["c"], "activation": "relu"},
    "gru": LAYERS | {"cell": "gru", "hidden_size": 5, "sequence_length": 4},
    "lstm": LAYERS | {"cell": "lstm", "hidden_size": 6, "shared_layers": (8,)},
}
each_network = pytest.mark.parametrize("settings", NETWORKS.values(), ids=NETWORKS)
OBJECTIVE = oracle.Objective(clip_range=0.3, kl_coef=0.5, ent_coef=0.1, vf_coef=0.7)


def mirrored_inputs(x):
    return x[:, [1, 0, 2, 5, 4, 3, 6, 7, 8]] * np.float32([1, 1, 1, -1, -1, -1, 1, -1, 1])


def mirrored_outputs(y):
    return y[:, [2, 1, 0, 5, 4, 3, 6, 8, 7]] * np.float32([1, 1, 1, -1, -1, -1, 1, 1, 1])


def mirrored_states(states, size):
    units = [min(unit ^ 1, size - 1) for unit in range(size)]
    return states.reshape(len(states), -1, size)[..., units].reshape(states.shape)


def mirrored(batch, architecture):
    numbers, _, masks = batch.observations
    choice, *_ = batch.actions.T
    others = batch.actions[:, [3, 2, 1, 4, 6, 5]] * np.float32([-1, -1, -1, 1, 1, 1])
    size = architecture.network.hidden_size
    return batch._replace(
        observations=batch.observations._replace(
            numbers=mirrored_inputs(numbers), masks=masks[:, [2, 1, 0, 5, 6, 3, 4]]
        ),
        actions=np.column_stack([2 - choice, others]),
        old=Distribution(
            mirrored_outputs(batch.old.outputs), batch.old.log_std[[0, 1, 2, 5, 4, 3, 6, 7, 8]]
        ),
        states={k: mirrored_states(v, size) if size else v for k, v in batch.states.items()},
    )


def architecture_for(settings):
    network = sf.MLP(**settings, symmetry=SYMMETRY)
    actions = ActionLayout(ACTED, rescale=True)
    return make_architecture(network, observation_layout(OBSERVED, network), actions)


def problem(settings, lengths=(30, 1, 45)):
    architecture = architecture_for(settings)
    _, _, new, batch = oracle.random_sequences(architecture, lengths, seed=0, masked=True)
    return architecture, tie_parameters(architecture, new), batch


def assert_symmetric(engine, batch):
    image = mirrored(batch, engine.architecture)
    for name, mirror in ((ACTOR, mirrored_outputs), (CRITIC, np.asarray)):
        ours, theirs = (
            engine.forward(name, one.observations, one.states[name], one.starts)[0]
            for one in (batch, image)
        )
        np.testing.assert_allclose(theirs, mirror(ours), rtol=0, atol=5e-6)
        assert ours[:, -1].std() > 1e-4
    assert engine.log_std()[3] == engine.log_std()[5]


@each_network
def test_the_first_weights_are_symmetric_and_of_the_usual_size(settings):
    architecture, _, batch = problem(settings)
    tied, _ = initial_weights(architecture, np.random.default_rng(0))
    free, _ = initial_weights(replace(architecture, symmetry=None), np.random.default_rng(0))
    assert_symmetric(CompiledEngine(architecture, tied), batch)
    assert np.linalg.norm(tied) == pytest.approx(np.linalg.norm(free), rel=0.15)


@oracle.each_engine
@each_network
def test_the_gradient_is_autograds_on_the_batch_and_its_image(Engine, settings):
    architecture, parameters, batch = problem(settings)
    free = TorchEngine(replace(architecture, symmetry=None), parameters)
    image = mirrored(batch, architecture)
    for terms in (OBJECTIVE.terms(batch), OBJECTIVE.terms(batch)[-1:]):  # or the critic's alone
        one, other = (free.gradient(own, terms)[1] for own in (batch, image))
        assert np.abs(one - other).max() > 0.01
        _, gradient = Engine(architecture, parameters).gradient(batch, terms)
        oracle.assert_close(gradient, (one + other) / 2)


@oracle.each_engine
def test_a_fisher_product_is_that_of_the_states_and_their_images(Engine):
    architecture, parameters, batch = problem(NETWORKS["critic_only"])
    free = TorchEngine(replace(architecture, symmetry=None), parameters)
    direction = np.random.default_rng(0).standard_normal(architecture.size, np.float32)
    direction = tie_parameters(architecture, direction)[architecture.spans[ACTOR]]
    both = batch, mirrored(batch, architecture)
    one, other = (free.fisher_product(own.observations)(direction) for own in both)
    product = Engine(architecture, parameters).fisher_product(batch.observations)(direction)
    oracle.assert_close(product, (one + other) / 2)


@oracle.each_engine
@pytest.mark.parametrize("optimizer", ["adam", "soap"])
@each_network
def test_steps_follow_that_gradient_and_keep_the_ties_bit_for_bit(Engine, optimizer, settings):
    architecture, parameters, batch = problem(settings)
    engine, terms = Engine(architecture, parameters, optimizer=optimizer), OBJECTIVE.terms(batch)
    rows, rates = np.arange(len(batch.actions)), oracle.rates(1e-2, 1e-2, 0.5, weight_decay=0.1)
    norm = np.linalg.norm(engine.gradient(batch, terms)[1])
    once = Minibatches(rows, np.array([0, len(rows)]))
    assert engine.epoch(batch, terms, once, rates).grad_norm == pytest.approx(norm, rel=1e-4)
    engine.epoch(batch, terms, Minibatches(np.tile(rows, 19), len(rows) * np.arange(20)), rates)

    stepped = engine.parameters()
    assert np.abs(stepped - parameters).max() > 0.05
    assert np.array_equal(stepped, tie_parameters(architecture, stepped))
    assert_symmetric(engine, batch)


def test_threads_and_shards_give_the_same_bits():
    architecture, parameters, batch = problem({}, lengths=(2100,))
    halves = Minibatches(np.arange(2100), np.array([0, 1050, 2100]))
    results = []
    for threads in (1, 3):
        engine = CompiledEngine(architecture, parameters, optimizer="soap", threads=threads)
        engine.epoch(batch, OBJECTIVE.terms(batch), halves, oracle.rates(1e-3, 1e-3, 0.5))
        results.append(engine.parameters())
    assert np.array_equal(*results)
    assert np.array_equal(results[0], tie_parameters(architecture, results[0]))
