"""The kernels of a compiled rollout with several agents. They act as a `TeamActor` does."""

from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.jit import as_int, concurrent_kernel, inlined, inner, kernel
from surefoot.engines.compiled.forward import load_state, step_forward, store_state
from surefoot.engines.compiled.intrinsics import at, raise_to, read
from surefoot.envs.compiled.intrinsics import MASK, OBSERVE, RESET, STEP, call_entry, generator_at
from surefoot.policy.acting import choose_one, encode_one
from surefoot.policy.team_actor import IS_ANONYMOUS, IS_DRAWN, PLAYERS_AT
from surefoot.rollout.buffer import TERMINATED, TRUNCATED, UNSTABLE
from surefoot.rollout.compiled_kernel import (
    CHECKING_ITS_DATA,
    NOTHING,
    ROLLOUT_ENDED,
    RUNNING_ITS_CODE,
    draw_for,
    row_address,
)

ABSENT = -1  # in place of a column or a word
GOES_ON = 0  # in place of `TERMINATED` or `TRUNCATED`

_SIZES = ("layers", "log_std_at", "observed", "heads", "flags", "outputs", "actions")
NETWORK = np.dtype([(name, np.intp) for name in _SIZES], align=True)
_PLACES = ("network", "index_column", "index", "samples")
MOVER = np.dtype([(name, np.intp) for name in _PLACES], align=True)


class Players(NamedTuple):
    """All that may act. The arrays are padded, and `networks` has the sizes of each."""

    networks: Array  # a `NETWORK` for each group of each player, like the next six
    layers: Array
    parameters: Array
    observation_tables: Array
    unobserved: Array  # a raw observation, for the numbers that a joint row lacks
    heads: Array
    action_tables: Array
    movers: Array  # a `MOVER` for each player and agent, like the next two
    observed_columns: Array  # where in a joint row each number of its raw observation is
    mask_columns: Array
    lineups: Array  # (lineups, agents): the players
    thresholds: Array  # the running sums of their chances, without the last
    anonymous: float


class Noise(NamedTuple):
    """The random numbers of a rollout."""

    generators: Array  # of each environment
    chances: Array  # (steps, 2), for a lineup
    by_agent: Array  # (agents, steps, outputs)
    groups: Array  # each agent's, which is also its network in the policy
    group_count: int
    by_step: bool  # whether they are still to be drawn, before each step


class Game(NamedTuple):
    """Where the agents' numbers are in a record, in a joint row and in the environment's action."""

    turn_word: int
    rewards_word: int
    view_words: Array  # (agents, numbers), like the next
    view_columns: Array
    mask_size: int  # of the environment's masks, if it gives any
    mask_places: Array  # (agents, flags), like the next
    mask_columns: Array
    action_places: Array  # (agents, numbers), like the next
    action_columns: Array
    moves_at: int
    blank_rows: Array  # a joint row without views, masks or moves, for each way that a step ends


class TeamWork(NamedTuple):
    """All that the threads of one rollout share. Most are as in a `RolloutWork`."""

    players: Players
    noise: Noise
    game: Game
    entry: int
    records: Array
    record_ints: Array
    record_bytes: Array
    cursors: Array
    claims: Array  # for each environment, whether a thread has taken it
    stop: Array
    states: Array  # the `TeamActor`'s
    observations: Array
    actions: Array
    env_actions: Array
    rewards: Array
    agent_rewards: Array  # (agents, steps)
    causes: Array
    final_observations: Array
    info_bytes: Array
    info_offsets: Array
    resets_after_last_episode: bool


class TeamScratch(NamedTuple):
    """One thread's working memory. All but the first two have one row, for the agent that acts."""

    blocks: Array  # of activations, for each network
    env_mask: Array
    raw: Array
    mask: Array
    noise: Array
    sample: Array
    env_action: Array


@kernel
def draw_noise(noise: Noise, players: Players, cursors: Array) -> None:
    """For all steps of each environment."""
    for env in range(len(cursors)):
        _draw(noise, players, env, cursors[env].first_row, cursors[env].end_row)


