"""A policy as one ONNX graph, in the same steps and precisions as `policy/acting.py`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from gymnasium.spaces import Box
from onnx import compose, helper, numpy_helper

from surefoot.engines.architecture import Dense, DenseArchitecture
from surefoot.engines.backend import actor_in_onnx
from surefoot.maths.distributions import HeadKind, HeadSpan, spans
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.policy.state import PolicyState
from surefoot.spaces.tree import Leaf

OPSET, IR_VERSION = 18, 10
BATCH = "batch"


class Graph:
    """A value in the graph is its name. Wherever an operator takes one, an array serves too."""

    def __init__(self) -> None:
        self._graph, self._names = helper.make_graph([], "policy", [], []), itertools.count()
        self._functions: list[Any] = []

    def input(self, name: str, dtype: Any, shape: Sequence[int]) -> str:
        """Declare a batch that the caller gives."""
        self._graph.input.append(_declared(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int]) -> None:
        """Declare a batch that the caller gets."""
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(_declared(name, dtype, shape))

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator, and return its result."""
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        result = f"{operator}_{next(self._names)}"
        self._graph.node.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def cast(self, value: str, dtype: Any) -> str:
        return self.apply("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, value: str, *shape: int) -> str:
        """Give each row of a batch this shape."""
        return self.apply("Reshape", value, np.array([0, *shape], np.int64))

    def columns(self, value: str, indices: Any) -> str:
        """Some columns of a matrix, by a slice or an array."""
        if isinstance(indices, slice):
            indices = range(indices.start, indices.stop, indices.step or 1)
        return self.apply("Gather", value, np.array(indices, np.int64), axis=1)

    def blocks(self, value: str, width: int, count: int) -> list[str]:
        """A matrix's first `count` blocks of `width` columns."""
        return [self.columns(value, slice(k * width, (k + 1) * width)) for k in range(count)]

    def join(self, values: Sequence[str]) -> str:
        """Matrices side by side."""
        return self.apply("Concat", *values, axis=1)

    def clip(self, value: str, low: Any, high: Any) -> str:
        return self.apply("Min", self.apply("Max", value, low), high)

    def include(self, model_bytes: bytes, inputs: Sequence[str]) -> list[str]:
        """Add another model, and return its outputs."""
        model = compose.add_prefix(onnx.load_from_string(model_bytes), "network/")
        for declared, value in zip(model.graph.input, inputs, strict=True):
            self._graph.node.append(helper.make_node("Identity", [value], [declared.name]))
        self._graph.node.extend(model.graph.node)
        self._graph.initializer.extend(model.graph.initializer)
        self._functions += model.functions
        return [output.name for output in model.graph.output]

    def model(self) -> onnx.ModelProto:
        """The finished model, checked."""
        domains = {function.domain: 1 for function in self._functions} | {"": OPSET}
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid(*pair) for pair in domains.items()],
            functions=self._functions,
            ir_version=IR_VERSION,
            producer_name="surefoot",
        )
        onnx.checker.check_model(model)
        return model

    def _constant(self, array: Any) -> str:
        name = f"constant_{next(self._names)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name


def _declared(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, [BATCH, *map(int, shape)])


_OPERATORS = {"tanh": "Tanh", "relu": "Relu", "leaky_relu": "LeakyRelu", "elu": "Elu"}


def onnx_model(state: PolicyState) -> onnx.ModelProto:
    """One input for each array of an observation, and one output for each of an action.

    A recurrent policy also has the input `state` and the output `next_state`.
    """
    graph, architecture, layout = Graph(), state.architecture, state.actions
    numbers, pixels = _observations(graph, state)
    masks = graph.input("action_masks", bool, [layout.mask_size]) if layout.masked else None
    inputs, size = [graph.join(part) for part in (numbers, pixels) if part], architecture.state_size
    if size:
        inputs.append(graph.input("state", np.float32, [size]))
    if isinstance(architecture, DenseArchitecture):
        outputs, *next_state = _dense_actor(graph, architecture, state, *inputs)
    else:
        network = actor_in_onnx(architecture, state.parameters, state.buffers, OPSET)
        outputs, *next_state = graph.include(network, inputs)

    heads = spans(layout.heads)
    modes = [graph.cast(_mode(graph, head, outputs, masks), np.float64) for head in heads]
    mapped = graph.apply("Add", graph.apply("Mul", graph.join(modes), layout.scale), layout.offset)
    mapped, start = graph.clip(mapped, layout.low, layout.high), 0
    for leaf in (leaf for leaf in layout.leaves if leaf.size):
        own, start = graph.columns(mapped, slice(start, start + leaf.size)), start + leaf.size
        if isinstance(leaf.space, Box) and leaf.space.dtype.kind != "f":
            own = graph.apply("Round", own)
        own = graph.reshape(graph.cast(own, leaf.space.dtype), *leaf.shape)
        graph.output(_name("action", leaf), own, leaf.space.dtype, leaf.shape)
    if size:
        graph.output("next_state", next_state[0], np.float32, [size])
    return graph.model()


