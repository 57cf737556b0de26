"""Where environments come from: an id, a file, a factory, or a ready environment or vector."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym

from surefoot.core.errors import EnvError, SettingError, require
from surefoot.envs.checks import FAILURES, env_failure, old_api_error, pass_on_signal, users_lines
from surefoot.envs.teams import adapt_pettingzoo, is_pettingzoo, roster_of
from surefoot.envs.user_code import UserCode, attribute_of, find_code
from surefoot.envs.vec_env import VecEnvAdapter, is_vec_env
from surefoot.envs.wrappers import Env, wrap
from surefoot.policy.env_spec import NO_WRAPPERS, EnvName, WrapperSpec, name_env, parse

VectorEnv = gym.vector.VectorEnv[Any, Any, Any]
EnvLike = str | Callable[..., Env | VectorEnv] | Env | VectorEnv

_LIMIT = "_max_episode_steps"  # of a TimeLimit
_NAMES_FUNCTION = re.compile(r":\w+$")


def is_vector(env: object) -> bool:
    """Whether this has the interface of a `VectorEnv`, or of rsl_rl's `VecEnv`."""
    names = ("num_envs", "single_observation_space", "single_action_space")
    has_names = not isinstance(env, type) and all(hasattr(env, name) for name in names)
    return has_names or is_vec_env(env)


def time_limit(env: Any) -> int | None:
    """The most steps of an episode, if the environment or its wrappers declare them."""
    if isinstance(env, VecEnvAdapter):
        return _as_limit(env.time_limit)
    if is_vector(env):
        return _vector_time_limit(unwrapped(env))
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    limits = (_as_limit(getattr(layer, _LIMIT, None)) for layer in layers)
    return min(filter(None, limits), default=None)


def _vector_time_limit(vector: Any) -> int | None:
    """The longest among its environments, if each has one."""
    if isinstance(vector, gym.vector.SyncVectorEnv):
        limits = [time_limit(env) for env in vector.envs]
    elif isinstance(vector, gym.vector.AsyncVectorEnv):
        # To ask for an attribute that is missing would end the worker.
        if not all(vector.call("has_wrapper_attr", _LIMIT)):
            return None
        limits = [_as_limit(limit) for limit in vector.get_attr(_LIMIT)]
    else:
        # `make_vec` puts a limit that it is given in the spec's kwargs, beside the registry's.
        spec = getattr(vector, "spec", None)
        registered = getattr(spec, "max_episode_steps", None)
        given = getattr(spec, "kwargs", {}).get("max_episode_steps", registered)
        limits = [_as_limit(getattr(vector, "max_episode_steps", given))]
    return None if None in limits else max(filter(None, limits))


def _as_limit(value: Any) -> int | None:
    try:
        return int(value) if value >= 1 else None
    except (TypeError, ValueError, OverflowError):
        return None


def unwrapped(env: Any) -> Any:
    """The object under all wrappers, which tells whether two environments are one."""
    return getattr(env, "unwrapped", env)


