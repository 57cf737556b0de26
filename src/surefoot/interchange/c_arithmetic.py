"""A C header's constants, and its arithmetic in NumPy, so that checking it needs no compiler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, Dense, DenseArchitecture
from surefoot.engines.entities import EntityArchitecture
from surefoot.interchange.export_check import (
    Answers,
    between_floats,
    noise_scale,
    observed_columns,
    observed_mask,
)
from surefoot.maths.distributions import ABSENT, HeadKind, spans
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.policy.state import PolicyState
from surefoot.spaces import Observations

Constants = dict[str, Array]

_DTYPES = {"float": np.float32, "double": np.float64}
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Types(NamedTuple):
    """The C types of an observed number and of an action's: "float" or "double"."""

    observation: str
    action: str


def observation_constants(policy: PolicyState, types: Types) -> Constants:
    """The normaliser, the number of each choice's values, and where any mask is.

    Those for a row of a set have names that begin with row_.
    """
    columns, dtype = observed_columns(policy), _DTYPES[types.observation]
    constants = _encoding(policy, columns, dtype) if len(columns) else {}
    if (mask_at := observed_mask(policy)) is not None:
        constants["mask_at"] = mask_at
    if rows := policy.observations.rows:
        own = _encoding(policy, rows.values.start + np.arange(rows.features), dtype)
        constants |= {f"row_{name}": values for name, values in own.items()}
    return constants


def _encoding(policy: PolicyState, columns: Array, dtype: Any) -> Constants:
    table = ObservationEncoder(policy.observations, policy.normaliser).table
    offset, scale, low, high, choices = table[:5, columns]
    mean = _finite(offset, dtype)
    rest = np.where(between_floats(policy)[columns], 0, offset - mean)
    return {
        "mean": mean,
        "mean_rest": _finite(rest, dtype),
        "inverse_std": _finite(scale, dtype),
        "input_low": np.maximum(low, -_LARGEST_FLOAT).astype(dtype),
        "input_high": np.minimum(high, _LARGEST_FLOAT).astype(dtype),
        "choices": choices.astype(int),
    }


def actor_constants(architecture: DenseArchitecture, policy: PolicyState) -> Constants:
    """Each layer's weights, with a row for each input, and its biases. To sample, also σ."""
    named, constants = architecture.split(policy.parameters), {}
    for layer in architecture.dense[ACTOR].layers:
        constants[f"{c_name(layer)}_weight"] = named[f"{layer.name}.weight"].T
        constants[f"{c_name(layer)}_bias"] = named[f"{layer.name}.bias"]
    if not policy.deterministic and architecture.gaussian_outputs:
        constants["std"] = noise_scale(policy)[: architecture.outputs // architecture.action_rows]
    return constants


def action_constants(policy: PolicyState, types: Types) -> Constants:
    """The map from a sample to the action space, or to one row's part of it."""
    layout, dtype = policy.actions, _DTYPES[types.action]
    whole = [leaf.space.dtype.kind != "f" for leaf in layout.leaves for _ in range(leaf.size)]
    constants = {
        "action_offset": _finite(layout.offset, dtype),
        "action_scale": _finite(layout.scale, dtype),
        "action_low": _finite(layout.low, dtype),
        "action_high": _finite(layout.high, dtype),
        "action_is_whole": np.array(whole, int),
    }
    architecture = policy.architecture
    if architecture.has_absent_means:
        neutral = np.clip(0, layout.low, layout.high)
        constants["action_neutral"] = _finite(np.where(whole, np.rint(neutral), neutral), dtype)
    if isinstance(architecture, EntityArchitecture) and architecture.picks_a_row:
        constants["action_high"] = _finite(np.array([np.inf]), dtype)  # There may be more rows.
    size = architecture.action_size // architecture.action_rows
    return {name: values[:size] for name, values in constants.items()}


def c_name(layer: Dense) -> str:
    """What the header calls a layer's outputs."""
    return layer.name.replace(".", "_")


def _finite(values: Array, dtype: Any) -> Array:
    """-Ofast assumes that no constant is infinite."""
    largest = float(np.finfo(dtype).max)
    held: Array = values.clip(-largest, largest).astype(dtype)
    return held


@np.errstate(all="ignore")
def policy_act(
    policy: PolicyState, constants: Constants, raw: Observations, state: Array
) -> Answers:
    """What the header computes for each row, in the types of its constants."""
    architecture = policy.architecture
    assert isinstance(architecture, DenseArchitecture)
    dtype = constants["row_mean" if policy.observations.rows else "mean"].dtype
    observation = raw.numbers[:, observed_columns(policy)].astype(dtype)
    masks = observation[:, constants["mask_at"]] == 1 if "mask_at" in constants else raw.masks
    inputs = _encode(constants, observation)
    if isinstance(architecture, EntityArchitecture):
        assert policy.observations.rows
        present = policy.observations.rows.present(raw.numbers)
        values = raw.numbers[:, policy.observations.rows.values].reshape(present.size, -1)
        rows = _encode(constants, values.astype(dtype), "row_").reshape(*present.shape, -1)
        outputs, next_state = _set_actor(architecture, constants, rows, present, inputs), state
    else:
        outputs, next_state = _actor(architecture, constants, inputs, state)
    for_all_rows = (name for name in constants if name == "std" or name.startswith("action_"))
    constants = constants | {
        name: np.tile(constants[name], architecture.action_rows) for name in for_all_rows
    }

    noise = np.zeros_like(outputs)
    if not policy.deterministic:
        noise[:] = np.random.default_rng(0).normal(size=noise.shape)
    sample = _mode(policy, outputs + constants.get("std", np.float32(1)) * noise, masks)
    mapped = constants["action_offset"] + constants["action_scale"] * sample
    held = mapped.clip(constants["action_low"], constants["action_high"])
    action = np.where(constants["action_is_whole"], np.rint(held), held)
    if architecture.has_absent_means:
        action = np.where(outputs == ABSENT, constants["action_neutral"], action)
    return Answers(outputs, noise, action, next_state)


def _encode(constants: Constants, observation: Array, prefix: str = "") -> Array:
    if not observation.shape[1]:
        return observation.astype(np.float32)
    shifted = (observation - constants[f"{prefix}mean"]) - constants[f"{prefix}mean_rest"]
    scaled = shifted * constants[f"{prefix}inverse_std"]
    held = scaled.clip(constants[f"{prefix}input_low"], constants[f"{prefix}input_high"])
    held[~np.isfinite(observation)] = np.nan
    inputs = [
        shifted[:, [j]] == np.arange(choices) if choices else held[:, [j]]
        for j, choices in enumerate(constants[f"{prefix}choices"])
    ]
    return np.hstack(inputs).astype(np.float32)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.where(x < 0, 0, x),
    "leaky_relu": lambda x: np.where(x < 0, 0.01 * x, x),
    "elu": lambda x: np.where(x < 0, np.expm1(x), x),
}


