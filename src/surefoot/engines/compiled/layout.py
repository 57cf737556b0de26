"""Where each number of a network lives in the padded buffers that the kernels use.

Sizes are data, not compile-time constants, so one compilation serves every network. Padding is
zero and gets a zero gradient, so it stays zero.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.jit import inlined
from surefoot.engines.architecture import ACTOR, CRITIC, Dense, DenseArchitecture
from surefoot.engines.compiled import activations
from surefoot.engines.compiled.intrinsics import REGISTERS
from surefoot.engines.entities import EntityArchitecture
from surefoot.engines.losses import READS
from surefoot.maths.distributions import Head, spans

# Samples pass through the network this many at a time, so activations stay in the cache.
BLOCK = 64

# A block of sets takes another sample while it has no more rows than this.
PACKED_ROWS = 128

# What the backward pass does with the gradient of a layer's input.
DISCARD, WRITE, ADD = 0, 1, 2

NO_CELL, GRU, LSTM = 0, 1, 2

# A recurrent cell is the layer from its input to the gates, then the one from h to the gates, at
# this distance. The layer after them reads h.
HIDDEN_LAYER, HEAD_LAYER = 1, 2

ACTOR_INDEX = 0  # among the networks

_LAYER_FIELDS = (
    "inputs",
    "outputs",
    "activation",
    "normalised",
    "norms_at",  # in a block's activations: what each row of a normalised layer was multiplied by
    "actions",  # as in `Dense`
    "columns",  # `outputs`, rounded up to whole vectors
    "pitch",  # floats from one row to the next, in the weights and in the outputs
    "narrow",  # whether it is a last layer with so few outputs that vectors run along its inputs
    "weights_at",  # in the parameters: (inputs, pitch), or (outputs, source_pitch) if narrow
    "bias_at",
    "output_at",  # in a block's activations and deltas: (BLOCK, pitch)
    "source_at",  # the same three for the layer that feeds this one
    "source_columns",
    "source_pitch",
    "transposed_at",  # in the transposed weights: (outputs, source_pitch)
    "input_gradient",
    "cell",  # the kind of cell that it belongs to
    "state_size",  # of that cell. The hidden layer's source holds the states before the step,
    "next_state_at",  # and this place, with the same pitch, those after it.
)
LAYER = np.dtype([(name, np.intp) for name in _LAYER_FIELDS], align=True)
_HEAD_FIELDS = ("kind", "first", "last", "action_at", "mask_at", "log_std_at")
HEAD = np.dtype([(name, np.intp) for name in _HEAD_FIELDS], align=True)
# A network's own layers are [first, last), and its parameters [start, end).
NETWORK = np.dtype([(name, np.intp) for name in ("first", "last", "start", "end")], align=True)

# One network of `Entities`. It has its own outputs, which no one layer gives.
_SET_FIELDS = (
    "first",  # Its three chains are the layers [first, pool), [pool, each) and [each, last).
    "pool",
    "each",
    "last",
    "inputs",  # of a sample, as in `EntityInputs`
    "rows",
    "features",
    "has_flags",
    "flags_at",
    "context_at",
    "context",
    "width",  # of an encoded row
    "row_outputs",  # 0 unless it acts on rows
    "outputs",  # These three are as a layer's.
    "pitch",
    "output_at",
    "edges_at",  # in a block: where each sample's packed rows begin,
    "places_at",  # and which of its sample's rows each is
)
_ABSENT_FIELDS = ("first_if_absent", "first_if_empty")  # as in `RowActions`
SET = np.dtype(
    [(name, np.intp) for name in _SET_FIELDS] + [(name, np.float32) for name in _ABSENT_FIELDS],
    align=True,
)

# One record of a table inside compiled code, where fields read as attributes.
TableRow = Any


class Layout(NamedTuple):
    """The tables and sizes of one architecture."""

    layers: Array  # the trunk's, then each network's own
    networks: Array
    paths: dict[str, Array]  # the rows of `layers` from the observation to each network's outputs
    sets: Array | None  # for `Entities`, a record for each network
    heads: Array  # each reads the actor's outputs [first, last)
    log_std_at: int  # in the parameters: one entry for each of the actor's outputs
    log_std_positions: Array  # the entry that each output uses, since rows share the first one's
    actions_at: int  # in a block: (BLOCK, action_size), which critics of actions read
    positions: Array  # padded[positions] is the architecture's flat vector
    parameter_size: int
    transposed_size: int
    block_size: int  # a block's activations: first the observations, then each layer's outputs


class _Cursor:
    """Hands out consecutive pieces of a buffer, each starting on a cache line."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, count: int) -> int:
        start, self.size = self.size, self.size + _round_up(count, 16)
        return start


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def row_sizes(width: int) -> tuple[int, int]:
    """`width` rounded up to whole vectors, and the floats from one such row to the next."""
    columns = _round_up(width, REGISTERS.lanes)
    # Rows a multiple of 512 bytes apart would crowd into a few sets of the L1 cache.
    return columns, columns + 16 if columns % 128 == 0 else columns