@inner
def _draw(noise: Noise, players: Players, env: int, first: int, last: int) -> None:
    """The same numbers as `TeamActor.draw`, for the rows [first, last)."""
    rng = generator_at(row_address(noise.generators, env))
    for row in range(first, last):
        noise.chances[row, 0] = rng.random()
        noise.chances[row, 1] = rng.random()
    for group in range(noise.group_count):
        for h in range(players.networks[group].heads):
            head = players.heads[group, h]
            for row in range(first, last):
                for agent in range(len(noise.groups)):
                    if noise.groups[agent] == group:
                        for j in range(head.first, head.last):
                            noise.by_agent[agent, row, j] = draw_for(head.kind, rng)


@concurrent_kernel
def run_rollout(work: TeamWork, scratch: TeamScratch) -> None:
    """Take all the steps of each environment that no other thread has claimed."""
    for env in range(len(work.cursors)):
        cursor = work.cursors[env]
        if raise_to(work.claims, env, 1):
            while cursor.row < cursor.end_row and not read(work.stop, 0):
                if not _take_step(work, scratch, env):
                    raise_to(work.stop, 0, 1)


@inlined
def _take_step(work: TeamWork, scratch: TeamScratch, env: int) -> bool:
    """Observe, act, step, and reset if the episode ended. False if an agent cannot act."""
    cursor, record, game = work.cursors[env], row_address(work.records, env), work.game
    row, state = cursor.row, work.states[env]
    cursor.doing = RUNNING_ITS_CODE
    if not cursor.in_episode:
        call_entry(work.entry, RESET, record, 0)
        cursor.in_episode = 1
    _observe(work, scratch, env, work.observations[row], as_int(GOES_ON))

    cursor.doing = CHECKING_ITS_DATA
    if work.noise.by_step:
        _draw(work.noise, work.players, env, row, row + 1)
    if not state[IS_DRAWN]:
        _choose_lineup(work.players, work.noise.chances[row], state)
    for agent in range(len(game.view_words)):
        moves = work.observations[row, game.moves_at + agent]
        if moves and not _act(work, scratch, agent, row, state):
            return False
    state_at = work.actions.shape[1] - len(state)
    for j in range(len(state)):
        work.actions[row, state_at + j] = state[j]

    cursor.row, cursor.doing = row + 1, RUNNING_ITS_CODE
    action = row_address(work.env_actions, row)
    reward, terminated, truncated, unstable = call_entry(work.entry, STEP, record, action)
    _record_rewards_and_info(work, env, row, reward)
    end = TERMINATED if terminated else TRUNCATED if truncated else GOES_ON
    if end != GOES_ON or cursor.row == cursor.end_row:
        work.causes[row] = UNSTABLE if unstable else ROLLOUT_ENDED if end == GOES_ON else end
        _observe(work, scratch, env, work.final_observations[row], as_int(end))
    if end != GOES_ON:
        cursor.episodes_left -= 1
        if cursor.episodes_left != 0 or work.resets_after_last_episode:
            call_entry(work.entry, RESET, record, 0)
        for j in range(len(state)):
            state[j] = 0
        if cursor.episodes_left == 0:
            cursor.end_row = cursor.row
    cursor.doing = NOTHING
    return True


