"""The public functions on a trained policy: `load`, `evaluate`, `video` and `export`."""

import inspect
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot.api.scoring import SWEEP, Scoring, episode_seeds, reported_limits, score, sweep_values
from surefoot.config.plan import as_network
from surefoot.config.run import EPISODE_CAP, INFO_KEYS
from surefoot.core.errors import EnvError, SettingError
from surefoot.core.files import PathLike, as_path, output_path, write_atomically
from surefoot.core.settings import without_none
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
from surefoot.envs.scenario_files import read_scenarios
from surefoot.envs.teams import PettingZooGame
from surefoot.policy.env_spec import FRAME_STACK, NO_WRAPPERS, WRAPPERS, WrapperSpec, same_env
from surefoot.policy.file import read_policy_file
from surefoot.policy.limits import LIMITS
from surefoot.policy.policy import Policy, state_of
from surefoot.policy.state import PolicyState
from surefoot.policy.teams import group_for, groups_of, random_player
from surefoot.report.notices import warn_of_absent_keys
from surefoot.report.page import page_of
from surefoot.report.screens import choose_back_end, drawing, find_simulator, follow_body
from surefoot.report.text import by_name
from surefoot.rollout.collector import Episodes
from surefoot.rollout.evaluation import Evaluation
from surefoot.rollout.matches import RANDOM
from surefoot.training import run_folder
from surefoot.workers.players import Player, PlayerLike, read_player

ScenariosLike = Iterable[Mapping[str, Any]] | PathLike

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
    policy: PlayerLike,
    env: EnvLike | None = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    scenarios: ScenariosLike | None = None,
    baseline: PlayerLike | None = None,
    against: PlayerLike | None = None,
    limits: Mapping[str, float] | str | None = None,
    sweep: Mapping[str, Iterable[Any]] | str | Sequence[str] | None = None,
    report: PathLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: str | Sequence[str | type] | None = None,
    frame_stack: int | None = None,
    max_steps: int | None = None,
    deterministic: bool | None = None,
    info_keys: str | Sequence[str] = (),
) -> Evaluation:
    """Play 10 episodes, or each scenario once. Episode i starts from `reset(seed=seed + i)`.

    `policy` and `baseline` are each a `Policy` or its path, a function of the observation, or
    "file.py:function". Both play the same episodes. `scenarios` are the `options` of each `reset`,
    as dicts or as a CSV or JSON Lines file. `limits` are checked besides the policy's own. `sweep`
    repeats it all with each value of an argument or a field, and `report` names an .html file.
    In a game, `against` is the opponent, and the policy takes each side in turn.

    Without `env`, or with the id, class or function that the policy was trained on, the training
    `env_kwargs` apply, under any given here. Its wrappers apply to any `env`, unless others are
    given. Actions are sampled if the policy says so, unless `deterministic` is given. An episode
    is cut at `max_steps`, or else only if it seems endless.
    """
    path = None if report is None else output_path(report, ".html", ".htm")
    player, keys = read_player("policy", policy, load), INFO_KEYS.read("info_keys", info_keys)
    other = None if baseline is None else read_player("baseline", baseline, load)
    opponent = _opponent_of(player, against)
    swept = SWEEP.read("sweep", {} if sweep is None else sweep)
    rows = [] if scenarios is None else read_scenarios(scenarios)
    seeds = episode_seeds(episodes, seed, rows, default=10)
    until = _episodes_of(player, seeds, max_steps, deterministic)
    factory = _factory_of(player, env, env_kwargs, wrappers, frame_stack, keys)
    own_limits = state_of(player.policy).limits if player.policy else {}
    all_limits = {**own_limits, **LIMITS.read("limits", limits)}

    def follow(made: Any, stack: ExitStack) -> Any:
        follow_body(made, factory.kwargs)
        return made

    scoring = Scoring(player, factory, until, rows, other, all_limits, against=opponent)
    evaluation = score(scoring, follow if factory.kwargs.get("render_mode") == "human" else None)
    warn_of_absent_keys(keys, by_name(evaluation.info))
    scoring = scoring._replace(known_keys=reported_limits(evaluation))
    points = [point for name in swept for point in sweep_values(scoring, name, swept[name])]
    evaluation = replace(evaluation, sweep=points)
    if path:
        write_atomically(path, page_of(evaluation, _facts_of(scoring, scenarios)).encode())
    return evaluation


def _opponent_of(player: Player, against: PlayerLike | None) -> Player | None:
    """A policy for a game between rivals plays the random player, unless it is given another."""
    state = state_of(player.policy) if player.policy else None
    if against not in (None, RANDOM):
        return read_player("opponent", against, load)
    if state and state.team and (against or state.team.are_rivals):
        return Player(Policy(random_player(state)), "opponent", RANDOM)
    if against:
        raise SettingError("against needs a trained policy for several agents to play at random.")
    return None


