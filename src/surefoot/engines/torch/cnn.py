"""The built-in CNN."""

from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.errors import SettingError
from surefoot.core.spaces import ObservationLayout
from surefoot.core.spaces.observations import Part, channels_last, height_and_width
from surefoot.engines.initial import HIDDEN_GAIN
from surefoot.engines.torch.modules import flattened, tensors_in, with_gain

# Channels, kernel, stride and padding. The first is the network of Mnih et al. 2015, which needs
# images of 36 pixels or more.
_LARGE = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_SMALL = ((16, 3, 1, 1), (32, 3, 2, 1))
_LEAST_SIDE_FOR_LARGE = 36
_VECTOR_FEATURES = 64


class Convolutions(nn.Module):
    """From one image to `width` features. Stacked frames count as channels."""

    def __init__(self, part: Part) -> None:
        super().__init__()
        self.channels_last = channels_last(part.leaf.shape)
        self.sides = sides = height_and_width(part.leaf.shape)
        channels, layers = part.leaf.size // (sides[0] * sides[1]), []
        for out, kernel, stride, padding in (
            _LARGE if min(sides) >= _LEAST_SIDE_FOR_LARGE else _SMALL
        ):
            layers.append(with_gain(nn.Conv2d(channels, out, kernel, stride, padding), HIDDEN_GAIN))
            channels, sides = out, tuple((n + 2 * padding - kernel) // stride + 1 for n in sides)
        self.layers, self.width = nn.ModuleList(layers), channels * sides[0] * sides[1]

    def forward(self, image: Tensor) -> Tensor:
        x = (image.movedim(-1, -3) if self.channels_last else image).reshape(
            len(image), -1, *self.sides
        )
        x = x.contiguous(memory_format=torch.channels_last)  # faster on a CPU
        for layer in self.layers:
            x = layer(x).relu_()
        return x.flatten(1)


class ImageTrunk(nn.Module):
    """Convolves each image, embeds the rest, and joins them in one dense layer."""

    def __init__(self, layout: ObservationLayout, features: int) -> None:
        super().__init__()
        self.is_image = [part.in_pixels or len(part.leaf.shape) >= 3 for part in layout.parts]
        marked = list(zip(layout.parts, self.is_image, strict=True))
        if not any(self.is_image):
            raise SettingError(
                "The CNN needs an image among the observations: a uint8 Box from 0 to 255 with two "
                "or more dimensions, or any Box with three or more. Use an MLP."
            )
        images = [Convolutions(part) for part, is_image in marked if is_image]
        rest = sum(part.leaf.width for part, is_image in marked if not is_image)
        self.images = nn.ModuleList(images)
        self.vector = with_gain(nn.Linear(rest, _VECTOR_FEATURES), HIDDEN_GAIN) if rest else None
        width = sum(image.width for image in images) + _VECTOR_FEATURES * bool(rest)
        self.join = with_gain(nn.Linear(width, features), HIDDEN_GAIN)

    def forward(self, observation: Any) -> Tensor:
        marked = list(zip(tensors_in(observation), self.is_image, strict=True))
        images = (x for x, is_image in marked if is_image)
        parts = [convolve(x) for convolve, x in zip(self.images, images, strict=True)]
        if self.vector is not None:
            parts.append(
                self.vector(flattened([x for x, is_image in marked if not is_image])).relu()
            )
        features: Tensor = self.join(flattened(parts)).relu()
        return features
