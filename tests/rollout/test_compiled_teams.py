"""A `CompiledEnv` with several agents: its Python form, and a compiled rollout that equals it."""

import runpy
from contextlib import ExitStack

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import ROOT
from helpers.runs import NARROW, Interrupt, Recorder, assert_close_rollouts, shaken, train

import surefoot as sf
from surefoot.envs.factory import make_factory
from surefoot.policy.teams import groups_of
from surefoot.rollout.buffer import SegmentEnd

FOUR = f"{ROOT}/examples/connect_four.py:ConnectFour"
COURIERS = f"{ROOT}/examples/compiled_couriers.py:Couriers"
EXAMPLE = runpy.run_path(ROOT / "examples/connect_four.py")
ConnectFour, lookahead, search = (EXAMPLE[name] for name in ("ConnectFour", "lookahead", "search"))
SHORT = sf.PPO(n_steps=40, n_epochs=1)
SELF_PLAY = {"opponents": sf.SelfPlay(), "deterministic": False}


class Unlike(sf.CompiledEnv):
    """Agents with unlike spaces and masks, each paid the choice that it made."""

    agents = ("small", "large")
    observation_space = Dict(clock=MultiDiscrete([9, 9]), level=Box(-1, 1, (2,)))
    action_space = Dict(choice=MultiDiscrete([2, 3]), push=Box(-1, 1, (2, 2)))
    max_episode_steps = 7

    fault = 0
    clock: int = 0
    level: np.ndarray = np.zeros(2)
    rewards: np.ndarray = np.zeros(2)

    def start(self, rng):
        self.clock = 0

    def advance(self, action, rng):
        self.clock += 1
        self.level[:] = action["push"][:, 1]
        self.rewards += action["choice"]
        return float(self.fault == 1 and rng.random() < 0.002), False

    def observe(self):
        return {"clock": (self.clock, 8 - self.clock), "level": self.level}

    def action_masks(self):
        is_even = self.clock % 2 == 0
        return True, is_even, False, is_even, self.fault != 2 or is_even


def recorded(env, **settings):
    recorder = Recorder()
    usual = {"n_envs": 3, "steps": 480, "network": NARROW, "opponents": None}
    return train(env, SHORT, **usual | settings, hooks=recorder), recorder


def all_weights(run):
    return np.concatenate([own.parameters for own in groups_of(run.policy._state)])


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (FOUR, SELF_PLAY | {"env_kwargs": {"max_episode_steps": 15}, "eval_every": 240}),
        (FOUR, SELF_PLAY | {"network": sf.Recurrent(), "info_keys": ["turn"]}),
        (FOUR, {}),
        (COURIERS, {"eval_every": 240, "deterministic": False}),
        (COURIERS, {"groups": {"pair": ["courier_0", "courier_2"]}}),
        (Unlike, {}),
    ],
)
def test_it_fills_the_same_buffers_as_the_python_form(env, settings, capsys):
    _, compiled = recorded(env, **settings, verbose=True)
    assert "The environment runs compiled" in capsys.readouterr().out
    _, python = recorded(env, **settings, compile_env=False)
    assert len(compiled.rollouts) >= 4
    for rollout in compiled.rollouts:  # Only a segment's last success counts.
        rollout.successes[np.delete(np.arange(len(rollout)), rollout.segment_ends - 1)] = np.nan
    assert_close_rollouts(compiled.rollouts, python.rollouts)
    evaluations = [recorder.of(sf.EvaluationEvent) for recorder in (compiled, python)]
    assert bool(evaluations[0]) == ("eval_every" in settings)
    for ours, theirs in zip(*evaluations, strict=True):
        np.testing.assert_allclose(ours.evaluation.returns, theirs.evaluation.returns, 1e-4)
    if "env_kwargs" in settings:
        causes = np.concatenate([rollout.segment_causes for rollout in compiled.rollouts])
        assert {SegmentEnd.TERMINATED, SegmentEnd.TRUNCATED} < set(causes)


