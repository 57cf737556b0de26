"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347)."""

import math
from typing import NamedTuple

from surefoot.algorithms.base import (
    AlgorithmState,
    FirstOrder,
    clamp_log_std,
    counted_share,
    joined_epochs,
    minibatches_of,
    recompute_advantages,
)
from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.core.settings import FROM_PRESET, declarations, setting
from surefoot.core.validators import SWITCH, choice, optional, real, whole
from surefoot.engines.protocol import Batch, Engine, EpochReport, Losses, Objective, combine
from surefoot.maths.schedules import Schedule, scheduled, value_at

# β stays in this range, from which halving and doubling can always bring it back.
MIN_KL_COEF, MAX_KL_COEF = 2.0**-30, 2.0**30

# The same for the factor on a steered learning rate.
MIN_RATE_FACTOR, MAX_RATE_FACTOR = 1e-3, 5.0

MAX_BACKTRACKS = 30  # By then, an update's change is below a float32's precision.

_PENALTIES = ("fixed_kl", "adaptive_kl")


class PPOReport(NamedTuple):
    """One update. `kl` and `entropy` are of the whole rollout, after the update."""

    policy_loss: float
    value_loss: float
    auxiliary_loss: float
    entropy: float
    kl: float
    backtracks: int
    clip_fraction: float
    grad_norm: float
    gradient_steps: int
    skipped_steps: int
    learning_rate: float
    clip_range: float
    kl_coef: float
    ent_coef: float


def adapted_kl_coef(beta: float, kl: float, target: float) -> float:
    """Halve β if KL < target / 1.5, and double it if KL > 1.5 target."""
    if kl < target / 1.5:
        return max(beta / 2, MIN_KL_COEF)
    return min(beta * 2, MAX_KL_COEF) if kl > 1.5 * target else beta


def steered_rate_factor(factor: float, kl: float, desired: float) -> float:
    """Multiply by clip((desired / KL)^0.3, 0.6, 1.3). A KL of 0 says nothing about the rate."""
    if kl <= 0:
        return factor
    change = min(max((desired / kl) ** 0.3, 0.6), 1.3) if math.isfinite(kl) else 0.6
    return min(max(factor * change, MIN_RATE_FACTOR), MAX_RATE_FACTOR)


def halve_actor_step(engine: Engine, old_parameters: Array) -> None:
    """θ ← (θ + θ_old) / 2 for the actor, which about quarters the KL."""
    new = engine.actor_parameters()
    engine.set_actor_parameters((new + old_parameters[: len(new)]) / 2)


