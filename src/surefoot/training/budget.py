"""Cutting the budget of steps into rollouts, so that it is spent exactly."""

from surefoot.training.config import Config

PRIMING_STEPS = 256


def priming_steps(config: Config) -> int:
    """The length of the short first rollout that gives the normaliser its statistics."""
    return min(PRIMING_STEPS, config.rollout_steps, config.run.steps // 10)


def next_rollout_steps(config: Config, taken: int) -> int:
    """A full rollout, or all that is left if less than half a rollout would remain after it."""
    left, full = config.run.steps - taken, config.rollout_steps
    return left if 2 * left < 3 * full else full


def share_out(steps: int, n_envs: int) -> dict[int, int]:
    """Each slot's steps, as equal as can be. A slot with none is left out."""
    each, extra = divmod(steps, n_envs)
    return {slot: each + (slot < extra) for slot in range(min(n_envs, steps))}
