"""What a run's evaluations have besides their environment: scenarios, and a baseline."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from surefoot.config.run import EPISODES
from surefoot.core.errors import SettingError
from surefoot.envs.calls import EnvCall
from surefoot.envs.checks import Scenario
from surefoot.envs.factory import EnvFactory
from surefoot.envs.probe import EnvInfo
from surefoot.envs.scenario_files import Row
from surefoot.envs.scenarios import fit_scenarios
from surefoot.policy.any_rows import fitted_to_rows
from surefoot.policy.state import PolicyState
from surefoot.rollout.collector import Episodes
from surefoot.workers.players import Player, play_baseline


class Validation(NamedTuple):
    """How a run is evaluated. With no `factory`, it is not."""

    factory: EnvFactory | None = None
    env_info: EnvInfo | None = None  # of that factory, unless it is the training one
    rows: Sequence[Row] = ()  # the scenarios as they were read, for the checkpoint
    scenarios: Sequence[Scenario] = ()  # as the environment takes them
    baseline: Player | None = None

    def episodes(self, seeds: Sequence[int], deterministic: bool, cap: int | None) -> Episodes:
        """With more seeds than scenarios, those repeat."""
        count = len(self.scenarios)
        scenarios = [self.scenarios[i % count] for i in range(len(seeds))] if count else []
        return Episodes(seeds, deterministic, cap, scenarios)

    def fitted(self, policy: PolicyState) -> PolicyState:
        """A policy for sets may be evaluated on another number of rows than it trains on."""
        return fitted_to_rows(policy, self.env_info) if self.env_info else policy

    def baseline_returns(self, until: Episodes, calls: Sequence[EnvCall]) -> tuple[float, ...]:
        """In an environment that has had those of a run's calls that evaluation gets."""
        assert self.baseline is not None
        assert self.factory is not None
        own = [call for call in calls if call.evaluation and not self.factory.is_instance]
        played = play_baseline(self.baseline, self.factory, until, own)
        return tuple(episode.total_reward for episode in played)


NO_VALIDATION = Validation()


def with_episode_count(given: Mapping[str, Any], rows: Sequence[Row]) -> Mapping[str, Any]:
    """The run's settings, with one evaluation episode for each scenario."""
    if not rows:
        return given
    asked = given.get("eval_episodes", "auto")
    if asked != "auto" and EPISODES.read("eval_episodes", asked) != len(rows):
        raise SettingError(
            f"An evaluation plays each of the {len(rows):,} eval_scenarios once, so leave out "
            "eval_episodes."
        )
    return {**given, "eval_episodes": len(rows)}


def completed(validation: Validation, rows: Sequence[Row], baseline: Player | None) -> Validation:
    """With scenarios and a baseline. A trial refuses those that do not fit the environment."""
    if validation.factory is None:
        if rows or baseline:
            raise SettingError(
                f"{'eval_scenarios' if rows else 'baseline'} is for evaluations, and this run has "
                "none. Remove it, or set eval_every, and for a ready Env also eval_env."
            )
        return validation
    scenarios = fit_scenarios(rows, validation.factory).options if rows else ()
    validation = validation._replace(rows=rows, scenarios=scenarios, baseline=baseline)
    if baseline:
        validation.baseline_returns(validation.episodes([0], deterministic=True, cap=1), ())
    return validation
