"""The Fisher product, conjugate gradient and the trust-region step."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import oracle
from helpers.envs import Constant
from helpers.runs import Recorder, completed, train, weights
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.algorithms.advantages import REWARD, recompute_advantages, value_losses
from surefoot.algorithms.base import AlgorithmState
from surefoot.algorithms.epochs import make_minibatches
from surefoot.engines.architecture import ACTOR, DenseArchitecture
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.maths.distributions import Head, HeadKind
from surefoot.maths.trust_region import backtrack, conjugate_gradient, scale_to_trust_region

SURROGATE = oracle.Objective(normalize_advantage=True)
each_kind = pytest.mark.parametrize("kind", HeadKind, ids=lambda kind: kind.name)


def small_problem(kind):
    mlp = sf.MLP(actor_layers=[5], critic_layers=[3])
    return oracle.random_problem(DenseArchitecture(3, (Head(kind, 3),), mlp), count=150, seed=0)


def kl_from_old(architecture, old, observations):
    """The mean KL as a function of the actor's parameters, and their value at θ_old."""
    flat, size = oracle.tensor(old), architecture.spans[ACTOR].stop
    before = oracle.distributions(architecture, flat, observations)

    def kl(actor):
        moved = torch.cat([actor, flat[size:]])
        return oracle.mean_kl(before, oracle.distributions(architecture, moved, observations))

    return kl, flat[:size]


def explicit_fisher(architecture, old, observations):
    return torch.autograd.functional.hessian(*kl_from_old(architecture, old, observations)).numpy()


def update(trpo, problem, kind=CompiledEngine):
    engine = kind(problem.architecture, problem.old)
    return engine, completed(trpo)._update(
        engine, problem.batch.experience(), AlgorithmState(np.random.default_rng(0)), 0.0
    )


@oracle.each_engine
@settings(max_examples=25)
@given(oracle.problems(max_width=6, trunk=False))
def test_fisher_products_give_the_explicit_hessian_of_the_kl(Engine, problem):
    architecture, old, _, batch = problem
    multiply = Engine(architecture, old).fisher_product(batch.observations)
    ours = [multiply(unit) for unit in np.eye(architecture.spans[ACTOR].stop)]
    oracle.assert_close(ours, explicit_fisher(architecture, old, batch.observations), 1e-5)


@given(oracle.problems(trunk=False))
def test_fisher_products_of_wide_networks_equal_double_backpropagation(problem):
    architecture, old, new, batch = problem
    vector = 10 * (new - old)[: architecture.spans[ACTOR].stop]
    kl, actor = kl_from_old(architecture, old, batch.observations)
    _, expected = torch.autograd.functional.vhp(kl, actor, oracle.tensor(vector))
    multiply = CompiledEngine(architecture, old).fisher_product(batch.observations)
    oracle.assert_close(multiply(vector), expected)


@given(st.integers(1, 30), st.integers(0, 2**31))
def test_conjugate_gradient_equals_a_direct_solve(size, seed):
    rng = np.random.default_rng(seed)
    root, b = rng.normal(size=(size, size)), rng.normal(size=size)
    matrix = root @ root.T / size + 0.5 * np.eye(size)
    x, residual = conjugate_gradient(matrix.dot, b, max_steps=size + 2)
    np.testing.assert_allclose(x, np.linalg.solve(matrix, b), atol=1e-5)
    x, residual = conjugate_gradient(matrix.dot, b, max_steps=2)
    assert residual == pytest.approx(np.linalg.norm(b - matrix @ x) / np.linalg.norm(b), abs=1e-9)


@pytest.mark.parametrize("factor", [0.0, -1.0, np.nan, np.inf])
def test_no_step_without_positive_finite_curvature(factor):
    assert scale_to_trust_region(np.ones(3), lambda v: factor * v, 0.01) is None
    assert not conjugate_gradient(lambda v: factor * v, np.ones(3), max_steps=5).x.any()


def test_backtracking_takes_the_first_acceptable_fraction():
    assert backtrack(lambda fraction: fraction < 0.2, shrink=0.5, max_tries=4) == 3
    assert backtrack(lambda fraction: fraction < 0.2, shrink=0.5, max_tries=3) is None


