"""The built-in CNN."""

from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.errors import SettingError
from surefoot.engines.architecture import HIDDEN_GAIN
from surefoot.engines.torch.modules import flattened, tensors_in, with_gain
from surefoot.spaces import observations

# Channels, kernel, stride and padding. The first is the network of Mnih et al. 2015, which needs
# images of 36 pixels or more.
LARGE = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_SMALL = ((16, 3, 1, 1), (32, 3, 2, 1))
LEAST_SIDE_FOR_LARGE = 36


def is_convolved(part: observations.ObservationPart) -> bool:
    """Whether the CNN takes this part of an observation as an image."""
    return part.in_pixels or len(part.leaf.shape) >= 3


class Convolutions(nn.Module):
    """From one image to `width` features. Stacked frames count as channels."""

    def __init__(self, part: observations.ObservationPart) -> None:
        super().__init__()
        self.channels_last = observations.channels_last(part.leaf.shape)
        self.sides = sides = observations.height_and_width(part.leaf.shape)
        channels, layers = part.leaf.size // (sides[0] * sides[1]), []
        for out, kernel, stride, padding in LARGE if min(sides) >= LEAST_SIDE_FOR_LARGE else _SMALL:
            layers.append(with_gain(nn.Conv2d(channels, out, kernel, stride, padding), HIDDEN_GAIN))
            channels, sides = out, tuple((n + 2 * padding - kernel) // stride + 1 for n in sides)
        self.layers, self.width = nn.ModuleList(layers), channels * sides[0] * sides[1]

    def forward(self, image: Tensor) -> Tensor:
        x = image.movedim(-1, -3) if self.channels_last else image
        x = x.reshape(image.shape[0], -1, *self.sides)
        x = x.contiguous(memory_format=torch.channels_last)  # faster on a CPU
        if x.dtype == torch.uint8:  # Reordering bytes takes a quarter of the time of floats.
            x = x.float().div_(255)
        for layer in self.layers:
            x = layer(x).relu_()
        return x.flatten(1)


class ImageTrunk(nn.Module):
    """Convolves the images into `features` numbers. Other observations get as many, then both join.

    Joined straight to the thousands of convolved numbers, a short vector would be drowned.
    """

    def __init__(self, layout: observations.ObservationLayout, features: int) -> None:
        super().__init__()
        self.is_image = list(map(is_convolved, layout.parts))
        marked = list(zip(layout.parts, self.is_image, strict=True))
        if not any(self.is_image):
            raise SettingError(
                "The CNN needs an image among the observations: a uint8 Box from 0 to 255 with two "
                "or more dimensions, or any Box with three or more. Use an MLP."
            )
        images = [Convolutions(part) for part, is_image in marked if is_image]
        rest = sum(part.leaf.width for part, is_image in marked if not is_image)
        self.images = nn.ModuleList(images)
        # Policy files hold these layers under their attributes' names.
        self.seen = _dense(sum(image.width for image in images), features)
        self.vector = _dense(rest, features) if rest else None
        self.join = _dense(2 * features, features) if rest else None

    def forward(self, observation: Any) -> Tensor:
        marked = list(zip(tensors_in(observation), self.is_image, strict=True))
        images = (x for x, is_image in marked if is_image)
        convolved = [convolve(x) for convolve, x in zip(self.images, images, strict=True)]
        features: Tensor = self.seen(flattened(convolved)).relu()
        if self.vector is not None and self.join is not None:
            rest = self.vector(flattened([x for x, is_image in marked if not is_image])).relu()
            features = self.join(torch.cat([features, rest], dim=1)).relu()
        return features


def _dense(inputs: int, outputs: int) -> nn.Module:
    return with_gain(nn.Linear(inputs, outputs), HIDDEN_GAIN)
