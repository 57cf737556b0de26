"""A policy as one C99 header, in the same steps as `policy/acting.py` but all in float."""

import hashlib
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from surefoot.core.errors import SettingError
from surefoot.engines.architecture import Dense, DenseArchitecture
from surefoot.interchange import c_functions
from surefoot.maths.distributions import HeadKind, spans
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.policy.state import PolicyState
from surefoot.spaces.tree import Leaf

MAX_PARAMETERS = 5_000_000  # about 70 MB of text


def c_header(policy: PolicyState) -> str:
    """The header's text."""
    architecture = policy.architecture
    if not isinstance(architecture, DenseArchitecture):
        raise SettingError(
            "A C header holds an MLP, with or without a recurrent cell, and this network is "
            f"{architecture.network._name}. Export it to an .onnx file."
        )
    if architecture.actor_size > MAX_PARAMETERS:
        raise SettingError(
            f"The actor has {architecture.actor_size:,} parameters, and the limit for a C header "
            f"is {MAX_PARAMETERS:,}. Export it to an .onnx file."
        )
    network, kinds = architecture.network, {head.kind for head in architecture.heads}
    parts = [
        _sizes(policy),
        _observation_tables(policy),
        _weights(architecture, policy),
        _action_tables(policy),
        c_functions.ENCODE,
        c_functions.LINEAR,
        c_functions.activate(network.activation),
        c_functions.CELLS[network.cell] if network.cell else "",
        *(c_functions.MODES[kind] for kind in sorted(kinds)),
        c_functions.DECODE,
        _policy_act(architecture, policy),
    ]
    body = "\n\n".join(part.strip() for part in parts if part)
    # Two policies in one C file then clash. With one guard, the second would be left out silently.
    guard = f"POLICY_{hashlib.sha256(body.encode()).hexdigest()[:12].upper()}_H"
    opening = f"#ifndef {guard}\n#define {guard}\n\n#include <math.h>"
    return f"{_description(policy)}\n\n{opening}\n\n{body}\n\n#endif\n"


def _signature(policy: PolicyState) -> str:
    arguments = ["const float *observation", "float *action"]
    arguments += ["const unsigned char *mask"] if policy.actions.masked else []
    arguments += ["float *state"] if policy.architecture.state_size else []
    return f"int policy_act({', '.join(arguments)})"


def _description(policy: PolicyState) -> str:
    trained_on = f" on {_as_comment(policy.env.id)}" if policy.env else ""
    lines = [
        f"A policy trained{trained_on}, exported by Surefoot. Link with -lm.",
        "",
        _signature(policy) + ";",
        "",
        "It writes the likeliest action and returns 0. It returns 1 and writes nothing if an",
        "observed number is not finite or not among its choices, or if no action is allowed.",
        "",
        *_layout_lines("observation", policy.observations.for_acting().leaves),
        *_layout_lines("action", policy.actions.leaves),
    ]
    if policy.actions.masked:
        lines += ["mask: POLICY_MASK_SIZE flags, not 0 where a choice is allowed. A bit has two."]
    if policy.architecture.state_size:
        lines += ["state: POLICY_STATE_SIZE numbers. Zero them at each episode's start."]
    if applied := policy.wrapping.wrappers:
        lines += ["", "Your code must do what these wrappers did in training:"]
        lines += [f"  {_as_comment(wrapper)}" for wrapper in applied]
    if (frames := policy.wrapping.frame_stack) > 1:
        lines += ["", f"Each part of the observation holds the last {frames} frames, oldest first."]
    return "\n".join(["/*", *(f" * {line}".rstrip() for line in lines), " */"])


def _layout_lines(role: str, leaves: Sequence[Leaf]) -> list[str]:
    lines, first = [], 0
    for leaf in (leaf for leaf in leaves if leaf.size):
        place = f"{first}" if leaf.size == 1 else f"{first} to {first + leaf.size - 1}"
        kind = f"Box of shape {leaf.shape}" if isinstance(leaf.space, Box) else str(leaf.space)
        lines.append(f"{role}[{place}]: " + _as_comment(f"{leaf.label} {kind}".strip()))
        first += leaf.size
    return lines


def _as_comment(text: str) -> str:
    """Text that cannot end a comment, open one, join lines or form a trigraph."""
    return re.sub(r"[^\w .,:()\[\]'=+-]", lambda m: f"<U+{ord(m[0]):04X}>", text, flags=re.ASCII)


def _sizes(policy: PolicyState) -> str:
    sizes = {
        "OBSERVATION": sum(leaf.size for leaf in policy.observations.for_acting().leaves),
        "ACTION": policy.architecture.action_size,
        "MASK": policy.actions.mask_size if policy.actions.masked else 0,
        "STATE": policy.architecture.state_size,
    }
    return "\n".join(f"#define POLICY_{name}_SIZE {size}" for name, size in sizes.items() if size)


