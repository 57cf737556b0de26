"""The errors that a user can cause. Each message names the cause and the fix."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType


class SurefootError(Exception):
    """Base of every error that a user can cause."""


class SettingError(SurefootError, ValueError):
    """A setting or an argument is unknown, out of range or in conflict with another."""


class EnvError(SurefootError):
    """An environment cannot be made, is not supported or failed while it ran."""


class FileError(SurefootError):
    """A file cannot be read or written, or is not what it should be."""


class DataError(ValueError):
    """What is wrong with an observation, a reward or a mask, as the end of a sentence.

    Whoever catches it knows where the data came from, and raises a `SurefootError`.
    """


def suggestion(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the nearest known word. If none is near, `otherwise` or all words."""
    options = {option.lower().lstrip("-"): option for option in known}
    bare = word.lower().lstrip("-")
    abbreviated = [option for option in options if _initials(option) == bare]
    if nearest := abbreviated or difflib.get_close_matches(bare, options, n=1):
        return f"Did you mean {options[nearest[0]]!r}?"
    return otherwise or f"Choose from: {', '.join(options.values())}."


def _initials(name: str) -> str | None:
    """Such as lr for learning_rate, or None for a name of one word."""
    words = re.findall(r"[a-z0-9]+", name)
    return "".join(word[0] for word in words) if len(words) > 1 else None


def require(module: str, *, extra: str, purpose: str, otherwise: str = "") -> ModuleType:
    """Import a module that an extra installs, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = (
            f"{purpose} needs {module}, which cannot be imported ({error}). Install the extra "
            f'surefoot[{extra}]: in Surefoot\'s folder, pip install ".[{extra}]". {otherwise}'
        )
        raise SettingError(message.rstrip()) from error
