"""The policy that a run starts with: a new one, or a trained one fitted to its environment."""

from dataclasses import replace

from surefoot.config.memory import check_memory
from surefoot.config.run import Config, RandomStreams
from surefoot.core.errors import SettingError
from surefoot.engines.architecture import ACTOR, CRITIC, Architecture
from surefoot.engines.backend import initial_weights, make_architecture, observation_layout
from surefoot.engines.networks import Network
from surefoot.envs.factory import EnvFactory
from surefoot.envs.probe import EnvInfo, check_spaces
from surefoot.maths.bins import Bins
from surefoot.policy.env_spec import EnvName
from surefoot.policy.normaliser import Normaliser, RunningMoments
from surefoot.policy.state import PolicyState
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.masks import mask_columns
from surefoot.spaces.observations import ObservationLayout


def first_policy(
    config: Config,
    env_info: EnvInfo,
    factory: EnvFactory,
    start: PolicyState | None,
    *,
    trust_bounds: bool,
) -> PolicyState:
    """`start` with this run's masks and environment, or else an untrained policy.

    Without `trust_bounds`, a new policy refuses action bounds that look like "no bound".
    """
    if start:
        check_spaces(start, factory.label, env_info)
        start = _with_critics_of_run(start, config)
        check_memory(config, start.observations, start.architecture, env_info)
        actions = start.actions.with_masks(env_info.masked, env_info.mask_key)
        policy = replace(start, actions=actions, env=factory.name, wrapping=config.run.wrapping)
    else:
        policy = make_initial_policy(config, env_info, factory.name)
        if (bounds := policy.actions.placeholder_bounds) and not trust_bounds:
            raise SettingError(
                f"An action has the bounds {bounds[0]:g} and {bounds[1]:g}, and the policy would "
                'act at that scale. If they only mean "no bound", write np.inf or set '
                "rescale_actions=False. If they are real, set rescale_actions=True."
            )
    mask_columns(policy.observations, policy.actions)  # which refuses a mask that does not fit
    return policy


def _architecture_for(
    config: Config, network: Network, observations: ObservationLayout, actions: ActionLayout
) -> Architecture:
    """The model with the critics that this run needs, if its algorithm can train that."""
    run, has_action_critics = config.run, config.algorithm._has_action_critics
    architecture = make_architecture(
        network, observations, actions, run.seed, len(run.limits), has_action_critics
    )
    config.algorithm._check_actor(architecture)
    return architecture


def _with_critics_of_run(start: PolicyState, config: Config) -> PolicyState:
    """With the run's limits. A critic is new if the run needs another kind, or has other costs."""
    run, old = config.run, start.architecture
    has_same_kind = old.has_action_critics == config.algorithm._has_action_critics
    if has_same_kind and list(start.limits) == list(run.limits) and old.costs == len(run.limits):
        config.algorithm._check_actor(old)
        return replace(start, limits=run.limits)
    architecture = _architecture_for(config, old.network, start.observations, start.actions)
    parameters, buffers = initial_weights(architecture, RandomStreams(run.seed).network())
    kept = [ACTOR, *old.critics_like(CRITIC)] if has_same_kind else [ACTOR]
    for name in old.spans.keys() & kept:
        parameters[architecture.spans[name]] = start.parameters[old.spans[name]]
    for name in buffers:
        if architecture.owner_of(name) in kept:
            buffers[name] = start.buffers[name]
    return replace(
        start,
        value_scale=value_scale_for(start, architecture),
        architecture=architecture,
        parameters=parameters,
        buffers=buffers,
        limits=run.limits,
        bins={name: bins for name, bins in start.bins.items() if name in kept},
    )


def value_scale_for(start: PolicyState, architecture: Architecture) -> float:
    """The unit for this model's critic. Bins need none, and their radius suits one without them."""
    if start.architecture.has_action_critics == architecture.has_action_critics:
        return start.value_scale
    return start.value_scale * start.bins.get(CRITIC, Bins()).radius or 1.0


def make_initial_policy(config: Config, env_info: EnvInfo, env: EnvName | None) -> PolicyState:
    """An untrained policy for these spaces."""
    run, network = config.run, config.network
    observations = observation_layout(env_info.observation_space, network)
    actions = ActionLayout(env_info.action_space, rescale=run.rescale_actions)
    actions = actions.with_masks(env_info.masked, env_info.mask_key)
    architecture = _architecture_for(config, network, observations, actions)
    check_memory(config, observations, architecture, env_info)
    normaliser = None
    if run.norm_obs and observations.continuous.any():
        normaliser = _first_normaliser(observations, architecture, actions.mask_key)
    parameters, buffers = initial_weights(architecture, RandomStreams(run.seed).network())
    return PolicyState(
        observations,
        actions,
        architecture,
        parameters,
        buffers,
        normaliser,
        value_scale=1.0,
        env=env,
        wrapping=run.wrapping,
        limits=run.limits,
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
    mirror = architecture.symmetry.observations if architecture.symmetry else None
    return Normaliser(
        moments,
        skipped=tuple(sorted(skipped)),
        groups=use.groups,
        mirror=mirror,
        rows=observations.rows,
    )
