"""The kernels for sets against the torch engine's autograd, and both against a plain loop."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers.oracle import DEVICES, assert_within_share

from surefoot.engines.architecture import ACTOR, CRITIC, cost_critic
from surefoot.engines.backend import make_architecture, observation_layout
from surefoot.engines.compiled import engine as compiled_engine
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.losses import KL, Entropy, Regression, Surrogate
from surefoot.engines.networks import ACTIVATIONS, Entities
from surefoot.engines.optimizers import OptimizerConfig, StepRule
from surefoot.engines.protocol import Batch, Distribution, Minibatches
from surefoot.engines.torch.engine import TorchEngine
from surefoot.maths.distributions import ABSENT, HeadKind, spans
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.spaces import ActionLayout

ACTIONS = {
    "pick": Discrete,
    "pick or wait": lambda n: Discrete(n + 2),
    "box": lambda n: Box(-1, 1, (n,)),
    "boxes": lambda n: Box(-1, 1, (n, 5)),
    "bits": MultiBinary,
    "choices": lambda n: MultiDiscrete([3] * n),
    "pooled": lambda n: Dict(a=Discrete(3), b=Box(-1, 1, (2,)), c=MultiBinary(2)),
}


class Problem:
    """A model of random shapes with random weights, and a batch from a slightly older one."""

    def __init__(self, kind, seed, samples=150, rows=None, activation=None):
        self.rng = rng = np.random.default_rng([seed, list(ACTIONS).index(kind)])
        n, k = rows or int(rng.choice([1, 3, 9, 40])), int(rng.integers(1, 12))
        space = Dict(a=Discrete(3), b=Box(-9, 9, (2,)), on=MultiBinary(n), x=Box(-9, 9, (n, k)))
        network = Entities(
            rows="x",
            present="on" if seed % 3 < 2 else None,
            act_on_rows=kind != "pooled",
            row_layers=rng.integers(2, 35, rng.integers(1, 3)),
            actor_layers=rng.integers(2, 35, rng.integers(3)),
            critic_layers=rng.integers(2, 35, rng.integers(3)),
            activation=activation or ACTIVATIONS[seed % 4],
            critic_only=["b"] if seed % 2 else [],
        )
        layout, actions = (
            observation_layout(space, network),
            ActionLayout(ACTIONS[kind](n), rescale=True),
        )
        self.architecture = model = make_architecture(network, layout, actions, costs=1)
        self.parameters = rng.normal(0, 0.2, model.size).astype(np.float32)

        self.given = {
            "a": rng.integers(3, size=samples),
            "b": rng.normal(size=(samples, 2)),
            "on": rng.random((samples, n)) < rng.uniform(-0.2, 1.2, (samples, 1)),
            "x": rng.normal(size=(samples, n, k)),
        }
        if network.present:
            self.given["x"][~self.given["on"]] = rng.choice([np.nan, 1e50])
        raw = layout.read(self.given)[0]._replace(masks=self._masks(samples, seed % 2))
        inputs, invalid = ObservationEncoder(layout, None).encode(raw)
        assert invalid == -1
        older = CompiledEngine(model, self.parameters + rng.normal(0, 0.004, model.size))
        old = Distribution(older.forward(ACTOR, inputs)[0], older.log_std())
        self.batch = Batch(inputs, self._sample(old), old)
        advantages, targets = rng.normal(size=(2, samples)).astype(np.float32)
        self.terms = [
            Surrogate(weight=-1.0, advantages=advantages),
            KL(weight=0.7),
            Entropy(weight=0.1),
        ]
        self.terms += [
            Regression(name=name, network=name, weight=0.5, targets=targets, old_values=targets)
            for name in (CRITIC, cost_critic(0))
        ]

    def _masks(self, samples, masked):
        """Any choice but the first may be forbidden."""
        masks = self.rng.random((samples, self.architecture.mask_size * masked)) < 0.7
        for kind, _, _, own in spans(self.architecture.heads):
            masks[:, own.start : own.stop : 2 if kind == HeadKind.BERNOULLI else 999] = True
        return masks

    def _sample(self, old):
        parts = []
        for kind, columns, _, _ in spans(self.architecture.heads):
            noisy = old.outputs[:, columns] + self.rng.normal(size=old.outputs[:, columns].shape)
            if kind == HeadKind.CATEGORICAL:
                noisy = noisy.argmax(axis=1, keepdims=True)
            parts.append(noisy > 0 if kind == HeadKind.BERNOULLI else np.maximum(noisy, -9))
        return np.hstack(parts).astype(np.float32)

    def engines(self, device="cpu", optimizer="adam"):
        weights = self.architecture, self.parameters
        return CompiledEngine(*weights, optimizer=optimizer), TorchEngine(
            *weights, None, device, optimizer
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ACTIONS)
def test_outputs_gradients_and_fisher_products_are_those_of_autograd(kind, seed, device):
    problem = Problem(kind, seed)
    (compiled, oracle), batch = problem.engines(device), problem.batch
    for name in problem.architecture.networks:
        found, wanted = (one.forward(name, batch.observations)[0] for one in (compiled, oracle))
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(compiled.log_std(), oracle.log_std())

    (means, found), (its_means, wanted) = (
        one.gradient(batch, problem.terms) for one in (compiled, oracle)
    )
    assert means == pytest.approx(its_means, rel=1e-3, abs=1e-5)
    for span in problem.architecture.spans.values():
        assert_within_share(found[span], wanted[span], 1e-3)

    direction = problem.rng.normal(size=problem.architecture.spans[ACTOR].stop).astype(np.float32)
    assert_within_share(
        *(one.fisher_product(batch.observations)(direction) for one in (compiled, oracle))
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["adam", "soap"])
@pytest.mark.parametrize("kind", ["pick or wait", "boxes", "pooled"])
def test_both_engines_take_the_same_steps(kind, optimizer, device):
    problem = Problem(kind, 4)
    config = OptimizerConfig(dict.fromkeys(problem.architecture.networks, StepRule(1e-3, 0.1)), 0.5)
    minibatches, steps = Minibatches(problem.rng.permutation(150), np.array([0, 70, 80, 150])), []
    for engine in problem.engines(device, optimizer):
        assert engine.epoch(problem.batch, problem.terms, minibatches, config).steps == 3
        steps.append(engine.parameters() - problem.parameters)
    assert_within_share(*steps, 0.01)


def test_the_actor_is_its_equations_on_the_present_rows():
    problem = Problem("pick or wait", 0, samples=20, rows=5, activation="tanh")
    named, given = problem.architecture.split(problem.parameters), problem.given
    found = problem.engines()[0].forward(ACTOR, problem.batch.observations, logits=True)[0]

    def run(layers, x):
        for layer in layers:
            x = x @ named[f"{layer.name}.weight"].T + named[f"{layer.name}.bias"]
            x = np.tanh(x) if layer.hidden else x
        return x

    rows, pool, each, _ = problem.architecture.chains[ACTOR]
    assert {0, 5} <= set(given["on"].sum(axis=1))
    for a, b, on, x, outputs in zip(*given.values(), found, strict=True):
        context = np.r_[np.eye(3)[a], b]
        encoded = [run(rows, np.r_[row, context]) for row in x[on]]
        pooled = encoded or np.zeros((1, rows[-1].outputs))
        y = run(pool, np.r_[np.mean(pooled, 0), np.max(pooled, 0), np.log1p(on.sum()), context])
        wanted = np.r_[np.full(5, ABSENT), y[-2:]]
        wanted[:5][on] = [run(each, e + y[:-2])[0] for e in encoded]
        np.testing.assert_allclose(outputs, wanted, atol=1e-5)


def test_only_the_present_rows_means_have_an_entropy():
    problem = Problem("boxes", 0)
    one_row = problem.parameters[problem.architecture.log_std_span] + np.log(2 * np.pi * np.e) / 2
    assert one_row.shape == (5,)
    wanted = one_row.sum() * problem.given["on"].sum(axis=1).mean()
    assert problem.engines()[0].measure(problem.batch, [Entropy()])["entropy"] == pytest.approx(
        wanted
    )


@pytest.mark.parametrize("kind", ["pick", "pick or wait", "bits", "choices"])
@pytest.mark.parametrize("seed", [0, 1])
def test_the_allowed_actions_are_those_with_a_probability(kind, seed):
    problem = Problem(kind, seed, rows=3)
    log_p = problem.batch.old.outputs
    if kind == "bits":
        log_p = np.stack([-log_p, log_p], axis=2).reshape(len(log_p), -1)
    allowed = problem.architecture.allowed_actions(problem.batch.observations)
    np.testing.assert_array_equal(allowed, log_p > -1e4)


def test_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr(compiled_engine, "LEAST_WORK_TO_SHARE", 0)
    problem, results = Problem("box", 0, samples=1100, rows=4), []
    config = OptimizerConfig(dict.fromkeys(problem.architecture.networks, StepRule(1e-3)))
    observations, whole = (
        problem.batch.observations,
        Minibatches(np.arange(1100), np.array([0, 1100])),
    )
    for threads in (1, 3):
        engine = CompiledEngine(problem.architecture, problem.parameters, threads=threads)
        product = engine.fisher_product(observations)(engine.parameters(ACTOR))
        engine.epoch(problem.batch, problem.terms, whole, config)
        results.append(
            np.r_[product, engine.parameters(), engine.forward(ACTOR, observations)[0].flat]
        )
    np.testing.assert_array_equal(*results)
    assert_within_share(
        product,
        problem.engines()[1].fisher_product(observations)(problem.parameters[: len(product)]),
    )
