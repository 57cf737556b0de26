"""The policy file: what its header and its tensors mean.

Reading one unpickles nothing, evaluates nothing and imports nothing that the file names.
"""

import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from surefoot.core.arrays import Array
from surefoot.core.errors import FileError
from surefoot.core.files import write_atomically
from surefoot.core.settings import storable_values
from surefoot.engines.architecture import Architecture
from surefoot.engines.backend import choose_backend, make_architecture, observation_layout
from surefoot.engines.networks import NETWORKS, Modules, Network
from surefoot.maths.bins import Bins
from surefoot.policy.container import (
    FORMAT_VERSION,
    StoredData,
    as_file_error,
    inside,
    join_pieces,
    nested,
    pack,
    unpack,
)
from surefoot.policy.env_spec import (
    FRAME_STACK,
    WRAPPERS,
    WrapperSpec,
    env_entries,
    read_env_entries,
)
from surefoot.policy.limits import LIMITS
from surefoot.policy.normaliser import Normaliser, RunningMoments
from surefoot.policy.state import PolicyState
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import mask_columns
from surefoot.spaces.observations import ObservationLayout
from surefoot.spaces.teams import Team
from surefoot.spaces.tree import MAX_PIXELS, MAX_SPACE_SIZE, count_numbers, describe, rebuild

_TRAINING, _GROUP = "training", "group_"

# The version that each of the network's later settings came with.
_CAME_WITH = {"cell": 2, "hidden_size": 2, "sequence_length": 2, "critic_only": 2, "symmetry": 4}

# The header's entries that came with version 3, and what an older file means by their absence.
_SINCE_VERSION_3: dict[str, Any] = {
    "deterministic": True,
    "longest_episode": 0,
    "mask_key": None,
    "shared_statistics": False,
    "fitted_actions": False,
}


class PolicyFile(NamedTuple):
    """A policy, and whatever its trainer keeps beside it."""

    policy_state: PolicyState
    training: StoredData | None = None

    def adding(self, header: dict[str, Any], tensors: dict[str, Array]) -> "PolicyFile":
        """The same with more training state."""
        old = self.training or StoredData({}, {})
        return PolicyFile(self.policy_state, StoredData(old.header | header, old.tensors | tensors))


def write_policy_file(path: Path, file: PolicyFile) -> None:
    """Write the file, leaving any older one intact if that fails."""
    write_atomically(path, policy_file_bytes(file))


def policy_file_bytes(file: PolicyFile) -> bytes:
    """The whole file."""
    stored = stored_policy(file.policy_state)
    if file.training:
        stored = join_pieces(stored, nested(_TRAINING, file.training))
    return pack(stored)


def stored_policy(state: PolicyState) -> StoredData:
    """A policy's header and tensors. Those of any further group of agents are under its own key."""
    network = state.architecture.network
    tensors = state.architecture.split(state.parameters)
    tensors |= {f"buffer.{name}": buffer for name, buffer in state.buffers.items()}
    header: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "observation_space": describe(state.observations.space),
        "action_space": describe(state.actions.space),
        "rescale_actions": state.actions.rescale,
        "fitted_actions": state.actions.is_fitted,
        "action_masks": state.actions.masked,
        "mask_key": state.actions.mask_key,
        "deterministic": state.deterministic,
        "network": {"type": network._name} | storable_values(network),
        "normaliser": None,
        "shared_statistics": state.normaliser is not None and state.normaliser.groups is not None,
        "value_scale": state.value_scale,
        "bins": dict(state.bins) if state.architecture.has_action_critics else None,
        **env_entries(state.env),
        "longest_episode": state.longest_episode,
        "limits": dict(state.limits),
        "wrappers": state.wrapping.wrappers,
        "frame_stack": state.wrapping.frame_stack,
    }
    if state.normaliser:
        samples, mean, variance = state.normaliser.moments
        header["normaliser"] = {
            "clip": state.normaliser.clip,
            "epsilon": state.normaliser.epsilon,
            "skipped": state.normaliser.skipped,
            "finer_than_float32": state.normaliser.finer_than_float32,
            "samples": samples,
        }
        if state.normaliser.rows:
            header["normaliser"]["rows_seen"] = state.normaliser.rows_seen
        tensors |= {"normaliser.mean": mean, "normaliser.variance": variance}
        if state.normaliser.groups is not None:
            tensors["normaliser.groups"] = state.normaliser.groups
    if state.actions.is_fitted:
        tensors |= {"actions.offset": state.actions.offset, "actions.scale": state.actions.scale}
    if state.team:
        header["team"] = state.team.stored()
    others = (
        nested(f"{_GROUP}{i}", stored_policy(own)) for i, own in enumerate(state.other_groups, 1)
    )
    return join_pieces(StoredData(header, tensors), *others)


