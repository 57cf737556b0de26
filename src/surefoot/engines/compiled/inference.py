"""Forward passes over a whole batch."""

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, kernel
from surefoot.engines.compiled.dense import dense_forward
from surefoot.engines.compiled.heads import to_distribution
from surefoot.engines.compiled.layout import BLOCK, Network
from surefoot.engines.compiled.matrix import copy
from surefoot.engines.compiled.simd import at


@kernel
def forward(
    net: Network, observations: Array, masks: Array, first: int, last: int, outputs: Array
) -> None:
    """Run the trunk, then the layers [first, last), which are the actor's or the critic's."""
    block, layer = at(net.activations, 0), net.layers[last - 1]
    count, width = observations.shape
    for start in range(as_int(0), count, BLOCK):
        rows = min(BLOCK, count - start)
        copy(block, at(observations, start * width), rows * width)
        dense_forward(net.layers, as_int(0), net.actor_first, net.parameters, block, rows)
        dense_forward(net.layers, first, last, net.parameters, block, rows)
        for i in range(rows):
            row = at(block, layer.output_at + i * layer.pitch)
            if last == net.critic_first:
                to_distribution(net.heads, row, masks, start + i)
            copy(at(outputs, (start + i) * layer.outputs), row, layer.outputs)
