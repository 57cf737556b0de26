"""A critic of actions on one block of samples: its logits, and their gradient by the action.

The block's actions are the rows of one slot in its activations, and the derivatives by them have
the same place in its deltas. Numba compiles no branch for `sets` of None.
"""

from numpy import bool_, float32

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inlined, inner
from surefoot.engines.architecture import ACTION_GAIN
from surefoot.engines.compiled.bins import mean_position
from surefoot.engines.compiled.dense import dense_backward, dense_forward, weights_of
from surefoot.engines.compiled.intrinsics import Pointer, at, dot
from surefoot.engines.compiled.layout import ACTOR_INDEX, BLOCK, NetworkMemory, TableRow
from surefoot.engines.compiled.loss import run_trunk
from surefoot.engines.compiled.matrix import Matrix, copy, row_major
from surefoot.engines.compiled.sets import first_row, output_row, run_packed, source_row
from surefoot.engines.compiled.through_sets import backward_through_block, pack_block


@inlined
def row_of(matrix: Matrix, i: int) -> Pointer:
    """Where its row i begins."""
    return at(matrix.data, i * matrix.row_step)


@inner
def begin_block(net: NetworkMemory, sets: Array | None, observations: Array, order: Array) -> int:
    """Take as many samples of `order` as fit, and return how many. Any trunk runs on them."""
    if sets is not None:
        return pack_block(net, sets[ACTOR_INDEX], observations, order)
    run_trunk(net, observations, order[:BLOCK])
    return min(BLOCK, len(order))


@inner
def outputs_in(net: NetworkMemory, sets: Array | None, network: int, block: Array) -> Matrix:
    """A network's outputs, or their derivatives if `block` is the deltas."""
    if sets is not None:
        return row_major(at(block, sets[network].output_at), sets[network].pitch)
    last = net.layers[net.networks[network].last - 1]
    return row_major(at(block, last.output_at), last.pitch)


@inner
def put_action(layer: TableRow, block: Pointer, row: int, action: Pointer) -> None:
    """Make an action the last inputs of one of a layer's rows."""
    inputs = at(source_row(layer, block, row), layer.inputs - layer.actions)
    for j in range(layer.actions):
        inputs[j] = float32(ACTION_GAIN) * action[j]


@inner
def add_action_slope(net: NetworkMemory, layer: TableRow, row: int, slope: Pointer) -> None:
    """Add dZ Wᵀ for those inputs alone, which is far less work than for all of them."""
    dz, w = output_row(layer, at(net.deltas, 0), row), weights_of(layer, net.parameters)
    for j in range(layer.actions):
        own = row_of(w, layer.inputs - layer.actions + j)
        slope[j] += float32(ACTION_GAIN) * dot(dz, own, layer.columns)


@inner
def part_for_row(net: NetworkMemory, plan: TableRow, action: Pointer, row: int) -> Pointer:
    """What a packed row of a set reads of its sample's action: its own part, or all of it."""
    if net.layers[plan.pool].actions:
        return action
    return at(action, int(net.activations[plan.places_at + row]) * net.layers[plan.first].actions)


@inner
def run_critic(
    net: NetworkMemory,
    sets: Array | None,
    critic: int,
    observations: Array,
    samples: Array,
    actions: Matrix,
) -> None:
    """The forward pass, on the `samples` that `begin_block` has taken."""
    block, count = at(net.activations, 0), len(samples)
    if sets is not None:
        plan = sets[critic]
        pack_block(net, plan, observations, samples)
        for i in range(count):
            put_action(net.layers[plan.pool], block, i, row_of(actions, i))
            for row in range(first_row(plan, block, i), first_row(plan, block, i + 1)):
                part = part_for_row(net, plan, row_of(actions, i), row)
                put_action(net.layers[plan.first], block, row, part)
        run_packed(net.layers, plan, net.parameters, block, count, at(block, plan.output_at))
        return

    own, trunk_end = net.networks[critic], net.networks[ACTOR_INDEX].first
    first, features = net.layers[own.first], row_major(block, observations.shape[1])
    if trunk_end:
        trunk = net.layers[trunk_end - 1]
        features = row_major(at(block, trunk.output_at), trunk.pitch)
    for i in range(count):
        copy(source_row(first, block, i), row_of(features, i), first.inputs - first.actions)
        put_action(first, block, i, row_of(actions, i))
    dense_forward(net.layers, own.first, own.last, net.parameters, block, count)


@inner
def backward_through(net: NetworkMemory, sets: Array | None, network: int, count: int) -> None:
    """From the deltas of a network's outputs, add to `net.gradient` unless that is empty."""
    if sets is not None:
        backward_through_block(net, sets[network], count)
        return
    own = net.networks[network]
    dense_backward(net, own.first, own.last, at(net.activations, 0), count, bool_(True))


@inner
def add_action_slopes(
    net: NetworkMemory, sets: Array | None, critic: int, count: int, slopes: Matrix
) -> None:
    """After `backward_through` a critic, add the derivative by each sample's action."""
    block, first = at(net.activations, 0), net.layers[net.networks[critic].first]
    for i in range(count):
        if sets is None:
            add_action_slope(net, first, i, row_of(slopes, i))
        else:
            plan = sets[critic]
            add_action_slope(net, net.layers[plan.pool], i, row_of(slopes, i))
            for row in range(first_row(plan, block, i), first_row(plan, block, i + 1)):
                add_action_slope(net, first, row, part_for_row(net, plan, row_of(slopes, i), row))


@concurrent_kernel
def action_values(
    net: NetworkMemory,
    sets: Array | None,
    critic: int,
    observations: Array,
    actions: Array,
    rows: Array,
    values: Array,
) -> None:
    """Put Q(s, a) in these consecutive `rows` of `values`."""
    logits, unused = (
        outputs_in(net, sets, critic, net.activations),
        outputs_in(net, sets, critic, net.deltas),
    )
    done = as_int(0)
    while done < len(rows):
        samples = rows[done : done + begin_block(net, sets, observations, rows[done:])]
        own = row_major(at(actions, samples[0] * actions.shape[1]), actions.shape[1])
        run_critic(net, sets, critic, observations, samples, own)
        for i in range(len(samples)):
            values[samples[i]] = mean_position(row_of(logits, i), unused.data, float32(0))
        done += len(samples)
