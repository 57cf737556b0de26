"""A flat table of settings, as flags and config.toml give it: one key for each flag."""

import codecs
import json
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from surefoot.algorithms import ALGORITHMS, Algorithm
from surefoot.config.run import Config, RunSettings
from surefoot.core.errors import FileError, SettingError, suggestion
from surefoot.core.plain_data import to_json
from surefoot.core.settings import belonging_to, declarations
from surefoot.core.validators import choice
from surefoot.engines.networks import FROM_TEXT, Network, Recurrent, network_declarations
from surefoot.maths.schedules import Schedule
from surefoot.policy.env_spec import EnvName

FORMAT_VERSION = 7
MAX_BYTES = 1_000_000
MAX_DEPTH = 50

# What an older run did, in the settings that came with each version.
_NEW_IN: dict[int, dict[str, Any]] = {
    2: {"max_std_ratio": "none", "weight_decay": 0.0},
    3: {"compile_env": False},
    4: {"optimizer": "adam", "min_std_ratio": "none", "noise_exponent": 0.0, "critic_only": []}
    | {"deterministic": True, "info_keys": [], "best_by": "return"}
    | dict.fromkeys(("cell", "hidden_size", "sequence_length"), "none"),
    5: {"finite_horizon": False, "count_forced_steps": True, "max_rollout_steps": "none"},
    6: {"symmetry": "none"},
    7: {
        "limits": "{}",
        "eval_env_kwargs": "{}",
        "groups": "{}",
        "central_critic": True,
        "opponents": "none",
        "magnet_coef": 0.0,
    },
}
_NEW_BY_ALGORITHM: dict[tuple[int, str], dict[str, Any]] = {
    (4, "ppo"): {"actor_epsilon": 1e-5, "desired_kl": "none"},
    (4, "pg"): {"actor_epsilon": 1e-5},
    (4, "trpo"): {"recompute_advantage": False},
    (5, "ppo"): {"max_kl_ratio": "none"},
}


def config_text(config: Config, env: EnvName | None, files: Mapping[str, Path]) -> str:
    """The resolved settings. `env` is None if it has no name, or kwargs that are not JSON.

    One whose kwargs would make the file too long to read is left out too. `files` are those that
    the run has read, under the names in `FILE_KEYS`.
    """
    if env and len(json.dumps(env.kwargs)) > MAX_BYTES // 4:  # TOML's escapes may double them.
        env = None
    named = {"env": env.id} if env and env.is_id else {}
    table = {"format_version": FORMAT_VERSION} | named | config.values()
    table |= {name: str(path).encode(errors="replace").decode() for name, path in files.items()}
    # JSON text, because TOML has no null for the kwargs to use.
    table["env_kwargs"] = json.dumps(env.kwargs if env else {})
    table["eval_env_kwargs"] = as_json_text(config.run.eval_env_kwargs) or "{}"
    table["groups"] = json.dumps(config.run.groups)
    table["limits"] = json.dumps(config.run.limits)  # A section would swallow any line after it.
    return tomli_w.dumps(
        {
            name: "none" if value is None else str(value) if isinstance(value, Schedule) else value
            for name, value in table.items()
        }
    )


def as_json_text(kwargs: Mapping[str, Any]) -> str | None:
    """None if JSON would change them, as it does a tuple, or they are too long for the file."""
    with suppress(TypeError, ValueError):
        text = json.dumps(kwargs)
        if len(text) <= MAX_BYTES // 8 and to_json(json.loads(text)) == to_json(kwargs):
            return text
    return None


