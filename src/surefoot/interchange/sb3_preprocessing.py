"""What SB3's vector wrappers did to a model's observations, as part of a policy file.

A policy takes raw observations, and an SB3 model takes those of its `VecNormalize`. One file serves
both: its header marks the normaliser and the frame stacking as the wrappers', and the adapter takes
them off again.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.envs.wrappers import ConcatenateFrames
from surefoot.interchange import pickles
from surefoot.interchange.pickles import Node, array, mapping, number
from surefoot.interchange.sb3_model import reading
from surefoot.policy.env_spec import FRAME_STACK, NO_WRAPPERS, WRAPPERS, WrapperSpec
from surefoot.policy.file import PolicyFile
from surefoot.policy.normaliser import Normaliser, RunningMoments
from surefoot.policy.state import PolicyState
from surefoot.spaces.observations import ObservationLayout

_KEY = "vec_env"


class Preprocessing(NamedTuple):
    """The parts of a policy that were an SB3 model's wrappers."""

    normaliser: Normaliser | None = None
    value_scale: float = 1.0
    frames: int = 1
    wrapping: WrapperSpec = NO_WRAPPERS  # what stacks those frames
    # If a part is missing: which, and the flag of `surefoot import` that supplies it.
    missing: str = ""
    flag: str = ""

    def applied_to(self, state: PolicyState) -> PolicyState:
        """The policy with these parts in place of its own."""
        return replace(
            state, normaliser=self.normaliser, value_scale=self.value_scale, wrapping=self.wrapping
        )


NO_PREPROCESSING = Preprocessing()
MISSING_STATISTICS = Preprocessing(
    missing="It was trained inside a VecNormalize, whose statistics are in the file that "
    "VecNormalize.save wrote. Give surefoot import that file with --vecnormalize, or "
    "--vecnormalize none if it had norm_obs=False.",
    flag="--vecnormalize",
)


class Normalisation(NamedTuple):
    """What a `VecNormalize` did."""

    normaliser: Normaliser | None
    reward_scale: float
    # If frames were stacked after it: the raw frame that it made zeros of, which pad a stack.
    frame_mean: Array | None = None


def read_normalisation(path: Path, policy: PolicyState, frames: int) -> Normalisation:
    """Read what `VecNormalize.save` wrote, inside or outside a stack of so many `frames`."""
    with reading(path, "this model's VecNormalize") as content:
        state = mapping(pickles.read(content).state)
        return normalisation_from(state, _read_moments, policy.observations, frames)


def _read_moments(node: Node) -> dict[str, Array]:
    return {name: array(mapping(node.state)[name]) for name in ("mean", "var", "count")}


def normalisation_from(
    state: Mapping[str, Any],
    read_moments: Callable[[Any], Mapping[str, Any]],
    layout: ObservationLayout,
    frames: int,
) -> Normalisation:
    """The same from its attributes. `read_moments` gives the mean, var and count of its moments."""
    epsilon, scale = number(state["epsilon"]), 1.0
    if state["norm_reward"]:
        scale = math.sqrt(float(read_moments(state["ret_rms"])["var"]) + epsilon)
    if not 0 < scale < math.inf:
        raise ValueError("its reward statistics are out of range")
    if not state["norm_obs"]:
        return Normalisation(None, scale)

    mean, variance, samples = np.zeros(layout.size), np.ones(layout.size), 1
    skipped, frame_mean = np.ones(layout.size, bool), None
    by_key = isinstance(layout.space, Dict)
    found = mapping(state["obs_rms"]) if by_key else {None: state["obs_rms"]}
    parts = {part.leaf.path[0] if by_key else None: part for part in layout.parts}
    for key, moments in found.items():
        part, own = parts.get(key), read_moments(moments)
        means, variances = own["mean"], own["var"]
        if part and frames > 1 and means.shape != part.leaf.shape:
            frame_mean, means, variances = means, np.tile(means, frames), np.tile(variances, frames)
        if part is None or part.in_pixels or means.shape != part.leaf.shape:
            raise ValueError(
                "its statistics are for other observations than the model's, as when a "
                "VecFrameStack is not named by --frame-stack"
            )
        mean[part.columns], variance[part.columns] = means.ravel(), variances.ravel()
        samples, skipped[part.columns] = max(1, round(float(own["count"]))), False
    columns = tuple(np.flatnonzero(skipped & layout.continuous).tolist())
    moments = RunningMoments(samples, mean, variance)
    normaliser = Normaliser(moments, number(state["clip_obs"]), epsilon, columns).checked()
    return Normalisation(normaliser, scale, frame_mean)


def missing_wrappers(names: list[str]) -> Preprocessing:
    """For a model whose observations passed through wrappers that no file can hold."""
    return Preprocessing(
        missing=f"Its observations came through {', '.join(names)}, which a file cannot hold. Load "
        "it with surefoot.sb3 inside the same wrappers, or give surefoot import Gymnasium wrappers "
        "that do the same, with --wrappers.",
        flag="--wrappers",
    )


def preprocessing_of(
    state: PolicyState, normalisation: Normalisation, frames: int
) -> Preprocessing:
    """From a `VecNormalize` and a `VecFrameStack`, in either order."""
    normaliser, value_scale, padding = normalisation
    if frames == 1:
        return Preprocessing(normaliser, value_scale)
    space = state.observations.space
    if not (isinstance(space, Box) and space.shape and space.shape[-1] % frames == 0):
        raise SettingError(
            f"The model's observations are {space}, which is not a Box of {frames} frames. Give "
            "--frame-stack the n_stack of its VecFrameStack."
        )
    arguments = str(frames)
    if padding is not None:
        if space.dtype not in ("float32", "float64"):
            raise SettingError("Frames that were normalised and then stacked must be floats.")
        arguments += f", {padding.tolist()}"
    # Gymnasium's FrameStackObservation has another layout.
    stacking = WRAPPERS.read(
        "The padding of the frames", f"{ConcatenateFrames.__name__}({arguments})"
    )
    return Preprocessing(normaliser, value_scale, frames, WrapperSpec(stacking))


def add_preprocessing(file: PolicyFile, preprocessing: Preprocessing) -> PolicyFile:
    """The file of a model that was trained inside these wrappers."""
    if preprocessing.missing:
        header = {_KEY: {"flag": preprocessing.flag}, "incomplete": preprocessing.missing}
        return file.adding(header, {})
    if preprocessing == NO_PREPROCESSING:
        return file
    whole = file._replace(policy_state=preprocessing.applied_to(file.policy_state))
    return whole.adding({_KEY: {"frames": preprocessing.frames}}, {})


def split_preprocessing(file: PolicyFile) -> tuple[PolicyFile, Preprocessing]:
    """The reverse of `add_preprocessing`. Any other policy keeps its normaliser."""
    header = file.training.header if file.training else {}
    if _KEY not in header:
        return file, NO_PREPROCESSING
    if "incomplete" in header:
        missing = str(header["incomplete"])[:1000]
        return file, Preprocessing(missing=missing, flag=str(header[_KEY]["flag"]))
    state = file.policy_state
    frames = FRAME_STACK.read("frames", header[_KEY]["frames"])
    preprocessing = Preprocessing(state.normaliser, state.value_scale, frames, state.wrapping)
    return file._replace(policy_state=NO_PREPROCESSING.applied_to(state)), preprocessing
