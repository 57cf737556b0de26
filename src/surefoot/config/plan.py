"""From what a user gave to all that a run starts with. Every refusal comes before any work."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from surefoot.algorithms import Algorithm
from surefoot.algorithms.base import OffPolicy
from surefoot.config.critic_entries import network_to_start_from, with_critic_entries
from surefoot.config.environments import choose_form, make_validation, try_training_env
from surefoot.config.first_policy import first_policy
from surefoot.config.info_trial import check_info_keys
from surefoot.config.opponents import Opponents
from surefoot.config.presets import preset_named
from surefoot.config.run import Config, RunSettings, resolve
from surefoot.config.teams import (
    first_team_policy,
    settle_opponents,
    with_code_of,
    without_team_inputs,
)
from surefoot.config.validation import Validation, completed, with_episode_count
from surefoot.core import settings
from surefoot.core.errors import SettingError
from surefoot.engines.backend import Backend, choose_backend
from surefoot.engines.networks import CNN, MLP, Entities, Modules, Network, Recurrent, is_module
from surefoot.envs.code_digest import digest_of
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.probe import EnvInfo
from surefoot.envs.scenario_files import Row
from surefoot.envs.vec_env import CRITIC_GROUP
from surefoot.policy.any_rows import fitted_to_rows, with_rows
from surefoot.policy.env_spec import parse
from surefoot.policy.state import PolicyState
from surefoot.policy.teams import check_roster
from surefoot.spaces.observations import height_and_width, is_image
from surefoot.spaces.tree import leaves_of
from surefoot.workers.players import Player

LEAST_SIDE_FOR_CNN = 16


class Plan(NamedTuple):
    """A run that is ready to start."""

    config: Config
    factory: EnvFactory
    validation: Validation
    backend: Backend
    policy: PolicyState
    has_trained_policy: bool
    most_workers: int  # among which its environments can be shared
    env_form: str  # how its environments are stepped, in words
    time_limit: int | None  # as the environment declares it
    has_tasks_gamma: bool  # whether γ is the preset's exception for this task
    env_title: str  # what tells its environment from another run's, in a plot
    opponents: Opponents
    task: str  # for a run with a replay, a digest of what decides its environment's behaviour


def as_network(network: object) -> Network:
    """A `network` argument as settings. A bare module is a trunk."""
    if network is None:
        return Network()
    if is_module(network):
        return Modules(trunk=network)
    if isinstance(network, Recurrent):
        kind = Network if network.trunk is None else Modules
        return kind(**settings.belonging_to(kind, settings.given(network) | {"cell": network.cell}))
    if not isinstance(network, Network):
        raise SettingError(
            "network must be surefoot.MLP(), surefoot.CNN(), surefoot.Recurrent(), "
            f"surefoot.Entities(...), surefoot.Modules(...) or an instance of torch.nn.Module, "
            f"not {network!r}."
        )
    return network


def make_plan(
    env: EnvLike,
    eval_env: EnvLike | None,
    given: Mapping[str, Any],
    algorithm: Algorithm,
    network: object,
    start: PolicyState | None = None,
    *,
    resuming: bool = False,
    stays_in_python: bool = False,
    scenarios: Sequence[Row] = (),
    baseline: Player | None = None,
    opponents: Opponents | None = None,
) -> Plan:
    """Look at the environment, resolve the settings and make a policy, or fit `start` to them.

    With `resuming`, `start` is a stored run's policy, and that run goes on as it was. With
    `stays_in_python`, its environments are not compiled even if they could be. `scenarios` and
    `baseline` are for its evaluations. Without `opponents`, the environment decides on those.
    """
    asked = as_network(network)
    resumed = start if resuming else None
    given = with_episode_count(given, scenarios)
    is_unevaluated = "eval_every" in given and not RunSettings(**given).eval_every
    factory, env_info, given = try_training_env(env, eval_env, given, algorithm, resumed)
    algorithm._check_env(env_info.action_space, has_agents=env_info.roster is not None)
    # Before any trial, which may change what an environment keeps in globals.
    task = _digest_task(env, factory, env_info) if isinstance(algorithm, OffPolicy) else ""
    given, opponents = settle_opponents(given, opponents, env_info, factory)
    factory = with_code_of(opponents, factory)
    if baseline and RunSettings(**given).has_opponents:
        raise SettingError(
            "A return says little in a game between rivals, and so does a baseline's. Give it as "
            "an anchor: opponents=surefoot.SelfPlay(anchors=[...]), or --opponents self,rule.py:f."
        )
    if is_unevaluated:  # To choose how to act, the run would have to evaluate.
        given = {"deterministic": start.deterministic if start else True, **given}
    if start is None:
        asked = _choose_network(_with_critic_group(asked, env_info), env_info)
        asked = _with_declared_symmetry(asked, env_info, factory.label)
    elif start.team:
        asked = without_team_inputs(start.architecture.network)
    elif not resuming:
        start = _with_rows_of_run(start, asked, env_info)
        asked = network_to_start_from(start, asked, env_info)
    config = resolve(given, algorithm, asked, env_info)
    if isinstance(asked, Entities) and config.run.frame_stack > 1:
        raise SettingError(
            "Entities cannot use frame_stack: the order of the rows has no meaning, so nothing "
            "says which row of one frame is which of the next. Remove it, and put an entity's "
            "history among its features."
        )
    backend = choose_backend(config.network, config.run.engine, config.run.device)
    trust_bounds = "rescale_actions" in given
    if start:
        check_roster(start, factory.label, env_info.roster)
    if env_info.roster:
        policy = first_team_policy(config, env_info, factory, opponents, start, trust_bounds)
    else:
        if start and not resuming:
            start = with_critic_entries(start, config, env_info, factory.label)
        policy = first_policy(config, env_info, factory, start, trust_bounds=trust_bounds)
    factory, env_form = choose_form(
        factory, env_info, config.run, policy, stays_in_python, opponents
    )
    if not resuming:
        check_info_keys(factory, env_info, config.run, policy)
    validation = make_validation(
        factory,
        eval_env,
        config.run,
        policy,
        is_new=not resuming,
        stays_in_python=stays_in_python,
        opponents=opponents,
    )
    exceptions = preset_named(config.run.preset).exceptions_for(algorithm._name, env_info.module)
    has_tasks_gamma = "gamma" in exceptions and "gamma" not in settings.given(algorithm)
    return Plan(
        config=config,
        factory=factory,
        validation=completed(validation, scenarios, baseline),
        backend=backend,
        policy=policy,
        has_trained_policy=start is not None,
        most_workers=1 if env_info.vector_size else config.run.n_envs,
        env_form=env_form,
        time_limit=env_info.time_limit,
        has_tasks_gamma=has_tasks_gamma,
        env_title=_title_of(factory, env_info),
        opponents=opponents,
        task=task,
    )


def _with_rows_of_run(start: PolicyState, asked: Network, env_info: EnvInfo) -> PolicyState:
    """A policy for sets, with as many rows as this run has."""
    max_rows = getattr(asked, "max_rows", None)
    if max_rows and getattr(start.architecture.network, "max_rows", None):
        start = with_rows(start, max_rows)
    return fitted_to_rows(start, env_info)


def _with_critic_group(network: Network, env_info: EnvInfo) -> Network:
    """A `VecEnv`'s critic group is `critic_only`, unless the user has said what is."""
    groups, given = getattr(env_info.observation_space, "spaces", ()), settings.given(network)
    if not env_info.is_vec_env or "critic_only" in given or len(groups) < 2:
        return network
    if len(others := [name for name in groups if name != CRITIC_GROUP]) > 1:
        warnings.warn(
            f"The actor reads the observation groups {', '.join(others)}. Name all that it may not "
            "see in the network's critic_only, or give critic_only=() for none.",
            stacklevel=4,
        )
    if CRITIC_GROUP not in groups:
        return network
    return type(network)(**given, critic_only=(CRITIC_GROUP,))


