"""Deciding whether an environment runs compiled."""

import gc
import queue
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, EnvError
from surefoot.engines.backend import make_architecture
from surefoot.engines.networks import MLP
from surefoot.envs import instability
from surefoot.envs.checks import FAILURES, env_failure
from surefoot.envs.compiled.base import REQUIRED_METHODS, CompiledEnv
from surefoot.envs.compiled.copies import CompiledSource, EnvCopies
from surefoot.envs.compiled.game import CompiledGame
from surefoot.envs.compiled.line_errors import LineError, UnsafeCall
from surefoot.envs.compiled.twins.base import NotCompiled
from surefoot.envs.compiled.twins.lookup import overridden_in, twin_of
from surefoot.envs.factory import EnvFactory
from surefoot.envs.infos import InfoKeys, numbers_in
from surefoot.envs.masks import mask_reader
from surefoot.policy.state import PolicyState
from surefoot.policy.teams import groups_of
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.observations import ObservationLayout
from surefoot.spaces.tree import leaves_of

TRIAL_STEPS = 40

# `gymnasium.make` adds these, and only the last changes what an environment gives.
_USUAL_WRAPPERS = (
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.TimeLimit,
)
_FRAME_STACK = gym.wrappers.FrameStackObservation  # as `frame_stack` makes it


def source_of(env: Any) -> CompiledSource:
    """What to compile in place of `env`, or else `NotCompiled`."""
    outermost, limits, frames = env, [], 1
    if isinstance(env, CompiledGame):
        env = env.env
    while isinstance(env, gym.Wrapper):
        if type(env) is _FRAME_STACK and env.padding_type == "reset" and frames == 1:
            frames = int(env.stack_size)
        elif type(env) not in _USUAL_WRAPPERS and not _only_adds_methods(env):
            raise NotCompiled(f"it is inside a {type(env).__name__} wrapper")
        _refuse_replaced_methods(env, ("step", "reset", "action_masks"))
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    if env.render_mode == "human":
        raise NotCompiled("it draws each step")
    if isinstance(env, CompiledEnv):
        _check_users_env(env)
    else:
        real, env = env, twin_of(env)
        _refuse_replaced_methods(real, ("action_masks",))
    env._frames_of_copy = frames
    return CompiledSource(env, min(limits, default=None), outermost, partial(source_of, outermost))


def _only_adds_methods(wrapper: Any) -> bool:
    """For a hook to call on one of Gymnasium's tasks. A `CompiledEnv` has such methods itself."""
    inner = wrapper.env
    return (
        not isinstance(wrapper.unwrapped, CompiledEnv)
        and overridden_in(type(wrapper), gym.Wrapper) is None
        and wrapper.observation_space == inner.observation_space
        and wrapper.action_space == inner.action_space
    )


def _check_users_env(env: CompiledEnv) -> None:
    _refuse_replaced_methods(env, ("step", "reset", "action_masks", *REQUIRED_METHODS))
    for name in ("step", "reset"):
        if getattr(type(env), name) is not getattr(CompiledEnv, name):
            raise NotCompiled(f"it has a {name} of its own")
    own = env.max_episode_steps
    is_whole = isinstance(own, int | float | np.integer) and own >= 1 and own % 1 == 0
    if own is not None and not is_whole:
        raise EnvError(f"max_episode_steps must be None or a whole number above 0, not {own!r}.")


def _refuse_replaced_methods(env: Any, names: tuple[str, ...]) -> None:
    if replaced := [name for name in names if name in vars(env)]:
        raise NotCompiled(f"its {replaced[0]} has been replaced")


def try_compiling(factory: EnvFactory, policy: PolicyState) -> bool:
    """Compile an environment and compare it with its Python form. Returns whether it is a twin."""
    if factory.is_instance:
        raise NotCompiled("a ready environment is stepped itself. Give its class or its id")
    with factory.code.own_imports(), ExitStack() as stack:
        is_twin, made = _try_one(factory.open(stack, quiet=True), factory, policy)
    if made() is not None and _may_keep(factory, type(made())):
        gc.collect()
        if made() is not None:  # Whoever keeps it may read or change it during the run.
            raise NotCompiled("its factory keeps the environments that it makes")
    return is_twin


def _may_keep(factory: EnvFactory, cls: type) -> bool:
    """Whether a user's factory, wrapper or subclass of Gymnasium's task has had the environment."""
    if issubclass(cls, CompiledEnv):
        return factory.is_users_function
    is_subclass = not cls.__module__.startswith("gymnasium.envs.")
    return factory.is_users_function or is_subclass or bool(factory.wrapping.wrappers)


def _try_one(env: Any, factory: EnvFactory, policy: PolicyState) -> tuple[bool, "weakref.ref[Any]"]:
    game = env if isinstance(env, CompiledGame) else None
    env = game.env if game else env
    own_order = [leaf.path for leaf in leaves_of(env.action_space, "action")]
    if own_order != [leaf.path for leaf in policy.actions.leaves]:
        raise NotCompiled("its action space has its keys in another order than the policy's")
    if game:
        policy = _as_one_agent(game, policy)
    copies, label = EnvCopies([source_of(env)]), factory.label
    try:
        difference = _first_difference(env, copies, policy, factory.info_keys)
    except UnsafeCall:
        raise
    except LineError as error:  # Python has taken that step, and compiled code cannot.
        raise NotCompiled(f"of {error.summary.rstrip('.')}") from None
    except FAILURES as error:
        if copies.is_twin:  # If the real one is at fault, the run will say how.
            raise NotCompiled("it failed in a trial beside its twin") from error
        if isinstance(error, DataError):
            raise EnvError(f"In a trial of {label} with random actions, the {error}.") from None
        raise env_failure(f"{label} failed in a trial of random actions", error) from error
    if difference and not copies.is_twin:
        warnings.warn(
            f"Once {label} is compiled, it gives another {difference}, so the run steps it in "
            "Python. Look for state outside its annotated fields.",
            stacklevel=5,
        )
    if difference:
        raise NotCompiled(f"the compiled form gave another {difference}")
    return copies.is_twin, weakref.ref(env.unwrapped)


