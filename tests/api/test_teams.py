"""Several agents as a team, and as rivals."""

import csv
import json
from functools import partial

import numpy as np
import onnxruntime
import pytest
from helpers.games import Nim, Pilots, Relay, Roles, Scripted, Stakes, perfect_nim, take_one
from helpers.runs import NARROW, Interrupt, Recorder
from pettingzoo.classic.rps import rps
from pettingzoo.utils.conversions import parallel_to_aec

import surefoot as sf
from surefoot.cli import main
from surefoot.config.opponents import Opponents
from surefoot.policy import container
from surefoot.policy.teams import groups_of
from surefoot.training import league
from surefoot.training.magnet import Magnet

GRU = sf.MLP(cell="gru", hidden_size=4, sequence_length=3, actor_layers=(), critic_layers=())
SHORT = sf.PPO(n_steps=25)


def train(env, algorithm=SHORT, **settings):
    defaults = {"workers": 1, "verbose": False, "network": NARROW, "steps": 400}
    return sf.train(env, algorithm, **defaults | settings)


def weights(policy):
    return np.concatenate([own.parameters for own in groups_of(policy._state)])


@pytest.fixture(scope="module")
def pilots(tmp_path_factory):
    return train(Pilots, steps=4000, eval_every=2000, out=tmp_path_factory.mktemp("pilots"))


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    opponents, out = sf.SelfPlay(anchors=[take_one]), tmp_path_factory.mktemp("nim")
    return train(Nim, steps=6000, eval_every=3000, eval_episodes=240, opponents=opponents, out=out)


@pytest.mark.parametrize("algorithm", [SHORT, sf.TRPO(n_steps=25)], ids=repr)
def test_agents_that_share_a_network_learn_their_own_roles(algorithm):
    policy = train(Roles, algorithm, steps=4000).policy
    assert policy.groups == {"agent": tuple(Roles.possible_agents)}
    assert {policy.predict([0], agent=agent) for agent in Roles.possible_agents} == {0, 1, 2}
    assert policy.predict([[0], [0]]).shape == (2,)
    assert sf.evaluate(policy, Roles).mean == 1


def test_unlike_agents_learn_with_a_network_each_in_one_file(pilots):
    policy = sf.load(pilots.out)
    assert policy.groups == {"pointer": ("pointer",), "lever": ("lever",)}
    for cue in range(3):
        assert policy.predict(cue, agent="pointer", action_masks=[1, 1, 1]) in (cue, (cue + 1) % 3)
        assert policy.predict([cue, cue], agent="lever") == pytest.approx([cue], abs=0.3)
    groups = sf.evaluate(policy, Pilots).groups
    assert groups["pointer"] == 6
    assert 10.5 < groups["lever"] <= 12
    with pytest.raises(sf.SettingError, match=r"2 networks.*agent='pointer'"):
        policy.predict(0)
    with pytest.raises(sf.SettingError, match=r"no agent 'lver'.*lever"):
        policy.predict(0, agent="lver")
    with pytest.raises(
        sf.EnvError, match="for the agents pointer, lever, but Roles has the agents"
    ):
        sf.evaluate(policy, Roles)


def test_plots_and_exports_are_by_group(pilots, tmp_path):
    assert main(["plot", str(pilots.out), "--out", "curves.svg"]) == 0
    assert "evaluation return of lever" in (tmp_path / "curves.svg").read_text()
    assert main(["export", str(pilots.out), "--agent", "lever", "--out", "lever.h"]) == 0
    sf.export(pilots.policy, "lever.onnx", agent="lever")
    seen = np.array([[0, 0], [2, 2]], np.float32)
    (actions,) = onnxruntime.InferenceSession("lever.onnx").run(None, {"observation.own": seen})
    np.testing.assert_allclose(actions, pilots.policy.predict(seen, agent="lever"), atol=1e-5)


@pytest.mark.parametrize(
    ("env", "settings", "critic_inputs"),
    [
        (Roles, {}, 1 + 4 + 2),  # its observation, its index, and the state
        (Relay, {}, 1 + 4 + 3 + 3),  # or each one's observation, and whether it is present
        (Roles, {"central_critic": False}, 1 + 4),
        (Roles, {"central_critic": False, "groups": {"rest": "agent_[12]"}}, 1 + 3),
    ],
)
def test_only_the_critic_sees_the_team(env, settings, critic_inputs):
    state = train(env, **settings).policy._state
    shapes, hidden = state.architecture.shapes, settings.get("central_critic", True)
    assert shapes["critic.0.weight"][1] == critic_inputs
    assert shapes["actor.0.weight"][1] == (5 if hidden else critic_inputs)