def _actor(
    architecture: DenseArchitecture, constants: Constants, x: Array, state: Array
) -> tuple[Array, Array]:
    """The means and logits, and any cell's next state."""

    def linear(layer: Dense, inputs: Array) -> Any:
        return inputs @ constants[f"{c_name(layer)}_weight"] + constants[f"{c_name(layer)}_bias"]

    step = _gru_step if architecture.network.cell == "gru" else lstm_step
    actor = architecture.dense[ACTOR]
    for layer in actor.layers:
        if layer in actor.cell[1:]:  # from h to the gates; `x` is what the input adds to them
            state = step(x, linear(layer, state[:, : layer.inputs]), state)
            x = state[:, : layer.inputs]
        else:
            x = linear(layer, x)
        if layer.hidden:
            x = ACTIVATIONS[architecture.network.activation](x)
    return x, state


def _set_actor(
    model: EntityArchitecture, constants: Constants, rows: Array, present: Array, context: Array
) -> Array:
    """The means and logits, from `rows` (N, count, features) and their flags (N, count)."""

    def run(layers: list[Dense], x: Array) -> Array:
        for layer in layers:
            x = x @ constants[f"{c_name(layer)}_weight"] + constants[f"{c_name(layer)}_bias"]
            x = ACTIVATIONS[model.network.activation](x) if layer.hidden else x
        return x

    (encoder, pool, each, _), present = model.chains[ACTOR], present[..., None]
    encoded = run(encoder, np.dstack([rows, context[:, None].repeat(rows.shape[1], axis=1)]))
    n = present.sum(axis=1, dtype=np.float32)
    mean = encoded.sum(axis=1, where=present) / n.clip(1)
    maximum = np.where(n > 0, encoded.max(axis=1, where=present, initial=-np.inf), 0)
    outputs = run(pool, np.hstack([mean, maximum, np.log1p(n), context]))
    if (actions := model.row_actions) is None:
        return outputs
    shift, further = np.hsplit(outputs, [each[0].inputs])
    absent = np.array([actions.first_if_absent] + [ABSENT] * (actions.size - 1), np.float32)
    own = np.where(present, run(each, encoded + shift[:, None]), absent)
    return np.hstack([own.reshape(len(own), -1), further])


def _sigmoid(x: Array) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _gru_step(a: Array, b: Array, h: Array) -> Any:
    r, z, _ = np.hsplit(_sigmoid(a + b), 3)
    n = np.tanh(np.hsplit(a, 3)[2] + r * np.hsplit(b, 3)[2])
    return n + z * (h - n)


def lstm_step(a: Array, b: Array, state: Array) -> Any:
    """The next h and c, from what the input adds to the gates (`a`) and what h adds (`b`)."""
    i, f, g, o = np.hsplit(a + b, 4)
    c = _sigmoid(f) * np.hsplit(state, 2)[1] + _sigmoid(i) * np.tanh(g)
    return np.hstack([_sigmoid(o) * np.tanh(c), c])


def _mode(policy: PolicyState, outputs: Array, masks: Array) -> Array:
    """Each head's likeliest allowed sample."""
    if not policy.actions.masked:
        masks = np.ones((len(outputs), policy.actions.mask_size), bool)
    samples = []
    for span in spans(policy.actions.heads):
        own, flags = outputs[:, span.outputs], masks[:, span.mask]
        if span.kind == HeadKind.CATEGORICAL:
            own = np.where(flags, own, -np.inf).argmax(axis=1, keepdims=True)
        elif span.kind == HeadKind.BERNOULLI:
            own = flags[:, 1::2] & (~flags[:, 0::2] | (own > 0))
        samples.append(own)
    return np.hstack(samples).astype(np.float32)
