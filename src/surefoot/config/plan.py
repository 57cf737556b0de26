"""From what a user gave to all that a run starts with. Every refusal comes before any work."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from surefoot.algorithms import Algorithm
from surefoot.config.memory import check_memory
from surefoot.config.presets import preset_named
from surefoot.config.run import Config, RandomStreams, RunSettings, resolve, resolve_run
from surefoot.core import settings
from surefoot.core.errors import SettingError
from surefoot.engines.architecture import Architecture, DenseArchitecture
from surefoot.engines.backend import (
    Backend,
    choose_backend,
    initial_weights,
    make_architecture,
    observation_layout,
)
from surefoot.engines.networks import CNN, MLP, Modules, Network, Recurrent, is_module
from surefoot.envs.compiled.selection import try_compiling
from surefoot.envs.compiled.twins.base import NotCompiled
from surefoot.envs.factory import EnvFactory, EnvLike, kwargs_taken_by, make_factory
from surefoot.envs.probe import EnvInfo, check_spaces, makes_vector, probe
from surefoot.policy.env_spec import EnvName
from surefoot.policy.normaliser import Normaliser, RunningMoments
from surefoot.policy.state import PolicyState
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import mask_columns
from surefoot.spaces.observations import ObservationLayout, height_and_width, is_image
from surefoot.spaces.tree import leaves_of

LEAST_SIDE_FOR_CNN = 16


class Plan(NamedTuple):
    """A run that is ready to start."""

    config: Config
    factory: EnvFactory
    eval_factory: EnvFactory | None
    backend: Backend
    policy: PolicyState
    has_trained_policy: bool
    env_form: str  # how its environments are stepped, in words
    time_limit: int | None  # as the environment declares it
    has_tasks_gamma: bool  # whether γ is the preset's exception for this task
    env_title: str  # what tells its environment from another run's, in a plot


def as_network(network: object) -> Network:
    """A `network` argument as settings. A bare module is a trunk."""
    if network is None:
        return Network()
    if is_module(network):
        return Modules(trunk=network)
    if isinstance(network, Recurrent):
        kind = Network if network.trunk is None else Modules
        return kind(**settings.belonging_to(kind, settings.given(network) | {"cell": network.cell}))
    if not isinstance(network, Network):
        raise SettingError(
            "network must be surefoot.MLP(), surefoot.CNN(), surefoot.Recurrent(), "
            f"surefoot.Modules(...) or an instance of torch.nn.Module, not {network!r}."
        )
    return network


def make_plan(
    env: EnvLike,
    eval_env: EnvLike | None,
    given: Mapping[str, Any],
    algorithm: Algorithm,
    network: object,
    start: PolicyState | None = None,
    *,
    resuming: bool = False,
) -> Plan:
    """Look at the environment, resolve the settings and make a policy, or fit `start` to them.

    With `resuming`, `start` is a stored run's policy, and that run goes on as it was.
    """
    run, asked = resolve_run(given, algorithm), as_network(network)
    factory = _make_training_factory(env, run, resolve_run(given, algorithm, is_vector=True))
    needs_copies = run.n_envs > 1 or (run.eval_every > 0 and eval_env is None)
    is_new = not resuming
    env_info = probe(
        factory, needs_copies=needs_copies, wants_masks=run.action_masks, check_wrappers=is_new
    )
    if resuming and start and env_info.mask_key and not start.actions.masked:
        env_info = env_info._replace(masked=False, mask_key=None)
        given = {**given, "action_masks": False}
    if factory.is_instance or env_info.vector_size:
        can_evaluate = eval_env is not None or not factory.is_instance
        given = settings_for_fixed_envs(given, env_info.vector_size or 1, can_evaluate=can_evaluate)

    config = resolve(given, algorithm, _choose_network(asked, env_info), env_info)
    backend = choose_backend(config.network, run.engine, run.device)
    if start:
        policy = _adapt_policy(start, config, env_info, factory)
    else:
        policy = make_initial_policy(config, env_info, factory.name)
        if "rescale_actions" not in given:
            _refuse_placeholder_bounds(policy.actions)
    mask_columns(policy.observations, policy.actions)  # which refuses a mask that does not fit
    factory, env_form = _choose_form(factory, env_info, config.run, policy)
    eval_factory = _make_eval_factory(factory, eval_env, config.run)
    if eval_factory and eval_factory is not factory:
        eval_info = probe(eval_factory, needs_copies=False, check_wrappers=is_new)
        check_spaces(policy, eval_factory.label, eval_info)
        eval_factory, _ = _choose_form(eval_factory, eval_info, config.run, policy)
    exceptions = preset_named(config.run.preset).exceptions_for(algorithm._name, env_info.module)
    has_tasks_gamma = "gamma" in exceptions and "gamma" not in settings.given(algorithm)
    return Plan(
        config=config,
        factory=factory,
        eval_factory=eval_factory,
        backend=backend,
        policy=policy,
        has_trained_policy=start is not None,
        env_form=env_form,
        time_limit=env_info.time_limit,
        has_tasks_gamma=has_tasks_gamma,
        env_title=_title_of(factory, env_info),
    )


def _title_of(factory: EnvFactory, env_info: EnvInfo) -> str:
    """A function's name is not enough, since a script's `make_env` may make any environment."""
    if factory.is_instance or factory.label == env_info.kind:
        return env_info.kind
    return factory.env_id or f"{env_info.kind} from {factory.label}"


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


def _choose_form(
    factory: EnvFactory, env_info: EnvInfo, run: RunSettings, policy: PolicyState
) -> tuple[EnvFactory, str]:
    """The factory, marked as compiled if it can be, and what the start-up line says of that."""
    if not env_info.may_compile:
        return factory, "in Python"
    try:
        if not run.compile_env:
            raise NotCompiled("compile_env is off")
        if not isinstance(policy.architecture, DenseArchitecture):
            raise NotCompiled("only an MLP acts in a compiled rollout")
        is_twin = try_compiling(factory, masked=policy.actions.masked)
    except NotCompiled as reason:
        return factory, f"in Python, because {reason}"
    return replace(factory, compiled=True), "as a compiled twin" if is_twin else "compiled"


def make_initial_policy(config: Config, env_info: EnvInfo, env: EnvName | None) -> PolicyState:
    """An untrained policy for these spaces."""
    run, network = config.run, config.network
    observations = observation_layout(env_info.observation_space, network)
    actions = ActionLayout(env_info.action_space, rescale=run.rescale_actions)
    actions = actions.with_masks(env_info.masked, env_info.mask_key)
    architecture = make_architecture(network, observations, actions.heads, run.seed)
    config.algorithm._check_actor(architecture)
    check_memory(config, observations, architecture, env_info.state_bytes)
    normaliser = None
    if run.norm_obs and observations.continuous.any():
        normaliser = _first_normaliser(observations, architecture, actions.mask_key)
    parameters, buffers = initial_weights(architecture, RandomStreams(run.seed).network())
    return PolicyState(
        observations, actions, architecture, parameters, buffers, normaliser, 1.0, env, run.wrapping
    )


def _first_normaliser(
    observations: ObservationLayout, architecture: Architecture, mask_key: str | None
) -> Normaliser:
    """Indices and an action mask stay as they are. Numbers that share weights share statistics."""
    use = architecture.trace_inputs()
    skipped = set(use.indices)
    for leaf, in_pixels, columns, _ in observations.parts:
        if leaf.path[:1] == (mask_key,) and not in_pixels:
            skipped.update(range(columns.start, columns.stop))
    moments = RunningMoments.empty(observations.size)
    return Normaliser(moments, skipped=tuple(sorted(skipped)), groups=use.groups)


def _refuse_placeholder_bounds(actions: ActionLayout) -> None:
    if bounds := actions.placeholder_bounds:
        raise SettingError(
            f"An action has the bounds {bounds[0]:g} and {bounds[1]:g}, and the policy would act "
            'at that scale. If they only mean "no bound", write np.inf or set '
            "rescale_actions=False. If they are real, set rescale_actions=True."
        )


def _adapt_policy(
    start: PolicyState, config: Config, env_info: EnvInfo, factory: EnvFactory
) -> PolicyState:
    check_spaces(start, factory.label, env_info)
    config.algorithm._check_actor(start.architecture)
    check_memory(config, start.observations, start.architecture, env_info.state_bytes)
    actions = start.actions.with_masks(env_info.masked, env_info.mask_key)
    return replace(start, actions=actions, env=factory.name, wrapping=config.run.wrapping)


def _choose_network(network: Network, env_info: EnvInfo) -> Network:
    """The network that was asked for, or else the kind that suits the observations."""
    if type(network) is not Network:
        return network
    leaves = leaves_of(env_info.observation_space, "observation")
    sides = [min(height_and_width(leaf.shape)) for leaf in leaves if is_image(leaf.space)]
    kind = CNN if max(sides, default=0) >= LEAST_SIDE_FOR_CNN else MLP
    return kind(**settings.given(network))


def settings_for_fixed_envs(
    given: Mapping[str, Any], size: int, *, can_evaluate: bool
) -> dict[str, Any]:
    """The run settings for a ready `Env` or a vector environment, which has `size` copies."""
    asked, fixed = RunSettings(**given), {"n_envs": size, "workers": 1}
    for name, value in fixed.items():
        if name in given and getattr(asked, name) != value:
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
        return {**given, **fixed}
    if "eval_every" in given and asked.eval_every:
        raise SettingError(
            "Evaluation needs a second environment, and a ready Env cannot be copied. Give "
            "eval_env, or an id or a factory as env."
        )
    return {**given, **fixed, "eval_every": 0}


def _make_eval_factory(
    factory: EnvFactory, eval_env: EnvLike | None, run: RunSettings
) -> EnvFactory | None:
    """Where evaluation environments come from. They get the run's `env_kwargs` too."""
    if not run.eval_every:
        if run.best_by != "return":
            raise SettingError(
                "best_by chooses among evaluations, and this run has none. Remove it, or set "
                "eval_every, and for a ready Env also eval_env."
            )
        return None
    if eval_env is None:
        return factory
    kwargs = kwargs_taken_by(eval_env, run.env_kwargs)
    return make_factory(eval_env, kwargs, run.wrapping, run.info_keys)
