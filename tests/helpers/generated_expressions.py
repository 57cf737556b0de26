"""Random expressions over every kind of number, as the source of one `CompiledEnv`."""

import math
import warnings

import numpy as np

ARRAYS = {
    "flags": np.bool_,
    "bytes": np.uint8,
    "small": np.int8,
    "wholes": np.int64,
    "singles": np.float32,
    "doubles": np.float64,
}
NUMBERS = ["self.x", "self.y", "self.n", "self.m", "self.flag", "0.1", "3", "True"]
ELEMENTS = [f"self.{name}[{index}]" for name in ARRAYS for index in (0, -1)]
# Python would take hours over a power or a shift of 2⁶².
COUNTS = ["self.count", "-self.count", "2", "self.small[0]", "self.bytes[0]", "self.x"]

OPERATORS = "+ - * / // % & | ^ == != < <= > >="
OF_ONE = """
    - ~ abs int float bool round math.floor math.sqrt np.abs np.sign np.square np.floor np.isnan
    np.float32 np.int64 np.uint8
"""
OF_TWO = "min max np.minimum np.maximum np.logical_and np.fmod"

BINARY_FORMS = [f"({{}} {symbol} {{}})" for symbol in OPERATORS.split()]
FORMS = [
    *BINARY_FORMS,
    *("({} ** COUNT)", "({} << COUNT)", "({} >> COUNT)", "(not {})", "({} and {})", "({} or {})"),
    *("({} if {} else {})", "divmod({}, {})[1]", "round({}, 1)", "np.clip({}, -1, {})"),
    *(f"({name}({{}}))" for name in OF_ONE.split()),
    *(f"{name}({{}}, {{}})" for name in OF_TWO.split()),
]
ARRAY_FORMS = [*BINARY_FORMS, "np.where({}, {}, {})", "np.maximum({}, {})", "(-{})", "(~{})"]
# Libraries differ in the last bit of these, so nothing that rounds is applied to them.
LAST_FORMS = ["max(0.0, math.log({}))", "math.exp({})", "np.log({})", "math.acos({})"]

MODULE = """\
import math
import numpy as np
import surefoot as sf
from gymnasium.spaces import Box, Discrete

class Expressions(sf.CompiledEnv):
    observation_space, action_space = Box(0, 1, (1,)), Discrete({count})
    x: float; y: float; n: int; m: int; count: int; flag: bool
    {arrays}

    def start(self, rng): pass
    def observe(self): return 0.0
    def advance(self, action, rng):
{calls}
{functions}
"""


def random_state(rng, *, extreme):
    reals, wholes = [0.1, 0.25, -2.5, 3.0, 0.5, 1.5, -0.3, 0.0], [0, 1, 2, 3, -1, -7, 100]
    if extreme:
        reals += [math.nan, math.inf, -math.inf, 1e30]
        wholes += [127, 200, 255, 2**53 + 1, 2**62, -(2**63)]
    state = {"flag": bool(rng.integers(2)), "count": int(rng.choice([0, 1, 2, -1, 7, 70]))}
    state["x"], state["y"] = rng.choice(reals, 2).tolist()
    state["n"], state["m"] = rng.choice(wholes, 2).tolist()
    for name, dtype in ARRAYS.items():
        state[name] = rng.choice(reals if np.dtype(dtype).kind == "f" else wholes, 3).astype(dtype)
    return state


def random_expressions(rng, count):
    def filled(forms, make_operand):
        """A form with operands. It is drawn again if their types make no sense in Python."""
        while True:
            form = rng.choice(forms).replace("COUNT", rng.choice(COUNTS))
            text = form.format(*(make_operand(i) for i in range(form.count("{}"))))
            if _has_a_usual_type(text):
                return text

    def number(depth):
        if depth == 0:
            return rng.choice(NUMBERS if rng.random() < 0.5 else ELEMENTS)
        return filled(FORMS, lambda _: number(rng.integers(depth)))

    def array(depth):
        if depth == 0:
            return f"self.{rng.choice(list(ARRAYS))}"
        return filled(
            ARRAY_FORMS, lambda i: number(0) if i and rng.random() < 0.5 else array(depth - 1)
        )

    def expression(index):
        if index % 10 == 0:
            return f"{array(rng.integers(1, 3))}[1]"
        return filled(LAST_FORMS, lambda _: number(1)) if index % 10 == 1 else number(3)

    return list(map(expression, range(count)))


def module_of(expressions, group=20):
    """The reward for action k is expression k. Numba compiles short functions faster."""
    calls, functions = [], []
    for first in range(0, len(expressions), group):
        calls.append(
            f"        if action < {first + group}: return from_{first}(self, action), False"
        )
        functions.append(f"def from_{first}(self, action):")
        for index, text in enumerate(expressions[first : first + group], first):
            functions.append(f"    if action == {index}: return {text}")
        functions.append("    return 0.0")
    arrays = [f"{name}: np.ndarray = np.zeros(3, '{np.dtype(t)}')" for name, t in ARRAYS.items()]
    return MODULE.format(
        count=len(expressions),
        arrays="; ".join(arrays),
        calls="\n".join([*calls, "        return 0.0, False"]),
        functions="\n".join(functions),
    )


def _has_a_usual_type(text):
    class Ones:
        x, y, n, m, count, flag = 1.0, 1.0, 1, 1, 1, True

    for name, dtype in ARRAYS.items():
        setattr(Ones, name, np.ones(3, dtype))
    try:
        with warnings.catch_warnings(action="ignore"):
            value = eval(text, {"self": Ones, "np": np, "math": math})
    except (TypeError, ArithmeticError, ValueError):
        return False
    return np.asarray(value).dtype not in (np.float16, np.complex128, object)
