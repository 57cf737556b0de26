"""Both engines against PyTorch's autograd, over random shapes."""

import math

import numpy as np
import pytest
import torch
from helpers import oracle
from hypothesis import given
from hypothesis import strategies as st

from surefoot.algorithms.epochs import make_minibatches, run_epochs
from surefoot.engines.architecture import ACTOR, CRITIC, DenseArchitecture, initial_parameters
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.networks import MLP
from surefoot.engines.protocol import combine
from surefoot.maths.distributions import MAX_LOG_STD, Head, HeadKind, log_probabilities

objectives = st.builds(
    oracle.Objective,
    clip_range=st.sampled_from([0.05, 0.2, math.inf]),
    kl_coef=st.sampled_from([0.0, 0.7]),
    ent_coef=st.sampled_from([0.0, 0.1]),
    vf_coef=st.sampled_from([0.5, 2.0]),
    clip_range_vf=st.sampled_from([0.05, math.inf]),
    normalize_advantage=st.booleans(),
)
SMALL = DenseArchitecture(
    5, (Head(HeadKind.GAUSSIAN, 3),), MLP(actor_layers=[9], critic_layers=[7])
)
PPO_LOSS = oracle.Objective(clip_range=0.2, vf_coef=0.5)


def minibatches(count, size):
    return make_minibatches(count, size, np.random.default_rng(0))


@oracle.each_engine
@given(oracle.problems())
def test_forward_pass(Engine, problem):
    architecture, old, _, batch = problem
    flat = oracle.tensor(old)
    engine = Engine(architecture, old)
    expected = oracle.values(architecture, flat, batch.observations)
    oracle.assert_close(engine.forward(CRITIC, batch.observations)[0][:, 0], expected)
    dists = oracle.distributions(architecture, flat, batch.observations)
    outputs, _ = engine.forward(ACTOR, batch.observations)
    ours = log_probabilities(architecture.heads, outputs, engine.log_std(), batch.actions)
    oracle.assert_close(ours, oracle.log_prob(dists, batch.actions))


@oracle.each_engine
def test_an_empty_batch_has_no_outputs(Engine):
    engine, nothing = Engine(SMALL, np.zeros(SMALL.size)), oracle.as_observations(np.zeros((0, 5)))
    assert engine.forward(ACTOR, nothing)[0].shape == (0, 3)


@given(oracle.problems(), objectives)
def test_losses_and_gradients(problem, objective):
    architecture, old, new, batch = problem
    flat = oracle.tensor(new).requires_grad_()
    total, terms = oracle.loss(architecture, flat, old, batch, objective)
    engine = CompiledEngine(architecture, new)
    means, gradient = engine.gradient(batch, objective.terms(batch))

    np.testing.assert_allclose(list(means.values()), terms, rtol=2e-4, atol=2e-5)
    assert engine.measure(batch, objective.terms(batch)) == means
    expected = architecture.split(oracle.gradient(total, flat))
    for name, ours in architecture.split(gradient).items():
        oracle.assert_close(ours, expected[name], 5e-4)


@oracle.each_engine
@given(
    oracle.problems(smooth=True),  # Over many steps, rounding carries some input across a kink.
    objectives,
    st.integers(20, 90),
    st.sampled_from([0.5, math.inf]),
    st.sampled_from([0.0, 2.0]),
)
def test_adam_steps(Engine, problem, objective, batch_size, max_norm, decay):
    architecture, old, new, batch = problem
    objective = objective._replace(clip_range=math.inf, clip_range_vf=math.inf)  # kinks too
    edges = [architecture.log_std_span.start, architecture.log_std_span.stop]
    parts = [oracle.tensor(part).requires_grad_() for part in np.split(new, edges)]
    groups = [
        {"params": [parts[0]], "lr": 3e-4},
        {"params": [parts[1]], "lr": 3e-4, "weight_decay": 0.0},  # log σ
        {"params": [parts[2]], "lr": 1e-3},
    ]
    adam = torch.optim.AdamW(groups, eps=1e-5, weight_decay=decay)
    rule = oracle.rates(3e-4, 1e-3, max_norm, weight_decay=decay)
    engine, cuts = Engine(architecture, new), minibatches(len(batch.actions), batch_size)
    for _ in range(2):
        report, norms = engine.epoch(batch, objective.terms(batch), cuts, rule), []
        for rows in np.split(cuts.order, cuts.edges[1:-1]):
            adam.zero_grad()
            oracle.loss(architecture, torch.cat(parts), old, batch, objective, rows)[0].backward()
            norms.append(torch.nn.utils.clip_grad_norm_(parts, max_norm).item())
            adam.step()

    oracle.assert_close(engine.parameters() - new, torch.cat(parts).detach().numpy() - new, 1e-2)
    state = engine.optimizer.state()
    for ours, key in ((state.first, "exp_avg"), (state.second, "exp_avg_sq")):
        oracle.assert_close(ours, torch.cat([adam.state[part][key] for part in parts]), 1e-3)
    assert (report.steps, state.steps) == (len(norms), 2 * len(norms))
    assert report.grad_norm == pytest.approx(np.mean(norms), rel=1e-3, abs=1e-6)


