"""Training that starts from a hand-written controller, on problems of the suite.

A score is 0 for random actions and 1 for the problem's controller.
"""

import argparse
from functools import partial

from machine import header, row
from suite import records
from suite.evaluation import mean_return
from suite.problems import PROBLEMS

import surefoot as sf

QUIET = {"workers": 1, "eval_every": 0, "verbose": False}


def score(name: str, policy: sf.Policy) -> float:
    return records.score(name, mean_return(PROBLEMS[name], policy.predict))


class FirstUpdates(sf.Hook):
    def __init__(self) -> None:
        self.policies: list[sf.Policy] = []

    def on_update(self, event: sf.UpdateEvent) -> None:
        if len(self.policies) < 10:
            self.policies.append(event.policy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=["parking", "battery"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=200_000)
    options = parser.parse_args()
    header("Problem", "Seed", "The clone", "Lowest of 10 updates", "Trained", "Without the clone")
    for name in options.problems:
        env, controller = PROBLEMS[name].factory, PROBLEMS[name].controller
        for seed in options.seeds:
            train = partial(sf.train, env, steps=options.steps, seed=seed, **QUIET)
            clone, first = sf.imitate(env, controller, seed=seed, verbose=False), FirstUpdates()
            trained = train(start_from=clone, hooks=first).policy
            lowest = min(score(name, policy) for policy in first.policies)
            scores = score(name, clone), lowest, score(name, trained), score(name, train().policy)
            row(name, seed, *(f"{one:.3f}" for one in scores))


if __name__ == "__main__":
    main()
