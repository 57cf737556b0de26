"""A `CompiledEnv` as a Gymnasium environment, and what its compiled form computes."""

import dataclasses
import enum
import math
import re
import runpy
import subprocess
import sys
from typing import NamedTuple

import numba
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiBinary
from gymnasium.utils.env_checker import check_env
from helpers.compiled_envs import Cart, Echo, Ring, copies_of
from helpers.processes import environment

import surefoot as sf
from surefoot.envs.compiled.intrinsics import generator_at, generator_state, generator_words


@pytest.mark.filterwarnings("ignore::UserWarning")  # advice on bounds and shapes
@pytest.mark.parametrize("env", [Ring(), Echo(MultiBinary(2)), Echo(Box(-1, 1, (2,)))])
def test_gymnasium_accepts_an_instance(env):
    check_env(env, skip_render_check=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sb3_trains_on_an_instance():
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", Cart(), n_steps=32, batch_size=32, n_epochs=1).learn(32)
    assert 0 < max(episode["l"] for episode in model.ep_info_buffer) <= Cart.max_episode_steps


def test_each_instance_has_its_own_state_and_keywords_set_it():
    first, second = Cart(x=2, speeds=[1, 2], winds=[0.5]), Cart()
    first.speeds += 1
    second.speeds += 1
    assert (first.x, type(first.x), first.speeds.tolist()) == (2.0, float, [2.0, 3.0])
    assert Language(corner=[[1], 2]).corner == ((1,), 2)  # as a flag or a file gives it
    assert (first.winds.shape, Cart.speeds.tolist()) == ((1,), [0.0, 0.0])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"egde": 1}, "Cart has no field 'egde'.*edge"),
        ({"lifetime": 0.5}, "Cart.lifetime is declared as int, and cannot be 0.5"),
        ({"speeds": np.zeros(2_000_000)}, "state of Cart is over 10,000,000 bytes"),
        ({"max_episode_steps": 0}, "max_episode_steps must be None or a whole number above 0"),
    ],
)
def test_a_bad_value_is_refused(values, message):
    with pytest.raises((sf.EnvError, TypeError), match=message):
        copies_of(Cart(**values))


def test_the_generator_makes_numpys_draws_and_ends_in_its_state():
    def draw(rng):  # A float32 takes half of a draw, and leaves the other for the next.
        halves = [rng.random(None, np.float32) for _ in range(3)]
        return rng.random(), rng.standard_normal(), halves[0], halves[1], halves[2]

    compiled_draw = numba.njit(draw)
    draw_at = numba.njit(lambda address: compiled_draw(generator_at(address)))
    for seed in (0, 2**70):
        rng = np.random.default_rng(seed)
        words = generator_words(rng.bit_generator.state)
        for _ in range(301):
            assert draw_at(words.ctypes.data) == draw(rng)
        assert generator_state(words) == rng.bit_generator.state


class Point(NamedTuple):
    x: float
    y: float = 7.0


class Side(enum.IntEnum):
    LEFT = 0
    RIGHT = 1


@dataclasses.dataclass
class Physics:
    gravity: float = 9.8


PHYSICS, ORIGIN = Physics(), Point(1.0, 2.0)
rng = np.random.default_rng()  # A script often has one. The argument of that name hides it.


def scaled(x, factor=2.0):
    return x * factor


@numba.njit
def first_of(array):
    return array[0]


class Plain(sf.CompiledEnv):
    observation_space, action_space = Box(-np.inf, np.inf, (1,), np.float64), Box(-1, 1, (1,))

    x: float = 0.0
    count: int = 0
    cells: np.ndarray = np.zeros(3)

    def start(self, rng):
        self.x = 0.5

    def advance(self, action, rng):
        return 0.0, False

    def observe(self):
        return self.x


class Language(Plain):
    observation_space = Box(-np.inf, np.inf, (10,), np.float64)
    corner, mode, squash = Point(3, 4), "fast", np.tanh

    @property
    def twice(self):
        return 2 * self.x

    @staticmethod
    def shifted(x, by=1.0):
        return x + by

    def mixed(self, x, weight=0.5):
        return weight * x + self.squash(self.x)

    def start(self, rng):
        Plain.start(self, rng)

    def advance(self, action, rng):
        self.cells += action
        self.x = max([rng.random() for _ in range(2)])
        self.count = Side.RIGHT if self.count == Side.LEFT else Side.LEFT
        return self.x > 0.5, self.count

    def observe(self):
        methods = self.twice, self.shifted(self.x, by=3.0), self.mixed(weight=2.0, x=1.0)
        functions = scaled(self.x) + scaled(1.0, factor=self.x), first_of(self.cells)
        constants = ORIGIN.y + Point(self.x).y + self.corner.y, PHYSICS.gravity * math.pi
        return methods, functions, constants, self.count, Side.RIGHT, float(self.mode == "fast")


