"""Critics of actions: the kernels against the torch engine's autograd, and both against NumPy."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary
from helpers.oracle import DEVICES, assert_within_share

import surefoot as sf
from surefoot.engines.architecture import ACTION_GAIN, ACTOR, CRITIC, NORM_EPSILON
from surefoot.engines.backend import make_architecture, observation_layout
from surefoot.engines.compiled import engine as compiled_engine
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.losses import KL, ActionValue, CrossEntropy, Entropy, Overshoot
from surefoot.engines.optimizers import OptimizerConfig, StepRule
from surefoot.engines.protocol import Batch, Distribution, Minibatches
from surefoot.engines.tied_weights import tie_parameters
from surefoot.engines.torch.engine import TorchEngine
from surefoot.maths.bins import POSITIONS, USABLE
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.spaces import ActionLayout

ROWS = 5
OBSERVED = Dict(b=Box(-9, 9, (2,)), on=MultiBinary(ROWS), x=Box(-9, 9, (ROWS, 3)))
SYMMETRY = {
    "observation": {"b": {"order": [1, 0]}, "on": ROWS, "x": 3 * ROWS},
    "action": {"order": [1, 0, 2], "signs": [1, 1, -1]},
}
SET = {"rows": "x", "present": "on", "row_layers": (11, 6)}
NETWORKS = {
    "separate": (sf.MLP, {}),
    "shared": (sf.MLP, {"shared_layers": (13, 7)}),
    "critic_only": (sf.MLP, {"critic_only": ["b"]}),
    "symmetric": (sf.MLP, {"symmetry": SYMMETRY}),
    "set": (sf.Entities, SET | {"critic_only": ["b"]}),
    "rows": (sf.Entities, SET | {"act_on_rows": True}),
}


class Problem:
    """A model of random widths with random weights, and a batch from a slightly older one."""

    def __init__(self, kind, seed=0, samples=150):
        self.rng = rng = np.random.default_rng([seed, list(NETWORKS).index(kind)])
        cls, settings = NETWORKS[kind]
        network = cls(
            actor_layers=rng.integers(6, 35, rng.integers(3)),
            critic_layers=rng.integers(6, 35, rng.integers(1, 3)),
            **settings,
        )
        layout = observation_layout(OBSERVED, network)
        actions = ActionLayout(Box(-1, 1, (ROWS, 2) if kind == "rows" else (3,)), rescale=True)
        self.model = model = make_architecture(network, layout, actions, 0, 1, True)
        self.parameters = tie_parameters(model, rng.normal(0, 0.3, model.size).astype(np.float32))
        given = {
            "b": rng.normal(size=(samples, 2)),
            "on": rng.random((samples, ROWS)) < rng.uniform(-0.2, 1.2, (samples, 1)),
            "x": rng.normal(size=(samples, ROWS, 3)),
        }
        inputs, _ = ObservationEncoder(layout, None).encode(layout.read(given)[0])
        older = CompiledEngine(model, self.parameters + rng.normal(0, 0.004, model.size))
        old = Distribution(older.forward(ACTOR, inputs)[0], older.log_std())
        taken, noise = rng.normal(0, 0.4, (2, samples, model.action_size)).astype(np.float32)
        self.batch = Batch(inputs, taken, old, bounds=0.6 * actions.sample_bounds, noise=noise)

        critics = [name for name in model.networks if name != ACTOR]
        self.actor_terms = [KL(weight=0.3), Entropy(weight=-0.001), Overshoot(weight=0.01)]
        self.actor_terms += [
            ActionValue(name=f"q_{name}", critic=name, weight=rng.normal(0, 9)) for name in critics
        ]
        self.critic_terms = [
            CrossEntropy(name=name, network=name, weight=0.7, targets=rng.uniform(-1, 1, samples))
            for name in critics
        ]
        self.terms = self.actor_terms + self.critic_terms

    def engines(self, device="cpu", optimizer="adam"):
        weights = self.model, self.parameters
        compiled = CompiledEngine(*weights, optimizer=optimizer)
        return compiled, TorchEngine(*weights, None, device, optimizer)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", NETWORKS)
def test_values_and_gradients_are_those_of_autograd(kind, seed, device):
    problem = Problem(kind, seed)
    engines, batch = problem.engines(device), problem.batch
    values = (one.action_values(CRITIC, batch.observations, batch.actions) for one in engines)
    assert_within_share(*values, 2e-4)

    for terms in (problem.terms, problem.actor_terms[2:], problem.critic_terms):
        (means, found), (its_means, wanted) = (one.gradient(batch, terms) for one in engines)
        assert means == pytest.approx(its_means, rel=1e-3, abs=1e-5)
        assert means == engines[0].measure(batch, terms)
        assert means == pytest.approx(engines[1].measure(batch, terms), rel=1e-3, abs=1e-5)
        assert_within_share(found, wanted, 1e-3)
        if terms is problem.terms:
            for name, part in problem.model.split(found).items():
                assert_within_share(part, problem.model.split(wanted)[name], 3e-3)


def test_a_critic_is_its_formula():
    problem = Problem("separate")
    named, batch = problem.model.split(problem.parameters), problem.batch
    x = np.hstack([batch.observations.numbers, ACTION_GAIN * batch.actions]).astype(np.float64)
    for layer in problem.model.dense[CRITIC].layers:
        x = x @ named[f"{layer.name}.weight"].T + named[f"{layer.name}.bias"]
        if layer.hidden:
            x = x.clip(min=0)
            x /= np.sqrt(np.mean(x**2, axis=1, keepdims=True) + NORM_EPSILON)
    wanted = np.exp(x) @ POSITIONS / np.exp(x).sum(axis=1)
    found = problem.engines()[0].action_values(CRITIC, batch.observations, batch.actions)
    assert_within_share(found, wanted, 2e-4)


@pytest.mark.parametrize("engine", [0, 1], ids=["compiled", "torch"])
def test_the_gradient_by_the_action_is_the_slope_of_q_and_trains_no_critic(engine):
    problem = Problem("separate", 1)
    engine, batch = problem.engines()[engine], problem.batch
    q = ActionValue(name="q", critic=CRITIC, weight=1.0)
    idle = CrossEntropy(name="idle", network=CRITIC, targets=np.zeros(150))
    _, gradient = engine.gradient(batch, [q, idle])
    assert not gradient[problem.model.spans[CRITIC]].any()

    def mean_q(actor):
        engine.set_parameters(ACTOR, actor)
        drawn = (
            engine.forward(ACTOR, batch.observations)[0] + np.exp(engine.log_std()) * batch.noise
        )
        return engine.action_values(CRITIC, batch.observations, drawn.clip(*batch.bounds)).mean()

    actor, slopes = engine.parameters(ACTOR), gradient[problem.model.spans[ACTOR]]
    step = 3e-3 * slopes / np.linalg.norm(slopes)
    rise = (mean_q(actor + step) - mean_q(actor - step)) / 2
    assert rise == pytest.approx(slopes @ step, rel=0.03)


def test_a_fitted_critic_gives_its_targets_anywhere_among_the_usable_bins():
    problem = Problem("separate", samples=5)
    engine, batch, targets = problem.engines()[0], problem.batch, np.linspace(-USABLE, USABLE, 5)
    terms = [CrossEntropy(name=CRITIC, network=CRITIC, weight=1.0, targets=targets)]
    steps = Minibatches(np.tile(np.arange(5), 3000), 5 * np.arange(3001))
    for rate in (1e-2, 1e-3):
        engine.epoch(batch, terms, steps, OptimizerConfig({CRITIC: StepRule(rate, epsilon=1e-8)}))
    found = engine.action_values(CRITIC, batch.observations, batch.actions)
    np.testing.assert_allclose(found, targets, atol=1e-3)


def take_steps(problem, engine, count):
    rules = dict.fromkeys(problem.model.networks, StepRule(1e-3, 0.1, 1e-3))
    order = np.random.default_rng(0).integers(len(problem.batch.actions), size=70 * count)
    steps = Minibatches(order, 70 * np.arange(count + 1))
    engine.epoch(problem.batch, problem.terms, steps, OptimizerConfig(rules, soap_interval=2))
    return engine.parameters() - problem.parameters


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["separate", "shared", "rows"])
def test_both_engines_take_the_same_steps_with_rarer_statistics(kind, device):
    problem = Problem(kind)
    engines = problem.engines(device, "soap")
    assert_within_share(*(take_steps(problem, one, 7) for one in engines), 0.02)
    found, wanted = (one.optimizer.state().soap for one in engines)
    for key in wanted:
        assert_within_share(found[key][0], wanted[key][0], 0.02)


def test_rarer_statistics_make_refreshes_as_much_rarer():
    problem = Problem("separate")
    for engine in problem.engines(optimizer="soap"):
        for count, is_refreshed in ((31, False), (1, True)):
            take_steps(problem, engine, count)
            q = engine.optimizer.state().soap["critic.0.weight.inputs"][1]
            assert np.array_equal(q, np.eye(len(q))) != is_refreshed


def test_a_symmetric_critic_gives_a_mirrored_action_the_same_value_after_steps():
    problem = Problem("symmetric")
    engine, (inputs, actions, *_) = problem.engines(optimizer="soap")[0], problem.batch
    take_steps(problem, engine, 40)
    mirrored = inputs._replace(numbers=problem.model.symmetry.inputs.image_of(inputs.numbers))
    values = engine.action_values(CRITIC, inputs, actions)
    assert_within_share(
        engine.action_values(CRITIC, mirrored, actions[:, [1, 0, 2]] * [1, 1, -1]), values, 1e-4
    )
    assert np.abs(engine.action_values(CRITIC, mirrored, actions) - values).max() > 0.01


@pytest.mark.parametrize("kind", ["separate", "rows"])
def test_threads_change_no_bit(kind, monkeypatch):
    monkeypatch.setattr(compiled_engine, "LEAST_WORK_TO_SHARE", 0)
    problem, results = Problem(kind), []
    for threads in (1, 3):
        engine = CompiledEngine(
            problem.model, problem.parameters, optimizer="soap", threads=threads
        )
        change = take_steps(problem, engine, 5)
        results.append(np.append(change, engine.action_values(CRITIC, *problem.batch[:2])))
    np.testing.assert_array_equal(*results)
