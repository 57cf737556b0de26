"""The compiled engine's threads share the work, and change no result."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import oracle
from helpers.runs import train, weights

import surefoot as sf
from surefoot.algorithms.epochs import make_minibatches
from surefoot.engines.architecture import ACTOR, CRITIC, DenseArchitecture
from surefoot.engines.compiled import engine as compiled_engine
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.maths.distributions import Head, HeadKind

HEADS = (Head(HeadKind.GAUSSIAN, 3),)
SMALL = DenseArchitecture(5, HEADS, sf.MLP(actor_layers=[9], critic_layers=[7]))
LOSS = oracle.Objective(clip_range=0.2, vf_coef=0.5, normalize_advantage=True)


@pytest.fixture
def _share_everything(monkeypatch):
    monkeypatch.setattr(compiled_engine, "LEAST_WORK_TO_SHARE", 0)


@pytest.mark.usefixtures("_share_everything")
@pytest.mark.parametrize("max_kl", [math.inf, 0.01])
@pytest.mark.parametrize(("optimizer", "size"), [("adam", 8), ("soap", 8), ("soap", 2000)])
def test_helpers_take_tasks_and_change_no_result(optimizer, size, max_kl, monkeypatch):
    _, old, _, batch = oracle.random_problem(SMALL, 20_000, seed=5)
    cuts = make_minibatches(20_000, size, np.random.default_rng(0))
    batch.targets[cuts.order[100]] = np.nan
    given = batch, LOSS.terms(batch, max_kl), cuts, oracle.rates(1e-4, 1e-3, 0.5)
    alone, helped = (CompiledEngine(SMALL, old, optimizer=optimizer, threads=n) for n in (1, 3))
    submit, helpings = helped._helpers.submit, []
    monkeypatch.setattr(helped._helpers, "submit", lambda *call: helpings.append(submit(*call)))

    # Helpers get tasks only while the system runs them, so go on until they have had some.
    epochs = tasks = 0
    while epochs < 5 or (tasks < 10 and epochs < 60_000):
        np.testing.assert_equal(helped.epoch(*given), alone.epoch(*given))
        tasks += sum(helping.result(timeout=60) for helping in helpings)
        epochs += 1
        helpings.clear()
    assert tasks >= 10
    np.testing.assert_array_equal(helped.parameters(), alone.parameters())
    np.testing.assert_equal(helped.optimizer.state(), alone.optimizer.state())


def test_a_minibatch_of_many_shards_and_chunks_has_autograds_gradient():
    architecture = DenseArchitecture(5, HEADS, sf.MLP(actor_layers=[150, 120], activation="elu"))
    _, old, new, batch = oracle.random_problem(architecture, 2100, seed=0)
    engine, flat = CompiledEngine(architecture, new, threads=2), oracle.tensor(new).requires_grad_()
    whole = make_minibatches(2100, None, np.random.default_rng(0))
    report = engine.epoch(batch, LOSS.terms(batch), whole, oracle.rates(0.0, 0.0))
    total, terms = oracle.loss(architecture, flat, old, batch, LOSS)
    expected = oracle.gradient(total, flat)
    # After one step, Adam's first moment is a tenth of the gradient.
    oracle.assert_close(10 * engine.optimizer.state().first, expected)
    assert report.grad_norm == pytest.approx(np.linalg.norm(expected), rel=1e-4)
    np.testing.assert_allclose(list(report.means.values()), terms, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("count", [1, 64, 65, 7000])
@pytest.mark.parametrize("helpers", ["real", "prompt", "late"])
def test_sharing_the_rows_of_a_pass_changes_no_result(count, helpers, monkeypatch):
    _, old, _, batch = oracle.random_problem(SMALL, count, seed=6)
    direction = np.random.default_rng(0).standard_normal(SMALL.spans[ACTOR].stop)

    def results(engine):
        states = batch.observations
        product = engine.fisher_product(states)(direction)
        return engine.forward(CRITIC, states), engine.forward(ACTOR, states), product

    def submit(work):
        offer = Future()
        if helpers == "prompt":
            offer.set_result(work())
        return offer

    whole = results(CompiledEngine(SMALL, old))
    monkeypatch.setattr(compiled_engine, "LEAST_WORK_TO_SHARE", 0)
    alone, helped = results(CompiledEngine(SMALL, old)), CompiledEngine(SMALL, old, threads=4)
    if helpers != "real":
        monkeypatch.setattr(helped._helpers, "submit", submit)
    np.testing.assert_equal(results(helped), alone)
    np.testing.assert_equal(alone[:2], whole[:2])
    np.testing.assert_allclose(alone[2], whole[2], atol=1e-5 * np.abs(whole[2]).max())


def test_threads_can_share_an_engines_forward_pass():
    _, old, _, batch = oracle.random_problem(SMALL, 20_000, seed=6)
    engine, parts = CompiledEngine(SMALL, old), [slice(i, None) for i in range(200)]
    expected, _ = engine.forward(CRITIC, batch.observations)
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(partial(engine.forward, CRITIC), map(batch.observations.rows, parts))
    for part, (values, _) in zip(parts, found, strict=True):
        np.testing.assert_array_equal(values, expected[part])


def test_a_run_uses_every_core_unless_told_otherwise_and_ends_with_the_same_weights(monkeypatch):
    made, make = [], CompiledEngine.__init__

    def note(*given, threads=1, **settings):
        made.append(threads)
        make(*given, threads=threads, **settings)

    monkeypatch.setattr(CompiledEngine, "__init__", note)
    monkeypatch.setattr("surefoot.config.run.usable_cores", lambda: 6)
    results = []
    for workers in (1, None):
        env, ppo = gym.make_vec("Pendulum-v1", 16), sf.PPO(batch_size=2048, n_epochs=2)
        results.append(weights(train(env, ppo, steps=4500, workers=workers).policy))
        assert max(made) == (workers or 6)
    np.testing.assert_array_equal(*results)
