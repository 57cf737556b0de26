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
from surefoot.engines.entities import EntityArchitecture
from surefoot.interchange.export_check import (
    Answers,
    ExportCheck,
    between_floats,
    fixed_parts,
    noise_scale,
    observed_mask,
)
from surefoot.interchange.onnx_graph import OPSET, ROWS, Graph
from surefoot.interchange.onnx_sets import set_actor
from surefoot.maths.distributions import ABSENT, HeadKind, HeadSpan, spans
from surefoot.policy.any_rows import with_rows
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.policy.state import PolicyState
from surefoot.spaces import Observations
from surefoot.spaces.entities import EntityLayout
from surefoot.spaces.observations import ObservationPart
from surefoot.spaces.tree import Leaf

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
    return fixed_parts(policy) + _parts_by_row(policy)


def _parts_by_row(policy: PolicyState) -> list[ObservationPart]:
    """Those whose size goes with a set's: its rows, any flags, and any action mask for them."""
    layout = policy.observations
    if not isinstance(layout, EntityLayout):
        return []
    is_masked = policy.actions.mask_key is not None
    return layout.by_row if is_masked else layout.by_row[: 1 + layout.inputs.has_flags]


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
        noise=values[built.noise].reshape(outputs.shape) if built.noise else np.zeros_like(outputs),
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
    if isinstance(architecture, EntityArchitecture):
        rows, present, observed = _set_inputs(graph, policy, dtypes[len(raw) :], valid)
        raw = raw if observed_mask(policy) is not None else observed
    masks = _masks(graph, policy, raw, valid) if policy.actions.masked else None
    if architecture.state_size:
        inputs.append(graph.input("state", np.float32, [architecture.state_size]))
        valid.append(graph.within("state", _LARGEST_FLOAT))
    if network:
        outputs, *next_state = graph.include(network, inputs)
    elif isinstance(architecture, EntityArchitecture):
        outputs = set_actor(graph, architecture, policy.parameters, rows, present, inputs)
        next_state = []
    else:
        assert isinstance(architecture, DenseArchitecture)
        outputs, *next_state = _dense_actor(graph, architecture, policy, *inputs)
    valid.append(graph.within(outputs, _LARGEST_FLOAT))

    if architecture.has_row_parts:
        noise, actions = _act_on_each_row(graph, policy, outputs, masks, valid)
    elif _is_on_rows(policy):
        noise, actions = _pick_a_row(graph, policy, outputs, masks, valid)
    else:
        noise, actions = _act(graph, policy, outputs, masks, valid)
    is_valid = graph.every(graph.join(valid))
    _declare_actions(graph, policy, actions, is_valid)
    if next_state:
        kept = graph.apply("Where", is_valid, next_state[0], "state")
        graph.output("next_state", kept, np.float32, [architecture.state_size])
    if not any(_shows_refusal(leaf) for leaf in policy.actions.leaves):
        graph.output("valid", graph.reshape(is_valid), bool, [])
    return _Built(graph.model(), outputs, noise)


def _is_on_rows(policy: PolicyState) -> bool:
    architecture = policy.architecture
    return isinstance(architecture, EntityArchitecture) and architecture.row_actions is not None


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
    numbers, pixels, raw = [], [], []
    for (leaf, in_pixels, columns, _), dtype in zip(fixed_parts(policy), dtypes, strict=False):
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
            encoded = _normalised(graph, policy, flat, columns, dtype)
            valid.append(graph.within(flat, MAX_MAGNITUDE))
        numbers.append(graph.cast(encoded, np.float32))
    return [graph.join(part) for part in (numbers, pixels) if part], raw


def _normalised(graph: Graph, policy: PolicyState, raw: str, columns: slice, dtype: Any) -> str:
    """Numbers of a Box, whose last axis is these columns of an observation."""
    table = ObservationEncoder(policy.observations, policy.normaliser).table
    (offset, scale, low, high), between = table[:4, columns], between_floats(policy)[columns]
    if dtype == np.float32:
        offset[between] = offset[between].astype(np.float32)
    return graph.clip(graph.apply("Mul", graph.apply("Sub", raw, offset), scale), low, high)


def _set_inputs(
    graph: Graph, policy: PolicyState, dtypes: list[Any], valid: list[str]
) -> tuple[str, str, list[str]]:
    """A set's normalised rows, which of them are present, and the last input's raw numbers.

    That input holds the action mask, if one of these does. Adds its checks to `valid`.
    """
    layout, given = policy.observations.rows, []
    assert layout is not None
    for (leaf, _, columns, _), dtype in zip(_parts_by_row(policy), dtypes, strict=True):
        size = ROWS if columns in (layout.values, layout.flags) else "flags"
        declared = graph.input(_name("observation", leaf), dtype, [size, *leaf.shape[1:]])
        given.append(graph.cast(declared, np.float64))
    rows = graph.reshape(given[0], 0, layout.features)
    if layout.flags.stop:
        present = graph.reshape(_flags(graph, given[1], valid), 0, 1)
    else:
        shape = graph.apply(
            "Concat", graph.apply("Shape", rows, end=2), np.array([1], np.int64), axis=0
        )
        present = graph.apply("Expand", np.array(True), shape)
    rows = graph.apply("Where", present, rows, 0.0)
    valid.append(graph.flatten(graph.within(rows, MAX_MAGNITUDE)))
    first_row = slice(layout.values.start, layout.values.start + layout.features)
    normalised = _normalised(graph, policy, rows, first_row, dtypes[0])
    return graph.cast(normalised, np.float32), present, [graph.flatten(given[-1])]


