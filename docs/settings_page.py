"""Writes settings.md from the declarations: python docs/settings_page.py."""

from pathlib import Path

from surefoot.algorithms import ALGORITHMS, Algorithm
from surefoot.algorithms.base import OnPolicy
from surefoot.cli.flags import as_text, default_text
from surefoot.config.presets import PRESETS, Preset, Rule
from surefoot.config.run import RunSettings, resolve
from surefoot.core.settings import Declaration, declarations
from surefoot.engines.networks import CNN, MLP, Entities, Network

PAGE = Path(__file__).with_name("settings.md")

INTRODUCTION = """\
# Settings

<!-- Written by docs/settings_page.py. Edit the declarations in the source, then run it. -->

Each setting has one name in Python and in a config file. Its flag is that name with dashes:
`gae_lambda` is `--gae-lambda`, and a switch such as `norm_obs` is turned off by `--no-norm-obs`.
[Training](training.md#settings) explains how values are spelt and which one wins.

A default here is what a run gets with the default preset, `adaptive`. Where the algorithms differ,
PPO's value comes first. n is the count of numbers in a Box action, and s is a scale that is 1 below
[a million steps](defaults.md#long-budgets). [Defaults](defaults.md)
gives the reasons and the few exceptions. The table after each algorithm compares the presets. In
Python, `sf.PPO()` shows only what you gave it, and `run.settings` has every value that a run used.
"""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def section(title: str, declared: dict[str, Declaration], algo: str | None = None) -> str:
    algos = [algo] if algo else list(ALGORITHMS)
    rows = [
        [f"`{name}`", default_text(name, one, algos), one.help, one.validator.expected]
        for name, one in declared.items()
    ]
    return f"## {title}\n\n" + table(["Setting", "Default", "Meaning", "Takes"], rows)


def rules_of(preset: Preset, algorithm: type[Algorithm]) -> dict[str, Rule]:
    given = preset.settings_for(algorithm._name)
    return {name: value for name, value in given.items() if isinstance(value, Rule)}


def presets(algorithm: type[Algorithm]) -> str:
    usable = {name: one for name, one in PRESETS.items() if algorithm._name in one.by_algorithm}
    if len(usable) == 1:
        return "It has no other preset.\n"
    resolved = [
        resolve({"preset": name}, algorithm(), MLP()).values() | rules_of(preset, algorithm)
        for name, preset in usable.items()
    ]
    rows = [
        [f"`{name}`", *(as_text(one[name]) for one in resolved)]
        for cls in (RunSettings, MLP, algorithm)
        for name in declarations(cls)
        if name != "preset" and any(one[name] != resolved[0][name] for one in resolved)
    ]
    return f"### What the presets set for {algorithm.__name__}\n\n" + table(
        ["Setting", *usable], rows
    )


def beyond(parent: type, child: type) -> dict[str, Declaration]:
    common = declarations(parent)
    return {name: one for name, one in declarations(child).items() if one != common.get(name)}


def page() -> str:
    parts = [
        INTRODUCTION,
        section("The run: arguments of `train`", declarations(RunSettings)),
        section("Every network", declarations(Network)),
        section("`MLP` (`--network mlp`)", beyond(Network, MLP)),
        section("`Entities` (`--network entities`)", beyond(Network, Entities)),
        section("`CNN` (`--network cnn`)", beyond(Network, CNN)),
        section("Every algorithm", declarations(Algorithm)),
        section("Every algorithm but `Pathwise`", beyond(Algorithm, OnPolicy), "ppo"),
    ]
    for name, algorithm in ALGORITHMS.items():
        title = f"`{algorithm.__name__}` (`--algo {name}`)"
        parent = OnPolicy if issubclass(algorithm, OnPolicy) else Algorithm
        parts += [section(title, beyond(parent, algorithm), name), presets(algorithm)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