def _episodes_of(player: Player, seeds: range, max_steps: Any, deterministic: Any) -> Episodes:
    cap = EPISODE_CAP.read("max_steps", max_steps)
    if player.policy:
        return Episodes(seeds, _played_as(player.policy, deterministic).deterministic, cap)
    return Episodes(seeds, deterministic=True, max_steps=cap)


def _factory_of(
    player: Player,
    env: EnvLike | None,
    env_kwargs: Any,
    wrappers: Any,
    frame_stack: Any = None,
    info_keys: tuple[str, ...] = (),
) -> EnvFactory:
    if player.policy:
        return factory_for(player.policy, env, env_kwargs, wrappers, frame_stack, info_keys)
    if env is None:
        raise SettingError("A function names no environment. Give one with --env (env= in Python).")
    kwargs = KEYWORDS.read("env_kwargs", {} if env_kwargs is None else env_kwargs)
    return make_factory(env, kwargs, wrapping_over(NO_WRAPPERS, wrappers, frame_stack), info_keys)


def _facts_of(scoring: Scoring, scenarios: object) -> dict[str, object]:
    """What a report says was evaluated. The environment's arguments may be private, or large."""
    seeds = scoring.until.seeds
    facts = {
        "Policy": scoring.player.name,
        "Baseline": scoring.baseline and scoring.baseline.name,
        "Environment": scoring.factory.label,
        "Scenarios": Path(scenarios).name if isinstance(scenarios, str | os.PathLike) else None,
        "Episodes": f"{len(seeds):,}, with the seeds {seeds[0]} to {seeds[-1]}",
    }
    return without_none(**facts)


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
    policy: PlayerLike,
    out: PathLike,
    env: EnvLike | None = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    scenarios: ScenariosLike | None = None,
    against: PlayerLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: str | Sequence[str | type] | None = None,
    max_steps: int | None = None,
    width: int | None = None,
    deterministic: bool | None = None,
) -> Evaluation:
    """Film the episodes that `evaluate` would play, to an .mp4 or a .gif `width` pixels wide.

    That is one episode by default, or else each scenario.

    An environment that holds a `mujoco.MjModel` and a `mujoco.MjData` needs no `render`. If it has
    one, and is ready-made or comes from a factory that takes no `render_mode`, it must have
    `render_mode="rgb_array"`.
    """
    from surefoot.report import film

    path = output_path(out, *film.MAX_FRAME_RATE)
    width = optional(whole(16, 4096)).read("width", width)
    player = read_player("policy", policy, load)
    rows = [] if scenarios is None else read_scenarios(scenarios)
    seeds = episode_seeds(episodes, seed, rows, default=1)
    until = _episodes_of(player, seeds, max_steps, deterministic)
    factory = _factory_of(player, env, env_kwargs, wrappers)

    def show(made: Any, stack: ExitStack) -> Any:
        if not (is_vector(made) or film.has_render(made)) and find_simulator(made):
            choose_back_end()
            from surefoot.report.mujoco_view import MuJoCoView

            made = stack.enter_context(MuJoCoView(made, width))
        elif isinstance(unwrapped(made), CompiledEnv) and film.has_render(made):
            made.unwrapped.render_mode = made.render_mode or "rgb_array"
        elif isinstance(made, PettingZooGame):
            made.render_mode = made.game.unwrapped.render_mode = "rgb_array"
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
        opponent = _opponent_of(player, against)
        return score(Scoring(player, factory, until, rows, against=opponent), show)


def _is_made_with_render_mode(env: EnvLike | None, factory: EnvFactory) -> bool:
    """Whether to give it that argument. Only a trial shows what class an id stands for."""
    from surefoot.report.film import has_render

    if not factory.env_id:
        return callable(env) and "render_mode" in inspect.signature(env).parameters
    with factory.code.own_imports(), ExitStack() as stack:
        made = factory.open(stack, quiet=True)
        if isinstance(inner := unwrapped(made), CompiledEnv):
            return has_render(made) and bool(kwargs_taken_by(type(inner), _FILMED))
        return has_render(made) and not isinstance(made, PettingZooGame)


def export(
    policy: Policy, out: PathLike, *, deterministic: bool | None = None, agent: Any = None
) -> None:
    """Write the map from raw observations to actions, as .onnx or as a C99 .h.

    It samples them if the policy says so, unless `deterministic` is given. An export that does
    not act as `predict` does is refused. Of several networks, it is that of `agent`.
    """
    path, state = output_path(out, ".onnx", ".h"), _played_as(policy, deterministic)
    state = groups_of(state)[group_for(state.team, agent)]
    if path.suffix.lower() == ".h":
        from surefoot.interchange.c_header import c_header

        write_atomically(path, c_header(state).encode())
    else:
        from surefoot.interchange.onnx_policy import onnx_model

        write_atomically(path, onnx_model(state).SerializeToString())
