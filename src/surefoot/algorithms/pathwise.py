"""A trust-region update whose gradient is taken through critics of actions.

The objective is TRPO's: the mean of Q(s, a) over a ~ π, with π kept near π_old. PPO estimates its
gradient from one noisy return for each action. Here a = clip(μ + σ ε), and Q is differentiated by
a, as in REPPO (Voelcker et al. 2025, arXiv 2507.11019). The critics learn from a replay.
"""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from surefoot.algorithms.advantages import REWARD, Experience, Unrolled, with_advantages
from surefoot.algorithms.base import RATE, AlgorithmState, FirstOrder, OffPolicy, clamp_log_std
from surefoot.algorithms.epochs import minibatches_of
from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.core.settings import FROM_PRESET, inherited, setting
from surefoot.core.validators import real, whole
from surefoot.engines.architecture import ACTOR, CRITIC, Architecture
from surefoot.engines.losses import KL, ActionValue, CrossEntropy, Entropy, Overshoot, Term
from surefoot.engines.networks import Network
from surefoot.engines.optimizers import OptimizerConfig, StepRule
from surefoot.engines.protocol import Engine
from surefoot.maths.bins import BINS, Bins, logits_for_new_bins
from surefoot.maths.schedules import Schedule, scheduled, value_at
from surefoot.spaces import ActionLayout, Observations

MIN_KL_COEF, MAX_KL_COEF = 1e-3, 1.0  # β starts at its most.
MIN_RATE_FACTOR, RATE_RECOVERY = 1e-3, 1.1
OVERSHOOT_COEF = 0.1  # Beyond a bound, Q has no gradient that would bring a mean back.
EXTREMES_RATE = 0.02  # at which the bins forget a target that no later update has come near
SPREAD_RATE = 0.1  # of the running mean of the advantages' standard deviation
EPSILON = 1e-8  # of the optimiser
SOAP_INTERVAL = 4


class PathwiseReport(NamedTuple):
    """One update. The figures of the loss are means over its minibatches."""

    value_loss: float
    auxiliary_loss: float
    entropy: float
    kl: float
    grad_norm: float
    gradient_steps: int
    skipped_steps: int
    learning_rate: float
    kl_coef: float
    lowest_bin: float
    highest_bin: float


def state_values(each_q: Array, pessimism: float) -> Array:
    """V(s) from each critic's Q(s, a) for one action of π: between their mean and their minimum."""
    values: Array = (1 - pessimism) * each_q.mean(axis=0) + pessimism * each_q.min(axis=0)
    return values


def steer(beta: float, rate_factor: float, kl: float, desired: float) -> tuple[float, float]:
    """Multiply β by clip(√(KL / desired), 0.7, 1.5), or at its most divide the rate by that.

    A KL that the largest β does not hold is the optimiser's own noise, and a larger one would only
    drown Q's gradient. The rate comes back slowly, so a trained actor waits for new critics.
    """
    change = min(max(math.sqrt(max(kl, 0) / desired), 0.7), 1.5) if math.isfinite(kl) else 1.5
    if rate_factor == 1 and beta * change <= MAX_KL_COEF:
        return max(beta * change, MIN_KL_COEF), 1.0
    rate_factor *= min(1 / change, RATE_RECOVERY)
    return MAX_KL_COEF, min(max(rate_factor, MIN_RATE_FACTOR), 1.0)


def running_spread(experience: Experience, state: AlgorithmState) -> float:
    """The advantages' standard deviation over the latest updates, with this one included."""
    latest = float(experience.advantages.std())
    spread = state.coefficients.get("spread") or latest
    if math.isfinite(latest):
        state.coefficients["spread"] = spread = spread + SPREAD_RATE * (latest - spread)
    return spread


