"""All collectors have one interface, which training, evaluation and demonstrations use."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers.envs import Constant
from helpers.runs import Recorder, train

import surefoot as sf
from surefoot.envs.calls import call_env
from surefoot.envs.factory import make_factory
from surefoot.policy.actor import Actor
from surefoot.policy.function import FunctionActor
from surefoot.rollout import choice, collector
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer, SegmentEnd
from surefoot.rollout.collector import Collector, EnvGroup, Episodes, Steps, noise_generator
from surefoot.rollout.evaluation import Evaluator


class Lever(Constant):
    """Each episode is one step, which pays its action."""

    def __init__(self):
        super().__init__(length=1)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


class LeverCollector(Collector):
    """Plays all its episodes with one call of the actor, and never steps an environment."""

    episodes_at_once = 4

    def __init__(self, group):
        self.envs, self.rng = group.envs, np.random.default_rng(group.seeds[min(group.envs)])

    def seed_episodes(self, actor, episodes):
        self.rng = noise_generator(episodes.seeds[0])

    def collect(self, actor, until):
        envs = np.repeat(list(until.by_env), until.episodes or list(until.by_env.values()))
        buffer, tracker = RolloutBuffer.allocate(actor, len(envs)), EpisodeTracker(max(envs) + 1)
        raw, states = buffer.observation_rows(slice(None)), tracker.actor_states(actor)
        rng = None if until.deterministic else self.rng
        act, env_actions = actor.bind_rollout(raw, rng, buffer.actions, states, until.seeded)
        actor.check(raw, act(0, len(envs)))
        buffer.rewards[:] = env_actions[:, 0]
        ends = np.full(len(envs), SegmentEnd.TERMINATED)
        buffer.end_segments(envs, np.arange(len(envs)), ends, raw.numbers, raw.pixels)
        buffer.keep_rows(slice(None))
        tracker.record(buffer, actor.observations)
        return buffer

    def call(self, call):
        return [call_env(env, call) for env in self.envs.values()]

    def snapshots(self):
        return {}

    def restore(self, actor, snapshots, calls):
        return []


def test_one_entry_adds_a_collector_that_trains_evaluates_and_demonstrates(monkeypatch):
    monkeypatch.setattr(choice, "COLLECTORS", [LeverCollector, *choice.COLLECTORS])
    env, eval_env, seen = Lever(), Lever(), Recorder()
    job = {"steps": 4000, "eval_every": 2000, "eval_env": eval_env, "hooks": seen}
    policy = train(env, sf.PPO(n_steps=100), **job).policy
    means = [event.rollout.rewards.mean() for event in seen.of(sf.RolloutEvent)]
    assert means[0] < 0.7 < means[-1]
    assert [event.evaluation.returns for event in seen.of(sf.EvaluationEvent)] == [[1] * 10] * 2
    assert sf.evaluate(policy, eval_env, episodes=6).returns == [1] * 6
    clone = sf.imitate(env, lambda _: 0, steps=100, verbose=False)
    assert sf.evaluate(clone, eval_env).mean == 0
    assert eval_env.total_steps == 0


@pytest.fixture(scope="module")
def policy():
    return train("CartPole-v1", steps=100, compile_env=False).policy._state


def evaluator_of(make):
    factory = make_factory(make, {})
    return Evaluator(factory, [factory.make()])


CARTPOLES = [partial(gym.make, "CartPole-v1"), partial(gym.make_vec, "CartPole-v1", 3, "sync")]


@pytest.mark.parametrize("make", CARTPOLES)
def test_seeded_episodes_come_in_bounded_buffers_whose_size_changes_nothing(
    make, policy, monkeypatch
):
    actor, until = Actor(policy), Episodes(range(7), deterministic=False, max_steps=20)
    whole = [episode[:3] for episode in evaluator_of(make).play(actor, until)]
    assert {capped for *_, capped in whole} == {True, False}

    monkeypatch.setattr(collector, "BYTES_AT_ONCE", 9 * 4 * 8)  # nine observations
    assert [episode[:3] for episode in evaluator_of(make).play(actor, until)] == whole
    assert max(map(len, evaluator_of(make).collector.collect_episodes(actor, until))) == 9


@pytest.mark.parametrize("make", CARTPOLES)
@pytest.mark.parametrize("only_labels", [False, True])
def test_a_function_acts_or_labels_the_policys_steps(make, only_labels, policy):
    def lean(observation):
        assert observation.dtype == np.float32
        return int(observation[2] > 0)

    factory = make_factory(make, {})
    group = EnvGroup(factory, {0: factory.make()}, {0: np.random.SeedSequence(0)})
    actor = FunctionActor(policy, lean, only_labels=only_labels)
    buffer = choice.make_collector(group).collect(actor, Steps({0: 300}))
    np.testing.assert_array_equal(buffer.actions[:, 0], buffer.observations[:, 2] > 0)
    pushed_right = np.diff(buffer.observations[:, 1]) > 0
    obeyed = np.delete(pushed_right == buffer.actions[:-1, 0], buffer.segment_ends[:-1] - 1)
    assert obeyed.all() != only_labels


def test_an_error_in_evaluation_names_the_episodes_seed():
    class FailsOnce(Constant):
        def reset(self, *, seed=None, options=None):
            self.reward = np.nan if seed == 12 else 1.0
            return super().reset(seed=seed)

    with pytest.raises(sf.EnvError, match="with seed 12, step 1: the reward is nan"):
        sf.evaluate(train(Constant, steps=10).policy, FailsOnce, seed=10)


def test_what_is_carried_between_rollouts_belongs_to_an_agent_in_an_environment(policy):
    buffer = RolloutBuffer.allocate(Actor(policy), 4)
    buffer.n_agents = 2
    buffer.segment_envs, buffer.segment_agents = np.array([[0, 0, 0, 1], [0, 1, 1, 1]])
    buffer.segment_is_first = np.array([False, False, True, False])
    by_seat = np.array([10, 11, 20, 21])
    assert buffer.carried_in(by_seat).tolist() == [10, 11, 0, 21]
    assert buffer.carried_out(by_seat, np.array([1, 2, 3, 4])).tolist() == [1, 3, 20, 4]
