"""The settings that follow when rewards come, and the bound on an update's KL."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers.envs import Constant, Cue
from helpers.runs import NARROW, Recorder, train, weights
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.maths.horizon import TRIED_HORIZONS, Horizon, misleading_horizon
from surefoot.policy.container import StoredData
from surefoot.rollout.buffer import RolloutBuffer, SegmentEnd
from surefoot.training.timing import Timing


class NowOrLater(gym.Env):
    """The first action takes 2 at once, or `later` at the last step."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(2)

    def __init__(self, later=15.0, terminates=True, steps=120):
        self.later, self.terminates, self.steps = later, terminates, steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.took = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t += 1
        self.took = int(action) if self.t == 1 else self.took
        over = self.t == self.steps
        reward = 2.0 * (self.took and self.t == 1) + self.later * (over and not self.took)
        observation = np.array([self.t / self.steps, self.took], np.float32)
        return observation, reward, over and self.terminates, over and not self.terminates, {}


def rollouts_of(episodes, steps):
    """One environment's episodes, each a list of rewards that a limit cuts, in rollouts."""
    rewards = np.concatenate(episodes)
    lengths = np.concatenate([1 + np.arange(len(episode)) for episode in episodes])
    is_last = np.append(lengths[1:] == 1, True)
    for start in range(0, len(rewards), steps):
        rows = slice(start, start + steps)
        ends = np.union1d(np.flatnonzero(is_last[rows]) + 1, len(rewards[rows]))
        cut = is_last[rows][ends - 1]
        buffer = RolloutBuffer(*[None] * 16)
        buffer.rewards, buffer.segment_ends = rewards[rows], ends
        buffer.segment_envs = buffer.segment_agents = np.zeros(len(ends), int)
        buffer.segment_causes = np.where(cut, SegmentEnd.TRUNCATED, SegmentEnd.ROLLOUT_ENDED)
        buffer.segment_is_first = lengths[rows][np.append(0, ends[:-1])] == 1
        buffer.lengths_so_far = lengths[rows][ends - 1]
        yield buffer


def timing_of(episodes, steps=1000):
    timing = Timing(1, None)
    for buffer in rollouts_of(episodes, steps):
        timing.observe(buffer, buffer.rewards)
    return timing


def paying(length, **by_step):
    rewards = np.zeros(length)
    for step, reward in by_step.items():
        rewards[int(step[1:]) - 1] = reward
    return rewards


@pytest.mark.parametrize("steps", [170, 1000])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (-1e-9, 0), (1e6, -3e6)])
def test_the_wait_is_the_time_since_the_start_or_the_last_large_reward(scale, offset, steps):
    once, thrice = paying(600, t600=1), paying(600, t100=1, t200=1, t300=1)
    for episode, wait in ((once, 600), (thrice, 100)):
        found = timing_of([scale * episode + offset] * 20, steps).horizon.wait
        assert found == pytest.approx(wait, rel=0.02)


def test_dense_rewards_leave_gamma_and_lambda_alone_even_with_heavy_tails():
    rng = np.random.default_rng(0)
    for draw in (rng.normal, rng.exponential, lambda size: np.ones(size)):
        timing = timing_of([draw(size=1000) for _ in range(100)])
        assert (timing.horizon.gamma, timing.horizon.gae_lambda(6)) == (0.995, 0.9)
        assert not timing.pays_at_limit


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 50), st.integers(0, 99))
def test_discounted_returns_are_whole_however_rollouts_cut_the_episodes(lengths, steps, seed):
    rng = np.random.default_rng(seed)
    episodes = [rng.normal(size=length) for length in lengths]
    gammas = [*(1 - 1 / TRIED_HORIZONS), 1]
    expected = [[np.polyval(episode[::-1], gamma) for gamma in gammas] for episode in episodes]
    found = timing_of(episodes, steps).stored().tensors["horizon.recent"]
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize(("later", "misleading"), [(15, 50), (2.5, 400), (1, 0)])
def test_a_horizon_misleads_if_it_prefers_the_smaller_sum(later, misleading):
    horizon = timing_of([paying(120, t1=2), paying(120, t120=later)] * 8).horizon
    assert horizon.misleading == misleading
    assert (later * horizon.gamma**119 > 2) == (later > 2)


