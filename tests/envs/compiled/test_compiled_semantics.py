"""Compiled code gives what Python and NumPy give, or an error that names the line."""

import re
import runpy

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers.compiled_envs import copies_of
from helpers.generated_expressions import module_of, random_expressions, random_state

import surefoot as sf
from surefoot.envs.compiled.line_errors import LineError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


def class_in(source, name, folder):
    (folder / "written.py").write_text(source)
    return runpy.run_path(str(folder / "written.py"))[name]


def test_generated_expressions_give_pythons_answer_or_a_named_error(tmp_path):
    rng = np.random.default_rng(0)
    expressions = random_expressions(rng, 140)
    cls = class_in(module_of(expressions), "Expressions", tmp_path)
    states = [random_state(rng, extreme=index % 2) for index in range(50)]
    envs, copies = [cls(**state) for state in states], copies_of(*(cls(**s) for s in states))
    equal = 0
    for action, text in enumerate(expressions):
        for copy, env in enumerate(envs):
            expected, found = outcome(env.step, action), outcome(copies.step, copy, action)
            if isinstance(expected, Exception):
                assert isinstance(found, Exception), (text, states[copy])
            elif isinstance(found, Exception):
                assert isinstance(found, LineError), (text, states[copy])
                assert text in str(found)
            else:
                assert found[1] == pytest.approx(expected[1], 1e-6, 0, nan_ok=True), (text, copy)
                equal += 1
    assert equal > 0.85 * len(expressions) * len(envs)


# Each has the answer that is worked out by hand, or the error. Both forms are held to it.
STATEMENTS = {
    "result = 10 ** -self.stage": 0.01,
    "result = 3.0 // (self.stage / 20)": 29,
    "result = (self.cells[0] > 0) + (self.cells[1] > 0)": 1,
    "result = (self.stage > 0) + (self.stage > 1)": 2,
    "result = ~(self.stage > 0)": -2,
    "result = self.bytes[0] + self.bytes[1]": 44,
    "result = (2**53 + 1 if self.stage else 0.5) % 2": 1,
    "result = np.sign(self.bytes[0])": 1,
    "result = ((self.cells / 10).astype(np.float32) == 0.1)[0]": 1,
    "self.cells -= self.cells[:1]; result = self.cells[2]": 3,
    "self.points -= self.points[0]; result = self.points[1, 1]": 2,
    "self.cells[1:] += self.cells[:-1]; result = self.cells[2]": 6,
    "self.cells[::-1] = self.cells; result = self.cells[0] * 10 + self.cells[2]": 41,
    "self.cells[1:] = self.points.T.reshape(1, 4)[:, :2]; result = self.cells[2]": 3,
    "result = self.cells[0] / (self.stage - 2)": np.inf,
    "result = 1.0 / (self.stage - 2)": ZeroDivisionError,
    "result = rng.integers(self.stage - 2)": ValueError,
    "result = rng.normal(0.0, -self.stage)": ValueError,
    "result = only_if_positive(-self.stage)": UnboundLocalError,
    "result = max(0.0, math.log(self.stage - 2))": ValueError,
    "result = self.cells[self.cells[:2] > 0][0]": IndexError,
    "result = int(self.cells[0] * np.nan)": (ValueError, LineError),
    "result = wrapped_product(self.bytes[0], 2**62) + narrow(self.bytes) + 100": 300,
    "queue = [(3.0, 0)]; heapq.heappush(queue, (self.cells[1], 7)); result = queue[0][1]": 7,
    "counts = {1: 5}; result = counts.setdefault(self.points[0, 1], 3) + counts[2]": 6,
    "result = PARTS[1]['count'] + PARTS[self.stage - 2]['count']": 44,
    "items = [0 for _ in range(2)]; items.append(self.cells[0] / 2); result = sum(items)": 0.5,
}
# Python has an answer to these, which compiled code cannot give.
BEYOND = {
    "result = self.stage * 2**62": "An int has 64 bits",
    "result = 10 ** (1 - self.stage)": "Make the base a float",
    "result = np.argsort(self.cells * 0)[0]": 'kind="stable"',
}

