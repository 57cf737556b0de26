"""The compiled engine's optimiser: its memory, its state for a checkpoint, and one step."""

from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.jit import inner
from surefoot.engines.architecture import DenseArchitecture
from surefoot.engines.compiled.adam import AdamMoments, StepSettings, adam_step, bound_log_std
from surefoot.engines.compiled.intrinsics import at
from surefoot.engines.compiled.layout import (
    ACTOR_INDEX,
    NetworkMemory,
    aligned_zeros,
    layout_of,
    row_sizes,
)
from surefoot.engines.compiled.soap import SoapMemory, soap_step
from surefoot.engines.optimizers import OptimizerState, soap_shapes

LEAST_COSTLY_SIDE = 64

SIDE = np.dtype([(name, np.intp) for name in ("size", "columns", "pitch", "at")], align=True)


class OptimizerMemory(NamedTuple):
    """What kernels need to take a step."""

    moments: AdamMoments
    soap: SoapMemory


class CompiledOptimizer:
    """An `Optimizer`, Adam or SOAP by `name`. Kernels step it, through `step_layer`."""

    def __init__(self, architecture: DenseArchitecture, name: str) -> None:
        layout = layout_of(architecture)
        size, self._positions = layout.parameter_size, layout.positions
        moments = AdamMoments(aligned_zeros(size), aligned_zeros(size), np.zeros(1, np.int64))

        shapes, sides = soap_shapes(architecture, name), np.zeros((len(layout.layers), 2), SIDE)
        named_sides, floats = {}, 0
        for index, layer in enumerate(architecture.layers):
            if f"{layer.name}.weight" not in shapes:
                continue
            ends = [("inputs", layer.inputs), ("outputs", layer.outputs)]
            if layout.layers[index]["narrow"]:
                ends.reverse()
            for place, (end, width) in enumerate(ends):
                columns, pitch = row_sizes(width)
                sides[index, place] = width, columns, pitch, floats
                named_sides[f"{layer.name}.weight.{end}"] = width, pitch, floats
                floats += 3 * width * pitch

        self._moments, self._table, self._matrices = moments, sides, aligned_zeros(floats)
        self._sides: dict[str, Array] = {}  # views of each side's statistic, Q and Qᵀ
        for key, (width, pitch, start) in named_sides.items():
            padded = self._matrices[start : start + 3 * width * pitch].reshape(3, width, pitch)
            self._sides[key] = padded[:, :, :width]
            self._sides[key][1:] = np.eye(width)

    def new_memory(self) -> OptimizerMemory:
        """Its state, with working memory for one more thread."""
        widest = self._table["size"].max()
        room = widest * self._table["pitch"].max()
        scratch, order = aligned_zeros(3 * room).reshape(3, room), np.zeros(widest, np.intp)
        return OptimizerMemory(
            self._moments, SoapMemory(self._table, self._matrices, scratch, order)
        )

    def count_costly_steps(self, layers: tuple[int, int]) -> int:
        """How many of these layers take so long to step that each is worth a thread."""
        return int((self._table["size"][slice(*layers)].min(axis=1) >= LEAST_COSTLY_SIDE).sum())

    def state(self) -> OptimizerState:
        first, second, steps = self._moments
        moments = first.take(self._positions), second.take(self._positions)
        sides = {key: matrices[:2].copy() for key, matrices in self._sides.items()}
        return OptimizerState(*moments, int(steps[0]), sides)

    def load_state(self, state: OptimizerState) -> None:
        first, second, steps = self._moments
        first[self._positions], second[self._positions] = state.first, state.second
        steps[0] = state.steps
        for key, matrices in self._sides.items():
            statistic, q = state.soap[key]
            matrices[:] = statistic, q, q.T


@inner
def step_layer(
    net: NetworkMemory, memory: OptimizerMemory, index: int, step: StepSettings, soap_interval: int
) -> None:
    """Step a layer along its gradient. The actor's last takes log σ with it."""
    (moments, soap), layer, actor = memory, net.layers[index], net.networks[ACTOR_INDEX]
    start, end = layer.weights_at, layer.bias_at + layer.pitch
    if soap.sides[index, 0].size:
        soap_step(net, moments, soap, index, step, soap_interval)
        start = layer.bias_at
    adam_step(at(net.parameters, start), at(net.gradient, start), moments, (start, end), step)
    if index == actor.last - 1:
        start, end = net.log_std_at, actor.end
        step = StepSettings(step.rate, 0.0, step.epsilon, step.norm_scale)
        adam_step(at(net.parameters, start), at(net.gradient, start), moments, (start, end), step)
        bound_log_std(net)
