"""The arithmetic that an epoch of PPO does in a second, by the layers' width and the minibatch.

Each figure is a share of NumPy's rate for one large float32 matrix product on the same cores. Only
the layers' products are counted, so the activations, the loss and Adam lower it.
"""

import timeit

import numpy as np
from machine import describe, header, row
from minibatch import make_job

from surefoot.core.machine import usable_cores

WIDTHS, SIZES = (32, 64, 128, 256, 512, 1024), (64, 1024, 100_000)
OPERATIONS_PER_TIMING = 1e10


def rate(width: int, size: int) -> float:
    """Multiplications and additions in a second, the best of three epochs."""
    minibatches = max(1, min(round(OPERATIONS_PER_TIMING / (12 * width**2 * size)), 16_384 // size))
    engine, _, cuts, epoch = make_job(width, size, minibatches * size, usable_cores())
    # A layer has three products, but the first needs none for its input's gradient.
    per_row = sum(
        2 * (2 if layer.name.endswith(".0") else 3) * layer.inputs * layer.outputs
        for layer in engine.architecture.layers
    )
    return per_row * len(cuts.order) / min(timeit.repeat(epoch, number=1, repeat=3))


def main() -> None:
    print(describe())
    matrix = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    peak = 2 * len(matrix) ** 3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=3))
    print(f"NumPy's product: {peak / 1e9:.0f} GFLOP/s")
    header("Minibatch", *(f"{width}-{width}" for width in WIDTHS))
    for size in SIZES:
        row(f"{size:,}", *(f"{rate(width, size) / peak:.0%}" for width in WIDTHS))


if __name__ == "__main__":
    main()
