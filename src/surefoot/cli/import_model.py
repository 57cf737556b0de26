"""`surefoot import`."""

import warnings
from dataclasses import replace
from pathlib import Path

from gymnasium.spaces import Box

from surefoot.cli.flags import Count, File, Id, Json, Switch, Text
from surefoot.core.arrays import Array
from surefoot.core.errors import FileError, SettingError
from surefoot.core.files import as_path, output_path
from surefoot.core.validators import KEYWORDS
from surefoot.envs.factory import make_factory
from surefoot.envs.frames import ConcatenateFrames
from surefoot.envs.probe import check_spaces, probe
from surefoot.interchange.sb3_model import ImportedModel, read_model, read_normalisation
from surefoot.policy.env_spec import FRAME_STACK, WRAPPERS, WrapperSpec
from surefoot.policy.file import PolicyFile, read_policy_file, write_policy_file
from surefoot.policy.state import PolicyState
from surefoot.report.text import printable


def import_model(
    model: str,
    /,
    *,
    out: File = None,
    vecnormalize: File = None,
    env: Id = None,
    env_kwargs: Json = None,
    wrappers: Text = None,
    frame_stack: Count = None,
    overwrite: Switch = False,
) -> None:
    """Convert a Stable-Baselines3 model with an MLP or LSTM policy into a policy file.

    Nothing in the model's files is executed, and neither SB3 nor PyTorch is needed.

    Args:
        model: The .zip that model.save wrote.
        out: The policy file to write. [default: the model's name, ending in .safetensors]
        vecnormalize: The file that VecNormalize.save wrote, if it was trained inside one.
        env: The Gymnasium id to record, which SB3's files leave out.
        env_kwargs: Keyword arguments for that environment.
        wrappers: The Gymnasium wrappers that it was trained with, innermost first.
        frame_stack: The n_stack of the VecFrameStack that it was trained with.
        overwrite: Replace the policy file if it exists.
    """
    path = as_path("The model", model)
    if not path.suffix and not path.is_file():
        path = as_path("The model", f"{path}.zip")
    named = WRAPPERS.read("wrappers", wrappers or ())
    frames = FRAME_STACK.read("frame_stack", frame_stack or 1)
    imported = _read_either_format(path)
    target = output_path(out or path.with_suffix(".safetensors"), overwrite=overwrite)
    state, frame_mean = imported.policy_state, None
    if vecnormalize is not None:
        file = as_path("--vecnormalize", vecnormalize)
        normaliser, scale, frame_mean = read_normalisation(file, state, frames)
        state = replace(state, normaliser=normaliser, value_scale=scale)
    elif imported.was_normalised:
        warnings.warn(
            "The model was trained inside a VecNormalize, whose statistics are in another file. "
            "Give that with --vecnormalize, or the policy will expect normalised observations.",
            stacklevel=1,
        )
    if frames > 1:
        named += (_stacking(state, frames, frame_mean),)
    state = replace(state, wrapping=WrapperSpec(named))
    if env is not None:
        factory = make_factory(env, KEYWORDS.read("env_kwargs", env_kwargs or {}), state.wrapping)
        check_spaces(state, env, probe(factory, needs_copies=False))
        state = replace(state, env=factory.name)
    elif env_kwargs:
        raise SettingError("--env-kwargs needs --env.")
    write_policy_file(target, PolicyFile(state))
    print(printable(f"Wrote {target}: the actor and the critic, without optimiser or settings."))
    if imported.settings.get("use_sde"):
        warnings.warn(
            "The model was trained with gSDE (use_sde), whose state-dependent noise is not kept. "
            "Deterministic actions are the same. Sampled ones get ordinary Gaussian noise.",
            stacklevel=1,
        )
    if state.actions.masked:
        print("The policy is marked as masked, so its environment must give action masks.")
    if state.architecture.state_size:
        print("The policy is recurrent, so in Python it acts with step, not with predict.")
    if env is None:
        print("SB3 does not record the environment, so name it with --env here or in eval.")


def _read_either_format(path: Path) -> ImportedModel:
    """A model that SB3 saved, or one that `surefoot.sb3` did, which is a policy file already."""
    try:
        state = read_policy_file(path).policy_state
    except FileError:
        return read_model(path)
    if state.normaliser or state.wrapping != WrapperSpec():
        raise SettingError(f"{path} is a whole policy file already. Use it as it is.")
    return ImportedModel(state, "other", {}, None, {}, was_normalised=False)


def _stacking(state: PolicyState, frames: int, padding: Array | None) -> str:
    """The wrapper that stacks frames as `VecFrameStack` did. Gymnasium's has another layout."""
    space = state.observations.space
    if not (isinstance(space, Box) and space.shape and space.shape[-1] % frames == 0):
        raise SettingError(
            f"The model's observations are {space}, which is not a Box of {frames} frames. Give "
            "--frame-stack the n_stack of its VecFrameStack."
        )
    if padding is None:
        return f"{ConcatenateFrames.__name__}({frames})"
    if space.dtype not in ("float32", "float64"):
        raise SettingError("Frames that were normalised and then stacked must be floats.")
    text = f"{ConcatenateFrames.__name__}({frames}, {padding.tolist()})"
    return str(WRAPPERS.read("The padding of the frames", text)[0])