class LinearAlgebra(Plain):
    observation_space = Box(-np.inf, np.inf, (15,), np.float64)
    matrix = np.arange(6.0).reshape(2, 3).T

    def advance(self, action, rng):
        self.cells[self.count % 3] = action[0]
        self.count += 1
        return np.dot(self.cells, self.cells), False

    def observe(self):
        v, m = self.cells, self.matrix
        limited = np.clip(v[0], -0.5, 0.5), np.clip(v[1], None, 0.1), np.clip(v, 0.0, None)
        return limited, np.linalg.norm(v), v @ m, m @ v[:2], m.T @ m


class Draws(Plain):
    observation_space = Box(-np.inf, np.inf, (3,), np.float64)
    prices = np.array([1.0, 2.0, 4.0])

    def advance(self, action, rng):
        self.cells[0] = rng.choice(self.prices) + 10 * rng.integers(7)
        self.cells[1] = rng.choice(self.prices, p=(0.2, 0.3, 0.5))
        self.cells[2] = rng.uniform(0.0, self.prices)[2]
        return rng.normal(self.prices, 0.1)[1], False

    def observe(self):
        return self.cells


@pytest.mark.parametrize("cls", [Language, LinearAlgebra, Draws])
def test_the_compiled_form_computes_what_python_does(cls):
    env, copies = cls(), copies_of(cls())
    copies.seed(0, 5)
    assert copies.reset(0) == pytest.approx(env.reset(seed=5)[0], rel=1e-12)
    for action in np.random.default_rng(0).uniform(-1, 1, (30, 1)).astype(np.float32):
        for ours, theirs in zip(copies.step(0, action), env.step(action)[:4], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-12)


class OutOfRange(Plain):
    far, case = np.array([0, 10**8]), 0

    def advance(self, action, rng):
        if self.case == 0:
            self.cells[3] = 1.0
        elif self.case == 1:
            self.cells[-4] = 1.0
        elif self.case == 2:
            self.x = self.cells[self.far][0]
        elif self.case == 3:
            self.cells[self.far[1:]] = 1.0
        elif self.case == 4:
            self.x = first_of(self.cells[:0])
        elif self.case == 5:
            self.x = ORIGIN[self.far[1]]
        elif self.case == 6:
            self.cells += self.far
        else:
            np.add(self.far, 1.0, self.cells)
        return 0.0, False


@pytest.mark.parametrize("case", range(8))
def test_reaching_outside_an_array_raises_and_writes_nothing(case):
    copies = copies_of(OutOfRange(case=case))
    before = copies.records.tobytes()
    with pytest.raises(IndexError if case < 6 else ValueError, match=r"out of|shape"):
        copies.step(0, [0.0])
    assert copies.records.tobytes() == before


@pytest.mark.parametrize("stride", [1, -2])
def test_a_table_is_shared_and_not_copied(stride):
    winds = np.zeros(1_000_000)[::stride]
    copies = copies_of(*(Cart(winds=winds) for _ in range(3)))
    assert copies.records.nbytes < 2000
    winds[1] = 0.25  # which only code that reads the array itself can see
    for copy in range(3):
        assert copies.step(copy, [0.0, 0.0])[0][1] == 0.25


MODULE = """\
import collections, enum, math, random, types
import numpy as np
import surefoot as sf
from gymnasium.spaces import Box
{top}

class Mine(sf.CompiledEnv):
    observation_space, action_space = Box(-9, 9, (1,)), Box(-1, 1, (1,))
    table, names, rate = np.ones(3), [1, 2], 0.1
    x: float = 0.0
    count: int = 0
    cells: np.ndarray = np.zeros(3)
    counts: np.ndarray = np.zeros(3, np.int64)

    def start(self, rng):
        pass

    def observe(self):
        return self.x

    def advance(self, action, rng):
        self.x += 1.0
        {line}
        return 0.0, False

    {method}
"""


def written(folder, top="", line="pass", method=""):
    """The class that a user has written to a file."""
    (folder / "mine.py").write_text(MODULE.format(top=top, line=line, method=method))
    return runpy.run_path(str(folder / "mine.py"))["Mine"]


