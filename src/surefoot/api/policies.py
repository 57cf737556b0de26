"""The public functions on a trained policy: `load`, `evaluate`, `video` and `export`."""

import inspect
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from surefoot.config.plan import as_network
from surefoot.config.run import EPISODE_CAP, EPISODES, INFO_KEYS, SEED
from surefoot.core.errors import EnvError, SettingError
from surefoot.core.files import PathLike, as_path, output_path, write_atomically
from surefoot.core.validators import KEYWORDS, SWITCH, optional, whole
from surefoot.engines.backend import DEVICE, ENGINE, choose_backend
from surefoot.envs.compiled.base import CompiledEnv
from surefoot.envs.factory import (
    EnvFactory,
    EnvLike,
    is_vector,
    kwargs_taken_by,
    make_factory,
    name_of,
    unwrapped,
)
from surefoot.envs.probe import check_spaces, spaces_of
from surefoot.policy.env_spec import FRAME_STACK, NO_WRAPPERS, WRAPPERS, WrapperSpec, same_env
from surefoot.policy.file import read_policy_file
from surefoot.policy.policy import Policy, actor_of, state_of
from surefoot.policy.state import PolicyState
from surefoot.report.notices import warn_of_absent_keys
from surefoot.report.screens import choose_back_end, drawing, find_simulator, follow_body
from surefoot.report.text import by_name
from surefoot.rollout.collector import Episodes
from surefoot.rollout.evaluation import Evaluation, Evaluator, replay_if_long, summarise
from surefoot.training import run_folder

_FILMED = {"render_mode": "rgb_array"}


def load(
    path: PathLike, *, network: Any = None, engine: str = "auto", device: str = "cpu"
) -> Policy:
    """Read a policy file. A run folder means its best policy, or its last if it has no best.

    A policy with your own modules needs them again, as `network`.
    """
    engine, device = ENGINE.read("engine", engine), DEVICE.read("device", device)
    file = run_folder.find_policy_file(as_path("path", path))
    state = read_policy_file(file, as_network(network)).policy_state
    return Policy(state, choose_backend(state.architecture.network, engine, device))


def evaluate(
    policy: Policy,
    env: EnvLike | None = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: str | Sequence[str | type] | None = None,
    frame_stack: int | None = None,
    max_steps: int | None = None,
    deterministic: bool | None = None,
    info_keys: str | Sequence[str] = (),
) -> Evaluation:
    """Play episodes. Episode i starts from `reset(seed=seed + i)`, which seeds its actions too.

    Without `env`, or with the id, class or function that the policy was trained on, the training
    `env_kwargs` apply, under any given here. Its wrappers apply to any `env`, unless others are
    given. Actions are sampled if the policy says so, unless `deterministic` is given. An episode
    is cut at `max_steps`, or else only if it seems endless.
    """
    keys = INFO_KEYS.read("info_keys", info_keys)
    factory = factory_for(policy, env, env_kwargs, wrappers, frame_stack, keys)
    return _score(policy, factory, episodes, seed, max_steps, deterministic)


def _score(
    policy: Policy,
    factory: EnvFactory,
    episodes: int,
    seed: int,
    cap: int | None,
    deterministic: bool | None,
    show: Callable[[Any, ExitStack], Any] | None = None,
) -> Evaluation:
    """Play the episodes in the factory's environment, or in what `show` makes of it."""
    count, first = EPISODES.read("episodes", episodes), SEED.read("seed", seed)
    seeds = range(first, first + count)
    state = _played_as(policy, deterministic)
    cap = EPISODE_CAP.read("max_steps", cap)
    until = Episodes(seeds, state.deterministic, cap)
    with factory.code.own_imports(), ExitStack() as stack:
        made = factory.open(stack)
        acting = replace(state, observations=actor_of(policy).observations)
        check_spaces(acting, factory.label, spaces_of(made, factory))
        if has_window := factory.kwargs.get("render_mode") == "human":
            follow_body(made, factory.kwargs)
        evaluator = Evaluator(factory, [show(made, stack) if show else made])
        play = partial(evaluator.play, actor_of(policy))
        played = play(until)
        if not (show or has_window):
            played = replay_if_long(play, until, played, state.longest_episode)[0]
    evaluation = summarise(played, cap, factory.info_keys)
    warn_of_absent_keys(factory.info_keys, by_name(evaluation.info))
    return evaluation


