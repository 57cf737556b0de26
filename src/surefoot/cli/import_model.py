"""`surefoot import`."""

import warnings
from dataclasses import replace

from surefoot.cli.flags import File, Id, Json, Switch
from surefoot.core.errors import SettingError
from surefoot.core.files import as_path, output_path
from surefoot.core.validators import KEYWORDS
from surefoot.envs.factory import make_factory
from surefoot.envs.probe import check_spaces, probe
from surefoot.interchange.sb3_model import read_model, with_normalisation
from surefoot.policy.file import PolicyFile, write_policy_file
from surefoot.report.text import printable


def import_model(
    model: str,
    /,
    *,
    out: File = None,
    vecnormalize: File = None,
    env: Id = None,
    env_kwargs: Json = None,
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
        overwrite: Replace the policy file if it exists.
    """
    path = as_path("The model", model)
    if not path.suffix and not path.is_file():
        path = as_path("The model", f"{path}.zip")
    imported = read_model(path)
    target = output_path(out or path.with_suffix(".safetensors"), overwrite=overwrite)
    state = imported.policy_state
    if vecnormalize is not None:
        state = with_normalisation(state, as_path("--vecnormalize", vecnormalize))
    elif imported.was_normalised:
        warnings.warn(
            "The model was trained inside a VecNormalize, whose statistics are in another file. "
            "Give that with --vecnormalize, or the policy will expect normalised observations.",
            stacklevel=1,
        )
    if env is not None:
        factory = make_factory(env, KEYWORDS.read("env_kwargs", env_kwargs or {}))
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