def read_policy_file(path: Path, network: Network | None = None) -> PolicyFile:
    """Read and check a policy file. `network` has the modules that it needs."""
    file = parse_policy_file(path, unpack(path), network)
    if file.training and (reason := file.training.header.get("incomplete")):  # from surefoot.sb3
        raise FileError(f"{path} is not a whole policy. {str(reason)[:1000]}")
    return file


def parse_policy_file(path: Path, stored: StoredData, given: Network | None) -> PolicyFile:
    """The same for a file that is already unpacked."""
    state = parse_policy(path, stored, given)
    with as_file_error(path):
        return PolicyFile(state, read_training_data(stored))


def parse_policy(path: Path, stored: StoredData, given: Network | None) -> PolicyState:
    """The inverse of `stored_policy`."""
    if stored.header["format_version"] < 3:
        stored = stored._replace(header=stored.header | _SINCE_VERSION_3)
    header = stored.header
    with as_file_error(path):
        network = _network(path, header["network"], header["format_version"], given)
        observation_space, action_space = read_spaces(stored)
        observations = observation_layout(observation_space, network)
        actions = _actions(stored, action_space)
        mask_columns(observations, actions)  # which refuses a key that holds no mask
        limits = LIMITS.read("limits", header["limits"] if header["format_version"] >= 5 else {})
        bins = _bins(header["bins"] if header["format_version"] >= 6 else None)
    choose_backend(network, "auto", "cpu")  # A missing PyTorch is not the file's fault.
    with nullcontext() if isinstance(network, Modules) else as_file_error(path):
        architecture = make_architecture(
            network, observations, actions, costs=len(limits), has_action_critics=bins is not None
        )
    if isinstance(network, Modules):
        _check_modules(path, architecture, stored)

    with as_file_error(path):
        parts = [_tensor(stored, name, shape) for name, shape in architecture.shapes.items()]
        if not 0 < float(header["value_scale"]) < math.inf:
            raise ValueError("value_scale is out of range")
        longest_episode = int(header["longest_episode"])
        if not 0 <= longest_episode <= 10**15:
            raise ValueError("longest_episode is out of range")
        state = PolicyState(
            observations,
            actions,
            architecture,
            np.concatenate(parts, dtype=np.float32),
            {name: stored.tensors[f"buffer.{name}"] for name in architecture.buffer_shapes},
            _normaliser(stored, observations, architecture) if header["normaliser"] else None,
            float(header["value_scale"]),
            read_env_entries(header),
            WrapperSpec(
                WRAPPERS.read("wrappers", header["wrappers"]),
                FRAME_STACK.read("frame_stack", header["frame_stack"]),
            ),
            deterministic=bool(header["deterministic"]),
            longest_episode=longest_episode,
            limits=limits,
            bins=bins or {},
        )
        if "team" not in header:
            return state
        team = Team.from_stored(header["team"])
        others = [inside(f"{_GROUP}{i}", stored) for i in range(1, len(team.groups))]
    groups = tuple(parse_policy(path, own, given) for own in others)
    return replace(state, team=team, other_groups=groups)


def read_training_data(stored: StoredData) -> StoredData | None:
    """A file's training state, if it has any."""
    if _TRAINING not in stored.header:
        return None
    header, tensors = inside(_TRAINING, stored)
    return StoredData(dict(header), tensors)


def read_spaces(stored: StoredData) -> tuple[Space[Any], Space[Any]]:
    """A file's observation and action spaces. Their size is checked before they are made."""
    both = stored.header["observation_space"], stored.header["action_space"]
    for description in both:
        in_bytes, others = count_numbers(description)
        if in_bytes > MAX_PIXELS + MAX_SPACE_SIZE or others > MAX_SPACE_SIZE:
            raise ValueError("a space is larger than any that Surefoot supports")
    return rebuild(both[0]), rebuild(both[1])


