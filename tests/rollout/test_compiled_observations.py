"""Compiled rollouts with nested spaces and stacked frames have the data of those in Python."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Dict
from gymnasium.wrappers import FrameStackObservation
from helpers import FIXTURES, compiled_envs
from helpers.compiled_envs import FAULT_AT, Rover
from helpers.envs import HAS_TWINS
from helpers.runs import Interrupt, Recorder, assert_close_rollouts, train, weights

import surefoot as sf
from surefoot.rollout import audit
from surefoot.rollout.buffer import SegmentEnd

SHORT = sf.PPO(n_steps=40, n_epochs=1)
TWIN = pytest.mark.skipif(not HAS_TWINS, reason="the twins follow Gymnasium 1.4")
HIDDEN = sf.MLP(critic_only=["hidden"])
pytestmark = pytest.mark.filterwarnings("error:The episodes of")


def recorded(env, capsys, *hooks, **settings):
    """A short run's events, and how its environment was stepped."""
    recorder = Recorder()
    settings = {"n_envs": 3, "steps": 360, "verbose": True} | settings
    train(env, SHORT, hooks=[recorder, *hooks], **settings)
    return recorder, form_in(capsys)


def form_in(capsys):
    return capsys.readouterr().out.partition("The environment runs ")[2].partition("\n")[0]


def assert_same_data(env, capsys, *hooks, **settings):
    compiled, form = recorded(env, capsys, *hooks, **settings)
    python, _ = recorded(env, capsys, *hooks, compile_env=False, **settings)
    assert form in ("compiled", "as a compiled twin")
    assert len(compiled.rollouts) >= 3
    assert_close_rollouts(compiled.rollouts, python.rollouts)
    for ours, theirs in zip(
        *(run.of(sf.EvaluationEvent) for run in (compiled, python)), strict=True
    ):
        assert ours.evaluation.lengths == theirs.evaluation.lengths
        assert ours.evaluation.returns == pytest.approx(theirs.evaluation.returns, rel=1e-4)
    return compiled


class Move(sf.Hook):
    def on_update(self, event):
        event.call("move_to", 0.25)


@pytest.mark.parametrize("frames", [1, 3])
def test_nested_spaces_give_the_buffers_and_evaluations_of_the_python_form(frames, capsys):
    settings = {"frame_stack": frames, "network": HIDDEN, "eval_every": 180, "eval_episodes": 4}
    run = assert_same_data(Rover, capsys, Move(), **settings)
    assert len(set(np.concatenate([rollout.segment_causes for rollout in run.rollouts]))) == 3
    assert not run.rollouts[0].masks.all()
    assert run.of(sf.EvaluationEvent)


@TWIN
@pytest.mark.parametrize("env", ["Pendulum-v1", "Hopper-v5"])
def test_a_stacked_twin_gives_the_buffers_of_gymnasiums_own(env, capsys):
    settings = {"frame_stack": 3, "env_kwargs": {"max_episode_steps": 7}}
    first = assert_same_data(env, capsys, **settings).rollouts[0]
    assert first.segment_causes[0] == SegmentEnd.TRUNCATED
    stacks = np.vstack([first.observations[:7], first.final_observations[:1]]).reshape(8, 3, -1)
    for step in range(8):  # Each stack has the three latest frames, or the first in their place.
        assert stacks[step].tolist() == stacks[np.maximum(step + np.arange(-2, 1), 0), 2].tolist()


def reordered(space):
    return Dict(list(space.items())[::-1])


def test_a_policy_whose_keys_have_another_order_reads_its_own_columns(capsys):
    def other():
        return Rover(observation_space=reordered(Rover.observation_space))

    policy = train(Rover, SHORT, n_envs=1, steps=40).policy
    assert_same_data(other, capsys, start_from=policy)

    def other_actions():
        return Rover(action_space=reordered(Rover.action_space))

    _, form = recorded(other_actions, capsys, start_from=policy)
    assert "action space has its keys in another order" in form


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: FrameStackObservation(env, 2, padding_type="zero"),
        lambda env: FrameStackObservation(FrameStackObservation(env, 2), 2),
    ],
)
def test_another_kind_of_stack_runs_in_python(wrap, capsys):
    _, form = recorded(lambda: wrap(gym.make("Pendulum-v1")), capsys, steps=120)
    assert form == "in Python, because it is inside a FrameStackObservation wrapper"


def test_a_stacked_run_resumes_exactly(tmp_path, capsys):
    settings = {"n_envs": 3, "steps": 480, "frame_stack": 3}
    unbroken = train(Rover, SHORT, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(Rover, SHORT, out=tmp_path, hooks=Interrupt(240), **settings)
    resumed = sf.resume(tmp_path, env=Rover, replay=False, workers=2)
    assert form_in(capsys) == "compiled"
    np.testing.assert_array_equal(weights(resumed.policy), weights(unbroken.policy))


@TWIN
def test_a_stored_run_that_stacked_frames_in_python_goes_on_with_its_episodes(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "v5/in-python/stacked-cartpole", tmp_path / "run")
    for steps in (300, 360):  # from its own checkpoint, and then from one of today's
        sf.resume(folder, steps=steps, hooks=(seen := Recorder()))
        assert form_in(capsys).startswith("in Python")
        assert not seen.rollouts[0].segment_is_first[0]
    with pytest.warns(UserWarning, match="new episodes"):
        sf.resume(folder, steps=420, compile_env=True)
    assert form_in(capsys) == "as a compiled twin"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (compiled_envs.NAN_OBSERVATION, r"observation\['sensed'\] has nan"),
        (compiled_envs.SHORT_PART, r"observation\['sensed'\] has 2 numbers, and its space has 3"),
        (compiled_envs.HUGE_INTEGER, r"observation\['action_mask'\] has 300, which .* int8"),
        (compiled_envs.BAD_FLAG, "action mask holds 2"),
    ],
)
def test_a_bad_part_gets_the_message_of_the_python_form(fault, message):
    settings = {"n_envs": 1, "steps": 120, "env_kwargs": {"fault": fault, "edge": np.inf}}
    texts = set()
    for on in (True, False):
        with pytest.raises(sf.EnvError, match=f"Environment 0, step {FAULT_AT}: .*{message}") as e:
            train(Rover, SHORT, frame_stack=3, compile_env=on, **settings)
        texts.add(str(e.value))
    assert len(texts) == 1


@pytest.mark.parametrize("frames", [1, 3])
def test_the_audit_names_the_part_that_differs(frames, monkeypatch):
    observe = Rover.observe

    def changed(env):
        return observe(env) | {"hidden": (env.gear + 2, {"wind": env.wind + np.array([0, 0.01])})}

    class Edit(sf.Hook):
        def on_start(self, event):
            monkeypatch.setattr(Rover, "observe", changed)

    monkeypatch.setattr(audit, "HEAD_START", 1e9)
    with pytest.raises(sf.EnvError, match=r"observation\['hidden'\]\[1\]\['wind'\]\[1\] is"):
        train(Rover, SHORT, n_envs=1, steps=40, frame_stack=frames, hooks=Edit())