@lru_cache(maxsize=16)
def layout_of(architecture: DenseArchitecture) -> Layout:
    """Lay out an architecture for this CPU."""
    parameters, transposed, block = _Cursor(), _Cursor(), _Cursor()
    positions = np.empty(architecture.size, np.intp)
    named = architecture.split(positions)
    rows: dict[str, dict[str, int]] = {}  # by the layer's name

    def add(
        chain: list[Dense],
        source: dict[str, int],
        input_gradient: int,
        cell: int = NO_CELL,
        height: int = BLOCK,
    ) -> dict[str, int]:
        for layer in chain:
            columns, pitch = row_sizes(layer.outputs)
            hidden = "relu" if layer.normalised else architecture.network.activation
            activation = activations.BY_NAME[hidden] if layer.hidden else activations.LINEAR
            backward = input_gradient != DISCARD  # and so the inputs are padded
            is_last = not (layer.hidden or cell)
            narrow = backward and is_last and layer.outputs <= REGISTERS.lanes // 2
            source_pitch = source["pitch"]
            wt_size = layer.outputs * source_pitch
            source = {
                "inputs": layer.inputs,
                "outputs": layer.outputs,
                "activation": activation,
                "normalised": layer.normalised,
                "norms_at": block.take(height * layer.normalised),
                "actions": layer.actions,
                "columns": columns,
                "pitch": pitch,
                "narrow": narrow,
                "weights_at": parameters.take(wt_size if narrow else layer.inputs * pitch),
                "bias_at": parameters.take(pitch),
                "output_at": block.take(height * pitch),
                "source_at": source["output_at"],
                "source_columns": source["columns"],
                "source_pitch": source_pitch,
                "transposed_at": transposed.take(wt_size if backward and not narrow else 0),
                "input_gradient": input_gradient,
                "cell": cell,
                "state_size": 0,
                "next_state_at": 0,
            }
            outputs, inputs = np.ogrid[: layer.outputs, : layer.inputs]
            places = outputs * source_pitch + inputs if narrow else inputs * pitch + outputs
            named[f"{layer.name}.weight"][:] = source["weights_at"] + places
            named[f"{layer.name}.bias"][:] = source["bias_at"] + outputs.ravel()
            rows[layer.name] = source
            input_gradient = WRITE
        return source

    def slot(read: int, width: int, height: int = BLOCK) -> dict[str, int]:
        """A place in the block for rows of `width` numbers, whose first `read` a layer reads."""
        columns, pitch = row_sizes(read)[0], row_sizes(width)[1]
        return {"output_at": block.take(height * pitch), "columns": columns, "pitch": pitch}

    def add_set(model: EntityArchitecture, name: str) -> tuple[float, ...]:
        """Lay out one network of sets, and return its record."""
        encoder, pool, each, context = model.chains[name]
        room, width, outputs = (
            PACKED_ROWS + model.rows.count,
            encoder[-1].outputs,
            model.networks[name].outputs,
        )
        record: dict[str, float] = {"first": len(rows)}
        add(encoder, slot(encoder[0].inputs, encoder[0].inputs, room), DISCARD, height=room)
        record["pool"] = len(rows)
        add(pool, slot(pool[0].inputs, pool[0].inputs), WRITE)
        record["each"] = len(rows)
        if each:
            add(each, slot(width, width, room), WRITE, height=room)
        record |= {
            "last": len(rows),
            "inputs": model.inputs,
            "rows": model.rows.count,
            "features": model.rows.features,
            "has_flags": model.rows.has_flags,
            "flags_at": model.rows.flags_at,
            "context_at": model.rows.context_at,
            "context": context,
            "width": width,
            "row_outputs": each[-1].outputs if each else 0,
            "outputs": outputs,
            "pitch": outputs,
            "output_at": block.take(BLOCK * outputs),
            "edges_at": block.take(BLOCK + 1),
            "places_at": block.take(room),
        }
        absent = (getattr(model.row_actions, field, 0.0) for field in _ABSENT_FIELDS)
        return *(record[field] for field in _SET_FIELDS), *absent

    def table_of(layers: Iterable[str]) -> Array:
        records = [tuple(rows[name][field] for field in _LAYER_FIELDS) for name in layers]
        return np.array(records, LAYER)

    width = architecture.inputs
    observations = {"output_at": block.take(BLOCK * width), "columns": width, "pitch": width}
    features = add(architecture.trunk, observations, DISCARD)
    networks: list[tuple[int, int, int, int]] = []
    sets = []
    for name, (encoder, cell, head) in architecture.dense.items():
        first, start = len(rows), parameters.size if networks else 0
        source, input_gradient = (features, ADD) if encoder else (observations, DISCARD)
        if cell:
            spec = architecture.networks[name]
            kind, size = LSTM if spec.cell == "lstm" else GRU, spec.cell_size
            add(cell[:1], source, input_gradient, kind)
            hidden = add(cell[1:], slot(size, spec.state_size), WRITE, kind)
            hidden["state_size"] = spec.state_size
            hidden["next_state_at"] = slot(size, spec.state_size)["output_at"]
            source, input_gradient = slot(size, size), WRITE
        if isinstance(architecture, EntityArchitecture):
            sets.append(add_set(architecture, name))
        elif head[0].actions:  # It reads a copy of its source, with the action after it.
            add(head, slot(head[0].inputs, head[0].inputs), WRITE if encoder else DISCARD)
        else:
            add(head, source, input_gradient)
        if name == ACTOR:
            log_std_at = parameters.take(architecture.outputs)
        networks.append((first, len(rows), start, parameters.size))
    with_own_log_std = architecture.gaussian_outputs[: architecture.log_std_size]
    positions[architecture.log_std_span] = log_std_at + np.array(with_own_log_std)
    heads = _heads_of(architecture)
    offsets = np.repeat(heads["log_std_at"] - heads["first"], heads["last"] - heads["first"])

    return Layout(
        layers=table_of(rows),
        networks=np.array(networks, NETWORK),
        paths={
            name: table_of(layer.name for layer in network.layers)
            for name, network in architecture.dense.items()
        },
        sets=np.array(sets, SET) if sets else None,
        heads=heads,
        log_std_at=log_std_at,
        log_std_positions=log_std_at + np.arange(len(offsets)) + offsets,
        actions_at=block.take(BLOCK * architecture.networks[CRITIC].actions),
        positions=positions,
        parameter_size=parameters.size,
        transposed_size=transposed.size,
        block_size=block.size,
    )


