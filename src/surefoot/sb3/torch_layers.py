"""The networks that need PyTorch: extractors, and dense layers with any activation."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium.spaces import Space, flatdim
from torch import Tensor, nn

from surefoot.core.errors import SettingError
from surefoot.core.validators import whole
from surefoot.engines.architecture import ACTOR_GAIN, CRITIC_GAIN, HIDDEN_GAIN
from surefoot.engines.networks import Modules
from surefoot.engines.torch.cnn import LARGE, LEAST_SIDE_FOR_LARGE
from surefoot.sb3.images import is_image, parts_of
from surefoot.sb3.policy_kwargs import PolicyKwargs
from surefoot.spaces import observations


class BaseFeaturesExtractor(nn.Module):
    """The base of a user's extractor, whose `forward` gives `features_dim` numbers for each row."""

    def __init__(self, observation_space: Space[Any], features_dim: int = 0) -> None:
        super().__init__()
        self._observation_space = observation_space
        self._features_dim = whole(1).read("features_dim", features_dim)

    @property
    def features_dim(self) -> int:
        return int(self._features_dim)


class FlattenExtractor(nn.Flatten):
    """The observation as one row."""

    features_dim = 0

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self.features_dim = flatdim(space)


class NatureCNN(nn.Sequential):
    """The network of Mnih et al. 2015, with the names that SB3 gives its layers."""

    features_dim = 0

    def __init__(
        self, space: Space[Any], features_dim: int = 512, normalized_image: bool = False
    ) -> None:
        shape = space.shape or ()
        if not (is_image(space) or (normalized_image and len(shape) == 3)):
            raise SettingError(
                f"A CNN needs a uint8 image of three dimensions, from 0 to 255, not {space}. Use "
                "MlpPolicy, or normalize_images=False for an image of floats."
            )
        if min(shape[1:]) < LEAST_SIDE_FOR_LARGE:
            raise SettingError(
                f"SB3's CNN needs {LEAST_SIDE_FOR_LARGE} pixels on each side, and the image is "
                f"{shape}. Enlarge it, or give a features_extractor_class."
            )
        layers: list[nn.Module] = []
        for channels, kernel, stride, _ in LARGE:
            layers += [nn.Conv2d(shape[0], channels, kernel, stride), nn.ReLU()]
            shape = (channels, *((side - kernel) // stride + 1 for side in shape[1:]))
        dense = nn.Sequential(nn.Linear(math.prod(shape), features_dim), nn.ReLU())
        super().__init__(OrderedDict(cnn=nn.Sequential(*layers, nn.Flatten()), linear=dense))
        self.features_dim = features_dim


class CombinedExtractor(nn.Module):
    """A CNN for each image of a Dict, beside its other parts as they are."""

    features_dim = 0

    def __init__(self, space: Any, cnn_output_dim: int = 256, normalized_image: bool = False):
        super().__init__()
        parts: dict[str, Any] = {
            key: NatureCNN(part, cnn_output_dim, normalized_image)
            if is_image(part) or (normalized_image and len(part.shape) == 3)
            else FlattenExtractor(part)
            for key, part in space.items()
        }
        self.extractors = nn.ModuleDict(parts)
        self.features_dim = sum(part.features_dim for part in parts.values())

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        return torch.cat([part(observation[key]) for key, part in self.extractors.items()], dim=1)


class Extracting(nn.Module):
    """A trunk that hands an extractor its observations scaled as SB3 would."""

    def __init__(self, extractor: nn.Module, space: Space[Any], normalize_images: bool) -> None:
        super().__init__()
        self.extractor = extractor
        self.unscaled = [  # what our engine divides by 255 and SB3 does not
            key
            for key, part in parts_of(space).items()
            if observations.is_image(part) and not (normalize_images and is_image(part))
        ]

    def forward(self, observation: Any) -> Any:
        for key in self.unscaled:
            pixels = (255 * (observation if key is None else observation[key])).round()
            observation = pixels if key is None else observation | {key: pixels}
        return self.extractor(observation)


def modules_for(
    policy: str,
    kwargs: PolicyKwargs,
    space: Space[Any],
    actor: Sequence[int],
    critic: Sequence[int],
) -> Modules:
    """The trunk, and an actor and a critic with these widths."""
    default = {"CnnPolicy": NatureCNN, "MultiInputPolicy": CombinedExtractor}
    kind = kwargs.features_extractor_class or default.get(policy, FlattenExtractor)
    options = dict(kwargs.features_extractor_kwargs or {})
    if not kwargs.normalize_images and kind.__name__ in ("NatureCNN", "CombinedExtractor"):
        options.setdefault("normalized_image", True)
    extractor: Any = kind(space, **options)
    activation = kwargs.activation_fn or nn.Tanh
    features = kwargs.lstm_hidden_size or extractor.features_dim
    ends = [_dense([features, *widths], activation) for widths in (actor, critic)]
    if kwargs.ortho_init:
        for parameter in extractor.parameters():  # A given module may hold another model's weights.
            parameter.data = parameter.data.clone()
        for part in (extractor, ends[0][0], ends[1][0]):
            _orthogonal(part, HIDDEN_GAIN)
        _orthogonal(ends[0][1], ACTOR_GAIN)
        _orthogonal(ends[1][1], CRITIC_GAIN)
    return Modules(
        trunk=Extracting(extractor, space, kwargs.normalize_images),
        actor=ends[0],
        critic=ends[1],
        share_trunk=kwargs.share_features_extractor,
        log_std_init=kwargs.log_std_init,
        **kwargs.cell_settings,
    )


def _dense(widths: Sequence[int], activation: Any) -> nn.Sequential:
    """The hidden layers, and the last one."""
    *hidden, last = (nn.Linear(*pair) for pair in pairwise(widths))
    return nn.Sequential(nn.Sequential(*(m for one in hidden for m in (one, activation()))), last)


def _orthogonal(module: nn.Module, gain: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
