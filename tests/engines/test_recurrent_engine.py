"""Recurrent cells in both engines: against PyTorch's own GRU and LSTM, and against autograd."""

import math

import numpy as np
import pytest
import torch
from helpers import oracle
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot.algorithms import sequences
from surefoot.engines.architecture import DenseArchitecture
from surefoot.engines.compiled import engine as compiled_engine
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.networks import MLP
from surefoot.engines.protocol import Batch, Memory, Objective, OptimizerConfig
from surefoot.engines.torch import engine as torch_engine
from surefoot.engines.torch.engine import TorchEngine
from surefoot.maths.distributions import Head, HeadKind

OBJECTIVE = Objective(kl_coef=0.7, ent_coef=0.1, vf_coef=0.5, normalize_advantage=True)


def recurrent(cell, size, length, layers, heads, inputs, critic_only):
    shape = {"actor_layers": layers, "critic_layers": layers[:1], "sequence_length": length}
    network = MLP(cell=cell, hidden_size=size, **shape)
    return DenseArchitecture(inputs + critic_only, tuple(heads), network, critic_only)


def random_problem(architecture, lengths, seed, masked=False):
    """Segments of these lengths, each from a random state."""
    rng, ends = np.random.default_rng(seed), np.cumsum(lengths)
    count = ends[-1]

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    old = normal(architecture.size)
    for part in architecture.split(old).values():
        part *= 1 / math.sqrt(part.shape[1]) if part.ndim == 2 else 0.3
    observations = oracle.as_observations(normal(count, architecture.inputs))
    if masked:
        masks = oracle.random_masks(architecture.heads, count, rng)
        observations = observations._replace(masks=masks)
    engine, first = TorchEngine(architecture, old), normal(2, len(ends), architecture.state_size)
    policy, actor = sequences.unroll_segments(engine.unroll_actor, observations, ends, first[0])
    values, critic = sequences.unroll_segments(engine.unroll_critic, observations, ends, first[1])
    actions, start = [], 0
    for head in architecture.heads:
        own, start = policy.outputs[:, start : start + head.size], start + head.size
        noisy = own + normal(*own.shape)
        choices = {HeadKind.GAUSSIAN: noisy, HeadKind.BERNOULLI: noisy > 0}
        actions.append(choices.get(head.kind, noisy.argmax(axis=1)[:, None]))
    starts = sequences.sequence_starts(ends, architecture.network.sequence_length)
    batch = Batch(
        observations=observations,
        actions=np.concatenate(actions, axis=1, dtype=np.float32),
        advantages=normal(count) + 0.5,
        targets=normal(count),
        segment_ends=ends,
        old_values=values,
        old=policy,
        old_parameters=old,
        memory=Memory(starts, actor, critic),
        **dict.fromkeys(("rewards", "terminated", "gamma", "gae_lambda", "final_observations")),
    )
    return oracle.Problem(architecture, old, old * (1 + 0.05 * normal(len(old))), batch)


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
    random_problem,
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
    firsts = sequences.first_rows(ends)
    for part, expected in (("actor", batch.old.outputs), ("critic", batch.old_values)):
        first = getattr(batch.memory, part).before[firsts]
        unroll = getattr(engine, f"unroll_{part}")
        outputs, states = sequences.unroll_segments(unroll, batch.observations, ends, first)
        np.testing.assert_allclose(getattr(outputs, "outputs", outputs), expected, 1e-4, 1e-4)
        for k, rows in enumerate(map(slice, firsts, ends)):
            h, last = pytorchs_own(
                architecture, old, part, batch.observations.numbers[rows], first[k]
            )
            np.testing.assert_allclose(states.before[rows][1:, :size], h[:-1], atol=2e-5)
            np.testing.assert_allclose(states.final[k], last, atol=2e-5)


def assert_same_gradients(problem):
    """After one step on the whole batch, Adam's first moment is a tenth of the gradient."""
    architecture, _, new, batch = problem
    cuts = sequences.make_sequence_minibatches(
        batch.memory.starts, None, np.random.default_rng(0), 1
    )
    engines = CompiledEngine(architecture, new), TorchEngine(architecture, new)
    reports = [
        engine.epoch(batch, cuts, OBJECTIVE, OptimizerConfig(0.0, 0.0)) for engine in engines
    ]
    np.testing.assert_allclose(reports[0].losses, reports[1].losses, rtol=5e-4, atol=5e-5)
    ours, autograds = (architecture.split(10 * e.optimizer.state().first) for e in engines)
    for name, expected in autograds.items():
        oracle.assert_close(ours[name], expected, 1e-3)
    for engine in engines:
        losses = engine.actor_losses(batch, OBJECTIVE)
        np.testing.assert_allclose(losses[:3], reports[0].losses[:3], rtol=5e-4, atol=5e-5)


