"""`surefoot train`."""

import inspect
import itertools
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from surefoot import api
from surefoot.algorithms import ALGORITHMS
from surefoot.cli.flags import NETWORK, RUN, setting_parameters
from surefoot.core.errors import SettingError, suggestion
from surefoot.core.files import as_path, writing
from surefoot.core.kinds import choice
from surefoot.core.network import CNN, MLP, Network
from surefoot.core.settings import belonging_to, declarations
from surefoot.core.wrapping import Wrapping
from surefoot.report.text import printable
from surefoot.training.config import RunSettings
from surefoot.training.config_file import read_config


def train(
    env: str | None = None,
    /,
    *,
    algo: Annotated[str | None, Parameter(group=RUN, metavar="NAME")] = None,
    network: Annotated[str | None, Parameter(group=NETWORK, metavar="NAME")] = None,
    out: Annotated[str | None, Parameter(group=RUN, metavar="DIR")] = None,
    overwrite: Annotated[bool, Parameter(group=RUN, show_default=False)] = False,
    config: Annotated[str | None, Parameter(group=RUN, metavar="FILE")] = None,
    quiet: Annotated[bool, Parameter(group=RUN, show_default=False)] = False,
    **flags: Any,
) -> None:
    """Train a policy and save it in a run folder.

    A flag wins over the config file, which wins over the preset, which wins over the default.

    Parameters
    ----------
    env
        A Gymnasium id, such as Walker2d-v5. package:Name-v0 imports the package first.
    algo
        The algorithm: ppo, trpo or pg. [default: ppo]
    network
        mlp, cnn, or auto: a CNN if there is an image of at least 16 by 16 pixels. [default: auto]
    out
        The run folder. [default: a new one under runs/]
    overwrite
        Replace a run that is already in that folder.
    config
        A TOML file of settings, such as a run's config.toml.
    quiet
        Print only warnings and errors.
    """
    given = {} if config is None else read_config(as_path("--config", config))
    typed = {"env": env, "algo": algo, "network": network, **flags}
    given |= {name: value for name, value in typed.items() if value is not None}
    env, name = given.pop("env", None), choice(*ALGORITHMS).read("algo", given.pop("algo", "ppo"))
    chosen = _network(given)
    _refuse_unknown(given, name)
    if not isinstance(env, str):
        raise SettingError("Name an environment, as in: surefoot train Walker2d-v5")
    run = api.train(
        env,
        ALGORITHMS[name](**belonging_to(ALGORITHMS[name], given)),
        network=chosen,
        out=_new_folder(env, name) if out is None else out,
        overwrite=overwrite and out is not None,
        verbose=not quiet,
        **belonging_to(RunSettings, given),
    )
    if not quiet:
        words = ["surefoot", "eval", str(run.out), *(["--env", env] if ":" in env else [])]
        if Wrapping(wrappers := run.settings["wrappers"]).imports:
            words += ["--wrappers", ", ".join(wrappers)]
        print(printable(f"Score it on fresh episodes with: {shlex.join(words)}"))


_own = list(inspect.signature(train).parameters.values())[:-1]
train.__signature__ = inspect.Signature(_own + setting_parameters())  # type: ignore[attr-defined]


def _network(given: dict[str, Any]) -> Network:
    """The network that `given` names, or that alone has a setting which it gives."""
    if (name := given.pop("network", "auto")) == "modules":
        raise SettingError("A network of your own modules can only be given in Python.")
    name = choice("auto", "mlp", "cnn").read("network", name)
    asked = belonging_to(MLP, given) | belonging_to(CNN, given)
    kinds = [cls for cls in (Network, MLP, CNN) if name in ("auto", cls._name)]
    return next((cls for cls in kinds if asked.keys() <= declarations(cls).keys()), kinds[-1])(
        **asked
    )


def _refuse_unknown(given: dict[str, Any], algo: str) -> None:
    known = [
        name for cls in (RunSettings, ALGORITHMS[algo], MLP, CNN) for name in declarations(cls)
    ]
    for name in (name for name in given if name not in known):
        if owners := [other for other, cls in ALGORITHMS.items() if name in declarations(cls)]:
            raise SettingError(
                f"{name} is a setting of {' and '.join(owners)}, not of {algo}. Remove it, or use "
                f"--algo {owners[0]}."
            )
        if name in ("out", "overwrite", "quiet"):
            raise SettingError(f"A config file cannot set {name}. Give --{name} as a flag.")
        if isinstance(given[name], dict):
            raise SettingError(f"A config file has no sections. Remove the line [{name}].")
        raise SettingError(
            f"The config file has an unknown key {name!r}. "
            f"{suggestion(name, ['env', 'algo', 'network', *known])}"
        )


def _new_folder(env: str, algo: str) -> Path:
    stem = re.sub(r"[^\w-]+", "-", env)[:100]
    folders = (Path("runs", f"{stem}-{algo}-{number}") for number in itertools.count(1))
    with writing(Path("runs")):
        return next(folder for folder in folders if not folder.exists())