def test_a_horizon_shorter_than_the_one_in_use_may_mislead():
    episodes = [paying(1000, t1=2), paying(1000, t120=15)] * 8
    assert timing_of(episodes).horizon.misleading == 0


def test_chance_does_not_make_a_horizon_mislead():
    rng = np.random.default_rng(0)
    for count in rng.integers(1, 65, 500):
        assert misleading_horizon(rng.normal(size=(count, 8)), rng.normal(size=count), 0.97) == 0


@pytest.mark.parametrize(
    ("env", "gamma"),
    [
        (lambda: NowOrLater(steps=16), 0.995),
        (lambda: NowOrLater(steps=16, terminates=False), 0.97),
        (lambda: Constant(length=40, terminates=True), 1 - 1 / 40),
        (lambda: gym.wrappers.TimeLimit(Constant(length=40, terminates=True), 40), 0.995),
        (lambda: gym.wrappers.TimeLimit(gym.make("Blackjack-v1"), 30), 0.97),  # of varied lengths
    ],
)
def test_a_task_of_a_fixed_length_is_hardly_discounted(env, gamma):
    train(env, sf.PPO(n_steps=64), steps=512, hooks=(seen := Recorder()))
    assert seen.metric("gamma")[-1] == pytest.approx(gamma)


def test_only_a_checkpoint_from_before_that_rule_goes_on_without_it():
    (buffer,) = rollouts_of([np.ones(10)] * 3, 30)
    buffer.segment_causes[:] = SegmentEnd.TERMINATED
    older = Timing(1, None).stored()
    del older.header["horizon"]["shortest"]
    unbegun = StoredData({}, {})
    for stored, gamma in ((Timing(1, None).stored(), 0.995), (unbegun, 0.995), (older, 0.97)):
        timing = Timing(1, None)
        timing.restore(stored)
        timing.observe(buffer, buffer.rewards)
        assert timing.horizon.gamma == gamma


def test_the_bounds_hold_whatever_was_seen():
    horizon = Horizon(10**9, 10**9, 1e9, 1e9)
    assert (horizon.gamma, horizon.gae_lambda(1), Horizon().gamma) == (0.9999, 0.995, 0.97)


@pytest.mark.parametrize(
    ("episode", "pays"),
    [
        (paying(600, t600=-1), True),
        (paying(3, t3=1), True),
        (paying(600, t600=5) + 0.1 * np.sin(np.arange(600)), True),
        (paying(600, t599=-1), False),
        (np.full(5, 0.1), False),
        (np.arange(50.0), False),
    ],
)
def test_a_limit_ends_the_task_only_if_it_pays(episode, pays):
    assert timing_of([episode] * 9).pays_at_limit is pays


@pytest.mark.parametrize(("finite_horizon", "value"), [("auto", 10), (True, 2.63)])
def test_a_finite_horizon_has_no_value_after_the_limit(finite_horizon, value):
    """With reward 1, γ 0.9 and 5 steps, the mean return from a step is 2.63. Without end, 10."""
    ppo = sf.PPO(gamma=0.9, gae_lambda=1, finite_horizon=finite_horizon, n_steps=50)
    policy = train(Constant, ppo, steps=12_000).policy
    assert policy.value(Constant().observe()) == pytest.approx(value, rel=0.05)