def _array(name: str, values: Any, kind: str = "float") -> str:
    """A constant array. A float has the fewest digits that give it back exactly."""
    if kind == "float":
        with np.errstate(over="ignore"):
            floats = np.asarray(values).astype(np.float32).ravel()
        texts = [f"{x!s}f".replace("inff", "INFINITY") for x in floats]
    else:
        texts = [str(int(x)) for x in values]
    rows = (", ".join(texts[first : first + 6]) for first in range(0, len(texts), 6))
    numbers = textwrap.indent(",\n".join(rows), "    ")
    return f"static const {kind} policy_{name}[{len(texts)}] = {{\n{numbers}\n}};"


def _observation_tables(policy: PolicyState) -> str:
    parts = policy.observations.for_acting().parts
    table = ObservationEncoder(policy.observations, policy.normaliser).table
    offset, scale, low, high, choices, _ = np.hstack([table[:, part.columns] for part in parts])
    return "\n".join(
        [
            "/* The normaliser. A mean is the sum of two floats, since one may be too coarse. */",
            _array("mean", offset),
            _array("mean_rest", offset - offset.astype(np.float32)),
            _array("inverse_std", scale),
            _array("input_low", low),
            _array("input_high", high),
            _array("choices", choices, "int"),
        ]
    )


def _weights(architecture: DenseArchitecture, policy: PolicyState) -> str:
    named, arrays = architecture.split(policy.parameters), []
    for layer in architecture.trunk + architecture.actor:
        arrays.append(_array(f"{_c_name(layer)}_weight", named[f"{layer.name}.weight"].T))
        arrays.append(_array(f"{_c_name(layer)}_bias", named[f"{layer.name}.bias"]))
    return "\n".join(["/* The actor. Each weight matrix has a row for each input. */", *arrays])


def _action_tables(policy: PolicyState) -> str:
    layout = policy.actions
    whole = [leaf.space.dtype.kind != "f" for leaf in layout.leaves for _ in range(leaf.size)]
    return "\n".join(
        [
            "/* From the actor's outputs to the action space. */",
            _array("action_offset", layout.offset),
            _array("action_scale", layout.scale),
            _array("action_low", layout.low),
            _array("action_high", layout.high),
            _array("action_is_whole", whole, "char"),
        ]
    )


def _c_name(layer: Dense) -> str:
    return layer.name.replace(".", "_")


def _policy_act(architecture: DenseArchitecture, policy: PolicyState) -> str:
    layers, cell = architecture.trunk + architecture.actor, architecture.network.cell
    lines = [f"float input[{layers[0].inputs}], sample[POLICY_ACTION_SIZE];"]
    lines += [f"float {_c_name(layer)}[{layer.outputs}];" for layer in layers]
    lines += ["float next_state[POLICY_STATE_SIZE];"] if cell else []
    lines += ["if (!policy_encode(observation, input)) return 1;"]

    def linear(layer: Dense, x: str) -> str:
        y, sizes = _c_name(layer), f"{layer.inputs}, {layer.outputs}"
        return f"policy_linear(policy_{y}_weight, policy_{y}_bias, {sizes}, {x}, {y});"

    x = "input"
    if cell:
        from_input, from_hidden, *layers = layers
        gates, size = f"{_c_name(from_input)}, {_c_name(from_hidden)}", from_hidden.inputs
        lines += [linear(from_input, x), linear(from_hidden, "state")]
        lines += [f"policy_{cell}({size}, {gates}, state, next_state);"]
        x = "next_state"
    for layer in layers:
        lines.append(linear(layer, x))
        x = _c_name(layer)
        if layer.hidden:
            lines.append(f"policy_activate({layer.outputs}, {x});")
    lines.append(f"for (int j = 0; j < {architecture.outputs}; j++)")
    lines.append(f"    if (!isfinite({x}[j])) return 1;")

    for kind, outputs, action, mask in spans(architecture.heads):
        given = f"{outputs.stop - outputs.start}, {x} + {outputs.start}"
        if kind == HeadKind.GAUSSIAN:
            lines.append(f"policy_gaussian({given}, sample + {action.start});")
        else:
            flags = f"mask + {mask.start}" if policy.actions.masked else "0"
            call = f"policy_{kind.name.lower()}({given}, {flags}, sample + {action.start})"
            lines.append(f"if (!{call}) return 1;")
    lines.append("policy_decode(sample, action);")
    if cell:
        lines.append("for (int j = 0; j < POLICY_STATE_SIZE; j++) state[j] = next_state[j];")
    body = textwrap.indent("\n".join([*lines, "return 0;"]), "    ")
    return f"static inline {_signature(policy)}\n{{\n{body}\n}}"
