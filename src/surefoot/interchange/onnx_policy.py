"""A policy as one ONNX graph, in the same steps and precisions as `policy/acting.py`."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from gymnasium.spaces import Box
from onnx.reference import ReferenceEvaluator

from surefoot.core.arrays import MAX_MAGNITUDE, Array
from surefoot.core.errors import SettingError, require
from surefoot.engines.architecture import ACTOR, Dense, DenseArchitecture
from surefoot.engines.backend import actor_in_onnx
from surefoot.interchange.export_check import (
    Answers,
    ExportCheck,
    between_floats,
    noise_scale,
    observed_columns,
)
from surefoot.interchange.onnx_graph import OPSET, Graph
from surefoot.maths.distributions import HeadKind, HeadSpan, spans
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.policy.state import PolicyState
from surefoot.spaces import Observations
from surefoot.spaces.observations import ObservationPart
from surefoot.spaces.tree import Leaf

_OPERATORS = {"tanh": "Tanh", "relu": "Relu", "leaky_relu": "LeakyRelu", "elu": "Elu"}
_LARGEST_FLOAT = np.finfo(np.float32).max


class _Built(NamedTuple):
    """A model, and the names of the values in it that the check reads."""

    model: onnx.ModelProto
    outputs: str
    noise: str | None


def onnx_model(policy: PolicyState) -> onnx.ModelProto:
    """The graph, once it has been checked against `predict`.

    It has one input for each array of an observation, and one output for each of an action. A
    recurrent policy also has the input `state` and the output `next_state`.
    """
    network = None
    if not isinstance(policy.architecture, DenseArchitecture):
        network = actor_in_onnx(policy.architecture, policy.parameters, policy.buffers, OPSET)
    check = ExportCheck(policy)
    for dtypes in _input_dtypes(policy, check.raw):
        built = _build(policy, network, dtypes)
        mismatch = check.describe_mismatch(_run(built, policy, dtypes, check))
        if not mismatch:
            return built.model
    advice = (
        "Look in its modules for Python values that change between calls, and for operations that "
        "PyTorch exports with another meaning."
        if network
        else "Export the policy to a .h file."
    )
    raise SettingError(
        f"The ONNX graph would not act as predict does, so it was not written: {mismatch}. {advice}"
    )


def _parts(policy: PolicyState) -> list[ObservationPart]:
    """The arrays of an observation that are inputs."""
    return [part for part in policy.observations.for_acting().parts if part.leaf.size]


@np.errstate(all="ignore")
def _input_dtypes(policy: PolicyState, raw: Observations) -> list[list[Any]]:
    """The dtypes to try for those inputs: as declared, then float64 where `raw` holds more."""
    declared, widened = [], []
    for leaf, in_pixels, columns, _ in _parts(policy):
        given, dtype = (raw.pixels if in_pixels else raw.numbers)[:, columns], leaf.space.dtype
        declared.append(dtype)
        widened.append(dtype if (given.astype(dtype) == given).all() else np.dtype(np.float64))
    return [declared] if widened == declared else [declared, widened]


@np.errstate(all="ignore")
def _run(built: _Built, policy: PolicyState, dtypes: list[Any], check: ExportCheck) -> Answers:
    """The graph's answers to the check's inputs."""
    rows = len(check.states)
    feed = {"action_masks": check.raw.masks, "state": check.states}
    for (leaf, in_pixels, columns, _), dtype in zip(_parts(policy), dtypes, strict=True):
        given = (check.raw.pixels if in_pixels else check.raw.numbers)[:, columns]
        feed[_name("observation", leaf)] = given.reshape(rows, *leaf.shape).astype(dtype)
    values: Any
    if isinstance(policy.architecture, DenseArchitecture):  # This needs no other package.
        values = ReferenceEvaluator(built.model).run(None, feed, intermediate=True)
    else:
        values = _run_in_runtime(built, feed)
    leaves = (leaf for leaf in policy.actions.leaves if leaf.size)
    actions = [values[_name("action", leaf)].reshape(rows, -1) for leaf in leaves]
    outputs = values[built.outputs]
    return Answers(
        outputs=outputs,
        noise=values[built.noise] if built.noise else np.zeros_like(outputs),
        actions=np.concatenate(actions, axis=1, dtype=np.float64),
        next_states=values.get("next_state", check.states),
    )


def _run_in_runtime(built: _Built, feed: dict[str, Array]) -> dict[str, Array]:
    """The values by name. ONNX's own evaluator gets some layers wrong, such as padded pooling."""
    require("onnxruntime", extra="torch", purpose="Exporting a PyTorch network")
    import onnxruntime  # type: ignore[import-untyped]

    model = copy.deepcopy(built.model)
    for name in filter(None, (built.outputs, built.noise)):
        model.graph.output.add(name=name)
    names = [output.name for output in model.graph.output]
    given = {one.name: feed[one.name] for one in model.graph.input}
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        return dict(zip(names, session.run(names, given), strict=True))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SettingError(
            f"ONNX Runtime cannot run this network's graph, so it was not written: {cause}. "
            "Replace that operation in its modules."
        ) from error


