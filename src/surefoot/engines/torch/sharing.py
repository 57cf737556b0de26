"""Finding the observed numbers that a network reads with the same weights.

A convolution treats all cells of a channel alike, and a layer over rows of items treats all rows
alike. That holds only if those numbers are normalised alike too. An observation's shape does not
say which they are, since a module may reshape it in any way. So the network is run once, and
gradients show which numbers reach each input feature of its first layers. They also show which
numbers are only indices, such as an embedding's, and so must not be normalised at all.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surefoot.core.arrays import Array
from surefoot.engines.architecture import InputUse
from surefoot.engines.torch import trial
from surefoot.engines.torch.modules import ActorCritic, structured, tensors_in
from surefoot.spaces.observations import ObservationLayout

# Convolutions and dense layers are watched as functions, since a module of any class may call them.
_FEATURE_AXES = {torch.conv1d: -2, torch.conv2d: -3, torch.conv3d: -4, nn.functional.linear: -1}
_CALLING_THOSE = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_WITH_FEATURES_LAST = (nn.LayerNorm, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_PROBE_RANGE = 0.6, 0.9  # where neither a ReLU, a clamp nor a test of a flag stops a gradient


class LayerInput(NamedTuple):
    """What one of the first layers reads of the observation."""

    features: int  # or channels
    reached: Array  # for each observed number, whether the layer reads it
    shared: list[Array]  # for each feature that reads several numbers, their columns


class InputRecorder(TorchFunctionMode):
    """Keeps each layer's input, with its features last, and cuts it off from what follows."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, positional: Any = (), keywords: Any = None
    ) -> Any:
        if function in _FEATURE_AXES and positional:
            positional = self._record(positional[0], _FEATURE_AXES[function]), *positional[1:]
        return function(*positional, **(keywords or {}))

    def before(self, layer: nn.Module, positional: Any, keywords: dict[str, Any]) -> Any:
        """A forward pre-hook for a layer that has its features last."""
        cut = tuple(self._record(x, -1) for x in positional)
        return cut, {name: self._record(x, -1) for name, x in keywords.items()}

    def _record(self, x: Any, feature_axis: int) -> Any:
        if not (isinstance(x, Tensor) and x.requires_grad):
            return x
        self.inputs.append(x.movedim(feature_axis, -1))
        return x.detach()


def trace_inputs(network: ActorCritic, layout: ObservationLayout) -> InputUse:
    """Which observed numbers reach the same weights, and which are indices."""
    try:
        layers, has_gradient = _first_layers(copy.deepcopy(network), layout)
    except RuntimeError:  # The module does what has no gradient, such as calling .numpy().
        layers, has_gradient = [], np.ones(layout.size, bool)
    groups = _sharing_groups(layers, layout)
    is_shared = len(np.unique(groups)) < len(groups)
    return InputUse(groups if is_shared else None, _indices(network, layout, has_gradient))


def _indices(
    network: ActorCritic, layout: ObservationLayout, has_gradient: Array
) -> tuple[int, ...]:
    """The columns without a gradient: all if there is an embedding, or else whole integer Boxes."""
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in network.modules())
    indices: list[int] = []
    for leaf, in_pixels, columns, _ in layout.parts:
        if isinstance(leaf.space, Box) and not in_pixels:
            without = ~has_gradient[columns]
            if embeds or (leaf.space.dtype.kind != "f" and without.all()):
                indices += (columns.start + np.flatnonzero(without)).tolist()
    return tuple(indices)


def _sharing_groups(layers: list[LayerInput], layout: ObservationLayout) -> Array:
    """A label for each observed number. Those with one label reach the same weights."""
    low, high, could_be_channel = _declared(layout)
    reached = np.zeros(layout.size, bool)
    shared = []
    for layer in layers:
        reached |= layer.reached
        shared += [own for own in layer.shared if layer.features > 1 or could_be_channel[own].all()]
    shared += _features_of_rows(layout, ~reached)

    memberships: list[list[int]] = [[] for _ in range(layout.size)]
    for index, columns in enumerate(shared):
        for column in columns[layout.continuous[columns]]:
            memberships[column].append(index)
    # Numbers with different bounds are different quantities, whatever reads them.
    keys = [(low[j], high[j], *own) if own else j for j, own in enumerate(memberships)]
    labels: dict[Any, int] = {}
    return np.array([labels.setdefault(key, len(labels)) for key in keys], np.int64)