@each_kind
@pytest.mark.parametrize("every", [1, 3])
def test_without_the_line_search_the_step_is_the_scaled_natural_gradient(kind, every):
    architecture, old, _, batch = problem = small_problem(kind)
    size, flat = architecture.spans[ACTOR].stop, oracle.tensor(old).requires_grad_()
    g = -oracle.gradient(oracle.loss(architecture, flat, old, batch, SURROGATE)[0], flat)[:size]
    matrix = explicit_fisher(
        architecture, old, batch.observations.rows(slice(None, None, every))
    ) + 0.05 * np.eye(size)
    direction = np.linalg.solve(matrix, g)
    expected = np.sqrt(2 * 0.03 / (direction @ matrix @ direction)) * direction

    options = {"cg_damping": 0.05, "cg_max_steps": 100, "sub_sampling_factor": every}
    engine, report = update(sf.TRPO(target_kl=0.03, line_search=False, **options), problem)
    oracle.assert_close(engine.parameters(ACTOR) - old[:size], expected)
    moved = oracle.tensor(engine.parameters())
    _, (surrogate, kl, *_) = oracle.loss(architecture, moved, old, batch, SURROGATE)
    reported = report.expected_improvement, report.actual_improvement, report.kl
    assert reported == pytest.approx((g @ expected, surrogate, kl), rel=1e-3)
    assert report.cg_residual < 1e-5


@each_kind
def test_a_step_that_is_too_long_is_shrunk_or_undone_exactly(kind):
    problem, options = small_problem(kind), {"target_kl": 2.0, "cg_damping": 1e-4}
    problem.batch.advantages[:] = (
        problem.batch.actions[:, 0] * problem.batch.observations.numbers[:, 0]
    )
    options["sub_sampling_factor"] = 50  # a poor Fisher matrix, so the full step overshoots
    old = problem.old[: problem.architecture.spans[ACTOR].stop]
    full, unchecked = update(sf.TRPO(line_search=False, **options), problem)
    assert unchecked.kl > 2.0

    engine, report = update(sf.TRPO(line_search_shrinking_factor=0.5, **options), problem)
    assert (report.backtracks > 0, report.rejected, report.kl <= 2.0) == (True, 0, True)
    shrunk = 0.5**report.backtracks * (full.parameters(ACTOR) - old)
    oracle.assert_close(engine.parameters(ACTOR) - old, shrunk)

    engine, report = update(sf.TRPO(line_search_max_iter=1, **options), problem)
    assert (report.rejected, report.kl, report.actual_improvement) == (1, 0, 0)
    assert engine.parameters(ACTOR).tobytes() == old.tobytes()


class Downhill(CompiledEngine):
    def gradient(self, batch, terms):
        means, gradient = super().gradient(batch, terms)
        return means, -gradient


class Overflowing(CompiledEngine):
    def measure(self, batch, terms):
        return super().measure(batch, terms) | {"surrogate": np.inf}


@pytest.mark.parametrize(
    ("kind", "line_search"), [(Downhill, True), (Overflowing, True), (Overflowing, False)]
)
def test_if_every_step_is_worse_or_not_finite_the_actor_is_restored(kind, line_search):
    problem = small_problem(HeadKind.GAUSSIAN)
    engine, report = update(sf.TRPO(line_search=line_search), problem, kind)
    assert (report.rejected, report.backtracks) == (1, 10 if line_search else 1)
    assert problem.old.tobytes().startswith(engine.parameters(ACTOR).tobytes())


@each_kind
def test_with_all_advantages_zero_the_actor_stays_and_the_critic_learns(kind):
    problem = small_problem(kind)
    problem.batch.advantages[:] = 0
    engine, report = update(sf.TRPO(), problem)
    size = problem.architecture.spans[ACTOR].stop
    assert engine.parameters(ACTOR).tobytes() == problem.old[:size].tobytes()
    assert (engine.parameters()[size:] != problem.old[size:]).all()
    assert report.rejected
    assert np.isfinite(report).all()


def test_an_environment_with_no_reward_leaves_finite_weights():
    run = train(lambda: Constant(reward=0.0), sf.TRPO(), steps=5000)
    assert np.isfinite(weights(run.policy)).all()
    assert run.policy.log_prob([0], 1) == pytest.approx(np.log(0.5))


@each_kind
def test_every_actor_parameter_moves(kind):
    # Parameters are told apart by place, not by name, so no layer can be taken for the critic's.
    problem = small_problem(kind)
    engine, _ = update(sf.TRPO(learning_rate=0), problem)
    moved, size = engine.parameters() != problem.old, problem.architecture.spans[ACTOR].stop
    assert moved[:size].all()
    assert not moved[size:].any()


