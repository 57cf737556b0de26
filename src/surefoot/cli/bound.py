"""`surefoot bound`."""

from collections.abc import Sequence
from typing import Annotated, Any

from cyclopts import Parameter

from surefoot import theory
from surefoot.cli.flags import File, Json
from surefoot.core.files import FIGURE_FORMATS, output_path
from surefoot.report.output import say
from surefoot.report.text import printable

Value = Annotated[str, Parameter(metavar="VALUE")]

_ROWS = 10


def bound(
    env: str,
    /,
    *,
    gamma: Value = "0.99",
    target_kl: Value = "0.01",
    iterations: Value = "40",
    env_kwargs: Json = None,
    out: File = None,
) -> None:
    """Compute TRPO's bound exactly, and improve a policy under its penalty and its constraint.

    Args:
        env: A toy-text environment with a transition table, such as FrozenLake-v1.
        gamma: Discount factor, below 1.
        target_kl: Delta: the constraint on the mean KL of each step.
        iterations: Steps of policy improvement, from the uniform policy.
        env_kwargs: Keyword arguments for the environment.
        out: Draw J, L and M in this .png, .svg or .pdf file.
    """
    path = None if out is None else output_path(out, *FIGURE_FORMATS)
    model: dict[str, Any] = {"gamma": gamma, "env_kwargs": env_kwargs}
    search: dict[str, Any] = {"iterations": iterations, "target_kl": target_kl}
    mdp = theory.FiniteMDP.from_env(env, **model)
    penalty = theory.improve(mdp, "penalty", **search)
    constraint = theory.improve(mdp, "constraint", **search)

    states, actions = mdp.rewards.shape
    title = printable(f"{env}: {states:,} states, {actions} actions, gamma {mdp.gamma:g}")
    print(title)
    print(f"J is {penalty[0].bound.J_old:.6g} for the uniform policy", end=" ")
    print(f"and {mdp.optimal_performance():.6g} at best.")
    print(f"\nPenalty: maximise M = L - C * max KL. C starts at {penalty[0].bound.C:,.6g}.")
    print(_table(penalty))
    print(f"\nConstraint: maximise L with mean KL <= {float(target_kl):g}.")
    print(_table(constraint))
    gains = [steps[-1].bound.J - steps[0].bound.J_old for steps in (penalty, constraint)]
    print(f"\nThe penalty gained {gains[0]:.3g} and the constraint gained {gains[1]:.3g}.")
    if path:
        theory.plot(mdp, path, penalty=penalty, constraint=constraint, title=title)
        say(f"Drew {path}")


def _table(steps: Sequence[theory.Step]) -> str:
    """The first step, and about ten more up to the last."""
    shown = sorted({1, *range(len(steps), 0, -max(1, len(steps) // _ROWS))})
    wide, narrow = ("J", "L", "M"), ("epsilon", "alpha", "max_kl", "mean_kl")
    lines = [["step", *(f"{n:>12}" for n in wide), *(f"{n:>8}" for n in narrow)]]
    for number in shown:
        values = vars(steps[number - 1].bound)
        cells = [f"{values[n]:>12.8g}" for n in wide] + [f"{values[n]:>8.3g}" for n in narrow]
        lines.append([f"{number:>4}", *cells])
    return "\n".join(map(" ".join, lines))
