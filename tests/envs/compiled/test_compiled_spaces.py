"""Dict and Tuple spaces in a `CompiledEnv`: what its methods get and may return, in both forms."""

import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.utils.env_checker import check_env
from helpers.compiled_envs import Rover, copies_of, unbounded
from helpers.runs import train

import surefoot as sf
from surefoot.core.errors import DataError
from surefoot.spaces.observations import ObservationLayout

TOTAL = "total"


def test_the_python_form_gives_each_part_in_the_shape_and_dtype_of_its_space():
    env = Rover()
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space
    assert list(observation) == ["sensed", "hidden", "action_mask"]
    assert observation["sensed"].tolist() == [np.float32(env.x), 0, 0]
    assert observation["hidden"][0] == 2
    assert observation["hidden"][1]["wind"].tolist() == [[env.wind[0]], [env.wind[1]]]
    assert observation["action_mask"].tolist() == [1, 0, 1, 1, 1]


class Mirror(sf.CompiledEnv):
    """Observes its action, in each way of writing and reading a dict."""

    arm = Tuple([Box(-1, 1, (2, 2)), Discrete(4, start=3)])
    legs = Dict([("right", Box(0, 1, ())), ("left", Box(0, 1, ()))])
    action_space = Dict([("legs", legs), ("arm", arm), ("dials", MultiDiscrete([2, 3]))])
    observation_space = Dict(
        arm=Tuple([unbounded(4), Discrete(4, start=3)]),
        legs=Dict(left=unbounded(), right=unbounded(), total=unbounded(1)),
        dials=MultiDiscrete([2, 3]),
        count=Box(0, 99, (3,), np.uint8),
    )

    joints: np.ndarray = np.zeros((2, 2))
    dials: np.ndarray = np.zeros(2, np.int64)
    grip: int = 3
    left: float = 0.0
    right: float = 0.0
    total: float = 0.0
    count: int = 0

    def start(self, rng):
        pass

    def advance(self, action, rng):
        joints, self.grip = action["arm"]
        self.joints[:], self.dials[:] = joints, action["dials"]
        legs = action["legs"]
        self.left, self.right = legs["left"], legs["right" if self.grip > 0 else "left"]
        self.total = sum(legs.values())
        for side, push in legs.items():
            self.total += push * (side == "left")
        for side in legs:
            self.total = 2 * self.total + legs[side]
        self.count = len(action) + ("arm" in action) + 10 * ("leg" in action)
        terms = self.reward_terms()
        terms["late"] = 1.0  # It is not observed, so it is an ordinary dict.
        return sum(terms.values()), False

    def reward_terms(self):
        return {"early": self.left}

    def observe_legs(self):
        if self.grip % 2:
            return {"left": self.left, "right": self.right, TOTAL: self.total}
        return dict(total=self.total, right=self.right, left=0)  # noqa: C408

    def observe(self):
        observation = {}
        observation["legs"] = self.observe_legs()
        observation["count"] = [self.count, 1], self.grip
        if self.grip > 4:
            observation["arm"] = self.joints, self.grip
        else:
            observation["arm"] = -self.joints, 3
        observation["dials"] = self.dials
        return observation

    def action_masks(self):
        return {"dials": (True, self.grip > 4, np.ones(3, np.bool_)), "arm": (None, None)}


@pytest.mark.filterwarnings("ignore::UserWarning")  # advice on bounds and shapes
def test_gymnasium_accepts_an_instance():
    check_env(Mirror(), skip_render_check=True)


def test_the_compiled_form_reads_and_writes_dicts_as_python_does():
    env, copies = Mirror(), copies_of(Mirror())
    layout = ObservationLayout(env.observation_space)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(30):
        action = env.action_space.sample()
        observation, reward, *_ = env.step(action)
        row, compiled_reward, *_ = copies.step(0, action)
        assert row[copies.columns_for(layout)].tolist() == layout.copied(observation)[0][0].tolist()
        assert compiled_reward == reward == 1 + float(action["legs"]["left"])
        assert copies.mask(0, 9).tolist() == [True] * 5 + [env.grip > 4] + [True] * 3


