"""The parts of a `CompiledEnv`'s observations and actions, one for each leaf of their spaces."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError
from surefoot.spaces.tree import Leaf, leaves_of, nest


class Frames(NamedTuple):
    """Where a record's observation has a leaf's frames. The oldest is first."""

    first: int
    newest: int  # where the last frame starts
    end: int


def frames_by_leaf(space: Any, count: int) -> dict[str, Frames]:
    """For a stack of `count` frames, by each leaf's label.

    The leaves are sorted, so that a stored state does not depend on the order of a Dict's keys.
    """
    frames, first = {}, 0
    for leaf in sorted(leaves_of(space, "observation"), key=lambda leaf: leaf.label):
        end = first + count * leaf.size
        frames[leaf.label] = Frames(first, end - leaf.size, end)
        first = end
    return frames


def leaf_types(env: Any) -> tuple[Any, ...]:
    """All that compiled code depends on in an environment's two spaces."""
    spaces = {"observation": env.observation_space, "action": env.action_space}
    return tuple(_type_of(space, role) for role, space in spaces.items())


def _type_of(space: Any, role: str) -> tuple[Any, ...]:
    if isinstance(space, Dict):
        return "Dict", *((key, _type_of(part, role)) for key, part in space.items())
    if isinstance(space, Tuple):
        return "Tuple", *(_type_of(part, role) for part in space)
    (leaf,) = leaves_of(space, role)
    return type(space).__name__, leaf.shape, np.dtype(space.dtype).name


def flat_size(space: Any, role: str) -> int:
    """How many numbers an element of the space has."""
    return sum(leaf.size for leaf in leaves_of(space, role))


def observed_parts(
    space: Any, value: Any, path: tuple[str | int, ...] = ()
) -> Iterator[tuple[Leaf, Any]]:
    """Each leaf with its part of what `observe` has returned, whose keys must be the space's."""
    if isinstance(space, Dict):
        _check_keys(Leaf(path, space), value)
        keys: list[Any] = list(space.spaces)
    elif isinstance(space, Tuple):
        _check_length(Leaf(path, space), value)
        keys = list(range(len(space)))
    else:
        yield from ((leaf, value) for leaf in leaves_of(space, "observation", path))
        return
    for key in keys:
        yield from observed_parts(space[key], value[key], (*path, key))


def _check_keys(branch: Leaf, value: Any) -> None:
    label, keys = branch.label, branch.space.spaces
    if not isinstance(value, Mapping):
        raise DataError(f"observation{label} must be a dict with the keys {list(keys)}")
    faults = [f"no entry{label}[{key!r}]" for key in keys if key not in value]
    faults += [f"an entry{label}[{key!r}] that its space lacks" for key in value if key not in keys]
    if faults:
        raise DataError(f"observation has {', and '.join(faults)}")


def _check_length(branch: Leaf, value: Any) -> None:
    name, length = f"observation{branch.label}", len(branch.space)
    if not isinstance(value, tuple):
        raise DataError(f"{name} must be a tuple of {length} parts, as its space is")
    if len(value) != length:
        raise DataError(f"{name} has {len(value)} parts, and its space has {length}")


def dict_for_numbers(leaf: Leaf) -> DataError:
    """The error for a dict in place of a leaf's numbers."""
    kind = type(leaf.space).__name__
    return DataError(f"observation{leaf.label} has a dict, and its space is a {kind}")


def as_observation(space: Any, value: Any) -> Any:
    """What `observe` has returned, as an element of the space."""
    if space.shape is not None:
        return _as_array(Leaf((), space), value)
    return nest(space, iter([_as_array(leaf, part) for leaf, part in observed_parts(space, value)]))


def _as_array(leaf: Leaf, part: Any) -> Any:
    space, flat = leaf.space, _joined(leaf, part)
    if flat.size != leaf.size:
        raise DataError(
            f"observation{leaf.label} has {flat.size} numbers, and its space has {leaf.size}"
        )
    if np.dtype(space.dtype).kind == "f":
        flat = flat.astype(space.dtype)
    else:
        low, high = integer_range(space.dtype)
        if (outside := flat[(flat < low) | (flat > high)]).size:
            raise DataError(
                f"observation{leaf.label} has {outside[0]:g}, which its space's {space.dtype} "
                "cannot hold"
            )
        if (flat == flat.round()).all():  # A fraction stays, so that it is seen.
            flat = flat.astype(space.dtype)
    return flat[0] if isinstance(space, Discrete) else flat.reshape(space.shape)


def _joined(leaf: Leaf, part: Any) -> Array:
    if isinstance(part, dict):
        raise dict_for_numbers(leaf)
    if isinstance(part, tuple | list) and not all(map(np.isscalar, part)):
        return np.concatenate([_joined(leaf, piece) for piece in part])
    return np.array(part, np.float64).ravel()


def integer_range(dtype: Any) -> tuple[int, int]:
    """The lowest and the highest value of an integer or boolean dtype."""
    if np.dtype(dtype).kind == "b":
        return 0, 1
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def as_action(space: Any, action: Any) -> Any:
    """The action as `advance` gets it. Each part is float64 or int64, or else a number."""
    if space.shape is None:
        leaves = leaves_of(space, "action")
        return nest(space, (as_action(leaf.space, leaf.pick(action)) for leaf in leaves))
    wide = np.float64 if isinstance(space, Box) and space.dtype.kind == "f" else np.int64
    array = np.array(action, wide).reshape(space.shape)
    return array if space.shape else array.item()


def flat_action(space: Any, action: Any) -> Array:
    """An action as one row of float64, from which compiled code reads it."""
    leaves = leaves_of(space, "action")
    return np.concatenate([np.array(x.pick(action), np.float64).reshape(x.size) for x in leaves])
