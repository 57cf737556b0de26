"""Fitting scenarios to an environment: which columns it reads, and which are only labels.

A column that has no effect would make an evaluation say nothing about its scenarios. So a trial
starts each of them, and a column that the environment does not take must look like a label.
"""

import difflib
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from surefoot.core.errors import EnvError, SettingError, suggestion
from surefoot.envs.checks import Scenario, seeded_reset
from surefoot.envs.compiled.base import CompiledEnv, annotated_fields
from surefoot.envs.factory import EnvFactory, unwrapped
from surefoot.envs.scenario_files import LABEL_MARK, Row, may_be_label
from surefoot.envs.vec_env import VecEnvAdapter
from surefoot.envs.wrappers import parts_of

_NUMBERED = re.compile(r"(.+)_(\d{1,9})", re.ASCII)


class Scenarios(NamedTuple):
    """For each scenario, what `reset` gets and what a report calls it."""

    options: Sequence[Scenario] = ()
    labels: Sequence[str] = ()


def fit_scenarios(rows: Sequence[Row], factory: EnvFactory) -> Scenarios:
    """The rows of `read_scenarios` as this environment takes them, or else an error."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    offered = [column for column in columns if not column.startswith(LABEL_MARK)]
    with factory.code.own_imports(), ExitStack() as stack:
        env = _one_env(factory, stack)
        fit = _fit_to_fields if _fields_of(env) else _fit_to_options
        options, unused = fit(env, rows, offered)
    shown = [name for name in columns if name in unused or may_be_label(name)]
    labels = [
        ", ".join(_label(name, row[name]) for name in shown if row.get(name) is not None)
        for row in rows
    ]
    return Scenarios(options, [label or f"scenario {i}" for i, label in enumerate(labels, 1)])


def field_names(factory: EnvFactory) -> Collection[str]:
    """What a scenario can set in a `CompiledEnv`. Any other environment has no fields."""
    with factory.code.own_imports(), ExitStack() as stack:
        return _fields_of(_one_env(factory, stack))


def leave_scenario(env: Any) -> None:
    """Put back the fields of a `CompiledEnv`, so that its next reset cannot undo a hook's call."""
    for part in parts_of(env):
        if isinstance(part, CompiledEnv):
            part._leave_scenario()


def _one_env(factory: EnvFactory, stack: ExitStack) -> Any:
    """A single one in this process, unless it is a vector environment of its own kind."""
    env = factory.open(stack, quiet=True)
    inner = unwrapped(env)
    if isinstance(inner, SyncVectorEnv):
        return inner.envs[0]
    if isinstance(inner, AsyncVectorEnv):
        return stack.enter_context(inner.env_fns[0]())
    return env


def _fields_of(env: Any) -> Collection[str]:
    inner = unwrapped(env)
    takes_fields = isinstance(inner, CompiledEnv) and type(inner).reset is CompiledEnv.reset
    return annotated_fields(inner) if takes_fields else ()


def _fit_to_fields(env: Any, rows: Sequence[Row], columns: list[str]) -> tuple[list[Row], set[str]]:
    """The options for a `CompiledEnv`, and the columns that they leave out."""
    fields, inner = _fields_of(env), unwrapped(env)
    series = _series_in([column for column in columns if column not in fields], columns)
    series = {name: own for name, own in series.items() if hasattr(inner, name)}
    joined = {column for own in series.values() for column in own}
    # A constant goes to `reset` too, which says how to make it a field.
    used = [name for name in columns if name in fields or _is_constant(inner, name)]
    unused = [name for name in columns if name not in used and name not in joined]
    _refuse_unless_labels(unused, rows, fields, f"{type(inner).__name__} has no field")
    if not (used or series):
        raise SettingError(
            f"No column of the scenarios is a field of {type(inner).__name__}, so they would have "
            f"no effect. Its fields are: {', '.join(fields)}."
        )
    options = _options_of(rows, used, series)
    try:
        for number, scenario in enumerate(options, 1):
            _try_reset(env, scenario, number)
    finally:
        leave_scenario(env)
    return options, set(unused)


def _is_constant(env: CompiledEnv, name: str) -> bool:
    return hasattr(env, name) and not (hasattr(CompiledEnv, name) or may_be_label(name))