def _as_one_agent(game: CompiledGame, policy: PolicyState) -> PolicyState:
    """A team's policy with the environment's own spaces, which the trial steps as one agent's."""
    observations, mask_key = ObservationLayout(game.env.observation_space), policy.actions.mask_key
    actions = game.actions.with_masks(game.actions.masked or mask_key is not None, mask_key)
    architecture = make_architecture(MLP(actor_layers=(), critic_layers=()), observations, actions)
    first = groups_of(policy)[0]
    return replace(first, observations=observations, actions=actions, architecture=architecture)


def _first_difference(
    env: Any, copies: EnvCopies, policy: PolicyState, keys: InfoKeys
) -> str | None:
    """Give `env` and the first copy the same random actions, and name what they disagree on."""
    # A twin may add up a float32 cost in another order than NumPy.
    tolerance = 1e-5 if copies.is_twin else 1e-3
    actions = ActionLayout(env.action_space, rescale=True)
    actions = actions.with_masks(policy.actions.masked, policy.actions.mask_key)
    observations = policy.observations.with_mask_at(policy.mask_columns)
    row = observations.empty(1, actions.mask_size)  # Its mask allows all, unless it has one.
    write, columns = observations.writer(row), copies.columns_for(observations)
    read_mask, rng = mask_reader(env, actions), np.random.default_rng(0)

    def differ(first: Any, second: Any) -> bool:
        return not np.allclose(first, second, tolerance, tolerance, equal_nan=True)

    copies.seed(0, 0)
    with _python_first(copies, partial(copies.reset, 0)):
        observation = env.reset(seed=0)[0]
    compiled = copies.reset(0)
    for step in range(TRIAL_STEPS):
        write(0, observation)
        for part in observations.parts:
            if differ(row.numbers[0, part.columns], compiled[columns[part.columns]]):
                return f"observation{part.leaf.label} after {step} steps"
        if read_mask:
            with _python_first(copies, partial(copies.mask, 0, actions.mask_size)):
                row.masks[0] = read_mask({})
            if differ(row.masks[0], copies.mask(0, actions.mask_size)):
                return f"action mask after {step} steps"
        allowed, counted = policy.allowed_actions(row)[0], policy.counted_parts(row)[0]
        action = _random_action(actions, allowed, counted, rng)
        if action is None:  # The run itself will name a mask that allows nothing.
            return None
        with _python_first(copies, partial(copies.step, 0, action)):
            observation, reward, *ends, info = env.step(action)
            if unstable := instability.is_unstable(instability.counts_in(env.unwrapped)):
                reward, ends = 0.0, [False, True]  # Gymnasium's own tasks do not notice.
        compiled, compiled_reward, *compiled_ends, compiled_info = copies.step_with_info(0, action)
        if differ(reward, compiled_reward):
            return f"reward at step {step + 1}"
        if copies.is_twin and not unstable:
            for name, number in numbers_in(info, keys).items():
                if differ(number, compiled_info.get(name, np.nan)):
                    return f"info[{name!r}] at step {step + 1}"
        if ends != compiled_ends:
            return f"end of the episode at step {step + 1}"
        if any(ends):
            with _python_first(copies, partial(copies.reset, 0)):
                observation = env.reset()[0]
            compiled = copies.reset(0)
    return None


@contextmanager
def _python_first(copies: EnvCopies, compiled: Callable[[], Any]) -> Iterator[None]:
    """Around the Python form's turn, if it shares MuJoCo's model and data with the first copy.

    They are put back afterwards. Before it, the `compiled` operation is tried and undone, since
    only that checks the ids that it gives to MuJoCo.
    """
    if copies.is_twin or not copies.simulators:
        yield
        return
    before = copies.state_of(0)
    errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            copies.simulators[0].run_guarded(compiled, errors.put)
            errors.put(None)
        except Exception as error:
            errors.put(error)

    threading.Thread(target=run, daemon=True).start()  # After a fatal error, it never returns.
    if isinstance(error := errors.get(), UnsafeCall):
        raise error
    copies.load(0, before)
    yield
    if error:  # Python has not met it, and a fatal one must not come up in this thread.
        raise error
    copies.load(0, before)


def _random_action(
    actions: ActionLayout, mask: Array, counted: Array, rng: np.random.Generator
) -> Any:
    """A Box's numbers that are not `counted` are 0, as a policy's are for absent rows."""
    leaves = actions.leaves
    is_choice = np.repeat(
        [not isinstance(leaf.space, gym.spaces.Box) for leaf in leaves],
        [leaf.size for leaf in leaves],
    )
    samples = rng.uniform(-1, 1, len(is_choice))
    counts = (actions.high[is_choice] - actions.low[is_choice] + 1).astype(int)
    allowed = [np.flatnonzero(flags) for flags in np.split(mask, np.cumsum(counts))[:-1]]
    if not all(map(len, allowed)):
        return None
    samples[is_choice] = [rng.choice(choices) for choices in allowed]
    mapped = np.where(counted | is_choice, actions.offset + actions.scale * samples, 0)
    row = np.clip(mapped, actions.low, actions.high)
    return actions.reader(row[None])(0)
