"""The setting `limits`: the most that the mean episode sum of some of the infos' numbers may be."""

import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

from surefoot.core.errors import SettingError
from surefoot.core.validators import Validator

MOST_LIMITS = 100  # Each has a critic.


def _to_limits(value: Any) -> dict[str, float]:
    """In order of name, so that a run does not depend on the order in which they were written."""
    if value is None or str(value).strip().lower() == "none":
        return {}
    if isinstance(value, str):
        value = json.loads(value) if value.lstrip().startswith("{") else _pairs_in(value)
    if not isinstance(value, Mapping):
        raise TypeError
    if len(value) > MOST_LIMITS:
        raise SettingError(f"A run can have up to {MOST_LIMITS} limits.")
    for name, limit in value.items():
        if not (isinstance(name, str) and name.isprintable() and name):
            raise TypeError
        if name.endswith(">"):
            raise SettingError("A limit is the most. For the least, limit that number's negative.")
        if "*" in name:
            raise SettingError("A limit is on one number, so its name takes no wildcard.")
        is_number = isinstance(limit, str | numbers.Real) and not isinstance(limit, bool)
        if not (is_number and math.isfinite(float(limit))):
            raise TypeError
    return {name: float(value[name]) for name in sorted(value)}


def _pairs_in(text: str) -> dict[str, str]:
    pairs = {}
    for pair in filter(str.strip, text.split(",")):
        name, _, limit = pair.replace("<=", "=").rpartition("=")
        if name.strip() in pairs:
            raise SettingError(f"It has {name.strip()} twice.")
        pairs[name.strip()] = limit
    return pairs


LIMITS = Validator(
    'a limit for each key of the info, as in {"unmet": 3} or unmet=3,overtime=0.5, or none',
    _to_limits,
)