def _name(role: str, leaf: Leaf) -> str:
    """Such as observation.arm.0. A dot within a key is escaped, so no two leaves share a name."""
    keys = (str(key).replace("\\", "\\\\").replace(".", "\\.") for key in leaf.path)
    return ".".join([role, *keys])


def _observations(graph: Graph, state: PolicyState) -> tuple[list[str], list[str]]:
    """The network's inputs, as matrices: numbers normalised or one-hot, and pixels as they are."""
    table = ObservationEncoder(state.observations, state.normaliser).table
    parts, numbers, pixels = state.observations.for_acting().parts, [], []
    for leaf, in_pixels, columns, _ in (p for p in parts if p.leaf.size):
        given = graph.input(_name("observation", leaf), leaf.space.dtype, leaf.shape)
        flat = graph.reshape(given, leaf.size)
        if in_pixels:
            pixels.append(flat)
            continue
        if leaf.one_hot:
            sources = np.repeat(np.arange(leaf.size), leaf.choices)
            values = np.concatenate(list(map(np.arange, leaf.choices))) + leaf.starts[sources]
            repeated = graph.columns(graph.cast(flat, np.int64), sources)
            encoded = graph.apply("Equal", repeated, values.astype(np.int64))
        else:
            offset, scale, low, high = table[:4, columns]
            shifted = graph.apply("Sub", graph.cast(flat, np.float64), offset)
            encoded = graph.clip(graph.apply("Mul", shifted, scale), low, high)
        numbers.append(graph.cast(encoded, np.float32))
    return numbers, pixels


def _dense_actor(
    graph: Graph, architecture: DenseArchitecture, state: PolicyState, x: str, cell_state: str = ""
) -> list[str]:
    """The means and logits, and any cell's next state."""
    named, layers = architecture.split(state.parameters), architecture.trunk + architecture.actor

    def linear(layer: Dense, inputs: str) -> str:
        weight, bias = named[f"{layer.name}.weight"], named[f"{layer.name}.bias"]
        return graph.apply("Gemm", inputs, weight, bias, transB=1)

    next_state = []
    if cell_state:
        from_input, from_hidden, *layers = layers
        h = slice(0, from_hidden.inputs)
        a, b = linear(from_input, x), linear(from_hidden, graph.columns(cell_state, h))
        step = _gru_step if architecture.network.cell == "gru" else _lstm_step
        next_state = [step(graph, from_hidden.inputs, a, b, cell_state)]
        x = graph.columns(next_state[0], h)
    for layer in layers:
        x = linear(layer, x)
        if layer.hidden:
            x = graph.apply(_OPERATORS[architecture.network.activation], x)
    return [x, *next_state]


def _gru_step(graph: Graph, size: int, a: str, b: str, h: str) -> str:
    """The next state, from what the input adds to the gates (`a`) and what h adds (`b`)."""
    r, z = graph.blocks(graph.apply("Sigmoid", graph.apply("Add", a, b)), size, 2)
    a_n, b_n = graph.blocks(a, size, 3)[2], graph.blocks(b, size, 3)[2]
    n = graph.apply("Tanh", graph.apply("Add", a_n, graph.apply("Mul", r, b_n)))
    return graph.apply("Add", n, graph.apply("Mul", z, graph.apply("Sub", h, n)))


def _lstm_step(graph: Graph, size: int, a: str, b: str, state: str) -> str:
    gates = graph.blocks(graph.apply("Add", a, b), size, 4)
    i, f, g, o = map(graph.apply, ("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"), gates)
    kept = graph.apply("Mul", f, graph.blocks(state, size, 2)[1])
    c = graph.apply("Add", kept, graph.apply("Mul", i, g))
    return graph.join([graph.apply("Mul", o, graph.apply("Tanh", c)), c])


def _mode(graph: Graph, span: HeadSpan, outputs: str, masks: str | None) -> str:
    """One head's likeliest allowed sample."""
    own = graph.columns(outputs, span.outputs)
    if span.kind == HeadKind.CATEGORICAL:
        if masks:
            own = graph.apply("Where", graph.columns(masks, span.mask), own, np.float32(-np.inf))
        return graph.apply("ArgMax", own, axis=1, keepdims=1)
    if span.kind == HeadKind.BERNOULLI:
        own = graph.apply("Greater", own, np.float32(0))
        if masks:
            first, end = span.mask.start, span.mask.stop
            zero, one = (graph.columns(masks, slice(first + bit, end, 2)) for bit in (0, 1))
            own = graph.apply("And", one, graph.apply("Or", own, graph.apply("Not", zero)))
    return own