def _fit_to_options(
    env: Any, rows: Sequence[Row], columns: list[str]
) -> tuple[list[Row], set[str]]:
    """The options for any other environment, and the columns that its `reset` does not read."""
    if isinstance(env, VecEnvAdapter):
        raise SettingError("rsl_rl's VecEnv has no options in its reset, so it takes no scenarios.")
    series, asked = _series_in(columns, columns), set[str]()
    is_kept = False
    for number, row in enumerate(rows, 1):
        lists = {name: own for name, own in series.items() if all(one in row for one in own)}
        own = {name: row[name] for name in columns if name in row}
        watched = _WatchedOptions(own, {n: [row[c] for c in lists[n]] for n in lists}, asked.add)
        _try_reset(env, watched, number)
        is_kept |= watched.is_kept()
    series = {name: own for name, own in series.items() if name in asked or is_kept}
    used = asked.union(*series.values())
    # What it keeps for later steps may be read at any time.
    unused = [] if is_kept else [name for name in columns if name not in used]
    if len(unused) == len(columns):
        wanted = f" It looks for: {', '.join(sorted(map(str, asked)))}." if asked else ""
        raise SettingError(
            f"The environment's reset reads nothing of the scenarios, so they would have no effect."
            f"{wanted} Each scenario comes as the dict `options`, in reset(seed, options)."
        )
    missed = [name for name in asked if isinstance(name, str) and name not in columns]
    _refuse_unless_labels(unused, rows, missed, "The environment's reset never reads the option")
    return _options_of(rows, columns, series), set(unused)


def _try_reset(env: Any, scenario: Scenario, number: int) -> None:
    try:
        seeded_reset(env, number - 1, scenario)
    except EnvError as error:
        raise EnvError(f"In scenario {number}: {error}") from error


def _series_in(candidates: list[str], columns: list[str]) -> dict[str, list[str]]:
    """Such as {"price": ["price_0", "price_1"]}, for columns that are numbered from 0 or 1."""
    numbered: dict[str, dict[int, str]] = {}
    for column in candidates:
        if (match := _NUMBERED.fullmatch(column)) and match[1] not in columns:
            numbered.setdefault(match[1], {})[int(match[2])] = column
    return {
        name: [own[index] for index in sorted(own)]
        for name, own in numbered.items()
        if min(own) <= 1 and max(own) - min(own) + 1 == len(own)
    }


def _options_of(rows: Sequence[Row], columns: list[str], series: dict[str, list[str]]) -> list[Row]:
    options = []
    for number, row in enumerate(rows, 1):
        scenario = {name: row[name] for name in columns if name in row}
        for name, own in series.items():
            missing = [column for column in own if column not in row]
            if not missing:
                scenario[name] = [row[column] for column in own]
            elif len(missing) < len(own):
                raise SettingError(
                    f"Scenario {number} has no {missing[0]}. Give all of {own[0]} to {own[-1]}."
                )
        options.append(scenario)
    return options


def _refuse_unless_labels(
    unused: list[str], rows: Sequence[Row], known: Collection[str], fault: str
) -> None:
    """A label has a label's name or holds text, and is not nearly one of the `known` names."""
    lower_case = [name.lower() for name in known]
    for column in unused:
        is_text = all(isinstance(row.get(column), str | None) for row in rows)
        is_near = difflib.get_close_matches(column.lower(), lower_case, cutoff=0.8)
        if may_be_label(column) or (is_text and not is_near):
            continue
        numbered = _NUMBERED.fullmatch(column)
        if numbered and numbered[1] in known:
            hint = f"To give {numbered[1]}, number its columns from 0 or 1, and leave none out."
        else:
            hint = suggestion(numbered[1] if numbered else column, known, "Check its spelling.")
        raise SettingError(
            f"{fault} {column!r}, so that column of the scenarios would have no effect. {hint} If "
            f"it is only a label, name it {LABEL_MARK}{column}."
        )


def _label(column: str, value: Any) -> str:
    return value if isinstance(value, str) else f"{column.removeprefix(LABEL_MARK)} {value}"


class _WatchedOptions(dict[str, Any]):
    """Tells `note` of each key that is looked up. To go through it counts as reading all.

    `lists` are joined columns, which only a look-up by name finds.
    """

    def __init__(self, own: Row, lists: Mapping[str, Any], note: Callable[[str], None]) -> None:
        super().__init__(own)
        self._lists, self._note = lists, note
        self._copies: list[weakref.ref[Any]] = []

    def is_kept(self) -> bool:
        """Whether the environment still holds the copy that it was given."""
        return any(copy() is not None for copy in self._copies)

    def __deepcopy__(self, memo: Any) -> "_WatchedOptions":
        own = deepcopy(dict(super().items()))
        copy = _WatchedOptions(own, deepcopy(self._lists), self._note)
        copy._copies = self._copies
        self._copies.append(weakref.ref(copy))
        return copy

    def copy(self) -> "_WatchedOptions":
        return deepcopy(self)

    def __contains__(self, key: Any) -> bool:
        self._note(key)
        return super().__contains__(key) or key in self._lists

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return self._lists[key] if key in self._lists else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self._note(key)
        return self._lists[key] if key in self._lists else super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else super().setdefault(key, default)

    def __iter__(self) -> Iterator[str]:
        for key in super().__iter__():
            self._note(key)
            yield key

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()

    def values(self) -> Any:
        return {key: self[key] for key in self}.values()
