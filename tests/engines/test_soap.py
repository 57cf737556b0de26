"""SOAP in both engines, against the paper's algorithm in float64."""

import numpy as np
import pytest
from helpers import oracle

from surefoot.algorithms.epochs import make_minibatches
from surefoot.engines import optimizers
from surefoot.engines.architecture import ACTOR, DenseArchitecture
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.networks import MLP
from surefoot.engines.protocol import Minibatches
from surefoot.engines.torch.engine import TorchEngine
from surefoot.maths.distributions import Head, HeadKind

LOSS = oracle.Objective(vf_coef=0.5)
CONFIG = oracle.rates(1e-3, 2e-3, max_grad_norm=0.5, weight_decay=1.0, actor_epsilon=1e-3)


def mlp(inputs=5, outputs=3, **layers):
    layers = {"actor_layers": [9], "critic_layers": [7]} | layers
    return DenseArchitecture(inputs, (Head(HeadKind.GAUSSIAN, outputs),), MLP(**layers))


def steps(count, rows=200, size=40):
    return make_minibatches(rows, size, np.random.default_rng(0), count * size // rows)


class PaperSoap:
    """One parameter's steps. Unlike the engines, it keeps the first moment unrotated."""

    def __init__(self, shape):
        self.rotates, shape = len(shape) == 2, (*shape, 1)[:2]
        self.m, self.v, self.t = np.zeros(shape), np.zeros(shape), 0
        self.statistics, self.q = [np.zeros((n, n)) for n in shape], [np.eye(n) for n in shape]

    def direction(self, gradient, epsilon):
        g, (left, right), self.t = gradient.reshape(self.m.shape), self.q, self.t + 1
        self.m = 0.9 * self.m + 0.1 * g
        self.v = 0.999 * self.v + 0.001 * (left.T @ g @ right) ** 2
        m, v = self.m / (1 - 0.9**self.t), self.v / (1 - 0.999**self.t)
        direction = left @ (left.T @ m @ right / (np.sqrt(v) + epsilon)) @ right.T
        for axis, product in enumerate([g @ g.T, g.T @ g] if self.rotates else []):
            s = self.statistics[axis] = 0.97 * self.statistics[axis] + 0.03 * product
            if self.t % 16 == 0:
                q = self.q[axis]
                order = np.argsort(-np.diag(q.T @ s @ q))
                self.q[axis] = np.linalg.qr((s / s.trace() @ q + 1e-5 * q)[:, order])[0]
                self.v = self.v.take(order, axis)
        return direction.reshape(gradient.shape)


@oracle.each_engine
@pytest.mark.parametrize(
    "architecture",
    [
        mlp(),
        mlp(inputs=1, outputs=1, actor_layers=[], critic_layers=[2]),
        mlp(inputs=21, outputs=17, actor_layers=[33, 18], critic_layers=[16, 20]),
        mlp(inputs=12, shared_layers=[10], actor_layers=[], critic_layers=[6]),
    ],
    ids=["narrow", "tiny", "ragged", "trunk"],
)
def test_each_step_is_the_papers(Engine, architecture):
    _, old, new, batch = oracle.random_problem(architecture, 200, seed=0)
    engine, cuts = Engine(architecture, new, optimizer="soap"), steps(50)
    papers = {name: PaperSoap(shape) for name, shape in architecture.shapes.items()}
    for rows in np.split(cuts.order, cuts.edges[1:-1]):
        before = engine.parameters()
        flat = oracle.tensor(before).requires_grad_()
        g = oracle.gradient(oracle.loss(architecture, flat, old, batch, LOSS, rows)[0], flat)
        gradients = architecture.split(g * min(1, 0.5 / np.linalg.norm(g)))
        engine.epoch(batch, LOSS.terms(batch), Minibatches(rows, np.array([0, len(rows)])), CONFIG)
        changes = architecture.split(engine.parameters() - before)
        for name, weights in architecture.split(before).items():
            rate, epsilon = (2e-3, 1e-5) if name.startswith("critic") else (1e-3, 1e-3)
            decay = 0 if name == "log_std" else weights
            expected = -rate * (papers[name].direction(gradients[name], epsilon) + decay)
            oracle.assert_close(changes[name], expected, 1e-2)


@oracle.each_engine
def test_until_the_first_refresh_it_is_adam(Engine):
    architecture, _, new, batch = oracle.random_problem(mlp(), 200, seed=1)
    soap, adam = (Engine(architecture, new, optimizer=name) for name in ("soap", "adam"))
    for count, same in ((15, True), (5, False)):
        for engine in (soap, adam):
            engine.epoch(batch, LOSS.terms(batch), steps(count), CONFIG)
        assert np.allclose(soap.parameters(), adam.parameters(), rtol=0, atol=1e-5) == same


@oracle.each_engine
def test_the_bases_become_orthonormal_eigenvectors_even_of_a_singular_statistic(Engine):
    architecture = mlp(inputs=40, actor_layers=[128], critic_layers=[128])
    _, _, new, batch = oracle.random_problem(architecture, 4, seed=2)
    engine = Engine(architecture, new, optimizer="soap")
    engine.epoch(batch, LOSS.terms(batch), steps(320, rows=4, size=4), oracle.rates(0.0, 0.0))
    sides = engine.optimizer.state().soap
    assert len(sides) == 8
    for statistic, q in sides.values():
        np.testing.assert_allclose(q.T @ q, np.eye(len(q)), atol=1e-5)
        eigenvalues = np.linalg.eigvalsh(statistic.astype(float))[::-1]
        oracle.assert_close(q.T @ statistic @ q, np.diag(eigenvalues), 1e-2)


@oracle.each_engine
def test_with_no_gradient_the_actor_stays_as_it_is(Engine):
    architecture, _, new, batch = oracle.random_problem(mlp(), 200, seed=3)
    engine = Engine(architecture, new, optimizer="soap")
    batch.advantages[:] = 0
    engine.epoch(batch, LOSS.terms(batch), steps(40), oracle.rates(1e-3, 2e-3, 0.5))
    np.testing.assert_array_equal(engine.parameters(ACTOR), new[: architecture.spans[ACTOR].stop])


@oracle.each_engine
def test_a_layer_that_is_too_wide_takes_adams_steps(Engine):
    architecture = mlp(actor_layers=[optimizers.SOAP_MAX_WIDTH + 1])
    _, _, new, batch = oracle.random_problem(architecture, 200, seed=4)
    soap, adam = (Engine(architecture, new, optimizer=name) for name in ("soap", "adam"))
    for engine in (soap, adam):
        engine.epoch(batch, LOSS.terms(batch), steps(20), oracle.rates(1e-4, 1e-3))
    np.testing.assert_array_equal(soap.parameters(ACTOR), adam.parameters(ACTOR))
    assert not np.allclose(soap.parameters(), adam.parameters(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("Before", [CompiledEngine, TorchEngine])
@oracle.each_engine
def test_a_saved_state_goes_on_in_either_engine(Before, Engine):
    architecture, _, new, batch = oracle.random_problem(mlp(), 200, seed=5)
    whole = Before(architecture, new, optimizer="soap")
    whole.epoch(batch, LOSS.terms(batch), steps(25), CONFIG)
    middle = whole.parameters()
    resumed = Engine(architecture, middle, optimizer="soap")
    resumed.optimizer.load_state(whole.optimizer.state())
    for engine in (whole, resumed):
        engine.epoch(batch, LOSS.terms(batch), steps(25), CONFIG)
    oracle.assert_close(resumed.parameters() - middle, whole.parameters() - middle, 1e-2)
    if Before is Engine:
        np.testing.assert_array_equal(resumed.parameters(), whole.parameters())
        np.testing.assert_equal(resumed.optimizer.state(), whole.optimizer.state())
