"""The replay: what it holds and draws, its files, and when it is emptied."""

import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers.compiled_envs import Cart
from helpers.envs import Regulator, Throttles
from helpers.runs import NARROW, Interrupt, Recorder, pathwise, train, weights
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.config.plan import make_plan
from surefoot.engines.architecture import CRITIC
from surefoot.envs.calls import make_call, may_change_task
from surefoot.maths.bins import Bins
from surefoot.policy.actor import Actor
from surefoot.policy.container import unpack
from surefoot.rollout.buffer import RolloutBuffer, SegmentEnd
from surefoot.spaces import ObservationLayout
from surefoot.training import checkpoints, replay_buffer, replay_files
from surefoot.training.replay_buffer import ReplayBuffer
from surefoot.training.replay_learner import ReplayLearner

pytestmark = pytest.mark.usefixtures("_one_core")
GOES_ON, TERMINATED, TRUNCATED = (
    SegmentEnd.ROLLOUT_ENDED,
    SegmentEnd.TERMINATED,
    SegmentEnd.TRUNCATED,
)
SMALL = {"network": NARROW, "out": "run"}


def learner_for(**settings):
    plan = make_plan(Regulator, None, {"norm_obs": False}, pathwise(**settings), NARROW)
    return ReplayLearner(plan, plan.policy)


@pytest.fixture(scope="module")
def actor():
    return Actor(learner_for().policy_state)


def rollout_of(actor, *segments):
    """From (observations, cause) for each segment. A step's reward is 10 times its observation."""
    seen = np.concatenate([own[:-1] for own, _ in segments])
    buffer = RolloutBuffer.allocate(actor, len(seen))
    buffer.observations[:, 0], buffer.rewards[:], buffer.actions[:, 0] = seen, 10 * seen, -seen
    lasts = np.cumsum([len(own) - 1 for own, _ in segments]) - 1
    finals, causes = np.array([[own[-1]] for own, _ in segments]), [cause for _, cause in segments]
    buffer.end_segments(0 * lasts, lasts, np.array(causes), finals, np.zeros((len(lasts), 0)))
    buffer.keep_rows(slice(None))
    return buffer


@pytest.mark.parametrize("finite_horizon", [False, True])
def test_targets_by_hand_across_a_termination_a_time_limit_and_the_wrap(
    actor, finite_horizon, monkeypatch
):
    """The 11 rows are in a ring of 9, so the first two steps are gone. V(s) = s and γ = λ = 1/2."""
    learner = learner_for(buffer_size=9, gamma=0.5, gae_lambda=0.5, finite_horizon=finite_horizon)
    learner._algorithm_state.bins[CRITIC] = Bins(0.0, 1.0)
    monkeypatch.setattr(learner._engine, "action_values", lambda _, seen, __: seen.numbers[:, 0])
    monkeypatch.setattr(
        learner.replay, "draw", lambda *_: learner.replay.segments_from(np.array([0]))
    )
    learner.replay.add(rollout_of(actor, ([1, 2, 3, 4, 5], TERMINATED)))
    newest = rollout_of(actor, ([6, 7, 8], TRUNCATED), ([9, 10, 11], GOES_ON))
    experience = learner._make_experience(newest, 1.0)

    after_7 = 70 + (0 if finite_horizon else 8 / 2)
    targets = [
        30 + (4 + 40) / 4,
        40,
        60 + (7 + after_7) / 4,
        after_7,
        90 + (10 + 105.5) / 4,
        100 + 11 / 2,
    ]
    assert experience.batch.observations.numbers[:, 0].tolist() == [3, 4, 6, 7, 9, 10]
    assert experience.channels["reward"].targets.tolist() == targets
    assert experience.batch.actions.tolist() == [[-1]] * 6  # as the environment got them


