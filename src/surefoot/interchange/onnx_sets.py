"""The actor of `Entities` in an ONNX graph, by the equations in `engines/entities.py`.

The number of rows is a dimension of its inputs, so it takes any.
"""

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, Dense
from surefoot.engines.entities import EntityArchitecture
from surefoot.interchange.onnx_graph import Graph
from surefoot.maths.distributions import ABSENT

_ROWS_AXIS = np.array([1], np.int64)
_ZERO, _ONE = np.float32(0), np.float32(1)


def set_actor(
    graph: Graph,
    model: EntityArchitecture,
    parameters: Array,
    rows: str,
    present: str,
    context: list[str],
) -> str:
    """The means and logits (batch, outputs), from normalised inputs.

    `rows` is (batch, rows, features), `present` is (batch, rows, 1), and `context` has one matrix
    or none.
    """
    named, (encoder, pool, each, _) = model.split(parameters), model.chains[ACTOR]

    def run(layers: list[Dense], x: str) -> str:
        for layer in layers:
            weight, bias = named[f"{layer.name}.weight"], named[f"{layer.name}.bias"]
            x = graph.apply("Add", graph.apply("MatMul", x, weight.T), bias)
            x = graph.activate(x, model.network.activation) if layer.hidden else x
        return x

    def over_rows(operator: str, value: str) -> str:
        return graph.apply(operator, value, _ROWS_AXIS, keepdims=0)

    by_row = graph.apply("Shape", present)
    repeated = (graph.apply("Unsqueeze", one, _ROWS_AXIS) for one in context)
    for_each_row = [graph.apply("Expand", one, by_row) for one in repeated]
    encoded = run(encoder, graph.apply("Concat", rows, *for_each_row, axis=2))

    count = over_rows("ReduceSum", graph.cast(present, np.float32))
    total = over_rows("ReduceSum", graph.apply("Where", present, encoded, _ZERO))
    maximum = over_rows("ReduceMax", graph.apply("Where", present, encoded, np.float32(-np.inf)))
    pooled = [
        graph.apply("Div", total, graph.apply("Max", count, _ONE)),
        graph.apply("Where", graph.apply("Greater", count, _ZERO), maximum, _ZERO),
        graph.apply("Log", graph.apply("Add", count, _ONE)),
    ]
    outputs = run(pool, graph.join([*pooled, *context]))
    if (actions := model.row_actions) is None:
        return outputs

    width = each[0].inputs
    shift = graph.apply("Unsqueeze", graph.columns(outputs, range(width)), _ROWS_AXIS)
    absent = np.array([actions.first_if_absent] + [ABSENT] * (actions.size - 1), np.float32)
    own = graph.apply("Where", present, run(each, graph.apply("Add", encoded, shift)), absent)
    further = [graph.columns(outputs, range(width, pool[-1].outputs))] if actions.further else []
    return graph.join([graph.flatten(own), *further])
