"""The model of `Entities`: dense layers on each row of a set, and on a pool of all its rows.

For each network, with the context c and the n rows x_i that are present (Zaheer et al. 2017,
arXiv 1703.06114):

    e_i = rows(x_i, c)
    y = pool(mean e_i, max e_i, log(1 + n), c)

With no rows, the mean and the maximum are 0. The outputs are y, unless the actor acts on rows. Then
y is a shift u followed by the logits of any further choices, and row i's outputs are each(e_i + u).
A critic of actions reads the action after c. If it has a part for each row, only that row does.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from surefoot.core.arrays import Array
from surefoot.engines.architecture import (
    ACTOR,
    Dense,
    DenseArchitecture,
    DenseNetwork,
    NetworkSpec,
    chain,
    with_action,
)
from surefoot.engines.networks import Entities
from surefoot.maths.distributions import HeadKind
from surefoot.spaces.entities import EntityInputs, RowActions
from surefoot.spaces.observations import Observations


class EntityNetwork(NamedTuple):
    """The three chains of layers of one network."""

    rows: list[Dense]
    pool: list[Dense]
    each: list[Dense]  # none, unless it is an actor that acts on rows
    context: int  # how many numbers of it the network reads


@dataclass(frozen=True, kw_only=True)
class EntityArchitecture(DenseArchitecture):
    """It is for one number of rows, on which the shapes of its parameters do not depend."""

    network: Entities
    rows: EntityInputs
    row_actions: RowActions | None

    @cached_property
    def chains(self) -> dict[str, EntityNetwork]:
        """Each network's layers, by what they run on."""
        return {name: self._chains_of(name, spec) for name, spec in self.networks.items()}

    def _chains_of(self, name: str, spec: NetworkSpec) -> EntityNetwork:
        hidden_from_it = 0 if spec.sees_critic_only else self.critic_only_inputs
        context, widths = (
            self.inputs - self.rows.context_at - hidden_from_it,
            self.network.row_layers,
        )
        width, outputs, each = widths[-1], spec.outputs, []
        if name == ACTOR and self.row_actions:
            outputs = width + self.row_actions.further
            each = chain(f"{name}.each", [width, width, self.row_actions.size])
        rows = chain(f"{name}.rows", [self.rows.features + context, *widths], ends_linear=False)
        pool = chain(f"{name}.pool", [2 * width + 1 + context, *spec.layers, outputs])
        if spec.actions:
            rows = with_action(rows, spec.actions // self.action_rows)
            pool = with_action(pool, 0 if self.row_actions else spec.actions)
        return EntityNetwork(rows, pool, each, context)

    def _layers_of(self, name: str, spec: NetworkSpec) -> DenseNetwork:
        rows, pool, each, _ = self.chains[name]
        return DenseNetwork([], [], rows + pool + each)

    @property
    def log_std_size(self) -> int:
        """Rows share theirs."""
        return super().log_std_size // (self.rows.count if self.row_actions else 1)

    @property
    def picks_a_row(self) -> bool:
        return self.row_actions is not None and self.row_actions.picks

    @property
    def has_row_parts(self) -> bool:
        return self.row_actions is not None and not self.row_actions.picks

    @property
    def has_absent_means(self) -> bool:
        is_box = self.row_actions is not None and self.row_actions.kind == HeadKind.GAUSSIAN
        return is_box and self.rows.has_flags

    @property
    def action_rows(self) -> int:
        return self.rows.count if self.has_row_parts else 1

    @cached_property
    def work(self) -> int:
        by_row = (layer for own in self.chains.values() for layer in own.rows + own.each)
        return self.size + (self.rows.count - 1) * sum(one.inputs * one.outputs for one in by_row)

    def allowed_actions(self, observations: Observations) -> Array:
        if self.row_actions is None:
            return observations.masks
        return self.row_actions.allowed(self.rows.present(observations.numbers), observations.masks)

    def scale_logits(self, parameters: Array, factor: float) -> None:
        if self.row_actions is None:
            super().scale_logits(parameters, factor)
        elif self.row_actions.kind != HeadKind.GAUSSIAN:
            named, actor = self.split(parameters), self.chains[ACTOR]
            for part in ("weight", "bias"):
                named[f"{actor.each[-1].name}.{part}"] *= factor
                named[f"{actor.pool[-1].name}.{part}"][actor.each[0].inputs :] *= factor
