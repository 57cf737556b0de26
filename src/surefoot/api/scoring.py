"""What `evaluate` does with its checked arguments: a policy, its baseline, its limits, a sweep."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from surefoot.config.run import EPISODES, SEED
from surefoot.core.errors import SettingError, SurefootError
from surefoot.core.validators import Validator
from surefoot.envs.factory import EnvFactory
from surefoot.envs.scenario_files import Row, value_of_cell
from surefoot.envs.scenarios import Scenarios, field_names, fit_scenarios
from surefoot.policy.policy import state_of
from surefoot.report.verdict import verdict_of
from surefoot.rollout.collector import Episodes
from surefoot.rollout.estimates import check_limit
from surefoot.rollout.evaluation import Evaluation, SweepPoint, summarise
from surefoot.rollout.matches import outcomes_by_side, with_groups
from surefoot.workers.players import Player, Show, play, play_baseline

MOST_SWEPT_VALUES = 1_000


def _to_sweep(value: Any) -> dict[str, list[Any]]:
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, Mapping):
        pairs = list(map(_name_and_values, value))
        if len(value := dict(pairs)) < len(pairs):
            raise SettingError("Give each name once.")
    sweep = {}
    for name, values in value.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        if not (isinstance(name, str) and name and is_list):
            raise TypeError
        sweep[name] = values.tolist() if hasattr(values, "tolist") else list(values)
        if not 0 < len(sweep[name]) <= MOST_SWEPT_VALUES:
            raise SettingError(f"Give {name} from 1 to {MOST_SWEPT_VALUES:,} values.")
    return sweep


def _name_and_values(text: str) -> tuple[str, list[Any]]:
    """The values of mass=4,6,8 are JSON, or else words."""
    name, values = str(text).split("=", 1)
    try:
        return name.strip(), json.loads(f"[{values}]")
    except ValueError:
        words = [word.strip() for word in values.split(",") if word.strip()]
        return name.strip(), list(map(value_of_cell, words))


SWEEP = Validator('values for each name, as in {"mass": [4, 6, 8]} or mass=4,6,8', _to_sweep)


def episode_seeds(episodes: Any, seed: Any, rows: Sequence[Row], *, default: int) -> range:
    """One for each scenario, if there are any."""
    count = (len(rows) or default) if episodes is None else EPISODES.read("episodes", episodes)
    if rows and count != len(rows):
        raise SettingError(
            f"Each of the {len(rows):,} scenarios is played once, so leave out episodes. To play "
            "one more often, repeat its row."
        )
    first = SEED.read("seed", seed)
    return range(first, first + count)


class Scoring(NamedTuple):
    """Who plays which episodes, and what is asked of them."""

    player: Player
    factory: EnvFactory
    until: Episodes  # without its scenarios
    rows: Sequence[Row] = ()  # the scenarios, as they were read
    baseline: Player | None = None
    limits: Mapping[str, float] = {}
    known_keys: Sequence[str] = ()  # of limits, which the environment has reported before
    against: Player | None = None  # the opponent, in a game


def score(scoring: Scoring, show: Show | None = None) -> Evaluation:
    """Play the episodes in the factory's environment, or in what `show` makes of it."""
    player, factory, until, rows, baseline, limits, known_keys, against = scoring
    scenarios = fit_scenarios(rows, factory) if rows else Scenarios()
    until = until._replace(scenarios=scenarios.options)
    logging = replace(factory, info_keys=tuple(dict.fromkeys([*factory.info_keys, *limits])))

    played = [play(player, logging, until, show=show, against=against)]
    if baseline:  # An endless episode must be as long for both.
        cap = until.max_steps or next((one.length for one in played[0] if one.capped), None)
        played.append(
            play_baseline(baseline, logging, until._replace(max_steps=cap), against=against)
        )
    results = [summarise(episodes, until.max_steps, factory.info_keys) for episodes in played]
    for i, (own, episodes) in enumerate(zip((player, baseline), played, strict=False)):
        if against:
            results[i] = replace(results[i], outcomes={against.name: outcomes_by_side(episodes)})
        elif policy := own and (own.policy or player.policy):
            results[i] = with_groups(results[i], episodes, state_of(policy).team)

    # A key that only one of them has met is known, and the other's sums are 0.
    reported = {*known_keys, *(name for name in limits for own in results if own.has_info(name))}

    def completed(result: Evaluation) -> Evaluation:
        checks = {
            name: check_limit(limit, result.sums(name), is_reported=name in reported)
            for name, limit in limits.items()
        }
        seeds, labels = list(until.seeds), list(scenarios.labels)
        return replace(result, seeds=seeds, labels=labels, limits=checks)

    whole = replace(completed(results[0]), baseline=completed(results[1]) if baseline else None)
    return replace(whole, verdict=verdict_of(whole))


def reported_limits(evaluation: Evaluation) -> list[str]:
    """The names of those that could be checked."""
    return [name for name, check in evaluation.limits.items() if check.status != "absent"]


def sweep_values(scoring: Scoring, name: str, values: Sequence[Any]) -> list[SweepPoint]:
    """Score the same episodes with each value.

    It replaces a column of the scenarios, or joins them as a field, so that `start` cannot
    overwrite it unnoticed. Any other name is one of the environment's arguments.
    """
    factory, rows = scoring.factory, scoring.rows or [{}] * len(scoring.until.seeds)
    in_scenarios = any(name in row for row in rows) or name in field_names(factory)
    if factory.is_instance and not in_scenarios:
        raise SettingError(f"A sweep cannot change {name} in a ready Env. Give an id or a factory.")
    points = []
    for value in values:
        changed = scoring
        if in_scenarios:
            changed = changed._replace(rows=[row | {name: value} for row in rows])
        if name in factory.kwargs or not in_scenarios:
            kwargs = factory.kwargs | {name: value}
            changed = changed._replace(factory=replace(factory, kwargs=kwargs))
        try:
            points.append(SweepPoint(name, value, score(changed)))
        except SurefootError as error:
            error.args = (f"In the sweep, with {name}={value!r}: {error}",)
            raise
    if len(points) > 1 and len({tuple(point.evaluation.returns) for point in points}) == 1:
        warnings.warn(
            f"Every value of {name} gave the same returns. Check that the environment uses it.",
            stacklevel=3,
        )
    return points
