"""What algorithms share: their common settings, and what follows from those."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from gymnasium import Space

from surefoot.algorithms.advantages import Experience, Unrolled, compute_advantages
from surefoot.core.errors import SettingError
from surefoot.core.settings import FROM_PRESET, Settings, setting
from surefoot.core.validators import SWITCH, choice, optional, or_auto, real, whole
from surefoot.engines.architecture import ACTOR, Architecture
from surefoot.engines.networks import Network
from surefoot.engines.optimizers import OptimizerConfig, StepRule, optimizer_setting
from surefoot.engines.protocol import Batch, Engine
from surefoot.maths.bins import Bins
from surefoot.maths.schedules import Schedule, scheduled, value_at


@dataclass
class AlgorithmState:
    """What an algorithm carries from one update to the next, besides the engine."""

    rng: np.random.Generator
    coefficients: dict[str, float] = field(default_factory=dict)
    bins: dict[str, Bins] = field(default_factory=dict)  # as in the policy, which stores them

    def stored(self) -> dict[str, Any]:
        """A copy, as entries of a checkpoint's header."""
        return {"coefficients": dict(self.coefficients), "rng": self.rng.bit_generator.state}

    def restore(self, header: Mapping[str, Any]) -> None:
        """Take whichever of them a checkpoint has."""
        self.coefficients = dict(header.get("coefficients", {}))
        if "rng" in header:
            self.rng.bit_generator.state = header["rng"]


class Algorithm(Settings):
    """The settings of a method. `_estimate` and then `_update` are its one step of learning."""

    _name: ClassVar[str]
    _report: ClassVar[type[Any]]  # a NamedTuple, whose fields are columns of metrics.csv
    _has_action_critics: ClassVar[bool] = False

    n_steps: int | None = setting(
        default=None,
        validator=optional(whole(1, 10**8)),
        help="Steps per environment in each rollout. With none, the preset's rollout is divided "
        "among the environments.",
    )
    max_rollout_steps: int | None = setting(
        default=FROM_PRESET,
        validator=optional(whole(1, 10**9)),
        help="Where large rewards are rare, lengthen each rollout until it holds several of them, "
        "up to this many steps over all environments.",
    )
    n_episodes: int | None = setting(
        default=None,
        validator=optional(whole(1, 10**8)),
        help="End an environment's rollout once it has finished this many episodes. n_steps is "
        "then only an upper limit.",
    )
    gamma: float | Literal["auto"] = setting(
        default=FROM_PRESET,
        validator=or_auto(real(0, 1)),
        help="Discount factor. With auto, it follows the episodes' length and how late their "
        "rewards come.",
    )
    gae_lambda: float | Literal["auto"] = setting(
        default=FROM_PRESET,
        validator=or_auto(real(0, 1)),
        help="GAE's lambda: 0 is one-step TD, 1 is Monte Carlo. With auto, it follows the number "
        "of actions and how late the rewards come.",
    )
    finite_horizon: bool | Literal["auto"] = setting(
        default=FROM_PRESET,
        validator=or_auto(SWITCH),
        help="Treat a time limit as the end of the task, with no value after it. With auto, only "
        "if a large reward is paid at the limit.",
    )
    max_std_ratio: float | Schedule | None = setting(
        default=FROM_PRESET,
        validator=optional(scheduled(real(0, above=True))),
        help="Hold the standard deviation of Box actions to at most this multiple of its initial "
        "value.",
    )
    min_std_ratio: float | Schedule | None = setting(
        default=FROM_PRESET,
        validator=optional(scheduled(real(0, above=True))),
        help="The same, for the least that it may be. Where the two cross, max_std_ratio wins.",
    )
    noise_exponent: float = setting(
        default=FROM_PRESET,
        validator=real(0, 2),
        help="Correlate the noise of Box actions in time, so that its power falls as 1 / f to this "
        "power. 0 is white noise, and 1 is pink.",
    )
    optimizer: str = optimizer_setting(default=FROM_PRESET)

    def _check(self, network: Network) -> None:
        """Raise a `SettingError` if these settings cannot train such a network."""

    def _check_env(self, action_space: Space[Any], *, has_agents: bool) -> None:
        """The same for an environment, which has one agent unless it `has_agents`."""

    def _check_actor(self, architecture: Architecture) -> None:
        """The same, for what shows only once the network is built."""

    def _estimate(
        self,
        engine: Engine,
        experience: Experience,
        passes: Mapping[str, Unrolled],
        state: AlgorithmState,
    ) -> Experience:
        """Add values, advantages and targets. `passes` are of the networks that read no action."""
        raise NotImplementedError

    def _update(
        self, engine: Engine, experience: Experience, state: AlgorithmState, progress: float
    ) -> Any:
        """Improve the engine's networks, and report. `progress` is the share of the run spent."""
        raise NotImplementedError


