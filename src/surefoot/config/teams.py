"""Planning a run with several agents: their opponents, and each group's first policy."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from surefoot.config.first_policy import first_policy
from surefoot.config.game_trial import GameTrial
from surefoot.config.opponents import AUTO, NONE, SELF, Opponents
from surefoot.config.run import Config, RunSettings
from surefoot.core import settings
from surefoot.core.errors import EnvError, SettingError
from surefoot.engines.networks import Network
from surefoot.envs.factory import EnvFactory
from surefoot.envs.probe import EnvInfo, agent_info
from surefoot.envs.user_code import UserCode
from surefoot.policy.state import PolicyState
from surefoot.policy.teams import check_roster, groups_of, joined
from surefoot.spaces.teams import OWN_KEY, STATE_KEY, Group, Team, arrange_team, network_space


def settle_opponents(
    given: Mapping[str, Any], asked: Opponents | None, env_info: EnvInfo, factory: EnvFactory
) -> tuple[Mapping[str, Any], Opponents]:
    """The settings and the opponents. Random play decides what the user has left open."""
    run = RunSettings(**given)
    if env_info.roster is None:
        unused = {"opponents": asked and asked.text != NONE, "groups": run.groups}
        if name := next((name for name in unused if unused[name]), None):
            raise SettingError(f"{name} is for several agents, and {factory.label} has one.")
        return {**given, "opponents": NONE}, Opponents()

    trial = cache(partial(GameTrial, env_info, factory))
    if asked is None:
        is_open = run.opponents == AUTO and len(env_info.roster.names) > 1
        asked = Opponents(trial().shows_rivals() if is_open else run.opponents == SELF)
    given = {**given, "opponents": asked.text}
    if asked.text != NONE and run.deterministic == AUTO:
        # Where it has to guess, an opponent could exploit a policy that did not sample.
        given["deterministic"] = not trial().shows_guessing()
    return given, asked


def with_code_of(opponents: Opponents, factory: EnvFactory) -> EnvFactory:
    """Workers run a factory's files, and so find the functions that the opponents' files define."""
    code = factory.code
    for own in (anchor.code for anchor in opponents.anchors):
        code = UserCode(
            {**code.files, **own.files}, tuple(dict.fromkeys(code.folders + own.folders))
        )
    return replace(factory, code=code)


def without_team_inputs(network: Network) -> Network:
    """A group's network, as the user gave it."""
    return replace(
        network, critic_only=tuple(key for key in network.critic_only if key != STATE_KEY)
    )


def first_team_policy(
    config: Config,
    env_info: EnvInfo,
    factory: EnvFactory,
    opponents: Opponents,
    start: PolicyState | None,
    trust_bounds: bool,
) -> PolicyState:
    """`first_policy` for each group. A trained policy keeps its groups and what its critics see."""
    roster, run = env_info.roster, config.run
    assert roster is not None
    are_rivals, starts = run.has_opponents, groups_of(start) if start else []
    if start:
        assert start.team is not None
        team = start.team._replace(are_rivals=are_rivals)
    else:
        # A trunk that the critic shares would show its inputs to the actor.
        is_central = run.central_critic and not config.network._shared
        team = arrange_team(roster, run.groups, central_critic=is_central, are_rivals=are_rivals)
    if are_rivals and len(team.sides) < 2:
        raise SettingError(f"opponents needs several agents, and {factory.label} has only one.")
    for name, rival in opponents.rivals().items():
        if isinstance(rival, PolicyState):
            check_roster(rival, f"{factory.label}, in which {name} is to be an opponent,", roster)

    groups = []
    for index, group in enumerate(team.groups):
        own = agent_info(env_info, group.agents[0], wants_masks=run.action_masks)
        own = own._replace(observation_space=network_space(team, group, roster))
        if start and not starts[index].observations.accepts(own.observation_space):
            raise EnvError(
                f"The policy's critic read another state than {factory.label} gives. Use the "
                "environment and the env_kwargs that it was trained with."
            )
        own_config = replace(config, network=_network_of(config.network, team, group, own))
        trained = starts[index] if start else None
        groups.append(first_policy(own_config, own, factory, trained, trust_bounds=trust_bounds))
    hidden = {key for own in groups for key in own.architecture.network.critic_only}
    if not start and (absent := set(config.network.critic_only) - hidden):
        raise SettingError(f"critic_only names {min(absent)!r}, which no agent's observation has.")
    return joined(team, groups)


def _network_of(network: Network, team: Team, group: Group, info: EnvInfo) -> Network:
    """With the team's state for the critic alone, and the user's settings for the wrapped space."""
    entries = getattr(info.observation_space, "spaces", ())
    hidden = tuple(key for key in (*network.critic_only, STATE_KEY) if key in entries)
    changes: dict[str, Any] = {"critic_only": hidden}
    if group.is_wrapped and network.symmetry:
        maps = json.loads(network.symmetry)
        changes["symmetry"] = maps | {"observation": {OWN_KEY: maps["observation"]}}
    if group.is_wrapped and getattr(network, "rows", OWN_KEY) is None:
        changes["rows"] = OWN_KEY
    return type(network)(**settings.values(network) | changes)
