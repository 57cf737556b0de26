"""The parts of built-in and NumPy functions that are easiest to write as Python.

They are compiled by the same rules as the user's code, so they treat each kind
of number as Python does.
"""

from typing import Any

import numba
import numpy as np

from surefoot.envs.compiled.language.emitter import OPTIONS

FOLLOWS_PYTHON = ""  # See rewrite.py.

compiled: Any = numba.njit(**OPTIONS)


@compiled  # type: ignore[untyped-decorator]
def itself(value: Any) -> Any:
    return value


@compiled  # type: ignore[untyped-decorator]
def listed(values: Any) -> Any:
    return [value for value in values]  # noqa: C416


@compiled  # type: ignore[untyped-decorator]
def as_set(values: Any) -> Any:
    items = set()
    for value in values:
        items.add(value)
    return items


@compiled  # type: ignore[untyped-decorator]
def total(values: Any, start: Any) -> Any:
    for value in values:
        start = start + value
    return start


@compiled  # type: ignore[untyped-decorator]
def gcd(a: int, b: int) -> int:
    while b != 0:
        a, b = b, a % b
    return abs(a)


@compiled  # type: ignore[untyped-decorator]
def has_truth(values: Any, wanted: bool) -> bool:
    found = False
    for value in values:
        found = found or bool(value) == wanted
    return found


@compiled  # type: ignore[untyped-decorator]
def contains(items: Any, wanted: Any) -> bool:
    found = False
    for item in items:
        found = found or bool(item == wanted)
    return found


@compiled  # type: ignore[untyped-decorator]
def extreme(items: Any, key: Any, largest: bool) -> Any:
    """The first of the largest or the smallest items."""
    if len(items) == 0:
        raise ValueError("min or max was given nothing")
    best = items[0]
    best_score = key(best)
    for index in range(1, len(items)):
        score = key(items[index])
        if score > best_score if largest else score < best_score:
            best, best_score = items[index], score
    return best


@compiled  # type: ignore[untyped-decorator]
def sort_list(items: Any, key: Any, reverse: bool) -> bool:
    """A stable Shell sort. False if a key is NaN, since the order then depends on the algorithm."""
    keys, before = [key(item) for item in items], items.copy()
    order = list(range(len(items)))
    gap = len(items)
    while gap > 1:
        gap = gap // 3 + 1
        for end in range(gap, len(items)):
            for at in range(end, gap - 1, -gap):
                first, second = order[at - gap], order[at]
                if keys[first] == keys[second]:
                    in_order = first < second
                else:
                    in_order = bool(keys[first] < keys[second]) != reverse
                if in_order:
                    break
                order[at - gap], order[at] = second, first
    has_nan = False
    for at in range(len(items)):
        items[at] = before[order[at]]
        has_nan = has_nan or bool(keys[at] != keys[at])
    return not has_nan


@compiled  # type: ignore[untyped-decorator]
def has_ties(ordered: Any) -> bool:
    """In a sorted array, whose NaNs come last."""
    found = False
    for i in range(1, len(ordered)):
        found = found or not ordered[i - 1] < ordered[i]
    return found


@compiled  # type: ignore[untyped-decorator]
def variance(array: Any, ddof: int) -> Any:
    deviations = array - np.mean(array)
    return np.sum(deviations * deviations) / max(array.size - ddof, 0)


@compiled  # type: ignore[untyped-decorator]
def median(array: Any) -> Any:
    ordered = np.sort(array.ravel())
    if np.isnan(ordered[-1]):
        return ordered[-1]
    return np.mean(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1])


@compiled  # type: ignore[untyped-decorator]
def isclose(a: Any, b: Any, rtol: float, atol: float) -> Any:
    return (np.abs(a - b * 1.0) <= atol + rtol * np.abs(b * 1.0)) & np.isfinite(b) | (a == b)


@compiled  # type: ignore[untyped-decorator]
def weighted_choice(rng: Any, count: int, p: Any, tolerance: float) -> int:
    totals = np.cumsum(p)
    if len(totals) != count or not abs(totals[-1] - 1) <= tolerance or p.min() < 0:
        raise ValueError("p must hold one probability for each choice, with a sum of 1")
    drawn, chosen = rng.random(), 0
    while totals[chosen] / totals[-1] <= drawn:
        chosen += 1
    return chosen
