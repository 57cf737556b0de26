"""Playing a policy or a user's function in this process, alone or as another's baseline."""

import os
import re
import reprlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from surefoot.core.errors import SettingError
from surefoot.core.files import PathLike
from surefoot.engines.backend import make_architecture
from surefoot.engines.networks import MLP
from surefoot.envs.calls import EnvCall, repeat_call
from surefoot.envs.factory import EnvFactory
from surefoot.envs.probe import EnvInfo, agent_info, check_spaces, makes_vector, probe, spaces_of
from surefoot.envs.teams import roster_of
from surefoot.envs.user_code import UserCode, attribute_of, find_code
from surefoot.envs.wrappers import ConcatenateFrames, wrap
from surefoot.policy.actor import Actor
from surefoot.policy.env_spec import NO_WRAPPERS, WrapperSpec
from surefoot.policy.function import ControllerActor, takes_masks
from surefoot.policy.policy import Policy, actor_of, fitted_to_spaces, state_of
from surefoot.policy.state import Behaviour, PolicyState, Rival
from surefoot.policy.team_actor import TeamActor
from surefoot.policy.teams import check_roster, joined
from surefoot.rollout.collector import Episodes
from surefoot.rollout.evaluation import Episode, Evaluator, Play, replay_if_long
from surefoot.rollout.matches import play_match
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.entities import FunctionLayout
from surefoot.spaces.observations import ObservationLayout
from surefoot.spaces.teams import arrange_team, network_space

Show = Callable[[Any, ExitStack], Any]  # from an open environment to the one to play in

_NAMES_FUNCTION = re.compile(r"(.+\.py|[^\W\d][\w.]*):(\w+)")
_OBSERVATION_WRAPPERS = (
    gym.ObservationWrapper,
    gym.wrappers.FrameStackObservation,
    ConcatenateFrames,
)


class Player(NamedTuple):
    """A policy, a function of the observation, or a class with such a function for each episode."""

    acts: Policy | Callable[..., Any]
    role: str  # "policy", "baseline" or "opponent", for messages
    name: str  # for a report
    code: UserCode = UserCode()
    is_named: bool = False  # whether it can be read again from its name

    @property
    def policy(self) -> Policy | None:
        return self.acts if isinstance(self.acts, Policy) else None

    @property
    def rival(self) -> Rival:
        """What acts for it as an opponent."""
        return state_of(self.acts) if isinstance(self.acts, Policy) else self.acts


PlayerLike = Policy | Callable[..., Any] | PathLike | Player


def read_player(role: str, given: object, load: Callable[[PathLike], Policy]) -> Player:
    """A `policy` or `baseline` argument. `load` reads a policy file or a run folder."""
    if isinstance(given, Player):
        return given
    if isinstance(given, Policy):
        return Player(given, role, "a trained policy")
    if callable(given):
        return Player(given, role, getattr(given, "__qualname__", type(given).__name__))
    if not isinstance(given, str | os.PathLike):
        raise SettingError(
            f"{role} must be a Policy or its path, or a function from an observation to an action, "
            f"not {reprlib.repr(given)}."
        )
    text = str(given)
    if text.endswith(".py"):
        raise SettingError(f"Name the function in that file too, as in {text}:rule.")
    if (named := _NAMES_FUNCTION.fullmatch(text)) and not os.path.exists(text):  # noqa: PTH110
        code = find_code([named[1]])
        try:
            module = code.module(named[1])
        except ImportError as error:
            raise SettingError(
                f"Cannot import the {role} {text}: {error}. Write it as in rule.py:{named[2]}."
            ) from error
        return Player(attribute_of(module, named[2], named[1]), role, text, code, is_named=True)
    return Player(load(given), role, str(Path(text)), is_named=True)


def play(
    player: Player,
    factory: EnvFactory,
    until: Episodes,
    calls: Sequence[EnvCall] = (),
    show: Show | None = None,
    against: Player | None = None,
) -> list[Episode]:
    """The episodes, in the Python form of one new environment that has had these calls.

    `against` is an opponent, which plays all sides but one.
    """
    factory = replace(factory, compiled=False)
    with player.code.own_imports(), factory.code.own_imports(), ExitStack() as stack:
        actor = _actor_of(player, factory)
        made = factory.open(stack, quiet=player.role == "baseline" or not player.policy)
        check_roster(actor.behaviour.policy, factory.label, roster := roster_of(made))
        if roster is None:
            spaces = spaces_of(made, factory)
            if player.policy:
                actor = actor_of(fitted_to_spaces(player.policy, spaces))
            check_spaces(actor.behaviour.policy, factory.label, spaces)
        evaluator = Evaluator(factory, [show(made, stack) if show else made])
        for call in calls:
            repeat_call(evaluator.collector.call, call)
        play_all: Play = partial(evaluator.play, actor)
        if against:
            stack.enter_context(against.code.own_imports())
            play_all = _match_against(against, actor, evaluator, factory.label)
        episodes = play_all(until)
        if show:  # Nobody should watch an episode twice.
            return episodes
        return replay_if_long(play_all, until, episodes, actor.behaviour.policy.longest_episode)[0]


