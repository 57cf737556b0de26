"""The tied parameters of a symmetric model, in the padded buffers that the kernels use."""

from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.jit import inner
from surefoot.engines.compiled.intrinsics import Pointer
from surefoot.engines.compiled.layout import Layout
from surefoot.maths.mirror import Mirror

PAIR = np.dtype([("first", np.intp), ("second", np.intp), ("sign", np.float32)], align=True)


class Ties(NamedTuple):
    """Each pair says that second = sign · first. Both may be one parameter, which is then 0."""

    pairs: Array
    edges: Array  # Layer i has `pairs[edges[i]:edges[i + 1]]`. The actor's last has log σ's too.


def ties_of(layout: Layout, mirror: Mirror | None) -> Ties:
    """From the mirror of the flat vector. Without one, there are no pairs."""
    pairs = np.empty(0, PAIR)
    if mirror is not None:
        first, second = layout.positions, layout.positions[mirror.order]
        listed = np.flatnonzero((first < second) | ((first == second) & (mirror.signs < 0)))
        listed = listed[np.argsort(first[listed])]
        pairs = np.empty(len(listed), PAIR)
        pairs["first"] = first[listed]
        pairs["second"] = second[listed]
        pairs["sign"] = mirror.signs[listed]
    starts = np.append(layout.layers["weights_at"], layout.parameter_size)
    return Ties(pairs, np.searchsorted(pairs["first"], starts))


@inner
def symmetrise(ties: Ties, values: Pointer, first: int, last: int) -> None:
    """Keep the symmetric part of the layers [first, last), of the parameters or of a gradient."""
    for index in range(ties.edges[first], ties.edges[last]):
        pair = ties.pairs[index]
        mean = np.float32(0.5) * (values[pair.first] + pair.sign * values[pair.second])
        values[pair.first], values[pair.second] = mean, pair.sign * mean
