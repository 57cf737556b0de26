"""Features extractors. This module needs PyTorch."""

from surefoot.core.errors import require

require("torch", extra="torch", purpose="A features extractor")

from surefoot.sb3.torch_layers import (  # noqa: E402
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)

__all__ = ["BaseFeaturesExtractor", "CombinedExtractor", "FlattenExtractor", "NatureCNN"]