@dataclass(frozen=True)
class EnvFactory:
    """Makes environments. Get one from `make_factory`."""

    create: Callable[[dict[str, Any]], Any]  # from `kwargs` to an environment
    kwargs: dict[str, Any]
    wrapping: WrapperSpec
    label: str  # what to call it in messages
    env_id: str | None = None
    is_instance: bool = False  # A ready environment cannot be cloned, so it is handed out itself.
    compiled: bool = False  # whether a trial showed that it compiles
    code: UserCode = UserCode()  # noqa: RUF009 (it is immutable)
    info_keys: tuple[str, ...] = ()  # what is read from each step's info

    @property
    def is_users_function(self) -> bool:
        """Whether a user's code makes each copy, and so might keep it or give it twice."""
        return not self.is_instance and (
            self.env_id is None or _NAMES_FUNCTION.search(self.env_id) is not None
        )

    @property
    def name(self) -> EnvName | None:
        """What a policy records of it. A ready environment has no name."""
        if self.is_instance:
            return None
        return name_env(self.label, self.kwargs, is_id=self.env_id is not None)

    def make(self, *, quiet: bool = False) -> Any:
        """An environment without its wrappers.

        `quiet` drops Gymnasium's warnings about an id, which every copy would repeat.
        """
        hush = warnings.catch_warnings(action="ignore") if quiet and self.env_id else nullcontext()
        with hush, self.code.own_imports():
            return self.create(self.kwargs)

    def open(self, stack: ExitStack, *, quiet: bool = False) -> Any:
        """A new environment that `stack` will close, or the user's own instance, which it won't."""
        env = self.make(quiet=quiet)
        if is_vec_env(env):
            env = VecEnvAdapter(env, self.info_keys)
        if not self.is_instance:
            stack.callback(lambda: _close(env))  # the outermost wrapper, once there is one
        if hasattr(type(unwrapped(env)), "_with_agents_joined"):  # a CompiledEnv
            env = unwrapped(env)._with_agents_joined(env)
        if roster_of(env) and self.wrapping != NO_WRAPPERS:
            raise SettingError(
                "wrappers and frame_stack are for one agent. Make the change in the environment "
                "or its factory, or give the policy memory with network=Recurrent()."
            )
        if not is_vector(env):
            if hasattr(type(unwrapped(env)), "_put_fields_in_info"):  # a CompiledEnv
                unwrapped(env)._put_fields_in_info(self.info_keys)
                if not self.is_instance:
                    unwrapped(env)._make_models_own(env)
            with self.code.own_imports():
                env = wrap(env, self.wrapping, self.code)
        elif self.wrapping != NO_WRAPPERS:
            raise SettingError(
                "wrappers and frame_stack go around single environments. Apply them when you build "
                "the vector environment, and set wrappers=() and frame_stack=1."
            )
        return env


def make_factory(
    env: EnvLike,
    kwargs: dict[str, Any],
    wrapping: WrapperSpec = NO_WRAPPERS,
    info_keys: tuple[str, ...] = (),
) -> EnvFactory:
    """A user's `env` argument as a factory. No code further down asks what was passed."""
    code = find_code(named_modules(env, wrapping))
    factory = partial(EnvFactory, kwargs=kwargs, wrapping=wrapping, code=code, info_keys=info_keys)
    if isinstance(env, str):
        return factory(partial(_make_by_name, env, code), label=env, env_id=env)
    if callable(env) and (label := name_of(env)):
        return factory(partial(_call, env, label), label=label)
    env = _check_type(env)
    if kwargs:
        raise SettingError("env_kwargs cannot change a ready Env. Give an id or a factory.")
    label = str(getattr(getattr(env, "spec", None), "id", type(unwrapped(env)).__name__))
    label = str(env.metadata.get("name", label)) if roster_of(env) else label
    return factory(lambda _: env, label=label, is_instance=True)


def name_of(env: EnvLike) -> str | None:
    """An id itself, or the name of a class or a function. A ready environment has none."""
    if isinstance(env, str):
        return env
    if not callable(env) or isinstance(env, gym.Env) or is_vector(env):
        return None
    function = env.func if isinstance(env, partial) else env
    return str(getattr(function, "__name__", type(function).__name__))


