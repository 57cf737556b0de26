"""What cannot compile, as the user's file and line and a sentence or two."""

import inspect
import logging
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.core import event

from surefoot.core.errors import EnvError
from surefoot.envs.compiled.base import SIGNATURES
from surefoot.envs.compiled.language.dicts import WRITE_IN_BRACES, FixedDict
from surefoot.envs.compiled.language.numbers import kinds_of
from surefoot.envs.compiled.line_errors import ONE_NUMBER, cannot_compile
from surefoot.envs.compiled.physics.objects import is_mujocos

USE_RNG = "A run could not repeat these random numbers. Draw them from the `rng` argument."
# A pattern in the cause, and what to add to it.
_HINTS = {
    r"scipy": "Install scipy. These work without it: a @ b, np.dot(a, b) and np.linalg.norm(a).",
    r"IMPORT_NAME": "Import at the top of the file.",
    r"FORMAT_WITH_SPEC": "Its f-strings take no format, such as :.2f.",
    r"STORE_GLOBAL": "A global is a constant. Keep what changes in an annotated field.",
    r"Cannot unify": "A variable, or what a function returns, must have one type on all paths.",
    r"null\(\)": "Give each variable of an inner function a value on every path.",
    r"re-entrant": "A function or a method cannot call itself. Write a loop.",
    r"DICT_UPDATE|or_\(\{": 'To add to a dict, write observation["key"] = value.',
}


def advice_on(name: str, value: Any) -> str:
    """What to do about a global or an attribute whose value compiled code cannot hold."""
    if isinstance(value, list | dict | set | tuple):
        fix = "Use a NumPy array, or a tuple of numbers."
    elif is_mujocos(value):
        fix = (
            "Make the model and the data in __init__, and keep each in an attribute of its own. Of "
            "their parts, keep only ids and arrays."
        )
    elif inspect.ismethod(value):
        fix = "Make it an ordinary method, a staticmethod or a function."
    elif callable(value):
        fix = "Write it as a plain function."
    else:
        fix = "Keep what you need of it in numbers, arrays of numbers, tuples or a namedtuple."
    is_array = isinstance(value, np.ndarray)
    kind = f"an array of {value.dtype}" if is_array else type(value).__name__
    return f"Compiled code cannot use {name} ({kind}). {fix}"


def check_signature(name: str, method: FunctionType) -> None:
    """Refuse one of the methods that a rollout calls, if it takes other arguments."""
    arguments = SIGNATURES[name]
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        cause = f"It must be defined as {name}({', '.join(arguments)})."
        raise cannot_compile(method.__code__, method.__code__.co_firstlineno, cause) from None


@contextmanager
def short_errors(
    name: str, entry: Any, functions: set[FunctionType], methods: Mapping[str, FunctionType]
) -> Iterator[None]:
    """Around compiling the dispatcher `entry`, which calls `methods` and so all of `functions`."""
    log = _CompilationLog(name, entry, functions)
    try:
        with event.install_listener("numba:compile", log):
            yield
    except Exception as error:
        if log.failure:
            code, failure = log.failure[0].__code__, log.failure[1]
            raise cannot_compile(code, _line_of(failure, code), _cause(failure)) from None
        for method_name, method in methods.items():
            if fault := _describe_result(method_name, log.results.get(method)):
                code = method.__code__
                raise cannot_compile(code, code.co_firstlineno, fault) from None
        raise EnvError(f"Cannot compile {name}. {_cause(error)}") from None


class _CompilationLog(event.Listener):  # type: ignore[misc]
    """Keeps the innermost failure among `functions`, which Numba buries in its outer ones."""

    def __init__(self, name: str, entry: Any, functions: set[FunctionType]) -> None:
        self._name, self._entry, self._functions = name, entry, functions
        self.failure: tuple[FunctionType, BaseException] | None = None
        self.results: dict[FunctionType, Any] = {}  # the types that they return

    def on_start(self, compilation: event.Event) -> None:
        if compilation.data["dispatcher"] is self._entry:
            logging.getLogger("surefoot").warning(
                f"Compiling {self._name}. It takes some seconds and is cached."
            )

    def on_end(self, compilation: event.Event) -> None:
        dispatcher = compilation.data["dispatcher"]
        if dispatcher.py_func not in self._functions:
            return
        if compiled := dispatcher.overloads.get(tuple(compilation.data["args"])):
            self.results[dispatcher.py_func] = compiled.signature.return_type
        elif (error := sys.exception()) and not self.failure:
            self.failure = dispatcher.py_func, error


def _describe_result(method: str, result: Any) -> str | None:
    """What is wrong with the type that a method returns, if a rollout calls that method."""
    if result is None:
        return None
    if method == "advance":
        parts = list(result) if isinstance(result, types.BaseTuple) else []
        if len(parts) != 2 or not all(map(kinds_of, parts)):
            has_array = len(parts) == 2 and any(isinstance(part, types.Array) for part in parts)
            hint = f" {ONE_NUMBER}" if has_array else ""
            return f"It must return (reward, terminated), and returns {_plain(result)}.{hint}"
    if method in ("observe", "action_masks") and not _holds_numbers(result):
        if re.search("DictType|LiteralStrKey", str(result)):
            return WRITE_IN_BRACES
        where = ", for each key" if isinstance(result, FixedDict) else ""
        return (
            f"It must return a number, an array or a tuple of those{where}, not {_plain(result)}."
        )
    return None


def _holds_numbers(kind: Any) -> bool:
    if isinstance(kind, FixedDict):
        return all(map(_holds_numbers, kind.entries.values()))
    if isinstance(kind, types.BaseTuple):
        return all(map(_holds_numbers, kind))
    if isinstance(kind, types.Array | types.List):
        return _holds_numbers(kind.dtype)
    return bool(kinds_of(kind))


def _line_of(error: BaseException, code: CodeType) -> int:
    """Not all of Numba's errors hold their place. Then it is where its compiler had got to."""
    if named := re.search(r"Raised from .* \((\d+)\)", str(error)):
        return int(named[1])
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    at_work = [names.get(name) for names in reversed(frames) for name in ("inst", "self")]
    for holder in (error, *at_work):
        place = inspect.getattr_static(holder, "loc", None)
        if getattr(place, "filename", None) == code.co_filename:
            return int(place.line)
    return code.co_firstlineno


def _cause(error: BaseException) -> str:
    """The sentence of Numba's page that says what is wrong, and a hint if we have one."""
    text = re.sub(r"\x1b\[\d+m|Failed in nopython mode pipeline.*\n", "", str(error))
    if ours := re.search("⟦(.*?)⟧", text):  # a `Refusal`
        return _plain(ours[1])
    if call := re.search(r"No implementation of function .*\n\s*>>> _?(.*)", text):
        cause = f"Numba has no {call[1]}"
    else:
        first = next((line.strip() for line in text.splitlines() if line.strip()), repr(error))
        cause = first.partition(" Raised from ")[0]
    cause = _plain(cause)[:300].rstrip(".:") + "."
    return " ".join([cause, *(_HINTS[key] for key in _HINTS if re.search(key, cause))])


def _plain(described: Any) -> str:
    """Numba's names for types, without what means nothing to the user."""
    text = re.sub(r"Env_[0-9a-f]{16}", "self", str(described))
    text = re.sub(r"NumPyRandomGeneratorType_|<iv=.*?>", "", text)
    text = text.replace("NumPyRandomGeneratorType", "rng")
    return re.sub(r"Literal\[(\w+)\]\(.*?\)", r"\1", text)
