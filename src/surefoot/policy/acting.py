"""The compiled step from a raw observation to the action that the environment takes."""

import math

from numpy import float64

from surefoot.core.arrays import MAX_MAGNITUDE, Array
from surefoot.core.jit import as_int, clamp, inlined, inner, kernel
from surefoot.engines.compiled.forward import load_state, step_forward, store_state
from surefoot.engines.compiled.heads import apply_mask, sample
from surefoot.engines.compiled.intrinsics import Pointer, at
from surefoot.engines.compiled.matrix import fill_zeros
from surefoot.engines.compiled.sets import run_sets
from surefoot.maths.distributions import ABSENT

# The rows of an affine map with limits, as used for both observations and actions. An observed
# number that has CHOICES is one-hot instead, and INPUT_AT says where it goes. One in a row of a set
# has the column of that row's flag in FLAG_AT, where others have -1.
OFFSET, SCALE, LOW, HIGH, CHOICES, INPUT_AT, FLAG_AT = range(7)

ALL_VALID = -1

# The heads, the actions' map, and a row for each step of: masks, noise, samples, mapped actions.
Choosing = tuple[Array, Array, Array, Array, Array, Array]


@inner
def encode_one(raw: Array, row: int, table: Array, features: Pointer) -> bool:
    """Normalise each number in float64 and then cast, or set its one flag. False if invalid."""
    for j in range(raw.shape[1]):
        k = as_int(table[INPUT_AT, j])
        choices, shifted = as_int(table[CHOICES, j]), raw[row, j] - table[OFFSET, j]
        if choices:
            if not (0 <= shifted < choices and shifted == as_int(shifted)):
                return False
            fill_zeros(at(features, k), choices)
            features[k + as_int(shifted)] = 1
        elif abs(raw[row, j]) <= MAX_MAGNITUDE:
            features[k] = clamp(shifted * table[SCALE, j], table[LOW, j], table[HIGH, j])
        elif table[FLAG_AT, j] >= 0 and raw[row, as_int(table[FLAG_AT, j])] == 0:
            features[k] = 0  # An absent row may hold anything.
        else:
            return False
    return True


@kernel
def encode(raw: Array, table: Array, features: Array) -> int:
    """Fill each row of `features`. Returns the first invalid row, or `ALL_VALID`."""
    for row in range(len(raw)):
        if not encode_one(raw, row, table, at(features, row * features.shape[1])):
            return row
    return ALL_VALID


@inlined
def choose_one(outputs: Pointer, log_std: Pointer, choosing: Choosing, row: int) -> bool:
    """Mask the actor's outputs, sample, and map to the action space. False if all is masked.

    Also if an output is not finite, as after an observation that is too large for float32.
    """
    heads, table, masks, noise, samples, env_actions = choosing
    for j in range(noise.shape[1]):
        if not math.isfinite(outputs[j]):
            return False
    if masks.shape[1] and not apply_mask(heads, outputs, masks, row):
        return False
    draw = at(noise, row * noise.shape[1])
    sample(heads, outputs, log_std, draw, at(samples, row * samples.shape[1]))
    for j in range(samples.shape[1]):
        action = table[OFFSET, j] + table[SCALE, j] * float64(samples[row, j])
        if samples[row, j] == ABSENT:
            samples[row, j] = action = 0.0
        env_actions[row, j] = clamp(action, table[LOW, j], table[HIGH, j])
    return True


@kernel
def act(
    actor_layers: Array,
    parameters: Array,
    log_std_at: int,
    activations: Array,
    states: Array,
    observation_table: Array,
    raw: Array,
    heads: Array,
    table: Array,
    masks: Array,
    noise: Array,
    samples: Array,
    env_actions: Array,
    first: int,
    last: int,
) -> int:
    """Normalise, run the actor, sample and map to the action space, for the rows [first, last).

    A recurrent actor reads and replaces row `row % len(states)` of `states`. Returns the first
    invalid row, or `ALL_VALID`. The arguments are not grouped, because Numba takes plain arrays
    fastest and this is called at every step.
    """
    block, log_std = at(activations, 0), at(parameters, log_std_at)
    outputs = at(block, actor_layers[len(actor_layers) - 1].output_at)
    choosing = heads, table, masks, noise, samples, env_actions
    for row in range(first, last):
        if not encode_one(raw, row, observation_table, block):
            return row
        state = at(states, row % len(states) * states.shape[1])
        load_state(actor_layers, block, as_int(0), state)
        step_forward(actor_layers, parameters, block, as_int(1))
        store_state(actor_layers, block, as_int(0), state)
        if not choose_one(outputs, log_std, choosing, row):
            return row
    return ALL_VALID


@kernel
def act_on_set(
    actor_layers: Array,
    parameters: Array,
    log_std_at: int,
    activations: Array,
    plans: Array,
    observation_table: Array,
    raw: Array,
    heads: Array,
    table: Array,
    masks: Array,
    noise: Array,
    samples: Array,
    env_actions: Array,
    first: int,
    last: int,
) -> int:
    """`act` for `Entities`, with a layout's `sets` in place of the states."""
    block, log_std, plan = at(activations, 0), at(parameters, log_std_at), plans[0]
    outputs = at(block, plan.output_at)
    choosing = heads, table, masks, noise, samples, env_actions
    for row in range(first, last):
        if not encode_one(raw, row, observation_table, block):
            return row
        run_sets(actor_layers, plan, parameters, block, block, as_int(1), outputs)
        if not choose_one(outputs, log_std, choosing, row):
            return row
    return ALL_VALID


@kernel
def choose(first: int, outputs: Array, log_std: Array, choosing: Choosing) -> int:
    """The end of `act`, for `outputs` that another engine found for the rows from `first` on."""
    for i in range(len(outputs)):
        if not choose_one(at(outputs, i * outputs.shape[1]), at(log_std, 0), choosing, first + i):
            return first + i
    return ALL_VALID
