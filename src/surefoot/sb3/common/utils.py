"""Seeding the global random generators."""

import random
import sys

import numpy as np

__all__ = ["set_random_seed"]


def set_random_seed(seed: int, using_cuda: bool = False) -> None:
    """Seed Python's and NumPy's, and PyTorch's if that has been imported."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
        if using_cuda:
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
