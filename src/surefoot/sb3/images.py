"""SB3's idea of an image, and its habit of putting the channels first."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space


def is_image(space: Space[Any]) -> bool:
    """Whether this is a three-dimensional uint8 Box from 0 to 255."""
    if not (isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) == 3):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def parts_of(space: Space[Any]) -> dict[str | None, Space[Any]]:
    """A Dict's spaces by key, or else the space itself under None."""
    return dict(space.items()) if isinstance(space, Dict) else {None: space}


def channels_first(space: Space[Any]) -> Space[Any]:
    """The space as a features extractor sees it."""
    if isinstance(space, Dict):
        return Dict([(key, channels_first(part)) for key, part in space.items()])
    if isinstance(space, Box) and is_image(space) and space.shape[0] > min(space.shape):
        return Box(0, 255, (space.shape[2], *space.shape[:2]), np.uint8)
    return space


def converter(space: Space[Any]) -> Callable[[Any], Any]:
    """A function that gives an observation or a batch the channel order of `space`."""
    shapes = {key: part.shape for key, part in parts_of(space).items() if is_image(part)}

    def convert(observation: Any) -> Any:
        if None in shapes:
            return _ordered(observation, shapes[None])
        if not (shapes and isinstance(observation, dict)):
            return observation
        return {k: _ordered(v, shapes[k]) if k in shapes else v for k, v in observation.items()}

    return convert


def _ordered(image: Any, shape: Any) -> Any:
    if isinstance(image, tuple) or np.ndim(image) < 3 or np.shape(image)[-3:] == shape:
        return image
    return np.moveaxis(image, -1, -3)
