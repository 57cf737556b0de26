"""What a trial environment tells, before any other is made."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import gymnasium as gym

from surefoot.core.errors import EnvError
from surefoot.envs.checks import FAILURES, env_failure
from surefoot.envs.code_digest import classes_of
from surefoot.envs.compiled.base import CompiledEnv, state_bytes
from surefoot.envs.compiled.physics.objects import refuse_sharing, structs_of
from surefoot.envs.compiled.twins.lookup import has_twin
from surefoot.envs.factory import EnvFactory, is_vector, time_limit, unwrapped
from surefoot.envs.infos import batched_info
from surefoot.envs.masks import INFO_KEY, mask_method, vector_mask_method
from surefoot.envs.teams import JointEnv, PettingZooGame, joint_env_in
from surefoot.envs.vec_env import VecEnvAdapter, is_tensor
from surefoot.envs.wrappers import parts_of, refuse_running_statistics
from surefoot.policy.state import PolicyState
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.teams import Roster
from surefoot.spaces.tree import leaves_of


class EnvInfo(NamedTuple):
    """One environment's spaces, whether it gives action masks, and a vector environment's size."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    masked: bool
    vector_size: int | None
    module: str = ""  # the one in gymnasium.envs that defines it or a base of it
    may_compile: bool = False  # It is a `CompiledEnv`, or a task that has a twin.
    time_limit: int | None = None
    mask_key: str | None = None  # the entry of its observation that holds the masks, if one does
    state_bytes: int = 0  # of one copy, if it is a `CompiledEnv`
    kind: str = ""  # the id that Gymnasium made it from, or else its class's name
    is_vec_env: bool = False  # whether it has rsl_rl's interface
    device: str = "cpu"  # where its tensors are, if it has tensors and says where
    symmetry: Mapping[str, Any] | None = None  # as it declares it, not yet checked
    classes: tuple[type, ...] = ()  # of its wrappers, and its own
    roster: Roster | None = None  # With several agents, the spaces above are those of one.


def probe(
    factory: EnvFactory,
    *,
    needs_copies: bool,
    wants_masks: bool = False,
    check_wrappers: bool = False,
) -> EnvInfo:
    """Make an environment and look at it. `check_wrappers` refuses those that would spoil a run."""
    with factory.code.own_imports(), ExitStack() as stack:
        env = factory.open(stack)
        if needs_copies and not factory.is_instance:
            _refuse_dependent_copies(unwrapped(env), factory, stack)
        if check_wrappers:
            refuse_running_statistics(env, factory.label)
        if joint := joint_env_in(env):
            return _team_info(joint, env, factory)
        observations, actions = spaces_of(env, factory)
        _refuse_unusable_entries(observations)
        leaves = leaves_of(actions, "action")
        maskable = any(not isinstance(leaf.space, gym.spaces.Box) for leaf in leaves)
        masked = wants_masks and maskable and _gives_masks(env, factory)
        mask_key = None
        if wants_masks and maskable and not masked:
            if _has_mask_entry(observations):
                masked, mask_key = True, INFO_KEY
            elif check_wrappers:
                _refuse_hidden_mask(env, actions, factory.label)
        size = int(env.num_envs) if is_vector(env) else None
        inner = unwrapped(env)
        may_compile = isinstance(inner, CompiledEnv) or has_twin(inner)
        state = state_bytes(inner) if isinstance(inner, CompiledEnv) else 0
        module, limit = _gymnasium_module(env), time_limit(env)
        kind = _kind_of(inner)
        info = EnvInfo(
            observations, actions, masked, size, module, may_compile, limit, mask_key, state, kind
        )
        device = _device_of(env, observations, factory) if size else "cpu"
        info = info._replace(symmetry=_declared_symmetry(env), classes=tuple(classes_of(env)))
        return info._replace(is_vec_env=isinstance(env, VecEnvAdapter), device=device)


