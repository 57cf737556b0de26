"""What algorithms share: their common settings, advantages and minibatches."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from surefoot.algorithms import sequences
from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.core.settings import FROM_PRESET, Settings, setting
from surefoot.core.validators import SWITCH, choice, optional, or_auto, real, whole
from surefoot.engines.architecture import Architecture
from surefoot.engines.networks import Network
from surefoot.engines.protocol import (
    OPTIMIZERS,
    Batch,
    Engine,
    Minibatches,
    Objective,
    OptimizerConfig,
)
from surefoot.maths.returns import generalized_advantages, td_errors
from surefoot.maths.schedules import Schedule, scheduled, value_at

# A call of the engine has a fixed cost, but Ctrl-C has to wait for its end.
_MOST_JOINED_ROWS = 32_768


@dataclass
class AlgorithmState:
    """What an algorithm carries from one update to the next, besides the engine."""

    rng: np.random.Generator
    coefficients: dict[str, float] = field(default_factory=dict)


class Algorithm(Settings):
    """The settings of an on-policy method. `_update` is its one step of learning."""

    _name: ClassVar[str]
    _report: ClassVar[type[Any]]  # a NamedTuple, whose fields are columns of metrics.csv

    n_steps: int | None = setting(
        default=None,
        validator=optional(whole(1, 10**8)),
        help="Steps per environment in each rollout. With none, the preset's rollout is divided "
        "among the environments.",
    )
    max_rollout_steps: int | None = setting(
        default=FROM_PRESET,
        validator=optional(whole(1, 10**9)),
        help="Where large rewards are rare, lengthen each rollout until it holds about 8 of them, "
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
    optimizer: str = setting(
        default=FROM_PRESET,
        validator=choice(*OPTIMIZERS),
        fixed=True,
        help="adam, or soap: Adam in the eigenbasis of each layer's gradients. TRPO uses it for "
        "the critic.",
    )

    def _check(self, network: Network) -> None:
        """Raise a `SettingError` if these settings cannot train such a network."""

    def _check_actor(self, architecture: Architecture) -> None:
        """The same, for what shows only once the network is built."""

    def _update(self, engine: Engine, batch: Batch, state: AlgorithmState, progress: float) -> Any:
        """Improve the engine's network on `batch`, and report."""
        raise NotImplementedError


def compute_advantages(algorithm: Algorithm, engine: Engine, batch: Batch, values: Array) -> Batch:
    """The batch with Â and the critic's targets. `values` is V under the critic as it is now."""
    ends, gamma = batch.segment_ends, batch.gamma
    next_values = np.roll(values, -1)
    if batch.memory:
        next_values[ends - 1] = sequences.final_values(engine, batch, batch.memory)
    else:
        next_values[ends - 1] = engine.values(batch.final_observations)
    with np.errstate(invalid="ignore", over="ignore"):  # The engine skips non-finite steps.
        errors = td_errors(batch.rewards, values, next_values, batch.terminated, gamma)
        advantages = generalized_advantages(errors, ends, gamma * batch.gae_lambda)
        targets = values + (advantages if algorithm.critic_target == "gae" else errors)
        advantages, targets = advantages.astype(np.float32), targets.astype(np.float32)
        return batch._replace(advantages=advantages, targets=targets)


def recompute_advantages(algorithm: Algorithm, engine: Engine, batch: Batch) -> Batch:
    """The same, once the critic has changed."""
    if batch.memory:
        values, memory = sequences.unroll_critic_again(engine, batch, batch.memory)
        return compute_advantages(algorithm, engine, batch._replace(memory=memory), values)
    return compute_advantages(algorithm, engine, batch, engine.values(batch.observations))


def counted_share(algorithm: Algorithm, architecture: Architecture, batch: Batch) -> float:
    """The share of the steps that the mean KL is taken over. Divide the engine's mean by it."""
    masks = batch.observations.masks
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
        parameters = engine.actor_parameters()
        log_std = parameters[architecture.groups["log_std"]]
        log_std.clip(floor, ceiling, out=log_std)
        engine.set_actor_parameters(parameters)


def make_minibatches(
    count: int, batch_size: int | None, rng: np.random.Generator, epochs: int = 1
) -> Minibatches:
    """Random minibatches for each epoch. A remainder of under half of one joins the last."""
    size = batch_size or count
    starts = np.arange(max(1, (count + size // 2) // size)) * size
    edges = np.append(np.arange(epochs)[:, None] * count + starts, epochs * count)
    return Minibatches(np.concatenate([rng.permutation(count) for _ in range(epochs)]), edges)


def minibatches_of(
    batch: Batch, batch_size: int | None, rng: np.random.Generator, epochs: int = 1
) -> Minibatches:
    """Minibatches of single steps, or of whole sequences for a recurrent network."""
    if batch.memory:
        return sequences.make_sequence_minibatches(batch.memory.starts, batch_size, rng, epochs)
    return make_minibatches(len(batch.actions), batch_size, rng, epochs)


def joined_epochs(count: int, epochs: int) -> list[int]:
    """How many of the epochs to give the engine in each call. Short ones go together."""
    most = max(1, _MOST_JOINED_ROWS // count)
    return [min(most, epochs - done) for done in range(0, epochs, most)]


RATE = scheduled(real(0, 1e6))


class FirstOrder(Algorithm):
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

    def _plain_objective(self, progress: float) -> Objective:
        """mean(r Â), with the value loss and the entropy bonus."""
        return Objective(
            ent_coef=value_at(self.ent_coef, progress),
            vf_coef=self.vf_coef,
            normalize_advantage=self.normalize_advantage,
        )

    def _optimizer_config(self, progress: float) -> OptimizerConfig:
        own = self.critic_learning_rate
        return OptimizerConfig(
            actor_rate=value_at(self.learning_rate, progress),
            critic_rate=value_at(self.learning_rate if own is None else own, progress),
            max_grad_norm=self.max_grad_norm or math.inf,
            weight_decay=self.weight_decay,
            actor_epsilon=self.actor_epsilon,
        )
