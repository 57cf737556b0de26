"""Any named networks under any list of terms: the compiled engine against the torch engine."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest
from helpers import oracle
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot.algorithms.advantages import (
    REWARD,
    Discounting,
    RewardChannel,
    first_rows,
    recompute_advantages,
)
from surefoot.algorithms.epochs import minibatches_of
from surefoot.engines.architecture import ACTOR, CRITIC, DenseArchitecture
from surefoot.engines.compiled import engine as compiled_engine
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.losses import KL, Entropy, Regression, Surrogate
from surefoot.engines.networks import MLP
from surefoot.engines.optimizers import OptimizerConfig, StepRule
from surefoot.engines.torch.engine import TorchEngine
from surefoot.maths.distributions import Head, HeadKind

NAMES = ACTOR, CRITIC, "cost_critic"
CONFIG = OptimizerConfig({name: StepRule(1e-3 * (1 + i), 0.5) for i, name in enumerate(NAMES)}, 0.5)


@dataclass(frozen=True)
class ThreeNetworks(DenseArchitecture):
    cells: tuple = ((None, 0),) * 3  # each network's kind and size
    third_reads_trunk: bool = True

    @cached_property
    def networks(self):
        actor, critic = DenseArchitecture.networks.func(self).values()
        encoder = critic.encoder if self.third_reads_trunk else None
        specs = actor, critic, critic._replace(layers=(5,), encoder=encoder)
        return {
            name: spec._replace(cell=cell, cell_size=size)
            for name, spec, (cell, size) in zip(NAMES, specs, self.cells, strict=True)
        }


def model(trunk=(), cells=((None, 0),) * 3, third_reads_trunk=True, kind=HeadKind.GAUSSIAN):
    layers = {"actor_layers": [9], "critic_layers": [], "shared_layers": trunk}
    network = MLP(cell="gru", sequence_length=7, **layers)
    heads = (Head(kind, 3),)
    return ThreeNetworks(6, heads, network, cells=tuple(cells), third_reads_trunk=third_reads_trunk)


def terms_for(batch, networks):
    """Two terms of a kind for each network, since nothing limits a list to one."""
    rng, terms = np.random.default_rng(0), []
    for name in networks:
        for k, weight in enumerate([0.3, 1.1]):
            targets = rng.standard_normal(len(batch.actions), np.float32)
            common = {"name": f"{name} {k}", "weight": weight, "standardise": bool(k)}
            if name == ACTOR:
                terms.append(Surrogate(advantages=targets, **common))
            else:
                terms.append(
                    Regression(network=name, targets=targets, old_values=targets, **common)
                )
    return terms + [KL(weight=0.7), Entropy(weight=-0.1)] * (ACTOR in networks)


cells = st.just((None, 0)) | st.tuples(st.sampled_from(["gru", "lstm"]), st.integers(1, 20))
models = st.builds(
    model,
    st.lists(st.integers(1, 40), max_size=2),
    st.just([(None, 0)] * 3) | st.lists(cells, min_size=3, max_size=3),
    st.booleans(),
    st.sampled_from(HeadKind),
)
lengths = st.lists(st.integers(1, 60), min_size=1, max_size=4) | st.just([300, 290])
problems = st.builds(oracle.random_sequences, models, lengths, st.integers(0, 2**31))
neighbours = st.sampled_from([NAMES, NAMES[:1], NAMES[:2], NAMES[1:], NAMES[2:]])


@given(problems, neighbours)
def test_the_gradient_of_any_terms_is_autograds(problem, networks):
    architecture, _, new, batch = problem
    engines = CompiledEngine(architecture, new), TorchEngine(architecture, new)
    ours, autograds = (engine.gradient(batch, terms_for(batch, networks)) for engine in engines)
    assert ours[0] == pytest.approx(autograds[0], rel=5e-4, abs=5e-5)
    oracle.assert_close(ours[1], autograds[1])
    for name in networks:
        given = name, batch.observations, batch.states[name], batch.starts
        for found, expected in zip(*(engine.forward(*given) for engine in engines), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


@settings(max_examples=25)
@given(problems, neighbours, st.sampled_from(["adam", "soap"]))
def test_an_epoch_steps_the_networks_that_its_terms_name(problem, networks, optimizer):
    architecture, _, new, batch = problem
    cuts, changes = minibatches_of(batch, 100, np.random.default_rng(0)), []
    for Engine in (CompiledEngine, TorchEngine):
        engine = Engine(architecture, new, optimizer=optimizer)
        engine.epoch(batch, terms_for(batch, networks), cuts, CONFIG)
        changes.append(engine.parameters() - new)
        moved = {name for name, span in architecture.spans.items() if changes[-1][span].any()}
        assert moved == set(networks)
    oracle.assert_close(*changes, 1e-2)


@settings(max_examples=25)
@given(problems, neighbours, st.sampled_from([1, 5, 40]))
def test_shards_add_up_and_threads_change_no_bit(problem, networks, shard_rows):
    architecture, _, new, batch = problem
    cuts, terms = (
        minibatches_of(batch, 100, np.random.default_rng(0), 2),
        terms_for(batch, networks),
    )

    def results(threads):
        engine = CompiledEngine(architecture, new, optimizer="soap", threads=threads)
        report = engine.epoch(batch, terms, cuts, CONFIG)
        means = [*report.means.values(), *engine.measure(batch, terms).values()]
        return [report.grad_norm, *means], engine.parameters() - new

    whole = results(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled_engine, "LEAST_WORK_TO_SHARE", 0)
        patch.setattr(compiled_engine, "LEAST_SHARD_ROWS", shard_rows)
        sharded = results(1)
        for threads in (2, 5):
            np.testing.assert_equal(results(threads), sharded)
    np.testing.assert_allclose(sharded[0], whole[0], rtol=1e-3, atol=1e-5)
    oracle.assert_close(sharded[1], whole[1], 1e-2)


def test_each_reward_channel_gets_the_advantages_of_its_own_rewards_and_critic():
    architecture, old, _, batch = oracle.random_sequences(model(), [3, 2], seed=0)
    rewards = {CRITIC: np.arange(5.0), "cost_critic": np.array([0.0, 7, 0, 1, 1])}
    whole_returns = Discounting(1.0, 1.0, terminated=np.array([0, 0, 1, 0, 1], bool))
    channels = {
        channel: RewardChannel(critic, rewards[critic], whole_returns)
        for channel, critic in ((REWARD, CRITIC), ("cost", "cost_critic"))
    }
    experience = batch.experience()._replace(
        channels=channels,
        final_observations=batch.observations.rows(first_rows(batch.segment_ends)),
    )
    found = recompute_advantages(CompiledEngine(architecture, old), experience, "gae").channels
    for channel, returns in ((REWARD, [3, 3, 2, 7, 4]), ("cost", [7, 7, 0, 2, 1])):
        critic = found[channel].critic
        values = oracle.features(architecture, oracle.tensor(old), batch.observations, critic)
        np.testing.assert_allclose(found[channel].targets, returns, atol=1e-5)
        np.testing.assert_allclose(found[channel].advantages, returns - values[:, 0].numpy(), 1e-4)