def _team_info(joint: JointEnv, env: Any, factory: EnvFactory) -> EnvInfo:
    """Its spaces are those of the agent with the largest action, by which the defaults go."""
    try:
        roster = joint.tried_roster()
    except FAILURES as error:
        raise env_failure(f"{factory.label} failed in reset(seed=0)", error) from error
    for space in roster.observation_spaces:
        _refuse_unusable_entries(space)
    sizes = [gym.spaces.flatdim(space) for space in roster.action_spaces]
    largest, kind = sizes.index(max(sizes)), str(env.metadata.get("name", _kind_of(unwrapped(env))))
    spaces = roster.observation_spaces[largest], roster.action_spaces[largest]
    info = EnvInfo(*spaces, masked=False, vector_size=None, kind=kind, roster=roster)
    if isinstance(inner := unwrapped(env), CompiledEnv):
        info = info._replace(may_compile=True, state_bytes=state_bytes(inner))
    return info._replace(time_limit=time_limit(env), symmetry=_declared_symmetry(env))


def agent_info(team: EnvInfo, agent: str, *, wants_masks: bool) -> EnvInfo:
    """One agent's own spaces and masks, as if it were alone."""
    assert team.roster is not None
    place = team.roster.names.index(agent)
    observations, actions = team.roster.observation_spaces[place], team.roster.action_spaces[place]
    uses_masks = wants_masks and ActionLayout(actions, rescale=False).mask_size > 0
    mask_key = INFO_KEY if uses_masks and _has_mask_entry(observations) else None
    masked = uses_masks and (team.roster.gives_masks or mask_key is not None)
    own = team._replace(observation_space=observations, action_space=actions)
    return own._replace(masked=masked, mask_key=mask_key)


def makes_vector(factory: EnvFactory) -> bool:
    """Whether it gives a vector environment. If it fails, `probe` is left to say why."""
    if factory.is_instance or factory.is_users_function:
        with suppress(EnvError), ExitStack() as stack:
            return is_vector(factory.open(stack, quiet=True))
    return False


def spaces_of(env: Any, factory: EnvFactory) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """One environment's observation and action spaces."""
    if is_vector(env):
        return env.single_observation_space, env.single_action_space
    try:
        return env.observation_space, env.action_space
    except AttributeError as error:
        raise EnvError(
            f"{factory.label} must set observation_space and action_space in __init__."
        ) from error


def check_spaces(state: PolicyState, label: str, spaces: tuple[Any, ...]) -> None:
    """Refuse an environment whose observation and action `spaces` are not the policy's."""
    for layout, space in zip((state.observations, state.actions), spaces, strict=False):
        if not layout.accepts(space):
            raise EnvError(
                f"The policy's {layout.role} space is {_brief(layout.space)}, but {label} "
                f"has {_brief(space)}. Use the environment, env_kwargs and wrappers that it was "
                "trained with."
            )


def _refuse_dependent_copies(first: Any, factory: EnvFactory, stack: ExitStack) -> None:
    """Make a second copy, if it might be the first one again or have its MuJoCo model."""
    holds_mujoco = isinstance(first, CompiledEnv) and bool(structs_of(first))
    if not (factory.is_users_function or holds_mujoco):
        return
    second = unwrapped(factory.open(stack, quiet=True))
    if second is first or (isinstance(first, PettingZooGame) and second.game is first.game):
        stack.pop_all()
        raise EnvError(
            "The factory returns the same environment each time, so copies would step each "
            "other's episodes. Make a new one in each call, or pass the environment itself."
        )
    if holds_mujoco:
        refuse_sharing([first, second])


def _refuse_unusable_entries(space: gym.Space[Any]) -> None:
    """Name the wrapper that drops a Dict's unusable entries, such as MiniGrid's mission."""
    if isinstance(space, gym.spaces.Dict):
        usable = [key for key, part in space.items() if _is_supported(part)]
        if usable and (others := [key for key in space if key not in usable]):
            raise EnvError(
                f"The observation space's {others[0]!r} is a {type(space[others[0]]).__name__}, "
                "which a network cannot read. To do without it, add the wrapper "
                f'"FilterObservation({usable})". To keep it, turn it into numbers with a wrapper '
                "of your own."
            )


