"""Validators: the values that a setting can take.

Each reads a Python value, a TOML value or command-line text alike, so all three give one run.
"""

import json
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Generic, TypeVar

import numpy as np

from surefoot.core.errors import SettingError, suggestion

T = TypeVar("T")

MAX_LAYERS = 1_000
MAX_WIDTH = 65_536

_COUNT = re.compile(r"([+-]?\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)([km]?)", re.ASCII)
_SUFFIXES = {"": 1, "k": 1_000, "m": 1_000_000}


@dataclass(frozen=True)
class Validator(Generic[T]):
    """What is expected, in words, and a function that converts to it or raises `ValueError`."""

    expected: str
    convert: Callable[[Any], T]

    def read(self, name: str, value: object) -> T:
        """The value in its proper type, or a `SettingError` that names the setting."""
        try:
            return self.convert(value)
        except RecursionError:
            raise SettingError(f"{name} is nested too deep. Flatten it.") from None
        except (ValueError, TypeError, OverflowError) as error:
            hint = f" {error}" if isinstance(error, SettingError) else ""
            shown = repr(value) if len(repr(value)) <= 80 else repr(value)[:77] + "..."
            raise SettingError(f"{name} must be {self.expected}, not {shown}.{hint}") from None

    def accepts(self, value: object) -> bool:
        """Whether `read` would take the value."""
        try:
            self.read("value", value)
        except SettingError:
            return False
        return True


def whole(low: int, high: int = 10**15) -> Validator[int]:
    """An integer, which text may spell as 500000, 500_000, 5e5, 500k or 0.5M."""

    def convert(value: Any) -> int:
        if isinstance(value, str) and (match := _COUNT.fullmatch(value.strip().lower())):
            value = Decimal(match[1]) * _SUFFIXES[match[2]]
        elif isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError
        if value != int(value) or not low <= value <= high:
            raise ValueError
        return int(value)

    return Validator(f"a whole number from {low:,} to {high:,}", convert)


def real(low: float, high: float = math.inf, *, above: bool = False) -> Validator[float]:
    """A finite number from `low` to `high`. With `above`, `low` itself is refused."""

    def convert(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise TypeError
        number = float(value)
        if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
            raise ValueError
        return number

    if high == math.inf:
        limits = f"above {low:g}" if above else f"of at least {low:g}"
    else:
        limits = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
    return Validator(f"a number {limits}", convert)


def choice(*options: str) -> Validator[str]:
    """One of a few words."""

    def convert(value: Any) -> str:
        if not isinstance(value, str):
            raise TypeError
        word = value.strip().lower().replace("-", "_")
        if word not in options:
            hint = suggestion(word, options)
            raise SettingError(hint if hint.startswith("Did") else "")
        return word

    return Validator(f"one of {', '.join(options)}", convert)


def keys(expected: str) -> Validator[tuple[str, ...]]:
    """Distinct names, which text separates by commas."""

    def convert(value: Any) -> tuple[str, ...]:
        if value is None or str(value).strip() == "none":  # A key may be called None.
            return ()
        if isinstance(value, str):
            value = filter(None, map(str.strip, value.split(",")))
        if isinstance(value, dict) or not isinstance(value, Iterable):
            raise TypeError
        names = tuple(dict.fromkeys(value))
        if not all(isinstance(name, str) and name.isprintable() for name in names):
            raise TypeError
        return names

    return Validator(f"{expected}, or none", convert)


def optional(validator: Validator[T], off: T | None = None) -> Validator[T | None]:
    """`validator`, or else `off` for None, which text spells as "none"."""

    def convert(value: Any) -> T | None:
        return off if _is_none(value) else validator.convert(value)

    return Validator(f"{validator.expected}, or none", convert)


def or_auto(validator: Validator[T]) -> Validator[T | str]:
    """`validator`, or the word "auto"."""

    def convert(value: Any) -> T | str:
        is_auto = isinstance(value, str) and value.strip().lower() == "auto"
        return "auto" if is_auto else validator.convert(value)

    return Validator(f"{validator.expected}, or auto", convert)


def _is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def _to_switch(value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    raise TypeError


def _to_widths(value: Any) -> tuple[int, ...]:
    if _is_none(value):
        return ()
    if isinstance(value, str):
        value = value.strip("[]() ").replace(",", " ").split()
    elif isinstance(value, Mapping) or not isinstance(value, Iterable):
        value = [value]
    widths = tuple(map(whole(1, MAX_WIDTH).convert, value))
    if len(widths) > MAX_LAYERS:
        raise SettingError(f"The limit is {MAX_LAYERS:,} layers.")
    return widths


def _to_keywords(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        value = json.loads(value)
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError
    return dict(value)


SWITCH = Validator("true or false", _to_switch)
WIDTHS = Validator(f"layer widths from 1 to {MAX_WIDTH:,}, such as 64,64, or none", _to_widths)
KEYWORDS = Validator('a dict or a JSON object, such as {"g": 9.81}', _to_keywords)
