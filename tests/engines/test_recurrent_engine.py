"""Recurrent cells in both engines: against PyTorch's own GRU and LSTM, and against autograd."""

import math

import numpy as np
import pytest
import torch
from helpers import oracle
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot.algorithms.advantages import first_rows, unroll_segments
from surefoot.algorithms.epochs import make_sequence_minibatches, sequence_starts
from surefoot.engines.architecture import ACTOR, CRITIC, DenseArchitecture
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.networks import MLP
from surefoot.engines.torch import engine as torch_engine
from surefoot.engines.torch.engine import TorchEngine
from surefoot.maths.distributions import Head, HeadKind

OBJECTIVE = oracle.Objective(kl_coef=0.7, ent_coef=0.1, vf_coef=0.5, normalize_advantage=True)


def recurrent(cell, size, length, layers, heads, inputs, critic_only):
    shape = {"actor_layers": layers, "critic_layers": layers[:1], "sequence_length": length}
    network = MLP(cell=cell, hidden_size=size, **shape)
    return DenseArchitecture(inputs + critic_only, tuple(heads), network, critic_only)


architectures = st.builds(
    recurrent,
    st.sampled_from(["gru", "lstm"]),
    st.integers(1, 40) | st.sampled_from([32, 64]),
    st.integers(1, 30),
    st.lists(st.integers(1, 40), max_size=2),
    st.lists(st.builds(Head, st.sampled_from(HeadKind), st.integers(1, 9)), min_size=1, max_size=2),
    st.integers(1, 20),
    st.integers(0, 2),
)
problems = st.builds(
    oracle.random_sequences,
    architectures,
    st.lists(st.integers(1, 40), min_size=1, max_size=6),
    st.integers(0, 2**31),
    st.booleans(),
)
few = settings(max_examples=30)


def pytorchs_own(architecture, flat, part, numbers, state):
    """h at each step of one sequence, and the last state, from nn.GRU or nn.LSTM."""
    named, network = architecture.split(flat), architecture.network
    inputs = named[f"{part}.cell.input.weight"].shape[1]
    cell = getattr(torch.nn, network.cell.upper())(inputs, network.hidden_size)
    cell.load_state_dict(
        {
            f"{kind}_{theirs}_l0": torch.tensor(named[f"{part}.cell.{ours}.{kind}"])
            for kind in ("weight", "bias")
            for theirs, ours in (("ih", "input"), ("hh", "hidden"))
        }
    )
    first = torch.tensor(state).reshape(-1, 1, network.hidden_size)
    with torch.no_grad():
        x = torch.tensor(numbers[:, :inputs])
        h, last = cell(x, tuple(first) if network.cell == "lstm" else first[0])
    return h.numpy(), torch.cat(tuple(last), dim=-1).ravel().numpy()


@oracle.each_engine
@few
@given(problems)
def test_a_cell_is_pytorchs(Engine, problem):
    architecture, old, _, batch = problem
    engine, ends, size = (
        Engine(architecture, old),
        batch.segment_ends,
        architecture.network.hidden_size,
    )
    firsts = first_rows(ends)
    for part, expected in ((ACTOR, batch.old.outputs), (CRITIC, batch.old_values[:, None])):
        first = batch.states[part][firsts]
        outputs, states, finals = unroll_segments(engine, part, batch.observations, ends, first)
        np.testing.assert_allclose(outputs, expected, 1e-4, 1e-4)
        for k, rows in enumerate(map(slice, firsts, ends)):
            h, last = pytorchs_own(
                architecture, old, part, batch.observations.numbers[rows], first[k]
            )
            np.testing.assert_allclose(states[rows][1:, :size], h[:-1], atol=2e-5)
            np.testing.assert_allclose(finals[k], last, atol=2e-5)


def assert_same_gradients(problem):
    architecture, _, new, batch = problem
    engines, terms = (CompiledEngine, TorchEngine), OBJECTIVE.terms(batch)
    ours, autograds = (Engine(architecture, new).gradient(batch, terms) for Engine in engines)
    assert ours[0] == pytest.approx(autograds[0], rel=5e-4, abs=5e-5)
    for name, expected in architecture.split(autograds[1]).items():
        oracle.assert_close(architecture.split(ours[1])[name], expected, 1e-3)