def _match_against(against: Player, actor: Actor, evaluator: Evaluator, label: str) -> Play:
    if not isinstance(actor, TeamActor) or len(actor.layout.team.sides) < 2:
        raise SettingError(f"against is for several agents, and {label} has one. Give a baseline.")
    if against.policy:
        where = f"{label}, in which {against.name} is to be the opponent,"
        check_roster(state_of(against.policy), where, roster_of(evaluator.envs[0]))

    def play_side(behaviour: Behaviour, until: Episodes) -> list[Episode]:
        return evaluator.play(actor.with_behaviour(behaviour), until)

    return partial(play_match, play_side, actor.behaviour.policy, against.rival)


def random_team(info: EnvInfo) -> Behaviour:
    """A small policy for an environment's agents, which acts at random."""
    assert info.roster is not None
    team = arrange_team(info.roster, {}, central_critic=False, are_rivals=False)
    groups = []
    for group in team.groups:
        own = agent_info(info, group.agents[0], wants_masks=True)
        observations = ObservationLayout(network_space(team, group, info.roster))
        actions = ActionLayout(own.action_space, rescale=True).with_masks(own.masked, own.mask_key)
        network = MLP(actor_layers=(), critic_layers=())
        architecture = make_architecture(network, observations, actions)
        zeros = np.zeros(architecture.size, np.float32)
        groups.append(
            PolicyState(
                observations, actions, architecture, zeros, {}, None, 1.0, None, NO_WRAPPERS
            )
        )
    return Behaviour(joined(team, groups))


def play_baseline(
    baseline: Player,
    factory: EnvFactory,
    until: Episodes,
    calls: Sequence[EnvCall] = (),
    against: Player | None = None,
) -> list[Episode]:
    """The episodes that a policy plays in `factory`, in the same task but without its encoding.

    A function gets the environment's own observations and actions. Another policy gets those that
    it was trained with, and samples its actions if it says so.
    """
    if baseline.policy:
        until = until._replace(deterministic=baseline.policy.deterministic)
    return play(
        baseline,
        replace(factory, wrapping=_wrapping_of(baseline, factory)),
        until,
        calls,
        against=against,
    )


def _wrapping_of(baseline: Player, factory: EnvFactory) -> WrapperSpec:
    task = _task_wrappers(factory, factory.wrapping.wrappers)
    if baseline.policy is None:
        return WrapperSpec(task)
    if makes_vector(factory):
        return NO_WRAPPERS
    own = state_of(baseline.policy).wrapping
    # No file may make us import a module that the user has not named.
    is_trusted = set(own.imports) <= set(factory.wrapping.imports)
    if is_trusted and _task_wrappers(factory, own.wrappers) == task:
        return own
    return own._replace(wrappers=factory.wrapping.wrappers)


def _actor_of(player: Player, factory: EnvFactory) -> Actor:
    if isinstance(player.acts, Policy):
        return actor_of(player.acts)
    found = probe(factory, needs_copies=False, wants_masks=takes_masks(player.acts))
    if found.roster:
        return TeamActor(random_team(found), function=player.acts, role=player.role)
    observations = FunctionLayout(found.observation_space, images=True)
    actions = ActionLayout(found.action_space, rescale=False)
    actions = actions.with_masks(found.masked, found.mask_key)
    return ControllerActor(player.acts, observations, actions, player.role)


def _task_wrappers(factory: EnvFactory, wrappers: tuple[str, ...]) -> tuple[str, ...]:
    """Those that belong to the task, such as a time limit, noise or another reward.

    An observation or action wrapper that changes its space only encodes the task for a policy. So
    do the later ones of its kind, which work on what it gives.
    """
    if not wrappers:
        return ()
    kept = []
    with factory.code.own_imports(), ExitStack() as stack:
        bare = env = replace(factory, wrapping=NO_WRAPPERS).open(stack, quiet=True)
        for text in wrappers:
            env = wrap(env, WrapperSpec((text,)), factory.code)
            if isinstance(env, _OBSERVATION_WRAPPERS):
                is_encoding = env.observation_space != bare.observation_space
            else:
                is_encoding = isinstance(env, gym.ActionWrapper) and (
                    env.action_space != bare.action_space
                )
            if not is_encoding:
                kept.append(text)
    return tuple(kept)
