"""Thousands of environments are stepped and counted by arrays, with no Python for each."""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AutoresetMode, VectorEnv
from helpers.compiled_envs import Cart
from helpers.runs import Recorder, shaken, train

import surefoot as sf
from surefoot.engines.compiled import engine
from surefoot.policy import actor as actor_module
from surefoot.policy.actor import Actor
from surefoot.rollout.audit import Audit
from surefoot.rollout.buffer import SegmentEnd
from surefoot.rollout.collector import Steps
from surefoot.rollout.vector import BatchedGymEnv, VectorCollector
from surefoot.training import checkpoints

LENGTH = 3


class Fleet(VectorEnv):
    """Copy i first starts at the age i % 3, and its episodes end at 3, by a time limit if i is odd.

    Only those with i % 4 < 2 tell their fuel, which is their age. The age's choice is masked.
    """

    single_observation_space = Dict(age=Discrete(LENGTH + 1), name=Box(0, np.inf, ()))
    single_action_space = Tuple([Discrete(LENGTH + 1), Box(-1, 1, (2,))])

    def __init__(self, size, mode, as_objects=False):
        self.num_envs, self.metadata = size, {"autoreset_mode": mode}
        self.mode, self.as_objects, self.names = mode, as_objects, np.arange(size)

    def observe(self):
        return {"name": self.names.astype(float), "age": self.ages.copy()}

    def info(self):
        info = {
            "action_mask": np.arange(LENGTH + 1) != self.ages[:, None],
            "is_success": self.names % 4 == 0,
            "fuel": self.ages.copy(),
        }
        if self.as_objects:
            info = {key: list(values) for key, values in info.items()}
        return info | {"_fuel": self.names % 4 < 2}

    def reset(self, *, seed=None, options=None):
        self.ages = (
            np.where(options["reset_mask"], 0, self.ages) if options else self.names % LENGTH
        )
        return self.observe(), self.info()

    def step(self, actions):
        assert ((actions[0] != self.ages) | (self.ages == LENGTH)).all()
        self.ages = (self.ages + 1) % (LENGTH + 1)
        over, is_odd, final = self.ages == LENGTH, self.names % 2 == 1, {}
        if self.mode == AutoresetMode.SAME_STEP:
            seen = self.observe()
            if self.as_objects:
                seen = [{key: part[i] for key, part in seen.items()} for i in self.names]
            final = {"final_obs": seen, "final_info": self.info()}
            self.ages[over] = 0
        rewards = np.ones(self.num_envs)
        return self.observe(), rewards, over & ~is_odd, over & is_odd, self.info() | final


