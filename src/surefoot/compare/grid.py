"""From a table of settings to the runs of a comparison."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.config.file import parse_table
from surefoot.config.presets import REMOVED_PRESETS
from surefoot.config.run import EPISODES, SEED, RunSettings, incidental_settings, resolve
from surefoot.core import settings
from surefoot.core.errors import SettingError
from surefoot.core.validators import whole
from surefoot.policy.limits import LIMITS

MAX_RUNS = 10_000

_OWN_KEYS = ("envs", "seeds", "episodes", "grid", "variants")


class Job(NamedTuple):
    """One run and its scoring."""

    env: str
    label: str
    seed: int
    table: dict[str, Any]
    episodes: int

    def folder(self, out: Path) -> Path:
        return out / _file_name(self.env) / _file_name(self.label) / f"seed-{self.seed}"

    def identity(self) -> dict[str, str]:
        """What decides its result, however the values were spelt."""
        algorithm, network, run = parse_table(self.table)
        given = settings.given(RunSettings(**run)) | settings.given(algorithm)
        given |= settings.given(network) | {"algo": algorithm._name, "network": network._name}
        given |= {"start_from": self.table.get("start_from"), "episodes": self.episodes}
        given |= settings.without_none(eval_scenarios=self.table.get("eval_scenarios"))
        ignored = incidental_settings() | {"device"}  # A comparison may go on elsewhere.
        return {name: str(value) for name, value in given.items() if name not in ignored}


def make_jobs(table: Mapping[str, Any]) -> list[Job]:
    """Each environment × variant × point of the grid × seed. Every setting is checked here."""
    envs, seeds = table.get("envs", table.get("env")), _seeds(table.get("seeds", 3))
    envs = [envs] if isinstance(envs, str) else envs
    if not (isinstance(envs, list) and envs and all(isinstance(env, str) for env in envs)):
        raise SettingError("Name one or more environments, as in: surefoot compare CartPole-v1")
    grid = {_key(name): values for name, values in _section(table, "grid", list).items()}
    variants = _section(table, "variants", dict) or {"": {}}
    if (count := math.prod(map(len, [envs, variants, seeds, *grid.values()]))) > MAX_RUNS:
        raise SettingError(f"That is {count:,} runs, and the limit is {MAX_RUNS:,}. Vary less.")

    common = {name: value for name, value in table.items() if name not in (*_OWN_KEYS, "env")}
    episodes, arms = EPISODES.read("episodes", table.get("episodes", 20)), {}
    for (name, variant), *values in itertools.product(variants.items(), *grid.values()):
        point = dict(zip(grid, values, strict=True))
        own = common | {_key(k): v for k, v in variant.items()} | point
        if not LIMITS.read("limits", own.get("limits")):  # which need evaluations
            own = {"eval_every": 0} | own
        for key in ("seed", "env"):
            if key in own:
                raise SettingError(f"In a comparison, give {key}s, at the top, and no {key}.")
        algorithm, network, run = parse_table(own)
        if RunSettings(**run).preset not in REMOVED_PRESETS:  # whose values a stored run may have
            resolve(run, algorithm, network)
        words = [str(v).lower() if k == "algo" else f"{k}={v}" for k, v in point.items()]
        arms[" ".join([name, *words]).strip() or algorithm._name] = {"workers": 1} | own
    # Seeds come last, so that a comparison that is cut short has some of everything.
    runs = itertools.product(seeds, dict.fromkeys(envs), arms.items())
    return [Job(env, label, s, own | {"seed": s}, episodes) for s, env, (label, own) in runs]


def varied(text: str) -> tuple[str, list[str]]:
    """A setting and its values, from text such as gamma=0.9,0.99 or actor_layers=[64,64],[128]."""
    name, _, listed = text.partition("=")
    values, depth = [""], 0
    for character in listed:
        depth += (character in "[{(") - (character in "]})")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    if not all(map(str.strip, [name, *values])):
        raise SettingError(f"--vary must be like gamma=0.9,0.99, not {text!r}.")
    return name.strip(), [value.strip() for value in values]


def _key(name: str) -> str:
    return name.replace("-", "_")


def _section(table: Mapping[str, Any], name: str, kind: type) -> dict[str, Any]:
    section = table.get(name, {})
    if not (isinstance(section, dict) and all(isinstance(v, kind) for v in section.values())):
        example = "[grid] has lists, as in gamma = [0.9, 0.99]"
        raise SettingError(
            f"{name} has the wrong form. {example}, and [variants.NAME] has settings."
        )
    for key, values in section.items():
        if values == []:
            raise SettingError(f"{key} has no values in [grid]. Give some, or remove it.")
    return section


def _seeds(given: Any) -> list[int]:
    if isinstance(given, str) and (span := re.fullmatch(r"\s*(\d{1,18})-(\d{1,18})\s*", given)):
        first = int(span[1])
        return list(range(first, whole(first, first + MAX_RUNS).read("The last seed", span[2]) + 1))
    if isinstance(given, str) and "," in given:
        given = [word for word in given.split(",") if word.strip()]
    if isinstance(given, list) and given:
        return list(dict.fromkeys(SEED.read("A seed", seed) for seed in given))
    return list(range(whole(1, MAX_RUNS).read("seeds, as a count and not a list like 0,1,", given)))


def _file_name(text: str) -> str:
    """A name that any system takes. It has a digest unless it is the text itself."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_=+-]{0,60}", text):
        return text
    digest = hashlib.sha256(json.dumps(text).encode()).hexdigest()[:6]
    return re.sub(r"[^\w=.+-]+", "_", text)[:50].strip("._") + f"-{digest}"