@inner
def _observe(work: TeamWork, scratch: TeamScratch, env: int, joint: Array, end: int) -> None:
    """Fill a joint row, as `CompiledGame` does."""
    game, record = work.game, row_address(work.records, env)
    for j in range(len(joint)):
        joint[j] = game.blank_rows[end, j]
    if end == TERMINATED:
        return
    if game.mask_size and end == GOES_ON:
        call_entry(work.entry, MASK, record, row_address(scratch.env_mask, 0))
    count, in_turns = len(game.view_words), game.turn_word != ABSENT
    turn = work.record_ints[env, game.turn_word] if in_turns else 0
    for later in range(1, count + 1):  # The mover is last, which leaves the record as it was.
        agent = (turn + later) % count
        if in_turns:
            work.record_ints[env, game.turn_word] = agent
            call_entry(work.entry, OBSERVE, record, 0)
        for j in range(game.view_words.shape[1]):
            joint[game.view_columns[agent, j]] = work.records[env, game.view_words[agent, j]]
        if end == GOES_ON and (later == count or not in_turns):
            joint[game.moves_at + agent] = 1
            for j in range(game.mask_columns.shape[1] if game.mask_size else 0):
                column = game.mask_columns[agent, j]
                if column != ABSENT:
                    joint[column] = scratch.env_mask[game.mask_places[agent, j]]


@inlined
def _choose_lineup(players: Players, chances: Array, state: Array) -> None:
    chosen = 0
    while chosen < len(players.thresholds) and players.thresholds[chosen] <= chances[0]:
        chosen += 1
    state[IS_DRAWN], state[IS_ANONYMOUS] = 1, chances[1] < players.anonymous
    for agent in range(players.lineups.shape[1]):
        state[PLAYERS_AT + agent] = players.lineups[chosen, agent]


@inlined
def _act(work: TeamWork, scratch: TeamScratch, agent: int, row: int, state: Array) -> bool:
    """Have an agent's player sample its action. False if its observation or mask is invalid."""
    players, game, joint = work.players, work.game, work.observations[row]
    player, count = as_int(state[PLAYERS_AT + agent]), len(game.view_words)
    mover = players.movers[player, agent]
    own, sizes = mover.network, players.networks[mover.network]
    raw, mask = scratch.raw[:, : sizes.observed], scratch.mask[:, : sizes.flags]
    for j in range(sizes.observed):
        column = players.observed_columns[player, agent, j]
        raw[0, j] = players.unobserved[own, j] if column == ABSENT else joint[column]
    if mover.index_column != ABSENT:
        raw[0, mover.index_column] = 0 if state[IS_ANONYMOUS] else mover.index
    for j in range(sizes.flags):
        column = players.mask_columns[player, agent, j]
        mask[0, j] = column == ABSENT or joint[column] != 0
    noise, sample = scratch.noise[:, : sizes.outputs], scratch.sample[:, : sizes.actions]
    for j in range(sizes.outputs):
        noise[0, j] = work.noise.by_agent[agent, row, j] if mover.samples else 0

    layers, parameters = players.layers[own][: sizes.layers], players.parameters[own]
    block, cells_at = at(scratch.blocks[own], 0), PLAYERS_AT + count
    cell = at(state, cells_at + agent * ((len(state) - cells_at) // count))
    if not encode_one(raw, as_int(0), players.observation_tables[own], block):
        return False
    load_state(layers, block, as_int(0), cell)
    step_forward(layers, parameters, block, as_int(1))
    store_state(layers, block, as_int(0), cell)
    outputs, log_std = (
        at(block, layers[len(layers) - 1].output_at),
        at(parameters, sizes.log_std_at),
    )
    heads, table = players.heads[own][: sizes.heads], players.action_tables[own]
    choosing = heads, table, mask, noise, sample, scratch.env_action
    if not choose_one(outputs, log_std, choosing, as_int(0)):
        return False
    for j in range(sizes.actions):
        work.actions[row, game.action_columns[agent, j]] = sample[0, j]
        work.env_actions[row, game.action_places[agent, j]] = scratch.env_action[0, j]
    return True


@inlined
def _record_rewards_and_info(work: TeamWork, env: int, row: int, reward: float) -> None:
    count, word, total = len(work.agent_rewards), work.game.rewards_word, 0.0
    for agent in range(count):
        own = reward if word == ABSENT else work.records[env, word + agent]
        work.agent_rewards[agent, row] = own
        total += own
    work.rewards[row] = total / count
    for j in range(len(work.info_offsets)):
        work.info_bytes[row, j] = work.record_bytes[env, work.info_offsets[j]]