@pytest.mark.parametrize("as_objects", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_copy_gets_its_own_ends_masks_and_infos(mode, as_objects):
    seen, env = Recorder(), Fleet(12, mode, as_objects)
    train(env, sf.PPO(n_steps=8), steps=96, norm_obs=False, info_keys=["fuel"], hooks=seen)
    (rollout,) = seen.rollouts
    ages, names = rollout.observations.T
    np.testing.assert_array_equal(names, rollout.segment_envs.repeat(rollout.segment_sizes))
    np.testing.assert_array_equal(rollout.masks, np.arange(LENGTH + 1) != ages[:, None])
    np.testing.assert_array_equal(rollout.infos["fuel"], np.where(names % 4 < 2, ages + 1, np.nan))

    last = rollout.segment_ends - 1
    np.testing.assert_array_equal(rollout.final_observations.sum(1), (ages + 1 + names)[last])
    cause = np.where(names % 2, SegmentEnd.TRUNCATED, SegmentEnd.TERMINATED)
    np.testing.assert_array_equal(rollout.segment_causes, (cause * (ages == LENGTH - 1))[last])
    ends = np.flatnonzero(ages == LENGTH - 1)
    assert len(ends) == rollout.ends_an_episode().sum() > 24
    np.testing.assert_array_equal(rollout.successes[ends], names[ends] % 4 == 0)


class PythonCounter(sf.Hook):
    """Counts Python's calls and lines in two rounds. A loop need not call anything."""

    count = updates = 0

    def trace(self, frame, event, argument):
        self.count += 1
        return self.trace

    def on_start(self, event):
        self.earlier = sys.gettrace()

    def on_update(self, event):
        self.updates += 1
        sys.settrace(self.trace if self.updates in (2, 3) else self.earlier)

    def on_end(self, event):
        sys.settrace(self.earlier)


def python_in_two_rounds(env, size, n_episodes=None, cell=None, **settings):
    ppo = sf.PPO(n_steps=6, n_episodes=n_episodes, n_epochs=1, batch_size=None, max_kl_ratio=None)
    counter, network = (
        PythonCounter(),
        sf.MLP(actor_layers=[4], critic_layers=[4], cell=cell, hidden_size=cell and 4),
    )
    train(env, ppo, network=network, n_envs=size, steps=36 * size, hooks=counter, **settings)
    assert counter.count > 1000
    return counter.count


# Branches depend a little on the data. One line for each environment would add 1,008.
SLACK = 200


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environments_size_adds_no_python(mode):
    def count(size):
        settings = {"cell": "gru", "info_keys": ["fuel"]}
        make = partial(Fleet, size, mode)
        return python_in_two_rounds(make, size, eval_every=size, eval_episodes=8, **settings)

    assert count(512) <= count(8) + SLACK


@pytest.mark.parametrize("n_episodes", [None, 1])
def test_the_number_of_compiled_copies_adds_no_python(n_episodes, monkeypatch, tmp_path):
    # These two take a fixed share of the time. The snapshots after each round are counted.
    monkeypatch.setattr(Audit, "check", lambda *_: None)
    monkeypatch.setattr(checkpoints, "write_checkpoint", lambda path, state: None)

    def count(size):
        env = partial(Cart, edge=0.7)
        return python_in_two_rounds(
            env, size, n_episodes, info_keys=["x"], out=tmp_path / str(size)
        )

    assert count(512) <= count(8) + SLACK


@pytest.mark.parametrize("cell", [None, "lstm"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_acting_in_blocks_on_threads_gives_the_bits_of_single_rows(
    cell, deterministic, monkeypatch
):
    make = partial(Fleet, 150, AutoresetMode.NEXT_STEP)
    state = shaken(train(make, network=sf.MLP(cell=cell), steps=150).policy)._state

    def rollout(least_work, threads):
        monkeypatch.setattr(actor_module, "LEAST_WORK_FOR_BLOCKS", least_work)
        collector = VectorCollector(BatchedGymEnv(make(), ()), np.random.SeedSequence(0))
        actor = Actor(state, threads=threads)
        buffer = collector.collect(actor, Steps({0: 900}, deterministic=deterministic))
        assert ("engine" in vars(actor)) == (least_work == 0)
        return buffer.actions

    monkeypatch.setattr(engine, "LEAST_WORK_TO_SHARE", 0)
    by_row = rollout(np.inf, 1)
    np.testing.assert_array_equal(rollout(0, 1), by_row)
    np.testing.assert_array_equal(rollout(0, 3), by_row)


def test_acting_in_blocks_tells_apart_logits_that_a_softmax_would_round_together(monkeypatch):
    monkeypatch.setattr(actor_module, "LEAST_WORK_FOR_BLOCKS", 0)
    env = Fleet(30, AutoresetMode.SAME_STEP)
    state = train(env, steps=30).policy._state
    state = replace(state, parameters=state.parameters * np.float32(1e-4))

    actor = Actor(state)
    collector = VectorCollector(BatchedGymEnv(env, ()), np.random.SeedSequence(0))
    buffer = collector.collect(actor, Steps({0: 90}, deterministic=True))
    act, by_row = actor.bind(buffer.observation_rows(slice(None)), None)
    act(0, len(buffer))
    assert (by_row[:, 0] > 1).any()  # A tie would give the first allowed choice, 0 or 1.
    np.testing.assert_array_equal(buffer.actions[:, 0], by_row[:, 0])