def _declared(layout: ObservationLayout) -> tuple[Array, Array, Array]:
    """Each number's bounds, and whether its array looks like one channel of an image.

    An unbounded array without an axis of size 1 does not, even to a layer with one channel: it may
    well be a table of prices and ratios.
    """
    low, high = np.zeros(layout.size), np.zeros(layout.size)
    could_be_channel = np.zeros(layout.size, bool)
    for leaf, in_pixels, columns, _ in layout.parts:
        if isinstance(leaf.space, Box) and not in_pixels:
            low[columns], high[columns] = leaf.space.low.ravel(), leaf.space.high.ravel()
            could_be_channel[columns] = leaf.space.is_bounded() or 1 in leaf.shape
    return low, high, could_be_channel


def _features_of_rows(layout: ObservationLayout, unknown: Array) -> Iterator[Array]:
    """Where no gradient tells, a matrix is taken to have a row for each item."""
    for leaf, in_pixels, columns, _ in layout.parts:
        if len(leaf.shape) == 2 and not in_pixels:
            for feature in np.arange(columns.start, columns.stop).reshape(leaf.shape).T:
                yield feature[unknown[feature]]


def _first_layers(
    network: ActorCritic, layout: ObservationLayout
) -> tuple[list[LayerInput], Array]:
    """What the first layers read, and for each observed number whether it has any gradient.

    This runs `network`, and spoils it.
    """
    recorder = InputRecorder()
    network.requires_grad_(False)
    other_weights = []  # of layers whose features are not known
    for layer in network.modules():
        if isinstance(layer, _WITH_FEATURES_LAST):
            layer.register_forward_pre_hook(recorder.before, with_kwargs=True)
        elif not isinstance(layer, _CALLING_THOSE):
            matrices = (p for p in layer.parameters(recurse=False) if p.ndim > 1)
            other_weights += [matrix.requires_grad_() for matrix in matrices]

    numbers, pixels = trial.sample_rows(layout)
    continuous = layout.input_at[layout.continuous]
    numbers[:, continuous] = torch.empty(trial.ROWS, len(continuous)).uniform_(*_PROBE_RANGE)
    observation = structured(layout, numbers.requires_grad_().clone(), pixels)
    outputs = []
    with recorder:
        for name, seen in network.inputs_of(observation).items():
            size = network.specs[name].state_size or network.specs[name].actions
            state_or_action = [torch.zeros(trial.ROWS, size)] if size else []
            outputs.append(network.get_submodule(name)(seen, *state_or_action))

    inputs = recorder.inputs
    has_gradient = np.zeros(layout.size, bool)
    for x in (*inputs, *tensors_in(outputs)):
        if x.requires_grad:
            has_gradient |= _reaching(x, numbers, layout)
    first = (x for x in inputs if not any(g is not None for g in _gradients(x, other_weights)))
    return [_trace(x, numbers, layout) for x in first], has_gradient


def _reaching(x: Tensor, numbers: Tensor, layout: ObservationLayout) -> Array:
    """For each observed number, whether `x` has a gradient by it."""
    (gradient,) = _gradients(x, [numbers])
    if gradient is None:
        return np.zeros(layout.size, bool)
    found: Array = gradient.ne(0).any(dim=0).numpy()[layout.input_at]
    return found


def _trace(x: Tensor, numbers: Tensor, layout: ObservationLayout) -> LayerInput:
    """Which observed numbers reach each feature of a layer's input `x`."""
    features, reached = x.shape[-1], _reaching(x, numbers, layout)
    if x.numel() == trial.ROWS * features and reached.sum() <= features:
        return LayerInput(features, reached, [])  # a dense layer, with weights for each number
    by_feature = (np.flatnonzero(_reaching(x[..., j], numbers, layout)) for j in range(features))
    return LayerInput(features, reached, [own for own in by_feature if len(own) > 1])


def _gradients(x: Tensor, sources: list[Any]) -> tuple[Any, ...]:
    """Those of a random mix of `x`, in which no terms cancel. None for a source that it lacks."""
    if not sources:
        return ()
    mix = torch.rand_like(x) + 1
    return torch.autograd.grad(x, sources, mix, retain_graph=True, allow_unused=True)