def _played_as(policy: Policy, deterministic: bool | None) -> PolicyState:
    """The policy's data, with a `deterministic` argument in place of its own."""
    state = _checked_state(policy)
    if deterministic is None:
        return state
    return replace(state, deterministic=SWITCH.read("deterministic", deterministic))


def _checked_state(policy: object) -> PolicyState:
    if not isinstance(policy, Policy):
        raise SettingError(f"policy must be a Policy, such as surefoot.load(path), not {policy!r}.")
    return state_of(policy)


def factory_for(
    policy: Policy,
    env: EnvLike | None,
    env_kwargs: Any,
    wrappers: Any,
    frame_stack: Any = None,
    info_keys: tuple[str, ...] = (),
) -> EnvFactory:
    """The environment to play a policy in: what was given, over what the policy records."""
    state = _checked_state(policy)
    kwargs = KEYWORDS.read("env_kwargs", {} if env_kwargs is None else env_kwargs)
    recorded = NO_WRAPPERS if is_vector(env) else state.wrapping
    trained_on = state.env
    if env is None:
        named = trained_on.id if trained_on and trained_on.is_id else None
        env = recorded_id(named, "policy", recorded.wrappers if wrappers is None else ())
    if trained_on and same_env(name_of(env) or "", trained_on.id):
        _ask_for_unstored(env, trained_on.unstored, kwargs)
        kwargs = kwargs_taken_by(env, policy.env_kwargs) | kwargs
    return make_factory(env, kwargs, wrapping_over(recorded, wrappers, frame_stack), info_keys)


def _ask_for_unstored(env: EnvLike, names: tuple[str, ...], given: Mapping[str, Any]) -> None:
    """Refuse to let the environment's default stand in for an argument that training had."""
    missing = [name for name in kwargs_taken_by(env, dict.fromkeys(names)) if name not in given]
    if missing:
        entries = ", ".join(f"{name!r}: ..." for name in missing)
        raise SettingError(
            f"The policy was trained with {', '.join(missing)} in its env_kwargs, which no file "
            f"can hold. Give that again, as in env_kwargs={{{entries}}}."
        )


def import_arguments(env_id: str | None, wrappers: tuple[str, ...]) -> dict[str, str]:
    """The arguments that a later call needs, because no file may make us import a module."""
    arguments = {"env": env_id} if env_id and ":" in env_id else {}
    if WrapperSpec(wrappers).imports:
        arguments["wrappers"] = ", ".join(wrappers)
    return arguments


def import_flags(env_id: str | None, wrappers: tuple[str, ...]) -> list[str]:
    """The same for a later command."""
    return as_flags(import_arguments(env_id, wrappers))


def as_flags(arguments: Mapping[str, str]) -> list[str]:
    """Keyword arguments as the words of a command."""
    return [word for name, value in arguments.items() for word in (f"--{name}", value)]


def wrapping_over(recorded: WrapperSpec, wrappers: Any, frame_stack: Any) -> WrapperSpec:
    """The wrapping that was given, or else what a file records, unless that imports a module."""
    if wrappers is None and recorded.imports:
        raise SettingError(
            f"The file names the wrappers {', '.join(recorded.wrappers)!r}, and making "
            f"{recorded.imports[0]} would import a module. If you trust it, add "
            f"{shlex.join(import_flags(None, recorded.wrappers))} (wrappers= in Python)."
        )
    frames = recorded.frame_stack if frame_stack is None else frame_stack
    return WrapperSpec(
        recorded.wrappers if wrappers is None else WRAPPERS.read("wrappers", wrappers),
        FRAME_STACK.read("frame_stack", frames),
    )


