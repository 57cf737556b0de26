"""A C header's constants, and its arithmetic in NumPy, so that checking it needs no compiler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, Dense, DenseArchitecture
from surefoot.interchange.export_check import Answers, between_floats, noise_scale, observed_columns
from surefoot.maths.distributions import HeadKind, spans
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
    """The normaliser, the number of each choice's values, and where any mask is."""
    columns, dtype = observed_columns(policy), _DTYPES[types.observation]
    table = ObservationEncoder(policy.observations, policy.normaliser).table
    offset, scale, low, high, choices = table[:5, columns]
    mean = _finite(offset, dtype)
    rest = np.where(between_floats(policy)[columns], 0, offset - mean)
    constants = {
        "mean": mean,
        "mean_rest": _finite(rest, dtype),
        "inverse_std": _finite(scale, dtype),
        "input_low": np.maximum(low, -_LARGEST_FLOAT).astype(dtype),
        "input_high": np.minimum(high, _LARGEST_FLOAT).astype(dtype),
        "choices": choices.astype(int),
    }
    if (mask_columns := policy.mask_columns) is not None:
        constants["mask_at"] = np.searchsorted(columns, mask_columns)
    return constants


def actor_constants(architecture: DenseArchitecture, policy: PolicyState) -> Constants:
    """Each layer's weights, with a row for each input, and its biases. To sample, also σ."""
    named, constants = architecture.split(policy.parameters), {}
    for layer in architecture.dense[ACTOR].layers:
        constants[f"{c_name(layer)}_weight"] = named[f"{layer.name}.weight"].T
        constants[f"{c_name(layer)}_bias"] = named[f"{layer.name}.bias"]
    if not policy.deterministic and architecture.gaussian_outputs:
        constants["std"] = noise_scale(policy)
    return constants


def action_constants(policy: PolicyState, types: Types) -> Constants:
    """The map from a sample to the action space."""
    layout, dtype = policy.actions, _DTYPES[types.action]
    whole = [leaf.space.dtype.kind != "f" for leaf in layout.leaves for _ in range(leaf.size)]
    return {
        "action_offset": _finite(layout.offset, dtype),
        "action_scale": _finite(layout.scale, dtype),
        "action_low": _finite(layout.low, dtype),
        "action_high": _finite(layout.high, dtype),
        "action_is_whole": np.array(whole, int),
    }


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
    observation = raw.numbers[:, observed_columns(policy)].astype(constants["mean"].dtype)
    masks = observation[:, constants["mask_at"]] == 1 if "mask_at" in constants else raw.masks
    outputs, next_state = _actor(architecture, constants, _encode(constants, observation), state)

    noise = np.zeros_like(outputs)
    if not policy.deterministic:
        noise[:] = np.random.default_rng(0).normal(size=noise.shape)
    sample = _mode(policy, outputs + constants.get("std", np.float32(1)) * noise, masks)
    mapped = constants["action_offset"] + constants["action_scale"] * sample
    held = mapped.clip(constants["action_low"], constants["action_high"])
    action = np.where(constants["action_is_whole"], np.rint(held), held)
    return Answers(outputs, noise, action, next_state)


def _encode(constants: Constants, observation: Array) -> Array:
    shifted = (observation - constants["mean"]) - constants["mean_rest"]
    scaled = shifted * constants["inverse_std"]
    held = scaled.clip(constants["input_low"], constants["input_high"])
    held[~np.isfinite(observation)] = np.nan
    inputs = [
        shifted[:, [j]] == np.arange(choices) if choices else held[:, [j]]
        for j, choices in enumerate(constants["choices"])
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