@given(
    st.integers(2, 150), st.lists(st.integers(1, 50), min_size=1, max_size=12), st.integers(0, 99)
)
def test_every_drawn_step_is_one_that_was_taken_and_is_still_held(actor, capacity, lengths, seed):
    rng, causes, following, start = np.random.default_rng(seed), {}, {}, 0
    replay = ReplayBuffer(capacity, actor.observations, 1, [])
    for length in lengths:
        seen, cause = np.arange(start, start + length + 1), int(rng.integers(3))
        replay.add(rollout_of(actor, (seen, cause)))
        following |= dict(pairwise(seen))
        causes[seen[-2]], start = cause, seen[-1] + 1

        drawn = replay.draw(3, length + 1, rng)
        numbers, lasts = drawn.observations[:, 0], drawn.segment_ends - 1
        nexts = np.roll(numbers, -1)
        nexts[lasts] = drawn.final_observations[:, 0]
        assert numbers.min() >= start - capacity
        assert nexts.tolist() == [following[number] for number in numbers]
        assert drawn.segment_causes.tolist() == [causes.get(n, GOES_ON) for n in numbers[lasts]]
        assert drawn.terminated.tolist() == [causes.get(n) == TERMINATED for n in numbers]
        np.testing.assert_array_equal(drawn.rewards, -10 * drawn.actions[:, 0])


def test_recent_steps_are_drawn_evenly_and_most_often_and_none_is_forgotten(actor):
    replay, even = ReplayBuffer(10**5, actor.observations, 1, []), replay_buffer.EVEN_ROWS
    replay.add(rollout_of(actor, (np.arange(even), GOES_ON)))
    drawn = replay.draw(3000, 256, np.random.default_rng(0)).observations[:, 0].astype(int)
    counts = np.bincount(drawn)
    assert len(drawn) == pytest.approx(3000 * 256, rel=0.02)
    assert 0.7 * counts.mean() < counts.min() <= counts.max() < 1.3 * counts.mean()

    replay.add(rollout_of(actor, (np.arange(even, 90_000), GOES_ON)))
    ages = 90_000 - replay.draw(3000, 256, np.random.default_rng(0)).observations[:, 0]
    assert np.median(ages) == pytest.approx(0.5**4 * (90_000 - even) + even / 2, rel=0.1)
    assert ages.max() > 88_000


def test_images_and_costs_are_held_too():
    layout = ObservationLayout(Box(0, 255, (4, 4, 1), np.uint8), images=True)
    replay, pixels = (
        ReplayBuffer(9, layout, 1, ["b", "a"]),
        np.arange(48, dtype=np.uint8).reshape(3, 16),
    )
    rollout = replay.segments_from(np.zeros(0, int))
    rollout.observations, rollout.pixels, rollout.final_pixels = (
        np.zeros((2, 0)),
        pixels[:2],
        pixels[2:],
    )
    rollout.actions, rollout.rewards, rollout.final_observations = (
        np.zeros((2, 1)),
        np.zeros(2),
        np.zeros((1, 0)),
    )
    rollout.segment_ends, rollout.segment_causes, rollout.n_segments = (
        np.array([2]),
        np.array([1]),
        1,
    )
    rollout.infos = {"a": np.array([np.nan, 3.0])}
    replay.add(rollout)
    drawn = replay.segments_from(np.array([0]))
    np.testing.assert_array_equal(np.vstack([drawn.pixels, drawn.final_pixels]), pixels)
    assert {name: costs.tolist() for name, costs in drawn.infos.items()} == {
        "a": [0, 3],
        "b": [0, 0],
    }


def files_of(folder="run"):
    found = Path(folder, "replay").glob("*")
    return sorted(found, key=lambda path: int(path.stem.rpartition("-")[2]))


def rows_in(path):
    return len(unpack(path).tensors["rewards"])


@pytest.fixture
def _saves_often(monkeypatch):
    monkeypatch.setattr(checkpoints, "MOST_SECONDS_BETWEEN_SAVES", 0.0)