class PPO(FirstOrder):
    """Several epochs on each rollout, under an objective that keeps π near π_old."""

    _name = "ppo"
    _report = PPOReport

    objective: str = setting(
        default="clipped",
        validator=choice("clipped", "unclipped", *_PENALTIES),
        help="The surrogate: clipped, unclipped, fixed_kl or adaptive_kl.",
    )
    batch_size: int | None = setting(
        default=FROM_PRESET,
        validator=optional(whole(1, 10**9)),
        help="Samples in a minibatch. With none, the whole rollout.",
    )
    n_epochs: int = setting(
        default=FROM_PRESET, validator=whole(1, 10**6), help="Passes over each rollout."
    )
    clip_range: float | Schedule = setting(
        default=FROM_PRESET,
        validator=scheduled(real(0, above=True)),
        help="The clipped objective's epsilon: how far the probability ratio may leave 1.",
    )
    kl_coef: float = setting(
        default=1.0,
        validator=real(0, 1e9, above=True),
        objectives=_PENALTIES,
        help="Beta: the weight of the fixed_kl penalty, or the first weight of adaptive_kl.",
    )
    adaptive_kl_target: float = setting(
        default=0.01,
        validator=real(0, above=True),
        objectives=("adaptive_kl",),
        help="The KL per update that the adaptive_kl objective steers beta towards.",
    )
    clip_range_vf: float | Schedule | None = setting(
        default=None,
        validator=optional(scheduled(real(0, above=True))),
        help="How far the value may move in one update, in the critic's (scaled) units.",
    )
    target_kl: float | None = setting(
        default=None,
        validator=optional(real(0, above=True)),
        help="End an update early at the first minibatch whose KL is above 1.5 times this.",
    )
    desired_kl: float | Schedule | None = setting(
        default=FROM_PRESET,
        validator=optional(scheduled(real(0, above=True))),
        help="After each update, raise or lower the actor's learning rate so that the KL of an "
        "update comes near this. learning_rate is then where it starts.",
    )
    max_kl_ratio: float | None = setting(
        default=FROM_PRESET,
        validator=optional(real(1)),
        help="With desired_kl: halve the actor's whole change in an update until its KL is at most "
        "this multiple of desired_kl.",
    )
    recompute_advantage: bool = setting(
        default=FROM_PRESET,
        validator=SWITCH,
        help="Estimate the advantages again before each epoch.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, declared in declarations(PPO).items():
            unused = declared.objectives and self.objective not in declared.objectives
            if unused and getattr(self, name) != declared.default:
                raise SettingError(
                    f"{name} has no effect on the {self.objective} objective. Remove it, or set "
                    f"objective to {' or '.join(declared.objectives)}."
                )

    def _update(
        self, engine: Engine, batch: Batch, state: AlgorithmState, progress: float
    ) -> PPOReport:
        objective = self._objective(state, progress)
        share = counted_share(self, engine.architecture, batch)
        max_kl = 1.5 * (self.target_kl or math.inf) * share
        config = self._optimizer_config(progress)
        rate_factor = state.coefficients.get("rate_factor", 1.0) if self.desired_kl else 1.0
        config = config._replace(actor_rate=rate_factor * config.actor_rate, max_kl=max_kl)
        count, one_by_one = len(batch.actions), self.recompute_advantage or self.target_kl
        epochs: list[EpochReport] = []
        for joined in [1] * self.n_epochs if one_by_one else joined_epochs(count, self.n_epochs):
            if self.recompute_advantage and epochs:
                batch = recompute_advantages(self, engine, batch)
            minibatches = minibatches_of(batch, self.batch_size, state.rng, joined)
            epochs.append(engine.epoch(batch, minibatches, objective, config))
            if epochs[-1].stopped_early:
                break

        def measure() -> Losses:
            losses = engine.actor_losses(batch, objective)
            return losses._replace(kl=losses.kl / share)

        during, after, backtracks = combine(epochs), measure(), 0
        if self.objective == "adaptive_kl":
            beta = adapted_kl_coef(objective.kl_coef, after.kl, self.adaptive_kl_target)
            state.coefficients["kl_coef"] = beta
        if self.desired_kl:
            desired = value_at(self.desired_kl, progress)
            state.coefficients["rate_factor"] = steered_rate_factor(rate_factor, after.kl, desired)
            limit = desired * (self.max_kl_ratio or math.inf)
            while after.kl > limit and backtracks < MAX_BACKTRACKS:
                halve_actor_step(engine, batch.old_parameters)
                after, backtracks = measure(), backtracks + 1
        clamp_log_std(self, engine, progress)
        return PPOReport(
            policy_loss=objective.kl_coef * during.losses.kl - during.losses.surrogate,
            value_loss=during.losses.value_loss,
            auxiliary_loss=during.auxiliary_loss,
            entropy=after.entropy,
            kl=after.kl,
            backtracks=backtracks,
            clip_fraction=during.losses.clip_fraction,
            grad_norm=during.grad_norm,
            gradient_steps=during.steps,
            skipped_steps=during.skipped,
            learning_rate=config.actor_rate,
            clip_range=objective.clip_range if self.objective == "clipped" else math.nan,
            kl_coef=objective.kl_coef,
            ent_coef=objective.ent_coef,
        )

    def _objective(self, state: AlgorithmState, progress: float) -> Objective:
        clip_range_vf = value_at(self.clip_range_vf or math.inf, progress)
        plain = self._plain_objective(progress)._replace(clip_range_vf=clip_range_vf)
        if self.objective == "clipped":
            return plain._replace(clip_range=value_at(self.clip_range, progress))
        if self.objective in _PENALTIES:
            return plain._replace(kl_coef=state.coefficients.get("kl_coef", self.kl_coef))
        return plain
