"""Reading the maps of `symmetry`."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import surefoot as sf
from surefoot.maths.mirror import Mirror
from surefoot.spaces import ActionLayout, ObservationLayout
from surefoot.spaces.symmetry import fit_symmetry

THREE = Box(-1, 1, (3,))
FLIP = {"signs": [-1, 1, 1]}


def fitted(space, own, *, critic_only=()):
    setting = sf.MLP(symmetry={"observation": own, "action": FLIP}).symmetry
    observations = ObservationLayout(space, critic_only=critic_only)
    return fit_symmetry(setting, observations, ActionLayout(THREE, rescale=True))


def image(mirror):
    """That of 1, 2, 3, ..."""
    return mirror.image_of(np.arange(1, len(mirror.order) + 1)).tolist()


@pytest.mark.parametrize(
    ("space", "own", "expected"),
    [
        (THREE, {"order": [1, 0, 2], "signs": [-1, -1, 1]}, [-2, -1, 3]),
        (THREE, {"order": range(2, -1, -1), "signs": -np.ones(3)}, [-3, -2, -1]),
        (Box(-1, 1, (5,)), [2, {"order": (1, 0)}, {"signs": [-1]}], [1, 2, 4, 3, -5]),
        (Box(-1, 1, (2, 3)), FLIP, [-1, 2, 3, -4, 5, 6]),
        (Box(0, 9, (2, 2), np.uint8), {"order": np.arange(4).reshape(2, 2)[::-1]}, [3, 4, 1, 2]),
        (
            Box(np.float32([-2, -1]), np.float32([1, 2])),
            {"order": [1, 0], "signs": [-1, -1]},
            [-2, -1],
        ),
        (Discrete(3, start=-1), {"order": [2, 1, 0]}, [3, 2, 1]),
        (MultiDiscrete([2, 2]), {"order": [1, 0]}, [2, 1, 4, 3]),
        (MultiDiscrete([2, 1, 2]), {"order": [4, 3, 2, 1, 0]}, [5, 4, 3, 2, 1]),
        (Tuple([MultiBinary(2), THREE]), [2, FLIP], [1, 2, -3, 4, 5]),
        (Dict(a=THREE, b=Box(0, 1, (0,))), {"a": FLIP, "b": 0, "dropped": 5}, [-1, 2, 3]),
        (Dict({7: THREE}), {7: FLIP}, [-1, 2, 3]),
        (
            Dict(left=THREE, right=Dict(arm=THREE)),
            {"left": FLIP | {"from": ["right", "arm"]}, "right": {"arm": FLIP | {"from": "left"}}},
            [-4, 5, 6, -1, 2, 3],
        ),
        (Tuple([Discrete(2)] * 2), [{"from": 1}, {"from": 0}], [3, 4, 1, 2]),
    ],
)
def test_each_form(space, own, expected):
    assert image(fitted(space, own).inputs) == expected


def test_the_critics_inputs_come_last_and_a_choice_is_one_number():
    space = Dict(a=THREE, b=Discrete(2), c=Box(-1, 1, (2,)))
    own = {"a": FLIP, "b": {"order": [1, 0]}, "c": {"order": [1, 0]}}
    symmetry = fitted(space, own, critic_only=("a",))
    assert image(symmetry.inputs) == [2, 1, 4, 3, -5, 6, 7]
    assert image(symmetry.observations) == [-1, 2, 3, 4, 6, 5]


@pytest.mark.parametrize(
    ("space", "own", "message"),
    [
        (THREE, {"order": [1, 1, 2]}, r"\['observation'\]\['order'\] is no permutation.*lacks 0"),
        (THREE, {"order": [0, -2, -1]}, "lacks 1.*minus sign goes in 'signs'"),
        (THREE, {"order": [1, 2, 0]}, "twice: entry 0 takes .1 × entry 1, but that .* entry 2"),
        (THREE, {"order": [0, 2, 1], "signs": [1, -1, 1]}, "twice: entry 1 takes -1"),
        (THREE, {"signs": [1, 0, -1]}, "has 0 at index 1"),
        (THREE, {"signs": [1, -1]}, "has 2 entries, but its space has 3 numbers"),
        (THREE, [FLIP, 1], "has 4 entries"),
        (THREE, {"order": [1, 0], "signs": [1, 1, 1]}, "2 entries in its order and 3 signs"),
        (THREE, [2, 1, 0], r"\[2\] is 0, which is no map"),
        (THREE, [1, -1, 1], r"\[1\] is -1, which is no map"),
        (THREE, 10**18, "no map of up to 3 entries"),
        (THREE, {"sign": [1, 1, -1]}, "Did you mean 'signs'"),
        (THREE, {"signs": "+-+"}, "must be a list of numbers"),
        (THREE, {"order": [[0], [1, 2]]}, "must be a list of numbers"),
        (THREE, 3, "changes nothing that the actor sees"),
        (Box(0, 1, (3,)), FLIP, "entry 0 is from 0 to 1, but it takes -1 × entry 0"),
        (Box(0, np.float32([1, 1, 2])), {"order": [0, 2, 1]}, "entry 1 is from 0 to 1"),
        (Discrete(3), FLIP, "negates entry 0"),
        (MultiBinary(3), FLIP, "negates entry 0"),
        (MultiDiscrete([2, 2]), {"order": [0, 2, 1, 3]}, "mixes the choices"),
        (Dict(a=THREE, b=THREE), {"a": FLIP}, "no map for 'b'"),
        (Dict(a=THREE), FLIP, "no map for 'a'"),
        (Dict(a=THREE), {"a": [FLIP, {"order": [1]}]}, r"\['a'\]\[1\]\['order'\]"),
        (Tuple([THREE, THREE]), [FLIP], "list of 2 maps"),
        (Dict(a=THREE, b=THREE), {"a": {"from": "b"}, "b": 3}, r"own map is from \['a'\]"),
        (Dict(a=THREE), {"a": {"from": "z"}}, r"is from \['z'\]"),
        (Tuple([THREE, Discrete(3)]), [{"from": 1}, {"from": 0}], "one kind and size"),
        (Tuple([THREE, THREE]), [FLIP | {"from": 1}, {"from": 0}], "twice"),
    ],
)
def test_a_map_that_is_no_mirror_of_its_space_is_refused(space, own, message):
    with pytest.raises(sf.SettingError, match=message):
        fitted(space, own)


def test_the_actor_must_see_the_mirror_and_nothing_hidden():
    space = Dict(a=THREE, b=THREE)
    with pytest.raises(sf.SettingError, match="changes nothing that the actor sees"):
        fitted(space, {"a": FLIP, "b": 3}, critic_only=("a",))
    with pytest.raises(sf.SettingError, match="both in critic_only"):
        fitted(space, {"a": {"from": "b"}, "b": {"from": "a"}}, critic_only=("a",))


def test_the_setting_needs_both_maps_and_a_dense_network():
    both = {"observation": FLIP, "action": FLIP}
    for value in ({"observation": FLIP}, both | {"reward": 1}, [FLIP], "{", both | {"action": len}):
        with pytest.raises(sf.SettingError, match='"observation" and one under "action"'):
            sf.MLP(symmetry=value)
    with pytest.raises(sf.SettingError, match="limit is 400,000"):
        sf.MLP(symmetry=both | {"action": {"order": range(100_000)}})
    for make in (lambda: sf.CNN(symmetry=both), lambda: sf.Modules(trunk=nn.Tanh(), symmetry=both)):
        with pytest.raises(sf.SettingError, match="ties the weights of dense layers"):
            make()


@given(st.permutations(range(7)), st.integers(0, 3), st.integers(0, 2**31))
def test_symmetric_moments_are_those_of_the_rows_with_their_images(entries, swaps, seed):
    rng, order = np.random.default_rng(seed), np.arange(7)
    order[entries[: 2 * swaps]] = entries[: 2 * swaps][::-1]
    signs = rng.choice(np.int8([-1, 1]), 7)[np.minimum(order, range(7))]
    mirror, rows = Mirror(order, signs), rng.normal(rng.normal(0, 9, 7), rng.random(7), (20, 7))
    both = np.concatenate([rows, signs * rows[:, order]])
    mean, variance = mirror.symmetric_moments(rows.mean(axis=0), rows.var(axis=0))
    np.testing.assert_allclose([mean, variance], [both.mean(axis=0), both.var(axis=0)], atol=1e-12)
    assert np.array_equal([mean, variance], [signs * mean[order], variance[order]])
