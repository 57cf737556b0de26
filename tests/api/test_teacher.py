"""`imitate` fits a student to a trained policy, which may see more than the student does."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers.compiled_envs import Cart
from helpers.envs import Bandit
from helpers.runs import NARROW, Recorder, shaken, train

import surefoot as sf
from surefoot.policy.policy import actor_of
from surefoot.rollout.compiled import CompiledCollector
from surefoot.training.teacher import Teacher

NUMBER = Box(-np.inf, np.inf, (1,))
SMALL = {"actor_layers": (16,), "critic_layers": (16,)}


class Drifting(gym.Env):
    """A hidden speed moves what is seen, and each action should equal that speed."""

    observation_space = Dict(place=NUMBER, speed=NUMBER)
    action_space = Box(-2, 6, (1,))

    def __init__(self, fastest=1.0):
        self.fastest = fastest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = self.np_random.uniform(-1, 1), 0
        self.speed = self.np_random.uniform(0, self.fastest)
        return self.observe(), {}

    def step(self, action):
        self.place, self.t = self.place + self.speed, self.t + 1
        reward = 1 - abs(action[0] - self.speed) / self.fastest if self.t > 1 else 0.0
        return self.observe(), reward, self.t == 5, False, {}

    def observe(self):
        return {"place": np.float32([self.place]), "speed": np.float32([self.speed])}


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch, _one_core):
    monkeypatch.setattr("surefoot.training.student.LEAST_ROUNDS", 15)


@pytest.fixture(scope="module")
def teacher():
    job = {"steps": 1_000, "network": sf.MLP(**SMALL), "env_kwargs": {"fastest": 4.0}}
    return sf.imitate(Drifting, lambda seen: seen["speed"], verbose=False, **job)


@pytest.mark.parametrize(("cell", "frame_stack"), [(None, 2), ("gru", None)])
def test_a_student_with_memory_does_without_the_hidden_entry(teacher, cell, frame_stack, capsys):
    teacher.save("teacher")
    network = sf.MLP(**SMALL, cell=cell, hidden_size=cell and 16, critic_only="speed")
    student = sf.imitate(Drifting, "teacher", steps=3_000, network=network, frame_stack=frame_stack)
    assert capsys.readouterr().out.startswith("The teacher returns 3.9")
    assert student.env_kwargs == {"fastest": 4.0}
    assert sf.evaluate(student, Drifting, episodes=50).mean > 0.95 * 4

    sf.export(student, "student.onnx")
    inputs = [one.name for one in onnxruntime.InferenceSession("student.onnx").get_inputs()]
    assert not any("speed" in name for name in inputs)
    state = student.step({"place": [0.5]})[1] if cell else None
    action, _ = student.step({"place": [3.5] if cell else [[0.5], [3.5]]}, state)
    assert action == pytest.approx([3.0], abs=0.3)


def test_a_student_that_cannot_know_is_pointed_out(teacher):
    class Still(Drifting):
        def observe(self):
            return super().observe() | {"place": np.float32([0])}

    job = {"steps": 200, "env_kwargs": {"fastest": 4.0}, "verbose": False}
    with pytest.warns(UserWarning, match="a student needs memory"):
        sf.imitate(Still, teacher, network=sf.MLP(**SMALL, critic_only="speed"), **job)


class Wandering(gym.Env):
    """Several kinds of entries and actions, masks, and episodes of any length."""

    observation_space = Dict(a=Box(-9, 9, (2, 3)), b=Discrete(4, start=1), c=NUMBER)
    action_space = Dict(gear=Discrete(3, start=-1), lights=MultiBinary(1), pedal=Box(2, 5, (2,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, self.np_random.random() < 0.2, False, {}

    def observe(self):
        self.b, normal = int(self.np_random.integers(1, 5)), self.np_random.normal
        return {"a": np.float32(normal(size=(2, 3))), "b": self.b, "c": np.float32(normal(size=1))}

    def action_masks(self):
        return [self.b != 1, self.b != 2, True, True, self.b != 3]


@pytest.mark.parametrize(
    ("cell", "frames", "students_frames"), [(None, 1, 3), (None, 5, 1), ("lstm", 3, 2)]
)
def test_the_labels_are_what_the_teacher_does_when_it_sees_the_same_episodes(
    cell, frames, students_frames
):
    def rollouts_of(network, frames):
        seen, job = Recorder(), {"steps": 90, "n_envs": 3, "norm_obs": False}
        ppo = sf.PPO(n_steps=3, n_epochs=1)
        run = train(Wandering, ppo, network=network, frame_stack=frames, hooks=seen, **job)
        return run.policy, seen.rollouts

    network = sf.MLP(**SMALL, cell=cell, sequence_length=cell and 3, critic_only="c")
    expert, own = rollouts_of(network, frames)
    expert, (student, rollouts) = shaken(expert), rollouts_of(NARROW, students_frames)
    labeller = Teacher(actor_of(expert), frames, student._state, 3, np.random.default_rng(0))
    states, layout = [None] * 3, expert._state.observations
    for mine, students in zip(own, rollouts, strict=True):  # No observation depends on an action.
        labels, row = labeller.label(students).actions, 0
        for env, size, is_first in zip(
            mine.segment_envs, mine.segment_sizes, mine.segment_is_first, strict=True
        ):
            states[env] = None if is_first else states[env]
            for _ in range(size):
                seen = {
                    leaf.path[0]: mine.observations[row, columns].reshape(leaf.shape)
                    for leaf, _, columns, _ in layout.parts
                }
                action, states[env] = expert.step(seen, states[env], action_masks=mine.masks[row])
                wanted = expert._state.actions.samples_of(action)[0]
                np.testing.assert_allclose(labels[row], wanted, atol=1e-5)
                row += 1


def test_a_student_of_a_compiled_task_takes_no_step_in_python(monkeypatch):
    expert = shaken(train(Cart, network=NARROW, steps=300).policy)
    monkeypatch.setattr("surefoot.rollout.sequential.SequentialCollector.collect", None)
    steps, collect = [], CompiledCollector.collect

    def counted(self, actor, until):
        steps.extend(() if until.seeded else until.by_env.values())
        return collect(self, actor, until)

    monkeypatch.setattr(CompiledCollector, "collect", counted)
    student = sf.imitate(Cart, expert, steps=2_048, network=NARROW, verbose=False)
    assert sum(steps) == 2 * 2_048  # for the actor, and for the critic
    seen = np.random.default_rng(0).uniform(0, 1, (50, 4)).round() * [0.5, 0.3, 0.3, 1]
    np.testing.assert_allclose(student.predict(seen), expert.predict(seen), atol=0.3)


def test_a_student_with_a_cnn_learns_in_a_vector_environment(teacher, monkeypatch):
    class Filmed(Drifting):
        observation_space = Dict(
            Drifting.observation_space.spaces | {"picture": Box(0, 255, (16, 16, 1), np.uint8)}
        )

        def observe(self):
            return super().observe() | {"picture": np.full((16, 16, 1), 60 * self.speed, np.uint8)}

    monkeypatch.setattr("surefoot.algorithms.cloning.ACTOR_STEPS", 25)
    env = gym.vector.SyncVectorEnv([partial(Filmed, 4.0)] * 3)
    network = sf.CNN(cnn_features=16, critic_only="speed,place")
    student = sf.imitate(env, teacher, steps=150, network=network, verbose=False)
    assert sf.evaluate(student, partial(Filmed, 4.0)).mean > 0.85 * 4


def test_a_student_may_read_an_entry_that_the_teacher_never_had(teacher):
    class Camera(Drifting):
        observation_space = Dict(Drifting.observation_space.spaces | {"a_dial": NUMBER})

        def observe(self):
            return super().observe() | {"a_dial": np.float32([100 - self.speed])}

    network = sf.MLP(**SMALL, critic_only="speed,place")
    env = partial(Camera, 4.0)
    student = sf.imitate(env, teacher, steps=500, network=network, verbose=False)
    assert student.predict({"a_dial": [97.0]}) == pytest.approx([3.0], abs=0.1)


def test_a_student_acts_at_its_teachers_scale():
    def env():
        def pay(seen, action):
            return -abs(action[0] - 2000 - 500 * seen[0])

        return Bandit(NUMBER, NUMBER, lambda rng: np.float32(rng.normal(size=1)), pay)

    job = {"steps": 500, "network": NARROW, "verbose": False}
    student = sf.imitate(env, sf.imitate(env, lambda seen: 2000 + 500 * seen, **job), **job)
    assert student.predict([1.0]) == pytest.approx([2500], abs=25)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"expert": "nowhere"}, sf.FileError, "nowhere"),
        ({"wrappers": "FilterObservation(['place'])"}, sf.EnvError, "observation space"),
        (
            {"env": lambda: Bandit(Drifting.observation_space, Discrete(2), None, None)},
            sf.EnvError,
            "action space",
        ),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, settings, error, message):
    with pytest.raises(error, match=message):
        sf.imitate(**{"env": Drifting, "expert": teacher, "action_masks": False} | settings)
