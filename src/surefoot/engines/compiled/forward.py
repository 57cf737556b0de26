"""A network's forward pass, with one step of its cell if it has one.

`path` is one of a layout's `paths`, and `block` points at a block's activations.
"""

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inlined, inner
from surefoot.engines.compiled.cells import cell_forward
from surefoot.engines.compiled.dense import dense_forward
from surefoot.engines.compiled.heads import to_distribution
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.layout import BLOCK
from surefoot.engines.compiled.matrix import copy


@inlined
def hidden_layer(path: Array) -> int:
    """The index of the cell's layer from h to the gates, or 0 if there is no cell."""
    for index in range(len(path)):
        if path[index].state_size:
            return index
    return 0


@inlined
def load_state(path: Array, block: Pointer, row: int, state: Pointer) -> None:
    """Give a row of the block its state."""
    cell = path[hidden_layer(path)]
    copy(at(block, cell.source_at + row * cell.source_pitch), state, cell.state_size)


@inlined
def store_state(path: Array, block: Pointer, row: int, state: Pointer) -> None:
    """Take the state that `step_forward` left for that row."""
    cell = path[hidden_layer(path)]
    copy(state, at(block, cell.next_state_at + row * cell.source_pitch), cell.state_size)


@inner
def step_forward(path: Array, parameters: Array, block: Pointer, rows: int) -> None:
    """Run the path's layers on the observations in the block."""
    first, hidden = as_int(0), hidden_layer(path)
    if hidden:
        inputs, cell, head = path[hidden - 1], path[hidden], path[hidden + 1]
        first = hidden + 1
        dense_forward(path, as_int(0), first, parameters, block, rows)
        for row in range(rows):
            a = at(block, inputs.output_at + row * cell.pitch)
            b = at(block, cell.output_at + row * cell.pitch)
            state = at(block, cell.source_at + row * cell.source_pitch)
            new = at(block, cell.next_state_at + row * cell.source_pitch)
            cell_forward(cell, a, b, state, new)
            copy(at(block, head.source_at + row * head.source_pitch), new, cell.inputs)
    dense_forward(path, first, len(path), parameters, block, rows)


@concurrent_kernel
def forward(
    path: Array,
    heads: Array,
    parameters: Array,
    activations: Array,
    observations: Array,
    masks: Array,
    order: Array,
    times: Array,
    states: Array,
    outputs: Array,
) -> None:
    """Run a network through sequences, side by side. `heads` is empty unless it is the actor.

    `times` has each row's step within its sequence, and `order` the rows to run, by that. `states`
    has the states before the rows of time 0, and gets those after every row.
    """
    block, last = at(activations, 0), path[len(path) - 1]
    width, size = observations.shape[1], states.shape[1]
    done = 0
    while done < len(order):
        time, rows = times[order[done]], as_int(0)
        while rows < BLOCK and done + rows < len(order) and times[order[done + rows]] == time:
            row = order[done + rows]
            copy(at(block, rows * width), at(observations, row * width), width)
            if size:
                load_state(path, block, rows, at(states, (row - 1 if time else row) * size))
            rows += 1
        step_forward(path, parameters, block, rows)
        for i in range(rows):
            row, output = order[done + i], at(block, last.output_at + i * last.pitch)
            if size:
                store_state(path, block, i, at(states, row * size))
            to_distribution(heads, output, masks, row)
            copy(at(outputs, row * last.outputs), output, last.outputs)
        done += rows
