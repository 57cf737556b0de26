"""Connect Four as a compiled game in turns, and two plain opponents to measure a policy by.

surefoot train connect_four.py:ConnectFour --opponents self
surefoot eval RUN --env connect_four.py:ConnectFour --against connect_four.py:search
"""

import random

import numpy as np
from gymnasium.spaces import Box, Discrete

import surefoot as sf

ROWS, COLUMNS = 6, 7
COLOURS = np.array([[245, 245, 245], [215, 50, 45], [245, 200, 40]], np.uint8)  # empty, red, yellow


class ConnectFour(sf.CompiledEnv):
    """A player sees its own discs and then the other's, with the bottom row first."""

    agents = ("red", "yellow")
    observation_space, action_space = Box(0, 1, (2, ROWS, COLUMNS)), Discrete(COLUMNS)

    metadata = {"render_fps": 2}  # noqa: RUF012

    opening_moves = 4  # A game starts with up to so many random moves, of which none ends it.

    turn: int = 0
    rewards: np.ndarray = np.zeros(2)
    discs: np.ndarray = np.zeros((2, ROWS, COLUMNS))  # of each player
    heights: np.ndarray = np.zeros(COLUMNS, np.int64)

    def start(self, rng):
        self.discs[:] = 0
        self.heights[:] = 0
        self.turn = 0
        for _ in range(rng.integers(min(self.opening_moves, ROWS * COLUMNS - 1) + 1)):
            column = rng.integers(COLUMNS)
            if self.heights[column] < ROWS and not self.wins(column):
                self.drop(column)

    def advance(self, action, rng):
        has_won = self.wins(action)
        if has_won:
            self.rewards[self.turn] = 1
            self.rewards[1 - self.turn] = -1
        self.drop(action)
        return 0.0, has_won or self.heights.min() == ROWS

    def observe(self):
        return self.discs[self.turn], self.discs[1 - self.turn]

    def action_masks(self):
        return self.heights < ROWS

    def drop(self, column):
        self.discs[self.turn, self.heights[column], column] = 1
        self.heights[column] += 1
        self.turn = 1 - self.turn

    def wins(self, column):
        """Whether the mover's disc in this column would complete a line."""
        for up, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
            if self.in_line(column, up, right) + self.in_line(column, -up, -right) >= 3:
                return True
        return False

    def in_line(self, column, up, right):
        """How many of the mover's discs follow the column's free cell in one direction."""
        row, column, count = self.heights[column] + up, column + right, 0
        while 0 <= row < ROWS and 0 <= column < COLUMNS and self.discs[self.turn, row, column]:
            row, column, count = row + up, column + right, count + 1
        return count

    def render(self):
        y, x = np.mgrid[-30:30, -30:30] + 0.5
        in_hole = np.tile(np.hypot(x, y) < 25, (ROWS, COLUMNS))
        cells = (self.discs[0] + 2 * self.discs[1]).astype(int)[::-1]
        image = COLOURS[cells.repeat(60, axis=0).repeat(60, axis=1)]
        image[~in_hole] = 30, 80, 170
        return image


# The opponents keep a player's discs as the bits of one integer, with a spare bit on each column.
BITS = 1 << (np.arange(ROWS)[:, None] + (ROWS + 1) * np.arange(COLUMNS))
BOTTOMS, TOPS, WHOLE_COLUMNS = BITS[0].tolist(), BITS[-1].tolist(), BITS.sum(axis=0).tolist()


def lookahead(observation):
    """Win at once if it can, or else block the other's win, or else play at random."""
    own, other = as_bits(observation)
    moves = free_cells(own | other)
    wins = [column for column, cell in moves if has_four(own | cell)]
    blocks = [column for column, cell in moves if has_four(other | cell)]
    return pick(wins or blocks or [column for column, _ in moves], own, other)


def search(observation, plies=4):
    """Alpha-beta search that knows only wins and losses, of which the sooner count for more."""
    own, other = as_bits(observation)
    values = {
        column: value_of(own | cell, other, plies, -plies, plies)
        for column, cell in free_cells(own | other)
    }
    best = max(values.values())
    return pick([column for column in values if values[column] == best], own, other)


def value_of(own, other, plies, low, high):
    """For the player who has just made the first of so many plies. It is exact in (low, high)."""
    if has_four(own):
        return plies
    replies = free_cells(own | other) if plies > 1 else []
    if not replies:
        return 0
    for _, cell in replies:
        high = min(high, -value_of(other | cell, own, plies - 1, -high, -low))
        if high <= low:
            break
    return high


def as_bits(observation):
    return [int(BITS[discs > 0].sum()) for discs in np.asarray(observation)]


def free_cells(taken):
    """Each column that is not full, with the bit of its lowest free cell."""
    return [
        (column, (taken + BOTTOMS[column]) & WHOLE_COLUMNS[column])
        for column in range(COLUMNS)
        if not taken & TOPS[column]
    ]


def has_four(discs):
    for step in (1, ROWS, ROWS + 1, ROWS + 2):
        pairs = discs & (discs >> step)
        if pairs & (pairs >> 2 * step):
            return True
    return False


def pick(columns, own, other):
    """A random one. The position is the seed, so a game can be repeated."""
    return random.Random(own << 64 | other).choice(columns)


if __name__ == "__main__":
    run = sf.train(ConnectFour, opponents=sf.SelfPlay(), steps=1_000_000)
    print(sf.evaluate(run.policy, ConnectFour, against=lookahead))