def read_config(path: Path) -> dict[str, Any]:
    """The settings in a file, by name and not yet validated. A key may be spelt with dashes."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise FileError(f"{path} is over {MAX_BYTES:,} bytes, too long for a config file.")
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Give a TOML file.") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error

    table = parse_toml(text, path)
    named = {key.replace("-", "_"): value for key, value in table.items()}
    if len(named) < len(table):
        raise FileError(f"{path} gives a setting twice, with dashes and without. Remove one.")
    return upgraded(named, path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """The table in the text of `path`. It is shallow enough to copy, print and store."""
    too_deep = f"{path} nests tables or lists over {MAX_DEPTH} deep. Flatten it."
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise FileError(too_deep) from None
    except ValueError as error:  # also for an integer of thousands of digits
        raise FileError(
            f'{path} is not valid TOML: {error}. Write lines such as gamma = 0.99 or steps = "1M".'
        ) from error
    if _is_deeper(table, MAX_DEPTH):
        raise FileError(too_deep)
    return table


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(part, levels - 1) for part in parts)


def upgraded(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """The settings of any format version, as this one would give the same run."""
    version = table.get("format_version", FORMAT_VERSION)
    named = {name: value for name, value in table.items() if name != "format_version"}
    if version not in range(1, FORMAT_VERSION + 1):
        raise FileError(
            f"{path} has format version {version!r}, and this Surefoot reads up to "
            f"{FORMAT_VERSION}. Upgrade Surefoot."
        )
    if version < 4 and named.get("preset") == "default":
        named["preset"] = "general"  # which that name stood for then
    algo = str(named.get("algo", "ppo"))
    for newer, settings in _NEW_IN.items():
        if newer > version:
            named = settings | _NEW_BY_ALGORITHM.get((newer, algo), {}) | named
    return named


FILE_KEYS = ("start_from", "eval_scenarios")
_OTHER_KEYS = ("env", "algo", "network", *FILE_KEYS)


def parse_table(table: Mapping[str, Any]) -> tuple[Algorithm, Network, dict[str, Any]]:
    """A table's algorithm, network and run settings. A key that is none of theirs is refused."""
    algorithm = ALGORITHMS[choice(*ALGORITHMS).read("algo", table.get("algo", "ppo"))]
    _refuse_unknown(table, algorithm)
    run = belonging_to(RunSettings, table)
    RunSettings(**run)
    return algorithm(**belonging_to(algorithm, table)), _network(table), run


def _network(table: Mapping[str, Any]) -> Network:
    """The network that the table names, or that alone has a setting which it gives."""
    if (name := table.get("network", "auto")) == "modules":
        raise SettingError("A network of your own modules can only be given in Python.")
    name = choice("auto", "mlp", "cnn", "entities", "recurrent").read("network", name)
    asked = {key: table[key] for key in network_declarations() if key in table}
    if name == "recurrent":
        name, asked["cell"] = "auto", Network(cell=asked.get("cell")).cell or Recurrent().cell
    every_kind: list[type[Network]] = [Network, *FROM_TEXT]
    kinds = [cls for cls in every_kind if name in ("auto", cls._name)]
    fitting = (cls for cls in kinds if asked.keys() <= declarations(cls).keys())
    nearest = max(kinds, key=lambda cls: len(asked.keys() & declarations(cls).keys()))
    return next(fitting, nearest)(**asked)


def _refuse_unknown(table: Mapping[str, Any], algorithm: type[Algorithm]) -> None:
    owners: list[type[Any]] = [RunSettings, algorithm, *FROM_TEXT]
    known = [*_OTHER_KEYS, *(name for cls in owners for name in declarations(cls))]
    unknown = [name for name in table if name not in known]
    if not unknown:
        return
    name = unknown[0]
    if others := [other for other, cls in ALGORITHMS.items() if name in declarations(cls)]:
        raise SettingError(
            f"{name} is a setting of {' and '.join(others)}, not of {algorithm._name}. Remove "
            f"it, or use --algo {others[0]}."
        )
    if name in ("out", "overwrite", "quiet", "ray", "hooks", "baseline"):
        raise SettingError(f"A config file cannot set {name}. Give --{name} as a flag.")
    if isinstance(table[name], dict):
        raise SettingError(f"A config file has no sections. Remove the line [{name}].")
    raise SettingError(f"The setting {name!r} is unknown. {suggestion(name, known)}")
