"""The benchmarks measure the work that they name. Nothing here is timed."""

import compiled_env
import numpy as np
import pendulum
import pytest
import simulator
from recording import Recorder

import surefoot as sf

SHORT = {"steps": 600, "n_envs": 2, "workers": 1, "eval_every": 0, "verbose": False}


def recorded(env, folder, **settings):
    sf.train(env, sf.PPO(n_steps=100), hooks=Recorder(env, folder), **SHORT | settings)
    return sorted(folder.glob("*.npz"))


def nudge_an_action(file):
    arrays = dict(np.load(file))
    arrays["actions"][5] += 0.01
    np.savez(file, **arrays)


def test_both_replays_repeat_a_twins_run_and_notice_another_trajectory(tmp_path):
    files = recorded("Walker2d-v5", tmp_path)
    assert [len(np.load(file)["actions"]) for file in files] == [300, 300]
    for file in files:
        simulator.replay_gymnasium(file)
        simulator.replay_mujoco(file)
    assert len(np.load(file)["episode_ends"]) > 1
    nudge_an_action(file)
    for replay in (simulator.replay_gymnasium, simulator.replay_mujoco):
        with pytest.raises(SystemExit, match="left the recorded trajectory"):
            replay(file)


def test_discrete_actions_are_replayed(tmp_path):
    file, _ = recorded("CartPole-v1", tmp_path, compile_env=False)
    simulator.replay_gymnasium(file)
    assert len(np.load(file)["episode_ends"]) > 1


def test_the_pendulum_job_times_whole_rounds_after_the_first():
    result = pendulum.train(
        compiled_env.Cart, 0, compile_env=False, rounds=2, n_envs=1, n_steps=900
    )
    assert result["steps"] == 1800
    assert 0 < result["rollout_seconds"] < result["seconds"]


def test_peers_that_are_not_installed_are_skipped_by_name(tmp_path, capsys):
    assert pendulum.installed_peers(tmp_path) == []
    said = capsys.readouterr().out
    assert "RLtools is skipped" in said
    assert "Rejax is skipped" in said