def test_a_mask_that_is_nested_as_the_actions_are_passes_the_trial(capsys):
    train(Mirror, sf.PPO(n_steps=40), n_envs=1, steps=40, verbose=True)
    assert "The environment runs compiled" in capsys.readouterr().out


class Pair(sf.CompiledEnv):
    observation_space = Dict(a=unbounded(2), b=Tuple([Discrete(2), MultiBinary(2)]))
    action_space = Discrete(2)

    def start(self, rng):
        pass

    def advance(self, action, rng):
        return 0.0, False


def observing(function):
    function.__name__ = "observe"
    return type("Pair", (Pair,), {"observe": function})


FAULTS = [
    (
        lambda self: {"A": (1.0, 2.0), "c": 1},
        "has no entry['a'], and no entry['b'], and an entry['A'] that its space lacks, and an",
    ),
    (
        lambda self: {"a": (1.0, 2.0), "b": (1,)},
        "observation['b'] has 1 parts, and its space has 2",
    ),
    (lambda self: {"a": {"x": 1.0}, "b": (1, (0, 1))}, "['a'] has a dict, and its space is a Box"),
    (lambda self: (1.0, 2.0), "observation must be a dict with the keys ['a', 'b']"),
    (lambda self: {"a": (1.0, 2.0), "b": np.ones(3)}, "observation['b'] must be a tuple of 2"),
    (lambda self: {"a": 1.0, "b": (1, (0, 1))}, "observation['a'] has 1 numbers, and its space"),
]


@pytest.mark.parametrize(("observe", "message"), FAULTS)
def test_a_wrong_key_or_part_is_named_in_one_line(observe, message):
    with pytest.raises(sf.EnvError, match=re.escape(message)) as caught:
        train(observing(observe), compile_env=False)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("observe", "message"), FAULTS[:3])
def test_compiled_code_names_it_alike(observe, message):
    with pytest.raises(sf.EnvError, match=re.escape(message)):
        train(observing(observe))
    with pytest.raises(DataError, match=re.escape(message)):
        copies_of(observing(observe)()).reset(0)


class WrongKey(Pair):
    action_space = Dict(move=Discrete(2))

    def advance(self, action, rng):
        return action["mvoe"], False

    def observe(self):
        return 0.0


class ChangesAnAlias(Pair):
    def observe(self):
        observation = {"a": (1.0, 2.0), "b": (1, (0, 1))}
        alias = observation
        alias["a"] = 3.0, 4.0
        return observation


class VariableKeys(Pair):
    observation_space = Dict(a=unbounded(), b=unbounded())

    def observe(self):
        return {"a" if self.max_episode_steps is None else "b": 1.0}


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (WrongKey, r"(?s)action\[\"mvoe\"\].*has no key 'mvoe'. Its keys are \['move'\]"),
        (ChangesAnAlias, r"(?s)alias\[\"a\"\].*cannot change this dict"),
        (VariableKeys, r"(?s)VariableKeys.observe.*in braces, with constant keys"),
    ],
)
def test_a_dict_that_cannot_compile_is_shown_with_its_line(cls, message):
    with pytest.raises(sf.EnvError, match=message):
        copies_of(cls())


def test_an_unsupported_leaf_is_refused_by_name():
    env = observing(lambda self: {"name": 1.0})()
    env.observation_space = Dict(name=Text(3))
    for use in (copies_of, Pair.reset):
        with pytest.raises(sf.EnvError, match=r"observation space\['name'\] is a Text"):
            use(env)


@pytest.mark.parametrize("count", [16, 18])  # Python builds these in two other ways than a few.
def test_a_dict_of_many_entries_compiles(count):
    observe = eval(f"lambda self: { ({f'k{i}': float(i) for i in range(count)}) }")
    env = observing(observe)()
    env.observation_space = Dict([(f"k{i}", unbounded()) for i in range(count)])
    copies = copies_of(env)
    row = copies.reset(0)[copies.columns_for(ObservationLayout(env.observation_space))]
    assert row.tolist() == list(range(count))
