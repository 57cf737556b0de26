"""One step, reset or mask of a compiled copy, beside the same in its Python form.

Both forms start from the copy's present state, so rounding does not add up over steps. It can still
tip a comparison, or be all that a subtraction leaves. So a difference counts only if the Python
form cannot be brought to the compiled result by nudging the floats of that state.
"""

import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs import instability
from surefoot.envs.checks import FAILURES, pass_on_signal, users_lines
from surefoot.envs.compiled.base import CompiledEnv
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.envs.compiled.intrinsics import generator_words
from surefoot.envs.masks import mask_reader
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.tree import leaves_of

# All three allow for a few last bits of float32, which a float64 field may have passed through.
RELATIVE_TOLERANCE = 1e-5
ABSOLUTE_TOLERANCE = 5e-7
NUDGE = 1e-6  # relative

REWARD, OBSERVATION, INFO, FIELD = "reward", "observation", "info", "self."
_GENERATOR = "rng"
_MOST_NUDGES = 20  # each way. After `v /= norm(v)`, each may tip `norm(v) >= 1` only by chance.

Results = dict[str, Any]  # numbers and arrays, by the names that a message gives them


class Difference(Exception):
    """How the two forms differ, as a sentence."""


class Comparison:
    """Each method moves a copy on as its compiled code does, or raises a `Difference`.

    `usual_size` gives the usual magnitude of a result. Rounding is relative to that, also in a step
    where the result happens to be near 0.
    """

    def __init__(
        self, copies: EnvCopies, actions: ActionLayout, usual_size: Callable[[str], Any]
    ) -> None:
        self._copies = copies
        self._actions = actions
        self._usual_size = usual_size
        self._shares_simulator = bool(copies.simulators) and not copies.is_twin
        self._leaves = list(leaves_of(copies.envs[0].observation_space, "observation"))
        # The real task keeps a twin's state in other attributes, and shows it in the observation.
        self._fields = [] if copies.is_twin else [field.name for field in copies.entry.layout.state]

    def reset(self, copy: int) -> None:
        def in_python(env: CompiledEnv) -> Results:
            return self._parts(env.reset()[0])

        def compiled() -> Results:
            return self._newest_frames(self._copies.reset(copy))

        self._compare("start", copy, in_python, compiled)

    def mask(self, copy: int) -> None:
        def in_python(env: CompiledEnv) -> Results:
            read_mask: Any = mask_reader(env, self._actions)
            return {"mask": read_mask({})}

        def compiled() -> Results:
            return {"mask": self._copies.mask(copy, self._actions.mask_size)}

        self._compare("action_masks", copy, in_python, compiled)

    def step(self, copy: int, action: Any) -> bool:
        """Returns whether the episode has ended."""

        before = self._copies.records["_observation"][copy].copy()

        def named(reward: Any, terminated: Any, truncated: Any, info: Any) -> Results:
            ends = {"terminated": bool(terminated), "truncated": truncated}
            names = self._copies.info_names
            numbers = {f"{INFO}[{name!r}]": float(info.get(name, np.nan)) for name in names}
            return {REWARD: float(reward), **ends, **numbers}

        def in_python(env: CompiledEnv) -> Results:
            step = env.step(action)
            if step[4].get(instability.KEY):  # It has no observation of its own.
                return named(*step[1:]) | self._newest_frames(before)
            return named(*step[1:]) | self._parts(step[0])

        def compiled() -> Results:
            row, *outcome = self._copies.step_with_info(copy, action)
            return named(*outcome) | self._newest_frames(row)

        results = self._compare("advance", copy, in_python, compiled)
        return bool(results["terminated"] or results["truncated"])

    def _parts(self, observation: Any) -> Results:
        """Of the Python form's observation, which is one frame."""
        return {OBSERVATION + leaf.label: np.ravel(leaf.pick(observation)) for leaf in self._leaves}

    def _newest_frames(self, row: Array) -> Results:
        """The same parts of a record's observation."""
        stacks = {leaf.label: self._copies.frames[leaf.label] for leaf in self._leaves}
        return {OBSERVATION + label: row[own.newest : own.end] for label, own in stacks.items()}

    def _compare(
        self,
        method: str,
        copy: int,
        in_python: Callable[[CompiledEnv], Results],
        compiled: Callable[[], Results],
    ) -> Results:
        copies = self._copies
        start = copies.state_of(copy)
        run_python = partial(self._run_python, copy, in_python)
        python = run_python(nudge=0)
        if self._shares_simulator:
            copies.load(copy, start)
        results = compiled() | self._simulated(copy)
        record = copies.records[copy].copy()
        results = {FIELD + name: record[name] for name in self._fields} | results
        results[_GENERATOR] = record["_generator"]
        if isinstance(python, dict):
            self._add_unchanged(copy, [python, results])
            if all(_is_equal(python[name], value) for name, value in results.items()):
                return results

        runs = [python] if isinstance(python, dict) else []
        end, nudge = copies.state_of(copy), 0
        while differing := self._differing(results, runs):
            if nudge == _MOST_NUDGES:
                raise Difference(_describe(method, python, results, differing))
            nudge += 1
            for signed in (nudge, -nudge):
                copies.load(copy, start)
                if isinstance(run := run_python(signed), dict):
                    runs.append(run)
            self._add_unchanged(copy, [*runs, results])
            copies.load(copy, end)
        return results

    def _run_python(
        self, copy: int, operation: Callable[[CompiledEnv], Results], nudge: int
    ) -> Results | BaseException:
        env = self._copies.python_form(copy)
        if nudge:
            for field in self._copies.entry.layout.state:
                setattr(env, field.name, _nudged(getattr(env, field.name), nudge))
            if self._shares_simulator:
                self._copies.simulators[copy].nudge(partial(_nudged, nudge=nudge))
        try:
            results = operation(env) | self._simulated(copy)
        except FAILURES as error:
            pass_on_signal(error)
            return error
        results = {FIELD + name: getattr(env, name) for name in self._fields} | results
        results[_GENERATOR] = generator_words(env.np_random.bit_generator.state)
        return results

    def _simulated(self, copy: int) -> Results:
        """MuJoCo's state, and the arrays of its model that have changed."""
        values = self._copies.simulators[copy].values() if self._shares_simulator else {}
        return {FIELD + name: value for name, value in values.items()}

    def _add_unchanged(self, copy: int, runs: list[Results]) -> None:
        """Give each run the arrays of the model that only others have changed."""
        for name in sorted({name for run in runs for name in run}):
            for run in runs:
                if name not in run:
                    run[name] = self._copies.simulators[copy].original(name.removeprefix(FIELD))

    def _differing(self, compiled: Results, runs: list[Results]) -> dict[str, Array]:
        """For each result that no run of the Python form explains, which of its numbers."""
        differing = {}
        for name, value in compiled.items():
            found = np.asarray(value)
            expected = [run[name] for run in runs if np.shape(run[name]) == found.shape]
            wrong = np.ones(found.shape, bool)
            for one in expected:
                wrong &= (found != one) & ~((found != found) & (one != one))  # NaN equals NaN
            real = list(filter(np.isrealobj, expected))
            if wrong.any() and real and found.dtype.kind == "f":
                wrong &= ~self._is_near(name, found, np.array(real, np.float64))
            if wrong.any():
                differing[name] = wrong
        return differing

    def _is_near(self, name: str, found: Array, expected: Array) -> Any:
        """Whether each number is within rounding of the range of the `expected` rows."""
        low, high = expected.min(axis=0), expected.max(axis=0)
        error = np.maximum(low - found, found - high) - (high - low) - ABSOLUTE_TOLERANCE
        size = np.abs(low)
        if not (error <= RELATIVE_TOLERANCE * size).all():
            size = np.maximum(size, self._usual_size(name))
        return np.isfinite(error) & (error <= RELATIVE_TOLERANCE * size)


