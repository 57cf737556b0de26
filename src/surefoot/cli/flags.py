"""The flags that commands share. Values stay text, so the settings' own validators read them."""

import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Group, Parameter

from surefoot.algorithms import ALGORITHMS
from surefoot.config.presets import DEFAULT_PRESET, PRESETS
from surefoot.config.run import RunSettings
from surefoot.core.settings import Declaration, declarations
from surefoot.core.validators import SWITCH
from surefoot.engines.networks import network_declarations

Count = Annotated[str | None, Parameter(metavar="N")]
File = Annotated[str | None, Parameter(metavar="FILE")]
Id = Annotated[str | None, Parameter(metavar="ID")]
Json = Annotated[str | None, Parameter(metavar="JSON")]
Text = Annotated[str | None, Parameter(metavar="TEXT")]
Switch = Annotated[bool, Parameter(show_default=False)]

# `--help` of train and compare shows only what has `show=True`, and `--help-all` the rest too.
COMMON = Group("Common flags", sort_key=0, default_parameter=Parameter(show=True))
RUN = Group("Run", sort_key=1)
NETWORK = Group("Network", sort_key=2)
ALGORITHM = Group("Algorithm", sort_key=3)
_COMMON_SETTINGS = ("steps", "seed", "preset", "env_kwargs")


def as_text(value: Any) -> str:
    """A value as one would type it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    if isinstance(value, dict):
        return json.dumps(value)
    return str(value).lower()


def setting_parameters() -> list[inspect.Parameter]:
    """One keyword for each setting."""
    parameters = []
    networks = network_declarations()
    for name, declared in (declarations(RunSettings) | networks).items():
        group = COMMON if name in _COMMON_SETTINGS else NETWORK if name in networks else RUN
        text = _described(name, declared, list(ALGORITHMS))
        parameters.append(_parameter(name, declared, text, group))
    users: dict[str, dict[str, Declaration]] = {}
    for algo, algorithm in ALGORITHMS.items():
        for name, declared in declarations(algorithm).items():
            users.setdefault(name, {})[algo] = declared
    for name, by_algo in users.items():
        parameters.append(
            _parameter(name, next(iter(by_algo.values())), _help(name, by_algo), ALGORITHM)
        )
    return parameters


def resume_parameters() -> list[inspect.Parameter]:
    """One keyword for each setting that a resume may be given."""
    resumable = (item for item in declarations(RunSettings).items() if item[1].resume_help)
    return [_parameter(name, declared, declared.resume_help, RUN) for name, declared in resumable]


def with_flags(parameters: list[inspect.Parameter]) -> Callable[[Any], Any]:
    """Show the parser these keywords in place of a command's `**flags`."""

    def decorate(command: Any) -> Any:
        own = list(inspect.signature(command).parameters.values())[:-1]
        command.__signature__ = inspect.Signature(own + parameters)
        return command

    return decorate


def default_text(name: str, declared: Declaration, algos: list[str]) -> str:
    """What a run gets without the setting: the first algorithm's value, then any that differ."""
    recipes = {algo: PRESETS[DEFAULT_PRESET].settings_for(algo) for algo in algos}
    values = {algo: as_text(own.get(name, declared.default)) for algo, own in recipes.items()}
    first = values[algos[0]]
    others = [f"{algo}: {value}" for algo, value in values.items() if value != first]
    return "; ".join([first, *others])


def _described(name: str, declared: Declaration, algos: list[str]) -> str:
    return f"{declared.help} [default: {default_text(name, declared, algos)}]"


def _help(name: str, by_algo: dict[str, Declaration]) -> str:
    """Each meaning that the name has, with the algorithms that it is for unless that is all."""
    users: dict[str, list[str]] = {}
    for algo, declared in by_algo.items():
        users.setdefault(declared.help, []).append(algo)
    texts = []
    for algos in users.values():
        label = "" if len(algos) == len(ALGORITHMS) else f"{', '.join(algos)}: "
        texts.append(label + _described(name, by_algo[algos[0]], algos))
    return "\n\n".join(texts)


def _parameter(name: str, declared: Declaration, text: str, group: Group) -> inspect.Parameter:
    switch = declared.validator is SWITCH or bool(declared.off_flag)
    negative = (
        tuple(filter(None, (declared.off_flag, f"--no-{name.replace('_', '-')}"))) if switch else ()
    )
    flag = Parameter(help=text, group=group, negative=negative, metavar="" if switch else "VALUE")
    annotation = Annotated[bool | None, flag] if switch else Annotated[str | None, flag]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=None, annotation=annotation)
