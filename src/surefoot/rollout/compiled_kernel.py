"""The kernels of a compiled rollout: drawing the noise, and the step loop that threads share."""

import math
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inlined, kernel
from surefoot.engines.compiled.forward import load_state, step_forward, store_state
from surefoot.engines.compiled.heads import BERNOULLI, GAUSSIAN
from surefoot.engines.compiled.intrinsics import Pointer, at, raise_to, read
from surefoot.engines.compiled.matrix import fill_zeros
from surefoot.engines.compiled.sets import run_sets
from surefoot.envs.compiled.intrinsics import MASK, RESET, STEP, call_entry, generator_at
from surefoot.policy.acting import Choosing, choose_one, encode_one
from surefoot.rollout.buffer import TERMINATED, TRUNCATED, UNSTABLE, SegmentEnd

ROLLOUT_ENDED = int(SegmentEnd.ROLLOUT_ENDED)
NO_END = -1

# Where each environment is in a rollout. The gap keeps threads out of each other's cache lines.
_COUNTERS = ("first_row", "row", "end_row", "episodes_left", "in_episode", "doing")
CURSOR = np.dtype([*((name, np.intp) for name in _COUNTERS), ("gap", np.intp, 10)], align=True)
NOTHING, RUNNING_ITS_CODE, CHECKING_ITS_DATA = range(3)  # A failure leaves `doing` as it was.

# A thread steps a block this often, and then takes whichever free block is furthest behind.
STEPS_PER_TURN = 32
_FINISHED = 2**62


class RolloutWork(NamedTuple):
    """All that the threads of one rollout share. The defaults stand for no environments."""

    layers: Array
    parameters: Array
    log_std_at: int
    observation_table: Array
    choosing: Choosing
    observations: Array  # These four have a row for each step.
    rewards: Array
    causes: Array  # a `SegmentEnd`, or `NO_END`
    final_observations: Array  # written only where a segment ends
    stop: Array  # one flag
    entry: int = 0  # the address of the environments' code
    records: Array = np.zeros((0, 0))  # (environments, words)
    record_bytes: Array = np.zeros((0, 0), np.uint8)  # the same as uint8
    observed_words: Array = np.zeros(0, np.intp)  # where in a record each observed number is
    mask_columns: Array = np.zeros(0, np.intp)  # of the observation, if that holds the mask
    cursors: Array = np.zeros(0, CURSOR)
    block_size: int = 1  # environments
    turns: Array = np.zeros(0, np.int64)  # of each block: twice its turns, + 1 while one is taken
    states: Array = np.zeros((0, 0), np.float32)  # a recurrent actor's, for each environment
    info_bytes: Array = np.zeros((0, 0), np.uint8)  # the fields that stand for each step's info
    info_offsets: Array = np.zeros(0, np.intp)  # where in a record each of those bytes is
    resets_after_last_episode: bool = True  # that a cursor has left


@inlined
def row_address(array: Array, row: int) -> int:
    """Where a row starts."""
    return as_int(array.ctypes.data) + row * array.strides[0]


@kernel
def draw_noise(generators: Array, cursors: Array, heads: Array, noise: Array) -> None:
    """The same numbers as `Actor` draws for each environment, from that environment's generator."""
    for env in range(len(cursors)):
        rng, cursor = generator_at(row_address(generators, env)), cursors[env]
        for h in range(len(heads)):
            head = heads[h]
            for row in range(cursor.first_row, cursor.end_row):
                for j in range(head.first, head.last):
                    noise[row, j] = draw_for(head.kind, rng)


@inlined
def draw_for(kind: int, rng: Any) -> Any:
    """One number of noise for a head of this kind."""
    if kind == GAUSSIAN:
        return rng.standard_normal()
    return rng.logistic() if kind == BERNOULLI else _gumbel(rng)


@inlined
def _gumbel(rng: Any) -> float:
    while True:
        uniform = 1.0 - rng.random()
        if uniform < 1.0:
            return -math.log(-math.log(uniform))


@kernel
def repeat_steps(entry: int, record: int, actions: Array, mask: Array) -> None:
    """Make one environment's calls of a rollout again. `mask` has room for its flags, if any."""
    for row in range(len(actions)):
        if len(mask):
            call_entry(entry, MASK, record, row_address(mask, 0))
        _, terminated, truncated, _ = call_entry(entry, STEP, record, row_address(actions, row))
        if terminated or truncated:
            call_entry(entry, RESET, record, 0)


