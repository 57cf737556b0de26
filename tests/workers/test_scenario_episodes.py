"""Scenarios give the same episodes wherever they are played."""

from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from helpers.scenarios import Shop, Tank

import surefoot as sf
from surefoot.config.plan import make_plan
from surefoot.envs.calls import make_call
from surefoot.envs.factory import make_factory
from surefoot.policy.policy import state_of
from surefoot.rollout.collector import Episodes
from surefoot.training.workers import start_workers
from surefoot.workers.local import LocalWorker
from surefoot.workers.players import play_baseline, read_player

TANKS = [{"price": [i, 2, 3]} if i % 3 else {"level": i, "bonus": 100} for i in range(70)]
ANGLES = [{"x_init": 0.1 * i, "y_init": 0} for i in range(3)]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("env", "scenarios"), [(Tank, TANKS), ("Pendulum-v1", ANGLES)])
def test_a_worker_plays_them_as_evaluate_does(env, scenarios, compiled):
    settings = {"eval_every": 0, "workers": 1, "verbose": False, "compile_env": False}
    policy = sf.train(env, steps=8, frame_stack=2, **settings).policy
    state = state_of(policy)
    factory = replace(make_factory(env, {}, state.wrapping), compiled=compiled)
    until = Episodes(range(5, 5 + len(scenarios)), False, None, scenarios)
    expected = sf.evaluate(policy, env, scenarios=scenarios, seed=5, deterministic=False).returns
    with closing(LocalWorker(factory, {}, None)) as worker:

        def returns():
            return [episode.total_reward for episode in worker.run_episodes(state, until)]

        assert returns() == pytest.approx(expected)
        if env is Tank:  # A hook's call holds for each scenario that does not set that field.
            call = make_call("set_bonus", [1.0], {}, evaluation=True)
            worker.call(state, call)
            raised = [total + 3 * bool(i % 3) for i, total in enumerate(expected)]
            assert returns() == pytest.approx(raised)

            rule = read_player("baseline", lambda observation: [0.0], sf.load)
            before, after = (play_baseline(rule, factory, until, own)[1] for own in ([], [call]))
            assert after.total_reward == pytest.approx(before.total_reward + 3)


def test_processes_share_them_out():
    plan = make_plan(Shop, None, {"workers": 2, "steps": 100}, sf.PPO(), None)
    days = [{"price": 10.0 * i - 20} for i in range(5)]
    with ExitStack() as stack:
        workers = start_workers(plan, None, stack)
        played = workers.run_episodes(plan.policy, Episodes(range(5), False, None, days))
    expected = sf.evaluate(sf.Policy(plan.policy), Shop, scenarios=days, deterministic=False)
    assert workers.size == 2
    assert [episode.total_reward for episode in played] == expected.returns
