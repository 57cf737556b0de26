"""From the maps of the setting `symmetry` to the mirrors of a policy's rows.

A map has an entry for each number of an array, or for each choice of a Discrete or MultiDiscrete.
"""

import json
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError, suggestion
from surefoot.maths.mirror import Mirror, Symmetry, concatenated, unchanged
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.observations import ObservationLayout
from surefoot.spaces.tree import Leaf, SpaceLayout

_FORMS = (
    'A map is like {"order": [1, 0, 2], "signs": [1, 1, -1]}, or a count of entries that stay, or '
    "a list of those for consecutive parts."
)
_KEYS = ("order", "signs")


class LeafMap(NamedTuple):
    """A leaf's mirror image is `mirror.image_of` the entries of the leaf at the path `source`."""

    name: str  # for messages
    leaf: Leaf
    source: tuple[str | int, ...]
    mirror: Mirror


def fit_symmetry(setting: str, observations: ObservationLayout, actions: ActionLayout) -> Symmetry:
    """The mirrors for these spaces. A map that does not fit them is refused."""
    given = json.loads(setting)
    observed = _read_maps(observations, given["observation"])
    for one in observed:
        is_seen = observations.reaches_actor(one.leaf)
        if is_seen != observations.reaches_actor(one.leaf._replace(path=one.source)):
            raise SettingError(
                f"{one.name} swaps an entry that the actor sees with one that is critic_only. Put "
                "both in critic_only, or neither."
            )
    by_leaf = _joined(observed)
    outputs = _joined(_read_maps(actions, given["action"]))

    # A network has the critic_only inputs last.
    places = np.r_[tuple(part.inputs for part in observations.parts)]
    inputs = unchanged(observations.width)
    inputs.order[places], inputs.signs[places] = places[by_leaf.order], by_leaf.signs
    probe = np.arange(1, observations.width + 1)
    if (inputs.image_of(probe) == probe)[: observations.actor_width].all():
        raise SettingError(
            "symmetry['observation'] changes nothing that the actor sees, so it could not tell one "
            "side from the other. Give the entries that the mirror swaps or negates."
        )
    return Symmetry(
        _of_numbers(by_leaf, observations.leaves),
        _of_numbers(outputs, actions.leaves),
        inputs,
        outputs,
    )


def _read_maps(layout: SpaceLayout, given: Any) -> list[LeafMap]:
    """One for each leaf, checked."""
    named = _split_among_leaves(layout.space, given, f"symmetry[{layout.role!r}]")
    maps = {
        leaf.path: _read_map(leaf, own, name)
        for leaf, (own, name) in zip(layout.leaves, named, strict=True)
    }
    for one in maps.values():
        other = maps.get(one.source)
        if other is None or other.source != one.leaf.path:
            raise SettingError(
                f"{one.name} is from {list(one.source)}, so that must be an array of the "
                f"{layout.role} whose own map is from {list(one.leaf.path)}."
            )
        if _kind_and_width(one.leaf) != _kind_and_width(other.leaf):
            raise SettingError(
                f"{one.name} cannot swap {one.leaf.space} with {other.leaf.space}. They must be of "
                "one kind and size."
            )
        _check_inverse(one, other)
        _check_choices(one, other)
        _check_bounds(one, other)
    return list(maps.values())


def _split_among_leaves(space: Space[Any], given: Any, name: str) -> Iterator[tuple[Any, str]]:
    """Each leaf's map and its name. One for a key that a wrapper has dropped is passed over."""
    if isinstance(space, Dict):
        for key, part in space.items():
            if not (isinstance(given, dict) and str(key) in given):
                raise SettingError(
                    f"{name} has no map for {key!r}. A Dict needs one under each of its keys: "
                    f"{reprlib.repr(list(space))}. For an array that stays, give its size."
                )
            yield from _split_among_leaves(part, given[str(key)], f"{name}[{key!r}]")
    elif isinstance(space, Tuple):
        if not (isinstance(given, list) and len(given) == len(space)):
            raise SettingError(
                f"{name} must be a list of {len(space)} maps, one for each part of the Tuple."
            )
        for index, part in enumerate(space.spaces):
            yield from _split_among_leaves(part, given[index], f"{name}[{index}]")
    else:
        yield given, name


def _read_map(leaf: Leaf, given: Any, name: str) -> LeafMap:
    """A map of the last axes, such as one frame of a stack, is repeated along the first."""
    source = leaf.path
    if isinstance(given, dict) and "from" in given:
        keys = given["from"] if isinstance(given["from"], list) else [given["from"]]
        source = tuple(key if isinstance(key, int) else str(key) for key in keys)
        given = {key: own for key, own in given.items() if key != "from"} or leaf.width
    if isinstance(given, list) and given:
        parts = [_read_part(part, f"{name}[{i}]", leaf.width) for i, part in enumerate(given)]
        mirror = concatenated(parts)
    else:
        mirror = _read_part(given, name, leaf.width)
    size = len(mirror.order)
    for repeats in np.cumprod([1, *leaf.shape]).tolist():
        if repeats * size == leaf.width:
            return LeafMap(name, leaf, source, concatenated([mirror] * repeats))
    raise SettingError(
        f"{name} has {size:,} entries, but its space has {leaf.width:,} "
        f"{'choices' if leaf.one_hot else 'numbers'}. Give one for each, as they are after any "
        "wrappers, or set symmetry to none."
    )