@oracle.each_engine
def test_an_epoch_stops_before_the_step_whose_kl_is_too_high(Engine):
    _, old, _, batch = oracle.random_problem(SMALL, 200, seed=1)
    cuts, rule = minibatches(200, 10), oracle.rates(1e-2, 1e-2)
    stopped, cut_short = Engine(SMALL, old), Engine(SMALL, old)
    report = stopped.epoch(batch, PPO_LOSS.terms(batch, max_kl=0.01), cuts, rule)
    assert report.stopped_early
    assert 0 < report.steps < 20

    shorter = cuts._replace(edges=cuts.edges[: report.steps + 1])
    assert not cut_short.epoch(batch, PPO_LOSS.terms(batch, 0.01), shorter, rule).stopped_early
    np.testing.assert_array_equal(stopped.parameters(), cut_short.parameters())
    rows = cuts.order[10 * report.steps :][:10]
    _, terms = oracle.loss(SMALL, oracle.tensor(stopped.parameters()), old, batch, PPO_LOSS, rows)
    assert terms[1] > 0.01


@oracle.each_engine
@pytest.mark.parametrize("field", ["numbers", "advantages", "targets"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_only_the_step_that_is_not_finite_is_skipped(Engine, field, poison):
    _, old, _, batch = oracle.random_problem(SMALL, 100, seed=2)
    cuts = minibatches(100, 10)
    getattr(batch.observations if field == "numbers" else batch, field)[cuts.order[0]] = poison
    engine, clean = Engine(SMALL, old), Engine(SMALL, old)
    terms, config = PPO_LOSS.terms(batch), oracle.rates(1e-3, 1e-3)
    report = engine.epoch(batch, terms, cuts, config)
    clean.epoch(batch, terms, cuts._replace(edges=cuts.edges[1:]), config)
    assert (report.steps, report.skipped) == (9, 1)
    np.testing.assert_array_equal(engine.parameters(), clean.parameters())


@oracle.each_engine
def test_an_entropy_bonus_alone_cannot_push_log_std_past_its_bound(Engine):
    _, old, _, batch = oracle.random_problem(SMALL, 100, seed=3)
    engine, batch = Engine(SMALL, old), batch._replace(advantages=np.zeros(100))
    objective = oracle.Objective(ent_coef=1.0)
    engine.epoch(batch, objective.terms(batch), minibatches(100, 5), oracle.rates(10.0, 10.0))
    assert (SMALL.split(engine.parameters())["log_std"] == MAX_LOG_STD).all()


def test_epochs_in_one_call_equal_epochs_one_by_one():
    _, old, _, batch = oracle.random_problem(SMALL, 100, seed=7)
    apart, joined = CompiledEngine(SMALL, old), CompiledEngine(SMALL, old)
    config, rng = oracle.rates(1e-3, 1e-3), np.random.default_rng(0)
    each = [
        apart.epoch(batch, PPO_LOSS.terms(batch), make_minibatches(100, 30, rng), config)
        for _ in range(3)
    ]
    cuts = make_minibatches(100, 30, np.random.default_rng(0), epochs=3)
    report = joined.epoch(batch, PPO_LOSS.terms(batch), cuts, config)
    np.testing.assert_array_equal(joined.parameters(), apart.parameters())
    assert report.means == pytest.approx(combine(each).means)
    assert report.steps == 9


@pytest.mark.parametrize(
    ("count", "max_kl", "calls"),
    [(64, math.inf, [10]), (8192, math.inf, [4, 4, 2]), (64, 9.0, [1] * 10)],
)
def test_only_short_epochs_without_a_limit_are_joined(count, max_kl, calls):
    _, old, _, batch = oracle.random_problem(SMALL, count, seed=7)
    given = CompiledEngine(SMALL, old), batch, PPO_LOSS.terms(batch, max_kl), oracle.rates(0, 0)
    reports = run_epochs(*given, epochs=10, batch_size=None, rng=np.random.default_rng(0))
    assert [report.steps for report in reports] == calls


def test_arrays_of_the_wrong_shape_never_reach_a_kernel():
    _, old, _, batch = oracle.random_problem(SMALL, 10, seed=4)
    engine, terms = CompiledEngine(SMALL, old), PPO_LOSS.terms(batch)
    with pytest.raises(ValueError, match=r"shape \(10, 3\)"):
        engine.measure(batch._replace(actions=batch.actions[:5]), terms)
    with pytest.raises(ValueError, match="shape"):
        engine.measure(batch, PPO_LOSS.terms(batch._replace(targets=batch.targets[:5])))


@given(oracle.architectures())
def test_initial_weights_are_orthogonal_with_the_usual_gains(architecture):
    named = architecture.split(initial_parameters(architecture, np.random.default_rng(0)))
    actor, critic = (network.head[-1].name for network in architecture.dense.values())
    gains = {actor: 0.01, critic: 1.0}
    for layer in architecture.layers:
        singular = np.linalg.svd(named[f"{layer.name}.weight"], compute_uv=False)
        np.testing.assert_allclose(singular, gains.get(layer.name, math.sqrt(2)), rtol=1e-4)
        assert not named[f"{layer.name}.bias"].any()