@concurrent_kernel
def run_rollout(work: RolloutWork, activations: Array, sets: Array | None) -> None:
    """Step blocks of environments until none is free. `activations` is this thread's own.

    `sets` is the actor's. If it is None, Numba compiles nothing for sets.
    """
    while not read(work.stop, 0):
        block, turn = as_int(-1), _FINISHED
        for other in range(len(work.turns)):
            seen = read(work.turns, other)
            if seen % 2 == 0 and seen < turn:
                block, turn = other, seen
        if block < 0:
            return
        if raise_to(work.turns, block, turn + 1):
            first = block * work.block_size
            last = min(first + work.block_size, len(work.cursors))
            finished = _take_turn(work, first, last, at(activations, 0), sets)
            raise_to(work.turns, block, _FINISHED if finished else turn + 2)


@inlined
def _take_turn(
    work: RolloutWork, first: int, last: int, block: Pointer, sets: Array | None
) -> bool:
    """Step the environments [first, last) together. True if they have no steps left."""
    layers, log_std = work.layers, at(work.parameters, work.log_std_at)
    width, output = layers[0].source_pitch, layers[len(layers) - 1]
    outputs, pitch = at(block, output.output_at), output.pitch
    if sets is not None:
        width, outputs, pitch = sets[0].inputs, at(block, sets[0].output_at), sets[0].pitch
    for _ in range(STEPS_PER_TURN):
        rows = as_int(0)
        for env in range(first, last):
            if work.cursors[env].row < work.cursors[env].end_row:
                if not _observe(work, env, at(block, rows * width)):
                    raise_to(work.stop, 0, 1)
                load_state(layers, block, rows, _state_of(work, env))
                rows += 1
        if rows == 0 or read(work.stop, 0):
            return True
        if sets is None:
            step_forward(layers, work.parameters, block, rows)
        else:
            run_sets(layers, sets[0], work.parameters, block, block, rows, outputs)
        row = as_int(0)
        for env in range(first, last):
            if work.cursors[env].row < work.cursors[env].end_row:
                store_state(layers, block, row, _state_of(work, env))
                if not _act(work, env, at(outputs, row * pitch), log_std):
                    raise_to(work.stop, 0, 1)
                    return True
                row += 1
    return False


@inlined
def _observe(work: RolloutWork, env: int, features: Pointer) -> bool:
    """Record the observation and the mask, and make the network's inputs. False if invalid."""
    cursor, record, masks = work.cursors[env], row_address(work.records, env), work.choosing[2]
    cursor.doing = RUNNING_ITS_CODE
    if not cursor.in_episode:
        call_entry(work.entry, RESET, record, 0)
        cursor.in_episode = 1
    if masks.shape[1] and not len(work.mask_columns):
        call_entry(work.entry, MASK, record, row_address(masks, cursor.row))
    _copy_observation(work, env, work.observations, cursor.row)
    valid = encode_one(work.observations, cursor.row, work.observation_table, features)
    for j in range(len(work.mask_columns)):
        flag = work.observations[cursor.row, work.mask_columns[j]]
        masks[cursor.row, j] = flag == 1
        valid &= flag == 0 or flag == 1
    cursor.doing = NOTHING if valid else CHECKING_ITS_DATA
    return valid


@inlined
def _act(work: RolloutWork, env: int, outputs: Pointer, log_std: Pointer) -> bool:
    """Sample an action, step, record, and reset if the episode ended. False if it cannot act."""
    cursor, record = work.cursors[env], row_address(work.records, env)
    row, env_actions = cursor.row, work.choosing[5]
    if not choose_one(outputs, log_std, work.choosing, row):
        cursor.doing = CHECKING_ITS_DATA
        return False
    cursor.row, cursor.doing = row + 1, RUNNING_ITS_CODE
    action = row_address(env_actions, row)
    work.rewards[row], terminated, truncated, unstable = call_entry(
        work.entry, STEP, record, action
    )
    for j in range(len(work.info_offsets)):
        work.info_bytes[row, j] = work.record_bytes[env, work.info_offsets[j]]
    if terminated or truncated:
        work.causes[row] = UNSTABLE if unstable else TERMINATED if terminated else TRUNCATED
        _copy_observation(work, env, work.final_observations, row)
        cursor.episodes_left -= 1
        if cursor.episodes_left != 0 or work.resets_after_last_episode:
            call_entry(work.entry, RESET, record, 0)
        fill_zeros(_state_of(work, env), work.states.shape[1])
        if cursor.episodes_left == 0:
            cursor.end_row = cursor.row
    elif cursor.row == cursor.end_row:
        work.causes[row] = ROLLOUT_ENDED
        _copy_observation(work, env, work.final_observations, row)
    cursor.doing = NOTHING
    return True


@inlined
def _state_of(work: RolloutWork, env: int) -> Pointer:
    return at(work.states, env * work.states.shape[1])


@inlined
def _copy_observation(work: RolloutWork, env: int, target: Array, row: int) -> None:
    for j in range(target.shape[1]):
        target[row, j] = work.records[env, work.observed_words[j]]
