"""Plain data is stored as JSON, and comes back with its types."""

from collections import deque
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from surefoot.core.plain_data import from_json, storable_copies, to_json

KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=3)
LEAVES = KEYS | st.floats() | arrays.arrays(st.sampled_from(["?", "u1", "i8", "f4"]), (2, 1))
PLAIN = st.recursive(
    LEAVES | st.just(Path("a/b")),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts, parts)
        | st.dictionaries(KEYS, parts, max_size=3)
        | st.builds(deque, st.lists(parts, max_size=3), st.just(5))
    ),
    max_leaves=8,
)


@given(PLAIN)
def test_plain_data_comes_back_with_its_types(value):
    assert repr(from_json(to_json(value))) == repr(value)
    assert repr(storable_copies({"a": value})["a"]) == repr(value)


def test_what_is_not_plain_or_too_large_is_not_stored():
    loop = []
    loop.append(loop)
    values = {"a": print, "b": [object()], "c": loop, "d": np.zeros(10**6), "e": [0] * 10**6}
    assert storable_copies(values | {"f": None}) == {"f": None}


def test_a_stored_copy_shares_nothing_that_can_change():
    rng, row, array = np.random.default_rng(0), [1], np.zeros(1)
    kept = storable_copies({"a": (rng, {"b": deque([row])}, array)})["a"]
    row[0], array[0], drawn = 2, 2, rng.random()
    assert (kept[0].random(), kept[1]["b"][0], kept[2][0]) == (drawn, [1], 0)