def test_an_anchor_with_another_network_acts_in_the_kernel_and_a_function_in_python(capsys):
    run, _ = recorded(FOUR, **SELF_PLAY, network=sf.MLP(actor_layers=(24,)), steps=120)
    anchor = shaken(run.policy)
    _, compiled = recorded(FOUR, opponents=anchor, verbose=True)
    assert "The environment runs compiled" in capsys.readouterr().out
    _, python = recorded(FOUR, opponents=anchor, compile_env=False)
    assert_close_rollouts(compiled.rollouts, python.rollouts)
    recorded(FOUR, opponents=lookahead, steps=120, verbose=True)
    assert "because the opponent lookahead is a Python function" in capsys.readouterr().out


@pytest.mark.parametrize("compile_env", [True, False])
def test_neither_a_resume_nor_the_workers_change_a_weight(compile_env, tmp_path):
    settings = SELF_PLAY | {"n_envs": 3, "steps": 600, "network": NARROW}
    settings |= {"compile_env": compile_env}
    whole = train(FOUR, SHORT, **settings, workers=1 + compile_env)
    with pytest.raises(KeyboardInterrupt):
        train(FOUR, SHORT, **settings, out=tmp_path / "run", hooks=Interrupt(at=240))
    resumed = sf.resume(tmp_path / "run", env=FOUR, verbose=False)
    np.testing.assert_array_equal(all_weights(resumed), all_weights(whole))


def test_each_agent_gets_its_own_row_and_no_reward_is_left_from_the_step_before():
    game = make_factory(Unlike, {}).open(ExitStack())
    assert game.action_space["large"]["choice"] == Discrete(3)
    game.reset(seed=0)
    action = {"small": {"choice": 1, "push": [0, 0.5]}, "large": {"choice": 2, "push": [0, -1]}}
    for _ in range(3):
        joint, reward, _, _, info = game.step(action)
    assert (reward, info["agent_rewards"]) == (1.5, {"small": 1, "large": 2})
    assert joint["agents"]["large"] == {"clock": 5, "level": -1}
    assert joint["masks"]["small"].tolist() == [True, False]
    assert joint["masks"]["large"].tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("fault", "message"),
    [(1, r"Return 0, since self\.rewards"), (2, "'large''s action mask allows no action")],
)
def test_a_fault_in_a_compiled_step_is_named(fault, message):
    with pytest.raises(sf.EnvError, match=message):
        recorded(Unlike, env_kwargs={"fault": fault}, steps=5_000)


class Duel(sf.CompiledEnv):
    agents = ("a", "b")
    observation_space = action_space = Discrete(2)

    def start(self, rng):
        self.turn = 2

    def observe(self):
        return 0


@pytest.mark.parametrize(
    ("fields", "values", "message"),
    [
        ({}, {}, "needs a row for each"),
        ({}, {"turn": 0}, "turn: int = 0"),
        ({"turn": int}, {}, "does not say whose it is"),
        ({"turn": int}, {"rewards": np.zeros(2)}, r"rewards: np.ndarray = np.zeros\(2\)"),
        ({"turn": int, "rewards": np.ndarray}, {"rewards": np.zeros(3)}, r"np.zeros\(2\)"),
        ({"turn": int, "rewards": np.ndarray}, {"rewards": np.zeros(2)}, "turn is 2"),
    ],
)
def test_a_mistaken_class_is_refused(fields, values, message):
    with pytest.raises(sf.EnvError, match=message):
        train(type("Mistaken", (Duel,), {"__annotations__": fields, **values}), steps=10)


def minimax(game, column, plies):
    """The value of a move, by the game's own rules and without pruning."""
    if game.wins(column):
        return plies
    if plies == 1:
        return 0
    after = ConnectFour(discs=game.discs, heights=game.heights, turn=game.turn)
    after.drop(column)
    replies = np.flatnonzero(after.action_masks())
    return -max((minimax(after, reply, plies - 1) for reply in replies), default=0)


@pytest.mark.parametrize("seed", range(8))
def test_connect_fours_opponents_choose_a_best_move(seed):
    game = ConnectFour(opening_moves=41)
    observation, _ = game.reset(seed=seed)
    values = {move: minimax(game, move, 4) for move in np.flatnonzero(game.action_masks())}
    assert values[search(observation)] == max(values.values())
    wins = [move for move in values if game.wins(move)]
    game.turn = 1 - game.turn
    assert lookahead(observation) in (wins or list(filter(game.wins, values)) or values)
