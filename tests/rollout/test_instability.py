"""A step in which MuJoCo loses its state ends the episode, is counted, and is not learnt from."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers.envs import HAS_TWINS
from helpers.robots import ALWAYS_BLOW_UP, BLOW_UP, FAULT_AT, Pogo
from helpers.runs import NARROW, Recorder, train, weights

import surefoot as sf
from surefoot.rollout import audit
from surefoot.training.learner import Learner
from surefoot.training.metrics_log import read_metrics

pytestmark = pytest.mark.filterwarnings("ignore:MuJoCo's simulation became unstable")


@pytest.fixture
def learnt(monkeypatch):
    """The buffers that the learner's statistics and updates get."""
    buffers, observe = [], Learner._observe_rewards

    def noting(learner, buffer):
        buffers.append(buffer)
        return observe(learner, buffer)

    monkeypatch.setattr(Learner, "_observe_rewards", noting)
    monkeypatch.setattr(audit, "HEAD_START", 1e9)
    return buffers


@pytest.mark.parametrize("n_steps", [19, 20, 7])  # The step is a rollout's first, last, or neither.
def test_both_forms_learn_from_all_other_steps(n_steps, learnt, tmp_path, capsys):
    run = partial(train, Pogo, sf.PPO(n_steps=n_steps, n_epochs=1), network=NARROW, n_envs=1)
    run = partial(run, steps=6 * FAULT_AT, env_kwargs={"fault": BLOW_UP})
    with pytest.warns(UserWarning, match="became unstable"):
        compiled = run(hooks=(recorder := Recorder()), out=tmp_path, verbose=True)
    output = "".join(capsys.readouterr())
    assert "runs compiled" in output
    assert "unstable in 6 of" in output
    assert read_metrics(tmp_path / "metrics.csv")[-1]["unstable_episodes"] == 6

    taken = np.concatenate([buffer.observations for buffer in recorder.rollouts])
    others = np.delete(taken, np.s_[FAULT_AT - 1 :: FAULT_AT], axis=0)
    np.testing.assert_array_equal(np.concatenate([one.observations for one in learnt]), others)
    for buffer in learnt:  # The simulator's clock shows that each step leads to the next.
        times, following = buffer.observations[:, 5], np.roll(buffer.observations[:, 5], -1)
        following[buffer.segment_ends - 1] = buffer.final_observations[:, 5]
        np.testing.assert_allclose(following - times, 0.02)
    assert (taken[FAULT_AT::FAULT_AT, 5] == 1.0).all()  # A new episode follows.
    assert weights(run(compile_env=False).policy).tobytes() == weights(compiled.policy).tobytes()


def test_environments_that_are_stepped_together_drop_it_too(learnt):
    """As they are for an actor on a GPU, in the mode in which the collector resets them."""
    make, mode = partial(Pogo, fault=BLOW_UP), gym.vector.AutoresetMode.DISABLED
    vector = gym.vector.SyncVectorEnv([make, make], autoreset_mode=mode)
    train(vector, sf.PPO(n_steps=30, n_epochs=1), network=NARROW, steps=4 * FAULT_AT)
    assert sum(map(len, learnt)) == 4 * FAULT_AT - 4


def test_an_evaluation_tells_of_it():
    policy = train(Pogo, steps=10, n_envs=1, network=NARROW).policy
    with pytest.warns(UserWarning, match="unstable in 2 of the 2 episodes"):
        evaluation = sf.evaluate(policy, partial(Pogo, fault=ALWAYS_BLOW_UP), episodes=2)
    assert (evaluation.returns, evaluation.lengths) == ([0, 0], [1, 1])


def test_the_python_form_cuts_the_episode_where_it_was():
    env = Pogo(fault=ALWAYS_BLOW_UP)
    observation, _ = env.reset(seed=0)
    np.testing.assert_equal(env.step([0.0]), (observation, 0.0, False, True, {"unstable": True}))


def test_a_run_with_no_stable_step_is_an_error():
    with pytest.raises(sf.EnvError, match="unstable in every step"):
        train(Pogo, steps=100, n_envs=1, env_kwargs={"fault": ALWAYS_BLOW_UP})


@pytest.mark.skipif(not HAS_TWINS, reason="the twins follow Gymnasium 1.4")
def test_a_twin_and_gymnasiums_task_drop_the_same_steps(learnt, tmp_path, capsys):
    text = Path(gym.make("Hopper-v5").unwrapped.fullpath).read_text()
    (path := tmp_path / "hopper.xml").write_text(text.replace('gear="200.0"', 'gear="1e8"', 1))
    kwargs = {"xml_file": str(path), "terminate_when_unhealthy": False}
    run = partial(train, "Hopper-v5", sf.PPO(n_steps=50), steps=200, n_envs=2, env_kwargs=kwargs)
    twin = run(verbose=True)
    assert "as a compiled twin" in capsys.readouterr().out
    steps = sum(map(len, learnt))
    assert 0 < steps < 200
    assert weights(run(compile_env=False).policy).tobytes() == weights(twin.policy).tobytes()
    assert sum(map(len, learnt)) == 2 * steps
