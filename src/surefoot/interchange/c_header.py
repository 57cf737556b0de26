"""A policy as one C99 header, in the same steps as `policy/acting.py`."""

import hashlib
import itertools
import re
import textwrap
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.engines.architecture import ACTOR, DenseArchitecture
from surefoot.engines.entities import EntityArchitecture
from surefoot.interchange import c_arithmetic, c_functions, c_sets
from surefoot.interchange.c_arithmetic import Constants, Types, c_name
from surefoot.interchange.export_check import ExportCheck, fixed_parts, observed_mask
from surefoot.maths.distributions import HeadKind, spans
from surefoot.policy.state import PolicyState
from surefoot.spaces.tree import Leaf

MAX_PARAMETERS = 5_000_000  # about 70 MB of text

_COMMENTS = (  # on the three groups of constants
    "The normaliser. A mean is the sum of two numbers, since one float may be too coarse.",
    "The actor. Each weight matrix has a row for each input.",
    "From the actor's outputs to the action space.",
)


def c_header(policy: PolicyState) -> str:
    """The header's text, once its arithmetic has been checked against `predict`."""
    architecture = policy.architecture
    if not isinstance(architecture, DenseArchitecture):
        raise SettingError(
            "A C header holds Entities or an MLP, with or without a cell, and this network is "
            f"{architecture.network._name}. Export it to an .onnx file."
        )
    if (size := architecture.spans[ACTOR].stop) > MAX_PARAMETERS:
        raise SettingError(
            f"The actor has {size:,} parameters, and the limit for a C header "
            f"is {MAX_PARAMETERS:,}. Export it to an .onnx file."
        )
    types, constants = _narrowest_form(architecture, policy)
    network, kinds = architecture.network, sorted({head.kind for head in architecture.heads})
    noise = [c_functions.UNIFORM, *(c_functions.NOISE[kind] for kind in kinds)]
    sets = _sets(policy)
    parts = [
        c_functions.INCLUDES,
        c_functions.DOUBLE_CHECKS if "double" in types else "",
        _sizes_and_types(policy, types),
        *map(_arrays, _COMMENTS, constants),
        c_functions.FINITE[types.observation],
        c_functions.encode(types.observation) if fixed_parts(policy) else "",
        c_functions.encode(types.observation, row=True) if sets else "",
        c_functions.READ_MASK if _reads_mask(policy) else "",
        c_functions.LINEAR,
        c_functions.activate(network.activation),
        c_functions.CELLS[network.cell] if network.cell else "",
        *([] if policy.deterministic else noise),
        *(c_functions.MODES[kind] for kind in kinds),
        c_functions.decode(types.action),
        c_sets.row_function(sets, types) if sets else "",
        _policy_act(architecture, policy, types),
    ]
    body = "\n\n".join(part.strip() for part in parts if part)
    # Two policies in one C file then clash. With one guard, the second would be left out silently.
    guard = f"POLICY_{hashlib.sha256(body.encode()).hexdigest()[:12].upper()}_H"
    return (
        f"{_description(policy, types)}\n\n#ifndef {guard}\n#define {guard}\n\n{body}\n\n#endif\n"
    )


def _narrowest_form(
    architecture: DenseArchitecture, policy: PolicyState
) -> tuple[Types, list[Constants]]:
    """The types and the constants in them: float, unless it would not act as `predict` does."""
    check, actor = ExportCheck(policy), c_arithmetic.actor_constants(architecture, policy)
    for types in itertools.starmap(Types, itertools.product(("float", "double"), repeat=2)):
        inputs = c_arithmetic.observation_constants(policy, types)
        actions = c_arithmetic.action_constants(policy, types)
        answers = c_arithmetic.policy_act(policy, inputs | actor | actions, check.raw, check.states)
        mismatch = check.describe_mismatch(answers)
        if not mismatch:
            return types, [inputs, actor, actions]
    raise SettingError(
        f"The C header would not act as predict does, so it was not written: {mismatch}. Export "
        "the policy to an .onnx file."
    )


def _sets(policy: PolicyState) -> EntityArchitecture | None:
    return policy.architecture if isinstance(policy.architecture, EntityArchitecture) else None


def _reads_mask(policy: PolicyState) -> bool:
    return observed_mask(policy) is not None


def _takes_mask(policy: PolicyState) -> bool:
    return policy.actions.masked and not _reads_mask(policy)


def _signature(policy: PolicyState, types: Types) -> str:
    arguments = [f"const {types.observation} *observation"] if fixed_parts(policy) else []
    if sets := _sets(policy):
        arguments += c_sets.arguments(sets, types)
    arguments.append(f"{types.action} *action")
    if _takes_mask(policy):
        arguments.append("const unsigned char *mask")
    if policy.architecture.state_size:
        arguments.append("float *state")
    if not policy.deterministic:
        arguments.append("uint64_t *rng")
    return f"int policy_act({', '.join(arguments)})"