@pytest.mark.parametrize("kwargs", [{}, {"terminates": False}])
def test_the_default_waits_for_the_larger_reward(kwargs, capsys):
    def limited():
        return gym.wrappers.TimeLimit(NowOrLater(**kwargs), 120)

    run = train(limited, steps=12_000, verbose=True)
    assert sf.evaluate(run.policy, limited, episodes=1).mean == 15
    assert "Gamma ended at 0.99" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "longest"),
    [({}, 6144), ({"max_rollout_steps": 5000}, 4096), ({"n_steps": 256}, 2048)],
)
def test_rollouts_grow_to_hold_rare_rewards_unless_their_length_is_given(given, longest):
    seen, ppo = Recorder(), sf.PPO(n_epochs=1, **given)
    train(
        lambda: NowOrLater(steps=600),
        ppo,
        network=NARROW,
        steps=256 + 3 * 2048 + 12_288,
        hooks=seen,
    )
    assert [len(seen.rollouts[index]) for index in (1, -1)] == [2048, longest]


def test_a_resumed_run_has_the_same_statistics(tmp_path):
    class Stop(sf.Hook):
        def on_update(self, event):
            if event.steps > 1500:
                event.stop()

    options = {"algorithm": sf.PPO(n_steps=50, n_epochs=1), "steps": 4000}
    whole = train(lambda: NowOrLater(2.5, terminates=False), network=NARROW, **options)
    train(
        lambda: NowOrLater(2.5, terminates=False),
        network=NARROW,
        **options,
        out=tmp_path,
        hooks=Stop(),
    )
    resumed = sf.resume(tmp_path, env=lambda: NowOrLater(2.5, terminates=False), verbose=False)
    assert np.array_equal(weights(whole.policy), weights(resumed.policy))


def kl_at_the_choices(seen):
    """KL(π_old ‖ π) of each update, from the policies themselves, at `Cue`'s one choice."""
    for rollout, update in zip(seen.of(sf.RolloutEvent), seen.of(sf.UpdateEvent), strict=True):
        choices = rollout.rollout.masks.sum(axis=1) > 1
        observations, masks = rollout.rollout.observations[choices], rollout.rollout.masks[choices]
        first, second = np.nonzero(masks)[1].reshape(-1, 2).T
        old, new = (
            np.array([p.log_prob(observations, a, action_masks=masks) for a in (first, second)])
            for p in (rollout.policy, update.policy)
        )
        yield (np.exp(old) * (old - new)).sum(axis=0).mean(), update.metrics


@pytest.mark.parametrize(
    ("algorithm", "limit"),
    [(sf.PPO(learning_rate=0.03, desired_kl=0.005), 0.01), (sf.TRPO(target_kl=0.01), 0.01)],
)
def test_an_updates_kl_is_bounded_over_the_steps_that_had_a_choice(algorithm, limit):
    seen = Recorder()
    train(lambda: Cue(17), algorithm, steps=8192, norm_obs=False, hooks=seen)
    found, metrics = zip(*kl_at_the_choices(seen), strict=True)
    assert limit / 5 < max(found) <= limit * 1.001
    assert [row["kl"] for row in metrics] == pytest.approx(found, rel=0.01, abs=1e-6)


def test_without_the_bound_the_same_updates_go_far_past_it():
    seen, ppo = Recorder(), sf.PPO(learning_rate=0.03, desired_kl=0.005, max_kl_ratio=None)
    train(lambda: Cue(17), ppo, steps=4096, norm_obs=False, hooks=seen)
    assert max(kl for kl, _ in kl_at_the_choices(seen)) > 0.03
    assert not seen.metric("backtracks").any()


@pytest.mark.parametrize("preset", ["paper", "sb3"])
def test_the_fixed_presets_have_none_of_this(preset):
    found = train(Constant, steps=8, preset=preset).settings
    assert (found["gamma"], found["gae_lambda"], found["max_kl_ratio"]) == (0.99, 0.95, None)
    assert (found["finite_horizon"], found["count_forced_steps"]) == (False, True)
    assert found["max_rollout_steps"] is None