def kwargs_taken_by(env: EnvLike, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of them for an id. For a class or a function, those that it takes and has not bound."""
    if isinstance(env, str):
        return dict(kwargs)
    if not (kwargs and callable(env) and name_of(env)):
        return {}
    parameters = inspect.signature(env).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    bound = env.keywords if isinstance(env, partial) else {}
    return {
        key: value
        for key, value in kwargs.items()
        if (takes_any or key in parameters) and key not in bound
    }


def named_modules(env: EnvLike, wrapping: WrapperSpec) -> list[str]:
    """The files and modules that making this environment imports."""
    if isinstance(env, str) and env.endswith(".py"):
        raise SettingError(f"Name the class or the function in that file too, as in {env}:MyEnv.")
    own = env.rpartition(":")[0] if isinstance(env, str) else ""
    return [name for name in (own, *(parse(text).module for text in wrapping.wrappers)) if name]


def _make_by_name(text: str, code: UserCode, kwargs: dict[str, Any]) -> object:
    """What follows a colon is a class or a function, or an id that the module registers."""
    owner, _, name = text.rpartition(":")
    if not owner:
        return _make_by_id(text, kwargs)
    if owner in code.files:
        module = code.module(owner)
        if name.isidentifier():
            return _call(attribute_of(module, name, owner), text, kwargs)
        return _make_by_id(name, kwargs)
    try:
        module = code.module(owner)
    except FAILURES as error:
        raise _cannot_make(text, {}, error) from error
    is_id = any(spec.name == name for spec in gym.registry.values())
    if not is_id and callable(getattr(module, name, None)):
        return _call(getattr(module, name), text, kwargs)
    return _make_by_id(text, kwargs)


def _call(function: Callable[..., Any], label: str, kwargs: dict[str, Any]) -> object:
    try:
        env = function(**kwargs)
    except FAILURES as error:
        raise env_failure(f"The environment factory {label} raised", error) from error
    return _check_type(env)


def _close(env: Any) -> None:
    """Games often end `close` with `sys.exit()`, which would end the program at the first trial."""
    try:
        env.close()
    except SystemExit as error:
        pass_on_signal(error)


def _check_type(env: object) -> Any:
    if isinstance(env, gym.Env) or is_vector(env):
        return env
    if is_pettingzoo(env):
        return adapt_pettingzoo(env)
    if hasattr(env, "possible_agents") or type(env).__module__.startswith("supersuit."):
        raise EnvError(
            f"{type(env).__name__} has several agents, but is neither a ParallelEnv nor an AECEnv "
            "of PettingZoo. Give one of those, before it is made into a vector environment."
        )
    if hasattr(env, "num_envs"):
        raise EnvError(
            f"{type(env).__name__} is not a Gymnasium VectorEnv. Give one, or an id or a factory "
            "for one environment, and set n_envs. SB3's VecEnv goes to surefoot.sb3.PPO, and "
            "rsl_rl's needs num_actions, get_observations and step."
        )
    if hasattr(env, "step"):
        raise old_api_error(f"{type(env).__name__} is not a gymnasium.Env")
    raise EnvError(f"Expected an environment id, a factory or a gymnasium.Env, not {env!r}.")


def _make_by_id(env_id: str, kwargs: dict[str, Any]) -> Env:
    """`gymnasium.make`, with a failure as one message."""
    if re.fullmatch(r"ALE/.*|\w+NoFrameskip-v\d", env_id):
        require("ale_py", extra="atari", purpose=env_id)  # which registers the games
    try:
        with warnings.catch_warnings(record=True) as caught:
            env = gym.make(env_id, **kwargs)
    except FAILURES as error:
        raise _cannot_make(env_id, kwargs, error) from error
    for warning in caught:  # held back, so that a failure is one message
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return env


def _cannot_make(env_id: str, kwargs: dict[str, Any], error: BaseException) -> EnvError:
    if error.__context__ and " was raised from the environment creator" in str(error):
        error = error.__context__  # Gymnasium raises a constructor's TypeError anew.
    cause, lines = str(error).rstrip("."), users_lines(error)
    if lines:
        cause = f"{type(error).__name__}: {cause}"
    end = "" if cause.endswith("?") else "."
    message = f"Cannot make {env_id!r}: {cause}{end} {_advice(env_id, kwargs, error)}"
    return EnvError(message.rstrip() + lines)


def _advice(env_id: str, kwargs: dict[str, Any], error: BaseException) -> str:
    if isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound):
        return "For your own, write file.py:Class, or package:Name-v0 if a package registers it."
    if isinstance(error, ModuleNotFoundError) and env_id.startswith(str(error.name)):
        return "Install that package, or put it in the working folder."
    if spec := gym.registry.get(env_id):
        name = spec.namespace, spec.name
        family = (other for other in gym.registry.values() if (other.namespace, other.name) == name)
        newest = max(family, key=lambda other: other.version or 0)
        if newest is not spec:
            return f"The current version is {newest.id}."
    return f"Check env_kwargs: {kwargs}." if kwargs else ""
