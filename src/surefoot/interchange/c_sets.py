"""The parts of a C header that are particular to `Entities`. It takes any number of rows.

It goes through the rows once to pool them, and again to act on each, so it stores none of them.
`c_arithmetic.py` repeats this in NumPy.
"""

import textwrap

from surefoot.engines.architecture import ACTOR
from surefoot.engines.entities import EntityArchitecture
from surefoot.interchange.c_arithmetic import Types, c_name
from surefoot.interchange.c_functions import network_lines
from surefoot.maths.distributions import ABSENT, HeadKind
from surefoot.spaces.entities import RowActions


def arguments(model: EntityArchitecture, types: Types) -> list[str]:
    """Those of `policy_act` that give the set."""
    present = ["const unsigned char *present"] if model.rows.has_flags else []
    return [f"const {types.observation} *rows", *present, "int count"]


def description(model: EntityArchitecture) -> list[str]:
    """What the header's comment says of them."""
    lines = ["rows: any count of rows, one after another, each of POLICY_ROW_SIZE numbers."]
    if model.rows.has_flags:
        lines += ["present: count flags, 0 for a row that is absent. NULL means that none is."]
    if (actions := model.row_actions) is None:
        return lines
    if actions.picks:
        return [*lines, f"action[0]: one of count + {actions.further} choices, the rows' first."]
    return [
        *lines,
        "action: POLICY_ACTION_SIZE numbers for each row. If a row's mask allows nothing, or its",
        "outputs overflow, the earlier rows' have been written.",
    ]


def row_function(model: EntityArchitecture, types: Types) -> str:
    """The function from one row and the context to the row's encoding."""
    layers, features = model.chains[ACTOR].rows, model.rows.features
    lines = [f"float {c_name(layer)}[{layer.outputs}];" for layer in layers]
    lines += ["if (!policy_encode_row(row, input)) return 0;", *network_lines(layers)]
    last = c_name(layers[-1])
    lines += [f"memcpy(encoded, {last}, sizeof {last});", "return 1;"]
    return (
        f"/* The context follows the first {features} numbers of input. 0 if the row is invalid. */"
        f"\nstatic inline int policy_row(const {types.observation} *row, float *input, "
        f"float *encoded)\n{{\n{_indented(lines)}\n}}"
    )


def pooling_lines(model: EntityArchitecture) -> list[str]:
    """From the arguments to the outputs of the pool's last layer."""
    rows, pool, _, context = model.chains[ACTOR]
    width, features = rows[-1].outputs, model.rows.features
    lines = [
        f"float input[{rows[0].inputs}], encoded[{width}], pool[{pool[0].inputs}] = {{0}};",
        *(f"float {c_name(layer)}[{layer.outputs}];" for layer in pool),
        "float sample[POLICY_ACTION_SIZE], n = 0;",
        "if (count < 0) return 1;",
    ]
    if context:
        lines += [
            f"if (!policy_encode(observation, input + {features})) return 1;",
            f"memcpy(pool + {2 * width + 1}, input + {features}, {context} * sizeof(float));",
        ]
    add_row = [
        *([f"if ({_IS_ABSENT}) continue;"] if model.rows.has_flags else []),
        _ENCODE_ROW,
        f"for (int j = 0; j < {width}; j++) {{",
        "    pool[j] += encoded[j];",
        f"    if (n < 1 || encoded[j] > pool[{width} + j]) pool[{width} + j] = encoded[j];",
        "}",
        "n += 1;",
    ]
    return [
        *lines,
        *_block("for (int i = 0; i < count; i++)", add_row),
        f"for (int j = 0; j < {width}; j++) pool[j] /= n < 1 ? 1 : n;",
        f"pool[{2 * width}] = log1pf(n);",
        *network_lines(pool, x="pool"),
        f"if (!policy_finite({pool[-1].outputs}, {c_name(pool[-1])})) return 1;",
    ]


