"""Trust region policy optimisation (Schulman et al. 2015, arXiv 1502.05477)."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from surefoot.algorithms.advantages import Experience, recompute_advantages, value_losses
from surefoot.algorithms.base import (
    RATE,
    AlgorithmState,
    FirstOrder,
    OnPolicy,
    counted_share,
    log_std_range,
)
from surefoot.algorithms.epochs import run_epochs
from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.core.settings import FROM_PRESET, inherited, setting
from surefoot.core.validators import SWITCH, optional, real, whole
from surefoot.engines.architecture import ACTOR, CRITIC, Architecture
from surefoot.engines.losses import KL, Entropy, Surrogate
from surefoot.engines.networks import Network
from surefoot.engines.optimizers import OptimizerConfig, StepRule
from surefoot.engines.protocol import Batch, Engine, EpochReport, Means, combine
from surefoot.maths.schedules import Schedule, scheduled, value_at
from surefoot.maths.trust_region import (
    Multiply,
    backtrack,
    conjugate_gradient,
    dot,
    scale_to_trust_region,
)


class ActorStep(NamedTuple):
    """What the trust-region step did. A rejected one changed nothing."""

    means: Means
    expected_improvement: float
    actual_improvement: float
    backtracks: int
    rejected: bool
    cg_residual: float


class TRPOReport(NamedTuple):
    """One update. `kl` is the KL reached, and `target_kl` the δ that bounded it."""

    policy_loss: float
    value_loss: float
    auxiliary_loss: float
    entropy: float
    kl: float
    target_kl: float
    expected_improvement: float
    actual_improvement: float
    backtracks: int
    rejected: int
    cg_residual: float
    gradient_steps: int
    skipped_steps: int
    learning_rate: float


class TRPO(OnPolicy):
    """The step that most raises mean(r Â) while the mean KL stays within δ."""

    _name = "trpo"
    _report = TRPOReport

    target_kl: float | Schedule = setting(
        default=FROM_PRESET,
        validator=scheduled(real(0, above=True)),
        help="Delta: the most mean KL that one update may reach.",
    )
    cg_max_steps: int = setting(
        default=25, validator=whole(1, 10**6), help="Conjugate gradient iterations."
    )
    cg_damping: float = setting(
        default=FROM_PRESET, validator=real(0), help="Added to the diagonal of the Fisher matrix."
    )
    sub_sampling_factor: int = setting(
        default=FROM_PRESET, validator=whole(1, 10**9), help="Fisher products use every n-th state."
    )
    line_search: bool = setting(
        default=True,
        validator=SWITCH,
        help="Check each step and shrink it if need be. Off, this is the natural policy gradient.",
    )
    line_search_shrinking_factor: float = setting(
        default=0.8,
        validator=real(0, 0.999, above=True),
        help="What a refused step is multiplied by.",
    )
    line_search_max_iter: int = setting(
        default=10,
        validator=whole(1, 10**4),
        help="Steps to try before leaving the actor as it was.",
    )
    learning_rate: float | Schedule = setting(
        default=FROM_PRESET, validator=RATE, help="The optimiser's step size for the critic."
    )
    weight_decay: float = inherited(FirstOrder, "weight_decay", default=FROM_PRESET)
    batch_size: int | None = setting(
        default=FROM_PRESET,
        validator=optional(whole(1, 10**9)),
        help="Samples in one of the critic's minibatches. With none, the whole rollout.",
    )
    n_critic_updates: int = setting(
        default=FROM_PRESET,
        validator=whole(1, 10**6),
        help="The critic's passes over each rollout.",
    )
    recompute_advantage: bool = setting(
        default=FROM_PRESET,
        validator=SWITCH,
        help="Fit the critic before the actor's step, and estimate the advantages again after each "
        "of its passes.",
    )

    def _check(self, network: Network) -> None:
        if network.cell:
            raise SettingError(
                "TRPO cannot train a recurrent network: a step changes the states that the cell "
                "carries into each sequence, so the KL that it checks would not be the policy's. "
                "Use PPO, or give the policy its latest observations with frame_stack."
            )
        if network._shared:
            raise SettingError(
                "TRPO cannot use a shared trunk: fitting the critic would move the policy after "
                "its KL was checked. Remove shared_layers or set share_trunk to false, or use PPO."
            )

    def _check_actor(self, architecture: Architecture) -> None:
        if ACTOR in architecture.random_networks:
            raise SettingError(
                "TRPO cannot hold its constraint for an actor with random layers, such as dropout: "
                "the KL would differ with each draw. Remove them from the actor, or use PPO."
            )
        if architecture.actor_has_auxiliary_loss:
            raise SettingError(
                "TRPO's step follows the surrogate alone, so it would ignore the actor's "
                "auxiliary_loss. Keep that to the critic, or use PPO."
            )

    def _update(
        self, engine: Engine, experience: Experience, state: AlgorithmState, progress: float
    ) -> TRPOReport:
        delta, rate = value_at(self.target_kl, progress), value_at(self.learning_rate, progress)
        log_stds = log_std_range(self, engine.architecture, progress)
        share = counted_share(self, engine.architecture, experience.batch)
        if self.recompute_advantage:
            critic, experience = self._fit_critic(engine, experience, state, rate)
            actor = self._trust_region_step(engine, experience, delta * share, log_stds)
        else:
            # The two share no parameters, so the critic's fit can use a core that would be idle.
            with ThreadPoolExecutor(max_workers=1) as other_core:
                fit = other_core.submit(self._fit_critic, engine, experience, state, rate)
                actor = self._trust_region_step(engine, experience, delta * share, log_stds)
                critic, _ = fit.result()
        return TRPOReport(
            policy_loss=-actor.means["surrogate"],
            value_loss=critic.means[CRITIC],
            auxiliary_loss=critic.auxiliary_loss,
            entropy=actor.means["entropy"],
            kl=actor.means["kl"] / share,
            target_kl=delta,
            expected_improvement=actor.expected_improvement,
            actual_improvement=actor.actual_improvement,
            backtracks=actor.backtracks,
            rejected=int(actor.rejected),
            cg_residual=actor.cg_residual,
            gradient_steps=critic.steps,
            skipped_steps=critic.skipped,
            learning_rate=rate,
        )

    def _trust_region_step(
        self, engine: Engine, experience: Experience, delta: float, log_stds: tuple[float, float]
    ) -> ActorStep:
        batch, advantages = experience.batch, experience.advantages
        terms = [
            Surrogate(weight=-1.0, advantages=advantages, standardise=self.normalize_advantage),
            KL(),
            Entropy(),
        ]
        before, loss_gradient = engine.gradient(batch, terms)
        gradient, fisher = -loss_gradient, self._damped_fisher(engine, batch)
        direction, residual = conjugate_gradient(fisher, gradient, max_steps=self.cg_max_steps)
        full_step = scale_to_trust_region(direction, fisher, delta)
        unchanged = ActorStep(before | {"kl": 0.0}, 0.0, 0.0, 0, True, residual)
        if full_step is None:
            return unchanged

        old, after = engine.parameters(ACTOR), before
        lowest, highest = _parameter_limits(engine.architecture, old, log_stds, delta)
        if (old < lowest).any() or (old > highest).any():
            # The step is not to blame for what it costs to bring log σ into its range.
            engine.set_parameters(ACTOR, old.clip(lowest, highest))
            before = engine.measure(batch, terms)

        def accept(fraction: float) -> bool:
            nonlocal after
            engine.set_parameters(ACTOR, (old + fraction * full_step).clip(lowest, highest))
            after = engine.measure(batch, terms)
            safe = after["kl"] <= delta and after["surrogate"] > before["surrogate"]
            return all(map(math.isfinite, after.values())) and (safe or not self.line_search)

        shrink = self.line_search_shrinking_factor
        tries = self.line_search_max_iter if self.line_search else 1
        backtracks = backtrack(accept, shrink=shrink, max_tries=tries)
        if backtracks is None:
            engine.set_parameters(ACTOR, old)
            return unchanged._replace(backtracks=tries)
        expected = shrink**backtracks * dot(gradient, full_step)
        actual = after["surrogate"] - before["surrogate"]
        return ActorStep(after, expected, actual, backtracks, False, residual)

    def _damped_fisher(self, engine: Engine, batch: Batch) -> Multiply:
        every = slice(None, None, self.sub_sampling_factor)
        fisher = engine.fisher_product(batch.observations.rows(every))

        def multiply(v: Array) -> Array:
            return fisher(v) + self.cg_damping * v

        return multiply

    def _fit_critic(
        self, engine: Engine, experience: Experience, state: AlgorithmState, rate: float
    ) -> tuple[EpochReport, Experience]:
        rules = dict.fromkeys(engine.architecture.networks, StepRule(rate, self.weight_decay))
        epochs_per_estimate = 1 if self.recompute_advantage else self.n_critic_updates
        reports: list[EpochReport] = []
        for _ in range(0, self.n_critic_updates, epochs_per_estimate):
            reports += run_epochs(
                engine,
                experience.batch,
                value_losses(experience),
                OptimizerConfig(rules),
                epochs=epochs_per_estimate,
                batch_size=self.batch_size,
                rng=state.rng,
            )
            if self.recompute_advantage:
                experience = recompute_advantages(engine, experience, self.critic_target)
        return combine(reports), experience


def _parameter_limits(
    architecture: Architecture, old: Array, log_stds: tuple[float, float], delta: float
) -> tuple[Array, Array]:
    """The least and the most that each of the actor's parameters may be after the step.

    log σ moves towards its range by no more than half of δ allows: changing n variances by a
    factor x ≥ 1, up or down, costs a KL of at most n (x - 1)² / 4.
    """
    lowest, highest = np.full_like(old, -math.inf), np.full_like(old, math.inf)
    if count := len(architecture.gaussian_outputs):
        (floor, ceiling), log_std = log_stds, architecture.log_std_span
        largest_move = math.log(1 + math.sqrt(2 * delta / count)) / 2
        lowest[log_std] = np.minimum(floor, old[log_std] + largest_move)
        highest[log_std] = np.maximum(ceiling, old[log_std] - largest_move)
    return lowest, highest