def _read_part(given: Any, name: str, most: int) -> Mirror:
    # A bare permutation has a 0, so it cannot be mistaken for a list of counts.
    if type(given) is int and min(1, most) <= given <= most:
        return unchanged(given)
    if not (isinstance(given, dict) and given):
        raise SettingError(
            f"{name} is {reprlib.repr(given)}, which is no map of up to {most:,} entries. {_FORMS}"
        )
    if unknown := given.keys() - _KEYS:
        key = min(unknown)
        raise SettingError(
            f"{name} is the map of one array, so it has no key {key!r}. {suggestion(key, _KEYS)}"
        )
    lists = {key: _flat_numbers(given[key], f"{name}[{key!r}]") for key in given}
    size = max(map(len, lists.values()))
    order, signs = lists.get("order", np.arange(size)), lists.get("signs", np.ones(size))
    if len(order) != len(signs):
        raise SettingError(
            f"{name} has {len(order):,} entries in its order and {len(signs):,} signs. Give one "
            "sign for each."
        )
    if len(missing := np.setdiff1d(np.arange(size), order)):
        raise SettingError(
            f"{name}['order'] is no permutation, since it lacks {missing[0]}. It must hold each "
            f"index from 0 to {size - 1} once. A minus sign goes in 'signs'."
        )
    if len(wrong := np.flatnonzero(np.abs(signs) != 1)):
        raise SettingError(
            f"{name}['signs'] has {signs[wrong[0]]:g} at index {wrong[0]}. Give 1 or -1."
        )
    return Mirror(order.astype(np.intp), signs.astype(np.int8))


def _flat_numbers(given: Any, name: str) -> Array:
    try:
        return np.ravel(given).astype(np.float64, casting="safe")
    except (TypeError, ValueError):
        raise SettingError(
            f"{name} must be a list of numbers, not {reprlib.repr(given)}."
        ) from None


def _kind_and_width(leaf: Leaf) -> tuple[bool, bool, int]:
    return isinstance(leaf.space, Box), leaf.one_hot, leaf.width


def _check_inverse(one: LeafMap, other: LeafMap) -> None:
    """`other` is the map of `one`'s source, which is usually `one` itself."""
    (order, signs), back = one.mirror, other.mirror
    is_wrong = (back.order[order] != np.arange(len(order))) | (back.signs[order] != signs)
    for i in np.flatnonzero(is_wrong):
        j = order[i]
        raise SettingError(
            f"{one.name} does not give the original when it is applied twice: entry {i} takes "
            f"{signs[i]:+} × entry {j}, but that takes {back.signs[j]:+} × entry {back.order[j]}. "
            "Swap entries in pairs, and give both of a pair the same sign."
        )


def _check_choices(one: LeafMap, other: LeafMap) -> None:
    """The choices of one number must all come from one number."""
    own, taken = _number_of_entry([one.leaf]), _number_of_entry([other.leaf])[one.mirror.order]
    for i in np.flatnonzero((np.diff(own) == 0) != (np.diff(taken) == 0)):
        raise SettingError(
            f"{one.name} mixes the choices of different numbers of {one.leaf.space}, at entries "
            f"{i} and {i + 1}. Reorder a number's choices, or swap them all with another's."
        )


def _check_bounds(one: LeafMap, other: LeafMap) -> None:
    order, signs = one.mirror
    if not isinstance(one.leaf.space, Box):
        for i in np.flatnonzero(signs < 0):
            raise SettingError(
                f"{one.name} negates entry {i}, but {one.leaf.space} has no negatives. Give only "
                "an order."
            )
        return
    own, source = (_bounds(leaf.space) for leaf in (one.leaf, other.leaf))
    image = np.sort(one.mirror.image_of(source), axis=0)
    for i in np.flatnonzero(~np.isclose(own, image, rtol=1e-6, atol=0).all(axis=0)):
        raise SettingError(
            f"{one.name} does not fit the bounds: entry {i} is from {own[0, i]:g} to "
            f"{own[1, i]:g}, but it takes {signs[i]:+} × entry {order[i]}, which is from "
            f"{image[0, i]:g} to {image[1, i]:g}. Correct the map, or the bounds."
        )


def _bounds(space: Box) -> Array:
    return np.array([space.low.ravel(), space.high.ravel()], np.float64)


def _joined(maps: list[LeafMap]) -> Mirror:
    """The mirror of all the leaves' entries, one leaf after another."""
    edges = np.cumsum([0, *(one.leaf.width for one in maps)])
    starts = {one.leaf.path: start for one, start in zip(maps, edges, strict=False)}
    order = np.concatenate([starts[one.source] + one.mirror.order for one in maps])
    return Mirror(order, np.concatenate([one.mirror.signs for one in maps]))


def _number_of_entry(leaves: list[Leaf]) -> Array:
    """For each entry of these leaves, the index of its number. A number's choices share one."""
    widths = np.concatenate([np.maximum(leaf.choices, 1) for leaf in leaves])
    return np.repeat(np.arange(len(widths)), widths)


def _of_numbers(mirror: Mirror, leaves: list[Leaf]) -> Mirror:
    """From the mirror of their entries, that of the leaves' numbers."""
    numbers = _number_of_entry(leaves)
    _, firsts = np.unique(numbers, return_index=True)
    return Mirror(numbers[mirror.order[firsts]], mirror.signs[firsts])