def _with_declared_symmetry(network: Network, env_info: EnvInfo, label: str) -> Network:
    """The environment's symmetry, unless the user has given one, or None."""
    given = settings.given(network)
    if env_info.symmetry is None or "symmetry" in given:
        return network
    try:
        return type(network)(**given, symmetry=env_info.symmetry)
    except SettingError as error:
        raise SettingError(
            f"{label} has an attribute symmetry, which a run uses unless it is given symmetry=None "
            f"(--symmetry none). It cannot be used here: {error}"
        ) from None


def _choose_network(network: Network, env_info: EnvInfo) -> Network:
    """The network that was asked for, or else the kind that suits the observations."""
    if type(network) is not Network:
        return network
    leaves = leaves_of(env_info.observation_space, "observation")
    sides = [min(height_and_width(leaf.shape)) for leaf in leaves if is_image(leaf.space)]
    kind = CNN if max(sides, default=0) >= LEAST_SIDE_FOR_CNN else MLP
    return kind(**settings.given(network))


def _title_of(factory: EnvFactory, env_info: EnvInfo) -> str:
    """A function's name is not enough, since a script's `make_env` may make any environment."""
    if factory.is_instance or factory.label == env_info.kind:
        return env_info.kind
    return factory.env_id or f"{env_info.kind} from {factory.label}"


def _digest_task(env: EnvLike, factory: EnvFactory, env_info: EnvInfo) -> str:
    """A user's file may be named by another path, so only its code counts."""
    maker = None if factory.env_id or factory.is_instance else env
    wrappers = [text for text in factory.wrapping.wrappers if not parse(text).module]
    return digest_of(
        env_info.kind, env_info.classes, maker, wrappers, factory.kwargs, env_info.time_limit
    )
