"""The plain advantage actor-critic (A2C) that PPO and TRPO improve on."""

from typing import NamedTuple

from surefoot.algorithms.base import (
    AlgorithmState,
    FirstOrder,
    clamp_log_std,
    counted_share,
    minibatches_of,
)
from surefoot.engines.protocol import Batch, Engine
from surefoot.maths.distributions import log_probabilities


class PolicyGradientReport(NamedTuple):
    """One update. The losses are from before its step, and `kl` and `entropy` from after."""

    policy_loss: float
    value_loss: float
    auxiliary_loss: float
    entropy: float
    kl: float
    grad_norm: float
    gradient_steps: int
    skipped_steps: int
    learning_rate: float
    ent_coef: float


class PolicyGradient(FirstOrder):
    """One step up mean(log π · Â) for each rollout."""

    _name = "pg"
    _report = PolicyGradientReport

    def _update(
        self, engine: Engine, batch: Batch, state: AlgorithmState, progress: float
    ) -> PolicyGradientReport:
        # The only step starts from θ_old, where ∇r = ∇log π. So the engine's mean(r Â) serves.
        objective, config = self._plain_objective(progress), self._optimizer_config(progress)
        whole_rollout = minibatches_of(batch, None, state.rng)
        step = engine.epoch(batch, whole_rollout, objective, config)

        after = engine.actor_losses(batch, objective)
        clamp_log_std(self, engine, progress)
        return PolicyGradientReport(
            policy_loss=-self._value_of_objective(engine, batch),
            value_loss=step.losses.value_loss,
            auxiliary_loss=step.auxiliary_loss,
            entropy=after.entropy,
            kl=after.kl / counted_share(self, engine.architecture, batch),
            grad_norm=step.grad_norm,
            gradient_steps=step.steps,
            skipped_steps=step.skipped,
            learning_rate=config.actor_rate,
            ent_coef=objective.ent_coef,
        )

    def _value_of_objective(self, engine: Engine, batch: Batch) -> float:
        advantages = batch.advantages
        if self.normalize_advantage and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
        log_probs = log_probabilities(engine.architecture.heads, *batch.old, batch.actions)
        return float((log_probs * advantages).mean())