def recorded_id(env_id: object, owner: str, wrappers: tuple[str, ...]) -> str:
    """The id that a file records, unless making it would import a module.

    `wrappers` are those that it records and that were not given, so that one message has all flags.
    """
    if not isinstance(env_id, str):
        raise SettingError(
            f"The {owner} does not name its environment, because it was not trained on an id. "
            "Give one with --env (env= in Python)."
        )
    if ":" in env_id:
        raise SettingError(
            f"The {owner} names {env_id!r}, and making that would import a module. If you "
            f"trust it, add {shlex.join(import_flags(env_id, wrappers))} (env= in Python)."
        )
    return env_id


def video(
    policy: Policy,
    out: PathLike,
    env: EnvLike | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: str | Sequence[str | type] | None = None,
    max_steps: int | None = None,
    width: int | None = None,
    deterministic: bool | None = None,
) -> Evaluation:
    """Film the episodes that `evaluate` would play, to an .mp4 or a .gif `width` pixels wide.

    An environment that holds a `mujoco.MjModel` and a `mujoco.MjData` needs no `render`. If it has
    one, and is ready-made or comes from a factory that takes no `render_mode`, it must have
    `render_mode="rgb_array"`.
    """
    from surefoot.report import film

    path = output_path(out, *film.MAX_FRAME_RATE)
    width = optional(whole(16, 4096)).read("width", width)
    factory = factory_for(policy, env, env_kwargs, wrappers)

    def show(made: Any, stack: ExitStack) -> Any:
        if not (is_vector(made) or film.has_render(made)) and find_simulator(made):
            choose_back_end()
            from surefoot.report.mujoco_view import MuJoCoView

            made = stack.enter_context(MuJoCoView(made, width))
        elif isinstance(unwrapped(made), CompiledEnv) and film.has_render(made):
            made.unwrapped.render_mode = made.render_mode or "rgb_array"
        if is_vector(made) or made.render_mode != "rgb_array":
            raise EnvError(
                f'To film {factory.label}, make one Env with render_mode="rgb_array" and a render '
                "method, or one that has a mujoco.MjModel and a mujoco.MjData as attributes."
            )
        if hasattr(made.unwrapped, "mujoco_renderer"):
            choose_back_end()
            follow_body(made, factory.kwargs)
        return film.Camera(made, path, width, stack)

    with drawing():
        if _is_made_with_render_mode(env, factory):
            factory = replace(factory, kwargs=factory.kwargs | _FILMED)
        return _score(policy, factory, episodes, seed, max_steps, deterministic, show)


def _is_made_with_render_mode(env: EnvLike | None, factory: EnvFactory) -> bool:
    """Whether to give it that argument. Only a trial shows what class an id stands for."""
    from surefoot.report.film import has_render

    if not factory.env_id:
        return callable(env) and "render_mode" in inspect.signature(env).parameters
    with factory.code.own_imports(), ExitStack() as stack:
        made = factory.open(stack, quiet=True)
        if isinstance(inner := unwrapped(made), CompiledEnv):
            return has_render(made) and bool(kwargs_taken_by(type(inner), _FILMED))
        return has_render(made)


def export(policy: Policy, out: PathLike, *, deterministic: bool | None = None) -> None:
    """Write the map from raw observations to actions, as .onnx or as a C99 .h.

    It samples them if the policy says so, unless `deterministic` is given. An export that does
    not act as `predict` does is refused.
    """
    path, state = output_path(out, ".onnx", ".h"), _played_as(policy, deterministic)
    if path.suffix.lower() == ".h":
        from surefoot.interchange.c_header import c_header

        write_atomically(path, c_header(state).encode())
    else:
        from surefoot.interchange.onnx_policy import onnx_model

        write_atomically(path, onnx_model(state).SerializeToString())