@given(oracle.problems(trunk=False))
def test_the_critics_fit_is_adam_on_the_squared_error(problem):
    architecture, old, _, batch = problem
    flat = oracle.tensor(old).requires_grad_()
    adam = torch.optim.Adam([flat], lr=1e-3, eps=1e-5)
    cuts = make_minibatches(len(batch.targets), 70, np.random.default_rng(0))
    for rows in np.split(cuts.order, cuts.edges[1:-1]):
        adam.zero_grad()
        values = oracle.values(architecture, flat, batch.observations.rows(rows))
        torch.nn.functional.mse_loss(values, oracle.tensor(batch.targets[rows])).backward()
        adam.step()
    engine = CompiledEngine(architecture, old)
    engine.epoch(batch, value_losses(batch.experience()), cuts, oracle.rates(1.0, 1e-3))
    oracle.assert_close(engine.parameters() - old, flat.detach().numpy() - old, 1e-2)


def test_fitting_the_critic_on_another_thread_changes_nothing():
    architecture = DenseArchitecture(18, (Head(HeadKind.GAUSSIAN, 6),), sf.MLP())
    problem, trpo = oracle.random_problem(architecture, 2000, seed=0), completed(sf.TRPO())
    in_turn = CompiledEngine(architecture, problem.old)
    trpo._trust_region_step(in_turn, problem.batch.experience(), trpo.target_kl, (-np.inf, np.inf))
    trpo._fit_critic(
        in_turn,
        problem.batch.experience(),
        AlgorithmState(np.random.default_rng(0)),
        trpo.learning_rate,
    )
    for _ in range(5):
        assert update(trpo, problem)[0].parameters().tobytes() == in_turn.parameters().tobytes()


def kl_from(collected):
    """The mean KL from a rollout's policy, in its states, as a function of the new weights."""
    before, raw = collected.policy._state, collected.rollout.observations
    _, mean, variance = before.normaliser.moments
    features = np.clip((raw - mean) / np.sqrt(variance + 1e-8), -10, 10)
    kl, actor = kl_from_old(before.architecture, before.parameters, features)
    return lambda new: kl(oracle.tensor(new[: len(actor)])).item()


@pytest.mark.parametrize("env", ["Walker2d-v5", "CartPole-v1"])
def test_every_step_of_a_real_run_is_within_its_trust_region(env):
    seen, trpo = Recorder(), sf.TRPO(target_kl="linear:0.05:0.005", cg_damping=0.003, n_steps=64)
    train(env, trpo, preset="paper", steps=15_000, hooks=seen)
    pairs = [(a, b) for a, b in pairwise(seen.events) if isinstance(b, sf.UpdateEvent)]
    for collected, updated in pairs:
        measured = kl_from(collected)(weights(updated.policy))
        delta = 0.05 - 0.045 * (collected.steps - len(collected.rollout)) / 15_000
        assert measured <= delta
        assert updated.metrics["target_kl"] == pytest.approx(delta)
        assert updated.metrics["kl"] == pytest.approx(measured, abs=1e-6)
    assert len(pairs) > 25
    assert seen.metric("backtracks").any()
    assert (seen.metric("actual_improvement") > 0).sum() > 20


@pytest.mark.parametrize("ceiling", [{}, {"max_std_ratio": 0.1}], ids=["its own", "far below"])
def test_the_default_recipe_stays_within_its_trust_region_ceiling_and_all(ceiling):
    seen = Recorder()
    run = train("Hopper-v5", sf.TRPO(n_steps=32, **ceiling), steps=8_000, hooks=seen)
    pairs = [(a, b) for a, b in pairwise(seen.events) if isinstance(b, sf.UpdateEvent)]
    for collected, updated in pairs:
        measured = kl_from(collected)(weights(updated.policy))
        assert measured <= updated.metrics["target_kl"]
        assert updated.metrics["kl"] == pytest.approx(measured, abs=1e-6)
    assert seen.metric("rejected").mean() < 0.1
    log_std = run.policy.torch_module().log_std.detach().numpy()
    assert log_std.max() < run.settings["log_std_init"] - 0.4  # The ceiling has brought it down.


def test_recomputed_advantages_are_those_of_the_fitted_critic(monkeypatch):
    step, checked = sf.TRPO._trust_region_step, []

    def watched(trpo, engine, experience, *limits):
        used = experience.channels[REWARD]
        fresh = recompute_advantages(engine, experience, "gae").channels[REWARD]
        is_stale = np.allclose(used.targets - used.advantages, used.old_values, atol=1e-4)
        checked.append([np.array_equal(used.advantages, fresh.advantages), is_stale])
        return step(trpo, engine, experience, *limits)

    monkeypatch.setattr(sf.TRPO, "_trust_region_step", watched)
    train("Pendulum-v1", sf.TRPO(recompute_advantage=True, n_steps=25), steps=600, norm_obs=False)
    assert checked == [[True, False]] * 3