@few
@given(problems)
def test_backpropagation_through_time_is_autograds(problem):
    assert_same_gradients(problem)


@pytest.mark.parametrize(("cell", "length"), [("gru", 50), ("lstm", 700)])
def test_more_steps_than_one_group_holds(cell, length):
    architecture = recurrent(cell, 5, length, [], [Head(HeadKind.GAUSSIAN, 2)], 3, 0)
    assert_same_gradients(random_problem(architecture, [300, 730, 7, 200], seed=0))


def test_a_gradient_goes_back_to_the_start_of_its_sequence_and_no_further():
    architecture = recurrent("gru", 8, 4, [], [Head(HeadKind.GAUSSIAN, 1)], 8, 0)
    _, old, _, batch = random_problem(architecture, [8], seed=0)
    observations = batch.observations._replace(numbers=np.eye(8, dtype=np.float32))
    batch = batch._replace(observations=observations, advantages=np.eye(8, dtype=np.float32)[6])
    _, gradient = CompiledEngine(architecture, old).loss_gradient(batch, Objective())
    by_step = architecture.split(gradient)["actor.cell.input.weight"].any(axis=0)
    assert np.flatnonzero(by_step).tolist() == [4, 5, 6]


@oracle.each_engine
def test_the_sequences_give_the_policy_and_the_values_of_the_whole_segments(Engine):
    architecture = recurrent("lstm", 9, 5, [7], [Head(HeadKind.CATEGORICAL, 3)], 4, 1)
    _, old, _, batch = random_problem(architecture, [23, 1, 12], seed=1, masked=True)
    cuts = sequences.make_sequence_minibatches(batch.memory.starts, 10, np.random.default_rng(0), 2)
    batch, objective = batch._replace(targets=batch.old_values), Objective(clip_range=1e-5)
    losses = (
        Engine(architecture, old).epoch(batch, cuts, objective, OptimizerConfig(0.0, 0.0)).losses
    )
    assert losses.clip_fraction == 0
    assert max(abs(losses.kl), losses.value_loss) < 1e-6


def test_a_sequence_may_span_the_torch_engines_blocks(monkeypatch):
    architecture = recurrent("lstm", 4, 9, [], [Head(HeadKind.GAUSSIAN, 1)], 2, 0)
    _, old, _, batch = random_problem(architecture, [11, 3, 8], seed=2)
    monkeypatch.setattr(torch_engine, "BLOCK_NUMBERS", 2 * 7)
    values, _ = sequences.unroll_critic_again(TorchEngine(architecture, old), batch, batch.memory)
    np.testing.assert_allclose(values, batch.old_values, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_a_second_thread_changes_no_bit(monkeypatch, optimizer):
    monkeypatch.setattr(compiled_engine, "LEAST_ROWS_TO_SHARE", 1)
    architecture = recurrent("gru", 20, 16, [9], [Head(HeadKind.GAUSSIAN, 2)], 5, 0)
    _, _, new, batch = random_problem(architecture, [100, 60, 200], seed=3)
    cuts = sequences.make_sequence_minibatches(batch.memory.starts, 40, np.random.default_rng(0), 3)
    results = []
    for spare_core in (False, True):
        engine = CompiledEngine(architecture, new, optimizer=optimizer, spare_core=spare_core)
        engine.epoch(batch, cuts, OBJECTIVE, OptimizerConfig(1e-3, 1e-3))
        results.append(engine.parameters())
    np.testing.assert_array_equal(*results)
    assert (results[0] != new).all()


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
    starts = sequences.sequence_starts(ends, length)
    assert starts.sum() == sum(math.ceil(n / length) for n in lengths)
    assert starts[sequences.first_rows(ends)].all()
    order, edges = sequences.make_sequence_minibatches(
        starts, size, np.random.default_rng(0), epochs
    )
    assert (np.sort(order.reshape(epochs, count)) == np.arange(count)).all()
    assert set(range(0, len(order) + 1, count)) <= set(edges)
    assert starts[order[edges[:-1]]].all()
    assert (starts[order[1:]] | (np.diff(order) == 1)).all()
    assert 0 < np.diff(edges).min() <= np.diff(edges).max() <= 1.5 * size + length