def assert_short_error(cls, path, line, cause):
    with pytest.raises(sf.EnvError) as caught:
        copies_of(cls())
    number = [text.strip() for text in path.read_text().splitlines()].index(line) + 1
    place, shown, reason, way_out = str(caught.value).splitlines()
    assert place.endswith(f"at {path}, line {number}:")
    assert shown.strip() == line
    assert cause in reason
    assert not re.search(r"Env_[0-9a-f]|_write|Literal|NumPyRandom", reason)
    assert "compile_env=False" in way_out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("self.x += action", "as in action[0]"),
        ("self.x = action", "as in action[0]"),
        ("self.count = 0.5", "self.count is an int"),
        ("self.counts *= 0.5", "This gives float64, which an array of int64 cannot take in place"),
        ("self.x = self.rate * 2**64", "An int has 64 bits"),
        ("self.x = np.partition(self.cells, 1)[0]", "np.partition has another order"),
        ("self.x = np.diff(self.counts.astype(np.uint8))[0]", "diff takes no uint8"),
        ("self.x = np.tile(self.cells, 2)[0]", "Compiled code has no tile"),
        ("self.count = max(self.count, 0.0)", "self.count is an int, and is given int or float"),
        ("[0, 0][0] = self.x", "start with items of its type"),
        ("self.cells = np.ones(3)", "self.cells[:] = ..."),
        ("self.rate = 0.2", "self.rate is a constant"),
        ("self.table[0] = 2.0", "read-only table"),
        ("self.table += 1.0", "read-only table"),
        ("self.y = 1.0", "`y: float = 0.0`"),
        ("self.x = self.names[0]", "self.names (list). Use a NumPy array, or a tuple"),
        ("self.x = PRICES[0]", "PRICES (dict). Use a NumPy array, or a tuple"),
        ("self.x = self.action_space.high[0]", "self.action_space (Box)"),
        ("self.x = self.cells.flat[7]", "does not check an index"),
        ("self.x = np.random.rand()", "`rng` argument"),
        ("self.x = random.random()", "`rng` argument"),
        ("self.x = self.np_random.random()", "`rng` argument"),
        ("self.x = rng.choice(5, 2)[0]", "It draws one element"),
        ("self.x = self.observe(1)", "observe(self, int)"),
        ("self.x = undefined", "'undefined' is not defined"),
        ("super().start(rng)", "Base.start(self, rng)"),
        ("import os", "Import at the top"),
        ("print(f'{self.x:.2f}')", "f-strings"),
    ],
)
def test_a_line_that_cannot_compile_is_shown_with_its_cause(line, cause, tmp_path):
    cls = written(tmp_path, top="PRICES = {0: 1.0}", line=line)
    assert_short_error(cls, tmp_path / "mine.py", line, cause)


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("def start(self): pass", "must be defined as start(self, rng)"),
        ("def advance(self, action): pass", "must be defined as advance(self, action, rng)"),
        ("def advance(self, action, rng): return 1.0", "must return (reward, terminated)"),
        ("def advance(self, action, rng): return action, False", "as in action[0]"),
        ("def observe(self): pass", "must return a number, an array or a tuple of those"),
    ],
)
def test_a_method_of_the_wrong_form_is_shown(method, cause, tmp_path):
    assert_short_error(written(tmp_path, method=method), tmp_path / "mine.py", method, cause)


def test_an_error_in_a_helper_is_shown_there(tmp_path):
    helper = "def helper(x): return math.sin(x)"
    cls = written(tmp_path, top=helper, line="self.x = helper(action)")
    assert_short_error(cls, tmp_path / "mine.py", helper, "sin(array")


def test_a_missing_method_is_named(tmp_path):
    with pytest.raises(sf.EnvError, match=r"Mine .* must define observe\(self\)"):
        copies_of(written(tmp_path, method="del observe")())


@pytest.mark.parametrize(
    ("top", "value", "edits"),
    [
        ("RATE = {}", "RATE", ("1", "2")),
        ("RATES = np.array([{}])", "RATES[0]", ("1", "2")),
        ("SETTINGS = types.SimpleNamespace(rate={})", "SETTINGS.rate", ("1", "2")),
        ("def rate(x={}): return x", "rate()", ("1", "2")),
        ("class Rate(enum.IntEnum): LOW = {}", "Rate.LOW.value", ("1", "2")),
        ("Pair = collections.namedtuple('Pair', '{}')", "Pair(1, 2).a", ("a b", "b a")),
    ],
)
def test_an_edit_of_a_global_is_noticed(top, value, edits, tmp_path):
    for expected, edit in enumerate(edits, 1):
        cls = written(tmp_path, top=top.format(edit), line=f"return {value}, False")
        assert copies_of(cls()).step(0, [0.0])[1] == expected


UP, DOWN = (lambda x: x + 1), (lambda x: x - 1)


class Chosen(Plain):
    rule = None

    def advance(self, action, rng):
        return UP(0) * DOWN(0) * self.rule(10), False


def test_a_choice_between_two_lambdas_that_are_both_used_elsewhere_is_noticed():
    rewards = [copies_of(Chosen(rule=rule)).step(0, [0.0])[1] for rule in (UP, DOWN)]
    assert rewards == [-11, -9]


def test_another_process_reuses_the_code_until_a_helper_in_another_file_is_edited(tmp_path):
    line = "return wages.pay() + np.sum(action), False"
    (tmp_path / "mine.py").write_text(MODULE.format(top="import wages", line=line, method=""))
    program = (
        "import mine, helpers.compiled_envs as c; print(c.copies_of(mine.Mine()).step(0, [0])[1])"
    )
    own_cache = environment(NUMBA_CACHE_DIR=str(tmp_path / "cache"))

    def reward_and_whether_it_compiled(pay):
        (tmp_path / "wages.py").write_text(f"def pay(): return {pay}")
        command = [sys.executable, "-c", program]
        done = subprocess.run(command, env=own_cache, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return float(done.stdout), "Compiling Mine" in done.stderr

    assert reward_and_whether_it_compiled(1) == (1, True)
    assert reward_and_whether_it_compiled(1) == (1, False)
    assert reward_and_whether_it_compiled(20) == (20, True)
    (folder,) = [path for path in (tmp_path / "cache").iterdir() if any(path.rglob("*.nbc"))]
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*.nb?")]} == {0}