def test_a_variable_named_state_is_not_taken_for_the_method():
    """PettingZoo's own rock-paper-scissors has one."""
    policy = train(partial(rps.env, max_cycles=3), eval_episodes=2).policy
    assert (policy._state.team.critic_sees, policy.deterministic) == ("own", False)


def test_both_of_pettingzoos_forms_of_one_game_give_the_same_run():
    runs = [train(make) for make in (Pilots, lambda: parallel_to_aec(Pilots()))]
    np.testing.assert_array_equal(*(weights(run.policy) for run in runs))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Pilots, {"network": GRU}),
        (Nim, {"network": GRU, "opponents": sf.SelfPlay([perfect_nim])}),
        (Stakes, {"engine": "torch"}),
    ],
)
@pytest.mark.filterwarnings("error:The episodes of")
def test_a_resume_and_the_number_of_workers_change_nothing(env, settings, tmp_path):
    """Rollouts of 7 steps end within episodes, and between an agent's move and its next turn."""
    algorithm = sf.PPO(n_steps=7)
    settings = settings | {"steps": 250, "n_envs": 3, "eval_every": 100, "eval_episodes": 4}
    whole = train(env, algorithm, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(env, algorithm, out=tmp_path, hooks=Interrupt(150), **settings)
    again = {"opponents": settings["opponents"], "workers": 2} if env is Nim else {}
    resumed = sf.resume(tmp_path, env=env, verbose=False, **again)
    np.testing.assert_array_equal(weights(resumed.policy), weights(whole.policy))
    np.testing.assert_array_equal(weights(resumed.best), weights(whole.best))


def test_hooks_limits_and_start_from_reach_a_team(pilots):
    class Raise(Recorder):
        def on_start(self, event):
            event.call("set_pay", 100)

    train(Roles, hooks=(seen := Raise()))
    assert {100} < set(seen.rollouts[0].rewards)

    make = partial(Scripted, [("a", {"a": 1, "b": 1}, ""), ("b", {}, "ab")], "ab")
    with pytest.warns(UserWarning, match="fuel 3 an episode, which is 1 over"):
        train(make, limits={"fuel": 2})

    further = train(Pilots, start_from=pilots.out, network=None)
    assert sf.evaluate(further.policy, Pilots).groups["pointer"] == 6


def test_self_play_solves_a_game_from_both_seats(nim, capsys):
    assert nim.policy.deterministic
    winning = [heap for heap in range(2, 9) if heap % 3]
    played = nim.policy.predict(np.array(winning), action_masks=np.ones((len(winning), 2)))
    assert played.tolist() == list(map(perfect_nim, winning))

    with (nim.out / "metrics.csv").open() as file:
        *_, last = csv.DictReader(file)
    assert float(last["eval_rating"]) > 150
    assert float(last["eval_against/take_one/second_win"]) > 0.5

    # Between perfect players, the first loses just the heap of 6.
    flags = f"--env helpers.games:Nim --against {nim.out} --episodes 40 --json"
    assert main(["eval", "helpers.games:perfect_nim", *flags.split()]) == 0
    (outcomes,) = json.loads(capsys.readouterr().out)["outcomes"].values()
    is_six = [np.random.default_rng(seed).integers(4, 9) == 6 for seed in range(40)]
    assert outcomes["first"]["loss"] == np.mean(is_six[::2])
    assert outcomes["second"]["win"] == np.mean(is_six[1::2])


def test_a_game_is_played_against_the_random_player_filmed_and_plotted(nim, tmp_path):
    assert list(sf.video(nim.policy, "game.gif", Nim).outcomes) == ["random"]
    assert main(["plot", str(nim.out), "--out", "curves.svg"]) == 0
    assert "rating, with the random player at 0" in (tmp_path / "curves.svg").read_text()
    with pytest.raises(sf.SettingError, match="No file can hold this run's opponents"):
        sf.resume(nim.out, env=Nim)


def test_the_pool_is_bounded_and_in_the_checkpoint_alone(nim):
    names = container.unpack(nim.out / "last.safetensors").tensors
    assert len({name.split(".")[2] for name in names if ".pool_" in name}) == league.POOL_SIZE
    assert not any(
        "pool" in name for name in container.unpack(nim.out / "best.safetensors").tensors
    )


def test_the_policy_learns_from_its_own_seats_alone(monkeypatch):
    """`take_one` never takes 2, and half of the steps are its own."""
    buffers, seen = [], Recorder()
    monkeypatch.setattr("surefoot.training.learner.Learner.prime", lambda *_: None)
    monkeypatch.setattr(
        "surefoot.training.learner.Learner.update",
        lambda _, buffer, __: buffers.append(buffer) or {},
    )
    train(Nim, opponents=take_one, steps=2000, eval_every=0, hooks=seen)
    actions = np.concatenate([buffer.actions for buffer in buffers])
    assert 0.4 < len(actions) / 2000 < 0.6
    assert actions.mean() > 0.35
    assert {0, 1} == {seat for buffer in buffers for seat in buffer.segment_agents}


def test_an_opponent_that_wins_more_is_drawn_more_often(nim):
    own = league.League(nim.policy._state, Opponents(is_self_play=True), 1, 1)
    for _ in range(2):
        own._steps_since_snapshot = 1
        own.snapshot_if_due(nim.policy._state)
    own._recent[1:] = [[90, 100], [20, 100]]
    lineups = own.lineups()
    by_opponent = np.bincount(lineups.players.max(axis=1), lineups.chances)
    assert by_opponent[:2] == pytest.approx([league.AGAINST_PRESENT, league.AGAINST_RANDOM])
    assert by_opponent[3] > 10 * by_opponent[2] > 0


def test_the_magnet_takes_the_log_ratio_to_the_running_average_off_the_advantages(monkeypatch):
    """With no hidden layer and one observation, the actor's logits are linear in its weights."""
    pull, calls = Magnet.pull, []

    def spy(magnet, experience, policy):
        calls.append((experience, pull(magnet, experience, policy)))
        return calls[-1][1]

    monkeypatch.setattr(Magnet, "pull", spy)
    linear = sf.MLP(actor_layers=(), critic_layers=())
    algorithm = sf.PPO(n_steps=25, magnet_coef=3)
    train(Stakes, algorithm, network=linear, central_critic=False, steps=2000, eval_every=0)

    average = None
    for before, after in calls:
        seen, actions = before.batch.observations.numbers, before.batch.actions[:, 0].astype(int)
        rows = np.unique(seen, axis=0, return_index=True, return_inverse=True)
        logits = before.batch.old[0][rows[1]].astype(float)  # for each index that it is told
        average = logits if average is None else 0.9 * average + 0.1 * logits
        logs = [x - np.log(np.exp(x).sum(axis=1, keepdims=True)) for x in (logits, average)]
        penalty = 3 * before.advantages.std() * (logs[0] - logs[1])[rows[2], actions]
        np.testing.assert_allclose(before.advantages - after.advantages, penalty, atol=1e-4)
    assert np.abs(penalty).max() > 0.01


class Blind(Nim):
    """The same game, in which a player sees only whether the heap is odd."""

    def observe(self, agent):
        return self.heap % 2


def test_rivals_are_recognised_and_a_game_that_shows_nothing_asks():
    for env, opponents in ((Stakes, "self"), (Nim, "self"), (Roles, "none"), (Pilots, "none")):
        run = train(env, eval_episodes=2)
        assert run.settings["opponents"] == opponents
        assert opponents == "none" or run.policy.deterministic == (env is Nim)
    assert not train(Blind, opponents="self", eval_episodes=2).policy.deterministic
    with pytest.raises(sf.SettingError, match="does not show whether its agents are rivals"):
        train(partial(Scripted, [("a", {}, "ab")], "ab"))


@pytest.mark.parametrize(
    ("env", "settings", "error"),
    [
        ("CartPole-v1", {"opponents": sf.SelfPlay()}, "opponents is for several agents"),
        (Pilots, {"groups": {"all": "*"}}, "different spaces"),
        (Roles, {"groups": {"one": ["agent_9"]}}, "no such agent"),
        (Roles, {"groups": {"one": "*", "two": "agent_1"}}, "in two groups"),
        (Roles, {"frame_stack": 2}, "for one agent"),
        (Nim, {"baseline": take_one}, "as an anchor"),
        (Nim, {"opponents": lambda observation: 1}, "opponent returned 1, which the action mask"),
        (Stakes, {"opponents": "missing.py:bot"}, "Cannot read"),
    ],
)
def test_what_does_not_fit_is_refused(env, settings, error):
    with pytest.raises(sf.SurefootError, match=error):
        train(env, **settings)