MODULE = """\
import heapq, math, numba
import numpy as np
import surefoot as sf
from gymnasium.spaces import Box, Discrete

PARTS = np.array([(200, 0.5), (100, 1.5)], [("count", "u1"), ("mass", "f8")])

def only_if_positive(number):
    if number > 0:
        chosen = number
    return chosen

# The Python form runs these compiled too, by Numba's rules, and gets Python's numbers from them.
wrapped_product = numba.njit(lambda a, b: a * b)
narrow = numba.njit(lambda array: array[0])

class Statements(sf.CompiledEnv):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(99)
    stage: int = 2
    cells: np.ndarray = np.array([1.0, 2.0, 4.0])
    points: np.ndarray = np.array([[1, 2], [3, 4]])
    bytes: np.ndarray = np.array([200, 100], np.uint8)

    def start(self, rng): pass
    def observe(self): return 0.0
    def advance(self, action, rng):
{branches}
        return 0.0, False
"""
LINES = [*STATEMENTS, *BEYOND]


@pytest.fixture(scope="module")
def statements(tmp_path_factory):
    branches = [
        f"        if action == {action}: {line}; return result, False"
        for action, line in enumerate(LINES)
    ]
    source = MODULE.format(branches="\n".join(branches))
    return class_in(source, "Statements", tmp_path_factory.mktemp("statements"))


@pytest.mark.parametrize(("line", "expected"), STATEMENTS.items())
def test_a_statement_does_what_it_does_in_python(line, expected, statements):
    action = LINES.index(line)
    for found in (
        outcome(statements().step, action),
        outcome(copies_of(statements()).step, 0, action),
    ):
        if isinstance(expected, type | tuple):
            assert isinstance(found, expected)
        else:
            assert found[1] == expected


@pytest.mark.parametrize(("line", "cause"), BEYOND.items())
def test_an_answer_that_cannot_be_given_is_an_error_with_its_line(line, cause, statements):
    with pytest.raises(sf.EnvError) as caught:
        copies_of(statements()).step(0, LINES.index(line))
    place, shown, reason, way_out = str(caught.value).splitlines()
    assert "Statements.advance" in place
    assert line in shown
    assert cause in reason
    assert "compile_env=False" in way_out


class Tally(sf.CompiledEnv):
    """It counts past its observation's dtype, or past 64 bits, after the trial of 40 steps."""

    observation_space, action_space = Box(0, 255, (1,), np.uint8), Discrete(2)
    growth = 1
    count: int = 0
    size: int = 1

    def start(self, rng):
        pass

    def advance(self, action, rng):
        self.count += 1
        self.size *= self.growth
        return 0.0, False

    def observe(self):
        return self.count


def train_tally(steps=512, **settings):
    sf.train(Tally, sf.PPO(n_steps=steps), steps=steps, n_envs=1, eval_every=0, **settings)


@pytest.mark.parametrize("compile_env", [True, False])
def test_an_observed_integer_outside_its_dtype_stops_the_run(compile_env):
    with pytest.raises(sf.EnvError, match=r"step 256: .*has 256, which its space's uint8 cannot"):
        train_tally(compile_env=compile_env)


def test_an_integer_past_64_bits_stops_the_run():
    with pytest.raises(sf.EnvError, match=r"self\.size \*= self\.growth\nAn int has 64 bits"):
        train_tally(env_kwargs={"growth": 2})


def test_one_that_the_trial_meets_leaves_the_run_to_python(capsys):
    train_tally(env_kwargs={"growth": 100}, steps=64)
    said = " ".join("".join(capsys.readouterr()).split())
    assert re.search(r"in Python, because of Tally.advance, line \d+. An int has 64 bits", said)