def _is_supported(space: gym.Space[Any]) -> bool:
    try:
        list(leaves_of(space, "observation"))
    except EnvError:
        return False
    return True


def _kind_of(inner: Any) -> str:
    if isinstance(inner, gym.vector.SyncVectorEnv):
        inner = unwrapped(inner.envs[0])
    return str(getattr(getattr(inner, "spec", None), "id", type(inner).__name__))


def _declared_symmetry(env: Any) -> Mapping[str, Any] | None:
    """The outermost attribute `symmetry`. One that is not a dict has some other meaning."""
    inner, found = unwrapped(env), None
    if isinstance(inner, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        if all(inner.call("has_wrapper_attr", "symmetry")):
            found = inner.call("get_wrapper_attr", "symmetry")[0]
    elif is_vector(env):
        found = getattr(inner, "symmetry", None)
    elif env.has_wrapper_attr("symmetry"):
        found = env.get_wrapper_attr("symmetry")
    found = getattr(env, "symmetry", found)
    return found if isinstance(found, Mapping) else None


def _gymnasium_module(env: Any) -> str:
    modules = [cls.__module__ for cls in type(unwrapped(env)).__mro__]
    if is_vector(env):  # `gymnasium.make_vec` leaves a record of what it holds.
        entry_point = getattr(getattr(env, "spec", None), "entry_point", "")
        modules.append(str(entry_point).partition(":")[0])
    return next((module for module in modules if module.startswith("gymnasium.envs.")), "")


def _device_of(env: Any, space: gym.Space[Any], factory: EnvFactory) -> str:
    """The GPU that a vector environment names, unless it gives arrays all the same."""
    device = str(getattr(env, "device", "cpu"))
    if not device.startswith(("cuda", "mps")):
        return "cpu"
    if isinstance(env, VecEnvAdapter):
        return device
    with suppress(LookupError, TypeError, StopIteration):
        if is_tensor(next(leaves_of(space, "observation")).pick(_trial_reset(env, factory)[0])):
            return device
    return "cpu"


def _trial_reset(env: Any, factory: EnvFactory) -> tuple[Any, Any]:
    try:
        result = env.reset(seed=0)
    except FAILURES as error:
        raise env_failure(f"{factory.label} failed in reset(seed=0)", error) from error
    return result if isinstance(result, tuple) and len(result) == 2 else (None, None)


def _gives_masks(env: Any, factory: EnvFactory) -> bool:
    try:
        if vector_mask_method(env) if is_vector(env) else mask_method(env):
            return True
    except FAILURES as error:
        raise env_failure(f"{factory.label} failed in reset(seed=0)", error) from error
    info = _trial_reset(env, factory)[1]
    return INFO_KEY in batched_info(info) if isinstance(info, dict | list | tuple) else False


def _has_mask_entry(space: Any) -> bool:
    return isinstance(space, gym.spaces.Dict) and INFO_KEY in space.spaces


def _refuse_hidden_mask(env: Any, actions: gym.Space[Any], label: str) -> None:
    """Refuse a wrapper, such as FlattenObservation, that takes the mask out of the observation."""
    for part in parts_of(env):
        space: Any = getattr(part, "observation_space", None)
        if _has_mask_entry(space) and getattr(part, "action_space", None) == actions:
            flags = sum(leaf.size for leaf in leaves_of(space[INFO_KEY], "observation"))
            if flags == ActionLayout(actions, rescale=False).mask_size:
                raise EnvError(
                    f"{label} has {INFO_KEY!r} in its observation, but a wrapper flattens or drops "
                    "that entry, so the policy would take actions that are not allowed. Keep the "
                    "entry, since any Dict can be read as it is, or set action_masks=False."
                )


def _brief(space: gym.Space[Any]) -> str:
    text = " ".join(str(space).split())
    if len(text) <= 80 or space.shape is None:
        return text if len(text) <= 300 else text[:297] + "..."
    return f"a {type(space).__name__} of shape {space.shape}"
