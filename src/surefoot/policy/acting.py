"""The compiled step from a raw observation to the action that the environment takes."""

from numpy import float64

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, inner, kernel
from surefoot.core.network import MAX_MAGNITUDE
from surefoot.engines.compiled.activations import clamp
from surefoot.engines.compiled.dense import dense_forward
from surefoot.engines.compiled.heads import sample
from surefoot.engines.compiled.matrix import fill_zeros
from surefoot.engines.compiled.simd import Pointer, at

# The rows of an affine map with limits, as used for both observations and actions.
OFFSET, SCALE, LOW, HIGH = range(4)

ALL_VALID = -1


@inner
def encode_one(raw: Array, row: int, table: Array, categories: int, features: Pointer) -> bool:
    """Normalise in float64 and then cast, or set one of `categories` flags. False if invalid."""
    if categories:
        index = raw[row, 0] - table[OFFSET, 0]
        if not (0 <= index < categories and index == as_int(index)):
            return False
        fill_zeros(features, categories)
        features[as_int(index)] = 1
        return True
    for j in range(raw.shape[1]):
        if not abs(raw[row, j]) <= MAX_MAGNITUDE:
            return False
        scaled = (raw[row, j] - table[OFFSET, j]) * table[SCALE, j]
        features[j] = clamp(scaled, table[LOW, j], table[HIGH, j])
    return True


@kernel
def encode(raw: Array, table: Array, categories: int, features: Array) -> int:
    """Fill each row of `features`. Returns the first invalid row, or `ALL_VALID`."""
    for row in range(len(raw)):
        if not encode_one(raw, row, table, categories, at(features, row * features.shape[1])):
            return row
    return ALL_VALID


@kernel
def act(
    actor_layers: Array,
    heads: Array,
    parameters: Array,
    log_std_at: int,
    activations: Array,
    observation_table: Array,
    categories: int,
    action_table: Array,
    raw: Array,
    noise: Array,
    samples: Array,
    mapped: Array,
    first: int,
    last: int,
) -> int:
    """Normalise, run the actor, sample and map to the action space, for the rows [first, last).

    Returns the first invalid row, or `ALL_VALID`. The arguments are not grouped, because Numba
    takes plain arrays fastest and this is called at every step.
    """
    block, log_std = at(activations, 0), at(parameters, log_std_at)
    outputs = at(block, actor_layers[len(actor_layers) - 1].output_at)
    for row in range(first, last):
        if not encode_one(raw, row, observation_table, categories, block):
            return row
        dense_forward(actor_layers, as_int(0), len(actor_layers), parameters, block, as_int(1))
        draw = at(noise, row * noise.shape[1])
        sample(heads, outputs, log_std, draw, at(samples, row * samples.shape[1]))
        for j in range(samples.shape[1]):
            action = action_table[OFFSET, j] + action_table[SCALE, j] * float64(samples[row, j])
            mapped[row, j] = clamp(action, action_table[LOW, j], action_table[HIGH, j])
    return ALL_VALID
