"""Building an ONNX graph whose values are batches."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

OPSET, IR_VERSION = 18, 10
BATCH, ROWS = "batch", "rows"  # dimensions of any size

_ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "leaky_relu": "LeakyRelu", "elu": "Elu"}


class Graph:
    """A value in the graph is its name. Wherever an operator takes one, an array serves too."""

    def __init__(self) -> None:
        self._graph, self._names = helper.make_graph([], "policy", [], []), itertools.count()
        self._functions: list[Any] = []

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        """Declare a batch that the caller gives."""
        self._graph.input.append(_declared(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int | str]) -> None:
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

    def flatten(self, value: str) -> str:
        """A batch as a matrix."""
        return self.apply("Flatten", value, axis=1)

    def activate(self, value: str, activation: str) -> str:
        return self.apply(_ACTIVATIONS[activation], value)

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

    def every(self, flags: str) -> str:
        """For each row of a matrix of bool, whether all are true, as one column."""
        return self._reduced("ReduceMin", flags)

    def some(self, flags: str) -> str:
        """The same for whether any is true."""
        return self._reduced("ReduceMax", flags)

    def within(self, value: str, limit: Any) -> str:
        """Whether each number is within ±limit, which NaN is not."""
        return self.apply("LessOrEqual", self.apply("Abs", value), limit)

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

    def _reduced(self, operator: str, flags: str) -> str:
        axes = np.array([1], np.int64)  # These operators take no bool in this opset.
        return self.cast(self.apply(operator, self.cast(flags, np.int32), axes), bool)

    def _constant(self, array: Any) -> str:
        name = f"constant_{next(self._names)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name


def _declared(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    sizes = (size if isinstance(size, str) else int(size) for size in shape)
    return helper.make_tensor_value_info(name, kind, [BATCH, *sizes])