class Curriculum(sf.Hook):
    def on_start(self, event):
        event.call("set_scale", 1.0)

    def on_update(self, event):
        event.call("set_scale", 1.0 + event.steps // 500)
        event.call("get_scale")


@pytest.mark.parametrize(
    ("env", "settings", "hook"),
    [
        (Regulator, {}, Curriculum),
        (Cart, {}, Recorder),
        (Throttles, {"limits": {"wear": 99}, "eval_every": 300, "eval_episodes": 2}, Recorder),
    ],
)
@pytest.mark.parametrize("buffer_size", [40, 300, "auto"])
def test_a_resumed_run_is_the_unbroken_one(env, settings, hook, buffer_size):
    job = {
        "algorithm": pathwise(buffer_size=buffer_size),
        "steps": 1200,
        "network": NARROW,
    } | settings
    train(env, out="whole", hooks=[hook()], **job)
    with pytest.raises(KeyboardInterrupt):
        train(env, out="run", hooks=[hook(), Interrupt(520)], **job)
    with pytest.raises(KeyboardInterrupt):
        sf.resume("run", env=env, hooks=[hook(), Interrupt(800)], verbose=False)
    sf.resume("run", env=env, hooks=[hook()], verbose=False)
    np.testing.assert_array_equal(
        *(weights(sf.load(f"{one}/last.safetensors")) for one in ("whole", "run"))
    )


@pytest.mark.usefixtures("_saves_often")
def test_the_folder_resumes_exactly_as_it_is_after_each_write_and_deletion(monkeypatch):
    copies = []

    def copying_after(function):
        def call(*arguments):
            function(*arguments)
            if Path("run/last.safetensors").exists():
                copies.append(shutil.copytree("run", f"killed-{len(copies)}"))

        return call

    with monkeypatch.context() as patch:
        for owner, name in [
            (replay_files, "write_atomically"),
            (checkpoints, "write_checkpoint"),
            (replay_files.ReplayFiles, "_delete"),
        ]:
            patch.setattr(owner, name, copying_after(getattr(owner, name)))
        whole = train(Regulator, pathwise(buffer_size=150), steps=400, **SMALL)
    assert len(copies) > 14
    for copy in copies:
        resumed = sf.resume(copy, env=Regulator, verbose=False)
        np.testing.assert_array_equal(weights(resumed.policy), weights(whole.policy))


@pytest.mark.usefixtures("_saves_often")
def test_a_checkpoint_writes_only_new_rows_and_the_files_are_bounded():
    sizes = []
    for steps in (1300, 2600):
        train(Regulator, pathwise(buffer_size=500), steps=steps, overwrite=True, **SMALL)
        rows = list(map(rows_in, files_of()))
        assert max(rows) < 2 * 64
        assert sum(rows[1:]) < 500 <= sum(rows)
        sizes.append(Path("run/last.safetensors").stat().st_size)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


@pytest.mark.usefixtures("_saves_often")
def test_a_damaged_replay_is_refused_and_a_deleted_one_starts_empty():
    train(Regulator, pathwise(), steps=400, **SMALL)
    files = files_of()
    files[1].write_bytes(files[1].read_bytes()[:-9])
    with pytest.raises(sf.FileError, match=rf"{files[1].name} is part of the run's replay"):
        sf.resume("run", env=Regulator, steps=500, verbose=False)
    assert files_of() == files
    shutil.rmtree("run/replay")
    with pytest.warns(UserWarning, match="is gone, so the run goes on with an empty replay"):
        sf.resume("run", env=Regulator, steps=500, verbose=False)
    assert sf.resume("run", env=Regulator, steps=600, verbose=False).steps == 600


@pytest.fixture
def drawn_rewards(monkeypatch):
    """Those that each update learns from."""
    drawn, draw = [], ReplayBuffer.draw

    def noting(*arguments):
        steps = draw(*arguments)
        drawn.append(steps.rewards)
        return steps

    monkeypatch.setattr(ReplayBuffer, "draw", noting)
    return drawn


class Delayed(Regulator):
    """Its episodes have 40 steps, and a new scale counts from the next one."""

    def reset(self, **options):
        self.scale = getattr(self, "next_scale", self.scale)
        return super().reset(**options)

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, False, self.t == 40, {}

    def set_scale(self, scale):
        self.next_scale = scale


@pytest.mark.parametrize("event", ["on_rollout", "on_update"])
@pytest.mark.parametrize(("env", "old_updates"), [(Regulator, 0), (Delayed, 3)])
def test_after_a_hook_has_changed_the_task_no_old_step_is_drawn(
    env, old_updates, event, drawn_rewards
):
    def flip(self, event):
        if event.steps == 64 * 6:
            event.call("set_scale", -1.0)

    train(
        env,
        pathwise(),
        steps=64 * 15,
        network=NARROW,
        hooks=[type("Flip", (sf.Hook,), {event: flip})()],
    )
    has_old = [bool((rewards < 0).any()) for rewards in drawn_rewards]
    assert all(has_old[:5])
    assert not any(has_old[5 + old_updates :])


def test_a_hook_that_only_reads_or_repeats_itself_changes_nothing():
    runs = [
        train(Regulator, pathwise(), steps=490, network=NARROW, hooks=hooks)
        for hooks in ([], [Curriculum()])
    ]
    np.testing.assert_array_equal(*(weights(run.policy) for run in runs))


def test_a_hook_that_empties_the_replay_every_time_is_pointed_out():
    class Drift(sf.Hook):
        def on_update(self, event):
            event.call("set_scale", float(event.steps))

    with pytest.warns(UserWarning, match="calls set_scale before every rollout") as caught:
        train(Regulator, pathwise(), steps=3000, network=NARROW, hooks=[Drift()])
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("calls", "changes"),
    [
        ("set_a:1 set_a:1 set_a:2 set_a:1", "1011"),
        ("set_a:1 set_b:1 get_c: set_a:1", "1100"),
        ("set_a:1 restart: set_a:1", "111"),
        ("add:1 add:1 set_next: set_next:", "1111"),
    ],
)
def test_which_calls_may_change_the_task(calls, changes):
    made = [
        make_call(name, list(given), {}, False)
        for name, given in (one.split(":") for one in calls.split())
    ]
    assert "".join(str(int(may_change_task(made, i))) for i in range(len(made))) == changes


