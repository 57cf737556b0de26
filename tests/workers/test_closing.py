"""However a run ends, the environments in its workers get to close."""

import psutil
import pytest
from helpers.envs import recording
from helpers.runs import train

import surefoot as sf
from surefoot.workers import pool


def test_each_close_has_step_timeout_to_finish(tmp_path, monkeypatch):
    """The three of one worker together take longer than that."""
    monkeypatch.setattr(pool, "LEAST_SECONDS_TO_CLOSE", 0)
    job = {"n_envs": 3, "steps": 30, "worker_restarts": 1, "step_timeout": 3, "norm_obs": False}
    train(recording(tmp_path, 1.3), **job)
    assert len(list(tmp_path.glob("*.closed"))) == 3


def test_a_busy_worker_leaves_its_rollout_and_closes_when_another_fails(tmp_path):
    job = {"n_envs": 2, "workers": 2, "steps": 10**5, "norm_obs": False}
    with pytest.raises(sf.EnvError, match="FileExistsError"):
        train(recording(tmp_path, 0.3, fails_at=3), sf.PPO(n_steps=50_000), **job)
    assert len(list(tmp_path.glob("*.closed"))) == 2


def test_a_close_that_hangs_is_ended_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "LEAST_SECONDS_TO_CLOSE", 0)
    before, job = psutil.Process().children(), {"n_envs": 1, "steps": 10, "norm_obs": False}
    with pytest.warns(UserWarning, match="before it had closed.*raise step_timeout"):
        run = train(recording(tmp_path, 1000), worker_restarts=1, step_timeout=1, **job)
    assert run.steps == 10
    assert psutil.Process().children() == before