def acting_lines(model: EntityArchitecture, *, masked: bool, samples: bool) -> list[str]:
    """From there to `action`, for an actor that acts on rows."""
    actions, each = model.row_actions, model.chains[ACTOR].each
    assert actions is not None
    lines = [f"float {c_name(layer)}[{layer.outputs}];" for layer in each]
    lines += [f"float *outputs = {c_name(each[-1])};"]
    if actions.picks:
        return lines + _picking_lines(model, actions, masked, samples)
    return lines + _lines_for_parts(model, actions, masked, samples)


_IS_ABSENT = "present && !present[i]"
_ENCODE_ROW = "if (!policy_row(rows + i * POLICY_ROW_SIZE, input, encoded)) return 1;"


def _row_outputs(model: EntityArchitecture, actions: RowActions) -> list[str]:
    """Fill `outputs` for row i."""
    _, pool, each, _ = model.chains[ACTOR]
    lines = [
        _ENCODE_ROW,
        f"for (int j = 0; j < {each[0].inputs}; j++) encoded[j] += {c_name(pool[-1])}[j];",
        *network_lines(each, x="encoded"),
        f"if (!policy_finite({actions.size}, outputs)) return 1;",
    ]
    if not model.rows.has_flags:
        return lines
    absent = [f"for (int j = 0; j < {actions.size}; j++) outputs[j] = {ABSENT}f;"]
    if actions.first_if_absent != ABSENT:
        absent.append(f"outputs[0] = {actions.first_if_absent}f;")
    return _if_else(_IS_ABSENT, absent, lines)


def _picking_lines(
    model: EntityArchitecture, actions: RowActions, masked: bool, samples: bool
) -> list[str]:
    """With no row present and no further choice, the tie goes to the first allowed row."""
    _, pool, each, _ = model.chains[ACTOR]
    logit = _row_outputs(model, actions)
    if actions.further:
        further = f"outputs[0] = {c_name(pool[-1])}[{each[0].inputs} + i - count];"
        logit = _if_else("i >= count", [further], logit)
    consider = [
        *(["if (!mask[i]) continue;"] if masked else []),
        *logit,
        *(["policy_categorical_noise(1, outputs, &next_rng);"] if samples else []),
        *_block("if (best < 0 || outputs[0] > highest)", ["best = i;", "highest = outputs[0];"]),
    ]
    return [
        "int best = -1;",
        "float highest = 0;",
        *_block(f"for (int i = 0; i < count + {actions.further}; i++)", consider),
        "if (best < 0) return 1;",
        "sample[0] = (float)best;",
        "policy_decode(sample, action);",
    ]


def _lines_for_parts(
    model: EntityArchitecture, actions: RowActions, masked: bool, samples: bool
) -> list[str]:
    function, size = f"policy_{actions.kind.name.lower()}", actions.size
    lines, is_box = _row_outputs(model, actions), actions.kind == HeadKind.GAUSSIAN
    if samples:
        std = ", policy_std" if is_box else ""
        lines.append(f"{function}_noise({size}, outputs, &next_rng{std});")
    if is_box:
        lines.append(f"{function}({size}, outputs, sample);")
    else:
        flags = "mask + i * POLICY_MASK_SIZE" if masked else "0"
        lines.append(f"if (!{function}({size}, outputs, {flags}, sample)) return 1;")
    own = "action + i * POLICY_ACTION_SIZE"
    lines.append(f"policy_decode(sample, {own});")
    if model.has_absent_means:
        neutral = "policy_action_neutral"
        lines.append(f"if ({_IS_ABSENT}) memcpy({own}, {neutral}, sizeof {neutral});")
    return _block("for (int i = 0; i < count; i++)", lines)


def _if_else(condition: str, if_so: list[str], if_not: list[str]) -> list[str]:
    return [f"if ({condition}) {{", _indented(if_so), "} else {", _indented(if_not), "}"]


def _block(opening: str, lines: list[str]) -> list[str]:
    return [f"{opening} {{", _indented(lines), "}"]


def _indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
