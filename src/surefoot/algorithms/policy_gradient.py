"""The plain advantage actor-critic (A2C) that PPO and TRPO improve on."""

from typing import NamedTuple

from surefoot.algorithms.advantages import Experience, value_losses
from surefoot.algorithms.base import AlgorithmState, FirstOrder, clamp_log_std, counted_share
from surefoot.algorithms.epochs import minibatches_of
from surefoot.engines.architecture import ACTOR, CRITIC
from surefoot.engines.losses import KL, Entropy, Surrogate
from surefoot.engines.protocol import Engine
from surefoot.maths.distributions import log_probabilities
from surefoot.maths.schedules import value_at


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
        self, engine: Engine, experience: Experience, state: AlgorithmState, progress: float
    ) -> PolicyGradientReport:
        batch, advantages = experience.batch, experience.advantages
        ent_coef = value_at(self.ent_coef, progress)
        terms = [
            # The only step starts from θ_old, where ∇r = ∇log π. So r Â serves for log π · Â.
            Surrogate(weight=-1.0, advantages=advantages, standardise=self.normalize_advantage),
            Entropy(weight=-ent_coef),
            *value_losses(experience, self.vf_coef),
        ]
        config = self._optimizer_config(engine.architecture, progress)
        step = engine.epoch(batch, terms, minibatches_of(batch, None, state.rng), config)

        after = engine.measure(batch, [KL(), Entropy()])
        clamp_log_std(self, engine, progress)
        if self.normalize_advantage and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
        log_probs = log_probabilities(engine.architecture.heads, *batch.old, batch.actions)
        return PolicyGradientReport(
            policy_loss=-float((log_probs * advantages).mean()),
            value_loss=step.means[CRITIC],
            auxiliary_loss=step.auxiliary_loss,
            entropy=after["entropy"],
            kl=after["kl"] / counted_share(self, engine.architecture, batch),
            grad_norm=step.grad_norm,
            gradient_steps=step.steps,
            skipped_steps=step.skipped,
            learning_rate=config.rules[ACTOR].rate,
            ent_coef=ent_coef,
        )
