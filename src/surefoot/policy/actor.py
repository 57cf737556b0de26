"""Running a policy's actor: buffers around the compiled step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.core.network import HeadKind
from surefoot.engines.compiled.layout import aligned_zeros, layout_of, padded
from surefoot.policy import acting
from surefoot.policy.contents import Contents
from surefoot.policy.normaliser import observation_table


class Tape(NamedTuple):
    """Rows of observations to fill in, and the actions that `act(first, last)` finds for them."""

    observations: Array  # (rows, *shape) float64
    samples: Array  # (rows, size) float32
    mapped: Array  # (rows, size) float64, inside the action space
    act: Callable[[int, int], int]  # returns the first invalid row, or `acting.ALL_VALID`


class Actor:
    """The part of a policy that acts."""

    def __init__(self, contents: Contents) -> None:
        self.observations, self.actions = contents.observations, contents.actions
        self._architecture = architecture = contents.architecture
        self._table = observation_table(self.observations, contents.normaliser)
        layout, actions = layout_of(architecture), self.actions
        self._constants = (
            layout.layers[: layout.critic_first],
            layout.heads,
            padded(layout, contents.parameters[: architecture.actor_size]),
            layout.log_std_at,
            aligned_zeros(layout.block_size),
            self._table,
            self.observations.categories,
            np.stack([actions.offset, actions.scale, actions.low, actions.high]),
        )

    def tape(self, rows: int, rng: np.random.Generator | None) -> Tape:
        """Room for `rows` steps, with their noise drawn now. Without `rng`, actions are modes."""
        raw = np.zeros((rows, self.observations.size))
        samples = np.empty((rows, self._architecture.action_size), np.float32)
        mapped = np.empty(samples.shape)
        noise = self._noise(rows, rng)
        act = partial(acting.act, *self._constants, raw, noise, samples, mapped)
        return Tape(raw.reshape(rows, *self.observations.shape), samples, mapped, act)

    def warm_up(self) -> None:
        """Compile the step if need be, so that workers find it in the cache."""
        self.tape(0, None).act(0, 0)

    def features(self, raw: Array) -> Array:
        """What the network reads for each row of `raw`."""
        features = np.empty((len(raw), self.observations.width), np.float32)
        self.check(raw, acting.encode(raw, self._table, self.observations.categories, features))
        return features

    def check(self, raw: Array, row: int) -> None:
        """Raise if a kernel returned an invalid `row` of `raw`."""
        if row != acting.ALL_VALID:
            raise SettingError(f"Observation {row} {self.observations.fault(raw[row])}.")

    def _noise(self, rows: int, rng: np.random.Generator | None) -> Array:
        if rng is None:
            return np.zeros((rows, self._architecture.outputs), np.float32)
        draws = {HeadKind.GAUSSIAN: rng.normal, HeadKind.CATEGORICAL: rng.gumbel}
        parts = [draws[head.kind](size=(rows, head.size)) for head in self._architecture.heads]
        return np.concatenate(parts, axis=1, dtype=np.float32)