def _tensor(stored: StoredData, name: str, shape: tuple[int, ...]) -> Array:
    found = stored.tensors[name]
    if found.shape != shape or not np.isfinite(found).all():
        raise ValueError(f"{name} should be finite and of shape {shape}")
    return found.ravel()


def _bins(stored: dict[str, list[float]] | None) -> dict[str, Bins] | None:
    """None stands for critics that read no action."""
    if stored is None:
        return None
    bins = {name: Bins(float(centre), float(radius)) for name, (centre, radius) in stored.items()}
    if not all(
        math.isfinite(centre) and 0 <= radius < math.inf for centre, radius in bins.values()
    ):
        raise ValueError("bins are out of range")
    return bins


def _actions(stored: StoredData, space: Space[Any]) -> ActionLayout:
    header = stored.header
    actions = ActionLayout(space, rescale=bool(header["rescale_actions"]))
    if header["fitted_actions"]:
        offset = _tensor(stored, "actions.offset", actions.offset.shape)
        scale = _tensor(stored, "actions.scale", actions.scale.shape)
        if scale.min() <= 0:
            raise ValueError("actions.scale is out of range")
        actions = actions.with_units(offset, scale)
    return actions.with_masks(bool(header["action_masks"]), header["mask_key"])


def _normaliser(
    stored: StoredData, observations: ObservationLayout, architecture: Architecture
) -> Normaliser:
    size, rows = observations.size, observations.rows
    mean = _tensor(stored, "normaliser.mean", (size,)).astype(np.float64)
    variance = _tensor(stored, "normaliser.variance", (size,)).astype(np.float64)
    own = stored.header["normaliser"]
    moments = RunningMoments(int(own["samples"]), mean, variance)
    skipped = tuple(map(int, own["skipped"]))
    # For a file without this record: the columns in which float32's steps are 1% of the spread.
    coarse = np.flatnonzero((variance > 0) & (np.abs(mean) > 1e5 * np.sqrt(np.abs(variance))))
    finer = tuple(map(int, own.get("finer_than_float32", coarse)))
    groups = None
    if stored.header["shared_statistics"]:
        groups = _tensor(stored, "normaliser.groups", (size,)).astype(np.int64)
    clip, epsilon = float(own["clip"]), float(own["epsilon"])
    mirror = architecture.symmetry.observations if architecture.symmetry else None
    seen = int(own["rows_seen"]) if rows else 0
    return Normaliser(moments, clip, epsilon, skipped, finer, groups, mirror, rows, seen).checked()


def _network(path: Path, stored: dict[str, Any], version: int, given: Network | None) -> Network:
    """Every setting is read from the file, so a change of the defaults cannot change a policy."""
    kind = NETWORKS[stored["type"]]
    names = (name for name in storable_values(kind()) if _CAME_WITH.get(name, 1) <= version)
    settings = {name: stored[name] for name in names}
    if kind is not Modules:
        return kind(**settings)
    if not isinstance(given, Modules):
        raise FileError(
            f"{path} holds the weights of your own PyTorch modules, but a file cannot hold their "
            "code. Give them again, in Python, as network=."
        )
    return Modules(trunk=given.trunk, actor=given.actor, critic=given.critic, **settings)


def _check_modules(path: Path, architecture: Architecture, stored: StoredData) -> None:
    """Refuse modules that are not those which were trained."""
    buffers = {f"buffer.{name}": shape for name, shape in architecture.buffer_shapes.items()}
    given = architecture.shapes | buffers
    own = (
        name
        for name in stored.tensors
        if not name.startswith(("normaliser.", "actions.", f"{_TRAINING}.", _GROUP))
    )
    found = {name: stored.tensors[name].shape for name in own}
    for name in given | found:
        if given.get(name) != found.get(name):
            raise FileError(
                f"{name} is {found.get(name, 'absent')} in {path}, but "
                f"{given.get(name, 'absent')} in the network that you gave. Give the same modules "
                "as in training."
            )