def _is_equal(python: Any, compiled: Any) -> bool:
    if isinstance(compiled, np.ndarray):
        return np.array_equal(python, compiled)
    return isinstance(python, int | float) and python == compiled


def _nudged(value: Any, nudge: int) -> Any:
    """Equal numbers stay equal. Those such as 3.0 and 0.5 stay, since nothing has rounded them."""
    array = np.asarray(value)
    if array.dtype.kind != "f":
        return value
    change = NUDGE * np.sin(1e4 * nudge * np.frexp(array)[0].astype(np.float64))
    is_rounded = np.isfinite(array) & (array % 2**-10 != 0)
    moved = np.where(is_rounded, array * (1 + change), array).astype(array.dtype)
    return moved if isinstance(value, np.ndarray) else moved.item()


def _describe(
    method: str, python: Results | BaseException, compiled: Results, differing: dict[str, Array]
) -> str:
    if isinstance(python, BaseException):
        error = f"{type(python).__name__}: {str(python).rstrip('.')}"
        return f"{method} goes on when compiled, and in Python raises {error}.{users_lines(python)}"
    name, wrong = next(iter(differing.items()))
    if name == _GENERATOR:
        return f"{method} draws other numbers from rng when compiled than in Python."
    found, expected = np.asarray(compiled[name]), np.asarray(python[name])
    if found.shape != expected.shape:
        shapes = f"the shape {found.shape} when compiled, and {expected.shape} in Python"
        return f"after {method}, {name} has {shapes}."
    index = tuple(np.argwhere(wrong)[0].tolist())
    where = str(list(index)) if index else ""
    found_text, expected_text = (reprlib.repr(array.item(index)) for array in (found, expected))
    return (
        f"after {method}, {name}{where} is {found_text} when compiled, and {expected_text} in "
        "Python."
    )
