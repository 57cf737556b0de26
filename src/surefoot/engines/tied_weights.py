"""A symmetric policy, by tying the weights of dense layers.

Hidden units come in pairs that the mirror swaps, which commutes with any activation and with a
cell's gates. A layer then maps mirrored inputs to mirrored outputs exactly if W = M_out W M_in and
b = M_out b. So the mirror acts on the flat parameters as one signed permutation, and a model is
symmetric if they are their own image: the actor is equivariant, and a critic invariant.

The engines keep that true. They take the symmetric part of each gradient and Fisher product, and
of the parameters after each step, since SOAP's step need not be symmetric.
"""

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, Architecture, Dense, DenseArchitecture
from surefoot.maths.mirror import Mirror, concatenated, swapped_in_pairs, unchanged


def parameter_mirror(architecture: Architecture) -> Mirror | None:
    """How its symmetry acts on a model's flat vector. None if it has no symmetry."""
    if architecture.symmetry is None:
        return None
    assert isinstance(architecture, DenseArchitecture)
    mirror = unchanged(architecture.size)
    orders, signs = architecture.split(mirror.order), architecture.split(mirror.signs)
    for layer, (inputs, outputs) in _mirrors_of_layers(architecture).items():
        weight, bias = f"{layer.name}.weight", f"{layer.name}.bias"
        orders[weight][:] = orders[weight][np.ix_(outputs.order, inputs.order)]
        signs[weight][:] = np.outer(outputs.signs, inputs.signs)
        orders[bias][:] = orders[bias][outputs.order]
        signs[bias][:] = outputs.signs
    if means := architecture.gaussian_outputs:
        partners = np.searchsorted(means, architecture.symmetry.outputs.order[means])
        orders["log_std"][:] = orders["log_std"][partners]
    return mirror


def _mirrors_of_layers(architecture: DenseArchitecture) -> dict[Dense, tuple[Mirror, Mirror]]:
    """Those of each layer's inputs and outputs."""
    symmetry, mirrors = architecture.symmetry, {}
    assert symmetry is not None
    for name, network in architecture.dense.items():
        cell_size = architecture.networks[name].cell_size
        for layer in network.layers:
            inputs = swapped_in_pairs(layer.inputs - layer.actions)
            if layer == network.layers[0]:
                inputs = symmetry.inputs.within(slice(0, layer.inputs - layer.actions))
            if layer.actions:
                inputs = concatenated([inputs, symmetry.actions])
            if layer in network.cell:
                outputs = concatenated([swapped_in_pairs(cell_size)] * (layer.outputs // cell_size))
            elif layer.hidden:
                outputs = swapped_in_pairs(layer.outputs)
            else:
                outputs = symmetry.outputs if name == ACTOR else unchanged(layer.outputs)
            mirrors[layer] = inputs, outputs
    return mirrors


def tie_parameters(architecture: Architecture, parameters: Array) -> Array:
    """Of each tied pair, the first is kept. Their mean would be smaller than random weights are."""
    mirror = parameter_mirror(architecture)
    if mirror is None:
        return parameters
    is_first = np.arange(len(parameters)) < mirror.order
    copied = np.where(is_first, parameters, mirror.image_of(parameters))
    return mirror.symmetric_part(copied)  # A parameter that is tied to its own negative is 0.
