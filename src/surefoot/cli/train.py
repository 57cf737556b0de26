"""`surefoot train` and `surefoot resume`."""

import itertools
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import surefoot as sf
from surefoot.api.policies import import_flags
from surefoot.cli.flags import (
    COMMON,
    NETWORK,
    RUN,
    Id,
    Switch,
    Text,
    resume_parameters,
    setting_parameters,
    with_flags,
)
from surefoot.config.file import parse_table, read_config
from surefoot.core.errors import SettingError
from surefoot.core.files import as_path, writing
from surefoot.core.settings import without_none
from surefoot.report.output import say


@with_flags(setting_parameters())
def train(
    env: Annotated[str | None, Parameter(show=True)] = None,
    /,
    *,
    algo: Annotated[str | None, Parameter(group=COMMON, metavar="NAME")] = None,
    network: Annotated[str | None, Parameter(group=NETWORK, metavar="NAME")] = None,
    out: Annotated[str | None, Parameter(group=COMMON, metavar="DIR")] = None,
    overwrite: Annotated[Switch, Parameter(group=COMMON)] = False,
    config: Annotated[str | None, Parameter(group=COMMON, metavar="FILE")] = None,
    start_from: Annotated[str | None, Parameter(group=RUN, metavar="PATH")] = None,
    eval_scenarios: Annotated[str | None, Parameter(group=RUN, metavar="FILE")] = None,
    baseline: Annotated[str | None, Parameter(group=RUN, metavar="TEXT")] = None,
    hooks: Annotated[str | None, Parameter(group=RUN, metavar="TEXT")] = None,
    ray: Annotated[str | None, Parameter(group=RUN, metavar="ADDRESS")] = None,
    quiet: Annotated[Switch, Parameter(group=RUN)] = False,
    **flags: Any,
) -> None:
    """Train a policy and save it in a run folder.

    Args:
        env: A Gymnasium id such as Walker2d-v5 or package:Name-v0, or a class as in arm.py:Arm.
        algo: The algorithm: ppo, trpo, pg or pathwise. [default: ppo]
        network: mlp, cnn, entities, recurrent or auto.
            auto is a CNN for images of at least 16 by 16 pixels, and otherwise an MLP.
            recurrent adds a GRU cell to that. entities is for a set: see --rows. [default: auto]
        out: The run folder. [default: a new one under runs/]
        overwrite: Replace a run that is already in that folder.
        config: A TOML file of settings. Flags override it.
        start_from: Begin with the network, weights and normaliser of this policy or run.
        eval_scenarios: A CSV or JSON Lines file. Each evaluation plays each of its rows once.
        baseline: A function as in rule.py:f, or a policy, whose return the plots show as a line.
        hooks: Hook classes, as in curriculum.py:Curriculum or "a.py:First(0.5), b.py:Second".
        ray: Step environments on this Ray cluster, such as 10.0.0.1:6379.
        quiet: Print only warnings and errors.
    """
    given = {} if config is None else read_config(as_path("--config", config))
    given |= without_none(env=env, algo=algo, network=network, start_from=start_from, **flags)
    given |= without_none(eval_scenarios=eval_scenarios)
    algorithm, chosen, settings = parse_table(given)
    if not isinstance(env := given.get("env"), str):
        raise SettingError("Name an environment, as in: surefoot train Walker2d-v5")
    run = sf.train(
        env,
        algorithm,
        network=chosen,
        start_from=given.get("start_from"),
        eval_scenarios=given.get("eval_scenarios"),
        baseline=baseline,
        out=_new_folder(env, algorithm._name) if out is None else out,
        overwrite=overwrite and out is not None,
        hooks=hooks or (),
        ray=ray,
        verbose=not quiet,
        **settings,
    )
    if not quiet:
        words = ["surefoot", "eval", str(run.out), *import_flags(env, run.settings["wrappers"])]
        say(f"Score it on fresh episodes with: {shlex.join(words)}")


def _new_folder(env: str, algo: str) -> Path:
    stem = re.sub(r"[^\w-]+", "-", env.rpartition(".py:")[2])[:100]
    folders = (Path("runs", f"{stem}-{algo}-{number}") for number in itertools.count(1))
    with writing(Path("runs")):
        return next(folder for folder in folders if not folder.exists())


@with_flags(resume_parameters())
def resume(
    folder: str,
    /,
    *,
    env: Id = None,
    baseline: Text = None,
    opponents: Text = None,
    hooks: Text = None,
    drop_hooks: Switch = False,
    ray: Annotated[str | None, Parameter(metavar="ADDRESS")] = None,
    quiet: Switch = False,
    **flags: Any,
) -> None:
    """Go on with a run from its latest checkpoint, or extend a finished one.

    Args:
        folder: The run folder.
        env: The environment, if the run does not name it or it is in a file or a package.
        baseline: A new baseline, or the old one again if the evaluation's task changes.
        opponents: The run's opponents, if they include a function or a policy.
        hooks: The run's hooks, as in curriculum.py:Curriculum. Their attributes are restored.
        drop_hooks: Go on even without a hook that has called the environments.
        ray: Step environments on this Ray cluster.
        quiet: Print only warnings and errors.
    """
    sf.resume(
        folder,
        env=env,
        baseline=baseline,
        opponents=opponents,
        hooks=hooks or (),
        drop_hooks=drop_hooks,
        ray=ray,
        verbose=not quiet,
        **flags,
    )