def _description(policy: PolicyState, types: Types) -> str:
    trained_on = f" trained on {_as_comment(policy.env.id)}" if policy.env else ""
    action = "the likeliest action" if policy.deterministic else "a sampled action"
    lines = [
        f"A policy{trained_on}, exported by Surefoot. Link with -lm.",
        "",
        _signature(policy, types) + ";",
        "",
        f"It writes {action} and returns 0. It returns 1 and writes nothing if a",
        "given number is not finite or not among its choices, or if no action is allowed.",
        "",
        *_layout_lines("observation", [part.leaf for part in fixed_parts(policy)]),
    ]
    flags = "POLICY_MASK_SIZE flags"
    if sets := _sets(policy):
        lines += c_sets.description(sets)
    if sets and sets.row_actions:
        flags = "a flag for each choice" if sets.picks_a_row else f"{flags} for each row"
    else:
        lines += _layout_lines("action", policy.actions.leaves)
    if _takes_mask(policy):
        lines += [f"mask: {flags}, not 0 where a choice is allowed. A bit has two."]
    if (key := policy.actions.mask_key) and _reads_mask(policy):
        lines += [f"The observation's {_as_comment(key)} is 1 for an allowed choice, and else 0."]
    if policy.architecture.state_size:
        lines += ["state: POLICY_STATE_SIZE numbers. Zero them at each episode's start."]
    if not policy.deterministic:
        lines += ["rng: the random generator, which each call advances. Set it to any seed, once."]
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


def _sizes_and_types(policy: PolicyState, types: Types) -> str:
    sets, rows = _sets(policy), policy.architecture.action_rows
    has_mask_size = policy.actions.masked and not (sets and sets.picks_a_row)
    sizes = {
        "OBSERVATION": sum(part.leaf.size for part in fixed_parts(policy)),
        "ROW": sets.rows.features if sets else 0,
        "ACTION": policy.architecture.action_size // rows,
        "MASK": policy.actions.mask_size // rows if has_mask_size else 0,
        "STATE": policy.architecture.state_size,
    }
    lines = [f"#define POLICY_{name}_SIZE {size}" for name, size in sizes.items() if size]
    lines.append(f"typedef {types.observation} policy_observation_type;")
    lines.append(f"typedef {types.action} policy_action_type;")
    return "\n".join(lines)


def _arrays(comment: str, constants: Constants) -> str:
    return "\n".join([f"/* {comment} */", *itertools.starmap(_array, constants.items())])


def _array(name: str, values: Array) -> str:
    """A constant array. Each number has the fewest digits that give it back exactly."""
    if values.dtype.kind == "f":
        kind, suffix = ("float", "f") if values.dtype == np.float32 else ("double", "")
        texts = [f"{x!s}{suffix}" for x in values.flat]
    else:
        kind, texts = "int", [str(x) for x in values.tolist()]
    rows = (", ".join(texts[first : first + 6]) for first in range(0, len(texts), 6))
    numbers = textwrap.indent(",\n".join(rows), "    ")
    return f"static const {kind} policy_{name}[{len(texts)}] = {{\n{numbers}\n}};"


def _policy_act(architecture: DenseArchitecture, policy: PolicyState, types: Types) -> str:
    sets, samples = _sets(policy), not policy.deterministic
    lines = c_sets.pooling_lines(sets) if sets else _dense_lines(architecture)
    if _reads_mask(policy):
        lines.append("unsigned char mask[POLICY_MASK_SIZE];")
        lines.append("if (!policy_read_mask(observation, mask)) return 1;")
    if samples:
        lines.append("uint64_t next_rng = *rng;")
    if sets and sets.row_actions:
        lines += c_sets.acting_lines(sets, masked=policy.actions.masked, samples=samples)
    else:
        lines += _sample_lines(policy, c_name(architecture.dense[ACTOR].layers[-1]))
        lines.append("policy_decode(sample, action);")
    if architecture.state_size:
        lines.append("for (int j = 0; j < POLICY_STATE_SIZE; j++) state[j] = next_state[j];")
    if samples:
        lines.append("*rng = next_rng;")
    body = textwrap.indent("\n".join([*lines, "return 0;"]), "    ")
    return f"static inline {_signature(policy, types)}\n{{\n{body}\n}}"


def _dense_lines(architecture: DenseArchitecture) -> list[str]:
    """From the arguments to the last layer's outputs and any `next_state`."""
    layers, cell = architecture.dense[ACTOR].layers, architecture.network.cell
    lines = [f"float input[{layers[0].inputs}], sample[POLICY_ACTION_SIZE];"]
    lines += [f"float {c_name(layer)}[{layer.outputs}];" for layer in layers]
    lines.append("if (!policy_encode(observation, input)) return 1;")
    if cell:
        lines.append("float next_state[POLICY_STATE_SIZE];")
        lines.append("if (!policy_finite(POLICY_STATE_SIZE, state)) return 1;")
    lines += c_functions.network_lines(layers, cell)
    return [*lines, f"if (!policy_finite({architecture.outputs}, {c_name(layers[-1])})) return 1;"]


def _sample_lines(policy: PolicyState, x: str) -> list[str]:
    """From the means and logits in `x` to `sample`."""
    lines = []
    for kind, outputs, action, mask in spans(policy.actions.heads):
        function = f"policy_{kind.name.lower()}"
        given = f"{outputs.stop - outputs.start}, {x} + {outputs.start}"
        if not policy.deterministic:
            std = f", policy_std + {outputs.start}" if kind == HeadKind.GAUSSIAN else ""
            lines.append(f"{function}_noise({given}, &next_rng{std});")
        if kind == HeadKind.GAUSSIAN:
            lines.append(f"{function}({given}, sample + {action.start});")
        else:
            flags = f"mask + {mask.start}" if policy.actions.masked else "0"
            lines.append(f"if (!{function}({given}, {flags}, sample + {action.start})) return 1;")
    return lines