def cover_targets(engine: Engine, critic: str, targets: Array, state: AlgorithmState) -> None:
    """Fit a critic's bins to its recent targets.

    A small change stretches its estimates, which is mostly the way that they have to go. To keep
    them would leave it to learn bins that it has never used, which is slow. A large change would
    spoil them, so then its last layer is converted.
    """
    lowest, highest = float(targets.min()), float(targets.max())
    if not math.isfinite(highest - lowest):  # The engine will skip these steps.
        return
    known = state.coefficients
    is_first = f"{critic}.lowest" not in known
    lowest -= (1 - EXTREMES_RATE) * max(lowest - known.get(f"{critic}.lowest", lowest), 0)
    highest += (1 - EXTREMES_RATE) * max(known.get(f"{critic}.highest", highest) - highest, 0)
    known |= {f"{critic}.lowest": lowest, f"{critic}.highest": highest}

    old = state.bins[critic]
    state.bins[critic] = new = Bins.covering(lowest, highest)
    if old.is_near(new) or not new.radius or (is_first and not old.radius):
        return
    matrix, shift = logits_for_new_bins(old, new)
    for name in engine.architecture.critics_like(critic):
        parameters, width = engine.parameters(name), engine.architecture.networks[name].layers[-1]
        weight = parameters[-BINS * (width + 1) : -BINS].reshape(BINS, width)
        bias = parameters[-BINS:]
        weight[:] = matrix @ weight
        bias[:] = matrix @ bias + shift
        engine.set_parameters(name, parameters)