def _build(policy: PolicyState, network: bytes | None, dtypes: list[Any]) -> _Built:
    """`network` is the actor, if it is PyTorch's."""
    graph, architecture = Graph(), policy.architecture
    valid: list[str] = []  # matrices of bool, whose rows are all true where `predict` would act
    inputs, raw = _observations(graph, policy, dtypes, valid)
    masks = _masks(graph, policy, raw, valid) if policy.actions.masked else None
    if architecture.state_size:
        inputs.append(graph.input("state", np.float32, [architecture.state_size]))
        valid.append(graph.within("state", _LARGEST_FLOAT))
    if network:
        outputs, *next_state = graph.include(network, inputs)
    else:
        assert isinstance(architecture, DenseArchitecture)
        outputs, *next_state = _dense_actor(graph, architecture, policy, *inputs)
    valid.append(graph.within(outputs, _LARGEST_FLOAT))
    is_valid = graph.every(graph.join(valid))

    noise, noisy = None, outputs
    if not policy.deterministic:
        noise = _noise(graph, policy, outputs)
        noisy = graph.apply("Add", outputs, graph.apply("Mul", noise, noise_scale(policy)))
    modes = [_mode(graph, span, noisy, masks) for span in spans(policy.actions.heads)]
    _actions(graph, policy, graph.join([graph.cast(mode, np.float64) for mode in modes]), is_valid)
    if next_state:
        kept = graph.apply("Where", is_valid, next_state[0], "state")
        graph.output("next_state", kept, np.float32, [architecture.state_size])
    if not any(_shows_refusal(leaf) for leaf in policy.actions.leaves):
        graph.output("valid", graph.reshape(is_valid), bool, [])
    return _Built(graph.model(), outputs, noise)


def _name(role: str, leaf: Leaf) -> str:
    """Such as observation.arm.0. A dot within a key is escaped, so no two leaves share a name."""
    keys = (str(key).replace("\\", "\\\\").replace(".", "\\.") for key in leaf.path)
    return ".".join([role, *keys])


def _observations(
    graph: Graph, policy: PolicyState, dtypes: list[Any], valid: list[str]
) -> tuple[list[str], list[str]]:
    """The network's inputs, and each array's raw numbers in float64. Adds its checks to `valid`.

    The inputs are a matrix of numbers, normalised or one-hot, and one of pixels as they are.
    """
    table = ObservationEncoder(policy.observations, policy.normaliser).table
    between = between_floats(policy)
    numbers, pixels, raw = [], [], []
    for (leaf, in_pixels, columns, _), dtype in zip(_parts(policy), dtypes, strict=True):
        flat = graph.reshape(graph.input(_name("observation", leaf), dtype, leaf.shape), leaf.size)
        if in_pixels:
            pixels.append(flat)
            continue
        flat = graph.cast(flat, np.float64)
        raw.append(flat)
        if leaf.one_hot:
            sources = np.repeat(np.arange(leaf.size), leaf.choices)
            values = np.concatenate(list(map(np.arange, leaf.choices))) + leaf.starts[sources]
            encoded = graph.apply("Equal", graph.columns(flat, sources), values)
            valid.append(graph.apply("GreaterOrEqual", flat, leaf.starts))
            valid.append(graph.apply("Less", flat, leaf.starts + leaf.choices))
        else:
            offset, scale, low, high = table[:4, columns]
            if dtype == np.float32:
                offset[between[columns]] = offset[between[columns]].astype(np.float32)
            shifted = graph.apply("Sub", flat, offset)
            encoded = graph.clip(graph.apply("Mul", shifted, scale), low, high)
            valid.append(graph.within(flat, MAX_MAGNITUDE))
        numbers.append(graph.cast(encoded, np.float32))
    return [graph.join(part) for part in (numbers, pixels) if part], raw


def _masks(graph: Graph, policy: PolicyState, raw: list[str], valid: list[str]) -> str:
    """The flags, from the observation or an input of their own. Adds its checks to `valid`."""
    if policy.mask_columns is None:
        masks = graph.input("action_masks", bool, [policy.actions.mask_size])
    else:
        at = np.searchsorted(observed_columns(policy), policy.mask_columns)
        given = graph.columns(graph.join(raw), at)
        masks = graph.apply("Equal", given, 1.0)
        valid.append(graph.apply("Or", masks, graph.apply("Equal", given, 0.0)))
    for span in spans(policy.actions.heads):
        if span.kind == HeadKind.CATEGORICAL:
            valid.append(graph.some(graph.columns(masks, span.mask)))
        elif span.kind == HeadKind.BERNOULLI:
            valid.append(graph.apply("Or", *_bit_flags(graph, span, masks)))
    return masks