def head_table(heads: Sequence[Head]) -> Array:
    """The heads as records that a kernel can read."""
    rows = [
        (kind, outputs.start, outputs.stop, action.start, mask.start, outputs.start)
        for kind, outputs, action, mask in spans(heads)
    ]
    return np.array(rows, HEAD)


def _heads_of(architecture: DenseArchitecture) -> Array:
    """Where rows share log σ, each has a head of its own, and all read the first one's."""
    if architecture.log_std_size == len(architecture.gaussian_outputs):
        return head_table(architecture.heads)
    one_row = architecture.heads[0]._replace(size=architecture.log_std_size)
    table = head_table([one_row] * architecture.action_rows)
    table["log_std_at"] = 0
    return table


def aligned_zeros(count: int) -> Array:
    """float32 zeros that start on a cache line, so no vector load straddles two."""
    spare = np.zeros(count + 16, np.float32)
    skip = -spare.ctypes.data % 64 // spare.itemsize
    return spare[skip : skip + count]


def padded(layout: Layout, flat: Array) -> Array:
    """The flat vector, or a leading part of it, as a padded parameter buffer."""
    buffer = aligned_zeros(layout.parameter_size)
    buffer[layout.positions[: len(flat)]] = flat
    return buffer


class NetworkMemory(NamedTuple):
    """A model's parameters and working memory, as the kernels take them."""

    layers: Array
    networks: Array
    heads: Array
    log_std_at: int
    parameters: Array
    gradient: Array  # laid out as the parameters
    transposed: Array
    activations: Array  # one block
    deltas: Array  # the loss's derivative by each activation
    zeros: Array  # a row as long as any
    one: Array
    readings: Array  # float64: for each sample of a block, what terms read and the loss's slope
    variances: Array  # (3, outputs), float64: 1 / σ² now, and σ² and 1 / σ² before the update


@inlined
def with_gradient(net: NetworkMemory, gradient: Array) -> NetworkMemory:
    """`net._replace(gradient=gradient)`, which compiled code does not have."""
    return NetworkMemory(
        net.layers,
        net.networks,
        net.heads,
        net.log_std_at,
        net.parameters,
        gradient,
        net.transposed,
        net.activations,
        net.deltas,
        net.zeros,
        net.one,
        net.readings,
        net.variances,
    )


def allocate(architecture: DenseArchitecture, flat: Array) -> NetworkMemory:
    """Working memory for a model with the given parameters."""
    layout = layout_of(architecture)
    return NetworkMemory(
        layout.layers,
        layout.networks,
        layout.heads,
        layout.log_std_at,
        parameters=padded(layout, flat),
        gradient=aligned_zeros(layout.parameter_size),
        transposed=aligned_zeros(layout.transposed_size),
        activations=aligned_zeros(layout.block_size),
        deltas=aligned_zeros(layout.block_size),
        zeros=aligned_zeros(max(layout.layers["pitch"].max(), layout.layers["source_pitch"].max())),
        one=np.ones(1, np.float32),
        readings=np.zeros((2, len(READS), BLOCK)),
        variances=np.zeros((3, architecture.outputs)),
    )
