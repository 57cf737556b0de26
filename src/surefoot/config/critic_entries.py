"""Fitting a trained policy to a run in which the entries that only the critic sees have changed."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from surefoot.config.first_policy import make_initial_policy, value_scale_for
from surefoot.config.run import Config
from surefoot.core import settings
from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.engines.architecture import ACTOR, CRITIC, DenseArchitecture
from surefoot.engines.backend import observation_layout
from surefoot.engines.entities import EntityArchitecture
from surefoot.engines.networks import Modules, Network
from surefoot.engines.tied_weights import tie_parameters
from surefoot.envs.probe import EnvInfo, check_spaces
from surefoot.policy.normaliser import Normaliser, RunningMoments
from surefoot.policy.state import PolicyState
from surefoot.spaces.observations import ObservationPart

KeptParts = list[tuple[ObservationPart, ObservationPart]]  # each as it was, and as it is now


def network_to_start_from(start: PolicyState, asked: Network, env_info: EnvInfo) -> Network:
    """The trained policy's network, with any change in what its critic sees."""
    trained, given = start.architecture.network, settings.given(asked)
    present = getattr(env_info.observation_space, "spaces", ())
    hidden = given.get("critic_only", tuple(key for key in trained.critic_only if key in present))
    if hidden and trained._shared:
        raise SettingError(
            "The policy to start from shares a trunk between actor and critic, so the actor would "
            "see the critic_only entries. Copy it into separate networks with imitate first."
        )
    changes = {"critic_only": hidden}
    if isinstance(trained, Modules) and given.get("critic") is not None:
        changes["critic"] = given["critic"]  # The old one may not fit the new entries.
    if "symmetry" in given:
        ignored = {*hidden, *trained.critic_only}
        if _maps_without(asked.symmetry, ignored) != _maps_without(trained.symmetry, ignored):
            raise SettingError(
                "The policy to start from has another symmetry, or none, and only the maps of "
                "critic_only entries can change. Remove that setting, or copy it with imitate."
            )
        changes["symmetry"] = asked.symmetry
    elif trained.symmetry and not start.observations.accepts(env_info.observation_space):
        changes["symmetry"] = _with_declared_maps(trained.symmetry, hidden, env_info)
    return replace(trained, **changes)


def _maps_without(symmetry: str | None, keys: set[str]) -> Any:
    maps = symmetry and json.loads(symmetry)
    if maps and isinstance(observed := maps["observation"], dict):
        maps["observation"] = {key: observed[key] for key in observed.keys() - keys}
    return maps


def _with_declared_maps(symmetry: str, keys: tuple[str, ...], env_info: EnvInfo) -> Any:
    """A symmetry in which these entries have the maps that the environment declares, if it does."""
    maps, declared = json.loads(symmetry), (env_info.symmetry or {}).get("observation")
    if isinstance(maps["observation"], dict) and isinstance(declared, Mapping):
        maps["observation"] |= {key: declared[key] for key in keys if key in declared}
    return maps


def with_critic_entries(
    start: PolicyState, config: Config, env_info: EnvInfo, label: str
) -> PolicyState:
    """The same actor, with a critic for the run's observations that keeps what it can."""
    old_space = start.observations.space
    space = observation_layout(env_info.observation_space, config.network).space
    hidden = config.network.critic_only
    trained = start.architecture.network
    is_same = (
        set(hidden) == set(trained.critic_only) and config.network.symmetry == trained.symmetry
    )
    are_dicts = isinstance(space, Dict) and isinstance(old_space, Dict)
    if (is_same and start.observations.accepts(space)) or not are_dicts:
        return start
    acting = replace(start, observations=start.observations.for_acting())
    space = _in_actors_order(acting.observations.space, space, hidden)
    check_spaces(acting, label, (Dict({key: space[key] for key in space if key not in hidden}),))

    fresh = make_initial_policy(config, env_info._replace(observation_space=space), None)
    kept = _kept_parts(start, fresh)
    # Critics of actions are refitted from the start, and so is one that takes their place.
    are_new = start.architecture.has_action_critics or fresh.architecture.has_action_critics
    return replace(
        start,
        bins={},
        value_scale=value_scale_for(start, fresh.architecture),
        observations=fresh.observations,
        architecture=fresh.architecture,
        parameters=_carry_actor(start, fresh) if are_new else _carry_parameters(start, fresh, kept),
        buffers=_trained_or_fresh(start.buffers, fresh.buffers),
        normaliser=_carry_normaliser(start.normaliser, fresh.normaliser, kept),
    )


def _in_actors_order(trained_on: Any, space: Any, hidden: tuple[str, ...]) -> Dict:
    """`space`, with the actor's entries in the order in which it reads them."""
    before, now = list(trained_on), [key for key in space if key not in hidden]
    if set(before) != set(now):
        raise SettingError(
            f"The actor to start from reads the entries {before}, but in this run it would read "
            f"{now}. Only what the critic sees can change, so name all other entries in "
            "critic_only. To teach an actor that reads other entries, use imitate."
        )
    in_order = iter(before)
    keys = [key if key in hidden else next(in_order) for key in space]
    return Dict([(key, space[key]) for key in keys])


