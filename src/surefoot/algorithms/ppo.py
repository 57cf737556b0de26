"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347)."""

import math
from typing import NamedTuple

from surefoot.algorithms.base import Algorithm, Experience, State, estimate, shuffled
from surefoot.core.kinds import SWITCH, optional, real, whole
from surefoot.core.objective import Objective
from surefoot.core.settings import setting
from surefoot.engines.protocol import Batch, Engine, StepRule, combine
from surefoot.maths.schedules import Schedule, scheduled, value_at


class PPOReport(NamedTuple):
    """One update. `kl` and `entropy` are of the whole rollout, after the update."""

    policy_loss: float
    value_loss: float
    entropy: float
    kl: float
    clip_fraction: float
    grad_norm: float
    gradient_steps: int
    skipped_steps: int
    learning_rate: float
    clip_range: float
    ent_coef: float


class PPO(Algorithm):
    """Several epochs of Adam on each rollout, under an objective that keeps π near π_old."""

    _name = "ppo"
    _report = PPOReport

    learning_rate: float | Schedule = setting(
        default=Schedule(1e-3), kind=scheduled(real(0, 1e6)), help="Adam's step size."
    )
    batch_size: int | None = setting(
        default=256,
        kind=optional(whole(1, 10**9)),
        help="Samples in a minibatch. With none, the whole rollout.",
    )
    n_epochs: int = setting(default=10, kind=whole(1, 10**6), help="Passes over each rollout.")
    clip_range: float | Schedule = setting(
        default=0.2,
        kind=scheduled(real(0, above=True)),
        help="The clipped objective's epsilon: how far the probability ratio may leave 1.",
    )
    clip_range_vf: float | Schedule | None = setting(
        default=None,
        kind=optional(scheduled(real(0, above=True))),
        help="How far the value may move in one update, in the critic's (scaled) units.",
    )
    ent_coef: float | Schedule = setting(
        default=0.0, kind=scheduled(real(0)), help="Weight of the entropy bonus."
    )
    vf_coef: float = setting(default=0.5, kind=real(0), help="Weight of the value loss.")
    max_grad_norm: float | None = setting(
        default=0.5,
        kind=optional(real(0, above=True)),
        help="A longer gradient is scaled down to this norm.",
    )
    target_kl: float | None = setting(
        default=None,
        kind=optional(real(0, above=True)),
        help="End an update early at the first minibatch whose KL is above 1.5 times this.",
    )
    recompute_advantage: bool = setting(
        default=True, kind=SWITCH, help="Estimate the advantages again before each epoch."
    )

    def _update(
        self, engine: Engine, experience: Experience, batch: Batch, state: State, progress: float
    ) -> PPOReport:
        objective, rule = self._objective(progress), self._step_rule(progress)
        epochs = []
        for epoch in range(self.n_epochs):
            if self.recompute_advantage and epoch > 0:
                _, advantages, targets = estimate(self, engine, experience)
                batch = batch._replace(advantages=advantages, targets=targets)
            minibatches = shuffled(len(batch.actions), self.batch_size, state.rng)
            epochs.append(engine.epoch(batch, minibatches, objective, rule))
            if epochs[-1].stopped_early:
                break

        during, after = combine(epochs), engine.actor_losses(batch, objective)
        return PPOReport(
            policy_loss=-during.losses.surrogate,
            value_loss=during.losses.value_loss,
            entropy=after.entropy,
            kl=after.kl,
            clip_fraction=during.losses.clip_fraction,
            grad_norm=during.grad_norm,
            gradient_steps=during.steps,
            skipped_steps=during.skipped,
            learning_rate=rule.actor_rate,
            clip_range=objective.clip_range,
            ent_coef=objective.ent_coef,
        )

    def _objective(self, progress: float) -> Objective:
        return Objective(
            clip_range=value_at(self.clip_range, progress),
            ent_coef=value_at(self.ent_coef, progress),
            vf_coef=self.vf_coef,
            clip_range_vf=value_at(self.clip_range_vf or math.inf, progress),
            normalize_advantage=self.normalize_advantage,
        )

    def _step_rule(self, progress: float) -> StepRule:
        rate = value_at(self.learning_rate, progress)
        max_kl = 1.5 * (self.target_kl or math.inf)
        return StepRule(rate, rate, self.max_grad_norm or math.inf, max_kl)