def _flags(graph: Graph, numbers: str, valid: list[str]) -> str:
    """A matrix of 0 and 1 as bool. Adds its check to `valid`."""
    flags = graph.apply("Equal", numbers, 1.0)
    valid.append(graph.apply("Or", flags, graph.apply("Equal", numbers, 0.0)))
    return flags


def _masks(graph: Graph, policy: PolicyState, raw: list[str], valid: list[str]) -> str:
    """The flags, from the `raw` numbers or an input of their own. Adds its checks to `valid`."""
    if policy.mask_columns is None:
        size = "flags" if _is_on_rows(policy) else policy.actions.mask_size
        return graph.input("action_masks", bool, [size])
    at, given = observed_mask(policy), graph.join(raw)
    return _flags(graph, given if at is None else graph.columns(given, at), valid)


def _act(
    graph: Graph, policy: PolicyState, outputs: str, masks: str | None, valid: list[str]
) -> tuple[str | None, str]:
    """Any standard noise, and the flat actions. Adds to `valid` that the masks allow one."""
    layout, noise = policy.actions, None
    for span in spans(layout.heads):
        if masks and span.kind == HeadKind.CATEGORICAL:
            valid.append(graph.some(graph.columns(masks, span.mask)))
        elif masks and span.kind == HeadKind.BERNOULLI:
            valid.append(graph.apply("Or", *_bit_flags(graph, span, masks)))
    if not policy.deterministic:
        noise = _noise(graph, policy, outputs)
        outputs = graph.apply("Add", outputs, graph.apply("Mul", noise, noise_scale(policy)))
    modes = [_mode(graph, span, outputs, masks) for span in spans(layout.heads)]
    samples = graph.join([graph.cast(mode, np.float64) for mode in modes])
    mapped = graph.apply("Add", graph.apply("Mul", samples, layout.scale), layout.offset)
    return noise, graph.clip(mapped, layout.low, layout.high)


def _act_on_each_row(
    graph: Graph, policy: PolicyState, outputs: str, masks: str | None, valid: list[str]
) -> tuple[str | None, str]:
    """The same for a part for each row. The rows of the whole batch act as sets of one."""
    one_row, checks = with_rows(policy, 1), list[str]()
    layout = one_row.actions
    by_sample = graph.apply(
        "Concat", graph.apply("Shape", outputs, end=1), np.array([-1], np.int64), axis=0
    )
    outputs = graph.apply(
        "Reshape", outputs, np.array([-1, one_row.architecture.outputs], np.int64)
    )
    masks = masks and graph.apply("Reshape", masks, np.array([-1, layout.mask_size], np.int64))
    noise, actions = _act(graph, one_row, outputs, masks, checks)
    if policy.architecture.has_absent_means:
        is_absent = graph.apply("Equal", outputs, np.float32(ABSENT))
        actions = graph.apply("Where", is_absent, np.clip(0, layout.low, layout.high), actions)
    valid += [graph.apply("Reshape", check, by_sample) for check in checks]
    return noise, graph.apply("Reshape", actions, by_sample)


def _pick_a_row(
    graph: Graph, policy: PolicyState, logits: str, masks: str | None, valid: list[str]
) -> tuple[str | None, str]:
    """The same for one choice among any number. A tie of absent rows goes to the first."""
    noise = None
    if not policy.deterministic:
        noise = _gumbel(graph, _uniform(graph, logits))
        logits = graph.apply("Add", logits, noise)
    if masks:
        valid.append(graph.some(masks))
        logits = graph.apply("Where", masks, logits, np.float32(-np.inf))
    choice = graph.cast(graph.apply("ArgMax", logits, axis=1, keepdims=1), np.float64)
    return noise, graph.apply("Add", choice, policy.actions.offset)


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
            x = graph.activate(x, architecture.network.activation)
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
    drawn = _uniform(graph, graph.join([outputs, outputs]))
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
            parts.append(_gumbel(graph, u))
        else:
            log_rest = graph.apply("Log", graph.apply("Sub", np.float32(1), u))
            parts.append(graph.apply("Sub", log_u, log_rest))
    return graph.join(parts)


def _uniform(graph: Graph, like: str) -> str:
    """Random numbers between 0 and 1, and never either."""
    drawn = graph.apply("RandomUniformLike", like)
    return graph.clip(drawn, np.float32(2**-24), np.float32(1 - 2**-24))


def _gumbel(graph: Graph, uniform: str) -> str:
    return graph.apply("Neg", graph.apply("Log", graph.apply("Neg", graph.apply("Log", uniform))))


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


def _declare_actions(graph: Graph, policy: PolicyState, actions: str, is_valid: str) -> None:
    """Each array of the flat actions becomes an output."""
    start, by_row = 0, policy.architecture.has_row_parts
    for leaf in (leaf for leaf in policy.actions.leaves if leaf.size):
        own = actions if by_row else graph.columns(actions, slice(start, start + leaf.size))
        start += leaf.size
        if isinstance(leaf.space, Box) and leaf.space.dtype.kind != "f":
            own = graph.apply("Round", own)
        own = graph.cast(graph.apply("Where", is_valid, own, _refusal(leaf)), leaf.space.dtype)
        shape = (-1, *leaf.shape[1:]) if by_row else leaf.shape
        declared = [ROWS if size < 0 else size for size in shape]
        graph.output(_name("action", leaf), graph.reshape(own, *shape), leaf.space.dtype, declared)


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
