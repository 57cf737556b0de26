"""What SB3's vector wrappers did to a model's observations, as part of a policy file.

A policy takes raw observations, and an SB3 model takes those of its `VecNormalize`. One file serves
both: its header marks the normaliser and the frame stacking as the wrappers', and the adapter takes
them off again.
"""

from dataclasses import replace
from typing import NamedTuple

from gymnasium.spaces import Box

from surefoot.core.errors import SettingError
from surefoot.envs.frames import ConcatenateFrames
from surefoot.interchange.sb3_data import Normalisation
from surefoot.policy.env_spec import FRAME_STACK, NO_WRAPPERS, WRAPPERS, WrapperSpec
from surefoot.policy.file import PolicyFile
from surefoot.policy.normaliser import Normaliser
from surefoot.policy.state import PolicyState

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
