"""Errors that show a line of the user's code, before it is compiled and while it runs."""

import linecache
from types import CodeType

from surefoot.core.errors import EnvError

ONE_NUMBER = "For one number of an array, index it, as in action[0]."
_WAY_OUT = "To train on the Python form instead, set compile_env=False (--no-compile-env)."

# A function's key and a line, counted from its first. It is empty for a function of ours.
Place = tuple[str, int] | tuple[()]

# The user's functions by key. Cached code holds only keys, so it still serves after a file moves.
FUNCTIONS: dict[str, CodeType] = {}


class LineError(EnvError):
    """Compiled code has come to a value for which it cannot give Python's answer."""

    advice = f"\n{_WAY_OUT}"

    def __init__(self, cause: str, key: str = "", line: int = 0) -> None:
        self.summary = message = cause
        if key:
            code = FUNCTIONS[key]
            line += code.co_firstlineno
            self.summary = f"{code.co_qualname}, line {line}. {cause}"
            message = f"Compiled code cannot go on in {_describe_line(code, line)}\n{cause}"
        super().__init__(message + self.advice if key else message)


class UnsafeCall(LineError):
    """An argument with which MuJoCo would read the wrong memory. Its bindings pass that on."""

    advice = ""


def cannot_compile(code: CodeType, line: int, cause: str) -> EnvError:
    """The error for one line of the user's code."""
    return EnvError(f"Cannot compile {_describe_line(code, line)}\n{cause}\n{_WAY_OUT}")


def _describe_line(code: CodeType, line: int) -> str:
    text = linecache.getline(code.co_filename, line).strip()
    shown = f"\n    {text}" if text else ""
    return f"{code.co_qualname}, at {code.co_filename}, line {line}:{shown}"
