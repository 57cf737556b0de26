"""The settings and the stored state of Adam and SOAP. Each engine has their arithmetic."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

from surefoot.core.arrays import Array
from surefoot.core.settings import setting
from surefoot.core.validators import choice
from surefoot.engines.architecture import Architecture, Shapes

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5  # as in the PPO authors' code and in Stable-Baselines3

SOAP_DECAY = 0.97  # of the running means of G Gᵀ and Gᵀ G
SOAP_REFRESH_STEPS = 16
# The power iteration adds this share of the trace to each eigenvalue, so that it has full rank.
SOAP_SHIFT = 1e-5
SOAP_MAX_WIDTH = 384  # A step's cost grows with the cube of a layer's width.


def optimizer_setting(default: Any) -> Any:
    """Declare the setting that chooses the optimiser."""
    return setting(
        default=default,
        validator=choice("adam", "soap"),
        fixed=True,
        help="adam, or soap: Adam in the eigenbasis of each layer's gradients. TRPO uses it for "
        "the critic.",
    )


class StepRule(NamedTuple):
    """How one network's gradient becomes a step."""

    rate: float
    weight_decay: float = 0.0  # as in AdamW, for every parameter but log σ
    epsilon: float = ADAM_EPSILON


class OptimizerConfig(NamedTuple):
    """The rule of each network that is stepped, and the norm to which their gradient is clipped."""

    rules: Mapping[str, StepRule]
    max_grad_norm: float = math.inf
    # SOAP's statistics take in one gradient of so many, and its refreshes are that much rarer.
    soap_interval: int = 1


class OptimizerState(NamedTuple):
    """Adam's moments, in the order of the parameters, its step count, and what SOAP adds."""

    first: Array
    second: Array
    steps: int
    # For "NAME.outputs" and "NAME.inputs" of each weight matrix: the statistic and Q, (2, n, n).
    soap: Mapping[str, Array] = {}

    def stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Its entries in a checkpoint's header, and its tensors."""
        moments = {"adam.first": self.first, "adam.second": self.second}
        soap = {f"soap.{key}": matrices for key, matrices in self.soap.items()}
        return {"adam_steps": self.steps}, moments | soap

    @classmethod
    def from_stored(cls, header: Mapping[str, Any], tensors: Mapping[str, Array]) -> Self | None:
        """The state in a checkpoint, if it has one."""
        if "adam_steps" not in header:
            return None
        soap = {k.removeprefix("soap."): v for k, v in tensors.items() if k.startswith("soap.")}
        return cls(tensors["adam.first"], tensors["adam.second"], int(header["adam_steps"]), soap)


class Optimizer(Protocol):
    """Turns an engine's gradients into steps, and owns the state that this takes."""

    def state(self) -> OptimizerState:
        """A copy of that state."""

    def load_state(self, state: OptimizerState) -> None:
        """Go on from a saved state."""


def soap_shapes(architecture: Architecture, optimizer: str) -> Shapes:
    """The weight matrices that take SOAP's steps. All other parameters take Adam's."""
    return {
        name: shape
        for name, shape in architecture.shapes.items()
        if optimizer == "soap"
        and len(shape) == 2
        and 0 < min(shape) <= max(shape) <= SOAP_MAX_WIDTH
    }


def optimizer_bytes(architecture: Architecture, optimizer: str) -> int:
    """The memory that it needs besides Adam's moments.

    SOAP has three square matrices for each side of a layer, and a checkpoint copies two.
    """
    shapes = soap_shapes(architecture, optimizer).values()
    return sum(36 * size * size for shape in shapes for size in shape)
