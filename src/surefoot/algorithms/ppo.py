"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347)."""

import math
from typing import NamedTuple

from surefoot.algorithms.advantages import Experience, recompute_advantages, value_losses
from surefoot.algorithms.base import AlgorithmState, FirstOrder, clamp_log_std, counted_share
from surefoot.algorithms.epochs import run_epochs
from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.core.settings import FROM_PRESET, declarations, setting
from surefoot.core.validators import SWITCH, choice, optional, real, whole
from surefoot.engines.architecture import ACTOR, CRITIC
from surefoot.engines.losses import KL, ClipFraction, Entropy, Surrogate, Term
from surefoot.engines.protocol import Engine, EpochReport, combine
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


def halve_actor_step(engine: Engine, old_actor: Array) -> None:
    """θ ← (θ + θ_old) / 2, which about quarters the KL."""
    engine.set_parameters(ACTOR, (engine.parameters(ACTOR) + old_actor) / 2)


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

    def _loss(
        self, experience: Experience, beta: float, max_kl: float, progress: float
    ) -> list[Term]:
        """-min(r Â, clip(r, 1 - ε, 1 + ε) Â) + β KL - ent_coef entropy + vf_coef (V - target)²."""
        advantages, epsilon = experience.advantages, self._epsilon(progress)
        value_range = value_at(self.clip_range_vf or math.inf, progress)
        return [
            Surrogate(
                weight=-1.0,
                advantages=advantages,
                clip_range=epsilon,
                standardise=self.normalize_advantage,
            ),
            KL(weight=beta, limit=max_kl),
            Entropy(weight=-value_at(self.ent_coef, progress)),
            *value_losses(experience, self.vf_coef, value_range),
            ClipFraction(clip_range=epsilon),
        ]

    def _epsilon(self, progress: float) -> float:
        return value_at(self.clip_range, progress) if self.objective == "clipped" else math.inf

    def _update(
        self, engine: Engine, experience: Experience, state: AlgorithmState, progress: float
    ) -> PPOReport:
        old_actor, coefficients = engine.parameters(ACTOR), state.coefficients
        beta = coefficients.get("kl_coef", self.kl_coef) if self.objective in _PENALTIES else 0.0
        rate_factor = coefficients.get("rate_factor", 1.0) if self.desired_kl else 1.0
        config = self._optimizer_config(engine.architecture, progress, rate_factor)
        share = counted_share(self, engine.architecture, experience.batch)
        max_kl = 1.5 * (self.target_kl or math.inf) * share

        epochs_per_estimate = 1 if self.recompute_advantage else self.n_epochs
        reports: list[EpochReport] = []
        for epoch in range(0, self.n_epochs, epochs_per_estimate):
            if epoch > 0:
                experience = recompute_advantages(engine, experience, self.critic_target)
            reports += run_epochs(
                engine,
                experience.batch,
                self._loss(experience, beta, max_kl, progress),
                config,
                epochs=epochs_per_estimate,
                batch_size=self.batch_size,
                rng=state.rng,
            )
            if reports[-1].stopped_early:
                break

        def measure() -> tuple[float, float]:
            means = engine.measure(experience.batch, [KL(), Entropy()])
            return means["kl"] / share, means["entropy"]

        kl, entropy = measure()
        backtracks = 0
        if self.objective == "adaptive_kl":
            coefficients["kl_coef"] = adapted_kl_coef(beta, kl, self.adaptive_kl_target)
        if self.desired_kl:
            desired = value_at(self.desired_kl, progress)
            coefficients["rate_factor"] = steered_rate_factor(rate_factor, kl, desired)
            while kl > desired * (self.max_kl_ratio or math.inf) and backtracks < MAX_BACKTRACKS:
                halve_actor_step(engine, old_actor)
                kl, entropy = measure()
                backtracks += 1
        clamp_log_std(self, engine, progress)

        during = combine(reports)
        return PPOReport(
            policy_loss=beta * during.means["kl"] - during.means["surrogate"],
            value_loss=during.means[CRITIC],
            auxiliary_loss=during.auxiliary_loss,
            entropy=entropy,
            kl=kl,
            backtracks=backtracks,
            clip_fraction=during.means["clip_fraction"],
            grad_norm=during.grad_norm,
            gradient_steps=during.steps,
            skipped_steps=during.skipped,
            learning_rate=config.rules[ACTOR].rate,
            clip_range=self._epsilon(progress) if self.objective == "clipped" else math.nan,
            kl_coef=beta,
            ent_coef=value_at(self.ent_coef, progress),
        )