SOURCE = """
from helpers.envs import Regulator

GAINS = {"reward": 1.0}

def paid(reward):
    return GAINS["reward"] * reward

class Mine(Regulator):
    sign = +1

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.sign * paid(reward), *rest
"""


@pytest.mark.filterwarnings("ignore:The episodes of")
@pytest.mark.parametrize(
    ("old", "new", "kwargs"),
    [
        ("1.0}", "-1.0}", {}),
        ("return GAINS", "return -GAINS", {}),
        ("+1", "-1", {}),
        ("self.sign * paid", "-self.sign * paid", {}),
        ("", "", {"env_kwargs": {"scale": -1.0}}),
    ],
)
def test_a_resume_that_changes_the_task_draws_no_old_step(old, new, kwargs, drawn_rewards):
    Path("mine.py").write_text(SOURCE)
    train("mine.py:Mine", pathwise(), steps=300, **SMALL)
    Path("mine.py").write_text(SOURCE.replace(old, new))
    drawn_rewards.clear()
    with pytest.warns(UserWarning, match="code or arguments have changed"):
        sf.resume("run", env="mine.py:Mine", steps=600, verbose=False, **kwargs)
    sf.resume("run", env="mine.py:Mine", steps=700, verbose=False)
    assert np.concatenate(drawn_rewards).min() >= 0
    assert sum(map(rows_in, files_of())) < 1.5 * 400


def test_comments_other_code_and_another_path_leave_the_replay(recwarn):
    Path("mine.py").write_text(SOURCE)
    train("mine.py:Mine", pathwise(), steps=300, **SMALL)
    Path("moved.py").write_text(f"# A comment\nOTHER = 3\n{SOURCE}")
    sf.resume("run", env="moved.py:Mine", steps=400, verbose=False, hooks=[Recorder()])
    assert not recwarn.list
    assert unpack(Path("run/last.safetensors")).header["training"]["replay"]["first"] == 0


def test_an_environment_whose_simulator_refers_back_to_it_trains():
    class Owner(Regulator):
        def __init__(self):
            super().__init__()
            self.env = SimpleNamespace(env=self)

    assert train(Owner, steps=50, network=NARROW).steps == 50