class Pathwise(OffPolicy):
    """For bounded Box actions, where steps are dear: it often needs fewer of them than PPO."""

    _name = "pathwise"
    _report = PathwiseReport

    pessimism: float = setting(
        default=FROM_PRESET,
        validator=real(0, 1),
        help="Which value a target takes from the reward's two critics: 0 is their mean, and 1 is "
        "the lower.",
    )
    batch_size: int = setting(
        default=FROM_PRESET, validator=whole(1, 10**9), help="Samples in a minibatch."
    )
    desired_kl: float | Schedule = setting(
        default=FROM_PRESET,
        validator=scheduled(real(0, above=True)),
        help="After each update, raise or lower the weight of the KL penalty so that the KL comes "
        "near this.",
    )
    learning_rate: float | Schedule = setting(
        default=FROM_PRESET, validator=RATE, help="The step size of the actor and any trunk."
    )
    critic_learning_rate: float | Schedule = setting(
        default=FROM_PRESET, validator=RATE, help="The step size of the critics."
    )
    weight_decay: float = inherited(FirstOrder, "weight_decay", default=FROM_PRESET)

    def _check(self, network: Network) -> None:
        if network.cell:
            raise SettingError(
                "Pathwise learns from a replay, and a recurrent cell's stored states would be "
                "those of weights that it no longer has. Use frame_stack in place of the cell, or "
                "use PPO."
            )
        if getattr(network, "critic", None) is not None:
            raise SettingError(
                "Pathwise needs critics that read the action, and your critic module reads only "
                "the observation. Remove critic, and set its width with critic_layers."
            )

    def _check_env(self, action_space: Space[Any], *, has_agents: bool) -> None:
        if has_agents:
            raise SettingError(
                "Pathwise learns from a replay, and with several agents its steps would show the "
                "others as they no longer act. Use PPO."
            )
        actions = ActionLayout(action_space, rescale=True)
        if actions.mask_size:
            raise SettingError(
                f"Pathwise follows the gradient of Q by the action, and {action_space} has a "
                "discrete part, which has no such gradient. Use PPO."
            )
        if not np.isfinite(actions.sample_bounds).all():
            raise SettingError(
                f"Pathwise needs bounded actions, not {action_space}: its critics know nothing "
                "far from the actions that were tried, and the actor could follow their gradient "
                "without end. Give the Box finite bounds, or use PPO."
            )

    def _estimate(
        self,
        engine: Engine,
        experience: Experience,
        passes: Mapping[str, Unrolled],
        state: AlgorithmState,
    ) -> Experience:
        """Peng's Q(λ): G_t = reward_t + γ (1 - terminated_t) [(1 - λ) V(s_{t+1}) + λ G_{t+1}].

        That is Â + V. The targets stay as they are for this update, so no target network is needed.
        """
        batch, finals = experience.batch, experience.final_observations
        assert batch.bounds is not None
        (low, high), std = batch.bounds, np.exp(batch.old.log_std)

        def draw_actions(means: Array) -> Array:
            drawn: Array = means + std * state.rng.standard_normal(means.shape, np.float32)
            return drawn.clip(low, high)

        def values_of(critic: str, observations: Observations, actions: Array) -> Array:
            critics = engine.architecture.critics_like(critic)
            each = [engine.action_values(one, observations, actions) for one in critics]
            bins = state.bins.setdefault(critic, Bins())
            return state_values(bins.returns_at(np.array(each)), self.pessimism)

        actions = draw_actions(passes[ACTOR].outputs)
        final_actions = draw_actions(engine.forward(ACTOR, finals)[0])
        channels, ends = {}, experience.segment_ends
        for name, channel in experience.channels.items():
            values = values_of(channel.critic, batch.observations, actions)
            final_values = values_of(channel.critic, finals, final_actions)
            channels[name] = with_advantages(channel, values, final_values, ends, "gae")
        noise = state.rng.standard_normal(batch.actions.shape, np.float32)
        batch = batch._replace(actions=batch.actions.clip(low, high), noise=noise)
        return experience._replace(batch=batch, channels=channels)

    def _loss(
        self,
        architecture: Architecture,
        experience: Experience,
        bins: Mapping[str, Bins],
        beta: float,
        spread: float,
    ) -> list[Term]:
        """-(mean(Q₁, Q₂) - Σ μ Q_cost) / (1 + Σ μ) + β KL, and each critic's cross-entropy.

        Q is divided by the advantages' `spread`, so β does not depend on its scale.
        """
        terms: list[Term] = [KL(weight=beta), Overshoot(weight=OVERSHOOT_COEF), Entropy()]
        multipliers = sum(channel.multiplier for channel in experience.channels.values())
        unit = (1 + multipliers) * spread or math.inf
        for name, channel in experience.channels.items():
            own, critics = bins[channel.critic], architecture.critics_like(channel.critic)
            on_return = -1.0 if name == REWARD else channel.multiplier
            weight = on_return * own.radius / unit / len(critics)
            targets = own.positions_of(channel.targets)
            for critic in critics:
                terms.append(ActionValue(name=f"q_{critic}", critic=critic, weight=weight))
                terms.append(CrossEntropy(name=critic, network=critic, weight=1, targets=targets))
        return terms

    def _update(
        self, engine: Engine, experience: Experience, state: AlgorithmState, progress: float
    ) -> PathwiseReport:
        for channel in experience.channels.values():
            cover_targets(engine, channel.critic, channel.targets, state)
        coefficients = state.coefficients
        beta = coefficients.get("kl_coef", MAX_KL_COEF)
        rate_factor = coefficients.get("rate_factor", 1.0)
        config = self._optimizer_config(engine.architecture, progress, rate_factor)

        minibatches = minibatches_of(experience.batch, self.batch_size, state.rng)
        spread = running_spread(experience, state)
        terms = self._loss(engine.architecture, experience, state.bins, beta, spread)
        report = engine.epoch(experience.batch, terms, minibatches, config)

        kl, desired = report.means["kl"], value_at(self.desired_kl, progress)
        coefficients["kl_coef"], coefficients["rate_factor"] = steer(beta, rate_factor, kl, desired)
        clamp_log_std(self, engine, progress)

        centre, radius = state.bins[CRITIC]
        return PathwiseReport(
            value_loss=fmean(report.means[one] for one in engine.architecture.critics_like(CRITIC)),
            auxiliary_loss=report.auxiliary_loss,
            entropy=report.means["entropy"],
            kl=kl,
            grad_norm=report.grad_norm,
            gradient_steps=report.steps,
            skipped_steps=report.skipped,
            learning_rate=config.rules[ACTOR].rate,
            kl_coef=beta,
            lowest_bin=centre - radius,
            highest_bin=centre + radius,
        )

    def _optimizer_config(
        self, architecture: Architecture, progress: float, rate_factor: float
    ) -> OptimizerConfig:
        critic = StepRule(value_at(self.critic_learning_rate, progress), self.weight_decay, EPSILON)
        actor = critic._replace(rate=rate_factor * value_at(self.learning_rate, progress))
        rules = dict.fromkeys(architecture.networks, critic) | {ACTOR: actor}
        return OptimizerConfig(rules, soap_interval=SOAP_INTERVAL)
