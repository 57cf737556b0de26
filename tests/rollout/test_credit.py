"""Each agent's steps, rewards and ends, against hand arithmetic."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from helpers.games import Relay, Scripted
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.config.plan import make_plan
from surefoot.policy.state import Behaviour
from surefoot.rollout.buffer import SegmentEnd
from surefoot.rollout.collector import Steps
from surefoot.rollout.credit import GroupSteps
from surefoot.workers.local import LocalWorker

LINEAR = sf.MLP(actor_layers=(), critic_layers=())
TERMINATED, TRUNCATED = SegmentEnd.TERMINATED, SegmentEnd.TRUNCATED

SCRIPT = [
    ("a", {"a": 1, "b": 2, "c": 4}, ""),  # b and c have not moved yet
    ("a", {"a": 8}, ""),  # twice in a row
    ("c", {"a": 16, "c": 32}, ""),
    ("b", {"a": 64, "b": 128, "c": 256}, "c"),  # c leaves on another's move
    ("a", {"a": 512, "b": 1024}, ""),
    ("b", {"a": -2048, "b": 2048}, "aB"),  # the loser's last reward, and a time limit
]
# What each saw as it moved, its reward and fuel until its next turn, and what it saw then.
EXPECTED = {
    "a": [(0, 1, 1, 10), (10, 8 + 16 + 64, 2 + 3 + 4, 40), (40, 512 - 2048, 5 + 6, TERMINATED)],
    "b": [(31, 128 + 1024, 4 + 5, 51), (51, 2048, 6, (TRUNCATED, 61))],
    "c": [(22, 32 + 256, 3 + 4, TERMINATED)],
}


def steps_by_agent(make, sizes, costs=()):
    """Rollouts of these sizes in two environments, each time through a checkpoint of the split."""
    run = {"n_envs": 2, "opponents": "none", "central_critic": False, "info_keys": costs}
    plan = make_plan(make, None, run, sf.PPO(), LINEAR)
    seeds = {i: np.random.SeedSequence(i) for i in range(2)}
    worker, found = LocalWorker(plan.factory, seeds, None), defaultdict(list)
    stored = GroupSteps(plan.policy, 0, 2, costs).stored()
    for size in sizes:
        joint = worker.collect(Behaviour(plan.policy), Steps({0: size, 1: size}))
        (split := GroupSteps(plan.policy, 0, 2, costs)).restore(stored)
        buffer, stored = split.take(joint), split.stored()
        for k in range(buffer.n_segments) if buffer else ():
            rows = range(buffer.segment_ends[k] - buffer.segment_sizes[k], buffer.segment_ends[k])
            cause, final = buffer.segment_causes[k], buffer.final_observations[k, 0]
            last = {TERMINATED: TERMINATED, TRUNCATED: (TRUNCATED, final)}.get(cause, final)
            following = [*buffer.observations[rows[1:], 0], last]
            agent = plan.policy.team.names[buffer.segment_agents[k]]
            for row, seen in zip(rows, following, strict=True):
                sums = buffer.rewards[row], *(buffer.infos[name][row] for name in costs)
                found[buffer.segment_envs[k], agent].append(
                    (buffer.observations[row, 0], *sums, seen)
                )
    return found


@settings(max_examples=25)
@given(st.sets(st.integers(1, 11)))
def test_a_step_in_turns_runs_to_the_next_turn_however_rollouts_cut_it(cuts):
    found = steps_by_agent(partial(Scripted, SCRIPT), np.diff([0, *sorted(cuts), 12]), ["fuel"])
    assert found == {(env, agent): 2 * own for env in (0, 1) for agent, own in EXPECTED.items()}


@pytest.mark.parametrize("sizes", [[10], [1] * 10, [2, 3, 4, 1]])
def test_agents_that_act_at_once_may_leave_and_join(sizes):
    to_the_limit = [(2, 3, 3), (3, 4, 4), (4, 5, (TRUNCATED, 5))]
    expected = {"early": [(0, 1, 1), (1, 2, TERMINATED)], "late": to_the_limit}
    expected["stays"] = [(0, 1, 1), (1, 2, 2), *to_the_limit]
    found = steps_by_agent(Relay, sizes)
    assert found == {(env, agent): 2 * own for env in (0, 1) for agent, own in expected.items()}


def test_a_return_has_every_reward_even_before_an_agents_first_move():
    make = partial(Scripted, SCRIPT)
    result = sf.evaluate(lambda observation: 0, make, episodes=1, info_keys="agent_rewards")
    sums = {agent: result.info[f"agent_rewards.{agent}_sum"] for agent in "abc"}
    assert sums == {"a": -1447, "b": 3202, "c": 292}
    assert result.returns == [pytest.approx(2047 / 3)]
    assert result.lengths == [6]