class OnPolicy(Algorithm):
    """A method that learns from the latest rollout alone, by its advantages."""

    count_forced_steps: bool = setting(
        default=FROM_PRESET,
        validator=SWITCH,
        help="Whether an update's mean KL includes the steps whose mask allows just one action. "
        "They add 0, so they loosen any limit on it.",
    )
    critic_target: str = setting(
        default="gae",
        validator=choice("gae", "one_step"),
        help="What the critic learns: advantage + V, or TD error + V.",
    )
    normalize_advantage: bool = setting(
        default=True, validator=SWITCH, help="Standardise the advantages of each minibatch."
    )
    magnet_coef: float = setting(
        default=0.0,
        validator=real(0, 100),
        help="Weight of a penalty on the KL from the running average of the policy, which keeps "
        "self-play from going in circles.",
    )

    def _estimate(
        self,
        engine: Engine,
        experience: Experience,
        passes: Mapping[str, Unrolled],
        state: AlgorithmState,
    ) -> Experience:
        return compute_advantages(engine, experience, passes, self.critic_target)


class OffPolicy(Algorithm):
    """A method that learns from steps drawn from a replay, with critics of actions."""

    _has_action_critics = True

    replay_ratio: float = setting(
        default=FROM_PRESET,
        validator=real(0, 10**4, above=True),
        help="How many steps an update draws from the replay, for each new one.",
    )
    buffer_size: int | Literal["auto"] = setting(
        default="auto",
        validator=or_auto(whole(2, 10**9)),
        help="The most observations that the replay holds. With auto, a million, or as many as "
        "fit in 2 GB.",
    )


def counted_share(algorithm: OnPolicy, architecture: Architecture, batch: Batch) -> float:
    """The share of the steps that the mean KL is taken over. Divide the engine's mean by it."""
    masks = architecture.allowed_actions(batch.observations)
    if algorithm.count_forced_steps or architecture.gaussian_outputs or not masks.size:
        return 1.0
    decisions = sum(head.action_size for head in architecture.heads)  # A forced one has one flag.
    return float(np.mean(masks.sum(axis=1) > decisions)) or 1.0


def log_std_range(
    algorithm: Algorithm, architecture: Architecture, progress: float
) -> tuple[float, float]:
    """The floor and the ceiling of log σ at this point of the run."""
    initial, floor, ceiling = architecture.network.log_std_init, -math.inf, math.inf
    if algorithm.max_std_ratio is not None:
        ceiling = initial + math.log(value_at(algorithm.max_std_ratio, progress))
    if algorithm.min_std_ratio is not None:
        floor = initial + math.log(value_at(algorithm.min_std_ratio, progress))
    return min(floor, ceiling), ceiling


def clamp_log_std(algorithm: Algorithm, engine: Engine, progress: float) -> None:
    """Bring each Gaussian output's log σ into that range."""
    architecture = engine.architecture
    floor, ceiling = log_std_range(algorithm, architecture, progress)
    if architecture.gaussian_outputs and (floor, ceiling) != (-math.inf, math.inf):
        parameters = engine.parameters(ACTOR)
        log_std = parameters[architecture.log_std_span]
        log_std.clip(floor, ceiling, out=log_std)
        engine.set_parameters(ACTOR, parameters)


RATE = scheduled(real(0, 1e6))


class FirstOrder(OnPolicy):
    """A method that takes gradient steps down one loss.

    Loss = -objective + vf_coef · value loss - ent_coef · entropy.
    """

    learning_rate: float | Schedule = setting(
        default=FROM_PRESET, validator=RATE, help="The optimiser's step size."
    )
    critic_learning_rate: float | Schedule | None = setting(
        default=FROM_PRESET,
        validator=optional(RATE),
        help="A step size of its own for a separate critic. With none, learning_rate.",
    )
    weight_decay: float = setting(
        default=FROM_PRESET,
        validator=real(0, 100),
        help="As in AdamW: each step also takes its rate times this share off the weights.",
    )
    actor_epsilon: float = setting(
        default=FROM_PRESET,
        validator=real(1e-12, 1e3),
        help="The optimiser's epsilon for the actor and any trunk. A direction whose gradient is "
        "smaller than this gets a shorter step.",
    )
    ent_coef: float | Schedule = setting(
        default=0.0, validator=scheduled(real(0)), help="Weight of the entropy bonus."
    )
    vf_coef: float = setting(default=0.5, validator=real(0), help="Weight of the value loss.")
    max_grad_norm: float | None = setting(
        default=0.5,
        validator=optional(real(0, above=True)),
        help="A longer gradient is scaled down to this norm.",
    )

    def _check(self, network: Network) -> None:
        if network._shared and self.critic_learning_rate is not None:
            raise SettingError(
                "critic_learning_rate needs a separate critic, because a shared trunk takes one "
                "step for both losses. Remove it and weigh the critic with vf_coef, or remove "
                "shared_layers or set share_trunk to false."
            )

    def _optimizer_config(
        self, architecture: Architecture, progress: float, rate_factor: float = 1.0
    ) -> OptimizerConfig:
        """`rate_factor` multiplies the actor's rate."""
        rate, own = value_at(self.learning_rate, progress), self.critic_learning_rate
        critic = StepRule(rate if own is None else value_at(own, progress), self.weight_decay)
        actor = StepRule(rate_factor * rate, self.weight_decay, self.actor_epsilon)
        rules = dict.fromkeys(architecture.networks, critic) | {ACTOR: actor}
        return OptimizerConfig(rules, self.max_grad_norm or math.inf)