def _kept_parts(start: PolicyState, fresh: PolicyState) -> KeptParts:
    """Those that are not images, and that have the same path, kind and size as before."""

    def identity(part: ObservationPart) -> tuple[object, ...]:
        leaf = part.leaf
        return leaf.path, type(leaf.space), leaf.shape, leaf.choices.tobytes()

    old = {identity(part): part for part in start.observations.parts if not part.in_pixels}
    new = {identity(part): part for part in fresh.observations.parts if not part.in_pixels}
    return [(old[key], part) for key, part in new.items() if key in old]


def _carry_actor(start: PolicyState, fresh: PolicyState) -> Array:
    actor = start.architecture.spans[ACTOR]
    return np.concatenate([start.parameters[actor], fresh.parameters[actor.stop :]])


def _carry_parameters(start: PolicyState, fresh: PolicyState, kept: KeptParts) -> Array:
    """A dense critic gives new inputs a weight of 0, so those alone change no value."""
    trained = start.architecture.split(start.parameters)
    named = _trained_or_fresh(trained, fresh.architecture.split(fresh.parameters))
    if isinstance(fresh.architecture, EntityArchitecture):
        _carry_context_weights(start, fresh, kept, named)
    elif isinstance(fresh.architecture, DenseArchitecture):
        first = fresh.architecture.dense[CRITIC].layers[0]
        name = f"{first.name}.weight"
        named[name] = np.zeros((first.outputs, first.inputs), np.float32)
        for old, new in kept:
            named[name][:, new.inputs] = trained[name][:, old.inputs]
    flat = np.concatenate([part.ravel() for part in named.values()])
    return tie_parameters(fresh.architecture, flat)  # in case an entry's map has changed


def _carry_context_weights(
    start: PolicyState, fresh: PolicyState, kept: KeptParts, named: dict[str, Array]
) -> None:
    """The same for the two layers of each critic of sets whose last inputs are the context."""
    before, now = start.architecture, fresh.architecture
    assert isinstance(before, EntityArchitecture)
    assert isinstance(now, EntityArchitecture)
    trained = before.split(start.parameters)
    for critic in (now.chains.keys() & before.chains.keys()) - {ACTOR}:
        rows, pool, _, context = now.chains[critic]
        for layer in (rows[0], pool[0]):
            name, others = f"{layer.name}.weight", layer.inputs - context
            named[name] = np.zeros((layer.outputs, layer.inputs), np.float32)
            named[name][:, :others] = trained[name][:, :others]
            shift = others - now.rows.context_at  # from an observation's inputs to the layer's
            for old, new in kept:
                if new.inputs.start >= now.rows.context_at:
                    weights = trained[name][:, old.inputs.start + shift : old.inputs.stop + shift]
                    named[name][:, new.inputs.start + shift : new.inputs.stop + shift] = weights


def _trained_or_fresh(trained: Mapping[str, Array], fresh: Mapping[str, Array]) -> dict[str, Array]:
    """Each tensor as it was trained, if it still has that shape."""
    return {
        name: trained[name] if name in trained and trained[name].shape == new.shape else new
        for name, new in fresh.items()
    }


def _carry_normaliser(
    old: Normaliser | None, fresh: Normaliser | None, kept: KeptParts
) -> Normaliser | None:
    """New columns get a mean and a variance of 0, until the learner has measured them."""
    if old is None or fresh is None:
        return fresh
    size, old_size = len(fresh.moments.mean), len(old.moments.mean)
    source = np.full(size, -1)  # for each column, the old one
    for before, now in kept:
        source[now.columns] = np.arange(old_size)[before.columns]
    is_kept = source >= 0

    def moved(old_columns: tuple[int, ...], new_columns: tuple[int, ...] = ()) -> tuple[int, ...]:
        flags = np.where(is_kept, np.isin(source, old_columns), np.isin(range(size), new_columns))
        return tuple(np.flatnonzero(flags).tolist())

    samples, mean, variance = old.moments
    groups = None
    if old.groups is not None or fresh.groups is not None:
        old_groups = source if old.groups is None else old.groups[source]
        new_groups = np.arange(size) if fresh.groups is None else fresh.groups
        labels = np.where(is_kept, old_groups, old_size + new_groups)
        groups = np.unique(labels, return_inverse=True)[1]
    return fresh._replace(
        moments=RunningMoments(samples, is_kept * mean[source], is_kept * variance[source]),
        clip=old.clip,
        epsilon=old.epsilon,
        skipped=moved(old.skipped, fresh.skipped),
        finer_than_float32=moved(old.finer_than_float32),
        groups=groups,
        rows_seen=old.rows_seen,
    )
