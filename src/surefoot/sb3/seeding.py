"""The global random generators, which SB3's scripts expect a model's seed to reach."""

import random
import sys

import numpy as np

from surefoot.core.errors import require


def seed_globals(seed: int) -> None:
    """Seed Python's and NumPy's, and PyTorch's if that has been imported."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def import_torch(purpose: str, seed: int) -> None:
    """Import PyTorch. If that is its first import, `seed_globals` missed it, so it gets `seed`."""
    is_new = "torch" not in sys.modules
    torch = require("torch", extra="torch", purpose=purpose)
    if is_new:
        torch.manual_seed(seed)
