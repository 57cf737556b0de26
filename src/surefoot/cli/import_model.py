"""`surefoot import`."""

import warnings
from dataclasses import replace
from pathlib import Path

from surefoot.cli.flags import Count, File, Id, Json, Switch, Text
from surefoot.core.errors import FileError, SettingError
from surefoot.core.files import as_path, output_path
from surefoot.core.validators import KEYWORDS
from surefoot.envs.factory import make_factory
from surefoot.envs.probe import check_spaces, probe
from surefoot.interchange.sb3_model import read_model
from surefoot.interchange.sb3_preprocessing import (
    MISSING_STATISTICS,
    NO_PREPROCESSING,
    Normalisation,
    Preprocessing,
    preprocessing_of,
    read_normalisation,
    split_preprocessing,
)
from surefoot.policy.container import as_file_error, unpack
from surefoot.policy.env_spec import FRAME_STACK, NO_WRAPPERS, WRAPPERS, WrapperSpec
from surefoot.policy.file import PolicyFile, parse_policy_file, write_policy_file
from surefoot.policy.state import PolicyState
from surefoot.report.output import say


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
            Give none if that had norm_obs=False.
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
    state, preprocessing, uses_sde = _read_either_format(path)
    target = output_path(out or path.with_suffix(".safetensors"), overwrite=overwrite)
    flags = {"--vecnormalize": vecnormalize, "--wrappers": wrappers}
    if preprocessing.missing and flags.get(preprocessing.flag) is None:
        raise FileError(f"{path} is not a whole policy. {preprocessing.missing}")
    preprocessing = _with_flags(preprocessing, state, vecnormalize, frame_stack)
    wrapping = WrapperSpec(named + preprocessing.wrapping.wrappers)
    state = replace(preprocessing.applied_to(state), wrapping=wrapping)
    if env is not None:
        factory = make_factory(env, KEYWORDS.read("env_kwargs", env_kwargs or {}), state.wrapping)
        check_spaces(state, env, probe(factory, needs_copies=False))
        state = replace(state, env=factory.name)
    elif env_kwargs:
        raise SettingError("--env-kwargs needs --env.")
    write_policy_file(target, PolicyFile(state))
    say(f"Wrote {target}: the actor and the critic, without optimiser or settings.")
    if uses_sde:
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


def _read_either_format(path: Path) -> tuple[PolicyState, Preprocessing, bool]:
    """The network, what the file knows of its wrappers, and whether it was trained with gSDE."""
    try:
        stored = unpack(path)
    except FileError:
        imported = read_model(path)
        preprocessing = MISSING_STATISTICS if imported.was_normalised else NO_PREPROCESSING
        return imported.policy_state, preprocessing, bool(imported.settings.get("use_sde"))
    file = parse_policy_file(path, stored, None)  # from surefoot.sb3
    with as_file_error(path):
        (state, _), preprocessing = split_preprocessing(file)
    if state.normaliser or state.wrapping != NO_WRAPPERS:
        raise SettingError(f"{path} is a whole policy file already. Use it as it is.")
    return state, preprocessing, False


def _with_flags(
    known: Preprocessing, state: PolicyState, vecnormalize: str | None, frame_stack: str | None
) -> Preprocessing:
    """The file's preprocessing, with what those two flags give in place of its own."""
    frames = FRAME_STACK.read("frame_stack", frame_stack or known.frames)
    if known.frames not in (1, frames):
        raise SettingError(f"The model was trained on {known.frames} frames. Remove --frame-stack.")
    if vecnormalize is None and frames == known.frames:
        return known
    if vecnormalize is None:
        normalisation = Normalisation(known.normaliser, known.value_scale)
    elif vecnormalize == "none":
        normalisation = Normalisation(None, 1.0)
    else:
        normalisation = read_normalisation(as_path("--vecnormalize", vecnormalize), state, frames)
    return preprocessing_of(state, normalisation, frames)