@few
@given(problems)
def test_backpropagation_through_time_is_autograds(problem):
    assert_same_gradients(problem)


@pytest.mark.parametrize(("cell", "length"), [("gru", 50), ("lstm", 700)])
def test_more_steps_than_one_group_holds(cell, length):
    architecture = recurrent(cell, 5, length, [], [Head(HeadKind.GAUSSIAN, 2)], 3, 0)
    assert_same_gradients(oracle.random_sequences(architecture, [300, 730, 7, 200], seed=0))


def test_a_gradient_goes_back_to_the_start_of_its_sequence_and_no_further():
    architecture = recurrent("gru", 8, 4, [], [Head(HeadKind.GAUSSIAN, 1)], 8, 0)
    _, old, _, batch = oracle.random_sequences(architecture, [8], seed=0)
    observations = batch.observations._replace(numbers=np.eye(8, dtype=np.float32))
    batch = batch._replace(observations=observations, advantages=np.eye(8, dtype=np.float32)[6])
    _, gradient = CompiledEngine(architecture, old).gradient(batch, oracle.Objective().terms(batch))
    by_step = architecture.split(gradient)["actor.cell.input.weight"].any(axis=0)
    assert np.flatnonzero(by_step).tolist() == [4, 5, 6]


@oracle.each_engine
def test_the_sequences_give_the_policy_and_the_values_of_the_whole_segments(Engine):
    architecture = recurrent("lstm", 9, 5, [7], [Head(HeadKind.CATEGORICAL, 3)], 4, 1)
    _, old, _, batch = oracle.random_sequences(architecture, [23, 1, 12], seed=1, masked=True)
    cuts = make_sequence_minibatches(batch.starts, 10, np.random.default_rng(0), 2)
    batch, objective = batch._replace(targets=batch.old_values), oracle.Objective(clip_range=1e-5)
    report = Engine(architecture, old).epoch(
        batch, objective.terms(batch), cuts, oracle.rates(0.0, 0.0)
    )
    assert report.means["clip_fraction"] == 0
    assert max(abs(report.means["kl"]), report.means[CRITIC]) < 1e-6


def test_a_sequence_may_span_the_torch_engines_blocks(monkeypatch):
    architecture = recurrent("lstm", 4, 9, [], [Head(HeadKind.GAUSSIAN, 1)], 2, 0)
    _, old, _, batch = oracle.random_sequences(architecture, [11, 3, 8], seed=2)
    monkeypatch.setattr(torch_engine, "BLOCK_NUMBERS", 2 * 7)
    engine, ends = TorchEngine(architecture, old), batch.segment_ends
    first = batch.states[CRITIC][first_rows(ends)]
    values = unroll_segments(engine, CRITIC, batch.observations, ends, first).outputs
    np.testing.assert_allclose(values[:, 0], batch.old_values, atol=1e-6)


@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=9),
    st.integers(1, 50),
    st.integers(1, 200),
    st.integers(1, 3),
)
def test_minibatches_hold_whole_sequences_and_each_step_once_an_epoch(
    lengths, length, size, epochs
):
    ends, count = np.cumsum(lengths), sum(lengths)
    starts = sequence_starts(ends, length)
    assert starts.sum() == sum(math.ceil(n / length) for n in lengths)
    assert starts[first_rows(ends)].all()
    order, edges = make_sequence_minibatches(starts, size, np.random.default_rng(0), epochs)
    assert (np.sort(order.reshape(epochs, count)) == np.arange(count)).all()
    assert set(range(0, len(order) + 1, count)) <= set(edges)
    assert starts[order[edges[:-1]]].all()
    assert (starts[order[1:]] | (np.diff(order) == 1)).all()
    assert 0 < np.diff(edges).min() <= np.diff(edges).max() <= 1.5 * size + length