def _bit_flags(graph: Graph, span: HeadSpan, masks: str) -> list[str]:
    """Whether each bit may be 0, and whether it may be 1."""
    return [graph.columns(masks, slice(span.mask.start + bit, span.mask.stop, 2)) for bit in (0, 1)]


def _dense_actor(
    graph: Graph, architecture: DenseArchitecture, policy: PolicyState, x: str, cell_state: str = ""
) -> list[str]:
    """The means and logits, and any cell's next state."""
    named = architecture.split(policy.parameters)

    def linear(layer: Dense, inputs: str) -> str:
        weight, bias = named[f"{layer.name}.weight"], named[f"{layer.name}.bias"]
        return graph.apply("Gemm", inputs, weight, bias, transB=1)

    step = _gru_step if architecture.network.cell == "gru" else _lstm_step
    actor, next_state = architecture.dense[ACTOR], []
    for layer in actor.layers:
        if layer in actor.cell[1:]:  # from h to the gates; `x` is what the input adds to them
            from_h = linear(layer, graph.columns(cell_state, range(layer.inputs)))
            next_state = [step(graph, layer.inputs, x, from_h, cell_state)]
            x = graph.columns(next_state[0], range(layer.inputs))
        else:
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


def _noise(graph: Graph, policy: PolicyState, outputs: str) -> str:
    """Normal, Gumbel or logistic noise for each output. With it, a head's mode is a sample."""
    # One operator draws all the numbers, because a runtime may seed several of them alike.
    drawn = graph.apply("RandomUniformLike", graph.join([outputs, outputs]))
    drawn = graph.clip(drawn, np.float32(2**-24), np.float32(1 - 2**-24))
    first, second = graph.blocks(drawn, policy.architecture.outputs, 2)
    parts = []
    for span in spans(policy.actions.heads):
        u = graph.columns(first, span.outputs)
        log_u = graph.apply("Log", u)
        if span.kind == HeadKind.GAUSSIAN:  # the Box-Muller transform
            radius = graph.apply("Sqrt", graph.apply("Mul", log_u, np.float32(-2)))
            angle = graph.apply("Mul", graph.columns(second, span.outputs), np.float32(math.tau))
            parts.append(graph.apply("Mul", radius, graph.apply("Cos", angle)))
        elif span.kind == HeadKind.CATEGORICAL:
            parts.append(graph.apply("Neg", graph.apply("Log", graph.apply("Neg", log_u))))
        else:
            log_rest = graph.apply("Log", graph.apply("Sub", np.float32(1), u))
            parts.append(graph.apply("Sub", log_u, log_rest))
    return graph.join(parts)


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
            zero, one = _bit_flags(graph, span, masks)
            own = graph.apply("And", one, graph.apply("Or", own, graph.apply("Not", zero)))
    return own


def _actions(graph: Graph, policy: PolicyState, samples: str, is_valid: str) -> None:
    """Map the samples to the action space, and declare each of its arrays as an output."""
    layout = policy.actions
    mapped = graph.apply("Add", graph.apply("Mul", samples, layout.scale), layout.offset)
    mapped = graph.clip(mapped, layout.low, layout.high)
    start = 0
    for leaf in (leaf for leaf in layout.leaves if leaf.size):
        own = graph.columns(mapped, slice(start, start + leaf.size))
        start += leaf.size
        if isinstance(leaf.space, Box) and leaf.space.dtype.kind != "f":
            own = graph.apply("Round", own)
        own = graph.apply("Where", is_valid, own, _refusal(leaf))
        own = graph.reshape(graph.cast(own, leaf.space.dtype), *leaf.shape)
        graph.output(_name("action", leaf), own, leaf.space.dtype, leaf.shape)


def _refusal(leaf: Leaf) -> float:
    """What stands for an action where `predict` would raise: NaN, or the dtype's lowest value."""
    kind = leaf.space.dtype.kind
    if kind == "f":
        return math.nan
    return float(np.iinfo(leaf.space.dtype).min) if kind == "i" else 0.0


def _shows_refusal(leaf: Leaf) -> bool:
    """Whether that is no action of the space."""
    lowest = leaf.space.low if isinstance(leaf.space, Box) else leaf.starts
    return bool((lowest != _refusal(leaf)).any())
