"""How a run makes its training and evaluation environments, and what those allow it to set."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from surefoot.algorithms import Algorithm
from surefoot.config.opponents import Opponents
from surefoot.config.run import RunSettings, resolve_run
from surefoot.config.validation import NO_VALIDATION, Validation
from surefoot.core.errors import SettingError
from surefoot.engines.architecture import DenseArchitecture
from surefoot.envs.compiled.selection import try_compiling
from surefoot.envs.compiled.twins.base import NotCompiled
from surefoot.envs.factory import EnvFactory, EnvLike, kwargs_taken_by, make_factory
from surefoot.envs.probe import EnvInfo, check_spaces, makes_vector, probe
from surefoot.policy.any_rows import fitted_to_rows
from surefoot.policy.state import PolicyState
from surefoot.policy.teams import JointLayout, check_roster, groups_of


def try_training_env(
    env: EnvLike,
    eval_env: EnvLike | None,
    given: Mapping[str, Any],
    algorithm: Algorithm,
    resumed: PolicyState | None,
) -> tuple[EnvFactory, EnvInfo, Mapping[str, Any]]:
    """Its factory, what a trial copy shows, and `given` with the settings that follow from that.

    `resumed` is the policy of a stored run, which goes on as it was.
    """
    run = resolve_run(given, algorithm)
    factory = _make_training_factory(env, run, resolve_run(given, algorithm, is_vector=True))
    needs_copies = run.n_envs > 1 or (run.eval_every > 0 and eval_env is None)
    env_info = probe(
        factory, needs_copies=needs_copies, wants_masks=run.action_masks, check_wrappers=not resumed
    )
    if resumed and env_info.mask_key and not resumed.actions.masked:
        env_info = env_info._replace(masked=False, mask_key=None)
        given = {**given, "action_masks": False}
    if factory.is_instance or env_info.vector_size:
        # Limits cannot do without evaluations, which may interrupt the training episodes.
        can_evaluate = eval_env is not None or not factory.is_instance or bool(run.limits)
        given = _settings_for_fixed_envs(given, env_info.vector_size or 1, can_evaluate)
    if not resumed:
        interrupts_training = factory.is_instance and eval_env is None and bool(run.limits)
        given = {**_defaults_for_simulator(env_info, run, interrupts_training), **given}
    return factory, env_info, given


def _defaults_for_simulator(
    env_info: EnvInfo, run: RunSettings, interrupts_training: bool
) -> dict[str, Any]:
    """The policy goes to the environment's GPU, and a `VecEnv` spends few steps on evaluation.

    One evaluation steps all its environments for a whole episode. Evaluations are as rare where
    they use the training environment, so that most of its episodes can end.
    """
    defaults: dict[str, Any] = {}
    if env_info.device != "cpu" and run.engine != "compiled":
        defaults["device"] = env_info.device
    if env_info.is_vec_env:
        defaults["deterministic"] = True
    if env_info.is_vec_env or interrupts_training:
        evaluation_steps = (env_info.vector_size or 1) * (env_info.time_limit or 0)
        defaults["eval_every"] = max(run.eval_every, 4 * evaluation_steps)
    return defaults


def _make_training_factory(env: EnvLike, run: RunSettings, plain: RunSettings) -> EnvFactory:
    """`plain` is `run` without the preset's preprocessing, which a vector environment does itself.

    Of the preset's keyword arguments, any other environment gets those that it takes.
    """
    added = {key: value for key, value in run.env_kwargs.items() if key not in plain.env_kwargs}
    has_preprocessing = bool(added) or run.wrapping != plain.wrapping
    if has_preprocessing and makes_vector(make_factory(env, plain.env_kwargs)):
        return make_factory(env, plain.env_kwargs, plain.wrapping, plain.info_keys)
    kwargs = kwargs_taken_by(env, added) | plain.env_kwargs
    return make_factory(env, kwargs, run.wrapping, run.info_keys)


def choose_form(
    factory: EnvFactory,
    env_info: EnvInfo,
    run: RunSettings,
    policy: PolicyState,
    stays_in_python: bool,
    opponents: Opponents,
) -> tuple[EnvFactory, str]:
    """The factory, marked as compiled if it can be, and what the start-up line says of that."""
    if not env_info.may_compile:
        return factory, "in Python"
    try:
        if not run.compile_env:
            raise NotCompiled("compile_env is off")
        if policy.team:
            _check_players(policy, opponents)
        if not isinstance(policy.architecture, DenseArchitecture):
            raise NotCompiled("only an MLP or Entities acts in a compiled rollout")
        if stays_in_python:
            raise NotCompiled("it did before this resume")
        is_twin = try_compiling(factory, policy)
    except NotCompiled as reason:
        return factory, f"in Python, because {reason}"
    return replace(factory, compiled=True), "as a compiled twin" if is_twin else "compiled"


def _check_players(policy: PolicyState, opponents: Opponents) -> None:
    """Raise `NotCompiled` unless all of them can act in a compiled rollout."""
    rivals = {f"the opponent {name}": rival for name, rival in opponents.rivals().items()}
    for name, player in ({"the policy": policy} | rivals).items():
        if not isinstance(player, PolicyState):
            raise NotCompiled(f"{name} is a Python function")
        for own in groups_of(player):
            if not isinstance(own.architecture, DenseArchitecture) or own.observations.rows:
                raise NotCompiled(f"compiled agents need an MLP, and {name} has another network")
    if JointLayout(policy, for_critics=False).observations.pixel_size:
        raise NotCompiled("its agents observe images")


def _settings_for_fixed_envs(
    given: Mapping[str, Any], size: int, can_evaluate: bool
) -> dict[str, Any]:
    """The run settings for a ready `Env` or a vector environment, which has `size` copies."""
    asked = RunSettings(**given)
    for name, value in {"n_envs": size, "workers": 1}.items():
        if name in given and getattr(asked, name) not in (value, None):
            raise SettingError(
                f"{name}={given[name]} does not fit: a ready Env or a vector environment cannot be "
                f"copied or shared out, so {name} is {value}. Give an id or a factory for one Env."
            )
    if asked.worker_restarts:
        raise SettingError(
            "worker_restarts needs environments that a new process can make again. Give an id or "
            "a factory for one Env."
        )
    if can_evaluate:
        return {**given, "n_envs": size}
    if "eval_every" in given and asked.eval_every:
        raise SettingError(
            "Evaluation needs a second environment, and a ready Env cannot be copied. Give "
            "eval_env, or an id or a factory as env."
        )
    return {**given, "n_envs": size, "eval_every": 0}


def make_validation(
    factory: EnvFactory,
    eval_env: EnvLike | None,
    run: RunSettings,
    policy: PolicyState,
    *,
    is_new: bool,
    stays_in_python: bool,
    opponents: Opponents,
) -> Validation:
    """Where evaluation environments come from. Their `eval_env_kwargs` go over `env_kwargs`."""
    if not run.eval_every:
        if run.best_by != "return" or run.eval_env_kwargs:
            use = "eval_env_kwargs is for" if run.eval_env_kwargs else "best_by chooses among"
            raise SettingError(
                f"{use} evaluations, and this run has none. Remove it, or set eval_every, and for "
                "a ready Env also eval_env."
            )
        return NO_VALIDATION
    if eval_env is not None:
        kwargs = kwargs_taken_by(eval_env, run.env_kwargs) | run.eval_env_kwargs
        eval_factory = make_factory(eval_env, kwargs, run.wrapping, run.info_keys)
    elif not run.eval_env_kwargs:
        return Validation(factory)
    elif factory.is_instance:
        raise SettingError("eval_env_kwargs cannot change a ready Env. Give an id or a factory.")
    else:
        eval_factory = replace(factory, kwargs=factory.kwargs | run.eval_env_kwargs, compiled=False)
    eval_info = probe(eval_factory, needs_copies=False, check_wrappers=is_new)
    check_roster(policy, eval_factory.label, eval_info.roster)
    if not policy.team:
        policy = fitted_to_rows(policy, eval_info)
        check_spaces(policy, eval_factory.label, eval_info)
    eval_factory, _ = choose_form(eval_factory, eval_info, run, policy, stays_in_python, opponents)
    return Validation(eval_factory, None if policy.team else eval_info)
